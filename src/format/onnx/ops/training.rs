//! The optimisers of the domain `ai.onnx.preview.training`. One node updates any number of tensors.

use super::attributes::{Required, Spelt, Words};
use super::node::Node;
use super::table::Rule;
use crate::decomp::gradient::optimizer::{Adagrad, Adam, Momentum};
use crate::error::{Result, ensure};
use crate::ir::{Composite, Values};

pub const DOMAIN: &str = "ai.onnx.preview.training";

pub const RULES: [(&str, Rule); 3] =
    [("Adagrad", update::<Adagrad>), ("Adam", update::<Adam>), ("Momentum", update::<Momentum>)];

const MODE: Words<bool> = Words(&[("standard", false), ("nesterov", true)]);

attributes! {
    Adagrad { decay: "decay_factor", epsilon: "epsilon", weight_decay: "norm_coefficient" }
    Adam {
        alpha: "alpha",
        beta: "beta",
        epsilon: "epsilon",
        weight_decay: "norm_coefficient",
        shrink: "norm_coefficient_post",
    }
    Momentum {
        alpha: "alpha" as Required,
        beta: "beta" as Required,
        weight_decay: "norm_coefficient" as Required,
        nesterov: "mode" as MODE,
    }
}

/// After the rate and the step come all the tensors, then all their gradients, and so on. The results are in that order too.
fn update<'g, Op: Spelt + Composite + Clone>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let op = Op::read(n)?;
    let inputs = n.all()?;
    let kinds = op.operands().len() - 2;
    let count = inputs.len().saturating_sub(2) / kinds;
    ensure!(
        count > 0 && inputs.len() == 2 + count * kinds,
        "it needs a rate, a step and {kinds} inputs for each tensor"
    );
    let mut updates = Vec::new();
    for tensor in 0..count {
        let own = inputs[2 + tensor..].iter().step_by(count);
        updates.push(n.call_on(op.clone(), &inputs[..2].iter().chain(own).copied().map(Some).collect::<Vec<_>>())?);
    }
    Ok((0..kinds - 1).flat_map(|kind| updates.iter().map(move |results| results[kind])).collect())
}
