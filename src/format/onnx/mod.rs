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
pub use read::{read, supported, supported_of_runtime};
pub use versions::op_types;
pub use write::write;

/// The newest opset whose ops we know.
pub const NEWEST_OPSET: i64 = 29;

/// The `doc_string` of a `Max` or a `Min` that stands for a `select`, and has its gradient.
const FIRST_WINS: &str = "the first operand wins a tie";

/// Whether a domain is that of ONNX's own ops.
fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}
