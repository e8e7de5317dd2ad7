//! Reads PyTorch's graphs of ATen ops: from a `.pt2` file, or as the same JSON from Python.
//!
//! The file gives the type of every value. That settles type promotion, and checks each rule.

mod archive;
mod control;
mod formula;
mod memory;
mod ops;
mod schema;
mod signature;
mod site;
mod symbols;
mod value;
mod walk;

use std::time::Instant;

use bytes::Bytes;

use self::archive::{Archive, State};
use self::schema::Exported;
use self::walk::Reader;
use super::unread::{Cure, Refusals};
use super::{Imported, ReadOptions};
use crate::error::Result;
use crate::ir::Builder;
use crate::tensor::Tensors;

/// Reads the bytes of a `.pt2` file.
pub fn read(bytes: Bytes, options: &ReadOptions) -> Result<Imported> {
    let mut archive = Archive::open(bytes)?;
    import(&archive.program()?, &archive.state()?, options)
}

/// Reads the JSON that such a file holds, with its weights, buffers and constants by name.
pub fn read_json(json: &[u8], tensors: &Tensors, options: &ReadOptions) -> Result<Imported> {
    let state = tensors.iter().map(|(name, tensor)| (name.clone(), (name.clone(), tensor.clone()))).collect();
    import(json, &state, options)
}

/// Whether there is a rule for a target of PyTorch's, such as `torch.ops.aten.add.Tensor`. It may still refuse a node.
pub fn reads_aten_op(target: &str) -> bool {
    ops::find(target).is_some()
}

fn import(json: &[u8], state: &State, options: &ReadOptions) -> Result<Imported> {
    let start = Instant::now();
    let exported = Exported::decode(json)?;
    let decoding = start.elapsed();
    refuse_unknown_ops(&exported)?;
    let builder = Builder::new();
    exported.graph_module.metadata.iter().for_each(|(key, value)| builder.set_metadata(key, value));
    let mut reader = Reader {
        builder: &builder,
        keep: &options.keep,
        memory: Default::default(),
        symbols: Default::default(),
        records_gradients: true,
        nodes_read: 0,
    };
    let outputs = reader.program(&exported, state, &options.sizes)?;
    Ok(Imported { graph: builder.finish(outputs)?, decoding })
}

fn refuse_unknown_ops(exported: &Exported) -> Result<()> {
    const ADVICE: &str = "read the model with unfuse.from_torch in Python, where PyTorch decomposes rare ops";
    let mut refusals = Refusals::default();
    for node in exported.graph_module.graph.all_nodes().into_iter().filter(|node| !reads_aten_op(&node.target)) {
        refusals.add(ops::label(&node.target), node.label(), "an op that we do not know", Cure::Edit(ADVICE));
    }
    if refusals.count() > 0 { Err(refusals.into_error()) } else { Ok(()) }
}
