//! The number formats that are only stored, one element at a time.

use crate::ir::keywords;
use crate::tensor::{DType, Scalar, Tensor};

keywords! {
    /// A number format that is no dtype.
    pub enum Format {
        I2 = "int2", U2 = "uint2", I4 = "int4", U4 = "uint4",
        E2M1 = "float4e2m1", E2M3 = "float6e2m3", E3M2 = "float6e3m2",
        E4M3 = "float8e4m3fn", E4M3Uz = "float8e4m3fnuz", E5M2 = "float8e5m2", E5M2Uz = "float8e5m2fnuz",
        E8M0 = "float8e8m0", Nf4 = "bnb_nf4", Fp4 = "bnb_fp4",
    }

    /// Which power of two stands for a number between two. A tie goes up.
    pub enum Toward { Up = "up", Down = "down", Nearest = "nearest" }
}

/// What a format's codes mean.
#[derive(Clone, Copy)]
pub enum Codes {
    Integers {
        least: i32,
        most: i32,
    },
    Floats(Floats),
    /// `2^(code - 127)`, and NaN for 255.
    PowersOfTwo,
    /// The 16 levels of bitsandbytes, which puts the first code in a byte's high half.
    Levels(&'static [f32; 16]),
}

/// A sign, an exponent and a fraction, with subnormals.
#[derive(Clone, Copy)]
pub struct Floats {
    pub fraction_bits: i32,
    pub bias: i32,
    pub largest: f64,
    pub specials: Specials,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Specials {
    None,
    /// The code above the largest number is NaN.
    Nan,
    /// The code of -0 is NaN.
    NanForMinusZero,
    /// Infinities and NaNs, as in IEEE 754.
    Ieee,
}

/// Quantiles of a normal distribution (Dettmers et al., 2023).
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

#[rustfmt::skip]
const FP4: [f32; 16] = [
    0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25,
    -0.0, -1.0 / 192.0, -2.0 / 3.0, -1.0, -1.0 / 3.0, -0.5, -1.0 / 6.0, -0.25,
];

impl Format {
    pub fn bits(self) -> i32 {
        match self {
            Self::I2 | Self::U2 => 2,
            Self::I4 | Self::U4 | Self::E2M1 | Self::Nf4 | Self::Fp4 => 4,
            Self::E2M3 | Self::E3M2 => 6,
            Self::E4M3 | Self::E4M3Uz | Self::E5M2 | Self::E5M2Uz | Self::E8M0 => 8,
        }
    }

    pub fn per_byte(self) -> usize {
        8 / self.bits() as usize
    }

    pub fn codes(self) -> Codes {
        let floats =
            |fraction_bits, bias, largest, specials| Codes::Floats(Floats { fraction_bits, bias, largest, specials });
        let count = 1 << self.bits();
        match self {
            Self::I2 | Self::I4 => Codes::Integers { least: -count / 2, most: count / 2 - 1 },
            Self::U2 | Self::U4 => Codes::Integers { least: 0, most: count - 1 },
            Self::E2M1 => floats(1, 1, 6.0, Specials::None),
            Self::E2M3 => floats(3, 1, 7.5, Specials::None),
            Self::E3M2 => floats(2, 3, 28.0, Specials::None),
            Self::E4M3 => floats(3, 7, 448.0, Specials::Nan),
            Self::E4M3Uz => floats(3, 8, 240.0, Specials::NanForMinusZero),
            Self::E5M2 => floats(2, 15, 57344.0, Specials::Ieee),
            Self::E5M2Uz => floats(2, 16, 57344.0, Specials::NanForMinusZero),
            Self::E8M0 => Codes::PowersOfTwo,
            Self::Nf4 => Codes::Levels(&NF4),
            Self::Fp4 => Codes::Levels(&FP4),
        }
    }

    /// The dtype that holds its values.
    pub fn dtype(self) -> DType {
        match self.codes() {
            Codes::Integers { least: 0, .. } => DType::U8,
            Codes::Integers { .. } => DType::I8,
            _ => DType::F32,
        }
    }

    fn value(self, code: i32) -> f64 {
        let count = 1 << self.bits();
        match self.codes() {
            Codes::Integers { most, .. } => (if code > most { code - count } else { code }).into(),
            Codes::Floats(floats) if floats.specials == Specials::NanForMinusZero && code == count / 2 => f64::NAN,
            Codes::Floats(floats) if code >= count / 2 => -floats.magnitude(code - count / 2),
            Codes::Floats(floats) => floats.magnitude(code),
            Codes::PowersOfTwo if code == 255 => f64::NAN,
            Codes::PowersOfTwo => 2f64.powi(code - 127),
            Codes::Levels(levels) => levels[code as usize].into(),
        }
    }
}

impl Floats {
    /// The value of a code with no sign, as if the exponents had no end.
    fn unbounded(self, code: i32) -> f64 {
        let steps = 1 << self.fraction_bits;
        let fraction = f64::from(code % steps) / f64::from(steps);
        match code / steps {
            0 => fraction * 2f64.powi(1 - self.bias),
            exponent => (1.0 + fraction) * 2f64.powi(exponent - self.bias),
        }
    }

    fn magnitude(self, code: i32) -> f64 {
        match self.unbounded(code) {
            value if value <= self.largest => value,
            _ if self.specials == Specials::Ieee && self.unbounded(code - 1) == self.largest => f64::INFINITY,
            _ => f64::NAN,
        }
    }

    fn nearest(self, x: f64, saturate: bool) -> f64 {
        if x.is_nan() {
            return if self.specials == Specials::None { self.largest } else { x };
        }
        let is_enough = |&code: &i32| {
            let halfway = self.unbounded(code).midpoint(self.unbounded(code + 1));
            x.abs() < halfway || x.abs() == halfway && code % 2 == 0
        };
        let magnitude = (0..128).find(is_enough).map(|code| self.unbounded(code));
        match (magnitude.filter(|&magnitude| magnitude <= self.largest), self.specials) {
            (Some(0.0), Specials::NanForMinusZero) => 0.0,
            (Some(magnitude), _) => magnitude.copysign(x),
            (None, specials) if saturate || specials == Specials::None => self.largest.copysign(x),
            (None, Specials::Ieee) => f64::INFINITY.copysign(x),
            (None, _) => f64::NAN,
        }
    }
}

pub fn decode(bytes: &Tensor, format: Format) -> Tensor {
    let places = format.per_byte() as i32;
    let is_high_first = matches!(format.codes(), Codes::Levels(_));
    let value = |byte: i32, place: i32| {
        let place = if is_high_first { places - 1 - place } else { place };
        format.value(byte / (1 << (place * format.bits())) % (1 << format.bits()))
    };
    let mut shape = bytes.shape().to_vec();
    *shape.last_mut().expect("the composite checks the rank") *= format.per_byte();
    let values = bytes.to_vec::<i32>().into_iter().flat_map(|byte| (0..places).map(move |place| value(byte, place)));
    Tensor::from_scalars(format.dtype(), &shape, values)
}

/// The value of a float format that stands for `x`.
pub fn round_float(x: f64, format: Format, saturate: bool, toward: Toward) -> f64 {
    if let Codes::Floats(floats) = format.codes() {
        return floats.nearest(x, saturate);
    }
    let [least, most] = [0, 254].map(|code| format.value(code));
    let is_enough = |&power: &f64| match toward {
        Toward::Up => x.abs() <= power,
        Toward::Nearest => x.abs() < 1.5 * power,
        Toward::Down => x.abs() < 2.0 * power,
    };
    match (0..255).map(|code| format.value(code)).find(is_enough) {
        Some(power) if saturate || x.abs() >= least => power,
        None if saturate && !x.is_nan() => most,
        _ => f64::NAN,
    }
}

pub fn cast(x: &Tensor, format: Format, saturate: bool, toward: Toward) -> Tensor {
    let value = |element: Scalar| match format.codes() {
        Codes::Integers { least, most } if x.dtype().is_float() => {
            Some(element.to_f64().trunc()).filter(|whole| (least.into()..=most.into()).contains(whole)).unwrap_or(0.0)
        }
        Codes::Integers { .. } => format.value(element.cast(DType::U8).to_f64() as i32 % (1 << format.bits())),
        _ => round_float(element.to_f64(), format, saturate, toward),
    };
    Tensor::from_scalars(format.dtype(), x.shape(), x.scalars().map(value))
}
