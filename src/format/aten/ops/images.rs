//! Convolution, pooling, resizing and sampling. An op's name holds its number of spatial axes, as in `max_pool2d`.

use super::super::memory::with_gradient_to;
use super::super::site::call_all;
use super::{Rule, Site, backward, call, one, zeros};
use crate::decomp::image::conv::{ConvTranspose, Convolution, sum_blocks};
use crate::decomp::image::pool::{AdaptivePool, AvgPool, Indices, MaxPool};
use crate::decomp::image::resize::{Coordinates, Interpolation, Resize, Rounding};
use crate::decomp::image::sample::{AffineGrid, GridSample, Outside};
use crate::decomp::image::shuffle::{depth_to_space, shuffle_channels};
use crate::decomp::image::window::{Padding, Slide, Window, spatial};
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Reduce, Values, select};
use crate::shape::{Dim, Shape};
use crate::tensor::DType;
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match split_name(name) {
        ("conv" | "conv_transpose", 1..=3, "") | ("convolution" | "_convolution", 0, "") => |op| {
            let dtype = op.dtype()?;
            one(convolution(op, op.operand(0, dtype)?, op.operand(1, dtype)?, op.optional_operand("bias", dtype)?)?)
        },
        ("convolution_backward", 0, "") => |op| {
            op.ignore(&["bias_sizes", "output_mask"]);
            let bias = zeros(op, [op.x()?.dim(1)].into())?;
            backward(op, [op.get(1)?, op.get(2)?, bias], |[x, weight, bias]| convolution(op, x, weight, Some(bias)))
        },
        ("max_pool", 1..=3, "" | "_with_indices") => |op| batched(op, op.x()?, |x| max_pool(op, x)),
        ("adaptive_max_pool", 1..=3, "") => {
            |op| batched(op, op.x()?, |x| adaptive_max_pool(x, each(op, "output_size")?.into()))
        }
        ("max_pool", 2 | 3, "_with_indices_backward") | ("adaptive_max_pool", 2 | 3, "_backward") => {
            // The indices say all that these do.
            |op| {
                op.ignore(&["kernel_size", "stride", "padding", "dilation", "ceil_mode"]);
                one(backward(op, [op.get(1)?, op.get("indices")?], |[x, indices]| at_indices(op, x, indices))?[0])
            }
        }
        ("max_unpool", 2 | 3, "") => max_unpool,
        ("avg_pool", 1..=3, "") => |op| one(avg_pool(op, op.x()?)?),
        ("avg_pool", 2 | 3, "_backward") => |op| backward(op, [op.get(1)?], |[x]| avg_pool(op, x)),
        ("adaptive_avg_pool" | "_adaptive_avg_pool", 1..=3, "") => {
            |op| one(adaptive_avg_pool(op, op.x()?, op.get(1)?)?)
        }
        ("_adaptive_avg_pool", 2 | 3, "_backward") => |op| {
            let shape = op.x()?.shape();
            backward(op, [op.get(1)?], |[x]| {
                adaptive_avg_pool(op, x, shape[shape.rank().saturating_sub(axes(op))..].into())
            })
        },
        (kind, 1..=3, "" | "_aa") if interpolation(kind).is_some() => |op| one(resize(op, op.x()?)?),
        (kind, 1..=3, "_backward" | "_aa_backward") if interpolation(kind).is_some() => {
            |op| backward(op, [zeros(op, op.get("input_size")?)?], |[x]| resize(op, x))
        }
        ("grid_sampler", 0, "") | ("grid_sampler_", 2 | 3, "") => |op| one(grid_sample(op, op.x()?, op.get(1)?)?),
        ("grid_sampler_", 2 | 3, "_backward") => |op| {
            op.ignore(&["output_mask"]);
            backward(op, [op.get(1)?, op.get(2)?], |[x, grid]| grid_sample(op, x, grid))
        },
        ("affine_grid_generator", 0, "") => |op| {
            let sizes = spatial(op.get(1)?)?.into();
            one(call(AffineGrid { sizes, align_corners: op.get(2)? }, op.x()?, &[])?)
        },
        ("pixel_shuffle" | "pixel_unshuffle", 0, "") => |op| {
            let x = op.x()?;
            ensure!(x.rank() >= 3, "x must have a channel and two spatial axes, but it is {}", x.ty());
            let batch = x.rank() - 3;
            let y = depth_to_space(x.merge_axes(0..batch), op.get(1)?, true, op.name == "pixel_unshuffle")?;
            one(y.split_axis(0, &x.shape()[..batch]))
        },
        ("channel_shuffle" | "native_channel_shuffle", 0, "") => |op| one(shuffle_channels(op.x()?, op.get(1)?)),
        ("col2im" | "im2col", 0, "") => blocks,
        _ => return None,
    })
}

/// `max_pool2d_with_indices` is `max_pool`, 2 and `_with_indices`.
fn split_name(name: &str) -> (&str, usize, &str) {
    let split = |(count, mark)| name.split_once(mark).map(|(before, after)| (before, count, after));
    [(1, "1d"), (2, "2d"), (3, "3d")].into_iter().find_map(split).unwrap_or((name, 0, ""))
}

fn axes(op: &Site) -> usize {
    split_name(op.name).1
}

/// A number for each of `count` axes, where one may stand for all. None is the composite's default.
fn spread(op: &Site, name: &str, count: usize) -> Result<Vec<i64>> {
    let given: Vec<i64> = op.or(name, Vec::new())?;
    Ok(if given.len() == 1 { given.repeat(count) } else { given })
}

fn each(op: &Site, name: &str) -> Result<Vec<i64>> {
    spread(op, name, axes(op))
}

/// Runs `f` on x with a batch axis, which x may lack.
fn batched<'h>(op: &Site, x: Expr<'h>, f: impl FnOnce(Expr<'h>) -> Result<Values<'h>>) -> Result<Values<'h>> {
    let spare: &[usize] = if axes(op) > 0 && x.rank() == axes(op) + 1 { &[0] } else { &[] };
    spatial(x.unsqueeze(spare).shape())?;
    Ok(f(x.unsqueeze(spare))?.iter().map(|result| result.squeeze(spare)).collect())
}

fn convolution<'h>(op: &Site, x: Expr<'h>, weight: Expr<'h>, bias: Option<Expr<'h>>) -> Result<Expr<'h>> {
    // These choose among kernels.
    op.ignore(&["benchmark", "deterministic", "allow_tf32"]);
    let count = weight.rank().saturating_sub(2);
    let (pads, padding) = match op.optional("padding") {
        Ok(Some("same")) => (Vec::new(), Padding::SameUpper),
        Ok(Some("valid")) => (Vec::new(), Padding::Explicit),
        _ => (spread(op, "padding", count)?.repeat(2), Padding::Explicit),
    };
    let [strides, dilations, extra] = ["stride", "dilation", "output_padding"].map(|name| spread(op, name, count));
    let groups = op.or("groups", 1i64)?.max(0) as usize;
    let conv = Convolution { strides: strides?, dilations: dilations?, pads, padding, groups };
    let others = [Some(weight), bias];
    let results = batched(op, x, |x| match op.or("transposed", op.name.contains("transpose"))? {
        true => {
            let Convolution { strides, dilations, pads, .. } = conv;
            call_all(
                ConvTranspose { strides, dilations, pads, groups, extra: extra?, ..Default::default() },
                x,
                &others,
            )
        }
        false => call_all(conv, x, &others),
    });
    Ok(results?[0])
}

fn pool_window(op: &Site) -> Result<MaxPool> {
    let kernel = each(op, "kernel_size")?;
    let strides = Some(each(op, "stride")?).filter(|strides| !strides.is_empty()).unwrap_or_else(|| kernel.clone());
    let pads = each(op, "padding")?.repeat(2);
    Ok(MaxPool {
        kernel,
        strides,
        dilations: each(op, "dilation")?,
        pads,
        ceil: op.or("ceil_mode", false)?,
        ..Default::default()
    })
}

/// PyTorch's indices count within one channel.
fn max_pool<'g>(op: &Site<'_, '_, 'g>, x: Expr<'g>) -> Result<Values<'g>> {
    if op.results.len() == 1 {
        return call_all(pool_window(op)?, x, &[]);
    }
    let results = call_all(MaxPool { indices: Indices::RowMajor, ..pool_window(op)? }, x, &[])?;
    let shape = results[1].shape();
    let channel = op.builder.positions(shape, 0) * x.dim(1) + op.builder.positions(shape, 1);
    Ok(values![results[0], results[1] - channel * Shape::from(&x.shape()[2..]).numel()])
}

/// The index is the first position in each window that holds the maximum.
fn adaptive_max_pool(x: Expr, sizes: Shape) -> Result<Values> {
    let builder = x.builder();
    let image = Shape::from(&x.shape()[2..]);
    ensure!(sizes.rank() == image.rank(), "the sizes {sizes} do not fit {}", x.ty());
    let mut best = x;
    let mut indices = builder.iota(image.numel()).reshape(image).broadcast_to(x.shape());
    for axis in (2..x.rank()).rev() {
        let [from, to] = [x.dim(axis), sizes[axis - 2]];
        let windows = builder.iota(to).unsqueeze(&[1]);
        let last = ((windows + 1) * from - 1) / to;
        let taps = (windows * from / to + builder.iota(from.div_ceil(to) + 1)).minimum(last);
        let [candidates, places] = [best, indices].map(|whole| whole.gather(taps, axis, 0));
        let winners = candidates.argmax(axis + 1).unsqueeze(&[axis + 1]);
        [best, indices] = [candidates, places].map(|all| all.take_along(winners, axis + 1).squeeze(&[axis + 1]));
    }
    Ok(values![call(AdaptivePool { sizes, max: true }, x, &[])?, indices])
}

fn at_indices<'h>(op: &Site, x: Expr<'h>, indices: Expr<'h>) -> Result<Expr<'h>> {
    let first = x.rank().saturating_sub(axes(op));
    let [rows, flat] = [x, indices].map(|tensor| tensor.merge_axes(first..x.rank()));
    Ok(rows.take_along(flat, first).reshape(indices.shape()))
}

/// Where windows overlap, an index may come twice. Then one element is written, and both get the gradient.
fn max_unpool<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    // They only serve to check the size.
    op.ignore(&["stride", "padding"]);
    let x = op.x()?;
    let image: Shape = op.get("output_size")?;
    let first = x.rank().saturating_sub(axes(op));
    let [rows, indices] = [x, op.get(1)?].map(|tensor| tensor.merge_axes(first..x.rank()));
    let zeros = zeros(op, x.shape().splice(first..x.rank(), &[image.numel()]))?;
    let [written, summed] = [None, Some(Reduce::Sum)].map(|combine| zeros.put_along(indices, rows, first, combine));
    one(with_gradient_to(written, summed).split_axis(first, &image))
}

fn avg_pool<'h>(op: &Site, x: Expr<'h>) -> Result<Expr<'h>> {
    let MaxPool { kernel, strides, dilations, pads, padding, ceil, .. } = pool_window(op)?;
    let pool =
        AvgPool { kernel, strides, dilations, pads, padding, ceil, count_padding: op.or("count_include_pad", true)? };
    let Some(divisor) = op.optional::<f64>("divisor_override")? else {
        return Ok(batched(op, x, |x| call_all(pool, x, &[]))?[0]);
    };
    // With zeros wherever a window reaches, each mean is over a whole kernel.
    let results = batched(op, x, |x| {
        let kernel = Shape::from(&pool.kernel[..]);
        let window = Window { strides: &pool.strides, dilations: &[], pads: &pool.pads, padding, ceil };
        let slides = window.slides(spatial(x.shape())?, &kernel)?;
        let reach = |x: Expr<'h>, (slide, axis): (&Slide, usize)| {
            let beyond = (slide.output - 1) * slide.stride + slide.kernel - slide.low - slide.input;
            x.pad_axis(axis, slide.low, beyond.maximum(0), 0)
        };
        let whole = AvgPool { pads: Vec::new(), ceil: false, ..pool.clone() };
        one((call(whole, slides.iter().zip(2..).fold(x.widened(), reach), &[])? * kernel.numel() / divisor)
            .cast_like(x))
    });
    Ok(results?[0])
}

fn adaptive_avg_pool<'h>(op: &Site, x: Expr<'h>, sizes: Shape) -> Result<Expr<'h>> {
    let sizes = if let [size] = sizes[..] { vec![size; axes(op)].into() } else { sizes };
    Ok(batched(op, x, |x| call_all(AdaptivePool { sizes, max: false }, x, &[]))?[0])
}

fn interpolation(kind: &str) -> Option<Interpolation> {
    Some(match kind.trim_start_matches('_').strip_prefix("upsample_")? {
        "nearest" | "nearest_exact" => Interpolation::Nearest,
        "linear" | "bilinear" | "trilinear" => Interpolation::Linear,
        "bicubic" => Interpolation::Cubic,
        _ => return None,
    })
}

/// A stated scale places the samples even where the result's size, which is rounded, would give another.
fn resize<'h>(op: &Site, x: Expr<'h>) -> Result<Expr<'h>> {
    let (kind, count, ending) = split_name(op.name);
    let mode = interpolation(kind).expect("the rule was found by this name");
    let image = spatial(x.shape())?;
    let names = if count == 1 { &["scales"] } else { &["scales_d", "scales_h", "scales_w"][3 - count..] };
    let by_name = names.iter().map(|&name| op.optional::<f64>(name)).collect::<Result<Vec<_>>>()?;
    let scales: Vec<Option<f64>> = op.or("scale_factors", by_name)?;
    let sizes: Vec<Option<Dim>> = op.or("output_size", vec![None; count])?;
    ensure!(
        [image.len(), scales.len(), sizes.len()] == [count; 3],
        "it needs a size for each spatial axis of {}",
        x.ty()
    );
    let align_corners = op.or("align_corners", false)?;
    let antialias = ending.starts_with("_aa");

    let mut y = x.widened();
    for (axis, (scale, size)) in (2..x.rank()).zip(scales.into_iter().zip(sizes)).rev() {
        let from = x.dim(axis);
        let scale = scale.filter(|&scale| scale > 0.0);
        let to = match (size, scale) {
            (Some(size), _) => size,
            (None, Some(scale)) if scale.fract() == 0.0 => from * scale as i64,
            (None, Some(scale)) => {
                (x.builder().size(from).cast(DType::F64) * scale).cast(DType::I64).computed_sizes()?[0]
            }
            (None, None) => bail!("it needs sizes or scales"),
        };
        let scale = scale.filter(|&scale| !align_corners && (scale.fract() != 0.0 || to != from * scale as i64));
        let multiple = (to / from).known().is_some_and(|factor| from * factor == to) && scale.is_none();
        if mode == Interpolation::Nearest && !multiple {
            y = nearest(y, axis, to, scale, kind.ends_with("exact"));
            continue;
        }
        // Only the cubic and the antialiased kernels heed a scale that leaves the size as it is.
        if to == from && (scale.is_none() || mode == Interpolation::Linear && !antialias) {
            continue;
        }
        let coordinates = match mode {
            Interpolation::Nearest => Coordinates::Asymmetric,
            _ if align_corners => Coordinates::AlignCorners,
            _ => Coordinates::HalfPixel,
        };
        ensure!(!(antialias && align_corners), "antialiasing with align_corners is not supported");
        let resize = Resize {
            axes: vec![axis as i64],
            sizes: if scale.is_none() { [to].into() } else { Shape::scalar() },
            scales: scale.into_iter().collect(),
            mode,
            coordinates,
            rounding: Rounding::Floor,
            cubic_a: if antialias { -0.5 } else { -0.75 },
            antialias,
            exclude_outside: antialias,
            ..Resize::default()
        };
        y = call(resize, y, &[])?.assume_shape(y.shape().with(axis, to));
    }
    Ok(if x.dtype().is_float() { y.cast_like(x) } else { y })
}

/// PyTorch finds the nearest pixel in f32, which now and then is not the one that exact arithmetic finds.
fn nearest(x: Expr, axis: usize, to: Dim, scale: Option<f64>, from_centres: bool) -> Expr {
    let builder = x.builder();
    let from = x.dim(axis);
    let step =
        scale.map_or(builder.size(from).cast(DType::F32) / to, |scale| builder.scalar(DType::F32, scale.recip()));
    let positions = builder.iota(to);
    let found = (positions.cast(DType::F32) + if from_centres { 0.5 } else { 0.0 }) * step;
    let found = found.cast(DType::I64).minimum(from - 1);
    // For the same size and for twice the size, the scale is not heeded.
    let is = |size: Dim| builder.size(to).eq(size) & !from_centres;
    x.gather(select(is(from), positions, select(is(from * 2), positions / 2, found)), axis, 0)
}

fn grid_sample<'h>(op: &Site, x: Expr<'h>, grid: Expr<'h>) -> Result<Expr<'h>> {
    let code = |name| op.get::<i64>(name).map(|code| code as usize);
    let mode = [Interpolation::Linear, Interpolation::Nearest, Interpolation::Cubic].get(code("interpolation_mode")?);
    let outside = [Outside::Zeros, Outside::Border, Outside::Reflection].get(code("padding_mode")?);
    let (Some(&mode), Some(&outside)) = (mode, outside) else { bail!("its modes must be 0, 1 or 2") };
    call(GridSample { mode, outside, align_corners: op.get("align_corners")? }, x, &[Some(grid)])
}

/// Adds the blocks of a sliding window into images, or cuts them out.
fn blocks<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let block = Shape::from(spread(op, "kernel_size", 2)?);
    let strides = spread(op, "stride", 2)?;
    let dilations = spread(op, "dilation", 2)?;
    let pads = spread(op, "padding", 2)?.repeat(2);
    let window =
        Window { strides: &strides, dilations: &dilations, pads: &pads, padding: Padding::Explicit, ceil: false };
    let is_sum = op.name == "col2im";
    let spare: &[usize] = if op.x()?.rank() + usize::from(is_sum) == 3 { &[0] } else { &[] };
    let x = op.x()?.unsqueeze(spare);
    let y = if is_sum { sum_blocks(x, &op.get::<Shape>(1)?, &block, &window)? } else { window.columns(x, &block)? };
    one(y.squeeze(spare))
}
