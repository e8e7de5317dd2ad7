//! Pictures of a graph: DOT, SVG, and an HTML report. Names from a model are escaped wherever they appear.

mod dot;
mod layout;
mod names;
mod painter;
mod report;
mod sheet;
mod svg;

use std::ops::Range;

use itertools::Itertools;
use rustc_hash::FxHashSet;

pub use dot::dot;
pub use report::html;
pub use svg::svg;

use self::names::Region;
use super::text::{Listing, spell_number};
use crate::ir::{Graph, Op, Origin, Value};

/// The most nodes of a group. Layout takes more than linear time, so a larger one is split.
const MAX_GROUP: usize = 48;

/// The most characters of a label. A tooltip has the rest.
const MAX_LABEL: usize = 44;

/// What a picture shows of a graph or of a region, before it is laid out.
struct Scene<'a> {
    graph: &'a Graph,
    listing: &'a Listing<'a>,
    /// The program's own graph, which knows the source nodes.
    outermost: &'a Graph,
    region: Option<Region<'a>>,
    /// The inputs of a region that are weights or constants outside it.
    captured_data: FxHashSet<Value>,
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
        Self::within(listing.graph, listing, None, FxHashSet::default())
    }

    fn within(
        outermost: &'a Graph,
        listing: &'a Listing<'a>,
        region: Option<Region<'a>>,
        captured_data: FxHashSet<Value>,
    ) -> Self {
        let graph = listing.graph;
        let mut scene =
            Self { graph, listing, outermost, region, captured_data, drawn: Vec::new(), groups: Vec::new() };
        let mut is_output = vec![false; graph.nodes().len()];
        graph.outputs().values().for_each(|output| is_output[output.index()] = true);
        let computed = graph.iter().filter(|&(value, node)| match node.op {
            Op::Input | Op::Result(_) => false,
            Op::Weight(_) | Op::Prim(_) | Op::Call(_) | Op::If(_) | Op::Loop(_) | Op::Size(_) => {
                !scene.is_data(value) || is_output[value.index()]
            }
        });
        let computed = computed.map(|(value, _)| value).collect_vec();
        let mut unplaced: FxHashSet<Value> = graph.inputs().values().copied().collect();
        for run in computed.chunk_by(|&a, &b| graph[a].origin == graph[b].origin).flat_map(|run| run.chunks(MAX_GROUP))
        {
            // An input stands just above its first use.
            let operands = run.iter().flat_map(|&value| &graph[value].args).filter(|&&arg| !scene.is_data(arg));
            for &input in operands.filter(|arg| unplaced.remove(arg)).collect_vec() {
                scene.add(&[input], false);
            }
            scene.add(run, graph[run[0]].origin.source.is_some());
        }
        // A region has inputs that only another one reads.
        let is_shown = |input: &&Value| region.is_none() || is_output[input.index()];
        let unused = graph.inputs().values().filter(|input| unplaced.contains(input));
        unused.filter(is_shown).for_each(|&input| scene.add(&[input], false));
        scene
    }

    /// The regions of a node, each with its role.
    fn regions(&self, value: Value) -> impl Iterator<Item = (Self, &'static str)> {
        Region::all(self.listing, value).map(move |(region, listing)| {
            let captured = listing.graph.inputs().values().rev().zip(self.graph[value].captured().iter().rev());
            let data = captured.filter(|&(_, &outer)| self.is_data(outer)).map(|(&input, _)| input);
            (Self::within(self.outermost, listing, Some(region), data.collect()), region.role)
        })
    }

    fn name(&self, value: Value) -> &str {
        self.listing.name(value).unwrap_or_default()
    }

    fn add(&mut self, values: &[Value], framed: bool) {
        let members = self.drawn.len()..self.drawn.len() + values.len();
        self.groups.push(NodeGroup { members, origin: self.graph[values[0]].origin, framed });
        self.drawn.extend(values);
    }

    /// Weights and constants are drawn beside each use.
    fn is_data(&self, value: Value) -> bool {
        self.graph[value].tensor().is_some() || self.graph.splat(value).is_some() || self.captured_data.contains(&value)
    }

    /// The value whose box an edge from this one leaves: for a further result, its call.
    fn producer(&self, value: Value) -> Value {
        if let Op::Result(_) = self.graph[value].op { self.graph[value].args[0] } else { value }
    }

    /// Whether a value is one result among several.
    fn has_siblings(&self, value: Value) -> bool {
        self.graph[self.producer(value)].results() > 1
    }

    /// The boxes that say where a value goes: an output's further names, and what becomes of a region's result.
    fn endings(&self) -> Vec<(Value, String)> {
        let outputs = self.graph.outputs().iter();
        match self.region {
            Some(region) => outputs.zip(region.fates()).map(|((_, &value), fate)| (value, shorten(&fate))).collect(),
            None => outputs
                .filter(|&(name, &value)| name != self.name(value))
                .map(|(name, &value)| (value, shorten(name)))
                .collect(),
        }
    }

    /// The operands that get an edge. Numbers are in the label, and captured weights in the regions.
    fn operands(&self, value: Value) -> impl Iterator<Item = Value> {
        let node = &self.graph[value];
        let (given, captured) = node.args.split_at(node.args.len() - node.captured().len());
        let given = given.iter().filter(|&&arg| self.graph.splat(arg).is_none());
        given.chain(captured.iter().filter(|&&arg| !self.is_data(arg))).copied().unique()
    }

    fn label(&self, value: Value) -> String {
        let node = &self.graph[value];
        let name = self.graph.results(value).map(|result| self.name(result)).join(", ");
        if let Some(region) = self.region
            && let Some((role, operand)) = matches!(node.op, Op::Input).then(|| region.binding(value)).flatten()
        {
            let named = |operand| region.around.name(operand).unwrap_or_default().to_owned();
            let operand = operand.map(|operand| number(region.around.graph, operand).unwrap_or_else(|| named(operand)));
            return shorten(format!("{name}: {role} {}", operand.unwrap_or_default()).trim_end());
        }
        if matches!(node.op, Op::Input) || node.tensor().is_some() {
            return shorten(&name);
        }
        let number = |value: Value| number(self.graph, value);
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
        let declaration = || format!("{}: {}", self.name(value), self.graph[value].ty);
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
            node if matches!(node.op, Op::Input) && !self.is_data(value) => "input",
            _ if !self.graph.computes(&self.graph[self.producer(value)]) => "data",
            node if node.origin.backward => "backward",
            _ => "forward",
        }
    }

    fn outputs(&self) -> FxHashSet<Value> {
        self.graph.outputs().values().copied().collect()
    }
}

/// The fill and the line of each class of box.
const COLOURS: [(&str, &str, &str); 4] = [
    ("input", "#e3f4e1", "#3f8a3a"),
    ("data", "#f1f1f1", "#8a8a8a"),
    ("forward", "#e1ecfb", "#3465b4"),
    ("backward", "#fdebd9", "#c8651b"),
];

/// The one number that fills a constant.
fn number(graph: &Graph, value: Value) -> Option<String> {
    Some(spell_number(graph.splat(value)?, graph[value].ty.dtype))
}

/// XML cannot hold control characters, even escaped.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') { '\u{fffd}' } else { c }).collect()
}

fn shorten(text: &str) -> String {
    let half = MAX_LABEL / 2;
    let characters = printable(text).chars().collect_vec();
    match characters.len().checked_sub(MAX_LABEL).filter(|&extra| extra > 0) {
        None => characters.into_iter().collect(),
        Some(extra) => characters[..half].iter().chain(&['…']).chain(&characters[half + extra + 1..]).collect(),
    }
}
