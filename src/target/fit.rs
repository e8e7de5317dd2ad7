//! Applies a list of rules to a graph, in one pass.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::replacement::{Replacement, Situation};
use super::rule::Rule;
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Node, Prim, Site, Type, Values};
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
    /// By the first rule that may take it.
    traced: FxHashMap<(usize, Situation), Option<Rc<Replacement>>>,
}

impl Fitter<'_> {
    /// What the rules from `first_rule` on make of an operation. This recurses once for each rule at most, and never
    /// along the graph.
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
        let key = (first_rule, Situation::of(builder, prim, args, ty));
        let replacement = match self.traced.get(&key) {
            Some(known) => known.clone(),
            None => {
                let traced = key.1.trace(&self.rules[first_rule..], usize::MAX)?.map(Rc::new);
                self.traced.insert(key, traced.clone());
                traced
            }
        };
        let Some(replacement) = replacement else { return unchanged() };
        let next_rule = first_rule + replacement.rule + 1;
        replacement.inline(builder, args, |prim, args, ty| self.apply(builder, next_rule, prim, args, ty))
    }
}
