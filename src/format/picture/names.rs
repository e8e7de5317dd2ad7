//! A number for each named value, which ties its boxes and edges to what the report says of it.

use indexmap::IndexMap;

use crate::format::text::Listing;
use crate::ir::{Op, Value};

/// A branch or a loop's body, as seen from outside.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    /// The listing that holds its node.
    pub around: &'a Listing<'a>,
    pub node: Value,
    pub role: &'static str,
}

/// Where a value is defined.
#[derive(Clone, Copy)]
pub struct Definition<'a> {
    pub listing: &'a Listing<'a>,
    pub value: Value,
    pub region: Option<Region<'a>>,
}

/// The values in the order of the text form. A captured one has the name, and so the number, that it has outside.
pub struct Names<'a>(IndexMap<&'a str, Definition<'a>>);

impl<'a> Region<'a> {
    /// The regions of a node, each with its listing.
    pub fn all(around: &'a Listing<'a>, node: Value) -> impl Iterator<Item = (Self, &'a Listing<'a>)> {
        let roles = if let Op::If(_) = around.graph[node].op { ["if true", "if false"] } else { ["each step"; 2] };
        roles.map(|role| Self { around, node, role }).into_iter().zip(around.regions(node))
    }

    /// What a loop gives to this input of its body, and from which operand. `None` is a captured value.
    pub fn binding(self, input: Value) -> Option<(&'static str, Option<Value>)> {
        let node = &self.around.graph[self.node];
        let Op::Loop(repeat) = &node.op else { return None };
        match repeat.body.inputs().values().position(|&other| other == input)?.checked_sub(1) {
            None => Some(("step", None)),
            Some(operand) if operand < repeat.carried => Some(("starts as", Some(node.args[operand]))),
            Some(operand) if operand < repeat.carried + repeat.sliced => Some(("slice of", Some(node.args[operand]))),
            Some(_) => None,
        }
    }

    /// What becomes of each value that it returns.
    pub fn fates(self) -> impl Iterator<Item = String> {
        let Self { around, node, .. } = self;
        around.graph.results(node).enumerate().map(move |(position, result)| {
            let result = around.name(result).unwrap_or_default();
            match &around.graph[node].op {
                Op::Loop(repeat) if position < repeat.carried => {
                    let next = around.regions(node)[0].name(repeat.body.input_at(1 + position)).unwrap_or_default();
                    format!("next {next}, last {result}")
                }
                Op::Loop(_) => format!("stacked in {result}"),
                _ => format!("becomes {result}"),
            }
        })
    }
}

impl<'a> Names<'a> {
    pub fn new(listing: &'a Listing<'a>) -> Self {
        let mut names = Self(IndexMap::new());
        names.add(listing, None);
        names
    }

    fn add(&mut self, listing: &'a Listing<'a>, region: Option<Region<'a>>) {
        for (value, _) in listing.graph.iter() {
            if let Some(name) = listing.name(value) {
                self.0.entry(name).or_insert(Definition { listing, value, region });
            }
            Region::all(listing, value).for_each(|(region, inner)| self.add(inner, Some(region)));
        }
    }

    pub fn number(&self, listing: &Listing, value: Value) -> Option<usize> {
        self.0.get_index_of(listing.name(value)?)
    }

    pub fn definitions(&self) -> impl Iterator<Item = Definition<'a>> {
        self.0.values().copied()
    }
}
