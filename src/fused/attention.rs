//! Softmax attention, rotary embeddings and linear attention, each a loop over tokens.

use ndarray::{Array1, Array2, Array4, Array5, ArrayView1, Axis, Ix4, s};

use crate::error::{Result, ensure};
use crate::ir::keywords;
use crate::tensor::{DType, Tensor};

keywords! {
    /// Which stage of the attention scores is an output too.
    pub enum Scores { None = "none", Product = "product", Capped = "capped", Masked = "masked", Softmax = "softmax" }
}

/// `[batch, heads, length, width]`, from that layout or from `[batch, length, heads * width]`.
fn by_head(x: &Tensor, heads: usize) -> Array4<f64> {
    let four = |x: &Tensor| x.to_array::<f64>().into_dimensionality::<Ix4>().expect("the composite checks the rank");
    match *x.shape() {
        [batch, length, hidden] => {
            four(&x.reshape(&[batch, length, heads, hidden / heads])).permuted_axes([0, 2, 1, 3])
        }
        _ => four(x),
    }
}

/// `[batch, heads, length, width]` in the dtype and the layout of `like`.
fn packed_like(y: Array4<f64>, like: &Tensor) -> Tensor {
    let (batch, heads, length, width) = y.dim();
    match like.shape().len() {
        3 => Tensor::from_array(like.dtype(), &y.permuted_axes([0, 2, 1, 3])).reshape(&[batch, length, heads * width]),
        _ => Tensor::from_array(like.dtype(), &y),
    }
}

pub struct Attention<'a> {
    /// Of the queries, then of the keys and values.
    pub heads: [usize; 2],
    pub scale: Option<f64>,
    pub softcap: f64,
    /// How far before and after its own position a query sees.
    pub reach: [Option<i64>; 2],
    pub scores: Scores,
    pub mask: Option<&'a Tensor>,
    pub past: Option<[&'a Tensor; 2]>,
    pub lengths: Option<&'a Tensor>,
    pub sinks: Option<&'a Tensor>,
}

impl Attention<'_> {
    /// What the mask adds to the score at `[batch, head, query, key]`.
    fn bias(&self, at: [usize; 4]) -> f64 {
        let Some(mask) = self.mask else { return 0.0 };
        if mask.shape().last().is_some_and(|&keys| at[3] >= keys) {
            return f64::NEG_INFINITY;
        }
        let index = mask.shape().iter().zip(&at[4 - mask.shape().len()..]).fold(0, |flat, (n, i)| flat * n + i % n);
        let value = mask.get(index).to_f64();
        if mask.dtype() == DType::Bool { value.ln() } else { value }
    }

    /// The output; then the keys and the values with their past, if there is one; then the scores, if asked for.
    pub fn run(&self, [query, key, value]: [&Tensor; 3]) -> Vec<Tensor> {
        let q = by_head(query, self.heads[0]);
        let mut k = by_head(key, self.heads[1]);
        let mut v = by_head(value, self.heads[1]);
        let fresh = k.dim().2;
        if let Some([past_key, past_value]) = self.past {
            let joined = |past, new: &Array4<f64>| ndarray::concatenate![Axis(2), by_head(past, 0), *new];
            (k, v) = (joined(past_key, &k), joined(past_value, &v));
        }
        let (batch, heads, queries, width) = q.dim();
        let (_, kv_heads, keys, _) = k.dim();
        let scale = self.scale.unwrap_or((width as f64).powf(-0.5));
        let mut y = Array4::zeros((batch, heads, queries, v.dim().3));
        let mut scores = Array4::zeros((batch, heads, queries, keys));
        for (b, h, i) in ndarray::indices((batch, heads, queries)) {
            let shared = h / (heads / kv_heads);
            let length = self.lengths.map(|lengths| lengths.get(b).to_f64());
            let position = i as f64 + length.map_or((keys - fresh) as f64, |length| length - queries as f64);
            let visible = |j: f64| {
                let within = |reach: Option<i64>, distance: f64| reach.is_none_or(|reach| distance <= reach as f64);
                within(self.reach[0], position - j)
                    && within(self.reach[1], j - position)
                    && length.is_none_or(|n| j < n)
            };
            let bias = Array1::from_shape_fn(keys, |j| self.bias([b, h, i, j]) + f64::from(visible(j as f64)).ln());
            let product = k.slice(s![b, shared, .., ..]).dot(&q.slice(s![b, h, i, ..])) * scale;
            let capped =
                product.mapv(|s| if self.softcap > 0.0 { self.softcap * (s / self.softcap).tanh() } else { s });
            let masked = &capped + &bias;
            let mut weights = Array1::zeros(keys);
            if bias.iter().any(|&bias| bias != f64::NEG_INFINITY) {
                let sink = self.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.get(h).to_f64());
                let top = masked.fold(sink, |top, &s| top.max(s));
                weights = masked.mapv(|s| (s - top).exp());
                weights /= weights.sum() + (sink - top).exp();
                y.slice_mut(s![b, h, i, ..]).assign(&weights.dot(&v.slice(s![b, shared, .., ..])));
            }
            scores.slice_mut(s![b, h, i, ..]).assign(match self.scores {
                Scores::None | Scores::Product => &product,
                Scores::Capped => &capped,
                Scores::Masked => &masked,
                Scores::Softmax => &weights,
            });
        }
        let mut outputs = vec![packed_like(y, query)];
        if self.past.is_some() {
            outputs.extend([Tensor::from_array(key.dtype(), &k), Tensor::from_array(value.dtype(), &v)]);
        }
        outputs.extend((self.scores != Scores::None).then(|| Tensor::from_array(query.dtype(), &scores)));
        outputs
    }
}

/// Turns pairs of each head's features by the angles of the token's position. The tables' last axis counts the pairs.
pub fn rotary_embedding(
    [x, cos, sin]: [&Tensor; 3],
    positions: Option<&Tensor>,
    heads: usize,
    interleaved: bool,
) -> Result<Tensor> {
    let mut y = by_head(x, heads);
    let (batch, heads, length, _) = y.dim();
    let pairs = cos.shape()[cos.shape().len() - 1];
    let tokens = positions.map_or(cos.shape(), Tensor::shape);
    for (b, h, t, i) in ndarray::indices((batch, heads, length, pairs)) {
        let mut row = b % tokens[0] * tokens[1] + t % tokens[1];
        if let Some(positions) = positions {
            let position = positions.get(row).to_f64();
            let rows = cos.shape()[0];
            ensure!((0.0..rows as f64).contains(&position), "position {position} is out of range for {rows} rows");
            row = position as usize;
        }
        let cos = cos.get(row * pairs + i).to_f64();
        let sin = sin.get(row * pairs + i).to_f64();
        let [re, im] = if interleaved { [2 * i, 2 * i + 1] } else { [i, i + pairs] }.map(|feature| (b, h, t, feature));
        (y[re], y[im]) = (cos * y[re] - sin * y[im], sin * y[re] + cos * y[im]);
    }
    Ok(packed_like(y, x))
}

pub struct LinearAttention<'a> {
    /// Of the queries, the keys and the values.
    pub heads: [usize; 3],
    pub scale: Option<f64>,
    pub state: Option<&'a Tensor>,
    pub decay: Option<&'a Tensor>,
    pub beta: Option<&'a Tensor>,
}

impl LinearAttention<'_> {
    /// The output, the last state, and the state after each token.
    pub fn run(&self, operands: [&Tensor; 3]) -> Vec<Tensor> {
        let [q, k, v] = [0, 1, 2].map(|i| by_head(operands[i], self.heads[i]));
        let (batch, heads, length, dv) = v.dim();
        let dk = k.dim().3;
        let out_heads = heads.max(self.heads[0]);
        let scale = self.scale.unwrap_or((dk as f64).powf(-0.5));
        let decay = self.decay.map(|decay| by_head(decay, heads).mapv(f64::exp));
        let beta = self.beta.map(|beta| by_head(beta, beta.shape()[2]));
        let mut last = self.state.map_or_else(|| Array4::zeros((batch, heads, dk, dv)), |state| by_head(state, 0));
        let mut states = Array5::zeros((batch, length, heads, dk, dv));
        let mut y = Array4::zeros((batch, out_heads, length, dv));
        let outer = |a: ArrayView1<f64>, b: &Array1<f64>| Array2::from_shape_fn((dk, dv), |(i, j)| a[i] * b[j]);
        for (b, h, t) in ndarray::indices((batch, heads, length)) {
            let mut state = last.slice_mut(s![b, h, .., ..]);
            let key = k.slice(s![b, h * self.heads[1] / heads, t, ..]);
            if let Some(decay) = &decay {
                state *= &decay.slice(s![b, h, t, ..]).insert_axis(Axis(1));
            }
            let mut update = v.slice(s![b, h, t, ..]).to_owned();
            if let Some(beta) = &beta {
                update = (update - key.dot(&state)) * beta[(b, h % beta.dim().1, t, 0)];
            }
            state += &outer(key, &update);
            states.slice_mut(s![b, t, h, .., ..]).assign(&state);
            for o in (0..out_heads).filter(|o| o * heads / out_heads == h) {
                let query = q.slice(s![b, o * self.heads[0] / out_heads, t, ..]);
                y.slice_mut(s![b, o, t, ..]).assign(&(query.dot(&state) * scale));
            }
        }
        let dtype = self.state.unwrap_or(operands[0]).dtype();
        vec![packed_like(y, operands[0]), Tensor::from_array(dtype, &last), Tensor::from_array(dtype, &states)]
    }
}
