//! An index out of range fails a run of ours. These functions see to it that a runtime gives no plausible number instead.

use std::borrow::Cow;

use indexmap::IndexSet;

use super::guards::{Inequality, inequalities};
use super::ranges::{Ranges, indexing};
use crate::error::Result;
use crate::ir::{Binary, Builder, Compare, Expr, Graph, Node, Prim, Value, select};
use crate::shape::Dim;
use crate::tensor::{DType, Scalar};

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
    operands[1] = unwrapped.unwrap_or_else(|| select(indices.lt(0), size, indices));
}

/// For a runtime that is given an index for each element of a scatter or a batched gather, and so none if another axis
/// is empty. Such indices are first looked up in `0, 1, ..`, which checks them.
pub fn look_up_if_unused(graph: &Graph, ranges: &Ranges, node: &Node, operands: &mut [Expr]) {
    let Some(&(Prim::Gather { axis, batch: batch @ 1.. } | Prim::Scatter { axis, batch, .. })) = node.prim() else {
        return;
    };
    let Some((_, size)) = ranges.unproved(graph, node) else { return };
    let x = operands[0];
    if (batch..x.rank()).any(|other| other != axis && !Dim::ONE.surely_at_most(x.dim(other))) {
        operands[1] = x.builder().iota(size).gather(operands[1], 0, 0);
    }
}

/// Whether indices are `select(i < 0, i + size, i)`.
fn counts_from_end(graph: &Graph, ranges: &Ranges, indices: Value, size: Dim) -> bool {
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

/// For a runtime that cannot fail a run. Where an index is out of range or a guard does not hold, every element of
/// every output is [`poison`].
pub fn poison_refused_runs(graph: &Graph) -> Result<Cow<'_, Graph>> {
    let ranges = Ranges::new(graph);
    let unproved = |node: &Node| ranges.unproved(graph, node);
    if graph.guards().next().is_none() && !graph.nodes().iter().any(|node| unproved(node).is_some()) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    let images = builder.replay(graph, &mut |_, _| Ok(None))?;
    let mut faults = IndexSet::new();
    for node in graph.nodes() {
        let Some((indices, size)) = unproved(node) else { continue };
        builder.set_origin(node.origin);
        // As an unsigned number, a negative index lies beyond every axis.
        let outside = images[indices.index()].cast(DType::U64).ge(size);
        faults.insert(outside.max(&outside.axes()).value());
    }
    for Inequality { low, high, origin, .. } in inequalities(graph)? {
        builder.set_origin(origin);
        faults.insert(builder.size(high).lt(low).value());
    }
    builder.set_origin(Default::default());
    let refused = faults.into_iter().map(|fault| Expr::new(&builder, fault)).reduce(|a, b| a | b);
    let outputs = graph.outputs().iter().map(|(name, output)| {
        let y = images[output.index()];
        (name, refused.map_or(y, |refused| select(refused, poison(y.dtype()), y)))
    });
    builder.finish(outputs).map(Cow::Owned)
}

/// The value of a dtype that looks least like a result.
fn poison(dtype: DType) -> Scalar {
    match dtype {
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 => f64::NAN.into(),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => dtype.highest(),
        DType::Bool | DType::I8 | DType::I16 | DType::I32 | DType::I64 => dtype.lowest(),
    }
}
