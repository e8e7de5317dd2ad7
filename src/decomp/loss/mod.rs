//! The losses: those that pick a class, and those that compare element with element.

mod classes;
mod pointwise;
mod smoothing;

pub use classes::{CrossEntropy, CrossEntropyWithSoftmax, NllLoss};
pub use pointwise::{BceLoss, HuberLoss, KlDivLoss, LogLoss, SigmoidCrossEntropy};
pub use smoothing::LabelSmooth;

use crate::fused::loss::Losses;
use crate::ir::{Expr, keywords};
use crate::tensor::Tensor;

keywords! {
    /// What becomes of the loss at each position.
    pub enum Reduction { None = "each", Sum = "sum", Mean = "mean" }
}

impl Reduction {
    fn apply(self, losses: Expr) -> Expr {
        match self {
            Self::None => losses,
            Self::Sum => losses.sum(&losses.axes()),
            Self::Mean => losses.mean(&losses.axes()),
        }
    }

    fn fused(self, terms: Losses) -> Tensor {
        match self {
            Self::None => terms.each(),
            Self::Sum => terms.sum(),
            Self::Mean => terms.mean(),
        }
    }
}
