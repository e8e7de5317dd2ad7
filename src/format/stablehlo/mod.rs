//! Writes a graph as a StableHLO module in MLIR's text form, with a `@main` that XLA compiles as it is.
//!
//! Sizes must be fixed. `@main` takes the inputs in order and then, if the graph draws random numbers, a `ui64` seed.
//! A kept composite becomes a `stablehlo.composite` that refers to its decomposition.

mod function;
mod prepare;
mod primitives;
mod syntax;

use std::io::Write;

use itertools::Itertools;

use crate::error::{Result, ensure, error};
use crate::ir::{Graph, Prim};
use crate::shape::Symbol;

/// Writes the module.
pub fn write(graph: &Graph, out: &mut dyn Write) -> Result<()> {
    require_fixed_sizes(graph)?;
    writeln!(out, "module @unfuse {{")?;
    for (number, decomposition) in function::write("public @main", graph, out)?.iter().enumerate() {
        function::write(&format!("private @composite_{number}"), decomposition, out)?;
    }
    Ok(writeln!(out, "}}")?)
}

/// Whether `@main` takes a seed.
pub fn takes_seed(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| matches!(node.prim(), Some(Prim::Random { .. })))
}

fn require_fixed_sizes(graph: &Graph) -> Result<()> {
    let symbols = graph.signature().into_iter().flat_map(|(_, ty)| ty.shape.dims()).flat_map(|dim| dim.symbols());
    let names = symbols.map(|symbol| Symbol::name(symbol).to_owned()).unique().collect_vec();
    if !names.is_empty() {
        let listed = names.iter().map(|name| format!("{name:?}")).join(", ");
        return Err(error!("StableHLO needs fixed sizes, but these are dynamic: {listed}").needing(names));
    }
    for node in graph.nodes() {
        let fixed = || {
            let is_static = node.ty.shape.is_static() && node.prim().is_none_or(Prim::is_static);
            ensure!(is_static, "StableHLO needs fixed sizes, but here one is read from an input's elements");
            Ok(())
        };
        fixed().map_err(|error: crate::Error| {
            graph.blame(node.origin, error.help("make that input a constant, or write ONNX"))
        })?;
    }
    Ok(())
}
