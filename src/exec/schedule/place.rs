//! Where a block of rows finds a buffer.

use crate::exec::buffer::BufferId;
use crate::exec::context::Context;

/// Where a buffer's first element is for a block: so many bytes further for each task, worker and row before it.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub buffer: BufferId,
    pub per_task: usize,
    pub per_worker: usize,
    pub per_row: isize,
}

/// The block that a thread is at.
pub struct Position<'a> {
    pub context: &'a Context<'a>,
    pub task: usize,
    pub worker: usize,
    pub row: usize,
}

impl Place {
    pub fn whole(buffer: BufferId) -> Self {
        Self { buffer, per_task: 0, per_worker: 0, per_row: 0 }
    }

    /// Its place among these, or else the whole buffer.
    pub fn among(places: &[Self], buffer: BufferId) -> Self {
        places.iter().copied().find(|place| place.buffer == buffer).unwrap_or(Self::whole(buffer))
    }

    #[inline]
    pub fn start(&self, at: &Position) -> *mut u8 {
        let own = at.context.starts[self.buffer].wrapping_add(at.task * self.per_task + at.worker * self.per_worker);
        own.wrapping_offset(at.row as isize * self.per_row)
    }
}
