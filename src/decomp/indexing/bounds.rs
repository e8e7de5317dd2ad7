//! How many steps of a range lie between its bounds.

use crate::decomp::math::elementary::ceil;
use crate::error::{Result, ensure};
use crate::ir::{Expr, Op, Prim};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::DType;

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

    /// `ceil((limit - start) / step)`, with floats divided in `precision`.
    pub fn count(&self, precision: DType) -> Result<Dim> {
        let Self(bounds @ [start, ..]) = *self;
        if bounds.iter().all(|bound| bound.constant().is_some()) {
            return self.constant_count(precision);
        }
        let [first, limit, step] = match bounds.map(whole_number) {
            _ if !start.dtype().is_float() => {
                let [first, limit, step] = bounds.map(|bound| bound.cast(DType::I64).computed_sizes());
                [first?[0], limit?[0], step?[0]]
            }
            [Some(first), Some(limit), Some(step)] if !start.dtype().is_half() => {
                // Up to here floats hold these numbers, and no quotient is near enough to an integer to be rounded to it.
                let is_wide = start.dtype() == DType::F64 && precision == DType::F64;
                let largest = Dim::from(1i64 << if is_wide { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS });
                for number in [first, limit, step, limit - first] {
                    let is_exact = Guard::AtMost(number.maximum(-number), largest);
                    start.builder().require(is_exact, || "it is too long to count exactly".to_owned())?;
                }
                [first, limit, step]
            }
            _ => return Ok(self.rounded_count(precision).maximum(0.0).cast(DType::I64).to_size("count")),
        };
        start
            .builder()
            .require(Guard::AtMost(Dim::ONE, step.maximum(-step)), || "its step must not be 0".to_owned())?;
        // Sizes divide rounding down.
        Ok((-((first - limit) / step)).maximum(0))
    }

    fn rounded_count(&self, precision: DType) -> Expr<'g> {
        let [start, limit, step] = self.0.map(|bound| bound.cast(precision));
        ceil((limit - start) / step)
    }

    fn constant_count(&self, precision: DType) -> Result<Dim> {
        let value = |x: Expr| x.constant().expect("the bounds are constants").get(0);
        let [start, limit, step] = self.0;
        let count = if start.dtype().is_float() {
            value(self.rounded_count(precision)).to_f64()
        } else {
            let [start, limit, step] = [start, limit, step].map(|bound| i128::from(value(bound)));
            ensure!(step != 0, "its step must not be 0");
            ((limit - start + step - step.signum()) / step) as f64
        };
        ensure!(count.is_finite(), "its bounds must be finite, and its step must not be 0");
        Ok(Dim::from(count.max(0.0) as i64))
    }
}

/// The integer that a float is, if it is a whole constant or a size that was cast.
fn whole_number(number: Expr) -> Option<Dim> {
    if let Some(value) = number.constant() {
        let value = value.get(0).to_f64();
        return (value.fract() == 0.0).then(|| Dim::from(value as i64));
    }
    match number.op() {
        Op::Prim(Prim::Cast(_)) => Some(number.operands()[0].sizes()?[0]),
        Op::Prim(Prim::Reshape(_)) => whole_number(number.operands()[0]),
        _ => None,
    }
}
