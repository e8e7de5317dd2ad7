//! Telling ops: those that arithmetic cannot stand in for. They say where a composite may be.

use crate::ir::{Binary, Node, Prim, Reduce, Unary, Value};
use crate::tensor::Scalar;

#[derive(Clone, Copy)]
pub enum Mark {
    Exp,
    Log,
    Root,
    Tanh,
    Erf,
    Wave,
    Rounding,
    Choice,
    Product,
    Sum,
    OtherReduction,
}

/// Room for each kind, in one vector register.
const KINDS: usize = 16;

/// How many of each.
#[derive(Clone, Copy, Default)]
pub struct Marks([u8; KINDS]);

impl Mark {
    pub fn of(node: &Node, splat: impl Fn(Value) -> Option<Scalar>) -> Option<Self> {
        match *node.prim()? {
            Prim::Unary(op) => Self::of_function(op),
            Prim::Binary(Binary::Pow) => {
                splat(node.args[1]).filter(|power| power.to_f64().fract() != 0.0).map(|_| Self::Root)
            }
            Prim::Binary(Binary::Max | Binary::Min) | Prim::Compare(_) => Some(Self::Choice),
            Prim::Reduce { op, .. } => Some(Self::of_reduction(op)),
            Prim::Mean { .. } => Some(Self::Sum),
            Prim::Dot(_) => Some(Self::Product),
            _ => None,
        }
    }

    pub fn of_function(op: Unary) -> Option<Self> {
        Some(match op {
            Unary::Exp | Unary::Expm1 => Self::Exp,
            Unary::Log | Unary::Log1p => Self::Log,
            Unary::Sqrt | Unary::Rsqrt => Self::Root,
            Unary::Tanh => Self::Tanh,
            Unary::Erf => Self::Erf,
            Unary::Sin | Unary::Cos => Self::Wave,
            Unary::Sign | Unary::Floor | Unary::Round => Self::Rounding,
            Unary::Abs => Self::Choice,
            Unary::Neg | Unary::Not => return None,
        })
    }

    pub fn of_reduction(op: Reduce) -> Self {
        if op == Reduce::Sum { Self::Sum } else { Self::OtherReduction }
    }
}

impl Marks {
    pub fn add(&mut self, mark: Option<Mark>) {
        mark.into_iter().for_each(|mark| self.0[mark as usize] = self.0[mark as usize].saturating_add(1));
    }

    pub fn has(self, mark: Mark) -> bool {
        self.0[mark as usize] > 0
    }

    pub fn fits_in(self, other: Self) -> bool {
        (0..KINDS).fold(true, |fits, kind| fits & (self.0[kind] <= other.0[kind]))
    }

    /// Those of these that no spelling can do without, given the kinds in their normal form. There a product is a sum.
    pub fn needed(self, in_normal_form: Self) -> Self {
        let is_needed = |kind: usize| kind == Mark::Product as usize || in_normal_form.0[kind] > 0;
        Self(std::array::from_fn(|kind| if is_needed(kind) { self.0[kind] } else { 0 }))
    }

    /// Whether each kind among `needed` is here, or lies within so many operations.
    pub fn can_reach(self, needed: Self, distances: Distances, operations: usize) -> bool {
        let operations = u8::try_from(operations).unwrap_or(u8::MAX - 1);
        (0..KINDS).fold(true, |can, kind| {
            can & ((needed.0[kind] == 0) | (self.0[kind] > 0) | (distances.0[kind] <= operations))
        })
    }
}

/// For each kind, the fewest operations from a value back to one, both counted.
#[derive(Clone, Copy)]
pub struct Distances([u8; KINDS]);

impl Distances {
    pub const NONE: Self = Self([u8::MAX; KINDS]);

    pub fn nearest(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind].min(other.0[kind])))
    }

    /// Whether each needed kind is at most so much farther than in `other`.
    pub fn is_about(self, other: Self, needed: Marks, further: u8) -> bool {
        (0..KINDS).all(|kind| needed.0[kind] == 0 || self.0[kind] <= other.0[kind].saturating_add(further))
    }

    /// From the result of an operation on what has these.
    pub fn after(mut self, mark: Option<Mark>) -> Self {
        mark.into_iter().for_each(|mark| self.0[mark as usize] = 0);
        Self(self.0.map(|distance| distance.saturating_add(1)))
    }
}
