//! Slicing, padding and indexing.

use itertools::{Itertools, izip};

use super::net::{Attribute, Wire};
use crate::ir::Reduce;
use crate::shape::{Axes, Dim, Shape};
use crate::tensor::DType;

/// Names only the axes that change, so that the other sizes need not be built.
pub fn slice<'n>(x: Wire<'n>, from: Shape, starts: Shape, sizes: Shape, steps: &[usize]) -> Wire<'n> {
    let axes: Axes = (0..from.rank())
        .filter(|&axis| (starts[axis], sizes[axis], steps[axis]) != (Dim::ZERO, from[axis], 1))
        .collect();
    let ends: Shape = izip!(&*starts, &*sizes, steps).map(|(&start, &size, &step)| start + size * step).collect();
    let bounds = [starts.pick(&axes), ends.pick(&axes), axes[..].into(), Shape::from(steps).pick(&axes)];
    if axes.is_empty() { x } else { x.op("Slice", &bounds.map(|bound| x.net.shape(bound)), &[]) }
}

pub fn reverse<'n>(x: Wire<'n>, axes: &[usize]) -> Wire<'n> {
    let each = |value: i64| x.net.shape(axes.iter().map(|_| value).collect());
    x.op("Slice", &[each(-1), each(i64::MIN), x.net.axes(axes), each(-1)], &[])
}

pub fn pad<'n>(x: Wire<'n>, value: Wire<'n>, low: Shape, high: Shape) -> Wire<'n> {
    let amounts: Shape = low.iter().chain(&*high).collect();
    match amounts.iter().all(|&amount| amount == 0) {
        true => x,
        false => x.promoted().op("Pad", &[x.net.shape(amounts), value.promoted()], &[]).cast(x.dtype),
    }
}

/// Moves `x` by `offsets`, of either sign, within a tensor of zeros of the shape `to`.
pub fn place(x: Wire, from: Shape, offsets: Shape, to: Shape) -> Wire {
    let low = offsets.map(|offset| offset.maximum(0));
    let high: Shape =
        izip!(&*from, &*offsets, &*to).map(|(&from, &offset, &to)| (to - offset - from).maximum(0)).collect();
    let padded = izip!(&*low, &*from, &*high).map(|(&low, &from, &high)| low + from + high).collect();
    let starts = offsets.map(|offset| (-offset).maximum(0));
    slice(pad(x, x.net.scalar(x.dtype, 0), low, high), padded, starts, to, &vec![1; to.rank()])
}

/// The shapes that a gather or a scatter relates.
pub struct Indexing {
    pub x: Shape,
    pub indices: Shape,
    pub axis: usize,
    pub batch: usize,
}

impl Indexing {
    pub fn gather<'n>(&self, x: Wire<'n>, indices: Wire<'n>) -> Wire<'n> {
        let axis = [("axis", self.axis.into())];
        match self.batch {
            0 => x.op("Gather", &[indices], &axis),
            _ => x.op("GatherElements", &[self.per_element(indices)], &axis).reshape(self.merged(), self.gathered()),
        }
    }

    /// Always `ScatterElements`: ONNX Runtime's `ScatterND` loses updates where indices repeat.
    pub fn scatter<'n>(&self, x: Wire<'n>, indices: Wire<'n>, updates: Wire<'n>, combine: Option<Reduce>) -> Wire<'n> {
        let reduction = match combine {
            None => "none",
            Some(Reduce::Sum) => "add",
            Some(Reduce::Prod) => "mul",
            Some(Reduce::Max) => "max",
            Some(Reduce::Min) => "min",
        };
        let updates = updates.reshape(self.gathered(), self.merged());
        let [base, updates] =
            [x, updates].map(|x| if x.dtype.is_half() || x.dtype == DType::Bool { x.promoted() } else { x });
        let indices = self.per_element(indices);
        let scatter = |base: Wire<'n>, updates, reduction| {
            let attributes = [("axis", self.axis.into()), ("reduction", Attribute::Text(reduction))];
            base.op("ScatterElements", &[indices, updates], &attributes)
        };
        let y = scatter(base, updates, reduction);
        if !(x.dtype.is_float() && matches!(combine, Some(Reduce::Max | Reduce::Min))) {
            return y.cast(x.dtype);
        }
        // A maximum or a minimum loses NaNs, so those of both operands are put back.
        let nans = x.net.scalar(y.dtype, 0).replace(updates.is_nan(), updates);
        scatter(y.replace(base.is_nan(), base), nans, "add").cast(x.dtype)
    }

    fn gathered(&self) -> Shape {
        self.x.splice(self.axis..self.axis + 1, &self.indices[self.batch..])
    }

    /// The gathered shape, with the indices' own axes merged into one.
    fn merged(&self) -> Shape {
        self.x.with(self.axis, Shape::from(&self.indices[self.batch..]).numel())
    }

    /// One index for each element of the merged shape.
    fn per_element<'n>(&self, indices: Wire<'n>) -> Wire<'n> {
        let merged = self.merged();
        let size = |(axis, &size)| if axis < self.batch || axis == self.axis { size } else { Dim::ONE };
        let aligned = Shape::from(merged.iter().enumerate().map(size).collect_vec());
        let indices = indices.reshape(self.indices, aligned);
        if aligned == merged { indices } else { indices.expand(merged) }
    }
}
