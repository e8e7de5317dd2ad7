//! The verifier. It checks, for a graph from any pass, that
//!
//! - operands come before their users, and a node's further results follow it;
//! - each primitive has the type that inference gives it, and each weight that of its data;
//! - the inputs are named, in order, and no weight shares a name with an input or another weight;
//! - each region is such a graph, with the inputs and outputs that its node needs;
//! - every symbol can be bound from the inputs, or an earlier node has computed it.
//!
//! A rewrite may leave a primitive that needs a guard which only follows from the graph's own: one reshape for two
//! needs `a == c`, where the graph has `a == b` and `b == c`. That cannot be decided here, so a run checks those too.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashSet};
use smallvec::SmallVec;

use super::{Graph, Node, Op, Origin, Type, Value, infer};
use crate::error::{Result, ensure, error};
use crate::shape::{Dim, Guard, Shape, Symbol};

impl Graph {
    /// Checks the graph's invariants, and names the node that breaks one.
    pub(crate) fn verify(&self) -> Result<()> {
        self.verify_and_find_guards().map(drop)
    }

    /// Verifies the graph, and gives the guards that its primitives need beyond those that it has.
    pub(crate) fn verify_and_find_guards(&self) -> Result<Vec<(Guard, Origin)>> {
        let unnamed = self.iter().filter(|(_, node)| matches!(node.op, Op::Input)).map(|(value, _)| value);
        ensure!(unnamed.eq(self.inputs.values().copied()), "the inputs' names do not follow the input nodes");
        ensure!(self.outputs.values().all(|output| output.index() < self.nodes.len()), "an output has no node");
        let mut missing = IndexMap::<_, _, FxBuildHasher>::default();
        let mut needed = Vec::new();
        for (value, node) in self.iter() {
            self.verify_node(value, node, &mut needed).map_err(|error| self.blame(node.origin, error))?;
            for guard in needed.drain(..).filter(|guard| !self.guards.contains_key(guard)) {
                missing.entry(guard).or_insert(node.origin);
            }
        }
        // The graph around a region knows its symbols.
        if !self.is_region {
            self.verify_names()?;
        }
        Ok(missing.into_iter().collect())
    }

    /// The part of [`Self::verify`] that the builder cannot see to, since it needs the whole graph.
    pub(crate) fn verify_names(&self) -> Result<()> {
        let mut names: FxHashSet<&str> = self.inputs.keys().map(String::as_str).collect();
        for (_, weight) in self.weights() {
            ensure!(names.insert(&weight.name), "two inputs or weights are named {:?}", weight.name);
        }
        let axes = self.inputs.values().flat_map(|&input| self[input].ty.shape.dims());
        let opaque = self.iter().filter(|(_, node)| matches!(&node.op, Op::Call(call) if call.op.introduces_sizes()));
        let axes = axes.chain(opaque.flat_map(|(call, _)| self.result_types(call)).flat_map(|ty| ty.shape.dims()));
        let mut known: FxHashSet<_> = axes.filter_map(|dim| dim.symbol()).collect();
        let holds_element = |symbol: &Symbol| match symbol {
            Symbol::Size(_) | Symbol::Signed(_) => false,
            Symbol::Element(name, index) => self.inputs.get(name).map(|&input| self[input].ty).is_some_and(|ty| {
                ty.dtype.is_integer() && ty.shape.numel().known().is_some_and(|numel| (*index as u64) < numel as u64)
            }),
        };
        self.verify_symbols(&mut known, &holds_element)
    }

    /// `known` has the symbols from around the graph, and is left as it was.
    fn verify_symbols(
        &self,
        known: &mut FxHashSet<&'static Symbol>,
        is_element: &dyn Fn(&Symbol) -> bool,
    ) -> Result<()> {
        let check = |known: &FxHashSet<_>, dim: Dim| {
            let is_bound = dim.symbols().into_iter().all(|symbol| known.contains(symbol) || is_element(symbol));
            ensure!(is_bound, "no input gives the size {dim} a value");
            Ok(())
        };
        let define = |known: &mut FxHashSet<_>, symbols: &[&'static Symbol]| {
            let twice = symbols.iter().find(|&&symbol| !known.insert(symbol));
            twice.map_or(Ok(()), |symbol| Err(error!("the size {symbol} is given a value twice")))
        };
        define(known, &self.varying)?;
        let mut seen: FxHashSet<Shape> = FxHashSet::default();
        for node in &self.nodes {
            let mut verify = || {
                node.op.regions().iter().try_for_each(|region| region.verify_symbols(known, is_element))?;
                define(known, node.op.sizes())?;
                let unseen = seen.insert(node.ty.shape).then(|| node.ty.shape.dims());
                unseen.into_iter().flatten().try_for_each(|&dim| check(known, dim))
            };
            verify().map_err(|error| self.blame(node.origin, error))?;
        }
        for (guard, origin) in self.guards() {
            guard
                .sides()
                .into_iter()
                .try_for_each(|side| check(known, side))
                .map_err(|error| self.blame(origin, error))?;
        }
        self.nodes
            .iter()
            .flat_map(|node| node.op.sizes())
            .chain(&self.varying)
            .for_each(|symbol| _ = known.remove(symbol));
        Ok(())
    }

    fn verify_node(&self, value: Value, node: &Node, guards: &mut Vec<Guard>) -> Result<()> {
        ensure!(node.args.iter().all(|&arg| arg < value), "an operand comes after its user");
        let expected = match &node.op {
            Op::Input | Op::Call(_) => node.ty,
            Op::If(_) | Op::Loop(_) | Op::Size(_) => self.verify_flow(value).map(|()| node.ty)?,
            Op::Weight(weight) => Type::of(&weight.tensor),
            Op::Prim(prim) => {
                infer(prim, &node.args.iter().map(|&arg| self[arg].ty).collect::<SmallVec<[_; 4]>>(), guards)?
            }
            Op::Result(position) => {
                let call = node.args[0];
                let in_place = call.index() + position == value.index() && *position < self[call].results();
                ensure!(in_place, "result {position} does not follow its call");
                node.ty
            }
        };
        ensure!(node.ty == expected, "a value is typed {} but is {expected}", node.ty);
        Ok(())
    }
}
