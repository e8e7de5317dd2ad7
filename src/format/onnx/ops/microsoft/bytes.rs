//! Ops on 8-bit tensors. Products and sums have composites of their own. Any other op
//! dequantises, computes in f32 and quantises again.

use super::{plus, with_channels_first};
use crate::decomp::activation::{LeakyRelu, Sigmoid};
use crate::decomp::image::pool::{AdaptivePool, AvgPool};
use crate::decomp::quantization::products::{IntegerMatMul, QuantizedConv};
use crate::decomp::quantization::quantize::{Dequantize, DynamicQuantize, Quantize};
use crate::decomp::quantization::sum::QuantizedAdd;
use crate::decomp::reduction::softmax::Softmax;
use crate::decomp::sequence::recurrent::Lstm;
use crate::error::{Result, ensure};
use crate::format::onnx::ops::attributes::Spelt;
use crate::format::onnx::ops::node::{Node, one};
use crate::format::onnx::ops::table::Table;
use crate::format::onnx::ops::window::convolution;
use crate::format::onnx::ops::{quantize, recurrent};
use crate::ir::{Composite, Expr, Values, concat, select};
use crate::shape::{Axes, Shape, resolve_axes, resolve_axis};
use crate::tensor::DType;

pub fn declare(ops: &mut Table) {
    ops.op("DequantizeLinear", quantize::dequantize);
    ops.op("DynamicQuantizeLSTM", lstm);
    ops.op("DynamicQuantizeMatMul", dynamic_matmul);
    ops.op("MatMulIntegerToFloat", matmul_to_float);
    ops.op("QGemm", gemm);
    ops.op("QLinearAdd", |n| n.call(QuantizedAdd {}));
    ops.op("QLinearAveragePool", |n| pool(n, AvgPool::read(n)?));
    ops.op("QLinearConcat", concatenate);
    ops.op("QLinearConv", conv);
    ops.op("QLinearGlobalAveragePool", |n| pool(n, AdaptivePool::default()));
    ops.op("QLinearLeakyRelu", |n| unary(n, real(n, 0)?.call(LeakyRelu::read(n)?)));
    ops.op("QLinearMul", |n| stored(n, real(n, 0)? * real(n, 3)?, 6, n.x()?));
    ops.op("QLinearReduceMean", reduce_mean);
    ops.op("QLinearSigmoid", |n| unary(n, real(n, 0)?.call(Sigmoid {})));
    ops.op("QLinearSoftmax", softmax);
    ops.op("QLinearWhere", |n| stored(n, select(n.x()?, real(n, 1)?, real(n, 4)?), 7, n.input(1)?));
    ops.op("QuantizeLinear", quantize::quantize);
}

/// With one scale and one zero point.
pub fn dequantized<'g>(codes: Expr<'g>, scale: Expr<'g>, zero: Option<Expr<'g>>) -> Expr<'g> {
    let single = |x: Expr<'g>| x.reshape([1]);
    codes.call_with(Dequantize::default(), &[Some(single(scale)), zero.map(single)])
}

/// The floats of an input that its scale and its zero point follow.
fn real<'g>(n: &Node<'_, '_, 'g>, position: usize) -> Result<Expr<'g>> {
    Ok(dequantized(n.input(position)?, n.input(position + 1)?, n.optional(position + 2)))
}

/// `y` in the dtype of `like`, by the scale at this position and the zero point after it.
fn stored<'g>(n: &Node<'_, '_, 'g>, y: Expr<'g>, position: usize, like: Expr) -> Result<Values<'g>> {
    n.input(position)?;
    let quantize = Quantize { dtype: like.dtype(), ..Quantize::default() };
    n.call_on(quantize, &[Some(y), n.scalar(position), n.scalar(position + 1)])
}

/// The result of an op with one quantised operand.
fn unary<'g>(n: &Node<'_, '_, 'g>, y: Expr<'g>) -> Result<Values<'g>> {
    stored(n, y, 3, n.x()?)
}

fn pool<'g>(n: &Node<'_, '_, 'g>, pool: impl Composite) -> Result<Values<'g>> {
    unary(n, with_channels_first(real(n, 0)?, n.flag("channels_last", false)?, |x| n.call_on(pool, &[Some(x)]))?)
}

fn reduce_mean<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = real(n, 0)?;
    let listed = resolve_axes(&n.list("axes")?, x.rank())?;
    let axes: Axes = if listed.is_empty() { x.axes() } else { listed };
    let mean = x.mean(&axes);
    unary(n, if n.flag("keepdims", true)? { mean.unsqueeze(&axes) } else { mean })
}

/// Before `opset` 13, the axis and all after it count as one.
fn softmax<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = real(n, 0)?;
    let axis = n.axis(-1)?;
    let rows = if n.required::<i64>("opset")? < 13 { x.merge_axes(axis..x.rank()) } else { x };
    unary(n, rows.call(Softmax { axis: axis as i64 }).reshape(x.shape()))
}

fn concatenate<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let first = n.input(2)?;
    let parts: Values = (2..n.proto.input.len()).step_by(3).map(|position| real(n, position)).collect::<Result<_>>()?;
    stored(n, concat(&parts, resolve_axis(n.required("axis")?, first.rank())?), 0, first)
}

/// The weights have their channels first in either layout.
fn conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mut operands = n.inputs();
    one(with_channels_first(n.x()?, n.flag("channels_last", false)?, |x| {
        operands[0] = Some(x);
        n.call_on(convolution::<QuantizedConv>(n, 3)?, &operands)
    })?)
}

/// The product of two quantised tensors as floats. The scales broadcast onto it.
pub fn real_product<'g>(operands: [Expr<'g>; 2], scales: [Expr<'g>; 2], zeros: [Option<Expr<'g>>; 2]) -> Expr<'g> {
    let sums = operands[0].call_with(IntegerMatMul {}, &[Some(operands[1]), zeros[0], zeros[1]]);
    let scale = scales[0].widened() * scales[1].widened();
    let scale = if scale.shape().numel() == 1 { scale.reshape(Shape::scalar()) } else { scale };
    sums.cast_like(scale) * scale.broadcast_to(sums.shape())
}

fn matmul_to_float<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let product = real_product([n.x()?, n.input(1)?], [n.input(2)?, n.input(3)?], [n.optional(4), n.optional(5)]);
    one(plus(product, &[n.optional(6)]).cast_like(n.input(2)?))
}

fn dynamic_matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let a = n.call_on(DynamicQuantize {}, &[n.optional(0)])?;
    one(plus(real_product([a[0], n.input(1)?], [a[1], n.input(2)?], [Some(a[2]), n.optional(3)]), &[n.optional(4)]))
}

/// The bias is in the units of the sums. Without a scale of its own, the result is f32.
fn gemm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let matrix = |position, flag| -> Result<Expr<'g>> {
        let x = n.input(position)?;
        ensure!(x.rank() == 2, "input {position} must be a matrix, but it is {}", x.ty());
        Ok(if n.flag(flag, false)? { x.transpose(&[1, 0]) } else { x })
    };
    let operands = [Some(matrix(0, "transA")?), Some(matrix(3, "transB")?), n.scalar(2), n.optional(5)];
    let sums = plus(n.call_on(IntegerMatMul {}, &operands)?[0], &[n.optional(6)]);
    let scale = n.input(1)?.reshape([1]) * n.or("alpha", 1.0)? * n.input(4)?.flatten();
    let y = sums.cast(DType::F32) * scale.broadcast_to(sums.shape());
    if n.optional(7).is_none() { one(y) } else { stored(n, y, 7, n.input(8)?) }
}

/// The weights are transposed, with a scale for each direction or for each of its columns.
fn lstm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let weights = |position: usize, parameters: usize| -> Result<Option<Expr<'g>>> {
        let codes = n.input(position)?.transpose(&[0, 2, 1]);
        let per_row = |x: Expr<'g>| x.broadcast_in(codes.shape().without(&[2]), &x.axes()).flatten();
        let parameters = [parameters, parameters + 1].map(|position| n.optional(position).map(per_row));
        let rows = codes.merge_axes(0..2).call_with(Dequantize { axis: 0, ..Dequantize::default() }, &parameters);
        Ok(Some(rows.reshape(codes.shape())))
    };
    let mut operands = [0, 1, 2, 3, 4, 5, 6, 7].map(|position| n.optional(position));
    [operands[1], operands[2]] = [weights(1, 8)?, weights(2, 10)?];
    recurrent::call(n, Lstm { quantized: true, ..Lstm::from_node(n)? }, &operands)
}
