//! Gathers nests that share data into clusters, and puts the clusters in an order that respects their dependencies.
//!
//! Each nest in turn tries to merge with the clusters that touch its buffers, the largest buffer first. So a gradient
//! joins the forward computation that reads the same tensor, wherever the graph has placed the two.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;
use smallvec::SmallVec;

use super::rows::count_rows;
use crate::exec::buffer::Buffer;
use crate::exec::step::{LoopNest, Step};

/// These bound the time of planning.
const MAX_NESTS: usize = 48;
const MAX_SEARCH: usize = 48;
const MAX_CANDIDATES: usize = 4;

/// A tensor is small if a loop is more than this many times as long.
const SMALL_FRACTION: usize = 4;

/// A cluster has the number of its first step.
struct Clusters<'a> {
    steps: &'a [Step],
    buffers: &'a [Buffer],
    cluster_of: Vec<usize>,
    /// In order.
    members: Vec<Vec<usize>>,
    /// For each step, the later ones that must wait for it.
    dependents: Vec<SmallVec<[usize; 4]>>,
}

/// Each cluster is one routine, or nests in an order that they can run in.
pub fn cluster(steps: Vec<Step>, buffers: &[Buffer]) -> Vec<Vec<Step>> {
    let count = steps.len();
    let cluster_of = (0..count).collect();
    let members = (0..count).map(|step| vec![step]).collect();
    let mut clusters =
        Clusters { steps: &steps, buffers, cluster_of, members, dependents: vec![SmallVec::new(); count] };
    // Each writer waits for the one before, so a reader need only wait for the last.
    let mut last_writers = vec![None::<usize>; buffers.len()];
    let mut users = vec![Vec::new(); buffers.len()];
    for (position, step) in steps.iter().enumerate() {
        let mut touched = step.buffers();
        touched.sort_by_key(|&buffer| (Reverse(buffers[buffer].bytes()), buffer));
        touched.dedup();
        touched
            .iter()
            .filter_map(|&buffer| last_writers[buffer])
            .for_each(|writer| clusters.dependents[writer].push(position));
        last_writers[step.result()] = Some(position);
        let Step::Nest(nest) = step else { continue };
        for &buffer in touched.iter().filter(|&&buffer| nest.product.as_ref().is_none_or(|own| own.large == buffer)) {
            // Only reading the same small tensor is no reason to run together.
            let is_large = nest.product.is_some() || buffers[buffer].len * SMALL_FRACTION >= nest.count;
            let is_worthwhile = |&other: &usize| steps[other].result() == buffer || is_large;
            for other in users[buffer].iter().copied().rev().take(MAX_CANDIDATES).filter(is_worthwhile) {
                clusters.try_merge(clusters.cluster_of[other], clusters.cluster_of[position]);
            }
            users[buffer].push(position);
        }
    }
    let order = clusters.sorted();
    let mut steps: Vec<_> = steps.into_iter().map(Some).collect();
    order.into_iter().map(|members| members.into_iter().filter_map(|step| steps[step].take()).collect()).collect()
}

impl Clusters<'_> {
    fn try_merge(&mut self, a: usize, b: usize) {
        let (first, second) = (a.min(b), a.max(b));
        if a == b
            || self.members[a].len() + self.members[b].len() > MAX_NESTS
            || self.detours(a, b)
            || self.detours(b, a)
        {
            return;
        }
        let members: Vec<usize> = self.members[a].iter().merge(&self.members[b]).copied().collect();
        let nest = |&step: &usize| if let Step::Nest(nest) = &self.steps[step] { Some(nest) } else { None };
        let nests: Vec<&LoopNest> = members.iter().filter_map(nest).collect();
        if count_rows(&nests, self.buffers).is_some() {
            std::mem::take(&mut self.members[second]).into_iter().for_each(|step| self.cluster_of[step] = first);
            self.members[first] = members;
        }
    }

    fn successors(&self, cluster: usize) -> impl Iterator<Item = usize> {
        let dependents = self.members[cluster].iter().flat_map(|&step| &self.dependents[step]);
        dependents.map(|&step| self.cluster_of[step]).filter(move |&other| other != cluster)
    }

    /// Whether `to` may wait for `from` by way of a third cluster.
    fn detours(&self, from: usize, to: usize) -> bool {
        let mut reached = vec![from];
        let mut visited = 0;
        while let Some(&cluster) = reached.get(visited) {
            for next in self.successors(cluster) {
                if next == to && cluster != from || reached.len() > MAX_SEARCH {
                    return true;
                }
                if next != to && !reached.contains(&next) {
                    reached.push(next);
                }
            }
            visited += 1;
        }
        false
    }

    /// As near to the order of the steps as the dependencies allow.
    fn sorted(self) -> Vec<Vec<usize>> {
        let clusters = || (0..self.members.len()).filter(|&cluster| !self.members[cluster].is_empty());
        let mut waiting = vec![0; self.members.len()];
        clusters().flat_map(|cluster| self.successors(cluster)).for_each(|next| waiting[next] += 1);
        let mut ready: BinaryHeap<_> = clusters().filter(|&cluster| waiting[cluster] == 0).map(Reverse).collect();
        let mut order = Vec::new();
        while let Some(Reverse(cluster)) = ready.pop() {
            for next in self.successors(cluster) {
                waiting[next] -= 1;
                ready.extend((waiting[next] == 0).then_some(Reverse(next)));
            }
            order.push(self.members[cluster].clone());
        }
        assert_eq!(order.len(), clusters().count(), "merging clusters makes no cycle");
        order
    }
}
