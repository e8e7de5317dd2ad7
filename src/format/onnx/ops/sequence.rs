//! The ops on sequences and optionals. Their rules see every kind of operand, and give one result.

use super::node::Node;
use crate::decomp::indexing::slice::split;
use crate::error::{Result, bail, ensure};
use crate::format::flow::{Packed, Sequence, Slot};
use crate::ir::select;
use crate::shape::{Dim, Guard};
use crate::tensor::DType;

pub type SlotRule = for<'g> fn(&Node<'_, '_, 'g>, &[Slot<'g>]) -> Result<Slot<'g>>;

pub const RULES: [(&str, SlotRule); 12] = [
    ("ConcatFromSequence", |n, inputs| {
        first(inputs).sequence()?.concat(n.required("axis")?, n.flag("new_axis", false)?).map(Slot::Value)
    }),
    ("Identity", present),
    ("Optional", |n, inputs| {
        n.ignore(&["type"]);
        n.optional(0);
        Ok(first(inputs).clone())
    }),
    ("OptionalGetElement", present),
    ("OptionalHasElement", |n, inputs| {
        n.optional(0);
        Ok(Slot::Value(n.builder.scalar(DType::Bool, !matches!(first(inputs), Slot::Absent))))
    }),
    ("SequenceAt", |n, inputs| first(inputs).sequence()?.at(n.input(1)?).map(Slot::Value)),
    ("SequenceConstruct", |n, _| Ok(Sequence::List(n.all()?.into_vec()).into())),
    ("SequenceEmpty", |n, _| {
        n.ignore(&["dtype"]);
        Ok(Sequence::EMPTY.into())
    }),
    ("SequenceErase", |n, inputs| {
        Ok(first(inputs).sequence()?.erase(n.optional(1).unwrap_or(n.builder.size(-1)))?.into())
    }),
    ("SequenceInsert", |n, inputs| Ok(first(inputs).sequence()?.insert(n.input(1)?, n.optional(2))?.into())),
    ("SequenceLength", |n, inputs| Ok(Slot::Value(n.builder.size(first(inputs).sequence()?.count())))),
    ("SplitToSequence", |n, _| split_to_sequence(n).map(Slot::from)),
];

fn first<'a, 'g>(inputs: &'a [Slot<'g>]) -> &'a Slot<'g> {
    inputs.first().unwrap_or(&Slot::Absent)
}

fn present<'g>(n: &Node<'_, '_, 'g>, inputs: &[Slot<'g>]) -> Result<Slot<'g>> {
    n.optional(0);
    match first(inputs) {
        Slot::Absent if n.proto.op_type == "OptionalGetElement" => bail!("the optional is empty"),
        Slot::Absent if n.proto.input.first().is_none_or(String::is_empty) => bail!("it lacks input 0"),
        slot => Ok(slot.clone()),
    }
}

fn split_to_sequence<'g>(n: &Node<'_, '_, 'g>) -> Result<Sequence<'g>> {
    let x = n.x()?;
    let axis = n.axis(0)?;
    let keeps_axis = n.flag("keepdims", true)?;
    Ok(Sequence::Packed(match n.optional(1) {
        None if keeps_axis => Packed::chunks(x, axis, Dim::ONE),
        None => Packed::along(x, axis),
        Some(size) if size.rank() == 0 => {
            let size = n.size(1)?;
            let is_positive = Guard::AtMost(x.dim(axis).minimum(1), size);
            n.builder.require(is_positive, || format!("it cannot split into parts of {size}"))?;
            Packed::chunks(x, axis, size)
        }
        Some(sizes) if sizes.shape().is_static() => return Ok(Sequence::List(split(x, axis, &n.sizes(1)?)?)),
        Some(sizes) => {
            ensure!(sizes.rank() == 1, "its sizes must be a list, but they are {}", sizes.ty());
            let lengths = sizes.cast(DType::I64);
            // A negative length is counted as too long.
            let total = select(lengths.lt(0), x.dim(axis) + 1, lengths).sum(&[0]).to_size("total");
            Packed::parts(x.assume_shape(x.shape().with(axis, total)), axis, lengths)
        }
    }))
}
