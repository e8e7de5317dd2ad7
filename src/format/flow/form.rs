//! How a slot crosses the edge of a region, as some tensors. Both sides must agree on that.

use std::rc::Rc;

use itertools::Itertools;

use super::packed::{Packed, Packing};
use super::{Sequence, Slot, Slots};
use crate::decomp::quantization::narrow::Format;
use crate::error::Result;
use crate::ir::{Builder, Expr, Values};
use crate::shape::Dim;

#[derive(Clone, Copy)]
pub enum Form {
    Tensor,
    Narrow(Format),
    Absent,
    Refused,
    List(usize),
    Packed(Packing),
}

impl Form {
    pub fn of(slot: &Slot) -> Self {
        match slot {
            Slot::Value(_) => Self::Tensor,
            Slot::Narrow(_, format) => Self::Narrow(*format),
            Slot::Absent => Self::Absent,
            Slot::Refused => Self::Refused,
            Slot::Sequence(sequence) => match &**sequence {
                Sequence::List(items) => Self::List(items.len()),
                Sequence::Packed(packed) => Self::Packed(packed.packing()),
            },
        }
    }

    /// A form that holds both, if there is one. A size that `varies` has a value only inside the region.
    pub fn common(a: &Slot, b: &Slot, varies: impl Fn(Dim) -> bool) -> Option<Self> {
        let agree = |(a, b): (&Expr, &Expr)| a.dtype() == b.dtype() && a.rank() == b.rank();
        match (a, b) {
            (Slot::Refused, _) | (_, Slot::Refused) => Some(Self::Refused),
            (Slot::Absent, Slot::Absent) => Some(Self::Absent),
            (Slot::Value(a), Slot::Value(b)) => agree((a, b)).then_some(Self::Tensor),
            (Slot::Narrow(a, own), Slot::Narrow(b, other)) => {
                (own == other && agree((a, b))).then_some(Self::Narrow(*own))
            }
            (Slot::Sequence(a), Slot::Sequence(b)) => match (&**a, &**b) {
                (Sequence::List(a), Sequence::List(b)) if a.len() == b.len() => {
                    a.iter().zip(b).all(agree).then_some(Self::List(a.len()))
                }
                (a, b) => Sequence::common_packing([a, b], varies).map(Self::Packed),
            },
            _ => None,
        }
    }

    /// Whether its tensors mean the same as the other's.
    pub fn is_like(self, other: Self) -> bool {
        match (self, other) {
            (Self::List(a), Self::List(b)) => a == b,
            (Self::Packed(a), Self::Packed(b)) => a.joined == b.joined,
            _ => std::mem::discriminant(&self) == std::mem::discriminant(&other),
        }
    }
}

/// The tensors of slots in forms that hold them.
pub fn flatten<'g>(builder: &'g Builder, slots: &[Slot<'g>], forms: &[Form]) -> Result<Values<'g>> {
    let mut tensors = Values::new();
    for (slot, &form) in slots.iter().zip(forms) {
        match form {
            Form::Absent | Form::Refused => {}
            Form::Tensor => tensors.push(slot.tensor()?),
            Form::Narrow(_) => tensors.extend(slot.values()),
            Form::List(count) => {
                let item = |position: usize| slot.sequence()?.at(builder.size(position));
                tensors.extend((0..count).map(item).collect::<Result<Values>>()?);
            }
            Form::Packed(packing) => {
                let packed = slot.sequence()?.packed(builder, packing)?;
                tensors.push(packed.whole);
                tensors.extend(packing.joined.map(|_| packed.lengths()));
            }
        }
    }
    Ok(tensors)
}

/// Undoes [`flatten`], and leaves any further tensors.
pub fn unflatten<'g>(tensors: &mut impl Iterator<Item = Expr<'g>>, forms: &[Form]) -> Slots<'g> {
    let mut next = || tensors.next().expect("the forms say how many tensors there are");
    let slot = |form: &Form| match *form {
        Form::Tensor => Slot::Value(next()),
        Form::Narrow(format) => Slot::Narrow(next(), format),
        Form::Absent => Slot::Absent,
        Form::Refused => Slot::Refused,
        Form::List(count) => Sequence::List((0..count).map(|_| next()).collect_vec()).into(),
        Form::Packed(Packing { joined, .. }) => {
            let whole = next();
            let packed = joined.map_or_else(|| Packed::along(whole, 0), |axis| Packed::parts(whole, axis, next()));
            Slot::Sequence(Rc::new(Sequence::Packed(packed)))
        }
    };
    forms.iter().map(slot).collect()
}
