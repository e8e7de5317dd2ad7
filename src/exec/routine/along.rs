//! `argmax`, `scan` and `argsort`, on dense operands of shape `[outer, len, inner]` in f32, f64 or i64.
//!
//! A task walks down a strip of neighbouring columns at once, so that its loops run along memory.

use std::cmp::Ordering;
use std::hint::select_unpredictable;
use std::ops::Range;

use pulp::Arch;

use super::{Context, Elements, Routine, pieces};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::exec::number::Number;
use crate::exec::row::Kind;
use crate::exec::{memory, threads};
use crate::ir::{Scan, eval};
use crate::tensor::{DType, Element};

const STRIP: usize = 256;
/// Sorting an element costs about this many simple operations.
const SORT_EFFORT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum AlongOp {
    ArgMax,
    Scan(Scan),
    /// Only the ranks from the first of these up to the second are computed.
    ArgSort([usize; 2]),
}

pub struct Along {
    pub op: AlongOp,
    pub operands: Vec<View>,
    pub result: BufferId,
    pub sizes: [usize; 3],
    pub arch: Arch,
}

impl Routine for Along {
    fn reads(&self) -> Vec<View> {
        let size = self.sizes.iter().product();
        let whole = |view: &View| View {
            buffer: view.buffer,
            dtype: self.operands[0].dtype,
            layout: Layout::new(view.layout.offset, [Run { size, stride: 1 }]),
        };
        self.operands.iter().map(whole).collect()
    }

    fn writes(&self) -> View {
        let [outer, len, inner] = self.sizes;
        match self.op {
            AlongOp::ArgMax => View::dense(self.result, DType::I64, outer * inner),
            AlongOp::ArgSort(_) => View::dense(self.result, DType::I64, outer * len * inner),
            AlongOp::Scan(_) => View::dense(self.result, self.operands[0].dtype, outer * len * inner),
        }
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        type OnStrip = unsafe fn(&Along, &Context, usize, Range<usize>) -> Result<()>;
        type OnRows = unsafe fn(&Along, &Context, Range<usize>);
        let (work, of_rows): (OnStrip, OnRows) = match Kind::stored_as(self.operands[0].dtype) {
            Kind::F32 => (Self::strip::<f32, f64>, Self::argmax_of_rows::<f32>),
            Kind::F64 => (Self::strip::<f64, f64>, Self::argmax_of_rows::<f64>),
            Kind::I32 => unreachable!("integers were cast to i64"),
            Kind::I64 => (Self::strip::<i64, i64>, Self::argmax_of_rows::<i64>),
        };
        let [outer, len, inner] = self.sizes;
        assert!(len > 0, "an empty axis needs no routine");
        if self.op == AlongOp::ArgMax && inner == 1 {
            // SAFETY: the caller's, and each row has its own element of the result.
            context.for_ranges(outer, len, &|rows| unsafe { of_rows(self, context, rows) });
            return Ok(());
        }
        let strips = inner.div_ceil(STRIP);
        let effort = if let AlongOp::ArgSort(_) = self.op { SORT_EFFORT } else { 1 };
        context.try_for_ranges(outer * strips, len * inner.min(STRIP) * effort, &|range| {
            for (block, strips) in pieces(range, strips) {
                for strip in strips {
                    // SAFETY: the caller's, and each strip of each block has its own part of the result.
                    unsafe { work(self, context, block, strip * STRIP..inner.min((strip + 1) * STRIP))? };
                }
            }
            Ok(())
        })
    }

    fn scratch_bytes(&self) -> usize {
        let [outer, len, inner] = self.sizes;
        let AlongOp::ArgSort([first, end]) = self.op else { return 0 };
        let sorting_at_once = threads::cores().min(outer * inner.div_ceil(STRIP));
        sorting_at_once * most_candidates(end.min(len - first)).min(len) * size_of::<Candidate>()
    }
}

/// The sort key of an element, and its row.
type Candidate = (i64, i64);

/// A sort gathers so many candidates for the `needed` first ranks, before it drops all but the best.
fn most_candidates(needed: usize) -> usize {
    2 * needed + 8
}

/// Neighbouring columns of `len` elements each.
#[derive(Clone, Copy)]
struct Strip {
    len: usize,
    width: usize,
    /// The elements from one row to the next.
    pitch: usize,
}

impl Along {
    /// # Safety
    /// As for `Routine::run`. `T` is the operand's dtype, its rows are dense, and no other task has these.
    unsafe fn argmax_of_rows<T: Number>(&self, context: &Context, rows: Range<usize>) {
        let (len, view) = (self.sizes[1], &self.operands[0]);
        let x = context.elements::<T>(view.buffer).offset(view.layout.offset);
        let result = context.elements::<i64>(self.result);
        self.arch.dispatch(
            #[inline(always)]
            || {
                for row in rows {
                    // SAFETY: the caller's.
                    unsafe { result.set(row, first_largest(x.skip(row * len), len) as i64) };
                }
            },
        );
    }

    /// A scan keeps its running totals as `Total`.
    ///
    /// # Safety
    /// As for `Routine::run`. `T` is the operands' dtype, and no other task has these columns of this block.
    unsafe fn strip<T: Number, Total: Number>(
        &self,
        context: &Context,
        block: usize,
        columns: Range<usize>,
    ) -> Result<()> {
        let [_, len, inner] = self.sizes;
        let strip = Strip { len, width: columns.len(), pitch: inner };
        let start = block * len * inner + columns.start;
        let operand = |view: &View| context.elements::<T>(view.buffer).offset(view.layout.offset).skip(start);
        let first = operand(&self.operands[0]);
        let x = operand(&self.operands[self.operands.len() - 1]);
        let indices = context.elements(self.result);
        let y = context.elements::<T>(self.result).skip(start);
        // SAFETY: the strip is within the operands and the result.
        unsafe {
            match self.op {
                AlongOp::ArgMax => self.arch.dispatch(
                    #[inline(always)]
                    || strip.argmax(x, indices.skip(block * inner + columns.start)),
                ),
                AlongOp::ArgSort([first, end]) => strip.argsort(x, indices.skip(start), first..end)?,
                AlongOp::Scan(Scan::Sum) => strip.scan(x, y, |total: Total, _| total, Total::plus),
                AlongOp::Scan(Scan::Prod) => strip.scan(x, y, |total: Total, _| total, Total::times),
                AlongOp::Scan(Scan::Max) => strip.scan(x, y, |total: Total, _| total, Total::larger),
                AlongOp::Scan(Scan::Linear) => {
                    strip.scan(x, y, |total: Total, at| total.times(convert(first.get(at))), Total::plus);
                }
                AlongOp::Scan(Scan::LogSumExp) => {
                    let add = |a, b| convert(eval::log_add_exp(convert(a), convert(b)));
                    strip.scan(x, y, |total: Total, _| total, add);
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn convert<From: Element, To: Element>(value: From) -> To {
    To::from_scalar(value.into())
}

/// Whether `a` comes after `b`, with NaN last.
#[inline(always)]
fn exceeds<T: Number>(a: T, b: T) -> bool {
    (a > b) | (a.is_nan() & !b.is_nan())
}

impl Strip {
    /// `y[i] = combine(carry(y[i - 1], i), x[i])`.
    ///
    /// # Safety
    /// The strip is not empty. It is readable from `x`, and from `y` it is this task's to write.
    unsafe fn scan<T: Number, Total: Number>(
        self,
        x: Elements<T>,
        y: Elements<T>,
        carry: impl Fn(Total, usize) -> Total,
        combine: impl Fn(Total, Total) -> Total,
    ) {
        // SAFETY: `at` is within the strip.
        let step = |total: Option<Total>, at: usize| unsafe {
            let next = convert(x.get(at));
            let total = total.map_or(next, |total| combine(carry(total, at), next));
            y.set(at, convert(total));
            total
        };
        if self.width == 1 {
            (1..self.len).fold(step(None, 0), |total, row| step(Some(total), row * self.pitch));
            return;
        }
        let totals = &mut [Total::zeroed(); STRIP][..self.width];
        totals.iter_mut().enumerate().for_each(|(column, total)| *total = step(None, column));
        for row in 1..self.len {
            totals.iter_mut().zip(row * self.pitch..).for_each(|(total, at)| *total = step(Some(*total), at));
        }
    }

    /// # Safety
    /// The strip is not empty, and is readable from `x`. One row of it from `result` is this task's to write.
    #[inline(always)]
    unsafe fn argmax<T: Number>(self, x: Elements<T>, result: Elements<i64>) {
        let Self { len, width, pitch } = self;
        // SAFETY: every position is within the strip.
        unsafe {
            let best = &mut [T::zeroed(); STRIP][..width];
            let rows = &mut [0; STRIP][..width];
            best.iter_mut().enumerate().for_each(|(column, best)| *best = x.get(column));
            for row in 1..len {
                for (column, (best, best_row)) in best.iter_mut().zip(rows.iter_mut()).enumerate() {
                    let value = x.get(row * pitch + column);
                    let wins = exceeds(value, *best);
                    *best = select_unpredictable(wins, value, *best);
                    *best_row = select_unpredictable(wins, row, *best_row);
                }
            }
            rows.iter().enumerate().for_each(|(column, &row)| result.set(column, row as i64));
        }
    }

    /// Works from the end that is nearer to the ranks, and drops what cannot be among them as it goes.
    ///
    /// # Safety
    /// The strip is readable from `x`, and from `result` it is this task's to write.
    unsafe fn argsort<T: Number>(self, x: Elements<T>, result: Elements<i64>, ranks: Range<usize>) -> Result<()> {
        let descends = self.len - ranks.start < ranks.end;
        let (needed, flip) = if descends { (self.len - ranks.start, !0) } else { (ranks.end, 0) };
        let mut entries = memory::reserve::<Candidate>(most_candidates(needed).min(self.len))?;
        for column in 0..self.width {
            // SAFETY: every position is within the strip.
            let value_at = |row: usize| unsafe { x.get(row * self.pitch + column) };
            let mut bar = None;
            for row in 0..self.len {
                let value = value_at(row);
                if bar.is_some_and(|bar| if descends { value < bar } else { value > bar }) {
                    continue;
                }
                entries.push((sort_key(value) ^ flip, row as i64 ^ flip));
                if entries.len() == most_candidates(needed) {
                    let (_, &mut (_, last), _) = entries.select_nth_unstable(needed - 1);
                    bar = Some(value_at((last ^ flip) as usize));
                    entries.truncate(needed);
                }
            }
            entries.sort_unstable();
            for (place, (_, row)) in entries.drain(..).take(needed).enumerate() {
                let rank = if descends { self.len - 1 - place } else { place };
                // SAFETY: as above.
                unsafe { result.set(rank * self.pitch + column, row ^ flip) };
            }
        }
        Ok(())
    }
}

/// Finds the largest of `len` elements, and then its place: both loops are vectorised.
///
/// # Safety
/// So many elements are readable, and that is at least one.
#[inline(always)]
unsafe fn first_largest<T: Number>(x: Elements<T>, len: usize) -> usize {
    const LANES: usize = 16;
    // SAFETY: the caller's, for whole vectors below `len` and for single elements.
    let vector = |at: usize| unsafe { x.skip(at).cast::<[T; LANES]>().get(0) };
    let element = |at| unsafe { x.get(at) };
    if len < LANES {
        let better = |best: (usize, T), at| select_unpredictable(exceeds(element(at), best.1), (at, element(at)), best);
        return (1..len).fold((0, element(0)), better).0;
    }
    // The last vector overlaps the one before it.
    let starts = || (0..len.div_ceil(LANES)).map(|number| (number * LANES).min(len - LANES));
    let mut lanes = vector(0);
    for start in starts() {
        lanes.iter_mut().zip(vector(start)).for_each(|(lane, value)| *lane = lane.larger(value));
    }
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] = lanes[lane].larger(lanes[lane + half]));
    }
    let is_it = |value: T| (value == lanes[0]) | value.is_nan();
    let has_it = |&start: &usize| vector(start).into_iter().fold(false, |any, value| any | is_it(value));
    (starts().find(has_it).unwrap_or(0)..len).find(|&at| is_it(element(at))).unwrap_or(0)
}

/// An integer in the order of the numbers, with the zeros equal and NaN last.
fn sort_key<T: Number>(value: T) -> i64 {
    if !T::DTYPE.is_float() {
        return convert(value);
    }
    let value: f64 = convert(value);
    let magnitude = value.abs().to_bits() as i64;
    match value.partial_cmp(&0.0) {
        None => i64::MAX,
        Some(Ordering::Less) => -magnitude,
        Some(_) => magnitude,
    }
}
