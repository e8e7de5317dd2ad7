//! Tensors with no elements, which a runtime may refuse to make or to compute on.

use crate::ir::{Expr, Prim};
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
