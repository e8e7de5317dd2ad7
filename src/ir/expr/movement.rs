//! Operations that move an expression's elements and compute nothing.

use std::ops::Range;

use super::{Expr, Operand};
use crate::error::error;
use crate::ir::{Prim, Reduce, Values};
use crate::shape::{Axes, Dim, Guard, Shape, inverse_permutation, other_axes, sorted};
use crate::tensor::DType;

/// Joins tensors along an axis. Panics if there are none.
pub fn concat<'g>(parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
    parts[0].builder().apply(Prim::Concat { axis }, parts)
}

/// Joins tensors of one shape along a new axis. Panics if there are none.
pub fn stack<'g>(parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
    concat(&parts.iter().map(|part| part.unsqueeze(&[axis])).collect::<Values>(), axis)
}

impl<'g> Expr<'g> {
    /// The same elements in another shape.
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        if shape == self.shape() { self } else { self.apply(Prim::Reshape(shape)) }
    }

    /// The same tensor, typed with sizes that its own must equal axis by axis.
    pub fn assume_shape(self, shape: Shape) -> Self {
        let cause = || format!("{} must have the shape {shape}", self.ty());
        let equal = |(&a, &b)| self.builder.require(Guard::Equal(a, b), cause);
        let checked = match self.rank() == shape.rank() {
            true => self.shape().iter().zip(shape.dims()).try_for_each(equal),
            false => Err(error!("{}", cause())),
        };
        checked.unwrap_or_else(|error| self.builder.fail(error));
        self.reshape(shape)
    }

    /// All elements on one axis.
    pub fn flatten(self) -> Self {
        self.reshape([self.shape().numel()])
    }

    /// Two axes: those before `axis`, and the rest.
    pub fn flatten_around(self, axis: usize) -> Self {
        let (before, after) = self.shape().dims().split_at(axis.min(self.rank()));
        self.reshape([before, after].map(|dims| dims.iter().copied().product::<Dim>()))
    }

    /// A run of axes as one.
    pub fn merge_axes(self, axes: Range<usize>) -> Self {
        match self.shape().get(axes.clone()) {
            Some(sizes) => self.reshape(self.shape().splice(axes, &[sizes.iter().copied().product()])),
            None => self.builder.placeholder(error!("{} has no axes {axes:?}", self.ty()), self.ty()),
        }
    }

    /// One axis as several.
    pub fn split_axis(self, axis: usize, sizes: &[Dim]) -> Self {
        self.on_axes(&[axis], |shape| self.reshape(shape.splice(axis..axis + 1, sizes)))
    }

    /// Adds axes of size 1 at these positions of the result.
    pub fn unsqueeze(self, axes: &[usize]) -> Self {
        let mut sizes = self.shape().dims().iter().copied();
        let size = |axis| if axes.contains(&axis) { Dim::ONE } else { sizes.next().unwrap_or(Dim::ONE) };
        self.reshape((0..self.rank() + axes.len()).map(size).collect::<Shape>())
    }

    /// Drops these axes, each of size 1.
    pub fn squeeze(self, axes: &[usize]) -> Self {
        self.on_axes(axes, |shape| {
            let ones = axes.iter().fold(shape, |shape, &axis| shape.with(axis, 1));
            self.assume_shape(ones).reshape(shape.without(axes))
        })
    }

    /// Axis `i` of the result is axis `permutation[i]`.
    pub fn transpose(self, permutation: &[usize]) -> Self {
        self.apply(Prim::Transpose(permutation.into()))
    }

    /// Moves one axis, and keeps the others in order.
    pub fn move_axis(self, from: usize, to: usize) -> Self {
        self.on_axes(&[from, to], |shape| {
            let mut permutation = other_axes(shape.rank(), &[from]);
            permutation.insert(to, from);
            self.transpose(&permutation)
        })
    }

    /// Broadcasts with the shapes aligned at their last axes.
    pub fn broadcast_to(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        self.broadcast_in(shape, &(shape.rank().saturating_sub(self.rank())..shape.rank()).collect::<Axes>())
    }

    /// Broadcasts with axis `i` at `axes[i]` of the result.
    pub fn broadcast_in(self, shape: Shape, axes: &[usize]) -> Self {
        match shape == self.shape() && axes.len() == shape.rank() {
            true => self,
            false => self.apply(Prim::Broadcast { shape, axes: axes.into() }),
        }
    }

    /// Broadcasts the result of a reduction over `reduced` back to the shape that it was reduced from.
    pub fn spread(self, shape: Shape, reduced: &[usize]) -> Self {
        self.broadcast_in(shape, &other_axes(shape.rank(), reduced))
    }

    /// A window on every axis.
    pub fn slice(self, starts: impl Into<Shape>, sizes: impl Into<Shape>, steps: &[usize]) -> Self {
        self.apply(Prim::Slice { starts: starts.into(), sizes: sizes.into(), steps: steps.into() })
    }

    /// `size` elements of one axis, from `start`.
    pub fn narrow(self, axis: usize, start: impl Into<Dim>, size: impl Into<Dim>) -> Self {
        self.strided(axis, start, size, 1)
    }

    /// `size` elements of one axis, from `start`, `step` apart.
    pub fn strided(self, axis: usize, start: impl Into<Dim>, size: impl Into<Dim>, step: usize) -> Self {
        self.on_axes(&[axis], |shape| {
            let steps: Axes = (0..shape.rank()).map(|at| if at == axis { step } else { 1 }).collect();
            self.slice(shape.map(|_| Dim::ZERO).with(axis, start), shape.with(axis, size), &steps)
        })
    }

    /// One position of an axis, without that axis.
    pub fn at(self, axis: usize, index: impl Into<Dim>) -> Self {
        self.narrow(axis, index, 1).squeeze(&[axis])
    }

    /// Surrounds every axis with a 0-D value.
    pub fn pad(self, low: impl Into<Shape>, high: impl Into<Shape>, value: impl Into<Operand<'g>>) -> Self {
        self.builder.apply(Prim::Pad { low: low.into(), high: high.into() }, &[self, value.into().beside(self)])
    }

    /// Surrounds one axis with a 0-D value.
    pub fn pad_axis(
        self,
        axis: usize,
        low: impl Into<Dim>,
        high: impl Into<Dim>,
        value: impl Into<Operand<'g>>,
    ) -> Self {
        self.on_axes(&[axis], |shape| {
            let zeros = shape.map(|_| Dim::ZERO);
            self.pad(zeros.with(axis, low), zeros.with(axis, high), value)
        })
    }

    /// Reverses these axes.
    pub fn reverse(self, axes: &[usize]) -> Self {
        self.apply(Prim::Reverse(sorted(axes.iter().copied())))
    }

    /// The `gather` primitive, with indices of any integer type.
    pub fn gather(self, indices: Self, axis: usize, batch: usize) -> Self {
        self.builder.apply(Prim::Gather { axis, batch }, &[self, indices.as_indices()])
    }

    /// The `scatter` primitive, with indices of any integer type.
    pub fn scatter(self, indices: Self, updates: Self, axis: usize, batch: usize, combine: Option<Reduce>) -> Self {
        self.builder.apply(Prim::Scatter { axis, batch, combine }, &[self, indices.as_indices(), updates])
    }

    /// `result[a, i, r] = self[a, indices[a, i, r], r]`. Off the axis, the indices have this tensor's sizes.
    pub fn take_along(self, indices: Self, axis: usize) -> Self {
        self.along(axis, |last| self.move_axis(axis, last).gather(indices.move_axis(axis, last), last, last))
    }

    /// Combines updates into the elements that [`Self::take_along`] would read.
    pub fn put_along(self, indices: Self, updates: Self, axis: usize, combine: Option<Reduce>) -> Self {
        self.along(axis, |last| {
            let [x, indices, updates] = [self, indices, updates].map(|operand| operand.move_axis(axis, last));
            x.scatter(indices, updates, last, last, combine)
        })
    }

    /// Undoes a transpose by this permutation.
    pub fn untranspose(self, permutation: &[usize]) -> Self {
        self.transpose(&inverse_permutation(permutation))
    }

    fn along(self, axis: usize, at_last: impl FnOnce(usize) -> Self) -> Self {
        self.on_axes(&[axis], |shape| at_last(shape.rank() - 1).move_axis(shape.rank() - 1, axis))
    }

    /// Floats are left for the primitive to refuse.
    fn as_indices(self) -> Self {
        if self.dtype().is_integer() { self.cast(DType::I64) } else { self }
    }

    /// Runs `build` on the shape if it has these axes, and fails otherwise.
    pub(super) fn on_axes(self, axes: &[usize], build: impl FnOnce(Shape) -> Self) -> Self {
        match axes.iter().find(|&&axis| axis >= self.rank()) {
            None => build(self.shape()),
            Some(axis) => self.builder.placeholder(error!("{} has no axis {axis}", self.ty()), self.ty()),
        }
    }
}
