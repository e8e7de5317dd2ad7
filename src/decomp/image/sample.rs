//! Reading an image between its pixels, at positions that are data: grids and deformable convolutions.

use itertools::Itertools;

use super::conv::add_per_channel;
use super::resize::{Interpolation, neighbours};
use super::window::{Padding, Slide, Window, outputs, spatial};
use crate::decomp::math::elementary::floor_mod;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::sample as kernel;
pub use crate::fused::sample::Outside;
use crate::fused::window::Sliding;
use crate::ir::{Args, Composite, Expr, Values, einsum, select, stack};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

/// The most pixels that one sample may read.
const MAX_CORNERS: usize = 1024;

/// Far enough to be outside any image, and near enough to be an integer on every back end.
const FAR: f64 = 1e15;

/// The parameter of cubic convolution, which PyTorch and ONNX fix for a grid.
const CUBIC_A: f64 = -0.75;

composite! {
    /// `y[n, c, o..]` is `x[n, c]` at `grid[n, o.., :]`, which lists the last axis first and spans an axis by -1 to 1.
    pub struct GridSample: "grid_sample"("x", "grid") {
        mode: Interpolation = Interpolation::Linear,
        outside: Outside = Outside::Zeros,
        align_corners: bool = false,
    }

    /// The grid for `grid_sample` of these spatial sizes, moved by the matrices `theta[N, D, D + 1]`.
    pub struct AffineGrid: "affine_grid"("theta") { sizes: Shape = Shape::scalar(), align_corners: bool = false }

    /// A convolution whose every tap moves by `offsets`, is read bilinearly, and is weighted by `mask`.
    pub struct DeformConv: "deform_conv"("x", "w", "offsets", "bias?", "mask?") {
        strides: Vec<i64> = Vec::new(),
        dilations: Vec<i64> = Vec::new(),
        pads: Vec<i64> = Vec::new(),
        groups: usize = 1,
        offset_groups: usize = 1,
    }
}

/// A pixel that each sample reads along one axis, or along several at once.
#[derive(Clone, Copy)]
pub struct Tap<'g> {
    /// Always in range.
    pub index: Expr<'g>,
    pub weight: Option<Expr<'g>>,
    /// Where the pixel counts; elsewhere it is 0.
    pub inside: Option<Expr<'g>>,
}

impl<'g> Tap<'g> {
    fn new(pixel: Expr<'g>, weight: Option<Expr<'g>>, size: Dim, outside: Outside, align_corners: bool) -> Self {
        let clamped = pixel.maximum(0).minimum(size - 1);
        let mirrored = |period: Dim, turn: Dim| {
            let within = floor_mod(pixel, pixel.builder().size(period));
            within.minimum(-within + turn)
        };
        let index = match outside {
            Outside::Zeros | Outside::Border => clamped,
            Outside::Reflection if align_corners => mirrored((size * 2 - 2).maximum(1), size * 2 - 2),
            Outside::Reflection => mirrored(size * 2, size * 2 - 1),
        };
        Self { index, weight, inside: (outside == Outside::Zeros).then(|| clamped.eq(pixel)) }
    }

    /// The pixel at this position of the earlier axes, and at `next` of an axis of `size`.
    fn then(self, next: Self, size: Dim) -> Self {
        Self {
            index: self.index * size + next.index,
            weight: self.weight.into_iter().chain(next.weight).reduce(|a, b| a * b),
            inside: self.inside.into_iter().chain(next.inside).reduce(|a, b| a & b),
        }
    }
}

/// The taps around the coordinates `at`, which count pixels.
pub fn taps<'g>(at: Expr<'g>, size: Dim, GridSample { mode, outside, align_corners }: &GridSample) -> Vec<Tap<'g>> {
    let tap = |pixel, weight| Tap::new(pixel, weight, size, *outside, *align_corners);
    let whole = |at: Expr<'g>| at.maximum(-FAR).minimum(FAR).cast(DType::I64);
    if *mode == Interpolation::Nearest {
        return vec![tap(whole(at.round()), None)];
    }
    let around = neighbours(*mode, at - at.floor(), CUBIC_A);
    around.into_iter().map(|(offset, weight)| tap(whole(at.floor()) + offset, Some(weight))).collect()
}

/// The weighted pixel of `images[batch.., C, flat]` for each choice of one tap on every axis: `[batch.., C, samples..]`.
pub fn corners<'g>(images: Expr<'g>, axes: &[(Dim, Vec<Tap<'g>>)]) -> Result<Vec<Expr<'g>>> {
    let count = axes.iter().fold(1usize, |count, (_, taps)| count.saturating_mul(taps.len()));
    ensure!(count <= MAX_CORNERS, "a sample would read {count} pixels, over the limit of {MAX_CORNERS}");
    let channels = images.rank() - 2;
    let mut joined = axes[0].1.clone();
    for (size, taps) in &axes[1..] {
        joined = joined.iter().cartesian_product(taps).map(|(earlier, &next)| earlier.then(next, *size)).collect();
    }
    let read = |tap: Tap<'g>| {
        let values = images.gather(tap.index, channels + 1, channels);
        let each_channel = |x: Expr<'g>| x.broadcast_to(tap.index.shape()).spread(values.shape(), &[channels]);
        let values = tap.inside.map_or(values, |inside| select(each_channel(inside), values, 0.0));
        tap.weight.map_or(values, |weight| values * each_channel(weight))
    };
    Ok(joined.into_iter().map(read).collect())
}

pub fn total(terms: Vec<Expr>) -> Expr {
    terms.into_iter().reduce(|sum, term| sum + term).expect("a sample reads a pixel")
}

pub fn require_pixels(x: Expr) -> Result<&'static [Dim]> {
    let sizes = spatial(x.shape())?;
    let filled = |&size| x.builder().require(Guard::AtMost(Dim::ONE, size), || format!("{} has no pixels", x.ty()));
    sizes.iter().try_for_each(filled).map(|()| sizes)
}

/// A position mirrored into the image. Mirroring only the pixels would give the other side's slope on a pixel.
fn reflected(at: Expr, size: Dim, align_corners: bool) -> Expr {
    let (margin, span) = if align_corners { (0.0, (size - 1).maximum(1)) } else { (0.5, size) };
    let within = (at + margin).abs() % (span * 2);
    let mirrored = select(within.lt(span), within, -within + span * 2) - margin;
    select(at.ge(0.0) & at.le(size - 1), at, mirrored)
}

impl Composite for GridSample {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let grid = args.float("grid")?;
        let sizes = require_pixels(x)?;
        let last = x.rank() - 1;
        ensure!(grid.rank() == x.rank(), "{} and the grid {} must have one rank", x.ty(), grid.ty());
        let dtype = x.dtype().widened().max(grid.dtype().widened());
        let grid = grid.assume_shape(grid.shape().with(last, sizes.len())).cast(dtype);
        let along = |(axis, &size): (usize, &Dim)| {
            let unit = (grid.at(last, sizes.len() - 1 - axis) + 1.0) * 0.5;
            let mut at = if self.align_corners { unit * (size - 1) } else { unit * size - 0.5 };
            if self.outside == Outside::Reflection && self.mode == Interpolation::Linear {
                at = reflected(at, size, self.align_corners);
            }
            if self.outside != Outside::Zeros && self.mode == Interpolation::Linear {
                // On the border itself the slope is 0, as in PyTorch.
                at = select(at.le(0.0), 0.0, select(at.ge(size - 1), size - 1, at));
            }
            (size, taps(at, size, self))
        };
        let images = if self.mode == Interpolation::Nearest { x } else { x.cast(dtype) };
        let terms = corners(images.merge_axes(2..x.rank()), &sizes.iter().enumerate().map(along).collect_vec())?;
        Ok(values![total(terms).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let Self { mode, outside, align_corners } = *self;
        let sampler = kernel::Sampler { mode, outside, align_corners };
        Some(Ok(vec![kernel::grid_sample(args[0].as_ref()?, args[1].as_ref()?, &sampler)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 3, 4], f32[1, 2, 3, 2] in -1.2..1.2",
            "f32[n, 1, l], f32[n, 5, 1]; mode=cubic, outside=reflection",
            "f32[1, 1, h, 3], f32[1, 2, 2, 2]; outside=border, align_corners=true",
            "f32[1, 1, l], f32[1, 6, 1]; mode=nearest, outside=reflection, align_corners=true",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:GridSample", "paddle:grid_sample"]
    }
}

impl Composite for AffineGrid {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let theta = args.float("theta")?;
        let count = self.sizes.len();
        ensure!(
            theta.rank() == 3 && count > 0,
            "it takes theta[N, D, D + 1] and D sizes, not {} and {}",
            theta.ty(),
            self.sizes
        );
        let matrices = theta.assume_shape([theta.dim(0), count.into(), (count + 1).into()].into()).widened();
        let coordinate = |axis: usize| {
            let size = self.sizes[axis];
            let centred = (args.builder().iota(size) * 2 - (size - 1)).cast_like(matrices);
            let span = if self.align_corners { (size - 1).maximum(1) } else { size };
            (centred / span).broadcast_in(self.sizes, &[axis])
        };
        let mut points = (0..count).rev().map(coordinate).collect_vec();
        points.push(points[0].full_like(1.0));
        Ok(values![einsum("nij,j...->n...i", [matrices, stack(&points, 0)]).cast_like(theta)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::affine_grid(args[0].as_ref()?, &self.sizes.known()?, self.align_corners)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[1, 2, 3]; sizes=[2, 3]", "f32[n, 3, 4]; sizes=[2, 1, 2], align_corners=true"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:AffineGrid", "paddle:affine_grid"]
    }
}

impl DeformConv {
    /// `m(p, k) x(p + k + offset(p, k))` for each output position p and each tap k, as
    /// `[N, offset groups, channels of each, kernel.., output..]`.
    fn columns<'g>(&self, args: Args<'_, 'g>, slides: &[Slide]) -> Result<Expr<'g>> {
        let x = args.get("x");
        let batch = x.dim(0);
        let axes = slides.len();
        let kernel: Shape = slides.iter().map(|slide| slide.kernel).collect();
        let output = outputs(slides);
        let each_tap: Shape =
            [batch, self.offset_groups.into()].iter().chain(kernel.dims()).chain(output.dims()).collect();
        // An operand holds some numbers for each tap, as its channels.
        let per_tap = |operand: Expr<'g>, numbers: usize| {
            let channels = kernel.numel() * self.offset_groups * numbers;
            operand.assume_shape(output.splice(0..0, &[batch, channels])).widened()
        };
        let offsets = per_tap(args.get("offsets"), axes).reshape(each_tap.splice(2 + axes..2 + axes, &[axes.into()]));

        let bilinear_taps = |(axis, slide): (usize, &Slide)| {
            let regular = (slide.taps(x.builder()) - slide.low).transpose(&[1, 0]).cast_like(offsets);
            let at = regular.broadcast_in(each_tap, &[2 + axis, 2 + axes + axis]) + offsets.at(2 + axes, axis);
            (slide.input, taps(at, slide.input, &GridSample::default()))
        };
        let pixels: Dim = slides.iter().map(|slide| slide.input).product();
        let images = x.widened().reshape([batch, self.offset_groups.into(), x.dim(1) / self.offset_groups, pixels]);
        let sampled = total(corners(images, &slides.iter().enumerate().map(bilinear_taps).collect_vec())?);
        let mask = args.optional("mask").map(|mask| per_tap(mask, 1).reshape(each_tap).spread(sampled.shape(), &[2]));
        Ok(mask.map_or(sampled, |mask| sampled * mask))
    }
}

impl Composite for DeformConv {
    /// Zhu et al., 2019: `y(p) = Σₖ w(k) m(p, k) x(p + k + offset(p, k))`.
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let Self { ref strides, ref dilations, ref pads, groups, offset_groups } = *self;
        let x = args.float("x")?;
        let w = args.float("w")?;
        ensure!(groups > 0 && offset_groups > 0, "the numbers of groups must be positive");
        let window = Window { strides, dilations, pads, padding: Padding::Explicit, ceil: false };
        let kernel = Shape::from(spatial(w.shape())?);
        let slides = window.slides(require_pixels(x)?, &kernel)?;
        let shaped = |leading: &[Dim]| outputs(&slides).splice(0..0, leading);

        // n is an image, g a group, m one of its filters, and k one of its channels at one tap.
        let columns = self.columns(args, &slides)?;
        let columns = columns.reshape(shaped(&[x.dim(0), groups.into(), x.dim(1) / groups * kernel.numel()]));
        let filters = w.widened().reshape([groups.into(), w.dim(0) / groups, w.dim(1) * kernel.numel()]);
        let y = einsum("gmk,ngk...->ngm...", [filters, columns]).reshape(shaped(&[x.dim(0), w.dim(0)]));
        Ok(values![add_per_channel(y, args.optional("bias")).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let Self { ref strides, ref dilations, ref pads, groups, offset_groups } = *self;
        let arg = by_name(self, args);
        let sliding = Sliding { strides, dilations, pads, padding: Padding::Explicit, ceil: false };
        let deformation = kernel::Deformation { offsets: arg("offsets")?, mask: arg("mask"), groups: offset_groups };
        Some(Ok(vec![kernel::deform_conv(arg("x")?, arg("w")?, arg("bias"), &sliding, groups, &deformation)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 3, 3], f32[2, 1, 2, 2], f32[1, 8, 2, 2], f32[2], f32[1, 4, 2, 2]; groups=2",
            "f32[n, 2, l], f32[1, 2, 3], f32[n, 6, l]; pads=[1, 1], offset_groups=2",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:DeformConv", "paddle:deformable_conv"]
    }
}
