//! NumPy's matrix product, of floats and of quantised integers, and the convolution of such integers.

use ndarray::{ArrayD, Axis, Dimension, IxDyn};

use super::broadcast::{common_shape, stretched};
use super::conv::convolve;
use super::quantize::{in_precision, on_grid};
use super::window::Sliding;
use crate::tensor::{DType, Tensor};

/// A vector is a row on the left and a column on the right, and that axis is dropped again.
fn matmul(a: ArrayD<f64>, b: ArrayD<f64>) -> ArrayD<f64> {
    if a.ndim() == 1 && b.ndim() > 1 {
        let row = b.ndim() - 2;
        return matmul(a.insert_axis(Axis(0)), b).index_axis_move(Axis(row), 0);
    }
    if b.ndim() == 1 {
        let column = a.ndim() - 1;
        return matmul(a, b.insert_axis(Axis(1))).index_axis_move(Axis(column), 0);
    }
    let (a_batch, a_matrix) = a.shape().split_at(a.ndim() - 2);
    let (b_batch, b_matrix) = b.shape().split_at(b.ndim() - 2);
    let batch = common_shape(&[a_batch, b_batch]);
    let [left, right] = [(&a, a_matrix), (&b, b_matrix)].map(|(x, matrix)| stretched(x, &[&batch, matrix].concat()));
    let [row, column] = [batch.len(), batch.len() + 1];
    ArrayD::from_shape_fn([&batch[..], &[a_matrix[0], b_matrix[1]]].concat(), |at| {
        let with = |axis: usize, index: usize| {
            let mut at = at.clone();
            at[axis] = index;
            at
        };
        (0..a_matrix[1]).map(|k| left[with(column, k)] * right[with(row, k)]).sum()
    })
}

pub fn batched_gemm(a: &Tensor, b: &Tensor, c: &Tensor, alpha: f64, beta: f64) -> Tensor {
    let mut y = matmul(a.to_array(), b.to_array()) * alpha;
    if beta != 0.0 {
        y.scaled_add(beta, &c.to_array::<f64>());
    }
    Tensor::from_array(a.dtype(), &y)
}

/// A scale or a zero point in a shape. A vector lies along the axis that has `after` axes behind it.
fn laid_over(parameter: &Tensor, shape: &[usize], after: usize) -> ArrayD<f64> {
    let own = match parameter.shape() {
        _ if parameter.numel() == 1 => Vec::new(),
        &[length] => [vec![length], vec![1; after]].concat(),
        own => own.to_vec(),
    };
    stretched(&parameter.reshape(&own).to_array(), shape)
}

fn centred(x: &Tensor, zero: Option<&Tensor>, after: usize) -> ArrayD<f64> {
    zero.into_iter().fold(x.to_array(), |values, zero| values - laid_over(zero, x.shape(), after))
}

/// The sums wrap in 32 bits.
fn accumulated(sums: &ArrayD<f64>) -> Tensor {
    Tensor::from_scalars(DType::I32, sums.shape(), sums.iter().map(|&sum| sum as i64))
}

/// The zero points are those of a's rows and of b's columns.
pub fn integer_matmul([a, b]: [&Tensor; 2], [a_zero, b_zero]: [Option<&Tensor>; 2]) -> Tensor {
    accumulated(&matmul(centred(a, a_zero, 1), centred(b, b_zero, 0)))
}

/// w's zero points are those of its filters.
pub fn integer_conv(
    [x, w]: [&Tensor; 2],
    [x_zero, w_zero]: [Option<&Tensor>; 2],
    bias: Option<&Tensor>,
    sliding: &Sliding,
    groups: usize,
) -> Tensor {
    let per_axis = sliding.windows(&x.shape()[2..], &w.shape()[2..]);
    let operands = [centred(x, x_zero, 0), centred(w, w_zero, w.shape().len() - 1)];
    let [x, w] = operands.map(|values| Tensor::from_array(DType::F64, &values));
    accumulated(&convolve(&x, &w, bias, &per_axis, groups, false).to_array())
}

/// Puts integer sums on the result's grid. The scales are the two operands' and the result's; the second lies along
/// the axis that has `after` axes behind it, and the others along the rows. Runtimes multiply in the scales' precision.
pub fn requantize(sums: &Tensor, scales: [&Tensor; 3], after: usize, zero: &Tensor) -> Tensor {
    let shape = sums.shape();
    let stored = |x: f64| in_precision(x, scales[0].dtype().widened());
    let [left, result, zeros] = [scales[0], scales[2], zero].map(|parameter| laid_over(parameter, shape, 1));
    let right = laid_over(scales[1], shape, after);
    let sums = sums.to_array::<f64>();
    let y = ArrayD::from_shape_fn(shape, |at: IxDyn| {
        let at = at.slice();
        let factor = stored(stored(left[at] * right[at]) / result[at]);
        on_grid(stored(stored(sums[at]) * factor), zeros[at], zero.dtype())
    });
    Tensor::from_array(zero.dtype(), &y)
}
