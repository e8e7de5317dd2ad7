//! Reductions, extremes and running totals.

use super::arithmetic::as_float;
use super::attributes::{Flag, Spelt};
use super::node::{Node, one};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::norm::LpNorm;
use crate::decomp::reduction::mean::mean;
use crate::decomp::reduction::order::{TopK, arg_extreme, cumulative};
use crate::decomp::reduction::softmax::LogSumExp;
use crate::error::Result;
use crate::ir::{Expr, Reduce, Scan, Values};
use crate::shape::{resolve_axes, resolve_axis};

attributes! {
    TopK { axis: "axis", largest: "largest" as Flag }
}

pub fn declare(ops: &mut Table) {
    ops.op("ArgMax", |n| position(n, true));
    ops.op("ArgMin", |n| position(n, false));
    ops.op("CumProd", |n| running(n, Scan::Prod));
    ops.op("CumSum", |n| running(n, Scan::Sum));
    ops.op("LogCumSumExp", |n| one(cumulative(n.x()?, Scan::LogSumExp, n.axis(0)?, false, false)));
    ops.op(
        "ReduceL1",
        |n| if n.x()?.dtype().is_float() { norm(n, 1.0) } else { reduce(n, |x, axes| x.abs().sum(axes)) },
    )
    .writes(|norm: &LpNorm, call| write_norm(norm, call, 1.0));
    ops.op("ReduceL2", |n| norm(n, 2.0)).writes(|norm: &LpNorm, call| write_norm(norm, call, 2.0));
    ops.op("ReduceLogSum", |n| reduce(n, |x, axes| as_float(x).widened().sum(axes).log()));
    ops.op("ReduceLogSumExp", log_sum_exp)
        .writes(|sum: &LogSumExp, call| write_reduction(call, &sum.axes, sum.keep_dims));
    ops.op("ReduceMax", |n| reduce(n, |x, axes| x.max(axes)));
    ops.op("ReduceMean", |n| reduce(n, mean));
    ops.op("ReduceMin", |n| reduce(n, |x, axes| x.reduce(Reduce::Min, axes)));
    ops.op("ReduceProd", |n| reduce(n, |x, axes| x.reduce(Reduce::Prod, axes)));
    ops.op("ReduceSum", |n| reduce(n, |x, axes| x.sum(axes)));
    ops.op("ReduceSumSquare", |n| reduce(n, |x, axes| x.widened().square().sum(axes)));
    ops.op("TopK", top_k).writes(write_top_k);
}

/// No axes means all of them, unless the node says that it means none.
fn axes(n: &Node) -> Result<Vec<i64>> {
    let became_input = if n.proto.op_type == "ReduceSum" { 13 } else { 18 };
    let listed = n.listed("axes", became_input, 1)?.unwrap_or_default();
    let all = !n.flag("noop_with_empty_axes", false)? && listed.is_empty();
    Ok(if all { (0..n.x()?.rank() as i64).collect() } else { listed })
}

fn reduce<'g>(n: &Node<'_, '_, 'g>, rule: fn(Expr<'g>, &[usize]) -> Expr<'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let axes = resolve_axes(&axes(n)?, x.rank())?;
    let y = rule(x, &axes).cast_like(x);
    one(if n.flag("keepdims", true)? { y.unsqueeze(&axes) } else { y })
}

fn write_reduction<'g>(call: KeptCall<'_, 'g>, axes: &[i64], keep_dims: bool) -> Written<'g> {
    let op = call.standard().on([call.x(), call.builder().sizes(axes)]).with("keepdims", &keep_dims);
    call.finish(op.with("noop_with_empty_axes", &axes.is_empty().then_some(true)))
}

fn norm<'g>(n: &Node<'_, '_, 'g>, p: f64) -> Result<Values<'g>> {
    one(as_float(n.x()?).call(LpNorm { p, axes: axes(n)?, keep_dims: n.flag("keepdims", true)? }).cast_like(n.x()?))
}

fn write_norm<'g>(norm: &LpNorm, call: KeptCall<'_, 'g>, p: f64) -> Written<'g> {
    if norm.p == p { write_reduction(call, &norm.axes, norm.keep_dims) } else { None }
}

fn log_sum_exp<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    one(as_float(n.x()?).call(LogSumExp { axes: axes(n)?, keep_dims: n.flag("keepdims", true)? }).cast_like(n.x()?))
}

fn position<'g>(n: &Node<'_, '_, 'g>, largest: bool) -> Result<Values<'g>> {
    let axis = n.axis(0)?;
    let position = arg_extreme(n.x()?, axis, largest, n.flag("select_last_index", false)?);
    one(if n.flag("keepdims", true)? { position.unsqueeze(&[axis]) } else { position })
}

fn running<'g>(n: &Node<'_, '_, 'g>, op: Scan) -> Result<Values<'g>> {
    let axis = resolve_axis(n.known(n.size(1)?, "an axis")?, n.x()?.rank())?;
    one(cumulative(n.x()?, op, axis, n.flag("exclusive", false)?, n.flag("reverse", false)?))
}

fn top_k<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // Unsorted results may come in any order, and so in this one.
    n.ignore(&["sorted"]);
    let k = if n.version < 10 { n.required("k")? } else { n.size(1)? };
    n.call_on(TopK { k, ..TopK::read(n)? }, &[n.optional(0)])
}

fn write_top_k<'g>(top: &TopK, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish(call.standard_of(top).on([call.x(), call.builder().sizes([top.k])]))
}
