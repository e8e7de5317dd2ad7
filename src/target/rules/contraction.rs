//! `dot` as a matrix product, and `conv` with the roles and the padding that a framework's convolutions have.

use itertools::{Itertools, izip};

use crate::ir::{Conv, ConvRole, Dot, Expr, Prim};
use crate::shape::{Axes, Dim, Shape};
use crate::target::rule::Operation;

/// How far to search for a far padding that fits every dynamic size.
const MAX_SEARCHED_PAD: usize = 16;

/// Brings the axes into the order of the groups, and merges each group into one axis.
pub fn grouped<'g>(x: Expr<'g>, groups: &[&[usize]]) -> Expr<'g> {
    let merged: Shape = groups.iter().map(|group| x.shape().pick(group).numel()).collect();
    x.transpose(&groups.concat()).reshape(merged)
}

/// Leaves only `[batch.., rows, k]` by `[batch.., k, columns]`, and `[rows.., k]` by `[k, columns]`.
pub fn dot_as_matmul<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Dot(dot), &[a, b]) = (op.prim, op.args) else { return None };
    let Dot { batch, contract, .. } = &**dot;
    let rows = dot.free(0, a.rank());
    let columns = dot.free(1, b.rank());
    // Without a batch, the rows need no merging.
    let (leading, rows) = match batch[0].is_empty() {
        true => rows.split_at(rows.len().saturating_sub(1)),
        false => (&batch[0][..], &rows[..]),
    };
    let left = grouped(a, &leading.chunks(1).chain([rows, &contract[0]]).collect_vec());
    let right = grouped(b, &batch[1].chunks(1).chain([&contract[1][..], &columns]).collect_vec());
    let shared: Axes = (0..batch[0].len()).collect();
    Some(op.dot([left, right], [&shared, &shared], [&[left.rank() - 1], &[shared.len()]]).reshape(op.ty.shape))
}

/// A filter's gradient is the convolution of x by y, in which the batch plays the channels, and strides and dilations
/// trade places.
pub fn filter_as_convolution<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Conv(conv), &[x, y]) = (op.prim, op.args) else { return None };
    (conv.role == ConvRole::Filter).then(|| {
        let swapped = |x: Expr<'g>| x.move_axis(1, 0);
        let x = match conv.groups {
            1 => swapped(x),
            // [N, G, C / G, ..] becomes [C / G, G N, ..].
            groups => swapped(x.split_axis(1, &[groups.into(), x.dim(1) / groups])).move_axis(2, 0).merge_axes(1..3),
        };
        let forward = Conv {
            role: ConvRole::Output,
            strides: conv.dilations.clone(),
            dilations: conv.strides.clone(),
            ..(**conv).clone()
        };
        swapped(x.conv(swapped(y), forward))
    })
}

/// Pads and crops by nodes of their own, where the amounts are negative or not [fixed](fixed_pads).
pub fn explicit_padding<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Conv(conv), &[a, w]) = (op.prim, op.args) else { return None };
    if fixed_pads(conv, a.shape(), w.shape()).is_some() {
        return None;
    }
    let unpadded = |size| Conv { size, pads: conv.pads.map(|_| Dim::ZERO), ..(**conv).clone() };
    match conv.role {
        ConvRole::Output => {
            let x = placed(a, conv.pads, reach(conv, &conv.size, w.shape()));
            Some(x.conv(w, unpadded(conv.size)))
        }
        ConvRole::Input => {
            let whole = a.conv(w, unpadded(reach(conv, &a.shape()[2..], w.shape())));
            Some(placed(whole, conv.pads.map(|pad| -pad), conv.size))
        }
        ConvRole::Filter => None,
    }
}

/// For a runtime with no convolution of lines. Each becomes an image of one row.
pub fn conv_of_one_axis<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Conv(conv), &[a, b]) = (op.prim, op.args) else { return None };
    let [size] = conv.size[..] else { return None };
    let of_rows = Conv {
        size: [Dim::ONE, size].into(),
        strides: [1, conv.strides[0]][..].into(),
        dilations: [1, conv.dilations[0]][..].into(),
        pads: [Dim::ZERO, conv.pads[0]].into(),
        ..**conv
    };
    Some(a.unsqueeze(&[2]).conv(b.unsqueeze(&[2]), of_rows).squeeze(&[2]))
}

/// The padding before each spatial axis and then after each, if one list gives the result's size at every dynamic size.
pub fn fixed_pads(conv: &Conv, operand: Shape, filter: Shape) -> Option<Vec<usize>> {
    let mut pads = conv.pads.known()?;
    match conv.role {
        ConvRole::Output => {
            let reach = reach(conv, &conv.size, filter);
            for (axis, (&input, &reach, &stride)) in izip!(&operand[2..], &*reach, &conv.strides).enumerate() {
                // What is left over after the last window must be shorter than a stride.
                let spare = input + pads[axis] - reach;
                let needed = spare.known().map(|spare| (-spare).max(0) as usize);
                let mut candidates = [pads[axis]].into_iter().chain(needed).chain(0..MAX_SEARCHED_PAD);
                pads.push(candidates.find(|&high| (spare + high) / stride == 0)?);
            }
        }
        ConvRole::Input => {
            let reach = reach(conv, &operand[2..], filter);
            let high = izip!(&*reach, &*conv.pads, &*conv.size).map(|(&reach, &low, &size)| reach - low - size);
            pads.extend(high.collect::<Shape>().known()?);
        }
        ConvRole::Filter => return None,
    }
    Some(pads)
}

/// How far along each spatial axis of x the windows reach, when there are `outputs` of them.
pub fn reach(conv: &Conv, outputs: &[Dim], filter: Shape) -> Shape {
    let axes = izip!(outputs, &conv.strides, &filter[2..], &conv.dilations);
    axes.map(|(&outputs, &stride, &kernel, &dilation)| (outputs - 1) * stride + (kernel - 1) * dilation + 1).collect()
}

/// Moves an image by `offsets`, of either sign, within zeros of the spatial sizes `sizes`.
pub fn placed(x: Expr, offsets: Shape, sizes: Shape) -> Expr {
    let offsets = offsets.splice(0..0, &[Dim::ZERO; 2]);
    let shape = sizes.splice(0..0, &x.shape()[..2]);
    let gaps = izip!(x.shape().dims(), &*offsets, &*shape).map(|(&from, &offset, &to)| (to - offset - from).maximum(0));
    let padded = x.pad(offsets.map(|offset| offset.maximum(0)), gaps.collect::<Shape>(), 0);
    padded.slice(offsets.map(|offset| (-offset).maximum(0)), shape, &vec![1; shape.rank()])
}
