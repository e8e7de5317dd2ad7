//! The reverse pass. It runs before lowering, so that a composite's own gradient can keep the graph small.
//!
//! Calls stay whole in the forward pass, and the backward pass is primitives. A cotangent of zero is never built.

mod rules;
mod selection;

use std::rc::Rc;

use rustc_hash::FxHashMap;

pub use selection::{GradOptions, Selection};

use crate::decomp::gradient::StopGradient;
use crate::error::{Result, error};
use crate::ir::{
    Args, Builder, Call, Expr, Graph, Node, Op, Origin, Prim, Pullback, Role, Type, Value, Values, Weight,
};
use crate::values;

/// The graph that also takes a cotangent for each selected output, and also returns the selected gradients.
pub fn differentiate(graph: &Graph, selection: &Selection) -> Result<Graph> {
    let builder = Builder::continuing(graph);
    let mut tape = Tape { builder: &builder, expansions: FxHashMap::default(), cotangents: Vec::new() };
    let images = tape.record(graph, selection)?;
    let wrt = || selection.wrt.iter().map(|target| images[target.value.index()]);
    let active = dependents(&builder.graph(), wrt().map(Expr::value));
    tape.cotangents.resize(active.len(), None);

    builder.set_origin(Origin::default());
    builder.set_keep(Rc::new(|_| false));
    for target in &selection.of {
        let output = images[target.value.index()];
        tape.accumulate(output, builder.input(&target.gradient, output.ty()));
    }
    tape.sweep(&active)?;

    builder.set_origin(Origin { source: None, backward: true });
    let outputs = graph.outputs().iter().map(|(name, output)| (name, images[output.index()]));
    let gradients = wrt().map(|leaf| tape.cotangents[leaf.value().index()].unwrap_or_else(|| leaf.full_like(0.0)));
    builder.finish(outputs.chain(selection.wrt.iter().map(|target| &target.gradient).zip(gradients)))
}

/// For each value, whether a change in one of the leaves reaches it through floats.
fn dependents(graph: &Graph, leaves: impl Iterator<Item = Value>) -> Vec<bool> {
    let mut reached = vec![false; graph.nodes().len()];
    leaves.for_each(|leaf| reached[leaf.index()] = true);
    for (value, node) in graph.iter() {
        let carries = |arg: &Value| graph[*arg].ty.dtype.is_float() || matches!(node.op, Op::Result(_));
        reached[value.index()] |= node.args.iter().any(|arg| reached[arg.index()] && carries(arg));
    }
    reached
}

/// For each value, whether it reaches one of the outputs through floats.
fn contributors(graph: &Graph, outputs: impl Iterator<Item = Value>) -> Vec<bool> {
    let mut reaches = vec![false; graph.nodes().len()];
    outputs.for_each(|output| reaches[output.index()] = true);
    for (value, node) in graph.iter().rev() {
        let stops = matches!(&node.op, Op::Call(call) if call.op.downcast::<StopGradient>().is_some());
        if reaches[value.index()] && !stops {
            let carries = |arg: &&Value| graph[**arg].ty.dtype.is_float() || matches!(node.op, Op::Result(_));
            node.args.iter().filter(carries).for_each(|arg| reaches[arg.index()] = true);
        }
    }
    reaches
}

struct Tape<'g> {
    builder: &'g Builder,
    /// For the result of a call with no gradient of its own, the same value from its decomposition. Its cotangent
    /// goes there. Lowering merges the two again.
    expansions: FxHashMap<Value, Expr<'g>>,
    cotangents: Vec<Option<Expr<'g>>>,
}

impl<'g> Tape<'g> {
    /// Builds the forward pass.
    fn record(&mut self, graph: &Graph, selection: &Selection) -> Result<Vec<Expr<'g>>> {
        let builder = self.builder;
        let active = dependents(graph, selection.wrt.iter().map(|target| target.value));
        let needed = contributors(graph, selection.of.iter().map(|target| target.value));
        builder.set_keep(Rc::new(|op| op.gradient().is_some()));
        builder.replay(graph, &mut |value, node, args| match &node.op {
            Op::Weight(weight) if weight.role != Role::Trainable => Ok(Some(values![match active[value.index()] {
                true => builder.add_weight(Weight { role: Role::Trainable, ..(**weight).clone() }.into()),
                false => builder.constant(weight.tensor.clone()),
            }])),
            Op::Call(call) if call.op.gradient().is_none() && active[value.index()] && needed[value.index()] => {
                let expansion = builder.call_shared(call.op.clone(), &call.spread(args.iter().copied()));
                let expansion = expansion.map_err(|cause| cause.context("its gradient needs its decomposition"))?;
                let results = builder.push_call(call.clone(), args, &graph.result_types(value));
                self.expansions.extend(results.iter().map(|result| result.value()).zip(expansion));
                Ok(Some(results))
            }
            _ => Ok(None),
        })
    }

    fn sweep(&mut self, active: &[bool]) -> Result<()> {
        let builder = self.builder;
        for value in (0..active.len()).rev().filter(|&index| active[index]).map(|index| Value(index as u32)) {
            let results = value.index()..value.index() + builder.graph()[value].results();
            if self.cotangents[results.clone()].iter().all(Option::is_none) {
                continue;
            }
            let Node { op, args, origin, .. } = builder.graph()[value].clone();
            builder.set_origin(Origin { backward: true, ..origin });
            let args: Values = args.iter().map(|&arg| Expr::new(builder, arg)).collect();
            let wanted = |arg: Expr| active[arg.value().index()] && arg.dtype().is_float();
            let results: Values = results.map(|index| Expr::new(builder, Value(index as u32))).collect();
            let pulled = match &op {
                Op::Prim(prim) => self.through_primitive(prim, &args, results[0], wanted),
                Op::Call(call) => self.through_call(call, &args, &results)?,
                Op::Input | Op::Weight(_) | Op::Result(_) => continue,
            };
            pulled.into_iter().filter(|&(to, _)| wanted(to)).for_each(|(to, cotangent)| self.accumulate(to, cotangent));
            builder.status()?;
        }
        Ok(())
    }

    fn through_primitive(
        &self,
        prim: &Prim,
        x: &[Expr<'g>],
        y: Expr<'g>,
        wanted: impl Fn(Expr) -> bool,
    ) -> Vec<Flow<'g>> {
        let Some(dy) = self.cotangents[y.value().index()] else { return Vec::new() };
        if let Prim::Concat { axis } = *prim {
            return x.iter().copied().zip(rules::split(dy, x, axis)).collect();
        }
        (0..x.len())
            .filter(|&i| wanted(x[i]))
            .filter_map(|i| Some((x[i], rules::pull_back(prim, i, x, y, dy)?)))
            .collect()
    }

    fn through_call(&self, call: &Call, args: &[Expr<'g>], results: &[Expr<'g>]) -> Result<Vec<Flow<'g>>> {
        let cotangents = &self.cotangents[results[0].value().index()..][..results.len()];
        let Some(rule) = call.op.gradient() else {
            let flows = results.iter().zip(cotangents).filter_map(|(result, &cotangent)| Some((result, cotangent?)));
            let expanded = flows.map(|(result, cotangent)| Some((*self.expansions.get(&result.value())?, cotangent)));
            return expanded.collect::<Option<_>>().ok_or_else(|| error!("{} has no gradient", call.op.name()));
        };
        let operands = call.spread(args.iter().copied());
        let pulled = rule.pull_back(Pullback { args: Args::new(self.builder, &operands), results, cotangents });
        Ok(operands.iter().zip(pulled).filter_map(|(&operand, cotangent)| operand.zip(cotangent)).collect())
    }

    fn accumulate(&mut self, to: Expr<'g>, cotangent: Expr<'g>) {
        // Sizes that a guard makes equal may be spelt differently in the two.
        let Type { dtype, shape } = to.ty();
        let cotangent = cotangent.cast(dtype).reshape(shape);
        let total = &mut self.cotangents[to.value().index()];
        *total = Some(total.map_or(cotangent, |total| total + cotangent));
    }
}

/// A value, and a contribution to its cotangent.
type Flow<'g> = (Expr<'g>, Expr<'g>);
