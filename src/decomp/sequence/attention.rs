//! Softmax attention with its masks and caches, and rotary position embeddings.

use crate::decomp::reduction::softmax::Softmax;
use crate::decomp::{Fused, given};
use crate::error::{Result, ensure};
use crate::fused::attention as kernel;
pub use crate::fused::attention::Scores;
use crate::ir::{Args, Composite, Expr, Reduce, Values, concat, select, stack};
use crate::shape::{Dim, Guard, MAX_SIZE, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `softmax(scale q kᵀ + mask) v`, on `[B, H, S, D]`, or on `[B, S, H * D]` with the numbers of heads given.
    /// Adjacent query heads may share a key head. A query that may see no key gives zeros.
    ///
    /// Query `i` stands at `i` plus the length of the past, or with `lengths` at `lengths[b] - S + i`. It sees keys up
    /// to `before` and `after` that place. The results are y, the keys and values joined to their past if there is
    /// one, and the stage of the scores that `scores` names.
    pub struct Attention: "attention"("q", "k", "v", "mask?", "past_k?", "past_v?", "lengths?") {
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

impl Attention {
    fn reach(&self) -> [Option<i64>; 2] {
        [self.before, if self.causal { Some(0) } else { self.after }]
    }

    /// Which keys each query may see by their places alone, in a shape that broadcasts to the scores'.
    fn visible<'g>(&self, args: Args<'_, 'g>, scores: Shape, past: Dim) -> Option<Expr<'g>> {
        let (query, key) = (args.builder().iota(scores[2]).unsqueeze(&[1]), args.builder().iota(scores[3]));
        let lengths = args.optional(6).map(|lengths| lengths.assume_shape([scores[0]].into()).cast(DType::I64));
        let lengths = lengths.map(|lengths| lengths.unsqueeze(&[1, 2, 3]));
        let place = |shift: i64| match lengths {
            Some(lengths) => query + (lengths + (Dim::from(shift) - scores[2])),
            None if past + shift == 0 => query,
            None => query + (past + shift),
        };
        let [before, after] = self.reach().map(|reach| reach.map(|reach| reach.min(MAX_SIZE)));
        let bounds = [before.map(|n| key.ge(place(-n))), after.map(|n| key.le(place(n))), lengths.map(|n| key.lt(n))];
        bounds.into_iter().flatten().reduce(|a, b| a & b)
    }

    /// What is added to the scores.
    fn bias<'g>(&self, args: Args<'_, 'g>, scores: Expr<'g>, past: Dim) -> Result<Option<Expr<'g>>> {
        let (visible, keys) = (self.visible(args, scores.shape(), past), scores.dim(3));
        let zero = args.builder().scalar(scores.dtype(), 0.0);
        let Some(mask) = args.optional(3) else {
            return Ok(visible.map(|visible| select(visible, zero, f64::NEG_INFINITY)));
        };
        ensure!(mask.rank() <= 4, "the mask {} has more axes than the scores", mask.ty());
        let mask =
            if mask.dtype() == DType::Bool { select(mask, zero, f64::NEG_INFINITY) } else { mask.cast_like(scores) };
        let mask = match mask.shape().last() {
            Some(&given) => mask.pad_axis(mask.rank() - 1, 0, keys - given, f64::NEG_INFINITY),
            None => mask.broadcast_to([keys]),
        };
        Ok(Some(visible.map_or(mask, |visible| select(visible, mask, f64::NEG_INFINITY))))
    }
}

impl Composite for Attention {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (query, builder) = (args.float(0)?, args.builder());
        ensure!(self.reach().iter().flatten().all(|&reach| reach >= 0), "a window must not be negative");
        ensure!([args.float(1)?.rank(), args.float(2)?.rank()] == [query.rank(); 2], "q, k and v must have one rank");
        ensure!(args.optional(4).is_some() == args.optional(5).is_some(), "the past needs both keys and values");
        ensure!(args.optional(4).and(args.optional(6)).is_none(), "lengths cannot be given with a past");
        let q = heads_first(query, self.heads)?.widened();
        let joined = |position: usize| -> Result<_> {
            let fresh = heads_first(args.get(position), self.kv_heads)?;
            let all = args.optional(3 + position).map_or(fresh, |past| concat(&[past, fresh], 2));
            builder.status().map(|()| (all, all.dim(2) - fresh.dim(2)))
        };
        let ((k, past), (v, _)) = (joined(1)?, joined(2)?);
        let (heads, shared) = (q.dim(1), k.dim(1));
        let divides = Guard::Equal(heads / shared * shared, heads);
        builder.require(divides, || format!("{heads} query heads cannot share {shared} key heads"))?;

        // The queries of the heads that share a key head form one matrix, so keys and values are never repeated.
        let per_key_head = |x: Expr<'g>, other: Expr<'g>, inner: usize| {
            let rows = x.reshape([x.dim(0), shared, heads / shared * x.dim(2), x.dim(3)]);
            let product = rows.dot(other.cast_like(q), [&[0, 1], &[0, 1]], [&[3], &[inner]]);
            let product = product.reshape(x.shape().with(3, other.dim(5 - inner)));
            builder.status().map(|()| product)
        };
        let product = per_key_head(scaled(q, self.scale), k, 3)?;
        let capped = if self.softcap > 0.0 { self.softcap * (product / self.softcap).tanh() } else { product };
        let bias = self.bias(args, capped, past)?;
        builder.status()?;
        let with = |bias: Option<Expr<'g>>| bias.map_or(capped, |bias| capped + bias.broadcast_to(capped.shape()));
        let may_be_blind = args.optional(3).is_some() || args.optional(6).is_some() || self.before.is_some();
        let blind = bias.filter(|_| may_be_blind).map(|bias| {
            let last = [bias.rank() - 1];
            bias.eq(f64::NEG_INFINITY).reduce(Reduce::Min, &last).unsqueeze(&last)
        });
        let unless_blind = |x: Expr<'g>| blind.map_or(x, |blind| select(blind, 0.0, x));
        let weights = with(bias.map(unless_blind)).call(Softmax { axis: 3 });
        let y = unless_blind(per_key_head(weights, v, 2)?);
        builder.status()?;

        let mut results =
            values![if query.rank() == 3 { y.move_axis(1, 2).merge_axes(2..4) } else { y }.cast_like(query)];
        results.extend([k, v].into_iter().filter(|_| args.optional(4).is_some()));
        let scores = match self.scores {
            Scores::None => return Ok(results),
            Scores::Product => product,
            Scores::Capped => capped,
            Scores::Masked => bias.map_or(capped, |added| select(added.eq(f64::NEG_INFINITY), added, with(bias))),
            Scores::Softmax => unless_blind(weights),
        };
        results.push(scores.cast_like(query));
        Ok(results)
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = |position| given(args, position);
        let attention = kernel::Attention {
            heads: [self.heads, self.kv_heads],
            scale: self.scale,
            softcap: self.softcap,
            reach: self.reach(),
            scores: self.scores,
            mask: arg(3),
            past: arg(4).zip(arg(5)).map(<[_; 2]>::from),
            lengths: arg(6),
        };
        Some(Ok(attention.run([arg(0)?, arg(1)?, arg(2)?])))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 3, 4], f32[1, 2, 3, 4], f32[1, 2, 3, 4]; causal=true",
            "f32[b, s, 8], f32[b, t, 4], f32[b, t, 2], bool[s, t]; heads=4, kv_heads=2, scores=softmax",
            "f32[1, 1, s, 2], f32[1, 1, s, 2], f32[1, 1, s, 2], f32[s, 2], f32[1, 1, 2, 2], f32[1, 1, 2, 2]; softcap=2",
            "f16[2, 2, 2, 2], f16[2, 1, 4, 2], f16[2, 1, 4, 3], _, _, _, i64[2] in 0..5; before=1, after=1, scale=0.5",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Attention"]
    }
}

impl Composite for RotaryEmbedding {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, positions) = (args.float(0)?, args.optional(3));
        let (heads, head_axis) = if x.rank() == 4 { (x, 1) } else { (split_heads(x, self.heads)?, 2) };
        let (cos, sin) = (args.float(1)?, args.float(2)?.assume_shape(args.get(1).shape()));
        let fits = positions.map_or(cos.rank() == 3, |positions| positions.rank() == 2 && cos.rank() == 2);
        ensure!(
            fits,
            "the tables must be [B, S, pairs], or [P, pairs] with positions[B, S], but they are {}",
            cos.ty()
        );
        let (pairs, wide) = (cos.dim(cos.rank() - 1), heads.widened());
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
        let arg = |position| given(args, position);
        let rotated = kernel::rotary_embedding([arg(0)?, arg(1)?, arg(2)?], arg(3), self.heads, self.interleaved);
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
