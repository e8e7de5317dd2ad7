//! Choosing one term for each class, so that the graph is cheap with shared nodes counted once.
//!
//! It starts from the fully rewritten graph, or from the original if that is cheaper. Then, class by class, it tries
//! the other terms: counting references tells exactly what a swap adds and what it frees.

use egg::Id;
use itertools::Itertools;
use smallvec::SmallVec;

use super::cost::{Elements, cost};
use super::egraph::{Head, Saturated};
use crate::ir::{Origin, Type};

/// The most classes that one swap may bring to life.
const MAX_SWAP: usize = 64;

/// The most times that every class is tried.
const MAX_ROUNDS: usize = 4;

/// A term whose children are positions in the order of classes, all before its own.
#[derive(Clone)]
pub struct Candidate {
    pub head: Head,
    pub children: SmallVec<[usize; 2]>,
    pub ty: Type,
    pub origin: Origin,
    cost: i64,
    rewritten: bool,
}

/// The terms of one class. Most have only one.
type Options = SmallVec<[Candidate; 1]>;

/// The term of each class that the roots need, in an order to build them in, and the roots' positions.
pub fn extract(saturated: Saturated, roots: impl Iterator<Item = Id>) -> (Vec<Option<Candidate>>, Vec<usize>) {
    let egraph = &saturated.egraph;
    let roots: Vec<_> = roots.map(|root| egraph[root].data.rank).collect();
    let options = candidates(&saturated);
    let starts = [false, true].map(|rewritten| Selection::new(&options, &roots, rewritten));
    let mut selection = starts.into_iter().min_by_key(Selection::total).expect("there are two");
    let open = (0..options.len()).filter(|&class| options[class].len() > 1).collect_vec();
    // A later swap can free what an earlier one was weighed against.
    for _ in 0..MAX_ROUNDS {
        if open.iter().filter(|&&class| selection.improve(class)).count() == 0 {
            break;
        }
    }
    let Selection { choice, references, .. } = selection;
    let chosen = itertools::izip!(options, choice, references);
    (chosen.map(|(mut terms, choice, references)| (references > 0).then(|| terms.swap_remove(choice))).collect(), roots)
}

/// By rank, each class's terms that make no cycle.
fn candidates(Saturated { egraph, notes }: &Saturated) -> Vec<Options> {
    let facts = (0..notes.len()).map(|id| &egraph[Id::from(id)].data).collect_vec();
    let mut options = vec![Options::new(); notes.len()];
    let mut elements = Elements::default();
    for (term, note, own) in itertools::izip!(egraph.nodes(), notes, &facts) {
        let child = |&id: &Id| facts[usize::from(id)];
        let children: SmallVec<_> = term.children.iter().map(|id| child(id).rank).collect();
        if children.iter().all(|&rank| rank < own.rank) {
            let first = term.children.first().map(|id| child(id).ty);
            let is_literal = own.splat.is_some() && first.is_none_or(|ty| ty.shape.is_empty());
            let written = elements.of(own.ty.shape);
            let read = first.map_or(0, |ty| elements.of(ty.shape));
            let cost = term.head.prim().filter(|_| !is_literal).map_or(0, |prim| cost(prim, written, read));
            let head = term.head.clone();
            let ty = own.ty;
            let origin = note.origin;
            let rewritten = note.rewritten;
            options[own.rank].push(Candidate { head, children, ty, origin, cost, rewritten });
        }
    }
    options
}

struct Selection<'a> {
    options: &'a [Options],
    choice: Vec<usize>,
    /// How many roots and live terms use each class. It is live if any do.
    references: Vec<u32>,
}

impl<'a> Selection<'a> {
    fn new(options: &'a [Options], roots: &[usize], rewritten: bool) -> Self {
        // A term is added after what it was rewritten to.
        let start = |terms: &Options| match rewritten {
            false => terms.len().saturating_sub(1),
            true => terms.iter().position(|term| !term.rewritten).unwrap_or(0),
        };
        let mut selection =
            Self { options, choice: options.iter().map(start).collect(), references: vec![0; options.len()] };
        roots.iter().for_each(|&root| selection.references[root] += 1);
        for class in (0..options.len()).rev() {
            if selection.references[class] > 0 {
                selection.chosen(class).children.iter().for_each(|&child| selection.references[child] += 1);
            }
        }
        selection
    }

    fn chosen(&self, class: usize) -> &'a Candidate {
        &self.options[class][self.choice[class]]
    }

    fn total(&self) -> i64 {
        (0..self.options.len()).filter(|&class| self.references[class] > 0).map(|class| self.chosen(class).cost).sum()
    }

    /// Swaps a class's term for any that is no dearer. Ties go toward the graph as it was written.
    /// Says whether the graph has changed.
    fn improve(&mut self, class: usize) -> bool {
        let dead = self.references[class] == 0;
        if dead && !self.is_small(self.chosen(class)) {
            return false;
        }
        let before = self.choice[class];
        // A dead class is priced as if it were needed, so that a user can weigh it.
        if dead {
            self.count(self.chosen(class), true);
        }
        for (position, other) in self.options[class].iter().enumerate() {
            let current = self.chosen(class);
            if position == self.choice[class] || !self.is_small(other) {
                continue;
            }
            let change = self.count(other, true) - self.count(current, false);
            if change < 0 || change == 0 && position > self.choice[class] {
                self.choice[class] = position;
            } else {
                self.count(current, true);
                self.count(other, false);
            }
        }
        if dead {
            self.count(self.chosen(class), false);
        }
        !dead && self.choice[class] != before
    }

    /// Adds or drops a term's references, and returns the cost of all that comes to life or dies.
    fn count(&mut self, term: &'a Candidate, add: bool) -> i64 {
        let mut total = 0;
        let mut pending = SmallVec::<[_; 8]>::from_slice(&[term]);
        while let Some(term) = pending.pop() {
            total += term.cost;
            for &child in &term.children {
                let before = self.references[child];
                self.references[child] = if add { before + 1 } else { before - 1 };
                if before.min(self.references[child]) == 0 {
                    pending.push(self.chosen(child));
                }
            }
        }
        total
    }

    /// Whether few dead classes lie below a term. Pricing long dead chains again and again would take quadratic time.
    fn is_small(&self, term: &'a Candidate) -> bool {
        let mut pending = SmallVec::<[_; 8]>::from_slice(&[term]);
        (0..MAX_SWAP).any(|_| {
            let children = pending.pop().into_iter().flat_map(|term| &term.children);
            pending.extend(children.filter(|&&child| self.references[child] == 0).map(|&child| self.chosen(child)));
            pending.is_empty()
        })
    }
}
