//! Applies a list of rules to a graph, in one pass.
//!
//! A rule is traced on stand-ins into a small graph, which is then copied in through the rules after it. So the guards
//! that the builder cannot prove of a rule's own slices and reshapes never reach the fitted graph.

use std::cell::OnceCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::rule::{Operation, Rule};
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Node, Prim, Site, Type, Value, Values};
use crate::shape::Guard;
use crate::tensor::Scalar;
use crate::values;

/// The graph with each primitive replaced by the first rule that takes it.
pub fn fit(graph: &Graph, rules: &[Rule]) -> Result<Graph> {
    fit_with(graph, rules, |_, _, _| {})
}

/// The same, where a function that knows the whole graph or region may first change each primitive's operands. No rule sees what
/// it builds.
pub fn fit_with(graph: &Graph, rules: &[Rule], prepare: impl Fn(&Graph, &Node, &mut [Expr])) -> Result<Graph> {
    let mut fitter = Fitter { rules, traced: FxHashMap::default() };
    let builder = Builder::continuing(graph);
    builder.mark_fitted();
    let images = builder.replay(graph, &mut |Site { graph, node, .. }, args| {
        let Some(prim) = node.prim() else { return Ok(None) };
        let mut operands: Values = args.into();
        prepare(graph, node, &mut operands);
        Ok(Some(values![fitter.apply(&builder, 0, prim, &operands, node.ty)?]))
    })?;
    builder.finish_like(graph, &images)
}

struct Fitter<'r> {
    rules: &'r [Rule],
    traced: FxHashMap<Situation, Option<Rc<Replacement>>>,
}

/// All that decides which rule takes an operation, and what it builds.
#[derive(PartialEq, Eq, Hash)]
struct Situation {
    first_rule: usize,
    prim: Prim,
    operands: SmallVec<[StandIn; 3]>,
}

#[derive(PartialEq, Eq, Hash)]
struct StandIn {
    ty: Type,
    /// The first operand that is the same value.
    first: usize,
    /// The bits of its splat.
    splat: Option<u64>,
}

struct Replacement {
    /// The position of the rule that built it.
    rule: usize,
    /// Its outputs are the result, and then the operands.
    graph: Graph,
    limits: Vec<Guard>,
    /// The copies of the nodes that depend on no operand, such as constants and sizes. Every use shares them.
    shared: OnceCell<Vec<Option<Value>>>,
}

impl Fitter<'_> {
    /// What the rules from `first_rule` on make of an operation.
    fn apply<'g>(
        &mut self,
        builder: &'g Builder,
        first_rule: usize,
        prim: &Prim,
        args: &[Expr<'g>],
        ty: Type,
    ) -> Result<Expr<'g>> {
        let unchanged = || Ok(builder.apply_typed(prim.clone(), args, ty));
        if let Prim::Const(_) = prim {
            return unchanged();
        }
        let situation = Situation { first_rule, prim: prim.clone(), operands: stand_ins(args) };
        let replacement = match self.traced.get(&situation) {
            Some(known) => known.clone(),
            None => {
                let traced = self.trace(&situation, args, ty)?.map(Rc::new);
                self.traced.insert(situation, traced.clone());
                traced
            }
        };
        replacement.map_or_else(unchanged, |replacement| self.inline(builder, &replacement, args))
    }

    fn trace(&self, situation: &Situation, real: &[Expr], ty: Type) -> Result<Option<Replacement>> {
        let builder = Builder::new();
        builder.mark_fitted();
        let mut args = Values::new();
        for (stand_in, real) in situation.operands.iter().zip(real) {
            let fresh = || match real.splat() {
                Some(value) => builder.full(stand_in.ty, value),
                None => builder.input(stand_in.first.to_string(), stand_in.ty),
            };
            args.push(args.get(stand_in.first).copied().unwrap_or_else(fresh));
        }
        let operation = Operation { builder: &builder, prim: &situation.prim, args: &args, ty, limits: <_>::default() };
        let mut candidates = self.rules.iter().enumerate().skip(situation.first_rule);
        let Some((rule, result)) = candidates.find_map(|(at, rule)| Some((at, (rule.replace)(&operation)?))) else {
            return Ok(None);
        };
        builder.status()?;
        assert_eq!(result.ty(), ty, "the rule {} keeps the type of {}", self.rules[rule].name, situation.prim.name());
        let outputs = [result].into_iter().chain(args.iter().copied());
        let graph = builder.finish(outputs.enumerate().map(|(position, value)| (position.to_string(), value)))?;
        Ok(Some(Replacement { rule, graph, limits: operation.limits.into_inner(), shared: OnceCell::new() }))
    }

    /// This recurses once for each rule at most, and never along the graph.
    fn inline<'g>(&mut self, builder: &'g Builder, replacement: &Replacement, args: &[Expr<'g>]) -> Result<Expr<'g>> {
        let Replacement { rule, graph, limits, shared } = replacement;
        for &limit in limits {
            builder.require(limit, || format!("the target needs {limit}"))?;
        }
        let mut images = shared.get().cloned().unwrap_or_else(|| vec![None; graph.nodes().len()]);
        for (stand_in, arg) in replacement.stand_ins().zip(args) {
            images[stand_in.index()] = Some(arg.value());
        }
        let image = |images: &[Option<Value>], value: Value| {
            Expr::new(builder, images[value.index()].expect("a rule builds primitives on its operands alone"))
        };
        for (value, node) in graph.iter() {
            let Some(prim) = node.prim().filter(|_| images[value.index()].is_none()) else { continue };
            let operands: Values = node.args.iter().map(|&arg| image(&images, arg)).collect();
            images[value.index()] = Some(self.apply(builder, rule + 1, prim, &operands, node.ty)?.value());
        }
        let result = image(&images, graph.outputs()[0]);
        // What a region has built ends with it.
        if !builder.is_in_region() {
            shared.get_or_init(|| replacement.without_operands(images));
        }
        Ok(result)
    }
}

impl Replacement {
    fn stand_ins(&self) -> impl Iterator<Item = Value> {
        self.graph.outputs().values().skip(1).copied()
    }

    /// Forgets the images of the operands, and of all that is computed from them.
    fn without_operands(&self, mut images: Vec<Option<Value>>) -> Vec<Option<Value>> {
        self.stand_ins().for_each(|stand_in| images[stand_in.index()] = None);
        for (value, node) in self.graph.iter() {
            if node.args.iter().any(|arg| images[arg.index()].is_none()) {
                images[value.index()] = None;
            }
        }
        images
    }
}

fn stand_ins(args: &[Expr]) -> SmallVec<[StandIn; 3]> {
    // Only a concat has more operands, and no rule compares those.
    const COMPARED: usize = 3;
    let bits = |splat| match splat {
        Scalar::Int(value) => value as u64,
        Scalar::Float(value) => value.to_bits(),
    };
    let stand_in = |(position, arg): (usize, &Expr)| StandIn {
        ty: arg.ty(),
        first: args.iter().take(COMPARED).position(|other| other.value() == arg.value()).unwrap_or(position),
        splat: arg.splat().map(bits),
    };
    args.iter().enumerate().map(stand_in).collect()
}
