//! Gathers and scatters.

use super::attributes::Words;
use super::node::{Node, one};
use super::table::Table;
use crate::decomp::indexing::index::{self, Combine, gather_elements, gather_nd, scatter_nd, take};
use crate::decomp::indexing::tables::UpdateCache;
use crate::error::{Result, ensure};
use crate::ir::{Values, select};
use crate::shape::resolve_axis;
use crate::tensor::DType;

attributes! {
    UpdateCache { axis: "axis", circular: "mode" as Words(&[("linear", false), ("circular", true)]) }
}

pub fn declare(ops: &mut Table) {
    ops.op("Gather", |n| one(take(n.x()?, n.input(1)?, n.axis(0)?)?));
    ops.op("GatherElements", |n| one(gather_elements(n.x()?, n.input(1)?, n.axis(0)?)?));
    ops.op("GatherND", |n| one(gather_nd(n.x()?, n.input(1)?, n.or("batch_dims", 0)?)?));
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

fn one_hot<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let indices = n.x()?.cast(DType::I64);
    let size = n.input(1)?.reshape([1]).cast(DType::I64).computed_sizes()?[0];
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
