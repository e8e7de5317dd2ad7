//! Choosing the largest or smallest elements, by sorting each row.

use std::cmp::Ordering;

use itertools::Itertools;
use ndarray::{ArrayD, Axis};

use crate::tensor::{DType, Scalar, Tensor};

/// Upward, with NaN last.
pub(super) fn order(a: Scalar, b: Scalar) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.to_f64().is_nan().cmp(&b.to_f64().is_nan()))
}

/// The first `k` elements of each row in order, and their positions. Equal elements keep theirs.
pub fn top_k(x: &Tensor, axis: usize, k: usize, largest: bool) -> Vec<Tensor> {
    let elements = ArrayD::from_shape_vec(x.shape(), x.scalars().collect()).expect("the elements fill the shape");
    let mut shape = x.shape().to_vec();
    shape[axis] = k;
    let mut chosen = ArrayD::from_elem(&shape[..], (0, Scalar::Int(0)));
    for (row, mut chosen) in elements.lanes(Axis(axis)).into_iter().zip(chosen.lanes_mut(Axis(axis))) {
        let ranked =
            row.iter().copied().enumerate().sorted_by(|a, b| if largest { order(b.1, a.1) } else { order(a.1, b.1) });
        chosen.iter_mut().zip(ranked).for_each(|(slot, element)| *slot = element);
    }
    let values = Tensor::from_scalars(x.dtype(), &shape, chosen.iter().map(|&(_, value)| value));
    vec![values, Tensor::from_scalars(DType::I64, &shape, chosen.iter().map(|&(position, _)| position as i64))]
}
