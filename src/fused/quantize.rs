//! Linear quantisation, one element at a time.

use ndarray::ArrayD;

use crate::tensor::{DType, Tensor};

/// `round(x) + zero`, clamped to a dtype's range. NaN gives the lowest value.
fn on_grid(x: f64, zero: f64, dtype: DType) -> f64 {
    (x.round_ties_even() + zero).max(dtype.lowest().to_f64()).min(dtype.highest().to_f64())
}

pub fn round_to_grid(x: &Tensor, zero: Option<&Tensor>, dtype: DType) -> Tensor {
    let mut y = x.to_array::<f64>();
    let zero = zero.map_or_else(|| ArrayD::zeros(&[][..]), Tensor::to_array);
    y.zip_mut_with(&zero, |y, &zero| *y = on_grid(*y, zero, dtype));
    Tensor::from_array(dtype, &y)
}
