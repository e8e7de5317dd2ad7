//! Gathers and scatters.

use itertools::Itertools;

use super::attributes::Words;
use super::node::{Node, one};
use super::table::Table;
use crate::decomp::indexing::index::{self, Combine, gather_elements, gather_nd, scatter_nd, take};
use crate::decomp::indexing::tables::UpdateCache;
use crate::error::{Result, ensure};
use crate::ir::{Values, select, stack};
use crate::shape::{Dim, Shape, resolve_axis};
use crate::tensor::{DType, Tensor};

attributes! {
    UpdateCache { axis: "axis", circular: "mode" as Words(&[("linear", false), ("circular", true)]) }
}

pub fn declare(ops: &mut Table) {
    ops.op("Gather", |n| one(take(n.x()?, n.input(1)?, n.axis(0)?)?));
    ops.op("GatherElements", |n| one(gather_elements(n.x()?, n.input(1)?, n.axis(0)?)?));
    ops.op("GatherND", |n| one(gather_nd(n.x()?, n.input(1)?, n.or("batch_dims", 0)?)?));
    ops.op("NonZero", non_zero);
    ops.op("OneHot", one_hot);
    ops.op("ReverseSequence", reverse_sequence);
    ops.op("Scatter", scatter_elements);
    ops.op("ScatterElements", scatter_elements);
    ops.op("ScatterND", |n| one(scatter_nd(n.x()?, n.input(1)?, n.input(2)?, n.or("reduction", Combine::Replace)?)?));
    ops.alike::<UpdateCache>("TensorScatter").since(24);
}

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
    let indices = n.x()?.cast(DType::I64);
    let depth = n.input(1)?.cast(DType::I64);
    let Some(&[size]) = depth.sizes().as_deref() else { return Err(n.unfixed(depth)) };
    let axis = resolve_axis(n.or("axis", -1)?, indices.rank() + 1)?;
    let values = n.input(2)?.reshape([2]);
    // Before opset 11, a negative index names no position.
    let indices = if n.version < 11 { indices } else { index::wrapped(indices, size)? };
    one(select(index::one_hot(indices, size, axis), values.at(0, 1), values.at(0, 0)))
}

fn reverse_sequence<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let batch = n.or("batch_axis", 1usize)?;
    let fits = x.rank() >= 2 && batch <= 1 && n.or("time_axis", 0usize)? == 1 - batch;
    ensure!(fits, "the batch and the time must be the first two axes of {}", x.ty());
    one(index::reverse_sequences(x.move_axis(batch, 0), n.input(1)?).move_axis(0, batch))
}
