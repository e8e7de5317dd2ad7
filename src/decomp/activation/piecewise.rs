//! The activations made of straight pieces. Their derived gradients are already the ones to write.

use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure, error};
use crate::fused::activation as kernel;
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

activations! {
    /// `min(max(x, 0), 6)`. The gradient is 0 at both kinks.
    Relu6: "relu6" {} from ["paddle:relu6"] {
        value(x) = saturate(x, 6.0);
        fused(x) = x.clamp(0.0, 6.0);
    }

    /// `x` above 0, else `alpha x`.
    LeakyRelu: "leaky_relu" { alpha: f64 = 0.01 } from ["onnx:LeakyRelu", "paddle:leaky_relu"] tried with "alpha=-3" {
        value(x) = x * select(x.gt(0.0), x.full_like(1.0), alpha);
        fused(x) = kernel::leaky_relu(x, alpha);
    }

    /// `x` above `alpha`, else 0.
    ThresholdedRelu: "thresholded_relu" { alpha: f64 = 1.0 }
    from ["onnx:ThresholdedRelu", "paddle:thresholded_relu"] tried with "alpha=-1" {
        value(x) = select(x.le(alpha), 0.0, x);
        fused(x) = kernel::thresholded_relu(x, alpha);
    }

    /// `x + bias` below `-lambda`, `x - bias` above `lambda`, and 0 between.
    Shrink: "shrink" { lambda: f64 = 0.5, bias: f64 = 0.0 }
    from ["onnx:Shrink", "paddle:softshrink", "paddle:hardshrink"] tried with "lambda=2, bias=1" {
        value(x) = select(x.lt(-lambda), x + bias, select(x.le(lambda), 0.0, x - bias));
        fused(x) = kernel::shrink(x, lambda, bias);
    }

    /// `min(max(alpha x + beta, 0), 1)`.
    HardSigmoid: "hard_sigmoid" { alpha: f64 = 0.2, beta: f64 = 0.5 }
    from ["onnx:HardSigmoid", "paddle:hardsigmoid"] tried with "alpha=0.4, beta=0.1" {
        value(x) = saturate(x * alpha + beta, 1.0);
        fused(x) = kernel::hard_sigmoid(x, alpha, beta);
    }

    /// `x relu6(x + 3) / 6`.
    HardSwish: "hard_swish" {} from ["onnx:HardSwish", "paddle:hardswish"] {
        value(x) = x * (saturate(x + 3.0, 6.0) * (1.0 / 6.0));
        fused(x) = kernel::hard_swish(x);
    }
}

/// Clamps between 0 and `top`, with a slope of 0 at both.
fn saturate(x: Expr, top: f64) -> Expr {
    select(x.le(0.0), 0.0, select(x.ge(top), top, x))
}

composite! {
    /// `max(x, 0)`, for integers too. The gradient at 0 is 0.
    pub struct Relu: "relu"("x") {}

    /// `x` above 0, else `slope x`. `slope` broadcasts onto `x`.
    pub struct Prelu: "prelu"("x", "slope") {}

    /// `min(max(x, low), high)`, for integers too. The bounds broadcast onto `x`. Where `x` equals a bound, the bound
    /// has the gradient, or with `closed`, `x` has.
    pub struct Clip: "clip"("x", "low?", "high?") { closed: bool = false }

    /// 0 below 0, 1 above, and `y` at 0. `y` broadcasts onto `x`.
    pub struct Heaviside: "heaviside"("x", "y") {}
}

fn number(x: Expr) -> Result<Expr> {
    ensure!(x.dtype() != DType::Bool, "x must hold numbers, but it is {}", x.ty());
    Ok(x)
}

/// Broadcasts a second operand onto `x`, whose shape stays as it is.
fn onto<'g>(x: Expr<'g>, name: &str, other: Expr<'g>) -> Result<Expr<'g>> {
    ensure!(other.dtype() == x.dtype(), "{name} must have the dtype of x, {}, but it is {}", x.ty(), other.ty());
    let mut aligned = other.shape().dims().iter().rev().zip(x.shape().dims().iter().rev());
    let clash = aligned.find(|&(size, full)| size.equals(1) == Some(false) && size.equals(full) == Some(false));
    let reason = match clash {
        Some((size, full)) => format!("shapes align at the last axis, and {size} meets {full}"),
        None if other.rank() > x.rank() => "it has more axes".to_owned(),
        None => return Ok(other.broadcast_to(x.shape())),
    };
    let error = error!("{name} does not broadcast to x\n  x  {}\n  {name}  {}\n  {reason}", x.ty(), other.ty());
    Err(match (&other.shape()[..], &x.shape()[..]) {
        ([size], [_, channels, rest @ ..]) if size == channels => error
            .help(format_args!("for one {name} per channel, reshape {name} to [{size}{}]", ", 1".repeat(rest.len()))),
        _ => error,
    })
}

impl Composite for Relu {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = number(args.get("x"))?;
        Ok(values![select(x.le(0), 0, x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::relu(args[0].as_ref()?)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3]", "f16[n, 5]", "i64[4] in -9..9"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Relu", "paddle:relu"]
    }
}

impl Composite for Prelu {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let slope = onto(number(args.get("x"))?, "slope", args.get("slope"))?;
        // Widened before the broadcast, so that the gradient is summed in f32.
        let x = args.get("x").widened();
        let slope = args.get("slope").widened().broadcast_to(slope.shape());
        Ok(values![(x * select(x.gt(0), 1, slope)).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::prelu(args[0].as_ref()?, args[1].as_ref()?)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3, 4, 5], f32[3, 1, 1]", "f16[n, c], f16[c]", "f64[], f64[]", "i32[6] in -9..9, i32[1] in 2..5"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:PRelu", "paddle:prelu"]
    }
}

impl Composite for Clip {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let mut x = number(args.get("x"))?;
        for name in ["low", "high"] {
            let Some(bound) = args.optional(name) else { continue };
            let bound = onto(x, name, bound)?;
            let (lesser, greater) = if name == "low" { (x, bound) } else { (bound, x) };
            let beyond = if self.closed { lesser.lt(greater) } else { lesser.le(greater) };
            let is_number = !x.dtype().is_float() || bound.splat().is_some_and(|value| !value.to_f64().is_nan());
            x = select(if is_number { beyond } else { beyond | bound.is_nan() }, bound, x);
        }
        Ok(values![x])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::clip(arg("x")?, arg("low"), arg("high"))]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[] in -1..0, f32[] in 0..1", "f16[n], _, f16[]; closed=true", "i8[5] in -9..9, i8[]"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Clip", "paddle:clip", "paddle:hardtanh"]
    }
}

impl Composite for Heaviside {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = number(args.get("x"))?;
        Ok(values![select(x.eq(0), onto(x, "y", args.get("y"))?, x.sign().maximum(0))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::heaviside(args[0].as_ref()?, args[1].as_ref()?)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[3]", "i32[n, 6] in -1..2, i32[] in 5..9"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:heaviside"]
    }
}
