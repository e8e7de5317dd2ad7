//! An ONNX node that we cannot lower, carried from the reader to the writer.

use crate::composite;
use crate::error::{Result, ensure, error};
use crate::ir::{Args, Composite, Type, Values};
use crate::shape::Shape;
use crate::tensor::DType;

composite! {
    /// An ONNX op that was kept and is not known: it can only be written back. `node` is its encoded `NodeProto` in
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

impl Composite for Foreign {
    fn infer(&self, _: Args) -> Result<Vec<Type>> {
        ensure!(self.dtypes.len() == self.shapes.len(), "it needs a dtype and a shape for each result");
        Ok(self.dtypes.iter().zip(&self.shapes).map(|(&dtype, &shape)| Type { dtype, shape }).collect())
    }

    fn decompose<'g>(&self, _: Args<'_, 'g>) -> Result<Values<'g>> {
        Err(error!("{:?} is an op that we do not know, so it cannot be lowered, run or differentiated", self.op)
            .help("it can only be kept with --keep, and written to .onnx"))
    }

    fn introduces_sizes(&self) -> bool {
        true
    }

    fn samples(&self) -> &[&str] {
        &[]
    }
}
