//! The e-graph: its terms, what is known of each class, and the loop that applies the rules.

use std::hash::{Hash, Hasher};
use std::rc::Rc;

use egg::{Analysis, DidMerge, EGraph, Id, Language};
use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::ir::{Node, Origin, Prim, Type, Value, does_nothing, infer};
use crate::shape::{Axes, Shape};
use crate::tensor::{Scalar, Tensor};

/// How deep rewrites may nest below one node, and how many terms they may add for it. Together they keep time linear.
const MAX_DEPTH: usize = 12;
const MAX_GROWTH: usize = 96;

/// How many terms of one class the rules look at.
const MAX_TERMS: usize = 8;

pub type Children = SmallVec<[Id; 4]>;

#[derive(Clone, Debug)]
pub enum Head {
    /// Equal primitives have one number.
    Prim(u32, Rc<Prim>),
    /// An input, a weight, a kept composite or a value of an earlier part, which no rule looks into.
    Node(Value),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ENode {
    pub head: Head,
    pub children: Children,
}

/// What holds for every term of a class.
#[derive(Clone, Debug)]
pub struct Facts {
    pub ty: Type,
    /// The value of every element, if that is one constant.
    pub splat: Option<Scalar>,
    /// Its place in an order in which some term of each class has only earlier children.
    pub rank: usize,
    terms: Terms,
}

/// What the extractor needs to know of a term, by the id that it was added under.
pub struct Note {
    pub origin: Origin,
    /// Whether a rule turned it into something else.
    pub rewritten: bool,
}

/// A class as a rule sees it.
pub struct Class {
    pub id: Id,
    pub ty: Type,
    pub splat: Option<Scalar>,
    terms: Terms,
}

/// A class's terms. Rules hold these while they add to the e-graph, so they are shared and never change.
type Terms = Rc<[ENode]>;

/// A term that a rule may rewrite.
pub struct Match<'a> {
    pub prim: &'a Prim,
    pub args: &'a [Class],
    pub ty: Type,
}

#[derive(Clone, Copy)]
pub struct Rule {
    #[cfg(test)]
    pub name: &'static str,
    /// A class that equals the term, if the rule applies.
    pub apply: fn(&mut Rewriter, &Match) -> Option<Id>,
}

/// The facts of the term that is being added.
#[derive(Default)]
pub struct NextFacts(Option<Facts>);

pub struct Saturated {
    pub egraph: EGraph<ENode, NextFacts>,
    pub notes: Vec<Note>,
}

pub struct Rewriter<'r> {
    egraph: EGraph<ENode, NextFacts>,
    notes: Vec<Note>,
    prims: IndexSet<Rc<Prim>, FxBuildHasher>,
    rules: &'r [Rule],
    origin: Origin,
    depth: usize,
    /// The number of terms at which rewriting the current node stops.
    limit: usize,
    /// Whether two classes with users were merged. Only then can congruence merge more.
    needs_rebuild: bool,
}

impl<'r> Rewriter<'r> {
    pub fn new(rules: &'r [Rule]) -> Self {
        let (egraph, notes, prims, origin) = Default::default();
        Self { egraph, notes, prims, rules, origin, depth: 0, limit: 0, needs_rebuild: false }
    }

    /// Adds a node of the graph, and all that the rules make of it.
    pub fn import(&mut self, value: Value, node: &Node, children: Children) -> Id {
        (self.origin, self.limit) = (node.origin, self.notes.len() + MAX_GROWTH);
        match node.prim() {
            Some(prim) => self.saturate(prim, children, Some(node.ty)).expect("a typed node is always added"),
            None => self.add(ENode { head: Head::Node(value), children }, node.ty, None, false),
        }
    }

    /// Adds a value that is already built.
    pub fn leaf(&mut self, value: Value, ty: Type) -> Id {
        self.add(ENode { head: Head::Node(value), children: Children::new() }, ty, None, false)
    }

    pub fn finish(mut self) -> Saturated {
        if self.needs_rebuild {
            // egg times this for its log, and its clock's first reading spins for up to 200 ms to calibrate.
            quanta::with_clock(&quanta::Clock::mock().0, || self.egraph.rebuild());
        }
        Saturated { egraph: self.egraph, notes: self.notes }
    }

    /// The class of a primitive on these operands, rewritten in turn; `None` if it has no type.
    pub fn make(&mut self, prim: Prim, args: &[Id]) -> Option<Id> {
        self.saturate(&prim, Children::from_slice(args), None)
    }

    pub fn full(&mut self, ty: Type, value: impl Into<Scalar>) -> Option<Id> {
        let scalar = self.make(Prim::Const(Tensor::from_scalars(ty.dtype, &[], [value.into()])), &[])?;
        self.broadcast(scalar, ty.shape, Axes::new())
    }

    pub fn reshape(&mut self, x: Id, shape: Shape) -> Option<Id> {
        self.make(Prim::Reshape(shape), &[x])
    }

    pub fn transpose(&mut self, x: Id, permutation: Axes) -> Option<Id> {
        self.make(Prim::Transpose(permutation), &[x])
    }

    pub fn broadcast(&mut self, x: Id, shape: Shape, axes: Axes) -> Option<Id> {
        self.make(Prim::Broadcast { shape, axes }, &[x])
    }

    pub fn ty(&self, id: Id) -> Type {
        self.egraph[id].data.ty
    }

    pub fn shape(&self, id: Id) -> Shape {
        self.ty(id).shape
    }

    pub fn class(&self, id: Id) -> Class {
        let class = &self.egraph[id];
        Class { id: class.id, ty: class.data.ty, splat: class.data.splat, terms: class.data.terms.clone() }
    }

    fn saturate(&mut self, prim: &Prim, children: Children, known: Option<Type>) -> Option<Id> {
        let mut term = ENode { head: self.head(prim), children };
        if let Some(class) = self.egraph.lookup(&mut term) {
            return Some(class);
        }
        let mut args = SmallVec::<[Class; 3]>::new();
        term.children.iter().for_each(|&child| args.push(self.class(child)));
        // The guards of a rewritten term follow from those of the term that it came from.
        let ty = known.or_else(|| {
            infer(prim, &args.iter().map(|arg| arg.ty).collect::<SmallVec<[_; 3]>>(), &mut Vec::new()).ok()
        })?;
        if !args.is_empty() && does_nothing(prim, args[0].ty, args.len(), ty) {
            return Some(args[0].id);
        }
        let start = self.notes.len();
        let mut equals = self.rewrite(&Match { prim, args: &args, ty });
        // A rule sees the first term of its kind in a class. The last is the one that rewriting has taken furthest.
        if args.iter().any(Class::has_two_of_a_kind) {
            args.iter_mut().for_each(|arg| arg.terms = arg.terms.iter().rev().cloned().collect());
            equals.extend(self.rewrite(&Match { prim, args: &args, ty }));
        }
        // A term that only leads back to an earlier class would just make a cycle.
        let class = match equals.iter().find(|&&equal| self.egraph[equal].data.rank < start) {
            Some(&earlier) => earlier,
            None => self.add(term, ty, splat(prim, &args), !equals.is_empty()),
        };
        equals.into_iter().for_each(|equal| self.union(class, equal));
        Some(self.egraph.find(class))
    }

    fn rewrite(&mut self, term: &Match) -> Children {
        let mut equals = Children::new();
        if self.depth < MAX_DEPTH && self.notes.len() < self.limit && !term.args.is_empty() {
            self.depth += 1;
            for rule in self.rules {
                // Sizes that only a guard makes equal can leave the two with different types.
                if let Some(equal) = (rule.apply)(self, term).filter(|&equal| self.ty(equal) == term.ty) {
                    equals.push(equal);
                }
            }
            self.depth -= 1;
        }
        equals
    }

    fn head(&mut self, prim: &Prim) -> Head {
        let index = self.prims.get_index_of(prim).unwrap_or_else(|| self.prims.insert_full(Rc::new(prim.clone())).0);
        Head::Prim(index as u32, self.prims[index].clone())
    }

    fn add(&mut self, term: ENode, ty: Type, splat: Option<Scalar>, rewritten: bool) -> Id {
        self.egraph.analysis.0 = Some(Facts { ty, splat, rank: self.notes.len(), terms: Rc::new([term.clone()]) });
        let class = self.egraph.add(term);
        let origin = self.origin;
        self.notes.resize_with(self.egraph.nodes().len(), || Note { origin, rewritten });
        class
    }

    fn union(&mut self, a: Id, b: Id) {
        let [first, second] = [a, b].map(|id| &self.egraph[id]);
        let used = [first, second].iter().filter(|class| class.parents().len() > 0).count();
        let latest = first.data.rank.max(second.data.rank);
        match (self.egraph.union(a, b), used) {
            // A class that nothing uses yet can move after the children of all its terms.
            (true, 0) => self.egraph[a].data.rank = latest,
            (true, 2) => self.needs_rebuild = true,
            _ => {}
        }
    }
}

fn splat(prim: &Prim, args: &[Class]) -> Option<Scalar> {
    match prim {
        Prim::Const(tensor) if tensor.numel() == 1 => Some(tensor.get(0)),
        Prim::Broadcast { .. } => args[0].splat,
        _ => None,
    }
}

impl Class {
    /// The first of its terms that a function accepts.
    pub fn find<'a, T>(&'a self, mut accept: impl FnMut(&'a Prim, &'a [Id]) -> Option<T>) -> Option<T> {
        self.terms.iter().find_map(|term| accept(term.head.prim()?, &term.children))
    }

    fn has_two_of_a_kind(&self) -> bool {
        let kinds = self.terms.iter().filter_map(|term| term.head.prim()).map(std::mem::discriminant);
        self.terms.len() > 1 && kinds.array_combinations().any(|[a, b]| a == b)
    }

    /// Whether every element is this number, with the sign of a zero as given.
    pub fn is(&self, number: f64) -> bool {
        self.splat.is_some_and(|value| match value {
            Scalar::Float(value) => value.to_bits() == number.to_bits(),
            Scalar::Int(_) => value.to_f64() == number,
        })
    }
}

impl Head {
    pub fn prim(&self) -> Option<&Prim> {
        match self {
            Self::Prim(_, prim) => Some(prim),
            Self::Node(_) => None,
        }
    }

    fn key(&self) -> u64 {
        match *self {
            Self::Prim(number, _) => u64::from(number) << 1,
            Self::Node(value) => u64::from(value.0) << 1 | 1,
        }
    }
}

// Terms are cloned more than anything else is done to them, and a derived clone would push the children one by one.
impl Clone for ENode {
    fn clone(&self) -> Self {
        Self { head: self.head.clone(), children: Children::from_slice(&self.children) }
    }
}

impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Head {}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Head {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.key().cmp(&other.key())
    }
}

impl Hash for Head {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl Language for ENode {
    /// Only egg's pattern search indexes terms by this, and the rules do not use it.
    type Discriminant = ();

    fn discriminant(&self) {}

    fn matches(&self, other: &Self) -> bool {
        self.head == other.head && self.children.len() == other.children.len()
    }

    fn children(&self) -> &[Id] {
        &self.children
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children
    }
}

impl Analysis<ENode> for NextFacts {
    type Data = Facts;

    fn make(egraph: &mut EGraph<ENode, Self>, _: &ENode, _: Id) -> Facts {
        egraph.analysis.0.take().expect("a term is added with its facts")
    }

    fn remake(egraph: &mut EGraph<ENode, Self>, _: &ENode, id: Id) -> Facts {
        egraph[id].data.clone()
    }

    fn merge(&mut self, facts: &mut Facts, other: Facts) -> DidMerge {
        (facts.splat, facts.rank) = (facts.splat.or(other.splat), facts.rank.min(other.rank));
        if !Rc::ptr_eq(&facts.terms, &other.terms) {
            facts.terms = facts.terms.iter().chain(other.terms.iter()).take(MAX_TERMS).cloned().collect();
        }
        // No fact of a user depends on these.
        DidMerge(false, false)
    }
}
