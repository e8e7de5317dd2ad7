//! `gather`.

use std::ops::Range;

use super::{Context, Indices, Routine, pieces};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::tensor::DType;

/// Copying this many neighbours costs about as much as finding one.
const ELEMENTS_PER_OPERATION: usize = 4;

/// A slab that gives at most this many single elements is never cut, which saves most of the work of finding them.
const FEW_PICKS: usize = 32;

/// `result[slab, pick, i] = source[slabs(slab) + indices[pick] * step + i]` for `i < len`.
pub struct Gather {
    pub source: BufferId,
    pub result: BufferId,
    pub dtype: DType,
    pub slabs: Layout,
    pub step: isize,
    pub len: usize,
    pub indices: Indices,
}

impl Gather {
    /// Copies a range of `[slab, pick]`.
    ///
    /// # Safety
    /// As for `Routine::run`. `T` has the dtype's size, and no other task has a part of the range.
    unsafe fn copy<T: Copy>(&self, context: &Context, range: Range<usize>) -> Result<()> {
        let Self { step, len, .. } = *self;
        let mut reader = self.indices.reader(context, self.slabs.count());
        for (slab, picks) in pieces(range, self.indices.picks) {
            let source = context.elements::<T>(self.source).offset(self.slabs.at(slab));
            let result = context.elements::<T>(self.result).skip(slab * self.indices.picks * len);
            let picked = move |index: u64| source.offset(index as isize * step);
            // SAFETY: the indices are within the axis, and each pick of each slab has its own part of the result.
            unsafe {
                reader.visit(slab, picks, move |first, indices| {
                    let result = result.skip(first * len);
                    let indices = indices.iter().copied().enumerate();
                    match len {
                        1 if step == 1 => {
                            indices.for_each(|(pick, index)| result.set(pick, source.get(index as usize)))
                        }
                        1 => indices.for_each(|(pick, index)| result.set(pick, picked(index).get(0))),
                        _ => indices.for_each(|(pick, index)| result.skip(pick * len).copy_from(picked(index), len)),
                    }
                })?;
            }
        }
        Ok(())
    }

    /// Copies a range of slabs that each give a few single elements.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn copy_slabs<T: Copy>(&self, context: &Context, slabs: Range<usize>) -> Result<()> {
        let step = self.step;
        let mut reader = self.indices.reader(context, self.slabs.count());
        let source = context.elements::<T>(self.source);
        let mut result = context.elements::<T>(self.result).skip(slabs.start * self.indices.picks);
        for slab in slabs {
            let source = source.offset(self.slabs.at(slab));
            // SAFETY: the indices are within the axis, and each slab has its own part of the result.
            unsafe {
                let picked = |index: u64| source.offset(index as isize * step).get(0);
                match reader.all_of(slab)? {
                    &[index] => result.set(0, picked(index)),
                    indices => indices.iter().enumerate().for_each(|(pick, &index)| result.set(pick, picked(index))),
                }
            }
            result = result.skip(self.indices.picks);
        }
        Ok(())
    }

    /// # Safety
    /// As for `Routine::run`, and `T` has the dtype's size.
    unsafe fn run_as<T: Copy>(&self, context: &Context) -> Result<()> {
        let slabs = self.slabs.count();
        let picks = self.indices.picks;
        // SAFETY: the caller's, and the ranges are disjoint.
        unsafe {
            if self.len == 1 && picks <= FEW_PICKS {
                return context.try_for_ranges(slabs, picks, &|slabs| self.copy_slabs::<T>(context, slabs));
            }
            let cost = 1 + self.len / ELEMENTS_PER_OPERATION;
            context.try_for_ranges(slabs * picks, cost, &|range| self.copy::<T>(context, range))
        }
    }
}

impl Routine for Gather {
    fn reads(&self) -> Vec<View> {
        let slab =
            Layout::new(0, [Run { size: self.indices.size, stride: self.step }, Run { size: self.len, stride: 1 }]);
        let source = View { buffer: self.source, dtype: self.dtype, layout: Layout::nested([&self.slabs, &slab]) };
        vec![source, self.indices.view()]
    }

    fn writes(&self) -> View {
        View::dense(self.result, self.dtype, self.slabs.count() * self.indices.picks * self.len)
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        // SAFETY: the caller's, and each element type has the dtype's size.
        unsafe {
            match self.dtype.size() {
                1 => self.run_as::<u8>(context),
                2 => self.run_as::<u16>(context),
                4 => self.run_as::<u32>(context),
                8 => self.run_as::<u64>(context),
                size => unreachable!("no dtype has {size} bytes"),
            }
        }
    }
}
