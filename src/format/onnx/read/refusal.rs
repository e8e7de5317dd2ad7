//! Everything in a model that we cannot lower, gathered into one error.

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use crate::error::{Error, error};

/// The option that would get a refused node through.
pub enum Cure {
    None,
    Keep,
    /// `--dim` for these symbols.
    Sizes(Vec<String>),
}

#[derive(Default)]
pub struct Refusals {
    /// For each op and cause: how many there are, and the name of the first.
    counts: IndexMap<(String, String), (usize, String)>,
    keep: IndexSet<String>,
    symbols: IndexSet<String>,
    incurable: IndexSet<String>,
}

impl Refusals {
    pub fn add(&mut self, op: &str, name: &str, cause: &str, cure: Cure) {
        let op = op.escape_debug().to_string();
        self.counts.entry((op.clone(), cause.into())).or_insert_with(|| (0, name.into())).0 += 1;
        match cure {
            Cure::None => _ = self.incurable.insert(op),
            Cure::Keep => _ = self.keep.insert(op),
            Cure::Sizes(symbols) => self.symbols.extend(symbols),
        }
    }

    pub fn into_error(self) -> Error {
        let line = |((op, cause), (count, first)): (&(String, String), &(usize, String))| match count {
            1 => format!("\n  1 {op}, {first:?}: {cause}"),
            _ => format!("\n  {count} {op}, the first {first:?}: {cause}"),
        };
        let dims = self.symbols.iter().map(|symbol| format!("--dim {}=N", symbol.escape_debug())).join(" ");
        let (keep, incurable) = (self.keep.iter().join(","), self.incurable.iter().join(", "));
        let advice = [
            (!dims.is_empty()).then(|| format!("fix the sizes with {dims}")),
            (!keep.is_empty())
                .then(|| format!("--keep {keep} passes them through to an ONNX export, but nothing can run them here")),
            (!incurable.is_empty()).then(|| format!("neither --keep nor --dim helps with: {incurable}")),
        ];
        error!("some of it is not supported:{}", self.counts.iter().map(line).format(""))
            .needing(self.symbols.into_iter().collect())
            .help(advice.into_iter().flatten().format("\nhelp: "))
    }
}
