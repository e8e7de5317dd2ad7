//! The ops that hold a subgraph: If, Loop, Scan and SequenceMap.

use itertools::{Itertools, izip};

use super::scope::{Frame, Scope};
use super::walk::Reader;
use crate::error::{Result, ensure};
use crate::format::flow::{self, Looping, Sequence, Slot, Slots};
use crate::format::onnx::is_standard;
use crate::format::onnx::ops::Node;
use crate::format::onnx::proto::GraphProto;
use crate::format::onnx::subgraphs::reads;
use crate::ir::{Expr, Values};
use crate::shape::{Dim, Guard, resolve_axis};
use crate::tensor::DType;

/// A node that holds a subgraph, where it stands.
pub struct Holder<'a, 'm, 'g> {
    pub reader: &'a mut Reader<'m, 'g>,
    pub node: &'a Node<'a, 'm, 'g>,
    /// The node's own inputs.
    pub inputs: &'a [Slot<'g>],
    pub scope: &'a Scope<'a, 'm, 'g>,
    pub frame: &'a Frame<'m>,
}

pub type ControlRule = for<'g> fn(&mut Holder<'_, '_, 'g>) -> Result<Slots<'g>>;

pub const RULES: [(&str, ControlRule); 4] =
    [("If", read_if), ("Loop", read_loop), ("Scan", read_scan), ("SequenceMap", read_sequence_map)];

impl<'m, 'g> Holder<'_, 'm, 'g> {
    pub fn read(&mut self, graph: &'m GraphProto, inputs: Slots<'g>) -> Result<Slots<'g>> {
        let declared = graph.given_inputs();
        ensure!(declared.len() == inputs.len(), "its subgraph takes {} inputs for {}", declared.len(), inputs.len());
        let mut scope = Scope::within(self.scope);
        declared.into_iter().zip(inputs).try_for_each(|(input, slot)| scope.define(&input.name, slot))?;
        let origin = self.node.builder.origin();
        let outputs = self.reader.graph(graph, scope, &self.frame.deeper());
        self.node.builder.set_origin(origin);
        outputs
    }
}

fn read_if<'g>(holder: &mut Holder<'_, '_, 'g>) -> Result<Slots<'g>> {
    let node = holder.node;
    let branches = ["else_branch", "then_branch"];
    node.ignore(&branches);
    let condition = node.x()?;
    let earlier = holder.reader.refusals.count();
    let results =
        flow::branch(condition, |taken| holder.read(node.graph(branches[usize::from(taken)])?, Slots::new()))?;
    if results.iter().any(Slot::is_refused) {
        // What is refused may be in the branch that is not taken.
        holder.reader.refusals.avoid_by(&condition.needs().unwrap_or_default(), earlier);
    }
    Ok(results)
}

/// The body's condition counts even if the node has none, as in ONNX Runtime.
fn read_loop<'g>(holder: &mut Holder<'_, '_, 'g>) -> Result<Slots<'g>> {
    let Holder { node, inputs, .. } = *holder;
    let builder = node.builder;
    let body = node.graph("body")?;
    let steps = node.optional(0).map(|_| node.size(0)).transpose()?.map(|steps| steps.maximum(0));
    let yes = Slot::Value(builder.scalar(DType::Bool, true));
    let first = node.optional(1).map_or(yes.clone(), flow::loop_condition);
    let carried: Slots = [first].into_iter().chain(inputs.iter().skip(2).cloned()).collect();
    let only_appended = (1..carried.len()).filter(|&at| is_only_appended(body, at)).collect_vec();
    let looping =
        Looping { steps, conditional: true, carried: &carried, only_appended: &only_appended, ..Looping::default() };
    let mut results = flow::repeat(builder, looping, &mut |index, mut carried, _| {
        // A step runs only while the condition holds.
        carried[0] = yes.clone();
        carried.insert(0, Slot::Value(index));
        let mut outputs = holder.read(body, carried)?;
        if let Some(Slot::Value(condition)) = outputs.first() {
            outputs[0] = flow::loop_condition(*condition);
        }
        Ok(outputs)
    })?;
    results.remove(0);
    Ok(results)
}

/// Whether nothing reads a body's carried sequence but a chain of appends, which ends as its next value.
fn is_only_appended(body: &GraphProto, position: usize) -> bool {
    let (Some(input), Some(output)) = (body.input.get(1 + position), body.output.get(position)) else { return false };
    let mut name = &input.name[..];
    for node in &body.node {
        let readings = reads(node).filter(|&read| read == name).count();
        if readings == 0 {
            continue;
        }
        let has_position = node.input.get(2).is_some_and(|position| !position.is_empty());
        let appends = matches!(&node.op_type[..], "SequenceInsert" | "Identity") && is_standard(&node.domain);
        let is_read_elsewhere = body.node.iter().flat_map(reads).filter(|&read| read == name).count() > 1;
        match node.output.first() {
            Some(next) if appends && !has_position && !is_read_elsewhere && name != output.name => name = next,
            _ => return false,
        }
    }
    name == output.name && body.output.iter().filter(|output| output.name == name).count() == 1
}

fn read_scan<'g>(holder: &mut Holder<'_, '_, 'g>) -> Result<Slots<'g>> {
    let node = holder.node;
    let is_batched = node.version < 9;
    let inputs: Values = holder.inputs.iter().skip(is_batched.into()).map(Slot::tensor).try_collect()?;
    let scanned: usize = node.required("num_scan_inputs")?;
    ensure!((1..=inputs.len()).contains(&scanned), "it cannot scan {scanned} of its {} inputs", inputs.len());
    let states = inputs.len() - scanned;
    if !is_batched {
        return scan(holder, &inputs, states, "scan_input_directions");
    }
    // Each item of the batch is scanned by itself, up to its own length, and its outputs are padded with zeros.
    let lengths = node.optional(0);
    let sliced: Values = inputs.iter().copied().chain(lengths).collect();
    flow::repeat(node.builder, Looping { sliced: &sliced, ..Looping::default() }, &mut |_, _, item| {
        let whole = item[states].dim(0);
        let length = item.get(inputs.len()).map_or(whole, |length| length.to_size("length"));
        let cut = |(at, x): (usize, &Expr<'g>)| if at < states { *x } else { x.narrow(0, 0, length) };
        let item: Values = item[..inputs.len()].iter().enumerate().map(cut).collect();
        let mut results = scan(holder, &item, states, "directions")?;
        change_tensors(&mut results[states..], |_, stack| Ok(stack.pad_axis(0, 0, whole - length, 0)))?;
        Ok(results)
    })
}

fn scan<'g>(
    holder: &mut Holder<'_, '_, 'g>,
    inputs: &[Expr<'g>],
    states: usize,
    directions: &str,
) -> Result<Slots<'g>> {
    let node = holder.node;
    let body = node.graph("body")?;
    let listed = |name: &str, count: usize| -> Result<Vec<i64>> {
        let list = node.or(name, vec![0; count])?;
        ensure!(list.len() == count, "{name} must have {count} entries");
        Ok(list)
    };
    let directed = |x: Expr<'g>, direction: i64| if direction == 0 { x } else { x.reverse(&[0]) };
    let scanned = &inputs[states..];
    let axes = listed("scan_input_axes", scanned.len())?;
    let mut sliced = Values::new();
    for (x, axis, direction) in izip!(scanned, axes, listed(directions, scanned.len())?) {
        sliced.push(directed(x.move_axis(resolve_axis(axis, x.rank())?, 0), direction));
    }
    let carried: Slots = inputs[..states].iter().copied().map(Slot::Value).collect();
    let looping = Looping { carried: &carried, sliced: &sliced, ..Looping::default() };
    let mut results = flow::repeat(node.builder, looping, &mut |_, mut carried, slices| {
        carried.extend(slices.iter().copied().map(Slot::Value));
        holder.read(body, carried)
    })?;
    let axes = listed("scan_output_axes", results.len() - states)?;
    let directions = listed("scan_output_directions", axes.len())?;
    change_tensors(&mut results[states..], |at, stack| {
        Ok(directed(stack, directions[at]).move_axis(0, resolve_axis(axes[at], stack.rank())?))
    })?;
    Ok(results)
}

fn change_tensors<'g>(slots: &mut [Slot<'g>], change: impl Fn(usize, Expr<'g>) -> Result<Expr<'g>>) -> Result<()> {
    for (at, slot) in slots.iter_mut().enumerate() {
        if let Slot::Value(tensor) = slot {
            *tensor = change(at, *tensor)?;
        }
    }
    Ok(())
}

fn read_sequence_map<'g>(holder: &mut Holder<'_, '_, 'g>) -> Result<Slots<'g>> {
    let Holder { node, inputs, .. } = *holder;
    let builder = node.builder;
    let body = node.graph("body")?;
    let first = inputs.first().unwrap_or(&Slot::Absent).sequence()?;
    let count = first.count();
    for other in inputs.iter().filter_map(|input| input.sequence().ok()) {
        let cause = || format!("its sequences must be equally long, but have {count} and {} items", other.count());
        builder.require(Guard::Equal(count, other.count()), cause)?;
    }
    let mut step = |index: Expr<'g>, mapped: Slots<'g>, _: &[Expr<'g>]| {
        let item = |input: &Slot<'g>| input.sequence().map_or(Ok(input.clone()), |all| all.at(index).map(Slot::Value));
        let outputs = holder.read(body, inputs.iter().map(item).try_collect()?)?;
        let append = |(mapped, output): (&Slot<'g>, Slot<'g>)| match mapped.is_refused() || output.is_refused() {
            true => Ok(Slot::Refused),
            false => mapped.sequence()?.insert(output.tensor()?, None).map(Slot::from),
        };
        mapped.iter().zip(outputs).map(append).collect::<Result<Slots>>()
    };
    let empty: Slots = body.output.iter().map(|_| Sequence::EMPTY.into()).collect();
    if let (Sequence::List(_), Dim::Known(count)) = (first, count) {
        return (0..count).try_fold(empty, |mapped, index| step(builder.size(index), mapped, &[]));
    }
    let only_appended = (0..empty.len()).collect_vec();
    let looping = Looping { steps: Some(count), carried: &empty, only_appended: &only_appended, ..Looping::default() };
    flow::repeat(builder, looping, &mut step)
}
