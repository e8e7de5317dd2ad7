//! The steps that are not row programs. Each one's tasks write disjoint elements.

mod along;
mod coded;
mod coded_rows;
mod excess;
mod fixed;
mod gather;
mod generate;
mod indices;
mod instructions;
mod lanes;
mod left;
mod multiply;
mod pack;
mod panels;
mod scatter;
mod share;
mod tile;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

pub use self::along::{Along, AlongOp};
pub use self::coded::{BLOCK_UNIT, Coded, Parts};
pub use self::coded_rows::CodedRows;
pub use self::excess::Excess;
pub use self::gather::Gather;
pub use self::generate::Generate;
pub use self::indices::{CheckIndices, Indices};
pub use self::multiply::{Cut, Multiply, Right};
pub use self::pack::Pack;
pub use self::panels::{Packing, Panels, VectorShape};
pub use self::scatter::Scatter;
use super::buffer::{BufferId, View};
use super::context::Context;
use super::memory::{self, CACHE_LINE};
use crate::error::{Error, Result};

/// A task should be worth about this many simple operations on an element, or more.
const TASK_COST: usize = 1 << 14;
const MAX_TASKS: usize = 256;

/// Running a routine touches no element of a buffer but those that it declares, whatever the buffers hold, and even if
/// what it reads changes meanwhile.
pub trait Routine: Send + Sync {
    fn reads(&self) -> Vec<View>;

    /// It may read these elements too.
    fn writes(&self) -> View;

    /// # Safety
    /// From the context's starts, the views of `reads` and `writes` are initialised memory. Those of `writes` are
    /// aligned, overlap none of `reads`, and are used by nobody else.
    unsafe fn run(&self, context: &Context) -> Result<()>;

    /// Whether it runs in every call, even if all that it reads is constant.
    fn repeats(&self) -> bool {
        false
    }

    /// About the most that it allocates while it runs.
    fn scratch_bytes(&self) -> usize {
        0
    }
}

impl Context<'_> {
    fn elements<T>(&self, buffer: BufferId) -> Elements<T> {
        Elements(self.starts[buffer].cast())
    }

    /// Shares out ranges of items that cost so much each. No result may depend on where they are cut.
    fn for_ranges(&self, items: usize, cost: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let tasks = (items.saturating_mul(cost) / TASK_COST).clamp(1, MAX_TASKS).min(items);
        self.for_each_task(tasks, &|task, _| work(items * task / tasks..items * (task + 1) / tasks));
    }

    /// The same for work that can fail. The error is that of the first range that has one.
    fn try_for_ranges(
        &self,
        items: usize,
        cost: usize,
        work: &(dyn Fn(Range<usize>) -> Result<()> + Sync),
    ) -> Result<()> {
        let failures = Mutex::new(Vec::<(usize, Error)>::new());
        self.for_ranges(items, cost, &|range| {
            let start = range.start;
            if let Err(error) = work(range) {
                failures.lock().unwrap_or_else(PoisonError::into_inner).push((start, error));
            }
        });
        let failures = failures.into_inner().unwrap_or_else(PoisonError::into_inner);
        failures.into_iter().min_by_key(|&(start, _)| start).map_or(Ok(()), |(_, error)| Err(error))
    }
}

/// Elements in a buffer. They need no alignment, since files place tensors anywhere.
#[derive(Clone, Copy)]
pub struct Elements<T>(*mut T);

impl<T: Copy> Elements<T> {
    #[inline(always)]
    fn offset(self, count: isize) -> Self {
        Self(self.0.wrapping_offset(count))
    }

    #[inline(always)]
    fn cast<U>(self) -> Elements<U> {
        Elements(self.0.cast())
    }

    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count))
    }

    /// Asks for so many elements to be brought near. They need not exist.
    #[inline(always)]
    fn prefetch(self, count: usize) {
        let bytes = self.cast::<u8>();
        (0..count * size_of::<T>()).step_by(CACHE_LINE).for_each(|offset| memory::prefetch(bytes.skip(offset).0));
    }

    /// # Safety
    /// The element is in the buffer.
    #[inline(always)]
    unsafe fn get(self, index: usize) -> T {
        // SAFETY: the caller's.
        unsafe { self.skip(index).0.read_unaligned() }
    }

    /// # Safety
    /// The element is in the buffer, and belongs to this task.
    #[inline(always)]
    unsafe fn set(self, index: usize, value: T) {
        // SAFETY: the caller's.
        unsafe { self.skip(index).0.write_unaligned(value) }
    }

    /// # Safety
    /// As for `get` and `set` on `count` elements, which do not overlap.
    #[inline(always)]
    unsafe fn copy_from(self, source: Self, count: usize) {
        // SAFETY: the caller's.
        unsafe { self.0.cast::<u8>().copy_from_nonoverlapping(source.0.cast(), count * size_of::<T>()) }
    }
}

/// Cuts a range of row-major indices at the ends of rows: each piece is a row's number and a range within it.
fn pieces(range: Range<usize>, row_len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / row_len..range.end.div_ceil(row_len)).map(move |row| {
        let start = row * row_len;
        (row, range.start.saturating_sub(start)..(range.end - start).min(row_len))
    })
}
