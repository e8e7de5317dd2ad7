//! Writes a graph as ONNX: primitives as a small set of plain ops, and kept composites as their standard op.
//!
//! The file runs on ONNX Runtime with our results, for every dtype and dynamic size. Guards are not written.

mod contract;
mod elementwise;
mod encode;
mod movement;
mod names;
mod net;
mod reduce;
mod sizes;
mod translate;

use std::path::Path;

use crate::error::Result;
use crate::format::portable;
use crate::ir::{Builder, Expr, Graph, Prim, Scan, Type};
use crate::shape::Shape;
use crate::tensor::DType;

/// Writes the model, whole or not at all. Above 2 GB the weights go to `<path>.data`.
pub fn write(graph: &Graph, path: &Path) -> Result<()> {
    let graph = super::kept::standardize(graph)?;
    let graph = portable::rewrite(&graph, lacks_an_op, &|builder, prim, args, _| {
        portable::expand(builder, prim, args, || fresh_seed(builder))
    })?;
    translate::translate(&graph)?.save(path)
}

fn lacks_an_op(prim: &Prim, ty: Type) -> bool {
    portable::is_unportable(prim, ty) && !matches!(prim, Prim::Scan { op: Scan::Sum | Scan::Prod, .. })
}

/// 48 bits from the runtime's own generator: the one `random` that is left to write.
fn fresh_seed(builder: &Builder) -> Expr<'_> {
    let draws = builder.apply(Prim::Random { dtype: DType::F32, shape: Shape::from([2]), stream: 0, seed: None }, &[]);
    let halves = (draws * f64::from(1 << 24)).cast(DType::U64);
    halves.at(0, 0) << 24 | halves.at(0, 1)
}
