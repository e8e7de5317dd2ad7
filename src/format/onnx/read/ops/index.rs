//! Gathers and scatters.

use super::{Node, Rules, one};
use crate::decomp::elementary::floor_mod;
use crate::decomp::index::{self, Combine, gather_elements, gather_nd, scatter_nd, take};
use crate::error::{Result, bail, ensure};
use crate::ir::{Values, select};
use crate::shape::resolve_axis;
use crate::tensor::DType;

pub const RULES: Rules = &[
    ("Gather", |n| one(take(n.x()?, n.input(1)?, n.axis(0)?)?)),
    ("GatherElements", |n| one(gather_elements(n.x()?, n.input(1)?, n.axis(0)?)?)),
    ("GatherND", |n| one(gather_nd(n.x()?, n.input(1)?, n.or("batch_dims", 0)?)?)),
    ("OneHot", one_hot),
    ("ReverseSequence", reverse_sequence),
    ("Scatter", scatter_elements),
    ("ScatterElements", scatter_elements),
    ("ScatterND", |n| one(scatter_nd(n.x()?, n.input(1)?, n.input(2)?, n.or("reduction", Combine::Replace)?)?)),
    ("TensorScatter", tensor_scatter),
];

fn scatter_elements<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    one(index::scatter_elements(n.x()?, n.input(1)?, n.input(2)?, n.axis(0)?, n.or("reduction", Combine::Replace)?)?)
}

fn one_hot<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (indices, depth) = (n.x()?.cast(DType::I64), n.input(1)?.cast(DType::I64));
    let Some(&[size]) = depth.sizes().as_deref() else { return Err(n.unfixed(depth)) };
    let (axis, values) = (resolve_axis(n.or("axis", -1)?, indices.rank() + 1)?, n.input(2)?.reshape([2]));
    // Before opset 11, a negative index names no position.
    let indices = if n.version < 11 { indices } else { index::wrapped(indices, size)? };
    one(select(index::one_hot(indices, size, axis), values.at(0, 1), values.at(0, 0)))
}

fn reverse_sequence<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, batch) = (n.x()?, n.or("batch_axis", 1usize)?);
    let fits = x.rank() >= 2 && batch <= 1 && n.or("time_axis", 0usize)? == 1 - batch;
    ensure!(fits, "the batch and the time must be the first two axes of {}", x.ty());
    one(index::reverse_sequences(x.move_axis(batch, 0), n.input(1)?).move_axis(0, batch))
}

fn tensor_scatter<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (cache, update, axis) = (n.x()?, n.input(1)?, n.axis(-2)?);
    ensure!(
        axis > 0 && update.rank() == cache.rank(),
        "{} cannot be written along axis {axis} of {}",
        update.ty(),
        cache.ty()
    );
    let steps = n.builder.positions([cache.dim(0), update.dim(axis)].into(), 1);
    let places = n.optional(2).map_or(steps, |starts| steps + starts.spread(steps.shape(), &[1]));
    let places = match n.get::<String>("mode")?.as_deref() {
        None | Some("linear") => places,
        Some("circular") => floor_mod(places, n.builder.size(cache.dim(axis))),
        Some(other) => bail!("the mode must be linear or circular, but it is {other:?}"),
    };
    one(cache.scatter(places, update, axis, 1, None))
}
