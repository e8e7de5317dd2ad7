//! [`Expr`]: a value with its builder, so that a rule reads as its formula.

mod arithmetic;
mod contraction;
mod labelled;
mod movement;

pub use arithmetic::{Operand, select};
pub use labelled::einsum;
pub use movement::{concat, stack};

use smallvec::SmallVec;

use super::{Builder, Composite, Op, Prim, Type, Value, Values};
use crate::error::error;
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Scalar};

/// A tensor in a graph that is being built. Binary operations broadcast as NumPy's do, and numbers take the dtype of
/// the tensor that they meet. Axes count from 0.
#[derive(Clone, Copy)]
pub struct Expr<'g> {
    builder: &'g Builder,
    value: Value,
}

impl<'g> Expr<'g> {
    pub(crate) fn new(builder: &'g Builder, value: Value) -> Self {
        Self { builder, value }
    }

    /// The builder that it belongs to.
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    pub(crate) fn value(self) -> Value {
        self.value
    }

    /// The op that computes it, for a rule to match on.
    pub fn op(self) -> Op {
        self.builder.graph()[self.value].op.clone()
    }

    /// The operands of that op.
    pub fn operands(self) -> Values<'g> {
        self.builder.graph()[self.value].args.iter().map(|&arg| Self::new(self.builder, arg)).collect()
    }

    /// Its dtype and shape.
    pub fn ty(self) -> Type {
        self.builder.graph()[self.value].ty
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    /// Its sizes.
    pub fn shape(self) -> Shape {
        self.ty().shape
    }

    /// The number of its axes.
    pub fn rank(self) -> usize {
        self.shape().rank()
    }

    /// The size of one axis. Asking for an axis that it lacks is an error of the graph, like any other.
    pub fn dim(self, axis: usize) -> Dim {
        self.shape().get(axis).copied().unwrap_or_else(|| {
            self.builder.fail(error!("{} has no axis {axis}", self.ty()));
            Dim::ONE
        })
    }

    /// Its one value, if it is a constant scalar or a broadcast of one.
    pub fn splat(self) -> Option<Scalar> {
        self.builder.graph().splat(self.value)
    }

    /// A tensor of its type with one value throughout.
    pub fn full_like(self, value: impl Into<Scalar>) -> Self {
        self.builder.full(self.ty(), value)
    }

    /// The first result of a composite on this one operand.
    pub fn call(self, op: impl Composite) -> Self {
        self.call_with(op, &[])
    }

    /// The first result of a composite on this operand and these further ones.
    pub fn call_with(self, op: impl Composite, others: &[Option<Self>]) -> Self {
        let operands: SmallVec<[_; 4]> = [Some(self)].iter().chain(others).copied().collect();
        match self.builder.call(op, &operands) {
            Ok(results) => results[0],
            Err(error) => self.builder.placeholder(error, self.ty()),
        }
    }

    /// Converts the elements.
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.apply(Prim::Cast(dtype)) }
    }

    /// Converts the elements to another tensor's dtype.
    pub fn cast_like(self, other: Self) -> Self {
        self.cast(other.dtype())
    }

    /// f16 and bf16 as f32; anything else as it is.
    pub fn widened(self) -> Self {
        self.cast(self.dtype().widened())
    }

    /// The same bits as another dtype of the same width.
    pub fn bitcast(self, dtype: DType) -> Self {
        self.apply(Prim::Bitcast(dtype))
    }

    fn apply(self, prim: Prim) -> Self {
        self.builder.apply(prim, &[self])
    }
}

impl std::fmt::Debug for Expr<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "v{}: {}", self.value.index(), self.ty())
    }
}
