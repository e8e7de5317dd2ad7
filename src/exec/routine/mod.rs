//! The steps that are not row programs. Each one's tasks write disjoint elements.

mod along;
mod generate;
mod index;
mod multiply;
mod pack;

use std::ops::Range;

pub use self::along::{Along, AlongOp};
pub use self::generate::Generate;
pub use self::index::{Gather, Indices, Scatter};
pub use self::multiply::Multiply;
pub use self::pack::{Pack, Panels};
use super::step::BufferId;
use super::threads;
use crate::error::Result;

/// A task should be worth about this many simple operations on an element, or more.
const TASK_COST: usize = 1 << 14;
const MAX_TASKS: usize = 256;

pub trait Routine: Send + Sync {
    /// # Safety
    /// The context has the start of every buffer that the routine was made for, and nobody else writes those.
    unsafe fn run(&self, context: &Context) -> Result<()>;

    /// Whether it runs in every call, even if all that it reads is constant.
    fn repeats(&self) -> bool {
        false
    }
}

/// What one run gives to its steps.
pub struct Context<'a> {
    pub starts: &'a [*mut u8],
    pub seed: u64,
    pub threads: usize,
}

// SAFETY: these are addresses only. Whoever writes through one argues that no other task touches that element.
unsafe impl Sync for Context<'_> {}

impl Context<'_> {
    fn elements<T>(&self, buffer: BufferId) -> Elements<T> {
        Elements(self.starts[buffer].cast())
    }

    /// Shares out ranges of items that cost so much each. No result may depend on where they are cut.
    fn for_ranges(&self, items: usize, cost: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let tasks = (items.saturating_mul(cost) / TASK_COST).clamp(1, MAX_TASKS).min(items);
        threads::for_each(tasks, self.threads, &|task, _| work(items * task / tasks..items * (task + 1) / tasks));
    }
}

/// Elements in a buffer. They need no alignment, since files place tensors anywhere.
#[derive(Clone, Copy)]
struct Elements<T>(*mut T);

impl<T: Copy> Elements<T> {
    #[inline(always)]
    fn offset(self, count: isize) -> Self {
        Self(self.0.wrapping_offset(count))
    }

    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count))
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
