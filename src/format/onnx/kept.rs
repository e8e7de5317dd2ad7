//! Composites that are still whole when a graph is written. Each becomes its standard ONNX op, held as a [`Foreign`]
//! call, so that the writer treats it like an op that we never knew.

use std::borrow::Cow;
use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::foreign::Foreign;
use super::ops;
use super::versions::oldest_opset;
use super::write::as_function;
use crate::decomp::Kernels;
use crate::error::{Result, error};
use crate::format::text::is_function;
use crate::ir::{Args, Attr, Builder, Composite, Graph, Op, Type, Values};
use crate::target::Target;
use crate::target::vocabulary::is_primitive_op;

/// The composites of a target: those that it lists by our name, and the calls that can be written as an ONNX op that it lists.
pub struct KeptBy<'t> {
    target: &'t Target,
    /// The ONNX ops that it lists, but for those of primitives.
    op_types: Vec<&'t str>,
    answers: RefCell<FxHashMap<Signature, Vec<(Attributes, bool)>>>,
}

/// A composite's name, and the types of its operands.
type Signature = (String, Vec<Option<Type>>);
type Attributes = Vec<(&'static str, Attr)>;

impl<'t> KeptBy<'t> {
    pub fn new(target: &'t Target) -> Self {
        let is_fused_op = |name: &&str| name.starts_with(char::is_uppercase) && !is_primitive_op(name);
        let op_types = target.ops.iter().flatten().map(String::as_str).filter(is_fused_op).collect();
        Self { target, op_types, answers: RefCell::default() }
    }

    /// Whether a call has the dtypes and ranks of the target, and is written as one of its ops in its opset.
    fn fits(&self, op: &dyn Composite, types: &[Option<Type>]) -> Option<bool> {
        let builder = Builder::new();
        let stand_in = |(position, ty): (usize, &Option<Type>)| Some(builder.input(position.to_string(), (*ty)?));
        let operands: Vec<_> = types.iter().enumerate().map(stand_in).collect();
        let args = Args::of(op, &builder, &operands);
        let results = op.infer(args).ok()?;
        let is_named = self.target.lists(op.name());
        // With no opset, a target that lists our name need not be one of ONNX. A function can be written in any.
        if is_named && (self.target.opset.is_none() || is_function(op)) {
            return Some(types.iter().flatten().chain(&results).all(|&ty| self.target.has_type(ty)));
        }
        builder.set_keep(Rc::new(|op| op.downcast::<Foreign>().is_some()));
        ops::write(op, args, &results)?.ok()?;
        let graph = builder.graph();
        let (value, node) = graph.iter().find(|(_, node)| matches!(node.op, Op::Call(_)))?;
        let Op::Call(call) = &node.op else { return None };
        let foreign = call.op.downcast::<Foreign>()?;
        let opset = oldest_opset(&foreign.decode().ok()?.0, foreign.version, node.args.first().map(|&x| graph[x].ty));
        let is_listed = is_named || self.op_types.contains(&&foreign.op[..]);
        let mut computed =
            node.args.iter().copied().filter(|&arg| graph[arg].tensor().is_none()).chain(graph.results(value));
        Some(is_listed && self.target.has_opset(opset) && computed.all(|value| self.target.has_type(graph[value].ty)))
    }
}

impl Kernels for KeptBy<'_> {
    fn names(&self) -> Vec<String> {
        if self.target.ops.is_none() {
            return Vec::new();
        }
        let is_listed = |source: &&str| source.strip_prefix("onnx:").is_some_and(|op| self.op_types.contains(&op));
        let all = crate::decomp::composites();
        let listed = all.iter().filter(|op| self.target.lists(op.name()) || op.sources().iter().any(is_listed));
        listed.map(|op| op.name().to_owned()).collect()
    }

    fn has(&self, op: &dyn Composite, operands: &[Option<Type>]) -> bool {
        if self.op_types.is_empty() && !self.target.lists(op.name()) {
            return false;
        }
        let attributes = op.attributes();
        let mut answers = self.answers.borrow_mut();
        let known = answers.entry((op.name().into(), operands.into())).or_default();
        if let Some(&(_, answer)) = known.iter().find(|(seen, _)| *seen == attributes) {
            return answer;
        }
        let answer = self.fits(op, operands).unwrap_or(false);
        known.push((attributes, answer));
        answer
    }
}

/// The graph with every composite as an ONNX op.
pub fn standardize(graph: &Graph, opset: Option<i64>) -> Result<Cow<'_, Graph>> {
    if !graph.all_nodes().any(|node| matches!(node.op, Op::Call(_))) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    builder.set_keep(Rc::new(|op| op.downcast::<Foreign>().is_some()));
    let images = builder.replay(graph, &mut |site, args| match &site.node.op {
        Op::Call(call) if call.op.downcast::<Foreign>().is_none() => {
            let operands = call.spread(args.iter().copied());
            let args = Args::of(&*call.op, &builder, &operands);
            match is_function(&*call.op) {
                true => as_function(&*call.op, args, site.types, opset).map(Some),
                false => standardized(&*call.op, args, site.types).map(Some),
            }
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
