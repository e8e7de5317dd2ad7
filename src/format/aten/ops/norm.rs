//! Normalisations, and the running statistics that they update.

use super::super::memory::detached;
use super::super::schema::{Size, TensorMeta};
use super::super::site::call_all;
use super::{Rule, Site, backward, call, one};
use crate::decomp::norm::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, LpNorm, RmsNorm};
use crate::error::{Result, ensure, error};
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values};
use crate::shape::{Dim, Shape, other_axes, resolve_axis, signed};
use crate::tensor::DType;
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "layer_norm" | "native_layer_norm" => |op| {
            let norm = LayerNorm { axis: first_axis(op, op.x()?)?, epsilon: op.or("eps", 1e-5)? };
            typed(op, call_all(norm, op.x()?, &weights(op)?)?)
        },
        "native_layer_norm_backward" => layer_norm_backward,
        "rms_norm" => |op| {
            let x = op.x()?;
            let epsilon = op.or("eps", if x.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() })?;
            typed(op, call_all(RmsNorm { axis: first_axis(op, x)?, epsilon }, x, &[op.optional("weight")?])?)
        },
        "group_norm" | "native_group_norm" => |op| {
            op.ignore(&["N", "C", "HxW"]);
            let epsilon = op.or("eps", 1e-5)?;
            let groups = op.get("group").or_else(|_| op.get("num_groups"))?;
            let results = call_all(GroupNorm { groups, epsilon, channels_last: false }, op.x()?, &weights(op)?)?;
            typed(op, values![results[0], results[1], (results[2] + epsilon).rsqrt()])
        },
        "native_group_norm_backward" => group_norm_backward,
        "instance_norm" => instance_norm,
        "_weight_norm" => |op| {
            let direction = op.x()?.widened();
            let axes = match op.or("dim", 0)? {
                -1 => direction.axes(),
                kept => other_axes(direction.rank(), &[resolve_axis(kept, direction.rank())?]),
            };
            let norm = LpNorm { p: 2.0, axes: signed(&axes), keep_dims: true };
            one((direction * (op.operand(1, direction.dtype())? / call(norm, direction, &[])?)).cast(op.dtype()?))
        },
        "batch_norm"
        | "native_batch_norm"
        | "_native_batch_norm_legit"
        | "_native_batch_norm_legit_functional"
        | "_native_batch_norm_legit_no_training"
        | "_batch_norm_no_update" => batch_norm,
        "native_batch_norm_backward" | "batch_norm_backward" => batch_norm_backward,
        _ => return None,
    })
}

fn weights<'g>(op: &Site<'_, '_, 'g>) -> Result<[Option<Expr<'g>>; 2]> {
    Ok([op.optional("weight")?, op.optional("bias")?])
}

/// The results in the dtypes that the file gives them, which depend on those of the weights.
fn typed<'g>(op: &Site<'_, '_, 'g>, results: Values<'g>) -> Result<Values<'g>> {
    let typed = |(result, meta): (Expr<'g>, &Option<_>)| {
        meta.map_or(Ok(result), |meta: &TensorMeta| Ok(result.cast(meta.dtype()?)))
    };
    results.into_iter().zip(&op.results).map(typed).collect()
}

/// The first axis of `normalized_shape`.
fn first_axis(op: &Site, x: Expr) -> Result<i64> {
    let normalized: Shape = op.get("normalized_shape")?;
    let axis = x.rank().checked_sub(normalized.rank()).ok_or_else(|| error!("{} has no axes {normalized}", x.ty()))?;
    Ok(axis as i64)
}

/// x, the weight, and a bias. The gradients do not depend on the bias, and an absent weight is 1.
fn operands<'g>(op: &Site<'_, '_, 'g>, shape: Shape) -> Result<[Expr<'g>; 3]> {
    op.ignore(&["bias", "output_mask"]);
    let x = op.tensor("input")?.widened();
    let ones = op.builder.scalar(x.dtype(), 1).broadcast_to(shape);
    Ok([x, op.optional_operand("weight", x.dtype())?.unwrap_or(ones), ones])
}

/// The pull-back through a composite whose own rule reads its statistics, where the op does not say its epsilon.
fn with_statistics<'g>(
    op: &Site<'_, '_, 'g>,
    norm: &(impl Composite + Gradient + Clone),
    operands: [Expr<'g>; 3],
    [mean, spread]: [Expr<'g>; 2],
) -> Result<Values<'g>> {
    let [x, ..] = operands;
    let given = operands.map(Some);
    let types = op.builder.call(norm.clone(), &given)?;
    let results = [types[0], mean.assume_shape(types[1].shape()), spread.assume_shape(types[2].shape())];
    let cotangents = [Some(op.operand(0, x.dtype())?.assume_shape(x.shape())), None, None];
    let args = Args::of(norm, op.builder, &given);
    op.builder.status()?;
    let gradients = norm.pull_back(Pullback { args, results: &results, cotangents: &cotangents });
    typed(op, gradients.into_iter().flatten().collect())
}

fn layer_norm_backward<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let operands = operands(op, op.get("normalized_shape")?)?;
    let dtype = operands[0].dtype();
    let norm = LayerNorm { axis: first_axis(op, operands[0])?, ..LayerNorm::default() };
    with_statistics(op, &norm, operands, [op.operand("mean", dtype)?, op.operand("rstd", dtype)?])
}

fn group_norm_backward<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    op.ignore(&["N", "HxW"]);
    let operands = operands(op, [op.get::<Dim>("C")?].into())?;
    let dtype = operands[0].dtype();
    let norm = GroupNorm { groups: op.get("group")?, epsilon: 0.0, channels_last: false };
    with_statistics(op, &norm, operands, [op.operand("mean", dtype)?, 1.0 / op.operand("rstd", dtype)?.square()])
}

/// The result, and the batch's mean and variance.
fn from_batch<'h>(x: Expr<'h>, [scale, bias]: [Option<Expr<'h>>; 2], epsilon: f64) -> Result<Values<'h>> {
    let zeros = Some(x.builder().scalar(x.dtype().widened(), 0).broadcast_to([x.dim(1)]));
    call_all(
        BatchNorm { epsilon, momentum: 0.0, training: true, channels_last: false },
        x,
        &[scale, bias, zeros, zeros],
    )
}

fn from_stored<'h>(
    x: Expr<'h>,
    [scale, bias]: [Option<Expr<'h>>; 2],
    stored: [Expr<'h>; 2],
    epsilon: f64,
) -> Result<Expr<'h>> {
    let [mean, variance] = stored.map(Some);
    call(BatchNorm { epsilon, ..BatchNorm::default() }, x, &[scale, bias, mean, variance])
}

fn stored<'g>(op: &Site<'_, '_, 'g>) -> Result<[Expr<'g>; 2]> {
    Ok([op.get("running_mean")?, op.get("running_var")?])
}

/// Moves the running statistics toward those of `count` elements. PyTorch stores the unbiased variance.
fn update_running<'g>(op: &Site<'_, '_, 'g>, [mean, variance]: [Expr<'g>; 2], count: Dim) -> Result<Values<'g>> {
    let momentum: f64 = op.get("momentum")?;
    let mut updated = Values::new();
    for (name, batch) in [("running_mean", mean), ("running_var", variance * count / (count - 1))] {
        let Some(old) = op.optional::<Expr>(name)? else { continue };
        let new = (batch * momentum + old.cast_like(batch) * (1.0 - momentum)).cast_like(old);
        updated.push(detached(new));
        if !op.name.ends_with("_functional") {
            op.update(name, new)?;
        }
    }
    Ok(updated)
}

fn batch_norm<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = op.x()?;
    let epsilon = op.get("eps")?;
    if !op.or("training", false)? {
        op.ignore(&["momentum"]);
        let stored = stored(op)?;
        // The statistics for the gradient are empty, or on some devices the stored ones.
        let saved = |position: usize, statistic: Expr<'g>| {
            let sizes = op.results.get(position).copied().flatten().map(|meta| &meta.sizes[..]);
            if sizes == Some(&[Size::Known(0)]) { statistic.narrow(0, 0, 0) } else { statistic }
        };
        let y = from_stored(x, weights(op)?, stored, epsilon)?;
        let last = if op.name == "_batch_norm_no_update" { op.builder.iota(0) } else { stored[0] };
        return typed(
            op,
            [y, saved(1, stored[0]), saved(2, (stored[1] + epsilon).rsqrt()), last, stored[1]].into_iter().collect(),
        );
    }
    ensure!(x.rank() >= 2, "x must have a batch and a channel axis, but it is {}", x.ty());
    let [y, mean, variance] = from_batch(x, weights(op)?, epsilon)?[..] else {
        unreachable!("training gives three results")
    };
    let updated = update_running(op, [mean, variance], x.shape().without(&[1]).numel())?;
    typed(op, [y, mean, (variance + epsilon).rsqrt()].into_iter().chain(updated).collect())
}

fn batch_norm_backward<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    op.ignore(&["running_mean", "running_var", "save_mean", "save_invstd", "save_var", "reserve"]);
    let [x, scale, bias] = operands(op, [op.tensor("input")?.dim(1)].into())?;
    let epsilon = op.get("eps")?;
    let gradients = if op.get("train").or_else(|_| op.get("update"))? {
        backward(op, [x, scale, bias], |[x, scale, bias]| Ok(from_batch(x, [Some(scale), Some(bias)], epsilon)?[0]))
    } else {
        let [mean, variance] = stored(op)?;
        backward(op, [x, scale, bias, mean, variance], |[x, scale, bias, mean, variance]| {
            from_stored(x, [Some(scale), Some(bias)], [mean, variance], epsilon)
        })
    };
    typed(op, gradients?)
}

fn instance_norm<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = op.x()?;
    let epsilon = op.get("eps")?;
    if !op.get("use_input_stats")? {
        op.ignore(&["momentum"]);
        return one(from_stored(x, weights(op)?, stored(op)?, epsilon)?);
    }
    let y = call(InstanceNorm { epsilon }, x, &weights(op)?)?;
    let rows = x.widened().merge_axes(2..x.rank());
    let mean = rows.mean(&[2]);
    let variance = (rows - mean.unsqueeze(&[2])).square().mean(&[2]);
    update_running(op, [mean.mean(&[0]), variance.mean(&[0])], rows.dim(2))?;
    one(y)
}
