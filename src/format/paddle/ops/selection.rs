//! The ops whose results have a size that depends on data.

use super::{Rule, Site, one};
use crate::decomp::image::suppression::NonMaxSuppression;
use crate::decomp::indexing::selection::{Compress, NonZero};
use crate::decomp::indexing::unique::Unique;
use crate::error::{Result, ensure};
use crate::ir::{Type, Values, concat};
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "nonzero" => |op| one(op.input(0)?.call(NonZero {}).transpose(&[1, 0])),
        "masked_select" => |op| {
            let shape = op.input(0)?.shape().broadcast(op.input(1)?.shape())?;
            let [x, mask] = [op.input(0)?, op.input(1)?].map(|operand| Some(operand.broadcast_to(shape).flatten()));
            op.builder.call(Compress { axis: None }, &[x, mask])
        },
        "nms" => nms,
        "unique" => unique,
        _ => return None,
    })
}

/// The boxes come from the best to the worst. One whose corners are the wrong way round overlaps nothing.
fn nms<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let boxes = op.input(0)?;
    let count = boxes.dim(0);
    let boxes = boxes.assume_shape([count, 4.into()].into());
    let low = boxes.narrow(1, 0, 2);
    let boxes = concat(&[low, boxes.narrow(1, 2, 2).maximum(low)], 1).unsqueeze(&[0]);
    let threshold: f64 = op.attr("threshold")?;
    ensure!(threshold >= 0.0, "the threshold must not be negative, but it is {threshold}");
    let tied = op.builder.full(Type::new(boxes.dtype(), [1.into(), 1.into(), count]), 0);
    let operands = [boxes, tied, op.builder.size(count), op.builder.scalar(boxes.dtype(), threshold)];
    one(op.builder.call(NonMaxSuppression::default(), &operands.map(Some))?[0].at(1, 2))
}

fn unique<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    // They only spare Paddle the results that are not read.
    op.ignore(&["return_index", "return_inverse", "return_counts"]);
    let axis = op.attr::<Vec<i64>>("axis")?.first().copied();
    op.supports(op.optional_attr("is_sorted")? != Some(false), "is_sorted=False")?;
    // The types that it declares for its results are not reliable.
    let positions = if op.attr::<String>("dtype")? == "int32" { DType::I32 } else { DType::I64 };
    let mut results = op.builder.call(Unique { axis, sorted: true }, &[op.optional(0)?])?;
    results[1..].iter_mut().for_each(|list| *list = list.cast(positions));
    Ok(results)
}
