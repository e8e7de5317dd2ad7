//! The activations made of exponentials. A slope repeats the value's own `exp` where it can, and the two are merged.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::error::ensure;
use crate::fused::activation as kernel;
use crate::ir::{Expr, select};

activations! {
    /// `1 / (1 + exp(-x))`.
    Sigmoid: "sigmoid" {} from ["onnx:Sigmoid", "paddle:sigmoid"] {
        value(x) = sigmoid(x);
        slope(x) = Logistic::of(x).slope();
        fused(x) = kernel::sigmoid(x);
    }

    /// `log(1 + exp(x))`.
    Softplus: "softplus" {} from ["onnx:Softplus", "paddle:softplus"] {
        value(x) = softplus(x);
        slope(x) = sigmoid(x);
        fused(x) = kernel::softplus(x);
    }

    /// `log(sigmoid(x))`.
    LogSigmoid: "log_sigmoid" {} from ["paddle:logsigmoid"] {
        value(x) = negative_part(x) - Logistic::of(x).small.log1p();
        slope(x) = Logistic::of(x).falling();
        fused(x) = kernel::log_sigmoid(x);
    }

    /// `x sigmoid(alpha x)`.
    Silu: "silu" { alpha: f64 = 1.0 } from ["onnx:Swish", "paddle:silu", "paddle:swish"] tried with "alpha=1.7" {
        value(x) = silu(x, alpha);
        slope(x) = sigmoid(times(x, alpha)) + times(x, alpha) * Logistic::of(times(x, alpha)).slope();
        fused(x) = kernel::silu(x, alpha);
    }

    /// `x` above 0, else `alpha (exp(x) - 1)`.
    Elu: "elu" { alpha: f64 = 1.0 } from ["onnx:Elu", "paddle:elu"] tried with "alpha=0.5" {
        value(x) = elu(x, alpha);
        slope(x) = elu_slope(x, alpha);
        fused(x) = kernel::elu(x, alpha);
    }

    /// `gamma elu(x, alpha)`.
    Selu: "selu" { alpha: f64 = 1.673_263_242_354_377_2, gamma: f64 = 1.050_700_987_355_480_5 }
    from ["onnx:Selu", "paddle:selu"] tried with "alpha=2, gamma=3" {
        value(x) = elu(x, alpha) * gamma;
        slope(x) = elu_slope(x, alpha) * gamma;
        fused(x) = kernel::elu(x, alpha) * gamma;
    }

    /// `x` above 0, else `alpha (exp(x / alpha) - 1)`. `alpha` is not 0.
    Celu: "celu" { alpha: f64 = 1.0 } from ["onnx:Celu", "paddle:celu"] tried with "alpha=-2.5" {
        check = ensure!(alpha != 0.0, "alpha must not be 0, because x is divided by it");
        value(x) = select(x.gt(0.0), x, times(times(negative_part(x), alpha.recip()).expm1(), alpha));
        // The value's `expm1`, plus 1, would lose the tail.
        slope(x) = times(negative_part(x), alpha.recip()).exp();
        fused(x) = kernel::celu(x, alpha);
    }

    /// `x Φ(x)`, where Φ is the normal distribution function, or with `tanh` its approximation
    /// `(1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`.
    Gelu: "gelu" { tanh: bool = false } from ["onnx:Gelu", "paddle:gelu"] tried with "tanh=true" {
        value(x) = x * normal_distribution(x, tanh);
        slope(x) = normal_distribution(x, tanh) + x * normal_density(x, tanh);
        fused(x) = kernel::gelu(x, tanh);
    }

    /// `x tanh(softplus(x))`.
    Mish: "mish" {} from ["onnx:Mish", "paddle:mish"] {
        value(x) = x * mish_gate(x).0;
        slope(x) = mish_gate(x).0 + mish_gate(x).1;
        fused(x) = kernel::mish(x);
    }

    /// `x / (1 + |x|)`.
    Softsign: "softsign" {} from ["onnx:Softsign", "paddle:softsign"] {
        value(x) = x / (x.abs() + 1.0);
        slope(x) = 1.0 / (x.abs() + 1.0).square();
        fused(x) = kernel::softsign(x);
    }
}

/// The logistic function in terms of `exp(-|x|)`, which cannot overflow.
struct Logistic<'g> {
    positive: Expr<'g>,
    small: Expr<'g>,
}

impl<'g> Logistic<'g> {
    fn of(x: Expr<'g>) -> Self {
        let positive = x.gt(0.0);
        // Not `abs`, whose slope at 0 is 0.
        Self { positive, small: select(positive, -x, x).exp() }
    }

    /// `sigmoid(x)`.
    fn rising(&self) -> Expr<'g> {
        select(self.positive, 1.0, self.small) / (self.small + 1.0)
    }

    /// `sigmoid(-x)`.
    fn falling(&self) -> Expr<'g> {
        select(self.positive, self.small, 1.0) / (self.small + 1.0)
    }

    /// Their product, which unlike `y (1 - y)` keeps both tails.
    fn slope(&self) -> Expr<'g> {
        self.small / (self.small + 1.0).square()
    }
}

/// `1 / (1 + exp(-x))`.
pub fn sigmoid(x: Expr) -> Expr {
    Logistic::of(x).rising()
}

/// `log(1 + exp(x))`.
pub fn softplus(x: Expr) -> Expr {
    select(x.gt(0.0), x, 0.0) + Logistic::of(x).small.log1p()
}

/// `x sigmoid(alpha x)`.
pub fn silu(x: Expr, alpha: f64) -> Expr {
    x * sigmoid(times(x, alpha))
}

fn times(x: Expr, factor: f64) -> Expr {
    if factor == 1.0 { x } else { x * factor }
}

/// `min(x, 0)`, with the whole slope at 0.
fn negative_part(x: Expr) -> Expr {
    select(x.gt(0.0), 0.0, x)
}

fn elu(x: Expr, alpha: f64) -> Expr {
    select(x.gt(0.0), x, times(negative_part(x).expm1(), alpha))
}

fn elu_slope(x: Expr, alpha: f64) -> Expr {
    let growth = negative_part(x).exp();
    if alpha == 1.0 { growth } else { select(x.gt(0.0), 1.0, growth * alpha) }
}

const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715 * SQRT_2_OVER_PI;

fn normal_distribution(x: Expr, tanh: bool) -> Expr {
    (if tanh { tanh_of_cubic(x) } else { (x * FRAC_1_SQRT_2).erf() }) * 0.5 + 0.5
}

/// The slope of [`normal_distribution`].
fn normal_density(x: Expr, tanh: bool) -> Expr {
    if !tanh {
        return (x.square() * -0.5).exp() * (SQRT_2_OVER_PI / 2.0);
    }
    // Far out the first factor is 0, and the cap keeps the second from being infinite.
    (1.0 - tanh_of_cubic(x).square()) * (x.square().minimum(1e4) * (1.5 * CUBIC) + SQRT_2_OVER_PI / 2.0)
}

fn tanh_of_cubic(x: Expr) -> Expr {
    (x * (x.square() * CUBIC + SQRT_2_OVER_PI)).tanh()
}

/// `tanh(softplus(x))`, and `x` times its slope. With `e = exp(x)` and `n = e (e + 2)`, the first is `n / (n + 2)`.
fn mish_gate(x: Expr) -> (Expr, Expr) {
    // From 20 on the gate is 1 in f64 too, and the square below still fits in f32.
    let capped = select(x.gt(20.0), 20.0, x);
    let e = capped.exp();
    let n = e * (e + 2.0);
    (n / (n + 2.0), capped * (n - e) * 4.0 / (n + 2.0).square())
}
