//! ONNX Runtime's own ops, each read as a few composites in a row. They mean what its CPU kernels compute.

mod attention;
mod bytes;
mod experts;
mod fusions;
mod grouped_query;
mod norm;
mod weights;

use super::node::Node;
use super::table::Table;
use crate::error::Result;
use crate::format::onnx::is_standard;
use crate::format::onnx::proto::NodeProto;
use crate::ir::{Expr, Values};

pub const FAMILIES: [fn(&mut Table); 7] = [
    attention::declare,
    bytes::declare,
    experts::declare,
    fusions::declare,
    grouped_query::declare,
    norm::declare,
    weights::declare,
];

/// Whether a node is in the domain where ONNX Runtime has its op, if it has one of that name.
pub fn is_in_domain(node: &NodeProto) -> bool {
    if node.op_type == "SimplifiedLayerNormalization" {
        is_standard(&node.domain)
    } else {
        node.domain == "com.microsoft"
    }
}

/// The sum of `x` and those terms that are given, in the shape of `x` and rounded once.
fn plus<'g>(x: Expr<'g>, terms: &[Option<Expr<'g>>]) -> Expr<'g> {
    let add = |sum: Expr<'g>, term: &Expr<'g>| sum.widened() + term.widened().broadcast_to(x.shape());
    terms.iter().flatten().fold(x, add).cast_like(x)
}

/// Runs a rule for `[N, C, ..]` on `x`, which may be `[N, .., C]`.
fn with_channels_first<'g>(
    x: Expr<'g>,
    channels_last: bool,
    rule: impl FnOnce(Expr<'g>) -> Result<Values<'g>>,
) -> Result<Expr<'g>> {
    let channels = if channels_last { x.rank().saturating_sub(1) } else { 1 };
    Ok(rule(x.move_axis(channels, 1))?[0].move_axis(1, channels))
}

/// The attribute `scale` of an attention, where 0 stands for the default.
fn attention_scale(n: &Node) -> Result<Option<f64>> {
    Ok(n.get("scale")?.filter(|&scale| scale != 0.0))
}
