//! Losses. Each is stated once, for the op and for its `*_backward`.

use super::super::memory::detached;
use super::{Rule, Site, backward, call, one};
use crate::decomp::activation::LogSigmoid;
use crate::decomp::loss::{BceLoss, CrossEntropy, HuberLoss, KlDivLoss, NllLoss, Reduction};
use crate::decomp::reduction::softmax::LogSoftmax;
use crate::error::{Result, bail};
use crate::ir::{Composite, Expr, Values, select};
use crate::shape::Shape;
use crate::tensor::DType;
use crate::values;

/// The loss of each element, from x and the target.
type Pointwise = for<'h> fn(&Site, Expr<'h>, Expr<'h>) -> Result<Expr<'h>>;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "nll_loss" | "nll_loss_nd" | "nll_loss2d" | "nll_loss_forward" | "nll_loss2d_forward" => |op| {
            let [x, labels, weights] = class_operands(op, 0)?;
            let loss = nll_loss(op, [x, labels, weights], reduction(op)?)?;
            let is_each = reduction(op)? == Reduction::None && x.rank() > 1;
            let total = if is_each { op.builder.scalar(x.dtype(), 0) } else { total_weight(op, [x, labels, weights])? };
            Ok(values![loss, detached(total)])
        },
        "nll_loss_backward" | "nll_loss2d_backward" => |op| {
            op.ignore(&["total_weight"]);
            one(backward(op, class_operands(op, 1)?, |operands| nll_loss(op, operands, reduction(op)?))?[0])
        },
        "cross_entropy_loss" => cross_entropy,
        "binary_cross_entropy_with_logits" => |op| {
            let dtype = op.dtype()?.widened();
            let [x, target] = [op.operand(0, dtype)?, op.operand(1, dtype)?];
            let positive = op.optional_operand("pos_weight", dtype)?.map_or(target, |weight| target * weight);
            let each = -(positive * call(LogSigmoid {}, x, &[])? + (1.0 - target) * call(LogSigmoid {}, -x, &[])?);
            one(reduced(op, each, op.optional_operand("weight", dtype)?)?.cast(op.dtype()?))
        },
        _ if pointwise(name).is_some() => |op| {
            let dtype = op.dtype()?.widened();
            let weight = op.optional_operand("weight", dtype)?;
            one(pointwise_loss(op, op.operand(0, dtype)?, op.operand(1, dtype)?, weight)?.cast(op.dtype()?))
        },
        _ if pointwise(name.strip_suffix("_backward")?).is_some() => |op| {
            let dtype = op.dtype()?.widened();
            let [x, target] = [op.operand(1, dtype)?, op.operand(2, dtype)?];
            let weight = op.optional_operand("weight", dtype)?;
            let operands = [x.broadcast_to(x.shape().broadcast(target.shape())?), target, weight.unwrap_or(x)];
            let gradients =
                backward(op, operands, |[x, target, given]| pointwise_loss(op, x, target, weight.map(|_| given)))?;
            one(gradients[0].cast(op.dtype()?))
        },
        _ => return None,
    })
}

fn pointwise(name: &str) -> Option<Pointwise> {
    Some(match name {
        "mse_loss" => |_, x, target| Ok((x - target).square()),
        "l1_loss" => |_, x, target| Ok((x - target).abs()),
        "huber_loss" => |op, x, target| call(HuberLoss { delta: op.or("delta", 1.0)? }, x, &[Some(target)]),
        "smooth_l1_loss" => |op, x, target| match op.or("beta", 1.0)? {
            0.0 => Ok((x - target).abs()),
            delta => Ok(call(HuberLoss { delta }, x, &[Some(target)])? / delta),
        },
        "soft_margin_loss" => |_, x, target| Ok(-call(LogSigmoid {}, x * target, &[])?),
        "binary_cross_entropy" => |_, x, target| call(BceLoss {}, x, &[Some(target)]),
        "kl_div" => |op, x, target| {
            call(KlDivLoss { reduction: Reduction::None, log_target: op.or("log_target", false)? }, x, &[Some(target)])
        },
        _ => return None,
    })
}

fn pointwise_loss<'h>(op: &Site, x: Expr<'h>, target: Expr<'h>, weight: Option<Expr<'h>>) -> Result<Expr<'h>> {
    let loss = pointwise(op.name.trim_end_matches("_backward")).expect("the rule was found by this name");
    let shape = x.shape().broadcast(target.shape())?;
    reduced(op, loss(op, x.broadcast_to(shape), target.broadcast_to(shape))?, weight)
}

fn reduction(op: &Site) -> Result<Reduction> {
    match op.or("reduction", 1i64)? {
        0 => Ok(Reduction::None),
        1 => Ok(Reduction::Mean),
        2 => Ok(Reduction::Sum),
        other => bail!("reduction must be 0, 1 or 2, but it is {other}"),
    }
}

fn reduced<'h>(op: &Site, each: Expr<'h>, weight: Option<Expr<'h>>) -> Result<Expr<'h>> {
    let each = weight.map_or(each, |weight| each * weight);
    Ok(match reduction(op)? {
        Reduction::None => each,
        Reduction::Sum => each.sum(&each.axes()),
        Reduction::Mean => each.mean(&each.axes()),
    })
}

/// x, the labels, and the classes' weights, for which x stands in if there are none.
fn class_operands<'g>(op: &Site<'_, '_, 'g>, first: usize) -> Result<[Expr<'g>; 3]> {
    let x = op.operand(first, op.dtype()?)?;
    Ok([x, op.get(first + 1)?, op.optional_operand("weight", x.dtype())?.unwrap_or(x)])
}

/// Runs a loss on x with a batch axis, which x may lack.
fn batched<'h>(op: &Site, loss: impl Composite, [x, labels, weights]: [Expr<'h>; 3]) -> Result<Expr<'h>> {
    let weights = op.has("weight").then_some(weights);
    match x.rank() {
        1 => Ok(call(loss, x.unsqueeze(&[0]), &[Some(labels.flatten()), weights])?.reshape(Shape::scalar())),
        _ => call(loss, x, &[Some(labels), weights]),
    }
}

fn ignored(op: &Site) -> Result<i64> {
    op.or("ignore_index", -100)
}

fn nll_loss<'h>(op: &Site, operands: [Expr<'h>; 3], reduction: Reduction) -> Result<Expr<'h>> {
    batched(op, NllLoss { reduction, ignore_index: Some(ignored(op)?) }, operands)
}

/// What a mean divides by.
fn total_weight<'h>(op: &Site, [x, labels, weights]: [Expr<'h>; 3]) -> Result<Expr<'h>> {
    match op.has("weight") {
        true => nll_loss(op, [x.full_like(-1), labels, weights], Reduction::Sum),
        false => Ok(labels.cast(DType::I64).ne(ignored(op)?).cast_like(x.widened()).sum(&labels.axes()).cast_like(x)),
    }
}

fn cross_entropy<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let operands @ [x, labels, weights] = class_operands(op, 0)?;
    let smoothing = op.or("label_smoothing", 0.0)?;
    let loss = CrossEntropy { reduction: reduction(op)?, ignore_index: Some(ignored(op)?) };
    let is_soft = labels.dtype().is_float();
    if smoothing == 0.0 && !is_soft {
        return one(batched(op, loss, operands)?);
    }
    let axis = x.rank().clamp(1, 2) - 1;
    let log_p = call(LogSoftmax { axis: axis as i64 }, x.widened(), &[])?;
    let weighted = if op.has("weight") { log_p * weights.widened().broadcast_in(x.shape(), &[axis]) } else { log_p };
    if is_soft {
        let target = labels.cast_like(log_p) * (1.0 - smoothing)
            + log_p.builder().scalar(log_p.dtype(), smoothing) / x.dim(axis);
        return one(reduced(op, -(weighted * target).sum(&[axis]), None)?.cast_like(x));
    }
    let uniform = select(labels.eq(ignored(op)?), 0, -weighted.mean(&[axis]));
    let uniform = match loss.reduction {
        Reduction::Mean => uniform.sum(&uniform.axes()) / total_weight(op, operands)?.widened(),
        _ => reduced(op, uniform, None)?,
    };
    one((batched(op, loss, operands)?.widened() * (1.0 - smoothing) + uniform * smoothing).cast_like(x))
}
