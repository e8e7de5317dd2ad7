//! Each ONNX op, in and out: the rule that reads it, and beside that how a kept composite is written as it.
//!
//! A mapping only translates names, defaults and opsets. What an op means is in `decomp`. Where only the attributes'
//! names and spelling differ, one entry of `attributes!` serves both ways.

#[macro_use]
mod attributes;
mod node;
mod standard;
mod table;

mod activation;
mod arithmetic;
mod attention;
mod experimental;
mod image;
mod index;
mod loss;
mod norm;
mod product;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod shape;
mod signal;
mod source;
mod window;

use std::sync::OnceLock;

pub use node::{Attributes, Node};
use standard::Written;
pub use table::Rule;
use table::Table;

use super::proto::GraphProto;
use crate::error::{Result, ensure};
use crate::ir::{Args, Composite, Type};
use crate::process::fork;

fn table() -> &'static Table {
    static TABLE: OnceLock<Table> = OnceLock::new();
    fork::get_or_init(&TABLE, || {
        Table::of(&[
            activation::declare,
            arithmetic::declare,
            attention::declare,
            experimental::declare,
            image::declare,
            index::declare,
            loss::declare,
            norm::declare,
            product::declare,
            quantize::declare,
            random::declare,
            recurrent::declare,
            reduce::declare,
            shape::declare,
            signal::declare,
            source::declare,
            window::declare,
        ])
    })
}

/// The rule that reads an op of the standard domain in this opset.
pub fn rule(op: &str, version: i64) -> Option<Rule> {
    table().rule(op, version)
}

/// A call of a composite as a standard op, if there is one.
pub fn write<'g>(op: &dyn Composite, args: Args<'_, 'g>, types: &[Type]) -> Written<'g> {
    table().write(op, args, types)
}

/// The ops of the standard domain that we read, by name.
pub fn supported() -> Vec<&'static str> {
    itertools::sorted(table().names().chain(["If"])).collect()
}

/// Whether we read an op only where constants or sizes decide it. Elsewhere it can only be kept.
pub fn may_depend_on_data(op: &str) -> bool {
    matches!(op, "If" | "NonZero")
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
