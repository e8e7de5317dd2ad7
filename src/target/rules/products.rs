//! `dot` and `conv`, each by the other, and `dot` by a product and a sum.

use itertools::Itertools;

use super::contraction::{grouped, placed, reach};
use crate::ir::{Conv, ConvRole, Dot, Expr, Prim, stack};
use crate::shape::{Dim, Shape};
use crate::target::rule::Operation;

/// A dot's operands as `[batch, rows, terms]` and `[batch, terms, columns]`.
pub fn matrices<'g>(op: &Operation<'_, 'g>) -> Option<[Expr<'g>; 2]> {
    let (Prim::Dot(dot), &[a, b]) = (op.prim, op.args) else { return None };
    let Dot { batch, contract, .. } = &**dot;
    Some([
        grouped(a, &[&batch[0], &dot.free(0, a.rank()), &contract[0]]),
        grouped(b, &[&batch[1], &contract[1], &dot.free(1, b.rank())]),
    ])
}

/// Every product, and their sum.
pub fn dot_by_sum<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let [a, b] = matrices(op)?.map(|x| x.cast(op.ty.dtype));
    let shape = a.shape().splice(3..3, &[b.dim(2)]);
    Some((a.spread(shape, &[3]) * b.spread(shape, &[1])).sum(&[2]).reshape(op.ty.shape))
}

/// A convolution of one tap, with a group for each batch.
pub fn dot_by_conv<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let [a, b] = matrices(op).filter(|_| op.dtype().is_float())?;
    let groups = a.dim(0).known().filter(|&groups| groups > 0)? as usize;
    let size = Shape::from([b.dim(2), Dim::ONE]);
    let ones = || [1, 1][..].into();
    let conv = Conv {
        role: ConvRole::Output,
        size,
        strides: ones(),
        dilations: ones(),
        pads: size.map(|_| Dim::ZERO),
        groups,
    };
    Some(b.merge_axes(0..2).unsqueeze(&[0, 3]).conv(a.merge_axes(0..2).unsqueeze(&[2, 3]), conv).reshape(op.ty.shape))
}

/// A matrix product with the image's windows, which are slices. Their padding is zeros, which an infinity makes NaN.
pub fn conv_by_dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Conv(conv), &[a, b]) = (op.prim, op.args) else { return None };
    let result = op.ty.shape;
    let groups = Dim::from(conv.groups);
    // An image as `[N, group, channel, pixel]`, and the filters as `[group, filter, channel and tap]`.
    let by_group = |x: Expr<'g>| x.merge_axes(2..x.rank()).split_axis(1, &[groups, x.dim(1) / groups]);
    let filters = || b.flatten_around(1).split_axis(0, &[groups, b.dim(0) / groups]);
    Some(match conv.role {
        ConvRole::Output => {
            let x = by_group(windows(conv, a, &conv.size, b.shape())?);
            op.dot([filters(), x], [&[0], &[1]], [&[2], &[2]]).move_axis(2, 0).reshape(result)
        }
        ConvRole::Filter => {
            let x = by_group(windows(conv, a, &b.shape()[2..], result)?);
            by_group(b).dot(x, [&[1], &[1]], [&[0, 3], &[0, 3]]).reshape(result)
        }
        ConvRole::Input => {
            let taps = Shape::from(&b.shape()[2..]).numel();
            let shares = filters().dot(by_group(a), [&[0], &[1]], [&[1], &[2]]).move_axis(2, 0);
            let reached = overlapped(conv, shares.reshape(a.shape().with(1, result[1] * taps)), b.shape())?;
            placed(reached, conv.pads.map(|pad| -pad), conv.size)
        }
    })
}

/// The same for a runtime whose convolutions are over three axes at most.
pub fn conv_of_many_axes<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    if op.ty.shape.rank() > 5 { conv_by_dot(op) } else { None }
}

/// `[N, channel and tap, outputs..]`: what each tap of the filter meets in x.
fn windows<'g>(conv: &Conv, x: Expr<'g>, outputs: &[Dim], filter: Shape) -> Option<Expr<'g>> {
    (0..outputs.len()).try_fold(placed(x, conv.pads, reach(conv, outputs, filter)), |x, spatial| {
        let axis = 2 + spatial;
        let tap = |k| x.strided(axis, k * conv.dilations[spatial], outputs[spatial], conv.strides[spatial]);
        Some(stack(&(0..taps(filter, axis)?).map(tap).collect_vec(), 2).merge_axes(1..3))
    })
}

/// The reverse of [`windows`]: each element is added to the place that it would be read from.
fn overlapped<'g>(conv: &Conv, windows: Expr<'g>, filter: Shape) -> Option<Expr<'g>> {
    (0..conv.size.len()).rev().try_fold(windows, |x, spatial| {
        let axis = 2 + spatial;
        let count = taps(filter, axis)?;
        let stride = conv.strides[spatial];
        let dilation = conv.dilations[spatial];
        let apart = x.unsqueeze(&[axis + 1]).pad_axis(axis + 1, 0, stride - 1, 0).merge_axes(axis..axis + 2);
        let apart = apart.narrow(axis, 0, (x.dim(axis) - 1) * stride + 1);
        let tap = |k| {
            apart.strided(1, k, x.dim(1) / count, count).pad_axis(axis, k * dilation, (count - 1 - k) * dilation, 0)
        };
        (0..count).map(tap).reduce(|sum, tap| sum + tap)
    })
}

fn taps(filter: Shape, axis: usize) -> Option<usize> {
    filter[axis].known().filter(|&taps| taps > 0).map(|taps| taps as usize)
}
