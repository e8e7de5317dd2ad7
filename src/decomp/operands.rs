//! What many composites need in order to read their operands and attributes.

use crate::error::Result;
use crate::ir::{Declaration, OperandKey};
use crate::shape::{Axes, resolve_axes};
use crate::tensor::Tensor;

/// What a fused kernel gives: see [`Composite::fused`](crate::ir::Composite::fused).
pub type Fused = Option<Result<Vec<Tensor>>>;

/// An optional operand of a fused kernel.
pub fn given(args: &[Option<Tensor>], position: usize) -> Option<&Tensor> {
    args.get(position)?.as_ref()
}

/// Looks up the operands of a fused kernel by their declared names.
pub fn by_name<'a>(op: &'a dyn Declaration, args: &'a [Option<Tensor>]) -> impl Fn(&str) -> Option<&'a Tensor> {
    move |name| given(args, name.position(op.operands()))
}

/// Resolves distinct axes that may count from the end, and sorts them.
pub fn sorted_axes(axes: &[i64], rank: usize) -> Result<Axes> {
    let mut axes = resolve_axes(axes, rank)?;
    axes.sort_unstable();
    Ok(axes)
}
