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
mod microsoft;
mod narrow;
mod norm;
mod product;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod selection;
mod sequence;
mod shape;
mod signal;
mod source;
pub mod training;
mod window;

use std::sync::OnceLock;

pub use narrow::admit_narrow;
pub use node::{Attributes, Node};
pub use sequence::SlotRule;
use standard::Written;
pub use standard::attribute;
pub use table::Rule;
use table::Table;

use super::proto::NodeProto;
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
            selection::declare,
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

fn runtime_table() -> &'static Table {
    static TABLE: OnceLock<Table> = OnceLock::new();
    fork::get_or_init(&TABLE, || Table::of(&microsoft::FAMILIES))
}

/// The rule that reads a node, if its op is one of ONNX Runtime's own.
pub fn runtime_rule(node: &NodeProto) -> Option<Rule> {
    microsoft::is_in_domain(node).then(|| runtime_table().rule(&node.op_type, 1))?
}

/// ONNX Runtime's own ops that have a rule.
pub fn runtime_names() -> impl Iterator<Item = &'static str> {
    runtime_table().names()
}

/// A call of a composite as a standard op, if there is one.
pub fn write<'g>(op: &dyn Composite, args: Args<'_, 'g>, types: &[Type]) -> Written<'g> {
    table().write(op, args, types)
}

/// The rule for an op of the standard domain that may take or give a sequence or an optional.
pub fn slot_rule(op: &str) -> Option<SlotRule> {
    sequence::RULES.iter().find(|(name, _)| *name == op).map(|&(_, rule)| rule)
}

/// The ops that have a rule of either kind.
pub fn names() -> impl Iterator<Item = &'static str> {
    table().names().chain(sequence::RULES.map(|(name, _)| name))
}
