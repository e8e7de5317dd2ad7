//! Integers of under 8 bits, and floats of 8 or fewer. They are stored as bytes, and computed with as i8, u8 or f32.

use super::round::saturated;
use crate::decomp::Fused;
use crate::error::{Result, bail, ensure};
use crate::fused::narrow::{self as kernel, Floats, Specials};
pub use crate::fused::narrow::{Codes, Format, Toward};
use crate::ir::{Args, Composite, Expr, Op, Values, select};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// The numbers that `bytes` hold along their last axis, as i8, u8 or f32. The first lies in a byte's lowest bits,
    /// but for the `bnb` formats in its highest. A number of 6 bits has a byte to itself.
    pub struct Decode: "decode"("bytes") { format: Format = Format::U4 }

    /// `x` cast to a format, as the values that `decode` gives. Floats round halves to even with a straight-through
    /// gradient, and with `saturate` stop at the largest. `float8e8m0` rounds `toward` a side, and has no gradient.
    /// To an integer format, an integer wraps, and a float is cut to a whole number, or to 0 if that does not fit.
    pub struct CastNarrow: "cast_narrow"("x") {
        format: Format = Format::E4M3,
        saturate: bool = true,
        toward: Toward = Toward::Up,
    }
}

/// `x.gather(indices, axis, 0)`, which decodes only what it takes.
pub fn gather_stored<'g>(x: Expr<'g>, indices: Expr<'g>, axis: usize) -> Expr<'g> {
    match &x.op() {
        Op::Call(call)
            if axis + 1 < x.rank()
                && let Some(decode) = call.op.downcast::<Decode>() =>
        {
            x.operands()[0].gather(indices, axis, 0).call(decode.clone())
        }
        _ => x.gather(indices, axis, 0),
    }
}

/// A byte for each code.
fn unpacked(bytes: Expr, format: Format) -> Expr {
    let mask = (1 << format.bits()) - 1;
    if format.per_byte() == 1 {
        return if format.bits() == 8 { bytes } else { bytes & mask };
    }
    let mut shifts: Vec<u8> = (0..8).step_by(format.bits() as usize).collect();
    if let Codes::Levels(_) = format.codes() {
        shifts.reverse();
    }
    let last = bytes.rank() - 1;
    let shifts = bytes.builder().constant(Tensor::new(&[shifts.len()], shifts));
    ((bytes.unsqueeze(&[last + 1]) >> shifts) & mask).merge_axes(last..last + 2)
}

/// Two's complement, for the integers from `least` on.
fn signed(codes: Expr, least: i32) -> Expr {
    if least == 0 { codes } else { (codes ^ -least).cast(DType::I8) + least }
}

/// `2^exponent` in f32, for an exponent below 32.
fn power_of_two(exponent: Expr) -> Expr {
    (exponent.builder().scalar(DType::U32, 1) << exponent.cast(DType::U32)).cast(DType::F32)
}

fn decode_floats(codes: Expr, bits: i32, Floats { fraction_bits, bias, largest, specials }: Floats) -> Expr {
    let sign_bit = 1 << (bits - 1);
    let exponent = (codes & (sign_bit - 1)) >> fraction_bits;
    let fraction = (codes & ((1 << fraction_bits) - 1)).cast(DType::F32);
    // A subnormal has no leading 1, and the steps of exponent 1.
    let steps = select(exponent.eq(0), fraction * 2.0, fraction + (1 << fraction_bits));
    let magnitude = steps * power_of_two(exponent) * 2f64.powi(-bias - fraction_bits);
    let magnitude = match specials {
        Specials::None => magnitude,
        Specials::Nan => select(magnitude.gt(largest), f64::NAN, magnitude),
        Specials::NanForMinusZero => select(codes.eq(sign_bit), f64::NAN, magnitude),
        Specials::Ieee => {
            let special = select(fraction.eq(0.0), magnitude.full_like(f64::INFINITY), f64::NAN);
            select(magnitude.gt(largest), special, magnitude)
        }
    };
    select(codes.ge(sign_bit), -magnitude, magnitude)
}

/// `2^(code - 127)`, from factors that are all normal numbers.
fn decode_powers(codes: Expr) -> Expr {
    let has = |bit: i32| (codes & bit).ne(0);
    let times = |y, bit| select(has(bit), y * 2f64.powi(bit), y);
    let low = [32, 64].into_iter().fold(power_of_two(codes & 31), times);
    select(codes.eq(255), f64::NAN, select(has(128), low * 2.0, low * 2f64.powi(-126) * 0.5))
}

impl Composite for Decode {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let bytes = args.get("bytes");
        ensure!(bytes.dtype() == DType::U8 && bytes.rank() > 0, "it needs u8 with an axis, but has {}", bytes.ty());
        let codes = unpacked(bytes, self.format);
        Ok(values![match self.format.codes() {
            Codes::Integers { least, .. } => signed(codes, least),
            Codes::Floats(floats) => decode_floats(codes, self.format.bits(), floats),
            Codes::PowersOfTwo => decode_powers(codes),
            Codes::Levels(levels) => args.builder().constant(Tensor::new(&[16], levels.to_vec())).gather(codes, 0, 0),
        }])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::decode(args[0].as_ref()?, self.format)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "u8[2, 8] in 0..256; format=int4",
            "u8[n, 99] in 0..256; format=float8e4m3fn",
            "u8[9] in 0..256; format=uint2",
            "u8[99] in 0..256; format=float4e2m1",
            "u8[99] in 0..256; format=float6e3m2",
            "u8[999] in 0..256; format=float8e5m2",
            "u8[999] in 0..256; format=float8e5m2fnuz",
            "u8[999] in 1..256; format=float8e8m0",
            "u8[n] in 0..256; format=bnb_nf4",
        ]
    }
}

/// The largest of `2^bits` powers of two, from `2^least` on, that is not above a magnitude; or else the first.
fn binade(magnitude: Expr, least: i32, bits: i32) -> Expr {
    let raise = |power, bit: i32| {
        let higher = power * 2f64.powi(1 << bit);
        select(magnitude.ge(higher), higher, power)
    };
    (0..bits).rev().fold(magnitude.full_like(2f64.powi(least)), raise)
}

fn round_to_floats(x: Expr, bits: i32, floats: Floats, saturate: bool) -> Expr {
    let Floats { fraction_bits, bias, largest, specials } = floats;
    let step = binade(x.abs(), 1 - bias, bits - 1 - fraction_bits) * 2f64.powi(-fraction_bits);
    // An integer has no -0, so where the format has one the sign is put back afterwards.
    let is_negative = x.lt(0.0) | (1.0 / x).lt(0.0);
    let sign = (specials != Specials::NanForMinusZero).then(|| select(is_negative, x.full_like(-1.0), 1.0));
    let turned = |x| sign.map_or(x, |sign| sign * x);
    let y = turned(saturated(turned(x) / step, None, DType::I8).cast_like(x) * step);
    let (overflow, nan) = match specials {
        Specials::None => (largest, largest),
        _ if saturate => (largest, f64::NAN),
        Specials::Ieee => (f64::INFINITY, f64::NAN),
        Specials::Nan | Specials::NanForMinusZero => (f64::NAN, f64::NAN),
    };
    let end = select(x.lt(0.0), x.full_like(-overflow), overflow);
    // Within the step above the largest number, so that the gradient is smooth there.
    let is_beyond = y.abs().gt(largest * (1.0 + 2f64.powi(-fraction_bits - 2)));
    select(x.is_nan(), nan, select(is_beyond, end, y))
}

fn round_to_powers(x: Expr, saturate: bool, toward: Toward) -> Expr {
    let [least, most] = [-127, 127].map(|exponent| 2f64.powi(exponent));
    let magnitude = x.cast(DType::F64).abs();
    let below = binade(magnitude, -127, 8);
    let y = match toward {
        Toward::Up => select(magnitude.gt(below), below * 2.0, below),
        Toward::Nearest => select(magnitude.ge(below * 1.5), below * 2.0, below),
        Toward::Down => below,
    };
    let fits = if saturate { !magnitude.is_nan() } else { magnitude.ge(least) & y.le(most) };
    select(fits, y.minimum(most), f64::NAN)
}

impl Composite for CastNarrow {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let Self { format, saturate, toward } = *self;
        let x = args.get("x");
        let real = if x.dtype().is_float() { x.widened() } else { x.cast(DType::F64) };
        let y = match format.codes() {
            Codes::Integers { least, most } if x.dtype().is_float() => {
                select(real.gt(least - 1) & real.lt(most + 1), real, 0.0)
            }
            Codes::Integers { least, most } => signed(x.cast(DType::U8) & (most - least), least),
            Codes::Floats(floats) => round_to_floats(real, format.bits(), floats, saturate),
            Codes::PowersOfTwo => round_to_powers(x, saturate, toward),
            Codes::Levels(_) => bail!("{} can only be decoded", format.name()),
        };
        Ok(values![y.cast(format.dtype())])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        // Central differences pass f64, and an f32 result would drown their step.
        let x = args[0].as_ref().filter(|x| x.dtype() != DType::F64)?;
        Some(Ok(vec![kernel::cast(x, self.format, self.saturate, self.toward)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 9] in -7..7; format=float4e2m1",
            "f32[n] in -20..20; format=int4",
            "f32[40] in -600..600",
            "f16[40] in -0.02..0.02; format=float8e4m3fnuz",
            "i32[40] in -70000..70000; format=float8e5m2, saturate=false",
            "i32[9] in -99..99; format=int2",
            "i32[40] in 0..99; format=float8e8m0, saturate=false, toward=nearest",
        ]
    }
}
