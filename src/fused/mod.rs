//! The composites' reference kernels: plain loops over tensors that accumulate in f64.
//!
//! They know nothing of graphs. They share the attributes with the rules, but no formula and no window geometry, which is
//! what makes comparing them worthwhile.

pub mod activation;
pub mod attention;
mod broadcast;
pub mod conv;
pub mod crop;
pub mod cross;
pub mod einsum;
pub mod elementwise;
pub mod fourier;
pub mod indexing;
pub mod loss;
pub mod matmul;
pub mod narrow;
pub mod norm;
pub mod optimizer;
pub mod order;
pub mod pool;
pub mod products;
pub mod quantize;
pub mod random;
pub mod recurrent;
pub mod resize;
mod rows;
pub mod sample;
pub mod selection;
pub mod softmax;
pub mod special;
pub mod statistics;
pub mod suppression;
pub mod window;
pub mod yolo;
