//! ONNX, in and out.

mod kept;
mod metadata;
pub mod proto;
mod read;
mod write;

pub use read::{read, supported};
pub use write::write;

/// The newest opset whose ops we know.
const NEWEST_OPSET: i64 = 29;

/// Whether a domain is that of ONNX's own ops.
fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}
