//! Pooling, one axis after the other: a `k × k` window costs `2k` operations and not `k²`.
//!
//! A maximum goes from the last axis to the first, so that a tie picks the first element in row-major order and sends
//! the whole gradient there, as in PyTorch.

use itertools::Itertools;

use super::window::{Padding, Slide, Window, per_axis, spatial};
use crate::decomp::Fused;
use crate::decomp::norm::{LpNorm, magnitude_to, power};
use crate::error::{Result, ensure};
use crate::fused::pool as kernel;
use crate::fused::window::Sliding;
use crate::ir::{Args, Composite, Expr, Values, keywords, select};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::{Scalar, Tensor};
use crate::{composite, values};

/// A kernel up to this size is spelt out as slices, which fuse. A longer one is gathered.
const MAX_UNROLLED: i64 = 8;

keywords! {
    /// Whether a max pool also gives the flat index of each maximum, and in which order the spatial axes count.
    pub enum Indices { None = "none", RowMajor = "row_major", ColumnMajor = "column_major" }
}

macro_rules! pools {
    ($($(#[doc = $doc:literal])* $Op:ident $name:literal { $($own:tt)* })*) => {$(
        composite! {
            $(#[doc = $doc])*
            /// `pads` lists the amounts before each spatial axis, then those after. With `ceil`, a last window may
            /// hang over the end.
            pub struct $Op: $name("x") {
                kernel: Vec<i64> = Vec::new(),
                strides: Vec<i64> = Vec::new(),
                dilations: Vec<i64> = Vec::new(),
                pads: Vec<i64> = Vec::new(),
                padding: Padding = Padding::Explicit,
                ceil: bool = false,
                $($own)*
            }
        }

        impl $Op {
            fn slides(&self, shape: Shape) -> Result<Vec<Slide>> {
                let Self { ref strides, ref dilations, ref pads, padding, ceil, .. } = *self;
                let input = spatial(shape)?;
                let kernel = Shape::from(per_axis("kernel", &self.kernel, input.len(), 1)?);
                Window { strides, dilations, pads, padding, ceil }.slides(input, &kernel)
            }

            /// The windows of the fused kernel.
            fn spans(&self, x: &Tensor) -> Vec<Vec<kernel::Span>> {
                let Self { ref strides, ref dilations, ref pads, padding, ceil, .. } = *self;
                kernel::sliding_spans(x, &Sliding { strides, dilations, pads, padding, ceil }, &self.kernel)
            }
        }
    )*};
}

pools! {
    /// The largest element of each window of `x[N, C, ..]`; padding never wins.
    MaxPool "max_pool" { indices: Indices = Indices::None }
    /// The mean of each window of `x[N, C, ..]`. `count_padding` counts the stated padding, but no overhang.
    AvgPool "avg_pool" { count_padding: bool = false }
    /// The `p`-norm of each window of `x[N, C, ..]`.
    LpPool "lp_pool" { p: f64 = 2.0 }
}

composite! {
    /// The mean, or the maximum, of nearly equal windows that cover `x[N, C, ..]` and give these spatial sizes.
    /// No sizes stands for one window over all.
    pub struct AdaptivePool: "adaptive_pool"("x") { sizes: Shape = Shape::scalar(), max: bool = false }
}

/// Pads an axis far enough for every window.
fn padded<'g>(x: Expr<'g>, axis: usize, slide: &Slide, ceil: bool, value: Scalar) -> Expr<'g> {
    let needed = (slide.output - 1) * slide.stride + slide.extent() - slide.low - slide.input;
    let enough = slide.high + if ceil { slide.stride - 1 } else { 0 };
    x.pad_axis(axis, slide.low, needed.known().map_or(enough, |needed| needed.max(0).into()), value)
}

/// The element at each place of the kernel, if there are few.
fn unrolled<'g>(padded: Expr<'g>, axis: usize, slide: &Slide) -> Option<impl Iterator<Item = Expr<'g>>> {
    let Slide { output, stride, dilation, .. } = *slide;
    let size = slide.kernel.known().filter(|&size| size <= MAX_UNROLLED)? as usize;
    Some((0..size).map(move |k| padded.strided(axis, k * dilation, output, stride)))
}

fn window_sums<'g>(x: Expr<'g>, slides: &[Slide], ceil: bool) -> Expr<'g> {
    (2..).zip(slides).fold(x, |x, (axis, slide)| {
        let x = padded(x, axis, slide, ceil, 0.into());
        match unrolled(x, axis, slide).and_then(|taps| taps.reduce(|sum, tap| sum + tap)) {
            Some(sum) => sum,
            None if slide.dilation == 1 && slide.kernel == Dim::from(slide.stride) => {
                let tiles = x.narrow(axis, 0, slide.output * slide.kernel);
                tiles.split_axis(axis, &[slide.output, slide.kernel]).sum(&[axis + 1])
            }
            None => x.gather(slide.taps(x.builder()), axis, 0).sum(&[axis + 1]),
        }
    })
}

/// The largest element along an axis, which is dropped. The first of a tie gets all of the gradient.
pub fn first_largest(x: Expr, axis: usize) -> Expr {
    x.take_along(x.argmax(axis).unsqueeze(&[axis]), axis).squeeze(&[axis])
}

/// The first largest of the taps, and the one of `places` that goes with it.
/// Padding ties with the lowest number, so the padding before the input loses to any later tap.
fn largest_tap<'g>(
    taps: impl Iterator<Item = Expr<'g>>,
    places: Option<Vec<Expr<'g>>>,
    axis: usize,
    slide: &Slide,
) -> (Expr<'g>, Option<Expr<'g>>) {
    let place = |k: usize| places.as_ref().map(|places| places[k]);
    let mut taps = taps.enumerate();
    let mut best = taps.next().expect("a kernel is not empty").1;
    let mut best_place = place(0);
    for (k, tap) in taps {
        let mut stays = tap.le(best) | best.is_nan();
        let padding_left = slide.low - (k - 1) * slide.dilation;
        if (best.dtype().is_float() || places.is_some()) && !padding_left.surely_at_most(0) {
            let is_real = best.builder().iota(slide.output).ge(padding_left.div_ceil(slide.stride));
            stays = stays & is_real.broadcast_in(best.shape(), &[axis]);
        }
        best = select(stays, best, tap);
        best_place = best_place.zip(place(k)).map(|(kept, new)| select(stays, kept, new));
    }
    (best, best_place)
}

/// For each row of `taps[O, K]`, the position along the axis of the first largest element that the row names.
fn winners<'g>(x: Expr<'g>, axis: usize, taps: Expr<'g>) -> Expr<'g> {
    let best = x.gather(taps, axis, 0).argmax(axis + 1);
    taps.flatten().gather(x.builder().positions(best.shape(), axis) * taps.dim(1) + best, 0, 0)
}

impl MaxPool {
    /// The largest element of each window along one axis. `places` count within a channel, and that axis adds `step` for each
    /// position. They are a scalar 0 until some axis has added to them.
    fn along<'g>(
        &self,
        x: Expr<'g>,
        places: Option<Expr<'g>>,
        (axis, slide): (usize, &Slide),
        step: Dim,
    ) -> (Expr<'g>, Option<Expr<'g>>) {
        let builder = x.builder();
        let taps_of = |x: Expr<'g>| unrolled(padded(x, axis, slide, self.ceil, x.dtype().lowest()), axis, slide);
        // A dilated window may miss the input, and then has no place.
        if let Some(taps) = taps_of(x).filter(|_| places.is_none() || slide.dilation == 1) {
            let shape = x.shape().with(axis, slide.output);
            let places = places.and_then(|places| {
                let own = |k: usize| {
                    ((builder.iota(slide.output) * slide.stride as i64 + (-slide.low + k)) * step)
                        .broadcast_in(shape, &[axis])
                };
                match places.rank() {
                    0 => Some((0..slide.kernel.known()? as usize).map(own).collect()),
                    _ => Some(taps_of(places)?.enumerate().map(|(k, earlier)| earlier + own(k)).collect()),
                }
            });
            return largest_tap(taps, places, axis, slide);
        }
        // A tap in the padding moves to the nearest tap in the input, so a winner is always a real element.
        let taps = slide.taps(builder) - slide.low;
        let dilation = slide.dilation as i64;
        let steps_in = |gap: Expr<'g>| (gap.maximum(0) + (dilation - 1)) / dilation * dilation;
        let chosen = winners(x, axis, taps + steps_in(-taps) - steps_in(taps - (slide.input - 1)));
        let place = |earlier: Expr<'g>| match earlier.rank() {
            0 => chosen * step,
            _ => chosen * step + earlier.take_along(chosen, axis),
        };
        (x.take_along(chosen, axis), places.map(place))
    }
}

impl Composite for MaxPool {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let mut y = args.get("x");
        let builder = args.builder();
        let slides = self.slides(y.shape())?;
        let pixels = |slides: &[Slide]| slides.iter().map(|slide| slide.input).product::<Dim>();
        let mut places = (self.indices != Indices::None).then(|| builder.size(0));
        for (axis, slide) in slides.iter().enumerate().rev() {
            let reaches = Guard::AtMost(slide.low.maximum(slide.high), slide.extent() - 1);
            builder.require(reaches, || "the padding must be smaller than the kernel".into())?;
            let step = pixels(if self.indices == Indices::ColumnMajor { &slides[..axis] } else { &slides[axis + 1..] });
            (y, places) = self.along(y, places, (2 + axis, slide), step);
        }
        let indices = places.map(|places| {
            let channels = builder.iota(y.dim(0) * y.dim(1)).reshape([y.dim(0), y.dim(1)]);
            places + (channels * pixels(&slides)).broadcast_in(y.shape(), &[0, 1])
        });
        Ok([y].into_iter().chain(indices).collect())
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let [y, indices] = kernel::max_pool(x, &self.spans(x));
        Some(Ok(match self.indices {
            Indices::None => vec![y],
            Indices::RowMajor => vec![y, indices],
            Indices::ColumnMajor => vec![y, kernel::column_major(&indices, x.shape())],
        }))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 5, 4]; kernel=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0]",
            "f32[n, 1, h, w]; kernel=[2, 3], strides=[2, 2], pads=[1, 1, 0, 1], ceil=true, indices=column_major",
            "f32[1, 1, 20]; kernel=[9], strides=[4], dilations=[2], pads=[3, 2]",
            "i8[2, 2, 6, 5] in -128..-125; kernel=[2, 3], dilations=[2, 1], pads=[0, 2, 0, 1], indices=row_major",
            "f32[1, 2, 4, 5]; kernel=[3, 2], dilations=[1, 2], pads=[2, 1, 1, 0], indices=row_major",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:MaxPool", "paddle:pool2d"]
    }
}

impl Composite for AvgPool {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let slides = self.slides(x.shape())?;
        let sums = window_sums(x.widened(), &slides, self.ceil);
        let count = |(axis, slide): (usize, &Slide)| {
            let start = slide.low;
            let end = slide.low + slide.input;
            let (start, end) = if self.count_padding { (Dim::ZERO, end + slide.high) } else { (start, end) };
            if start == 0 && ((slide.output - 1) * slide.stride + slide.extent()).surely_at_most(end) {
                return args.builder().size(slide.kernel).cast_like(sums);
            }
            let taps = slide.taps(args.builder());
            let counts = (taps.ge(start) & taps.lt(end)).cast_like(sums).sum(&[1]);
            counts.unsqueeze(&(1..slides.len() - axis).collect_vec())
        };
        let count = slides.iter().enumerate().map(count).reduce(|a, b| a * b).expect("there is a spatial axis");
        Ok(values![(sums / count).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(Ok(vec![kernel::avg_pool(x, &self.spans(x), self.count_padding)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 4, 4]; kernel=[2, 2], strides=[2, 2]",
            "f32[n, 1, h, w]; kernel=[3, 2], strides=[2, 2], pads=[1, 1, 1, 0], ceil=true, count_padding=true",
            "f16[1, 1, 20, 9]; kernel=[9, 9], strides=[4, 9], padding=same_lower",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:AveragePool", "paddle:pool2d"]
    }
}

impl Composite for LpPool {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        ensure!(self.p > 0.0 && self.p.is_finite(), "p must be positive and finite, but it is {}", self.p);
        let slides = self.slides(x.shape())?;
        if self.p > 2.0 {
            // A high power overflows long before the norm does, and `lp_norm` scales each window against that.
            let along = |x: Expr<'g>, (axis, slide): (usize, &Slide)| {
                let windows = padded(x, axis, slide, self.ceil, 0.into()).gather(slide.taps(x.builder()), axis, 0);
                windows.call(LpNorm { p: self.p, axes: vec![axis as i64 + 1], keep_dims: false })
            };
            return Ok(values![(2..).zip(&slides).fold(x.widened(), along).cast_like(x)]);
        }
        let sums = window_sums(magnitude_to(x.widened(), self.p), &slides, self.ceil);
        Ok(values![if self.p == 1.0 { sums } else { power(sums, self.p.recip()) }.cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(Ok(vec![kernel::lp_pool(x, &self.spans(x), self.p)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[1, 2, 4, 3]; kernel=[2, 2]", "f32[n, 1, l] in 0.5..2; kernel=[3], strides=[2], pads=[1, 1], p=3"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:LpPool"]
    }
}

impl AdaptivePool {
    fn sizes(&self, shape: Shape) -> Result<Shape> {
        let input = spatial(shape)?;
        ensure!(
            self.sizes.is_empty() || self.sizes.len() == input.len(),
            "{} must have a size for each of {input:?}",
            self.sizes
        );
        Ok(if self.sizes.is_empty() { input.iter().map(|_| 1).collect() } else { self.sizes })
    }

    fn along<'g>(&self, x: Expr<'g>, axis: usize, output: Dim) -> Result<Expr<'g>> {
        let builder = x.builder();
        let input = x.dim(axis);
        if input % output == 0 {
            let tiles = x.split_axis(axis, &[output, input / output]);
            return Ok(match self.max {
                true => first_largest(tiles, axis + 1),
                false => tiles.mean(&[axis + 1]),
            });
        }
        let window = builder.iota(output).unsqueeze(&[1]);
        let start = window * input / output;
        let end = ((window + 1) * input + (output - 1)) / output;
        let taps = start + builder.iota(input.div_ceil(output) + 1);
        if self.max {
            return Ok(x.take_along(winners(x, axis, taps.minimum(end - 1)), axis));
        }
        let windows = x.gather(taps.minimum(end - 1), axis, 0);
        let sums = select(taps.lt(end).broadcast_in(windows.shape(), &[axis, axis + 1]), windows, 0.0).sum(&[axis + 1]);
        Ok(sums / (end - start).flatten().cast_like(x).broadcast_in(sums.shape(), &[axis]))
    }
}

impl Composite for AdaptivePool {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let sizes = self.sizes(x.shape())?;
        if sizes.iter().all(|&size| size == 1) {
            let pooled = self.along(x.widened().merge_axes(2..x.rank()), 2, Dim::ONE)?;
            return Ok(values![pooled.split_axis(2, &sizes).cast_like(x)]);
        }
        let mut y = x.widened();
        // A mean may take the axes in any order, and whole rows are the cheapest to gather.
        let axes = (0..sizes.len()).map(|axis| if self.max { sizes.len() - 1 - axis } else { axis });
        for (axis, size) in axes.map(|axis| (axis, sizes[axis])) {
            args.builder().require(Guard::AtMost(Dim::ONE, size), || format!("the sizes {sizes} must be positive"))?;
            y = self.along(y, 2 + axis, size)?;
        }
        Ok(values![y.cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let sizes = self.sizes.known()?.into_iter().chain(std::iter::repeat(1));
        let spans =
            x.shape()[2..].iter().zip(sizes).map(|(&input, size)| kernel::adaptive_spans(input, size)).collect_vec();
        let [largest, _] = kernel::max_pool(x, &spans);
        Some(Ok(vec![if self.max { largest } else { kernel::avg_pool(x, &spans, false) }]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 2, 3, 2]", "f32[n, 1, h, 4]; sizes=[3, 2]", "f32[n, 2, 5, w]; sizes=[2, 1], max=true"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:GlobalAveragePool", "onnx:GlobalMaxPool", "paddle:pool2d"]
    }
}
