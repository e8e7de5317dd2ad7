//! Softmax attention with its masks and caches, and rotary position embeddings.

use crate::decomp::reduction::softmax::Softmax;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::attention as kernel;
pub use crate::fused::attention::Scores;
use crate::ir::{Args, Composite, Expr, Reduce, Values, concat, einsum, select, stack};
use crate::shape::{Dim, Guard, MAX_SIZE, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `softmax(scale q kᵀ + mask) v`, on `[B, H, S, D]`, or on `[B, S, H * D]` with the numbers of heads given.
    /// Adjacent query heads may share a key head. A query that may see no key gives zeros.
    ///
    /// Query `i` stands at `i` plus the length of the past, or with `lengths` at `lengths[b] - S + i`. It sees keys up
    /// to `before` and `after` that place. The results are y, the keys and values joined to their past if there is
    /// one, and the stage of the scores that `scores` names. `sinks[H]` is one more score for each head, with no value.
    pub struct Attention: "attention"("q", "k", "v", "mask?", "past_k?", "past_v?", "lengths?", "sinks?") {
        scale: Option<f64> = None,
        causal: bool = false,
        before: Option<i64> = None,
        after: Option<i64> = None,
        softcap: f64 = 0.0,
        heads: usize = 0,
        kv_heads: usize = 0,
        scores: Scores = Scores::None,
    }

    /// Turns pairs of each head's first features by each token's angles. x is `[B, H, S, D]`, or `[B, S, H * D]` with
    /// `heads`. The tables are `[B, S, pairs]`, or `[P, pairs]` with `positions[B, S]`.
    pub struct RotaryEmbedding: "rotary_embedding"("x", "cos", "sin", "positions?") {
        heads: usize = 0,
        interleaved: bool = false,
    }
}

/// `[B, S, H, D]` from `[B, S, H * D]`.
pub fn split_heads(x: Expr, heads: usize) -> Result<Expr> {
    ensure!(x.rank() == 3 && heads > 0, "{} must have 3 axes and a number of heads, or in some ops 4 axes", x.ty());
    let whole = Guard::Equal(x.dim(2) % heads, Dim::ZERO);
    x.builder().require(whole, || format!("{} does not divide into {heads} heads", x.ty()))?;
    Ok(x.split_axis(2, &[heads.into(), x.dim(2) / heads]))
}

/// `[B, H, S, D]`, from that layout or from `[B, S, H * D]`.
pub fn heads_first(x: Expr, heads: usize) -> Result<Expr> {
    if x.rank() == 4 { Ok(x) } else { Ok(split_heads(x, heads)?.move_axis(2, 1)) }
}

/// `x` times `scale`, which by default is one over the root of its last size.
pub fn scaled(x: Expr, scale: Option<f64>) -> Expr {
    match (scale, x.shape().last()) {
        (Some(1.0), _) | (None, None) => x,
        (Some(scale), _) => x * scale,
        (None, Some(&width)) => x * x.builder().size(width).cast_like(x).rsqrt(),
    }
}

/// Attention's two products. The queries of the heads that share a key head form one matrix, so keys and values are never
/// repeated. In the equations, b is the batch, g a key head, q a query, k a key and d a feature.
#[derive(Clone, Copy)]
pub struct SharedHeads {
    queries: Shape,
    key_heads: Dim,
}

impl SharedHeads {
    pub fn new(queries: Expr, keys: Expr) -> Result<Self> {
        let [heads, key_heads] = [queries.dim(1), keys.dim(1)];
        let divides = Guard::Equal(heads / key_heads * key_heads, heads);
        keys.builder().require(divides, || format!("{heads} query heads cannot share {key_heads} key heads"))?;
        Ok(Self { queries: queries.shape(), key_heads })
    }

    pub fn scores<'g>(self, queries: Expr<'g>, keys: Expr<'g>) -> Expr<'g> {
        self.product("bgqd,bgkd->bgqk", queries, keys)
    }

    pub fn mix<'g>(self, weights: Expr<'g>, values: Expr<'g>) -> Expr<'g> {
        self.product("bgqk,bgkd->bgqd", weights, values)
    }

    fn product<'g>(self, equation: &str, x: Expr<'g>, shared: Expr<'g>) -> Expr<'g> {
        let grouped = x.reshape([x.dim(0), self.key_heads, x.dim(1) / self.key_heads * x.dim(2), x.dim(3)]);
        let y = einsum(equation, [grouped, shared.cast_like(x)]);
        y.reshape(self.queries.with(3, y.dim(3)))
    }
}

/// The cosines and sines of `position / 10000^(pair / pairs)` in f32, with the pairs as a new last axis (Su et al., 2021).
pub fn rotary_tables(positions: Expr, pairs: Dim) -> [Expr; 2] {
    let builder = positions.builder();
    let periods = builder.scalar(DType::F32, 10000.0).pow(builder.iota(pairs).cast(DType::F32) / pairs);
    let angles = positions.cast(DType::F32).unsqueeze(&[positions.rank()]) / periods;
    [angles.cos(), angles.sin()]
}

/// An attention's operands, checked, as `[B, H, S, D]`.
struct Operands<'g> {
    queries: Expr<'g>,
    /// With their past before them.
    keys: Expr<'g>,
    values: Expr<'g>,
    /// How many of the keys are past.
    past: Dim,
    mask: Option<Expr<'g>>,
    lengths: Option<Expr<'g>>,
}

impl Attention {
    fn reach(&self) -> [Option<i64>; 2] {
        [self.before, if self.causal { Some(0) } else { self.after }]
    }

    fn checked<'g>(&self, args: Args<'_, 'g>) -> Result<Operands<'g>> {
        let q = args.float("q")?;
        let k = args.float("k")?;
        let v = args.float("v")?;
        let [mask, past_k, past_v, lengths] = ["mask", "past_k", "past_v", "lengths"].map(|name| args.optional(name));
        ensure!(self.reach().iter().flatten().all(|&reach| reach >= 0), "a window must not be negative");
        ensure!([k.rank(), v.rank()] == [q.rank(); 2], "q, k and v must have one rank");
        ensure!(past_k.is_some() == past_v.is_some(), "the past needs both keys and values");
        ensure!(past_k.and(lengths).is_none(), "lengths cannot be given with a past");
        if let Some(mask) = mask {
            ensure!(mask.rank() <= 4, "the mask {} has more axes than the scores", mask.ty());
        }

        let after = |past: Option<Expr<'g>>, fresh: Expr<'g>| past.map_or(fresh, |past| concat(&[past, fresh], 2));
        let queries = heads_first(q, self.heads)?.widened();
        let keys = after(past_k, heads_first(k, self.kv_heads)?);
        let values = after(past_v, heads_first(v, self.kv_heads)?);
        Ok(Operands { queries, keys, values, past: past_k.map_or(Dim::ZERO, |past| past.dim(2)), mask, lengths })
    }

    /// Which keys each query may see by their places alone, in a shape that broadcasts to the scores'.
    fn visible<'g>(&self, &Operands { queries, keys, past, lengths, .. }: &Operands<'g>) -> Option<Expr<'g>> {
        let query = queries.builder().iota(queries.dim(2)).unsqueeze(&[1]);
        let key = queries.builder().iota(keys.dim(2));
        let lengths = lengths.map(|lengths| lengths.assume_shape([queries.dim(0)].into()).cast(DType::I64));
        let lengths = lengths.map(|lengths| lengths.unsqueeze(&[1, 2, 3]));
        let place = |shift: i64| match lengths {
            Some(lengths) => query + (lengths + (Dim::from(shift) - queries.dim(2))),
            None if past + shift == 0 => query,
            None => query + (past + shift),
        };
        let [before, after] = self.reach().map(|reach| reach.map(|reach| reach.min(MAX_SIZE)));
        let bounds = [before.map(|n| key.ge(place(-n))), after.map(|n| key.le(place(n))), lengths.map(|n| key.lt(n))];
        bounds.into_iter().flatten().reduce(|a, b| a & b)
    }

    /// What is added to the scores: the mask, and -inf for a key that is out of sight.
    fn bias<'g>(&self, operands: &Operands<'g>) -> Option<Expr<'g>> {
        let Operands { queries, keys, mask, .. } = *operands;
        let visible = self.visible(operands);
        let zero = queries.builder().scalar(queries.dtype(), 0.0);
        let Some(mask) = mask else {
            return visible.map(|visible| select(visible, zero, f64::NEG_INFINITY));
        };
        let mask =
            if mask.dtype() == DType::Bool { select(mask, zero, f64::NEG_INFINITY) } else { mask.cast_like(queries) };
        let mask = match mask.shape().last() {
            Some(&given) => mask.pad_axis(mask.rank() - 1, 0, keys.dim(2) - given, f64::NEG_INFINITY),
            None => mask.broadcast_to([keys.dim(2)]),
        };
        Some(visible.map_or(mask, |visible| select(visible, mask, f64::NEG_INFINITY)))
    }
}

/// Which queries have a bias of -inf for every key.
fn fully_masked(bias: Expr) -> Expr {
    let keys = [bias.rank() - 1];
    bias.eq(f64::NEG_INFINITY).reduce(Reduce::Min, &keys).unsqueeze(&keys)
}

/// The weights of the keys. A head's sink takes a share too, which is dropped.
fn softmax<'g>(scores: Expr<'g>, sinks: Option<Expr<'g>>) -> Expr<'g> {
    let Some(sinks) = sinks else { return scores.call(Softmax { axis: 3 }) };
    let sinks = sinks.assume_shape([scores.dim(1)].into()).cast_like(scores);
    let all = concat(&[scores, sinks.broadcast_in(scores.shape().with(3, 1), &[1])], 3);
    all.call(Softmax { axis: 3 }).narrow(3, 0, scores.dim(3))
}

impl Composite for Attention {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let operands = self.checked(args)?;
        let Operands { queries, keys, values, mask, lengths, .. } = operands;

        let heads = SharedHeads::new(queries, keys)?;
        let product = heads.scores(scaled(queries, self.scale), keys);
        let capped = if self.softcap > 0.0 { self.softcap * (product / self.softcap).tanh() } else { product };
        let plus = |bias: Option<Expr<'g>>| bias.map_or(capped, |bias| capped + bias.broadcast_to(capped.shape()));

        // A fully masked query is unmasked for the softmax, which would be NaN, and then given zeros.
        let bias = self.bias(&operands);
        let a_row_may_be_fully_masked = mask.is_some() || lengths.is_some() || self.before.is_some();
        let masked_rows = bias.filter(|_| a_row_may_be_fully_masked).map(fully_masked);
        let cleared = |x: Expr<'g>| masked_rows.map_or(x, |masked| select(masked, 0.0, x));
        let weights = softmax(plus(bias.map(cleared)), args.optional("sinks"));
        let y = cleared(heads.mix(weights, values));

        let q = args.get("q");
        let y = if q.rank() == 3 { y.move_axis(1, 2).merge_axes(2..4) } else { y };
        let cache = args.optional("past_k").map(|_| [keys, values]);
        let scores = match self.scores {
            Scores::None => None,
            Scores::Product => Some(product),
            Scores::Capped => Some(capped),
            Scores::Masked => Some(bias.map_or(capped, |added| select(added.eq(f64::NEG_INFINITY), added, plus(bias)))),
            Scores::Softmax => Some(cleared(weights)),
        };
        Ok([y.cast_like(q)]
            .into_iter()
            .chain(cache.into_iter().flatten())
            .chain(scores.map(|x| x.cast_like(q)))
            .collect())
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let attention = kernel::Attention {
            heads: [self.heads, self.kv_heads],
            scale: self.scale,
            softcap: self.softcap,
            reach: self.reach(),
            scores: self.scores,
            mask: arg("mask"),
            past: arg("past_k").zip(arg("past_v")).map(<[_; 2]>::from),
            lengths: arg("lengths"),
            sinks: arg("sinks"),
        };
        Some(Ok(attention.run([arg("q")?, arg("k")?, arg("v")?])))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 3, 4], f32[1, 2, 3, 4], f32[1, 2, 3, 4]; causal=true",
            "f32[b, 2, s, 4], f32[b, 2, t, 4], f32[b, 2, t, 3], f32[b, 1, s, t]; scale=0.3",
            "f32[b, s, 8], f32[b, t, 4], f32[b, t, 2], bool[s, t]; heads=4, kv_heads=2, scores=softmax",
            "f32[1, 1, s, 2], f32[1, 1, s, 2], f32[1, 1, s, 2], f32[s, 2], f32[1, 1, 2, 2], f32[1, 1, 2, 2]; softcap=2",
            "f16[2, 2, 2, 2], f16[2, 1, 4, 2], f16[2, 1, 4, 3], _, _, _, i64[2] in 0..5; before=1, after=1, scale=0.5",
            "f32[b, 2, 2, 2], f32[b, 1, 3, 2], f32[b, 1, 3, 2], _, _, _, i64[b] in 0..4, f32[2]; causal=true",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Attention"]
    }
}

impl Composite for RotaryEmbedding {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let positions = args.optional("positions");
        let (heads, head_axis) = if x.rank() == 4 { (x, 1) } else { (split_heads(x, self.heads)?, 2) };
        let cos = args.float("cos")?;
        let sin = args.float("sin")?.assume_shape(cos.shape());
        let fits = positions.map_or(cos.rank() == 3, |positions| positions.rank() == 2 && cos.rank() == 2);
        ensure!(
            fits,
            "the tables must be [B, S, pairs], or [P, pairs] with positions[B, S], but they are {}",
            cos.ty()
        );
        let pairs = cos.dim(cos.rank() - 1);
        let wide = heads.widened();
        let [cos, sin] = [cos, sin].map(|table| {
            let angles = positions.map_or(table, |positions| table.gather(positions, 0, 0));
            angles.cast_like(wide).spread(heads.shape().with(3, pairs), &[head_axis])
        });
        let [re, im] = match self.interleaved {
            true => [0, 1].map(|start| wide.strided(3, start, pairs, 2)),
            false => [Dim::ZERO, pairs].map(|start| wide.narrow(3, start, pairs)),
        };
        let mut parts = vec![cos * re - sin * im, sin * re + cos * im];
        if self.interleaved {
            parts = vec![stack(&parts, 4).reshape(heads.shape().with(3, pairs * 2))];
        }
        if heads.dim(3) != pairs * 2 {
            parts.push(wide.narrow(3, pairs * 2, heads.dim(3) - pairs * 2));
        }
        Ok(values![concat(&parts, 3).reshape(x.shape()).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let rotated = kernel::rotary_embedding(
            [arg("x")?, arg("cos")?, arg("sin")?],
            arg("positions"),
            self.heads,
            self.interleaved,
        );
        Some(rotated.map(|y| vec![y]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 3, 4], f32[1, 3, 2], f32[1, 3, 2]",
            "f32[b, s, 12], f32[5, 2], f32[5, 2], i64[b, s] in 0..5; heads=2, interleaved=true",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:RotaryEmbedding"]
    }
}
