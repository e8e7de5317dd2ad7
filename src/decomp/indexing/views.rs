//! Views of a tensor's memory as PyTorch has them, and writing through one.

use crate::error::{Result, ensure};
use crate::ir::{Expr, concat};
use crate::shape::{Dim, Guard, Shape};

/// `whole`, with `part` in place of the elements that `view` picks from it. `view` only moves elements.
pub fn write_through<'g>(
    whole: Expr<'g>,
    part: Expr<'g>,
    view: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
) -> Result<Expr<'g>> {
    let all = whole.builder().iota(whole.shape().numel());
    let picked = view(all.reshape(whole.shape()))?;
    let part = part.broadcast_to(picked.shape()).flatten();
    let is_everything = picked.flatten().value() == all.value();
    Ok(if is_everything { part } else { whole.flatten().scatter(picked.flatten(), part, 0, 0, None) }
        .reshape(whole.shape()))
}

/// `whole`, with `part` in place of as many elements of an axis from `start` on.
pub fn write_run<'g>(whole: Expr<'g>, part: Expr<'g>, axis: usize, start: Dim) -> Expr<'g> {
    let end = start + part.dim(axis);
    concat(&[whole.narrow(axis, 0, start), part, whole.narrow(axis, end, whole.dim(axis) - end)], axis)
}

/// The elements of a list at `offset + Σ index[i] strides[i]`.
pub fn strided(list: Expr, shape: Shape, strides: Shape, offset: Dim) -> Result<Expr> {
    ensure!(shape.rank() == strides.rank(), "the shape {shape} needs a stride for each axis, but they are {strides}");
    let builder = list.builder();
    let first = builder.size(offset).broadcast_to(shape);
    let positions = (0..shape.rank()).fold(first, |sum, axis| sum + builder.positions(shape, axis) * strides[axis]);
    Ok(list.gather(positions, 0, 0))
}

/// The windows of `size` elements that start `step` apart on an axis. That axis counts them, and a new last one is within each.
pub fn windows(x: Expr, axis: usize, size: Dim, step: Dim) -> Result<Expr> {
    let builder = x.builder();
    builder.require(Guard::AtMost(Dim::ONE, step), || format!("the step must be positive, but it is {step}"))?;
    builder.require(Guard::AtMost(size, x.dim(axis)), || format!("a window of {size} does not fit {}", x.ty()))?;
    let starts = builder.iota((x.dim(axis) - size) / step + 1) * step;
    Ok(x.gather(starts.unsqueeze(&[1]) + builder.iota(size), axis, 0).move_axis(axis + 1, x.rank()))
}
