//! Turns the nests of a cluster into a group: fuses and tiles them, and decides where they write.
//!
//! Tasks are fixed runs of rows. Totals over all rows are kept for each task, and a later group adds them in order.

use super::fuse::fuse;
use super::group::{Group, Member, Total};
use super::nest::CompiledNest;
use super::place::Place;
use super::prefetch;
use super::rows::{count_rows, footprint};
use super::tiling::{Tiling, is_shared};
use crate::exec::buffer::{Buffer, BufferId, Home, View};
use crate::exec::formula::Subterms;
use crate::exec::layout::{Layout, Run};
use crate::exec::memory::CACHE_LINE;
use crate::exec::row::{Kernels, Kind};
use crate::exec::step::{LoopNest, Write};
use crate::exec::threads;

/// A group that touches more than this would only push its own inputs out of the last cache, so it writes past it.
const STREAM_BYTES: usize = 20 << 20;
/// Not so if the whole plan touches no more than this: most of that then stays there from run to run.
const RESIDENT_BYTES: usize = 40 << 20;
/// A line that is written past the cache begins and ends with ordinary stores, so it must be this long.
const SHORTEST_STREAMED_LINE: usize = 256;

/// What the groups of one plan are made with.
pub struct Assembler<'a> {
    pub buffers: &'a mut Vec<Buffer>,
    pub kernels: &'a Kernels,
    /// Of the buffers that no group keeps to itself.
    pub plan_bytes: usize,
}

impl Assembler<'_> {
    /// The group of these nests, and after it those that combine its tasks' totals.
    ///
    /// `is_private` tells the temporaries that nothing outside these nests uses.
    pub fn groups(&mut self, nests: Vec<LoopNest>, is_private: &dyn Fn(BufferId) -> bool) -> Vec<Group> {
        if nests.is_empty() {
            return Vec::new();
        }
        let rows = count_rows(&Vec::from_iter(&nests), self.buffers).expect("a cluster has rows");
        let mut nests = fuse(nests, is_private);
        if nests.is_empty() {
            return Vec::new();
        }
        let borrowed = Vec::from_iter(&nests);
        let tiling = Tiling::new(&borrowed, rows, self.buffers);
        let traffic = footprint(&borrowed, self.buffers, |buffer| !is_private(buffer));
        let prefetches = prefetch::distribute(&nests, tiling, traffic, self.buffers, is_private);
        let overflows = traffic >= STREAM_BYTES && self.plan_bytes > RESIDENT_BYTES;
        let streamed: Vec<_> =
            nests.iter().map(|nest| if overflows { streamed(nest, &nests) } else { Vec::new() }).collect();

        let mut places = Vec::<Place>::new();
        let mut totals = Vec::new();
        let mut combinations = Vec::new();
        for write in nests.iter_mut().flat_map(|nest| &mut nest.writes) {
            if places.iter().any(|place| place.buffer == write.view.buffer) {
                continue;
            }
            let len = self.buffers[write.view.buffer].len;
            let is_shared = is_shared(write, rows, self.buffers);
            let place = if is_shared && tiling.tasks() > 1 {
                let (place, combination) = self.totals_for_each_task(write, tiling.tasks());
                combinations.push(combination);
                place
            } else if is_private(write.view.buffer) && tiling.block_rows < rows {
                self.shrink_to_a_block(write.view.buffer, tiling)
            } else {
                Place::whole(write.view.buffer)
            };
            if let Some(op) = write.reduction {
                let kind = Kind::of(write.view.dtype);
                let identity = kind.bits(op.identity(kind.dtype()));
                let len = if is_shared { len } else { len / rows };
                totals.push(Total { place, identity, kind, len, is_shared });
            }
            places.push(place);
        }
        let compile = |(position, nest): (usize, &LoopNest)| {
            let Some(product) = nest.product.clone() else {
                let (streamed, prefetches) = (&streamed[position], &prefetches[position]);
                return Member::Nest(CompiledNest::new(self.kernels, nest, rows, &places, streamed, prefetches));
            };
            let places = product.multiply.buffers.map(|buffer| Place::among(&places, buffer));
            Member::Product { row_len: product.positions() / rows, product, places }
        };
        let compiled = nests.iter().enumerate().map(compile).collect();
        let streams = streamed.iter().any(|buffers: &Vec<_>| !buffers.is_empty());
        let combining = combinations.into_iter().flat_map(|nest| self.groups(vec![nest], &|_| false));
        std::iter::once(Group { members: compiled, totals, tiling, streams }).chain(combining).collect()
    }

    /// Sends a reduction to a new buffer with totals for each task. Also gives the nest that combines them.
    fn totals_for_each_task(&mut self, write: &mut Write, tasks: usize) -> (Place, LoopNest) {
        let dtype = write.view.dtype;
        let len = self.buffers[write.view.buffer].len;
        let pitch = len.next_multiple_of(CACHE_LINE / dtype.size());
        self.buffers.push(Buffer { dtype, len: tasks * pitch, home: Home::Temporary });
        let buffer = self.buffers.len() - 1;
        let [from, to] = [pitch as isize, 0]
            .map(|stride| Layout::new(0, [Run { size: tasks, stride }, Run { size: len, stride: 1 }]));
        let mut terms = Subterms::default();
        let term = terms.load(&View { buffer, dtype, layout: from });
        let combined = Write { term, view: write.view.with(to), reduction: write.reduction };
        write.view.buffer = buffer;
        (Place { per_task: pitch * dtype.size(), ..Place::whole(buffer) }, LoopNest::new(tasks * len, terms, combined))
    }

    /// Leaves a buffer room for one block of each thread, which it then uses again and again.
    fn shrink_to_a_block(&mut self, id: BufferId, tiling: Tiling) -> Place {
        let buffer = &mut self.buffers[id];
        let row_bytes = buffer.bytes() / tiling.rows;
        let block_bytes = (row_bytes * tiling.block_rows).next_multiple_of(2 * CACHE_LINE);
        buffer.len = block_bytes * tiling.tasks().min(threads::cores()) / buffer.dtype.size();
        Place { per_worker: block_bytes, per_row: -(row_bytes as isize), ..Place::whole(id) }
    }
}

/// The buffers that a nest should write past the cache.
fn streamed(nest: &LoopNest, group: &[LoopNest]) -> Vec<BufferId> {
    if nest.product.is_some() || nest.lanes() < SHORTEST_STREAMED_LINE {
        return Vec::new();
    }
    let is_suited = |write: &&Write| {
        let others = group.iter().flat_map(LoopNest::views).filter(|view| view.buffer == write.view.buffer);
        write.reduction.is_none() && write.view.layout == Layout::dense(nest.count) && others.count() == 1
    };
    let views = nest.writes.iter().filter(is_suited).map(|write| &write.view);
    let size = views.clone().map(|view| view.dtype.size()).max().filter(|&size| size >= size_of::<f32>());
    views
        .filter(|view| Some(view.dtype.size()) == size && Kind::of(view.dtype).dtype() == view.dtype)
        .map(|view| view.buffer)
        .collect()
}
