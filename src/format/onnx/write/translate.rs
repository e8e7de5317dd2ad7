//! The walk from a fitted graph to ONNX nodes.

use std::cell::RefCell;

use itertools::Itertools;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::checks::Checks;
use super::model::{Kept, Model};
use super::names::needed;
use super::net::{Handle, Net, Producer};
use super::primitives::{BASE_OPSET, HeldValue, Speller, opset_of};
use super::sizes::SizeVectors;
use crate::error::{Result, ensure, error};
use crate::format::onnx::foreign::Foreign;
use crate::format::onnx::is_standard;
use crate::format::onnx::versions::{is_needless, oldest_opset};
use crate::ir::{Call, Graph, Op, Type, Value};
use crate::shape::{Shape, Symbol};
use crate::target::Target;
use crate::target::extremes::extreme;
use crate::tensor::DType;

/// The first opset with bf16.
const BF16_OPSET: i64 = 13;

pub fn translate<'a>(graph: &'a Graph, target: &Target) -> Result<Model<'a>> {
    let kept = kept_ops(graph)?;
    let opset = target.opset.unwrap_or_else(|| opset(graph, &kept));
    if let Some(node) =
        (opset < BF16_OPSET).then(|| graph.all_nodes().find(|node| node.ty.dtype == DType::BF16)).flatten()
    {
        let error = error!("opset {opset} has no bf16").help(format!("raise the target's opset to {BF16_OPSET}"));
        return Err(graph.blame(node.origin, error));
    }
    let net = Net::new(target, opset);
    let sizes = SizeVectors::new(&net, graph);
    let speller = Speller { net: &net, sizes: &sizes };
    let walk = Walk { speller, checks: Checks::new(&net, &sizes), kept: RefCell::default() };

    // All inputs come first, since any node may need their sizes.
    let inputs =
        graph.signature().into_iter().map(|(name, ty)| net.add(Producer::Input(name.into()), ty)).collect_vec();
    inputs.iter().for_each(|&input| sizes.read_from(input));
    let carrier = carrier_of_checks(graph);
    let checked =
        |(&value, &input)| if carrier == Some(value) { walk.checks.attach(input, graph, &inputs) } else { Ok(input) };
    let checked: Vec<_> = graph.inputs().values().zip(&inputs).map(checked).try_collect()?;

    let mut outputs = walk.nodes(graph, &checked)?;
    if let Some(first) = outputs.first_mut() {
        if carrier.is_none() {
            *first = walk.checks.attach(*first, graph, &inputs)?;
        }
        *first = walk.checks.attach_at_end(*first, graph, false)?;
    }
    if !net.has("Identity") {
        give_each_its_own_node(&net, graph, &mut outputs);
    }
    let kept = walk.kept.take();
    let labels = walk.checks.labels.take();
    let model = Model { graph, tensors: net.finish(), outputs, kept, labels, opset };
    check_ops(&model, target).map(|()| model)
}

/// Otherwise an `Identity` would give an output its name.
fn give_each_its_own_node(net: &Net, graph: &Graph, outputs: &mut [Handle]) {
    let mut taken = FxHashSet::default();
    for (output, name) in outputs.iter_mut().zip(graph.outputs().keys()) {
        while !graph.inputs().contains_key(name) && (net.is_given(*output) || !taken.insert(output.id)) {
            *output = net.copy(*output);
        }
    }
}

/// No node of the graph stands for the ops that compute and check sizes, so no route replaces them.
fn check_ops(model: &Model, target: &Target) -> Result<()> {
    if target.ops.is_none() {
        return Ok(());
    }
    let written = model.tensors.keys().zip(needed(model)).filter_map(|(producer, is_needed)| match *producer {
        Producer::Op { op, .. } if is_needed => Some(op),
        _ => None,
    });
    let lacking = written.filter(|op| !target.lists(op)).unique().map(|op| format!("{op:?}")).join(", ");
    if lacking.is_empty() {
        return Ok(());
    }
    Err(error!("the target lacks {lacking}, with which ONNX computes and checks sizes")
        .help("add them to its ops, or fix the dynamic sizes"))
}

pub struct Walk<'n> {
    pub speller: Speller<'n>,
    pub checks: Checks<'n>,
    kept: RefCell<Vec<Kept>>,
}

impl Walk<'_> {
    /// Writes the nodes of a graph or a region on these inputs, and gives its outputs.
    pub fn nodes(&self, graph: &Graph, inputs: &[Handle]) -> Result<Vec<Handle>> {
        let speller @ Speller { net, sizes } = self.speller;
        let mut held: Vec<Handle> = Vec::with_capacity(graph.nodes().len());
        let operand = |held: &[Handle], value: Value| HeldValue {
            held: held[value.index()],
            shape: graph[value].ty.shape,
            splat: graph.splat(value),
        };
        let mut inputs = inputs.iter();
        for (value, node) in graph.iter() {
            net.set_origin(node.origin);
            let args: SmallVec<[HeldValue; 3]> = node.args.iter().map(|&arg| operand(&held, arg)).collect();
            match &node.op {
                Op::Input => held.extend(inputs.next()),
                Op::Weight(weight) => {
                    held.push(
                        net.add(Producer::Initializer(Some(weight.name.clone()), weight.tensor.clone()), node.ty),
                    );
                }
                Op::Prim(prim) => {
                    let faster = extreme(graph, node).and_then(|found| speller.extreme(found, &args, node.ty));
                    held.push(faster.unwrap_or_else(|| speller.primitive(prim, &args, node.ty)));
                }
                Op::Call(call) => held.extend(self.call(call, &args, &graph.result_types(value))?),
                Op::If(choice) => held.extend(self.branch(choice, &args, &graph.result_types(value))?),
                Op::Loop(repeat) => held.extend(self.repeat(repeat, &args, &graph.result_types(value))?),
                Op::Size(symbol) => {
                    sizes.define(symbol, args[0].held);
                    held.push(args[0].held);
                }
                Op::Result(_) => {}
            }
        }
        let output = |&output: &Value| {
            net.set_origin(graph[output].origin);
            speller.whole(operand(&held, output))
        };
        Ok(graph.outputs().values().map(output).collect())
    }

    fn call(&self, call: &Call, args: &[HeldValue], types: &[Type]) -> Result<Vec<Handle>> {
        let Speller { net, sizes } = self.speller;
        let mut kept = decoded(call, args.len())?;
        if is_standard(&kept.node.domain) && net.opset < kept.opset {
            let oldest =
                oldest_opset(&kept.node, kept.opset, args.first().map(|x| Type { shape: x.shape, ..x.held.ty }));
            ensure!(
                oldest <= net.opset,
                "a kept {} needs opset {oldest}, and the target has {}",
                kept.node.op_type,
                net.opset
            );
            kept.node.attribute.retain(|attribute| !is_needless(attribute));
        }
        let inputs = call.spread(args.iter().map(|&arg| self.speller.whole(arg).id));
        let node = net.add(Producer::Kept { index: self.kept.borrow().len(), inputs }, types[0]).id;
        let positions = kept.node.output.iter().positions(|name| !name.is_empty());
        let results =
            positions.zip(types).map(|(index, &ty)| net.add(Producer::Result { node, index }, ty)).collect_vec();
        results.iter().for_each(|&result| sizes.read_from(result));
        self.kept.borrow_mut().push(kept);
        Ok(results)
    }
}

/// The input that the checks of sizes are attached to: one that is used, so that they run first and cost no copy.
/// If there is none, or a kept op gives sizes of its own, they go to an output.
fn carrier_of_checks(graph: &Graph) -> Option<Value> {
    let named = |shape: Shape| shape.dims().iter().flat_map(|size| size.symbols());
    let bound: FxHashSet<_> = graph.signature().into_iter().flat_map(|(_, ty)| named(ty.shape)).collect();
    let mut guarded = graph.entry_guards().flat_map(|(guard, _)| named(guard.sides().into()));
    if guarded.any(|symbol| matches!(symbol, Symbol::Size(_)) && !bound.contains(symbol)) {
        return None;
    }
    graph.nodes().iter().flat_map(|node| &node.args).copied().find(|&arg| matches!(graph[arg].op, Op::Input))
}

fn decoded(call: &Call, operands: usize) -> Result<Kept> {
    let foreign = call.op.downcast::<Foreign>().expect("every composite was given its ONNX op");
    let (node, functions) = foreign.decode()?;
    ensure!(foreign.captures.len() <= operands + call.absent.len(), "it has fewer operands than captures");
    Ok(Kept { node, functions, opset: foreign.version, captures: foreign.captures.clone() })
}

fn kept_ops(graph: &Graph) -> Result<Vec<Kept>> {
    let calls = graph.all_nodes().filter_map(|node| match &node.op {
        Op::Call(call) => Some(decoded(call, node.args.len()).map_err(|error| graph.blame(node.origin, error))),
        _ => None,
    });
    calls.collect()
}

/// The least standard opset that has every node.
fn opset(graph: &Graph, kept: &[Kept]) -> i64 {
    let primitives = graph.all_nodes().filter_map(|node| node.prim()).map(opset_of);
    let called = kept.iter().filter(|kept| is_standard(&kept.node.domain)).map(|kept| kept.opset);
    let imports = kept.iter().flat_map(|kept| &kept.functions).flat_map(|function| &function.opset_import);
    let imported = imports.filter(|import| is_standard(&import.domain)).map(|import| import.version);
    primitives.chain(called).chain(imported).fold(BASE_OPSET, i64::max)
}
