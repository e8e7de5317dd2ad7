//! `gather`.

use std::ops::Range;

use super::{Context, Indices, Routine, pieces};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::tensor::DType;

/// Copying this many neighbours costs about as much as finding one.
const ELEMENTS_PER_OPERATION: usize = 4;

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
        if self.indices.picks == 1 && len == 1 {
            let source = context.elements::<T>(self.source);
            let result = context.elements::<T>(self.result);
            for slab in range {
                let source = source.offset(self.slabs.at(slab));
                // SAFETY: the index is within the axis, and each slab has its own element of the result.
                unsafe { result.set(slab, source.offset(reader.only_index(slab)? as isize * step).get(0)) };
            }
            return Ok(());
        }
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
        let copy = match self.dtype.size() {
            1 => Self::copy::<u8>,
            2 => Self::copy::<u16>,
            4 => Self::copy::<u32>,
            8 => Self::copy::<u64>,
            size => unreachable!("no dtype has {size} bytes"),
        };
        let cost = 1 + self.len / ELEMENTS_PER_OPERATION;
        // SAFETY: the caller's. The element type has the dtype's size, and the ranges are disjoint.
        context.try_for_ranges(self.slabs.count() * self.indices.picks, cost, &|range| unsafe {
            copy(self, context, range)
        })
    }
}
