//! Reading an image between its pixels, at positions that are data: grids, regions and deformable convolutions.

use itertools::Itertools;

use super::Fused;
use super::conv::add_per_channel;
use super::elementary::{ceil, floor_mod};
use super::resize::{Interpolation, neighbours};
use super::window::{Padding, Window, outputs, spatial};
use crate::error::{Result, ensure};
use crate::fused::sample as kernel;
pub use crate::fused::sample::Outside;
use crate::ir::{Args, Composite, Expr, Values, select, stack};
use crate::shape::{Axes, Dim, Guard, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

/// The most pixels that one sample may read.
const MAX_CORNERS: usize = 1024;

composite! {
    /// `y[n, c, o..]` is `x[n, c]` at `grid[n, o.., :]`, which lists the last axis first and spans an axis by -1 to 1.
    pub struct GridSample: "grid_sample"("x", "grid") {
        mode: Interpolation = Interpolation::Linear,
        outside: Outside = Outside::Zeros,
        align_corners: bool = false,
    }

    /// The grid for `grid_sample` of these spatial sizes, moved by the matrices `theta[N, D, D + 1]`.
    pub struct AffineGrid: "affine_grid"("theta") { sizes: Shape = Shape::scalar(), align_corners: bool = false }

    /// Pools bilinear samples of `x[images[r]]` over a grid of bins in each box `rois[r] = [x1, y1, x2, y2]`.
    /// `samples` counts them along a bin's side; 0 takes about one for each pixel, and needs `max=false`.
    pub struct RoiAlign: "roi_align"("x", "rois", "images") {
        height: usize = 1,
        width: usize = 1,
        samples: usize = 0,
        scale: f64 = 1.0,
        half_pixel: bool = true,
        max: bool = false,
    }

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
struct Tap<'g> {
    /// Always in range.
    index: Expr<'g>,
    weight: Option<Expr<'g>>,
    /// Where the pixel counts; elsewhere it is 0.
    inside: Option<Expr<'g>>,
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
fn taps<'g>(at: Expr<'g>, size: Dim, GridSample { mode, outside, align_corners }: &GridSample) -> Vec<Tap<'g>> {
    let tap = |pixel, weight| Tap::new(pixel, weight, size, *outside, *align_corners);
    // Far enough to be outside any image, and near enough to be an integer on every back end.
    let whole = |at: Expr<'g>| at.maximum(-1e15).minimum(1e15).cast(DType::I64);
    if *mode == Interpolation::Nearest {
        return vec![tap(whole(at.round()), None)];
    }
    let around = neighbours(*mode, at - at.floor(), -0.75);
    around.into_iter().map(|(offset, weight)| tap(whole(at.floor()) + offset, Some(weight))).collect()
}

/// The weighted pixel of `images[batch.., C, flat]` for each choice of one tap on every axis: `[batch.., C, samples..]`.
fn corners<'g>(images: Expr<'g>, axes: &[(Dim, Vec<Tap<'g>>)]) -> Result<Vec<Expr<'g>>> {
    let count = axes.iter().fold(1usize, |count, (_, taps)| count.saturating_mul(taps.len()));
    ensure!(count <= MAX_CORNERS, "a sample would read {count} pixels, over the limit of {MAX_CORNERS}");
    images.builder().status()?;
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

fn total(terms: Vec<Expr>) -> Expr {
    terms.into_iter().reduce(|sum, term| sum + term).expect("a sample reads a pixel")
}

fn require_pixels(x: Expr) -> Result<&'static [Dim]> {
    let sizes = spatial(x.shape())?;
    let filled = |&size| x.builder().require(Guard::AtMost(Dim::ONE, size), || format!("{} has no pixels", x.ty()));
    sizes.iter().try_for_each(filled).map(|()| sizes)
}

impl Composite for GridSample {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, grid) = (args.get(0), args.float(1)?);
        let (sizes, last) = (require_pixels(x)?, x.rank() - 1);
        ensure!(grid.rank() == x.rank(), "{} and the grid {} must have one rank", x.ty(), grid.ty());
        let dtype = x.dtype().widened().max(grid.dtype().widened());
        let grid = grid.assume_shape(grid.shape().with(last, sizes.len())).cast(dtype);
        let along = |(axis, &size): (usize, &Dim)| {
            let unit = (grid.at(last, sizes.len() - 1 - axis) + 1.0) * 0.5;
            let mut at = if self.align_corners { unit * (size - 1) } else { unit * size - 0.5 };
            if self.outside == Outside::Border && self.mode == Interpolation::Linear {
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
        &["onnx:GridSample"]
    }
}

impl Composite for AffineGrid {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (theta, count) = (args.float(0)?, self.sizes.len());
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
        let grid = matrices.dot(stack(&points, 0), [&[], &[]], [&[2], &[0]]);
        Ok(values![grid.move_axis(1, count + 1).cast_like(theta)])
    }

    fn samples(&self) -> &[&str] {
        &["f32[1, 2, 3]; sizes=[2, 3]", "f32[n, 3, 4]; sizes=[2, 1, 2], align_corners=true"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:AffineGrid"]
    }
}

impl RoiAlign {
    /// Along one axis, where each bin starts, `[R, bins, 1]`, and how wide the bins of each box are, `[R, 1, 1]`.
    fn bins<'g>(&self, rois: Expr<'g>, axis: usize) -> (Expr<'g>, Expr<'g>) {
        let [from, to] = [1 - axis, 3 - axis].map(|column| rois.narrow(1, column, 1).unsqueeze(&[2]) * self.scale);
        let (start, length) = if self.half_pixel { (from - 0.5, to - from) } else { (from, (to - from).maximum(1.0)) };
        let count = [self.height, self.width][axis];
        let width = length / count as f64;
        (start + rois.builder().iota(count).cast_like(rois).unsqueeze(&[1]) * width, width)
    }

    /// A fixed number of samples, each read from its four pixels.
    fn sampled<'g>(&self, x: Expr<'g>, rois: Expr<'g>, images: Expr<'g>) -> Result<Expr<'g>> {
        let within_bin = (x.builder().iota(self.samples).cast_like(x) + 0.5) / self.samples as f64;
        let along = |axis: usize| {
            let ((start, width), size) = (self.bins(rois, axis), x.dim(2 + axis));
            let at = (start + within_bin * width).unsqueeze(if axis == 0 { &[3, 4] } else { &[1, 2] });
            let inside = Some(at.ge(-1.0) & at.le(size));
            let clamped = GridSample { outside: Outside::Border, ..GridSample::default() };
            (size, taps(at.maximum(0.0), size, &clamped).into_iter().map(|tap| Tap { inside, ..tap }).collect())
        };
        let image = Tap { index: images.unsqueeze(&[1, 2, 3, 4]), weight: None, inside: None };
        let terms = corners(x.move_axis(1, 0).flatten_around(1), &[(x.dim(0), vec![image]), along(0), along(1)])?;
        let pooled = if self.max { stack(&terms, 6).max(&[3, 5, 6]) } else { total(terms).mean(&[3, 5]) };
        Ok(pooled.move_axis(0, 1))
    }

    /// `[R, bins, size]`: each pixel's share of each bin, when a bin has about one sample for each pixel.
    ///
    /// Those samples are over half a pixel apart, so at most five of them lie near enough to any one pixel.
    fn shares<'g>(&self, rois: Expr<'g>, axis: usize, size: Dim) -> Expr<'g> {
        let (start, width) = self.bins(rois, axis);
        let (start, width) = (start.unsqueeze(&[3]), width.unsqueeze(&[3]));
        let (samples, counted) = (ceil(width), |count: Dim| rois.builder().iota(count).cast_like(rois));
        let (pixel, step) = (counted(size).unsqueeze(&[1]), width / samples.maximum(1.0));
        let first = ((pixel - 1.0 - start) / step.maximum(0.5) - 0.5).floor().minimum(samples - 1.0).maximum(0.0);
        let sample = first + counted(6.into());
        let at = start + (sample + 0.5) * step;
        let weight = (1.0 - (at.maximum(0.0).minimum(size - 1) - pixel).abs()).maximum(0.0);
        (select(sample.lt(samples) & at.ge(-1.0) & at.le(size), weight, 0.0) / samples.maximum(1.0)).sum(&[3])
    }
}

impl Composite for RoiAlign {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, rois, images) = (args.float(0)?, args.float(1)?, args.get(2));
        let fits = [x.rank(), images.rank()] == [4, 1] && images.dtype().is_integer();
        ensure!(fits, "it takes x[N, C, H, W] and integer images[R], not {} and {}", x.ty(), images.ty());
        ensure!(self.samples > 0 || !self.max, "a maximum needs a fixed number of samples (sampling_ratio in ONNX)");
        require_pixels(x)?;
        let (wide, builder) = (x.widened(), args.builder());
        let rois = rois.assume_shape([images.dim(0), 4.into()].into()).cast_like(wide);
        if self.samples > 0 {
            return Ok(values![self.sampled(wide, rois, images.cast(DType::I64))?.cast_like(x)]);
        }
        let rows = self.shares(rois, 0, x.dim(2)).dot(wide, [&[], &[]], [&[2], &[2]]).gather(images, 2, 1);
        builder.status()?;
        let y = rows.dot(self.shares(rois, 1, x.dim(3)), [&[0], &[0]], [&[3], &[2]]);
        Ok(values![y.move_axis(1, 2).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let Self { height, width, samples, scale, half_pixel, max } = *self;
        let bins = kernel::Bins { counts: [height, width], samples, scale, half_pixel, max };
        Some(kernel::roi_align(args[0].as_ref()?, args[1].as_ref()?, args[2].as_ref()?, &bins).map(|y| vec![y]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 1, 4, 5], f32[2, 4] in 0..4, i64[2]; height=2, width=2, samples=2",
            "f32[2, 1, h, 6], f32[r, 4] in 0..6, i64[r]; height=2, half_pixel=false",
            "f32[2, 1, 3, 3], f32[r, 4] in 0.6..2.4, i64[r]; samples=1, max=true",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:RoiAlign"]
    }
}

impl Composite for DeformConv {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let Self { ref strides, ref dilations, ref pads, groups, offset_groups } = *self;
        let (x, w, builder) = (args.float(0)?, args.float(1)?, args.builder());
        ensure!(groups > 0 && offset_groups > 0, "the numbers of groups must be positive");
        let (sizes, kernel) = (require_pixels(x)?, Shape::from(spatial(w.shape())?));
        let slides =
            Window { strides, dilations, pads, padding: Padding::Explicit, ceil: false }.slides(sizes, &kernel)?;
        let (batch, output, count) = (x.dim(0), outputs(&slides), sizes.len());
        // `[N, offset groups, kernel.., output..]`
        let each_tap: Shape = [batch, offset_groups.into()].iter().chain(kernel.dims()).chain(output.dims()).collect();
        let flat = |per_tap: usize| output.splice(0..0, &[batch, kernel.numel() * offset_groups * per_tap]);
        let offsets = args.get(2).assume_shape(flat(count)).widened();
        let offsets = offsets.reshape(each_tap.splice(2 + count..2 + count, &[count.into()]));
        let along = |axis: usize| {
            let regular = (slides[axis].taps(builder) - slides[axis].low).transpose(&[1, 0]).cast_like(offsets);
            let at = regular.broadcast_in(each_tap, &[2 + axis, 2 + count + axis]) + offsets.at(2 + count, axis);
            (sizes[axis], taps(at, sizes[axis], &GridSample::default()))
        };
        let images =
            x.widened().reshape([batch, offset_groups.into(), x.dim(1) / offset_groups, Shape::from(sizes).numel()]);
        let mut columns = total(corners(images, &(0..count).map(along).collect_vec())?);
        if let Some(mask) = args.optional(4) {
            columns = columns * mask.assume_shape(flat(1)).widened().reshape(each_tap).spread(columns.shape(), &[2]);
        }
        let columns = columns.reshape(output.splice(0..0, &[batch, groups.into(), x.dim(1) / groups * kernel.numel()]));
        let filters = w.widened().reshape([groups.into(), w.dim(0) / groups, w.dim(1) * kernel.numel()]);
        let order: Axes = [2, 0, 1].into_iter().chain(3..3 + count).collect();
        let y = filters.dot(columns, [&[0], &[1]], [&[2], &[2]]).transpose(&order);
        let y = y.reshape(output.splice(0..0, &[batch, w.dim(0)]));
        Ok(values![add_per_channel(y, args.optional(3)).cast_like(x)])
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 3, 3], f32[2, 1, 2, 2], f32[1, 8, 2, 2], f32[2], f32[1, 4, 2, 2]; groups=2",
            "f32[n, 2, l], f32[1, 2, 3], f32[n, 6, l]; pads=[1, 1], offset_groups=2",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:DeformConv"]
    }
}
