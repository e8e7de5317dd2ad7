//! Some nodes of a graph, as a region.

use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Graph, Node, Op, Origin, Prim, Value};
use crate::shape::{Guard, Symbol};
use crate::tensor::Tensor;

/// A constant of at most this many elements is copied into a region that reads it.
const MAX_COPIED: usize = 32;

/// What goes into a region, as values of the graph that it is taken from.
#[derive(Clone, Default)]
pub struct Excerpt {
    pub inputs: IndexSet<Value, FxBuildHasher>,
    /// In any order. A node's further results are among them.
    pub nodes: IndexSet<Value, FxBuildHasher>,
    pub outputs: Vec<Value>,
    pub guards: Vec<(Guard, Origin)>,
    pub varying: Vec<&'static Symbol>,
}

impl Excerpt {
    /// Makes a further input of each outer value that is read, or copies its node if `is_copied` says so.
    pub fn capture(&mut self, graph: &Graph, is_copied: impl Fn(Value) -> bool) {
        let operands = self.nodes.iter().flat_map(|&node| &graph[node].args);
        let mut pending: Vec<Value> = operands.chain(&self.outputs).rev().copied().collect();
        while let Some(value) = pending.pop() {
            if self.inputs.contains(&value) || self.nodes.contains(&value) {
                continue;
            }
            if is_copied(value) {
                self.nodes.insert(value);
                pending.extend(&graph[value].args);
            } else {
                self.inputs.insert(value);
            }
        }
    }

    /// The region, once everything that it reads is among its inputs and nodes. It is not pruned.
    pub fn to_graph(&self, graph: &Graph) -> Graph {
        let mut inner: Vec<Value> = self.nodes.iter().copied().collect();
        inner.sort_unstable();
        let images: FxHashMap<Value, Value> = self.inputs.iter().chain(&inner).copied().zip((0..).map(Value)).collect();
        let input = |&value: &Value| {
            let Node { ty, origin, .. } = graph[value];
            Node { op: Op::Input, args: Default::default(), ty, origin }
        };
        let copy = |&value: &Value| {
            let mut node = graph[value].clone();
            node.args.iter_mut().for_each(|arg| *arg = images[arg]);
            node
        };
        Graph {
            nodes: self.inputs.iter().map(input).chain(inner.iter().map(copy)).collect(),
            inputs: self.inputs.iter().enumerate().map(|(at, input)| (format!("in{at}"), images[input])).collect(),
            outputs: self.outputs.iter().enumerate().map(|(at, output)| (format!("out{at}"), images[output])).collect(),
            guards: self.guards.iter().copied().collect(),
            varying: self.varying.clone(),
            is_region: true,
            ..Graph::default()
        }
    }
}

impl Node {
    /// Whether a region is better off with a copy of it than with its value: its folds see it, and it takes no memory.
    pub(crate) fn is_free_to_copy(&self) -> bool {
        match self.prim() {
            Some(Prim::Const(tensor)) => tensor.numel() <= MAX_COPIED,
            prim => matches!(prim, Some(Prim::Dim { .. } | Prim::Iota(_) | Prim::Broadcast { .. })),
        }
    }
}

impl Graph {
    /// A region with these tensors in place of some of its inputs.
    pub(crate) fn with_constant_inputs(&self, tensors: impl Iterator<Item = Option<Tensor>>) -> Self {
        let mut region = self.clone();
        for (&input, tensor) in self.inputs.values().zip(tensors) {
            tensor.into_iter().for_each(|tensor| region.nodes[input.index()].op = Op::Prim(Prim::Const(tensor)));
        }
        region.inputs.retain(|_, input| matches!(region.nodes[input.index()].op, Op::Input));
        region
    }

    /// The same straight-line graph with only the sources that it names, numbered as they come.
    pub(crate) fn with_own_sources(mut self) -> Self {
        let mut named = IndexSet::<u32, FxBuildHasher>::default();
        for origin in self.nodes.iter_mut().map(|node| &mut node.origin).chain(self.guards.values_mut()) {
            origin.source = origin.source.map(|source| named.insert_full(source).0 as u32);
        }
        let sources: Vec<_> = named.into_iter().map(|source| self.sources[source as usize].clone()).collect();
        Self { sources: sources.into(), ..self }
    }

    /// Whether both are the same primitives from the same places in their sources, whatever those are called.
    pub(crate) fn computes_like(&self, other: &Self) -> bool {
        let is_alike = |(a, b): (&Node, &Node)| {
            let same_op = match (&a.op, &b.op) {
                (Op::Prim(a), Op::Prim(b)) => a == b,
                (Op::Weight(a), Op::Weight(b)) => Arc::ptr_eq(a, b),
                (a, b) => matches!((a, b), (Op::Input, Op::Input)),
            };
            same_op && (&a.args, a.ty, a.origin) == (&b.args, b.ty, b.origin)
        };
        self.nodes.len() == other.nodes.len()
            && self.outputs.values().eq(other.outputs.values())
            && self.nodes.iter().zip(&other.nodes).all(is_alike)
    }

    /// A region that was just taken from `around`, as a finished graph.
    pub(crate) fn finished_in(self, around: &Self) -> Self {
        Self { sources: around.sources.clone(), fitted: around.fitted, ..self }.pruned()
    }
}
