//! Why an ONNX node is refused, and what would get it through.

use rustc_hash::{FxHashMap, FxHashSet};

use super::types::unsupported_type;
use crate::format::onnx::is_standard;
use crate::format::onnx::proto::{GraphProto, ModelProto};
use crate::format::onnx::subgraphs::reads;
use crate::format::onnx::tensors::foreign_type;
use crate::format::unread::Cure;

/// For what is not a node of its opset as we know it.
pub const CONVERT: Cure =
    Cure::Edit("export the model again, or change its opset with onnx.version_converter and not by hand");

/// For a node that could be kept, if the types of its results were known.
pub const STATE_TYPES: Cure =
    Cure::Edit("an op can be kept only if the graph's value_info states the dtype and rank of its results: add them");

/// Why an op has no rule, and what would get it through.
pub fn why_not(domain: &str, op: &str) -> (String, Cure) {
    let (what, cure) = match op {
        _ if !is_standard(domain) => return (format!("an op of the domain {domain:?}"), Cure::Keep),
        "RegexFullMatch" => ("strings", Cure::None),
        _ if op.starts_with("String") => ("strings", Cure::None),
        _ => ("an op that we do not know", Cure::Keep),
    };
    (what.into(), cure)
}

/// The model without what no output needs and a reader might refuse.
pub fn without_dead_parts(model: &ModelProto) -> ModelProto {
    let mut model = model.clone();
    if let Some(graph) = &mut model.graph {
        let needed = prune(graph);
        graph.input.retain(|input| needed.contains(&input.name) || unsupported_type(input).is_none());
    }
    model
}

/// Gives the names that are needed. The decoder bounds how deep this recurses.
fn prune(graph: &mut GraphProto) -> FxHashSet<String> {
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    attributes.filter_map(|attribute| attribute.g.as_deref_mut()).for_each(|inner| _ = prune(inner));

    let results = graph.node.iter().flat_map(|node| node.output.iter().map(move |name| (&name[..], node)));
    let producers: FxHashMap<_, _> = results.collect();
    let mut needed = FxHashSet::default();
    let mut pending: Vec<&str> = graph.output.iter().map(|output| &output.name[..]).collect();
    while let Some(name) = pending.pop() {
        if !name.is_empty() && needed.insert(name.to_owned()) {
            pending.extend(producers.get(name).into_iter().flat_map(|node| reads(node)));
        }
    }
    graph.node.retain(|node| node.output.iter().any(|name| needed.contains(name)));
    graph.initializer.retain(|own| needed.contains(&own.name) || foreign_type(own.data_type.into()).is_none());
    needed
}
