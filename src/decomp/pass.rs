//! The lowering pass: every composite that is not kept becomes primitives.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;

use super::composites;
use crate::error::{Result, error};
use crate::ir::{Composite, Graph, Node, Op, Role, Type};
use crate::values;

/// How deep the rules of composites that a back end offers or replaces may call each other.
const MAX_ROUNDS: usize = 32;

/// The composites that a back end has.
pub trait Kernels {
    /// Those that are worth asking for where a rule calls them.
    fn names(&self) -> Vec<String>;

    /// Whether it has the call on operands of these types.
    fn has(&self, op: &dyn Composite, operands: &[Option<Type>]) -> bool;

    /// The composite whose rule it wants in place of this call's own.
    fn replacement(&self, _op: &dyn Composite, _operands: &[Option<Type>]) -> Option<Arc<dyn Composite>> {
        None
    }
}

/// Decides on the composites that a rule calls.
struct InnerCalls {
    keep: Vec<String>,
    offered: Vec<String>,
    /// A rule has called an op that is offered. Whether the back end has that very call is for another round.
    is_unsettled: Cell<bool>,
}

impl InnerCalls {
    /// `refused` is the call that is being decomposed.
    fn keeps(&self, op: &dyn Composite, refused: &dyn Composite) -> bool {
        let is_among = |names: &[String]| names.iter().any(|name| name == op.name());
        let is_offered = is_among(&self.offered) && !std::ptr::addr_eq(op, refused);
        self.is_unsettled.set(self.is_unsettled.get() || is_offered);
        is_offered || is_among(&self.keep)
    }
}

/// Decomposes all composites but those that `keep` names, by their own name or by that of their source op.
pub fn decompose(graph: &Graph, keep: &[String]) -> Result<Graph> {
    decompose_for(graph, keep, None)
}

/// The same, where the calls that a back end has stay too.
pub fn decompose_for(graph: &Graph, keep: &[String], kernels: Option<&dyn Kernels>) -> Result<Graph> {
    let inner = Rc::new(InnerCalls {
        keep: keep.iter().map(|name| resolve(graph, name)).collect::<Result<_>>()?,
        offered: kernels.map(Kernels::names).unwrap_or_default(),
        is_unsettled: Cell::new(false),
    });
    let round = |graph: &Graph| {
        graph.rewrite(|node, args| {
            let builder = args.builder();
            let call = match &node.op {
                Op::Weight(weight) if weight.role != Role::Trainable => {
                    return Ok(Some(values![builder.constant(weight.tensor.clone())]));
                }
                Op::Call(call) => call,
                _ => return Ok(None),
            };
            let types = || args.all().iter().map(|operand| operand.map(|operand| operand.ty())).collect_vec();
            let is_named = names_of(graph, node).iter().any(|own| inner.keep.iter().any(|name| name == own));
            if is_named || kernels.is_some_and(|kernels| kernels.has(&*call.op, &types())) {
                return Ok(None);
            }
            let inner = inner.clone();
            let refused = call.op.clone();
            builder.set_keep(Rc::new(move |op| inner.keeps(op, &*refused)));
            let Some(replacement) = kernels.and_then(|kernels| kernels.replacement(&*call.op, &types())) else {
                return builder.call_shared(call.op.clone(), args.all()).map(Some);
            };
            // The results that it leaves out, such as a norm's statistics, come from our rule.
            let mut results = replacement.decompose(args)?;
            if results.len() < call.results {
                results.extend(call.op.decompose(args)?.into_iter().skip(results.len()));
            }
            Ok(Some(results))
        })
    };
    let mut lowered = round(graph)?;
    for _ in 0..MAX_ROUNDS {
        if !inner.is_unsettled.take() {
            return Ok(lowered);
        }
        lowered = round(&lowered)?;
    }
    Err(error!("the target's rules call each other without end"))
}

/// Whether a graph calls a composite, by our name or that of a source op.
pub fn is_called(graph: &Graph, name: &str) -> bool {
    let ours = super::find_any(name);
    let mut names =
        graph.all_nodes().filter(|node| matches!(node.op, Op::Call(_))).flat_map(|node| names_of(graph, node));
    names.any(|called| called == name || ours.as_ref().is_some_and(|op| op.name() == called))
}

/// A call's own name, and that of the op that it was read from. An unknown op holds the second itself.
fn names_of<'a>(graph: &'a Graph, node: &'a Node) -> [&'a str; 2] {
    let unknown = if let Op::Call(call) = &node.op { call.op.source_op() } else { None };
    let source = unknown.or_else(|| graph.source(node.origin).map(|source| source.op.as_str()));
    [node.op_name(), source.unwrap_or(node.op_name())]
}

/// The name itself if the graph calls it, else our name for it. A misspelt one would keep nothing, silently.
fn resolve(graph: &Graph, name: &str) -> Result<String> {
    let calls = || graph.all_nodes().filter(|node| matches!(node.op, Op::Call(_)));
    let called = || calls().flat_map(|node| names_of(graph, node));
    if called().any(|known| known == name) {
        return Ok(name.into());
    }
    let found = super::find_any(name).ok_or_else(|| {
        if graph.sources().iter().any(|source| source.op == name) {
            return error!("{name:?} is read straight into primitives, so there is no composite to keep")
                .help("do not keep it")
                .command_help("leave it out of --keep");
        }
        let all = composites();
        let called = called().collect::<Vec<_>>();
        let known: indexmap::IndexSet<&str> = all.iter().map(|op| op.name()).chain(called).collect();
        error!("{name:?} cannot be kept: it is not a composite").suggest(name, known)
    })?;
    Ok(found.name().into())
}
