//! Which symbols a node holds, and which value gives each its number.

use std::cell::RefCell;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Graph, Node, Op, Prim, Value};
use crate::shape::{Dim, Guard, Symbol};

pub type Symbols = IndexSet<&'static Symbol, FxBuildHasher>;

impl Node {
    /// The symbols in its type, its attributes and its regions.
    pub(crate) fn symbols(&self) -> Symbols {
        let mut dims = IndexSet::default();
        self.collect_dims(&mut dims);
        dims.into_iter().flat_map(Dim::symbols).collect()
    }

    fn collect_dims(&self, dims: &mut IndexSet<Dim, FxBuildHasher>) {
        let dims = RefCell::new(dims);
        let note = |dim: Dim| {
            if dim.known().is_none() {
                dims.borrow_mut().insert(dim);
            }
            dim
        };
        self.ty.shape.iter().for_each(|&dim| _ = note(dim));
        match &self.op {
            Op::Prim(Prim::Const(_)) | Op::Input | Op::Weight(_) | Op::If(_) | Op::Size(_) | Op::Result(_) => {}
            Op::Prim(prim) => drop(prim.map_dims(note)),
            Op::Call(call) => call.op.attributes().iter().for_each(|(_, attr)| drop(attr.map_dims(&note))),
            Op::Loop(repeat) => _ = repeat.steps.map(note),
        }
        for region in self.op.regions() {
            region.guards().for_each(|(guard, _)| _ = guard.map(note));
            region.nodes.iter().for_each(|node| node.collect_dims(&mut dims.borrow_mut()));
        }
    }
}

impl Guard {
    pub(crate) fn symbols(self) -> impl Iterator<Item = &'static Symbol> {
        self.sides().into_iter().flat_map(Dim::symbols)
    }
}

impl Graph {
    /// The symbols in its nodes and its guards.
    pub(crate) fn symbols(&self) -> Symbols {
        let mut dims = self.guards().flat_map(|(guard, _)| guard.sides()).collect();
        self.nodes.iter().for_each(|node| node.collect_dims(&mut dims));
        dims.into_iter().flat_map(Dim::symbols).collect()
    }

    /// For each symbol that is computed here or varies here, the first value that has it as a size or holds it.
    pub(crate) fn definitions(&self) -> FxHashMap<&'static Symbol, Value> {
        let mut definitions = FxHashMap::default();
        let mut define = |symbols: &[&'static Symbol], value: Value| {
            let axes = self[value].ty.shape.dims().iter().filter_map(|dim| dim.symbol());
            for symbol in axes.filter(|symbol| symbols.contains(symbol)) {
                definitions.entry(symbol).or_insert(value);
            }
        };
        if !self.varying.is_empty() {
            self.inputs.values().for_each(|&input| define(&self.varying, input));
        }
        let mut held = Vec::new();
        for (value, node) in self.iter().filter(|(_, node)| !node.op.sizes().is_empty()) {
            match node.op {
                Op::Size(symbol) => held.push((symbol, value)),
                _ => self.results(value).for_each(|result| define(node.op.sizes(), result)),
            }
        }
        definitions.extend(held);
        definitions
    }

    /// The node that computes a value: for a further result, the one that it follows.
    pub(crate) fn producer(&self, value: Value) -> Value {
        if let Op::Result(_) = self[value].op { self[value].args[0] } else { value }
    }
}
