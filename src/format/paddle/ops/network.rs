//! Activations, norms and losses: mostly one composite each.

use super::{Rule, Site, one, widened};
use crate::decomp::activation::*;
use crate::decomp::loss::*;
use crate::decomp::norm::*;
use crate::decomp::reduction::softmax::{LogSoftmax, Softmax};
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Values, select};
use crate::shape::{Axes, Dim, Guard, Shape};
use crate::tensor::DType;
use crate::values;

/// Whether softplus rounds to x from this threshold on, which then changes nothing.
fn is_idle(threshold: f64, dtype: DType) -> bool {
    threshold >= if dtype == DType::F64 { 37.0 } else { 20.0 }
}

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "relu" => |op| op.call(Relu {}),
        "relu6" => |op| op.call(Relu6 {}),
        "leaky_relu" => |op| op.call(LeakyRelu { alpha: op.attr("negative_slope")? }),
        "rrelu" => |op| {
            op.supports(op.attr("is_test")?, "training mode")?;
            op.call(LeakyRelu { alpha: f64::midpoint(op.attr("lower")?, op.attr("upper")?) })
        },
        "prelu" => prelu,
        "elu" => |op| op.call(Elu { alpha: op.attr("alpha")? }),
        "celu" => |op| op.call(Celu { alpha: op.attr("alpha")? }),
        "selu" => |op| op.call(Selu { alpha: op.attr("alpha")?, gamma: op.attr("scale")? }),
        "gelu" => |op| op.call(Gelu { tanh: op.attr("approximate")? }),
        "sigmoid" => |op| op.call(Sigmoid {}),
        "logsigmoid" => |op| op.call(LogSigmoid {}),
        "silu" | "swish" => |op| op.call(Silu::default()),
        "swiglu" => swiglu,
        "mish" => |op| match op.attr::<f64>("lambda")? {
            threshold if is_idle(threshold, op.input(0)?.dtype()) => op.call(Mish {}),
            threshold => op.call(ThresholdedMish { threshold }),
        },
        "softsign" => |op| op.call(Softsign {}),
        "softplus" => |op| match (op.attr::<f64>("beta")?, op.attr::<f64>("threshold")?) {
            (1.0, threshold) if is_idle(threshold, op.input(0)?.dtype()) => op.call(Softplus {}),
            (beta, threshold) => op.call(ScaledSoftplus { alpha: beta.recip(), beta, threshold }),
        },
        "hardsigmoid" => |op| op.call(HardSigmoid { alpha: op.attr("slope")?, beta: op.attr("offset")? }),
        "hardswish" => |op| op.call(HardSwish {}),
        "hardtanh" => |op| {
            let x = op.input(0)?;
            let bound = |name| op.attr::<f64>(name).map(|bound| Some(op.builder.scalar(x.dtype(), bound)));
            op.builder.call(Clip::default(), &[Some(x), bound("t_min")?, bound("t_max")?])
        },
        "softshrink" => |op| op.call(Shrink { lambda: op.attr("threshold")?, bias: op.attr("threshold")? }),
        "hardshrink" => |op| op.call(Shrink { lambda: op.attr("threshold")?, bias: 0.0 }),
        "thresholded_relu" => |op| match op.optional_attr("value")?.unwrap_or(0.0) {
            0.0 => op.call(ThresholdedRelu { alpha: op.attr("threshold")? }),
            value => op.call(Threshold { threshold: op.attr("threshold")?, value }),
        },
        "tanh_shrink" => |op| op.call(TanhShrink {}),
        "stanh" => |op| op.call(ScaledTanh { alpha: op.attr("scale_b")?, beta: op.attr("scale_a")? }),
        "logit" => |op| op.call(Logit { epsilon: op.attr("eps")? }),
        "maxout" => |op| op.call(Maxout { size: op.attr("groups")?, axis: op.attr("axis")? }),
        "softmax" => |op| op.call(Softmax { axis: op.attr("axis")? }),
        "log_softmax" => |op| op.call(LogSoftmax { axis: op.attr("axis")? }),

        "instance_norm" => |op| op.call(InstanceNorm { epsilon: op.attr("epsilon")? }),
        "group_norm" => |op| {
            op.call(GroupNorm {
                groups: op.attr("groups")?,
                epsilon: op.attr("epsilon")?,
                channels_last: op.channels_last()?,
            })
        },
        "layer_norm" => layer_norm,
        "batch_norm" => batch_norm,
        "fused_rms_norm_quant" => fused_rms_norm,
        // Before Paddle 3.3, this was the name of the fused op.
        "rms_norm" => |op| if op.raw("normalized_shape").is_some() { rms_norm(op) } else { fused_rms_norm(op) },

        "cross_entropy_with_softmax" => cross_entropy,
        "nll_loss" => nll_loss,
        "sigmoid_cross_entropy_with_logits" => |op| {
            op.call(SigmoidCrossEntropy { ignore_index: op.attr("ignore_index")?, normalize: op.attr("normalize")? })
        },
        "bce_loss" => |op| op.call(BceLoss {}),
        "log_loss" => |op| op.call(LogLoss { epsilon: op.attr("epsilon")? }),
        "huber_loss" => |op| {
            let loss = op.call(HuberLoss { delta: op.attr("delta")? })?[0];
            let x = op.input(0)?;
            Ok(values![loss, op.input(1)?.reshape(x.shape()) - x])
        },
        "kldiv_loss" => kl_divergence,
        "label_smooth" => |op| op.call(LabelSmooth { epsilon: op.attr("epsilon")? }),
        _ => return None,
    })
}

/// The slope is read flat, and shaped by the mode so that it broadcasts.
fn prelu<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let slope = op.input(1)?;
    let mode = op.attr::<String>("mode")?;
    let shape: Shape = match (mode.as_str(), &x.shape()[..], op.channels_last()?) {
        _ if !x.dtype().is_float() => bail!("x must be a float tensor, but it is {}", x.ty()),
        ("all", ..) => Shape::scalar(),
        ("channel", [_, .., channels], true) => [channels].into(),
        ("channel", [_, channels, rest @ ..], false) => {
            [*channels].into_iter().chain(rest.iter().map(|_| Dim::ONE)).collect()
        }
        ("element", [_, rest @ ..], _) => rest.into(),
        ("channel" | "element", ..) => bail!("mode {mode} needs more axes than {} has", x.ty()),
        _ => bail!("mode must be all, channel or element, but it is {mode:?}"),
    };
    let cause = || format!("in mode {mode}, {} needs {} slopes, but they are {}", x.ty(), shape.numel(), slope.ty());
    op.builder.require(Guard::Equal(slope.shape().numel(), shape.numel()), cause)?;
    op.builder.call(Prelu {}, &[Some(x), Some(slope.reshape(shape))])
}

/// With one operand, the halves of its last axis.
fn swiglu<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let Some(&size) = x.shape().last().filter(|_| !op.has(1)) else { return op.call(SwiGlu::default()) };
    op.builder.require(Guard::Equal(size % 2, Dim::ZERO), || format!("the last axis of {} must be even", x.ty()))?;
    op.builder
        .call(SwiGlu::default(), &[Dim::ZERO, size / 2].map(|start| Some(x.narrow(x.rank() - 1, start, size / 2))))
}

/// A norm's flat weight, in the shape of the axes from `axis` on.
fn unflattened<'g>(op: &Site<'_, 'g>, position: usize, axis: usize) -> Result<Option<Expr<'g>>> {
    let shape = op.input(0)?.shape();
    Ok(op
        .optional(position)?
        .map(|weight| if shape.rank() == axis + 1 { weight.flatten() } else { weight.reshape(&shape[axis..]) }))
}

fn layer_norm<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let axis = op.axis_attr("begin_norm_axis")?;
    let norm = LayerNorm { axis: axis as i64, epsilon: op.attr("epsilon")? };
    let results = op.builder.call(norm, &[Some(x), unflattened(op, 1, axis)?, unflattened(op, 2, axis)?])?;
    if !op.is_used(1) && !op.is_used(2) {
        return one(results[0]);
    }
    let axes: Axes = (axis..x.rank()).collect();
    Ok(values![results[0], results[1].squeeze(&axes), (x.widened() - results[1]).square().mean(&axes)])
}

fn rms_norm<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let normalized = Shape::from(op.attr::<Vec<i64>>("normalized_shape")?);
    let Some(axis) = x.rank().checked_sub(normalized.rank()) else {
        bail!("{} has fewer axes than normalized_shape, {normalized}", x.ty())
    };
    let x = x.assume_shape(x.shape().splice(axis..x.rank(), &normalized));
    let norm = RmsNorm { axis: axis as i64, epsilon: op.attr("epsilon")? };
    op.builder.call(norm, &[Some(x), unflattened(op, 1, axis)?])
}

/// `x + bias + residual` is normalised, and is the second result.
fn fused_rms_norm<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    op.supports(op.attr::<f64>("quant_scale")? <= 0.0, "a quantised result")?;
    op.ignore(&["quant_round_type", "quant_max_bound", "quant_min_bound"]);
    let x = op.input(0)?;
    let axis = op.axis_attr("begin_norm_axis")?;
    let sum = [op.optional(2)?, unflattened(op, 1, axis)?]
        .into_iter()
        .flatten()
        .fold(x.widened(), |sum, term| sum + term.widened());
    let y = op
        .builder
        .call(RmsNorm { axis: axis as i64, epsilon: op.attr("epsilon")? }, &[Some(sum), unflattened(op, 3, axis)?])?[0];
    Ok(values![unflattened(op, 4, axis)?.map_or(y, |bias| y + bias.cast_like(y)).cast_like(x), sum.cast_like(x)])
}

fn batch_norm<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let is_test: bool = op.attr("is_test")?;
    let trains_statistics: bool = op.attr("trainable_statistics")?;
    let stored = op.attr("use_global_stats")? || is_test && !trains_statistics;
    let norm = BatchNorm {
        epsilon: op.attr("epsilon")?,
        momentum: op.attr("momentum")?,
        training: !stored,
        channels_last: op.channels_last()?,
    };
    let results = op.call_on(norm, &[0, 3, 4, 1, 2])?;
    Ok(if stored { values![results[0], op.input(1)?, op.input(2)?] } else { results })
}

fn cross_entropy<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let is_last = op.axis_attr("axis")? + 1 == op.input(0)?.rank();
    ensure!(op.attr("numeric_stable_mode")? || is_last, "without numeric_stable_mode, the axis must be the last");
    op.call(CrossEntropyWithSoftmax {
        axis: op.attr("axis")?,
        soft_label: op.attr("soft_label")?,
        use_softmax: op.attr("use_softmax")?,
        ignore_index: Some(op.attr("ignore_index")?),
    })
}

fn reduction(op: &Site) -> Result<Reduction> {
    match op.attr::<String>("reduction")?.as_str() {
        "none" => Ok(Reduction::None),
        other => Reduction::from_name(other),
    }
}

/// Where the labels that count weigh nothing, the mean is the sum.
fn nll_loss<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let loss = NllLoss { reduction: reduction(op)?, ignore_index: Some(op.attr("ignore_index")?) };
    if loss.reduction != Reduction::Mean {
        return op.call(loss);
    }
    let sum = |x: Expr<'g>| {
        let operands = [Some(x), op.optional(1)?, op.optional(2)?];
        op.builder.call(NllLoss { reduction: Reduction::Sum, ..loss }, &operands).map(|results| results[0])
    };
    widened(op, |x| {
        let total_weight = sum(x.full_like(-1.0))?;
        Ok(sum(x)? / select(total_weight.eq(0.0), 1.0, total_weight))
    })
}

fn kl_divergence<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let log_target = op.optional_attr("log_target")?.unwrap_or(false);
    if op.attr::<String>("reduction")? != "batchmean" {
        return op.call(KlDivLoss { reduction: reduction(op)?, log_target });
    }
    widened(op, |x| {
        let sum = op.builder.call(KlDivLoss { reduction: Reduction::Sum, log_target }, &[Some(x), op.optional(1)?])?[0];
        Ok(sum / x.shape().first().map_or(Dim::ONE, |rows| rows.maximum(1)))
    })
}
