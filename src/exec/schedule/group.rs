//! Runs the nests of a group block by block, so that a block of rows comes from memory once for all of them.

use std::cell::RefCell;
use std::ops::Range;

use super::nest::CompiledNest;
use super::place::{Place, Position};
use super::tiling::Tiling;
use crate::exec::buffer::BufferId;
use crate::exec::context::Context;
use crate::exec::row::{self, Kind, Tiles};
use crate::exec::step::Product;

thread_local! {
    static TILES: RefCell<Tiles> = RefCell::default();
}

pub struct Group {
    pub(super) members: Vec<Member>,
    pub(super) totals: Vec<Total>,
    pub(super) tiling: Tiling,
    /// Whether some of its stores bypass the cache.
    pub(super) streams: bool,
}

pub enum Member {
    Nest(CompiledNest),
    /// With the places of its left operand and its result, and its positions in each row of the group.
    Product {
        product: Product,
        places: [Place; 2],
        row_len: usize,
    },
}

/// The buffer of a reduction, which starts out as the identity.
pub struct Total {
    pub place: Place,
    pub identity: u64,
    pub kind: Kind,
    /// The elements of each row, or of each task if all its rows share them.
    pub len: usize,
    pub is_shared: bool,
}

impl Group {
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.members.iter().flat_map(Member::buffers)
    }

    /// # Safety
    /// As for `Routine::run`.
    pub unsafe fn run(&self, context: &Context) {
        let Tiling { rows, task_rows, block_rows } = self.tiling;
        context.for_each_task(self.tiling.tasks(), &|task, worker| {
            let start = task * task_rows;
            let end = rows.min((task + 1) * task_rows);
            TILES.with_borrow_mut(|tiles| {
                for row in (start..end).step_by(block_rows) {
                    let position = Position { context, task, worker, row };
                    let block = row..end.min(row + block_rows);
                    // SAFETY: a block writes only its own rows, its worker's scratch and its task's totals. Of what the
                    // group writes, it reads only those, as `count_rows` has made sure.
                    unsafe {
                        for total in self.totals.iter().filter(|total| !total.is_shared || row == start) {
                            total.reset(&position, if total.is_shared { 0..1 } else { block.clone() });
                        }
                        self.members.iter().for_each(|member| member.run(&position, block.clone(), tiles));
                    }
                }
            });
            if self.streams {
                row::finish_streams();
            }
        });
    }
}

impl Member {
    fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Nest(nest) => nest.buffers().collect(),
            Self::Product { product, .. } => {
                product.multiply.buffers.into_iter().chain(product.multiply.right_buffer()).collect()
            }
        }
    }

    /// # Safety
    /// As for `CompiledNest::run`. A task has whole batches of a product that is cut along its depths.
    unsafe fn run(&self, position: &Position, rows: Range<usize>, tiles: &mut Tiles) {
        // SAFETY: the caller's.
        unsafe {
            match self {
                Self::Nest(nest) => nest.run(position, rows, tiles),
                Self::Product { product, places, row_len } => {
                    let start = |buffer| Place::among(places, buffer).start(position);
                    product.multiply.run_part(product.cut, rows.start * row_len..rows.end * row_len, &start);
                }
            }
        }
    }
}

impl Total {
    /// # Safety
    /// The context has the starts of the plan's buffers, and these rows are this thread's to compute.
    unsafe fn reset(&self, position: &Position, rows: Range<usize>) {
        let start = self.place.start(position);
        let skipped = rows.start * self.len;
        let len = rows.len() * self.len;
        // SAFETY: these rows of the buffer are the caller's, and temporaries and outputs are aligned.
        unsafe {
            match self.kind {
                Kind::F32 | Kind::I32 => std::slice::from_raw_parts_mut(start.cast::<u32>().wrapping_add(skipped), len)
                    .fill(self.identity as u32),
                Kind::F64 | Kind::I64 => {
                    std::slice::from_raw_parts_mut(start.cast::<u64>().wrapping_add(skipped), len).fill(self.identity)
                }
            }
        }
    }
}
