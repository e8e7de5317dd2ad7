//! Maxima and minima that pass NaN on, for runtimes that drop it.

use crate::ir::{Binary, Expr, Prim, Reduce, select};
use crate::target::rule::Operation;
use crate::tensor::DType;

/// Of two operands.
pub fn extreme_of_pair<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let Prim::Binary(Binary::Max | Binary::Min) = op.prim else { return None };
    let may_be_nan = |x: &&Expr| x.splat().is_none_or(|value| value.to_f64().is_nan());
    let keeping = |y, &x: &Expr<'g>| select(x.is_nan(), x, y);
    op.dtype().is_float().then(|| op.args.iter().filter(may_be_nan).fold(op.on(op.args), keeping))
}

/// Over axes.
pub fn extreme_over_axes<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reduce { op: Reduce::Max | Reduce::Min, axes }, &[x]) = (op.prim, op.args) else { return None };
    x.dtype().is_float().then(|| select(x.is_nan().max(axes), f64::NAN, op.on(&[x])))
}

/// In a scatter. The NaNs of the base are put back, and those of the updates are added.
pub fn extreme_in_scatter<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let &Prim::Scatter { axis, batch, combine: Some(Reduce::Max | Reduce::Min) } = op.prim else { return None };
    let &[base, indices, updates] = op.args else { return None };
    op.dtype().is_float().then(|| {
        let nans = select(updates.is_nan(), updates, 0);
        select(base.is_nan(), base, op.on(op.args)).scatter(indices, nans, axis, batch, Some(Reduce::Sum))
    })
}

/// The position of the first NaN, where there is one.
pub fn argmax<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::ArgMax { axis }, &[x]) = (op.prim, op.args) else { return None };
    let first_nan = || x.is_nan().cast(DType::U8).argmax(axis);
    x.dtype().is_float().then(|| select(x.is_nan().max(&[axis]), first_nan(), x.argmax(axis)))
}

/// For a runtime with no `argmax`: the least position that holds the maximum or a NaN.
pub fn argmax_by_comparing<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::ArgMax { axis }, &[x]) = (op.prim, op.args) else { return None };
    let top = x.max(&[axis]).spread(x.shape(), &[axis]);
    let positions = select(x.eq(top) | x.is_nan(), op.builder.positions(x.shape(), axis), x.dim(axis));
    Some(positions.reduce(Reduce::Min, &[axis]))
}
