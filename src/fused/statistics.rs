//! Statistics of rows.

use super::rows::reduce_rows;
use crate::tensor::Tensor;

/// By Welford's updates.
pub fn variance(x: &Tensor, axes: &[usize], correction: f64, root: bool) -> Tensor {
    reduce_rows(x, axes, false, |row| {
        let mut mean = 0.0;
        let mut squares = 0.0;
        for (earlier, &element) in row.iter().enumerate() {
            let step = element - mean;
            mean += step / (earlier + 1) as f64;
            squares += step * (element - mean);
        }
        let variance = squares / (row.len() as f64 - correction).max(0.0);
        if root { variance.sqrt() } else { variance }
    })
}
