//! Finds the `select`s that give the larger or the smaller of two values. Runtimes compute `max` and `min` many times faster.
//!
//! Rules choose by `select` so that a tie has one winner in the gradient.

use crate::ir::{Binary, Bitwise, Compare, Graph, Node, Prim, Value};
use crate::shape::Dim;
use crate::tensor::Scalar;

/// How many taps of a window are looked through for its padding.
const MAX_TAPS: usize = 8;

/// What a `select` is.
#[derive(Clone, Copy)]
pub struct Extreme {
    /// `max` or `min`.
    pub op: Binary,
    /// Whether its `then` wins a tie.
    pub is_inclusive: bool,
}

fn operands<'a>(graph: &'a Graph, value: Value, prim: &Prim) -> &'a [Value] {
    if graph[value].prim() == Some(prim) { &graph[value].args } else { &[] }
}

/// Both orders of the operands of `and` or `or`.
fn either_order(graph: &Graph, value: Value, logic: Bitwise) -> impl Iterator<Item = [Value; 2]> {
    <[Value; 2]>::try_from(operands(graph, value, &Prim::Bitwise(logic)))
        .into_iter()
        .flat_map(|[a, b]| [[a, b], [b, a]])
}

pub fn extreme(graph: &Graph, node: &Node) -> Option<Extreme> {
    let (Prim::Select, &[condition, then, otherwise]) = (node.prim()?, &node.args[..]) else { return None };
    let where_real = |[condition, mask]: [Value; 2]| {
        let (axis, count) = first_positions(graph, mask)?;
        picks(graph, condition, then, otherwise)
            .filter(|found| found.op == Binary::Max && is_padding(graph, then, axis, count, MAX_TAPS))
    };
    let found = picks(graph, condition, then, otherwise)
        .or_else(|| either_order(graph, condition, Bitwise::And).find_map(where_real));
    found.filter(|_| node.ty.dtype.is_float())
}

/// A NaN fails a comparison, so `then` must be none, or be tested for it.
fn picks(graph: &Graph, condition: Value, then: Value, otherwise: Value) -> Option<Extreme> {
    let by_order = |condition: Value| {
        let &Prim::Compare(order @ (Compare::Le | Compare::Lt)) = graph[condition].prim()? else { return None };
        let orders = [([otherwise, then], Binary::Max), ([then, otherwise], Binary::Min)];
        let (_, op) = orders.into_iter().find(|(operands, _)| graph[condition].args[..] == operands[..])?;
        Some(Extreme { op, is_inclusive: order == Compare::Le })
    };
    if graph.splat(then).is_some_and(|value| !value.to_f64().is_nan()) {
        return by_order(condition);
    }
    let is_nan_test = |test| operands(graph, test, &Prim::Compare(Compare::Ne)) == [then, then];
    either_order(graph, condition, Bitwise::Or).find_map(|[order, test]| by_order(order).filter(|_| is_nan_test(test)))
}

/// For a mask that is false only at the first positions of an axis: that axis, and how many they are.
fn first_positions(graph: &Graph, mask: Value) -> Option<(usize, i64)> {
    let Prim::Broadcast { axes, shape } = graph[mask].prim()? else { return None };
    let (&[axis], &[count, positions]) = (&axes[..], operands(graph, graph[mask].args[0], &Prim::Compare(Compare::Le)))
    else {
        return None;
    };
    let Scalar::Int(count) = graph.splat(count)? else { return None };
    (graph[positions].prim() == Some(&Prim::Iota(shape[axis]))).then_some((axis, count as i64))
}

/// Whether a value is -inf at the first `count` positions of an axis.
fn is_padding(graph: &Graph, value: Value, axis: usize, count: i64, depth: usize) -> bool {
    let args = &graph[value].args;
    match graph[value].prim() {
        _ if depth == 0 => false,
        Some(Prim::Pad { low, .. }) => {
            graph.splat(args[1]) == Some(Scalar::Float(f64::NEG_INFINITY)) && Dim::from(count).surely_at_most(low[axis])
        }
        Some(Prim::Slice { starts, steps, .. }) => starts[axis].known().is_some_and(|start| {
            is_padding(
                graph,
                args[0],
                axis,
                start.saturating_add(count.saturating_sub(1).saturating_mul(steps[axis] as i64)).saturating_add(1),
                depth - 1,
            )
        }),
        Some(Prim::Select) => args[1..].iter().all(|&arg| is_padding(graph, arg, axis, count, depth - 1)),
        _ => false,
    }
}
