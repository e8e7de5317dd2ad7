//! The primitives along axes, written around the ways in which ONNX Runtime loses NaNs and digits.

use super::contract::grouped;
use super::movement::pad;
use super::net::{Node, Wire};
use crate::ir::Reduce;
use crate::shape::{Dim, Shape, other_axes};
use crate::tensor::DType;

/// The most terms that a runtime adds accurately in f32: one after another, and in the lanes of a vector.
const STRIDED_TERMS: i64 = 1 << 12;
const CONTIGUOUS_TERMS: i64 = 1 << 17;

pub fn reduce<'n>(op: Reduce, x: Wire<'n>, shape: Shape, axes: &[usize]) -> Wire<'n> {
    let extreme = |name| {
        let best = over(name, x.ordered(), axes);
        match x.dtype.is_float() {
            true => best.replace(has_nan(x, axes), f64::NAN),
            false if Dim::ONE.surely_at_most(shape.pick(axes).numel()) => best,
            // Over nothing, the promoted type's identity is not this type's.
            false => best.binary(&name["Reduce".len()..], x.net.scalar(x.dtype, op.identity(x.dtype)).ordered()),
        }
        .unordered(x.dtype)
    };
    match op {
        Reduce::Max => extreme("ReduceMax"),
        Reduce::Min => extreme("ReduceMin"),
        Reduce::Sum if x.dtype.is_float() => over("ReduceSum", summable(x, shape, axes), axes).cast(x.dtype),
        Reduce::Prod if x.dtype.is_float() => over("ReduceProd", x.promoted(), axes).cast(x.dtype),
        Reduce::Sum | Reduce::Prod => exact(op, x.promoted(), shape, axes).cast(x.dtype),
    }
}

pub fn mean<'n>(x: Wire<'n>, shape: Shape, axes: &[usize]) -> Wire<'n> {
    let (terms, count) = (summable(x, shape, axes), shape.pick(axes).numel());
    match Dim::ONE.surely_at_most(count) {
        true => over("ReduceMean", terms, axes),
        // `ReduceMean` of nothing is 0, not NaN.
        false => over("ReduceSum", terms, axes) / x.net.count(count).cast(terms.dtype),
    }
    .cast(x.dtype)
}

pub fn argmax<'n>(x: Wire<'n>, axis: usize) -> Wire<'n> {
    let first_largest =
        |x: Wire<'n>| x.op("ArgMax", &[], &[("axis", axis.into()), ("keepdims", 0.into())]).giving(DType::I64);
    match x.dtype.is_float() {
        true => first_largest(x.promoted()).replace(has_nan(x, &[axis]), first_largest(nan_flags(x))),
        false => first_largest(x.ordered()),
    }
}

pub fn argsort(x: Wire, shape: Shape, axis: usize) -> Wire {
    let sorted = x.ordered().op("TopK", &[x.net.size(shape[axis])], &[("axis", axis.into()), ("largest", 0.into())]);
    x.net.add(Node::Result { node: sorted.id, index: 1 }, DType::I64)
}

pub fn cumulative_sum(x: Wire, shape: Shape, axis: usize) -> Wire {
    let is_long = x.dtype.is_float() && !shape[axis].surely_at_most(STRIDED_TERMS);
    let terms = if is_long { x.cast(DType::F64) } else { x.promoted() };
    terms.binary("CumSum", x.net.count(axis.into())).cast(x.dtype)
}

pub fn cumulative_product(x: Wire, axis: usize) -> Wire {
    x.net.require_opset(26);
    x.promoted().binary("CumProd", x.net.count(axis.into())).cast(x.dtype)
}

fn over<'n>(op: &'static str, x: Wire<'n>, axes: &[usize]) -> Wire<'n> {
    // With no axes, ONNX would reduce them all.
    if axes.is_empty() { x } else { x.op(op, &[x.net.axes(axes)], &[("keepdims", 0.into())]) }
}

/// In u8, because reducing an empty bool axis raises.
fn nan_flags(x: Wire) -> Wire {
    x.promoted().is_nan().cast(DType::U8)
}

fn has_nan<'n>(x: Wire<'n>, axes: &[usize]) -> Wire<'n> {
    over("ReduceMax", nan_flags(x), axes).cast(DType::Bool)
}

/// The terms of a float sum: in f64 if there may be many. One dynamic last axis is taken to be short.
fn summable<'n>(x: Wire<'n>, shape: Shape, axes: &[usize]) -> Wire<'n> {
    let count = shape.pick(axes).numel();
    let is_short = match axes.first() == Some(&(shape.rank() - axes.len())) {
        true => count.surely_at_most(CONTIGUOUS_TERMS) || count.atom().is_some(),
        false => count.surely_at_most(STRIDED_TERMS),
    };
    if is_short { x.promoted() } else { x.cast(DType::F64) }
}

/// An integer sum or product. The reductions go through doubles, while `MatMul` and `CumProd` do not.
fn exact<'n>(op: Reduce, x: Wire<'n>, shape: Shape, axes: &[usize]) -> Wire<'n> {
    let (others, one) = (other_axes(shape.rank(), axes), x.net.scalar(x.dtype, 1));
    let (rows, matrix) = grouped(x, shape, &[&others, axes]);
    let column = match op {
        Reduce::Sum => rows.binary("MatMul", one.expand([matrix[1], Dim::ONE].into())),
        _ => {
            let products = cumulative_product(pad(rows, one, [0, 1].into(), [0, 0].into()), 1);
            products.op("Gather", &[x.net.size(matrix[1])], &[("axis", 1.into())])
        }
    };
    column.reshape(matrix.with(1, 1), shape.pick(&others))
}
