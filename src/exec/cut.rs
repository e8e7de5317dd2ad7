//! Cuts a graph into straight-line parts around its branches, loops and computed sizes.
//!
//! Each of those runs as early as it can and each primitive as late as it can, so the parts are few and large. What follows
//! from constants is copied into each part that reads it, since a plan precomputes that.
//!
//! It also cuts between the products with weights and what holds a size that none of those has, such as a decoder's past. A new
//! value of that size then leaves most plans as they are.

use itertools::Itertools;

use crate::ir::{Excerpt, Graph, Node, Op, Prim, Symbols, Value};
use crate::shape::Symbol;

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

/// So many products with weights are worth parts of their own.
const MANY_PRODUCTS: usize = 4;

/// For each node that must lie in an even or an odd round, which. It is empty if no size calls for that.
pub fn parities(graph: &Graph, is_constant: &[bool]) -> Vec<Option<usize>> {
    let sizes = |node: &Node| node.ty.shape.dims().iter().flat_map(|size| size.symbols());
    let mut apart: Symbols = graph.inputs().values().flat_map(|&input| sizes(&graph[input])).collect();
    let meets_weight = |node: &Node| {
        matches!(node.prim(), Some(Prim::Dot(_) | Prim::Conv(_)))
            && node.args.iter().any(|arg| is_constant[arg.index()])
    };
    let products = graph.nodes().iter().filter(|node| !apart.is_empty() && meets_weight(node)).collect_vec();
    products.iter().flat_map(|node| sizes(node)).for_each(|symbol| _ = apart.shift_remove(symbol));
    if apart.is_empty() || products.len() < MANY_PRODUCTS {
        return Vec::new();
    }
    let is_apart = |symbol: &Symbol| apart.contains(symbol);
    let has_shape: Vec<bool> = graph.nodes().iter().map(|node| sizes(node).any(is_apart)).collect();
    let parity = |node: &Node| match node.args.iter().any(|arg| has_shape[arg.index()]) {
        false if meets_weight(node) => Some(0),
        reads => (reads || node.symbols().into_iter().any(is_apart)).then_some(1),
    };
    graph.nodes().iter().map(parity).collect()
}

/// The operands that a run gives to a branch, a loop or a `size` node. Captured constants are built into its regions.
pub fn given_operands<'a>(node: &'a Node, is_constant: &'a [bool]) -> impl Iterator<Item = Value> {
    let (own, captured) = node.args.split_at(node.args.len() - node.captured().len());
    own.iter().chain(captured.iter().filter(|arg| !is_constant[arg.index()])).copied()
}

/// The parts in order. Each output of the graph is made by one, even if it is an input: the caller owns what it gets.
pub fn cut(graph: &Graph, is_constant: &[bool]) -> Vec<Part> {
    let is_plain = |value: Value| !(matches!(graph[value].op, Op::Input) || graph[graph.producer(value)].op.is_flow());
    let (rounds, last) = rounds(graph, is_plain, &parities(graph, is_constant));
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
fn rounds(graph: &Graph, is_plain: impl Fn(Value) -> bool, parities: &[Option<usize>]) -> (Vec<usize>, usize) {
    let is_barred = |value: Value, round: usize| {
        usize::from(
            is_plain(value) && parities.get(value.index()).copied().flatten().is_some_and(|own| own != round % 2),
        )
    };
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
        let earliest = sources.map(ready).max().unwrap_or(0);
        rounds.push(earliest + is_barred(value, earliest));
    }
    let last = rounds.iter().max().map_or(0, |latest| latest + 1);
    let mut latest = vec![last; rounds.len()];
    for (value, node) in graph.iter().rev() {
        if is_plain(value) {
            rounds[value.index()] = latest[value.index()] - is_barred(value, latest[value.index()]);
        }
        node.args.iter().for_each(|arg| latest[arg.index()] = latest[arg.index()].min(rounds[value.index()]));
    }
    (rounds, last)
}
