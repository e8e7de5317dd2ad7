//! The graphs within a node: their nodes, and the names that they take from around it.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::proto::{GraphProto, NodeProto};

pub fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().flat_map(|attribute| attribute.g.as_deref().into_iter().chain(&attribute.graphs))
}

/// The nodes of a node's subgraphs, at every depth.
fn nested(node: &NodeProto) -> Vec<&NodeProto> {
    let mut found = subgraphs(node).flat_map(|graph| &graph.node).collect_vec();
    for next in 0.. {
        let Some(&inner) = found.get(next) else { break };
        found.extend(subgraphs(inner).flat_map(|graph| &graph.node));
    }
    found
}

/// The names that a node's subgraphs take from around it. The decoder bounds how deep this recurses.
pub fn captures(node: &NodeProto) -> Vec<&str> {
    let mut captured = Vec::new();
    for graph in subgraphs(node) {
        let own: FxHashSet<&str> = graph.defined_names().chain([""]).collect();
        let read = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| &output.name[..]));
        captured.extend(read.filter(|name| !own.contains(name)));
    }
    if captured.len() > 1 { captured.into_iter().unique().collect() } else { captured }
}

/// A node's inputs, then its captures.
pub fn reads(node: &NodeProto) -> impl Iterator<Item = &str> {
    node.input.iter().map(String::as_str).chain(captures(node))
}

/// These nodes, each followed by those of its subgraphs.
pub fn with_nested(nodes: &[NodeProto]) -> impl Iterator<Item = &NodeProto> {
    nodes.iter().flat_map(|node| [node].into_iter().chain(nested(node)))
}

/// Makes a node's subgraphs fit another graph: what they capture gets its new name, and their own names get a prefix.
pub fn rename_within(node: &mut NodeProto, captured: &FxHashMap<&str, String>, prefix: &str) {
    let graphs = node
        .attribute
        .iter_mut()
        .flat_map(|attribute| attribute.g.as_deref_mut().into_iter().chain(&mut attribute.graphs));
    for GraphProto { node: nodes, initializer, input, output, value_info, sparse_initializer, .. } in graphs {
        nodes.iter_mut().for_each(|inner| rename_within(inner, captured, prefix));
        let stored =
            initializer.iter_mut().chain(sparse_initializer.iter_mut().filter_map(|sparse| sparse.values.as_mut()));
        let typed = input.iter_mut().chain(output).chain(value_info).map(|info| &mut info.name);
        let wired = nodes.iter_mut().flat_map(|inner| inner.input.iter_mut().chain(&mut inner.output));
        for name in stored.map(|tensor| &mut tensor.name).chain(typed).chain(wired).filter(|name| !name.is_empty()) {
            *name = captured.get(&name[..]).cloned().unwrap_or_else(|| format!("{prefix}{name}"));
        }
    }
}
