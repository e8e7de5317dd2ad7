//! Finding composites in a graph that spells them out.
//!
//! No pattern is written by hand. Each comes from a composite's own rule, so a user's composite is found like ours. At each
//! node, the pieces that end there and have the right telling ops are brought to a normal form, in which the identities of
//! real arithmetic hold. Those serve matching alone: where nothing is found, the graph comes out unchanged.

mod algebra;
mod formula;
mod labels;
mod marks;
mod pattern;
mod piece;
mod recognise;

use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use self::pattern::{Pattern, patterns};
use self::piece::{Facts, Form, Spellings, computes};
pub use self::recognise::Accepts;
use crate::error::Result;
use crate::ir::{Builder, Composite, Expr, Graph, Op, Prim, Site, Value, Values, select};
use crate::values;

/// A number so low that adding a score to it leaves it as it is.
const ABSORBING: f64 = -1e30;

/// The graph with a call wherever it computes one of these composites, and the target accepts that call.
pub fn find(graph: &Graph, wanted: &[Arc<dyn Composite>], accepts: Accepts) -> Result<Graph> {
    let patterns = wanted.iter().flat_map(patterns).sorted_by_key(|pattern| pattern.operations).collect_vec();
    if patterns.is_empty() {
        return Ok(graph.clone());
    }
    let builder = Builder::continuing(graph);
    builder.set_keep(Rc::new(|_| false));
    let mut finder = Finder {
        builder: &builder,
        findable: patterns.iter().map(|pattern| pattern.op.name()).collect(),
        patterns: &patterns,
        accepts,
        other_spellings: FxHashMap::default(),
        facts: Vec::new(),
        recognised: FxHashMap::default(),
    };
    let images = builder.replay(graph, &mut |site, args| finder.node(site, args))?;
    builder.finish_like(graph, &images)
}

struct Finder<'a, 'g> {
    builder: &'g Builder,
    patterns: &'a [Pattern],
    findable: FxHashSet<&'a str>,
    accepts: Accepts<'a>,
    /// A call's primitives, so that a larger composite is found around a smaller one, which then is dead.
    other_spellings: FxHashMap<Value, Value>,
    facts: Vec<Facts>,
    /// Layers repeat.
    recognised: FxHashMap<Form, Option<Graph>>,
}

impl<'g> Finder<'_, 'g> {
    fn node(&mut self, Site { node, types, is_renamed, .. }: Site, args: &[Expr<'g>]) -> Result<Option<Values<'g>>> {
        let builder = self.builder;
        match &node.op {
            Op::Call(call) if self.findable.contains(call.op.name()) && call.sizes.is_empty() => {
                let start = builder.graph().nodes().len();
                let lowered = builder.call_shared(call.op.clone(), &call.spread(args.iter().copied()))?;
                self.note_facts();
                self.facts[start..].iter_mut().for_each(|facts| facts.is_within_call = true);
                let results = builder.push_call(call.clone(), args, types);
                self.spell(results[0], lowered[0]);
                Ok(Some(results))
            }
            Op::Prim(prim) if node.ty.dtype.is_float() && (computes(node) || matches!(prim, Prim::Cast(_))) => {
                let as_sum = as_added_mask(prim, args);
                let root = if is_renamed {
                    builder.apply(prim.clone(), args)
                } else {
                    builder.apply_typed(prim.clone(), args, node.ty)
                };
                as_sum.into_iter().for_each(|sum| self.spell(root, sum));
                Ok(Some(values![self.call_for(root)?.unwrap_or(root)]))
            }
            _ => Ok(None),
        }
    }

    fn note_facts(&mut self) {
        let graph = &self.builder.graph();
        while self.facts.len() < graph.nodes().len() {
            self.facts.push(Spellings { graph, others: &self.other_spellings, facts: &self.facts }.next_facts());
        }
    }

    /// A spelling has only earlier operands, so the search still goes one way.
    fn spell(&mut self, value: Expr, other: Expr) {
        if other.value() < value.value() && value.value().index() >= self.facts.len() {
            self.other_spellings.insert(value.value(), other.value());
        }
    }

    fn call_for(&mut self, root: Expr<'g>) -> Result<Option<Expr<'g>>> {
        let builder = self.builder;
        self.note_facts();
        if self.facts[root.value().index()].is_number {
            return Ok(None);
        }
        let forms = {
            let spellings = Spellings { graph: &builder.graph(), others: &self.other_spellings, facts: &self.facts };
            spellings
                .pieces(root.value(), self.patterns)
                .into_iter()
                .map(|piece| (spellings.form(&piece), piece))
                .collect_vec()
        };
        for (form, piece) in forms {
            let recognise = |form: &Form| recognise::recognise(&form.to_graph()?, self.patterns, self.accepts);
            if let Some(call) = self.recognised.entry(form).or_insert_with_key(recognise) {
                let found = builder
                    .inline_here(call, &piece.leaves.iter().map(|&leaf| Expr::new(builder, leaf)).collect_vec())?[0];
                self.spell(found, root);
                piece.inner.iter().for_each(|value| self.facts[value.index()].is_within_call = true);
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

/// `select(keep, scores, -inf)` as `scores + select(keep, 0, -inf)`, which is how attention takes a mask.
fn as_added_mask<'g>(prim: &Prim, args: &[Expr<'g>]) -> Option<Expr<'g>> {
    let (Prim::Select, &[condition, then, otherwise]) = (prim, args) else { return None };
    let absorbs = |x: Expr| x.splat().is_some_and(|number| number.to_f64() <= ABSORBING);
    match (absorbs(then), absorbs(otherwise)) {
        (false, true) if then.splat().is_none() => Some(then + select(condition, 0.0, otherwise)),
        (true, false) if otherwise.splat().is_none() => Some(otherwise + select(condition, then, 0.0)),
        _ => None,
    }
}
