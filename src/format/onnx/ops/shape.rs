//! Ops that read or change a tensor's shape.

use itertools::izip;

use super::node::{Node, one};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::gradient::{Invariant, StopGradient};
use crate::decomp::image::shuffle::depth_to_space;
use crate::decomp::indexing::diagonal::triangle;
use crate::decomp::indexing::pad::{CenterCropPad, Extend, Extension, pad_constant};
use crate::decomp::indexing::reshape::{self, axes_of_size_one, reshape_to};
use crate::decomp::indexing::slice::{self, slice_clamped, sliding_window};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Expr, Values, concat};
use crate::shape::{Axes, Dim, MAX_RANK, Shape, resolve_axes, resolve_axis};

pub fn declare(ops: &mut Table) {
    ops.op("CenterCropPad", center_crop_pad).writes(write_center_crop_pad);
    ops.op("Concat", |n| one(concat(&n.all()?, resolve_axis(n.required("axis")?, n.x()?.rank())?)));
    ops.op("DepthToSpace", |n| blocks(n, false));
    ops.op("Expand", |n| one(n.x()?.broadcast_to(n.x()?.shape().broadcast(n.shape(1)?)?)));
    ops.op("Flatten", flatten);
    ops.op("Identity", |n| one(n.x()?))
        .writes(|_: &Invariant, call| call.finish(call.standard()))
        .writes(write_stop_gradient);
    ops.op("Pad", pad).writes(write_extend);
    ops.op("Reshape", |n| one(reshape_to(n.x()?, &n.shape(1)?, !n.flag("allowzero", false)?)?));
    ops.op("Shape", shape);
    ops.op("Size", |n| one(n.builder.size(n.x()?.shape().numel())));
    ops.op("Slice", |n| slice(n, 10));
    ops.op("SpaceToDepth", |n| blocks(n, true));
    ops.op("Split", split);
    ops.op("Squeeze", squeeze);
    ops.op("Tile", tile);
    ops.op("Transpose", transpose);
    ops.op("Trilu", |n| one(triangle(n.x()?, n.scalar(1).unwrap_or(n.builder.size(0)), n.flag("upper", true)?)?));
    ops.op("Unsqueeze", unsqueeze);
}

/// These axes of the first input, or by default the first `count`.
fn axes_or_first(n: &Node, axes: Option<Vec<i64>>, count: usize) -> Result<Axes> {
    let axes = resolve_axes(&axes.unwrap_or_else(|| (0..count as i64).collect()), n.x()?.rank())?;
    ensure!(axes.len() == count, "it has {} axes for {count} amounts", axes.len());
    Ok(axes)
}

fn write_stop_gradient<'g>(op: &StopGradient, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.builder().lose_gradient(op);
    call.finish(call.standard())
}

fn shape<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let shape = n.x()?.shape();
    let rank = n.x()?.rank() as i64;
    let clamped = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let start = clamped(n.or("start", 0)?);
    let end = clamped(n.or("end", rank)?);
    one(n.builder.sizes(&shape[start..end.max(start)]))
}

fn flatten<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    one(x.flatten_around(if n.or("axis", 1)? == x.rank() as i64 { x.rank() } else { n.axis(1)? }))
}

fn squeeze<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let axes = match n.listed("axes", 13, 1)?.filter(|axes| n.version >= 13 || !axes.is_empty()) {
        Some(axes) => resolve_axes(&axes, x.rank())?,
        None => axes_of_size_one(x.shape(), |size| n.known(size, "a size that may be squeezed"))?,
    };
    one(x.squeeze(&axes))
}

fn unsqueeze<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let axes = n.listed("axes", 13, 1)?.ok_or_else(|| error!("it lacks its axes"))?;
    ensure!(axes.len() <= MAX_RANK, "{} axes are over the limit of {MAX_RANK}", axes.len());
    one(x.unsqueeze(&resolve_axes(&axes, x.rank() + axes.len())?))
}

fn transpose<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    one(x.transpose(&n.get::<Axes>("perm")?.unwrap_or_else(|| (0..x.rank()).rev().collect())))
}

/// The bounds are inputs from the opset `since`, and attributes before it.
pub fn slice<'g>(n: &Node<'_, '_, 'g>, since: i64) -> Result<Values<'g>> {
    let bounds = |name, position| n.listed_sizes(name, since, position)?.ok_or_else(|| error!("it lacks its {name}"));
    let mut x = n.x()?;
    let starts = bounds("starts", 1)?;
    let ends = bounds("ends", 2)?;
    let axes = axes_or_first(n, n.listed("axes", since, 3)?, starts.len())?;
    let steps = n.listed("steps", since, 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    ensure!([ends.len(), steps.len()] == [axes.len(); 2], "it needs as many ends and steps as it has starts");
    for (position, axis, &start, &end, step) in izip!(0usize.., axes, starts.dims(), ends.dims(), steps) {
        if let Some(window) = sliding_window(x, axis, [start, end], step, || Ok(n.input(1)?.flatten().at(0, position)))?
        {
            x = window;
            continue;
        }
        // Going backward from before the first element, ONNX takes that element, and NumPy none.
        let before = step < 0 && !Dim::Known(-1).surely_at_most(start);
        let start = if before { start.maximum(-x.dim(axis).maximum(1)) } else { start };
        x = slice_clamped(x, axis, [start, end], step)?;
    }
    one(x)
}

/// Before opset 6 it repeats one axis, and its inputs are the count and that axis, in any dtype.
fn tile<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    if n.version >= 6 {
        return one(reshape::tile(x, &n.sizes(1)?)?);
    }
    let [count] = n.floats(1)?[..] else { bail!("tiles must have one element") };
    let [axis] = n.floats(2)?[..] else { bail!("axis must have one element") };
    let repeats = x.shape().map(|_| Dim::ONE).with(resolve_axis(axis as i64, x.rank())?, count as i64);
    one(reshape::tile(x, &repeats)?)
}

fn split<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let axis = n.axis(0)?;
    let count = n.proto.output.len();
    ensure!(n.or("num_outputs", count)? == count, "num_outputs is not the number of its outputs, {count}");
    let sizes = n.listed_sizes("split", 13, 1)?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
        let size = x.dim(axis);
        let part = x.dim(axis).div_ceil(count);
        let left = |position: usize| (size - part * position).maximum(0).minimum(part);
        (0..count).map(|position| if n.version < 18 { size / count } else { left(position) }).collect()
    });
    ensure!(sizes.len() == count, "it has {count} outputs for the parts {sizes}");
    Ok(slice::split(x, axis, &sizes)?.into())
}

/// An amount for every axis, from those for some.
fn amounts(x: Expr, axes: &[usize], given: impl IntoIterator<Item = Dim>) -> Shape {
    axes.iter().zip(given).fold(x.shape().map(|_| Dim::ZERO), |all, (&axis, amount)| all.with(axis, amount))
}

fn pad<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let pads = n.listed_sizes("pads", 11, 1)?.ok_or_else(|| error!("it lacks its pads"))?;
    let listed = n.listed("axes", 11, 3)?;
    let count = listed.as_ref().map_or(x.rank(), Vec::len);
    ensure!(pads.len() == 2 * count, "the pads {pads} must hold two amounts for each of {count} axes");
    let axes = axes_or_first(n, listed, count)?;
    let [low, high] = [&pads[..count], &pads[count..]].map(|side| amounts(x, &axes, side.iter().copied()));
    let value = match n.version {
        ..11 => n.builder.scalar(x.dtype(), n.or("value", 0.0)?),
        _ => n.scalar(2).unwrap_or_else(|| n.builder.scalar(x.dtype(), 0)),
    };
    if let Some(mode) = n.get::<String>("mode")?.filter(|mode| mode != "constant") {
        return n.call_on(Extend { low, high, mode: Extension::from_name(&mode)? }, &[Some(x)]);
    }
    one(pad_constant(x, low, high, value)?)
}

fn write_extend<'g>(extend: &Extend, call: KeptCall<'_, 'g>) -> Written<'g> {
    let pads = call.builder().sizes(extend.high.splice(0..0, &extend.low));
    call.finish(call.standard().on([call.x(), pads]).with("mode", &extend.mode))
}

fn center_crop_pad<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let sizes = n.shape(1)?;
    let axes = n.or("axes", (0..sizes.len() as i64).collect())?;
    n.call_on(CenterCropPad { sizes, axes }, &[n.optional(0)])
}

fn write_center_crop_pad<'g>(op: &CenterCropPad, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish(call.standard().on([call.x(), call.builder().sizes(op.sizes)]).with("axes", &op.axes))
}

fn blocks<'g>(n: &Node<'_, '_, 'g>, inverse: bool) -> Result<Values<'g>> {
    let mode = n.or("mode", String::from("DCR"))?;
    ensure!(mode == "DCR" || mode == "CRD", "the mode must be DCR or CRD, but it is {mode:?}");
    one(depth_to_space(n.x()?, n.required("blocksize")?, mode == "CRD", inverse)?)
}
