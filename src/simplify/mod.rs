//! Clean-up by equality saturation.

use crate::error::Result;
use crate::ir::Graph;

pub fn simplify(graph: &Graph) -> Result<Graph> {
    Ok(graph.clone())
}
