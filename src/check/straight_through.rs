//! The smooth function whose slope a straight-through gradient is, for central differences to measure.
//!
//! It equals the quantised graph at the given inputs. Around them, each rounding keeps the error that it made there.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::decomp::gradient::StopGradient;
use crate::decomp::quantization::round::RoundToGrid;
use crate::error::Result;
use crate::ir::{Builder, Composite, Expr, Graph, Node, Op, Prim, Site, Value, Values, select};
use crate::tensor::DType;
use crate::values;
use crate::vjp::is_data;

/// `None` if the graph rounds nothing to a grid.
pub fn linearised(graph: &Graph) -> Result<Option<Graph>> {
    let graph = graph.rewrite(|node, args| {
        let Op::Call(call) = &node.op else { return Ok(None) };
        args.builder().set_keep(Rc::new(<dyn Composite>::overrides_gradient));
        args.builder().call_shared(call.op.clone(), args.all()).map(Some)
    })?;
    graph.all_nodes().any(|node| rounding(node).is_some()).then(|| with_real_integers(&graph)).transpose()
}

fn rounding(node: &Node) -> Option<&RoundToGrid> {
    if let Op::Call(call) = &node.op { call.op.downcast() } else { None }
}

fn held(x: Expr) -> Expr {
    x.call(StopGradient {})
}

fn with_real_integers(graph: &Graph) -> Result<Graph> {
    let builder = Builder::continuing(graph);
    // For each quantised integer, the float that stands in for it.
    let mut reals: FxHashMap<Value, Expr> = FxHashMap::default();
    let images = builder.replay(graph, &mut |Site { node, .. }, args| {
        let real = |i: usize| reals.get(&args[i].value()).copied().unwrap_or_else(|| args[i].cast(DType::F64));
        if let Some(op) = rounding(node) {
            let zero = if args.len() > 1 { real(1) } else { builder.scalar(DType::F64, 0.0) };
            let rounded = builder.call(op.clone(), &[Some(args[0]), args.get(1).copied()])?[0];
            let grid = held(rounded.cast(DType::F64));
            let sum = real(0) + zero;
            let is_saturated = (held(sum) - grid).abs().gt(0.5);
            reals.insert(rounded.value(), grid + select(is_saturated, 0.0, sum - held(sum)));
            return Ok(Some(values![rounded]));
        }
        let Some(prim) = node.prim().filter(|prim| prim.accepts(DType::F64)) else { return Ok(None) };
        if !(0..args.len()).any(|i| is_data(prim, i) && reals.contains_key(&args[i].value())) {
            return Ok(None);
        }
        let operands: Values = (0..args.len()).map(|i| if is_data(prim, i) { real(i) } else { args[i] }).collect();
        let result = if let Prim::Cast(_) = prim { operands[0] } else { builder.apply(prim.clone(), &operands) };
        if node.ty.dtype.is_integer() {
            let integer = builder.apply(prim.clone(), args);
            reals.insert(integer.value(), result);
            return Ok(Some(values![integer]));
        }
        Ok(node.ty.dtype.is_float().then(|| values![result.cast(node.ty.dtype)]))
    })?;
    builder.finish_like(graph, &images)
}
