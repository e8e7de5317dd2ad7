//! Sorting, and what follows from ranks.

use super::super::site::call_all;
use super::arithmetic::{promoted, working};
use super::reduction::{over_axes, picked};
use super::{Rule, Site, one, with_an_axis};
use crate::decomp::reduction::order::TopK;
use crate::decomp::reduction::ranks::{count_below, median, most_frequent};
use crate::error::Result;
use crate::ir::{Expr, Values, select};
use crate::shape::{Dim, resolve_axis};
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "sort" => sort,
        "argsort" => |op| one(sort(op)?[1]),
        "topk" => |op| {
            op.ignore(&["sorted"]);
            with_an_axis(op.x()?, |x| first(op, x, op.get("k")?, op.or("largest", true)?))
        },
        "kthvalue" => |op| along_last(op, |x, axis| Ok(x.argsort(axis).at(axis, op.get::<Dim>("k")? - 1))),
        "mode" => |op| along_last(op, |x, axis| Ok(most_frequent(x, axis))),
        "median" | "nanmedian" => |op| {
            let skips_nan = op.name == "nanmedian";
            if op.has("dim") {
                return along_last(op, |x, axis| Ok(median(x, axis, skips_nan)));
            }
            // All elements that equal the median share its gradient.
            let x = op.x()?.flatten();
            let middle = picked(x, median(x, 0, skips_nan), 0)[0];
            one(select(x.eq(middle) | x.is_nan() & middle.is_nan(), x, x.dtype().lowest()).max(&[0]))
        },
        "searchsorted" => |op| search(op, 0, 1),
        "bucketize" => |op| search(op, 1, 0),
        _ => return None,
    })
}

/// The first `k` elements in order, and their positions.
fn first<'g>(op: &Site<'_, '_, 'g>, x: Expr<'g>, k: Dim, largest: bool) -> Result<Values<'g>> {
    let found = call_all(TopK { k, axis: op.or("dim", -1)?, largest }, x.cast(working(x.dtype())), &[])?;
    Ok(values![found[0].cast_like(x), found[1]])
}

/// Every sort here is stable.
fn sort<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    op.ignore(&["stable"]);
    with_an_axis(op.x()?, |x| {
        first(op, x, x.dim(resolve_axis(op.or("dim", -1)?, x.rank())?), op.or("descending", false)?)
    })
}

/// The element that `find` picks along `dim`, by default the last axis, and its position.
fn along_last<'g>(op: &Site<'_, '_, 'g>, find: impl FnOnce(Expr<'g>, usize) -> Result<Expr<'g>>) -> Result<Values<'g>> {
    let pick = |x: Expr<'g>, axis| Ok(picked(x, find(x.cast(working(x.dtype())), axis)?, axis));
    if op.has("dim") {
        return over_axes(op, op.x()?, |x, axes| pick(x, axes[0]));
    }
    with_an_axis(op.x()?, |x| {
        let last = x.rank() - 1;
        let kept: &[usize] = if op.or("keepdim", false)? { &[last] } else { &[] };
        Ok(pick(x, last)?.iter().map(|result| result.unsqueeze(kept)).collect())
    })
}

fn search<'g>(op: &Site<'_, '_, 'g>, boundaries: usize, queries: usize) -> Result<Values<'g>> {
    op.ignore(&["out_int32"]);
    let dtype = promoted(op)?;
    let [boundaries, queries] = [op.operand(boundaries, dtype)?, op.operand(queries, dtype)?];
    let last = resolve_axis(-1, boundaries.rank())?;
    let boundaries = op.optional("sorter")?.map_or(boundaries, |order| boundaries.take_along(order, last));
    let includes_equal = op.or("right", false)? | (op.or("side", "left")? == "right");
    one(count_below(boundaries, queries, includes_equal).cast(op.dtype()?))
}
