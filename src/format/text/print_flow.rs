//! Printing the head of a loop, and the regions of a node.

use std::fmt::{self, Formatter};

use itertools::Itertools;

use super::print::{Headed, Listing};
use crate::ir::{Loop, Value};

impl<'a> Listing<'a> {
    pub(super) fn loop_head(&self, value: Value, repeat: &Loop, f: &mut Formatter) -> fmt::Result {
        let steps = repeat.steps.map(|steps| format!("steps={steps}"));
        let attributes = steps.into_iter().chain(repeat.reverse.then(|| "reverse=true".to_owned()));
        let body = &self.regions(value)[0];
        write!(f, "loop({}) for ({}", attributes.format(", "), body.spelt(repeat.body.input_at(0)))?;
        for (position, &operand) in self.graph[value].args[..repeat.carried + repeat.sliced].iter().enumerate() {
            let input = repeat.body.input_at(1 + position);
            let before = if repeat.conditional && position == 0 { "while " } else { "" };
            let between = if position < repeat.carried { "=" } else { "in" };
            write!(f, ", {before}{}: {} {between} {}", body.spelt(input), repeat.body[input].ty, self.spelt(operand))?;
        }
        write!(f, ")")
    }

    pub(super) fn blocks(
        &self,
        value: Value,
        indent: &str,
        current: &mut Headed<'a>,
        f: &mut Formatter,
    ) -> fmt::Result {
        for (region, before) in self.regions(value).iter().zip(["", " else"]) {
            writeln!(f, "{before} {{")?;
            region.statements(&format!("{indent}  "), current, f)?;
            let outputs = region.graph.outputs().values().map(|&output| region.spelt(output));
            write!(f, "{indent}  return {}\n{indent}}}", outputs.format(", "))?;
        }
        Ok(())
    }
}
