//! Primitives on fewer axes, between reshapes. Those reshapes join the ones of the neighbouring nodes.

use itertools::Itertools;

use super::indexing::Indexed;
use super::movement::aligned;
use super::products::matrices;
use crate::ir::{Expr, Prim, Values, concat};
use crate::shape::{Axes, Dim, Shape};
use crate::target::rule::Operation;

/// Which of the sizes before and after an axis are kept as axes of their own, and the axis among them.
fn around(shape: Shape, axis: usize) -> (Shape, usize) {
    let [before, after] =
        [&shape[..axis], &shape[axis + 1..]].map(|sizes| Some(Shape::from(sizes).numel()).filter(|&size| size != 1));
    ([before, Some(shape[axis]), after].into_iter().flatten().collect(), usize::from(before.is_some()))
}

/// Computes along one axis with the others merged. That axis may change its size, or be dropped.
fn along<'g>(x: Expr<'g>, axis: usize, compute: impl FnOnce(Expr<'g>, usize) -> Expr<'g>) -> Expr<'g> {
    let (merged, at) = around(x.shape(), axis);
    let y = compute(x.reshape(merged), at);
    y.reshape(if y.rank() == merged.rank() { x.shape().with(axis, y.dim(at)) } else { x.shape().without(&[axis]) })
}

/// The first axes become one.
pub fn elementwise<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let excess = op.ty.shape.rank().checked_sub(op.max_rank).filter(|_| op.prim.is_elementwise())?;
    Some(op.on(&op.args.iter().map(|x| x.merge_axes(0..excess + 1)).collect::<Values>()).reshape(op.ty.shape))
}

/// A draw depends on an element's position alone.
pub fn random<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let &Prim::Random { dtype, shape, stream, seed } = op.prim else { return None };
    Some(op.builder.apply(Prim::Random { dtype, shape: [shape.numel()].into(), stream, seed }, &[]).reshape(shape))
}

/// Neighbouring axes that all repeat, or all stay, become one. If they are still too many, one repeats at a time.
pub fn broadcast<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Broadcast { shape, ref axes }, &[x]) = (op.prim, op.args) else { return None };
    let sizes = aligned(x, axes, shape.rank()).shape().dims().iter().copied().zip(shape.dims().iter().copied());
    let merged = sizes.filter(|&(_, to)| to != 1).coalesce(|a, b| {
        let are_alike = a.0 == a.1 && b.0 == b.1 || a.0 == 1 && b.0 == 1;
        if are_alike { Ok((a.0 * b.0, a.1 * b.1)) } else { Err((a, b)) }
    });
    let (from, to): (Vec<Dim>, Vec<Dim>) = merged.unzip();
    let x = x.reshape(from);
    let repeated =
        |x: Expr<'g>, (axis, &size): (usize, &Dim)| along(x, axis, |x, at| x.broadcast_to(x.shape().with(at, size)));
    let y = if to.len() <= op.max_rank { x.broadcast_to(to) } else { to.iter().enumerate().fold(x, repeated) };
    Some(y.reshape(shape))
}

/// Moves runs of neighbouring axes into another order. Those of size 1 need no moving.
fn transposed_runs<'g>(x: Expr<'g>, order: &[usize]) -> Expr<'g> {
    let real = (0..x.rank()).filter(|&axis| x.dim(axis) != 1).collect_vec();
    let places = order.iter().filter_map(|axis| real.binary_search(axis).ok()).collect_vec();
    let runs = places.chunk_by(|a, b| a + 1 == *b).collect_vec();
    let old_runs = runs.iter().copied().sorted().collect_vec();
    let sizes: Shape =
        old_runs.iter().map(|run| run.iter().map(|&place| x.dim(real[place])).product::<Dim>()).collect();
    let moves: Axes = runs.iter().filter_map(|run| old_runs.binary_search(run).ok()).collect();
    x.reshape(sizes).transpose(&moves).reshape(x.shape().pick(order))
}

/// Axes that stay neighbours move as one.
pub fn transpose_of_runs<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Transpose(order), &[x]) = (op.prim, op.args) else { return None };
    Some(transposed_runs(x, order))
}

/// Moves these old axes, one after the other, each to its place.
fn moved<'g>(x: Expr<'g>, moves: impl Iterator<Item = (usize, usize)>) -> Option<Expr<'g>> {
    let mut current = x.axes();
    moves.into_iter().try_fold(x, |x, (old, place)| {
        let from = current.iter().position(|&axis| axis == old)?;
        let mut order = x.axes();
        for axes in [&mut order, &mut current] {
            axes[place..=from].rotate_right(1);
        }
        Some(transposed_runs(x, &order))
    })
}

/// One axis after the other takes its place, which needs four axes.
pub fn transpose_in_order<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Transpose(order), &[x]) = (op.prim, op.args) else { return None };
    moved(x, order.iter().copied().zip(0..))
}

/// One axis after the other goes to the front, from the last, which needs three axes.
pub fn transpose_to_front<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Transpose(order), &[x]) = (op.prim, op.args) else { return None };
    moved(x, order.iter().rev().map(|&old| (old, 0)))
}

/// What works on several axes takes one at a time.
pub fn axis_by_axis<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let &x = op.args.first()?;
    let each = |x: Expr<'g>, axes: &[usize], compute: &dyn Fn(Expr<'g>, usize, usize) -> Expr<'g>| {
        axes.iter().rev().fold(x, |x, &axis| along(x, axis, |x, at| compute(x, at, axis)))
    };
    Some(match *op.prim {
        Prim::Slice { starts, sizes, ref steps } => {
            each(x, &x.axes(), &|x, at, axis| x.strided(at, starts[axis], sizes[axis], steps[axis]))
        }
        Prim::Pad { low, high } => each(x, &x.axes(), &|x, at, axis| x.pad_axis(at, low[axis], high[axis], op.args[1])),
        Prim::Reverse(ref axes) => each(x, axes, &|x, at, _| x.reverse(&[at])),
        Prim::Reduce { op: kind, ref axes } => each(x.widened(), axes, &|x, at, _| x.reduce(kind, &[at])).cast_like(x),
        Prim::Mean { ref axes } => each(x.widened(), axes, &|x, at, _| x.mean(&[at])).cast_like(x),
        _ => return None,
    })
}

/// The axes before one become one, and so do those after it.
pub fn along_one_axis<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let merged = |axis| op.args.iter().map(|x| x.reshape(around(x.shape(), axis).0)).collect::<Values>();
    let at = |axis| around(op.args[0].shape(), axis).1;
    let y = match *op.prim {
        Prim::Concat { axis } => concat(&merged(axis), at(axis)),
        Prim::ArgMax { axis } => merged(axis)[0].argmax(at(axis)),
        Prim::ArgSort { axis } => merged(axis)[0].argsort(at(axis)),
        Prim::Scan { op: scan, axis } => op.builder.apply(Prim::Scan { op: scan, axis: at(axis) }, &merged(axis)),
        _ => return None,
    };
    Some(y.reshape(op.ty.shape))
}

/// A gather or a scatter on four axes, less those of size 1.
pub fn indexed<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let indexed @ Indexed { x, indices } = Indexed::of(op)?;
    let units: Axes = [0, 1, 3].into_iter().filter(|&axis| x.dim(axis) == 1).collect();
    if x.rank() - units.len() > op.max_rank {
        return None;
    }
    let batch = usize::from(!units.contains(&0));
    let axis = batch + usize::from(!units.contains(&1));
    let x = x.squeeze(&units);
    let indices = if batch == 0 { indices.flatten() } else { indices };
    let y = match *op.prim {
        Prim::Scatter { combine, .. } => {
            x.scatter(indices, op.args[2].reshape(indexed.picked().without(&units)), axis, batch, combine)
        }
        _ => x.gather(indices, axis, batch),
    };
    Some(y.reshape(op.ty.shape))
}

/// One batch of matrices, or one pair.
pub fn dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let [a, b] = matrices(op)?;
    let y = match a.dim(0) == 1 {
        true => op.dot([a.squeeze(&[0]), b.squeeze(&[0])], [&[], &[]], [&[1], &[0]]),
        false => op.dot([a, b], [&[0], &[0]], [&[2], &[1]]),
    };
    Some(y.reshape(op.ty.shape))
}
