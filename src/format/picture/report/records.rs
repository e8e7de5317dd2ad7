//! What the report knows of each value. Values refer to one another by their numbers in [`Names`].

use std::collections::BTreeMap;
use std::ops::Not;

use itertools::Itertools;
use serde::Serialize;

use crate::format::picture::names::{Definition, Names, Region};
use crate::format::picture::number;
use crate::format::text::{Listing, spell_number};
use crate::ir::{Entry, Graph, Node, Op, PRIMITIVES, Prim, Value};
use crate::target::vocabulary::variant_name;

/// How many elements of a weight or a constant are shown.
const MAX_ELEMENTS: usize = 32;

#[derive(Serialize)]
pub struct Record<'a> {
    name: &'a str,
    /// As a target names it, such as `reduce:max`.
    op: &'a str,
    #[serde(rename = "type")]
    ty: String,
    /// The dtype that it computes on.
    dtype: String,
    /// Whether it is among the nodes that `--stats` counts.
    counted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    statement: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    operands: Vec<(String, Operand)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attributes: Vec<(&'static str, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    elements: Option<String>,
    /// For one result of several: all of them. The first is the node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    results: Vec<usize>,
    /// The node whose region holds it, and that region's role.
    #[serde(skip_serializing_if = "Option::is_none")]
    within: Option<(usize, &'static str)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<u32>,
    #[serde(skip_serializing_if = "Not::not")]
    backward: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Operand {
    Value(usize),
    Number(String),
}

pub fn values<'a>(names: &Names<'a>) -> Vec<Record<'a>> {
    names.definitions().map(|definition| record(names, definition)).collect()
}

pub fn outputs<'a>(listing: &Listing<'a>, names: &Names) -> Vec<(&'a str, usize)> {
    let outputs = listing.graph.outputs().iter();
    outputs.filter_map(|(name, &value)| Some((name.as_str(), names.number(listing, value)?))).collect()
}

/// What each op of a graph computes, in the words of the operator reference.
pub fn meanings(graph: &Graph) -> BTreeMap<&str, &str> {
    let nodes = graph.with_regions().flat_map(Graph::nodes);
    nodes
        .filter_map(|node| match &node.op {
            Op::Call(call) => Some((call.op.name(), call.op.doc())),
            _ => Some((op_name(node), entry(node.prim()?)?.meaning)),
        })
        .collect()
}

fn record<'a>(names: &Names, definition: Definition<'a>) -> Record<'a> {
    let Definition { listing, value, region } = definition;
    let graph = listing.graph;
    let node = &graph[value];
    // The text form spells a broadcast number as one constant.
    let is_number = graph.splat(value).is_some() && node.args.iter().all(|&arg| listing.name(arg).is_none());
    let is_data = node.tensor().is_some() || graph.splat(value).is_some();
    let computed_on = node.args.get(usize::from(node.prim() == Some(&Prim::Select))).map_or(node, |&arg| &graph[arg]);
    let attributes = if is_data || matches!(node.op, Op::Result(_)) { Vec::new() } else { node.op.attributes() };
    let definer = if let Op::Result(_) = node.op { node.args[0] } else { value };
    let results = graph.results(definer).filter(|_| graph[definer].results() > 1);
    Record {
        name: listing.name(value).unwrap_or_default(),
        op: if is_number { "const" } else { op_name(node) },
        ty: node.ty.to_string(),
        dtype: computed_on.ty.dtype.to_string(),
        counted: graph.computes(node),
        statement: listing.statement(value).map(|statement| statement.to_string()),
        operands: if is_number { Vec::new() } else { operands(names, definition) },
        attributes: attributes.into_iter().map(|(name, attr)| (name, attr.to_string())).collect(),
        elements: elements(node),
        results: results.filter_map(|result| names.number(listing, result)).collect(),
        within: region.and_then(|region| Some((names.number(region.around, region.node)?, region.role))),
        source: node.origin.source.filter(|_| !is_data && !matches!(node.op, Op::Input)),
        backward: node.origin.backward,
    }
}

/// What a value is made from, each with its role. For a branch or a loop, that includes what its regions return.
fn operands(names: &Names, Definition { listing, value, region }: Definition) -> Vec<(String, Operand)> {
    let operand = |listing: &Listing, value: Value| match names.number(listing, value) {
        Some(named) => Operand::Value(named),
        None => Operand::Number(number(listing.graph, value).expect("only a number has no name")),
    };
    let node = &listing.graph[value];
    match node.op {
        Op::Result(_) => Vec::new(),
        Op::Input => {
            let bound = region.and_then(|region| {
                let (role, outer) = region.binding(value)?;
                Some((role.to_owned(), operand(region.around, outer?)))
            });
            bound.into_iter().collect()
        }
        _ => {
            let roles = roles(node);
            let role = |position: usize| roles.get(position).map_or_else(|| position.to_string(), |&role| role.into());
            let given = node.args.iter().enumerate().map(|(position, &arg)| (role(position), operand(listing, arg)));
            let returned = Region::all(listing, value).flat_map(|(region, inner)| {
                let outputs = inner.graph.outputs().values();
                outputs.map(move |&output| (format!("{} returns", region.role), operand(inner, output)))
            });
            given.chain(returned).collect()
        }
    }
}

/// The names of a node's operands, as far as they have any.
fn roles(node: &Node) -> Vec<&str> {
    let times = std::iter::repeat_n;
    let captured = times("captured", node.captured().len());
    match &node.op {
        Op::Prim(prim) => {
            let listed = entry(prim).and_then(|entry| entry.signature.split(';').next());
            listed.filter(|listed| !listed.ends_with("..")).map_or(Vec::new(), |listed| listed.split(", ").collect())
        }
        Op::Call(call) => {
            let named = call.op.operands().iter().take_while(|name| !name.ends_with("...")).enumerate();
            let present = named.filter(|(position, _)| !call.absent.contains(position));
            present.map(|(_, name)| name.trim_end_matches('?')).collect()
        }
        Op::If(_) => times("condition", 1).chain(captured).collect(),
        Op::Loop(repeat) => {
            times("carried", repeat.carried).chain(times("sliced", repeat.sliced)).chain(captured).collect()
        }
        Op::Input | Op::Weight(_) | Op::Size(_) | Op::Result(_) => Vec::new(),
    }
}

fn elements(node: &Node) -> Option<String> {
    let tensor = node.tensor().filter(|tensor| tensor.numel() > MAX_ELEMENTS)?;
    let first = (0..MAX_ELEMENTS).map(|index| spell_number(tensor.get(index), tensor.dtype()));
    Some(format!("{}, …", first.format(", ")))
}

fn op_name(node: &Node) -> &str {
    node.prim().map_or(node.op_name(), |prim| variant_name(prim))
}

fn entry(prim: &Prim) -> Option<&'static Entry> {
    PRIMITIVES.iter().find(|entry| entry.name == prim.name())
}
