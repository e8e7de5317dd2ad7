//! The three roles of `conv` as sums of products over sliding views. No matrix of patches is ever built.
//!
//! Every operand is seen as `[batch or filters, .., groups, channels, positions..]`.

use itertools::Itertools;

use super::padding::Image;
use super::store::{LANES, axis_order};
use super::{Lazy, Translator};
use crate::error::{Result, ensure};
use crate::exec::formula::Formula;
use crate::exec::layout::{AxisMap, Extents, Layout, Reindexing, gcd};
use crate::exec::memory;
use crate::ir::{Conv, ConvRole};
use crate::shape::MAX_SIZE;
use crate::tensor::Scalar;

/// The first spatial axis, once the groups have an axis of their own.
const SPATIAL: usize = 3;

/// About what the steps of one phase of a transposed convolution take.
const PLAN_BYTES_PER_PHASE: usize = 4 << 10;

/// On one spatial axis, position `start + output * stride + tap * step` of an image meets tap `tap` of a filter.
#[derive(Clone, Copy)]
struct Slide {
    start: i128,
    outputs: usize,
    stride: usize,
    taps: usize,
    step: isize,
}

impl Slide {
    /// The least and the greatest position.
    fn reach(&self) -> [i128; 2] {
        let along = (self.outputs - 1) as i128 * self.stride as i128;
        let across = (self.taps - 1) as i128 * self.step as i128;
        [self.start + across.min(0), self.start + along + across.max(0)]
    }
}

/// In a transposed convolution, every `stride`-th position of the result is reached by the same taps.
#[derive(Clone, Copy)]
struct Phase {
    first_position: usize,
    first_tap: usize,
    tap_step: usize,
    slide: Slide,
}

impl Translator<'_> {
    pub(super) fn conv(&mut self, conv: &Conv, args: &mut [Lazy], shape: &[usize]) -> Result<Formula> {
        let pads = self.integers(conv.pads)?;
        let zeros = Formula::constant(Scalar::Int(0), args[0].formula.dtype(), shape.iter().product());
        if args.iter().any(|arg| arg.formula.count == 0) {
            return Ok(zeros);
        }
        let slides = |outputs: &[usize], taps: &[usize]| -> Vec<Slide> {
            let slide = |axis: usize| Slide {
                start: -i128::from(pads[axis]),
                outputs: outputs[2 + axis],
                stride: conv.strides[axis],
                taps: taps[2 + axis],
                step: conv.dilations[axis] as isize,
            };
            (0..pads.len()).map(slide).collect()
        };
        let mut first = grouped(&args[0], 1, conv.groups);
        let filter_or_y = &args[1];
        match conv.role {
            ConvRole::Output => {
                let mut slides = slides(shape, &filter_or_y.shape);
                let mut image = self.surround(&mut first, &mut slides, shape[1] / conv.groups, filter_or_y)?;
                let mut filter = grouped(filter_or_y, 0, conv.groups);
                let taps = Reindexing::pick(&filter.shape, 0..filter.shape.len());
                self.correlate(&mut image, &slides, &mut filter, taps)
            }
            ConvRole::Filter => {
                let mut slides = slides(&filter_or_y.shape, shape);
                let mut image = self.surround(&mut first, &mut slides, usize::MAX, filter_or_y)?;
                self.filter_gradient(&mut image, &slides, &mut grouped(filter_or_y, 1, conv.groups))
            }
            ConvRole::Input => {
                let slides = slides(shape, &filter_or_y.shape);
                self.transposed(&mut first, &slides, &mut grouped(filter_or_y, 0, conv.groups), zeros)
            }
        }
    }

    /// An image with as many zeros around it as the slides need, whose starts then count from its edge. There may be
    /// several slides for each axis: the axes take turns. It will be multiplied with `other`.
    fn surround(&mut self, image: &mut Lazy, slides: &mut [Slide], filters: usize, other: &Lazy) -> Result<Image> {
        let spatial = image.shape.len() - SPATIAL;
        let mut low = Extents::from_elem(0, image.shape.len());
        let mut shape = image.shape.clone();
        for axis in 0..spatial {
            let reaches = slides.iter().skip(axis).step_by(spatial).flat_map(Slide::reach);
            let (least, most) =
                reaches.fold((0, shape[SPATIAL + axis] as i128 - 1), |(a, b), at| (at.min(a), at.max(b)));
            slides.iter_mut().skip(axis).step_by(spatial).for_each(|slide| slide.start -= least);
            let fit = |size: i128| usize::try_from(size).unwrap_or(usize::MAX);
            low[SPATIAL + axis] = fit(-least);
            shape[SPATIAL + axis] = fit(most - least + 1);
        }
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        ensure!(count as u64 <= MAX_SIZE as u64, "with its padding, the image is over the limit of 2^40 elements");
        let has_plain_axes = |layout: &Layout| {
            let line = |axis| layout.reindexed(&shape, &Reindexing::pick(&shape, [axis]));
            (SPATIAL..shape.len()).all(|axis| line(axis).is_some_and(|line| line.runs().len() <= 1))
        };
        // With too few filters to fill a vector, vectors run along the channels, which must then be side by side.
        let mut order = axis_order(&image.formula, &image.shape);
        let fills_vectors = match shape[2] {
            // So they do along the groups of a depthwise filter, unless the image has long dense lines.
            1 if filters == 1 => shape[1] >= LANES && slides.last().is_some_and(|last| last.outputs < LANES),
            channels => filters <= LANES / 2 && channels.is_multiple_of(LANES),
        };
        let innermost = order.iter().copied().rfind(|&axis| shape[axis] > 1);
        let puts_channels_last = fills_vectors && innermost != Some(if shape[2] == 1 { 1 } else { 2 });
        if puts_channels_last {
            order = [0].into_iter().chain(SPATIAL..shape.len()).chain([1, 2]).collect();
        }
        let padding = self.padding(&image.shape, &low, &shape, &other.formula);
        if shape != image.shape || puts_channels_last {
            let zeros = Formula::constant(Scalar::Int(0), image.formula.dtype(), count);
            let formula = self.pad(image, &low, &shape, &order, zeros);
            return Ok(Image { pixels: Lazy { formula, shape }, padding });
        }
        if !image.formula.layouts().all(has_plain_axes) {
            self.store_row_major(&mut image.formula);
        }
        Ok(Image { pixels: image.clone(), padding })
    }

    /// The result is `[batch, groups, filters, outputs..]`. `taps` reindexes the filter to
    /// `[groups, filters, channels, taps..]`.
    fn correlate(
        &mut self,
        image: &mut Image,
        slides: &[Slide],
        filter: &mut Lazy,
        taps: Reindexing,
    ) -> Result<Formula> {
        let [batch, groups, channels] = [0, 1, 2].map(|axis| AxisMap::along(axis, image.pixels.shape[axis], 1));
        let kept = [batch, groups, AxisMap::repeat(taps.axes[1].size)].into_iter().chain(outputs(slides));
        let from_image =
            Reindexing { starts: starts(slides), axes: kept.chain([channels]).chain(tap_axes(slides)).collect() };
        let mut from_filter = taps;
        from_filter.axes.insert_many(2, outputs(slides).map(|map| AxisMap::repeat(map.size)));
        from_filter.axes.insert(0, AxisMap::repeat(batch.size));
        self.sum_windows(image, from_image, (filter, from_filter), 1 + slides.len())
    }

    /// The result is `[groups, filters, channels, taps..]`, summed over the batch and the outputs.
    fn filter_gradient(&mut self, image: &mut Image, slides: &[Slide], y: &mut Lazy) -> Result<Formula> {
        let [batch, groups, channels] = [0, 1, 2].map(|axis| AxisMap::along(axis, image.pixels.shape[axis], 1));
        let filters = AxisMap::along(2, y.shape[2], 1);
        let kept = [groups, AxisMap::repeat(filters.size), channels].into_iter().chain(tap_axes(slides));
        let from_image =
            Reindexing { starts: starts(slides), axes: kept.chain([batch]).chain(outputs(slides)).collect() };
        let repeats = [channels].into_iter().chain(tap_axes(slides)).map(|map| AxisMap::repeat(map.size));
        let positions = (SPATIAL..y.shape.len()).map(|axis| AxisMap::along(axis, y.shape[axis], 1));
        let from_y = Reindexing::new([groups, filters].into_iter().chain(repeats).chain([batch]).chain(positions));
        self.sum_windows(image, from_image, (y, from_y), 1 + slides.len())
    }

    /// One plain correlation for each phase. Here the slides' `outputs` are the result's positions.
    fn transposed(&mut self, y: &mut Lazy, slides: &[Slide], filter: &mut Lazy, zeros: Formula) -> Result<Formula> {
        let most_phases: usize = slides.iter().map(|slide| slide.taps.min(slide.stride)).product();
        memory::check_room(most_phases * PLAN_BYTES_PER_PHASE)?;
        let per_axis: Vec<Vec<Phase>> = slides.iter().map(phases).collect();
        let combinations: Vec<Vec<Phase>> =
            per_axis.iter().map(|phases| phases.iter().copied()).multi_cartesian_product().collect();
        if combinations.is_empty() {
            return Ok(zeros);
        }
        let mut all_slides: Vec<Slide> = combinations.iter().flatten().map(|phase| phase.slide).collect();
        let mut image = self.surround(y, &mut all_slides, filter.shape[2], filter)?;
        let shape: Extents =
            [y.shape[0], y.shape[1], filter.shape[2]].into_iter().chain(slides.iter().map(|s| s.outputs)).collect();
        let mut parts = Vec::new();
        for (phases, phase_slides) in combinations.iter().zip(all_slides.chunks(slides.len())) {
            let mut taps = Reindexing::pick(&filter.shape, [0, 2, 1]);
            let mut part = Reindexing::pick(&shape, 0..SPATIAL);
            taps.starts = Extents::from_elem(0, SPATIAL);
            part.starts = Extents::from_elem(0, SPATIAL);
            for ((axis, phase), slide) in (SPATIAL..).zip(phases).zip(slides) {
                taps.starts.push(phase.first_tap);
                taps.axes.push(AxisMap::along(axis, phase.slide.taps, phase.tap_step as isize));
                part.starts.push(phase.first_position);
                part.axes.push(AxisMap::along(axis, phase.slide.outputs, slide.stride as isize));
            }
            parts.push((self.correlate(&mut image, phase_slides, filter, taps)?, part));
        }
        let (first, part) = &parts[0];
        if first.count == zeros.count {
            return Ok(first.clone());
        }
        let order = axis_order(first, &part.axes.iter().map(|map| map.size).collect::<Extents>());
        let whole = self.temporary(zeros.dtype(), zeros.count).with(Layout::packed(&shape, &order));
        if parts.iter().map(|(formula, _)| formula.count).sum::<usize>() < zeros.count {
            self.write(zeros, whole.clone());
        }
        parts.into_iter().for_each(|(formula, part)| self.write_part(formula, &whole, &shape, &part));
        Ok(Formula::load(whole))
    }
}

/// The phases of one axis that have both taps and positions.
fn phases(slide: &Slide) -> Vec<Phase> {
    let &Slide { start, outputs: size, stride, taps, step } = slide;
    let common = gcd(stride, step as usize);
    let tap_step = stride / common;
    let phase = |first_tap: usize| {
        // Tap `first_tap` takes `y[0]` to this position.
        let target = start + first_tap as i128 * step as i128;
        let first_position = target.rem_euclid(stride as i128) as usize;
        let slide = Slide {
            start: -target.div_euclid(stride as i128),
            outputs: size.saturating_sub(first_position).div_ceil(stride),
            stride: 1,
            taps: (taps - first_tap).div_ceil(tap_step),
            step: -step / common as isize,
        };
        Phase { first_position, first_tap, tap_step, slide }
    };
    (0..taps.min(tap_step)).map(phase).filter(|phase| phase.slide.outputs > 0).collect()
}

/// An operand with one axis split into the groups and what is in each.
fn grouped(x: &Lazy, axis: usize, groups: usize) -> Lazy {
    let mut x = x.clone();
    x.shape[axis] /= groups;
    x.shape.insert(axis, groups);
    x
}

fn starts(slides: &[Slide]) -> Extents {
    [0; SPATIAL].into_iter().chain(slides.iter().map(|slide| slide.start as usize)).collect()
}

fn outputs(slides: &[Slide]) -> impl Iterator<Item = AxisMap> {
    (SPATIAL..).zip(slides).map(|(axis, slide)| AxisMap::along(axis, slide.outputs, slide.stride as isize))
}

fn tap_axes(slides: &[Slide]) -> impl Iterator<Item = AxisMap> {
    (SPATIAL..).zip(slides).map(|(axis, slide)| AxisMap::along(axis, slide.taps, slide.step))
}
