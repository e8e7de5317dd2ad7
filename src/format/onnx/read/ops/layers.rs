//! Activations, norms, softmaxes and losses.

use super::arithmetic::as_float;
use super::{Node, Rules, one};
use crate::decomp::activation::{Celu, Clip, Elu, GeGlu, Gelu, HardSigmoid, HardSwish, LeakyRelu, Mish, Prelu, Relu};
use crate::decomp::activation::{Selu, Shrink, Sigmoid, Silu, Softplus, Softsign, SwiGlu, ThresholdedRelu};
use crate::decomp::loss::{CrossEntropy, NllLoss, Reduction};
use crate::decomp::norm::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, LpNormalize, Lrn, MeanVarianceNorm, RmsNorm};
use crate::decomp::reduction::softmax::{Hardmax, LogSoftmax, Softmax};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Composite, Expr, Values, select};
use crate::shape::Axes;
use crate::tensor::DType;

pub const RULES: Rules = &[
    ("BatchNormalization", batch_norm),
    ("Celu", |n| n.call(Celu { alpha: n.or("alpha", 1.0)? })),
    ("Clip", clip),
    ("Elu", |n| n.call(Elu { alpha: n.or("alpha", 1.0)? })),
    ("GeGLU", |n| n.call(GeGlu { tanh: uses_tanh(n)? })),
    ("Gelu", |n| n.call(Gelu { tanh: uses_tanh(n)? })),
    ("GroupNormalization", group_norm),
    ("HardSigmoid", |n| n.call(HardSigmoid { alpha: n.or("alpha", 0.2)?, beta: n.or("beta", 0.5)? })),
    ("HardSwish", |n| n.call(HardSwish {})),
    ("Hardmax", |n| along_axis(n, |axis| Hardmax { axis })),
    ("InstanceNormalization", |n| one(n.call(InstanceNorm { epsilon: epsilon(n)? })?[0])),
    ("LRN", lrn),
    ("LayerNormalization", layer_norm),
    ("LeakyRelu", |n| n.call(LeakyRelu { alpha: n.or("alpha", 0.01)? })),
    ("LogSoftmax", |n| along_axis(n, |axis| LogSoftmax { axis })),
    ("LpNormalization", |n| n.call(LpNormalize { p: n.or("p", 2.0)?, axis: n.or("axis", -1)? })),
    ("MeanVarianceNormalization", mean_variance_norm),
    ("Mish", |n| n.call(Mish {})),
    ("NegativeLogLikelihoodLoss", |n| {
        n.call(NllLoss { reduction: reduction(n)?, ignore_index: n.get("ignore_index")? })
    }),
    ("PRelu", prelu),
    ("RMSNormalization", |n| {
        n.ignore(STASH_TYPE);
        one(n.call(RmsNorm { axis: n.or("axis", -1)?, epsilon: epsilon(n)? })?[0].cast_like(n.input(1)?))
    }),
    ("Relu", |n| n.call(Relu {})),
    ("Selu", selu),
    ("Shrink", shrink),
    ("Sigmoid", |n| n.call(Sigmoid {})),
    ("Softmax", |n| along_axis(n, |axis| Softmax { axis })),
    ("SoftmaxCrossEntropyLoss", |n| {
        n.call(CrossEntropy { reduction: reduction(n)?, ignore_index: n.get("ignore_index")? })
    }),
    ("Softplus", |n| n.call(Softplus {})),
    ("Softsign", |n| n.call(Softsign {})),
    ("SwiGLU", |n| n.call(SwiGlu { alpha: n.or("alpha", 1.0)? })),
    ("Swish", |n| n.call(Silu { alpha: n.or("alpha", 1.0)? })),
    ("ThresholdedRelu", |n| n.call(ThresholdedRelu { alpha: n.or("alpha", 1.0)? })),
];

/// The type of a norm's statistics. Ours are f32, or f64 for f64.
const STASH_TYPE: &[&str] = &["stash_type"];

fn epsilon(n: &Node) -> Result<f64> {
    n.or("epsilon", 1e-5)
}

fn reduction(n: &Node) -> Result<Reduction> {
    match n.get::<String>("reduction")?.as_deref() {
        Some("none") => Ok(Reduction::None),
        name => Reduction::from_name(name.unwrap_or("mean")),
    }
}

fn uses_tanh(n: &Node) -> Result<bool> {
    match n.get::<String>("approximate")?.as_deref() {
        None | Some("none") => Ok(false),
        Some("tanh") => Ok(true),
        Some(other) => bail!("approximate must be none or tanh, but it is {other:?}"),
    }
}

/// Before opset 7, a vector of slopes lies along the channels and not along the last axis.
fn prelu<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let mut slope = n.input(1)?;
    if n.version < 7 && slope.rank() == 1 {
        slope = slope.unsqueeze(&(1..x.rank().saturating_sub(1)).collect::<Axes>());
    }
    n.call_on(Prelu {}, &[Some(x), Some(slope)])
}

fn selu<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let usual = if n.version < 6 { Selu { alpha: 1.6732, gamma: 1.0507 } } else { Selu::default() };
    n.call(Selu { alpha: n.or("alpha", usual.alpha)?, gamma: n.or("gamma", usual.gamma)? })
}

fn shrink<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, lambda, bias): (_, f64, f64) = (n.x()?, n.or("lambd", 0.5)?, n.or("bias", 0.0)?);
    if x.dtype().is_integer() && bias.fract() == 0.0 {
        // No float holds every integer.
        let (near, bias) = (as_float(x), bias as i64);
        return one(select(near.lt(-lambda), x + bias, select(near.le(lambda), 0, x - bias)));
    }
    one(as_float(x).call(Shrink { lambda, bias }).cast_like(x))
}

/// Before opset 11 the bounds are attributes, and by default the ends of f32's finite range.
fn clip<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let bound = |name, position, default: f32| match n.version {
        ..11 => Ok::<_, Error>(Some(n.builder.scalar(x.dtype(), n.or(name, f64::from(default))?))),
        _ => Ok(n.scalar(position)),
    };
    n.call_on(Clip::default(), &[Some(x), bound("min", 1, f32::MIN)?, bound("max", 2, f32::MAX)?])
}

/// Before opset 13, the axis and all after it count as one.
fn along_axis<'g, Op: Composite>(n: &Node<'_, '_, 'g>, op: fn(i64) -> Op) -> Result<Values<'g>> {
    let x = n.x()?;
    if n.version >= 13 {
        return n.call(op(n.or("axis", -1)?));
    }
    let axis = if n.or("axis", 1)? == x.rank() as i64 { x.rank() } else { n.axis(1)? };
    one(x.merge_axes(axis..x.rank()).call(op(-1)).reshape(x.shape()))
}

fn layer_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mut results = n.call(LayerNorm { axis: n.or("axis", -1)?, epsilon: epsilon(n)? })?;
    let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
    results[1..].iter_mut().for_each(|statistic| *statistic = statistic.cast(stash));
    Ok(results)
}

fn group_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, groups) = (n.x()?, n.required::<i64>("num_groups")?);
    ensure!(x.rank() >= 2, "x must have a batch and a channel axis, but it is {}", x.ty());
    n.ignore(STASH_TYPE);
    // In opset 18 there is one weight for each group.
    let per_channel = |weight: Expr<'g>| match n.version < 21 && weight.shape().numel() == groups {
        true => weight.spread([groups.into(), x.dim(1) / groups].into(), &[1]).reshape([x.dim(1)]),
        false => weight,
    };
    let operands = [Some(x), n.optional(1).map(per_channel), n.optional(2).map(per_channel)];
    one(n.call_on(GroupNorm { groups, epsilon: epsilon(n)?, channels_last: false }, &operands)?[0])
}

fn batch_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, mut operands) = (n.x()?, n.all()?);
    if n.wants(3) || n.wants(4) {
        return Err(n.refuse("the saved statistics of opsets before 14"));
    }
    // A vector has one channel. Without `spatial`, each position is a channel.
    if !n.flag("spatial", true)? || x.rank() == 1 {
        operands.iter_mut().for_each(|operand| *operand = operand.flatten());
        operands[0] = x.flatten_around(1);
    }
    let training = match n.version {
        ..7 => !n.flag("is_test", false)?,
        7..14 => n.wants(1) || n.wants(2),
        14.. => n.flag("training_mode", false)?,
    };
    let norm = BatchNorm { epsilon: epsilon(n)?, momentum: n.or("momentum", 0.9)?, training, channels_last: false };
    let results = n.call_on(norm, &operands.into_iter().map(Some).collect::<Vec<_>>())?;
    results.into_iter().zip([0, 3, 4]).map(|(result, like)| Ok(result.reshape(n.input(like)?.shape()))).collect()
}

fn mean_variance_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    if n.version < 9 {
        return experimental_mean_variance_norm(n);
    }
    let axes = n.or("axes", vec![0, 2, 3])?;
    let axes = if axes.is_empty() { (0..n.x()?.rank() as i64).collect() } else { axes };
    n.call(MeanVarianceNorm { axes, epsilon: n.or("epsilon", 1e-9)? })
}

/// The statistics are over the whole batch, of each channel or of all. There is no epsilon.
fn experimental_mean_variance_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let across_channels = n.flag("across_channels", false)?;
    let axes: Axes = x.axes().into_iter().filter(|&axis| across_channels || axis != 1).collect();
    if !n.flag("normalize_variance", true)? {
        return one(x - x.mean(&axes).spread(x.shape(), &axes));
    }
    n.call(MeanVarianceNorm { axes: axes.iter().map(|&axis| axis as i64).collect(), epsilon: 0.0 })
}

fn lrn<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.call(Lrn {
        size: n.required("size")?,
        alpha: n.or("alpha", 1e-4)?,
        beta: n.or("beta", 0.75)?,
        bias: n.or("bias", 1.0)?,
    })
}
