//! Float sums that keep their digits, for runtimes that add one term after another in f32.

use super::contraction::grouped;
use crate::ir::{Expr, Prim, Reduce, Scan, select};
use crate::shape::{Dim, Shape};
use crate::target::rule::Operation;
use crate::tensor::DType;

/// The most terms that are added accurately in f32: one after another, and in the lanes of a vector.
const SERIAL_TERMS: i64 = 1 << 12;
const CONTIGUOUS_TERMS: i64 = 1 << 17;

/// The most products that a matrix kernel adds accurately in f32, and how many go into each block of a longer sum.
const PRODUCTS: i64 = 1 << 16;
const PRODUCTS_IN_BLOCK: i64 = 1 << 14;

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
    if !is_one_dynamic_axis || !is_narrow_float(x.dtype()) {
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
