//! Reading an image between its pixels, at positions that are data.

use itertools::Itertools;
use ndarray::{ArrayD, Dimension, Ix4, IxDyn};

use super::resize::{Interpolation, cubic_weight};
use super::window::Sliding;
use crate::error::{Result, ensure};
use crate::ir::keywords;
use crate::tensor::Tensor;

/// The most samples along one side of a bin. A box is data, and may be of any size.
const MAX_SAMPLES: usize = 1 << 12;

keywords! {
    /// What lies outside an image.
    pub enum Outside { Zeros = "zeros", Border = "border", Reflection = "reflection" }
}

pub struct Sampler {
    pub mode: Interpolation,
    pub outside: Outside,
    /// Whether -1 and 1 are the centres of the corner pixels, and not their outer edges.
    pub align_corners: bool,
}

impl Sampler {
    /// The pixels along an axis of `size` that a coordinate in `[-1, 1]` reads, with their weights.
    fn taps(&self, coordinate: f64, size: usize) -> Vec<(usize, f64)> {
        let n = size as f64;
        let unit = (coordinate + 1.0) / 2.0;
        let mut at = if self.align_corners { unit * (n - 1.0) } else { unit * n - 0.5 };
        if self.outside == Outside::Border && self.mode != Interpolation::Cubic {
            at = at.clamp(0.0, n - 1.0);
        }
        let near = |k: i32| at.floor() + f64::from(k);
        let taps = match self.mode {
            Interpolation::Nearest => vec![(at.round_ties_even(), 1.0)],
            Interpolation::Linear => vec![(near(0), 1.0 - (at - near(0))), (near(1), at - near(0))],
            Interpolation::Cubic => {
                (-1..=2).map(|k| (near(k), cubic_weight(at - near(0) - f64::from(k), -0.75))).collect()
            }
        };
        let pixel = |i: f64| match self.outside {
            Outside::Zeros => (0.0..n).contains(&i).then_some(i),
            Outside::Border => Some(i.clamp(0.0, n - 1.0)),
            Outside::Reflection if size == 1 => Some(0.0),
            Outside::Reflection if self.align_corners => {
                Some(n - 1.0 - (i.rem_euclid(2.0 * n - 2.0) - (n - 1.0)).abs())
            }
            Outside::Reflection => Some(n - 0.5 - (i.rem_euclid(2.0 * n) - (n - 0.5)).abs()),
        };
        taps.into_iter().filter_map(|(i, weight)| Some((pixel(i)? as usize, weight))).collect()
    }
}

/// `y[n, c, o..]` is `x[n, c]` at the position `grid[n, o.., :]`, which lists the last axis first.
pub fn grid_sample(x: &Tensor, grid: &Tensor, sampler: &Sampler) -> Tensor {
    let image = x.to_array::<f64>();
    let grid = grid.to_array::<f64>();
    let sizes = &x.shape()[2..];
    let shape = [&x.shape()[..2], &grid.shape()[1..=sizes.len()]].concat();
    let y = ArrayD::from_shape_fn(shape, |at: IxDyn| {
        let coordinate = |axis: usize| grid[&[&[at[0]], &at.slice()[2..], &[sizes.len() - 1 - axis]].concat()[..]];
        let taps = sizes.iter().enumerate().map(|(axis, &size)| sampler.taps(coordinate(axis), size));
        let term = |corner: Vec<(usize, f64)>| {
            let pixel = [at[0], at[1]].into_iter().chain(corner.iter().map(|tap| tap.0)).collect_vec();
            image[&pixel[..]] * corner.iter().map(|tap| tap.1).product::<f64>()
        };
        taps.multi_cartesian_product().map(term).sum::<f64>()
    });
    Tensor::from_array(x.dtype(), &y)
}

pub struct Bins {
    pub counts: [usize; 2],
    /// The samples along each side of a bin; 0 takes about one for each pixel.
    pub samples: usize,
    pub scale: f64,
    pub half_pixel: bool,
    pub max: bool,
}

impl Bins {
    /// The two weighted pixels of each sample that one bin takes along one axis.
    fn taps(&self, [from, to]: [f64; 2], axis: usize, bin: usize, size: usize) -> Result<Vec<[(usize, f64); 2]>> {
        let start = from * self.scale - if self.half_pixel { 0.5 } else { 0.0 };
        let length = if self.half_pixel { (to - from) * self.scale } else { ((to - from) * self.scale).max(1.0) };
        let width = length / self.counts[axis] as f64;
        let samples = if self.samples > 0 { self.samples } else { width.ceil() as usize };
        ensure!(
            samples <= MAX_SAMPLES,
            "a bin of {width} pixels is over the reference kernel's limit of {MAX_SAMPLES}"
        );
        let sample = |k: usize| {
            let at = start + width * (bin as f64 + (k as f64 + 0.5) / samples as f64);
            let weight = if (-1.0..=size as f64).contains(&at) { 1.0 } else { 0.0 };
            let at = at.clamp(0.0, size as f64 - 1.0);
            [(at as usize, weight * (1.0 - at.fract())), ((at as usize + 1).min(size - 1), weight * at.fract())]
        };
        Ok((0..samples).map(sample).collect())
    }
}

/// Pools bilinear samples of `x[images[r]]` over each bin of the box `rois[r] = [x1, y1, x2, y2]`.
pub fn roi_align(x: &Tensor, rois: &Tensor, images: &Tensor, bins: &Bins) -> Result<Tensor> {
    let pixels = x.to_array::<f64>().into_dimensionality::<Ix4>().expect("the composite checks the rank");
    let (batch, channels, height, width) = pixels.dim();
    let mut y = ndarray::Array4::zeros((images.numel(), channels, bins.counts[0], bins.counts[1]));
    let rois = rois.to_vec::<f64>();
    let images = images.to_vec::<i64>();
    for ((r, c, i, j), y) in y.indexed_iter_mut() {
        let image = images[r];
        let roi = &rois[4 * r..];
        ensure!((0..batch as i64).contains(&image), "image {image} is out of range for a batch of {batch}");
        let rows = bins.taps([roi[1], roi[3]], 0, i, height)?;
        let columns = bins.taps([roi[0], roi[2]], 1, j, width)?;
        let corners = rows.iter().flatten().cartesian_product(columns.iter().flatten());
        let terms = corners.map(|(row, column)| row.1 * column.1 * pixels[(image as usize, c, row.0, column.0)]);
        *y = match bins.max {
            true => largest(terms),
            false => terms.sum::<f64>() / (rows.len() * columns.len()).max(1) as f64,
        };
    }
    Ok(Tensor::from_array(x.dtype(), &y))
}

/// The largest pixel of each bin of the boxes `rois[r] = [image, x1, y1, x2, y2]`, or 0 where a bin has none.
pub fn roi_pool(x: &Tensor, rois: &Tensor, counts: [usize; 2], scale: f64) -> Result<Tensor> {
    let pixels = x.to_array::<f64>().into_dimensionality::<Ix4>().expect("the composite checks the rank");
    let (batch, channels, height, width) = pixels.dim();
    let boxes = rois.to_vec::<f64>();
    let mut y = ndarray::Array4::zeros((rois.shape()[0], channels, counts[0], counts[1]));
    for ((r, c, i, j), y) in y.indexed_iter_mut() {
        let image = boxes[5 * r] as i64;
        let corner = |column: usize| (boxes[5 * r + column] * scale).round();
        ensure!((0..batch as i64).contains(&image), "image {image} is out of range for a batch of {batch}");
        let span = |from: f64, to: f64, bin: usize, count: usize, size: usize| {
            let edge = |bin: usize| bin as f64 * (to - from + 1.0).max(1.0) / count as f64;
            (from + edge(bin).floor()) as usize..((from + edge(bin + 1).ceil()) as usize).min(size)
        };
        let rows = span(corner(2), corner(4), i, counts[0], height);
        let columns = span(corner(1), corner(3), j, counts[1], width);
        *y = largest(rows.cartesian_product(columns).map(|(row, column)| pixels[(image as usize, c, row, column)]));
    }
    Ok(Tensor::from_array(x.dtype(), &y))
}

/// NaN is the largest, and no values give 0.
fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.reduce(|a, b| if a > b || a.is_nan() { a } else { b }).unwrap_or(0.0)
}

/// Applies each matrix of `theta[N, D, D + 1]` to the centres of the pixels of an image that spans -1 to 1.
pub fn affine_grid(theta: &Tensor, sizes: &[usize], align_corners: bool) -> Tensor {
    let matrices = theta.to_array::<f64>();
    let axes = sizes.len();
    let centre = |pixel: usize, size: usize| match align_corners {
        _ if size == 1 => 0.0,
        true => 2.0 * pixel as f64 / (size - 1) as f64 - 1.0,
        false => (2.0 * pixel as f64 + 1.0) / size as f64 - 1.0,
    };
    let grid = ArrayD::from_shape_fn([&theta.shape()[..1], sizes, &[axes]].concat(), |at: IxDyn| {
        let entry = |column: usize| matrices[[at[0], at[axes + 1], column]];
        // A point lists its last axis first.
        (0..axes).map(|axis| entry(axes - 1 - axis) * centre(at[1 + axis], sizes[axis])).sum::<f64>() + entry(axes)
    });
    Tensor::from_array(theta.dtype(), &grid)
}

/// How the taps of a convolution move and are weighted, for each of some groups of channels.
pub struct Deformation<'a> {
    pub offsets: &'a Tensor,
    pub mask: Option<&'a Tensor>,
    pub groups: usize,
}

pub fn deform_conv(
    x: &Tensor,
    w: &Tensor,
    bias: Option<&Tensor>,
    sliding: &Sliding,
    groups: usize,
    deformation: &Deformation,
) -> Tensor {
    let [image, filters, offsets] = [x, w, deformation.offsets].map(Tensor::to_array::<f64>);
    let mask = deformation.mask.map(Tensor::to_array::<f64>);
    let sizes = &x.shape()[2..];
    let kernel = &w.shape()[2..];
    let per_axis = sliding.windows(sizes, kernel);
    let shape =
        [x.shape()[0], w.shape()[0]].into_iter().chain(per_axis.iter().map(|windows| windows.count)).collect_vec();
    let y = ArrayD::from_shape_fn(shape, |at: IxDyn| {
        let n = at[0];
        let m = at[1];
        let position = &at.slice()[2..];
        let here = |of: &ArrayD<f64>, channel: usize| of[&[&[n, channel], position].concat()[..]];
        let mut sum = bias.map_or(0.0, |bias| bias.get(m % bias.numel()).to_f64());
        for c in 0..w.shape()[1] {
            let channel = m / (w.shape()[0] / groups) * w.shape()[1] + c;
            let first_tap = channel / (x.shape()[1] / deformation.groups) * kernel.iter().product::<usize>();
            for (tap, k) in (first_tap..).zip(ndarray::indices(kernel)) {
                let point = per_axis.iter().enumerate().map(|(axis, windows)| {
                    windows.position(position[axis], k[axis]) as f64 + here(&offsets, tap * sizes.len() + axis)
                });
                let weight =
                    filters[&[&[m, c], k.slice()].concat()[..]] * mask.as_ref().map_or(1.0, |mask| here(mask, tap));
                sum += weight * multilinear(&image, [n, channel], point);
            }
        }
        sum
    });
    Tensor::from_array(x.dtype(), &y)
}

/// One plane of the images at a point between its pixels, with zeros around it.
fn multilinear(images: &ArrayD<f64>, plane: [usize; 2], point: impl Iterator<Item = f64>) -> f64 {
    let around = point.zip(&images.shape()[2..]).map(|(at, &size)| {
        let pixels = [at.floor(), at.floor() + 1.0].into_iter().filter(|pixel| (0.0..size as f64).contains(pixel));
        pixels.map(|pixel| (pixel as usize, 1.0 - (at - pixel).abs())).collect_vec()
    });
    let term = |corner: Vec<(usize, f64)>| {
        let pixel = plane.into_iter().chain(corner.iter().map(|tap| tap.0)).collect_vec();
        images[&pixel[..]] * corner.iter().map(|tap| tap.1).product::<f64>()
    };
    around.multi_cartesian_product().map(term).sum()
}
