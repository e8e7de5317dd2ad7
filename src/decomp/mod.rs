//! The composites, one file to an op or a small family, and the pass that lowers them.

pub mod activation;
pub mod crop;
pub mod cross;
pub mod loss;
pub mod norm;
mod operands;
mod pass;
pub mod random;
mod registry;
pub mod softmax;
mod stop_gradient;

use operands::{Fused, given, sorted_axes};
pub use pass::decompose;
pub use registry::{composites, find, register};
pub use stop_gradient::StopGradient;
