//! An ONNX node that we cannot lower, carried from the reader to the writer.

use prost::Message;

use super::proto::{FunctionProto, NodeProto};
use crate::composite;
use crate::error::{Result, ensure, error};
use crate::ir::{Args, Composite, Type, Values};
use crate::shape::Shape;
use crate::tensor::DType;

composite! {
    /// An ONNX op that was kept and is no composite: it can only be written back. `node` is its encoded `NodeProto` in
    /// hexadecimal. The operands after that node's own inputs are the values that its subgraphs read, named in `captures`.
    /// `functions` are the encoded `FunctionProto`s of the model's own functions that it calls.
    pub struct Foreign: "onnx_op"("operands?...") {
        op: String = String::new(),
        version: i64 = 1,
        dtypes: Vec<DType> = Vec::new(),
        shapes: Vec<Shape> = Vec::new(),
        captures: Vec<String> = Vec::new(),
        node: String = String::new(),
        functions: Vec<String> = Vec::new(),
    }
}

impl Foreign {
    pub fn decode(&self) -> Result<(NodeProto, Vec<FunctionProto>)> {
        let node: NodeProto = from_hex(&self.node).ok_or_else(|| error!("its node is damaged"))?;
        let functions: Option<_> = self.functions.iter().map(|function| from_hex(function)).collect();
        let results = node.output.iter().filter(|name| !name.is_empty()).count();
        ensure!(results == self.dtypes.len(), "its node has {results} results, and {} are typed", self.dtypes.len());
        Ok((node, functions.ok_or_else(|| error!("one of its functions is damaged"))?))
    }
}

impl Composite for Foreign {
    fn infer(&self, _: Args) -> Result<Vec<Type>> {
        ensure!(self.dtypes.len() == self.shapes.len(), "it needs a dtype and a shape for each result");
        Ok(self.dtypes.iter().zip(&self.shapes).map(|(&dtype, &shape)| Type { dtype, shape }).collect())
    }

    fn decompose<'g>(&self, _: Args<'_, 'g>) -> Result<Values<'g>> {
        Err(error!("{:?} is kept as the model has it, so it cannot be lowered, run or differentiated", self.op)
            .help("it can only be kept, and written to .onnx")
            .command_help("it can only be kept with --keep, and written to .onnx"))
    }

    fn source_op(&self) -> Option<&str> {
        Some(&self.op)
    }

    fn introduces_sizes(&self) -> bool {
        true
    }

    fn samples(&self) -> &[&str] {
        &[]
    }
}

/// A node or a function in the form that [`Foreign`] holds.
pub fn to_hex(message: &impl Message) -> String {
    message.encode_to_vec().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex<M: Message + Default>(text: &str) -> Option<M> {
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let bytes: Vec<u8> = text.as_bytes().chunks(2).map(byte).collect::<Option<_>>()?;
    M::decode(&bytes[..]).ok()
}
