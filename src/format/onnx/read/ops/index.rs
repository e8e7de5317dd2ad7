//! Gathers and scatters.

use itertools::Itertools;

use super::{Node, Rules, one};
use crate::decomp::indexing::index::{self, Combine, gather_elements, gather_nd, scatter_nd, take};
use crate::decomp::math::elementary::floor_mod;
use crate::error::{Result, bail, ensure};
use crate::ir::{Values, select, stack};
use crate::shape::{Dim, Shape, resolve_axis};
use crate::tensor::{DType, Tensor};

pub const RULES: Rules = &[
    ("Gather", |n| one(take(n.x()?, n.input(1)?, n.axis(0)?)?)),
    ("GatherElements", |n| one(gather_elements(n.x()?, n.input(1)?, n.axis(0)?)?)),
    ("GatherND", |n| one(gather_nd(n.x()?, n.input(1)?, n.or("batch_dims", 0)?)?)),
    ("NonZero", non_zero),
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

/// Where the count follows from sizes and constants. Before it had Range, PyTorch counted with NonZero over ones.
fn non_zero<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    ensure!(x.rank() > 0, "x must have an axis");
    let flat = match x.splat() {
        Some(value) => n.builder.iota(if value.to_f64() == 0.0 { Dim::ZERO } else { x.shape().numel() }),
        None if x.deciding_sizes().is_some_and(|sizes| !sizes.is_empty()) => return Err(n.unfixed(x)),
        None => {
            let known = x.constant().ok_or_else(|| n.refuse("a result whose size depends on data"))?;
            let found: Vec<_> = known.scalars().positions(|value| value.to_f64() != 0.0).map(|at| at as i64).collect();
            n.builder.constant(Tensor::new(&[found.len()], found))
        }
    };
    let along = |axis: usize| flat / Shape::from(&x.shape()[axis + 1..]).numel().maximum(1) % x.dim(axis).maximum(1);
    one(if x.rank() == 1 { flat.unsqueeze(&[0]) } else { stack(&(0..x.rank()).map(along).collect_vec(), 0) })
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
