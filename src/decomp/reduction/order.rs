//! Extremes, sorting and running totals along one axis.

use crate::decomp::Fused;
use crate::error::Result;
use crate::fused::order as kernel;
use crate::ir::{Args, Composite, Expr, Reduce, Scan, Values};
use crate::shape::{Dim, resolve_axis};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// The `k` largest or smallest elements along an axis, in order, and their positions.
    /// Of equal elements the first comes first, and NaN is the largest.
    pub struct TopK: "top_k"("x") { k: Dim = Dim::ONE, axis: i64 = -1, largest: bool = true }
}

impl Composite for TopK {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let axis = resolve_axis(self.axis, x.rank())?;
        let k = self.k;
        let size = x.dim(axis);
        let positions = match self.largest {
            // Reversing before and after a stable sort turns the order round, and leaves ties as they were.
            true => -x.reverse(&[axis]).argsort(axis).narrow(axis, size - k, k).reverse(&[axis]) + (size - 1),
            false => x.argsort(axis).narrow(axis, 0, k),
        };
        Ok(values![x.take_along(positions, axis), positions])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let k = self.k.known()? as usize;
        Some(resolve_axis(self.axis, x.shape().len()).map(|axis| kernel::top_k(x, axis, k, self.largest)))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 5]; k=2", "f32[4, n]; k=3, axis=0, largest=false", "i64[2, 9] in 0..3; k=5"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:TopK", "paddle:topk", "paddle:argsort"]
    }
}

/// The position of the largest or the smallest element: of a tie the first, or the `last`. NaN wins either way.
pub fn arg_extreme(x: Expr, axis: usize, largest: bool, last: bool) -> Expr {
    let key = match x.dtype().is_float() {
        _ if largest => x,
        true => -x,
        // Negating would leave the lowest integer, and an unsigned 0, where they are.
        false => !x,
    };
    if last { -key.reverse(&[axis]).argmax(axis) + (x.dim(axis) - 1) } else { key.argmax(axis) }
}

/// A running total, from the end for `reverse`, and without the element itself for `exclusive`.
pub fn cumulative(x: Expr, op: Scan, axis: usize, exclusive: bool, reverse: bool) -> Expr {
    let flipped: &[usize] = if reverse { &[axis] } else { &[] };
    let mut terms = x.widened().reverse(flipped);
    if exclusive {
        let over_nothing = match op {
            Scan::Sum | Scan::Linear => Reduce::Sum.identity(terms.dtype()),
            Scan::Prod => Reduce::Prod.identity(terms.dtype()),
            Scan::Max | Scan::LogSumExp => Reduce::Max.identity(terms.dtype()),
        };
        terms = terms.pad_axis(axis, 1, 0, over_nothing).narrow(axis, 0, x.dim(axis));
    }
    terms.scan(op, axis).reverse(flipped).cast_like(x)
}
