//! Resizing, sampling and regions of interest.

use super::attributes::{Flag, Spelling, Spelt, Words};
use super::node::{Node, decimal, one};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::image::region::{RoiAlign, RoiPool};
use crate::decomp::image::resize::{Coordinates, Fit, Interpolation, Resize, Rounding};
use crate::decomp::image::sample::{AffineGrid, GridSample};
use crate::decomp::image::window::spatial;
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Op, Prim, Values, stack};
use crate::shape::{Dim, resolve_axes, simplest_fraction};
use crate::tensor::{DType, Tensor};
use crate::values;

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

/// A resize by the scales that an input gives.
fn scaled<'g>(x: Expr<'g>, scales: Expr<'g>, resize: Resize) -> Result<Expr<'g>> {
    ensure!(scales.dtype().is_float(), "the scales must be floats, but they are {}", scales.ty());
    let axes = if resize.axes.is_empty() { x.axes() } else { resolve_axes(&resize.axes, x.rank())? };
    let factors = elements(scales.assume_shape([axes.len()].into()));
    x.builder().status()?;
    let known = |factor: &Expr| Some(decimal(factor.constant()?.get(0).to_f64() as f32));
    let fraction = |(factor, &axis): (&Expr, &usize)| known(factor).filter(|&scale| is_exact(scale, x.dim(axis)));
    let resize = Resize { fit: Fit::Stretch, ..resize };
    if let Some(scales) = factors.iter().zip(&axes).map(fraction).collect() {
        return Ok(x.call(Resize { scales, ..resize }));
    }
    let changes = |&at: &usize| !resize.crop.is_empty() || known(&factors[at]) != Some(1.0);
    let (axes, factors): (_, Values) = (0..axes.len()).filter(changes).map(|at| (axes[at] as i64, factors[at])).unzip();
    Ok(x.call_with(Resize { axes, ..resize }, &[Some(stack(&factors, 0))]))
}

/// The elements of a list. Those that exporters join to computed ones stay constants.
fn elements(list: Expr) -> Values {
    let each = |part: Expr<'_>| 0..part.dim(0).known().unwrap_or(0);
    let is_joined = matches!(list.op(), Op::Prim(Prim::Concat { .. }));
    let parts = is_joined.then(|| list.operands()).filter(|parts| parts.iter().all(|part| part.shape().is_static()));
    parts.unwrap_or(values![list]).into_iter().flat_map(|part| each(part).map(move |at| part.at(0, at))).collect()
}

/// Whether the fraction that a scale is read as gives the size that ONNX Runtime gets from a product in f32.
/// That may also leave x as it is, where the size stays the same.
fn is_exact(scale: f64, size: Dim) -> bool {
    /// A fraction of small numbers keeps a product that is not whole far from being so.
    const SMALL: i64 = 1 << 10;
    let Some([p, q]) = simplest_fraction(scale).filter(|&[p, _]| p > 0) else { return true };
    match size.known() {
        Some(size) => {
            let resized = (size as f32 * scale as f32) as i64;
            i128::from(resized) == i128::from(size) * i128::from(p) / i128::from(q)
                && (resized != size || p == q || size < 2)
        }
        // A whole product is rounded back up if the scale falls short by at most a quarter of f32's epsilon.
        None => p <= SMALL && f64::from(scale as f32) * q as f64 >= p as f64 * (1.0 - f64::from(f32::EPSILON) / 4.0),
    }
}

fn resize<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [has_roi, has_scales, has_sizes] =
        [1, 2, 3].map(|position| n.optional(position).is_some_and(|input| input.shape().numel() != 0));
    ensure!(has_scales != has_sizes, "it needs either scales or sizes");
    let mut resize = Resize::read(n)?;
    if has_roi && resize.coordinates == Coordinates::CropAndResize {
        resize.crop = n.floats(1)?;
    }
    if has_scales {
        return one(scaled(n.x()?, n.input(2)?, resize)?);
    }
    n.call_on(Resize { sizes: n.shape(3)?, ..resize }, &[n.optional(0)])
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
    let scales = call.args.optional("factors").map(|factors| factors.cast(DType::F32)).or(floats(&resize.scales));
    let op = call.standard_of(resize).on([Some(call.x()), floats(&resize.crop), scales, sizes]);
    call.finish(if sizes.is_some() { op } else { op.without(&["keep_aspect_ratio_policy"]) })
}

/// Upsample, and Resize in opset 10. The nearest pixel is the one below, except where that Resize shrinks.
fn upsample<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mode = INTERPOLATION.read(n, "mode")?.unwrap_or(Interpolation::Nearest);
    let resize = Resize { mode, coordinates: Coordinates::Asymmetric, rounding: Rounding::Floor, ..Resize::default() };
    if n.version < 9 {
        return n.call_on(Resize { scales: n.required("scales")?, ..resize }, &[n.optional(0)]);
    }
    let scales = n.input(1)?;
    let only_grows = || scales.constant().is_some_and(|scales| scales.scalars().all(|scale| scale.to_f64() >= 1.0));
    if n.version < 10 || mode != Interpolation::Nearest || only_grows() {
        return one(scaled(n.x()?, scales, resize)?);
    }
    let shrunk = scaled(n.x()?, scales.minimum(1.0), Resize { rounding: Rounding::Ceil, ..resize.clone() })?;
    one(scaled(shrunk, scales.maximum(1.0), resize)?)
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
