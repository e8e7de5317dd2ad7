//! Softmaxes, extremes and running totals along axes.

pub mod order;
pub mod softmax;
