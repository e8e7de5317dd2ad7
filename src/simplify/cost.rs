//! What a term costs: a charge for being a node, and one for each element that it reads, computes or moves.

use crate::ir::{Binary, Prim, Type, Unary};

/// The charge for a node, in elements. It is what makes a smaller graph win where the work is alike.
const NODE: i64 = 4096;

/// The size that a dynamic axis is taken to have.
const TYPICAL_SIZE: i64 = 32;

fn elements(ty: Type) -> i64 {
    ty.shape.iter().fold(1, |count: i64, dim| count.saturating_mul(dim.known().unwrap_or(TYPICAL_SIZE))).min(1 << 32)
}

/// `first` is the type of the first operand, and `constant` says whether the result is one number throughout.
pub fn cost(prim: &Prim, ty: Type, first: Option<Type>, constant: bool) -> i64 {
    let work = match prim {
        _ if constant => return 0,
        Prim::Const(_) | Prim::Dim { .. } => return 0,
        // These are strides, and move nothing.
        Prim::Reshape(_) | Prim::Broadcast { .. } => 0,
        Prim::Unary(Unary::Neg | Unary::Abs | Unary::Not) => elements(ty),
        Prim::Binary(Binary::Pow | Binary::Atan2) => 16 * elements(ty),
        Prim::Unary(_) | Prim::Binary(Binary::Div | Binary::Rem) => 4 * elements(ty),
        Prim::Reduce { .. } | Prim::Mean { .. } | Prim::ArgMax { .. } => first.map_or(0, elements),
        // The forms of one contraction do the same sums, and it must never be done twice to save a move.
        Prim::Dot(_) | Prim::Conv(_) => 64 * elements(ty),
        Prim::Transpose(_) | Prim::Gather { .. } | Prim::Scatter { .. } => 3 * elements(ty),
        _ => 2 * elements(ty),
    };
    NODE + work
}
