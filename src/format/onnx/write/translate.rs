//! The walk from a fitted graph to ONNX nodes.

use itertools::Itertools;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::checks::Checks;
use super::model::{Kept, Model};
use super::net::{Handle, Net, Producer};
use super::primitives::{BASE_OPSET, HeldValue, Speller, opset_of};
use super::sizes::SizeVectors;
use crate::error::{Result, ensure};
use crate::format::onnx::foreign::Foreign;
use crate::format::onnx::is_standard;
use crate::ir::{Call, Graph, Op, Value};
use crate::shape::{Shape, Symbol};

pub fn translate(graph: &Graph) -> Result<Model<'_>> {
    let kept = kept_ops(graph)?;
    let opset = opset(graph, &kept);
    let net = Net::default();
    let sizes = SizeVectors::new(&net, graph);
    let speller = Speller { net: &net, sizes: &sizes, opset };
    let mut checks = Checks::new(&net, &sizes);

    // All inputs come first, since any node may need their sizes.
    let inputs =
        graph.signature().into_iter().map(|(name, ty)| net.add(Producer::Input(name.into()), ty)).collect_vec();
    inputs.iter().for_each(|&input| sizes.read_from(input));
    let carrier = carrier_of_checks(graph);

    let mut held: Vec<Handle> = Vec::with_capacity(graph.nodes().len());
    let operand = |held: &[Handle], value: Value| HeldValue {
        held: held[value.index()],
        shape: graph[value].ty.shape,
        splat: graph.splat(value),
    };
    let mut next_inputs = inputs.iter().copied();
    let mut next_kept = kept.iter().enumerate();
    for (value, node) in graph.iter() {
        net.set_origin(node.origin);
        let args: SmallVec<[HeldValue; 3]> = node.args.iter().map(|&arg| operand(&held, arg)).collect();
        match &node.op {
            Op::Input => {
                let input = next_inputs.next().expect("an input is in the signature");
                held.push(if carrier == Some(value) { checks.attach(input, graph, &inputs)? } else { input });
            }
            Op::Weight(weight) => {
                held.push(net.add(Producer::Initializer(Some(weight.name.clone()), weight.tensor.clone()), node.ty));
            }
            Op::Prim(prim) => held.push(speller.primitive(prim, &args, node.ty)),
            Op::Call(call) => {
                let (index, kept) = next_kept.next().expect("a call is a kept op");
                let inputs = call.spread(args.iter().map(|&arg| speller.whole(arg).id));
                let node = net.add(Producer::Kept { index, inputs }, node.ty).id;
                let positions = kept.node.output.iter().positions(|name| !name.is_empty());
                for (index, ty) in positions.zip(graph.result_types(value)) {
                    let result = net.add(Producer::Result { node, index }, ty);
                    sizes.read_from(result);
                    held.push(result);
                }
            }
            Op::If(_) | Op::Loop(_) | Op::Size(_) => {
                return Err(crate::error::error!("{} cannot be written yet", node.op_name()));
            }
            Op::Result(_) => {}
        }
    }

    let mut outputs = Vec::new();
    for &output in graph.outputs().values() {
        net.set_origin(graph[output].origin);
        outputs.push(speller.whole(operand(&held, output)));
    }
    if let (None, Some(first)) = (carrier, outputs.first_mut()) {
        *first = checks.attach(*first, graph, &inputs)?;
    }
    let labels = checks.labels;
    Ok(Model { graph, tensors: net.finish(), outputs, kept, labels, opset })
}

/// The input that the checks of sizes are attached to: one that is used, so that they run first and cost no copy.
/// If there is none, or a kept op gives sizes of its own, they go to an output.
fn carrier_of_checks(graph: &Graph) -> Option<Value> {
    let named = |shape: Shape| shape.dims().iter().flat_map(|size| size.symbols());
    let bound: FxHashSet<_> = graph.signature().into_iter().flat_map(|(_, ty)| named(ty.shape)).collect();
    let mut guarded = graph.guards().flat_map(|(guard, _)| named(guard.sides().into()));
    if guarded.any(|symbol| matches!(symbol, Symbol::Size(_)) && !bound.contains(symbol)) {
        return None;
    }
    graph.nodes().iter().flat_map(|node| &node.args).copied().find(|&arg| matches!(graph[arg].op, Op::Input))
}

fn kept_ops(graph: &Graph) -> Result<Vec<Kept>> {
    let decoded = |call: &Call, operands: usize| {
        let foreign = call.op.downcast::<Foreign>().expect("every composite was given its ONNX op");
        let (node, functions) = foreign.decode()?;
        ensure!(foreign.captures.len() <= operands + call.absent.len(), "it has fewer operands than captures");
        Ok(Kept { node, functions, opset: foreign.version, captures: foreign.captures.clone() })
    };
    let calls = graph.nodes().iter().filter_map(|node| match &node.op {
        Op::Call(call) => Some(decoded(call, node.args.len()).map_err(|error| graph.blame(node.origin, error))),
        _ => None,
    });
    calls.collect()
}

/// The least standard opset that has every node.
fn opset(graph: &Graph, kept: &[Kept]) -> i64 {
    let primitives = graph.nodes().iter().filter_map(|node| node.prim()).map(opset_of);
    let called = kept.iter().filter(|kept| is_standard(&kept.node.domain)).map(|kept| kept.opset);
    let imports = kept.iter().flat_map(|kept| &kept.functions).flat_map(|function| &function.opset_import);
    let imported = imports.filter(|import| is_standard(&import.domain)).map(|import| import.version);
    primitives.chain(called).chain(imported).fold(BASE_OPSET, i64::max)
}
