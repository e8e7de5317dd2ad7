//! The rewrites. Each holds for NaN, the infinities, the sign of a zero, empty tensors and sizes of 1, and has a test on them.
//!
//! They all point one way, so that they end: broadcasts, transposes, reshapes and negations move toward the outputs,
//! where they meet their like or a `dot`. Operands are never regrouped, and never swapped.

mod algebra;
mod contraction;
mod layout;
mod windows;

use egg::Id;

use super::egraph::{Class, Match, Rewriter, Rule};
use crate::ir::{Prim, Unary};
use crate::shape::{Axes, sorted};

macro_rules! rules {
    ($($module:ident: $($name:ident),+;)+) => {
        &[$($(Rule { #[cfg(test)] name: stringify!($name), apply: $module::$name }),+),+]
    };
}

pub const RULES: &[Rule] = rules! {
    algebra: neutral_operand, absorbing_operand, same_operands, double_negation, absorb_negation, lift_negation,
        small_power, exact_reciprocal, known_selection, exact_cast;
    layout: join_layouts, transpose_of_ones, transpose_of_broadcast, reshape_of_broadcast,
        reshape_of_transpose, compute_before_broadcast, compute_before_transpose, compute_before_reshape;
    contraction: dot_of_transpose, transpose_of_dot, dot_of_reshape, reduce_ones, reduce_of_transpose, reduce_of_reshape;
    windows: window_of_transpose, slice_of_slice, slice_of_broadcast, slice_of_concat, slice_of_pad, pad_of_pad,
        sum_of_pads, concat_of_slices, concat_of_concat, gather_of_range;
};

impl Class {
    fn transposed(&self) -> Option<(Id, &Axes)> {
        self.find(|prim, x| if let Prim::Transpose(permutation) = prim { Some((x[0], permutation)) } else { None })
    }

    fn broadcast(&self) -> Option<(Id, &Axes)> {
        self.find(|prim, x| if let Prim::Broadcast { axes, .. } = prim { Some((x[0], axes)) } else { None })
    }

    fn reshaped(&self) -> Option<Id> {
        self.find(|prim, x| matches!(prim, Prim::Reshape(_)).then(|| x[0]))
    }

    fn unary(&self, op: Unary) -> Option<Id> {
        self.find(|prim, x| matches!(prim, Prim::Unary(found) if *found == op).then(|| x[0]))
    }
}

/// The permutation that puts tensor axes labelled `have` into the order of the labels in `want`.
fn reorder(have: &[usize], want: &[usize]) -> Option<Axes> {
    want.iter().map(|label| have.iter().position(|other| other == label)).collect()
}
