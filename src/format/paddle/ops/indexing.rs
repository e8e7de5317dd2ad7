//! The ops that read or write at positions that a tensor gives.

use super::layout::broadcast_all;
use super::{Rule, Site, one};
use crate::decomp::indexing::index::{
    Combine, gather_elements, gather_nd, one_hot, scatter_elements, scatter_nd, take, wrapped,
};
use crate::decomp::indexing::selection::NonZero;
use crate::decomp::indexing::tables::Embedding;
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Reduce, Values, stack};
use crate::shape::{Axes, Shape};
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "embedding" => embedding,
        "index_select" => |op| one(take(op.input(0)?, op.input(1)?.flatten(), op.axis_attr("axis")?)?),
        "gather" => |op| one(take(op.input(0)?, line(op.input(1)?), op.axis(2)?)?),
        "gather_nd" => |op| one(gather_nd(op.input(0)?, op.input(1)?, 0)?),
        "index_sample" => |op| one(op.input(0)?.gather(op.input(1)?, 1, 1)),
        "take_along_axis" => |op| one(gather_elements(op.input(0)?, op.input(1)?, op.axis_attr("axis")?)?),
        "one_hot" => |op| {
            let labels = op.input(0)?;
            ensure!(labels.dtype().is_integer(), "x must hold integers, but it is {}", labels.ty());
            let depth = op.size(1)?;
            // Paddle refuses a class that is out of range, and so does looking it up.
            let classes = op.builder.iota(depth).gather(labels.cast(DType::I64), 0, 0);
            one(one_hot(classes, depth, labels.rank()).cast(op.dtype()?))
        },

        "scatter" => scatter,
        "scatter_nd_add" => |op| one(scatter_nd(op.input(0)?, op.input(1)?, op.input(2)?, Combine::Add)?),
        "index_add" => |op| {
            let x = op.input(0)?;
            let axis = op.axis_attr("axis")?;
            one(x.scatter(wrapped(op.input(1)?, x.dim(axis))?, op.input(2)?, axis, 0, Some(Reduce::Sum)))
        },
        "index_put" => index_put,
        "put_along_axis" => put_along_axis,
        _ => return None,
    })
}

/// Indices that may be given as a column.
fn line(indices: Expr) -> Expr {
    if indices.rank() == 2 { indices.squeeze(&[1]) } else { indices }
}

fn embedding<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    // How Paddle stores the table's gradient.
    op.ignore(&["sparse"]);
    op.call(Embedding { padding: Some(op.attr("padding_idx")?).filter(|&padding| padding != -1) })
}

/// Without `overwrite`, a row becomes the sum of its updates alone. Updates beyond the last index are spare.
fn scatter<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let Some(&rows) = x.shape().first() else { bail!("x must have an axis") };
    let indices = wrapped(line(op.input(1)?), rows)?;
    let updates = op.input(2)?;
    let updates = indices.shape().first().map_or(updates, |&count| updates.narrow(0, 0, count));
    one(match op.attr("overwrite")? {
        true => x.scatter(indices, updates, 0, 0, None),
        false => {
            x.scatter(indices, updates.full_like(0), 0, 0, None).scatter(indices, updates, 0, 0, Some(Reduce::Sum))
        }
    })
}

/// `x[indices] = value`, with a tensor of integers for each leading axis, or one mask over several.
fn index_put<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let positions = |&index: &Expr<'g>| match index.dtype() {
        DType::Bool => {
            let found = index.call(NonZero {});
            (0..index.rank()).map(|axis| found.at(0, axis)).collect()
        }
        _ => vec![index.cast(DType::I64)],
    };
    let each_axis = broadcast_all(&op.list(1)?.iter().flat_map(positions).collect::<Vec<_>>())?;
    let (Some(first), Some(rest)) = (each_axis.first(), x.shape().dims().get(each_axis.len()..)) else {
        bail!("{} cannot take {} indices", x.ty(), each_axis.len())
    };
    let updates = op.input(2)?.cast_like(x).broadcast_to(Shape::from(rest).splice(0..0, &first.shape()));
    let combine = if op.attr("accumulate")? { Combine::Add } else { Combine::Replace };
    one(scatter_nd(x, stack(&each_axis, first.rank()), updates, combine)?)
}

fn put_along_axis<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let combine = match op.attr::<String>("reduce")?.as_str() {
        "assign" => Combine::Replace,
        "multiply" => Combine::Mul,
        "amax" => Combine::Max,
        "amin" => Combine::Min,
        other => Combine::from_name(other)?,
    };
    let counts_self = op.optional_attr("include_self")? != Some(false) || combine == Combine::Replace;
    op.supports(counts_self, "include_self=False")?;
    let indices = op.input(1)?;
    let updates = op.input(2)?;
    let updates = updates.slice(vec![0; updates.rank()], indices.shape(), &Axes::from_elem(1, updates.rank()));
    one(scatter_elements(op.input(0)?, indices, updates, op.axis_attr("axis")?, combine)?)
}
