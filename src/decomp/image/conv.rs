//! Convolutions as the frameworks state them, on the `conv` primitive.

use super::window::{Padding, Slide, Window, outputs, per_axis, spatial};
use crate::decomp::activation::Silu;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::conv as kernel;
use crate::fused::window::Sliding;
use crate::ir::{Args, Composite, Conv, ConvRole, Expr, Reduce, Type, Values, concat};
use crate::shape::{Dim, Shape};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// The cross-correlation of `x[N, C, ..]` with `w[M, C / groups, ..]`, plus `bias[M]`.
    /// `pads` lists the amounts before each spatial axis, then those after.
    pub struct Convolution: "convolution"("x", "w", "bias?") {
        strides: Vec<i64> = Vec::new(),
        dilations: Vec<i64> = Vec::new(),
        pads: Vec<i64> = Vec::new(),
        padding: Padding = Padding::Explicit,
        groups: usize = 1,
    }

    /// The transpose of a convolution, with `w[C, M / groups, ..]`. `extra` lengthens the far end of each spatial
    /// axis. Where `size` gives the result's spatial sizes, the padding follows from them.
    pub struct ConvTranspose: "conv_transpose"("x", "w", "bias?") {
        strides: Vec<i64> = Vec::new(),
        dilations: Vec<i64> = Vec::new(),
        pads: Vec<i64> = Vec::new(),
        padding: Padding = Padding::Explicit,
        groups: usize = 1,
        extra: Vec<i64> = Vec::new(),
        size: Shape = Shape::scalar(),
    }

    /// A depthwise convolution of `x[N, C, L]` that sees only earlier samples, which `state` continues.
    /// The second result is the state for the next call.
    pub struct CausalConv: "causal_conv"("x", "w", "bias?", "state?") { dilation: i64 = 1, silu: bool = false }
}

fn convolve<'g>(args: Args<'_, 'g>, x: Expr<'g>, role: ConvRole, slides: &[Slide], groups: usize) -> Result<Expr<'g>> {
    let w = args.get("w");
    ensure!(x.dtype() == w.dtype(), "x and w must have one dtype, but they are {} and {}", x.ty(), w.ty());
    let y = x.widened().conv(w.widened(), primitive(role, slides, groups));
    Ok(add_per_channel(y, args.optional("bias")))
}

pub fn primitive(role: ConvRole, slides: &[Slide], groups: usize) -> Conv {
    Conv {
        role,
        size: outputs(slides),
        strides: slides.iter().map(|slide| slide.stride).collect(),
        dilations: slides.iter().map(|slide| slide.dilation).collect(),
        pads: slides.iter().map(|slide| slide.low).collect(),
        groups,
    }
}

pub fn add_per_channel<'g>(y: Expr<'g>, bias: Option<Expr<'g>>) -> Expr<'g> {
    bias.map_or(y, |bias| y + bias.widened().broadcast_in(y.shape(), &[1]))
}

impl Convolution {
    pub(crate) fn slides(&self, x: Shape, w: Shape) -> Result<Vec<Slide>> {
        let Self { ref strides, ref dilations, ref pads, padding, .. } = *self;
        Window { strides, dilations, pads, padding, ceil: false }.slides(spatial(x)?, spatial(w)?)
    }
}

impl Composite for Convolution {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let slides = self.slides(x.shape(), args.get("w").shape())?;
        Ok(values![convolve(args, x, ConvRole::Output, &slides, self.groups)?.cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let Self { ref strides, ref dilations, ref pads, padding, groups } = *self;
        let arg = by_name(self, args);
        let x = arg("x")?;
        let w = arg("w")?;
        let windows =
            Sliding { strides, dilations, pads, padding, ceil: false }.windows(&x.shape()[2..], &w.shape()[2..]);
        Some(Ok(vec![kernel::convolve(x, w, arg("bias"), &windows, groups, false)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 4, 5], f32[3, 2, 3, 2], f32[3]; strides=[2, 1], pads=[1, 0, 0, 1]",
            "f32[n, 2, l], f32[4, 1, 3]; strides=[2], padding=same_upper, groups=2",
            "f32[1, 1, h, 5], f32[2, 1, 2, 2]; strides=[3, 1], dilations=[1, 3], padding=same_lower",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Conv", "paddle:conv2d", "paddle:conv3d"]
    }
}

impl ConvTranspose {
    fn slides(&self, x: Shape, w: Shape) -> Result<Vec<Slide>> {
        let Self { ref strides, ref dilations, ref pads, padding, ref extra, size, .. } = *self;
        let input = spatial(x)?;
        let kernel = spatial(w)?;
        ensure!(size.is_empty() || size.len() == input.len(), "size {size} must have {} entries", input.len());
        let extra = per_axis("extra", extra, input.len(), 0)?;
        let pads = per_axis("pads", pads, 2 * input.len(), 0)?;
        let window = Window { strides, dilations, pads: &[], padding: Padding::SameUpper, ceil: false };
        let mut slides = window.slides(input, kernel)?;
        for (axis, slide) in slides.iter_mut().enumerate() {
            let whole = (slide.input - 1) * slide.stride + slide.extent() + extra[axis];
            let same = slide.input * slide.stride;
            (slide.low, slide.output) = match size.get(axis) {
                Some(&output) => (padding.near_share((whole - output).maximum(0)), output),
                None if padding != Padding::Explicit => (padding.near_share(whole - same), same),
                None => (pads[axis].into(), whole - pads[axis] - pads[input.len() + axis]),
            };
        }
        Ok(slides)
    }
}

impl Composite for ConvTranspose {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let slides = self.slides(x.shape(), args.get("w").shape())?;
        Ok(values![convolve(args, x, ConvRole::Input, &slides, self.groups)?.cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let Self { ref strides, ref dilations, ref pads, padding, groups, ref extra, size } = *self;
        let arg = by_name(self, args);
        let x = arg("x")?;
        let w = arg("w")?;
        let sliding = Sliding { strides, dilations, pads, padding, ceil: false };
        let windows = sliding.transposed(&x.shape()[2..], &w.shape()[2..], extra, &size.known()?);
        Some(Ok(vec![kernel::convolve(x, w, arg("bias"), &windows, groups, true)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 2, 3], f32[2, 3, 3, 2], f32[3]; strides=[2, 1], pads=[1, 0, 0, 1], extra=[1, 0]",
            "f32[n, 2, l], f32[2, 2, 3]; strides=[2], padding=same_upper, groups=2",
            "f32[1, 1, 3, 2], f32[1, 1, 3, 1]; strides=[2, 4], padding=same_lower",
            "f32[1, 1, 3], f32[1, 2, 4]; strides=[2], size=[5]",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:ConvTranspose", "paddle:conv2d_transpose"]
    }
}

impl Composite for CausalConv {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let w = args.get("w");
        ensure!(x.rank() == 3 && w.rank() == 3, "it takes x[N, C, L] and w[C, 1, K], not {} and {}", x.ty(), w.ty());
        let history = (w.dim(2) - 1) * self.dilation;
        let signal = match args.optional("state") {
            Some(state) => concat(&[state.assume_shape(x.shape().with(2, history)), x], 2),
            None => x.pad_axis(2, history, 0, 0.0),
        };
        let window =
            Window { strides: &[], dilations: &[self.dilation], pads: &[], padding: Padding::Explicit, ceil: false };
        let slides = window.slides(&[history + x.dim(2)], &[w.dim(2)])?;
        let groups = w.dim(0).require_known("the number of channels")?.max(1) as usize;
        let y = convolve(args, signal, ConvRole::Output, &slides, groups)?.assume_shape(x.shape());
        let y = if self.silu { y.call(Silu::default()) } else { y };
        Ok(values![y.cast_like(x), signal.narrow(2, x.dim(2), history)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(kernel::causal_conv(
            arg("x")?,
            arg("w")?,
            [arg("bias"), arg("state")],
            self.dilation as usize,
            self.silu,
        )))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 2, 5], f32[2, 1, 3], f32[2], f32[2, 2, 4]; dilation=2", "f32[n, 2, l], f32[2, 1, 2]; silu=true"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:CausalConvWithState"]
    }
}

/// Adds the blocks `columns[N, C * block, L]` into the images `[N, C, image..]` that a sliding window cut them from.
pub fn sum_blocks<'g>(columns: Expr<'g>, image: &[Dim], block: &[Dim], window: &Window) -> Result<Expr<'g>> {
    ensure!(columns.rank() == 3, "the columns must be [N, C * block, L], but they are {}", columns.ty());
    let builder = columns.builder();
    let slides = window.slides(image, block)?;
    let batch = columns.dim(0);
    let channels = columns.dim(1) / Shape::from(block).numel();
    let taps = outputs(&slides).splice(0..0, block);
    let padded: Shape = slides.iter().map(|slide| slide.low + slide.input + slide.high).collect();
    let mut flat = builder.size(0);
    for (axis, slide) in slides.iter().enumerate() {
        flat = flat * padded[axis]
            + slide.taps(builder).transpose(&[1, 0]).broadcast_in(taps, &[axis, block.len() + axis]);
    }
    let updates = columns.assume_shape(columns.shape().with(2, outputs(&slides).numel())).widened();
    let zeros = builder.full(Type::new(updates.dtype(), [batch, channels, padded.numel()]), 0);
    let sums = zeros.scatter(flat, updates.reshape(taps.splice(0..0, &[batch, channels])), 2, 0, Some(Reduce::Sum));
    let crop = |images: Expr<'g>, (axis, slide): (usize, &Slide)| images.narrow(2 + axis, slide.low, slide.input);
    Ok(slides.iter().enumerate().fold(sums.split_axis(2, &padded), crop).cast_like(columns))
}
