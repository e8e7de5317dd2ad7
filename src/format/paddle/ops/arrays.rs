//! Arrays of tensors, which are what Python's lists become. The first result of an op that changes one is the array.

use smallvec::smallvec;

use super::Site;
use crate::error::Result;
use crate::format::flow::{Sequence, Slot, Slots};
use crate::shape::{Dim, Guard};

pub type ArrayRule = for<'g> fn(&Site<'_, 'g>) -> Result<Slots<'g>>;

pub fn array_rule(name: &str) -> Option<ArrayRule> {
    Some(match name {
        "create_array" => |op| {
            op.ignore(&["dtype"]);
            Ok(smallvec![Sequence::EMPTY.into()])
        },
        "assign_array" => |op| Ok(smallvec![op.array(0)?.clone().into()]),
        "array_length" => |op| Ok(smallvec![Slot::Value(op.builder.sizes([op.array(0)?.count()]))]),
        "array_read" | "slice_array_dense" => |op| Ok(smallvec![Slot::Value(op.array(0)?.at(op.joined(1)?)?)]),
        "array_write" => write,
        "array_pop" => |op| {
            let position = op.builder.size(op.attr::<i64>("index")?);
            Ok(smallvec![op.array(0)?.erase(position)?.into(), Slot::Value(op.array(0)?.at(position)?)])
        },
        "slice_array" => slice,
        "array_to_tensor" => {
            |op| Ok(smallvec![Slot::Value(op.array(0)?.concat(op.attr("axis")?, op.attr("use_stack")?)?)])
        }
        _ => return None,
    })
}

/// Replaces an item, or adds one at the end.
fn write<'g>(op: &Site<'_, 'g>) -> Result<Slots<'g>> {
    let array = op.array(0)?;
    let count = array.count();
    let place = op.size(2)?;
    for guard in [Guard::AtMost(Dim::ZERO, place), Guard::AtMost(place, count)] {
        op.builder.require(guard, || format!("it cannot write at {place} of an array of {count}"))?;
    }
    let item = Sequence::List(vec![op.input(1)?]);
    Ok(smallvec![array.splice(op.builder, [place, (place + 1).minimum(count)], &item)?.into()])
}

fn slice<'g>(op: &Site<'_, 'g>) -> Result<Slots<'g>> {
    let array = op.array(0)?;
    let count = array.count();
    let clamped = |bound: Dim| (bound + count * bound.less_than(0)).maximum(0).minimum(count);
    let end = clamped(op.size(2)?);
    let start = clamped(op.size(1)?).minimum(end);
    let head = array.splice(op.builder, [end, count], &Sequence::EMPTY)?;
    Ok(smallvec![head.splice(op.builder, [Dim::ZERO, start], &Sequence::EMPTY)?.into()])
}
