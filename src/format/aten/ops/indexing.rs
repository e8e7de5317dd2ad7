//! Reading and writing at positions that tensors give.

use super::super::memory::detached;
use super::super::site::call_all;
use super::arithmetic::times;
use super::{Rule, Site, backward, call, one, with_an_axis, zeros};
use crate::decomp::indexing::advanced;
use crate::decomp::indexing::index::{Combine, gather_elements, one_hot, runs_ended, scatter_elements, take, wrapped};
use crate::decomp::indexing::selection::{Compress, NonZero};
use crate::decomp::indexing::tables::Embedding;
use crate::decomp::indexing::unique::Unique;
use crate::decomp::math::arithmetic::FloorDivide;
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Reduce, Scan, Values, select};
use crate::shape::{Dim, Shape};
use crate::tensor::DType;
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "index" | "_unsafe_index" => |op| one(advanced::read(op.x()?, &op.get::<Vec<_>>(1)?)?),
        "index_put" | "_unsafe_index_put" | "_index_put_impl" => |op| {
            op.ignore(&["unsafe"]);
            one(advanced::write(op.x()?, &op.get::<Vec<_>>(1)?, op.operand(2, op.dtype()?)?, accumulation(op)?)?)
        },
        "take" => |op| one(take(op.x()?.flatten(), op.get(1)?, 0)?),
        "put" => |op| {
            let x = op.x()?;
            let written =
                scatter_elements(x.flatten(), op.tensor(1)?.flatten(), op.tensor(2)?.flatten(), 0, accumulation(op)?)?;
            one(written.reshape(x.shape()))
        },
        "index_select" => |op| with_an_axis(op.x()?, |x| one(x.gather(op.tensor(2)?.flatten(), op.axis(1, x)?, 0))),
        "gather" => |op| {
            let [x, index] = [op.x()?, op.get(2)?];
            let axis = op.axis(1, listed(x))?;
            if index.shape().numel() == 0 {
                return one(op.builder.scalar(x.dtype(), 0).broadcast_to(index.shape()));
            }
            one(gather_elements(listed(x), listed(index), axis)?.reshape(index.shape()))
        },
        "take_along_dim" => |op| {
            let [x, index] = [op.x()?, op.get(1)?];
            if !op.has("dim") {
                return one(take(x.flatten(), index.flatten(), 0)?);
            }
            let axis = op.axis("dim", x)?;
            ensure!(x.rank() == index.rank(), "{} and the indices {} must have one rank", x.ty(), index.ty());
            let shape = x.shape().with(axis, index.dim(axis)).broadcast(index.shape())?;
            one(gather_elements(x.broadcast_to(shape.with(axis, x.dim(axis))), index.broadcast_to(shape), axis)?)
        },
        "scatter" | "scatter_add" | "scatter_reduce" => |op| with_an_axis(op.x()?, |x| scatter(op, x)),
        "index_add" | "index_copy" | "index_fill" | "index_reduce" => {
            |op| with_an_axis(op.x()?, |x| scatter_slices(op, x))
        }
        "embedding" => |op| one(embedding(op, op.x()?, op.get(1)?)?),
        "embedding_dense_backward" => |op| {
            let g = op.x()?;
            let table = zeros(op, [op.get("num_weights")?, g.dim(g.rank().saturating_sub(1))].into())?;
            let mut gradients = backward(op, [table, op.get(1)?], |[table, ids]| embedding(op, table, ids))?;
            gradients.truncate(1);
            Ok(gradients)
        },
        "embedding_bag" | "_embedding_bag" | "_embedding_bag_forward_only" => embedding_bag,
        "one_hot" => |op| {
            let x = op.x()?;
            let classes = match op.or("num_classes", Dim::from(-1))? {
                Dim::Known(-1) => (x.max(&x.axes()) + 1).to_size("classes"),
                classes => classes,
            };
            // Looking a class up checks it.
            one(one_hot(op.builder.iota(classes).gather(x, 0, 0), classes, x.rank()).cast(op.dtype()?))
        },
        "nonzero" | "argwhere" => |op| one(call(NonZero {}, op.x()?, &[])?.transpose(&[1, 0])),
        "nonzero_static" => |op| {
            let found = call(NonZero {}, op.x()?, &[])?.transpose(&[1, 0]);
            let size: Dim = op.get("size")?;
            one(found.pad_axis(0, 0, size, op.or("fill_value", -1i64)?).narrow(0, 0, size))
        },
        "nonzero_numpy" => |op| {
            let found = call(NonZero {}, listed(op.x()?), &[])?;
            Ok((0..op.results.len()).map(|axis| found.at(0, axis)).collect())
        },
        "masked_select" => |op| {
            let [x, mask] = [op.x()?, op.get(1)?];
            let shape = x.shape().broadcast(mask.shape())?;
            one(call(Compress { axis: None }, x.broadcast_to(shape), &[Some(mask.broadcast_to(shape).flatten())])?)
        },
        "masked_scatter" => |op| {
            let [x, mask] = [op.x()?, op.get(1)?];
            one(advanced::fill_masked(x.broadcast_to(x.shape().broadcast(mask.shape())?), mask, op.get(2)?))
        },
        "masked_scatter_backward" => |op| {
            let operands = [zeros(op, op.get(2)?)?, op.x()?, op.get(1)?];
            one(backward(op, operands, |[source, x, mask]| Ok(advanced::fill_masked(x, mask, source)))?[0])
        },
        "repeat_interleave" => repeat_interleave,
        "_unique2" | "_unique" => unique,
        _ => return None,
    })
}

fn listed(x: Expr) -> Expr {
    if x.rank() == 0 { x.flatten() } else { x }
}

fn accumulation(op: &Site) -> Result<Combine> {
    Ok(if op.or("accumulate", false)? { Combine::Add } else { Combine::Replace })
}

/// The row of `padding_idx` is read like any other, but gets no gradient.
fn embedding<'h>(op: &Site, table: Expr<'h>, ids: Expr<'h>) -> Result<Expr<'h>> {
    ensure!(!op.or("scale_grad_by_freq", false)?, "scale_grad_by_freq is not supported");
    // A sparse gradient has the same elements.
    op.ignore(&["sparse"]);
    let rows = call(Embedding::default(), ids, &[Some(table)])?;
    Ok(match op.or("padding_idx", -1)? {
        padding @ 0i64.. => select(ids.eq(padding).unsqueeze(&[ids.rank()]), detached(rows), rows),
        _ => rows,
    })
}

/// The sum, the mean or the maximum of each bag's rows. The further results serve PyTorch's own gradient.
fn embedding_bag<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let ids = op.tensor(1)?;
    let offsets = op.tensor(2)?;
    let rows = embedding(op, op.x()?, ids)?.widened();
    let rows =
        op.optional_operand("per_sample_weights", rows.dtype())?.map_or(rows, |weights| rows * weights.unsqueeze(&[1]));
    let count = offsets.dim(0) - i64::from(op.or("include_last_offset", false)?);
    // One more bag takes what counts for none.
    let bags = runs_ended(offsets.cast(DType::I64), ids.dim(0)) - 1;
    let bags = select(ids.eq(op.or("padding_idx", -1i64)?), count, bags);
    let totals = |rows: Expr<'g>, combine: Reduce| {
        let start = op.builder.scalar(rows.dtype(), combine.identity(rows.dtype()));
        start.broadcast_to([count + 1, rows.dim(1)]).scatter(bags, rows, 0, 0, Some(combine)).narrow(0, 0, count)
    };
    let sizes = totals(rows.narrow(1, 0, 1).full_like(1), Reduce::Sum);
    let result = match op.or("mode", 0i64)? {
        0 => totals(rows, Reduce::Sum),
        1 => totals(rows, Reduce::Sum) / sizes.maximum(1),
        _ => select(sizes.eq(0), 0, totals(rows, Reduce::Max)),
    };
    one(result.cast(op.dtype()?))
}

/// Applies `scatter` as the op's name or its argument `reduce` says.
fn reduced<'g>(
    op: &Site<'_, '_, 'g>,
    x: Expr<'g>,
    updates: Expr<'g>,
    scatter: impl Fn(Expr<'g>, Expr<'g>, Combine) -> Result<Expr<'g>>,
) -> Result<Values<'g>> {
    let (combine, reduce) = match op.or("reduce", if op.name.ends_with("_add") { "sum" } else { "" })? {
        "" => return one(scatter(x, updates, Combine::Replace)?),
        "sum" | "add" | "mean" => (Combine::Add, Reduce::Sum),
        "prod" | "multiply" => (Combine::Mul, Reduce::Prod),
        "amax" => (Combine::Max, Reduce::Max),
        "amin" => (Combine::Min, Reduce::Min),
        other => bail!("reduce must be sum, prod, mean, amax or amin, but it is {other:?}"),
    };
    let includes_self = op.or("include_self", true)?;
    let start =
        if includes_self { x } else { scatter(x, updates.full_like(reduce.identity(x.dtype())), Combine::Replace)? };
    let total = scatter(start, updates, combine)?;
    if op.or("reduce", "")? != "mean" {
        return one(total);
    }
    let count = scatter(x.widened().full_like(includes_self), updates.widened().full_like(1), Combine::Add)?.maximum(1);
    one(if x.dtype().is_float() {
        (total.widened() / count).cast_like(x)
    } else {
        call(FloorDivide {}, total, &[Some(count)])?
    })
}

fn scatter<'g>(op: &Site<'_, '_, 'g>, x: Expr<'g>) -> Result<Values<'g>> {
    let axis = op.axis(1, x)?;
    let index = listed(op.get(2)?);
    let source = op.operand(3, x.dtype())?;
    if index.shape().numel() == 0 {
        op.ignore(&["reduce", "include_self"]);
        return one(x);
    }
    let updates = match source.rank() {
        0 => source.broadcast_to(index.shape()),
        rank => source.slice(source.shape().map(|_| Dim::ZERO), index.shape(), &vec![1; rank]),
    };
    reduced(op, x, updates, |x, updates, combine| scatter_elements(x, index, updates, axis, combine))
}

fn scatter_slices<'g>(op: &Site<'_, '_, 'g>, x: Expr<'g>) -> Result<Values<'g>> {
    let axis = op.axis(1, x)?;
    let index = wrapped(op.tensor(2)?.flatten(), x.dim(axis))?;
    let source = times(op, "alpha", op.operand(3, x.dtype())?)?;
    let indices: Vec<_> = std::iter::repeat_n(None, axis).chain([Some(index)]).collect();
    let updates = source.broadcast_to(x.shape().with(axis, index.dim(0)));
    reduced(op, x, updates, |x, updates, combine| advanced::write(x, &indices, updates, combine))
}

fn repeat_interleave<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let total = op.optional::<Dim>("output_size")?;
    let sources = |repeats: Expr<'g>| {
        let repeats = repeats.cast(DType::I64);
        let total = total.unwrap_or_else(|| repeats.sum(&[0]).to_size("repeated"));
        runs_ended(repeats.scan(Scan::Sum, 0), total)
    };
    let Some(x) = op.optional::<Expr>("self")? else { return one(sources(op.x()?).cast(op.dtype()?)) };
    let (x, axis) = if op.has("dim") { (listed(x), op.axis("dim", listed(x))?) } else { (x.flatten(), 0) };
    one(match op.get::<Dim>("repeats") {
        Ok(count) => x.spread(x.shape().splice(axis + 1..axis + 1, &[count]), &[axis + 1]).merge_axes(axis..axis + 2),
        Err(_) => x.gather(sources(op.tensor("repeats")?.broadcast_to(Shape::from([x.dim(axis)]))), axis, 0),
    })
}

/// A result that is not asked for is empty.
fn unique<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    op.ignore(&["sorted"]);
    let x = op.x()?;
    let found = call_all(Unique::default(), x, &[])?;
    let counts = op.or("return_counts", false)?;
    let asked = |is_asked: bool, result: Expr<'g>| if is_asked { result } else { op.builder.iota(0) };
    Ok(values![
        found[0],
        asked(op.or("return_inverse", false)? || counts, found[2].reshape(x.shape())),
        asked(counts, found[3])
    ])
}
