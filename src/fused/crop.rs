//! A window of a tensor, copied element by element.

use ndarray::{Dimension, indices};

use crate::tensor::Tensor;

/// The window lies within `x`. A size of `None` runs to the end.
pub fn crop(x: &Tensor, offsets: &[usize], sizes: &[Option<usize>]) -> Tensor {
    let sizes: Vec<_> = (0..sizes.len()).map(|axis| sizes[axis].unwrap_or(x.shape()[axis] - offsets[axis])).collect();
    let values = indices(&sizes[..]).into_iter().map(|position| {
        let axes = position.slice().iter().zip(offsets).zip(x.shape());
        x.get(axes.fold(0, |flat, ((index, offset), size)| flat * size + offset + index))
    });
    Tensor::from_scalars(x.dtype(), &sizes, values)
}
