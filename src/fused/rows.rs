//! A tensor in f64, arranged so that each row holds the elements that one reduction combines.

use ndarray::{Array2, ArrayD, ArrayView1, ArrayViewMut1};

use crate::shape::{Axes, inverse_permutation, other_axes};
use crate::tensor::Tensor;

pub struct Rows {
    values: Array2<f64>,
    /// The other axes, then the reduced ones.
    order: Axes,
    /// The sizes of the axes in that order.
    sizes: Vec<usize>,
}

impl Rows {
    /// One row for each position outside `axes`, in row-major order.
    pub fn new(x: &Tensor, axes: &[usize]) -> Self {
        let mut order = other_axes(x.shape().len(), axes);
        let others = order.len();
        order.extend_from_slice(axes);
        let permuted = x.to_array::<f64>().permuted_axes(&order[..]);
        let sizes = permuted.shape().to_vec();
        let matrix = (sizes[..others].iter().product(), sizes[others..].iter().product());
        let values = Array2::from_shape_vec(matrix, permuted.iter().copied().collect()).expect("the sizes agree");
        Self { values, order, sizes }
    }

    pub fn iter(&self) -> impl Iterator<Item = ArrayView1<'_, f64>> {
        self.values.outer_iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = ArrayViewMut1<'_, f64>> {
        self.values.outer_iter_mut()
    }

    /// The elements, back in the tensor's own layout.
    pub fn into_array(self) -> ArrayD<f64> {
        let permuted = self.values.into_shape_with_order(self.sizes).expect("the sizes agree");
        permuted.permuted_axes(&inverse_permutation(&self.order)[..])
    }
}

/// Rewrites each row in place.
pub fn map_rows(x: &Tensor, axes: &[usize], rewrite: impl FnMut(ArrayViewMut1<f64>)) -> Tensor {
    let mut rows = Rows::new(x, axes);
    rows.iter_mut().for_each(rewrite);
    Tensor::from_array(x.dtype(), &rows.into_array())
}

/// Turns each row into one number.
pub fn reduce_rows(x: &Tensor, axes: &[usize], keep_dims: bool, reduce: impl Fn(ArrayView1<f64>) -> f64) -> Tensor {
    Tensor::from_scalars(x.dtype(), &reduced_shape(x, axes, keep_dims), Rows::new(x, axes).iter().map(reduce))
}

/// The shape of `x` with `axes` dropped, or kept with size 1.
pub fn reduced_shape(x: &Tensor, axes: &[usize], keep_dims: bool) -> Vec<usize> {
    let size = |(axis, &size)| if axes.contains(&axis) { keep_dims.then_some(1) } else { Some(size) };
    x.shape().iter().enumerate().filter_map(size).collect()
}

/// The largest element, or NaN if there is one.
pub fn largest<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().fold(f64::NEG_INFINITY, |best, &value| if value > best || value.is_nan() { value } else { best })
}
