//! Which values a cotangent passes through.
//!
//! Floats carry one. So do quantised integers: those that a composite rounds from floats with a gradient, and all that
//! is computed from them. Indices, masks and plain casts to integers carry none.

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

/// The operands to which a node's cotangent can pass.
fn sources<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = Value> {
    let passes = move |&(position, &arg): &(usize, &Value)| match &node.op {
        Op::Prim(prim) if node.ty.dtype.is_float() => is_data(prim, position),
        Op::Prim(prim) => node.ty.dtype.is_integer() && graph[arg].ty.dtype.is_integer() && is_data(prim, position),
        Op::Call(call) => !blocks_gradient(&*call.op),
        Op::Input | Op::Weight(_) | Op::Result(_) => true,
    };
    node.args.iter().enumerate().filter(passes).map(|(_, &arg)| arg)
}

/// For each value, whether a change in one of the leaves reaches it. `is_quantised` answers for an integer result of a
/// call, given the answers so far.
pub fn dependents(
    graph: &Graph,
    leaves: impl Iterator<Item = Value>,
    is_quantised: impl Fn(Value, &[bool]) -> bool,
) -> Vec<bool> {
    let mut reached = vec![false; graph.nodes().len()];
    leaves.for_each(|leaf| reached[leaf.index()] = true);
    for (value, node) in graph.iter().filter(|(_, node)| node.results() > 0) {
        if !sources(graph, node).any(|arg| reached[arg.index()]) {
            continue;
        }
        for result in graph.results(value) {
            let dtype = graph[result].ty.dtype;
            reached[result.index()] =
                node.prim().is_some() || dtype.is_float() || dtype.is_integer() && is_quantised(result, &reached);
        }
    }
    reached
}

/// For each value, whether it reaches one of the outputs. A call does if any of its results does.
pub fn contributors(graph: &Graph, outputs: impl Iterator<Item = Value>) -> Vec<bool> {
    let mut reaches = vec![false; graph.nodes().len()];
    outputs.for_each(|output| reaches[output.index()] = true);
    for (value, node) in graph.iter().rev() {
        if reaches[value.index()] {
            sources(graph, node).for_each(|arg| reaches[arg.index()] = true);
        }
    }
    reaches
}
