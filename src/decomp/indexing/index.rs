//! Gathers and scatters as the frameworks state them. A negative index counts from the end, and any index that is
//! still out of range fails the run.

use crate::decomp::math::elementary::floor_mod;
use crate::error::{Result, ensure};
use crate::ir::{Expr, Prim, Reduce, Scan, Type, keywords, select};
use crate::shape::{Axes, Dim, Guard, Shape};
use crate::tensor::{DType, Scalar};

/// How many nodes are looked at for proof that no index is negative.
const MAX_SEARCHED: usize = 32;

keywords! {
    /// How a scatter joins an update to an element. `mean` counts the element itself once, and rounds integers down.
    pub enum Combine { Replace = "none", Add = "add", Mul = "mul", Max = "max", Min = "min", Mean = "mean" }
}

/// Whether the indices are constants or positions, at most rearranged, and none is negative.
fn never_negative(indices: Expr) -> bool {
    let graph = indices.builder().graph();
    let mut pending = vec![indices.value()];
    for _ in 0..MAX_SEARCHED {
        let Some(value) = pending.pop() else { return true };
        let node = &graph[value];
        match node.prim() {
            _ if node.ty.dtype.is_unsigned() || Expr::new(indices.builder(), value).is_loop_index() => {}
            Some(Prim::Iota(_) | Prim::ArgMax { .. } | Prim::ArgSort { .. }) => {}
            Some(Prim::Const(tensor)) if tensor.scalars().all(|index| index >= Scalar::Int(0)) => {}
            Some(
                Prim::Reshape(_)
                | Prim::Broadcast { .. }
                | Prim::Transpose(_)
                | Prim::Slice { .. }
                | Prim::Concat { .. },
            ) => {
                pending.extend(&node.args);
            }
            _ => return false,
        }
    }
    false
}

/// Indices into an axis of `size`, as i64 and counted from its start.
pub fn wrapped(indices: Expr, size: Dim) -> Result<Expr> {
    ensure!(indices.dtype().is_integer(), "the indices must be integers, but they are {}", indices.ty());
    let settled = never_negative(indices);
    let indices = indices.cast(DType::I64);
    Ok(if settled { indices } else { select(indices.lt(0), indices + size, indices) })
}

/// NumPy's `take`: the indices' axes stand in for one axis of x.
pub fn take<'g>(x: Expr<'g>, indices: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
    let size = x.dim(axis);
    if indices.dtype().is_integer()
        && indices.shape().numel() == 1
        && let Some(Scalar::Int(index)) = indices.splat()
    {
        let index = Dim::from(index.clamp(i64::MIN.into(), i64::MAX.into()) as i64);
        let position = index.less_than(0).choose(index + size, index);
        let cause = || format!("index {index} is out of range for axis {axis} of {}", x.ty());
        x.builder().require(Guard::AtMost(Dim::ZERO, position), cause)?;
        x.builder().require(Guard::AtMost(position + 1, size), cause)?;
        return Ok(x.narrow(axis, position, 1).reshape(x.shape().splice(axis..axis + 1, &indices.shape())));
    }
    Ok(x.gather(wrapped(indices, size)?, axis, 0))
}

/// The corner of x that indices of this shape cover on every axis but one.
fn corner<'g>(x: Expr<'g>, indices: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
    ensure!(indices.rank() == x.rank(), "{} and the indices {} must have one rank", x.ty(), indices.ty());
    let sizes = indices.shape().with(axis, x.dim(axis));
    Ok(x.slice(sizes.map(|_| Dim::ZERO), sizes, &Axes::from_elem(1, x.rank())))
}

/// `result[a, i, r] = x[a, indices[a, i, r], r]`. Off the axis, the indices may be smaller than x.
pub fn gather_elements<'g>(x: Expr<'g>, indices: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
    Ok(corner(x, indices, axis)?.take_along(wrapped(indices, x.dim(axis))?, axis))
}

/// Combines updates into the elements that [`gather_elements`] would read.
pub fn scatter_elements<'g>(
    x: Expr<'g>,
    indices: Expr<'g>,
    updates: Expr<'g>,
    axis: usize,
    combine: Combine,
) -> Result<Expr<'g>> {
    let part = corner(x, indices, axis)?;
    let updates = updates.assume_shape(indices.shape());
    let indices = wrapped(indices, x.dim(axis))?;
    let changed = combined(part, updates, combine, |x, updates, op| x.put_along(indices, updates, axis, op));
    if part.shape() == x.shape() {
        return Ok(changed);
    }
    let margins: Shape = x.shape().iter().zip(part.shape().dims()).map(|(&whole, part)| whole - part).collect();
    let restore = |part: Expr<'g>| part.pad(margins.map(|_| Dim::ZERO), margins, 0);
    Ok(select(restore(x.builder().full(Type::new(DType::Bool, part.shape()), true)), restore(changed), x))
}

/// x with the axes that the tuples `indices[.., k]` address as one, and each tuple as an index into that.
fn flat_tuples<'g>(x: Expr<'g>, indices: Expr<'g>, batch: usize) -> Result<(Expr<'g>, Expr<'g>)> {
    ensure!(batch < indices.rank(), "the indices {} must have an axis after {batch} batch axes", indices.ty());
    let builder = x.builder();
    let last = indices.rank() - 1;
    let length = indices.dim(last).require_known("the length of an index tuple")? as usize;
    ensure!(batch + length <= x.rank(), "tuples of {length} indices are too long for {}", x.ty());
    let mut flat = builder.full(Type::new(DType::I64, indices.shape().without(&[last])), 0);
    for (position, &size) in x.shape()[batch..batch + length].iter().enumerate() {
        let index = wrapped(indices.at(last, position), size)?;
        // Looking an index up checks it. Unchecked, one that is too large would land in the next row.
        flat = if position == 0 { index } else { flat * size + builder.iota(size).gather(index, 0, 0) };
    }
    Ok((x.merge_axes(batch..batch + length), flat))
}

/// The parts of x that the tuples in the last axis of `indices` address, after `batch` shared axes.
pub fn gather_nd<'g>(x: Expr<'g>, indices: Expr<'g>, batch: usize) -> Result<Expr<'g>> {
    let (rows, flat) = flat_tuples(x, indices, batch)?;
    Ok(rows.gather(flat, batch, batch))
}

/// Combines updates into the parts that [`gather_nd`] would read.
pub fn scatter_nd<'g>(x: Expr<'g>, indices: Expr<'g>, updates: Expr<'g>, combine: Combine) -> Result<Expr<'g>> {
    let (rows, flat) = flat_tuples(x, indices, 0)?;
    Ok(combined(rows, updates, combine, |x, updates, op| x.scatter(flat, updates, 0, 0, op)).reshape(x.shape()))
}

fn combined<'g>(
    x: Expr<'g>,
    updates: Expr<'g>,
    combine: Combine,
    scatter: impl Fn(Expr<'g>, Expr<'g>, Option<Reduce>) -> Expr<'g>,
) -> Expr<'g> {
    let wide = match x.dtype() {
        DType::Bool => DType::I32,
        dtype if dtype.is_integer() && combine == Combine::Mean && dtype.size() < DType::I64.size() => DType::I64,
        dtype => dtype.widened(),
    };
    let reduced = |op| scatter(x.cast(wide), updates.cast(wide), Some(op));
    let result = match combine {
        Combine::Replace => scatter(x, updates, None),
        Combine::Add => reduced(Reduce::Sum),
        Combine::Mul => reduced(Reduce::Prod),
        Combine::Max => reduced(Reduce::Max),
        Combine::Min => reduced(Reduce::Min),
        Combine::Mean => {
            let x = x.cast(wide);
            let updates = updates.cast(wide);
            let sum = |x, updates| scatter(x, updates, Some(Reduce::Sum));
            let count = sum(x.full_like(1), updates.full_like(1));
            if wide.is_float() {
                sum(x, updates) / count
            } else {
                // The halves of each number are summed apart, so that the mean of large integers cannot overflow.
                let high = sum(x >> 32, updates >> 32);
                let low = sum(x & 0xffff_ffff_i64, updates & 0xffff_ffff_i64);
                let carried = floor_mod(high, count);
                (((high - carried) / count) << 32) + ((carried << 32) + low) / count
            }
        }
    };
    result.cast_like(x)
}

/// Whether each position of a new axis of `depth` is the one that an index names. An index out of range names none.
pub fn one_hot(indices: Expr, depth: Dim, axis: usize) -> Expr {
    let shape = indices.shape().splice(axis..axis, &[depth]);
    indices.cast(DType::I64).spread(shape, &[axis]).eq(indices.builder().positions(shape, axis))
}

/// Reverses the first `lengths[b]` steps of each sequence in `x[B, T, ..]`.
pub fn reverse_sequences<'g>(x: Expr<'g>, lengths: Expr<'g>) -> Expr<'g> {
    let step = x.builder().iota(x.dim(1));
    let lengths = lengths.assume_shape([x.dim(0)].into()).unsqueeze(&[1]);
    x.gather(select(step.lt(lengths), lengths - 1 - step, step), 1, 1)
}

/// For each position below `total`, how many of these i64 ends lie at or before it. No end lies beyond `total`.
pub fn runs_ended(ends: Expr, total: Dim) -> Expr {
    let none = ends.builder().full(Type::new(DType::I64, [total + 1]), 0);
    none.scatter(ends, ends.full_like(1), 0, 0, Some(Reduce::Sum)).scan(Scan::Sum, 0).narrow(0, 0, total)
}

/// For each position below `total`, the run that it lies in. The runs have these i64 lengths, and a position after them
/// all gets their count.
pub fn runs_of(lengths: Expr, total: Dim) -> Expr {
    runs_ended(lengths.scan(Scan::Sum, 0).minimum(total), total)
}
