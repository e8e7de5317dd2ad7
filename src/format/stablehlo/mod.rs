//! Writes a graph as a StableHLO module in MLIR's text form, with a `@main` that XLA compiles as it is.
//!
//! The graph is first fitted to [the XLA target](crate::target::xla), so this module only spells nodes. `@main` takes
//! the inputs in order and then, if the graph draws random numbers, a `ui64` seed. A kept composite becomes a
//! `stablehlo.composite` that refers to its decomposition.

mod barriers;
mod flow;
mod function;
mod primitives;
mod syntax;
mod translate;

use std::io::Write;

use crate::error::Result;
use crate::ir::Graph;
use crate::target::Target;

/// Writes the module.
pub fn write(graph: &Graph, target: &Target, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "module @unfuse {{")?;
    for (number, decomposition) in translate::function("public @main", graph, target, out)?.iter().enumerate() {
        translate::function(&format!("private @composite_{number}"), decomposition, &Target::default(), out)?;
    }
    Ok(writeln!(out, "}}")?)
}
