//! Arithmetic and the rarer activations, one element at a time.

use ndarray::Axis;

use super::activation::map;
use super::broadcast::zip;
use crate::tensor::{Scalar, Tensor};

/// Near 0 the difference cancels, so there it is `(x cosh x - sinh x) / cosh x`, with the numerator as a series.
pub fn tanh_shrink(x: f64) -> f64 {
    if x.abs() > 1.0 {
        return x - libm::tanh(x);
    }
    let mut power = x;
    let terms = (1..12).map(f64::from).map(|k| {
        power *= x * x / (2.0 * k * (2.0 * k + 1.0));
        2.0 * k * power
    });
    terms.sum::<f64>() / x.cosh()
}

pub fn logit(p: f64, epsilon: f64) -> f64 {
    let p = match p {
        _ if epsilon > 0.0 && p > 1.0 - epsilon => 1.0 - epsilon,
        _ if epsilon > 0.0 && p < epsilon => epsilon.min(1.0 - epsilon),
        _ => p,
    };
    p.ln() - (-p).ln_1p()
}

pub fn maxout(x: &Tensor, axis: usize, size: usize) -> Tensor {
    let values = x.to_array::<f64>();
    let mut shape = x.shape().to_vec();
    shape[axis] /= size;
    let mut y = ndarray::ArrayD::zeros(shape);
    for (mut maxima, lane) in y.lanes_mut(Axis(axis)).into_iter().zip(values.lanes(Axis(axis))) {
        maxima.iter_mut().zip(lane.exact_chunks(size)).for_each(|(y, run)| *y = super::rows::largest(run));
    }
    Tensor::from_array(x.dtype(), &y)
}

pub fn integer_shrink(x: &Tensor, lambda: f64, bias: i64) -> Tensor {
    zip([x], |[x]| {
        Scalar::Int(match x.to_f64() {
            near if near < -lambda => i128::from(x) + i128::from(bias),
            near if near > lambda => i128::from(x) - i128::from(bias),
            _ => 0,
        })
    })
}

pub fn lerp(x: &Tensor, y: &Tensor, weight: &Tensor) -> Tensor {
    zip([x, y, weight], |elements| {
        let [x, y, weight] = elements.map(Scalar::to_f64);
        Scalar::Float((y - x).mul_add(weight, x))
    })
}

/// The shifted number is rounded to x's precision first, as Paddle and NumPy have it. That decides what is a half.
pub fn round_decimals(x: &Tensor, decimals: i64) -> Tensor {
    let place = libm::exp10(decimals.unsigned_abs() as f64);
    let shifted = |x: f64, left: bool| if left { x * place } else { x / place };
    let stored = |value: f64| Scalar::Float(value).cast(x.dtype().widened()).to_f64();
    map(x, |x| shifted(stored(shifted(x, decimals > 0)).round_ties_even(), decimals <= 0))
}

/// As Python's `//`. A float divided by 0 is infinite.
pub fn floor_divide(x: &Tensor, y: &Tensor) -> Tensor {
    zip([x, y], |elements| match elements {
        [Scalar::Int(x), Scalar::Int(y)] => Scalar::Int((x * y.signum()).checked_div_euclid(y.abs()).unwrap_or(0)),
        _ => {
            let [x, y] = elements.map(Scalar::to_f64);
            let rounded = (x / y).floor();
            // The division may have rounded up to a whole number.
            let overshoots = if y.is_infinite() { x * y < 0.0 } else { rounded.mul_add(y, -x) * y.signum() > 0.0 };
            Scalar::Float(if overshoots && y != 0.0 { rounded - 1.0 } else { rounded })
        }
    })
}

pub fn nan_extremum(x: &Tensor, y: &Tensor, largest: bool) -> Tensor {
    zip([x, y], |[x, y]| {
        let y_wins = if largest { y > x } else { y < x };
        if y_wins || x.to_f64().is_nan() { y } else { x }
    })
}

pub fn label_smooth(label: &Tensor, prior: Option<&Tensor>, epsilon: f64) -> Tensor {
    let classes = label.shape().last().copied().unwrap_or(1);
    let smoothed = label.scalars().enumerate().map(|(index, label)| {
        let prior = prior.map_or(1.0 / classes as f64, |prior| prior.get(index % prior.numel()).to_f64());
        label.to_f64() + epsilon * (prior - label.to_f64())
    });
    Tensor::from_scalars(label.dtype(), label.shape(), smoothed)
}
