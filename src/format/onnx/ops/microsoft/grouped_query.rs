//! GroupQueryAttention: rotary embeddings, a write into each sequence's cache, and an attention over the caches.

use super::attention_scale;
use crate::decomp::norm::RmsNorm;
use crate::decomp::quantization::narrow::{Decode, Format};
use crate::decomp::quantization::packed::Packing;
use crate::decomp::quantization::quantize::{Dequantize, Quantize};
use crate::decomp::sequence::attention::{Attention, RotaryEmbedding, Scores, heads_first};
use crate::decomp::sequence::cache::{Sliding, appended, run_from};
use crate::error::{Result, bail, ensure};
use crate::format::onnx::ops::node::Node;
use crate::format::onnx::ops::table::Table;
use crate::ir::{Expr, Type, Values, select};
use crate::shape::{Dim, Guard, MAX_SIZE};
use crate::tensor::DType;
use crate::values;

pub fn declare(ops: &mut Table) {
    ops.op("GroupQueryAttention", grouped_query);
}

/// The queries, keys and values as `[B, H, S, D]`. Without keys, the first input holds all three.
fn operands<'g>(n: &Node<'_, '_, 'g>) -> Result<[Expr<'g>; 3]> {
    let [heads, kv_heads]: [usize; 2] = [n.required("num_heads")?, n.required("kv_num_heads")?];
    ensure!(heads.max(kv_heads) <= MAX_SIZE as usize, "it has more heads than the limit of 2^40");
    if let Some(k) = n.optional(1) {
        return Ok([heads_first(n.x()?, heads)?, heads_first(k, kv_heads)?, heads_first(n.input(2)?, kv_heads)?]);
    }
    let all = heads_first(n.x()?, heads + 2 * kv_heads)?;
    Ok([all.narrow(1, 0, heads), all.narrow(1, heads, kv_heads), all.narrow(1, heads + kv_heads, kv_heads)])
}

/// Normalises each head by the weights at this position, if there are any.
fn normalised<'g>(n: &Node<'_, '_, 'g>, x: Expr<'g>, weights: usize, own_epsilon: &str) -> Result<Expr<'g>> {
    let norm = RmsNorm { axis: -1, epsilon: n.or(own_epsilon, n.or("qk_norm_epsilon", 1e-6)?)? };
    Ok(n.optional(weights).map_or(x, |weights| x.call_with(norm, &[Some(weights)])))
}

/// Turns queries and keys, the first of which stand at `starts[b]` unless the node has positions.
fn rotated<'g>(n: &Node<'_, '_, 'g>, [q, k]: [Expr<'g>; 2], starts: Expr<'g>, total: Dim) -> Result<[Expr<'g>; 2]> {
    let rotary = RotaryEmbedding { heads: 0, interleaved: n.flag("rotary_interleaved", false)? };
    let [cos, sin, given] = [7, 8, 9].map(|position| n.optional(position));
    if !n.flag("do_rotary", false)? {
        return Ok([q, k]);
    }
    let steps = n.builder.iota(q.dim(2));
    let positions = match given {
        None => starts.unsqueeze(&[1]) + steps,
        Some(given) if n.optional(16).is_some() => given,
        // A first prompt counts on from the very first position.
        Some(given) => select(n.builder.size(total).eq(q.dim(2)), given.flatten().at(0, 0) + steps, given),
    };
    Ok([q, k].map(|x| x.call_with(rotary.clone(), &[cos, sin, Some(positions.narrow(1, 0, x.dim(2)))])))
}

/// How a cache holds its numbers: as they are, or as signed integers times a scale.
#[derive(Clone, Copy)]
struct Storage<'g> {
    /// `[1, H, 1, D]`, or one element.
    scale: Option<Expr<'g>>,
    /// Two to a byte, each as its value plus 8.
    is_packed: bool,
}

impl<'g> Storage<'g> {
    fn read(n: &Node<'_, '_, 'g>, attribute: &str, position: usize, fresh: Expr) -> Result<Self> {
        let scale = match &n.or(attribute, String::from("NONE"))?.to_uppercase()[..] {
            "NONE" => None,
            "PER_TENSOR" => Some(n.input(position)?.reshape([1, 1, 1, 1])),
            "PER_CHANNEL" => Some(n.input(position)?.reshape([Dim::ONE, fresh.dim(1), Dim::ONE, fresh.dim(3)])),
            other => bail!("{attribute} must be NONE, PER_TENSOR or PER_CHANNEL, but it is {other:?}"),
        };
        let bits: usize = n.or("kv_cache_bit_width", 0)?;
        ensure!(scale.is_none() || bits == 4 || bits == 8, "kv_cache_bit_width must be 4 or 8, but it is {bits}");
        Ok(Self { scale, is_packed: bits == 4 })
    }

    fn encode(self, x: Expr<'g>) -> Result<Expr<'g>> {
        let Some(scale) = self.scale.map(|scale| scale.broadcast_to(x.shape())) else { return Ok(x) };
        let format = self.is_packed.then_some(Format::I4);
        let quantize = Quantize { dtype: DType::I8, block: 1, format, ..Quantize::default() };
        let codes = x.call_with(quantize, &[Some(scale)]);
        Ok(if self.is_packed { Packing::new(16, 1)?.pack(codes + 8, DType::U8) } else { codes })
    }

    fn decode(self, cache: Expr<'g>, like: Expr) -> Expr<'g> {
        let Some(scale) = self.scale else { return cache };
        let zero = self.is_packed.then(|| cache.builder().scalar(DType::U8, 8));
        let codes = zero.map_or(cache, |_| cache.call(Decode { format: Format::U4 }).narrow(3, 0, like.dim(3)));
        let dequantize = Dequantize { dtype: like.dtype(), axis: 1, block: 1 };
        codes.call_with(dequantize, &[Some(scale.broadcast_to(codes.shape())), zero])
    }
}

/// How many keys a query sees, with its own.
fn window(n: &Node) -> Result<Option<i64>> {
    let window = n.or("local_window_size", -1)?;
    ensure!(window == -1 || (1..=MAX_SIZE).contains(&window), "local_window_size must be -1 or positive");
    Ok((window > 0).then_some(window))
}

fn sliding(n: &Node) -> Result<Option<Sliding>> {
    if !n.flag("sliding_window_cache", false)? {
        return Ok(None);
    }
    let Some(window) = window(n)? else { bail!("sliding_window_cache needs a local_window_size") };
    let capacity = n.input(3)?.dim(2);
    let cause = || format!("a cache of {capacity} rows cannot hold a window of {window}");
    n.builder.require(Guard::AtMost(window.into(), capacity), cause)?;
    Ok(Some(Sliding { capacity, window }))
}

fn attention(n: &Node) -> Result<Attention> {
    let causal = n.flag("causal", true)?;
    let before = window(n)?.map(|window| window - 1);
    ensure!(causal || before.is_none(), "only a causal attention can have a local_window_size");
    let scores = match n.or("qk_output", 0i64)? {
        _ if !n.wants(3) => Scores::None,
        1 => Scores::Masked,
        2 => Scores::Softmax,
        other => bail!("for the scores to be an output, qk_output must be 1 or 2, but it is {other}"),
    };
    let softcap = n.or("softcap", 0.0)?;
    Ok(Attention { scale: attention_scale(n)?, causal, before, softcap, scores, ..Attention::default() })
}

/// A smooth softmax is one with a sink of 0.
fn sinks<'g>(n: &Node<'_, '_, 'g>, q: Expr) -> Result<Option<Expr<'g>>> {
    let is_smooth = n.or("smooth_softmax", 0i64)? == 1;
    Ok(n.optional(11).or_else(|| is_smooth.then(|| n.builder.full(Type::new(q.dtype(), [q.dim(1)]), 0.0))))
}

/// A bias with a column for each token, as one with a column for each row of a cache that has dropped so many.
fn for_rows<'g>(bias: Expr<'g>, dropped: Option<Expr<'g>>, rows: Dim) -> Expr<'g> {
    let Some(dropped) = dropped else {
        let columns = bias.dim(3).minimum(rows);
        return bias.narrow(3, 0, columns).pad_axis(3, 0, rows - columns, 0.0);
    };
    run_from(bias.broadcast_to([dropped.dim(0), bias.dim(1), bias.dim(2), bias.dim(3)]), 3, dropped, rows)
}

fn grouped_query<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [q, k, v] = operands(n)?;
    let attention = attention(n)?;
    let sliding = sliding(n)?;
    if sliding.is_some() && attention.scores != Scores::None {
        return Err(n.refuse("the scores as an output beside sliding_window_cache"));
    }

    // Each sequence has `tokens` after this step. In a first prompt, the shorter ones are padded on the right.
    let total = n.size(6)?;
    let counts = |list: Expr<'g>| list.reshape([q.dim(0)]).cast(DType::I64);
    let tokens = counts(n.input(5)?) + 1;
    let before = |x: Expr| n.optional(16).map_or_else(|| (tokens - x.dim(2)).maximum(0), |new| tokens - counts(new));
    let starts = before(q);
    let dropped = sliding.map(|sliding| sliding.dropped(before(k)));
    let in_cache = |count: Expr<'g>| dropped.map_or(count, |dropped| count - dropped);

    let [q, k] = [normalised(n, q, 14, "q_norm_epsilon")?, normalised(n, k, 15, "k_norm_epsilon")?];
    let [q, k] = rotated(n, [q, k], starts, total)?;
    let held = n.optional(3).map_or(Dim::ZERO, |past| past.dim(2));
    let rows = if sliding.is_some() { held + k.dim(2) } else { held.maximum(total) };
    let cached = |fresh: Expr<'g>, past: usize, attribute: &str, scale: usize| -> Result<[Expr<'g>; 2]> {
        let storage = Storage::read(n, attribute, scale, fresh)?;
        let cache = appended(n.optional(past), storage.encode(fresh)?, in_cache(before(k)), rows);
        let present = sliding.zip(dropped).map_or(cache, |(sliding, first)| sliding.retained(cache, first, tokens));
        Ok([storage.decode(cache, fresh), present])
    };
    let [keys, present_keys] = cached(k, 3, "k_quant_type", 12)?;
    let [values, present_values] = cached(v, 4, "v_quant_type", 13)?;

    // Only the queries that are padding could see past the end.
    let is_token = n.builder.iota(rows).lt(in_cache(tokens).unsqueeze(&[1, 2, 3]));
    let bias = n.optional(10).map(|bias| for_rows(bias, dropped, rows));
    let mask = bias.map_or(is_token, |bias| select(is_token, bias, f64::NEG_INFINITY));
    let lengths = if attention.causal { in_cache(starts) + q.dim(2) } else { tokens };
    let operands = [Some(q), Some(keys), Some(values), Some(mask), None, None, Some(lengths), sinks(n, q)?];
    let results = n.call_on(attention, &operands)?;
    let mut all = values![results[0].move_axis(1, 2).merge_axes(2..4), present_keys, present_values];
    all.extend(results.get(1).map(|&scores| select(scores.eq(f64::NEG_INFINITY), 0.0, scores).narrow(3, 0, total)));
    Ok(all)
}
