//! NumPy's advanced indexing: `x[a, :, b]`, where `a` and `b` are tensors of integers or of bools.

use itertools::Itertools;

use super::index::{Combine, gather_nd, scatter_nd, take};
use super::selection::NonZero;
use crate::error::{Result, ensure};
use crate::ir::{Expr, Scan, Values, select, stack};
use crate::shape::{Axes, Shape, other_axes};
use crate::tensor::DType;

/// The integer indices of some axes, in one shape.
struct Indices<'g> {
    axes: Axes,
    lists: Values<'g>,
    shape: Shape,
}

fn is_mask(index: Expr) -> bool {
    matches!(index.dtype(), DType::Bool | DType::U8)
}

impl<'g> Indices<'g> {
    fn new(x: Expr<'g>, given: &[Option<Expr<'g>>]) -> Result<Self> {
        let mut by_axis = Vec::new();
        for &index in given {
            let Some(mask) = index.filter(|&index| is_mask(index)) else {
                by_axis.push(index);
                continue;
            };
            let covered = (0..mask.rank()).map(|axis| x.dim(by_axis.len() + axis)).collect();
            let found = x.builder().call(NonZero {}, &[Some(mask.assume_shape(covered))])?[0];
            by_axis.extend((0..mask.rank()).map(|axis| Some(found.at(0, axis))));
        }
        let axes: Axes = by_axis.iter().positions(Option::is_some).collect();
        ensure!(!axes.is_empty() && by_axis.len() <= x.rank(), "{} indices do not fit {}", by_axis.len(), x.ty());
        let shape = by_axis.iter().flatten().try_fold(Shape::scalar(), |shape, list| shape.broadcast(list.shape()))?;
        Ok(Self { axes, lists: by_axis.iter().flatten().map(|list| list.broadcast_to(shape)).collect(), shape })
    }

    /// The axes of x with the indexed ones first.
    fn leading(&self, x: Expr) -> Axes {
        self.axes.iter().copied().chain(other_axes(x.rank(), &self.axes)).collect()
    }

    fn tuples(&self) -> Expr<'g> {
        stack(&self.lists.iter().map(|list| list.cast(DType::I64)).collect::<Values>(), self.shape.rank())
    }

    /// The transpose that puts the indices' axes in place of the indexed ones if those are adjacent. Else they stay first.
    fn placing(&self, x: Expr) -> Axes {
        let own = self.shape.rank();
        let is_adjacent = self.axes.iter().tuple_windows().all(|(a, b)| a + 1 == *b);
        let before = if is_adjacent { self.axes[0] } else { 0 };
        (own..own + before).chain(0..own).chain(own + before..own + x.rank() - self.axes.len()).collect()
    }
}

/// `x[indices]`, where `None` takes a whole axis.
pub fn read<'g>(x: Expr<'g>, indices: &[Option<Expr<'g>>]) -> Result<Expr<'g>> {
    let indices = Indices::new(x, indices)?;
    if let [axis] = indices.axes[..] {
        return take(x, indices.lists[0], axis);
    }
    Ok(gather_nd(x.transpose(&indices.leading(x)), indices.tuples(), 0)?.transpose(&indices.placing(x)))
}

/// Combines updates into the elements that [`read`] would give.
pub fn write<'g>(x: Expr<'g>, indices: &[Option<Expr<'g>>], updates: Expr<'g>, combine: Combine) -> Result<Expr<'g>> {
    // One value under a mask needs no size from the run.
    if let [Some(mask)] = *indices
        && is_mask(mask)
        && updates.shape().numel() == 1
        && combine == Combine::Replace
    {
        let mask = mask.cast(DType::Bool).broadcast_in(x.shape(), &mask.axes());
        return Ok(select(mask, updates.reshape(Shape::scalar()), x));
    }
    let indices = Indices::new(x, indices)?;
    let leading = indices.leading(x);
    let placing = indices.placing(x);
    let parts = x.shape().without(&indices.axes).splice(0..0, &indices.shape);
    let spare: Axes = (0..updates.rank().saturating_sub(parts.rank())).collect();
    let updates = updates.squeeze(&spare).broadcast_to(parts.pick(&placing)).untranspose(&placing);
    Ok(scatter_nd(x.transpose(&leading), indices.tuples(), updates, combine)?.untranspose(&leading))
}

/// x, with the first elements of `source` in the places where the mask is true.
pub fn fill_masked<'g>(x: Expr<'g>, mask: Expr<'g>, source: Expr<'g>) -> Expr<'g> {
    let mask = mask.broadcast_to(x.shape()).flatten();
    // Position 0 is for the places that keep their element.
    let positions = select(mask, mask.cast(DType::I64).scan(Scan::Sum, 0), 0);
    select(mask, source.flatten().pad_axis(0, 1, 0, 0).gather(positions, 0, 0), x.flatten()).reshape(x.shape())
}
