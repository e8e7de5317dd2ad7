//! All that an ONNX file holds, before it has names and bytes.

use rustc_hash::FxHashMap;

use super::net::{Entries, Handle};
use crate::format::onnx::proto::{FunctionProto, NodeProto};
use crate::ir::Graph;

pub struct Model<'a> {
    /// It has the signature, the source nodes and the metadata.
    pub graph: &'a Graph,
    pub tensors: Entries,
    /// One for each output of the graph.
    pub outputs: Vec<Handle>,
    pub kept: Vec<Kept>,
    /// What the nodes that check sizes are called, since a runtime's error names the node that failed.
    pub labels: FxHashMap<usize, String>,
    pub opset: i64,
}

/// The op of a kept composite.
pub struct Kept {
    /// Its inputs and outputs are named when it is written.
    pub node: NodeProto,
    /// The model's own functions that it calls.
    pub functions: Vec<FunctionProto>,
    /// Of its domain.
    pub opset: i64,
    /// The names by which its subgraphs know its last operands.
    pub captures: Vec<String>,
}
