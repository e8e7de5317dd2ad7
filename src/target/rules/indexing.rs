//! Scatters whose indices may repeat.

use crate::ir::{Expr, Prim, Reduce, Type};
use crate::shape::Shape;
use crate::target::rule::Operation;
use crate::tensor::DType;

/// For a runtime that may replace elements in any order. Every update of one place becomes a copy of the last.
pub fn scatter_in_any_order<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Scatter { axis, batch, combine: None }, &[x, indices, updates]) = (op.prim, op.args) else {
        return None;
    };
    let picks = Shape::from(&indices.shape()[batch..]).numel();
    if picks.surely_at_most(1) || updates.splat().is_some() {
        return None;
    }
    let batches = Shape::from(&indices.shape()[..batch]);
    let indices = indices.reshape(batches.splice(batch..batch, &[picks]));
    let updates = updates.reshape(x.shape().with(axis, picks));
    let places = op.builder.full(Type::new(DType::I64, indices.shape().with(batch, x.dim(axis))), 0);
    let last = places.scatter(indices, op.builder.positions(indices.shape(), batch), batch, batch, Some(Reduce::Max));
    Some(op.on(&[x, indices, updates.gather(last.gather(indices, batch, batch), axis, batch)]))
}
