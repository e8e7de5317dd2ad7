//! The normalisations.

use super::attributes::{Required, Spelt, Whole};
use super::node::{Node, one};
use super::standard::{KeptCall, Standard, Written};
use super::table::Table;
use crate::decomp::norm::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, LpNormalize, Lrn, MeanVarianceNorm, RmsNorm};
use crate::error::{Result, ensure};
use crate::ir::{Expr, Type, Values};
use crate::shape::{Axes, Shape, resolve_axis, signed};
use crate::tensor::DType;

/// The type of a norm's statistics. Ours are f32, or f64 for f64.
const STASH_TYPE: &str = "stash_type";

attributes! {
    BatchNorm { epsilon: "epsilon", momentum: "momentum" }
    GroupNorm { epsilon: "epsilon", groups: "num_groups" as Required }
    InstanceNorm { epsilon: "epsilon" }
    LayerNorm { axis: "axis", epsilon: "epsilon" }
    LpNormalize { axis: "axis", p: "p" as Whole }
    Lrn { size: "size" as Required, alpha: "alpha", beta: "beta", bias: "bias" }
    MeanVarianceNorm { axes: "axes", epsilon: "epsilon" }
    RmsNorm { axis: "axis", epsilon: "epsilon" }
}

pub fn declare(ops: &mut Table) {
    ops.op("BatchNormalization", batch_norm).writes(write_batch_norm);
    ops.op("GroupNormalization", group_norm).writes(write_group_norm);
    ops.op("InstanceNormalization", |n| one(n.call(InstanceNorm::read(n)?)?[0])).writes(write_instance_norm);
    ops.alike::<Lrn>("LRN");
    ops.op("LayerNormalization", layer_norm).writes(write_layer_norm);
    ops.op("LpNormalization", |n| n.call(LpNormalize::read(n)?)).writes(write_lp_normalize);
    ops.op("MeanVarianceNormalization", mean_variance_norm).writes(write_mean_variance_norm);
    ops.op("RMSNormalization", rms_norm).writes(write_rms_norm).since(23);
}

/// x, and its scale and bias in its dtype. ONNX needs them where we take them as optional.
fn affine<'g>(call: KeptCall<'_, 'g>, x: Expr<'g>, shape: Shape) -> [Expr<'g>; 3] {
    let [scale, bias] = [1, 2].map(|position| {
        let neutral = || x.builder().full(Type::new(x.dtype(), shape), i64::from(position == 1));
        call.args.optional(position).map_or_else(neutral, |weight| weight.cast_like(x))
    });
    [x, scale, bias]
}

/// Unless told, ONNX takes the statistics of f64 in f32.
fn in_full_precision<'g>(op: Standard<'g>, x: Expr) -> Standard<'g> {
    if x.dtype() == DType::F64 { op.with_dtype(STASH_TYPE, DType::F64) } else { op }
}

/// A norm over channels, which ONNX has at axis 1 of at least `rank` axes. `more` are its results after y.
fn per_channel<'g>(
    call: KeptCall<'_, 'g>,
    op: Standard<'g>,
    channels_last: bool,
    rank: usize,
    more: &[Type],
) -> Written<'g> {
    let whole = if call.x().rank() == 1 { call.x().unsqueeze(&[1]) } else { call.x() };
    let channel = if channels_last { whole.rank() - 1 } else { 1 };
    let moved = whole.move_axis(channel, 1);
    let x = moved.unsqueeze(&(moved.rank()..rank).collect::<Axes>());
    let statistics = call.args.all().iter().skip(3).flatten().copied();
    let inputs = affine(call, x, [x.dim(1)].into()).into_iter().chain(statistics);
    Some(op.on(inputs).giving(&[&[x.ty()], more].concat()).map(|mut results| {
        results[0] = results[0].reshape(moved.shape()).move_axis(1, channel);
        results
    }))
}

/// [`affine`] for a norm over the axes from `axis` on.
fn trailing_affine<'g>(call: KeptCall<'_, 'g>, axis: i64) -> Option<[Expr<'g>; 3]> {
    let x = call.x();
    Some(affine(call, x, Shape::from(&x.shape()[resolve_axis(axis, x.rank()).ok()?..])))
}

fn batch_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let mut operands = n.all()?;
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
    let norm = BatchNorm { training, ..BatchNorm::read(n)? };
    let results = n.call_on(norm, &operands.into_iter().map(Some).collect::<Vec<_>>())?;
    results.into_iter().zip([0, 3, 4]).map(|(result, like)| Ok(result.reshape(n.input(like)?.shape()))).collect()
}

fn write_batch_norm<'g>(norm: &BatchNorm, call: KeptCall<'_, 'g>) -> Written<'g> {
    let op = call.standard_of(norm).with("training_mode", &norm.training);
    per_channel(call, op, norm.channels_last, 2, &call.types[1..])
}

fn group_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.ignore(&[STASH_TYPE]);
    let x = n.x()?;
    let norm @ GroupNorm { groups, .. } = GroupNorm::read(n)?;
    ensure!(x.rank() >= 2, "x must have a batch and a channel axis, but it is {}", x.ty());
    // In opset 18 there is one weight for each group.
    let per_channel = |weight: Expr<'g>| match n.version < 21 && weight.shape().numel() == groups {
        true => weight.spread([groups.into(), x.dim(1) / groups].into(), &[1]).reshape([x.dim(1)]),
        false => weight,
    };
    one(n.call_on(norm, &[Some(x), n.optional(1).map(per_channel), n.optional(2).map(per_channel)])?[0])
}

fn write_group_norm<'g>(norm: &GroupNorm, call: KeptCall<'_, 'g>) -> Written<'g> {
    per_channel(call, in_full_precision(call.standard_of(norm), call.x()), norm.channels_last, 3, &[])
}

fn write_instance_norm<'g>(norm: &InstanceNorm, call: KeptCall<'_, 'g>) -> Written<'g> {
    per_channel(call, call.standard_of(norm), false, 3, &[])
}

fn layer_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mut results = n.call(LayerNorm::read(n)?)?;
    let stash = n.dtype(STASH_TYPE)?.unwrap_or(DType::F32);
    results[1..].iter_mut().for_each(|statistic| *statistic = statistic.cast(stash));
    Ok(results)
}

fn write_layer_norm<'g>(norm: &LayerNorm, call: KeptCall<'_, 'g>) -> Written<'g> {
    let [x, scale, bias] = trailing_affine(call, norm.axis)?;
    let op = call.standard_of(norm).on([Some(x), Some(scale), call.args.optional("bias").and(Some(bias))]);
    // Its statistics cannot be f64.
    Some(op.giving(if x.dtype() == DType::F64 { &call.types[..1] } else { call.types }))
}

fn rms_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.ignore(&[STASH_TYPE]);
    one(n.call(RmsNorm::read(n)?)?[0].cast_like(n.input(1)?))
}

fn write_rms_norm<'g>(norm: &RmsNorm, call: KeptCall<'_, 'g>) -> Written<'g> {
    let [x, scale, _] = trailing_affine(call, norm.axis)?;
    call.finish(in_full_precision(call.standard_of(norm), x).on([x, scale]))
}

fn write_lp_normalize<'g>(norm: &LpNormalize, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish([1.0, 2.0].contains(&norm.p).then(|| call.standard_of(norm))?)
}

/// No axes means all of them.
fn mean_variance_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    if n.version < 9 {
        return experimental_mean_variance_norm(n);
    }
    let mut norm = MeanVarianceNorm::read(n)?;
    if norm.axes.is_empty() {
        norm.axes = (0..n.x()?.rank() as i64).collect();
    }
    n.call(norm)
}

/// The statistics are over the whole batch, of each channel or of all. There is no epsilon.
fn experimental_mean_variance_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let across_channels = n.flag("across_channels", false)?;
    let axes: Axes = x.axes().into_iter().filter(|&axis| across_channels || axis != 1).collect();
    if !n.flag("normalize_variance", true)? {
        return one(x - x.mean(&axes).spread(x.shape(), &axes));
    }
    n.call(MeanVarianceNorm { axes: signed(&axes), epsilon: 0.0 })
}

fn write_mean_variance_norm<'g>(norm: &MeanVarianceNorm, call: KeptCall<'_, 'g>) -> Written<'g> {
    let op = (!norm.axes.is_empty()).then(|| call.standard_of(norm))?;
    let has_usual_epsilon = norm.epsilon as f32 == MeanVarianceNorm::default().epsilon as f32;
    call.finish(op.without(&["epsilon"]).with_since(29, "epsilon", (!has_usual_epsilon).then_some(norm.epsilon)))
}
