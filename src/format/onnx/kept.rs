//! Composites that are still whole when a graph is written. Each becomes its standard ONNX op, held as a [`Foreign`]
//! call, so that the writer treats it like an op that we never knew.

use std::borrow::Cow;
use std::rc::Rc;

use super::foreign::Foreign;
use super::ops;
use crate::error::{Result, error};
use crate::ir::{Args, Builder, Composite, Graph, Op, Type, Values};

/// The graph with every composite as an ONNX op.
pub fn standardize(graph: &Graph) -> Result<Cow<'_, Graph>> {
    if !graph.all_nodes().any(|node| matches!(node.op, Op::Call(_))) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    builder.set_keep(Rc::new(|op| op.downcast::<Foreign>().is_some()));
    let images = builder.replay(graph, &mut |site, args| match &site.node.op {
        Op::Call(call) if call.op.downcast::<Foreign>().is_none() => {
            let operands = call.spread(args.iter().copied());
            standardized(&*call.op, Args::of(&*call.op, &builder, &operands), site.types).map(Some)
        }
        _ => Ok(None),
    })?;
    builder.finish_like(graph, &images).map(Cow::Owned)
}

fn standardized<'g>(op: &dyn Composite, args: Args<'_, 'g>, types: &[Type]) -> Result<Values<'g>> {
    let mut results = ops::write(op, args, types).unwrap_or_else(|| {
        Err(error!("ONNX has no standard op for this {}", op.name())
            .help("lower it, or write .uf")
            .command_help("leave it out of --keep, or write .uf"))
    })?;
    // The results that the standard op lacks, such as the statistics that a gradient reads, are primitives.
    if results.len() < types.len() {
        results.extend(op.decompose(args)?.into_iter().skip(results.len()));
    }
    Ok(results.into_iter().zip(types).map(|(result, ty)| result.reshape(ty.shape).cast(ty.dtype)).collect())
}
