//! Slices as the frameworks state them, with bounds to clamp and parts that fill an axis.

use itertools::Itertools;

use super::reshape::is_read_from_data;
use crate::error::{Error, Result, ensure};
use crate::ir::Expr;
use crate::shape::{Dim, Guard, MAX_SIZE};
use crate::tensor::DType;

/// A bound this far out stands for the end of a dynamic axis, as `i32::MAX` does in some exporters.
const FAR: i64 = 1_000_000_000;

/// Python's `x[start:end:step]` along one axis: a negative bound counts from the end, and bounds are clamped.
pub fn slice_clamped(x: Expr, axis: usize, [start, end]: [Dim; 2], step: i64) -> Result<Expr> {
    ensure!(step != 0, "a slice's step must not be 0");
    let size = x.dim(axis);
    let modest = |bound: Dim| match bound.known().is_some() || is_read_from_data(bound) {
        true => bound.maximum(-MAX_SIZE - 1).minimum(MAX_SIZE),
        false => bound,
    };
    // Going backward is going forward over the reverse, where position `i` is `-1 - i`.
    let (x, bounds) = match step < 0 {
        true => (x.reverse(&[axis]), [start, end].map(|bound| -modest(bound) - 1)),
        false => (x, [start, end].map(modest)),
    };
    let from_start = |bound: Dim| match bound.known() {
        Some(far) if far.abs() >= FAR && size.known().is_none() => {
            x.builder().require(Guard::AtMost(size, far.abs().min(MAX_SIZE).into()), String::new)?;
            Ok::<_, Error>(if far < 0 { Dim::ZERO } else { size })
        }
        _ => Ok((bound + size * bound.less_than(0)).maximum(0)),
    };
    let start = from_start(bounds[0])?;
    let end = from_start(bounds[1])?;
    let step = step.unsigned_abs().min(MAX_SIZE as u64) as usize;
    let count = (end.minimum(size) - start).div_ceil(step).maximum(0);
    let is_long = bounds.iter().any(|&bound| x.builder().depends_on_data(bound));
    Ok(x.strided(axis, start.minimum(size), if is_long { x.builder().abbreviate(count) } else { count }, step))
}

/// The same slice, if only its place is computed and it provably lies within the axis. Its shape then needs no size from
/// the run. `first` gives the start as a tensor.
pub fn sliding_window<'g>(
    x: Expr<'g>,
    axis: usize,
    [start, end]: [Dim; 2],
    step: i64,
    first: impl FnOnce() -> Result<Expr<'g>>,
) -> Result<Option<Expr<'g>>> {
    let builder = x.builder();
    let length = end - start;
    let slides = builder.depends_on_data(start) && !builder.depends_on_data(length) && (1..=MAX_SIZE).contains(&step);
    let is_within = || {
        [start, length].iter().all(|&size| Dim::ZERO.surely_at_most(size))
            && builder.with_limits(end).surely_at_most(x.dim(axis))
    };
    if !(slides && is_within()) {
        return Ok(None);
    }
    Ok(Some(x.gather(builder.iota(length.div_ceil(step)) * step + first()?.cast(DType::I64), axis, 0)))
}

/// Cuts an axis into parts of these sizes, which must fill it.
pub fn split<'g>(x: Expr<'g>, axis: usize, sizes: &[Dim]) -> Result<Vec<Expr<'g>>> {
    let fills = Guard::Equal(sizes.iter().copied().sum(), x.dim(axis));
    x.builder().require(fills, || format!("the parts {sizes:?} do not fill axis {axis} of {}", x.ty()))?;
    let starts = sizes.iter().scan(Dim::ZERO, |start, &size| Some(std::mem::replace(start, *start + size)));
    Ok(starts.zip(sizes).map(|(start, &size)| x.narrow(axis, start, size)).collect_vec())
}
