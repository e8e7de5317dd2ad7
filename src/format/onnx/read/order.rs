//! An order of the nodes in which what each reads is ready.

use itertools::Itertools;
use petgraph::algo::{kosaraju_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use crate::error::{Result, error};
use crate::format::onnx::proto::NodeProto;
use crate::format::onnx::subgraphs::reads;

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
