//! The mixture of experts: a softmax, its top `k`, and two grouped products with an activation between them.

use crate::decomp::activation::{Clip, GeGlu, Gelu, Relu, Silu, SwiGlu};
use crate::decomp::linalg::matmul::GroupedMatMul;
use crate::decomp::reduction::order::TopK;
use crate::decomp::reduction::softmax::Softmax;
use crate::error::{Result, bail, ensure};
use crate::format::onnx::ops::node::{Node, one};
use crate::format::onnx::ops::table::Table;
use crate::ir::{Expr, Values, einsum};
use crate::shape::Dim;

pub fn declare(ops: &mut Table) {
    ops.op("MoE", mixture);
}

/// Each token's `k` experts, and their shares. Of two that tie, the later is taken.
fn route<'g>(n: &Node<'_, '_, 'g>) -> Result<[Expr<'g>; 2]> {
    if n.flag("use_sparse_mixer", false)? {
        return Err(n.refuse("use_sparse_mixer"));
    }
    let logits = n.input(1)?.widened();
    ensure!(logits.rank() == 2, "the router's logits must be [tokens, experts], but they are {}", logits.ty());
    let shares = logits.call(Softmax { axis: 1 }).reverse(&[1]);
    let top = n.call_on(TopK { k: n.or("k", Dim::ONE)?, ..TopK::default() }, &[Some(shares)])?;
    let is_normalised = n.flag("normalize_routing_weights", false)?;
    let shares = if is_normalised { top[0] / top[0].sum(&[1]).unsqueeze(&[1]) } else { top[0] };
    Ok([-top[1] + (logits.dim(1) - 1), shares])
}

/// The chosen experts' products with the weights at this position, and the bias after them.
///
/// Older files state the last two sizes of the weights the other way round, for the same elements.
fn project<'g>(n: &Node<'_, '_, 'g>, x: Expr<'g>, chosen: Expr<'g>, position: usize) -> Result<Expr<'g>> {
    let weights = n.input(position)?;
    let weights = weights.reshape([n.input(1)?.dim(1), weights.dim(1) * weights.dim(2) / x.dim(1), x.dim(1)]);
    Ok(x.call_with(GroupedMatMul { transpose: true }, &[Some(weights), Some(chosen), n.optional(position + 1)]))
}

/// The gate and what it gates, from a first product that may hold both.
fn gate_and_up<'g>(n: &Node<'_, '_, 'g>, first: Expr<'g>, third: Option<Expr<'g>>) -> Result<[Expr<'g>; 2]> {
    let half = first.dim(2) / 2;
    Ok(match (n.or("swiglu_fusion", 0)?, third) {
        (0i64, Some(third)) => [first, third],
        (1, None) => [0, 1].map(|part| first.split_axis(2, &[half, 2.into()]).at(3, part)),
        (2, None) => [0, 1].map(|part| first.split_axis(2, &[2.into(), half]).at(2, part)),
        _ => bail!("a gated activation needs either third weights, or a swiglu_fusion of 1 or 2"),
    })
}

fn swiglu<'g>(n: &Node<'_, '_, 'g>, [gate, up]: [Expr<'g>; 2]) -> Result<Expr<'g>> {
    let alpha = n.or("activation_alpha", 1.0)?;
    let limit: Option<f64> = n.get("swiglu_limit")?;
    let bound = |sign: f64| limit.map(|limit| n.builder.scalar(gate.dtype(), sign * limit));
    let clipped = |x: Expr<'g>, low| limit.map_or(x, |_| x.call_with(Clip::default(), &[low, bound(1.0)]));
    let up = clipped(up, bound(-1.0)) + n.or("activation_beta", 0.0)?;
    Ok(match n.flag("swiglu_limit_after_activation", false)? {
        true => clipped(gate.call(Silu { alpha }), None) * up,
        false => clipped(gate, None).call_with(SwiGlu { alpha }, &[Some(up)]),
    })
}

fn activate<'g>(n: &Node<'_, '_, 'g>, first: Expr<'g>, third: Option<Expr<'g>>) -> Result<Expr<'g>> {
    // The gated activations alone read them.
    n.ignore(&["activation_alpha", "activation_beta", "swiglu_fusion", "swiglu_limit"]);
    n.ignore(&["swiglu_limit_after_activation"]);
    let activated = match &n.or("activation_type", String::from("relu"))?[..] {
        "swiglu" => return swiglu(n, gate_and_up(n, first, third)?),
        "geglu" => {
            return gate_and_up(n, first, third).map(|[gate, up]| gate.call_with(GeGlu { tanh: true }, &[Some(up)]));
        }
        "gelu" => first.call(Gelu { tanh: true }),
        "identity" => first,
        "relu" => first.call(Relu {}),
        "relu2" => first.call(Relu {}).square(),
        "silu" => first.call(Silu::default()),
        other => return Err(n.refuse(format_args!("the activation {other:?}"))),
    };
    Ok(third.map_or(activated, |third| activated * third))
}

fn mixture<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let [chosen, shares] = route(n)?;
    let tokens = x.flatten_around(x.rank().saturating_sub(1));
    let third = n.optional(6).map(|_| project(n, tokens, chosen, 6)).transpose()?;
    let hidden = activate(n, project(n, tokens, chosen, 2)?, third)?;
    let answers = project(n, hidden.merge_axes(0..2), chosen.flatten().unsqueeze(&[1]), 4)?;
    let answers = answers.reshape([chosen.dim(0), chosen.dim(1), tokens.dim(1)]);
    // t is a token, e one of its experts and h a feature.
    one(einsum("te,teh->th", [shares, answers.cast_like(shares)]).reshape(x.shape()).cast_like(x))
}
