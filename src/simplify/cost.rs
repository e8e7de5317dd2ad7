//! What a term costs: a charge for being a node, and one for each element that it reads, computes or moves.

use rustc_hash::FxHashMap;

use crate::ir::{Binary, Prim, Unary};
use crate::shape::{Dim, Shape};

/// The charge for a node, in elements. It is what makes a smaller graph win where the work is alike.
const NODE: i64 = 4096;

/// The value that a symbol is taken to have.
const TYPICAL_SIZE: Dim = Dim::Known(32);

/// Estimates the elements of shapes, each once.
#[derive(Default)]
pub struct Elements(FxHashMap<Shape, i64>);

impl Elements {
    pub fn of(&mut self, shape: Shape) -> i64 {
        let size = |dim: &Dim| {
            dim.known().unwrap_or_else(|| dim.substitute(&|_| Some(TYPICAL_SIZE)).known().unwrap_or(1).max(1))
        };
        *self.0.entry(shape).or_insert_with(|| shape.iter().map(size).fold(1, i64::saturating_mul).min(1 << 30))
    }
}

/// `written` counts the elements of the result, and `read` those of the first operand.
pub fn cost(prim: &Prim, written: i64, read: impl FnOnce() -> i64) -> i64 {
    let work = match prim {
        Prim::Const(_) | Prim::Dim { .. } => return 0,
        // These are strides, and move nothing.
        Prim::Reshape(_) | Prim::Broadcast { .. } => 0,
        Prim::Unary(Unary::Neg | Unary::Abs | Unary::Not) => written,
        Prim::Binary(Binary::Pow | Binary::Atan2) => 16 * written,
        Prim::Unary(_) | Prim::Binary(Binary::Div | Binary::Rem) => 4 * written,
        Prim::Reduce { .. } | Prim::Mean { .. } | Prim::ArgMax { .. } => read(),
        // The forms of one contraction do the same sums, and it must never be done twice to save a layout op.
        Prim::Dot(_) | Prim::Conv(_) => 64 * written,
        Prim::Transpose(_) | Prim::Gather { .. } | Prim::Scatter { .. } => 3 * written,
        _ => 2 * written,
    };
    NODE + work
}
