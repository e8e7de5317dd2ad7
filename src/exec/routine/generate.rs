//! `iota` and `random`: each element is a function of its index.

use std::ops::Range;

use pulp::Arch;

use super::{Context, Elements, Routine};
use crate::error::Result;
use crate::exec::step::BufferId;
use crate::tensor::{DType, Stream};

pub struct Generate {
    pub result: BufferId,
    pub dtype: DType,
    pub count: usize,
    /// The stream and the fixed seed of `random`. Without them, it is `iota`.
    pub random: Option<(u32, Option<u64>)>,
    pub arch: Arch,
}

impl Routine for Generate {
    unsafe fn run(&self, context: &Context) -> Result<()> {
        #[inline(always)]
        unsafe fn fill<T: Copy>(result: Elements<T>, range: Range<usize>, element: impl Fn(u64) -> T) {
            for index in range {
                // SAFETY: the ranges are disjoint parts of the result.
                unsafe { result.set(index, element(index as u64)) };
            }
        }
        let stream = self.random.map(|(stream, seed)| Stream::new(seed.unwrap_or(context.seed), stream));
        context.for_ranges(self.count, 1, &|range| {
            self.arch.dispatch(
                // SAFETY: the result has `count` elements of the dtype.
                #[inline(always)]
                || unsafe {
                    match (stream, self.dtype) {
                        (None, _) => fill(context.elements(self.result), range, |index| index),
                        (Some(stream), DType::F32) => {
                            fill(context.elements(self.result), range, |i| stream.uniform(i, DType::F32) as f32)
                        }
                        (Some(stream), _) => {
                            fill(context.elements(self.result), range, |i| stream.uniform(i, DType::F64))
                        }
                    }
                },
            )
        });
        Ok(())
    }

    fn repeats(&self) -> bool {
        self.random.is_some()
    }
}
