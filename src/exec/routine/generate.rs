//! `iota` and `random`: each element is a function of its index.

use std::ops::Range;

use pulp::Arch;

use super::{Context, Elements, Routine};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::row::Kind;
use crate::tensor::{DType, Stream};

pub struct Generate {
    pub result: BufferId,
    pub dtype: DType,
    pub count: usize,
    /// The stream and the fixed seed of `random`. Without them, it is `iota`.
    pub random: Option<(u32, Option<u64>)>,
    pub arch: Arch,
}

/// # Safety
/// This range of the result is this task's to write.
#[inline(always)]
unsafe fn fill<T: Copy>(result: Elements<T>, range: Range<usize>, element: impl Fn(u64) -> T) {
    for index in range {
        // SAFETY: the caller's.
        unsafe { result.set(index, element(index as u64)) };
    }
}

impl Routine for Generate {
    fn reads(&self) -> Vec<View> {
        Vec::new()
    }

    fn writes(&self) -> View {
        View::dense(self.result, self.dtype, self.count)
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        let salted = |seed: Option<u64>| seed.unwrap_or(context.settings.seed).wrapping_add(context.settings.salt);
        let stream = self.random.map(|(stream, seed)| Stream::new(salted(seed), stream));
        let kind = Kind::stored_as(self.dtype);
        context.for_ranges(self.count, 1, &|range| {
            self.arch.dispatch(
                // SAFETY: the ranges are disjoint parts of the result, and each arm writes elements of its kind.
                #[inline(always)]
                || unsafe {
                    match (stream, kind) {
                        (None, Kind::I64) => fill(context.elements(self.result), range, |index| index),
                        (Some(stream), Kind::F32) => {
                            fill(context.elements(self.result), range, |i| stream.uniform(i, DType::F32) as f32)
                        }
                        (Some(stream), Kind::F64) => {
                            fill(context.elements(self.result), range, |i| stream.uniform(i, DType::F64))
                        }
                        (None, Kind::F32 | Kind::F64) | (Some(_), Kind::I64) | (_, Kind::I32) => {
                            unreachable!("iota gives integers, and random floats")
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
