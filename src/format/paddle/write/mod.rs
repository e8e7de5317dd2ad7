//! Writes a graph as a program of elementary ops that `paddle.jit.load` runs.
//!
//! The graph is first fitted to [the Paddle target](crate::target::paddle), so this module only spells nodes.

mod crossing;
mod flow;
mod json;
mod net;
mod primitives;
mod sizes;
mod translate;

use std::path::Path;

use super::weights;
use crate::error::Result;
use crate::format::file::Staged;
use crate::ir::Graph;
use crate::target::paddle::fit_to_paddle;

/// Writes the program, and its `.pdiparams` beside it: both, or neither.
pub fn write(graph: &Graph, path: &Path) -> Result<()> {
    let graph = fit_to_paddle(graph)?;
    let (ops, parameters) = translate::translate(&graph)?;
    let program = Staged::new(path, |out| Ok(out.write_all(json::program(&graph, &ops).as_bytes())?))?;
    let parameters = Staged::part_of(path, &path.with_extension("pdiparams"), |out| weights::write(&parameters, out))?;
    Staged::commit([parameters, program])
}
