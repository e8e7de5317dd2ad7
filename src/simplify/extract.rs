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

/// A term whose class and children are positions in the order of classes. The children all come first.
pub struct Candidate<'e> {
    class: usize,
    pub head: &'e Head,
    pub children: SmallVec<[usize; 2]>,
    pub ty: &'e Type,
    pub origin: Origin,
    cost: i64,
    rewritten: bool,
}

/// The terms that make no cycle, class by class, and in each as they were added.
pub fn candidates(Saturated { egraph, notes }: &Saturated) -> Vec<Candidate<'_>> {
    let facts = (0..notes.len()).map(|id| &egraph[Id::from(id)].data).collect_vec();
    let mut elements = Elements::default();
    let mut candidates = Vec::with_capacity(notes.len());
    for (term, note, own) in itertools::izip!(egraph.nodes(), notes, &facts) {
        let child = |&id: &Id| facts[usize::from(id)];
        let children: SmallVec<_> = term.children.iter().map(|id| child(id).rank).collect();
        if children.iter().all(|&rank| rank < own.rank) {
            let first = term.children.first().map(|id| child(id).ty);
            let is_literal = own.splat.is_some() && first.is_none_or(|ty| ty.shape.is_empty());
            let written = elements.of(own.ty.shape);
            let read = || first.map_or(0, |ty| elements.of(ty.shape));
            candidates.push(Candidate {
                class: own.rank,
                head: &term.head,
                children,
                ty: &own.ty,
                origin: note.origin,
                cost: term.head.prim().filter(|_| !is_literal).map_or(0, |prim| cost(prim, written, read)),
                rewritten: note.rewritten,
            });
        }
    }
    candidates
}

/// For each class that the roots need, its term. That is an order to build them in.
pub fn extract<'a>(candidates: &'a [Candidate<'a>], roots: &[usize]) -> Vec<Option<&'a Candidate<'a>>> {
    let terms = candidates.iter().sorted_by_key(|term| term.class).collect_vec();
    let classes = || terms.chunk_by(|a, b| a.class == b.class);
    // A term is added after what it was rewritten to.
    let original = Selection::new(classes().map(|terms| terms[terms.len() - 1]), roots);
    let furthest = |terms: &[&'a Candidate]| terms.iter().copied().find(|term| !term.rewritten).unwrap_or(terms[0]);
    let rewritten = Selection::new(classes().map(furthest), roots);
    let mut selection = std::cmp::min_by_key(original, rewritten, Selection::total);
    let open = classes().filter(|terms| terms.len() > 1).collect_vec();
    // A later swap can free what an earlier one was weighed against.
    for _ in 0..MAX_ROUNDS {
        if open.iter().filter(|terms| selection.improve(terms)).count() == 0 {
            break;
        }
    }
    selection.classes.into_iter().map(|class| class.term.filter(|_| class.references > 0)).collect()
}

#[derive(Clone, Default)]
struct Choice<'a> {
    term: Option<&'a Candidate<'a>>,
    /// How many roots and live terms use the class. It is live if any do.
    references: u32,
}

struct Selection<'a> {
    classes: Vec<Choice<'a>>,
    /// Room for the terms that a walk has yet to visit.
    pending: Vec<&'a Candidate<'a>>,
}

impl<'a> Choice<'a> {
    fn chosen(&self) -> &'a Candidate<'a> {
        self.term.expect("a class that is used has a term")
    }
}

impl<'a> Selection<'a> {
    /// The terms are in the order of their classes.
    fn new(terms: impl DoubleEndedIterator<Item = &'a Candidate<'a>>, roots: &[usize]) -> Self {
        let mut terms = terms.rev().peekable();
        let mut classes = vec![Choice::default(); terms.peek().map_or(0, |last| last.class + 1)];
        roots.iter().for_each(|&root| classes[root].references += 1);
        for term in terms {
            classes[term.class].term = Some(term);
            if classes[term.class].references > 0 {
                term.children.iter().for_each(|&child| classes[child].references += 1);
            }
        }
        Self { classes, pending: Vec::new() }
    }

    fn total(&self) -> i64 {
        self.classes.iter().filter(|class| class.references > 0).map(|class| class.chosen().cost).sum()
    }

    /// Swaps a class's term for any of its terms that is no dearer. Ties go toward the graph as it was written.
    /// Says whether the graph has changed.
    fn improve(&mut self, terms: &[&'a Candidate<'a>]) -> bool {
        let class = terms[0].class;
        let before = self.classes[class].chosen();
        let dead = self.classes[class].references == 0;
        if dead && !self.is_small(before) {
            return false;
        }
        // A dead class is priced as if it were needed, so that a user can weigh it.
        if dead {
            self.count(before, true);
        }
        let mut current = before;
        for &other in terms {
            if std::ptr::eq(other, current) || !self.is_small(other) {
                continue;
            }
            let change = self.count(other, true) - self.count(current, false);
            let is_later = std::ptr::from_ref(other) > std::ptr::from_ref(current);
            if change < 0 || change == 0 && is_later {
                current = other;
            } else {
                self.count(current, true);
                self.count(other, false);
            }
        }
        self.classes[class].term = Some(current);
        if dead {
            self.count(current, false);
        }
        !dead && !std::ptr::eq(current, before)
    }

    /// Adds or drops a term's references, and returns the cost of all that comes to life or dies.
    fn count(&mut self, term: &'a Candidate<'a>, add: bool) -> i64 {
        let mut total = 0;
        let mut next = Some(term);
        while let Some(term) = next {
            total += term.cost;
            for &child in &term.children {
                let class = &mut self.classes[child];
                class.references = if add { class.references + 1 } else { class.references - 1 };
                if class.references == u32::from(add) {
                    self.pending.push(class.chosen());
                }
            }
            next = self.pending.pop();
        }
        total
    }

    /// Whether few dead classes lie below a term. Pricing long dead chains again and again would take quadratic time.
    fn is_small(&mut self, mut term: &'a Candidate<'a>) -> bool {
        for _ in 0..MAX_SWAP {
            let children = term.children.iter().map(|&child| &self.classes[child]);
            self.pending.extend(children.filter(|class| class.references == 0).map(Choice::chosen));
            let Some(next) = self.pending.pop() else { return true };
            term = next;
        }
        self.pending.clear();
        false
    }
}
