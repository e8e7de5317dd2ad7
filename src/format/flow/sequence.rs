//! A sequence of tensors, and what the readers do with one.

use std::fmt;

use itertools::Itertools;

use super::packed::{Packed, Packing, place};
use crate::decomp::indexing::index::{take, wrapped};
use crate::error::{Error, Result, error};
use crate::ir::{Builder, Expr, Type, concat, stack};
use crate::shape::{Dim, Shape, resolve_axis};
use crate::values;

#[derive(Clone)]
pub enum Sequence<'g> {
    List(Vec<Expr<'g>>),
    Packed(Packed<'g>),
}

impl<'g> Sequence<'g> {
    pub const EMPTY: Self = Self::List(Vec::new());

    pub fn count(&self) -> Dim {
        match self {
            Self::List(items) => items.len().into(),
            Self::Packed(packed) => packed.count,
        }
    }

    /// The item at a position, which may count from the end.
    pub fn at(&self, position: Expr<'g>) -> Result<Expr<'g>> {
        let position = position.reshape(Shape::scalar());
        let items = match self {
            Self::Packed(packed) => return packed.at(position),
            Self::List(items) => items,
        };
        let count = self.count();
        if position.decided().is_some() || items.is_empty() {
            let known = place(position, count, count - 1)?.known().and_then(|place| items.get(place as usize));
            return known.copied().ok_or_else(empty);
        }
        if items.iter().map(|item| item.ty()).all_equal() {
            return take(stack(items, 0), position, 0);
        }
        if !items.iter().map(|item| item.rank()).all_equal() {
            return Err(self.unpackable().needing_all(position.needs().unwrap_or_default()));
        }
        // Looking the position up checks it.
        choose(items, position.builder().iota(count).gather(wrapped(position, count)?, 0, 0))
    }

    /// With an item before this position, or else at the end.
    pub fn insert(&self, item: Expr<'g>, position: Option<Expr<'g>>) -> Result<Self> {
        let count = self.count();
        let place = position.map_or(Ok(count), |position| place(position, count, count))?;
        self.splice(item.builder(), [place, place], &Self::List(vec![item]))
    }

    /// Without the item at this position.
    pub fn erase(&self, position: Expr<'g>) -> Result<Self> {
        let place = place(position, self.count(), self.count() - 1)?;
        self.splice(position.builder(), [place, place + 1], &Self::EMPTY)
    }

    /// With other items in place of those from one position up to another. Both are within it.
    pub fn splice(&self, builder: &'g Builder, [first, end]: [Dim; 2], other: &Self) -> Result<Self> {
        if let (Self::List(items), Self::List(others)) = (self, other)
            && let Some(&[first, end]) = Shape::from([first, end]).known().as_deref()
        {
            return Ok(Self::List([&items[..first], others, &items[end..]].concat()));
        }
        if self.count() == 0 {
            return Ok(other.clone());
        }
        let packing = Self::common_packing([self, other], |_| false)
            .ok_or_else(|| self.unpackable().needing_all(builder.needs_of(first).unwrap_or_default()))?;
        let own = self.packed(builder, packing)?;
        let parts = [own.between(Dim::ZERO, first), other.packed(builder, packing)?, own.between(end, own.count)];
        let filled = parts.into_iter().filter(|part| part.count != 0).collect_vec();
        Ok(Self::Packed(Packed::chain(if filled.is_empty() { &parts } else { &filled })))
    }

    /// Its items joined along one of their axes, or along a new one.
    pub fn concat(&self, axis: i64, is_new: bool) -> Result<Expr<'g>> {
        match self {
            Self::List(items) if items.is_empty() => Err(empty()),
            Self::List(items) if is_new => Ok(stack(items, resolve_axis(axis, items[0].rank() + 1)?)),
            Self::List(items) => Ok(concat(items, resolve_axis(axis, items[0].rank())?)),
            Self::Packed(packed) => {
                let axis = resolve_axis(axis, packed.packing().item.shape.rank() + usize::from(is_new))?;
                Ok(if is_new { packed.stacked()?.move_axis(0, axis) } else { packed.repacked(Some(axis))?.whole })
            }
        }
    }

    pub(super) fn packed(&self, builder: &'g Builder, packing: Packing) -> Result<Packed<'g>> {
        match self {
            Self::List(items) => Ok(Packed::of(builder, items, packing)),
            Self::Packed(packed) => packed.repacked(packing.joined),
        }
    }

    /// A packing that holds the items of both, if there is one. A size that `varies` may differ from itself.
    pub(super) fn common_packing(sequences: [&Self; 2], varies: impl Fn(Dim) -> bool) -> Option<Packing> {
        let packings = |sequence: &Self| match sequence {
            Self::List(items) => items.iter().map(|item| Packing { item: item.ty(), joined: None }).collect(),
            Self::Packed(packed) => vec![packed.packing()],
        };
        let all = sequences.into_iter().flat_map(packings).collect_vec();
        let first = all.first()?.item;
        if !all.iter().all(|other| other.item.dtype == first.dtype && other.item.shape.rank() == first.shape.rank()) {
            return None;
        }
        let axes = || 0..first.shape.rank();
        let sizes = |axis: usize| all.iter().map(move |packing| packing.item.shape[axis]);
        let differs = |axis: &usize| sizes(*axis).any(|size| size.equals(first.shape[*axis]) == Some(false));
        let may_differ = |axis: &usize| !sizes(*axis).all_equal() || sizes(*axis).any(&varies);
        let joined = all.iter().find_map(|packing| packing.joined);
        let joined = joined.or_else(|| axes().find(differs)).or_else(|| axes().find(may_differ));
        let settled = |axis: usize| sizes(axis).find(|&size| !varies(size)).unwrap_or(Dim::ZERO);
        let item = Type::new(first.dtype, axes().map(settled).collect_vec());
        axes().filter(differs).all(|axis| Some(axis) == joined).then_some(Packing { item, joined })
    }

    fn unpackable(&self) -> Error {
        error!("the tensors of {self} differ too much for a position or a length that only a run can give")
    }
}

/// It is an error of sizes, so that a branch which no run takes may hold it.
fn empty() -> Error {
    error!("the sequence is empty").of_sizes()
}

/// One of some tensors of differing shapes, by a binary search.
fn choose<'g>(items: &[Expr<'g>], position: Expr<'g>) -> Result<Expr<'g>> {
    let (early, late) = items.split_at(items.len() / 2);
    if early.is_empty() {
        return Ok(late[0]);
    }
    let middle = early.len() as i64;
    let half =
        |is_early| Ok(values![if is_early { choose(early, position)? } else { choose(late, position - middle)? }]);
    Ok(position.builder().branch(position.lt(middle), half)?[0])
}

impl fmt::Display for Sequence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::List(items) if items.is_empty() => f.write_str("an empty sequence"),
            Self::List(items) => {
                write!(f, "a sequence of {}", items.iter().map(|item| item.ty()).unique().take(3).format(" and "))
            }
            Self::Packed(packed) => {
                let item = packed.packing().item;
                write!(f, "a sequence of {} of rank {}", item.dtype, item.shape.rank())
            }
        }
    }
}
