//! Lists, and the ops that rearrange a tensor by positions that are known from its shape.

use itertools::{Itertools, izip};

use super::{Rule, Site, one};
use crate::decomp::indexing::crop::Crop;
use crate::decomp::indexing::diagonal::{Diag, Diagonal, triangle};
use crate::decomp::indexing::index::{runs_of, take};
use crate::decomp::indexing::reshape::{axes_of_size_one, reshape_to, tile};
use crate::decomp::indexing::roll::Roll;
use crate::decomp::indexing::slice::{slice_clamped, split};
use crate::error::{Result, ensure, error};
use crate::format::paddle::{PLAIN_SIZES, SIGNED_SIZE};
use crate::ir::{Expr, Values, concat, stack};
use crate::shape::{Axes, Dim, Shape, Symbol, resolve_axis};
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "combine" => |op| (0..op.arity()).map(|position| op.input(position)).collect(),
        "unpack" => |op| {
            // Paddle also unpacks the lists that an op keeps for its gradient, which we do not compute.
            let is_read = op.has(0) && (0..op.outputs.len()).any(|position| op.is_used(position));
            Ok(if is_read { op.list(0)?.into() } else { Values::new() })
        },
        "concat" => |op| one(concat(op.list(0)?, op.axis(1)?)),
        "stack" => |op| one(stack(op.list(0)?, resolve_axis(op.attr("axis")?, op.list(0)?[0].rank() + 1)?)),
        "split" => split_into_sections,
        "split_with_num" => |op| {
            let x = op.input(0)?;
            let axis = op.axis(1)?;
            let count = length(op)?;
            Ok(split(x, axis, &vec![x.dim(axis) / count; count])?.into())
        },
        "unbind" | "unstack" => |op| {
            let x = op.input(0)?;
            let axis = op.axis_attr("axis")?;
            Ok(split(x, axis, &vec![Dim::ONE; length(op)?])?.into_iter().map(|part| part.squeeze(&[axis])).collect())
        },
        "meshgrid" => |op| {
            let shape: Shape = op.list(0)?.iter().map(|line| line.shape().numel()).collect();
            Ok(op.list(0)?.iter().enumerate().map(|(axis, line)| line.flatten().broadcast_in(shape, &[axis])).collect())
        },

        "reshape" => reshape,
        "flatten" => flatten,
        "squeeze" => squeeze,
        "unsqueeze" => |op| {
            let insert = |x: Expr<'_>, axis| resolve_axis(axis, x.rank() + 1);
            one(op
                .integers(1)?
                .into_iter()
                .try_fold(op.input(0)?, |x, axis| insert(x, axis).map(|axis| x.unsqueeze(&[axis])))?)
        },
        "transpose" => |op| one(op.input(0)?.transpose(&op.axes_attr("perm")?)),
        "flip" => |op| one(op.input(0)?.reverse(&op.axes_attr("axis")?)),
        "expand" => |op| expand(op.input(0)?, op.sizes(1)?),
        "expand_as" => |op| {
            let stated = op.optional_attr::<Vec<i64>>("target_shape")?.map(Shape::from);
            let shape = op.optional(1)?.map(Expr::shape).or(stated);
            expand(op.input(0)?, shape.ok_or_else(|| error!("it lacks the attribute target_shape"))?)
        },
        "broadcast_tensors" => |op| Ok(broadcast_all(op.list(0)?)?.into()),
        "tile" => |op| {
            let x = op.input(0)?;
            let repeats = op.sizes(1)?;
            let padded = |sizes: Shape| sizes.splice(0..0, &vec![Dim::ONE; x.rank().max(repeats.len()) - sizes.len()]);
            one(tile(x.reshape(padded(x.shape())), &padded(repeats))?)
        },
        "repeat_interleave" => |op| {
            let x = op.input(0)?;
            let axis = op.axis_attr("axis")?;
            // A hint that spares Paddle counting.
            op.ignore(&["output_size"]);
            let repeated = x.shape().splice(axis + 1..axis + 1, &[op.attr::<i64>("repeats")?.into()]);
            one(x.spread(repeated, &[axis + 1]).reshape(x.shape().with(axis, x.dim(axis) * repeated[axis + 1])))
        },
        "repeat_interleave_with_tensor_index" => |op| {
            let x = op.input(0)?;
            let axis = op.axis_attr("axis")?;
            op.ignore(&["output_size"]);
            let repeats = op.joined(1)?.broadcast_to([x.dim(axis)]);
            one(x.gather(runs_of(repeats, repeats.sum(&[0]).to_size("count")), axis, 0))
        },
        "roll" => |op| op.call_on(Roll { shifts: op.sizes(1)?, axes: op.attr("axis")? }, &[0]),

        "slice" | "strided_slice" => |op| one(window(op, op.input(0)?, 1)?.squeeze(&decreased(op)?)),
        "set_value" | "set_value_with_tensor" => set_value,
        "crop" => crop,
        "tril" | "triu" => {
            |op| one(triangle(op.input(0)?, op.builder.size(op.attr::<i64>("diagonal")?), op.name == "triu")?)
        }
        "diag" => |op| op.call(Diag { offset: op.attr("offset")?, padding: op.attr("padding_value")? }),
        "diagonal" => |op| op.call(diagonal(op)?),
        "trace" => |op| one(op.call(diagonal(op)?)?[0].sum(&[op.input(0)?.rank() - 2])),
        _ => return None,
    })
}

pub fn broadcast_all<'g>(tensors: &[Expr<'g>]) -> Result<Vec<Expr<'g>>> {
    let shape = tensors.iter().try_fold(Shape::scalar(), |shape, x| shape.broadcast(x.shape()))?;
    Ok(tensors.iter().map(|x| x.broadcast_to(shape)).collect())
}

/// How many tensors its result is declared to have, which an attribute `num` only repeats.
fn length(op: &Site) -> Result<usize> {
    op.ignore(&["num"]);
    op.outputs.first().and_then(|list| list.length).ok_or_else(|| error!("its result must be a list"))
}

fn split_into_sections<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let sections = op.sizes(1)?;
    let axis = op.axis(2)?;
    let rest = x.dim(axis) - sections.iter().copied().filter(|&size| size != -1).sum::<Dim>();
    Ok(split(x, axis, &sections.map(|size| if size == -1 { rest } else { size }))?.into())
}

fn reshape<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let sizes = op.sizes(1)?;
    if let Some(is_signed) = op.optional_attr(SIGNED_SIZE)? {
        return one(op
            .builder
            .size(x.to_symbol("k", if is_signed { Symbol::Signed } else { Symbol::Size }))
            .reshape(sizes));
    }
    if op.raw(PLAIN_SIZES).is_some() {
        return one(x.reshape(sizes));
    }
    // A 0 copies no size of an empty tensor, unless a -1 needs that.
    one(reshape_to(x, &sizes, !x.shape().contains(&Dim::ZERO) || sizes.contains(&Dim::Known(-1)))?)
}

fn flatten<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    if x.rank() == 0 {
        op.ignore(&["start_axis", "stop_axis"]);
        return one(x.flatten());
    }
    let first = op.axis_attr("start_axis")?;
    let last = op.axis_attr("stop_axis")?;
    ensure!(first <= last, "start_axis {first} must not come after stop_axis {last}");
    one(x.merge_axes(first..last + 1))
}

/// A listed axis whose size is not 1 stays, and a dynamic one must be 1. With no list, all of size 1 go.
fn squeeze<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let listed = op.integers(1)?;
    if listed.is_empty() || x.rank() == 0 {
        return one(x.squeeze(&axes_of_size_one(x.shape(), |size| size.require_known("a size that may be squeezed"))?));
    }
    let axes: Axes = listed.iter().map(|&axis| resolve_axis(axis, x.rank())).try_collect()?;
    one(x.squeeze(&axes.into_iter().unique().filter(|&axis| x.dim(axis).equals(1) != Some(false)).collect::<Axes>()))
}

/// A size of -1 is x's own.
fn expand(x: Expr, sizes: Shape) -> Result<Values> {
    let own = |from_end: usize| x.shape().iter().rev().nth(from_end).copied();
    let size = |(from_end, &size): (usize, &Dim)| own(from_end).filter(|_| size == -1).unwrap_or(size);
    one(x.broadcast_to(sizes.iter().rev().enumerate().map(size).rev().collect::<Shape>()))
}

/// Slices by the attribute `axes`, and the starts, ends and optional steps that begin at operand `first`.
fn window<'g>(op: &Site<'_, 'g>, x: Expr<'g>, first: usize) -> Result<Expr<'g>> {
    let axes = op.axes_attr("axes")?;
    let starts = op.sizes(first)?;
    let ends = op.sizes(first + 1)?;
    let steps = if op.has(first + 2) { op.integers(first + 2)? } else { vec![1; axes.len()] };
    ensure!(
        [starts.len(), ends.len(), steps.len()] == [axes.len(); 3],
        "it needs bounds for each of the axes {axes:?}"
    );
    // Which bounds Paddle's shape inference knows.
    op.ignore(&["infer_flags"]);
    let decreased = decreased(op)?;
    let is_plain = op.raw(PLAIN_SIZES).is_some();
    izip!(0usize.., axes, &*starts, &*ends, steps).try_fold(x, |x, (position, axis, &start, &end, step)| {
        match decreased.contains(&axis) {
            // Looked up, it needs no size from the run, and so a loop that counts through an axis is planned once.
            true if op.builder.depends_on_data(start) => take(x, op.joined(first)?.narrow(0, position, 1), axis),
            // An index of -1 may be saved as the range from -1 to 0.
            true => Ok(x.narrow(axis, start + start.less_than(0) * x.dim(axis), 1)),
            false if is_plain && step > 0 => Ok(x.strided(axis, start, (end - start) / step, step as usize)),
            false => slice_clamped(x, axis, [start, end], step),
        }
    })
}

/// The axes that are indexed, not sliced, and so are dropped.
fn decreased(op: &Site) -> Result<Axes> {
    let name = ["decrease_axis", "decrease_axes"].into_iter().find(|name| op.raw(name).is_some());
    name.map_or(Ok(Axes::new()), |name| op.axes_attr(name))
}

/// `x[window] = value`: a scatter at the flat positions that the window holds.
fn set_value<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let (value, first) = match op.name {
        "set_value" => (super::creation::literal(op, x.dtype())?, 1),
        _ => (op.input(1)?.cast_like(x), 2),
    };
    let positions = window(op, op.builder.iota(x.shape().numel()).reshape(x.shape()), first)?.squeeze(&decreased(op)?);
    op.supports(op.attr::<Vec<i64>>("none_axes")?.is_empty() || value.shape().numel() == 1, "None in the index")?;
    let extra = value.rank().saturating_sub(positions.rank());
    let value = value.squeeze(&(0..extra).collect::<Axes>()).broadcast_to(positions.shape());
    one(x.flatten().scatter(positions, value, 0, 0, None).reshape(x.shape()))
}

fn crop<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let list = |position| {
        let is_integer = |part: &Expr| matches!(part.dtype(), DType::I32 | DType::I64);
        ensure!(op.list(position)?.iter().all(is_integer), "shape and offsets must be i32 or i64");
        op.sizes(position)
    };
    let given = |position| {
        op.has(position).then(|| list(position)).transpose().map(|list| list.filter(|list| !list.is_empty()))
    };
    op.call_on(Crop { shape: given(1)?, offsets: given(2)? }, &[0])
}

fn diagonal(op: &Site) -> Result<Diagonal> {
    Ok(Diagonal { offset: op.attr("offset")?, axes: vec![op.attr("axis1")?, op.attr("axis2")?] })
}
