//! Float sums that keep their digits, for runtimes that add one term after another in f32.

use super::contraction::{grouped, placed, reach};
use crate::ir::{Conv, ConvRole, Expr, Prim, Reduce, Scan, select};
use crate::shape::{Dim, Shape};
use crate::target::rule::Operation;
use crate::tensor::DType;

/// The most terms that are added accurately in f32: one after another, and in the lanes of a vector.
const SERIAL_TERMS: i64 = 1 << 12;
const CONTIGUOUS_TERMS: i64 = 1 << 17;

/// The most products that a matrix kernel adds accurately in f32, and how many go into each block of a longer sum.
const PRODUCTS: i64 = 1 << 16;
const PRODUCTS_IN_BLOCK: i64 = 1 << 14;

/// With this many rows, each of up to 128 threads gets two or more.
const ROWS_FOR_ALL_THREADS: i64 = 256;

fn is_narrow_float(dtype: DType) -> bool {
    dtype.widened() == DType::F32
}

fn in_f64_beyond<'g>(op: &Operation<'_, 'g>, terms: Dim, most: i64) -> Option<Expr<'g>> {
    (is_narrow_float(op.dtype()) && !terms.surely_at_most(most)).then(|| op.computed_in(DType::F64))
}

/// A sum or a mean that may be long.
pub fn long_reduction<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reduce { op: Reduce::Sum, axes } | Prim::Mean { axes }) = op.prim else { return None };
    let x = op.args[0];
    let terms = x.shape().pick(axes).numel();
    if axes.first() != Some(&(x.rank() - axes.len())) {
        return in_f64_beyond(op, terms, SERIAL_TERMS);
    }
    let is_one_dynamic_axis = axes.len() == 1 && terms.atom().is_some() && !terms.surely_at_most(CONTIGUOUS_TERMS);
    if !is_one_dynamic_axis || !terms.is_short() || !is_narrow_float(x.dtype()) {
        return in_f64_beyond(op, terms, CONTIGUOUS_TERMS);
    }
    // Such an axis is nearly always short, as in a softmax over a sequence. Then the slice is empty and costs nothing.
    let if_long = x.narrow(axes[0], 0, Dim::Known(CONTIGUOUS_TERMS).less_than(terms) * terms);
    let accurate = if_long.cast(DType::F64).sum(axes).cast(DType::F32);
    let sum = select(op.builder.size(terms).gt(CONTIGUOUS_TERMS), accurate, x.widened().sum(axes));
    Some(if let Prim::Mean { .. } = op.prim { sum / terms } else { sum }.cast_like(x))
}

/// A running sum that may be long.
pub fn long_scan<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let &Prim::Scan { op: Scan::Sum, axis } = op.prim else { return None };
    in_f64_beyond(op, op.ty.shape[axis], SERIAL_TERMS)
}

/// A scatter that may add many updates to one element, as the gradient of a gather does.
pub fn long_scatter<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let &Prim::Scatter { batch, combine: Some(Reduce::Sum), .. } = op.prim else { return None };
    in_f64_beyond(op, Shape::from(&op.args[1].shape()[batch..]).numel(), SERIAL_TERMS)
}

/// A dot that is known to be long, as the sum of the dots of its blocks. In f64 it would miss the fast matrix kernels.
pub fn long_dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Dot(dot), &[a, b]) = (op.prim, op.args) else { return None };
    let terms = a.shape().pick(&dot.contract[0]).numel();
    if !is_narrow_float(op.dtype()) || terms.known()? <= PRODUCTS {
        return None;
    }
    let blocks = terms.div_ceil(PRODUCTS_IN_BLOCK);
    let length = terms.div_ceil(blocks);
    // Each operand as [batch, block, term, free].
    let in_blocks = |side: usize, x: Expr<'g>| {
        let x = grouped(x.widened(), &[&dot.batch[side], &dot.contract[side], &dot.free(side, x.rank())]);
        x.pad_axis(1, 0, blocks * length - terms, 0).split_axis(1, &[blocks, length])
    };
    let partial_sums = in_blocks(0, a).dot(in_blocks(1, b), [&[0, 1], &[0, 1]], [&[2], &[2]]);
    Some(partial_sums.sum(&[1]).reshape(op.ty.shape).cast(op.ty.dtype))
}

/// For a runtime that adds a product of matrices in blocks, but one with a vector term after term. Its threads share out
/// the rows unless the columns are more, and a share of one row is a vector too. Over a dynamic count of products, such
/// a dot is in f64 in those runs where they are many.
pub fn dot_with_vector<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Dot(dot), &[a, b]) = (op.prim, op.args) else { return None };
    let terms = a.shape().pick(&dot.contract[0]).numel();
    let [rows, columns] = [(0, a), (1, b)].map(|(side, x)| x.shape().pick(&dot.free(side, x.rank())).numel());
    let has_if_long = |lines: Dim, least: Dim| least.surely_at_most(lines) || terms.surely_at_most(lines);
    let is_wide = has_if_long(rows, 2.into()) && rows.known().is_some() && has_if_long(columns, rows + 1);
    let is_tall = has_if_long(rows, ROWS_FOR_ALL_THREADS.into()) && has_if_long(columns, 2.into());
    if is_wide || is_tall { None } else { dynamic_dot(op) }
}

/// For a runtime that may add the products of any dot term after term. One over a dynamic count is in f64 in those runs
/// where they are many.
pub fn dynamic_dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Dot(dot), &[a, b]) = (op.prim, op.args) else { return None };
    let terms = Some(a.shape().pick(&dot.contract[0]).numel()).filter(|&terms| may_be_long(op, terms))?;
    let dynamic = dot.contract[0].iter().position(|&axis| a.dim(axis).known().is_none())?;
    if !terms.is_short() {
        return Some(op.computed_in(DType::F64));
    }
    let length = Dim::Known(PRODUCTS).less_than(terms) * a.dim(dot.contract[0][dynamic]);
    // In a short run these slices are empty.
    let if_long = |side: usize, x: Expr<'g>| x.narrow(dot.contract[side][dynamic], 0, length).cast(DType::F64);
    let accurate = op.on(&[if_long(0, a), if_long(1, b)]).cast(DType::F32);
    Some(select(op.builder.size(terms).gt(PRODUCTS), accurate, op.map_data(Expr::widened)).cast_like(a))
}

/// For the same runtime, a filter's gradient that may be long.
pub fn long_filter<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    long_filter_gradient(op).map(|_| op.computed_in(DType::F64))
}

/// For a runtime to which a filter of one tap is a vector. Its gradient is a dot, for the rules above.
pub fn filter_of_one_tap<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (conv, x, y) = long_filter_gradient(op).filter(|(conv, ..)| conv.size.numel() == 1)?;
    let reached = placed(x, conv.pads, reach(conv, &y.shape()[2..], op.ty.shape));
    let x = (2..).zip(&conv.strides).fold(reached, |x, (axis, &stride)| x.strided(axis, 0, y.dim(axis), stride));
    // Each as [image, group, channel, pixel].
    let [x, y] = [x, y].map(|x| x.merge_axes(2..x.rank()).split_axis(1, &[conv.groups.into(), x.dim(1) / conv.groups]));
    Some(y.dot(x, [&[1], &[1]], [&[0, 3], &[0, 3]]).reshape(op.ty.shape))
}

/// For the same runtime, to which a group's only filter is a vector. Its gradient is computed twice over.
pub fn single_filter<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (conv, x, y) = long_filter_gradient(op).filter(|(conv, _, y)| y.dim(1) == Dim::from(conv.groups))?;
    let twice = y.spread(y.shape().splice(2..2, &[Dim::Known(2)]), &[2]).merge_axes(1..3);
    Some(op.on(&[x, twice]).strided(0, 0, conv.groups, 2))
}

/// For a runtime that adds a very long convolution term after term. A filter's gradient becomes the sum of those of a
/// few groups of images, which keeps the fast kernels. Any other is computed in f64.
pub fn long_convolution<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    const MOST_PRODUCTS: i64 = 1 << 20;
    const MOST_GROUPS: i64 = 64;
    let (Prim::Conv(conv), &[a, b]) = (op.prim, op.args) else { return None };
    let taps = Shape::from(&b.shape()[2..]).numel();
    let depth = if conv.role == ConvRole::Filter { a.dim(0) } else { a.dim(1) / conv.groups };
    let (taps, depth) = taps.known().zip(depth.known())?;
    if !is_narrow_float(op.dtype()) || taps * depth <= MOST_PRODUCTS {
        return None;
    }
    let images = MOST_PRODUCTS / taps;
    if conv.role != ConvRole::Filter || depth > images * MOST_GROUPS {
        return Some(op.computed_in(DType::F64));
    }
    let group = |first: i64| op.map_data(|x| x.narrow(0, first, images.min(depth - first)).widened());
    Some((0..depth).step_by(images as usize).map(group).reduce(|sum, part| sum + part)?.cast_like(a))
}

fn long_filter_gradient<'a, 'g>(op: &Operation<'a, 'g>) -> Option<(&'a Conv, Expr<'g>, Expr<'g>)> {
    let (Prim::Conv(conv), &[x, y]) = (op.prim, op.args) else { return None };
    (conv.role == ConvRole::Filter && may_be_long(op, y.shape().with(1, Dim::ONE).numel())).then_some((conv, x, y))
}

fn may_be_long(op: &Operation, products: Dim) -> bool {
    is_narrow_float(op.dtype()) && !products.surely_at_most(PRODUCTS)
}

/// For a runtime with no mean.
pub fn mean_as_sum<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Mean { axes }, &[x]) = (op.prim, op.args) else { return None };
    Some((x.widened().sum(axes) / x.shape().pick(axes).numel()).cast_like(x))
}

/// For a runtime whose mean of nothing is 0, and not NaN.
pub fn mean_of_nothing<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Mean { axes }, &[x]) = (op.prim, op.args) else { return None };
    if Dim::ONE.surely_at_most(x.shape().pick(axes).numel()) { None } else { mean_as_sum(op) }
}
