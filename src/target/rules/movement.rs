//! The primitives that move elements, each by the others.

use itertools::{Itertools, izip};

use crate::ir::{Expr, Prim, Scan, Type, concat, select, stack};
use crate::shape::{Dim, Shape, other_axes};
use crate::target::rule::Operation;
use crate::tensor::{DType, Tensor};

/// The most elements of a table of positions that is stored in the graph.
const MAX_STORED: i64 = 1 << 24;

/// The most operands of a `concat` that a rule builds.
const MAX_PARTS: i64 = 1 << 12;

/// A fixed length needs no op.
pub fn iota_as_constant<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let &Prim::Iota(length) = op.prim else { return None };
    let length = length.known().filter(|&length| length <= MAX_STORED)?;
    Some(op.builder.constant(Tensor::new(&[length as usize], (0..length).collect())))
}

/// The running sum of ones, less 1.
pub fn iota_by_scan<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    matches!(op.prim, Prim::Iota(_)).then(|| op.builder.full(op.ty, 1).scan(Scan::Sum, 0) - 1)
}

/// Blocks of the value are joined on, one axis after the other.
pub fn pad_by_concat<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Pad { low, high }, &[x, value]) = (op.prim, op.args) else { return None };
    Some(izip!(0.., low.dims(), high.dims()).fold(x, |x, (axis, &low, &high)| {
        let block = |size: Dim| (size != 0).then(|| value.broadcast_in(x.shape().with(axis, size), &[]));
        concat(&[block(low), Some(x), block(high)].into_iter().flatten().collect_vec(), axis)
    }))
}

/// Each part is padded into its place, and the position picks the part.
pub fn concat_by_pad<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let &Prim::Concat { axis } = op.prim else { return None };
    let shape = op.ty.shape;
    let mut start = Dim::ZERO;
    let placed = op.args.iter().map(|part| {
        let first = start;
        start = start + part.dim(axis);
        (first, part.pad_axis(axis, first, shape[axis] - start, 0))
    });
    let is_before = |first: Dim| op.builder.iota(shape[axis]).lt(first).broadcast_in(shape, &[axis]);
    placed.reduce(|(_, earlier), (first, part)| (first, select(is_before(first), earlier, part))).map(|(_, y)| y)
}

/// A slice, a reversal or a broadcast reads each axis at positions that follow from a count.
pub fn by_gather<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let shape = op.ty.shape;
    let count = |axis: usize| op.builder.iota(shape[axis]);
    match *op.prim {
        Prim::Slice { starts, ref steps, .. } => Some((0..shape.rank()).fold(op.args[0], |x, axis| {
            let is_whole = (starts[axis], shape[axis], steps[axis]) == (Dim::ZERO, x.dim(axis), 1);
            if is_whole { x } else { x.gather(count(axis) * steps[axis] as i64 + starts[axis], axis, 0) }
        })),
        Prim::Reverse(ref axes) => {
            Some(axes.iter().fold(op.args[0], |x, &axis| x.gather(-count(axis) + (shape[axis] - 1), axis, 0)))
        }
        Prim::Broadcast { ref axes, .. } => {
            Some((0..shape.rank()).fold(aligned(op.args[0], axes, shape.rank()), |x, axis| match x.dim(axis) {
                size if size == shape[axis] => x,
                size if size == 1 => x.gather(op.builder.full(Type::new(DType::I64, [shape[axis]]), 0), axis, 0),
                size => x.gather(count(axis).minimum(size - 1), axis, 0),
            }))
        }
        _ => None,
    }
}

/// The operand of a broadcast, with a size of 1 for each axis that it gains.
pub fn aligned<'g>(x: Expr<'g>, axes: &[usize], rank: usize) -> Expr<'g> {
    x.unsqueeze(&other_axes(rank, axes))
}

fn few_parts(size: Dim) -> Option<i64> {
    size.known().filter(|size| (1..=MAX_PARTS).contains(size))
}

/// Each position on its own, joined from the last.
pub fn reverse_by_slices<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reverse(axes), &[x]) = (op.prim, op.args) else { return None };
    axes.iter().try_fold(x, |x, &axis| {
        Some(concat(&(0..few_parts(x.dim(axis))?).rev().map(|at| x.narrow(axis, at, 1)).collect_vec(), axis))
    })
}

/// Copies, joined.
pub fn broadcast_by_concat<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Broadcast { shape, ref axes }, &[x]) = (op.prim, op.args) else { return None };
    (0..shape.rank()).try_fold(aligned(x, axes, shape.rank()), |x, axis| match x.dim(axis) {
        size if size == shape[axis] => Some(x),
        size => Some(concat(&vec![x; few_parts(shape[axis]).filter(|_| size == 1)? as usize], axis)),
    })
}

/// Each element is read from its old place.
pub fn transpose_by_gather<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Transpose(order), &[x]) = (op.prim, op.args) else { return None };
    let shape = op.ty.shape;
    let offset = |(axis, &old): (usize, &usize)| {
        (op.builder.iota(shape[axis]) * Shape::from(&x.shape()[old + 1..]).numel()).broadcast_in(shape, &[axis])
    };
    Some(x.flatten().gather(order.iter().enumerate().map(offset).reduce(|a, b| a + b)?, 0, 0))
}

/// Each axis that is out of place is cut into its positions, which are stacked where it belongs.
pub fn transpose_by_slices<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Transpose(order), &[x]) = (op.prim, op.args) else { return None };
    let mut current = x.axes();
    order.iter().enumerate().try_fold(x, |x, (place, old)| {
        let from = current.iter().position(|axis| axis == old)?;
        current[place..=from].rotate_right(1);
        let cut = || Some((0..few_parts(x.dim(from))?).map(|at| x.at(from, at)).collect_vec());
        Some(if from == place { x } else { stack(&cut()?, place) })
    })
}
