//! Rounding to integers with a straight-through gradient. Every quantised integer is made here.

use crate::decomp::{Fused, given};
use crate::error::{Result, ensure};
use crate::fused::quantize as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Type, Values, select};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `round(x) + zero` in `dtype`, with halves to even, saturated, and NaN as the lowest value. `zero` broadcasts onto
    /// `x`. The gradient passes straight through, but is 0 where the result is saturated. `exact` promises that the sum
    /// is an integer that fits, which leaves a cast.
    pub struct RoundToGrid: "round_to_grid"("x", "zero?") { dtype: DType = DType::U8, exact: bool = false }
}

impl RoundToGrid {
    fn unsaturated<'g>(&self, args: Args<'_, 'g>) -> Expr<'g> {
        let x = args.get(0).widened();
        let rounded = if self.exact { x } else { x.round() };
        args.optional(1).map_or(rounded, |zero| rounded + zero.cast_like(x).broadcast_to(x.shape()))
    }

    fn apply<'g>(self, x: Expr<'g>, zero: Option<Expr<'g>>) -> Expr<'g> {
        let ty = Type::new(self.dtype, x.shape());
        x.builder().call(self, &[Some(x), zero]).map_or_else(|error| x.builder().placeholder(error, ty), |y| y[0])
    }
}

/// `round(x) + zero`, saturated to an integer type.
pub fn saturated<'g>(x: Expr<'g>, zero: Option<Expr<'g>>, dtype: DType) -> Expr<'g> {
    RoundToGrid { dtype, exact: false }.apply(x, zero)
}

/// Floats that hold quantised integers, as those integers. A plain cast would stop their gradient.
pub fn as_integers(x: Expr, dtype: DType) -> Expr {
    RoundToGrid { dtype, exact: true }.apply(x, None)
}

impl Composite for RoundToGrid {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        args.float(0)?;
        ensure!(self.dtype.is_integer(), "it rounds to an integer type, not to {}", self.dtype);
        let (y, lowest) = (self.unsaturated(args), self.dtype.lowest());
        let y = if self.exact { y } else { select(y.gt(lowest), y.minimum(self.dtype.highest()), lowest) };
        Ok(values![y.cast(self.dtype)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::round_to_grid(args[0].as_ref()?, given(args, 1), self.dtype)]))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in -300..300, u8[3] in 0..200", "f16[n, 5] in -200..200; dtype=i8"]
    }
}

impl Gradient for RoundToGrid {
    fn pull_back<'g>(&self, Pullback { args, cotangents, .. }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let y = self.unsaturated(args);
        let fits = y.ge(self.dtype.lowest()) & y.le(self.dtype.highest());
        let dx = cotangents[0].map(|dy| if self.exact { dy } else { select(fits, dy, 0.0) });
        vec![dx, dx.zip(args.optional(1)).map(|(dx, zero)| dx.sum_to(zero.shape()))]
    }

    fn overrides(&self) -> bool {
        true
    }
}
