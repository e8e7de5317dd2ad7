//! A sequence in one tensor: stacked along an axis, or joined along one on which its items may differ.

use itertools::Itertools;

use crate::decomp::indexing::index::take;
use crate::error::{Result, ensure};
use crate::ir::{Builder, Expr, Type, concat, stack};
use crate::shape::{Dim, Guard};
use crate::tensor::DType;

#[derive(Clone, Copy)]
pub struct Packed<'g> {
    pub(super) whole: Expr<'g>,
    axis: usize,
    pub(super) count: Dim,
    cuts: Cuts<'g>,
}

/// How the axis is shared among the items.
#[derive(Clone, Copy)]
enum Cuts<'g> {
    /// Each has one position, and lacks the axis.
    Stacked,
    /// Each is this long, but the last may be shorter.
    Every(Dim),
    Lengths(Expr<'g>),
}

/// How a sequence is to be packed.
#[derive(Clone, Copy)]
pub struct Packing {
    /// The type of an item. Its size on the joined axis means nothing.
    pub item: Type,
    /// The axis on which items may differ. With none they are stacked.
    pub joined: Option<usize>,
}

impl<'g> Packed<'g> {
    /// The tensor at each position of an axis.
    pub fn along(whole: Expr<'g>, axis: usize) -> Self {
        Self { whole, axis, count: whole.dim(axis), cuts: Cuts::Stacked }
    }

    /// Parts of one size, and what is left.
    pub fn chunks(whole: Expr<'g>, axis: usize, size: Dim) -> Self {
        Self { whole, axis, count: whole.dim(axis).div_ceil(size.maximum(1)), cuts: Cuts::Every(size) }
    }

    /// Parts of these lengths, which fill the axis.
    pub fn parts(whole: Expr<'g>, axis: usize, lengths: Expr<'g>) -> Self {
        Self { whole, axis, count: lengths.dim(0), cuts: Cuts::Lengths(lengths) }
    }

    pub(super) fn of(builder: &'g Builder, items: &[Expr<'g>], Packing { item, joined }: Packing) -> Self {
        let nothing = |shape| builder.full(Type { shape, ..item }, 0);
        match (joined, items) {
            (None, []) => Self::along(nothing(item.shape.splice(0..0, &[Dim::ZERO])), 0),
            (None, _) => Self::along(stack(items, 0), 0),
            (Some(axis), _) => {
                let whole = if items.is_empty() { nothing(item.shape.with(axis, 0)) } else { concat(items, axis) };
                Self::parts(whole, axis, builder.sizes(items.iter().map(|item| item.dim(axis)).collect_vec()))
            }
        }
    }

    pub(super) fn packing(self) -> Packing {
        match self.cuts {
            Cuts::Stacked => {
                Packing { item: Type::new(self.whole.dtype(), self.whole.shape().without(&[self.axis])), joined: None }
            }
            Cuts::Every(_) | Cuts::Lengths(_) => Packing { item: self.whole.ty(), joined: Some(self.axis) },
        }
    }

    /// How much of the axis each item has.
    pub(super) fn lengths(self) -> Expr<'g> {
        let builder = self.whole.builder();
        match self.cuts {
            Cuts::Stacked => builder.full(Type::new(DType::I64, [self.count]), 1),
            Cuts::Every(size) => (-(builder.iota(self.count) * size) + self.whole.dim(self.axis)).minimum(size),
            Cuts::Lengths(lengths) => lengths,
        }
    }

    /// Where an item starts on the axis.
    fn offset(self, position: Dim) -> Dim {
        let total = self.whole.dim(self.axis);
        match self.cuts {
            _ if position == self.count => total,
            _ if position == 0 => position,
            Cuts::Stacked => position,
            Cuts::Every(size) => (position * size).minimum(total),
            Cuts::Lengths(lengths) => lengths.narrow(0, 0, position).sum(&[0]).to_size("offset"),
        }
    }

    /// The items from one position up to another.
    pub(super) fn between(self, first: Dim, end: Dim) -> Self {
        let start = self.offset(first);
        let whole = self.whole.narrow(self.axis, start, self.offset(end) - start);
        let cuts = match self.cuts {
            Cuts::Lengths(lengths) => Cuts::Lengths(lengths.narrow(0, first, end - first)),
            cuts => cuts,
        };
        Self { whole, count: end - first, cuts, ..self }
    }

    /// The item at a 0-D position.
    pub(super) fn at(self, position: Expr<'g>) -> Result<Expr<'g>> {
        if let Cuts::Stacked = self.cuts {
            return take(self.whole, position, self.axis);
        }
        let position = place(position, self.count, self.count - 1)?;
        Ok(self.between(position, position + 1).whole)
    }

    /// The items along a new first axis. They must have one shape.
    pub(super) fn stacked(self) -> Result<Expr<'g>> {
        let total = self.whole.dim(self.axis);
        let length = match self.cuts {
            Cuts::Stacked => return Ok(self.whole.move_axis(self.axis, 0)),
            Cuts::Every(size) => size.minimum(total),
            Cuts::Lengths(lengths) => lengths.max(&[0]).maximum(0).to_size("length"),
        };
        let is_even = Guard::Equal(self.count * length, total);
        self.whole.builder().require(is_even, || "the tensors of the sequence must have one shape".to_owned())?;
        Ok(self.whole.split_axis(self.axis, &[self.count, length]).move_axis(self.axis, 0))
    }

    /// The same items, joined along one of their axes or else stacked along a new first one.
    pub(super) fn repacked(self, joined: Option<usize>) -> Result<Self> {
        if joined.is_some() && joined == self.packing().joined {
            return Ok(self);
        }
        let stacked = self.stacked()?;
        let Some(axis) = joined else { return Ok(Self::along(stacked, 0)) };
        let whole = stacked.move_axis(0, axis).merge_axes(axis..axis + 2);
        Ok(Self { whole, axis, count: self.count, cuts: Cuts::Every(stacked.dim(axis + 1)) })
    }

    /// Sequences that are packed alike, one after the other.
    pub(super) fn chain(parts: &[Self]) -> Self {
        let axis = parts[0].axis;
        let whole = concat(&parts.iter().map(|part| part.whole).collect_vec(), axis);
        match parts[0].cuts {
            Cuts::Stacked => Self::along(whole, axis),
            _ => Self::parts(whole, axis, concat(&parts.iter().map(|part| part.lengths()).collect_vec(), 0)),
        }
    }
}

/// A position in a sequence of `count` items, which may count from its end and is at most `last`.
pub(super) fn place(position: Expr, count: Dim, last: Dim) -> Result<Dim> {
    let is_number = position.dtype().is_integer() && position.shape().numel() == 1;
    ensure!(is_number, "a position must be one integer, but it is {}", position.ty());
    let given = position.computed_sizes()?[0];
    let place = given + count * given.less_than(0);
    for guard in [Guard::AtMost(Dim::ZERO, place), Guard::AtMost(place, last)] {
        position.builder().require(guard, || format!("position {given} is out of range for a sequence of {count}"))?;
    }
    Ok(place)
}
