//! Decides into how many rows a group of nests can be cut.
//!
//! Row `i` of a nest is the `i`-th equal part of its loop. Whatever one nest of the group writes and another touches
//! must have row `i` in the `i`-th equal part of its buffer. Then a row needs nothing from any other.

use super::tiling::PRODUCT_BLOCK;
use crate::exec::buffer::{Buffer, BufferId, View};
use crate::exec::layout::gcd;
use crate::exec::step::{LoopNest, Product};

/// Rows up to this size are fine however few they are.
const SMALL_ROW_BYTES: usize = 96 << 10;
/// Rows up to this size still fit the second cache, and are fine if there are enough to share out.
const LARGE_ROW_BYTES: usize = 1 << 20;
const ENOUGH_ROWS: usize = 8;

/// All that a group reads is live at once. So it may touch only so many bytes, or else so many times its largest tensor.
const MAX_LIVE_BYTES: usize = 256 << 20;
const MAX_LIVE_TENSORS: usize = 32;

/// Totals that all rows add to are kept once for each task. A task must read this many times their size.
pub const READS_PER_TOTAL: usize = 16;

/// Totals are small if that holds for so many tasks.
const FEW_TASKS: usize = 4;

/// The number of rows, unless the nests are better off apart. A single nest always has one.
pub fn count_rows(nests: &[&LoopNest], buffers: &[Buffer]) -> Option<usize> {
    let parts = |view: &View| view.layout.aligned_parts(buffers[view.buffer].len);
    let most_parts = |nest: &LoopNest| nest.product.as_ref().map_or(nest.count, Product::positions);
    let mut rows = nests.iter().fold(0, |rows, nest| gcd(rows, most_parts(nest)));
    let mut totals = Vec::new();
    for (writer, nest) in nests.iter().enumerate() {
        for write in &nest.writes {
            let others = nests.iter().enumerate().filter(|&(other, _)| other != writer);
            let mut touches =
                others.flat_map(|(_, other)| other.views()).filter(|view| view.buffer == write.view.buffer).peekable();
            if touches.peek().is_some() {
                rows = touches.chain([&write.view]).fold(rows, |rows, view| gcd(rows, parts(view)));
            } else if write.reduction.is_some() {
                totals.push((nest.count, &write.view));
            }
        }
    }
    let bytes = footprint(nests, buffers, |_| true);
    let largest = nests.iter().flat_map(|nest| nest.views()).map(|view| buffers[view.buffer].bytes()).max()?;
    if nests.len() > 1 && bytes > MAX_LIVE_BYTES.max(largest.saturating_mul(MAX_LIVE_TENSORS)) {
        return None;
    }
    let fits = |rows: usize| bytes / rows <= if rows >= ENOUGH_ROWS { LARGE_ROW_BYTES } else { SMALL_ROW_BYTES };
    // However long a product's rows are, a few of them are better than all.
    let finest = nests.iter().filter_map(|nest| nest.product.as_ref()).map(Product::positions).max();
    let is_fine = |rows: usize| fits(rows) || finest.is_some_and(|positions| positions / rows <= PRODUCT_BLOCK);
    for (count, view) in totals {
        let own_rows = gcd(rows, parts(view));
        let is_small = buffers[view.buffer].len * READS_PER_TOTAL * FEW_TASKS <= count;
        // Coarser rows spare the totals their copies, but small totals are not worth large rows.
        if is_fine(own_rows) && (!is_small || bytes / own_rows <= SMALL_ROW_BYTES)
            || !is_small && own_rows >= ENOUGH_ROWS
        {
            rows = own_rows;
        } else if !is_small && nests.len() > 1 {
            return None;
        }
    }
    (nests.len() == 1 || is_fine(rows)).then_some(rows)
}

/// The bytes that the nests touch in the chosen buffers.
pub fn footprint(nests: &[&LoopNest], buffers: &[Buffer], is_chosen: impl Fn(BufferId) -> bool) -> usize {
    let mut touched: Vec<(BufferId, usize)> = Vec::new();
    for view in nests.iter().flat_map(|nest| nest.views()).filter(|view| is_chosen(view.buffer)) {
        let bytes = buffers[view.buffer].bytes().min(view.layout.distinct() * view.dtype.size());
        match touched.iter_mut().find(|(buffer, _)| *buffer == view.buffer) {
            Some((_, most)) => *most = bytes.max(*most),
            None => touched.push((view.buffer, bytes)),
        }
    }
    touched.iter().map(|(_, bytes)| bytes).sum()
}
