//! Pictures of a graph: DOT, SVG, and an HTML report. Names from a model are escaped wherever they appear.

mod dot;
mod html;
mod layout;
mod svg;

use std::ops::Range;

use itertools::Itertools;

pub use dot::dot;
pub use html::html;
pub use svg::svg;

use super::text::{Listing, spell_number};
use crate::ir::{Graph, Op, Origin, Value};

/// The most nodes of a group. Layout takes more than linear time, so a larger one is split.
const MAX_GROUP: usize = 48;

/// The most characters of a label, and of a line above a region. A tooltip has the rest.
const MAX_LABEL: usize = 44;
const MAX_HEADING: usize = 160;

/// What a picture shows of a graph or of a region, before it is laid out.
struct Scene<'a> {
    graph: &'a Graph,
    listing: &'a Listing<'a>,
    /// The program's own graph, which knows the source nodes.
    outermost: &'a Graph,
    /// The values that get a box, in an order in which edges run forward.
    drawn: Vec<Value>,
    groups: Vec<NodeGroup>,
}

/// Neighbours in [`Scene::drawn`] that came from one source node, or one input alone.
struct NodeGroup {
    members: Range<usize>,
    origin: Origin,
    framed: bool,
}

impl<'a> Scene<'a> {
    fn new(listing: &'a Listing<'a>) -> Self {
        Self::within(listing.graph, listing)
    }

    fn within(outermost: &'a Graph, listing: &'a Listing<'a>) -> Self {
        let graph = listing.graph;
        let mut scene = Self { graph, listing, outermost, drawn: Vec::new(), groups: Vec::new() };
        let mut is_output = vec![false; graph.nodes().len()];
        graph.outputs().values().for_each(|output| is_output[output.index()] = true);
        let computed = graph.iter().filter(|&(value, node)| match node.op {
            Op::Input | Op::Result(_) => false,
            Op::Weight(_) | Op::Prim(_) | Op::Call(_) | Op::If(_) | Op::Loop(_) | Op::Size(_) => {
                !scene.is_data(value) || is_output[value.index()]
            }
        });
        let computed = computed.map(|(value, _)| value).collect_vec();
        let mut unplaced: rustc_hash::FxHashSet<Value> = graph.inputs().values().copied().collect();
        for run in computed.chunk_by(|&a, &b| graph[a].origin == graph[b].origin).flat_map(|run| run.chunks(MAX_GROUP))
        {
            // An input stands just above its first use.
            let inputs = run.iter().flat_map(|&value| &graph[value].args).filter(|arg| unplaced.remove(arg));
            inputs.for_each(|&input| scene.add(&[input], false));
            scene.add(run, graph[run[0]].origin.source.is_some());
        }
        // A region has inputs that only another one reads.
        let is_shown = |input: &&Value| std::ptr::eq(graph, outermost) || is_output[input.index()];
        let unused = graph.inputs().values().filter(|input| unplaced.contains(input));
        unused.filter(is_shown).for_each(|&input| scene.add(&[input], false));
        scene
    }

    /// The regions of a node, each with its heading: the node's statement, and what the region returns.
    fn regions(&self, value: Value) -> impl Iterator<Item = (Self, [String; 2])> {
        let roles = if let Op::If(_) = self.graph[value].op { ["if true", "if false"] } else { ["each step"; 2] };
        self.listing.regions(value).iter().zip(roles).map(move |(listing, role)| {
            let outputs = listing.graph.outputs().values().map(|&output| listing.name(output).unwrap_or_default());
            let heading = [self.tooltip(value), printable(&format!("{role} returns {}", outputs.format(", ")))];
            (Self::within(self.outermost, listing), heading.map(|line| shorten_to(&line, MAX_HEADING)))
        })
    }

    fn add(&mut self, values: &[Value], framed: bool) {
        let members = self.drawn.len()..self.drawn.len() + values.len();
        self.groups.push(NodeGroup { members, origin: self.graph[values[0]].origin, framed });
        self.drawn.extend(values);
    }

    /// Weights and constants are drawn beside each use.
    fn is_data(&self, value: Value) -> bool {
        self.graph[value].tensor().is_some() || self.graph.splat(value).is_some()
    }

    /// The value whose box an edge from this one leaves: for a further result, its call.
    fn producer(&self, value: Value) -> Value {
        if let Op::Result(_) = self.graph[value].op { self.graph[value].args[0] } else { value }
    }

    /// The operands that get an edge. Numbers are in the label.
    fn operands(&self, value: Value) -> impl Iterator<Item = Value> {
        self.graph[value].args.iter().copied().filter(|&arg| self.graph.splat(arg).is_none()).unique()
    }

    fn label(&self, value: Value) -> String {
        let node = &self.graph[value];
        let number = |value: Value| Some(spell_number(self.graph.splat(value)?, self.graph[value].ty.dtype));
        let name = self.listing.name(value).unwrap_or_default();
        if matches!(node.op, Op::Input) || node.tensor().is_some() {
            return shorten(name);
        }
        let kind = node.prim().and_then(|prim| prim.stated_attributes().into_iter().find(|(key, _)| *key == "op"));
        let op = kind.map_or(node.op_name().to_owned(), |(_, kind)| format!("{} {kind}", node.op_name()));
        let operands = node.args.iter().map(|&arg| number(arg).unwrap_or_else(|| "·".into())).join(", ");
        shorten(&match number(value) {
            Some(number) => format!("{name} = {number}"),
            None if node.args.iter().any(|&arg| number(arg).is_some()) => format!("{name} = {op}({operands})"),
            None => format!("{name} = {op}"),
        })
    }

    fn tooltip(&self, value: Value) -> String {
        let declaration = || format!("{}: {}", self.listing.name(value).unwrap_or_default(), self.graph[value].ty);
        printable(&self.listing.statement(value).map_or_else(declaration, |statement| statement.to_string()))
    }

    fn title(&self, group: &NodeGroup) -> String {
        let gradient = if group.origin.backward { "∇ " } else { "" };
        self.outermost
            .source(group.origin)
            .map_or_else(String::new, |source| shorten(&format!("{gradient}{} {}", source.op, source.name)))
    }

    fn class(&self, value: Value) -> &'static str {
        match &self.graph[value] {
            node if matches!(node.op, Op::Input) => "input",
            _ if self.is_data(value) => "data",
            node if node.origin.backward => "backward",
            _ => "forward",
        }
    }

    fn outputs(&self) -> rustc_hash::FxHashSet<Value> {
        self.graph.outputs().values().map(|&output| self.producer(output)).collect()
    }
}

/// The fill and the line of each class of box.
const COLOURS: [(&str, &str, &str); 4] = [
    ("input", "#e3f4e1", "#3f8a3a"),
    ("data", "#f1f1f1", "#8a8a8a"),
    ("forward", "#e1ecfb", "#3465b4"),
    ("backward", "#fdebd9", "#c8651b"),
];

/// XML cannot hold control characters, even escaped.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') { '\u{fffd}' } else { c }).collect()
}

fn shorten(text: &str) -> String {
    shorten_to(text, MAX_LABEL)
}

fn shorten_to(text: &str, most: usize) -> String {
    let characters = printable(text).chars().collect_vec();
    match characters.len().checked_sub(most).filter(|&extra| extra > 0) {
        None => characters.into_iter().collect(),
        Some(extra) => characters[..most / 2].iter().chain(&['…']).chain(&characters[most / 2 + extra + 1..]).collect(),
    }
}
