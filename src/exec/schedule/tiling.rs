//! Cuts the rows of a group into tasks, and those into blocks that stay in the cache.

use super::rows::{READS_PER_TOTAL, footprint};
use crate::exec::buffer::Buffer;
use crate::exec::layout::gcd;
use crate::exec::routine::Cut;
use crate::exec::step::{LoopNest, Product, Write};

/// A block of rows should touch about this much.
const BLOCK_BYTES: usize = 64 << 10;
/// A task should be worth this many instructions on an element, or more.
const TASK_COST: usize = 1 << 17;
const MAX_TASKS: usize = 64;
/// A task adds at most about this many rows to one total, for accuracy.
const MAX_ADDITIONS: usize = 512;
/// Lines that are reduced are cut to this length, so that no lane adds up very many elements.
pub const LONGEST_REDUCED_LINE: usize = 1 << 14;
/// A block has at least so many rows or depths of a product, which pay for reading its other operand.
pub const PRODUCT_BLOCK: usize = 96;
/// A multiple of this many elements is a whole number of turns of any main loop.
const VECTOR_RUN: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub rows: usize,
    pub task_rows: usize,
    pub block_rows: usize,
}

impl Tiling {
    pub fn new(nests: &[&LoopNest], rows: usize, buffers: &[Buffer]) -> Self {
        let cost = nests.iter().map(|nest| nest.count.saturating_mul(nest.cost())).fold(0, usize::saturating_add);
        let mut tasks = 1 << (cost / TASK_COST).clamp(1, MAX_TASKS).ilog2();
        for nest in nests {
            for write in nest.writes.iter().filter(|write| is_shared(write, rows, buffers)) {
                let depth = nest.count / buffers[write.view.buffer].len;
                let in_registers =
                    write.view.layout.runs().last().filter(|run| run.stride == 0).map_or(1, |run| run.size);
                let for_accuracy = depth / in_registers.min(LONGEST_REDUCED_LINE) / MAX_ADDITIONS;
                tasks = tasks.min(depth.div_ceil(READS_PER_TOTAL)).max(for_accuracy);
            }
        }
        // Cuts should fall between the lines of the longest nest, or at least between its vectors.
        let longest = nests.iter().max_by_key(|nest| nest.count).expect("a group has a nest");
        let line_rows = longest.lanes().div_ceil(longest.count / rows);
        let rounded = |count: usize| {
            let unit = if line_rows > 1 && line_rows <= count { line_rows } else { 1 << count.min(VECTOR_RUN).ilog2() };
            if line_rows == 1 && count < VECTOR_RUN { count } else { count.next_multiple_of(unit) }
        };
        let mut task_rows = rounded(rows.div_ceil(tasks));
        let row_bytes = footprint(nests, buffers, |_| true) as f64 / rows as f64;
        let mut block_rows = rounded(((BLOCK_BYTES as f64 / row_bytes) as usize).clamp(1, task_rows.min(rows)));
        let products = || nests.iter().filter_map(|nest| nest.product.as_ref());
        for product in products() {
            block_rows = block_rows.max(PRODUCT_BLOCK.div_ceil(product.positions() / rows));
            // Such tasks are long, so their number should divide evenly among the threads.
            task_rows = task_rows.max(rows.div_ceil(1 << (rows / block_rows).max(1).ilog2()));
        }
        // A product that is cut along its depths adds to its result, so no two tasks may share one of its batches.
        let most_tasks = products().filter(|product| product.cut == Cut::Depths).map(Product::batches).fold(rows, gcd);
        let task_rows = task_rows.next_multiple_of(rows / most_tasks).min(rows);
        let is_whole = nests.len() == 1 || 2 * block_rows > task_rows;
        Self { rows, task_rows, block_rows: if is_whole { task_rows } else { block_rows } }
    }

    pub fn tasks(self) -> usize {
        self.rows.div_ceil(self.task_rows)
    }
}

/// Whether it is a reduction to which different rows add.
pub fn is_shared(write: &Write, rows: usize, buffers: &[Buffer]) -> bool {
    write.reduction.is_some() && !write.view.layout.aligned_parts(buffers[write.view.buffer].len).is_multiple_of(rows)
}
