//! The indices of a gather or a scatter.
//!
//! They may lie in memory that another thread or process changes. So a task copies some, checks the copy, and uses only
//! that.

use std::ops::Range;

use pulp::Arch;

use super::{Context, Elements, Routine};
use crate::error::{Result, bail};
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::tensor::DType;

/// A copy of this many stays in the first cache.
const SHORT_COPY: usize = 1 << 10;
/// Indices that serve many slabs are copied whole, up to this many.
const LONG_COPY: usize = 1 << 15;

/// Row-major indices into an axis of this size: `picks` of them for each batch.
#[derive(Clone, Copy)]
pub struct Indices {
    pub buffer: BufferId,
    pub offset: isize,
    pub count: usize,
    pub picks: usize,
    pub size: usize,
    pub arch: Arch,
}

/// One task's access to the indices of `slabs` slabs, of which each batch has equally many.
pub(super) struct IndexReader {
    indices: Indices,
    source: Elements<i64>,
    slabs_per_batch: usize,
    /// The indices from position `first` on, all within the axis.
    copy: Vec<u64>,
    first: usize,
}

impl Indices {
    pub(super) fn view(&self) -> View {
        let layout = Layout::new(self.offset, [Run { size: self.count, stride: 1 }]);
        View { buffer: self.buffer, dtype: DType::I64, layout }
    }

    pub(super) fn reader(&self, context: &Context, slabs: usize) -> IndexReader {
        let source = context.elements(self.buffer).offset(self.offset);
        IndexReader {
            indices: *self,
            source,
            slabs_per_batch: slabs / (self.count / self.picks),
            copy: Vec::new(),
            first: 0,
        }
    }
}

impl IndexReader {
    pub fn batch_of(&self, slab: usize) -> usize {
        if self.slabs_per_batch == 1 { slab } else { slab / self.slabs_per_batch }
    }

    /// Visits these picks of a slab in runs: the number of a run's first pick, and its indices, all within the axis.
    ///
    /// # Safety
    /// The view of the indices is readable in the context that the reader was made with.
    #[inline(always)]
    pub unsafe fn visit(
        &mut self,
        slab: usize,
        picks: Range<usize>,
        mut visit: impl FnMut(usize, &[u64]),
    ) -> Result<()> {
        let batch_start = self.batch_of(slab) * self.indices.picks;
        let mut pick = picks.start;
        while pick < picks.end {
            // SAFETY: the caller's.
            let rest = unsafe { self.starting_at(batch_start + pick)? };
            let run = &rest[..rest.len().min(picks.end - pick)];
            visit(pick, run);
            pick += run.len();
        }
        Ok(())
    }

    /// All the indices of a slab that has at most `SHORT_COPY`, within the axis.
    ///
    /// # Safety
    /// As for `visit`.
    #[inline(always)]
    pub unsafe fn all_of(&mut self, slab: usize) -> Result<&[u64]> {
        let picks = self.indices.picks;
        let first = self.batch_of(slab) * picks;
        if first < self.first || first + picks > self.first + self.copy.len() {
            // SAFETY: the caller's.
            unsafe { self.copy_from(first)? };
        }
        Ok(&self.copy[first - self.first..][..picks])
    }

    /// One or more of the indices from a position on.
    ///
    /// # Safety
    /// As for `visit`.
    #[inline(always)]
    unsafe fn starting_at(&mut self, position: usize) -> Result<&[u64]> {
        if position.wrapping_sub(self.first) >= self.copy.len() {
            // SAFETY: the caller's.
            unsafe { self.copy_from(position)? };
        }
        Ok(&self.copy[position - self.first..])
    }

    /// # Safety
    /// As for `visit`.
    unsafe fn copy_from(&mut self, first: usize) -> Result<()> {
        let Indices { count, picks, size, arch, .. } = self.indices;
        assert!(first < count, "each slab has its indices");
        let most = if self.slabs_per_batch > 1 { picks.clamp(SHORT_COPY, LONG_COPY) } else { SHORT_COPY };
        let source = self.source;
        // The top bit is set below 0 and from the size on. Unlike a search, an `or` of these is vectorised.
        let fault = |index: u64| (index | (size as u64).wrapping_sub(1).wrapping_sub(index)) as i64;
        self.first = first;
        let len = most.min(count - first);
        self.copy.clear();
        self.copy.reserve(len);
        let faults = arch.dispatch(
            #[inline(always)]
            || {
                // SAFETY: the positions are below `count`. The copy has room for them, and they fill it.
                unsafe {
                    Elements(self.copy.as_mut_ptr().cast()).copy_from(source.skip(first), len);
                    self.copy.set_len(len);
                }
                // The compiler must not take the copy and the source to be equal.
                std::hint::black_box(&mut self.copy).iter().fold(0, |faults, &index| faults | fault(index))
            },
        );
        if faults < 0 {
            let index = self.copy.drain(..).find(|&index| fault(index) < 0).expect("one of them is at fault");
            bail!("the index {} is out of range for an axis of size {size}", index as i64);
        }
        Ok(())
    }
}

/// Fails on an index that is out of range, where a gather or a scatter has nothing to copy.
pub struct CheckIndices {
    /// One batch.
    pub indices: Indices,
    /// It has no elements.
    pub result: View,
}

impl Routine for CheckIndices {
    fn reads(&self) -> Vec<View> {
        vec![self.indices.view()]
    }

    fn writes(&self) -> View {
        self.result.clone()
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        // SAFETY: the caller's.
        let check = |picks| unsafe { self.indices.reader(context, 1).visit(0, picks, |_, _| ()) };
        context.try_for_ranges(self.indices.count, 1, &check)
    }
}
