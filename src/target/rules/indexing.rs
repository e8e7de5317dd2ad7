//! Gathers and scatters. Those that compare their indices with every place pass over one that is out of range.

use crate::ir::{Expr, Prim, Reduce, Type, concat, select};
use crate::shape::Shape;
use crate::target::rule::Operation;
use crate::tensor::{DType, Scalar};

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

/// A gather or a scatter in its plainest form: x is `[batch, before, places, after]`, and the indices are `[batch, picks]`.
#[derive(Clone, Copy)]
pub struct Indexed<'g> {
    pub x: Expr<'g>,
    pub indices: Expr<'g>,
}

impl<'g> Indexed<'g> {
    pub fn of(op: &Operation<'_, 'g>) -> Option<Self> {
        let (&Prim::Gather { axis, batch } | &Prim::Scatter { axis, batch, .. }) = op.prim else { return None };
        let shape = op.args[0].shape();
        let runs = [0..batch, batch..axis, axis..axis + 1, axis + 1..shape.rank()];
        let x = op.args[0].reshape(runs.map(|run| Shape::from(&shape[run]).numel()));
        Some(Self { x, indices: op.args[1].flatten_around(batch) })
    }

    /// The shape of what is gathered, and of a scatter's updates.
    pub fn picked(self) -> Shape {
        self.x.shape().with(2, self.indices.dim(1))
    }

    /// `[batch, picks, places]`: whether a pick names a place.
    fn hits(self) -> Expr<'g> {
        let shape = self.indices.shape().splice(2..2, &[self.x.dim(2)]);
        self.indices.spread(shape, &[2]).eq(self.x.builder().positions(shape, 2))
    }

    /// `[batch, before, picks, places, after]`: a tensor that lacks one of axes 2 and 3 where there is a hit, else `otherwise`.
    fn where_hit(self, values: Expr<'g>, lacking: usize, otherwise: Scalar) -> Expr<'g> {
        let shape = self.x.shape().splice(2..2, &[self.indices.dim(1)]);
        select(self.hits().spread(shape, &[1, 4]), values.spread(shape, &[lacking]), otherwise)
    }

    /// The product with the hits, over their axis `summed` and axis 2 of the values. What is not finite is counted apart,
    /// since a miss would make NaN of it.
    fn times_hits(self, values: Expr<'g>, summed: usize) -> Expr<'g> {
        let hits = self.hits().cast_like(values);
        let product = |values: Expr<'g>| hits.dot(values, [&[0], &[0]], [&[summed], &[2]]).move_axis(1, 2);
        if !values.dtype().is_float() {
            return product(values);
        }
        let flagged = |is_clear| product(select(is_clear, 0, values.full_like(1))).gt(0);
        let is_below_top = values.lt(f64::INFINITY);
        let is_above_bottom = values.gt(f64::NEG_INFINITY);
        let y = product(select(is_below_top, select(is_above_bottom, values, 0), 0));
        let y = select(flagged(is_below_top), f64::INFINITY, y);
        y + select(flagged(is_above_bottom), f64::NEG_INFINITY, y.full_like(0))
    }
}

/// The batch joins the axis that is indexed. An index out of range stays so.
pub fn gather_without_batch<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let Prim::Gather { batch: 1.., .. } = op.prim else { return None };
    let Indexed { x, indices } = Indexed::of(op)?;
    let places = x.dim(2);
    let starts = (op.builder.iota(x.dim(0)) * places).spread(indices.shape(), &[1]);
    let beyond = x.dim(0) * places;
    let flat = select(indices.lt(0), beyond, select(indices.lt(places), indices + starts, beyond));
    Some(swapped(swapped(x).merge_axes(1..3).gather(flat, 1, 0)).reshape(op.ty.shape))
}

/// With its first two axes in each other's place.
fn swapped(x: Expr) -> Expr {
    if x.dim(0) == 1 || x.dim(1) == 1 { x.reshape(x.shape().pick(&[1, 0, 2, 3])) } else { x.move_axis(0, 1) }
}

/// The sum over all places of the one that is hit.
pub fn gather_by_comparing<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let indexed = Indexed::of(op).filter(|_| matches!(op.prim, Prim::Gather { .. }) && op.dtype() != DType::Bool)?;
    Some(indexed.where_hit(indexed.x, 2, 0.into()).sum(&[3]).reshape(op.ty.shape))
}

/// The same as a matrix product.
pub fn gather_by_dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let indexed = Indexed::of(op).filter(|_| matches!(op.prim, Prim::Gather { .. }) && op.dtype() != DType::Bool)?;
    Some(indexed.times_hits(indexed.x, 2).reshape(op.ty.shape))
}

/// Each place combines the updates that hit it.
pub fn scatter_by_comparing<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Scatter { combine: Some(combine), .. }, &[x, _, updates]) = (op.prim, op.args) else { return None };
    let indexed = Indexed::of(op)?;
    let landed = indexed.where_hit(updates.reshape(indexed.picked()), 3, combine.identity(x.dtype()));
    Some(x.binary(Prim::Binary(combine.binary()), landed.reduce(combine, &[2]).reshape(x.shape()).into()))
}

/// The same as a matrix product, for a sum.
pub fn scatter_by_dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Scatter { combine: Some(Reduce::Sum), .. }, &[x, _, updates]) = (op.prim, op.args) else { return None };
    let indexed = Indexed::of(op)?;
    Some(x + indexed.times_hits(updates.reshape(indexed.picked()), 1).reshape(x.shape()))
}

/// Each place reads the last update that hits it, or else itself.
pub fn scatter_by_gather<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Scatter { combine: None, .. }, &[_, _, updates]) = (op.prim, op.args) else { return None };
    let indexed = Indexed::of(op)?;
    let hits = indexed.hits();
    let places = op.builder.positions(hits.shape().without(&[1]), 1);
    let after_places = (op.builder.iota(hits.dim(1)) + hits.dim(2)).broadcast_in(hits.shape(), &[1]);
    let source = select(hits, after_places, 0).max(&[1]).maximum(places);
    Some(concat(&[indexed.x, updates.reshape(indexed.picked())], 2).gather(source, 2, 1).reshape(op.ty.shape))
}
