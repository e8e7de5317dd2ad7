//! Padding, with a value or with a tensor's own elements. A negative amount crops.

use itertools::izip;

use crate::decomp::Fused;
use crate::decomp::math::elementary::floor_mod;
use crate::error::{Result, ensure};
use crate::fused::indexing as kernel;
use crate::ir::{Args, Composite, Expr, Operand, Values, concat, keywords};
use crate::shape::{Axes, Dim, Guard, Shape, resolve_axes};
use crate::tensor::Tensor;
use crate::{composite, values};

fn added(amounts: Shape) -> Shape {
    amounts.map(|amount| amount.maximum(0))
}

/// Cuts off what negative amounts of padding remove, and gives the amounts that are left to add.
fn crop_negative(x: Expr, low: Shape, high: Shape) -> Result<(Expr, Shape, Shape)> {
    ensure!([low.len(), high.len()] == [x.rank(); 2], "{} needs two amounts of padding for each axis", x.ty());
    let removed = |amounts: Shape| amounts.map(|amount| (-amount).maximum(0));
    let sizes: Shape =
        izip!(x.shape().dims(), removed(low).dims(), removed(high).dims()).map(|(&n, a, b)| n - a - b).collect();
    let cropped = x.slice(removed(low), sizes, &Axes::from_elem(1, x.rank()));
    Ok((cropped, added(low), added(high)))
}

/// Surrounds x with a 0-D value. A negative amount cuts off that much, of the other end's padding too if need be.
pub fn pad_constant<'g>(x: Expr<'g>, low: Shape, high: Shape, value: impl Into<Operand<'g>>) -> Result<Expr<'g>> {
    let padded = x.pad(added(low), added(high), value);
    Ok(crop_negative(padded, low, high)?.0)
}

keywords! {
    /// What continues an axis: its mirror image without the edge, its edge, or its other end.
    pub enum Extension { Reflect = "reflect", Edge = "edge", Wrap = "wrap" }
}

composite! {
    /// Pads each axis by `low` and `high` with x's own elements. A negative amount crops first.
    pub struct Extend: "extend"("x") {
        low: Shape = Shape::scalar(),
        high: Shape = Shape::scalar(),
        mode: Extension = Extension::Reflect,
    }
}

impl Extend {
    /// What goes before and after an axis, where each is sure to be one slice of it.
    fn margins<'g>(&self, x: Expr<'g>, axis: usize, low: Dim, high: Dim) -> Option<[Expr<'g>; 2]> {
        let size = x.dim(axis);
        let fit = |room: Dim| low.maximum(high).surely_at_most(room);
        let repeated =
            |position: Dim, count: Dim| x.narrow(axis, position, 1).broadcast_to(x.shape().with(axis, count));
        match self.mode {
            Extension::Edge => Some([repeated(Dim::ZERO, low), repeated(size - 1, high)]),
            Extension::Wrap => fit(size).then(|| [x.narrow(axis, size - low, low), x.narrow(axis, 0, high)]),
            Extension::Reflect => fit(size - 1).then(|| {
                [x.narrow(axis, 1, low), x.narrow(axis, size - 1 - high, high)].map(|part| part.reverse(&[axis]))
            }),
        }
    }
}

impl Composite for Extend {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (mut x, low, high) = crop_negative(args.get("x"), self.low, self.high)?;
        let builder = args.builder();
        for (axis, (&size, &low, &high)) in izip!(x.shape().dims(), low.dims(), high.dims()).enumerate() {
            if low == 0 && high == 0 {
                continue;
            }
            let has_elements = Guard::AtMost((low + high).minimum(1), size);
            builder.require(has_elements, || format!("axis {axis} has no element to pad with"))?;
            if let Some(parts) = self.margins(x, axis, low, high) {
                x = concat(&[parts[0], x, parts[1]], axis);
                continue;
            }
            let position = builder.iota(low + size + high) - low;
            let last = size - 1;
            let source = if self.mode == Extension::Wrap {
                floor_mod(position, builder.size(size))
            } else {
                let within = position.abs() % (last * 2).maximum(1);
                within.minimum(-within + last * 2)
            };
            x = x.gather(source, axis, 0);
        }
        Ok(values![x])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let amounts = |side: Shape| side.iter().map(|amount| amount.known()).collect::<Option<Vec<_>>>();
        let source = match self.mode {
            Extension::Reflect => kernel::reflected,
            Extension::Edge => kernel::nearest,
            Extension::Wrap => kernel::wrapped,
        };
        Some(Ok(vec![kernel::extend(args[0].as_ref()?, &amounts(self.low)?, &amounts(self.high)?, source)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[3, 4]; low=[1, 2], high=[2, 5]",
            "f32[n, 3]; low=[1, -1], high=[2, 1], mode=edge",
            "f32[n, 2]; low=[3, 1], high=[1, 2], mode=wrap",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Pad", "paddle:pad3d"]
    }
}

composite! {
    /// Crops each of `axes` to its size, or pads it with zeros, alike at both ends. An odd element goes to the far end.
    pub struct CenterCropPad: "center_crop_pad"("x") { sizes: Shape = Shape::scalar(), axes: Vec<i64> = Vec::new() }
}

impl Composite for CenterCropPad {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let mut x = args.get("x");
        let axes = resolve_axes(&self.axes, x.rank())?;
        ensure!(axes.len() == self.sizes.len(), "it has {} axes for the sizes {}", axes.len(), self.sizes);
        for (axis, &size) in axes.into_iter().zip(self.sizes.dims()) {
            let kept = size.minimum(x.dim(axis));
            let before = (size - kept) / 2;
            x = x.narrow(axis, (x.dim(axis) - kept) / 2, kept).pad_axis(axis, before, size - kept - before, 0);
        }
        Ok(values![x])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let sizes = self.sizes.known()?;
        Some(resolve_axes(&self.axes, x.shape().len()).map(|axes| vec![kernel::center_crop_pad(x, &axes, &sizes)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[5, 2, 3]; sizes=[2, 5], axes=[0, 1]", "f32[2, n]; sizes=[4], axes=[-1]"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:CenterCropPad"]
    }
}
