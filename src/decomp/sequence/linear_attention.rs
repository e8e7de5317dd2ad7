//! Attention whose memory is one matrix for each head, updated token by token.

use super::attention::{scaled, split_heads};
use crate::decomp::gradient::StopGradient;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::attention as kernel;
use crate::ir::{Args, Composite, Expr, Repeat, Scan, Type, Values, concat, einsum, select};
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::{composite, values};

/// So many tokens are taken at once, where nothing decays.
const CHUNK: i64 = 64;

composite! {
    /// For each token, `S ← exp(decay) S`, `S ← S + k ⊗ u` and `y = scale q S`, where `u` is `v`, or with `beta` is
    /// `beta (v - k S)`. Operands are `[B, T, heads * width]`.
    /// The results are y, the last state `[B, v_heads, dk, dv]`, and with `states` the state after each token.
    pub struct LinearAttention: "linear_attention"("q", "k", "v", "state?", "decay?", "beta?") {
        q_heads: usize = 1,
        k_heads: usize = 1,
        v_heads: usize = 1,
        scale: Option<f64> = None,
        states: bool = false,
    }
}

/// Repeats each head of `x[B, T, H, D]` until there are this many.
fn repeat_heads(x: Expr, heads: usize) -> Expr {
    let repeats = Dim::from(heads) / x.dim(2);
    x.spread(x.shape().splice(3..3, &[repeats]), &[3]).reshape(x.shape().with(2, heads))
}

/// A state that only adds up needs no loop: `y = q S + tril(q kᵀ) v` in each chunk, where `S` sums the chunks before it.
fn in_chunks<'g>(operands: [Expr<'g>; 3], state: Option<Expr<'g>>, tokens: i64) -> [Expr<'g>; 2] {
    let chunks = (tokens + CHUNK - 1) / CHUNK;
    let [q, k, v] =
        operands.map(|x| x.pad_axis(1, 0, chunks * CHUNK - tokens, 0.0).split_axis(1, &[chunks.into(), CHUNK.into()]));
    let updates = einsum("bcshk,bcshv->bchkv", [k, v]);
    let after = state.map_or(updates, |state| concat(&[state.unsqueeze(&[1]), updates], 1)).scan(Scan::Sum, 1);
    let before = if state.is_some() { after } else { after.pad_axis(1, 1, 0, 0.0) }.narrow(1, 0, chunks);

    let scores = einsum("bcthgk,bcshk->bchgts", [q, k]);
    let position = |axis| q.builder().positions([CHUNK; 2].into(), axis);
    let scores = select(position(1).le(position(0)), scores, 0.0);
    // A masked score of 0 would carry a value that is not finite back to earlier tokens. It makes the later ones NaN.
    let is_finite = v.abs().lt(f64::INFINITY);
    let spoilt = (v.call(StopGradient {}) * 0.0).scan(Scan::Sum, 2).unsqueeze(&[4]);
    let within = einsum("bchgts,bcshv->bcthgv", [scores, select(is_finite, v, 0.0)]) + spoilt;
    let y = if state.is_some() || chunks > 1 { within + einsum("bcthgk,bchkv->bcthgv", [q, before]) } else { within };
    [y.merge_axes(3..6).merge_axes(1..3).narrow(1, 0, tokens), after.at(1, after.dim(1) - 1)]
}

impl LinearAttention {
    /// q as `[B, T, v_heads, queries of each, dk]`, k as `[B, T, v_heads, dk]` and v as `[B, T, v_heads, dv]`.
    fn by_state<'g>(&self, args: Args<'_, 'g>) -> Result<[Expr<'g>; 3]> {
        let Self { q_heads, k_heads, v_heads, .. } = *self;
        let split = |name, heads| split_heads(args.float(name)?.widened(), heads);
        let q = split("q", q_heads)?;
        let k = split("k", k_heads)?;
        let v = split("v", v_heads)?;
        let shared = |few: usize, many: usize| many.is_multiple_of(few);
        let fits = shared(k_heads, v_heads) && (q_heads == k_heads || shared(v_heads, q_heads));
        ensure!(fits, "{q_heads} query, {k_heads} key and {v_heads} value heads cannot be matched");
        let [k, v] =
            [k.assume_shape(q.shape().with(2, k_heads)), v.assume_shape(v.shape().splice(0..2, &q.shape()[..2]))];
        let queries = q_heads.max(v_heads);
        let q = repeat_heads(q, queries).split_axis(2, &[v_heads.into(), (queries / v_heads).into()]);
        let operands = [q, repeat_heads(k, v_heads), v];
        Ok(operands)
    }

    /// The state, the decay as `[B, T, v_heads, dk]` and beta as `[B, T, v_heads, dv]`, each if it is given.
    fn extras<'g>(&self, args: Args<'_, 'g>, k: Expr<'g>, v: Expr<'g>) -> Result<[Option<Expr<'g>>; 3]> {
        let state =
            args.optional("state").map(|state| state.assume_shape([k.dim(0), k.dim(2), k.dim(3), v.dim(3)].into()));
        let decay = args.optional("decay").map(|decay| split_heads(decay.cast_like(k), self.v_heads)).transpose()?;
        let beta = args.optional("beta").map(|beta| beta.cast_like(v).spread(v.shape(), &[3]));
        let extras =
            [state.map(|state| state.cast_like(k)), decay.map(|decay| decay.exp().broadcast_to(k.shape())), beta];
        Ok(extras)
    }
}

impl Composite for LinearAttention {
    fn infer(&self, args: Args) -> Result<Vec<Type>> {
        let [q, k, v] = self.by_state(args)?;
        self.extras(args, k, v)?;
        let states = k.shape().splice(4..4, &[v.dim(3)]);
        let dtype = args.optional("state").unwrap_or(args.get("q")).dtype();
        let y = Type::new(args.get("q").dtype(), [q.dim(0), q.dim(1), q.dim(2) * q.dim(3) * v.dim(3)]);
        Ok([y, Type::new(dtype, states.without(&[1]))]
            .into_iter()
            .chain(self.states.then(|| Type::new(dtype, states)))
            .collect())
    }

    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let types = self.infer(args)?;
        let [q, k, v] = self.by_state(args)?;
        let [state, decay, beta] = self.extras(args, k, v)?;
        let q = scaled(q, self.scale);
        if let (None, None, false, Some(tokens @ CHUNK..)) = (decay, beta, self.states, q.dim(1).known()) {
            let results = in_chunks([q, k, v], state, tokens);
            return Ok(results.into_iter().zip(types).map(|(result, ty)| result.cast(ty.dtype)).collect());
        }
        let start = state.unwrap_or_else(|| args.builder().full(Type { dtype: k.dtype(), ..types[1] }, 0.0));
        let read = |rows: Expr<'g>, state| einsum("bh...k,bhkv->bh...v", [rows, state]);
        let by_token: Values = [q, k, v].into_iter().chain(decay).chain(beta).map(|x| x.move_axis(1, 0)).collect();
        let repeat = Repeat { carried: &[start], sliced: &by_token, ..Repeat::default() };
        let looped = args.builder().repeat(repeat, |step| {
            let [query, key, value] = [0, 1, 2].map(|position| step.slices[position]);
            let decay = decay.map(|_| step.slices[3]);
            let beta = beta.and(step.slices.last().copied());
            let state = decay.map_or(step.carried[0], |decay| step.carried[0] * decay.unsqueeze(&[3]));
            let update = beta.map_or(value, |beta| beta * (value - read(key, state)));
            let state = state + key.unsqueeze(&[3]) * update.unsqueeze(&[2]);
            Ok(values![state, read(query, state).flatten_around(1), state])
        })?;
        let results = [looped[1].move_axis(0, 1), looped[0], looped[2].move_axis(0, 1)];
        Ok(results.into_iter().zip(types).map(|(result, ty)| result.cast(ty.dtype)).collect())
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let heads = [self.q_heads, self.k_heads, self.v_heads];
        let scale = self.scale;
        let attention =
            kernel::LinearAttention { heads, scale, state: arg("state"), decay: arg("decay"), beta: arg("beta") };
        Some(Ok(attention
            .run([arg("q")?, arg("k")?, arg("v")?])
            .into_iter()
            .take(2 + usize::from(self.states))
            .collect()))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 2, 4], f32[1, 2, 2], f32[1, 2, 3]; q_heads=2, states=true",
            "f32[b, t, 2], f32[b, t, 2], f32[b, t, 4], f32[b, 2, 2, 2], f32[b, t, 2] in -1..0, f32[b, t, 1] in 0..1; v_heads=2",
            "f32[1, 66, 2], f32[1, 66, 1], f32[1, 66, 1], f32[1, 1, 1, 1]; q_heads=2",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:LinearAttention"]
    }
}
