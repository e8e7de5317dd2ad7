//! A model's own functions. Before any is expanded, it is shown that none calls itself and that the expansion is small.

use indexmap::IndexSet;
use itertools::Itertools;
use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use super::order;
use crate::error::{Result, ensure, error};
use crate::format::onnx::proto::{FunctionProto, ModelProto, NodeProto};
use crate::format::onnx::subgraphs::with_nested;

/// The most nodes that expanding the calls may add.
const MAX_EXPANDED: usize = 1 << 20;

pub struct Functions<'m> {
    all: &'m [FunctionProto],
    /// By domain, name and overload.
    positions: FxHashMap<[&'m str; 3], usize>,
}

/// Whether a function declares an attribute, or at least refers to it.
pub fn takes(function: &FunctionProto, attribute: &str) -> bool {
    let declared = function.attribute.iter().chain(function.attribute_proto.iter().map(|default| &default.name));
    let used = with_nested(&function.node).flat_map(|node| &node.attribute).map(|used| &used.ref_attr_name);
    declared.chain(used).any(|name| name == attribute)
}

impl<'m> Functions<'m> {
    pub fn new(model: &'m ModelProto) -> Result<Self> {
        let key = |function: &'m FunctionProto| [&function.domain[..], &function.name, &function.overload];
        let functions = Self { all: &model.functions, positions: model.functions.iter().map(key).zip(0..).collect() };
        if let Some(graph) = model.graph.as_ref().filter(|_| !model.functions.is_empty()) {
            functions.check_expansion(&graph.node)?;
        }
        Ok(functions)
    }

    pub fn find(&self, node: &'m NodeProto) -> Option<&'m FunctionProto> {
        self.position(node).map(|position| &self.all[position])
    }

    /// The functions that a node calls, itself or in its subgraphs, and those that they call.
    pub fn called_by(&self, node: &'m NodeProto) -> Vec<&'m FunctionProto> {
        let mut called = IndexSet::new();
        let mut pending = vec![std::slice::from_ref(node)];
        while let Some(nodes) = pending.pop() {
            let new = with_nested(nodes).filter_map(|node| self.position(node)).filter(|&callee| called.insert(callee));
            pending.extend(new.map(|callee| &self.all[callee].node[..]));
        }
        called.into_iter().rev().map(|position| &self.all[position]).collect()
    }

    fn position(&self, node: &'m NodeProto) -> Option<usize> {
        self.positions.get(&[&node.domain[..], &node.op_type, &node.overload]).copied()
    }

    fn check_expansion(&self, main: &'m [NodeProto]) -> Result<()> {
        let mut calls = DiGraph::<&FunctionProto, ()>::new();
        self.all.iter().for_each(|function| _ = calls.add_node(function));
        for caller in calls.node_indices() {
            for callee in with_nested(&calls[caller].node).filter_map(|node| self.position(node)) {
                calls.add_edge(NodeIndex::new(callee), caller, ());
            }
        }
        let callees_first = toposort(&calls, None).map_err(|_| {
            let names = order::cycle(&calls).into_iter().map(|index| format!("{:?}", calls[index].name));
            error!("its functions are recursive, through {}", names.format(", "))
        })?;
        let mut sizes = vec![0usize; self.all.len()];
        let added = |nodes: &'m [NodeProto], sizes: &[usize]| {
            with_nested(nodes)
                .filter_map(|node| self.position(node))
                .map(|callee| sizes[callee])
                .fold(0, usize::saturating_add)
        };
        for index in callees_first {
            let body = &calls[index].node;
            sizes[index.index()] = added(body, &sizes).saturating_add(with_nested(body).count());
        }
        ensure!(added(main, &sizes) <= MAX_EXPANDED, "its functions expand to over the limit of {MAX_EXPANDED} nodes");
        Ok(())
    }
}
