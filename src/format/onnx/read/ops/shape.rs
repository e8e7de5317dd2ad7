//! Ops that read or change a tensor's shape.

use itertools::{Itertools, izip};

use super::{Node, Rules, one};
use crate::decomp::indexing::layout::{self, Extend, Extension, pad_constant, reshape_to, slice_clamped};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Expr, Values, concat};
use crate::shape::{Axes, Dim, MAX_RANK, Shape, resolve_axes, resolve_axis};
use crate::tensor::DType;

pub const RULES: Rules = &[
    ("CenterCropPad", center_crop_pad),
    ("Concat", |n| one(concat(&n.all()?, resolve_axis(n.required("axis")?, n.x()?.rank())?))),
    ("DepthToSpace", |n| blocks(n, false)),
    ("Expand", |n| one(n.x()?.broadcast_to(n.x()?.shape().broadcast(n.shape(1)?)?))),
    ("Flatten", flatten),
    ("Identity", |n| one(n.x()?)),
    ("OptionalGetElement", |n| one(n.x()?)),
    ("OptionalHasElement", |n| one(n.builder.scalar(DType::Bool, n.optional(0).is_some()))),
    ("Pad", pad),
    ("Reshape", |n| one(reshape_to(n.x()?, &n.shape(1)?, !n.flag("allowzero", false)?)?)),
    ("Shape", shape),
    ("Size", |n| one(n.builder.size(n.x()?.shape().numel()))),
    ("Slice", |n| slice(n, 10)),
    ("SpaceToDepth", |n| blocks(n, true)),
    ("Split", split),
    ("Squeeze", squeeze),
    ("Tile", tile),
    ("Transpose", transpose),
    ("Trilu", |n| one(layout::triangle(n.x()?, n.scalar(1).unwrap_or(n.builder.size(0)), n.flag("upper", true)?)?)),
    ("Unsqueeze", unsqueeze),
];

impl Node<'_, '_, '_> {
    /// An integer input that gives a size for each axis.
    pub fn shape(&self, position: usize) -> Result<Shape> {
        let shape = self.sizes(position)?;
        ensure!(shape.rank() <= MAX_RANK, "a rank of {} is over the limit of {MAX_RANK}", shape.rank());
        Ok(shape)
    }

    /// These axes of the first input, or by default the first `count`.
    fn axes_or_first(&self, axes: Option<Vec<i64>>, count: usize) -> Result<Axes> {
        let axes = resolve_axes(&axes.unwrap_or_else(|| (0..count as i64).collect()), self.x()?.rank())?;
        ensure!(axes.len() == count, "it has {} axes for {count} amounts", axes.len());
        Ok(axes)
    }
}

fn shape<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (shape, rank) = (n.x()?.shape(), n.x()?.rank() as i64);
    let clamped = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let (start, end) = (clamped(n.or("start", 0)?), clamped(n.or("end", rank)?));
    one(n.builder.sizes(&shape[start..end.max(start)]))
}

fn flatten<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    one(x.flatten_around(if n.or("axis", 1)? == x.rank() as i64 { x.rank() } else { n.axis(1)? }))
}

fn squeeze<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    if let Some(axes) = n.listed("axes", 13, 1)?.filter(|axes| n.version >= 13 || !axes.is_empty()) {
        return one(x.squeeze(&resolve_axes(&axes, x.rank())?));
    }
    let is_one = |size: &Dim| {
        size.equals(1).map_or_else(|| n.known(*size, "a size that may be squeezed").map(|size| size == 1), Ok)
    };
    let ones: Vec<bool> = x.shape().iter().map(is_one).try_collect()?;
    one(x.squeeze(&ones.iter().positions(|&is_one| is_one).collect::<Axes>()))
}

fn unsqueeze<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, axes) = (n.x()?, n.listed("axes", 13, 1)?.ok_or_else(|| error!("it lacks its axes"))?);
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
    let (mut x, starts, ends) = (n.x()?, bounds("starts", 1)?, bounds("ends", 2)?);
    let axes = n.axes_or_first(n.listed("axes", since, 3)?, starts.len())?;
    let steps = n.listed("steps", since, 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    ensure!([ends.len(), steps.len()] == [axes.len(); 2], "it needs as many ends and steps as it has starts");
    for (axis, &start, &end, step) in izip!(axes, starts.dims(), ends.dims(), steps) {
        // Going backward from before the first element, ONNX takes that element, and NumPy none.
        let before = step < 0 && start.known().is_some_and(|start| start < -1);
        let start = if before { start.maximum(-x.dim(axis).maximum(1)) } else { start };
        x = slice_clamped(x, axis, [start, end], step)?;
        n.builder.status()?;
    }
    one(x)
}

/// Before opset 6 it repeats one axis, and its inputs are the count and that axis, in any dtype.
fn tile<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    if n.version >= 6 {
        return one(layout::tile(x, &n.sizes(1)?)?);
    }
    let (&[count], &[axis]) = (&n.floats(1)?[..], &n.floats(2)?[..]) else {
        bail!("tiles and axis must each have one element")
    };
    let repeats = x.shape().map(|_| Dim::ONE).with(resolve_axis(axis as i64, x.rank())?, count as i64);
    one(layout::tile(x, &repeats)?)
}

fn split<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, axis, count) = (n.x()?, n.axis(0)?, n.proto.output.len());
    ensure!(n.or("num_outputs", count)? == count, "num_outputs is not the number of its outputs, {count}");
    let sizes = n.listed_sizes("split", 13, 1)?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
        let (size, part) = (x.dim(axis), x.dim(axis).div_ceil(count));
        let left = |position: usize| (size - part * position).maximum(0).minimum(part);
        (0..count).map(|position| if n.version < 18 { size / count } else { left(position) }).collect()
    });
    ensure!(sizes.len() == count, "it has {count} outputs for the parts {sizes}");
    Ok(layout::split(x, axis, &sizes)?.into())
}

/// An amount for every axis, from those for some.
fn amounts(x: Expr, axes: &[usize], given: impl IntoIterator<Item = Dim>) -> Shape {
    axes.iter().zip(given).fold(x.shape().map(|_| Dim::ZERO), |all, (&axis, amount)| all.with(axis, amount))
}

fn pad<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, pads) = (n.x()?, n.listed_sizes("pads", 11, 1)?.ok_or_else(|| error!("it lacks its pads"))?);
    let listed = n.listed("axes", 11, 3)?;
    let count = listed.as_ref().map_or(x.rank(), Vec::len);
    ensure!(pads.len() == 2 * count, "the pads {pads} must hold two amounts for each of {count} axes");
    let axes = n.axes_or_first(listed, count)?;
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

fn center_crop_pad<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (mut x, sizes) = (n.x()?, n.shape(1)?);
    for (axis, &size) in n.axes_or_first(n.get("axes")?, sizes.len())?.into_iter().zip(sizes.dims()) {
        let kept = size.minimum(x.dim(axis));
        let before = (size - kept) / 2;
        x = x.narrow(axis, (x.dim(axis) - kept) / 2, kept).pad_axis(axis, before, size - kept - before, 0);
        n.builder.status()?;
    }
    one(x)
}

fn blocks<'g>(n: &Node<'_, '_, 'g>, inverse: bool) -> Result<Values<'g>> {
    let mode = n.or("mode", String::from("DCR"))?;
    ensure!(mode == "DCR" || mode == "CRD", "the mode must be DCR or CRD, but it is {mode:?}");
    one(layout::depth_to_space(n.x()?, n.required("blocksize")?, mode == "CRD", inverse)?)
}
