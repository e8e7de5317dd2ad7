//! Convolutions, pools, resizing and sampling.

use super::{Node, Rules, one};
use crate::decomp::image::conv::{CausalConv, ConvTranspose, Convolution, fold_columns};
use crate::decomp::image::pool::{AdaptivePool, AvgPool, Indices, LpPool, MaxPool};
use crate::decomp::image::region::{RoiAlign, RoiPool};
use crate::decomp::image::resize::{Coordinates, Fit, Interpolation, Resize, Rounding};
use crate::decomp::image::sample::{AffineGrid, DeformConv, GridSample, Outside};
use crate::decomp::image::window::{Padding, Window, per_axis, spatial};
use crate::decomp::norm::LpNorm;
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Type, Values};
use crate::shape::{Dim, Guard, Shape, resolve_axes};

pub const RULES: Rules = &[
    ("AffineGrid", affine_grid),
    ("AveragePool", average_pool),
    ("CausalConvWithState", causal_conv),
    ("Col2Im", col2im),
    ("Conv", |n| n.call(convolution(n, n.input(1)?)?)),
    ("ConvTranspose", conv_transpose),
    ("DeformConv", deform_conv),
    ("GlobalAveragePool", |n| n.call(AdaptivePool::default())),
    ("GlobalLpPool", |n| {
        n.call(LpNorm { p: n.or("p", 2.0)?, axes: (2..n.x()?.rank() as i64).collect(), keep_dims: true })
    }),
    ("GlobalMaxPool", |n| n.call(AdaptivePool { max: true, ..AdaptivePool::default() })),
    ("GridSample", grid_sample),
    ("LpPool", lp_pool),
    ("MaxPool", max_pool),
    ("MaxRoiPool", max_roi_pool),
    ("MaxUnpool", max_unpool),
    ("Resize", |n| if n.version < 11 { upsample(n) } else { resize(n) }),
    ("RoiAlign", roi_align),
    ("Upsample", upsample),
];

fn padding(n: &Node) -> Result<(Padding, Vec<i64>)> {
    let pads: Vec<i64> = n.list("pads")?;
    let padding = match n.get::<String>("auto_pad")?.as_deref() {
        None | Some("NOTSET" | "") => return Ok((Padding::Explicit, pads)),
        Some("VALID") => Padding::Explicit,
        Some("SAME_UPPER") => Padding::SameUpper,
        Some("SAME_LOWER") => Padding::SameLower,
        Some(other) => bail!("auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, but it is {other:?}"),
    };
    ensure!(pads.iter().all(|&pad| pad == 0), "it has both auto_pad and the pads {pads:?}, which exclude each other");
    Ok((padding, Vec::new()))
}

/// `kernel_shape` only repeats the sizes of a convolution's weights.
fn check_kernel(n: &Node, w: Expr) -> Result<()> {
    let stated: Vec<i64> = n.list("kernel_shape")?;
    let kernel = spatial(w.shape())?;
    let cause = || format!("kernel_shape is {stated:?}, but the weights are {}", w.ty());
    ensure!(stated.is_empty() || stated.len() == kernel.len(), "{}", cause());
    stated
        .iter()
        .zip(kernel)
        .try_for_each(|(&stated, &size)| n.builder.require(Guard::Equal(stated.into(), size), cause))
}

/// The attributes of a convolution with these weights.
pub fn convolution(n: &Node, w: Expr) -> Result<Convolution> {
    check_kernel(n, w)?;
    let (padding, pads) = padding(n)?;
    Ok(Convolution {
        strides: n.list("strides")?,
        dilations: n.list("dilations")?,
        pads,
        padding,
        groups: n.or("group", 1)?,
    })
}

fn conv_transpose<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let Convolution { strides, dilations, pads, padding, groups } = convolution(n, n.input(1)?)?;
    let size: Vec<i64> = n.list("output_shape")?;
    // Some exporters put the batch and the channels first.
    let size = Shape::from(&size[if size.len() == n.x()?.rank() { size.len().min(2) } else { 0 }..]);
    n.call(ConvTranspose { strides, dilations, pads, padding, groups, extra: n.list("output_padding")?, size })
}

fn deform_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    check_kernel(n, n.input(1)?)?;
    n.call(DeformConv {
        strides: n.list("strides")?,
        dilations: n.list("dilations")?,
        pads: n.list("pads")?,
        groups: n.or("group", 1)?,
        offset_groups: n.or("offset_group", 1)?,
    })
}

fn causal_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let silu = match n.get::<String>("activation")?.as_deref() {
        None | Some("none") => false,
        Some("silu" | "swish") => true,
        Some(other) => bail!("the activation must be none, silu or swish, but it is {other:?}"),
    };
    n.call(CausalConv { dilation: n.or("dilation", 1)?, silu })
}

fn col2im<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let window = Window {
        strides: &n.list("strides")?,
        dilations: &n.list("dilations")?,
        pads: &n.list("pads")?,
        padding: Padding::Explicit,
        ceil: false,
    };
    one(fold_columns(n.x()?, &n.shape(1)?, &n.shape(2)?, &window)?)
}

/// The attributes that every pool shares.
fn pool(n: &Node) -> Result<MaxPool> {
    let (padding, pads) = padding(n)?;
    // The formulas for an automatic padding give the same size in either mode.
    let ceil = n.flag("ceil_mode", false)?
        && n.get::<String>("auto_pad")?.is_none_or(|mode| mode == "NOTSET" || mode.is_empty());
    Ok(MaxPool {
        kernel: n.required("kernel_shape")?,
        strides: n.list("strides")?,
        dilations: n.list("dilations")?,
        pads,
        padding,
        ceil,
        indices: Indices::None,
    })
}

fn max_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let order = if n.flag("storage_order", false)? { Indices::ColumnMajor } else { Indices::RowMajor };
    n.call(MaxPool { indices: if n.wants(1) { order } else { Indices::None }, ..pool(n)? })
}

fn average_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let MaxPool { kernel, strides, dilations, pads, padding, ceil, .. } = pool(n)?;
    let count_padding = n.flag("count_include_pad", false)?;
    // Whether the overhang counts here, ONNX's own tests and ONNX Runtime answer differently, and PyTorch has no such pool.
    if ceil && count_padding && strides.iter().zip(&dilations).any(|(&stride, &dilation)| stride > 1 && dilation > 1) {
        return Err(
            n.refuse("dilations with ceil_mode and count_include_pad, on whose divisor ONNX's runtimes disagree")
        );
    }
    n.call(AvgPool { kernel, strides, dilations, pads, padding, ceil, count_padding })
}

fn lp_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let MaxPool { kernel, strides, dilations, pads, padding, ceil, .. } = pool(n)?;
    n.call(LpPool { kernel, strides, dilations, pads, padding, ceil, p: n.or("p", 2.0)? })
}

fn max_unpool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let sizes = spatial(x.shape())?;
    let count = sizes.len();
    let kernel = per_axis("kernel_shape", &n.required::<Vec<i64>>("kernel_shape")?, count, 1)?;
    let strides = per_axis("strides", &n.list("strides")?, count, 1)?;
    let pads = per_axis("pads", &n.list("pads")?, 2 * count, 0)?;
    let size = |axis: usize| (sizes[axis] - 1) * strides[axis] + (kernel[axis] - pads[axis] - pads[count + axis]);
    let least = x.shape().splice(2..x.rank(), &(0..count).map(size).collect::<Shape>());
    let shape = if n.optional(2).is_some() { n.shape(2)? } else { least };
    let zeros = n.builder.full(Type::new(x.dtype(), [shape.numel()]), 0);
    one(zeros.scatter(n.input(1)?, x, 0, 0, None).reshape(shape))
}

/// The names of opset 16 and of Upsample stand beside today's.
fn interpolation(n: &Node, default: Interpolation) -> Result<Interpolation> {
    let named = |mode: String| Interpolation::from_name(mode.strip_prefix("bi").unwrap_or(&mode));
    n.get("mode")?.map_or(Ok(default), named)
}

/// Scales that are constant stay scales. Those that an exporter computed as `size / input size` become sizes again.
fn scaled(n: &Node, position: usize, resize: Resize) -> Result<Resize> {
    let (x, scales) = (n.x()?, n.input(position)?);
    if let Some(fractions) = scales.fractions().filter(|_| scales.constant().is_none()) {
        let input =
            if resize.axes.is_empty() { x.shape() } else { x.shape().pick(&resolve_axes(&resize.axes, x.rank())?) };
        let exact = |(&size, &[p, q]): (&Dim, &[Dim; 2])| (size * p % q == 0).then(|| size * p / q);
        if let Some(sizes) =
            input.iter().zip(&fractions).map(exact).collect::<Option<_>>().filter(|_| fractions.len() == input.len())
        {
            return Ok(Resize { sizes, fit: Fit::Stretch, ..resize });
        }
    }
    Ok(Resize { scales: n.floats(position)?, fit: Fit::Stretch, ..resize })
}

fn resize<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let given = |position| n.optional(position).is_some_and(|input| input.shape().numel() != 0);
    let coordinates = n.or("coordinate_transformation_mode", Coordinates::HalfPixel)?;
    let resize = Resize {
        axes: n.list("axes")?,
        sizes: if given(3) { n.shape(3)? } else { Shape::scalar() },
        scales: Vec::new(),
        fit: n.or("keep_aspect_ratio_policy", Fit::Stretch)?,
        mode: interpolation(n, Interpolation::Nearest)?,
        coordinates,
        rounding: n.or("nearest_mode", Rounding::HalfDown)?,
        cubic_a: n.or("cubic_coeff_a", -0.75)?,
        antialias: n.flag("antialias", false)?,
        exclude_outside: n.flag("exclude_outside", false)?,
        crop: if given(1) && coordinates == Coordinates::CropAndResize { n.floats(1)? } else { Vec::new() },
        extrapolation: n.or("extrapolation_value", 0.0)?,
    };
    ensure!(given(2) != given(3), "it needs either scales or sizes");
    n.call_on(if given(2) { scaled(n, 2, resize)? } else { resize }, &[n.optional(0)])
}

/// Upsample, and Resize in opset 10. The nearest pixel is the one below, except where that Resize shrinks.
fn upsample<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mode = interpolation(n, Interpolation::Nearest)?;
    let resize = Resize { mode, coordinates: Coordinates::Asymmetric, rounding: Rounding::Floor, ..Resize::default() };
    let resize = if n.version < 9 { Resize { scales: n.required("scales")?, ..resize } } else { scaled(n, 1, resize)? };
    if n.version < 10 || mode != Interpolation::Nearest || resize.scales.iter().all(|&scale| scale >= 1.0) {
        return n.call_on(resize, &[n.optional(0)]);
    }
    let only = |part: fn(f64, f64) -> f64| Resize {
        scales: resize.scales.iter().map(|&scale| part(scale, 1.0)).collect(),
        ..resize.clone()
    };
    one(n.x()?.call(Resize { rounding: Rounding::Ceil, ..only(f64::min) }).call(only(f64::max)))
}

fn grid_sample<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (mode, outside) = (interpolation(n, Interpolation::Linear)?, n.or("padding_mode", Outside::Zeros)?);
    n.call(GridSample { mode, outside, align_corners: n.flag("align_corners", false)? })
}

fn affine_grid<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let grid = AffineGrid { sizes: spatial(n.shape(1)?)?.into(), align_corners: n.flag("align_corners", false)? };
    n.call_on(grid, &[n.optional(0)])
}

fn roi_align<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let either = |name: &str, [default, other]: [&str; 2]| match n.get::<String>(name)? {
        Some(given) if given != default && given != other => {
            bail!("{name} must be {default} or {other}, but it is {given:?}")
        }
        given => Ok(given.is_some_and(|given| given == other)),
    };
    let (samples, max) = (n.or("sampling_ratio", 0i64)?.max(0) as usize, either("mode", ["avg", "max"])?);
    if max && samples == 0 {
        return Err(n.refuse("a maximum over a number of samples that depends on data"));
    }
    let half_pixel = n.version >= 16 && !either("coordinate_transformation_mode", ["half_pixel", "output_half_pixel"])?;
    let (height, width, scale) = (n.or("output_height", 1)?, n.or("output_width", 1)?, n.or("spatial_scale", 1.0)?);
    n.call(RoiAlign { height, width, samples, scale, half_pixel, max })
}

fn max_roi_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [height, width] = n.required::<Vec<usize>>("pooled_shape")?[..] else {
        bail!("pooled_shape must have 2 entries")
    };
    n.call(RoiPool { height, width, scale: n.or("spatial_scale", 1.0)? })
}
