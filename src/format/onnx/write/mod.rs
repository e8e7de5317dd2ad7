//! Writes a graph as ONNX: primitives as a small set of plain ops, and kept composites as their standard op.
//!
//! The graph is first fitted to [the ONNX target](crate::target::onnx), so this module only spells nodes.

mod checks;
mod dialect;
mod encode;
mod flow;
mod function;
mod model;
mod names;
mod net;
mod primitives;
mod save;
mod sizes;
mod translate;

use std::path::Path;

pub use self::function::as_function;
use crate::error::Result;
use crate::ir::Graph;
use crate::target::Target;
use crate::target::onnx::fit_to_onnx;

/// Writes the model, whole or not at all. Above 2 GB the weights go to `<path>.data`.
pub fn write(graph: &Graph, target: &Target, path: &Path) -> Result<()> {
    let target = if target.restricts() { &target.in_onnx_ops() } else { target };
    let graph = fit_to_onnx(&*super::kept::standardize(graph, target.opset)?, target)?;
    save::save(&translate::translate(&graph, target)?, path)
}
