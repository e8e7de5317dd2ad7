//! What many composites need in order to read their operands and attributes.

use crate::error::Result;
use crate::shape::{Axes, resolve_axes};
use crate::tensor::Tensor;

/// What a fused kernel gives: see [`Composite::fused`](crate::ir::Composite::fused).
pub type Fused = Option<Result<Vec<Tensor>>>;

/// An optional operand of a fused kernel.
pub fn given(args: &[Option<Tensor>], position: usize) -> Option<&Tensor> {
    args.get(position)?.as_ref()
}

/// Resolves distinct axes that may count from the end, and sorts them.
pub fn sorted_axes(axes: &[i64], rank: usize) -> Result<Axes> {
    let mut axes = resolve_axes(axes, rank)?;
    axes.sort_unstable();
    Ok(axes)
}
