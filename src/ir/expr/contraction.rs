//! Operations that combine an expression's elements along axes.

use std::sync::Arc;

use super::Expr;
use crate::ir::{Conv, Dot, Prim, Reduce, Scan};
use crate::shape::{Axes, Dim, Shape, sorted};

impl Expr<'_> {
    /// Every axis.
    pub fn axes(self) -> Axes {
        (0..self.rank()).collect()
    }

    /// Reduces these axes and drops them. No axes means no change.
    pub fn reduce(self, op: Reduce, axes: &[usize]) -> Self {
        self.apply(Prim::Reduce { op, axes: sorted(axes.iter().copied()) })
    }

    /// The sum over these axes, which are dropped.
    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduce::Sum, axes)
    }

    /// The largest element over these axes, which are dropped.
    pub fn max(self, axes: &[usize]) -> Self {
        self.reduce(Reduce::Max, axes)
    }

    /// The mean over these axes, which are dropped.
    pub fn mean(self, axes: &[usize]) -> Self {
        self.apply(Prim::Mean { axes: sorted(axes.iter().copied()) })
    }

    /// The position of the first largest element along an axis, which is dropped.
    pub fn argmax(self, axis: usize) -> Self {
        self.apply(Prim::ArgMax { axis })
    }

    /// The positions that sort an axis, stably and upward.
    pub fn argsort(self, axis: usize) -> Self {
        self.apply(Prim::ArgSort { axis })
    }

    /// The running result along an axis.
    pub fn scan(self, op: Scan, axis: usize) -> Self {
        self.apply(Prim::Scan { op, axis })
    }

    /// The `dot` primitive. Each pair lists this operand's axes, then the other's.
    pub fn dot(self, other: Self, batch: [&[usize]; 2], contract: [&[usize]; 2]) -> Self {
        let dot = Dot { batch: batch.map(Axes::from), contract: contract.map(Axes::from), wide: false };
        self.builder.apply(Prim::Dot(Arc::new(dot)), &[self, other])
    }

    /// The same for bytes, with sums in i32.
    pub fn wide_dot(self, other: Self, batch: [&[usize]; 2], contract: [&[usize]; 2]) -> Self {
        let dot = Dot { batch: batch.map(Axes::from), contract: contract.map(Axes::from), wide: true };
        self.builder.apply(Prim::Dot(Arc::new(dot)), &[self, other])
    }

    /// The `conv` primitive.
    pub fn conv(self, other: Self, conv: Conv) -> Self {
        self.builder.apply(Prim::Conv(Arc::new(conv)), &[self, other])
    }

    /// The gradient of [`Self::broadcast_to`]: sums back to the shape that was broadcast.
    pub fn sum_to(self, shape: Shape) -> Self {
        self.sum_into(shape, &(self.rank().saturating_sub(shape.rank())..self.rank()).collect::<Axes>())
    }

    /// The gradient of [`Self::broadcast_in`]. An axis that may be stretched at run time is summed only then.
    pub fn sum_into(self, shape: Shape, axes: &[usize]) -> Self {
        let mut split = Vec::new();
        let mut summed = Axes::new();
        for (axis, &size) in self.shape().iter().enumerate() {
            let source = axes.iter().position(|&kept| kept == axis).and_then(|position| shape.get(position));
            if source != Some(&size) && size != 1 {
                summed.push(split.len());
            }
            match source {
                // `size = repeats * source`, where either factor is 1.
                Some(&source @ Dim::Symbolic(_)) if source != size => split.extend([size / source.maximum(1), source]),
                Some(&source) if source != size && source != 1 => split.extend([Dim::ONE, source]),
                _ => split.push(size),
            }
        }
        self.reshape(split).sum(&summed).reshape(shape)
    }
}
