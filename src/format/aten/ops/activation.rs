//! Activations. Each is stated once, for the op and for its `*_backward`, whose attributes have the same names.

use super::arithmetic::binary;
use super::{Rule, Site, backward, call, one, with_an_axis};
use crate::decomp::activation::*;
use crate::decomp::reduction::softmax::{LogSoftmax, Softmax, softmax_gradient};
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Reduce, Values, select};
use crate::shape::{Dim, resolve_axis};
use crate::tensor::DType;
use crate::values;

type Function = for<'h> fn(&Site, Expr<'h>) -> Result<Expr<'h>>;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        // These are given the result, and not the operand.
        "tanh_backward" => |op| binary(op, |g, y| Ok(g * (1.0 - y.square()))),
        "sigmoid_backward" => |op| binary(op, |g, y| Ok(g * (1.0 - y) * y)),
        "_softmax_backward_data" | "_log_softmax_backward_data" => softmax_backward,

        "softmax" | "_softmax" | "log_softmax" | "_log_softmax" | "_safe_softmax" => softmax,
        "log_sigmoid_forward" => |op| Ok(values![call(LogSigmoid {}, op.x()?, &[])?, op.x()?.full_like(0)]),
        "prelu" => |op| {
            let x = op.x()?;
            let slope = op.operand(1, x.dtype())?.flatten();
            let slope = if x.rank() < 2 { slope.squeeze(&[0]) } else { slope.unsqueeze(&x.axes()[1..x.rank() - 1]) };
            one(call(Prelu {}, x, &[Some(slope)])?)
        },
        "rrelu" | "rrelu_with_noise_functional" => |op| {
            ensure!(!op.or("training", false)?, "random slopes are not supported");
            let alpha = (op.or("lower", 1.0 / 8.0)? + op.or("upper", 1.0 / 3.0)?) / 2.0;
            Ok([call(LeakyRelu { alpha }, op.x()?, &[])?].into_iter().chain(op.optional::<Expr>("noise")?).collect())
        },
        "_prelu_kernel" => |op| one(call(Prelu {}, op.x()?, &[Some(op.get(1)?)])?),
        "_prelu_kernel_backward" => |op| {
            let x = op.tensor(1)?;
            backward(op, [x, op.tensor(2)?.broadcast_to(x.shape())], |[x, slope]| call(Prelu {}, x, &[Some(slope)]))
        },
        _ if function(name).is_some() => |op| one(function_of(op)(op, op.operand(0, op.dtype()?)?)?),
        _ if function(name.strip_suffix("_backward")?).is_some() => function_backward,
        _ => return None,
    })
}

fn function(name: &str) -> Option<Function> {
    Some(match name {
        "relu" => |_, x| call(Relu {}, x, &[]),
        "relu6" => |_, x| call(Relu6 {}, x, &[]),
        "sigmoid" => |_, x| call(Sigmoid {}, x, &[]),
        "log_sigmoid" => |_, x| call(LogSigmoid {}, x, &[]),
        "silu" => |_, x| call(Silu::default(), x, &[]),
        "mish" => |_, x| call(Mish {}, x, &[]),
        "selu" => |_, x| call(Selu::default(), x, &[]),
        "hardswish" => |_, x| call(HardSwish {}, x, &[]),
        "hardsigmoid" => |_, x| call(HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 }, x, &[]),
        "celu" => |op, x| call(Celu { alpha: op.or("alpha", 1.0)? }, x, &[]),
        "leaky_relu" => |op, x| call(LeakyRelu { alpha: op.or("negative_slope", 0.01)? }, x, &[]),
        "hardshrink" => |op, x| call(Shrink { lambda: op.or("lambd", 0.5)?, bias: 0.0 }, x, &[]),
        "softshrink" => |op, x| call(Shrink { lambda: op.or("lambd", 0.5)?, bias: op.or("lambd", 0.5)? }, x, &[]),
        "threshold" => |op, x| match (op.get("threshold")?, op.or("value", 0.0)?) {
            (0.0, 0.0) => call(Relu {}, x, &[]),
            (threshold, value) => call(Threshold { threshold, value }, x, &[]),
        },
        "gelu" => |op, x| match op.or("approximate", "none")? {
            kind @ ("none" | "tanh") => call(Gelu { tanh: kind == "tanh" }, x, &[]),
            other => bail!("approximate must be none or tanh, but it is {other:?}"),
        },
        "elu" => |op, x| {
            let alpha = op.or("alpha", 1.0)?;
            match (op.or("scale", 1.0)?, op.or("input_scale", 1.0)?) {
                (1.0, 1.0) => call(Elu { alpha }, x, &[]),
                (gamma, 1.0) => call(Selu { alpha, gamma }, x, &[]),
                (gamma, inner) => call(Selu { alpha, gamma }, select(x.gt(0), x, x * inner), &[]),
            }
        },
        "softplus" => |op, x| match (op.or("beta", 1.0)?, op.or("threshold", 20.0)?) {
            // From 20 on, f32 rounds softplus to x.
            (1.0, 20.0..) if x.dtype() != DType::F64 => call(Softplus {}, x, &[]),
            (beta, threshold) => call(ScaledSoftplus { alpha: 1.0 / beta, beta, threshold }, x, &[]),
        },
        "hardtanh" => |op, x| {
            let bound =
                |name, default: f64| op.or(name, default).map(|bound| Some(x.builder().scalar(x.dtype(), bound)));
            call(Clip::default(), x, &[bound("min_val", -1.0)?, bound("max_val", 1.0)?])
        },
        "glu" => |op, x| {
            let axis = resolve_axis(op.or("dim", -1)?, x.rank())?;
            let halves = x.split_axis(axis, &[Dim::from(2), x.dim(axis) / 2]);
            Ok(halves.at(axis, 0) * call(Sigmoid {}, halves.at(axis, 1), &[])?)
        },
        _ => return None,
    })
}

fn function_of(op: &Site) -> Function {
    function(op.name.strip_suffix("_backward").unwrap_or(op.name)).expect("the rule was found by this name")
}

fn function_backward<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    // A result of `leaky_relu` has the sign of its operand. `buffer` is scratch memory of `log_sigmoid`.
    op.ignore(&["self_is_result", "buffer"]);
    let x = op.operand("self", op.dtype()?).or_else(|_| op.tensor("self_or_result"))?;
    if op.or("is_result", false)? {
        let [alpha, scale, inner]: [f64; 3] = [op.get("alpha")?, op.get("scale")?, op.get("input_scale")?];
        let slope = select(x.le(0), (x.widened() + alpha * scale) * inner, scale);
        return one((op.x()?.widened() * slope).cast_like(x));
    }
    // The slope of an elementwise op broadcasts like any other factor.
    let x = if op.name == "glu_backward" { x } else { x.broadcast_to(x.shape().broadcast(op.x()?.shape())?) };
    backward(op, [x], |[x]| function_of(op)(op, x))
}

fn softmax<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    op.ignore(&["half_to_float"]);
    with_an_axis(op.operand(0, op.dtype()?)?, |x| {
        let along = op.axis("dim", x)?;
        let axis = along as i64;
        if op.name != "_safe_softmax" {
            return one(if op.name.contains("log") {
                call(LogSoftmax { axis }, x, &[])
            } else {
                call(Softmax { axis }, x, &[])
            }?);
        }
        let is_masked = x.eq(f64::NEG_INFINITY).reduce(Reduce::Min, &[along]).unsqueeze(&[along]);
        one(select(is_masked, 0, call(Softmax { axis }, select(is_masked, 0, x), &[])?))
    })
}

fn softmax_backward<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    op.ignore(&["input_dtype"]);
    let dtype = op.dtype()?;
    ensure!(dtype.is_float(), "its result must be a float tensor");
    with_an_axis(op.tensor(1)?.widened(), |y| {
        let g = op.operand(0, y.dtype())?.reshape(y.shape());
        let axis = op.axis("dim", y)?;
        one(match op.name {
            "_softmax_backward_data" => softmax_gradient(y, g, &[axis]),
            _ => g - y.exp() * g.sum(&[axis]).unsqueeze(&[axis]),
        }
        .cast(dtype))
    })
}
