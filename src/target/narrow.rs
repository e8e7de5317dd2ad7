//! Where i32 can stand in for i64.
//!
//! An i64 input saturates at the edge, which keeps its order and keeps an index out of range. That serves for indices and
//! for comparisons with numbers that fit. Anything else must be proved to fit.

use super::indices::counts_from_end;
use super::ranges::Ranges;
use crate::ir::{Binary, Graph, Node, Op, Origin, Prim, Reduce, Value};
use crate::shape::{Dim, Guard};
use crate::tensor::DType;

/// How an i32 relates to the i64 that it stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Image {
    Equal,
    Saturated,
    Wrapped,
}

/// The nodes that would go wrong in i32, and the guards on which the proofs for the others rest.
pub fn check(graph: &Graph, ranges: &Ranges, is_outermost: bool) -> (Vec<Origin>, Vec<Guard>) {
    let mut images: Vec<Image> = Vec::with_capacity(graph.nodes().len());
    let mut wrong = Vec::new();
    let mut guards = Vec::new();
    for (value, node) in graph.iter() {
        let data =
            || node.args.iter().enumerate().filter(|&(at, _)| !is_index(node, at)).map(|(_, arg)| images[arg.index()]);
        let worst = data().max().unwrap_or(Image::Equal);
        let is_right = match node.prim() {
            _ if worst == Image::Equal => true,
            Some(Prim::Cast(_)) if is_outermost && moves_from_input(graph, node.args[0]).is_some() => true,
            Some(Prim::Cast(DType::Bool)) => worst == Image::Saturated,
            Some(Prim::Compare(_)) => worst == Image::Saturated && data().min() == Some(Image::Equal),
            Some(Prim::ArgMax { .. } | Prim::ArgSort { .. }) => false,
            Some(_) => node.ty.dtype == DType::I64,
            None => matches!(node.op, Op::If(_) | Op::Loop(_) | Op::Result(_)),
        };
        wrong.extend((!is_right).then_some(node.origin));

        let keeps_order = node.prim().is_some_and(keeps_order);
        let limits = ranges
            .of(value)
            .bounds()
            .map(|(low, high)| [(Dim::from(i64::from(i32::MIN)), low), (high, i64::from(i32::MAX).into())]);
        let fits = limits.filter(|limits| limits.iter().all(|&(a, b)| !(b + 1).surely_at_most(a)));
        let is_counted = |size| counts_from_end(graph, ranges, value, size);
        images.push(match (&node.op, fits) {
            _ if node.ty.dtype != DType::I64 || keeps_order && worst == Image::Equal => Image::Equal,
            (_, Some(limits)) if worst == Image::Equal || keeps_order && worst == Image::Saturated => {
                guards.extend(
                    limits.into_iter().filter(|&(a, b)| !a.surely_at_most(b)).map(|(a, b)| Guard::AtMost(a, b)),
                );
                Image::Equal
            }
            (Op::Input, _) if is_outermost => Image::Saturated,
            (Op::Prim(Prim::Const(_)), _) => Image::Saturated,
            (Op::Prim(Prim::Cast(_)), _) if graph[node.args[0]].ty.dtype.is_float() => Image::Saturated,
            (Op::Prim(Prim::Select), _) if added_size(graph, ranges, node).is_some_and(is_counted) => {
                images[node.args[2].index()]
            }
            _ if keeps_order => worst,
            _ => Image::Wrapped,
        });
    }
    let is_as_it_was = |output: Value| matches!(graph[output].op, Op::Input | Op::Prim(Prim::Const(_) | Prim::Cast(_)));
    let unfit =
        graph.outputs().values().filter(|&&output| images[output.index()] != Image::Equal && !is_as_it_was(output));
    wrong.extend(unfit.filter(|_| is_outermost).map(|&output| graph[output].origin));
    (wrong, guards)
}

/// The input that a value only rearranges, and the steps from there in reverse.
pub fn moves_from_input(graph: &Graph, mut value: Value) -> Option<(Value, Vec<&Prim>)> {
    let mut steps = Vec::new();
    while let Some(step) = graph[value].prim().filter(|prim| rearranges(prim)) {
        steps.push(step);
        value = graph[value].args[0];
    }
    matches!(graph[value].op, Op::Input).then_some((value, steps))
}

fn is_index(node: &Node, position: usize) -> bool {
    position == 1 && matches!(node.prim(), Some(Prim::Gather { .. } | Prim::Scatter { .. }))
}

/// Whether each element of the result is one of an operand, picked by position or by order.
fn keeps_order(prim: &Prim) -> bool {
    let is_copy = matches!(prim, Prim::Pad { .. } | Prim::Concat { .. } | Prim::Select);
    let is_indexed = matches!(prim, Prim::Gather { .. } | Prim::Scatter { combine: None, .. });
    let is_extreme =
        matches!(prim, Prim::Binary(Binary::Max | Binary::Min) | Prim::Reduce { op: Reduce::Max | Reduce::Min, .. });
    rearranges(prim) || is_copy || is_indexed || is_extreme
}

fn rearranges(prim: &Prim) -> bool {
    matches!(
        prim,
        Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } | Prim::Slice { .. } | Prim::Reverse(_)
    )
}

/// The size that a `select` may add to what it gives otherwise.
fn added_size(graph: &Graph, ranges: &Ranges, select: &Node) -> Option<Dim> {
    let added = graph[select.args[1]].args.iter().find(|&&arg| arg != select.args[2])?;
    Some(ranges.of(*added).bounds()?.1)
}
