//! Tensors with no elements, which a runtime may refuse to make or to compute on.

use crate::ir::{ConvRole, Expr, Prim, Reduce};
use crate::shape::{Dim, Shape};
use crate::target::rule::Operation;

fn is_empty(shape: Shape) -> bool {
    shape.contains(&Dim::ZERO)
}

/// An empty result needs no operands.
pub fn result<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    is_empty(op.ty.shape).then(|| op.builder.full(op.ty, 0))
}

/// A convolution of nothing sums no products.
pub fn convolution<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let Prim::Conv(_) = op.prim else { return None };
    op.args.iter().any(|x| is_empty(x.shape())).then(|| op.builder.full(op.ty, 0))
}

/// A scatter of nothing changes nothing.
pub fn scatter<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Scatter { .. }, &[x, _, updates]) = (op.prim, op.args) else { return None };
    is_empty(updates.shape()).then_some(x)
}

/// For a runtime with no maximum or minimum of nothing. An axis gets the identity in the runs where it is empty.
pub fn extreme<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reduce { op: kind @ (Reduce::Max | Reduce::Min), axes }, &[x]) = (op.prim, op.args) else { return None };
    let filled = |x: Expr<'g>, &axis: &usize| x.pad_axis(axis, 0, x.dim(axis).less_than(1), kind.identity(x.dtype()));
    let may_be_empty = axes.iter().any(|&axis| !Dim::ONE.surely_at_most(x.dim(axis)));
    may_be_empty.then(|| op.on(&[axes.iter().fold(x, filled)]))
}

/// For a runtime with no convolution of no channels. Each group gets one of zeros in the runs where it has none.
pub fn channels<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Conv(conv), &[x, w]) = (op.prim, op.args) else { return None };
    if conv.role == ConvRole::Filter || Dim::ONE.surely_at_most(x.dim(1)) {
        return None;
    }
    let added = (x.dim(1) / conv.groups).less_than(1);
    let w = match conv.role {
        ConvRole::Output => w.pad_axis(1, 0, added, 0),
        _ => w.pad_axis(0, 0, added * conv.groups, 0),
    };
    Some(op.on(&[x.pad_axis(1, 0, added * conv.groups, 0), w]))
}
