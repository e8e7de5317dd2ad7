//! What the ONNX and StableHLO writers share: how an exported node shows where it came from.

use std::fmt::{self, Display};

use crate::ir::{Graph, Origin};

/// The name of the source node, and then `/grad` for a node of its gradient. `None` if there is no named source.
pub fn scope(graph: &Graph, origin: Origin) -> Option<impl Display> {
    let source = graph.source(origin).filter(|source| !source.name.is_empty())?;
    Some(fmt::from_fn(move |f| write!(f, "{}{}", source.name, if origin.backward { "/grad" } else { "" })))
}
