//! The composites, one file to an op or a small family, and the pass that lowers them.

mod pass;
mod registry;
mod stop_gradient;

pub use pass::decompose;
pub use registry::{composites, find, register};
pub use stop_gradient::StopGradient;
