//! Reshaping, slicing, padding and tiling as the frameworks state them: with sizes to infer and bounds to clamp.

use itertools::{Itertools, izip};

use crate::decomp::math::elementary::floor_mod;
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Args, Composite, Expr, Operand, Values, concat, keywords, select};
use crate::shape::{Axes, Dim, Guard, MAX_SIZE, Shape, Symbol};
use crate::{composite, values};

/// A bound this far out stands for the end of a dynamic axis, as `i32::MAX` does in some exporters.
const FAR: i64 = 1_000_000_000;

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

/// The axes that a squeeze without a list drops. A dynamic size that may be 1 has to be known.
pub fn axes_of_size_one(shape: Shape) -> Result<Axes> {
    let undecided = shape.iter().filter(|size| size.equals(1).is_none());
    for size in undecided {
        size.require_known("a size that may be squeezed")?;
    }
    Ok(shape.iter().positions(|size| size.equals(1) == Some(true)).collect())
}

/// A size that is computed from other sizes means itself. One that is read from an input may be a code.
fn is_read_from_data(size: Dim) -> bool {
    let unbounded = size.known().is_none() && !Dim::ZERO.surely_at_most(size);
    unbounded && size.symbols().iter().any(|symbol| matches!(symbol, Symbol::Element(..)))
}

/// Python's `x[start:end:step]` along one axis: a negative bound counts from the end, and bounds are clamped.
pub fn slice_clamped(x: Expr, axis: usize, [start, end]: [Dim; 2], step: i64) -> Result<Expr> {
    ensure!(step != 0, "a slice's step must not be 0");
    let size = x.dim(axis);
    let modest = |bound: Dim| match bound.known().is_some() || is_read_from_data(bound) {
        true => bound.maximum(-MAX_SIZE - 1).minimum(MAX_SIZE),
        false => bound,
    };
    // Going backward is going forward over the reverse, where position `i` is `-1 - i`.
    let (x, bounds) = match step < 0 {
        true => (x.reverse(&[axis]), [start, end].map(|bound| -modest(bound) - 1)),
        false => (x, [start, end].map(modest)),
    };
    let from_start = |bound: Dim| match bound.known() {
        Some(far) if far.abs() >= FAR && size.known().is_none() => {
            x.builder().require(Guard::AtMost(size, far.abs().min(MAX_SIZE).into()), String::new)?;
            Ok::<_, Error>(if far < 0 { Dim::ZERO } else { size })
        }
        _ => Ok((bound + size * bound.less_than(0)).maximum(0)),
    };
    let (start, end) = (from_start(bounds[0])?, from_start(bounds[1])?);
    let step = step.unsigned_abs().min(MAX_SIZE as u64) as usize;
    let count = (end.minimum(size) - start).div_ceil(step).maximum(0);
    Ok(x.strided(axis, start.minimum(size), count, step))
}

/// Cuts off what negative amounts of padding remove, and gives the amounts that are left to add.
fn crop_negative(x: Expr, low: Shape, high: Shape) -> Result<(Expr, Shape, Shape)> {
    ensure!([low.len(), high.len()] == [x.rank(); 2], "{} needs two amounts of padding for each axis", x.ty());
    let removed = |amounts: Shape| amounts.map(|amount| (-amount).maximum(0));
    let sizes: Shape =
        izip!(x.shape().dims(), removed(low).dims(), removed(high).dims()).map(|(&n, a, b)| n - a - b).collect();
    let cropped = x.slice(removed(low), sizes, &Axes::from_elem(1, x.rank()));
    x.builder().status().map(|()| (cropped, low.map(|amount| amount.maximum(0)), high.map(|amount| amount.maximum(0))))
}

/// Surrounds x with a 0-D value. A negative amount cuts off that much, of the other end's padding too if need be.
pub fn pad_constant<'g>(x: Expr<'g>, low: Shape, high: Shape, value: impl Into<Operand<'g>>) -> Result<Expr<'g>> {
    let added = |amounts: Shape| amounts.map(|amount| amount.maximum(0));
    let padded = x.pad(added(low), added(high), value);
    x.builder().status()?;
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
        let ((mut x, low, high), builder) = (crop_negative(args.get(0), self.low, self.high)?, args.builder());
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
            let (position, last) = (builder.iota(low + size + high) - low, size - 1);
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

/// Repeats the whole of each axis.
pub fn tile<'g>(x: Expr<'g>, repeats: &[Dim]) -> Result<Expr<'g>> {
    ensure!(repeats.len() == x.rank(), "{} needs a number of repeats for each axis, not {repeats:?}", x.ty());
    let (mut copies, mut own) = (Vec::new(), Axes::new());
    for (&count, &size) in repeats.iter().zip(x.shape().dims()) {
        copies.extend((count != 1).then_some(count));
        own.push(copies.len());
        copies.push(size);
    }
    let tiled: Shape = repeats.iter().zip(x.shape().dims()).map(|(&count, size)| count * size).collect();
    Ok(x.broadcast_in(copies.into(), &own).reshape(tiled))
}

/// Zeros what lies below (for `upper`) or above the diagonal that is `offset` to the right of the main one.
pub fn triangle<'g>(x: Expr<'g>, offset: Expr<'g>, upper: bool) -> Result<Expr<'g>> {
    ensure!(x.rank() >= 2, "x must hold matrices, but it is {}", x.ty());
    let [row, column] = [2, 1].map(|from_end| x.builder().iota(x.dim(x.rank() - from_end)));
    let diagonal = column - row.unsqueeze(&[1]);
    Ok(select(if upper { diagonal.ge(offset) } else { diagonal.le(offset) }, x, 0))
}

/// Moves channels of `x[N, C, H, W]` into square blocks of pixels, or with `inverse` back again.
/// With `channel_major`, the channels that make one block are adjacent.
pub fn depth_to_space(x: Expr, block: i64, channel_major: bool, inverse: bool) -> Result<Expr> {
    let Some(&[batch, channels, height, width]) = x.shape().dims().as_array() else {
        bail!("x must be [N, C, H, W], but it is {}", x.ty());
    };
    ensure!(block > 0, "the block size must be positive, but it is {block}");
    let block = Dim::from(block);
    let order: &[usize] = if channel_major { &[0, 1, 4, 2, 5, 3] } else { &[0, 3, 4, 1, 5, 2] };
    if inverse {
        let (height, width) = (height / block, width / block);
        let blocks = x.reshape([batch, channels, height, block, width, block]);
        return Ok(blocks.untranspose(order).reshape([batch, channels * block * block, height, width]));
    }
    let channels = channels / (block * block);
    let split = if channel_major { [channels, block, block] } else { [block, block, channels] };
    Ok(x.split_axis(1, &split).transpose(order).reshape([batch, channels, height * block, width * block]))
}

/// Cuts an axis into parts of these sizes, which must fill it.
pub fn split<'g>(x: Expr<'g>, axis: usize, sizes: &[Dim]) -> Result<Vec<Expr<'g>>> {
    let fills = Guard::Equal(sizes.iter().copied().sum(), x.dim(axis));
    x.builder().require(fills, || format!("the parts {sizes:?} do not fill axis {axis} of {}", x.ty()))?;
    let starts = sizes.iter().scan(Dim::ZERO, |start, &size| Some(std::mem::replace(start, *start + size)));
    Ok(starts.zip(sizes).map(|(start, &size)| x.narrow(axis, start, size)).collect_vec())
}
