//! Resizing by interpolation, one axis after the other.
//!
//! A scale is a fraction, and positions are computed in integers. So a position that lies on a pixel or halfway
//! between two is exactly there, at any size and on any back end. A scale that is an operand is no fraction, and
//! positions are then computed in its dtype.

use itertools::Itertools;

use crate::decomp::math::elementary::ceil;
use crate::decomp::{Fused, given};
use crate::error::{Result, ensure, error};
use crate::fused::resize as kernel;
pub use crate::fused::resize::{Coordinates, Interpolation, Rounding};
use crate::ir::{Args, Composite, Expr, Values, keywords, select};
use crate::shape::{Dim, Guard, Shape, resolve_axes, simplest_fraction};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

keywords! {
    /// How `sizes` is read: as it is, or as bounds for one scale that all the axes share.
    pub enum Fit { Stretch = "stretch", NotLarger = "not_larger", NotSmaller = "not_smaller" }
}

composite! {
    /// Interpolates `axes` (by default all) to `sizes`, or by `scales` with the sizes rounded down. A scale is read
    /// as the simplest fraction that rounds to it in f32. `crop` lists the starts and then the ends of the part that
    /// `tf_crop_and_resize` reads, as fractions of each axis. In place of `scales`, the operand `factors` may give
    /// them when the graph runs: sizes and positions are then rounded as its dtype rounds, and x is copied if no size
    /// changes.
    pub struct Resize: "resize"("x", "factors?") {
        axes: Vec<i64> = Vec::new(),
        sizes: Shape = Shape::scalar(),
        scales: Vec<f64> = Vec::new(),
        fit: Fit = Fit::Stretch,
        mode: Interpolation = Interpolation::Nearest,
        coordinates: Coordinates = Coordinates::HalfPixel,
        rounding: Rounding = Rounding::HalfDown,
        cubic_a: f64 = -0.75,
        antialias: bool = false,
        exclude_outside: bool = false,
        crop: Vec<f64> = Vec::new(),
        extrapolation: f64 = 0.0,
    }
}

/// The crop that leaves an axis whole.
const WHOLE_AXIS: [f64; 2] = [0.0, 1.0];

/// How near to halfway a position that is computed from an operand is taken to be there, as in ONNX Runtime.
const NEARLY_HALFWAY: f64 = 1e-6;

/// A numerator over a denominator.
#[derive(Clone, Copy)]
struct Ratio(Dim, Dim);

impl Ratio {
    fn simplest(scale: f64) -> Result<Self> {
        let fraction = simplest_fraction(scale).filter(|&[p, _]| p > 0);
        fraction.map(|[p, q]| Self(p.into(), q.into())).ok_or_else(|| error!("the scale {scale} is out of range"))
    }

    fn is_one(self) -> bool {
        self.0 == self.1
    }

    /// 1 or 0.
    fn less_than(self, other: Self) -> Dim {
        (self.0 * other.1).less_than(other.0 * self.1)
    }

    fn choose(condition: Dim, then: Self, otherwise: Self) -> Self {
        Self(condition.choose(then.0, otherwise.0), condition.choose(then.1, otherwise.1))
    }

    /// `size` times the ratio, with halves rounded up.
    fn times_rounded(self, size: Dim) -> Dim {
        (size * self.0 * 2 + self.1) / (self.1 * 2)
    }
}

/// How one axis changes.
#[derive(Clone, Copy)]
struct Stretch<'g> {
    axis: usize,
    input: Dim,
    output: Dim,
    scale: Ratio,
    /// The 0-D scale, if it is an operand.
    factor: Option<Expr<'g>>,
    crop: [f64; 2],
}

/// Where each output position lies in the input: at `pixel + fraction`.
struct SamplePoint<'g> {
    pixel: Expr<'g>,
    fraction: Expr<'g>,
}

/// The weight of cubic convolution (Keys, 1981) at a distance of at most 1.
pub fn cubic_near(distance: Expr, a: f64) -> Expr {
    ((a + 2.0) * distance - (a + 3.0)) * distance.square() + 1.0
}

/// The same at a distance from 1 to 2.
pub fn cubic_far(distance: Expr, a: f64) -> Expr {
    a * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
}

/// The offsets from the pixel below a position, each with its weight. `fraction` is the way to the pixel above.
pub fn neighbours(mode: Interpolation, fraction: Expr, a: f64) -> Vec<(i64, Expr)> {
    let rest = 1.0 - fraction;
    match mode {
        Interpolation::Cubic => {
            let weights =
                [cubic_far(fraction + 1.0, a), cubic_near(fraction, a), cubic_near(rest, a), cubic_far(rest + 1.0, a)];
            (-1..).zip(weights).collect()
        }
        Interpolation::Nearest | Interpolation::Linear => vec![(0, rest), (1, fraction)],
    }
}

impl Resize {
    /// The axes that change, the last one first.
    fn stretches<'g>(&self, shape: Shape, factors: Option<Expr<'g>>) -> Result<Vec<Stretch<'g>>> {
        let axes =
            if self.axes.is_empty() { (0..shape.rank()).collect() } else { resolve_axes(&self.axes, shape.rank())? };
        let count = axes.len();
        let stated = [self.sizes.len(), self.scales.len()];
        let is_given = if factors.is_some() { stated == [0, 0] } else { stated == [count, 0] || stated == [0, count] };
        ensure!(is_given, "it needs either {count} sizes or {count} scales");
        let factors = factors.map(|factors| factors.assume_shape([count].into()).widened());
        let is_cropped = self.coordinates == Coordinates::CropAndResize && !self.crop.is_empty();
        ensure!(!is_cropped || self.crop.len() == 2 * count, "crop must have {} entries", 2 * count);

        let common_scale = self.common_scale(shape.pick(&axes));
        let stretch = |(position, &axis): (usize, &usize)| {
            let input = shape[axis];
            let factor = factors.map(|factors| factors.at(0, position));
            let (scale, output) = match (common_scale, self.scales.get(position)) {
                _ if let Some(factor) = factor => {
                    // A scale that is not above 0 gives a negative size, and so fails the run.
                    let output = select(factor.gt(0.0), factor * input, -1.0).cast(DType::I64).to_size("resized");
                    (Ratio(output, input), output)
                }
                (Some(scale), _) => (scale, scale.times_rounded(input)),
                (None, None) => (Ratio(self.sizes[position], input), self.sizes[position]),
                (None, Some(&scale)) => Ratio::simplest(scale).map(|scale| (scale, input * scale.0 / scale.1))?,
            };
            let crop = if is_cropped { [self.crop[position], self.crop[count + position]] } else { WHOLE_AXIS };
            Ok(Stretch { axis, input, output, scale, factor, crop })
        };
        let mut all: Vec<Stretch> = axes.iter().enumerate().map(stretch).collect::<Result<_>>()?;
        if let Some(builder) = factors.map(Expr::builder) {
            let [inputs, outputs] = [shape.pick(&axes), all.iter().map(|stretch| stretch.output).collect()];
            let resizes = builder.sizes(inputs).ne(builder.sizes(outputs)).max(&[0]);
            all.iter_mut()
                .for_each(|stretch| stretch.factor = stretch.factor.map(|factor| select(resizes, factor, 1.0)));
        }
        let changes =
            |stretch: &Stretch| !stretch.scale.is_one() || stretch.factor.is_some() || stretch.crop != WHOLE_AXIS;
        Ok(all.into_iter().filter(changes).sorted_by_key(|stretch| stretch.axis).rev().collect())
    }

    /// To keep the aspect ratio: the least or the greatest of `size / input` over the axes.
    fn common_scale(&self, inputs: Shape) -> Option<Ratio> {
        let scales = self.sizes.iter().zip(inputs.dims()).map(|(&size, &input)| Ratio(size, input));
        match self.fit {
            Fit::Stretch => None,
            Fit::NotLarger => scales.reduce(|a, b| Ratio::choose(a.less_than(b), a, b)),
            Fit::NotSmaller => scales.reduce(|a, b| Ratio::choose(b.less_than(a), a, b)),
        }
    }

    /// `[a, b, c]` such that output `o` lies at `(a o + b) / c`, which is above -1.
    fn affine_map(&self, &Stretch { input, output, scale: Ratio(p, q), .. }: &Stretch) -> [Dim; 3] {
        let several = Dim::ONE.less_than(output);
        match self.coordinates {
            Coordinates::HalfPixel => [q * 2, q - p, p * 2],
            Coordinates::PytorchHalfPixel => [q * 2, (q - p) * several, p * 2],
            Coordinates::HalfPixelSymmetric => [q * 2, q * (Dim::ONE - output) + p * (input - 1), p * 2],
            Coordinates::TfHalfPixel => [q * 2, q, p * 2],
            Coordinates::Asymmetric => [q, Dim::ZERO, p],
            Coordinates::AlignCorners | Coordinates::CropAndResize => [input - 1, Dim::ZERO, (output - 1).maximum(1)],
        }
    }

    /// Where each output position of a crop lies in the input.
    fn cropped<'g>(x: Expr<'g>, stretch: &Stretch) -> Expr<'g> {
        let [start, end] = stretch.crop;
        let last = stretch.output - 1;
        let way = x.builder().iota(stretch.output).cast(DType::F64) / last.maximum(1);
        let way = select(x.builder().size(last).eq(0), 0.5, way);
        (start + (end - start) * way) * (stretch.input - 1)
    }

    /// Where each output position lies in the input, unless that is an affine map of integers.
    fn rounded_positions<'g>(&self, x: Expr<'g>, stretch: &Stretch<'g>) -> Option<Expr<'g>> {
        if self.coordinates == Coordinates::CropAndResize {
            return Some(Self::cropped(x, stretch));
        }
        let Stretch { input, output, .. } = *stretch;
        let factor = stretch.factor?;
        let number = |size: Dim| x.builder().size(size).cast_like(factor);
        let o = x.builder().iota(output).cast_like(factor);
        let centre = (o + 0.5) / factor;
        let at = match self.coordinates {
            Coordinates::HalfPixel => centre - 0.5,
            Coordinates::PytorchHalfPixel => select(number(output).gt(1.0), centre - 0.5, 0.0),
            Coordinates::HalfPixelSymmetric => {
                // ONNX Runtime rounds the offset, and then the sum alone.
                let offset = number(input) / 2.0 * (1.0 - number(output) / (factor * input));
                let [offset, o, wide] = [offset, o, factor].map(|term| term.cast(DType::F64));
                (offset + (o + 0.5) / wide - 0.5).cast_like(factor)
            }
            Coordinates::TfHalfPixel => centre,
            Coordinates::Asymmetric => o / factor,
            Coordinates::AlignCorners | Coordinates::CropAndResize => o * (input - 1) / (output - 1).maximum(1),
        };
        Some(select(factor.eq(1.0), o, at))
    }

    fn position<'g>(&self, x: Expr<'g>, stretch: &Stretch<'g>) -> SamplePoint<'g> {
        if let Some(at) = self.rounded_positions(x, stretch) {
            return SamplePoint { pixel: at.floor().cast(DType::I64), fraction: (at - at.floor()).cast_like(x) };
        }
        let [a, b, c] = self.affine_map(stretch);
        // Shifted up by one pixel, where division that rounds toward zero rounds down.
        let shifted = x.builder().iota(stretch.output) * a + (b + c);
        SamplePoint { pixel: shifted / c - 1, fraction: (shifted % c).cast_like(x) / c }
    }

    fn nearest<'g>(&self, x: Expr<'g>, stretch: &Stretch<'g>) -> Expr<'g> {
        let Stretch { axis, input, output, scale: Ratio(p, q), .. } = *stretch;
        let [a, b, c] = self.affine_map(stretch);
        let repeats = match (self.coordinates, self.rounding) {
            _ if stretch.factor.is_some() => Dim::ZERO,
            (Coordinates::Asymmetric, Rounding::Floor) => p / q,
            (Coordinates::HalfPixel, Rounding::HalfDown | Rounding::HalfUp) => p / q,
            _ => Dim::ZERO,
        };
        if repeats.known().is_some_and(|repeats| repeats > 0) && repeats * q == p {
            let repeated = x.spread(x.shape().splice(axis + 1..axis + 1, &[repeats]), &[axis + 1]);
            return repeated.reshape(x.shape().with(axis, output));
        }
        let pixel = if let Some(at) = self.rounded_positions(x, stretch) {
            let slack = if stretch.factor.is_some() { NEARLY_HALFWAY } else { 0.0 };
            let at = at.cast(DType::F64);
            let rounded = match self.rounding {
                Rounding::Floor => at.floor(),
                Rounding::Ceil => ceil(at),
                Rounding::HalfUp => (at + (0.5 + slack)).floor(),
                Rounding::HalfDown => ceil(at - (0.5 + slack)),
            };
            rounded.cast(DType::I64).maximum(0)
        } else {
            let nudge = match self.rounding {
                Rounding::Floor => Dim::ZERO,
                Rounding::Ceil => c * 2 - 1,
                Rounding::HalfUp => c,
                Rounding::HalfDown => c - 1,
            };
            (x.builder().iota(output) * (a * 2) + (b * 2 + nudge)) / (c * 2)
        };
        x.gather(pixel.minimum(input - 1), axis, 0)
    }

    fn interpolated<'g>(&self, x: Expr<'g>, stretch: &Stretch<'g>) -> Expr<'g> {
        let Stretch { axis, input, scale: Ratio(p, q), .. } = *stretch;
        let builder = x.builder();
        let SamplePoint { pixel, fraction } = self.position(x, stretch);
        let read = |pixels: Expr<'g>| x.gather(pixels.maximum(0).minimum(input - 1), axis, 0);
        let widened = self.antialias && (stretch.factor.is_some() || !q.surely_at_most(p));
        let cubic = self.mode == Interpolation::Cubic;
        if !(widened || cubic && self.exclude_outside) {
            let term = |(offset, weight): (i64, Expr<'g>)| {
                let values = read(pixel + offset);
                values * weight.broadcast_in(values.shape(), &[axis])
            };
            let terms = neighbours(self.mode, fraction, self.cubic_a).into_iter().map(term);
            return terms.reduce(|sum, term| sum + term).expect("there are neighbours");
        }

        // The filter is `width / p` times as wide as usual, or `1 / narrowing` times.
        let width = if widened { q.maximum(p) } else { p };
        let narrowing = stretch.factor.filter(|_| widened).map(|factor| factor.minimum(1.0));
        let radius = 1 + i64::from(cubic);
        let reach = match narrowing {
            Some(narrowing) => ceil(radius as f64 / narrowing).cast(DType::I64).to_size("reach"),
            None if widened => (width * radius).div_ceil(p.maximum(1)),
            None => radius.into(),
        };
        let offsets = builder.iota(reach * 2) - (reach - 1);
        let distance = (offsets.cast_like(x) - fraction.unsqueeze(&[1])).abs();
        let distance = narrowing.map_or_else(|| distance * p / width, |narrowing| distance * narrowing.cast_like(x));
        let mut weights = match cubic {
            true => select(
                distance.le(1.0),
                cubic_near(distance, self.cubic_a),
                cubic_far(distance.minimum(2.0), self.cubic_a),
            ),
            false => (1.0 - distance).maximum(0.0),
        };
        let pixels = pixel.unsqueeze(&[1]) + offsets;
        if self.exclude_outside {
            weights = select(pixels.ge(0) & pixels.lt(input), weights, 0.0);
        }
        let total = weights.sum(&[1]).unsqueeze(&[1]);
        let values = read(pixels);
        let weights = weights / select(total.eq(0.0), 1.0, total);
        (values * weights.broadcast_in(values.shape(), &[axis, axis + 1])).sum(&[axis + 1])
    }
}

impl Composite for Resize {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let builder = args.builder();
        let stretches =
            self.stretches(x.shape(), args.optional("factors").map(|_| args.float("factors")).transpose()?)?;
        let only_copies = self.mode == Interpolation::Nearest;
        let mut y = match x.dtype() {
            _ if only_copies => x,
            dtype if dtype.is_float() => x.widened(),
            dtype => x.cast(if dtype.size() <= 2 { DType::F32 } else { DType::F64 }),
        };
        for stretch in &stretches {
            let least = if !self.sizes.is_empty() { stretch.output.minimum(1) } else { Dim::ZERO };
            let readable = Guard::AtMost(least, stretch.input);
            builder.require(readable, || format!("the empty axis {} has nothing to interpolate", stretch.axis))?;
            y = if only_copies { self.nearest(y, stretch) } else { self.interpolated(y, stretch) };
        }
        for stretch in stretches.iter().filter(|stretch| stretch.crop != WHOLE_AXIS) {
            let at = Self::cropped(x, stretch);
            let inside = (at.ge(0.0) & at.le(stretch.input - 1)).broadcast_in(y.shape(), &[stretch.axis]);
            y = select(inside, y, self.extrapolation);
        }
        if !only_copies && !x.dtype().is_float() {
            y = y.round().maximum(x.dtype().lowest()).minimum(x.dtype().highest());
        }
        Ok(values![y.cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let Self { mode, coordinates, rounding, cubic_a, antialias, exclude_outside, extrapolation, .. } = *self;
        let filter = kernel::Filter { mode, coordinates, rounding, cubic_a, antialias, exclude_outside, extrapolation };
        let keeps_aspect = (self.fit != Fit::Stretch).then_some(self.fit == Fit::NotLarger);
        let sizes = self.sizes.known()?;
        let factors = given(args, 1);
        if let Some(wrong) =
            factors.and_then(|factors| factors.to_vec::<f64>().into_iter().find(|&scale| !(scale > 0.0 && scale < 1e9)))
        {
            return Some(Err(error!("the scale {wrong} is out of range")));
        }
        let Self { axes, scales, crop, .. } = self;
        let request = kernel::Request { axes, sizes: &sizes, scales, factors, keeps_aspect, crop };
        Some(Ok(vec![kernel::resize(x, &filter, &request)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 1, 2, 3]; axes=[2, 3], scales=[2, 1.5], mode=linear",
            "f32[n, 1, h, w]; axes=[2, 3], scales=[2, 2], coordinates=asymmetric, rounding=floor",
            "f32[h, w]; sizes=[3, 4], rounding=round_prefer_ceil, coordinates=pytorch_half_pixel",
            "f32[h, 7]; sizes=[2, 3], mode=cubic, antialias=true, exclude_outside=true",
            "f16[3, w]; sizes=[5, 3], mode=cubic, coordinates=align_corners",
            "f32[4, 5]; sizes=[3, 3], fit=not_smaller, mode=linear, coordinates=half_pixel_symmetric",
            "f32[l]; sizes=[4], mode=linear, coordinates=tf_crop_and_resize, crop=[0.3, 1.2], extrapolation=7",
            "f32[3, w], f32[2] in 0.6..2.4; mode=linear, coordinates=half_pixel_symmetric",
            "f32[2, 9], f32[1] in 0.3..0.9; axes=[1], mode=cubic, antialias=true",
            "f32[l], f32[1] in 1..3; coordinates=asymmetric, rounding=floor",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Resize", "onnx:Upsample", "paddle:nearest_interp", "paddle:bilinear_interp", "paddle:bicubic_interp"]
    }
}
