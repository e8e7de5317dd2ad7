//! Clean-up by equality saturation.
//!
//! Nodes enter an e-graph in order, and each is rewritten until no rule applies before its users enter. So one sweep
//! saturates the graph, in linear time. `extract` then picks the cheapest of the equal forms.
//!
//! A rewrite never changes where NaN or an infinity appears, and never costs accuracy.

mod cost;
mod egraph;
mod emit;
mod extract;
mod rules;
#[cfg(test)]
mod tests;

use std::ops::Range;

use egg::Id;
use rustc_hash::FxHashMap;

use self::egraph::{Children, Rewriter, Rule};
use self::emit::Emitter;
use self::rules::RULES;
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Op, Prim, Value};

/// The most nodes of one e-graph. A larger one outgrows the caches, so a longer graph is taken a part at a time.
const PART: usize = 1 << 16;

/// How many layout ops of an earlier part a later one looks through.
const LOOK_BACK: usize = 3;

pub fn simplify(graph: &Graph) -> Result<Graph> {
    simplify_with(graph, RULES, PART)
}

fn simplify_with(graph: &Graph, rules: &[Rule], part: usize) -> Result<Graph> {
    let builder = Builder::continuing(graph);
    let count = graph.nodes().len();
    builder.keep_later_guards(graph);
    let needed = needed_elsewhere(graph, part);
    let mut images: Vec<Option<Expr>> = vec![None; count];
    for nodes in (0..count).step_by(part).map(|start| start..count.min(start + part)) {
        let mut part = Part {
            graph,
            rewriter: Rewriter::new(rules),
            start: nodes.start,
            own: Vec::new(),
            earlier: FxHashMap::default(),
        };
        part.import(nodes.clone());
        let roots: Vec<usize> = nodes.filter(|&index| needed[index]).collect();
        let saturated = part.rewriter.finish();
        let rank = |root: &usize| saturated.egraph[part.own[root - part.start]].data.rank;
        let classes: Vec<usize> = roots.iter().map(rank).collect();
        let candidates = extract::candidates(&saturated);
        let chosen = extract::extract(&candidates, &classes);
        let built = Emitter::new(graph, &builder, &chosen, &images).emit_all(&classes)?;
        roots.into_iter().zip(built).for_each(|(root, image)| images[root] = Some(image));
    }
    let image = |output: &Value| images[output.index()].expect("an output is a root of its part");
    builder.finish(graph.outputs().iter().map(|(name, output)| (name, image(output))))
}

/// Whether a later part builds a value again, so that its rules can see what the value is.
fn is_rebuilt(graph: &Graph, value: Value, depth: usize) -> bool {
    match graph[value].prim() {
        Some(Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. }) => depth < LOOK_BACK,
        prim => matches!(prim, Some(Prim::Const(_))),
    }
}

/// For each value, whether it has a name, computes a size, or a later part reads it.
fn needed_elsewhere(graph: &Graph, part: usize) -> Vec<bool> {
    let is_kept = |op: &Op| matches!(op, Op::Input | Op::Weight(_)) || !op.sizes().is_empty();
    let mut needed: Vec<_> = graph.nodes().iter().map(|node| is_kept(&node.op)).collect();
    graph.outputs().values().for_each(|output| needed[output.index()] = true);
    for (user, node) in graph.iter().skip(part) {
        for &arg in node.args.iter().filter(|arg| arg.index() / part < user.index() / part) {
            let sources = std::iter::successors(Some(arg), |&value| graph[value].args.first().copied());
            if let Some((_, kept)) = sources.enumerate().find(|&(depth, value)| !is_rebuilt(graph, value, depth)) {
                needed[kept.index()] = true;
            }
        }
    }
    needed
}

/// A run of nodes on its way into an e-graph.
struct Part<'a> {
    graph: &'a Graph,
    rewriter: Rewriter<'a>,
    start: usize,
    /// The class of each of its nodes.
    own: Vec<Id>,
    earlier: FxHashMap<Value, Id>,
}

impl Part<'_> {
    fn import(&mut self, nodes: Range<usize>) {
        for value in nodes.map(|index| Value(index as u32)) {
            let class = self.node(value, 0);
            self.own.push(class);
        }
    }

    fn node(&mut self, value: Value, depth: usize) -> Id {
        let node = &self.graph[value];
        let children: Children = node.args.iter().map(|&arg| self.operand(arg, depth)).collect();
        self.rewriter.import(value, node, children)
    }

    fn operand(&mut self, value: Value, depth: usize) -> Id {
        match value.index().checked_sub(self.start) {
            Some(position) => self.own[position],
            None if is_rebuilt(self.graph, value, depth) => self.node(value, depth + 1),
            None => *self.earlier.entry(value).or_insert_with(|| self.rewriter.leaf(value, self.graph[value].ty)),
        }
    }
}
