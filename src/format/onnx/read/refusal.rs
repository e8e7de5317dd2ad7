//! Everything in a model that we cannot lower, gathered into one error.

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use crate::error::{Error, error};
use crate::format::onnx::is_standard;

/// What would get a refused node through.
pub enum Cure {
    None,
    Keep,
    /// It is not a node of its opset as we know it.
    Convert,
    /// Values for these symbols.
    Sizes(Vec<String>),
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

#[derive(Default)]
pub struct Refusals {
    /// For each op and cause: how many there are, and the name of the first.
    counts: IndexMap<(String, String), (usize, String)>,
    keep: IndexSet<String>,
    symbols: IndexSet<String>,
    incurable: IndexSet<String>,
    needs_converting: bool,
}

impl Refusals {
    pub fn add(&mut self, op: &str, name: &str, cause: &str, cure: Cure) {
        let op = op.escape_debug().to_string();
        self.counts.entry((op.clone(), cause.into())).or_insert_with(|| (0, name.into())).0 += 1;
        match cure {
            Cure::None => _ = self.incurable.insert(op),
            Cure::Keep => _ = self.keep.insert(op),
            Cure::Convert => self.needs_converting = true,
            Cure::Sizes(symbols) => self.symbols.extend(symbols),
        }
    }

    pub fn into_error(self) -> Error {
        let line = |((op, cause), (count, first)): (&(String, String), &(usize, String))| match count {
            1 => format!("\n  1 {op}, {first:?}: {cause}"),
            _ => format!("\n  {count} {op}, the first {first:?}: {cause}"),
        };
        let flags = self.symbols.iter().map(|symbol| format!("--dim {}=N", symbol.escape_debug())).join(" ");
        let symbols = self.symbols.iter().map(|symbol| symbol.escape_debug()).join(" and ");
        let keep = self.keep.iter().join(",");
        let incurable = self.incurable.iter().join(", ");
        let passes = "passes them through to an ONNX export, but nothing can run them here";
        let convert = "export the model again, or change its opset with onnx.version_converter and not by hand";
        // Each piece of advice, for a caller of the library and for a user of the command.
        let advice = [
            (!symbols.is_empty()).then(|| {
                (format!("fix the size of {symbols} when you load the model"), format!("fix the sizes with {flags}"))
            }),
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
        error!("some of it is not supported:{}", self.counts.iter().map(line).format(""))
            .needing(self.symbols.into_iter().collect())
            .help(help.join("\nhelp: "))
            .command_help(command_help.join("\nhelp: "))
    }
}
