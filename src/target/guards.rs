//! A graph's guards in the one form that a runtime checks: one size is at most another.

use indexmap::IndexMap;
use itertools::Itertools;

use crate::error::{Result, error};
use crate::ir::{Graph, Origin};
use crate::shape::{Dim, Guard};

/// `low <= high`, as a part of a guard.
#[derive(Clone, Copy)]
pub struct Inequality {
    pub low: Dim,
    pub high: Dim,
    pub guard: Guard,
    pub origin: Origin,
}

/// They all hold exactly where these guards of a graph do. Of those that differ by a constant, only the strictest is given.
pub fn inequalities(graph: &Graph, guards: impl Iterator<Item = (Guard, Origin)>) -> Result<Vec<Inequality>> {
    let mut strictest: IndexMap<[Dim; 2], (i64, Inequality)> = IndexMap::new();
    for (guard, origin) in guards {
        for (low, high) in parts(guard).into_iter().filter(|&(low, high)| !low.surely_at_most(high)) {
            if low.overflowed() || high.overflowed() {
                let names = guard.sides().into_iter().flat_map(Dim::symbols).map(|symbol| symbol.name().to_owned());
                let error = error!("a condition on the dynamic sizes is too long to be checked in an export");
                return Err(graph.blame(origin, error.needing(names.unique().collect())));
            }
            let inequality = Inequality { low, high, guard, origin };
            let slack = constant_term(high).saturating_sub(constant_term(low));
            let key = [low, high].map(|side| side - constant_term(side));
            let kept = strictest.entry(key).or_insert((slack, inequality));
            if slack < kept.0 {
                *kept = (slack, inequality);
            }
        }
    }
    Ok(strictest.into_values().map(|(_, inequality)| inequality).collect())
}

fn parts(guard: Guard) -> Vec<(Dim, Dim)> {
    match guard {
        Guard::AtMost(a, b) => vec![(a, b)],
        Guard::Equal(a, b) => vec![(a, b), (b, a)],
        // `a` is neither above both 1 and `b`, nor below both, nor strictly between them.
        Guard::Stretches(a, b) => {
            let not_between = |low: Dim, high: Dim| ((a - low).minimum(high - a), Dim::ZERO);
            let mut parts = vec![(a, b.maximum(1)), (b.minimum(1), a), not_between(Dim::ONE, b)];
            if !Dim::ZERO.surely_at_most(b) {
                parts.push(not_between(b, Dim::ONE));
            }
            parts
        }
    }
}

fn constant_term(size: Dim) -> i64 {
    size.terms().iter().find(|term| term.factors.is_empty()).map_or(0, |term| term.coefficient)
}
