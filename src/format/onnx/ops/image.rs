//! Resizing, sampling and regions of interest.

use super::attributes::{Flag, Spelling, Spelt, Words};
use super::node::{Node, one};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::image::region::{RoiAlign, RoiPool};
use crate::decomp::image::resize::{Coordinates, Fit, Interpolation, Resize, Rounding};
use crate::decomp::image::sample::{AffineGrid, GridSample};
use crate::decomp::image::window::spatial;
use crate::error::{Result, bail, ensure};
use crate::ir::Values;
use crate::shape::Dim;
use crate::tensor::{DType, Tensor};

/// The names of opset 16 and of Upsample stand beside today's.
const INTERPOLATION: Words<Interpolation> = Words(&[
    ("nearest", Interpolation::Nearest),
    ("linear", Interpolation::Linear),
    ("bilinear", Interpolation::Linear),
    ("cubic", Interpolation::Cubic),
    ("bicubic", Interpolation::Cubic),
]);

attributes! {
    AffineGrid { align_corners: "align_corners" as Flag }
    GridSample { mode: "mode" as INTERPOLATION, outside: "padding_mode", align_corners: "align_corners" as Flag }
    Resize {
        axes: "axes",
        fit: "keep_aspect_ratio_policy",
        mode: "mode" as INTERPOLATION,
        coordinates: "coordinate_transformation_mode",
        rounding: "nearest_mode",
        cubic_a: "cubic_coeff_a",
        antialias: "antialias" as Flag,
        exclude_outside: "exclude_outside" as Flag,
        extrapolation: "extrapolation_value",
    }
    RoiAlign {
        height: "output_height",
        width: "output_width",
        scale: "spatial_scale",
        half_pixel: "coordinate_transformation_mode" as Words(&[("half_pixel", true), ("output_half_pixel", false)]),
        max: "mode" as Words(&[("avg", false), ("max", true)]),
    }
    RoiPool { scale: "spatial_scale" }
}

pub fn declare(ops: &mut Table) {
    ops.op("AffineGrid", affine_grid).writes(write_affine_grid);
    ops.alike::<GridSample>("GridSample");
    ops.op("MaxRoiPool", max_roi_pool).writes(write_max_roi_pool);
    ops.op("Resize", |n| if n.version < 11 { upsample(n) } else { resize(n) }).writes(write_resize);
    ops.op("RoiAlign", roi_align).writes(write_roi_align);
    ops.op("Upsample", upsample);
}

fn scaled(n: &Node, position: usize, resize: Resize) -> Result<Resize> {
    Ok(Resize { scales: n.floats(position)?, fit: Fit::Stretch, ..resize })
}

fn resize<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [has_roi, has_scales, has_sizes] =
        [1, 2, 3].map(|position| n.optional(position).is_some_and(|input| input.shape().numel() != 0));
    ensure!(has_scales != has_sizes, "it needs either scales or sizes");
    let mut resize = Resize::read(n)?;
    if has_roi && resize.coordinates == Coordinates::CropAndResize {
        resize.crop = n.floats(1)?;
    }
    let resize = if has_scales { scaled(n, 2, resize)? } else { Resize { sizes: n.shape(3)?, ..resize } };
    n.call_on(resize, &[n.optional(0)])
}

fn write_resize<'g>(resize: &Resize, call: KeptCall<'_, 'g>) -> Written<'g> {
    // Opset 13 removed it.
    if resize.coordinates == Coordinates::TfHalfPixel {
        return None;
    }
    let floats = |list: &[f64]| {
        let tensor = Tensor::from_scalars(DType::F32, &[list.len()], list.iter().copied());
        (!list.is_empty()).then(|| call.builder().constant(tensor))
    };
    let sizes = (!resize.sizes.is_empty()).then(|| call.builder().sizes(resize.sizes));
    let op = call.standard_of(resize).on([Some(call.x()), floats(&resize.crop), floats(&resize.scales), sizes]);
    call.finish(if sizes.is_some() { op } else { op.without(&["keep_aspect_ratio_policy"]) })
}

/// Upsample, and Resize in opset 10. The nearest pixel is the one below, except where that Resize shrinks.
fn upsample<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mode = INTERPOLATION.read(n, "mode")?.unwrap_or(Interpolation::Nearest);
    let resize = Resize { mode, coordinates: Coordinates::Asymmetric, rounding: Rounding::Floor, ..Resize::default() };
    let resize = if n.version < 9 { Resize { scales: n.required("scales")?, ..resize } } else { scaled(n, 1, resize)? };
    if n.version < 10 || mode != Interpolation::Nearest || resize.scales.iter().all(|&scale| scale >= 1.0) {
        return n.call_on(resize, &[n.optional(0)]);
    }
    let only = |part: fn(f64, f64) -> f64| Resize {
        scales: resize.scales.iter().map(|&scale| part(scale, 1.0)).collect(),
        ..resize.clone()
    };
    one(n.x()?.call(Resize { rounding: Rounding::Ceil, ..only(f64::min) }).call(only(f64::max)))
}

fn affine_grid<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.call_on(AffineGrid { sizes: spatial(n.shape(1)?)?.into(), ..AffineGrid::read(n)? }, &[n.optional(0)])
}

fn write_affine_grid<'g>(grid: &AffineGrid, call: KeptCall<'_, 'g>) -> Written<'g> {
    let size = call.builder().sizes(grid.sizes.splice(0..0, &[call.x().dim(0), Dim::ONE]));
    call.finish(call.standard_of(grid).on([call.x(), size]))
}

fn roi_align<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mut align = RoiAlign { samples: n.or("sampling_ratio", 0i64)?.max(0) as usize, ..RoiAlign::read(n)? };
    if align.max && align.samples == 0 {
        return Err(n.refuse("a maximum over a number of samples that depends on data"));
    }
    // Opset 16 added the attribute, with another default than the op's old meaning.
    align.half_pixel &= n.version >= 16 || n.raw("coordinate_transformation_mode").is_some();
    n.call(align)
}

fn write_roi_align<'g>(align: &RoiAlign, call: KeptCall<'_, 'g>) -> Written<'g> {
    let inputs = [call.x(), call.args.get("rois"), call.args.get("images").cast(DType::I64)];
    call.finish(call.standard_of(align).on(inputs).with("sampling_ratio", &align.samples))
}

fn max_roi_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [height, width] = n.required::<Vec<usize>>("pooled_shape")?[..] else {
        bail!("pooled_shape must have 2 entries")
    };
    n.call(RoiPool { height, width, ..RoiPool::read(n)? })
}

fn write_max_roi_pool<'g>(pool: &RoiPool, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish(call.standard_of(pool).with("pooled_shape", &vec![pool.height, pool.width]))
}
