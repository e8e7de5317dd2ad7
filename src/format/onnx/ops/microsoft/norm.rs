//! Normalisations, with the sum or the embeddings before them.

use super::bytes::dequantized;
use super::plus;
use crate::decomp::activation::Silu;
use crate::decomp::indexing::tables::Embedding;
use crate::decomp::norm::{GroupNorm, LayerNorm, RmsNorm};
use crate::error::{Result, ensure};
use crate::format::onnx::ops::node::{Node, one};
use crate::format::onnx::ops::table::Table;
use crate::ir::{Expr, Type, Values};
use crate::shape::{Axes, resolve_axis};
use crate::tensor::DType;
use crate::values;

/// That of BERT, and the default of the ops that were made for it.
const BERT_EPSILON: f64 = 1e-12;

pub fn declare(ops: &mut Table) {
    ops.op("EmbedLayerNormalization", |n| embed(n, n.optional(8), |_, table| table));
    ops.op("GroupNorm", |n| one(group_norm(n, n.x()?)?));
    ops.op("QEmbedLayerNormalization", quantized_embed);
    ops.op("SimplifiedLayerNormalization", simplified);
    ops.op("SkipGroupNorm", skip_group_norm);
    ops.op("SkipLayerNormalization", skip_layer_norm);
    ops.op("SkipSimplifiedLayerNormalization", skip_simplified);
}

/// The factor that an `rms_norm` applies, with the reduced axes kept.
fn inverse_rms<'g>(x: Expr<'g>, norm: &RmsNorm) -> Result<Expr<'g>> {
    let axes: Axes = (resolve_axis(norm.axis, x.rank())?..x.rank()).collect();
    Ok((x.widened().square().mean(&axes) + norm.epsilon).rsqrt().unsqueeze(&axes))
}

fn simplified<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let norm = RmsNorm { axis: n.or("axis", -1)?, epsilon: n.or("epsilon", 1e-5)? };
    let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
    let mut results = values![n.call(norm.clone())?[0].cast_like(n.input(1)?)];
    if n.wants(1) {
        results.push(inverse_rms(n.x()?, &norm)?.cast(stash));
    }
    Ok(results)
}

fn skip_simplified<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let sum = plus(n.x()?, &[Some(n.input(1)?), n.optional(3)]);
    let norm = RmsNorm { axis: -1, epsilon: n.or("epsilon", BERT_EPSILON)? };
    let factor = inverse_rms(sum, &norm)?;
    Ok(values![sum.call_with(norm, &[Some(n.input(2)?)]), factor.full_like(0.0), factor, sum])
}

fn skip_layer_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let sum = plus(n.x()?, &[Some(n.input(1)?), n.optional(4)]);
    let norm = LayerNorm { axis: -1, epsilon: n.or("epsilon", BERT_EPSILON)? };
    let mut results = n.call_on(norm, &[Some(sum), Some(n.input(2)?), n.optional(3)])?;
    results.push(sum);
    Ok(results)
}

/// `decoded` gives the floats of the input at a position, or of some of its rows.
fn embed<'g>(
    n: &Node<'_, '_, 'g>,
    positions: Option<Expr<'g>>,
    decoded: impl Fn(usize, Expr<'g>) -> Expr<'g>,
) -> Result<Values<'g>> {
    // It serves shape inference alone.
    n.ignore(&["mask_index_type"]);
    let ids = n.x()?;
    ensure!(ids.rank() == 2, "the ids must be [B, S], but they are {}", ids.ty());
    let rows = |ids: Expr<'g>, table: usize| {
        n.input(table).map(|all| decoded(table, ids.call_with(Embedding::default(), &[Some(all)])))
    };
    let places = rows(positions.unwrap_or_else(|| n.builder.iota(ids.dim(1))), 3)?;
    let segments = n.optional(1).map(|segments| rows(segments, 4)).transpose()?;
    let sum = plus(rows(ids, 2)?, &[Some(places), segments]);
    let norm = LayerNorm { axis: -1, epsilon: n.or("epsilon", BERT_EPSILON)? };
    let y = sum.call_with(norm, &[Some(decoded(5, n.input(5)?)), Some(decoded(6, n.input(6)?))]);
    let lengths = match n.optional(7) {
        Some(mask) => mask.assume_shape(ids.shape()).eq(1).cast(DType::I32).sum(&[1]),
        None => n.builder.full(Type::new(DType::I32, [ids.dim(0)]), 0),
    };
    Ok(values![y, lengths, sum])
}

/// The scale of each table comes 6 inputs after it, and its zero point 11.
fn quantized_embed<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    for table in (2..=6).filter(|&table| n.optional(table).is_some()) {
        n.input(table + 6)?;
    }
    let decoded = |table: usize, codes| {
        n.optional(table + 6).map_or(codes, |scale| dequantized(codes, scale, n.optional(table + 11)))
    };
    embed(n, None, decoded)
}

fn group_norm<'g>(n: &Node<'_, '_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let norm = GroupNorm {
        groups: n.required("groups")?,
        epsilon: n.or("epsilon", 1e-5)?,
        channels_last: n.flag("channels_last", true)?,
    };
    let y = x.call_with(norm, &[Some(n.input(1)?), Some(n.input(2)?)]);
    let activation: usize = n.required("activation")?;
    ensure!(activation <= 1, "activation must be 0 or 1, but it is {activation}");
    Ok(if activation == 1 { y.call(Silu::default()) } else { y })
}

fn skip_group_norm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let channels = if n.flag("channels_last", true)? { x.rank().saturating_sub(1) } else { 1 };
    let skip = n.input(3)?;
    let skip = if skip.rank() == 2 { skip.broadcast_in(x.shape(), &[0, channels]) } else { skip };
    let sum = plus(x, &[Some(skip), n.optional(4).map(|bias| bias.broadcast_in(x.shape(), &[channels]))]);
    Ok(values![group_norm(n, sum)?, sum])
}
