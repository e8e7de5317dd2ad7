//! The composites, one file to an op or a small family, and the pass that lowers them.

pub mod activation;
pub mod attention;
pub mod conv;
pub mod crop;
pub mod cross;
pub mod det;
pub mod einsum;
pub mod elementary;
pub mod foreign;
pub mod fourier;
pub mod index;
pub mod layout;
pub mod linear_attention;
pub mod loss;
pub mod matmul;
pub mod norm;
mod operands;
pub mod order;
pub mod packed;
mod pass;
pub mod pool;
pub mod quantize;
pub mod random;
pub mod recurrent;
pub mod region;
mod registry;
pub mod resize;
pub mod sample;
pub mod softmax;
mod stop_gradient;
pub mod window;

use operands::{Fused, given, sorted_axes};
pub use pass::decompose;
pub use registry::{composites, find, find_any, register};
pub use stop_gradient::StopGradient;
