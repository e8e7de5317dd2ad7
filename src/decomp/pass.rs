//! The lowering pass: every composite that is not kept becomes primitives.

use std::rc::Rc;

use crate::error::Result;
use crate::ir::{Builder, Graph, Op, Role};
use crate::values;

/// Decomposes all composites but those that `keep` names, by their own name or by that of their source op.
pub fn decompose(graph: &Graph, keep: &[String]) -> Result<Graph> {
    let builder = Builder::continuing(graph);
    let names = keep.to_vec();
    builder.set_keep(Rc::new(move |op| names.iter().any(|name| name == op.name())));
    let images = builder.replay(graph, &mut |_, node, args| match &node.op {
        Op::Weight(weight) if weight.role != Role::Trainable => {
            Ok(Some(values![builder.constant(weight.tensor.clone())]))
        }
        Op::Call(call) => {
            let source = graph.source(node.origin).map(|source| source.op.as_str());
            let kept = keep.iter().any(|name| name == call.op.name() || Some(name.as_str()) == source);
            (!kept).then(|| builder.call_shared(call.op.clone(), &call.spread(args.iter().copied()))).transpose()
        }
        _ => Ok(None),
    })?;
    builder.finish_like(graph, &images)
}
