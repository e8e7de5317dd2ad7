//! How a tensor crosses the edge of a block, or enters an array. Paddle silently drops an empty one there.
//!
//! So one that may be empty crosses flat, with a spare element. If a region decides its sizes, they cross beside it.

use super::net::{Handle, vector};
use super::primitives::Speller;
use crate::ir::Type;
use crate::shape::{Dim, Symbol};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Plain,
    Padded,
    WithSizes,
}

pub fn is_among(size: Dim, symbols: &[&'static Symbol]) -> bool {
    size.symbol().is_some_and(|symbol| symbols.contains(&symbol))
}

impl Form {
    pub fn of(ty: Type, decided: &[&'static Symbol]) -> Self {
        match ty.shape {
            shape if shape.iter().any(|&size| is_among(size, decided)) => Self::WithSizes,
            shape if shape.iter().all(|&size| Dim::ONE.surely_at_most(size)) => Self::Plain,
            _ => Self::Padded,
        }
    }

    /// The types of what crosses.
    pub fn types(self, ty: Type) -> Vec<Type> {
        let padded = Type::new(ty.dtype, [ty.shape.numel() + 1]);
        match self {
            Self::Plain => vec![ty],
            Self::Padded => vec![padded],
            Self::WithSizes => vec![padded, vector(ty.shape.rank())],
        }
    }
}

impl Speller<'_> {
    pub fn sent(&self, x: Handle, form: Form) -> Vec<Handle> {
        let Self { net, sizes } = *self;
        if form == Form::Plain {
            return vec![x];
        }
        let parts =
            [sizes.reshape(x, [x.ty.shape.numel()].into()), sizes.reshape(net.scalar(x.ty.dtype, 0), [1].into())];
        let padded = net.concat(&parts, 0, form.types(x.ty)[0]);
        [padded].into_iter().chain((form == Form::WithSizes).then(|| sizes.of(x.ty.shape))).collect()
    }

    /// The next tensor of those that have crossed. It gives the `decided` symbols among its sizes their values.
    pub fn received(
        &self,
        crossed: &mut impl Iterator<Item = Handle>,
        form: Form,
        ty: Type,
        decided: &[&'static Symbol],
    ) -> Handle {
        let sizes = self.sizes;
        let mut next = || crossed.next().expect("all of its form has crossed");
        let x = next();
        if form == Form::WithSizes {
            sizes.define_from(next(), ty.shape, decided);
        }
        if form == Form::Plain { x } else { self.unpadded(x, ty) }
    }

    /// Drops the spare element of the last axis.
    pub fn unpadded(&self, x: Handle, ty: Type) -> Handle {
        let sizes = self.sizes;
        let last = x.ty.shape.rank() - 1;
        let count = x.ty.shape[last] - 1;
        let flat = sizes.slice(
            x,
            &[last],
            [sizes.of([0]), sizes.of([count])],
            Type::new(ty.dtype, x.ty.shape.with(last, count)),
        );
        sizes.reshape(flat, ty.shape)
    }
}
