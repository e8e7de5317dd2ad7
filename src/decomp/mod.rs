//! The composites, in a folder for each family. The files beside the folders register and lower them.

pub mod activation;
pub mod gradient;
pub mod image;
pub mod indexing;
pub mod linalg;
pub mod loss;
pub mod math;
pub mod norm;
pub mod quantization;
pub mod random;
pub mod reduction;
pub mod sequence;

mod operands;
mod pass;
mod registry;

use operands::{Fused, by_name, given, sorted_axes};
pub use pass::{Kernels, decompose, decompose_for, is_called};
pub use registry::{composites, find, find_any, register, register_function};
