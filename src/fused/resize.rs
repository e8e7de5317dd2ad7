//! Resizing by interpolation, one axis after the other.

use ndarray::{ArrayD, Axis, Dimension};

use crate::ir::keywords;
use crate::shape::simplest_fraction;
use crate::tensor::{DType, Scalar, Tensor};

keywords! {
    pub enum Interpolation { Nearest = "nearest", Linear = "linear", Cubic = "cubic" }

    /// Where an output position lies in the input. The names are ONNX's.
    pub enum Coordinates {
        HalfPixel = "half_pixel", HalfPixelSymmetric = "half_pixel_symmetric", PytorchHalfPixel = "pytorch_half_pixel",
        TfHalfPixel = "tf_half_pixel_for_nn", AlignCorners = "align_corners", Asymmetric = "asymmetric",
        CropAndResize = "tf_crop_and_resize",
    }

    /// Which neighbour is the nearest.
    pub enum Rounding {
        HalfDown = "round_prefer_floor", HalfUp = "round_prefer_ceil", Floor = "floor", Ceil = "ceil",
    }
}

pub struct Filter {
    pub mode: Interpolation,
    pub coordinates: Coordinates,
    pub rounding: Rounding,
    pub cubic_a: f64,
    pub antialias: bool,
    pub exclude_outside: bool,
    /// The value of a position that a crop puts outside the input.
    pub extrapolation: f64,
}

/// What the op's attributes ask for: sizes or scales for some axes, by default all.
pub struct Request<'a> {
    pub axes: &'a [i64],
    pub sizes: &'a [usize],
    pub scales: &'a [f64],
    /// Scales that are taken as they are, and whose dtype rounds what is computed from them.
    pub factors: Option<&'a Tensor>,
    /// With one scale for all axes: whether the sizes are upper bounds, or else lower ones.
    pub keeps_aspect: Option<bool>,
    pub crop: &'a [f64],
}

/// How one axis changes.
struct ResizedAxis {
    axis: usize,
    output: usize,
    /// A numerator and a denominator, kept apart so that a position halfway between two pixels is exactly that.
    scale: [f64; 2],
    /// What rounds each step on the way to a position.
    precision: DType,
    /// How far from halfway between two pixels is still a tie.
    slack: f64,
    /// The part of the axis that is read, as fractions of it.
    crop: [f64; 2],
}

impl Request<'_> {
    fn stretches(&self, shape: &[usize], is_cropped: bool) -> Vec<ResizedAxis> {
        let rank = shape.len() as i64;
        let named = self.axes.iter().map(|axis| axis.rem_euclid(rank) as usize);
        let axes: Vec<_> = if self.axes.is_empty() { (0..shape.len()).collect() } else { named.collect() };
        let mut by_size: Vec<_> =
            self.sizes.iter().zip(&axes).map(|(&size, &axis)| [size as f64, shape[axis] as f64]).collect();
        if let Some(is_upper_bound) = self.keeps_aspect {
            by_size.sort_by(|a, b| (a[0] / a[1]).total_cmp(&(b[0] / b[1])));
            let common = if is_upper_bound { by_size.first() } else { by_size.last() }.copied();
            by_size.fill(common.unwrap_or_default());
        }
        let stretch = |(at, &axis): (usize, &usize)| {
            let by_scale = || simplest_fraction(self.scales[at]).expect("the composite checks it").map(|n| n as f64);
            let factor = self.factors.map(|factors| [factors.get(at).to_f64(), 1.0]);
            let scale = factor.or(by_size.get(at).copied()).unwrap_or_else(by_scale);
            let precision = self.factors.map_or(DType::F64, |factors| factors.dtype().widened());
            let length = rounded(shape[axis] as f64 * scale[0] / scale[1], precision);
            let output = match self.sizes.get(at) {
                Some(&size) if self.keeps_aspect.is_none() => size,
                Some(_) => length.round() as usize,
                None => length as usize,
            };
            let crop =
                self.crop.get(axes.len() + at).filter(|_| is_cropped).map_or([0.0, 1.0], |&end| [self.crop[at], end]);
            let slack = if factor.is_some() { 1e-6 } else { 0.0 };
            ResizedAxis { axis, output, scale, precision, slack, crop }
        };
        // An axis that stays as it is must not spread an infinity to its neighbours by a weight of 0.
        let changes = |stretch: &ResizedAxis| stretch.scale[0] != stretch.scale[1] || stretch.crop != [0.0, 1.0];
        let all: Vec<_> = axes.iter().enumerate().map(stretch).filter(changes).collect();
        let is_copy = self.factors.is_some() && all.iter().all(|own| own.output == shape[own.axis] && !is_cropped);
        if is_copy { Vec::new() } else { all }
    }
}

fn rounded(number: f64, precision: DType) -> f64 {
    Scalar::from(number).cast(precision).to_f64()
}

/// The weight of a pixel at this distance in cubic convolution (Keys, 1981).
pub fn cubic_weight(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        d if d <= 1.0 => (a + 2.0) * d.powi(3) - (a + 3.0) * d.powi(2) + 1.0,
        d if d < 2.0 => a * (d.powi(3) - 5.0 * d.powi(2) + 8.0 * d - 4.0),
        _ => 0.0,
    }
}

impl Filter {
    fn source(&self, stretch: &ResizedAxis, input: usize, o: usize) -> f64 {
        let [n, m, o] = [input, stretch.output, o].map(|number| number as f64);
        let [p, q] = stretch.scale;
        let [start, end] = stretch.crop;
        let unscaled = |position: f64| rounded(position * q / p, stretch.precision);
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if m == 1.0 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => {
                rounded(unscaled(o + 0.5) - 0.5, stretch.precision)
            }
            Coordinates::HalfPixelSymmetric if stretch.precision == DType::F32 => {
                let shift = (1.0 - m as f32 / (p as f32 * n as f32)) * (n as f32 / 2.0);
                rounded(f64::from(shift) + (o + 0.5) / p - 0.5, DType::F32)
            }
            Coordinates::HalfPixelSymmetric => unscaled(o + 0.5 - m / 2.0) + (n - 1.0) / 2.0,
            Coordinates::TfHalfPixel => unscaled(o + 0.5),
            Coordinates::AlignCorners => o * (n - 1.0) / (m - 1.0),
            Coordinates::Asymmetric => unscaled(o),
            Coordinates::CropAndResize if m == 1.0 => (start + end) / 2.0 * (n - 1.0),
            Coordinates::CropAndResize => (start + (end - start) * (o / (m - 1.0))) * (n - 1.0),
        }
    }

    /// The pixels that make one output position, with their weights. `None` is the extrapolation value.
    fn taps(&self, stretch: &ResizedAxis, input: usize, o: usize) -> Option<Vec<(usize, f64)>> {
        let source = self.source(stretch, input, o);
        let last = input as f64 - 1.0;
        if self.coordinates == Coordinates::CropAndResize && !(0.0..=last).contains(&source) {
            return None;
        }
        let clamped = |i: f64| i.clamp(0.0, last) as usize;
        let half = 0.5 + stretch.slack;
        let radius = match (self.mode, self.rounding) {
            (Interpolation::Nearest, Rounding::HalfDown) => return Some(vec![(clamped((source - half).ceil()), 1.0)]),
            (Interpolation::Nearest, Rounding::HalfUp) => return Some(vec![(clamped((source + half).floor()), 1.0)]),
            (Interpolation::Nearest, Rounding::Floor) => return Some(vec![(clamped(source.floor()), 1.0)]),
            (Interpolation::Nearest, Rounding::Ceil) => return Some(vec![(clamped(source.ceil()), 1.0)]),
            (Interpolation::Linear, _) => 1.0,
            (Interpolation::Cubic, _) => 2.0,
        };
        let width = if self.antialias { (stretch.scale[1] / stretch.scale[0]).max(1.0) } else { 1.0 };
        let weight = |i: f64| match self.mode {
            _ if self.exclude_outside && !(0.0..=last).contains(&i) => 0.0,
            Interpolation::Cubic => cubic_weight((i - source) / width, self.cubic_a),
            Interpolation::Nearest | Interpolation::Linear => (1.0 - ((i - source) / width).abs()).max(0.0),
        };
        let reach = (radius * width).ceil() as i64;
        let pixels = (1 - reach..=reach).map(|k| source.floor() + k as f64);
        let total: f64 = pixels.clone().map(weight).sum();
        Some(pixels.map(|i| (clamped(i), if total == 0.0 { 0.0 } else { weight(i) / total })).collect())
    }
}

pub fn resize(x: &Tensor, filter: &Filter, request: &Request) -> Tensor {
    // Nearest resizes positions and not values, which keeps every dtype exact.
    let only_copies = filter.mode == Interpolation::Nearest;
    let mut y: ArrayD<f64> = match only_copies {
        true => ndarray::Array::from_iter((0..x.numel()).map(|i| i as f64))
            .into_shape_with_order(x.shape())
            .expect("same size"),
        false => x.to_array(),
    };
    let mut outside = Vec::new();
    for stretch in &request.stretches(x.shape(), filter.coordinates == Coordinates::CropAndResize) {
        let axis = stretch.axis;
        let mut shape = y.raw_dim();
        let taps: Vec<_> = (0..stretch.output).map(|o| filter.taps(stretch, shape[axis], o)).collect();
        shape[axis] = stretch.output;
        let mut next = ArrayD::zeros(shape);
        for (mut plane, taps) in next.axis_iter_mut(Axis(axis)).zip(&taps) {
            taps.iter().flatten().for_each(|&(i, weight)| plane.scaled_add(weight, &y.index_axis(Axis(axis), i)));
        }
        outside.push((axis, taps.iter().map(Option::is_none).collect::<Vec<_>>()));
        y = next;
    }
    let element = |(at, &value): (ndarray::IxDyn, &f64)| match value {
        _ if outside.iter().any(|(axis, outside)| outside[at.slice()[*axis]]) => filter.extrapolation.into(),
        position if only_copies => x.get(position as usize),
        value if x.dtype().is_float() => value.into(),
        value => value.round_ties_even().into(),
    };
    Tensor::from_scalars(x.dtype(), y.shape(), y.indexed_iter().map(element))
}
