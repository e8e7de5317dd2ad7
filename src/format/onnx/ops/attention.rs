//! Attention and its relatives.

use super::attributes::{Flag, Required, Spelling, Spelt, Words};
use super::node::Node;
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::sequence::attention::{Attention, RotaryEmbedding, Scores, heads_first};
use crate::decomp::sequence::linear_attention::LinearAttention;
use crate::error::{Result, ensure, error};
use crate::ir::{Expr, Values};
use crate::shape::{Dim, Guard};

/// The stages that `qk_matmul_output_mode` numbers.
const STAGES: &[Scores] = Scores::ALL.split_at(1).1;

/// For each `update_rule`, whether it takes a decay and a beta.
const UPDATE_RULE: Words<[bool; 2]> = Words(&[
    ("linear", [false, false]),
    ("gated", [true, false]),
    ("delta", [false, true]),
    ("gated_delta", [true, true]),
]);

attributes! {
    Attention {
        scale: "scale",
        causal: "is_causal" as Flag,
        softcap: "softcap",
        heads: "q_num_heads",
        kv_heads: "kv_num_heads",
    }
    LinearAttention { q_heads: "q_num_heads" as Required, k_heads: "kv_num_heads" as Required, scale: "scale" }
    RotaryEmbedding { heads: "num_heads", interleaved: "interleaved" as Flag }
}

pub fn declare(ops: &mut Table) {
    ops.op("Attention", attention).writes(write_attention).since(23);
    ops.op("LinearAttention", linear_attention).writes(write_linear_attention).since(27);
    ops.op("RotaryEmbedding", rotary_embedding).writes(write_rotary_embedding).since(23);
}

/// Whether the heads lie side by side on the last axis. Only then does an op state their number.
fn has_merged_heads(x: Expr) -> bool {
    x.rank() == 3
}

fn last_size(x: Expr) -> Dim {
    x.shape().last().copied().unwrap_or(Dim::ZERO)
}

fn attention<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // The softmax is in f32, or in f64 for f64.
    n.ignore(&["softmax_precision"]);
    let reach = |name| n.get::<i64>(name).map(|size| size.filter(|&size| size != -1));
    let stage = STAGES.get(n.or("qk_matmul_output_mode", 0usize)?).copied();
    let scores = if n.wants(3) { stage } else { Some(Scores::None) };
    let attention = Attention {
        before: reach("left_window_size")?,
        after: reach("right_window_size")?,
        scores: scores.ok_or_else(|| error!("qk_matmul_output_mode must be 0 to 3"))?,
        ..Attention::read(n)?
    };
    let keys = heads_first(n.input(1)?, attention.kv_heads)?;
    let values = heads_first(n.input(2)?, attention.kv_heads)?;
    let mut operands = n.inputs();
    // From opset 24, a short mask is padded. Before, it broadcasts.
    if let Some(mask) = n.optional(3).filter(|&mask| n.version < 24 && last_size(mask) == 1) {
        let past = n.optional(4).map_or(Dim::ZERO, |past| past.dim(2));
        operands[3] = Some(mask.broadcast_to(mask.shape().with(mask.rank() - 1, past + keys.dim(2))));
    }
    let mut results = n.call_on(attention, &operands)?;
    if n.optional(4).is_none() {
        results.insert_from_slice(1, &[keys, values]);
    }
    Ok(results)
}

fn write_attention<'g>(attention: &Attention, call: KeptCall<'_, 'g>) -> Written<'g> {
    if call.args.optional("sinks").is_some() {
        return None;
    }
    let count = |name| call.args.optional(name).map_or(Dim::ZERO, |keys| keys.dim(keys.rank() - 2));
    let keys = count("k") + count("past_k");
    // ONNX Runtime wants a row for each query.
    let with_all_rows = |mask: Expr<'g>| {
        let matrix = [count("q"), mask.shape().last().copied().unwrap_or(keys)];
        mask.broadcast_to(mask.shape().splice(mask.rank().saturating_sub(2)..mask.rank(), &matrix))
    };
    let mask = call.args.optional("mask").map(with_all_rows);
    let has_short_mask = mask.is_some_and(|mask| last_size(mask) != keys);
    let mut op = call
        .standard_of(attention)
        .on(call.args.all().iter().enumerate().map(|(position, &operand)| if position == 3 { mask } else { operand }))
        .since_if(has_short_mask || call.args.optional("lengths").is_some(), 24)
        .with_since(25, "left_window_size", attention.before)
        .with_since(25, "right_window_size", attention.after)
        .with("qk_matmul_output_mode", &STAGES.iter().position(|&stage| stage == attention.scores));
    if !has_merged_heads(call.x()) {
        op = op.without(&["q_num_heads", "kv_num_heads"]);
    }
    if attention.scores != Scores::None && call.args.optional("past_k").is_none() {
        op = op.outputs(&[true, false, false, true]);
    }
    call.finish(op)
}

fn rotary_embedding<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let rotary = RotaryEmbedding::read(n)?;
    let x = n.x()?;
    let cos = n.input(1)?;
    let turned = match n.or("rotary_embedding_dim", 0i64)? {
        0 => last_size(x) / if has_merged_heads(x) { rotary.heads.max(1) } else { 1 },
        part => part.into(),
    };
    let cause = || format!("the tables {} must hold an angle for each pair of {turned} features", cos.ty());
    n.builder.require(Guard::Equal(last_size(cos) * 2, turned), cause)?;
    n.call(rotary)
}

fn write_rotary_embedding<'g>(rotary: &RotaryEmbedding, call: KeptCall<'_, 'g>) -> Written<'g> {
    let turned = (last_size(call.args.get("cos")) * 2).known()?;
    let op = call.standard_of(rotary).with("rotary_embedding_dim", &turned);
    call.finish(if has_merged_heads(call.x()) { op } else { op.without(&["num_heads"]) })
}

fn linear_attention<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // A hint for kernels that work on several steps at once.
    n.ignore(&["chunk_size"]);
    let needed = UPDATE_RULE.read(n, "update_rule")?.unwrap_or([true, true]);
    ensure!([4, 5].map(|position| n.optional(position).is_some()) == needed, "decay and beta do not match update_rule");
    let linear = LinearAttention::read(n)?;
    let v_heads = n.get("v_num_heads")?.filter(|&heads| heads != 0).unwrap_or(linear.k_heads);
    n.call(LinearAttention { v_heads, scale: linear.scale.filter(|&scale| scale != 0.0), states: n.wants(2), ..linear })
}

fn write_linear_attention<'g>(linear: &LinearAttention, call: KeptCall<'_, 'g>) -> Written<'g> {
    let given = ["decay", "beta"].map(|name| call.args.optional(name).is_some());
    let v_heads = Some(linear.v_heads).filter(|&heads| heads != linear.k_heads);
    let op = call.standard_of(linear).since_if(linear.states, 29).with_since(29, "v_num_heads", v_heads);
    call.finish(op.spelling("update_rule", UPDATE_RULE, &given))
}
