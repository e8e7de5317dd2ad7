//! Where XLA must be kept from joining two ops. No primitive stands for a barrier, so it is spelt with the operand.

use crate::ir::Binary::{Add, Div, Mul, Pow, Sub};
use crate::ir::Unary::{Exp, Log};
use crate::ir::{Graph, Node, Prim};

/// Whether XLA would join a node to this operand in a way that changes where rounding, overflow or NaN happens.
pub fn needs_barrier(graph: &Graph, outer: &Node, inner: &Node) -> bool {
    let has_constant =
        |node: &Node| node.args.iter().any(|&arg| graph.splat(arg).is_some() || graph[arg].tensor().is_some());
    let Some(pair) = outer.prim().zip(inner.prim()).filter(|_| inner.ty.dtype.is_float()) else { return false };
    match pair {
        (Prim::Binary(Add | Sub), Prim::Binary(Add | Sub)) | (Prim::Binary(Mul), Prim::Binary(Mul | Div)) => {
            has_constant(outer) && has_constant(inner)
        }
        (Prim::Binary(Div), Prim::Binary(Mul)) => has_constant(outer) && has_constant(inner),
        (Prim::Binary(Div), Prim::Binary(Div)) | (Prim::Unary(Log), Prim::Unary(Exp) | Prim::Binary(Pow)) => true,
        // A round trip through a narrower float must round.
        (Prim::Cast(to), Prim::Cast(from)) => {
            to.is_float() && from.size() < to.size() && graph[inner.args[0]].ty.dtype.is_float()
        }
        _ => false,
    }
}
