//! How many steps of a range lie between its bounds.

use crate::decomp::math::elementary::ceil;
use crate::error::{Error, Result, ensure};
use crate::ir::Expr;
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::DType;

/// A count is computed at compile time only if it is exact for sizes of at least this many bits.
const SIZE_BITS: u32 = 16;

/// The 0-D start, limit and step of a range.
pub struct Bounds<'g>([Expr<'g>; 3]);

impl<'g> Bounds<'g> {
    pub fn new(start: Expr<'g>, limit: Expr<'g>, step: Expr<'g>) -> Result<Self> {
        let same = start.dtype() == limit.dtype() && start.dtype() == step.dtype();
        ensure!(same, "its bounds must have one dtype, but they are {}, {} and {}", start.ty(), limit.ty(), step.ty());
        let builder = start.builder();
        let bounds = [start, limit, step].map(|bound| bound.reshape(Shape::scalar()));
        Ok(Self(bounds.map(|bound| bound.constant().map_or(bound, |value| builder.constant(value)))))
    }

    /// The operands of [`Range`](super::range::Range).
    pub fn start_and_step(&self) -> [Option<Expr<'g>>; 2] {
        let [start, _, step] = self.0;
        [Some(start), Some(step)]
    }

    /// `ceil((limit - start) / step)`, with floats divided in `precision`. `unknown` gives the error for a bound that
    /// keeps the count from being known.
    pub fn count(&self, precision: DType, unknown: impl FnOnce(Expr<'g>) -> Error) -> Result<Dim> {
        let Self(bounds @ [start, ..]) = *self;
        let Some(dynamic) = bounds.into_iter().find(|bound| bound.constant().is_none()) else {
            return self.constant_count(precision);
        };
        let exact_bits = if precision == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS };
        let mut fractions = [(Dim::ZERO, 1); 3];
        for (fraction, bound) in fractions.iter_mut().zip(bounds) {
            match binary_fraction(bound, exact_bits - SIZE_BITS) {
                Some(found) => *fraction = found,
                None => return Err(unknown(if bound.constant().is_some() { dynamic } else { bound })),
            }
        }
        let unit = fractions.iter().fold(1, |unit, &(_, denominator)| unit.max(denominator));
        let [first, limit, step] = fractions.map(|(numerator, denominator)| numerator * (unit / denominator));
        ensure!(step != 0, "its step must not be 0");
        let span = limit - first;
        if unit > 1 {
            // Below this, no quotient is near enough to an integer to be rounded to it.
            let is_exact = Guard::AtMost(span.maximum(-span), Dim::from(1i64 << exact_bits));
            start.builder().require(is_exact, || "it is too long to count exactly".to_owned())?;
        }
        // Sizes divide rounding down.
        Ok((-(-span / step)).maximum(0))
    }

    fn constant_count(&self, precision: DType) -> Result<Dim> {
        let value = |x: Expr| x.constant().expect("the bounds are constants").get(0);
        let [start, limit, step] = self.0;
        let count = if start.dtype().is_float() {
            let [start, limit, step] = self.0.map(|bound| bound.cast(precision));
            value(ceil((limit - start) / step)).to_f64()
        } else {
            let [start, limit, step] = [start, limit, step].map(|bound| i128::from(value(bound)));
            ensure!(step != 0, "its step must not be 0");
            ((limit - start + step - step.signum()) / step) as f64
        };
        ensure!(count.is_finite(), "its bounds must be finite, and its step must not be 0");
        Ok(Dim::from(count.max(0.0) as i64))
    }
}

/// A number as a size over a power of two of at most `bits` bits, which a float holds without rounding.
fn binary_fraction(number: Expr, bits: u32) -> Option<(Dim, i64)> {
    let mut denominators = (0..=bits).map(|power| 1i64 << power);
    if let Some(value) = number.constant().filter(|value| value.dtype().is_float()) {
        let scaled = |denominator: i64| value.get(0).to_f64() * denominator as f64;
        let denominator = denominators.find(|&denominator| scaled(denominator).fract() == 0.0)?;
        return Some((Dim::from(scaled(denominator) as i64), denominator));
    }
    let [numerator, denominator] = number.widened().fractions()?[0];
    Some((numerator, denominators.find(|&power| denominator == power)?))
}
