//! Matrix products, one sum for each element of the result.

use itertools::Itertools;
use ndarray::{ArrayD, Axis};

use crate::tensor::Tensor;

/// `alpha a b + beta c` for floats. With `transpose`, the sum runs along the other axis of that matrix.
/// As in BLAS, `c` is not read when `beta` is 0.
pub fn gemm(a: &Tensor, b: &Tensor, c: Option<&Tensor>, [alpha, beta]: [f64; 2], transpose: [bool; 2]) -> Tensor {
    let inner = a.shape().len().saturating_sub(1 + usize::from(transpose[0]));
    let (left, right) = (a.to_array::<f64>(), b.to_array::<f64>());
    let columns = right.lanes(Axis(usize::from(transpose[1]))).into_iter().map(|lane| lane.to_vec()).collect_vec();
    let mut sums = Vec::new();
    for row in left.lanes(Axis(inner)) {
        let row = row.to_vec();
        sums.extend(columns.iter().map(|column| alpha * row.iter().zip(column).map(|(x, y)| x * y).sum::<f64>()));
    }
    let shape = [&a.shape()[..inner], &a.shape()[inner + 1..], &[columns.len()]].concat();
    let mut y = ArrayD::from_shape_vec(shape, sums).expect("there is a sum for each row and column");
    if let Some(c) = c.filter(|_| beta != 0.0) {
        y.scaled_add(beta, &c.to_array::<f64>());
    }
    Tensor::from_array(a.dtype(), &y)
}
