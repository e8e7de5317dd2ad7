//! `gather` and `scatter`. Both check all their indices before they use one.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Context, Elements, Routine, pieces};
use crate::error::{Result, bail};
use crate::exec::layout::Layout;
use crate::exec::number::Number;
use crate::exec::step::{BufferId, View};
use crate::ir::Reduce;
use crate::tensor::DType;

/// Row-major indices into an axis of this size. As a routine, it only checks them.
#[derive(Clone, Copy)]
pub struct Indices {
    pub buffer: BufferId,
    pub offset: isize,
    pub count: usize,
    pub size: usize,
}

impl Indices {
    /// Gives the indices for each of `lines` lines, of which each batch has equally many.
    fn of_lines(&self, context: &Context, lines: usize, picks: usize) -> impl Fn(usize) -> Elements<i64> + use<> {
        let (first, per_batch) = (context.elements(self.buffer).offset(self.offset), lines / (self.count / picks));
        move |line| first.skip(line / per_batch * picks)
    }
}

impl Routine for Indices {
    unsafe fn run(&self, context: &Context) -> Result<()> {
        let within = |range: Range<usize>| {
            let indices = context.elements::<i64>(self.buffer).offset(self.offset);
            // SAFETY: the buffer has `count` indices from the offset on.
            range.map(move |position| unsafe { indices.get(position) })
        };
        // The top bit is set below 0 and from the size on. Unlike a search, a fold of these is vectorised.
        let (last, has_fault) = (self.size as i64 - 1, AtomicBool::new(false));
        let fault = |index: i64| index | last.wrapping_sub(index);
        context.for_ranges(self.count, 1, &|range| {
            has_fault.fetch_or(within(range).fold(0, |faults, index| faults | fault(index)) < 0, Relaxed);
        });
        if has_fault.into_inner()
            && let Some(index) = within(0..self.count).find(|&index| fault(index) < 0)
        {
            bail!("the index {index} is out of range for an axis of size {}", self.size);
        }
        Ok(())
    }
}

/// `result[line, pick, i] = source[outer(line) + indices[pick] * step + i]` for `i < len`.
pub struct Gather {
    pub source: BufferId,
    pub result: BufferId,
    pub dtype: DType,
    pub outer: Layout,
    pub step: isize,
    pub len: usize,
    pub picks: usize,
    pub indices: Indices,
}

impl Gather {
    unsafe fn copy<T: Copy>(&self, context: &Context, range: Range<usize>) {
        let (of_line, step, len) =
            (self.indices.of_lines(context, self.outer.count(), self.picks), self.step, self.len);
        for (line, picks) in pieces(range, self.picks) {
            let source = context.elements::<T>(self.source).offset(self.outer.at(line));
            let result = context.elements::<T>(self.result).skip(line * self.picks * len);
            let indices = of_line(line);
            // SAFETY: the indices are within the axis, and each pick of each line has its own part of the result.
            unsafe {
                let picked = move |pick| source.offset(indices.get(pick) as isize * step);
                match len {
                    1 if step == 1 => {
                        picks.for_each(move |pick| result.set(pick, source.get(indices.get(pick) as usize)))
                    }
                    1 => picks.for_each(move |pick| result.set(pick, picked(pick).get(0))),
                    _ => picks.for_each(move |pick| result.skip(pick * len).copy_from(picked(pick), len)),
                }
            }
        }
    }
}

impl Routine for Gather {
    unsafe fn run(&self, context: &Context) -> Result<()> {
        let copy = [Self::copy::<u8>, Self::copy::<u16>, Self::copy::<u32>, Self::copy::<u64>];
        let copy = copy[self.dtype.size().ilog2() as usize];
        // SAFETY: the caller's, and the element type has the dtype's size.
        unsafe {
            self.indices.run(context)?;
            context.for_ranges(self.outer.count() * self.picks, 1 + self.len / 4, &|range| copy(self, context, range));
        }
        Ok(())
    }
}

/// Combines `updates[line, pick, i]` into `result[line, indices[pick], i]`. Both are dense.
pub struct Scatter {
    /// With `combine`, its dtype is f32, f64 or i64.
    pub updates: View,
    pub result: BufferId,
    pub combine: Option<Reduce>,
    pub outer: usize,
    pub len: usize,
    pub picks: usize,
    pub indices: Indices,
}

impl Scatter {
    /// Tasks take whole lines. If those are few and the rows long, each takes the rows of a line that land in one part
    /// of the axis. So every element gets its updates in order.
    unsafe fn update<T: Copy>(&self, context: &Context, combine: impl Fn(T, T) -> T + Sync) {
        let (len, picks, size) = (self.len, self.picks, self.indices.size);
        let parts = if len >= 16 { (2 * context.threads).div_ceil(self.outer).min(size) } else { 1 };
        context.for_ranges(self.outer * parts, picks * len / parts, &|range| {
            let of_line = self.indices.of_lines(context, self.outer, picks);
            for (line, own) in pieces(range, parts) {
                let updates = context.elements::<T>(self.updates.buffer).offset(self.updates.layout.offset);
                let (updates, indices) = (updates.skip(line * picks * len), of_line(line));
                let result = context.elements::<T>(self.result).skip(line * size * len);
                let own = size * own.start / parts..size * own.end / parts;
                // SAFETY: the indices are within the axis, and this part of this line is this task's alone.
                unsafe {
                    if len == 1 {
                        for pick in 0..picks {
                            let index = indices.get(pick) as usize;
                            result.set(index, combine(result.get(index), updates.get(pick)));
                        }
                        continue;
                    }
                    for pick in (0..picks).filter(|&pick| own.contains(&(indices.get(pick) as usize))) {
                        let (to, from) = (result.skip(indices.get(pick) as usize * len), updates.skip(pick * len));
                        for i in 0..len {
                            to.set(i, combine(to.get(i), from.get(i)));
                        }
                    }
                }
            }
        });
    }

    unsafe fn accumulate<T: Number>(&self, context: &Context, op: Reduce) {
        // SAFETY: the caller's.
        unsafe {
            match op {
                Reduce::Sum => self.update(context, T::plus),
                Reduce::Prod => self.update(context, T::times),
                Reduce::Max => self.update(context, T::larger),
                Reduce::Min => self.update(context, T::smaller),
            }
        }
    }
}

impl Routine for Scatter {
    unsafe fn run(&self, context: &Context) -> Result<()> {
        // SAFETY: the caller's, and each element type has the dtype's size.
        unsafe {
            self.indices.run(context)?;
            match (self.combine, self.updates.dtype, self.updates.dtype.size()) {
                (Some(op), DType::F32, _) => self.accumulate::<f32>(context, op),
                (Some(op), DType::F64, _) => self.accumulate::<f64>(context, op),
                (Some(op), _, _) => self.accumulate::<i64>(context, op),
                (None, _, 1) => self.update(context, |_, update: u8| update),
                (None, _, 2) => self.update(context, |_, update: u16| update),
                (None, _, 4) => self.update(context, |_, update: u32| update),
                (None, _, _) => self.update(context, |_, update: u64| update),
            }
        }
        Ok(())
    }
}
