//! Convolution, pooling, resizing and padding. Each runs with the channels on axis 1, whatever `data_format` says.

use itertools::Itertools;

use super::{Rule, Site, one};
use crate::decomp::image::conv::{ConvTranspose, Convolution};
use crate::decomp::image::pool::{AdaptivePool, AvgPool, Indices, MaxPool};
use crate::decomp::image::resize::{Coordinates, Interpolation, Resize, Rounding};
use crate::decomp::image::shuffle::{depth_to_space, shuffle_channels};
use crate::decomp::image::window::{Padding, Slide, Window, spatial};
use crate::decomp::indexing::pad::{Extend, Extension, pad_constant};
use crate::error::{Result, bail, ensure};
use crate::ir::{Composite, Expr, Type, Values, concat};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::DType;
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "conv2d" | "conv3d" | "depthwise_conv2d" => |op| channels_first(op, convolution),
        "conv2d_transpose" | "conv3d_transpose" | "depthwise_conv2d_transpose" => |op| channels_first(op, transposed),
        "pool2d" | "pool3d" => |op| channels_first(op, pool),
        "max_pool2d_with_index" | "max_pool3d_with_index" => max_pool_with_index,
        "nearest_interp" | "linear_interp" | "bilinear_interp" | "trilinear_interp" | "bicubic_interp" => {
            |op| channels_first(op, resize)
        }
        "unpool" | "unpool3d" => |op| channels_first(op, unpool),
        "unfold" => unfold,
        "temporal_shift" => |op| channels_first(op, temporal_shift),
        "pad3d" => |op| channels_first(op, pad_volume),
        "pad" => |op| {
            let (low, high): (Vec<_>, Vec<_>) = op.attr::<Vec<i64>>("paddings")?.into_iter().tuples().unzip();
            one(pad_constant(op.input(0)?, low.into(), high.into(), op.scalar(1, op.input(0)?)?)?)
        },
        "pixel_shuffle" => |op| channels_first(op, |op, x| depth_to_space(x, op.attr("upscale_factor")?, true, false)),
        "pixel_unshuffle" => {
            |op| channels_first(op, |op, x| depth_to_space(x, op.attr("downscale_factor")?, true, true))
        }
        "channel_shuffle" => |op| channels_first(op, |op, x| Ok(shuffle_channels(x, op.attr::<i64>("groups")?.into()))),
        _ => return None,
    })
}

fn channels_first<'g>(op: &Site<'_, 'g>, f: fn(&Site<'_, 'g>, Expr<'g>) -> Result<Expr<'g>>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    ensure!(x.rank() >= 3, "x must have a batch, a channel and a spatial axis, but it is {}", x.ty());
    let channel = if op.channels_last()? { x.rank() - 1 } else { 1 };
    one(f(op, x.move_axis(channel, 1))?.move_axis(1, channel))
}

fn call<'g>(op: impl Composite, x: Expr<'g>, other: Option<Expr<'g>>) -> Result<Expr<'g>> {
    Ok(x.builder().call(op, &[Some(x), other])?[0])
}

/// The amounts before each axis, then those after. Paddle gives one for each axis, or a pair for each.
fn padding(op: &Site, x: Expr) -> Result<(Vec<i64>, Padding)> {
    let given: Vec<i64> = op.attr("paddings")?;
    Ok(match op.optional_attr::<String>("padding_algorithm")?.as_deref() {
        Some("SAME") => (Vec::new(), Padding::SameUpper),
        Some("VALID") => (Vec::new(), Padding::Explicit),
        _ if given.len() + 2 == x.rank() => (given.repeat(2), Padding::Explicit),
        _ => (given.iter().step_by(2).chain(given.iter().skip(1).step_by(2)).copied().collect(), Padding::Explicit),
    })
}

/// `SAME` padding resets them.
fn dilations(op: &Site, padding: Padding) -> Result<Vec<i64>> {
    let dilations = op.attr("dilations")?;
    Ok(if padding == Padding::Explicit { dilations } else { Vec::new() })
}

fn convolution<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let (pads, padding) = padding(op, x)?;
    let strides = op.attr("strides")?;
    let groups = op.attr("groups")?;
    call(Convolution { strides, dilations: dilations(op, padding)?, pads, padding, groups }, x, op.optional(1)?)
}

fn transposed<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let (mut pads, padding) = padding(op, x)?;
    let w = op.input(1)?;
    let strides: Vec<i64> = op.attr("strides")?;
    ensure!(w.rank() == x.rank() && strides.len() + 2 == x.rank(), "the filter and the strides must suit {}", x.ty());
    if padding == Padding::SameUpper {
        // Paddle takes the padding that a convolution of x would have.
        let total = |axis: usize| {
            let size = x.dim(axis + 2);
            ((size.div_ceil(strides[axis]) - 1) * strides[axis] + w.dim(axis + 2) - size)
                .maximum(0)
                .require_known("SAME padding")
        };
        let totals: Vec<i64> = (0..strides.len()).map(total).try_collect()?;
        pads = totals.iter().map(|total| total / 2).chain(totals.iter().map(|total| total - total / 2)).collect();
    }
    let wanted =
        if op.has(2) { op.sizes(2)? } else { op.optional_attr::<Vec<i64>>("output_size")?.unwrap_or_default().into() };
    // A stated size is less than a stride above the least, so it is cut from the largest.
    let output_padding = op.attr("output_padding")?;
    let extra = if wanted.is_empty() {
        output_padding
    } else {
        strides.iter().map(|stride| stride.saturating_sub(1)).collect()
    };
    let conv = ConvTranspose {
        strides,
        dilations: dilations(op, padding)?,
        pads,
        groups: op.attr("groups")?,
        extra,
        ..Default::default()
    };
    let y = call(conv, x, Some(w))?;
    Ok(wanted.iter().enumerate().fold(y, |y, (axis, &size)| y.narrow(axis + 2, 0, size)))
}

fn pool<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let kernel = if op.has(1) { op.sizes(1)? } else { op.attr::<Vec<i64>>("kernel_size")?.into() };
    let max = match op.optional_attr::<String>("pooling_type")?.as_deref() {
        None | Some("max") => true,
        Some("avg") => false,
        Some(other) => bail!("pooling_type must be max or avg, but it is {other:?}"),
    };
    let is_global: bool = op.attr("global_pooling")?;
    if op.attr("adaptive")? || is_global {
        // The windows follow from the sizes, and have no padding.
        op.ignore(&["strides", "paddings", "padding_algorithm", "ceil_mode", "exclusive"]);
        return call(AdaptivePool { sizes: if is_global { Shape::scalar() } else { kernel }, max }, x, None);
    }
    Ok(windows(op, x, kernel, max.then_some(Indices::None))?[0])
}

/// A max pool with these indices, or else an average pool.
fn windows<'g>(op: &Site<'_, 'g>, x: Expr<'g>, kernel: Shape, max: Option<Indices>) -> Result<Values<'g>> {
    let kernel: Vec<i64> = kernel.iter().map(|size| size.require_known("the kernel's size")).try_collect()?;
    let (pads, padding) = padding(op, x)?;
    let strides = op.attr("strides")?;
    let ceil = op.optional_attr("ceil_mode")?.unwrap_or(false);
    let pool = MaxPool { kernel, strides, pads, padding, ceil, ..Default::default() };
    let exclusive = op.optional_attr("exclusive")?.unwrap_or(true);
    let results = match max {
        Some(indices) => op.builder.call(MaxPool { indices, ..pool.clone() }, &[Some(x)])?,
        None => values![average(x, pool.clone(), exclusive)?],
    };
    if ceil && padding == Padding::Explicit {
        // Paddle keeps a last window that lies wholly in the padding, and fills it with no meaningful number.
        for (axis, (&size, &stride)) in pool.kernel.iter().zip(&pool.strides).enumerate() {
            let padded =
                pool.pads.iter().skip(axis).step_by(pool.kernel.len()).fold(x.dim(axis + 2), |sum, &pad| sum + pad);
            let all = Guard::Equal((padded - size).div_ceil(stride) + 1, results[0].dim(axis + 2));
            op.builder.require(all, || "with ceil_mode, a window would lie wholly in the padding".to_owned())?;
        }
    }
    Ok(results)
}

/// The mean of the windows of `pool`. Unless `exclusive`, padding counts. After an axis, what counts of the padding
/// and of a window's overhang is as much as the padding *before* the axis.
fn average(x: Expr, pool: MaxPool, exclusive: bool) -> Result<Expr> {
    let MaxPool { kernel, strides, pads, dilations, padding, ceil, .. } = pool;
    let slides = Window { strides: &strides, dilations: &[], pads: &pads, padding, ceil }
        .slides(spatial(x.shape())?, &Shape::from(&kernel[..]))?;
    let pool = AvgPool { kernel, strides, dilations, pads, padding, ceil, count_padding: !exclusive };
    let counts_its_own_padding =
        |slide: &Slide| if ceil { slide.high == slide.low } else { slide.high.surely_at_most(slide.low) };
    if exclusive || slides.iter().all(counts_its_own_padding) {
        return call(pool, x, None);
    }
    let counted = slides.iter().zip(2..).fold(x, |x, (slide, axis)| x.pad_axis(axis, slide.low, slide.low, 0));
    // `SAME` puts at most one more element after an axis.
    let uncounted = slides.iter().map(|slide| (slide.high - slide.low).known().map_or(1, |more| more.max(0)));
    let pads = slides.iter().map(|_| 0).chain(uncounted).collect();
    let y = call(AvgPool { pads, padding: Padding::Explicit, count_padding: false, ..pool }, counted, None)?;
    Ok(slides.iter().zip(2..).fold(y, |y, (slide, axis)| y.narrow(axis, 0, slide.output)))
}

/// The indices count within one channel.
fn max_pool_with_index<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    if !op.is_used(1) {
        return one(pool(op, x)?);
    }
    op.supports(
        !op.attr::<bool>("adaptive")? && !op.attr::<bool>("global_pooling")?,
        "return_mask of an adaptive pool",
    )?;
    let results = windows(op, x, op.attr::<Vec<i64>>("kernel_size")?.into(), Some(Indices::RowMajor))?;
    Ok(values![results[0], (results[1] % Shape::from(&x.shape()[2..]).numel()).cast(DType::I32)])
}

/// The indices count within one channel. The sizes of the result are given, so the windows do not matter.
fn unpool<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    op.ignore(&["ksize", "strides", "padding", "paddings"]);
    let sizes = if op.has(2) { op.sizes(2)? } else { op.attr::<Vec<i64>>("output_size")?.into() };
    let zeros = op.builder.full(Type::new(x.dtype(), [x.dim(0), x.dim(1), sizes.numel()]), 0);
    Ok(zeros.scatter(op.input(1)?, x, 2, 2, None).split_axis(2, &sizes))
}

/// The windows of `x[N, C, H, W]` as columns: `[N, C taps, windows]`.
fn unfold<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let [strides, dilations, pads]: [Vec<i64>; 3] = [op.attr("strides")?, op.attr("dilations")?, op.attr("paddings")?];
    let window =
        Window { strides: &strides, dilations: &dilations, pads: &pads, padding: Padding::Explicit, ceil: false };
    one(window.columns(x, &Shape::from(op.attr::<Vec<i64>>("kernel_sizes")?))?)
}

/// The images are clips of `seg_num` frames. One share of the channels comes from the frame before, and one from the next.
fn temporal_shift<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let frames = Dim::from(op.attr::<usize>("seg_num")?.max(1));
    let ratio = op.attr::<f64>("shift_ratio")? as f32;
    let channels = x.dim(1).require_known("the number of channels")?;
    let [first, second] = [1.0, 2.0].map(|shares| (channels as f32 * shares * ratio) as i64);
    let clips = x.split_axis(0, &[x.dim(0) / frames, frames]).pad_axis(1, 1, 1, 0);
    let part =
        |(from, to, frame): (i64, i64, i64)| clips.narrow(2, from, to.saturating_sub(from)).narrow(1, frame, frames);
    Ok(concat(&[(0, first, 0), (first, second, 2), (second, channels, 1)].map(part), 2).merge_axes(0..2))
}

fn resize<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let count = x.rank() - 2;
    // The op's name repeats the method. Of the ways to give a size, the first below overrides the others.
    op.ignore(&["interp_method", "scale", "out_d", "out_h", "out_w"]);
    let listed = [2, 1].map(|position| op.has(position).then_some(position));
    let scales: Vec<f64> = if op.has(3) { op.constant(3)?.to_vec() } else { op.attr("scale")? };
    let (sizes, scales) = match (listed[0].or(listed[1]), &scales[..]) {
        (Some(position), _) => (op.sizes(position)?, Vec::new()),
        (None, &[scale]) if scale > 0.0 => (Shape::scalar(), vec![scale; count]),
        (None, [scale, ..]) if *scale > 0.0 => (Shape::scalar(), scales),
        _ => {
            let names = ["out_d", "out_h", "out_w"].into_iter().skip(3usize.saturating_sub(count));
            (names.map(|name| op.attr::<i64>(name)).try_collect()?, Vec::new())
        }
    };
    let align_mode: i64 = op.attr("align_mode")?;
    let mode = match op.name {
        "nearest_interp" => Interpolation::Nearest,
        "bicubic_interp" => Interpolation::Cubic,
        _ => Interpolation::Linear,
    };
    let (coordinates, rounding) = match mode {
        _ if op.attr("align_corners")? => (Coordinates::AlignCorners, Rounding::HalfUp),
        Interpolation::Linear if align_mode == 1 => (Coordinates::Asymmetric, Rounding::Floor),
        Interpolation::Nearest => (Coordinates::Asymmetric, Rounding::Floor),
        // A result of one pixel reads the first, not the middle.
        Interpolation::Linear if count == 2 => (Coordinates::PytorchHalfPixel, Rounding::Floor),
        _ => (Coordinates::HalfPixel, Rounding::Floor),
    };
    let axes = (2..x.rank() as i64).collect();
    let y = call(Resize { axes, sizes, scales, mode, coordinates, rounding, ..Default::default() }, x, None)?;
    if (mode, coordinates) == (Interpolation::Cubic, Coordinates::HalfPixel) {
        for (&from, &to) in x.shape().iter().zip(y.shape().dims()).skip(2) {
            let cause =
                || "a bicubic result of one pixel is not supported: Paddle reads it outside the image".to_owned();
            op.builder.require(Guard::AtMost(from.minimum(2), to), cause)?;
        }
    }
    // Paddle copies an image whose sizes stay, whatever the scale.
    Ok(if y.shape() == x.shape() { x } else { y })
}

fn pad_volume<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let [left, right, top, bottom, front, back] = op.sizes(1)?[..] else { bail!("it needs six amounts of padding") };
    let [low, high] =
        [[front, top, left], [back, bottom, right]].map(|amounts| Shape::from(amounts).splice(0..0, &[Dim::ZERO; 2]));
    let value: f64 = op.attr("pad_value")?;
    let mode = match op.attr::<String>("mode")?.as_str() {
        "constant" => return pad_constant(x, low, high, value),
        "reflect" => Extension::Reflect,
        "replicate" => Extension::Edge,
        "circular" => Extension::Wrap,
        other => bail!("mode must be constant, reflect, replicate or circular, but it is {other:?}"),
    };
    call(Extend { low, high, mode }, x, None)
}
