//! ONNX, in and out.

pub mod proto;
