//! Reductions and running totals.

use super::arithmetic::{binary, working};
use super::{Rule, Site, call, one, with_an_axis};
use crate::decomp::norm::LpNorm;
use crate::decomp::reduction::mean::mean;
use crate::decomp::reduction::order::arg_extreme;
use crate::decomp::reduction::ranks::running_extreme;
use crate::decomp::reduction::softmax::LogSumExp;
use crate::decomp::reduction::variance::Variance;
use crate::error::{Result, ensure};
use crate::ir::{Expr, Reduce, Scan, Values, concat, select};
use crate::shape::{Axes, Dim, resolve_axes, resolve_axis, signed, sorted};
use crate::tensor::DType;
use crate::values;

const MAX_DIFFERENCES: i64 = 64;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "sum" => |op| reduce(op, |x, axes| Ok(x.sum(axes))),
        "nansum" => |op| reduce(op, |x, axes| Ok(select(x.is_nan(), 0, x).sum(axes))),
        "prod" => |op| reduce(op, |x, axes| Ok(x.reduce(Reduce::Prod, axes))),
        "mean" => |op| reduce(op, |x, axes| Ok(mean(x, axes))),
        "amax" => |op| reduce(op, |x, axes| Ok(x.max(axes))),
        "amin" => |op| reduce(op, |x, axes| Ok(x.reduce(Reduce::Min, axes))),
        "logsumexp" => |op| reduce(op, |x, axes| call(LogSumExp { axes: signed(axes), keep_dims: false }, x, &[])),
        "linalg_vector_norm" | "norm" => |op| {
            let p = op.or("ord", op.or("p", 2.0)?)?;
            reduce(op, |x, axes| call(LpNorm { p, axes: signed(axes), keep_dims: false }, x, &[]))
        },
        "any" | "all" => |op| {
            let x = op.operand(0, DType::Bool)?;
            let combine = if op.name == "any" { Reduce::Max } else { Reduce::Min };
            // Here an empty list means no axis.
            let is_idle = op.optional::<Vec<i64>>("dim")?.is_some_and(|axes| axes.is_empty());
            op.ignore(&["keepdim"]);
            if is_idle { one(x.cast(op.dtype()?)) } else { over_axes(op, x, |x, axes| one(x.reduce(combine, axes))) }
        },
        "count_nonzero" => |op| over_axes(op, op.operand(0, DType::Bool)?, |x, axes| one(x.cast(DType::I64).sum(axes))),
        "var" | "std" | "var_mean" | "std_mean" => variance,
        "max" | "min" => extreme,
        "argmax" | "argmin" => |op| {
            over_axes(op, op.x()?, |x, axes| match *axes {
                [axis] => one(position(x, axis, op.name == "argmax")),
                _ => one(position(x.flatten(), 0, op.name == "argmax")),
            })
        },
        "cumsum" => |op| running(op, Scan::Sum),
        "cumprod" => |op| running(op, Scan::Prod),
        "logcumsumexp" => |op| running(op, Scan::LogSumExp),
        "cummax" | "cummin" => |op| {
            with_an_axis(op.x()?, |x| {
                let axis = op.axis(1, x)?;
                let positions = running_extreme(x.cast(working(x.dtype())), axis, op.name == "cummax");
                Ok(values![x.take_along(positions, axis), positions])
            })
        },
        "diff" => diff,
        _ => return None,
    })
}

/// Runs `f` on the axes that `dim` names, or on all. Its results get the dtypes of the op's, and `keepdim` is honoured.
pub fn over_axes<'g>(
    op: &Site<'_, '_, 'g>,
    x: Expr<'g>,
    f: impl FnOnce(Expr<'g>, &[usize]) -> Result<Values<'g>>,
) -> Result<Values<'g>> {
    with_an_axis(x, |x| {
        let given: Vec<i64> = op.or("dim", Vec::new())?;
        let axes: Axes = if given.is_empty() { x.axes() } else { sorted(resolve_axes(&given, x.rank())?) };
        let kept: &[usize] = if op.or("keepdim", false)? { &axes } else { &[] };
        let results = f(x, &axes)?.into_iter().take(op.results.len()).enumerate();
        results.map(|(position, result)| Ok(result.unsqueeze(kept).cast(op.dtype_of(position)?))).collect()
    })
}

fn reduce<'g>(op: &Site<'_, '_, 'g>, f: impl FnOnce(Expr<'g>, &[usize]) -> Result<Expr<'g>>) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    over_axes(op, op.operand(0, dtype)?.cast(working(dtype)), |x, axes| one(f(x, axes)?))
}

fn variance<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let correction = op.or("correction", op.or("unbiased", 1.0)?)?;
    over_axes(op, op.x()?.widened(), |x, axes| {
        let variance = Variance { axes: signed(axes), correction, root: op.name.starts_with("std") };
        Ok(values![call(variance, x, &[])?, x.mean(axes)])
    })
}

fn position(x: Expr, axis: usize, largest: bool) -> Expr {
    arg_extreme(x.cast(working(x.dtype())), axis, largest, false)
}

/// Of two tensors, of all elements, or along an axis with the position, which alone gets the gradient.
fn extreme<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let largest = op.name == "max";
    if op.has("other") {
        return binary(op, |a, b| Ok(if largest { a.maximum(b) } else { a.minimum(b) }));
    }
    over_axes(op, op.x()?, |x, axes| match *axes {
        [axis] if op.has("dim") => Ok(picked(x, position(x, axis, largest), axis)),
        _ => one(x.reduce(if largest { Reduce::Max } else { Reduce::Min }, axes)),
    })
}

/// The element at one position of each row, and that position.
pub fn picked<'g>(x: Expr<'g>, positions: Expr<'g>, axis: usize) -> Values<'g> {
    values![x.take_along(positions.unsqueeze(&[axis]), axis).squeeze(&[axis]), positions]
}

fn running<'g>(op: &Site<'_, '_, 'g>, scan: Scan) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    with_an_axis(op.operand(0, dtype)?, |x| one(x.cast(working(dtype)).scan(scan, op.axis(1, x)?).cast(dtype)))
}

fn diff<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    let axis = resolve_axis(op.or("dim", -1)?, op.x()?.rank())?;
    let parts =
        [op.optional_operand("prepend", dtype)?, Some(op.operand(0, dtype)?), op.optional_operand("append", dtype)?];
    let mut x = concat(&parts.into_iter().flatten().collect::<Values>(), axis);
    let times: i64 = op.or("n", 1)?;
    ensure!(times <= MAX_DIFFERENCES, "over {MAX_DIFFERENCES} differences are not supported");
    for _ in 0..times {
        let count = (x.dim(axis) - 1).maximum(0);
        let [earlier, later] = [Dim::ZERO, x.dim(axis) - count].map(|start| x.narrow(axis, start, count));
        x = if dtype == DType::Bool { later ^ earlier } else { later - earlier };
    }
    one(if times == 0 { op.x()? } else { x })
}
