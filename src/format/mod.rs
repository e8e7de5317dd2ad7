//! Reading and writing programs and tensors. A reader names ops, and their formulas are in `decomp`.

pub mod aten;
mod calls;
pub mod file;
mod flow;
mod gguf;
pub mod mistaken;
pub mod onnx;
mod origin;
pub mod paddle;
pub mod picture;
pub mod stablehlo;
mod target;
pub mod tensors;
pub mod text;
mod unread;

use std::sync::Arc;
use std::time::Duration;

use crate::ir::{Composite, Graph, Sizes};

/// What a reader must know before it starts.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// Sizes and values of the inputs to fix.
    pub sizes: Sizes,
    /// Ops to leave whole. An op that we do not know can be read only if it is listed here.
    pub keep: Vec<String>,
}

/// A program as it was read.
pub struct Imported {
    pub graph: Graph,
    /// The part of the time that went into decoding protobuf or JSON.
    pub decoding: Duration,
}

/// The composite that a file calls by this name: one of the registry, or a kept ONNX op.
pub fn find_composite(name: &str) -> Option<Arc<dyn Composite>> {
    let foreign = || Some(Arc::new(onnx::foreign::Foreign::default()) as Arc<dyn Composite>);
    crate::decomp::find(name).or_else(|| foreign().filter(|foreign| foreign.name() == name))
}
