//! The matrix product: `c[row, column] = sum over k of a[rows(row) + depths[k]] * b[k, column]`.
//!
//! `a` is read one element at a time through offsets, so any strides will do, sliding windows among them. A task
//! copies its part only if the depths lie far apart. `b` comes in panels, or as codes that a task makes panels of.

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use pulp::Arch;

use super::share::Share;
use super::tile::TILE_ROWS;
use super::{Coded, Context, Elements, Excess, Panels, Routine, pieces};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::exec::memory::CACHE_LINE;

/// A task's rows of `a`, to the depth of one pass, stay in the second cache beside a panel.
pub const MAX_ROWS: usize = 32 * TILE_ROWS;
/// A task of an interleaved product has fewer, since they lie far apart.
const INTERLEAVED_ROWS: usize = 8 * TILE_ROWS;
/// The multiplications that are worth a task.
const TASK_PRODUCTS: usize = 1 << 19;
const TASKS_PER_THREAD: usize = 16;
/// A task reads each of its panels for at least so many tiles.
const MIN_TASK_TILES: usize = 4;
/// A copy of `a` pays if it meets so many vectors of columns, and is this deep.
const COPY_VECTORS: usize = 16;
const COPY_DEPTH: usize = 32;

pub struct Multiply {
    /// `a`, and `c`, whose columns are dense.
    pub buffers: [BufferId; 2],
    pub right: Right,
    /// In `a` and in `c`.
    pub batches: [Layout; 2],
    pub rows: [Layout; 2],
    pub depths: Vec<isize>,
    pub panels: Panels,
    pub arch: Arch,
}

pub enum Right {
    /// With what was kept out of them.
    Panels(BufferId, Option<Arc<Excess>>),
    Coded(Arc<Coded>),
}

/// The axis, after the batches, along which a product is cut into parts.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    Rows,
    /// The parts of one batch add to `c`, and so must run in order.
    Depths,
}

impl Routine for Multiply {
    fn reads(&self) -> Vec<View> {
        let Self { buffers: [a, _], batches, rows, depths, panels, .. } = self;
        let (&first, &last) = depths.iter().minmax().into_option().expect("a product has a depth");
        let read_at_once = Run { size: panels.run * panels.lane_depths(), stride: 1 };
        let depth_ends = Layout::new(first, [Run { size: 2, stride: last - first }, read_at_once]);
        let layout = Layout::nested([&batches[0], &rows[0], &depth_ends]);
        let counts = [panels.source[0].count(), panels.depth];
        assert_eq!([batches[0].count(), depths.len()], counts, "`a` and `b` have the same batches and depths");
        let b = self.right_buffer().map(|buffer| View { buffer, dtype: panels.dtype(), layout: panels.layout() });
        [View { buffer: *a, dtype: panels.left_dtype(), layout }].into_iter().chain(b).collect()
    }

    fn writes(&self) -> View {
        let counts = |side: usize| [self.batches[side].count(), self.rows[side].count()];
        assert_eq!(counts(0), counts(1), "`a` and `c` have the same batches and rows");
        let columns = Layout::dense(self.panels.columns() / self.panels.run);
        let layout = Layout::nested([&self.batches[1], &self.rows[1], &columns]);
        View { buffer: self.buffers[1], dtype: self.panels.sum_dtype(), layout }
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        let batches = self.batches[0].count();
        let rows = self.rows[0].count();
        let panels = self.panels.count();
        let tiles = rows.div_ceil(TILE_ROWS);
        // Each element's sum has one order however the work is cut, so the cuts may depend on the threads.
        // A short tile takes about as long as a whole one, since it waits for the panel.
        let products = (batches * tiles * TILE_ROWS * self.depths.len()).saturating_mul(panels * self.panels.width);
        let wanted = match (products / TASK_PRODUCTS).min(TASKS_PER_THREAD * context.threads()) {
            0 | 1 => 1,
            several => several.next_multiple_of(context.threads().min(several)),
        };
        // Where each row holds all the batches, a thread takes a few rows through all of those.
        let outermost = |layout: &Layout| layout.runs().first().map_or(0, |run| run.stride.abs());
        let is_interleaved = batches > 1 && rows > MAX_ROWS && outermost(&self.rows[1]) > outermost(&self.batches[1]);
        let mut row_blocks = rows.div_ceil(if is_interleaved { INTERLEAVED_ROWS } else { MAX_ROWS });
        let least_panels = if self.copies_left(panels) { (2 * COPY_VECTORS).div_ceil(self.panels.vectors) } else { 1 };
        let panel_blocks = wanted.div_ceil(batches * row_blocks).min(panels / least_panels).max(1);
        row_blocks = row_blocks.max(wanted.div_ceil(batches * panel_blocks).min(tiles.div_ceil(MIN_TASK_TILES)));
        context.for_each_task(batches * row_blocks * panel_blocks, &|task, _| {
            let part = |count: usize, block: usize, blocks: usize| count * block / blocks..count * (block + 1) / blocks;
            let outer = task / panel_blocks;
            let (batch, row_block) = match is_interleaved {
                true => (outer % batches, outer / batches),
                false => (outer / row_blocks, outer % row_blocks),
            };
            let tiles = part(tiles, row_block, row_blocks);
            let share = Share {
                batch,
                rows: tiles.start * TILE_ROWS..rows.min(tiles.end * TILE_ROWS),
                panels: part(panels, task % panel_blocks, panel_blocks),
                ..self.first_batch(&|buffer| context.elements(buffer).0)
            };
            // SAFETY: the caller's, and the shares of the tasks are disjoint.
            unsafe { share.run() };
        });
        Ok(())
    }
}

impl Multiply {
    pub fn right_buffer(&self) -> Option<BufferId> {
        if let Right::Panels(buffer, _) = self.right { Some(buffer) } else { None }
    }

    /// Whether these panels have enough columns to pay for a copy of `a`.
    pub fn may_copy_left(form: &Panels, panels: usize) -> bool {
        panels * form.vectors >= COPY_VECTORS && form.run * form.lane_depths() == 1
    }

    /// Whether a task with so many panels copies its part of `a`.
    pub(super) fn copies_left(&self, panels: usize) -> bool {
        let Self { depths, panels: form, .. } = self;
        let is_worth =
            Self::may_copy_left(form, panels) && depths.len() >= COPY_DEPTH && self.len(Cut::Rows) > TILE_ROWS;
        is_worth && depths[0].abs_diff(depths[1]) * form.left_dtype().size() >= CACHE_LINE
    }

    /// The positions along a cut in one batch.
    pub fn len(&self, cut: Cut) -> usize {
        if cut == Cut::Rows { self.rows[0].count() } else { self.depths.len() }
    }

    /// Computes a part on this thread. Its positions count through all the batches.
    ///
    /// # Safety
    /// As for `Routine::run`, on the elements of `a` and `c` that this part has. `start` gives each buffer's address.
    pub unsafe fn run_part(&self, cut: Cut, positions: Range<usize>, start: &dyn Fn(BufferId) -> *mut u8) {
        for (batch, within) in pieces(positions, self.len(cut)) {
            let whole = Share { batch, ..self.first_batch(start) };
            let part = match cut {
                Cut::Rows => Share { rows: within, ..whole },
                Cut::Depths => Share { depths: within, ..whole },
            };
            for first in part.rows.clone().step_by(MAX_ROWS) {
                // SAFETY: the caller's.
                unsafe { Share { rows: first..part.rows.end.min(first + MAX_ROWS), ..part.clone() }.run() };
            }
        }
    }

    fn first_batch(&self, start: &dyn Fn(BufferId) -> *mut u8) -> Share<'_> {
        let [a, c] = self.buffers.map(|buffer| Elements(start(buffer)));
        let b = Elements(self.right_buffer().map_or(std::ptr::null_mut(), start));
        let [rows, panels, depths] = [self.rows[0].count(), self.panels.count(), self.depths.len()].map(|len| 0..len);
        Share { multiply: self, a, b, c, batch: 0, rows, panels, depths }
    }
}
