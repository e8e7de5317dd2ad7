//! The composites' reference kernels: plain loops over tensors that accumulate in f64.
//!
//! They know nothing of graphs and share no code with the decompositions, which is what makes comparing them worthwhile.

pub mod activation;
pub mod crop;
pub mod cross;
pub mod loss;
pub mod norm;
pub mod random;
mod rows;
pub mod softmax;
