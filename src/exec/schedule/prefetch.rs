//! Distributes the fetching of the next block's inputs among the nests over this one.
//!
//! Otherwise the first nest would wait for memory, and memory for the other nests.

use itertools::Itertools;

use super::place::Place;
use super::tiling::Tiling;
use crate::exec::buffer::{Buffer, BufferId};
use crate::exec::layout::Layout;
use crate::exec::step::LoopNest;

/// What a group touches below this is in the second cache already.
const NEAR_BYTES: usize = 1 << 20;
/// How far ahead a nest reads when it is alone.
const LEAD_BYTES: usize = 4 << 10;

/// A nest asks for `stride` more bytes with each element, from `offset` on.
pub struct Prefetch {
    pub place: Place,
    pub offset: usize,
    pub stride: usize,
}

/// The prefetches of each nest.
pub fn distribute(
    nests: &[LoopNest],
    tiling: Tiling,
    traffic: usize,
    buffers: &[Buffer],
    is_private: &dyn Fn(BufferId) -> bool,
) -> Vec<Vec<Prefetch>> {
    let mut prefetches: Vec<Vec<Prefetch>> = nests.iter().map(|_| Vec::new()).collect();
    let count = nests.iter().map(|nest| nest.count).max().unwrap_or(0);
    if traffic < NEAR_BYTES || nests.iter().any(|nest| nest.product.is_some()) {
        return prefetches;
    }
    let long = || nests.iter().enumerate().filter(|(_, nest)| nest.count == count);
    let inputs: Vec<BufferId> = long()
        .flat_map(|(_, nest)| nest.views())
        .filter(|view| view.layout == Layout::dense(buffers[view.buffer].len) && !is_private(view.buffer))
        .map(|view| view.buffer)
        .filter(|&buffer| !nests.iter().any(|nest| nest.writes_to(buffer)))
        .unique()
        .collect();
    // One byte of each element of each input is a share, and each nest takes shares in proportion to its cost.
    let shares = inputs.iter().flat_map(|&buffer| (0..buffers[buffer].dtype.size()).map(move |byte| (buffer, byte)));
    let total_shares = shares.clone().count();
    let total_cost = long().map(|(_, nest)| nest.cost()).sum::<usize>();
    let row_len = count / tiling.rows;
    for (share, (buffer, byte)) in shares.enumerate() {
        let mut cost = 0;
        let taker = long().find(|(_, nest)| {
            cost += nest.cost();
            2 * cost * total_shares > (2 * share + 1) * total_cost
        });
        let taken = &mut prefetches[taker.expect("the last nest takes what is left").0];
        let size = buffers[buffer].dtype.size();
        let block_len = row_len * tiling.block_rows;
        let lead = if long().count() == 1 { LEAD_BYTES } else { block_len * (size + byte) };
        if taken.last().is_none_or(|last| last.place.buffer != buffer) {
            taken.push(Prefetch { place: Place::whole(buffer), offset: lead, stride: 0 });
        }
        let last = taken.last_mut().expect("one was just added");
        last.stride += 1;
        // The nest advances more slowly than the blocks do, and catches up at the start of each.
        last.place.per_row = (row_len * (size - last.stride)) as isize;
    }
    prefetches
}
