//! Pooling over boxes in an image whose corners are data.

use super::pool::first_largest;
use super::sample::{GridSample, Outside, Tap, corners, require_pixels, taps, total};
use crate::decomp::math::elementary::ceil;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::sample as kernel;
use crate::ir::{Args, Composite, Expr, Reduce, Values, einsum, select, stack};
use crate::shape::Dim;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

/// Where a bin has `ceil(width)` samples and more than one, they lie further apart than this.
const LEAST_SPACING: f64 = 0.5;

/// So five at most reach one pixel. They are counted from the last that does not.
const NEARBY_SAMPLES: i64 = 6;

composite! {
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

    /// The largest pixel in each of a grid of bins over the boxes `rois[r] = [image, x1, y1, x2, y2]`, whose corners
    /// are rounded to pixels. An empty bin gives 0.
    pub struct RoiPool: "roi_pool"("x", "rois") { height: usize = 1, width: usize = 1, scale: f64 = 1.0 }
}

impl RoiAlign {
    /// Along one axis, where each bin starts, `[R, bins, 1]`, and how wide the bins of each box are, `[R, 1, 1]`.
    fn bins<'g>(&self, rois: Expr<'g>, axis: usize) -> [Expr<'g>; 2] {
        let [from, to] = [1 - axis, 3 - axis].map(|column| rois.narrow(1, column, 1).unsqueeze(&[2]) * self.scale);
        let (start, length) = if self.half_pixel { (from - 0.5, to - from) } else { (from, (to - from).maximum(1.0)) };
        let count = [self.height, self.width][axis];
        let width = length / count as f64;
        [start + rois.builder().iota(count).cast_like(rois).unsqueeze(&[1]) * width, width]
    }

    /// A fixed number of samples, each read from its four pixels.
    fn sampled<'g>(&self, x: Expr<'g>, rois: Expr<'g>, images: Expr<'g>) -> Result<Expr<'g>> {
        let within_bin = (x.builder().iota(self.samples).cast_like(x) + 0.5) / self.samples as f64;
        let along = |axis: usize| {
            let [start, width] = self.bins(rois, axis);
            let size = x.dim(2 + axis);
            let at = (start + within_bin * width).unsqueeze(if axis == 0 { &[3, 4] } else { &[1, 2] });
            let inside = Some(at.ge(-1.0) & at.le(size));
            let clamped = GridSample { outside: Outside::Border, ..GridSample::default() };
            let taps = taps(at.maximum(0.0).minimum(size - 1), size, &clamped);
            (size, taps.into_iter().map(|tap| Tap { inside, ..tap }).collect())
        };
        let image = Tap { index: images.unsqueeze(&[1, 2, 3, 4]), weight: None, inside: None };
        let terms = corners(x.move_axis(1, 0).flatten_around(1), &[(x.dim(0), vec![image]), along(0), along(1)])?;
        let pooled = if self.max { stack(&terms, 6).max(&[3, 5, 6]) } else { total(terms).mean(&[3, 5]) };
        Ok(pooled.move_axis(0, 1))
    }

    /// `[R, bins, size]`: each pixel's share of each bin, when a bin has about one sample for each pixel.
    ///
    /// The share is the mean over the bin's samples of the bilinear weight `max(0, 1 - |sample - pixel|)`. The number of
    /// samples is data, so only those that can lie within 1 of the pixel are looked at.
    fn shares<'g>(&self, rois: Expr<'g>, axis: usize, size: Dim) -> Expr<'g> {
        let counted = |count: Dim| rois.builder().iota(count).cast_like(rois);
        // The axes are the box, the bin, the pixel and the nearby sample.
        let [start, width] = self.bins(rois, axis).map(|per_bin| per_bin.unsqueeze(&[3]));
        let samples = ceil(width);
        let pixel = counted(size).unsqueeze(&[1]);
        let spacing = width / samples.maximum(1.0);

        let last_before_reach = ((pixel - 1.0 - start) / spacing.maximum(LEAST_SPACING) - 0.5).floor();
        let sample = last_before_reach.minimum(samples - 1.0).maximum(0.0) + counted(NEARBY_SAMPLES.into());
        let at = start + (sample + 0.5) * spacing;

        let distance = (at.maximum(0.0).minimum(size - 1) - pixel).abs();
        let weight = (1.0 - distance).maximum(0.0);
        let counts = sample.lt(samples) & at.ge(-1.0) & at.le(size);
        (select(counts, weight, 0.0) / samples.maximum(1.0)).sum(&[3])
    }

    /// Every bin as a product of the image with its shares of the rows and of the columns.
    fn averaged<'g>(&self, x: Expr<'g>, rois: Expr<'g>, images: Expr<'g>) -> Expr<'g> {
        let rows = self.shares(rois, 0, x.dim(2));
        let columns = self.shares(rois, 1, x.dim(3));
        // r is a box, i and j its bins, n an image, c a channel, and h and w a pixel.
        let pooled = |pixels: Expr<'g>| {
            let by_row = einsum("rih,nchw->rincw", [rows, pixels]).gather(images, 2, 1);
            einsum("ricw,rjw->ricj", [by_row, columns])
        };
        // A share of 0 times an infinity would spoil every box, so those are pooled apart. NaN counts as both.
        let mut y = pooled(select(x.abs().lt(f64::INFINITY), x, 0.0));
        for infinity in [f64::INFINITY, f64::NEG_INFINITY] {
            let reached = pooled((x.eq(infinity) | x.is_nan()).cast_like(x)).gt(0.0);
            y = y + select(reached, infinity, y.full_like(0.0));
        }
        y.move_axis(1, 2)
    }
}

impl Composite for RoiAlign {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let rois = args.float("rois")?;
        let images = args.get("images");
        let fits = [x.rank(), images.rank()] == [4, 1] && images.dtype().is_integer();
        ensure!(fits, "it takes x[N, C, H, W] and integer images[R], not {} and {}", x.ty(), images.ty());
        ensure!(self.samples > 0 || !self.max, "a maximum needs a fixed number of samples (sampling_ratio in ONNX)");
        require_pixels(x)?;
        let wide = x.widened();
        let rois = rois.assume_shape([images.dim(0), 4.into()].into()).cast_like(wide);
        let y = match self.samples {
            0 => self.averaged(wide, rois, images),
            _ => self.sampled(wide, rois, images.cast(DType::I64))?,
        };
        Ok(values![y.cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let Self { height, width, samples, scale, half_pixel, max } = *self;
        let bins = kernel::Bins { counts: [height, width], samples, scale, half_pixel, max };
        let arg = by_name(self, args);
        Some(kernel::roi_align(arg("x")?, arg("rois")?, arg("images")?, &bins).map(|y| vec![y]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 1, 4, 5], f32[2, 4] in 0..4, i64[2]; height=2, width=2, samples=2",
            "f32[2, 1, h, 6], f32[r, 4] in 0..6, i64[r]; height=2, half_pixel=false",
            "f32[2, 1, 3, 3], f32[r, 4] in 0..4, i64[r]; samples=1, max=true",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:RoiAlign", "paddle:roi_align"]
    }
}

impl RoiPool {
    /// `[R, bins, size]`: which pixels along one axis lie in each bin.
    fn members<'g>(&self, rois: Expr<'g>, axis: usize, size: Dim) -> Expr<'g> {
        let [from, to] = [2 - axis, 4 - axis].map(|column| {
            let corner = rois.narrow(1, column, 1).unsqueeze(&[2]).widened() * self.scale;
            (corner.sign() * (corner.abs() + 0.5).floor()).cast(DType::I64)
        });
        let count = Dim::from([self.height, self.width][axis]);
        let length = (to - from + 1).maximum(1);
        let bin = rois.builder().iota(count).unsqueeze(&[1]);
        let pixel = rois.builder().iota(size) - from;
        pixel.ge(bin * length / count) & pixel.lt(((bin + 1) * length + (count - 1)) / count)
    }
}

impl Composite for RoiPool {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let rois = args.float("rois")?;
        ensure!(
            [x.rank(), rois.rank()] == [4, 2],
            "it takes x[N, C, H, W] and rois[R, 5], not {} and {}",
            x.ty(),
            rois.ty()
        );
        require_pixels(x)?;
        let rois = rois.assume_shape(rois.shape().with(1, 5));
        let mut y = x.gather(rois.at(1, 0).cast(DType::I64), 0, 0);
        let mut filled = args.builder().scalar(DType::Bool, true);
        for axis in [3, 2] {
            let members = self.members(rois, axis - 2, x.dim(axis));
            let bins = y.shape().splice(axis..axis, &[members.dim(1)]);
            let inside = members.broadcast_in(bins, &[0, axis, axis + 1]);
            y = first_largest(select(inside, y.spread(bins, &[axis]), f64::NEG_INFINITY), axis + 1);
            filled = filled & members.reduce(Reduce::Max, &[2]).unsqueeze(&[1, 5 - axis]);
        }
        Ok(values![select(filled, y, 0.0)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(kernel::roi_pool(arg("x")?, arg("rois")?, [self.height, self.width], self.scale).map(|y| vec![y]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 5, 6], f32[2, 5] in 0..0.9; height=2, width=3, scale=7",
            "f32[1, 1, h, 4], f32[r, 5] in 0..0.9; scale=4",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:MaxRoiPool", "paddle:roi_pool"]
    }
}
