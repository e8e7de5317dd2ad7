//! Which values a cotangent passes through.
//!
//! Floats carry one. So do quantised integers: those that a composite rounds from floats with a gradient, and all that
//! is computed from them. Indices, masks and plain casts to integers carry none.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::decomp::gradient::blocks_gradient;
use crate::ir::{Graph, Node, Op, Prim, Value};

/// Whether an operand's elements reach the result as numbers, and not as positions or a condition.
pub fn is_data(prim: &Prim, position: usize) -> bool {
    match prim {
        Prim::Select => position > 0,
        Prim::Gather { .. } | Prim::Scatter { .. } => position != 1,
        Prim::Compare(_) | Prim::ArgMax { .. } | Prim::ArgSort { .. } => false,
        _ => true,
    }
}

/// The ways that a cotangent can take through a graph.
pub struct Paths<'a> {
    graph: &'a Graph,
    /// For each result of a branch or a loop, the operands that its cotangent reaches.
    through_regions: FxHashMap<Value, Vec<Value>>,
}

impl<'a> Paths<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut through_regions = FxHashMap::default();
        for (value, node) in graph.iter().filter(|(_, node)| !node.op.regions().is_empty()) {
            let operands = |positions: Vec<usize>| positions.into_iter().map(|position| node.args[position]).collect();
            through_regions.extend(graph.results(value).zip(operands_reached(&node.op).into_iter().map(operands)));
        }
        Self { graph, through_regions }
    }

    /// The values to which a value's cotangent can pass.
    fn sources(&self, value: Value, node: &'a Node) -> impl Iterator<Item = Value> {
        let graph = self.graph;
        let exact = node.prim().is_none().then(|| self.through_regions.get(&value)).flatten();
        let passes = move |&(position, &arg): &(usize, &Value)| match &node.op {
            Op::Prim(prim) if node.ty.dtype.is_float() => is_data(prim, position),
            Op::Prim(prim) => node.ty.dtype.is_integer() && graph[arg].ty.dtype.is_integer() && is_data(prim, position),
            Op::Call(call) => !blocks_gradient(&*call.op),
            Op::Size(_) => false,
            Op::Input | Op::Weight(_) | Op::If(_) | Op::Loop(_) | Op::Result(_) => true,
        };
        exact.map_or(&node.args[..], |operands| operands).iter().enumerate().filter(passes).map(|(_, &arg)| arg)
    }

    /// For each value, whether a change in one of the leaves reaches it. `is_quantised` answers for an integer result
    /// of a call, given the answers so far.
    pub fn dependents(
        &self,
        leaves: impl Iterator<Item = Value>,
        is_quantised: impl Fn(Value, &[bool]) -> bool,
    ) -> Vec<bool> {
        let graph = self.graph;
        let mut reached = vec![false; graph.nodes().len()];
        leaves.for_each(|leaf| reached[leaf.index()] = true);
        for (value, node) in graph.iter() {
            let producer = graph.producer(value);
            let is_call = matches!(graph[producer].op, Op::Call(_));
            let asked = if is_call { producer } else { value };
            if self.sources(asked, &graph[asked]).any(|arg| reached[arg.index()]) {
                let dtype = node.ty.dtype;
                reached[value.index()] =
                    dtype.is_float() || dtype.is_integer() && (!is_call || is_quantised(value, &reached));
            }
        }
        reached
    }

    /// For each value, whether it reaches one of the outputs. A call does if any of its results does.
    pub fn contributors(&self, outputs: impl Iterator<Item = Value>) -> Vec<bool> {
        let mut reaches = vec![false; self.graph.nodes().len()];
        outputs.for_each(|output| reaches[output.index()] = true);
        for (value, node) in self.graph.iter().rev() {
            if reaches[value.index()] {
                self.sources(value, node).for_each(|arg| reaches[arg.index()] = true);
            }
        }
        reaches
    }
}

/// For each result of a branch or a loop, the positions of the operands that its cotangent reaches.
pub fn operands_reached(op: &Op) -> Vec<Vec<usize>> {
    let inputs_reached = |region: &Graph| {
        let paths = Paths::new(region);
        let of_output = |&output: &Value| {
            let reaches = paths.contributors([output].into_iter());
            region.inputs().values().positions(|input| reaches[input.index()]).collect_vec()
        };
        region.outputs().values().map(of_output).collect_vec()
    };
    let Op::Loop(repeat) = op else {
        let (first, second) =
            op.regions().iter().map(inputs_reached).collect_tuple().expect("an `if` has two branches");
        let either = |(a, b): (Vec<usize>, Vec<usize>)| a.into_iter().merge(b).dedup().map(|input| input + 1).collect();
        return first.into_iter().zip(second).map(either).collect();
    };
    // The body's inputs are the index and then the operands, and a carried input is the output of the step before.
    let in_one_step = inputs_reached(&repeat.body);
    let in_any_steps = |result: usize| {
        let mut reached = vec![false; repeat.body.inputs().len()];
        let mut pending = if result < repeat.carried { vec![result + 1] } else { in_one_step[result].clone() };
        while let Some(input) = pending.pop() {
            if !std::mem::replace(&mut reached[input], true) && (1..=repeat.carried).contains(&input) {
                pending.extend(&in_one_step[input - 1]);
            }
        }
        reached[1..].iter().positions(|&is_reached| is_reached).collect()
    };
    (0..in_one_step.len()).map(in_any_steps).collect()
}
