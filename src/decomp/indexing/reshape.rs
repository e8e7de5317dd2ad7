//! New shapes as the frameworks state them, with sizes to infer, to copy, to drop and to repeat.

use itertools::Itertools;

use crate::error::{Result, ensure};
use crate::ir::Expr;
use crate::shape::{Axes, Dim, Guard, Shape, Symbol};

/// Reshapes to sizes of which one may be -1, for what is left. With `zero_copies`, a 0 is x's size at that axis.
pub fn reshape_to<'g>(x: Expr<'g>, sizes: &[Dim], zero_copies: bool) -> Result<Expr<'g>> {
    let own = x.shape();
    // What a size is, given what a -1 stands for. For one that is data, a single atom keeps later formulas short.
    let decoded = |rest: Dim| {
        sizes.iter().enumerate().map(move |(axis, &size)| {
            let copied = own.get(axis).copied().filter(|_| zero_copies).unwrap_or(Dim::ZERO);
            match size {
                Dim::ZERO => copied,
                Dim::Known(-1) => rest,
                _ if is_read_from_data(size) => {
                    size.maximum(-size * rest).maximum(copied - copied * size.maximum(-size))
                }
                _ => size,
            }
        })
    };
    let mut rest = Dim::ONE;
    if sizes.iter().any(|&size| size == -1 || is_read_from_data(size)) {
        let codes: Dim = sizes
            .iter()
            .filter(|&&size| size.known().is_some() || is_read_from_data(size))
            .map(|size| size.minimum(0))
            .sum();
        x.builder().require(Guard::AtMost(-codes, Dim::ONE), || {
            format!("only one size of {sizes:?} may be -1, and none less")
        })?;
        rest = own.numel() / decoded(Dim::ONE).product::<Dim>();
    }
    Ok(x.reshape(decoded(rest).collect::<Shape>()))
}

/// The axes that a squeeze without a list drops. `known` is asked for each dynamic size that may be 1.
pub fn axes_of_size_one(shape: Shape, known: impl Fn(Dim) -> Result<i64>) -> Result<Axes> {
    let is_one = |&size: &Dim| size.equals(1).map_or_else(|| known(size).map(|size| size == 1), Ok);
    let ones: Vec<bool> = shape.iter().map(is_one).try_collect()?;
    Ok(ones.into_iter().positions(|is_one| is_one).collect())
}

/// A size that is computed from other sizes means itself. One that is read from an input may be a code.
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
