//! Attention, recurrent layers and signal processing.

use super::{Node, Rules, one};
use crate::decomp::sequence::attention::{Attention, RotaryEmbedding, Scores, heads_first};
use crate::decomp::sequence::fourier::{Dft, Stft, cosine_window, mel_filters};
use crate::decomp::sequence::linear_attention::LinearAttention;
use crate::decomp::sequence::recurrent::{Direction, GateFunction, Gru, Lstm, Rnn};
use crate::error::{Error, Result, bail, ensure, error};
use crate::ir::Values;
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::DType;

pub const RULES: Rules = &[
    ("Attention", attention),
    ("BlackmanWindow", |n| window(n, &[0.42, -0.5, 0.08])),
    ("DFT", dft),
    ("GRU", gru),
    ("HammingWindow", hamming_window),
    ("HannWindow", |n| window(n, &[0.5, -0.5])),
    ("LSTM", lstm),
    ("LinearAttention", linear_attention),
    ("MelWeightMatrix", mel_weight_matrix),
    ("RNN", |n| n.call(recurrent(n, 1)?)),
    ("RotaryEmbedding", rotary_embedding),
    ("STFT", stft),
];

fn attention<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // The softmax is in f32, or in f64 for f64.
    n.ignore(&["softmax_precision"]);
    let reach = |name| Ok::<_, Error>(n.get::<i64>(name)?.filter(|&size| size != -1));
    let stage = Scores::ALL[1..].get(n.or("qk_matmul_output_mode", 0usize)?);
    let scores =
        if n.wants(3) { *stage.ok_or_else(|| error!("qk_matmul_output_mode must be 0 to 3"))? } else { Scores::None };
    let attention = Attention {
        scale: n.get("scale")?,
        causal: n.flag("is_causal", false)?,
        before: reach("left_window_size")?,
        after: reach("right_window_size")?,
        softcap: n.or("softcap", 0.0)?,
        heads: n.or("q_num_heads", 0)?,
        kv_heads: n.or("kv_num_heads", 0)?,
        scores,
    };
    let (keys, values) = (heads_first(n.input(1)?, attention.kv_heads)?, heads_first(n.input(2)?, attention.kv_heads)?);
    let mut operands = n.inputs();
    // From opset 24, a short mask is padded. Before, it broadcasts.
    if let Some(mask) = n.optional(3).filter(|mask| n.version < 24 && mask.shape().last() == Some(&Dim::ONE)) {
        let past = n.optional(4).and_then(|past| past.shape().get(2).copied()).unwrap_or(Dim::ZERO);
        n.builder.status()?;
        operands[3] = Some(mask.broadcast_to(mask.shape().with(mask.rank() - 1, past + keys.dim(2))));
    }
    let mut results = n.call_on(attention, &operands)?;
    if n.optional(4).is_none() {
        results.insert_from_slice(1, &[keys, values]);
    }
    Ok(results)
}

fn rotary_embedding<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, cos, heads) = (n.x()?, n.input(1)?, n.or("num_heads", 0usize)?);
    let width = |shape: Shape| shape.last().copied().unwrap_or(Dim::ZERO);
    let turned = match n.or("rotary_embedding_dim", 0i64)? {
        0 => width(x.shape()) / if x.rank() == 3 { heads.max(1) } else { 1 },
        part => part.into(),
    };
    let cause = || format!("the tables {} must hold an angle for each pair of {turned} features", cos.ty());
    n.builder.require(Guard::Equal(width(cos.shape()) * 2, turned), cause)?;
    n.call(RotaryEmbedding { heads, interleaved: n.flag("interleaved", false)? })
}

fn linear_attention<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // A hint for kernels that work on several steps at once.
    n.ignore(&["chunk_size"]);
    let rule = n.or("update_rule", String::from("gated_delta"))?;
    let needed = match &rule[..] {
        "linear" => [false, false],
        "gated" => [true, false],
        "delta" => [false, true],
        "gated_delta" => [true, true],
        _ => bail!("the update rule must be linear, gated, delta or gated_delta, but it is {rule:?}"),
    };
    ensure!(
        [4, 5].map(|position| n.optional(position).is_some()) == needed,
        "decay and beta do not match the rule {rule}"
    );
    let (q_heads, k_heads) = (n.required("q_num_heads")?, n.required("kv_num_heads")?);
    let v_heads = n.get("v_num_heads")?.filter(|&heads| heads != 0).unwrap_or(k_heads);
    let scale = n.get("scale")?.filter(|&scale| scale != 0.0);
    n.call(LinearAttention { q_heads, k_heads, v_heads, scale, states: n.wants(2) })
}

/// The attributes that every recurrent layer shares, for one with this many gate functions in a direction.
fn recurrent(n: &Node, functions: usize) -> Result<Rnn> {
    if let Some(hidden) = n.get::<i64>("hidden_size")? {
        let r = n.input(2)?;
        let width = r.shape().last().copied().unwrap_or(Dim::ZERO);
        let cause = || format!("hidden_size is {hidden}, but the recurrent weights are {}", r.ty());
        n.builder.require(Guard::Equal(hidden.into(), width), cause)?;
    }
    let direction = n.or("direction", Direction::Forward)?;
    let named = |name: String| {
        let known = GateFunction::ALL.iter().copied().find(|gate| gate.name().eq_ignore_ascii_case(&name));
        known.map_or_else(|| GateFunction::from_name(&name), Ok)
    };
    let names = n.list("activations")?.into_iter().take(functions << usize::from(direction == Direction::Both));
    let gates: Vec<_> = names.map(named).collect::<Result<_>>()?;
    // Each list has an entry only for the functions that take one.
    let spread = |given: Vec<f64>, which: usize| {
        let mut given = given.into_iter();
        gates.iter().map(|gate| gate.defaults()[which].map_or(0.0, |usual| given.next().unwrap_or(usual))).collect()
    };
    let (alphas, betas) = (spread(n.list("activation_alpha")?, 0), spread(n.list("activation_beta")?, 1));
    Ok(Rnn { direction, batch_first: n.flag("layout", false)?, clip: n.get("clip")?, gates, alphas, betas })
}

fn gru<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let Rnn { direction, batch_first, clip, gates, alphas, betas } = recurrent(n, 2)?;
    n.call(Gru {
        direction,
        batch_first,
        clip,
        gates,
        alphas,
        betas,
        linear_before_reset: n.flag("linear_before_reset", false)?,
    })
}

fn lstm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let Rnn { direction, batch_first, clip, gates, alphas, betas } = recurrent(n, 3)?;
    n.call(Lstm { direction, batch_first, clip, gates, alphas, betas, couple_gates: n.flag("input_forget", false)? })
}

fn dft<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let axis = match n.version {
        ..20 => n.or("axis", 1)?,
        _ if n.optional(2).is_some() => n.known(n.size(2)?, "an axis")?,
        _ => -2,
    };
    let length = n.optional(1).map(|_| n.size(1)).transpose()?;
    n.call_on(
        Dft { axis, length, inverse: n.flag("inverse", false)?, onesided: n.flag("onesided", false)? },
        &[n.optional(0)],
    )
}

fn stft<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, window) = (n.x()?, n.optional(2));
    // PyTorch leaves out the last axis of a real signal.
    let x = if x.rank() == 2 { x.unsqueeze(&[2]) } else { x };
    let whole = window.map_or(x.shape().get(1).copied().unwrap_or(Dim::ZERO), |window| window.shape().numel());
    let length = if n.optional(3).is_some() { n.size(3)? } else { whole };
    n.call_on(Stft { step: n.size(1)?, length, onesided: n.flag("onesided", true)? }, &[Some(x), window])
}

fn output_dtype(n: &Node) -> Result<DType> {
    Ok(n.dtype("output_datatype")?.unwrap_or(DType::F32))
}

fn window<'g>(n: &Node<'_, '_, 'g>, terms: &[f64]) -> Result<Values<'g>> {
    one(cosine_window(n.builder, n.size(0)?, n.flag("periodic", true)?, terms, output_dtype(n)?))
}

fn hamming_window<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [alpha, beta] =
        if n.version < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [n.or("alpha", 0.54)?, n.or("beta", 0.46)?] };
    window(n, &[alpha, -beta])
}

fn mel_weight_matrix<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [rate, low, high] = [n.input(2)?, n.input(3)?, n.input(4)?].map(|number| number.reshape(Shape::scalar()));
    one(mel_filters(n.size(0)?, n.size(1)?, rate, [low, high]).cast(output_dtype(n)?))
}
