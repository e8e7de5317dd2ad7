//! The ops that read an image at positions that are data, and the decoding of a detector's boxes.

use super::{Rule, Site};
use crate::decomp::image::region::{RoiAlign, RoiPool};
use crate::decomp::image::resize::Interpolation;
use crate::decomp::image::sample::{AffineGrid, DeformConv, GridSample, Outside};
use crate::decomp::image::yolo::YoloBox;
use crate::decomp::indexing::index::runs_of;
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Values, concat};
use crate::shape::Shape;
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "grid_sample" => grid_sample,
        "affine_grid" => |op| {
            let shape = if op.has(1) { op.sizes(1)? } else { op.attr::<Vec<i64>>("output_shape")?.into() };
            let Some(sizes) = shape.get(2..) else { bail!("{shape} is not the shape of a batch of images") };
            op.call_on(AffineGrid { sizes: Shape::from(sizes), align_corners: op.attr("align_corners")? }, &[0])
        },
        "deformable_conv" => |op| {
            // How many images Paddle takes at a time.
            op.ignore(&["im2col_step"]);
            let conv = DeformConv {
                strides: op.attr("strides")?,
                dilations: op.attr("dilations")?,
                pads: op.attr::<Vec<i64>>("paddings")?.repeat(2),
                groups: op.attr("groups")?,
                offset_groups: op.attr("deformable_groups")?,
            };
            op.apply(conv, &[op.optional(0)?, op.optional(2)?, op.optional(1)?, None, op.optional(3)?])
        },
        "roi_align" => |op| {
            let pool = RoiAlign {
                height: op.attr("pooled_height")?,
                width: op.attr("pooled_width")?,
                samples: op.attr::<i64>("sampling_ratio")?.max(0) as usize,
                scale: op.attr("spatial_scale")?,
                half_pixel: op.attr("aligned")?,
                max: false,
            };
            op.apply(pool, &[op.optional(0)?, op.optional(1)?, Some(image_of_each_box(op)?)])
        },
        "roi_pool" => |op| {
            let boxes = op.input(1)?.widened();
            let rois = concat(&[image_of_each_box(op)?.cast_like(boxes).unsqueeze(&[1]), boxes], 1);
            let [height, width] = [op.attr("pooled_height")?, op.attr("pooled_width")?];
            op.apply(RoiPool { height, width, scale: op.attr("spatial_scale")? }, &[op.optional(0)?, Some(rois)])
        },
        "yolo_box" => |op| {
            let overlap_weight = op.attr("iou_aware_factor")?;
            op.call(YoloBox {
                anchors: op.attr("anchors")?,
                classes: op.attr("class_num")?,
                threshold: op.attr("conf_thresh")?,
                stride: op.attr("downsample_ratio")?,
                clip: op.attr("clip_bbox")?,
                reach: op.attr("scale_x_y")?,
                overlap_weight: op.attr::<bool>("iou_aware")?.then_some(overlap_weight),
            })
        },
        _ => return None,
    })
}

fn grid_sample<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let mode = match op.attr::<String>("mode")?.as_str() {
        "bilinear" => Interpolation::Linear,
        "nearest" => Interpolation::Nearest,
        other => bail!("mode must be bilinear or nearest, but it is {other:?}"),
    };
    let outside = Outside::from_name(&op.attr::<String>("padding_mode")?)?;
    op.call(GridSample { mode, outside, align_corners: op.attr("align_corners")? })
}

/// The boxes come image by image, and operand 2 counts those of each. One beyond them all has no image, and fails the run.
fn image_of_each_box<'g>(op: &Site<'_, 'g>) -> Result<Expr<'g>> {
    let counts = op.input(2)?;
    ensure!(counts.dtype().is_integer(), "the numbers of boxes must be integers, but they are {}", counts.ty());
    Ok(runs_of(counts.assume_shape([op.input(0)?.dim(0)].into()).cast(DType::I64), op.input(1)?.dim(0)))
}
