//! Reductions and sorting, from other reductions or from elementwise ops.

use super::arithmetic::mirrored;
use super::contraction::grouped;
use crate::ir::{Expr, Prim, Reduce, Scan, Type, select};
use crate::shape::{Dim, other_axes};
use crate::target::rule::Operation;
use crate::tensor::DType;

/// The reduction's kind, and its operand as `[results, terms]`.
fn in_rows<'g>(op: &Operation<'_, 'g>) -> Option<(Reduce, Expr<'g>)> {
    let (&Prim::Reduce { op: kind, ref axes }, &[x]) = (op.prim, op.args) else { return None };
    (x.dtype() != DType::Bool).then(|| (kind, grouped(x, &[&other_axes(x.rank(), axes), axes])))
}

/// Each of `max` and `min` by the other.
pub fn by_opposite<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reduce { op: kind, axes }, &[x]) = (op.prim, op.args) else { return None };
    let opposite = match kind {
        Reduce::Max => Reduce::Min,
        Reduce::Min => Reduce::Max,
        Reduce::Sum | Reduce::Prod => return None,
    };
    Some(mirrored(mirrored(x).reduce(opposite, axes)))
}

/// One half is combined with the other until one term is left. An odd one out waits for the end.
pub fn by_halving<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (kind, mut rows) = in_rows(op)?;
    let combine = |a: Expr<'g>, b: Expr<'g>| a.binary(Prim::Binary(kind.binary()), b.into());
    let mut terms = rows.dim(1).known()?;
    let mut left_over = Vec::new();
    while terms > 0 {
        left_over.extend((terms % 2 == 1).then(|| rows.narrow(1, terms - 1, 1)));
        terms /= 2;
        rows = combine(rows.narrow(1, 0, terms), rows.narrow(1, terms, terms));
    }
    let identity = || op.builder.full(op.ty, kind.identity(op.ty.dtype));
    Some(left_over.into_iter().reduce(combine).map_or_else(identity, |y| y.reshape(op.ty.shape)))
}

/// The last of the running results, after the identity.
pub fn by_scan<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (kind, rows) = in_rows(op)?;
    let scan = match kind {
        Reduce::Sum => Scan::Sum,
        Reduce::Prod => Scan::Prod,
        Reduce::Max => Scan::Max,
        Reduce::Min => return None,
    };
    Some(
        rows.pad_axis(1, 1, 0, kind.identity(op.ty.dtype)).scan(scan, 1).narrow(1, rows.dim(1), 1).reshape(op.ty.shape),
    )
}

/// A product with ones.
pub fn sum_by_dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Reduce::Sum, rows) = in_rows(op)? else { return None };
    let ones = op.builder.full(Type::new(op.ty.dtype, [rows.dim(1), Dim::ONE]), 1);
    Some(rows.dot(ones, [&[], &[]], [&[1], &[0]]).reshape(op.ty.shape))
}

/// The mean times the count, if there is a term.
pub fn sum_by_mean<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reduce { op: Reduce::Sum, axes }, &[x]) = (op.prim, op.args) else { return None };
    let count = x.shape().pick(axes).numel();
    (x.dtype().is_float() && Dim::ONE.surely_at_most(count)).then(|| x.mean(axes) * count)
}

/// An element's place is the count of those that come before it. This compares every pair.
pub fn argsort<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::ArgSort { axis }, &[x]) = (op.prim, op.args) else { return None };
    let pairs = x.shape().splice(axis..axis, &[x.dim(axis)]);
    let [own, other] = [axis + 1, axis].map(|lacking| x.spread(pairs, &[lacking]));
    let [own_position, other_position] = [axis, axis + 1].map(|axis| op.builder.positions(pairs, axis));
    let precedes = |a: Expr<'g>, b: Expr<'g>| if x.dtype().is_float() { a.lt(b) | a.eq(a) & !b.eq(b) } else { a.lt(b) };
    let is_before = precedes(other, own) | !precedes(own, other) & other_position.lt(own_position);
    let places = is_before.cast(DType::I64).sum(&[axis + 1]).spread(pairs, &[axis + 1]);
    Some(select(places.eq(other_position), own_position, 0).sum(&[axis]))
}
