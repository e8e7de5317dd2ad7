//! The reverse pass. It runs before lowering, so that a composite's own gradient can keep the graph small.
//!
//! Calls stay whole in the forward pass, and the backward pass is primitives. A cotangent of zero is never built.

mod activity;
mod flow;
mod inline;
mod nan_guard;
mod rules;
mod selection;

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use activity::is_data;
pub use inline::pull_back;
pub use selection::{GradOptions, Selection};

use self::activity::Paths;
use crate::error::{Result, ensure, error};
use crate::ir::{
    Args, Builder, Call, Composite, Expr, Graph, Keep, Node, Op, Origin, Prim, Pullback, Role, Site, Type, Value,
    Values, Weight,
};
use crate::tensor::DType;
use crate::values;

/// The graph that also takes a cotangent for each selected output, and also returns the selected gradients.
pub fn differentiate(graph: &Graph, selection: &Selection) -> Result<Graph> {
    if let Some(lowered) = graph.lost_gradient() {
        return Err(error!("it was lowered from {lowered}, whose gradient its primitives do not have")
            .help("differentiate the source, as often as needed, before you lower it")
            .command_help("differentiate the source; for a second derivative, save the first with --no-decompose"));
    }
    let builder = Builder::continuing(graph);
    let wrt: Vec<_> = selection.wrt.iter().map(|target| target.value).collect();
    let of: Vec<_> = selection.of.iter().map(|target| (target.value, target.gradient.clone())).collect();
    let (images, gradients) = reverse(&builder, graph, &wrt, &of, false)?;
    let outputs = graph.outputs().iter().map(|(name, output)| (name, images[output.index()]));
    builder.finish(outputs.chain(selection.wrt.iter().map(|target| &target.gradient).zip(gradients)))
}

/// Builds a graph and its backward pass, with a new input of the given name for the cotangent of each value in `of`.
/// Returns what each value became, and the gradient for each of `wrt`. `is_covered` says that a guard against NaN follows.
fn reverse<'g>(
    builder: &'g Builder,
    graph: &Graph,
    wrt: &[Value],
    of: &[(Value, String)],
    is_covered: bool,
) -> Result<(Vec<Expr<'g>>, Vec<Expr<'g>>)> {
    let mut tape = Tape::new(builder);
    let outputs: Vec<_> = of.iter().map(|(output, _)| *output).collect();
    let images = tape.record(graph, wrt, &outputs, is_covered)?;
    let leaves = || wrt.iter().map(|leaf| images[leaf.index()]);
    tape.activate(leaves().map(Expr::value));

    builder.set_origin(Origin::default());
    builder.set_keep(Rc::new(|_| false));
    for (output, name) in of {
        let output = images[output.index()];
        tape.covered[output.value().index()] = is_covered;
        tape.accumulate(output, builder.input_like(name, cotangent_type(output)));
    }
    tape.sweep()?;

    builder.set_origin(Origin { source: None, backward: true });
    let gradient = |leaf: Expr<'g>| {
        let ty = cotangent_type(leaf);
        tape.cotangents[leaf.value().index()].map_or_else(|| builder.full(ty, 0.0), |total| total.cast(ty.dtype))
    };
    let gradients = leaves().map(gradient).collect();
    Ok((images, gradients))
}

/// The type in which a value's cotangent enters or leaves a graph. That of a quantised integer is a float.
fn cotangent_type(x: Expr) -> Type {
    Type::new(if x.dtype().is_float() { x.dtype() } else { DType::F32 }, x.shape())
}

/// A value, and a contribution to its cotangent.
type Flow<'g> = (Expr<'g>, Expr<'g>);

/// The forward pass, with a slot in each list for each of its values.
struct Tape<'g> {
    builder: &'g Builder,
    /// For the result of a call whose own gradient is missing or will not do, the same value from its decomposition.
    /// Its cotangent goes there. Lowering merges the two again.
    expansions: FxHashMap<Value, Expr<'g>>,
    /// Whether it depends on what the gradient is taken for.
    active: Vec<bool>,
    /// Whether a guard against NaN covers it.
    covered: Vec<bool>,
    /// That of a quantised integer is a float.
    cotangents: Vec<Option<Expr<'g>>>,
}

impl<'g> Tape<'g> {
    fn new(builder: &'g Builder) -> Self {
        Self { builder, expansions: FxHashMap::default(), active: vec![], covered: vec![], cotangents: vec![] }
    }

    /// Builds the forward pass.
    fn record(&mut self, graph: &Graph, wrt: &[Value], of: &[Value], is_covered: bool) -> Result<Vec<Expr<'g>>> {
        let builder = self.builder;
        let paths = Paths::new(graph);
        let active = paths.dependents(wrt.iter().copied(), |_, _| true);
        let needed = paths.contributors(of.iter().copied());
        let covered = nan_guard::covered(graph, if is_covered { of } else { &[] });
        let has_a_gradient: Keep = Rc::new(|op| op.gradient().is_some());
        let overrides: Keep = Rc::new(<dyn Composite>::overrides_gradient);
        let images = builder.replay(graph, &mut |Site { value, node, types, .. }, args| {
            // A region is differentiated later, as a graph of its own.
            let Some(value) = value.filter(|_| node.prim().is_none()) else { return Ok(None) };
            let is_differentiated =
                [&active, &needed].iter().all(|has| graph.results(value).any(|result| has[result.index()]));
            builder.set_keeps_history(is_differentiated);
            match &node.op {
                Op::Weight(weight) if weight.role != Role::Trainable => {
                    Ok(Some(values![match active[value.index()] {
                        true => builder.add_weight(Weight { role: Role::Trainable, ..(**weight).clone() }.into()),
                        false => builder.constant(weight.tensor.clone()),
                    }]))
                }
                Op::Call(call) if is_differentiated => {
                    // A composite's own gradient knows nothing of a guard, and the primitives' gradients do.
                    let may_be_nan = covered[value.index()] && !nan_guard::needs_only_a_clear_result(node);
                    let keep = if may_be_nan { &overrides } else { &has_a_gradient };
                    (!keep(&*call.op)).then(|| self.expand(call, args, types, keep)).transpose()
                }
                _ => Ok(None),
            }
        });
        builder.set_keeps_history(false);
        images
    }

    /// Builds a call's decomposition beside it. Lowering could not merge two loops or two computed sizes, so a
    /// decomposition that has those takes the call's place.
    fn expand(&mut self, call: &Arc<Call>, args: &[Expr<'g>], types: &[Type], keep: &Keep) -> Result<Values<'g>> {
        let builder = self.builder;
        let start = builder.graph().nodes().len();
        builder.set_keep(keep.clone());
        let expansion = builder.call_shared(call.op.clone(), &call.spread(args.iter().copied()));
        let expansion = expansion.map_err(|cause| cause.context("its gradient needs its decomposition"))?;
        if !call.sizes.is_empty() || builder.graph().nodes()[start..].iter().any(|node| node.op.is_flow()) {
            return Ok(expansion);
        }
        let results = builder.push_call(call.clone(), args, types);
        self.expansions.extend(results.iter().map(|result| result.value()).zip(expansion));
        Ok(results)
    }

    fn activate(&mut self, leaves: impl Iterator<Item = Value>) {
        let graph = self.builder.graph();
        let is_quantised = |result: Value, active: &[bool]| match self.expansions.get(&result) {
            Some(expansion) => active[expansion.value().index()],
            None => matches!(&graph[result].op, Op::Call(call) if call.op.gradient().is_some()),
        };
        self.active = Paths::new(&graph).dependents(leaves, is_quantised);
        self.covered = vec![false; self.active.len()];
        self.cotangents = vec![None; self.active.len()];
    }

    fn is_active(&self, x: Expr) -> bool {
        self.active[x.value().index()]
    }

    fn sweep(&mut self) -> Result<()> {
        let builder = self.builder;
        for value in (0..self.active.len() as u32).rev().map(Value) {
            let slots = value.index()..value.index() + builder.graph()[value].results();
            if self.cotangents[slots.clone()].iter().all(Option::is_none) {
                continue;
            }
            let node = builder.graph()[value].clone();
            builder.set_origin(Origin { backward: true, ..node.origin });
            let args: Values = node.args.iter().map(|&arg| Expr::new(builder, arg)).collect();
            let results: Values = slots.clone().map(|index| Expr::new(builder, Value(index as u32))).collect();
            let flows = match &node.op {
                Op::Prim(prim) => self.through_primitive(prim, &args, results[0]),
                Op::Call(call) => self.through_call(&node, call, &args, &results),
                Op::If(_) | Op::Loop(_) => self.through_regions(&node.op, &args, &results),
                Op::Input | Op::Weight(_) | Op::Size(_) | Op::Result(_) => continue,
            };
            let covers = self.covered[slots].contains(&true) && nan_guard::reaches_operands(&node);
            let guarded = nan_guard::guarded_operand(&builder.graph(), &node);
            for (to, cotangent) in flows.map_err(|error| builder.blame(error))? {
                if self.is_active(to) {
                    self.covered[to.value().index()] |= covers || guarded == Some(to.value());
                    self.accumulate(to, cotangent);
                }
            }
            builder.status()?;
        }
        Ok(())
    }

    fn through_primitive(&self, prim: &Prim, x: &[Expr<'g>], y: Expr<'g>) -> Result<Vec<Flow<'g>>> {
        let Some(dy) = self.cotangents[y.value().index()].filter(|_| self.is_active(y)) else { return Ok(Vec::new()) };
        if let Prim::Concat { axis } = *prim {
            return Ok(x.iter().copied().zip(rules::split(dy, x, axis)).collect());
        }
        let wanted = (0..x.len()).filter(|&i| self.is_active(x[i]) && is_data(prim, i));
        let is_quantised = wanted.clone().any(|i| x[i].dtype().is_integer());
        ensure!(
            !is_quantised || rules::holds_for_integers(prim),
            "{} of quantised integers has no gradient",
            prim.name()
        );
        let real = |(i, &x): (usize, &Expr<'g>)| if is_quantised && is_data(prim, i) { as_real(x, dy) } else { x };
        let reals: Values = x.iter().enumerate().map(real).collect();
        let covered = self.covered[y.value().index()];
        let flow = |i: usize| {
            let dx = rules::pull_back(prim, i, &reals, as_real(y, dy), dy)?;
            Some((x[i], if covered { nan_guard::passed_on(prim, dy, dx) } else { dx }))
        };
        Ok(wanted.filter_map(flow).collect())
    }

    fn through_call(&self, node: &Node, call: &Call, args: &[Expr<'g>], results: &[Expr<'g>]) -> Result<Vec<Flow<'g>>> {
        let first = results[0].value();
        let cotangents = &self.cotangents[first.index()..][..results.len()];
        if self.expansions.contains_key(&first) {
            let expanded = results.iter().map(|result| self.expansions[&result.value()]);
            return Ok(expanded.zip(cotangents).filter_map(|(to, &cotangent)| Some((to, cotangent?))).collect());
        }
        if !results.iter().any(|&result| self.is_active(result)) {
            return Ok(Vec::new());
        }
        let rule = call.op.gradient().ok_or_else(|| error!("{} has no gradient", call.op.name()))?;
        let dy = *cotangents.iter().flatten().next().expect("a result has a cotangent");
        let is_quantised = args.iter().any(|&arg| self.is_active(arg) && arg.dtype().is_integer());
        let reals = call.spread(args.iter().map(|&arg| if is_quantised { as_real(arg, dy) } else { arg }));
        let clears = self.covered[first.index()] && nan_guard::needs_only_a_clear_result(node);
        let results: Values = results.iter().map(|&y| if clears { nan_guard::cleared(y) } else { y }).collect();
        let pulled =
            rule.pull_back(Pullback { args: Args::of(&*call.op, self.builder, &reals), results: &results, cotangents });
        let operands = call.spread(args.iter().copied());
        Ok(operands.into_iter().zip(pulled).filter_map(|(operand, cotangent)| operand.zip(cotangent)).collect())
    }

    fn accumulate(&mut self, to: Expr<'g>, cotangent: Expr<'g>) {
        let total = &mut self.cotangents[to.value().index()];
        let dtype = if to.dtype().is_float() { to.dtype() } else { total.unwrap_or(cotangent).dtype().widened() };
        // Sizes that a guard makes equal may be spelt differently in the two.
        let cotangent = cotangent.cast(dtype).reshape(to.shape());
        *total = Some(total.map_or(cotangent, |total| rules::added(total, cotangent)));
    }
}

/// Integers as floats that go with a cotangent.
fn as_real<'g>(x: Expr<'g>, cotangent: Expr<'g>) -> Expr<'g> {
    if x.dtype().is_integer() { x.cast(cotangent.dtype().widened()) } else { x }
}
