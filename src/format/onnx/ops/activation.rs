//! Activations and softmaxes.

use super::arithmetic::as_float;
use super::attributes::{Spelt, Words};
use super::node::{Node, one};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::activation::*;
use crate::decomp::reduction::softmax::{Hardmax, LogSoftmax, Softmax};
use crate::error::{Error, Result};
use crate::ir::{Values, select};
use crate::shape::{Axes, Shape};
use crate::tensor::DType;
use crate::values;

const USES_TANH: Words<bool> = Words(&[("none", false), ("tanh", true)]);

attributes! {
    Celu { alpha: "alpha" }
    Elu { alpha: "alpha" }
    GeGlu { tanh: "approximate" as USES_TANH }
    Gelu { tanh: "approximate" as USES_TANH }
    HardSigmoid { alpha: "alpha", beta: "beta" }
    HardSwish {}
    Hardmax { axis: "axis" }
    LeakyRelu { alpha: "alpha" }
    LogSoftmax { axis: "axis" }
    Mish {}
    Prelu {}
    Relu {}
    Selu { alpha: "alpha", gamma: "gamma" }
    Shrink { lambda: "lambd", bias: "bias" }
    Sigmoid {}
    Silu { alpha: "alpha" }
    Softmax { axis: "axis" }
    Softplus {}
    Softsign {}
    SwiGlu { alpha: "alpha" }
    ThresholdedRelu { alpha: "alpha" }
}

pub fn declare(ops: &mut Table) {
    ops.op("Celu", |n| n.call(Celu::read(n)?)).writes(write_celu);
    ops.op("Clip", clip).writes(write_clip).writes(write_relu6);
    ops.alike::<Elu>("Elu");
    ops.alike::<GeGlu>("GeGLU").since(29);
    ops.alike::<Gelu>("Gelu");
    ops.alike::<HardSigmoid>("HardSigmoid");
    ops.alike::<HardSwish>("HardSwish");
    ops.op("Hardmax", |n| along_axis(n, |axis| Hardmax { axis })).writes(write_along_axis::<Hardmax>);
    ops.alike::<LeakyRelu>("LeakyRelu");
    ops.op("LogSoftmax", |n| along_axis(n, |axis| LogSoftmax { axis })).writes(write_along_axis::<LogSoftmax>);
    ops.alike::<Mish>("Mish");
    ops.op("PRelu", prelu).writes_alike::<Prelu>();
    ops.alike::<Relu>("Relu");
    ops.op("Selu", selu).writes_alike::<Selu>();
    ops.op("Shrink", shrink).writes_alike::<Shrink>().writes(write_integer_shrink);
    ops.alike::<Sigmoid>("Sigmoid");
    ops.op("Softmax", |n| along_axis(n, |axis| Softmax { axis })).writes(write_along_axis::<Softmax>);
    ops.alike::<Softplus>("Softplus").writes(write_log_sigmoid).writes(write_scaled_softplus);
    ops.alike::<Softsign>("Softsign");
    ops.alike::<SwiGlu>("SwiGLU").since(28);
    ops.alike::<Silu>("Swish").since(24);
    ops.alike::<ThresholdedRelu>("ThresholdedRelu").writes(write_threshold);
}

fn write_celu<'g>(celu: &Celu, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish(call.standard_of(celu).since_if(call.x().dtype() != DType::F32, 28))
}

/// Before opset 11 the bounds are attributes, and by default the ends of f32's finite range.
fn clip<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let bound = |name, position, default: f32| match n.version {
        ..11 => Ok::<_, Error>(Some(n.builder.scalar(x.dtype(), n.or(name, f64::from(default))?))),
        _ => Ok(n.scalar(position)),
    };
    n.call_on(Clip::default(), &[Some(x), bound("min", 1, f32::MIN)?, bound("max", 2, f32::MAX)?])
}

fn write_clip<'g>(_: &Clip, call: KeptCall<'_, 'g>) -> Written<'g> {
    let x = call.x();
    let bounds = ["low", "high"].map(|name| call.args.optional(name));
    let single = bounds.iter().flatten().all(|bound| bound.shape().numel() == 1).then_some(bounds)?;
    let [low, high] = single.map(|bound| bound.map(|bound| bound.reshape(Shape::scalar()).cast_like(x)));
    call.finish(call.standard().on([Some(x), low, high]))
}

fn write_relu6<'g>(_: &Relu6, call: KeptCall<'_, 'g>) -> Written<'g> {
    let bound = |value: i32| call.builder().scalar(call.x().dtype(), value);
    call.finish(call.standard().on([call.x(), bound(0), bound(6)]))
}

fn write_log_sigmoid<'g>(_: &LogSigmoid, call: KeptCall<'_, 'g>) -> Written<'g> {
    Some(call.standard().on([-call.x()]).giving(call.types).map(|results| values![-results[0]]))
}

fn write_scaled_softplus<'g>(op: &ScaledSoftplus, call: KeptCall<'_, 'g>) -> Written<'g> {
    let x = call.x().widened();
    Some(call.standard().on([x * op.beta]).giving(&[x.ty()]).map(|results| values![op.around(x, results[0])]))
}

fn write_threshold<'g>(op: &Threshold, call: KeptCall<'_, 'g>) -> Written<'g> {
    let above = call.standard_of(&ThresholdedRelu { alpha: op.threshold }).giving(call.types);
    Some(above.map(|above| values![select(call.x().le(op.threshold), op.value, above[0])]))
}

/// Before opset 7, a vector of slopes lies along the channels and not along the last axis.
fn prelu<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let mut slope = n.input(1)?;
    if n.version < 7 && slope.rank() == 1 {
        slope = slope.unsqueeze(&(1..x.rank().saturating_sub(1)).collect::<Axes>());
    }
    n.call_on(Prelu {}, &[Some(x), Some(slope)])
}

fn selu<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    match n.version {
        ..6 => n.call(Selu { alpha: n.or("alpha", 1.6732)?, gamma: n.or("gamma", 1.0507)? }),
        6.. => n.call(Selu::read(n)?),
    }
}

fn shrink<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let shrink = Shrink::read(n)?;
    if x.dtype().is_integer() && shrink.bias.fract() == 0.0 {
        return n.call(IntegerShrink { lambda: shrink.lambda, bias: shrink.bias as i64 });
    }
    one(as_float(x).call(shrink).cast_like(x))
}

fn write_integer_shrink<'g>(shrink: &IntegerShrink, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish(call.standard_of(&Shrink { lambda: shrink.lambda, bias: shrink.bias as f64 }))
}

/// Before opset 13, the axis and all after it count as one.
fn along_axis<'g, Op: Spelt>(n: &Node<'_, '_, 'g>, op: fn(i64) -> Op) -> Result<Values<'g>> {
    let x = n.x()?;
    if n.version >= 13 {
        return n.call(Op::read(n)?);
    }
    let axis = if n.or("axis", 1)? == x.rank() as i64 { x.rank() } else { n.axis(1)? };
    one(x.merge_axes(axis..x.rank()).call(op(-1)).reshape(x.shape()))
}

/// ONNX's op needs an axis, which a 0-D x lacks.
fn write_along_axis<'g, Op: Spelt>(op: &Op, call: KeptCall<'_, 'g>) -> Written<'g> {
    let x = if call.x().rank() == 0 { call.x().flatten() } else { call.x() };
    Some(call.standard_of(op).on([x]).giving(&[x.ty()]))
}
