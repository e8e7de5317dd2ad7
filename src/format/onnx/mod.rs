//! ONNX, in and out.

pub mod proto;
mod write;

pub use write::write;
