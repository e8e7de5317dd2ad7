//! Cuts a graph into straight-line parts around its branches, loops and computed sizes.
//!
//! Each of those runs as early as it can and each primitive as late as it can, so the parts are few and large. What follows
//! from constants is copied into each part that reads it, since a plan precomputes that.

use itertools::Itertools;

use crate::ir::{Excerpt, Graph, Node, Op, Value};

pub enum Part {
    Straight(Excerpt),
    /// A branch, a loop or a `size` node.
    Flow(Value),
}

/// For each value, whether it follows from constants and weights alone.
pub fn constants(graph: &Graph) -> Vec<bool> {
    let mut is_constant: Vec<bool> = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let is_pure = node.prim().is_some_and(|prim| prim.is_static() && !node.op.draws());
        is_constant.push(node.tensor().is_some() || is_pure && node.args.iter().all(|arg| is_constant[arg.index()]));
    }
    is_constant
}

/// The operands that a run gives to a branch, a loop or a `size` node. Captured constants are built into its regions.
pub fn given_operands<'a>(node: &'a Node, is_constant: &'a [bool]) -> impl Iterator<Item = Value> {
    let (own, captured) = node.args.split_at(node.args.len() - node.captured().len());
    own.iter().chain(captured.iter().filter(|arg| !is_constant[arg.index()])).copied()
}

/// The parts in order. Each output of the graph is made by one, even if it is an input: the caller owns what it gets.
pub fn cut(graph: &Graph, is_constant: &[bool]) -> Vec<Part> {
    let is_plain = |value: Value| !(matches!(graph[value].op, Op::Input) || graph[graph.producer(value)].op.is_flow());
    let (rounds, last) = rounds(graph, is_plain);
    let mut flows = graph
        .iter()
        .filter(|(_, node)| node.op.is_flow())
        .map(|(value, _)| (rounds[value.index()], value))
        .into_group_map();

    // By round, the values that later parts read.
    let mut wanted = vec![Vec::new(); last + 1];
    let mut is_wanted = vec![false; rounds.len()];
    let mut want = |wanted: &mut [Vec<Value>], value: Value| {
        if !std::mem::replace(&mut is_wanted[value.index()], true) {
            wanted[rounds[value.index()]].push(value);
        }
    };
    for &output in graph.outputs().values() {
        match graph[output].op {
            Op::Input => wanted[last].push(output),
            _ if is_plain(output) => want(&mut wanted, output),
            _ => {}
        }
    }
    let mut parts = Vec::new();
    for round in (0..=last).rev() {
        for flow in flows.remove(&round).into_iter().flatten().rev() {
            given_operands(&graph[flow], is_constant)
                .filter(|&arg| is_plain(arg))
                .for_each(|arg| want(&mut wanted, arg));
            parts.push(Part::Flow(flow));
        }
        let mut excerpt = Excerpt { outputs: std::mem::take(&mut wanted[round]), ..Excerpt::default() };
        let is_repeated = |value: Value| is_constant[value.index()] || graph[value].is_free_to_copy();
        excerpt.capture(graph, |value| is_plain(value) && (rounds[value.index()] == round || is_repeated(value)));
        excerpt.inputs.iter().filter(|&&input| is_plain(input)).for_each(|&input| want(&mut wanted, input));
        parts.extend((!excerpt.outputs.is_empty()).then_some(Part::Straight(excerpt)));
    }
    parts.reverse();
    parts
}

/// The round of each node, and the last round. A round is a straight part, and then some nodes that are not plain.
fn rounds(graph: &Graph, is_plain: impl Fn(Value) -> bool) -> (Vec<usize>, usize) {
    let definitions = graph.definitions();
    let mut rounds: Vec<usize> = Vec::with_capacity(graph.nodes().len());
    for (value, node) in graph.iter() {
        // What is not plain is ready for the primitives of the next round, and at once for its own kind.
        let ready = |source: Value| {
            rounds[source.index()] + usize::from(is_plain(value) && graph[graph.producer(source)].op.is_flow())
        };
        let symbols =
            (!definitions.is_empty()).then(|| graph.results(value).flat_map(|result| graph[result].symbols()));
        let definers = symbols.into_iter().flatten().filter_map(|symbol| definitions.get(symbol).copied());
        let sources = node.args.iter().copied().chain(definers.filter(|&definer| definer < value));
        rounds.push(sources.map(ready).max().unwrap_or(0));
    }
    let last = rounds.iter().max().map_or(0, |latest| latest + 1);
    let mut latest = vec![last; rounds.len()];
    for (value, node) in graph.iter().rev() {
        if is_plain(value) {
            rounds[value.index()] = latest[value.index()];
        }
        node.args.iter().for_each(|arg| latest[arg.index()] = latest[arg.index()].min(rounds[value.index()]));
    }
    (rounds, last)
}
