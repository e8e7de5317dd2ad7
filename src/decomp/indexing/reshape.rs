//! New shapes as the frameworks state them, with sizes to infer, to copy, to drop and to repeat.

use std::cell::LazyCell;

use itertools::Itertools;

use crate::error::{Result, ensure};
use crate::ir::Expr;
use crate::shape::{Axes, Dim, Guard, Shape, Symbol};

/// Reshapes to sizes of which one may be -1, for what is left. With `zero_copies`, a 0 is x's size at that axis.
///
/// A dynamic size may turn out to be such a code. It is taken to mean itself where that provably fits x: it can then be a
/// code only if x is empty.
pub fn reshape_to<'g>(x: Expr<'g>, sizes: &[Dim], zero_copies: bool) -> Result<Expr<'g>> {
    let builder = x.builder();
    let target = Target { own: x.shape(), sizes, zero_copies };
    let is_never_negative = |size: Dim| builder.is_sure_of(Guard::AtMost(Dim::ZERO, size));
    let plain = target.plain();
    let fits = LazyCell::new(|| target.is_filled_by(plain));
    let may_be_code = |(axis, &size): (usize, &Dim)| match size {
        Dim::Known(_) => true,
        // A 0 would copy itself.
        _ if size == target.copied(axis) && !is_read_from_data(size) => false,
        _ if *fits => is_read_from_data(size) && !is_never_negative(size),
        _ => !is_never_negative(size) || target.fits_by_copying(axis),
    };
    let codes = sizes.iter().enumerate().map(may_be_code).collect_vec();
    let negatives: Dim =
        sizes.iter().zip(&codes).filter(|(_, is_code)| **is_code).map(|(size, _)| size.minimum(0)).sum();
    builder.require(Guard::AtMost(-negatives, Dim::ONE), || {
        format!("only one size of {sizes:?} may be -1, and none less")
    })?;
    let has_dynamic_code = sizes.iter().zip(&codes).any(|(size, &is_code)| is_code && size.known().is_none());
    Ok(x.reshape(if has_dynamic_code { target.decoded(&codes, |size| builder.abbreviate(size)) } else { plain }))
}

/// The sizes that a reshape is given, beside those that its tensor has.
#[derive(Clone, Copy)]
struct Target<'a> {
    own: Shape,
    sizes: &'a [Dim],
    zero_copies: bool,
}

impl Target<'_> {
    /// What a 0 stands for.
    fn copied(self, axis: usize) -> Dim {
        self.own.get(axis).copied().filter(|_| self.zero_copies).unwrap_or(Dim::ZERO)
    }

    /// The shape, with the sizes at `codes` decoded. The formula that decodes a dynamic one goes through `shorten`.
    fn decoded(self, codes: &[bool], shorten: impl Fn(Dim) -> Dim) -> Shape {
        let with_rest = |rest: Dim| {
            let shorten = &shorten;
            self.sizes.iter().enumerate().map(move |(axis, &size)| match size {
                Dim::ZERO => self.copied(axis),
                Dim::Known(-1) => rest,
                Dim::Symbolic(_) if codes[axis] => {
                    let copied = self.copied(axis);
                    shorten(size.maximum(-size * rest).maximum(copied - copied * size.maximum(-size)))
                }
                _ => size,
            })
        };
        let has_rest = self.sizes.iter().zip(codes).any(|(&size, &is_code)| is_code && !Dim::ZERO.surely_at_most(size));
        with_rest(if has_rest { self.own.numel() / with_rest(Dim::ONE).collect::<Shape>().numel() } else { Dim::ONE })
            .collect()
    }

    /// The shape with only numbers as codes.
    fn plain(self) -> Shape {
        let codes = self.sizes.iter().map(|size| size.known().is_some()).collect_vec();
        self.decoded(&codes, |size| size)
    }

    /// Whether a shape provably has as many elements as the tensor.
    fn is_filled_by(self, shape: Shape) -> bool {
        shape.numel().equals(self.own.numel()) == Some(true)
    }

    /// Whether it provably fits once every size is changed so, with only numbers as codes.
    fn fits_where(self, change: impl Fn(Dim) -> Dim) -> bool {
        let sizes = self.sizes.iter().copied().map(&change).collect_vec();
        let changed = Target { own: self.own.map(change), sizes: &sizes, ..self };
        changed.is_filled_by(changed.plain())
    }

    /// Whether a size can be 0, and then copies another that provably fits.
    fn fits_by_copying(self, axis: usize) -> bool {
        let size = self.sizes[axis];
        let fits_without = |zero: &Symbol| {
            let change = |size: Dim| size.substitute(&|symbol| (symbol == zero).then_some(Dim::ZERO));
            change(size) == 0 && change(self.copied(axis)) != 0 && self.fits_where(change)
        };
        size.symbols().into_iter().any(fits_without)
    }
}

/// The axes that a squeeze without a list drops. `known` is asked for each dynamic size that may be 1.
pub fn axes_of_size_one(shape: Shape, known: impl Fn(Dim) -> Result<i64>) -> Result<Axes> {
    let is_one = |&size: &Dim| size.equals(1).map_or_else(|| known(size).map(|size| size == 1), Ok);
    let ones: Vec<bool> = shape.iter().map(is_one).try_collect()?;
    Ok(ones.into_iter().positions(|is_one| is_one).collect())
}

/// Whether a size may be any integer, because it is read from an input or from data.
pub fn is_read_from_data(size: Dim) -> bool {
    let unbounded = size.known().is_none() && !Dim::ZERO.surely_at_most(size);
    unbounded && size.symbols().iter().any(|symbol| !matches!(symbol, Symbol::Size(_)))
}

/// Repeats the whole of each axis.
pub fn tile<'g>(x: Expr<'g>, repeats: &[Dim]) -> Result<Expr<'g>> {
    ensure!(repeats.len() == x.rank(), "{} needs a number of repeats for each axis, not {repeats:?}", x.ty());
    let mut copies = Vec::new();
    let mut own = Axes::new();
    for (&count, &size) in repeats.iter().zip(x.shape().dims()) {
        copies.extend((count != 1).then_some(count));
        own.push(copies.len());
        copies.push(size);
    }
    let tiled: Shape = repeats.iter().zip(x.shape().dims()).map(|(&count, size)| count * size).collect();
    Ok(x.broadcast_in(copies.into(), &own).reshape(tiled))
}
