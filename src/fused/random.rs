//! The random draws, from the same stream of numbers that the `random` primitive reads.

use std::f64::consts::TAU;

use super::rows::Rows;
use super::softmax::log_probabilities;
use crate::tensor::{DType, Stream, Tensor};

pub struct Draws {
    stream: Stream,
    dtype: DType,
}

impl Draws {
    /// Numbers with the precision of `dtype`.
    pub fn new(seed: u64, stream: u32, dtype: DType) -> Self {
        Self { stream: Stream::new(seed, stream), dtype }
    }

    fn at(&self, index: usize) -> f64 {
        self.stream.uniform(index as u64, self.dtype.widened())
    }

    fn fill(dtype: DType, shape: &[usize], element: impl Fn(usize) -> f64) -> Tensor {
        Tensor::from_scalars(dtype, shape, (0..shape.iter().product()).map(element))
    }

    pub fn uniform(&self, shape: &[usize], low: f64, high: f64) -> Tensor {
        Self::fill(self.dtype, shape, |index| low + (high - low) * self.at(index))
    }

    /// The radii come first in the stream, then the angles.
    pub fn normal(&self, shape: &[usize], mean: f64, std: f64) -> Tensor {
        let count: usize = shape.iter().product();
        Self::fill(self.dtype, shape, |index| {
            mean + std * (-2.0 * (-self.at(index)).ln_1p()).sqrt() * (TAU * self.at(count + index)).cos()
        })
    }

    pub fn bernoulli(&self, p: &Tensor) -> Tensor {
        Self::fill(DType::Bool, p.shape(), |index| f64::from(self.at(index) < p.get(index).to_f64()))
    }

    pub fn dropout(&self, x: &Tensor, ratio: f64) -> Vec<Tensor> {
        let kept = |index| self.at(index) >= ratio;
        let y = |index| x.get(index).to_f64() * if kept(index) { (1.0 - ratio).recip() } else { 0.0 };
        vec![Self::fill(x.dtype(), x.shape(), y), Self::fill(DType::Bool, x.shape(), |index| f64::from(kept(index)))]
    }

    pub fn multinomial(&self, logits: &Tensor, samples: usize) -> Tensor {
        let rows: Vec<_> = Rows::new(logits, &[1]).iter().map(|row| log_probabilities(row).exp()).collect();
        Self::fill(DType::I64, &[rows.len(), samples], |index| {
            let probabilities = &rows[index / samples];
            let mut left = self.at(index);
            let class = probabilities.iter().position(|probability| {
                left -= probability;
                left < 0.0
            });
            class.unwrap_or(probabilities.len() - 1) as f64
        })
    }
}
