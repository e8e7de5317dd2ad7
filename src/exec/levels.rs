//! Finds a weight whose codes pick from a short table of levels: `levels[code] scale`.

use crate::error::Result;
use crate::ir::{Binary, Excerpt, Graph, Node, Prim, Value};
use crate::tensor::{DType, Tensor};
use crate::values;

/// If a graph of constants computes such a weight: the graph of `code scale`, and the table.
pub fn without_levels(graph: &Graph) -> Result<Option<(Graph, Tensor)>> {
    let Some(table) = table_of(graph) else { return Ok(None) };
    let rewritten = graph.rewrite(|node, args| {
        let codes = is_gather(node).then(|| args.get(1).operands().first().copied()).flatten();
        Ok(codes.map(|codes| values![codes.cast(DType::F32)]))
    })?;
    Ok(Some((rewritten, table)))
}

fn is_gather(node: &Node) -> bool {
    matches!(node.prim(), Some(Prim::Gather { .. }))
}

fn table_of(graph: &Graph) -> Option<Tensor> {
    let unmoved = |value: Value| {
        let is_move = |value: Value| {
            matches!(graph[value].prim(), Some(Prim::Reshape(_) | Prim::Transpose(_) | Prim::Slice { .. }))
        };
        std::iter::successors(Some(value), |&value| is_move(value).then(|| graph[value].args[0])).last()
    };
    let product = &graph[unmoved(*graph.outputs().values().next()?)?];
    let (Some(Prim::Binary(Binary::Mul)), &[first, second]) = (product.prim(), &product.args[..]) else { return None };
    let (picked, scale) = [(first, second), (second, first)]
        .into_iter()
        .find_map(|(picked, scale)| Some((&graph[unmoved(picked)?], scale)).filter(|(node, _)| is_gather(node)))?;
    let (table, indices) = (graph[picked.args[0]].tensor()?, &graph[picked.args[1]]);
    let has_codes = indices.prim() == Some(&Prim::Cast(DType::I64)) && graph[indices.args[0]].ty.dtype == DType::U8;

    // The codes must be the only bytes that become floats, and the scale must not follow from them.
    let widens_bytes =
        |node: &Node| node.prim() == Some(&Prim::Cast(DType::F32)) && graph[node.args[0]].ty.dtype.is_byte();
    let mut of_scale = Excerpt { outputs: vec![scale], ..Excerpt::default() };
    of_scale.capture(graph, |_| true);
    let is_apart = graph.nodes().iter().filter(|node| is_gather(node) || widens_bytes(node)).count() == 1
        && !of_scale.to_graph(graph).finished_in(graph).nodes().iter().any(is_gather);
    (table.dtype() == DType::F32 && table.shape().len() == 1 && has_codes && is_apart).then(|| table.clone())
}
