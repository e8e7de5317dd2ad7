//! Guards, and the agreement of the inputs' shapes, as nodes that fail the run.
//!
//! ONNX has no assertion, but no tensor has a negative size. So each condition becomes a size of an empty tensor: 0 if
//! it holds, and negative if not. Our reader turns those sizes back into guards, and keeps none of the nodes.

use std::cell::RefCell;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::net::{Attribute, Handle, Net};
use super::sizes::{SizeVectors, is_plain, vector};
use crate::error::Result;
use crate::ir::{Binary, Graph, Node, Op, Origin, Type};
use crate::shape::{Dim, Guard, Shape, Symbol};
use crate::target::guards::{Inequality, inequalities};
use crate::target::sizes::SizeArithmetic;
use crate::tensor::{DType, Tensor};

/// With the axis that keeps it empty, the tensor has 8, which is the most that some runtimes take.
const CONDITIONS_PER_TENSOR: usize = 7;

/// At any rank, their sizes are few enough for our reader to follow.
const INPUTS_PER_CONDITION: usize = 8;

pub struct Checks<'n> {
    net: &'n Net<'n>,
    sizes: &'n SizeVectors<'n>,
    /// See [`Model::labels`](super::model::Model::labels).
    pub labels: RefCell<FxHashMap<usize, String>>,
}

/// `low <= high`, between vectors of one size, and what that says.
struct Condition {
    low: Handle,
    high: Handle,
    text: String,
}

impl<'n> Checks<'n> {
    pub fn new(net: &'n Net, sizes: &'n SizeVectors<'n>) -> Self {
        Self { net, sizes, labels: RefCell::default() }
    }

    /// `x`, made to depend on every check so that no optimiser drops one. With nothing to check, it is `x` itself.
    pub fn attach(&self, x: Handle, graph: &Graph, inputs: &[Handle]) -> Result<Handle> {
        self.net.set_origin(Origin::default());
        let conditions = self.input_shapes(graph, inputs);
        self.attach_all(x, conditions, graph, graph.entry_guards())
    }

    /// The same for the guards of a region, or with `entry` false for those alone that wait for a computed size.
    pub fn attach_at_end(&self, x: Handle, graph: &Graph, entry: bool) -> Result<Handle> {
        self.net.set_origin(Origin::default());
        let not_negative = |node: &Node| {
            let Op::Size(symbol @ Symbol::Size(_)) = node.op else { return None };
            Some(Condition { low: self.sizes.of([0]), high: self.sizes.of([symbol]), text: format!("0 <= {symbol}") })
        };
        let guards = graph.guards().skip(if entry { 0 } else { graph.entry_guards().count() });
        let guards = guards.filter(|&(guard, _)| guard != Guard::NEVER);
        self.attach_all(x, graph.nodes().iter().filter_map(not_negative).collect(), graph, guards)
    }

    fn attach_all(
        &self,
        x: Handle,
        mut conditions: Vec<Condition>,
        graph: &Graph,
        guards: impl Iterator<Item = (Guard, Origin)>,
    ) -> Result<Handle> {
        let net = self.net;
        for Inequality { low, high, guard, origin } in inequalities(graph, guards)? {
            let text =
                graph.source(origin).map_or_else(|| guard.to_string(), |node| format!("{guard} for {}", node.name));
            conditions.push(Condition { low: self.sizes.of([low]), high: self.sizes.of([high]), text });
        }
        if conditions.is_empty() {
            return Ok(x);
        }
        let mut shape = vec![self.sizes.measured(x)];
        shape.extend(conditions.chunks(CONDITIONS_PER_TENSOR).map(|conditions| self.empty_vector(conditions)));
        Ok(net.reshape_by(x, net.join(&shape), x.ty))
    }

    /// A runtime checks the fixed sizes of an input, but not that sizes of one name agree, nor a formula.
    fn input_shapes(&self, graph: &Graph, inputs: &[Handle]) -> Vec<Condition> {
        let Self { net, sizes, .. } = *self;
        let mut conditions = Vec::new();
        let mut named: FxHashSet<Dim> = FxHashSet::default();
        let mut repeating = Vec::new();
        for (name, &input) in graph.inputs().keys().zip(inputs) {
            let shape = input.ty.shape;
            let dynamic = || shape.iter().copied().enumerate().filter(|(_, size)| size.known().is_none());
            let repeats = dynamic().filter(|&(_, size)| is_plain(size) && !named.insert(size)).count() > 0;
            if shape.iter().copied().all(is_plain) {
                repeating.extend(repeats.then_some(input));
                continue;
            }
            // Each formula has a condition of its own, or they would read back as one size of unbounded length.
            for (axis, size) in dynamic().filter(|&(_, size)| repeats || !is_plain(size)) {
                let measured = sizes.measured_axis(input, axis);
                let stated = sizes.of([size]);
                let text = format!("axis {axis} of {name} is {size}");
                conditions.push(Condition { low: measured, high: stated, text: text.clone() });
                conditions.push(Condition { low: stated, high: measured, text });
            }
        }
        for repeating in repeating.chunks(INPUTS_PER_CONDITION) {
            let measured = net.join(&repeating.iter().map(|&input| sizes.measured(input)).collect_vec());
            let stated = sizes.assembled(repeating.iter().flat_map(|input| input.ty.shape.dims()).collect());
            let differences = sizes.binary(Binary::Sub, measured, stated);
            let distances =
                if net.has("Abs") { net.alike("Abs", &[differences]) } else { net.alike("Mul", &[differences; 2]) };
            let largest = net.op("ReduceMax", &[distances], &[], vector(1));
            let text = "the inputs' sizes of one name are equal".to_owned();
            conditions.push(Condition { low: largest, high: sizes.of([0]), text });
        }
        conditions
    }

    /// A vector of no sizes, which cannot be computed unless the conditions hold.
    fn empty_vector(&self, conditions: &[Condition]) -> Handle {
        let net = self.net;
        let zero = self.sizes.of([0]);
        // The first size is always 0, so the tensor is known to be empty.
        let side = |side: fn(&Condition) -> Handle| {
            net.join(&[zero].into_iter().chain(conditions.iter().map(side)).collect_vec())
        };
        let slack = self.sizes.binary(Binary::Sub, side(|condition| condition.high), side(|condition| condition.low));
        let shape = self.sizes.binary(Binary::Min, slack, zero);
        let require = |check: Handle| {
            let texts = conditions.iter().map(|condition| &condition.text).unique().join("; ");
            self.labels.borrow_mut().insert(check.id, format!("require {texts}"));
        };
        if !net.has("ConstantOfShape") {
            // Doubled, a negative size is no index into one element, even from the end.
            let found = net.op("Gather", &[zero, net.alike("Add", &[shape; 2])], &[], shape.ty);
            require(found);
            return net.op("Slice", &[found, zero, zero], &[], vector(0));
        }
        let value = [("value", Attribute::Tensor(Tensor::new(&[1], vec![0i64])))];
        // Stated as zeros, these sizes would let an optimiser put a constant in the node's place.
        let unknown = (0..=conditions.len()).map(|axis| Dim::named(format!("check_{}_{axis}", shape.id)));
        let empty = net.op("ConstantOfShape", &[shape], &value, Type::new(DType::I64, unknown.collect::<Shape>()));
        require(empty);
        net.reshape_by(empty, if net.opset >= 14 { zero } else { self.sizes.of([-1]) }, vector(0))
    }
}
