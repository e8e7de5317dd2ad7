//! What the writers share: how an exported node shows where it came from.

use crate::ir::{Graph, Origin};

/// The name of the source node, and then `/grad` for a node of its gradient. `None` if there is no named source.
pub fn scope(graph: &Graph, origin: Origin) -> Option<[&str; 2]> {
    let source = graph.source(origin).filter(|source| !source.name.is_empty())?;
    Some([&source.name, if origin.backward { "/grad" } else { "" }])
}
