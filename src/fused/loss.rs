//! The losses. Each kernel gives the terms in f64, so that a sum or a mean of them is rounded only once.

use ndarray::Array1;

use super::activation::softplus;
use super::rows::{Rows, reduced_shape};
use super::softmax::log_probabilities;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

/// The loss at each position, and what their mean divides by.
pub struct Losses {
    values: Vec<f64>,
    weight: f64,
    dtype: DType,
    shape: Vec<usize>,
}

impl Losses {
    /// `term(x, target)` at each position.
    pub fn pairwise(x: &Tensor, target: &Tensor, term: impl Fn(f64, f64) -> f64) -> Self {
        let values = x.scalars().zip(target.scalars()).map(|(x, target)| term(x.to_f64(), target.to_f64())).collect();
        Self { values, weight: x.numel() as f64, dtype: x.dtype(), shape: x.shape().to_vec() }
    }

    pub fn each(self) -> Tensor {
        Tensor::from_scalars(self.dtype, &self.shape, self.values)
    }

    pub fn sum(self) -> Tensor {
        self.sum_over(1.0)
    }

    pub fn mean(self) -> Tensor {
        self.sum_over(self.weight)
    }

    fn sum_over(&self, divisor: f64) -> Tensor {
        Tensor::from_scalars(self.dtype, &[], [self.values.iter().sum::<f64>() / divisor])
    }
}

/// What the scores along the class axis are.
#[derive(Clone, Copy)]
pub enum Predictions {
    Logits,
    Probabilities,
    LogProbabilities,
}

impl Predictions {
    fn logs(self, rows: &Rows) -> impl Iterator<Item = Array1<f64>> {
        rows.iter().map(move |row| match self {
            Self::Logits => log_probabilities(row),
            Self::Probabilities => row.ln(),
            Self::LogProbabilities => row.to_owned(),
        })
    }

    /// `-weights[label] log p[label]`, in the labels' shape.
    pub fn hard_loss(
        self,
        x: &Tensor,
        axis: usize,
        labels: &Tensor,
        weights: Option<&Tensor>,
        ignored: Option<i64>,
    ) -> Result<Losses> {
        let mut terms = Losses { values: Vec::new(), weight: 0.0, dtype: x.dtype(), shape: labels.shape().to_vec() };
        for (logs, label) in self.logs(&Rows::new(x, &[axis])).zip(labels.to_vec::<i64>()) {
            if Some(label) == ignored {
                terms.values.push(0.0);
                continue;
            }
            ensure!(
                (0..logs.len() as i64).contains(&label),
                "label {label} is out of range for {} classes",
                logs.len()
            );
            let weight = weights.map_or(1.0, |weights| weights.get(label as usize).to_f64());
            terms.values.push(-weight * logs[label as usize]);
            terms.weight += weight;
        }
        Ok(terms)
    }

    /// `-Σ label log p`, where a label of 0 adds nothing even if `p` is 0.
    pub fn soft_loss(self, x: &Tensor, axis: usize, labels: &Tensor) -> Tensor {
        let rows = Rows::new(x, &[axis]);
        let labels = Rows::new(labels, &[axis]);
        let losses = self.logs(&rows).zip(labels.iter()).map(|(logs, labels)| {
            labels.iter().zip(logs).filter(|(label, _)| **label != 0.0).map(|(label, log)| -label * log).sum::<f64>()
        });
        Tensor::from_scalars(x.dtype(), &reduced_shape(x, &[axis], true), losses)
    }
}

pub fn binary_cross_entropy(p: f64, label: f64) -> f64 {
    let floored = |log: f64| log.clamp(-100.0, f64::INFINITY);
    -label * floored(p.ln()) - (1.0 - label) * floored((-p).ln_1p())
}

pub fn log_loss(p: f64, label: f64, epsilon: f64) -> f64 {
    -label * (p + epsilon).ln() - (1.0 - label) * (1.0 - p + epsilon).ln()
}

pub fn huber(x: f64, label: f64, delta: f64) -> f64 {
    let distance = (label - x).abs();
    if distance <= delta { distance * distance / 2.0 } else { delta * (distance - delta / 2.0) }
}

pub fn kl_divergence(x: f64, target: f64, log_target: bool) -> f64 {
    match log_target {
        true => target.exp() * (target - x),
        false if target <= 0.0 => 0.0,
        false => target * (target.ln() - x),
    }
}

pub fn sigmoid_cross_entropy(
    x: &Tensor,
    labels: &Tensor,
    weights: Option<&Tensor>,
    ignored: i64,
    normalize: bool,
) -> Tensor {
    let labels = labels.to_vec::<f64>();
    let counts = |label: f64| label != ignored as f64;
    let divisor = if normalize { labels.iter().filter(|&&label| counts(label)).count().max(1) as f64 } else { 1.0 };
    let losses = x.to_vec::<f64>().into_iter().zip(&labels).enumerate().map(|(index, (x, &label))| {
        let weight = weights.map_or(1.0, |weights| weights.get(index).to_f64());
        let loss = (1.0 - label) * softplus(x) + (weight - 1.0 + label) * softplus(-x);
        if counts(label) { loss / divisor } else { 0.0 }
    });
    Tensor::from_scalars(x.dtype(), x.shape(), losses)
}
