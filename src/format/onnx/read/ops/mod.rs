//! The rule of each ONNX op. A rule only translates names, defaults and opsets: what an op means is in `decomp`.

mod arithmetic;
mod experimental;
mod image;
mod index;
mod layers;
mod quantize;
mod reduce;
mod sequence;
mod shape;
mod source;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::node::Node;
use super::opsets::END_OF_EXPERIMENTS;
use super::refusal::Cure;
use crate::error::{Result, ensure};
use crate::format::onnx::is_standard;
use crate::format::onnx::proto::GraphProto;
use crate::ir::{Expr, Values};
use crate::values;

pub type Rule = for<'g> fn(&Node<'_, '_, 'g>) -> Result<Values<'g>>;

type Rules = &'static [(&'static str, Rule)];

const FAMILIES: [Rules; 9] = [
    arithmetic::RULES,
    image::RULES,
    index::RULES,
    layers::RULES,
    quantize::RULES,
    reduce::RULES,
    sequence::RULES,
    shape::RULES,
    source::RULES,
];

static BY_NAME: LazyLock<FxHashMap<&str, Rule>> = LazyLock::new(|| FAMILIES.into_iter().flatten().copied().collect());

pub fn rule(op: &str, version: i64) -> Option<Rule> {
    let experimental = || experimental::RULES.iter().find(|(name, _)| version < END_OF_EXPERIMENTS && *name == op);
    BY_NAME.get(op).copied().or_else(|| experimental().map(|&(_, rule)| rule))
}

/// The ops of the standard domain that we read, by name.
pub fn supported() -> Vec<&'static str> {
    let experimental = experimental::RULES.iter().map(|&(name, _)| name);
    itertools::sorted(BY_NAME.keys().copied().chain(experimental).chain(["If"])).collect()
}

/// Whether we read an op only where constants or sizes decide it. Elsewhere `--keep` passes it through.
pub fn may_depend_on_data(op: &str) -> bool {
    matches!(op, "If" | "NonZero")
}

/// Why an op has no rule, and what would get it through.
pub fn why_not(domain: &str, op: &str) -> (String, Cure) {
    let (what, cure) = match op {
        _ if !is_standard(domain) => return (format!("an op of the domain {domain:?}"), Cure::Keep),
        "Loop" | "Scan" => ("loops", Cure::Keep),
        "Compress" | "Unique" | "NonMaxSuppression" => ("a result whose size depends on data", Cure::Keep),
        "Optional" => ("optionals", Cure::None),
        "RegexFullMatch" => ("strings", Cure::None),
        _ if op.starts_with("String") => ("strings", Cure::None),
        _ if op.contains("Sequence") => ("sequences", Cure::None),
        _ => ("an op that we do not know", Cure::Keep),
    };
    (what.into(), cure)
}

/// The branch that an `If` takes, which must be known now.
pub fn chosen_branch<'m>(node: &Node<'_, 'm, '_>) -> Result<&'m GraphProto> {
    let condition = node.x()?;
    ensure!(condition.shape().numel() == 1, "the condition must have one element, but it is {}", condition.ty());
    let holds = node.known(condition.sizes().ok_or_else(|| node.unfixed(condition))?[0], "a choice of branch")?;
    let [taken, other] = if holds != 0 { ["then_branch", "else_branch"] } else { ["else_branch", "then_branch"] };
    node.ignore(&[other]);
    node.graph(taken)
}

/// The results of an op that has one.
fn one(result: Expr) -> Result<Values> {
    Ok(values![result])
}
