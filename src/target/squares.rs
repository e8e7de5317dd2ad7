//! For OpenVINO, which packs a stored tensor once for each shape that it is read in. If it is square and is also read the
//! other way round, one of its readers gets the wrong elements.

use std::borrow::Cow;

use itertools::Itertools;

use crate::error::Result;
use crate::ir::{Builder, ConvRole, Graph, Node, Prim, Site, Value, Values};
use crate::values;

/// The graph with each such tensor negated twice where it is read the other way. A runtime folds that into a copy.
pub fn with_squares_apart(graph: &Graph) -> Result<Cow<'_, Graph>> {
    let mut is_stored: Vec<bool> = Vec::with_capacity(graph.nodes().len());
    // Whether it is read as it is, and whether the other way.
    let mut ways = vec![[false; 2]; graph.nodes().len()];
    for node in graph.nodes() {
        is_stored.push(
            node.tensor().is_some() || !node.args.is_empty() && node.args.iter().all(|arg| is_stored[arg.index()]),
        );
        for (position, arg) in node.args.iter().enumerate() {
            ways[arg.index()][usize::from(turned_operand(node) == Some(position))] = true;
        }
    }
    let is_at_risk = |value: Value| {
        let ty = graph[value].ty;
        let is_square = !ty.shape.iter().filter(|&&size| size != 1).all_unique();
        is_stored[value.index()] && ways[value.index()] == [true; 2] && ty.dtype.is_float() && is_square
    };
    let at_risk = |node: &Node| turned_operand(node).filter(|&position| is_at_risk(node.args[position]));
    if !graph.nodes().iter().any(|node| at_risk(node).is_some()) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    let images = builder.replay(graph, &mut |Site { node, value, .. }, args| {
        let (Some(prim), Some(position)) = (node.prim(), value.and_then(|_| at_risk(node))) else { return Ok(None) };
        let mut operands: Values = args.into();
        let negated = -operands[position];
        operands[position] = -negated;
        Ok(Some(values![builder.apply_typed(prim.clone(), &operands, node.ty)]))
    })?;
    builder.finish_like(graph, &images).map(Cow::Owned)
}

/// The operand that a node reads the other way round.
fn turned_operand(node: &Node) -> Option<usize> {
    match node.prim()? {
        Prim::Transpose(_) => Some(0),
        Prim::Conv(conv) if conv.role == ConvRole::Input => Some(1),
        _ => None,
    }
}
