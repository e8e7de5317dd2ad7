//! The activations that scale, cut or pool another function.

use super::Softplus;
use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::activation::{map, softplus};
use crate::fused::elementwise as kernel;
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::shape::resolve_axis;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

activations! {
    /// `x - tanh(x)`.
    TanhShrink: "tanh_shrink" {} from ["paddle:tanh_shrink"] {
        value(x) = x - x.tanh();
        fused(x) = kernel::tanh_shrink(x);
    }

    /// `alpha tanh(beta x)`.
    ScaledTanh: "scaled_tanh" { alpha: f64 = 1.7159, beta: f64 = 0.67 }
    from ["onnx:ScaledTanh", "paddle:stanh"] tried with "alpha=-2, beta=0.1" {
        value(x) = (x * beta).tanh() * alpha;
        fused(x) = alpha * libm::tanh(beta * x);
    }

    /// `alpha softplus(beta x)`, where softplus is taken for its argument above `threshold`.
    ScaledSoftplus: "scaled_softplus" { alpha: f64 = 1.0, beta: f64 = 1.0, threshold: f64 = f64::INFINITY }
    from ["onnx:ParametricSoftplus"] tried with "alpha=0.5, beta=3, threshold=2" {
        value(x) = ScaledSoftplus { alpha, beta, threshold }.around(x, (x * beta).call(Softplus {}));
        fused(x) = alpha * if beta * x > threshold { beta * x } else { softplus(beta * x) };
    }

    /// `x tanh(softplus(x))`, where softplus is taken for `x` above `threshold`.
    ThresholdedMish: "thresholded_mish" { threshold: f64 = 20.0 } from [] tried with "threshold=0.5" {
        value(x) = x * linear_above(threshold, x, x.call(Softplus {})).tanh();
        fused(x) = x * libm::tanh(if x > threshold { x } else { softplus(x) });
    }

    /// `x` above `threshold`, else `value`.
    Threshold: "threshold" { threshold: f64 = 1.0, value: f64 = 0.0 } from [] tried with "threshold=-1, value=5" {
        value(x) = select(x.le(threshold), value, x);
        fused(x) = if x > threshold || x.is_nan() { x } else { value };
    }
}

fn linear_above<'g>(threshold: f64, x: Expr<'g>, softplus: Expr<'g>) -> Expr<'g> {
    if threshold == f64::INFINITY { softplus } else { select(x.gt(threshold), x, softplus) }
}

impl ScaledSoftplus {
    /// Its value, given `softplus(beta x)`.
    pub fn around<'g>(&self, x: Expr<'g>, softplus: Expr<'g>) -> Expr<'g> {
        linear_above(self.threshold, x * self.beta, softplus) * self.alpha
    }
}

composite! {
    /// `log(p / (1 - p))`. With a positive `epsilon`, `p` is first kept that far from 0 and from 1.
    pub struct Logit: "logit"("p") { epsilon: f64 = 0.0 }

    /// The largest of each run of `size` elements along `axis`.
    pub struct Maxout: "maxout"("x") { size: usize = 2, axis: i64 = 1 }

    /// `shrink` of integers by a whole `bias`, exact beyond what a float holds.
    pub struct IntegerShrink: "integer_shrink"("x") { lambda: f64 = 0.5, bias: i64 = 0 }
}

impl Composite for Logit {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let p = args.float("p")?.widened();
        let p = if self.epsilon > 0.0 { p.maximum(self.epsilon).minimum(1.0 - self.epsilon) } else { p };
        Ok(values![(p / (1.0 - p)).log().cast_like(args.get("p"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![map(args[0].as_ref()?, |p| kernel::logit(p, self.epsilon))]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in 0.01..0.99", "f16[n] in -0.5..1.5; epsilon=0.125"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:logit"]
    }
}

impl Composite for Maxout {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let axis = resolve_axis(self.axis, x.rank())?;
        ensure!(self.size > 0, "size must be positive");
        Ok(values![x.split_axis(axis, &[x.dim(axis) / self.size, self.size.into()]).max(&[axis + 1])])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(resolve_axis(self.axis, x.shape().len()).map(|axis| vec![kernel::maxout(x, axis, self.size)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 4, 3]", "f64[n, 2, 6]; size=3, axis=-1"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:maxout"]
    }
}

impl Composite for IntegerShrink {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        ensure!(x.dtype().is_integer(), "x must hold integers, but it is {}", x.ty());
        let near = x.cast(DType::F64);
        Ok(values![select(near.lt(-self.lambda), x + self.bias, select(near.le(self.lambda), 0, x - self.bias))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::integer_shrink(args[0].as_ref()?, self.lambda, self.bias)]))
    }

    fn samples(&self) -> &[&str] {
        &["i32[2, 5] in -5..5; lambda=1.5, bias=1", "i64[n] in -9e18..9e18; bias=3"]
    }
}
