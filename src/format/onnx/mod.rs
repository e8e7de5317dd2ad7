//! ONNX, in and out.

pub mod foreign;
mod kept;
mod metadata;
mod ops;
pub mod proto;
mod read;
mod subgraphs;
mod tensors;
mod versions;
mod write;

pub use kept::KeptBy;
pub use read::{read, supported};
pub use versions::op_types;
pub use write::write;

/// The newest opset whose ops we know.
pub const NEWEST_OPSET: i64 = 29;

/// Whether a domain is that of ONNX's own ops.
fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}
