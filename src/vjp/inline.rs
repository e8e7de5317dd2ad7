//! The pull-back of a function in the middle of a graph, for a reader whose format has gradients as ops.

use super::{Selection, differentiate};
use crate::GradOptions;
use crate::error::Result;
use crate::ir::{Builder, Expr, Values};

/// The gradient of `forward` for each of its float operands, given the cotangent of its result.
pub fn pull_back<'g, const N: usize>(
    cotangent: Expr<'g>,
    operands: [Expr<'g>; N],
    forward: impl for<'h> FnOnce([Expr<'h>; N]) -> Result<Expr<'h>>,
) -> Result<Values<'g>> {
    let builder = cotangent.builder();
    builder.status()?;
    let scratch = Builder::new();
    let result =
        forward(std::array::from_fn(|position| scratch.input(format!("x{position}"), operands[position].ty())))?;
    let ty = result.ty();
    let graph = scratch.finish([("y", result)])?;
    let both = differentiate(&graph, &Selection::new(&graph, &GradOptions::default())?)?;
    let cotangent = cotangent.cast(ty.dtype);
    let cotangent =
        if cotangent.rank() > ty.shape.rank() { cotangent.reshape(ty.shape) } else { cotangent.broadcast_to(ty.shape) };
    let inputs: Values = operands.into_iter().chain([cotangent]).collect();
    Ok(builder.inline_here(&both, &inputs)?[1..].into())
}
