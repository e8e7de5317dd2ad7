//! What each node reads, and an order in which that is ready.

use itertools::Itertools;
use petgraph::algo::{kosaraju_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Result, error};
use crate::format::onnx::proto::{GraphProto, NodeProto};

fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().flat_map(|attribute| attribute.g.as_deref().into_iter().chain(&attribute.graphs))
}

/// The nodes of a node's subgraphs, at every depth.
pub fn nested(node: &NodeProto) -> Vec<&NodeProto> {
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

/// The nodes, each after those that it reads.
pub fn sorted(nodes: &[NodeProto]) -> Result<Vec<&NodeProto>> {
    let mut graph = DiGraph::<&NodeProto, ()>::new();
    let mut producers: FxHashMap<&str, NodeIndex> = FxHashMap::default();
    for node in nodes {
        let index = graph.add_node(node);
        producers.extend(node.output.iter().filter(|name| !name.is_empty()).map(|name| (&name[..], index)));
    }
    for index in graph.node_indices() {
        for &producer in reads(graph[index]).filter_map(|name| producers.get(name)) {
            graph.add_edge(producer, index, ());
        }
    }
    let order = toposort(&graph, None).map_err(|_| {
        let named = |node: &NodeProto| if node.name.is_empty() { node.output.join(",") } else { node.name.clone() };
        let names = cycle(&graph).into_iter().map(|index| format!("{:?}", named(graph[index])));
        error!("its nodes form a cycle through {}", names.format(", "))
    })?;
    Ok(order.into_iter().map(|index| graph[index]).collect())
}

/// The first few nodes of one cycle.
pub fn cycle<N>(graph: &DiGraph<N, ()>) -> Vec<NodeIndex> {
    let cyclic = |group: &Vec<NodeIndex>| group.len() > 1 || graph.contains_edge(group[0], group[0]);
    kosaraju_scc(graph).into_iter().find(cyclic).unwrap_or_default().into_iter().sorted().take(5).collect()
}
