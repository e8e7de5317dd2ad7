//! Where a sliding window lies, for convolutions and pools. Its axes are those after the batch and the channels.

use itertools::Itertools;

use crate::error::{Result, bail, ensure};
pub use crate::fused::window::Padding;
use crate::ir::{Builder, Expr};
use crate::shape::{Dim, Shape};

/// The largest kernel, stride, dilation or padding.
const MAX_STEP: i64 = 1 << 30;

/// A window's attributes. An empty list stands for the default on every axis.
pub struct Window<'a> {
    pub strides: &'a [i64],
    pub dilations: &'a [i64],
    /// The amounts before each axis, then those after.
    pub pads: &'a [i64],
    pub padding: Padding,
    /// Whether a last window may hang over the end, so long as it starts before the far padding.
    pub ceil: bool,
}

/// A window along one axis: output `o` reads the input at `o * stride + k * dilation - low`.
#[derive(Clone, Copy)]
pub struct Slide {
    pub input: Dim,
    pub kernel: Dim,
    pub stride: usize,
    pub dilation: usize,
    pub low: Dim,
    pub high: Dim,
    pub output: Dim,
}

/// `count` numbers of at least `least`, or that many of `least` for an empty list.
pub fn per_axis(name: &str, given: &[i64], count: usize, least: i64) -> Result<Vec<i64>> {
    ensure!(given.is_empty() || given.len() == count, "{name} must have {count} entries, but it is {given:?}");
    ensure!(
        given.iter().all(|n| (least..=MAX_STEP).contains(n)),
        "{name} must be {least} to 2^30, but it is {given:?}"
    );
    Ok(if given.is_empty() { vec![least; count] } else { given.to_vec() })
}

/// The sizes after the batch and the channels, of which there must be one or more.
pub fn spatial(shape: Shape) -> Result<&'static [Dim]> {
    ensure!(shape.rank() >= 3, "{shape} must have a batch axis, a channel axis and at least one more");
    Ok(&shape.dims()[2..])
}

impl Window<'_> {
    pub fn slides(&self, input: &[Dim], kernel: &[Dim]) -> Result<Vec<Slide>> {
        let count = input.len();
        ensure!(kernel.len() == count, "the kernel {kernel:?} must have a size for each of {input:?}");
        ensure!(kernel.iter().all(|size| size.known().is_none_or(|size| size > 0)), "the kernel {kernel:?} is empty");
        let strides = per_axis("strides", self.strides, count, 1)?;
        let pads = per_axis("pads", self.pads, 2 * count, 0)?;
        let dilations = per_axis("dilations", self.dilations, count, 1)?;
        let slide = |axis: usize| {
            let input = input[axis];
            let kernel = kernel[axis];
            let stride = strides[axis];
            let extent = (kernel - 1) * dilations[axis] + 1;
            let (low, high, output) = if self.padding == Padding::Explicit {
                let low = Dim::from(pads[axis]);
                let high = Dim::from(pads[count + axis]);
                let room = input + low + high - extent;
                let overhanging = || (room.div_ceil(stride) + 1).minimum((input + low).div_ceil(stride));
                (low, high, if self.ceil { overhanging() } else { room / stride + 1 })
            } else {
                let output = input.div_ceil(stride);
                let total = ((output - 1) * stride + extent - input).maximum(0);
                let low = self.padding.near_share(total);
                (low, total - low, output)
            };
            Slide { input, kernel, stride: stride as usize, dilation: dilations[axis] as usize, low, high, output }
        };
        let slides = (0..count).map(slide).collect_vec();
        let fits = |slide: &Slide| slide.output.known().is_none_or(|output| output >= 0);
        ensure!(slides.iter().all(fits), "the kernel {kernel:?} does not fit in {input:?} with its padding");
        Ok(slides)
    }

    /// The windows of `x[N, C, H, W]` as columns: `[N, C taps, windows]`.
    pub fn columns<'g>(&self, x: Expr<'g>, kernel: &[Dim]) -> Result<Expr<'g>> {
        let [down, across] = &self.slides(spatial(x.shape())?, kernel)?[..] else {
            bail!("x must be [N, C, H, W], but it is {}", x.ty());
        };
        let cut = |x: Expr<'g>, axis: usize, slide: &Slide| {
            x.pad_axis(axis, slide.low, slide.high, 0).gather(slide.taps(x.builder()), axis, 0)
        };
        let taps = cut(cut(x, 3, across), 2, down).transpose(&[0, 1, 3, 5, 2, 4]);
        Ok(taps.merge_axes(4..6).merge_axes(1..4))
    }
}

impl Padding {
    /// How much of a total padding goes before the axis.
    pub fn near_share(self, total: Dim) -> Dim {
        if self == Self::SameUpper { total / 2 } else { total - total / 2 }
    }
}

impl Slide {
    pub fn extent(&self) -> Dim {
        (self.kernel - 1) * self.dilation + 1
    }

    /// `[output, kernel]`: the positions that each window reads, counted from the start of the padding.
    pub fn taps<'g>(&self, builder: &'g Builder) -> Expr<'g> {
        let spaced =
            |count: Dim, step: usize| if step == 1 { builder.iota(count) } else { builder.iota(count) * step as i64 };
        spaced(self.output, self.stride).unsqueeze(&[1]) + spaced(self.kernel, self.dilation)
    }
}

pub fn outputs(slides: &[Slide]) -> Shape {
    slides.iter().map(|slide| slide.output).collect()
}
