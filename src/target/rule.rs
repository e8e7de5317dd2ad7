//! A rule, and what it is given.

use std::cell::RefCell;

use crate::ir::{Binary, Builder, Expr, Prim, Type, Unary, Values};
use crate::shape::Guard;
use crate::tensor::DType;

/// A replacement for some primitives.
#[derive(Clone, Copy)]
pub struct Rule {
    pub name: &'static str,
    /// `None` leaves the operation as it is.
    pub replace: for<'g> fn(&Operation<'_, 'g>) -> Option<Expr<'g>>,
}

/// An array of rules, each named after its function.
macro_rules! rules {
    ($($function:path),* $(,)?) => {
        [$($crate::target::rule::Rule { name: stringify!($function), replace: $function }),*]
    };
}
pub(super) use rules;

/// One primitive on its operands.
///
/// The operands are stand-ins. They show their types, which of them are one value, and a [`splat`](Expr::splat).
/// A replacement depends on nothing else, so it is built once and used wherever those agree.
pub struct Operation<'a, 'g> {
    pub builder: &'g Builder,
    pub prim: &'a Prim,
    pub args: &'a [Expr<'g>],
    /// The type of its result.
    pub ty: Type,
    /// The most axes that the target has.
    pub max_rank: usize,
    /// The sizes for which the replacement holds. The run is refused at any others.
    pub limits: RefCell<Vec<Guard>>,
}

impl<'g> Operation<'_, 'g> {
    /// The same primitive on other operands.
    pub fn on(&self, args: &[Expr<'g>]) -> Expr<'g> {
        self.builder.apply(self.prim.clone(), args)
    }

    /// A `dot` toward its result: a wide one, if that is how the operands give its dtype.
    pub fn dot(&self, [a, b]: [Expr<'g>; 2], batch: [&[usize]; 2], contract: [&[usize]; 2]) -> Expr<'g> {
        if a.dtype() == self.ty.dtype { a.dot(b, batch, contract) } else { a.wide_dot(b, batch, contract) }
    }

    /// Its operand, if it is this function.
    pub fn unary(&self, unary: Unary) -> Option<Expr<'g>> {
        (*self.prim == Prim::Unary(unary)).then(|| self.args[0])
    }

    /// Its operands, if it is this function.
    pub fn binary(&self, binary: Binary) -> Option<(Expr<'g>, Expr<'g>)> {
        (*self.prim == Prim::Binary(binary)).then(|| (self.args[0], self.args[1]))
    }

    /// The dtype that it computes on.
    pub fn dtype(&self) -> DType {
        let first_data = usize::from(self.control() == Some(0));
        self.args.get(first_data).map_or(self.ty.dtype, |x| x.dtype())
    }

    /// The same primitive with a function applied to each operand but a condition or indices.
    pub fn map_data(&self, f: impl Fn(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
        let mapped = |(position, &arg)| if self.control() == Some(position) { arg } else { f(arg) };
        self.on(&self.args.iter().enumerate().map(mapped).collect::<Values>())
    }

    /// The same primitive, computed in another dtype between casts.
    pub fn computed_in(&self, dtype: DType) -> Expr<'g> {
        self.map_data(|x| x.cast(dtype)).cast(self.ty.dtype)
    }

    /// The position of its condition or its indices.
    fn control(&self) -> Option<usize> {
        match self.prim {
            Prim::Select => Some(0),
            Prim::Gather { .. } | Prim::Scatter { .. } => Some(1),
            _ => None,
        }
    }
}
