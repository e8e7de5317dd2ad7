//! Rounding to integers with a straight-through gradient. Every quantised integer is made here.

use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::quantize as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values, select};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `round(x) + zero` in `dtype`, with halves to even, saturated, and NaN as the lowest value. `zero` broadcasts onto
    /// `x`. The gradient passes straight through, but is 0 where the result is saturated.
    pub struct RoundToGrid: "round_to_grid"("x", "zero?") { dtype: DType = DType::U8 }
}

impl RoundToGrid {
    fn unsaturated<'g>(&self, args: Args<'_, 'g>) -> Expr<'g> {
        let x = args.get("x").widened();
        let rounded = x.round();
        args.optional("zero").map_or(rounded, |zero| rounded + zero.cast_like(x).broadcast_to(x.shape()))
    }
}

/// `round(x) + zero`, saturated to an integer type.
pub fn saturated<'g>(x: Expr<'g>, zero: Option<Expr<'g>>, dtype: DType) -> Expr<'g> {
    x.call_with(RoundToGrid { dtype }, &[zero])
}

impl Composite for RoundToGrid {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        args.float("x")?;
        ensure!(self.dtype.is_integer(), "it rounds to an integer type, not to {}", self.dtype);
        let y = self.unsaturated(args);
        let lowest = self.dtype.lowest();
        let y = select(y.gt(lowest), y.minimum(self.dtype.highest()), lowest);
        Ok(values![y.cast(self.dtype)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::round_to_grid(arg("x")?, arg("zero"), self.dtype)]))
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
        let dx = cotangents[0].map(|dy| select(fits, dy, 0.0));
        vec![dx, dx.zip(args.optional("zero")).map(|(dx, zero)| dx.sum_to(zero.shape()))]
    }

    fn overrides(&self) -> bool {
        true
    }
}
