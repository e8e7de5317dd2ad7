//! The lowering pass: every composite that is not kept becomes primitives.

use std::rc::Rc;

use super::composites;
use crate::error::{Result, error};
use crate::ir::{Graph, Keep, Node, Op, Role};
use crate::values;

/// Decomposes all composites but those that `keep` names, by their own name or by that of their source op.
pub fn decompose(graph: &Graph, keep: &[String]) -> Result<Graph> {
    let keep: Vec<String> = keep.iter().map(|name| resolve(graph, name)).collect::<Result<_>>()?;
    let kept = keep.clone();
    let keeps: Keep = Rc::new(move |op| kept.iter().any(|name| name == op.name()));
    graph.rewrite(|node, args| {
        let builder = args.builder();
        match &node.op {
            Op::Weight(weight) if weight.role != Role::Trainable => {
                Ok(Some(values![builder.constant(weight.tensor.clone())]))
            }
            Op::Call(call) if !names_of(graph, node).iter().any(|own| keep.iter().any(|name| name == own)) => {
                builder.set_keep(keeps.clone());
                builder.call_shared(call.op.clone(), args.all()).map(Some)
            }
            _ => Ok(None),
        }
    })
}

/// A call's own name, and that of the op that it was read from. An unknown op holds the second itself.
fn names_of<'a>(graph: &'a Graph, node: &'a Node) -> [&'a str; 2] {
    let unknown = if let Op::Call(call) = &node.op { call.op.source_op() } else { None };
    let source = unknown.or_else(|| graph.source(node.origin).map(|source| source.op.as_str()));
    [node.op_name(), source.unwrap_or(node.op_name())]
}

/// The name itself if the graph calls it, else our name for it. A misspelt one would keep nothing, silently.
fn resolve(graph: &Graph, name: &str) -> Result<String> {
    let calls = || graph.all_nodes().filter(|node| matches!(node.op, Op::Call(_)));
    let called = || calls().flat_map(|node| names_of(graph, node));
    if called().any(|known| known == name) {
        return Ok(name.into());
    }
    let found = super::find_any(name).ok_or_else(|| {
        if graph.sources().iter().any(|source| source.op == name) {
            return error!("{name:?} is read straight into primitives, so there is no composite to keep")
                .help("do not keep it")
                .command_help("leave it out of --keep");
        }
        let all = composites();
        let called = called().collect::<Vec<_>>();
        let known: indexmap::IndexSet<&str> = all.iter().map(|op| op.name()).chain(called).collect();
        error!("{name:?} cannot be kept: it is not a composite").suggest(name, known)
    })?;
    Ok(found.name().into())
}
