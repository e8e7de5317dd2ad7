//! Softmaxes, extremes and running totals along axes.

pub mod mean;
pub mod order;
pub mod ranks;
pub mod softmax;
pub mod variance;
