//! All that keeps a graph from fitting a target, as one error.

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use crate::error::{Result, error};
use crate::ir::{Graph, Origin};

/// The most source nodes that are named for one thing.
const MAX_NAMED: usize = 3;

#[derive(Default)]
pub struct Misfits {
    places: IndexMap<String, IndexSet<Origin>>,
    ops: IndexSet<&'static str>,
    dtypes: IndexSet<&'static str>,
    sizes: IndexSet<String>,
}

impl Misfits {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn add(&mut self, what: String, origin: Origin) {
        self.places.entry(what).or_default().insert(origin);
    }

    /// An op that would help.
    pub fn add_op(&mut self, name: &'static str) {
        self.ops.insert(name);
    }

    /// A dtype that would help.
    pub fn add_dtype(&mut self, name: &'static str) {
        self.dtypes.insert(name);
    }

    /// Sizes that would help if they were fixed.
    pub fn needs_sizes(&mut self, names: Vec<String>) {
        self.sizes.extend(names);
    }

    pub fn into_result(self, graph: &Graph) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let line = |(what, origins): (&String, &IndexSet<Origin>)| {
            let named = |origin: &Origin| {
                Some(format!("{}{}", if origin.backward { "the gradient of " } else { "" }, graph.source(*origin)?))
            };
            let nodes = origins.iter().filter_map(named).collect_vec();
            let shown = nodes.iter().take(MAX_NAMED).join(", ");
            match nodes.len() {
                0 => format!("\n  {what}"),
                1..=MAX_NAMED => format!("\n  {what}, in {shown}"),
                count => format!("\n  {what}, in {shown} and {} more", count - MAX_NAMED),
            }
        };
        let error = error!("the target has no way to compute{}", self.places.iter().map(line).format(""));
        let lists = [("ops", &self.ops), ("dtypes", &self.dtypes)].into_iter().filter(|(_, names)| !names.is_empty());
        let additions = lists
            .map(|(key, names)| format!("{} to its {key}", names.iter().map(|name| format!("{name:?}")).join(", ")));
        Err(match additions.format(", and ").to_string() {
            _ if !self.sizes.is_empty() => error.needing(self.sizes.into_iter().collect()),
            none if none.is_empty() => error.help("see whether its max_rank, opset and static must be as they are"),
            additions => error.help(format_args!("add {additions}")),
        })
    }
}
