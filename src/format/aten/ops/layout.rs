//! Views, and the other ops that only move elements.

use itertools::Itertools;

use super::super::memory::detached;
use super::super::schema::Size;
use super::{Rule, Site, backward, call, one, with_an_axis, zeros};
use crate::decomp::indexing::diagonal::{Diag, Diagonal, triangle};
use crate::decomp::indexing::index::take;
use crate::decomp::indexing::pad::{Extend, Extension, pad_constant};
use crate::decomp::indexing::reshape::tile;
use crate::decomp::indexing::roll::Roll;
use crate::decomp::indexing::slice::{slice_clamped, split};
use crate::decomp::indexing::views::{strided, windows, write_run, write_through};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Expr, Values, concat, stack};
use crate::shape::{Axes, Dim, Guard, MAX_SIZE, Shape, other_axes, resolve_axes, resolve_axis};
use crate::tensor::DType;

/// The ops whose results are views of their first argument, where its strides allow it.
pub fn view(name: &str) -> Option<Rule> {
    Some(match name {
        "view" | "reshape" | "_unsafe_view" => |op| match op.has("dtype") {
            true => one(op.x()?.bitcast(op.dtype()?)),
            false => one(op.x()?.reshape(completed(op.get(1)?, op.x()?.shape().numel()))),
        },
        "view_as" | "reshape_as" => |op| one(op.x()?.reshape(op.tensor(1)?.shape())),
        "ravel" => |op| one(op.x()?.flatten()),
        "flatten" => |op| {
            let x = if op.x()?.rank() == 0 { op.x()?.flatten() } else { op.x()? };
            let first = resolve_axis(op.or("start_dim", 0)?, x.rank())?;
            one(x.merge_axes(first..resolve_axis(op.or("end_dim", -1)?, x.rank())? + 1))
        },
        "unflatten" => |op| {
            let x = op.x()?;
            let axis = op.axis("dim", x)?;
            one(x.split_axis(axis, &completed(op.get("sizes")?, x.dim(axis))))
        },
        "unsqueeze" => |op| one(op.x()?.unsqueeze(&[resolve_axis(op.get(1)?, op.x()?.rank() + 1)?])),
        "squeeze" => |op| with_an_axis(op.x()?, |x| squeeze(op, x)),
        "permute" => |op| one(op.x()?.transpose(&op.axes(1, op.x()?)?)),
        "t" | "numpy_T" | "matrix_H" => {
            |op| one(op.x()?.transpose(&op.x()?.axes().into_iter().rev().collect::<Axes>()))
        }
        "mT" | "mH" | "adjoint" => |op| with_an_axis(op.x()?, |x| swapped(x, -2, -1)),
        "transpose" | "swapaxes" | "swapdims" => |op| with_an_axis(op.x()?, |x| swapped(x, op.get(1)?, op.get(2)?)),
        "movedim" | "moveaxis" => |op| with_an_axis(op.x()?, |x| moved(x, &op.axes(1, x)?, &op.axes(2, x)?)),
        "expand" | "broadcast_to" => |op| {
            op.ignore(&["implicit"]);
            let x = op.x()?;
            let sizes: Shape = op.get(1)?;
            let own = |axis: usize| (axis + x.rank()).checked_sub(sizes.rank()).map(|axis| x.dim(axis));
            let size = |(axis, &size): (usize, &Dim)| own(axis).filter(|_| size == -1).unwrap_or(size);
            one(x.broadcast_to(sizes.iter().enumerate().map(size).collect::<Shape>()))
        },
        "expand_as" => |op| one(op.x()?.broadcast_to(op.tensor(1)?.shape())),
        "alias" | "lift_fresh" | "_conj" | "conj" | "real" | "positive" | "resolve_conj" | "resolve_neg" => {
            |op| one(op.x()?)
        }
        "select" | "slice" | "diagonal" | "unfold" => |op| one(part(op, op.x()?)?),
        "as_strided" => |op| one(as_strided(op, op.x()?)?),
        "narrow" => |op| {
            let x = op.x()?;
            let axis = op.axis("dim", x)?;
            one(x.narrow(axis, from_start(op.get("start")?, x.dim(axis)), op.get::<Dim>("length")?))
        },
        "split"
        | "unsafe_split"
        | "split_with_sizes"
        | "unsafe_split_with_sizes"
        | "chunk"
        | "unsafe_chunk"
        | "unbind" => pieces,
        _ => return None,
    })
}

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "clone" | "contiguous" | "conj_physical" | "_conj_physical" => |op| one(op.x()?),
        "detach" => |op| one(detached(op.x()?)),
        "to" | "_to_copy" | "type_as" => |op| {
            op.ignore(&["other"]);
            one(op.x()?.cast(op.dtype()?))
        },
        "copy" => |op| {
            let x = op.x()?;
            let source = op.operand(1, x.dtype())?;
            one(source.squeeze(&source.axes()[..source.rank().saturating_sub(x.rank())]).broadcast_to(x.shape()))
        },
        "broadcast_in_dim" => |op| {
            let shape: Shape = op.get(1)?;
            one(op.x()?.broadcast_in(shape, &resolve_axes(&op.get::<Vec<i64>>(2)?, shape.rank())?))
        },
        "broadcast_tensors" => |op| {
            let all: Vec<Expr> = op.get(0)?;
            let shape = all.iter().try_fold(Shape::scalar(), |shape, x| shape.broadcast(x.shape()))?;
            Ok(all.iter().map(|x| x.broadcast_to(shape)).collect())
        },
        "meshgrid" => |op| {
            let lists: Vec<Expr> = op.get(0)?;
            let is_swapped = op.or("indexing", "ij")? == "xy" && lists.len() > 1;
            let axis = |position: usize| if is_swapped && position < 2 { 1 - position } else { position };
            let shape: Shape = (0..lists.len()).map(|position| lists[axis(position)].shape().numel()).collect();
            Ok(lists
                .iter()
                .enumerate()
                .map(|(position, list)| list.flatten().broadcast_in(shape, &[axis(position)]))
                .collect())
        },
        "cat" | "concat" | "concatenate" | "stack" => joined,
        "repeat" | "tile" => |op| {
            let x = op.x()?;
            let repeats: Shape = op.get(1)?;
            let rank = x.rank().max(repeats.rank());
            let led_by_ones = |shape: Shape| shape.splice(0..0, &vec![Dim::ONE; rank - shape.rank()]);
            one(tile(x.reshape(led_by_ones(x.shape())), &led_by_ones(repeats))?)
        },
        "flip" => |op| with_an_axis(op.x()?, |x| one(x.reverse(&op.axes(1, x)?))),
        "roll" => |op| {
            with_an_axis(op.x()?, |x| one(call(Roll { shifts: op.get(1)?, axes: op.or("dims", vec![])? }, x, &[])?))
        },
        "tril" | "triu" => {
            |op| one(triangle(op.x()?, op.builder.size(op.or("diagonal", Dim::ZERO)?), op.name == "triu")?)
        }
        "diag" => |op| one(call(Diag { offset: op.or("diagonal", 0)?, padding: 0.0 }, op.x()?, &[])?),

        "select_scatter" | "slice_scatter" | "diagonal_scatter" | "as_strided_scatter" => scattered,
        "select_backward" | "slice_backward" | "diagonal_backward" | "unfold_backward" => {
            |op| backward(op, [zeros(op, op.get(1)?)?], |[x]| part(op, x))
        }
        "pad" | "constant_pad_nd" => |op| one(padded(op, op.x()?, op.get(1)?)?),
        _ if extension(name).is_some() => |op| match op.name.ends_with("_backward") {
            true => backward(op, [op.get(1)?], |[x]| padded(op, x, op.get(2)?)),
            false => one(padded(op, op.x()?, op.get(1)?)?),
        },
        _ => return None,
    })
}

pub fn may_return_its_operand(name: &str) -> bool {
    matches!(name, "to" | "type_as" | "contiguous" | "dropout" | "feature_dropout")
}

/// Whether an op that can share its operand's memory has made a copy.
pub fn copies(op: &Site) -> Result<bool> {
    let (Some(operand), Some(Some(result))) = (op.operand, op.results.first()) else { return Ok(false) };
    let is_rearranged = result.is_contiguous() && !operand.is_contiguous();
    Ok(match op.name {
        "reshape" | "reshape_as" | "flatten" | "ravel" => is_rearranged,
        "dropout" | "feature_dropout" => op.get("train")? && op.get::<f64>("p")? != 0.0,
        name if may_return_its_operand(name) => {
            let is_moved = result.is_contiguous() != operand.is_contiguous()
                || !result.is_contiguous() && result.memory_order() != operand.memory_order();
            is_moved || op.or("copy", false)? || result.dtype()? != operand.dtype()?
        }
        _ => false,
    })
}

/// Sizes with what is left of `count` in place of a -1.
fn completed(sizes: Shape, count: Dim) -> Shape {
    let others: Dim = sizes.iter().copied().filter(|&size| size != -1).product();
    sizes.map(|size| if size == -1 && others != 0 { count / others } else { size })
}

fn from_start(position: Dim, size: Dim) -> Dim {
    position + size * position.less_than(0)
}

/// A dynamic size was not 1 in the traced example, or it would be fixed.
fn squeeze<'g>(op: &Site<'_, '_, 'g>, x: Expr<'g>) -> Result<Values<'g>> {
    let mut axes = if op.has(1) { op.axes(1, x)? } else { x.axes() };
    for &axis in axes.iter().filter(|&&axis| x.dim(axis).known().is_none()) {
        let size = x.dim(axis);
        op.builder
            .require(Guard::AtMost(size.minimum(1) * 2, size), || format!("axis {axis} of {} must not be 1", x.ty()))?;
    }
    axes.retain(|axis| x.dim(*axis) == 1);
    one(x.squeeze(&axes))
}

fn swapped(x: Expr, first: i64, second: i64) -> Result<Values> {
    let mut order = x.axes();
    order.swap(resolve_axis(first, x.rank())?, resolve_axis(second, x.rank())?);
    one(x.transpose(&order))
}

fn moved<'g>(x: Expr<'g>, sources: &[usize], destinations: &[usize]) -> Result<Values<'g>> {
    ensure!(sources.len() == destinations.len(), "each source needs one destination");
    let mut order = other_axes(x.rank(), sources);
    destinations.iter().zip(sources).sorted().for_each(|(&to, &from)| order.insert(to, from));
    one(x.transpose(&order))
}

/// The part of x that `select`, `slice`, `diagonal` or `unfold` takes, for those ops and their `*_scatter` and `*_backward`.
fn part<'h>(op: &Site, x: Expr<'h>) -> Result<Expr<'h>> {
    let builder = x.builder();
    match op.name.split('_').next() {
        Some("select") => {
            let axis = op.axis("dim", x)?;
            match op.get("index")? {
                Dim::Known(index) => take(x, builder.scalar(DType::I64, index), axis),
                index => Ok(x.at(axis, from_start(index, x.dim(axis)))),
            }
        }
        Some("slice") => {
            let axis = resolve_axis(op.or("dim", 0)?, x.rank())?;
            let end = op.optional::<Dim>("end")?.filter(|end| end.known().is_none_or(|end| end < MAX_SIZE));
            slice_clamped(x, axis, [op.or("start", Dim::ZERO)?, end.unwrap_or(x.dim(axis))], op.or("step", 1)?)
        }
        Some("diagonal") => {
            call(Diagonal { offset: op.or("offset", 0)?, axes: vec![op.or("dim1", 0)?, op.or("dim2", 1)?] }, x, &[])
        }
        _ => {
            let listed = if x.rank() == 0 { x.flatten() } else { x };
            let axis = op.axis(if op.has("dim") { "dim" } else { "dimension" }, listed)?;
            let all = windows(listed, axis, op.get("size")?, op.get("step")?)?;
            Ok(if x.rank() == 0 { all.at(0, 0) } else { all })
        }
    }
}

/// Positions count in the operand's memory, so that must hold its elements and no others.
fn as_strided<'g>(op: &Site<'_, '_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let order = op.operand.filter(|meta| meta.storage_offset == Size::Known(0)).and_then(|meta| meta.memory_order());
    let order =
        order.ok_or_else(|| error!("its operand is only a part of its storage").help("clone the operand first"))?;
    strided(x.transpose(&order).flatten(), op.get("size")?, op.get("stride")?, op.or("storage_offset", Dim::ZERO)?)
}

fn scattered<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = op.x()?;
    let source = op.operand(1, x.dtype())?;
    let view = |x| if op.name == "as_strided_scatter" { as_strided(op, x) } else { part(op, x) };
    let is_run = op.name == "select_scatter" || op.name == "slice_scatter" && op.or("step", 1)? == 1;
    if !is_run {
        return one(write_through(x, source, view)?);
    }
    let source = source.broadcast_to(view(x)?.shape());
    let axis = resolve_axis(op.or("dim", 0)?, x.rank())?;
    let start = from_start(op.or("index", op.or("start", Dim::ZERO)?)?, x.dim(axis)).maximum(0).minimum(x.dim(axis));
    one(write_run(x, if source.rank() < x.rank() { source.unsqueeze(&[axis]) } else { source }, axis, start))
}

/// The file has fixed how many there are.
fn pieces<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = op.x()?;
    let axis = resolve_axis(op.or("dim", 0)?, x.rank())?;
    let count = op.results.len();
    let whole = x.dim(axis);
    let of_size = |size: Dim| (0..count).map(|index| size.minimum(whole - size * index)).collect();
    let sizes: Vec<Dim> = match op.name {
        "unbind" => vec![Dim::ONE; count],
        "chunk" | "unsafe_chunk" => of_size(whole.div_ceil(op.get::<Dim>(1)?.maximum(1))),
        _ => op.get(1).map(of_size).or_else(|_| op.get(1))?,
    };
    let pieces = split(x, axis, &sizes)?.into_iter();
    Ok(pieces.map(|piece| if op.name == "unbind" { piece.squeeze(&[axis]) } else { piece }).collect())
}

fn joined<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    let mut parts: Values = op.get::<Vec<Expr>>(0)?.iter().map(|part| part.cast(dtype)).collect();
    let Some(rank) = parts.iter().map(|part| part.rank()).max() else { bail!("it needs a tensor to join") };
    let axis = op.or("dim", 0)?;
    if op.name == "stack" {
        return one(stack(&parts, resolve_axis(axis, rank + 1)?));
    }
    // An empty list joins tensors of any shape.
    let first = parts[0];
    parts.retain(|part| part.shape() != Shape::from([0]));
    one(if parts.is_empty() { first } else { concat(&parts, resolve_axis(axis, rank)?) })
}

fn extension(name: &str) -> Option<Extension> {
    let (kind, rest) = name.split_once("_pad")?;
    let mode = [("reflection", Extension::Reflect), ("replication", Extension::Edge)]
        .into_iter()
        .find(|(own, _)| *own == kind);
    Some(mode?.1).filter(|_| matches!(rest.trim_end_matches("_backward"), "1d" | "2d" | "3d"))
}

/// The amounts come in pairs, from the last axis on.
fn padded<'h>(op: &Site, x: Expr<'h>, amounts: Shape) -> Result<Expr<'h>> {
    ensure!(
        amounts.len().is_multiple_of(2) && amounts.len() <= 2 * x.rank(),
        "the padding {amounts} does not fit {}",
        x.ty()
    );
    let side =
        |side: usize| (0..x.rank()).rev().map(|pair| *amounts.get(2 * pair + side).unwrap_or(&Dim::ZERO)).collect();
    let [low, high]: [Shape; 2] = [side(0), side(1)];
    let mode = match (extension(op.name), op.or("mode", "constant")?) {
        (Some(mode), _) => mode,
        (None, "reflect") => Extension::Reflect,
        (None, "replicate") => Extension::Edge,
        (None, "circular") => Extension::Wrap,
        (None, "constant") => {
            let whole = op.optional::<i64>("value").ok().flatten().map(|value| x.builder().scalar(x.dtype(), value));
            let value = whole.unwrap_or(x.builder().scalar(x.dtype(), op.or("value", 0.0)?));
            return pad_constant(x, low, high, value);
        }
        (None, other) => bail!("mode must be constant, reflect, replicate or circular, but it is {other:?}"),
    };
    op.ignore(&["value"]);
    // PyTorch pads first and crops afterwards, so a mirror image may show what is cropped.
    let extend = Extend { low: low.map(|amount| amount.maximum(0)), high: high.map(|amount| amount.maximum(0)), mode };
    let [cut_low, cut_high] = [low, high].map(|side| side.map(|amount| amount.minimum(0)));
    match mode {
        Extension::Wrap => call(Extend { low, high, mode }, x, &[]),
        _ => pad_constant(call(extend, x, &[])?, cut_low, cut_high, 0),
    }
}
