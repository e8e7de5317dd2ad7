//! Products, convolutions and sums, with the activation after them.

use super::{plus, with_channels_first};
use crate::decomp::activation::*;
use crate::decomp::image::conv::Convolution;
use crate::decomp::image::pool::MaxPool;
use crate::decomp::linalg::matmul::{Gemm, matmul};
use crate::error::{Result, ensure};
use crate::format::onnx::ops::attributes::Spelt;
use crate::format::onnx::ops::node::{Node, one};
use crate::format::onnx::ops::table::Table;
use crate::format::onnx::ops::window::{check_kernel, convolution};
use crate::ir::{Expr, Values};

pub fn declare(ops: &mut Table) {
    ops.op("BiasAdd", |n| one(plus(n.x()?, &[Some(n.input(1)?), Some(n.input(2)?)])));
    ops.op("BiasGelu", |n| one(plus(n.x()?, &[Some(n.input(1)?)]).call(Gelu { tanh: false })));
    ops.op("BiasSplitGelu", bias_split_gelu);
    ops.op("FastGelu", |n| one(plus(n.x()?, &[n.optional(1)]).call(Gelu { tanh: true })));
    ops.op("FusedConv", fused_conv);
    ops.op("FusedGemm", fused_gemm);
    ops.op("FusedMatMul", fused_matmul);
    ops.op("Gelu", |n| n.call(Gelu { tanh: false }));
    ops.op("GemmFastGelu", |n| one(plus(matmul(n.x()?, n.input(1)?)?, &[n.optional(2)]).call(Gelu { tanh: true })));
    ops.op("NhwcConv", nhwc_conv);
    ops.op("NhwcMaxPool", |n| one(with_channels_first(n.x()?, true, |x| n.call_on(MaxPool::read(n)?, &[Some(x)]))?));
    ops.op("QuickGelu", |n| n.call(Silu { alpha: n.or("alpha", 1.702)? }));
    ops.op("TransposeMatMul", fused_matmul);
}

/// Applies the op that the attribute `activation` names, with its parameters in the order of their names.
fn activated<'g>(n: &Node<'_, '_, 'g>, x: Expr<'g>, parameters: &[f64]) -> Result<Values<'g>> {
    let bound = |value: f64| Some(n.builder.scalar(x.dtype(), value));
    let name = n.or("activation", String::new())?;
    one(match (&name[..], parameters) {
        ("", []) => x,
        ("Clip", &[low, high]) => x.call_with(Clip::default(), &[bound(low), bound(high)]),
        ("Elu", &[alpha]) => x.call(Elu { alpha }),
        ("HardSigmoid", &[alpha, beta]) => x.call(HardSigmoid { alpha, beta }),
        ("HardSwish", []) => x.call(HardSwish {}),
        ("LeakyRelu", &[alpha]) => x.call(LeakyRelu { alpha }),
        ("ParametricSoftplus", &[alpha, beta]) => x.call(ScaledSoftplus { alpha, beta, ..ScaledSoftplus::default() }),
        ("Relu", []) => x.call(Relu {}),
        ("ScaledTanh", &[alpha, beta]) => x.call(ScaledTanh { alpha, beta }),
        ("Selu", &[alpha, gamma]) => x.call(Selu { alpha, gamma }),
        ("Sigmoid", []) => x.call(Sigmoid {}),
        ("Silu", []) => x.call(Silu::default()),
        ("Softplus", []) => x.call(Softplus {}),
        ("Softsign", []) => x.call(Softsign {}),
        ("Tanh", []) => x.tanh(),
        ("ThresholdedRelu", &[alpha]) => x.call(ThresholdedRelu { alpha }),
        _ => return Err(n.refuse(format_args!("the activation {name:?} with the parameters {parameters:?}"))),
    })
}

fn fused_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let y = n.call_on(convolution::<Convolution>(n, 1)?, &[n.optional(0), n.optional(1), n.optional(2)])?[0];
    activated(n, plus(y, &[n.optional(3)]), &n.list("activation_params")?)
}

fn fused_gemm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let names = ["activation_alpha", "activation_beta", "activation_gamma"];
    let parameters = names.into_iter().filter_map(|name| n.get(name).transpose()).collect::<Result<Vec<f64>>>()?;
    activated(n, n.call(Gemm::read(n)?)?[0], &parameters)
}

/// A transposed batch has the rows as its first axis.
fn fused_matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let operand = |position, [batch, matrix]: [&str; 2]| -> Result<Expr<'g>> {
        let x = n.input(position)?;
        let (batch, matrix) = (n.flag(batch, false)?, n.flag(matrix, false)?);
        let Some(rows) = x.rank().checked_sub(2) else { return Ok(x) };
        let x = if batch { x.move_axis(0, rows) } else { x };
        Ok(if matrix { x.move_axis(rows, rows + 1) } else { x })
    };
    let [a, b] = [operand(0, ["transBatchA", "transA"])?, operand(1, ["transBatchB", "transB"])?];
    match n.or("alpha", 1.0)? {
        1.0 => one(matmul(a, b)?),
        // The product may overflow f16 where the scaled one does not.
        alpha => one((matmul(a.widened(), b.widened())? * alpha).cast_like(a)),
    }
}

/// The weights have their channels last too.
fn nhwc_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let w = n.input(1)?;
    let w = w.move_axis(w.rank().saturating_sub(1), 1);
    check_kernel(n, w)?;
    one(with_channels_first(n.x()?, true, |x| n.call_on(Convolution::read(n)?, &[Some(x), Some(w), n.optional(2)]))?)
}

fn bias_split_gelu<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let sum = plus(n.x()?, &[Some(n.input(1)?)]);
    ensure!(sum.rank() == 3, "x must be [N, S, D], but it is {}", sum.ty());
    let halves = sum.split_axis(2, &[2.into(), sum.dim(2) / 2]);
    n.call_on(GeGlu { tanh: false }, &[Some(halves.at(2, 1)), Some(halves.at(2, 0))])
}
