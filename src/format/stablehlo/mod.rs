//! Writes a graph as a StableHLO module in MLIR's text form, with a `@main` that XLA compiles as it is.
//!
//! Sizes must be fixed. `@main` takes the inputs in order and then, if the graph draws random numbers, a `ui64` seed.
//! A kept composite becomes a `stablehlo.composite` that refers to its decomposition.

mod function;
mod prepare;
mod primitives;
mod sizes;
mod syntax;

use std::io::Write;

use crate::error::Result;
use crate::ir::{Graph, Prim};

/// Writes the module.
pub fn write(graph: &Graph, out: &mut dyn Write) -> Result<()> {
    let graph = sizes::without_symbols(graph)?;
    writeln!(out, "module @unfuse {{")?;
    for (number, decomposition) in function::write("public @main", &graph, out)?.iter().enumerate() {
        function::write(&format!("private @composite_{number}"), decomposition, out)?;
    }
    Ok(writeln!(out, "}}")?)
}

/// Whether `@main` takes a seed.
fn takes_seed(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| matches!(node.prim(), Some(Prim::Random { .. })))
}
