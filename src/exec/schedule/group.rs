//! Runs the passes of a group block by block, so that a block of rows comes from memory once for all of them.
//!
//! Tasks are fixed runs of rows. Totals over all rows are kept for each task, and a later group adds them in order.

use std::cell::RefCell;
use std::ops::Range;

use super::fuse::fuse;
use super::nest::{Nest, Place, Position};
use super::prefetch;
use super::rows::{READS_PER_TOTAL, count_rows, footprint};
use super::{Scheduler, Stage};
use crate::exec::buffer::{Buffer, BufferId, Home, View};
use crate::exec::context::Context;
use crate::exec::formula::Terms;
use crate::exec::layout::{Layout, Run};
use crate::exec::memory::LINE;
use crate::exec::row::{self, Kind, Tiles};
use crate::exec::step::{Pass, Write};
use crate::exec::threads;

/// A block of rows should touch about this much.
const BLOCK_BYTES: usize = 64 << 10;
/// A task should be worth this many instructions on an element, or more.
const TASK_COST: usize = 1 << 17;
const MAX_TASKS: usize = 64;
/// A task adds at most about this many rows to one total, for accuracy.
const MAX_ADDITIONS: usize = 512;
/// A group that moves more than this would only push its own inputs out of the last cache, so it writes past it.
const STREAM_BYTES: usize = 20 << 20;

thread_local! {
    static TILES: RefCell<Tiles> = RefCell::default();
}

pub struct Group {
    nests: Vec<Nest>,
    totals: Vec<Total>,
    tiling: Tiling,
    streams: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub rows: usize,
    pub task_rows: usize,
    pub block_rows: usize,
}

/// The buffer of a fold, which starts out as the identity.
struct Total {
    place: Place,
    identity: u64,
    kind: Kind,
    /// The elements of each row, or of each task if all its rows share them.
    len: usize,
    is_shared: bool,
}

impl Tiling {
    fn new(passes: &[&Pass], rows: usize, buffers: &[Buffer]) -> Self {
        let cost = passes.iter().map(|pass| pass.count.saturating_mul(pass.cost())).fold(0, usize::saturating_add);
        let mut tasks = 1 << (cost / TASK_COST).clamp(1, MAX_TASKS).ilog2();
        for pass in passes {
            for write in pass.writes.iter().filter(|write| is_shared(write, rows, buffers)) {
                let depth = pass.count / buffers[write.view.buffer].len;
                let in_registers =
                    write.view.layout.runs().last().filter(|run| run.stride == 0).map_or(1, |run| run.size);
                let for_accuracy = depth / in_registers.min(Nest::LONGEST_FOLD) / MAX_ADDITIONS;
                tasks = tasks.min(depth.div_ceil(READS_PER_TOTAL)).max(for_accuracy);
            }
        }
        // Cuts should fall between the lines of the longest pass, or at least between its vectors.
        let longest = passes.iter().max_by_key(|pass| pass.count).expect("a group has a pass");
        let line_rows = longest.lanes().div_ceil(longest.count / rows);
        let rounded = |count: usize| {
            let unit = if line_rows > 1 && line_rows <= count { line_rows } else { 1 << count.min(64).ilog2() };
            if line_rows == 1 && count < 64 { count } else { count.next_multiple_of(unit) }
        };
        let task_rows = rounded(rows.div_ceil(tasks)).min(rows);
        let row_bytes = footprint(passes, buffers, |_| true) as f64 / rows as f64;
        let block_rows = rounded(((BLOCK_BYTES as f64 / row_bytes) as usize).clamp(1, task_rows));
        let is_whole = passes.len() == 1 || 2 * block_rows > task_rows;
        Self { rows, task_rows, block_rows: if is_whole { task_rows } else { block_rows } }
    }

    fn tasks(self) -> usize {
        self.rows.div_ceil(self.task_rows)
    }
}

/// Whether it is a fold to which different rows add.
fn is_shared(write: &Write, rows: usize, buffers: &[Buffer]) -> bool {
    write.fold.is_some() && !write.view.layout.aligned_parts(buffers[write.view.buffer].len).is_multiple_of(rows)
}

impl Scheduler<'_> {
    /// `is_private` tells the temporaries that nothing outside these passes uses.
    pub(super) fn add_group(&mut self, passes: Vec<Pass>, is_private: &dyn Fn(BufferId) -> bool) {
        if passes.is_empty() {
            return;
        }
        let rows = count_rows(&Vec::from_iter(&passes), self.buffers).expect("a cluster has rows");
        let mut passes = fuse(passes, is_private);
        if passes.is_empty() {
            return;
        }
        let borrowed = Vec::from_iter(&passes);
        let tiling = Tiling::new(&borrowed, rows, self.buffers);
        let traffic = footprint(&borrowed, self.buffers, |buffer| !is_private(buffer));
        let prefetches = prefetch::deal(&passes, tiling, traffic, self.buffers, is_private);
        let streamed: Vec<_> = passes.iter().map(|pass| streamed(pass, &passes, traffic)).collect();

        let (mut places, mut totals, mut combinations) = (Vec::<Place>::new(), Vec::new(), Vec::new());
        for write in passes.iter_mut().flat_map(|pass| &mut pass.writes) {
            if places.iter().any(|place| place.buffer == write.view.buffer) {
                continue;
            }
            let (len, is_shared) = (self.buffers[write.view.buffer].len, is_shared(write, rows, self.buffers));
            let place = if is_shared && tiling.tasks() > 1 {
                let (place, combination) = self.totals_for_each_task(write, tiling.tasks());
                combinations.push(combination);
                place
            } else if is_private(write.view.buffer) && tiling.block_rows < rows {
                self.shrink_to_a_block(write.view.buffer, tiling)
            } else {
                Place::whole(write.view.buffer)
            };
            if let Some(op) = write.fold {
                let kind = Kind::of(write.view.dtype);
                let (identity, len) = (kind.bits(op.identity(kind.dtype())), if is_shared { len } else { len / rows });
                totals.push(Total { place, identity, kind, len, is_shared });
            }
            places.push(place);
        }
        let nest = |(position, pass): (usize, &Pass)| {
            Nest::new(self, pass, rows, &places, &streamed[position], &prefetches[position])
        };
        let nests = passes.iter().enumerate().map(nest).collect();
        let streams = streamed.iter().any(|buffers: &Vec<_>| !buffers.is_empty());
        self.stages.push(Stage::Group(Group { nests, totals, tiling, streams }));
        combinations.into_iter().for_each(|pass| self.add_group(vec![pass], &|_| false));
    }

    /// Sends a fold to a new buffer with totals for each task. Also gives the pass that combines them.
    fn totals_for_each_task(&mut self, write: &mut Write, tasks: usize) -> (Place, Pass) {
        let (dtype, len) = (write.view.dtype, self.buffers[write.view.buffer].len);
        let pitch = len.next_multiple_of(LINE / dtype.size());
        self.buffers.push(Buffer { dtype, len: tasks * pitch, home: Home::Temporary });
        let buffer = self.buffers.len() - 1;
        let [from, to] = [pitch as isize, 0]
            .map(|stride| Layout::new(0, [Run { size: tasks, stride }, Run { size: len, stride: 1 }]));
        let mut terms = Terms::default();
        let term = terms.load(&View { buffer, dtype, layout: from });
        let writes = vec![Write { term, view: write.view.with(to), fold: write.fold }];
        write.view.buffer = buffer;
        (Place { per_task: pitch * dtype.size(), ..Place::whole(buffer) }, Pass { count: tasks * len, terms, writes })
    }

    /// Leaves a buffer room for one block of each thread, which it then uses again and again.
    fn shrink_to_a_block(&mut self, id: BufferId, tiling: Tiling) -> Place {
        let buffer = &mut self.buffers[id];
        let row_bytes = buffer.bytes() / tiling.rows;
        let block_bytes = (row_bytes * tiling.block_rows).next_multiple_of(2 * LINE);
        buffer.len = block_bytes * tiling.tasks().min(threads::cores()) / buffer.dtype.size();
        Place { per_worker: block_bytes, per_row: -(row_bytes as isize), ..Place::whole(id) }
    }
}

/// The buffers that a pass should write past the cache.
fn streamed(pass: &Pass, group: &[Pass], traffic: usize) -> Vec<BufferId> {
    if traffic < STREAM_BYTES || pass.lanes() < 256 {
        return Vec::new();
    }
    let is_suited = |write: &&Write| {
        let others = group.iter().flat_map(Pass::views).filter(|view| view.buffer == write.view.buffer);
        write.fold.is_none() && write.view.layout == Layout::dense(pass.count) && others.count() == 1
    };
    let views = pass.writes.iter().filter(is_suited).map(|write| &write.view);
    let size = views.clone().map(|view| view.dtype.size()).max().filter(|&size| size >= 4);
    views
        .filter(|view| Some(view.dtype.size()) == size && Kind::of(view.dtype).dtype() == view.dtype)
        .map(|view| view.buffer)
        .collect()
}

impl Group {
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.nests.iter().flat_map(Nest::buffers)
    }

    /// # Safety
    /// As for `Routine::run`.
    pub unsafe fn run(&self, context: &Context) {
        let Tiling { rows, task_rows, block_rows } = self.tiling;
        context.for_each_task(self.tiling.tasks(), &|task, worker| {
            let (start, end) = (task * task_rows, rows.min((task + 1) * task_rows));
            TILES.with_borrow_mut(|tiles| {
                for row in (start..end).step_by(block_rows) {
                    let (position, block) = (Position { context, task, worker, row }, row..end.min(row + block_rows));
                    // SAFETY: a block writes only its own rows, its worker's scratch and its task's totals. Of what the
                    // group writes, it reads only those, as `count_rows` has made sure.
                    unsafe {
                        for total in self.totals.iter().filter(|total| !total.is_shared || row == start) {
                            total.reset(&position, if total.is_shared { 0..1 } else { block.clone() });
                        }
                        self.nests.iter().for_each(|nest| nest.run(&position, block.clone(), tiles));
                    }
                }
            });
            if self.streams {
                row::finish_streams();
            }
        });
    }
}

impl Total {
    /// # Safety
    /// The context has the starts of the plan's buffers, and these rows are this thread's to compute.
    unsafe fn reset(&self, position: &Position, rows: Range<usize>) {
        let (start, skipped, len) = (self.place.start(position), rows.start * self.len, rows.len() * self.len);
        // SAFETY: these rows of the buffer are the caller's, and temporaries and outputs are aligned.
        unsafe {
            match self.kind {
                Kind::F32 => std::slice::from_raw_parts_mut(start.cast::<u32>().wrapping_add(skipped), len)
                    .fill(self.identity as u32),
                Kind::F64 | Kind::Int => {
                    std::slice::from_raw_parts_mut(start.cast::<u64>().wrapping_add(skipped), len).fill(self.identity)
                }
            }
        }
    }
}
