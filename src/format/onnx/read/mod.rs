//! The ONNX reader. It walks the nodes once, and each op's rule in [`ops`](super::ops) builds its results.
//!
//! What we cannot lower does not stop the walk: its results are marked as refused, and so is whatever reads them. If an
//! output is refused in the end, one error lists every cause.

mod control;
mod flex;
mod functions;
mod opsets;
mod order;
mod refusal;
mod scope;
mod types;
mod unknown;
mod walk;
mod weights;

use std::path::Path;
use std::time::Instant;

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;

use self::scope::{Frame, Scope};
use self::types::{stated_type, unsupported_type};
use self::walk::Reader;
use super::proto::{GraphProto, ModelProto};
use crate::error::{Result, ensure, error};
use crate::format::flow::Slot;
use crate::format::unread::Cure;
use crate::format::{Imported, ReadOptions};
use crate::ir::{Builder, Graph};

/// The ops of the standard domain that we read, by name.
pub fn supported() -> Vec<&'static str> {
    super::ops::names().chain(control::RULES.map(|(name, _)| name)).sorted().dedup().collect()
}

/// Reads a model. Its external data is looked for beside its `path`, and nowhere else.
pub fn read(bytes: Bytes, path: Option<&Path>, options: &ReadOptions) -> Result<Imported> {
    let start = Instant::now();
    let model = ModelProto::decode(bytes).map_err(|cause| {
        // The cause names every message on the way down, which may be a long list.
        match cause.to_string().rsplit(": ").next().unwrap_or_default() {
            "recursion limit reached" => error!("its subgraphs nest deeper than the limit of 100 messages"),
            cause => error!("it is not a whole ONNX model: {cause}")
                .help("it may be cut short or damaged: download or export it again"),
        }
    })?;
    let mut decoding = start.elapsed();
    let graph = translate(&model, path, options)?;
    // Freeing the messages is the other half of decoding them.
    let start = Instant::now();
    drop(model);
    decoding += start.elapsed();
    Ok(Imported { graph, decoding })
}

fn translate(model: &ModelProto, path: Option<&Path>, options: &ReadOptions) -> Result<Graph> {
    let graph = model.graph.as_ref().ok_or_else(|| error!("it is not an ONNX model: it holds no graph"))?;
    ensure!(!graph.output.is_empty(), "its graph has no outputs");
    let builder = Builder::new();
    super::metadata::read(model).into_iter().for_each(|(key, value)| builder.set_metadata(key, value));
    let mut reader = Reader::new(model, &builder, path, options)?;
    let mut scope = Scope::with_capacity(graph.input.len() + graph.initializer.len() + graph.node.len());
    declare_inputs(&mut reader, &mut scope, graph)?;
    let results = reader.graph(graph, scope, &Frame::main(model)?)?;
    for (output, slot) in graph.output.iter().zip(&results) {
        if let Slot::Sequence(_) | Slot::Absent = slot {
            reader.refusals.add("output", &output.name, types::NO_TENSOR, Cure::None);
        }
    }
    let outputs = graph.output.iter().zip(results).map(|(output, slot)| Some((&output.name, slot.value()?)));
    match outputs.collect::<Option<Vec<_>>>() {
        Some(outputs) => builder.finish(outputs),
        None => Err(reader.refusals.into_error()),
    }
}

fn declare_inputs<'m, 'g>(
    reader: &mut Reader<'m, 'g>,
    scope: &mut Scope<'_, 'm, 'g>,
    graph: &'m GraphProto,
) -> Result<()> {
    let mut declared = Vec::new();
    for input in graph.given_inputs() {
        let name = &input.name[..];
        if let Some(what) = unsupported_type(input) {
            reader.refusals.add("input", name, what, Cure::None);
            scope.define(name, Slot::Refused)?;
            continue;
        }
        let ty = stated_type(input, reader.options.sizes.rank_of(name))
            .map_err(|error| error.at(format_args!("input {name:?}")))?;
        let ty = ty.ok_or_else(|| {
            let unranked = error!("the model does not state the shape of input {name:?}").needing(vec![name.into()]);
            unranked
                .help("give its shape when you load the model")
                .command_help(format_args!("give it with --shape {}=N,N,..", name.escape_debug()))
        })?;
        declared.push((name, ty));
    }
    reader.bindings = reader.options.sizes.resolve(&declared)?;
    for (name, ty) in declared {
        let input = reader.options.sizes.declare(reader.builder, name, ty, &reader.bindings)?;
        scope.define(name, Slot::Value(input))?;
    }
    reader.builder.status()
}
