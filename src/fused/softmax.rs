//! The softmax family, row by row. `axes` holds one axis, or none for a 0-D tensor.

use ndarray::{Array1, ArrayView1};

use super::rows::{largest, map_rows, reduce_rows};
use crate::tensor::Tensor;

/// The logarithms of a row's probabilities.
pub fn log_probabilities(row: ArrayView1<f64>) -> Array1<f64> {
    let shifted = &row - largest(row);
    let total: f64 = shifted.iter().map(|x| x.exp()).sum();
    shifted - total.ln()
}

pub fn softmax(x: &Tensor, axes: &[usize]) -> Tensor {
    map_rows(x, axes, |mut row| log_probabilities(row.view()).exp().assign_to(&mut row))
}

pub fn log_softmax(x: &Tensor, axes: &[usize]) -> Tensor {
    map_rows(x, axes, |mut row| log_probabilities(row.view()).assign_to(&mut row))
}

pub fn hardmax(x: &Tensor, axes: &[usize]) -> Tensor {
    map_rows(x, axes, |mut row| {
        let top = largest(&row);
        let first = row.iter().position(|&x| x == top || x.is_nan());
        row.indexed_iter_mut().for_each(|(index, x)| *x = f64::from(Some(index) == first));
    })
}

pub fn log_sum_exp(x: &Tensor, axes: &[usize], keep_dims: bool) -> Tensor {
    reduce_rows(x, axes, keep_dims, |row| match largest(row) {
        top if top.is_finite() => top + row.iter().map(|x| (x - top).exp()).sum::<f64>().ln(),
        top => top,
    })
}
