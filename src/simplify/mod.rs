//! Clean-up by equality saturation.
//!
//! Nodes enter an e-graph in order, and each is rewritten until no rule applies before its users enter. So one sweep
//! saturates the graph, in linear time. `extract` then picks the cheapest of the equal forms.
//!
//! A rewrite never changes where NaN or an infinity appears, and never costs accuracy.

mod cost;
mod egraph;
mod extract;
mod rules;
#[cfg(test)]
mod tests;

use egg::Id;

use self::egraph::{Head, Rewriter};
use self::extract::Candidate;
use self::rules::{RULES, Rule};
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Op, Prim, Value, Values};

pub fn simplify(graph: &Graph) -> Result<Graph> {
    simplify_with(graph, RULES)
}

fn simplify_with(graph: &Graph, rules: &[Rule]) -> Result<Graph> {
    let mut rewriter = Rewriter::new(rules);
    let mut classes: Vec<Id> = Vec::with_capacity(graph.nodes().len());
    for (value, node) in graph.iter() {
        let class = rewriter.import(value, node, node.args.iter().map(|arg| classes[arg.index()]).collect());
        classes.push(class);
    }
    let named = graph.inputs().values().copied().chain(graph.weights().map(|(weight, _)| weight));
    let roots = graph.outputs().values().copied().chain(named).map(|root| classes[root.index()]);
    let (chosen, roots) = extract::extract(rewriter.finish(), roots);

    let builder = Builder::continuing(graph);
    let mut emitter = Emitter { graph, builder: &builder, chosen: &chosen, built: vec![None; chosen.len()] };
    for class in (0..chosen.len()).filter(|&class| chosen[class].as_ref().is_some_and(|term| !is_deferred(term))) {
        emitter.emit(class);
    }
    builder.finish(graph.outputs().keys().zip(roots).map(|(name, root)| (name, emitter.emit(root))).collect::<Vec<_>>())
}

/// Constants and broadcasts cost nothing to keep alive, and read best beside their first use.
fn is_deferred(term: &Candidate) -> bool {
    matches!(term.head.prim(), Some(Prim::Const(_) | Prim::Broadcast { .. }))
}

/// Builds the chosen terms.
struct Emitter<'a, 'g> {
    graph: &'a Graph,
    builder: &'g Builder,
    chosen: &'a [Option<Candidate>],
    built: Vec<Option<Expr<'g>>>,
}

impl<'g> Emitter<'_, 'g> {
    /// Builds a class, after the deferred ones that it needs.
    fn emit(&mut self, class: usize) -> Expr<'g> {
        let mut pending = smallvec::SmallVec::<[usize; 8]>::from_slice(&[class]);
        while let Some(&next) = pending.last() {
            let term = self.chosen[next].as_ref().expect("the operands of a chosen term are chosen");
            let waiting = pending.len();
            pending.extend(term.children.iter().rev().copied().filter(|&child| self.built[child].is_none()));
            if pending.len() == waiting {
                self.built[next] = self.built[next].or_else(|| Some(self.build(term)));
                pending.pop();
            }
        }
        self.built[class].expect("it was just built")
    }

    fn build(&self, term: &Candidate) -> Expr<'g> {
        let (graph, builder) = (self.graph, self.builder);
        let args: Values = term.children.iter().filter_map(|&child| self.built[child]).collect();
        builder.set_origin(term.origin);
        let value = match &term.head {
            Head::Prim(_, prim) => return builder.apply_typed((**prim).clone(), &args, term.ty),
            Head::Node(value) => *value,
        };
        match &graph[value].op {
            Op::Weight(weight) => builder.add_weight(weight.clone()),
            Op::Call(call) => builder.push_call(call.clone(), &args, &graph.result_types(value))[0],
            Op::Result(position) => Expr::new(builder, Value(args[0].value().0 + *position as u32)),
            Op::Input | Op::Prim(_) => {
                builder.input(graph.input_name(value).expect("a primitive is no opaque node"), term.ty)
            }
        }
    }
}
