//! The activations, one element at a time. Those that take integers work on exact scalars, the rest in f64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use ndarray::ArrayD;

use crate::tensor::{Scalar, Tensor};

/// Applies a function to each element.
pub fn map(x: &Tensor, f: impl Fn(f64) -> f64) -> Tensor {
    Tensor::from_scalars(x.dtype(), x.shape(), x.scalars().map(|x| f(x.to_f64())))
}

/// Applies a function to each pair of elements. `other` broadcasts onto `x`.
pub fn zip(x: &Tensor, other: &Tensor, f: impl Fn(f64, f64) -> f64) -> Tensor {
    zip_exact(x, other, |a, b| Scalar::Float(f(a.to_f64(), b.to_f64())))
}

fn zip_exact(x: &Tensor, other: &Tensor, f: impl Fn(Scalar, Scalar) -> Scalar) -> Tensor {
    let other = ArrayD::from_shape_vec(other.shape(), other.scalars().collect()).expect("the elements fill the shape");
    let other = other.broadcast(x.shape()).expect("the composite checked the shapes");
    Tensor::from_scalars(x.dtype(), x.shape(), x.scalars().zip(&other).map(|(a, &b)| f(a, b)))
}

pub fn relu(x: &Tensor) -> Tensor {
    clip(x, Some(&Tensor::scalar(0i64).cast(x.dtype())), None)
}

pub fn clip(x: &Tensor, low: Option<&Tensor>, high: Option<&Tensor>) -> Tensor {
    let bounded = |x: &Tensor, bound: Option<&Tensor>, beyond: fn(&Scalar, &Scalar) -> bool| match bound {
        Some(bound) => {
            zip_exact(x, bound, |x, bound| if beyond(&x, &bound) || bound.to_f64().is_nan() { bound } else { x })
        }
        None => x.clone(),
    };
    bounded(&bounded(x, low, Scalar::lt), high, Scalar::gt)
}

pub fn prelu(x: &Tensor, slope: &Tensor) -> Tensor {
    zip_exact(x, slope, |x, slope| match (x, slope) {
        _ if x.to_f64() > 0.0 => x,
        (Scalar::Int(x), Scalar::Int(slope)) => Scalar::Int(x.wrapping_mul(slope)),
        _ => Scalar::Float(x.to_f64() * slope.to_f64()),
    })
}

pub fn leaky_relu(x: f64, alpha: f64) -> f64 {
    if x > 0.0 { x } else { alpha * x }
}

pub fn thresholded_relu(x: f64, alpha: f64) -> f64 {
    if x <= alpha { 0.0 } else { x }
}

pub fn shrink(x: f64, lambda: f64, bias: f64) -> f64 {
    match x {
        _ if x < -lambda => x + bias,
        _ if x <= lambda => 0.0,
        _ => x - bias,
    }
}

pub fn heaviside(x: &Tensor, at_zero: &Tensor) -> Tensor {
    zip_exact(x, at_zero, |x, at_zero| match x.to_f64() {
        0.0 => at_zero,
        x => Scalar::Float(x.signum().clamp(0.0, 1.0)),
    })
}

pub fn hard_sigmoid(x: f64, alpha: f64, beta: f64) -> f64 {
    (alpha * x + beta).clamp(0.0, 1.0)
}

pub fn hard_swish(x: f64) -> f64 {
    x * hard_sigmoid(x, 1.0 / 6.0, 0.5)
}

pub fn elu(x: f64, alpha: f64) -> f64 {
    if x > 0.0 { x } else { alpha * x.exp_m1() }
}

pub fn celu(x: f64, alpha: f64) -> f64 {
    if x > 0.0 { x } else { alpha * (x / alpha).exp_m1() }
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub fn log_sigmoid(x: f64) -> f64 {
    -softplus(-x)
}

pub fn softsign(x: f64) -> f64 {
    x / (1.0 + x.abs())
}

pub fn silu(x: f64, alpha: f64) -> f64 {
    x * sigmoid(alpha * x)
}

pub fn mish(x: f64) -> f64 {
    x * softplus(x).tanh()
}

pub fn gelu(x: f64, tanh: bool) -> f64 {
    match tanh {
        true => x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))),
        false => x * libm::erfc(-x * FRAC_1_SQRT_2) / 2.0,
    }
}

/// `-log(1 + exp(-z))` on the principal branch. The last axis holds the real and the imaginary part.
pub fn complex_log_sigmoid(z: &Tensor) -> Tensor {
    let parts = z.to_vec::<f64>();
    let values = parts.chunks_exact(2).flat_map(|z| {
        // 1 + exp(-z), divided by exp(-shift) so that nothing overflows.
        let shift = z[0].min(0.0);
        let one = shift.exp();
        let size = (-z[0].max(0.0)).exp();
        let real = one + size * z[1].cos();
        let imaginary = -size * z[1].sin();
        [if z[0].is_nan() { z[0] } else { shift } - real.hypot(imaginary).ln(), -imaginary.atan2(real)]
    });
    Tensor::from_scalars(z.dtype(), z.shape(), values)
}
