//! Reductions, running totals and sorting. An empty list of axes means all of them.

use super::{Rule, Site, one, widened};
use crate::decomp::norm::LpNorm;
use crate::decomp::reduction::order::{TopK, arg_extreme, cumulative};
use crate::decomp::reduction::softmax::LogSumExp;
use crate::error::{Result, ensure};
use crate::ir::{Expr, Reduce, Scan, Values};
use crate::shape::{Axes, Dim, resolve_axes, resolve_axis, signed};
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "sum" => |op| reduce(op, |x, axes| x.sum(axes)),
        "mean" | "mean_all" => {
            |op| reduce(op, |x, axes| if x.dtype().is_float() { x } else { x.cast(DType::F64) }.mean(axes).cast_like(x))
        }
        "prod" => |op| reduce(op, |x, axes| x.reduce(Reduce::Prod, axes)),
        "max" | "amax" | "any" => |op| reduce(op, |x, axes| x.max(axes)),
        "min" | "amin" | "all" => |op| reduce(op, |x, axes| x.reduce(Reduce::Min, axes)),
        "logsumexp" => |op| reduce(op, |x, axes| x.call(LogSumExp { axes: signed(axes), keep_dims: false })),
        "frobenius_norm" => |op| reduce(op, |x, axes| x.call(LpNorm { p: 2.0, axes: signed(axes), keep_dims: false })),
        "p_norm" => |op| {
            let x = op.input(0)?;
            // It only keeps Paddle's gradient from dividing by a norm of 0.
            op.ignore(&["epsilon"]);
            let axis = op.attr("axis")?;
            let axes = if op.attr("asvector")? || x.rank() == 0 { signed(&x.axes()) } else { vec![axis] };
            op.call(LpNorm { p: op.attr("porder")?, axes, keep_dims: op.attr("keepdim")? })
        },
        "dist" => |op| {
            let difference = op.input(0)? - op.input(1)?;
            op.apply(
                LpNorm { p: op.attr("p")?, axes: signed(&difference.axes()), keep_dims: false },
                &[Some(difference)],
            )
        },
        "squared_l2_norm" => |op| widened(op, |x| Ok(x.square().sum(&x.axes()).reshape([1]))),

        "argmax" => |op| position(op, true),
        "argmin" => |op| position(op, false),
        "cumsum" => |op| running(op, Scan::Sum, op.size(1)?.require_known("the axis")?),
        "cumprod" => |op| running(op, Scan::Prod, op.attr("dim")?),
        "logcumsumexp" => |op| running(op, Scan::LogSumExp, op.attr("axis")?),
        "topk" => |op| sorted(op, Some(op.size(1)?), op.attr("largest")?),
        "argsort" => |op| sorted(op, None, op.attr("descending")?),
        _ => return None,
    })
}

fn is_set(op: &Site, names: &[&str]) -> Result<bool> {
    names.iter().try_fold(false, |set, name| Ok(op.optional_attr(name)? == Some(true) || set))
}

fn keeps_dims(op: &Site) -> Result<bool> {
    is_set(op, &["keepdim", "keepdims", "keep_dim"])
}

/// Reduces in the result's dtype, which for a sum of bool or i32 is i64.
fn reduce<'g>(op: &Site<'_, 'g>, f: impl FnOnce(Expr<'g>, &[usize]) -> Expr<'g>) -> Result<Values<'g>> {
    let x = op.input(0)?.cast(op.dtype()?);
    let listed = if op.has(1) { op.integers(1)? } else { op.optional_attr("axis")?.unwrap_or_default() };
    let is_all = is_set(op, &["reduce_all"])? || listed.is_empty() || x.rank() == 0;
    let axes: Axes = if is_all { x.axes() } else { resolve_axes(&listed, x.rank())? };
    let y = f(x, &axes);
    one(if keeps_dims(op)? { y.unsqueeze(&axes) } else { y })
}

/// x and the axis to go along. With `flatten`, or for a 0-D x, it is the one axis of a vector.
fn along<'g>(op: &Site<'_, 'g>, axis: i64) -> Result<(Expr<'g>, usize)> {
    let x = op.input(0)?;
    Ok(if is_set(op, &["flatten"])? || x.rank() == 0 { (x.flatten(), 0) } else { (x, resolve_axis(axis, x.rank())?) })
}

fn position<'g>(op: &Site<'_, 'g>, largest: bool) -> Result<Values<'g>> {
    let (x, axis) = along(op, op.size(1)?.require_known("the axis")?)?;
    let found = arg_extreme(x, axis, largest, false).cast(op.dtype()?);
    let dropped = if x.rank() == 1 { op.input(0)?.axes() } else { Axes::from_elem(axis, 1) };
    one(if keeps_dims(op)? { found.unsqueeze(&dropped) } else { found })
}

fn running<'g>(op: &Site<'_, 'g>, scan: Scan, axis: i64) -> Result<Values<'g>> {
    let (x, axis) = along(op, axis)?;
    let dtype = op.dtype()?;
    ensure!(dtype != DType::Bool, "x must hold numbers, but it is {}", x.ty());
    let totals = cumulative(x.cast(dtype), scan, axis, is_set(op, &["exclusive"])?, is_set(op, &["reverse"])?);
    one(if is_set(op, &["flatten"])? { totals } else { totals.reshape(op.input(0)?.shape()) })
}

/// The first `k` elements in order, or all, with their positions. Those of a 0-D x are 0-D.
fn sorted<'g>(op: &Site<'_, 'g>, k: Option<Dim>, largest: bool) -> Result<Values<'g>> {
    // They allow other orders than the sorted and stable one that we give.
    op.ignore(&["sorted", "stable"]);
    let (x, axis) = along(op, op.attr("axis")?)?;
    let results = op.builder.call(TopK { k: k.unwrap_or(x.dim(axis)), axis: axis as i64, largest }, &[Some(x)])?;
    let is_scalar = op.input(0)?.rank() == 0;
    Ok(results.into_iter().map(|result| if is_scalar { result.squeeze(&[0]) } else { result }).collect())
}
