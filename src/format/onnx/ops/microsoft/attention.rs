//! The attentions whose masks are integers and whose past is joined to the keys, and rotary embeddings.

use super::bytes::real_product;
use super::{attention_scale, plus};
use crate::decomp::linalg::matmul::matmul;
use crate::decomp::sequence::attention::{Attention, RotaryEmbedding, Scores, heads_first, rotary_tables};
use crate::error::{Result, bail, ensure};
use crate::format::onnx::ops::node::Node;
use crate::format::onnx::ops::table::Table;
use crate::ir::{Expr, Values, concat, select, stack};
use crate::shape::Dim;
use crate::tensor::DType;
use crate::values;

pub fn declare(ops: &mut Table) {
    ops.op("Attention", projected);
    ops.op("MultiHeadAttention", multi_head);
    ops.op("QAttention", quantized);
    ops.op("RotaryEmbedding", rotary_embedding);
}

/// The operands of an attention, with the heads as their second axis.
#[derive(Clone, Copy)]
struct Operands<'g> {
    qkv: [Expr<'g>; 3],
    past: Option<[Expr<'g>; 2]>,
    /// With a buffer for a past, how many of its rows are filled.
    filled: Option<Dim>,
    /// For each sequence, the one whose past holds each of its earlier tokens.
    beams: Option<Expr<'g>>,
    mask: Option<Expr<'g>>,
    bias: Option<Expr<'g>>,
}

/// Which keys a mask shows, in a shape that broadcasts to the scores'.
fn shown<'g>(mask: Expr<'g>, [batch, queries, keys]: [Dim; 3]) -> Result<Expr<'g>> {
    let key = mask.builder().iota(keys);
    let per_sequence = |list: Expr<'g>, start| list.narrow(0, start, batch).cast(DType::I64).unsqueeze(&[1, 2, 3]);
    Ok(match mask.rank() {
        // The end of each sequence. In a list that is twice as long, their starts follow.
        1 if mask.dim(0) == batch => key.lt(per_sequence(mask, Dim::ZERO)),
        1 => {
            let has_starts = mask.builder().size(mask.dim(0)).eq(batch * 2);
            let starts = select(has_starts, per_sequence(mask.pad_axis(0, 0, batch, 0), batch), 0);
            key.lt(per_sequence(mask, Dim::ZERO)) & key.ge(starts)
        }
        2 => mask.gt(0).unsqueeze(&[1, 2]),
        3 => mask.gt(0).unsqueeze(&[1]),
        // One square for the longest sequence, of which these queries have some rows.
        4 => mask.narrow(2, keys - queries, queries).narrow(3, 0, keys).gt(0),
        _ => bail!("the mask must have 1 to 4 axes, but it is {}", mask.ty()),
    })
}

/// The causal mask where there may be more new keys than queries. The last query then sees them all.
fn earlier_keys(q: Expr, held: Dim, keys: Dim) -> Expr {
    let query = q.builder().iota(q.dim(2)).unsqueeze(&[1]);
    q.builder().iota(keys).le(query + held) | query.eq(q.dim(2) - 1)
}

impl<'g> Operands<'g> {
    /// What is added to the scores. A hidden key gets a finite amount, so a query that sees none attends to all.
    fn added(self, n: &Node, keys: Dim) -> Result<Option<Expr<'g>>> {
        let q = self.qkv[0];
        let penalty = n.or("mask_filter_value", -10000f64)?.max(q.dtype().lowest().to_f64());
        let shown = self.mask.map(|mask| shown(mask, [q.dim(0), q.dim(2), keys])).transpose()?;
        let penalties = shown.map(|shown| select(shown, q.builder().scalar(q.dtype(), 0.0), penalty));
        let sum = penalties.into_iter().chain(self.bias).reduce(|a, b| a + b);
        Ok(sum.map(|sum| sum.broadcast_to(sum.shape().with(sum.rank().saturating_sub(1), keys))))
    }

    /// The rows of a past that the queries see.
    fn seen(self, past: Expr<'g>) -> Expr<'g> {
        let past = self.filled.map_or(past, |filled| past.narrow(2, 0, filled));
        let Some(beams) = self.beams else { return past };
        past.take_along(beams.narrow(1, 0, past.dim(2)).broadcast_in(past.shape(), &[0, 2]), 0)
    }

    /// y as `[B, S, H * D]`, the present keys and values, and the scores if they are asked for.
    fn attend(self, n: &Node<'_, '_, 'g>, scores: Scores) -> Result<Values<'g>> {
        let [q, k, v] = self.qkv;
        let past =
            self.past.map(|past| [0, 1].map(|i| past[i].assume_shape([k, v][i].shape().with(2, past[0].dim(2)))));
        let [past_k, past_v] = past.map_or([None; 2], |past| past.map(|past| Some(self.seen(past))));
        let held = past_k.map_or(Dim::ZERO, |past| past.dim(2));
        let is_unidirectional = n.flag("unidirectional", false)?;
        let causal = is_unidirectional && q.dim(2) == k.dim(2);
        let attention = Attention { scale: attention_scale(n)?, causal, scores, ..Attention::default() };
        let mut mask = self.added(n, held + k.dim(2))?;
        if is_unidirectional && !causal {
            let added = mask.unwrap_or_else(|| n.builder.scalar(q.dtype(), 0.0));
            mask = Some(select(earlier_keys(q, held, held + k.dim(2)), added, f64::NEG_INFINITY));
        }
        let results = n.call_on(attention, &[Some(q), Some(k), Some(v), mask, past_k, past_v])?;

        let present = |i: usize, fresh: Expr<'g>| match past {
            None => fresh,
            Some(_) if self.filled.is_none() => results[1 + i],
            Some(past) => {
                let end = held + fresh.dim(2);
                concat(&[past[i].narrow(2, 0, held), fresh, past[i].narrow(2, end, past[i].dim(2) - end)], 2)
            }
        };
        let mut all = values![results[0].move_axis(1, 2).merge_axes(2..4), present(0, k), present(1, v)];
        all.extend(results.last().copied().filter(|_| scores != Scores::None));
        Ok(all)
    }
}

/// Three runs of the last axis.
fn thirds<'g>(x: Expr<'g>, [q, k, v]: [Dim; 3]) -> [Expr<'g>; 3] {
    let last = x.rank().saturating_sub(1);
    let x = x.assume_shape(x.shape().splice(last..x.rank(), &[q + k + v]));
    [x.narrow(last, 0, q), x.narrow(last, q, k), x.narrow(last, q + k, v)]
}

fn multi_head<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let heads = n.required("num_heads")?;
    let query = n.x()?;
    // A packed operand is `[B, S, H, parts, D]`.
    let part = |packed: Expr<'g>, index: usize| packed.at(3, index).merge_axes(2..4);
    let mut qkv = match n.optional(1) {
        None => [0, 1, 2].map(|index| part(query, index)),
        Some(packed) if packed.rank() == 5 => [query, part(packed, 0), part(packed, 1)],
        Some(key) => [query, key, n.input(2)?],
    };
    if let Some(bias) = n.optional(3) {
        let widths = qkv.map(|x| if x.rank() == 4 { x.dim(1) * x.dim(3) } else { x.dim(2) });
        // Keys and values that have their heads first come from a cache, and have had their bias.
        for (x, bias) in qkv.iter_mut().zip(thirds(bias, widths)).filter(|(x, _)| x.rank() == 3) {
            *x = plus(*x, &[Some(bias)]);
        }
    }
    let beams = n.optional(9).map(|beams| {
        let first = n.builder.positions(beams.shape(), 0) * beams.dim(1);
        (first + beams.cast(DType::I64)).merge_axes(0..2)
    });
    let operands = Operands {
        qkv: [heads_first(qkv[0], heads)?, heads_first(qkv[1], heads)?, heads_first(qkv[2], heads)?],
        past: n.optional(6).map(|keys| n.input(7).map(|values| [keys, values])).transpose()?,
        filled: n.optional(8).map(|_| n.size(8)).transpose()?,
        beams,
        mask: n.optional(4),
        bias: n.optional(5),
    };
    ensure!(beams.is_none() || operands.filled.is_some(), "cache_indirection needs past_sequence_length");
    operands.attend(n, if n.wants(3) { Scores::Masked } else { Scores::None })
}

/// The operands of an attention whose queries, keys and values lie side by side, and whose past is one tensor.
fn from_merged<'g>(n: &Node<'_, '_, 'g>, merged: Expr<'g>, [mask, past]: [usize; 2]) -> Result<Operands<'g>> {
    let heads = n.required("num_heads")?;
    let widths = match n.list::<Dim>("qkv_hidden_sizes")?[..] {
        [] => [merged.dim(2) / 3; 3],
        [q, k, v] => [q, k, v],
        _ => bail!("qkv_hidden_sizes must have 3 entries"),
    };
    let [q, k, v] = thirds(merged, widths).map(|x| heads_first(x, heads));
    let past = n.optional(past).map(|past| [0, 1].map(|index| past.at(0, index)));
    Ok(Operands { qkv: [q?, k?, v?], past, filled: None, beams: None, mask: n.optional(mask), bias: None })
}

fn attend_merged<'g>(n: &Node<'_, '_, 'g>, mut operands: Operands<'g>) -> Result<Values<'g>> {
    let [q, k, v] = operands.qkv;
    let turned = n.get::<Dim>("rotary_embedding_dim")?.filter(|&turned| turned != 0).unwrap_or(q.dim(3));
    if n.flag("do_rotary", false)? {
        let held = operands.filled.or(operands.past.map(|past| past[0].dim(2))).unwrap_or(Dim::ZERO);
        let tables = rotary_tables((n.builder.iota(q.dim(2)) + held).unsqueeze(&[0]), turned / 2).map(Some);
        let [q, k] = [q, k].map(|x| x.call_with(RotaryEmbedding::default(), &tables));
        operands.qkv = [q, k, v];
    }
    let results = operands.attend(n, Scores::None)?;
    Ok([results[0]].into_iter().chain(n.wants(1).then(|| stack(&results[1..], 0))).collect())
}

fn projected<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let merged = plus(matmul(n.x()?, n.input(1)?)?, &[n.optional(2)]);
    let is_buffer = n.flag("past_present_share_buffer", false)? && n.optional(4).is_some();
    // It is read only beside a buffer.
    n.optional(6);
    let filled = is_buffer.then(|| n.size(6)).transpose()?;
    attend_merged(n, Operands { filled, bias: n.optional(5), ..from_merged(n, merged, [3, 4])? })
}

fn quantized<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    if n.flag("past_present_share_buffer", false)? {
        return Err(n.refuse("past_present_share_buffer, for which it has no length"));
    }
    let bias = n.input(2)?;
    let product = real_product([n.x()?, n.input(1)?], [n.input(3)?, n.input(4)?], [n.optional(6), n.optional(7)]);
    attend_merged(n, from_merged(n, plus(product, &[Some(bias)]).cast_like(bias), [5, 8])?)
}

/// One position is that of the first token.
fn rotary_embedding<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // No kernel applies the first. The second only lifts a check on the length.
    n.ignore(&["scale", "is_packed_batching"]);
    let [x, positions, cos, sin] = [n.x()?, n.input(1)?, n.input(2)?, n.input(3)?];
    ensure!(matches!(x.rank(), 3 | 4), "x must have 3 or 4 axes, but it is {}", x.ty());
    let stated: usize = n.or("num_heads", 0)?;
    let turned = n.get::<Dim>("rotary_embedding_dim")?.filter(|&turned| turned != 0);
    let heads = match x.rank() {
        4 => 0,
        _ if stated > 0 => stated,
        _ => n.known(x.dim(2) / (cos.dim(1) * 2), "the number of heads")? as usize,
    };
    let width = if x.rank() == 4 { x.dim(3) } else { x.dim(2) / heads.max(1) };
    let [cos, sin] = [cos, sin].map(|table| Some(table.narrow(1, 0, turned.unwrap_or(width) / 2)));
    let positions = match positions.rank() {
        2 => positions,
        _ => positions.reshape([1, 1]) + n.builder.iota(x.dim(x.rank() - 2)).cast_like(positions),
    };
    let rotary = RotaryEmbedding { heads, interleaved: n.flag("interleaved", false)? };
    n.call_on(rotary, &[Some(x), cos, sin, Some(positions)])
}
