//! An index out of range fails a run of ours. These functions see to it that a runtime gives no plausible number instead.

use super::ranges::{Ranges, indexing};
use crate::ir::{Binary, Compare, Expr, Graph, Node, Prim, Value, select};
use crate::shape::Dim;
use crate::tensor::Scalar;

/// The size of the axis that a gather or a scatter addresses, in the new graph.
pub fn addressed(node: &Node, x: Expr) -> Dim {
    let Some(&(Prim::Gather { axis, .. } | Prim::Scatter { axis, .. })) = node.prim() else { return Dim::ZERO };
    x.dim(axis)
}

/// For a runtime that refuses an index beyond the axis, but counts a negative one from the end. It changes the operands
/// that a node of `graph` has in a new graph.
///
/// A negative index is moved beyond the axis. Where the graph has itself counted it from the end, that step is left to
/// the runtime, so the result is right for that runtime alone.
pub fn refuse_negative(graph: &Graph, ranges: &Ranges, node: &Node, operands: &mut [Expr]) {
    let Some((source, size)) = indexing(graph, node) else { return };
    // Indices that are clamped to an axis are negative only if it is empty, and then -1 is refused too.
    if ranges.of(source).is_at_least((size - 1).minimum(0)) {
        return;
    }
    let indices = operands[1];
    let unwrapped = counts_from_end(graph, ranges, source, size).then(|| otherwise(indices)).flatten();
    operands[1] = unwrapped.unwrap_or_else(|| select(indices.lt(0), addressed(node, operands[0]), indices));
}

/// For a runtime that is given an index for each element of a scatter or a batched gather, and so none if another axis
/// is empty. Such indices are first looked up in `0, 1, ..`, which checks them.
pub fn look_up_if_unused(graph: &Graph, ranges: &Ranges, node: &Node, operands: &mut [Expr]) {
    let Some(&(Prim::Gather { axis, batch: batch @ 1.. } | Prim::Scatter { axis, batch, .. })) = node.prim() else {
        return;
    };
    let x = operands[0];
    let may_be_empty = (batch..x.rank()).any(|other| other != axis && !Dim::ONE.surely_at_most(x.dim(other)));
    if may_be_empty && ranges.unproved(graph, node).is_some() {
        operands[1] = x.builder().iota(x.dim(axis)).gather(operands[1], 0, 0);
    }
}

/// Whether indices are `select(i < 0, i + size, i)`.
pub fn counts_from_end(graph: &Graph, ranges: &Ranges, indices: Value, size: Dim) -> bool {
    let operands = |value: Value, prim| if graph[value].prim() == Some(&prim) { &graph[value].args[..] } else { &[] };
    let &[condition, then, i] = operands(indices, Prim::Select) else { return false };
    let &[compared, zero] = operands(condition, Prim::Compare(Compare::Lt)) else { return false };
    let &[a, b] = operands(then, Prim::Binary(Binary::Add)) else { return false };
    let adds_size = [[a, b], [b, a]].iter().any(|&[index, added]| index == i && ranges.of(added).is_exactly(size));
    compared == i && graph.splat(zero) == Some(Scalar::Int(0)) && adds_size
}

/// The last operand of a `select`.
fn otherwise(selected: Expr) -> Option<Expr> {
    let graph = selected.builder().graph();
    let node = &graph[selected.value()];
    (node.prim() == Some(&Prim::Select)).then(|| Expr::new(selected.builder(), node.args[2]))
}
