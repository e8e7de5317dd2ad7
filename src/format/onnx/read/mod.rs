//! The ONNX reader. It walks the nodes once, and each op's rule in [`ops`](super::ops) builds its results.
//!
//! What we cannot lower does not stop the walk: its results are marked as refused, and so is whatever reads them. If an
//! output is refused in the end, the model is surveyed, and one error lists every cause.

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
use crate::format::unread::{Cure, Refusals};
use crate::format::{Imported, ReadOptions};
use crate::ir::{Builder, Expr, Graph};

/// The ops of the standard domain that we read, by name.
pub fn supported() -> Vec<&'static str> {
    super::ops::names().chain(control::RULES.map(|(name, _)| name)).sorted().dedup().collect()
}

/// ONNX Runtime's own ops that we read, by name.
pub fn supported_of_runtime() -> Vec<&'static str> {
    super::ops::runtime_names().sorted().collect()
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
    let builder = Builder::with_room(model.graph.as_ref().map_or(0, |graph| graph.node.len()));
    let mut reader = Reader::new(model, &builder, path, options)?;
    match main_graph(&mut reader, model)? {
        Some(outputs) => builder.finish(outputs),
        None => Err(survey(model, path, options, reader.refusals)?.into_error()),
    }
}

/// Reads a refused model again, for only what its outputs need. A refused node gives results of the types that the
/// model states, so that what lies behind it is examined too.
fn survey(model: &ModelProto, path: Option<&Path>, options: &ReadOptions, mut first: Refusals) -> Result<Refusals> {
    let model = refusal::without_dead_parts(model);
    let builder = Builder::new();
    let mut reader = Reader::new(&model, &builder, path, options)?;
    reader.is_surveying = true;
    let Err(error) = main_graph(&mut reader, &model) else {
        return Ok(if reader.refusals.count() > 0 { reader.refusals } else { first });
    };
    if let Some(node) = builder.graph().source(builder.origin()) {
        first.add(&node.op, &node.name, &error.cause_within(&node.to_string()), Cure::None);
    }
    Ok(first)
}

/// The named outputs, or `None` if one is refused.
fn main_graph<'m, 'g>(reader: &mut Reader<'m, 'g>, model: &'m ModelProto) -> Result<Option<Vec<(&'m str, Expr<'g>)>>> {
    let graph = model.graph.as_ref().ok_or_else(|| error!("it is not an ONNX model: it holds no graph"))?;
    ensure!(!graph.output.is_empty(), "its graph has no outputs");
    super::metadata::read(model).into_iter().for_each(|(key, value)| reader.builder.set_metadata(key, value));
    let mut scope = Scope::with_capacity(graph.input.len() + graph.initializer.len() + graph.node.len());
    declare_inputs(reader, &mut scope, graph)?;
    let results = reader.graph(graph, scope, &Frame::main(model)?)?;
    for (output, slot) in graph.output.iter().zip(&results) {
        let cause = match slot {
            Slot::Value(_) | Slot::Refused => continue,
            Slot::Narrow(_, format) => format!("the dtype {}", format.name()),
            Slot::Sequence(_) | Slot::Absent => types::NO_TENSOR.into(),
        };
        reader.refusals.add("output", &output.name, &cause, Cure::None);
    }
    Ok(graph.output.iter().zip(results).map(|(output, slot)| Some((&output.name[..], slot.value()?))).collect())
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
            reader.refusals.add("input", name, &what, Cure::None);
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
