//! The normalisations and the p-norms. Statistics of half tensors come out in f32.

use ndarray::{ArrayD, ArrayView1, Axis};

use super::rows::{Rows, largest, map_rows, reduce_rows, reduced_shape};
use crate::shape::other_axes;
use crate::tensor::Tensor;

/// A norm's optional weights.
#[derive(Clone, Copy)]
pub struct Affine<'a> {
    pub scale: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
}

impl Affine<'_> {
    /// Applies weights that broadcast from the last axis.
    fn apply(self, y: &mut ArrayD<f64>) {
        self.scale.iter().for_each(|scale| *y *= &scale.to_array::<f64>());
        self.bias.iter().for_each(|bias| *y += &bias.to_array::<f64>());
    }

    /// Applies one weight to each channel.
    fn apply_along(self, y: &mut ArrayD<f64>, axis: usize) {
        for (channel, mut plane) in y.axis_iter_mut(Axis(axis)).enumerate() {
            let weight = |tensor: Option<&Tensor>, absent| tensor.map_or(absent, |tensor| tensor.get(channel).to_f64());
            let scale = weight(self.scale, 1.0);
            let bias = weight(self.bias, 0.0);
            plane.mapv_inplace(|y| y * scale + bias);
        }
    }
}

/// The mean and the population variance.
fn moments(row: ArrayView1<f64>) -> (f64, f64) {
    let count = row.len() as f64;
    let mean = row.sum() / count;
    (mean, row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count)
}

/// `x` at mean 0 and variance 1 over `axes`, and each row's mean and variance before.
fn standardize(x: &Tensor, axes: &[usize], epsilon: f64) -> (ArrayD<f64>, Vec<f64>, Vec<f64>) {
    let mut rows = Rows::new(x, axes);
    let statistics = rows.iter_mut().map(|mut row| {
        let (mean, variance) = moments(row.view());
        row.mapv_inplace(|x| (x - mean) / (variance + epsilon).sqrt());
        (mean, variance)
    });
    let (means, variances) = statistics.unzip();
    (rows.into_array(), means, variances)
}

fn inverse_deviations(variances: Vec<f64>, epsilon: f64) -> Vec<f64> {
    variances.into_iter().map(|variance| (variance + epsilon).sqrt().recip()).collect()
}

fn with_statistics(x: &Tensor, y: &ArrayD<f64>, shape: &[usize], statistics: [Vec<f64>; 2]) -> Vec<Tensor> {
    let [first, second] = statistics.map(|values| Tensor::from_scalars(x.dtype().widened(), shape, values));
    vec![Tensor::from_array(x.dtype(), y), first, second]
}

pub fn instance_norm(x: &Tensor, affine: Affine, epsilon: f64) -> Vec<Tensor> {
    let (mut y, means, variances) = standardize(x, &other_axes(x.shape().len(), &[0, 1]), epsilon);
    affine.apply_along(&mut y, 1);
    with_statistics(x, &y, &[means.len()], [means, inverse_deviations(variances, epsilon)])
}

pub fn group_norm(x: &Tensor, affine: Affine, channel: usize, groups: usize, epsilon: f64) -> Vec<Tensor> {
    let mut split = x.shape().to_vec();
    split.splice(channel..=channel, [groups, x.shape()[channel] / groups]);
    let (y, means, variances) = standardize(&x.reshape(&split), &other_axes(split.len(), &[0, channel]), epsilon);
    let mut y = y.to_shape(x.shape()).expect("splitting an axis keeps the elements").into_owned();
    affine.apply_along(&mut y, channel);
    with_statistics(x, &y, &[x.shape()[0], groups], [means, variances])
}

pub fn layer_norm(x: &Tensor, affine: Affine, axes: &[usize], epsilon: f64) -> Vec<Tensor> {
    let (mut y, means, variances) = standardize(x, axes, epsilon);
    affine.apply(&mut y);
    with_statistics(x, &y, &reduced_shape(x, axes, true), [means, inverse_deviations(variances, epsilon)])
}

pub fn rms_norm(x: &Tensor, scale: Option<&Tensor>, axes: &[usize], epsilon: f64) -> Tensor {
    let mut rows = Rows::new(x, axes);
    for mut row in rows.iter_mut() {
        row /= (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64 + epsilon).sqrt();
    }
    let mut y = rows.into_array();
    Affine { scale, bias: None }.apply(&mut y);
    Tensor::from_array(x.dtype(), &y)
}

/// With the stored mean and variance.
pub fn batch_norm(x: &Tensor, affine: Affine, stored: [&Tensor; 2], channel: usize, epsilon: f64) -> Tensor {
    let mut y = x.to_array::<f64>();
    for (index, mut plane) in y.axis_iter_mut(Axis(channel)).enumerate() {
        let [mean, variance] = stored.map(|tensor| tensor.get(index).to_f64());
        plane.mapv_inplace(|x| (x - mean) / (variance + epsilon).sqrt());
    }
    affine.apply_along(&mut y, channel);
    Tensor::from_array(x.dtype(), &y)
}

/// With the batch's mean and variance. It also returns the updated running ones.
pub fn batch_norm_training(
    x: &Tensor,
    affine: Affine,
    stored: [&Tensor; 2],
    channel: usize,
    epsilon: f64,
    momentum: f64,
) -> Vec<Tensor> {
    let (mut y, means, variances) = standardize(x, &other_axes(x.shape().len(), &[channel]), epsilon);
    affine.apply_along(&mut y, channel);
    let moved = |old: &Tensor, new: Vec<f64>| {
        let values = old.scalars().zip(new).map(|(old, new)| old.to_f64() * momentum + new * (1.0 - momentum));
        Tensor::from_scalars(old.dtype(), old.shape(), values)
    };
    vec![Tensor::from_array(x.dtype(), &y), moved(stored[0], means), moved(stored[1], variances)]
}

pub fn mean_variance_norm(x: &Tensor, axes: &[usize], epsilon: f64) -> Tensor {
    map_rows(x, axes, |mut row| {
        let (mean, variance) = moments(row.view());
        row.mapv_inplace(|x| (x - mean) / (variance.sqrt() + epsilon));
    })
}

pub fn lrn(x: &Tensor, size: usize, alpha: f64, beta: f64, bias: f64) -> Tensor {
    map_rows(x, &[1], |mut channels| {
        let squares = channels.pow2().to_vec();
        for (channel, x) in channels.indexed_iter_mut() {
            let window = channel.saturating_sub((size - 1) / 2)..squares.len().min(channel + size / 2 + 1);
            *x /= (bias + alpha / size as f64 * squares[window].iter().sum::<f64>()).powf(beta);
        }
    })
}

fn norm_of(row: ArrayView1<f64>, p: f64) -> f64 {
    match p {
        0.0 => row.iter().filter(|&&x| x != 0.0).count() as f64,
        f64::INFINITY => largest(row.abs().iter().chain(&[0.0])),
        f64::NEG_INFINITY => -largest(&-row.abs()),
        // Relative to the element that dominates the sum, no power overflows.
        _ => match norm_of(row, f64::INFINITY.copysign(p)) {
            unit if unit == 0.0 || !unit.is_finite() => unit,
            unit => unit * (row.abs() / unit).powf(p).sum().powf(p.recip()),
        },
    }
}

pub fn lp_norm(x: &Tensor, p: f64, axes: &[usize], keep_dims: bool) -> Tensor {
    reduce_rows(x, axes, keep_dims, |row| norm_of(row, p))
}

pub fn lp_normalize(x: &Tensor, p: f64, axis: usize) -> Tensor {
    map_rows(x, &[axis], |mut row| match norm_of(row.view(), p) {
        0.0 => {}
        norm => row /= norm,
    })
}
