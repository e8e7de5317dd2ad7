//! The pieces of a graph that end at one node and might be a composite: arithmetic around a few telling ops.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::marks::{Distances, Mark, Marks};
use super::pattern::{Pattern, small_graph};
use crate::ir::{Expr, Graph, Node, Prim, Type, Value, reshapes_only_ones};
use crate::tensor::DType;

/// The most nodes of a piece, and the most that are looked at for one root. They keep the time linear.
const MAX_NODES: usize = 80;
const MAX_VISITS: usize = 4096;

/// How many more operations a spelling may have than the rule.
const FURTHER_OPERATIONS: usize = 4;

/// And how many more between a telling op and the result.
const FURTHER_DISTANCE: u8 = 2;

/// A graph in which some values can also be read as other nodes: a composite as its primitives, for one.
#[derive(Clone, Copy)]
pub struct Spellings<'a> {
    pub graph: &'a Graph,
    pub others: &'a FxHashMap<Value, Value>,
    pub facts: &'a [Facts],
}

/// What the search knows of a value.
#[derive(Clone, Copy)]
pub struct Facts {
    /// Whether it follows from constants of one element and sizes alone.
    pub is_number: bool,
    pub distances: Distances,
    /// The leaf that any piece which reads it has, if there is no choice.
    leaf: Option<Value>,
    /// Whether it is a step of a composite, which a piece takes whole or not at all.
    pub is_within_call: bool,
    /// Whether the arithmetic that gives it is a gradient's. A piece lies within one pass, forward or backward.
    is_backward: bool,
}

#[derive(Clone, Default)]
pub struct Piece {
    /// From the root down.
    pub inner: Vec<Value>,
    pub leaves: SmallVec<[Value; 6]>,
    /// How many of its nodes compute.
    operations: usize,
    marks: Marks,
}

/// All that decides what a piece is: its leaves' types, and its nodes with their operands by position.
#[derive(PartialEq, Eq, Hash)]
pub struct Form {
    leaves: Vec<Type>,
    nodes: Vec<(Prim, SmallVec<[usize; 3]>, Type)>,
}

struct Search<'a> {
    spellings: Spellings<'a>,
    patterns: SmallVec<[&'a Pattern; 8]>,
    is_backward: bool,
    piece: Piece,
    visits: usize,
    found: Vec<Piece>,
}

/// The values that are read and not yet decided on, in rising order.
type Frontier = SmallVec<[Value; 12]>;

impl<'a> Spellings<'a> {
    fn node(&self, value: Value) -> &'a Node {
        &self.graph[self.others.get(&value).copied().unwrap_or(value)]
    }

    /// Of the value after those that have facts.
    pub fn next_facts(&self) -> Facts {
        let value = Value(self.facts.len() as u32);
        let node = self.node(value);
        let operands = || node.args.iter().map(|arg| self.facts[arg.index()]);
        let is_number = match node.prim() {
            Some(Prim::Const(_) | Prim::Dim { .. }) => node.ty.shape.numel() == 1,
            Some(prim) => (prim.is_elementwise() || !computes(node)) && operands().all(|facts| facts.is_number),
            None => false,
        };
        let is_backward = match operands().next() {
            Some(source) if !computes(node) => source.is_backward,
            _ => node.origin.backward,
        };
        let of_own_pass = operands().filter(|facts| facts.is_backward == is_backward);
        let nearest = of_own_pass.map(|facts| facts.distances).fold(Distances::NONE, Distances::nearest);
        let distances = match can_be_inside(self.graph, node) && !is_number {
            true if computes(node) => nearest.after(Mark::of(node, |arg| self.graph.splat(arg))),
            true => nearest,
            false => Distances::NONE,
        };
        let leaf = match can_be_inside(self.graph, node) {
            _ if is_number => None,
            true => operands().next().and_then(|facts| facts.leaf).filter(|_| is_transparent(self.graph, node)),
            false => Some(value),
        };
        Facts { is_number, distances, leaf, is_within_call: false, is_backward }
    }

    /// The pieces with the telling ops and the number of operands of some pattern, the largest first.
    pub fn pieces(self, root: Value, patterns: &'a [Pattern]) -> Vec<Piece> {
        let Facts { distances, is_backward, .. } = self.facts[root.index()];
        let is_near = |pattern: &&Pattern| distances.is_about(pattern.distances, pattern.needed, FURTHER_DISTANCE);
        let patterns = patterns.iter().filter(is_near).collect();
        let mut search =
            Search { spellings: self, patterns, is_backward, piece: Piece::default(), visits: 0, found: Vec::new() };
        search.include(root, Frontier::new());
        search.found.sort_by_key(|piece| (Reverse(piece.operations), piece.inner.len()));
        search.found
    }

    pub fn form(&self, piece: &Piece) -> Form {
        let order = piece.leaves.iter().chain(piece.inner.iter().rev()).collect_vec();
        let position =
            |arg: &Value| order.iter().position(|&value| value == arg).expect("an operand is a leaf or inside");
        let node = |&value: &Value| {
            let node = self.node(value);
            (node.prim().expect("a piece holds primitives").clone(), node.args.iter().map(position).collect(), node.ty)
        };
        Form {
            leaves: piece.leaves.iter().map(|&leaf| self.graph[leaf].ty).collect(),
            nodes: piece.inner.iter().rev().map(node).collect(),
        }
    }
}

impl Search<'_> {
    /// Takes the latest value of the frontier as a leaf, and then as a part of the piece.
    fn decide(&mut self, mut frontier: Frontier) {
        self.visits += 1;
        if self.visits > MAX_VISITS || !self.may_fit(&frontier) {
            return;
        }
        let Some(value) = frontier.pop() else {
            // One primitive is no composite's spelling, unless it makes a choice, as `max(x, 0)` does.
            let is_plain = self.piece.operations < 2 && !self.piece.marks.has(Mark::Choice);
            return self.found.extend((!is_plain).then(|| self.piece.clone()));
        };
        let Spellings { graph, others, facts } = self.spellings;
        let is_looked_through =
            facts[value.index()].is_number || !others.contains_key(&value) && is_transparent(graph, &graph[value]);
        if !is_looked_through && !facts[value.index()].is_within_call && graph[value].ty.dtype.is_float() {
            self.piece.leaves.push(value);
            self.decide(Frontier::from_slice(&frontier));
            self.piece.leaves.pop();
        }
        // A leaf that is computed from the piece would compute it again.
        let feeds_a_leaf = || self.piece.leaves.iter().any(|&leaf| self.spellings.node(leaf).args.contains(&value));
        if is_looked_through || !feeds_a_leaf() {
            self.include(value, frontier);
        }
    }

    fn include(&mut self, value: Value, mut frontier: Frontier) {
        let graph = self.spellings.graph;
        let node = self.spellings.node(value);
        let Facts { is_number, is_backward, .. } = self.spellings.facts[value.index()];
        let is_of_other_pass = computes(node) && is_backward != self.is_backward;
        if !(is_number || !is_of_other_pass && can_be_inside(graph, node)) || self.piece.inner.len() == MAX_NODES {
            return;
        }
        for &arg in &node.args {
            if let Err(position) = frontier.binary_search(&arg) {
                frontier.insert(position, arg);
            }
        }
        let Piece { operations, marks, .. } = self.piece;
        self.piece.inner.push(value);
        if !is_number && computes(node) {
            self.piece.operations += 1;
            self.piece.marks.add(Mark::of(node, |arg| graph.splat(arg)));
        }
        self.decide(frontier);
        self.piece.inner.pop();
        (self.piece.operations, self.piece.marks) = (operations, marks);
    }

    /// Whether the piece can still become that of some pattern.
    fn may_fit(&self, frontier: &Frontier) -> bool {
        let Piece { ref leaves, operations, marks, .. } = self.piece;
        let mut distances = Distances::NONE;
        let mut leaves = SmallVec::<[Value; 12]>::from_slice(leaves);
        for facts in frontier.iter().map(|value| &self.spellings.facts[value.index()]) {
            if facts.is_backward == self.is_backward {
                distances = distances.nearest(facts.distances);
            }
            if let Some(leaf) = facts.leaf.filter(|leaf| !leaves.contains(leaf)) {
                leaves.push(leaf);
            }
        }
        self.patterns.iter().any(|pattern| {
            let has_leaves = if frontier.is_empty() {
                leaves.len() == pattern.operands.len()
            } else {
                leaves.len() <= pattern.operands.len()
            };
            let left = (pattern.operations + FURTHER_OPERATIONS).checked_sub(operations);
            has_leaves
                && marks.fits_in(pattern.marks)
                && left.is_some_and(|left| marks.can_reach(pattern.needed, distances, left))
        })
    }
}

pub fn computes(node: &Node) -> bool {
    node.prim().is_some_and(|prim| {
        !matches!(prim, Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } | Prim::Cast(_))
    })
}

/// Whether a layout op is never better as an operand than its own operand is.
fn is_transparent(graph: &Graph, node: &Node) -> bool {
    match node.prim() {
        Some(Prim::Reshape(shape)) => reshapes_only_ones(graph[node.args[0]].ty.shape, *shape),
        Some(Prim::Transpose(_) | Prim::Broadcast { .. }) => can_be_inside(graph, node),
        _ => false,
    }
}

fn can_be_inside(graph: &Graph, node: &Node) -> bool {
    let source = node.args.first().map(|&arg| graph[arg].ty);
    match (node.prim(), source) {
        (Some(Prim::Broadcast { shape, axes }), Some(source)) => {
            source.shape.iter().zip(axes).all(|(&size, &axis)| size == 1 || size == shape[axis])
        }
        (Some(Prim::Reshape(_) | Prim::Transpose(_) | Prim::Reduce { .. } | Prim::Mean { .. } | Prim::Dot(_)), _) => {
            true
        }
        (Some(prim), Some(source)) => prim.is_elementwise() && (source.dtype.is_float() || source.dtype == DType::Bool),
        _ => false,
    }
}

impl Form {
    pub fn to_graph(&self) -> Option<Graph> {
        small_graph(&self.leaves, true, |builder, leaves| {
            let mut values: Vec<Expr> = leaves.into();
            for (prim, args, ty) in &self.nodes {
                values.push(builder.apply_typed(prim.clone(), &args.iter().map(|&arg| values[arg]).collect_vec(), *ty));
            }
            Ok(values[values.len() - 1])
        })
    }
}
