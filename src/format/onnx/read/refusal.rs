//! Everything in a model that we cannot lower, gathered into one error.

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use crate::error::{Error, Needs, error};
use crate::format::onnx::is_standard;

/// What would get a refused node through.
pub enum Cure {
    None,
    Keep,
    /// It is not a node of its opset as we know it.
    Convert,
    Fix(Needs),
}

impl Cure {
    pub fn fixing(needs: &Needs) -> Self {
        if needs.is_empty() { Self::None } else { Self::Fix(needs.clone()) }
    }
}

/// Why an op has no rule, and what would get it through.
pub fn why_not(domain: &str, op: &str) -> (String, Cure) {
    let (what, cure) = match op {
        _ if !is_standard(domain) => return (format!("an op of the domain {domain:?}"), Cure::Keep),
        "RegexFullMatch" => ("strings", Cure::None),
        _ if op.starts_with("String") => ("strings", Cure::None),
        _ => ("an op that we do not know", Cure::Keep),
    };
    (what.into(), cure)
}

#[derive(Default)]
pub struct Refusals {
    /// For each op and cause, the names of its nodes. One of a subgraph may be read several times.
    nodes: IndexMap<(String, String), IndexSet<String>>,
    keep: IndexSet<String>,
    needs: Needs,
    incurable: IndexSet<String>,
    needs_converting: bool,
}

impl Refusals {
    pub fn add(&mut self, op: &str, name: &str, cause: &str, cure: Cure) {
        let op = op.escape_debug().to_string();
        self.nodes.entry((op.clone(), cause.into())).or_default().insert(name.into());
        match cure {
            Cure::None => _ = self.incurable.insert(op),
            Cure::Keep => _ = self.keep.insert(op),
            Cure::Convert => self.needs_converting = true,
            Cure::Fix(needs) => self.suggest(needs),
        }
    }

    /// Says that fixing these may help.
    pub fn suggest(&mut self, needs: Needs) {
        self.needs = std::mem::take(&mut self.needs).and(needs);
    }

    pub fn into_error(self) -> Error {
        let line = |((op, cause), names): (&(String, String), &IndexSet<String>)| match names.len() {
            1 => format!("\n  1 {op}, {:?}: {cause}", names[0]),
            count => format!("\n  {count} {op}, the first {:?}: {cause}", names[0]),
        };
        let keep = self.keep.iter().join(",");
        let incurable = self.incurable.iter().join(", ");
        let passes = "passes them through to an ONNX export, but nothing can run them here";
        let convert = "export the model again, or change its opset with onnx.version_converter and not by hand";
        // Each piece of advice, for a caller of the library and for a user of the command.
        let advice = [
            (!self.needs.is_empty())
                .then(|| (format!("fix {} when you load the model", self.needs.in_words()), self.needs.as_flags())),
            (!keep.is_empty()).then(|| {
                (format!("keeping {keep} when you load the model {passes}"), format!("--keep {keep} {passes}"))
            }),
            self.needs_converting.then(|| (convert.to_owned(), convert.to_owned())),
            (!incurable.is_empty()).then(|| {
                (
                    format!("neither keeping an op nor fixing a size helps with: {incurable}"),
                    format!("neither --keep nor --dim helps with: {incurable}"),
                )
            }),
        ];
        let (help, command_help): (Vec<_>, Vec<_>) = advice.into_iter().flatten().unzip();
        error!("some of it is not supported:{}", self.nodes.iter().map(line).format(""))
            .needing_all(self.needs)
            .help(help.join("\nhelp: "))
            .command_help(command_help.join("\nhelp: "))
    }
}
