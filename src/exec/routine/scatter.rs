//! `scatter`. Every element gets its updates in order, from one task.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::indices::IndexReader;
use super::{Context, Elements, Indices, Routine, pieces};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::exec::memory;
use crate::exec::number::{MAX_ROUNDINGS, Number};
use crate::exec::row::Kind;
use crate::ir::Reduce;

/// Updates of this many neighbours are worth that several tasks each read all the indices.
const LONG_UPDATE: usize = 16;
const TASKS_PER_THREAD: usize = 2;

/// Combines `updates[slab, pick, i]` into `result[slab, indices[pick], i]` for `i < len`. Both are dense.
pub struct Scatter {
    /// With `combine`, its dtype is f32, f64 or i64.
    pub updates: View,
    pub result: BufferId,
    pub combine: Option<Reduce>,
    pub slabs: usize,
    pub len: usize,
    pub indices: Indices,
}

/// The places along the axis of one slab that one task updates.
struct Part<T> {
    slab: usize,
    own: Range<usize>,
    len: usize,
    updates: Elements<T>,
    result: Elements<T>,
}

impl Routine for Scatter {
    fn reads(&self) -> Vec<View> {
        let size = self.slabs * self.indices.picks * self.len;
        let updates = self.updates.with(Layout::new(self.updates.layout.offset, [Run { size, stride: 1 }]));
        vec![updates, self.indices.view()]
    }

    fn writes(&self) -> View {
        View::dense(self.result, self.updates.dtype, self.slabs * self.indices.size * self.len)
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        let dtype = self.updates.dtype;
        // SAFETY: the caller's, and each element type has the dtype's size.
        unsafe {
            let Some(op) = self.combine else {
                return match dtype.size() {
                    1 => self.update(context, |_, update: u8| update),
                    2 => self.update(context, |_, update: u16| update),
                    4 => self.update(context, |_, update: u32| update),
                    8 => self.update(context, |_, update: u64| update),
                    size => unreachable!("no dtype has {size} bytes"),
                };
            };
            let is_long = self.indices.picks > MAX_ROUNDINGS;
            match (Kind::stored_as(dtype), op) {
                (Kind::F32, Reduce::Sum) if is_long => self.update_accurately(context, f32::plus, f64::plus),
                (Kind::F32, Reduce::Prod) if is_long => self.update_accurately(context, f32::times, f64::times),
                (Kind::F32, _) => self.accumulate::<f32>(context, op),
                (Kind::F64, _) => self.accumulate::<f64>(context, op),
                (Kind::I32, _) => unreachable!("integers were cast to i64"),
                (Kind::I64, _) => self.accumulate::<i64>(context, op),
            }
        }
    }
}

impl Scatter {
    /// # Safety
    /// As for `update`.
    unsafe fn accumulate<T: Number>(&self, context: &Context, op: Reduce) -> Result<()> {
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

    /// # Safety
    /// As for `Routine::run`, and `T` has the dtype's size.
    unsafe fn update<T: Copy>(&self, context: &Context, combine: impl Fn(T, T) -> T + Sync) -> Result<()> {
        self.share_parts(context, |parts, reader| {
            for part in parts {
                // SAFETY: the caller's, and the reader gives the part's indices.
                unsafe {
                    reader.visit(part.slab, 0..self.indices.picks, |first, indices| {
                        part.update(first, indices, &combine)
                    })?
                };
            }
            Ok(())
        })
    }

    /// # Safety
    /// As for `Routine::run`, and the dtype is f32.
    unsafe fn update_accurately(
        &self,
        context: &Context,
        narrow: impl Fn(f32, f32) -> f32 + Sync,
        wide: impl Fn(f64, f64) -> f64 + Sync,
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            match self.len == 1 && self.indices.size <= self.indices.picks {
                true => self.update_in_f64(context, wide),
                false => self.update_counting(context, narrow, wide),
            }
        }
    }

    /// Keeps every total in f64. For single elements of a short axis, that costs less than counting their updates.
    ///
    /// # Safety
    /// As for `update_accurately`, and `len` is 1.
    unsafe fn update_in_f64(&self, context: &Context, wide: impl Fn(f64, f64) -> f64 + Sync) -> Result<()> {
        let Indices { picks, size, arch, .. } = self.indices;
        self.share_parts(context, |parts: &mut dyn Iterator<Item = Part<f32>>, reader| {
            let mut totals: Vec<f64> = memory::reserve(size)?;
            for Part { slab, updates, result, .. } in parts {
                totals.clear();
                // SAFETY: the part is a whole slab and this task's alone, and the indices are within its axis.
                unsafe {
                    arch.dispatch(
                        #[inline(always)]
                        || totals.extend((0..size).map(move |place| f64::from(result.get(place)))),
                    );
                    let totals = Elements(totals.as_mut_ptr());
                    reader.visit(slab, 0..picks, |first, indices| {
                        for (pick, &place) in indices.iter().enumerate() {
                            let place = place as usize;
                            totals.set(place, wide(totals.get(place), updates.get(first + pick).into()));
                        }
                    })?;
                    arch.dispatch(
                        #[inline(always)]
                        move || (0..size).for_each(|place| result.set(place, totals.get(place) as f32)),
                    );
                }
            }
            Ok(())
        })
    }

    /// Counts the updates of each place, and goes on in f64 where they are too many for f32.
    ///
    /// # Safety
    /// As for `update_accurately`.
    unsafe fn update_counting(
        &self,
        context: &Context,
        narrow: impl Fn(f32, f32) -> f32 + Sync,
        wide: impl Fn(f64, f64) -> f64 + Sync,
    ) -> Result<()> {
        self.share_parts(context, |parts, reader| {
            // The slabs of a batch have the same indices, so one count serves them all.
            let mut uncrowded = None;
            for part in parts {
                let counted = Some((reader.batch_of(part.slab), part.own.clone()));
                let mut crowds = if uncrowded == counted { None } else { Some(Crowds::new(&part, self.indices.size)?) };
                // SAFETY: the caller's, and the reader gives the part's indices.
                unsafe {
                    reader.visit(part.slab, 0..self.indices.picks, |first, indices| {
                        match crowds.as_mut().and_then(|crowds| crowds.count(indices).then_some(crowds)) {
                            Some(crowds) => crowds.update(first, indices, &narrow, &wide),
                            None => part.update(first, indices, &narrow),
                        }
                    })?;
                    if let Some(crowds) = crowds {
                        uncrowded = counted.filter(|_| crowds.starts.is_empty());
                        crowds.store();
                    }
                }
            }
            Ok(())
        })
    }

    /// Tasks take whole slabs. If those are few and the updates long, each takes a part of a slab's axis.
    fn share_parts<T: Copy>(
        &self,
        context: &Context,
        work: impl Fn(&mut dyn Iterator<Item = Part<T>>, &mut IndexReader) -> Result<()> + Sync,
    ) -> Result<()> {
        let Indices { picks, size, .. } = self.indices;
        let wanted = if self.len >= LONG_UPDATE { TASKS_PER_THREAD * context.threads() } else { 1 };
        let cuts = wanted.div_ceil(self.slabs).min(size).max(1);
        context.try_for_ranges(self.slabs * cuts, picks * self.len / cuts, &|range| {
            let updates = context.elements::<T>(self.updates.buffer).offset(self.updates.layout.offset);
            let mut parts = pieces(range, cuts).map(|(slab, own)| Part {
                slab,
                len: self.len,
                own: size * own.start / cuts..size * own.end / cuts,
                updates: updates.skip(slab * picks * self.len),
                result: context.elements::<T>(self.result).skip(slab * size * self.len),
            });
            work(&mut parts, &mut self.indices.reader(context, self.slabs))
        })
    }
}

impl<T: Copy> Part<T> {
    /// The place and the update of each of these indices that is in the part. The first is of pick `first`.
    #[inline(always)]
    fn picks(&self, first: usize, indices: &[u64]) -> impl Iterator<Item = (usize, Elements<T>)> {
        let picks =
            indices.iter().zip(first..).map(|(&index, pick)| (index as usize, self.updates.skip(pick * self.len)));
        picks.filter(|(place, _)| self.own.contains(place))
    }

    /// # Safety
    /// The part comes from `share_parts`, under the contract of `Scatter::update`. These are checked indices of its slab,
    /// from pick `first` on.
    #[inline(always)]
    unsafe fn update(&self, first: usize, indices: &[u64], combine: impl Fn(T, T) -> T) {
        let Self { len, updates, result, .. } = *self;
        // SAFETY: the indices are within the axis, and the part is this task's alone. Short updates have whole slabs.
        unsafe {
            if len == 1 {
                for (pick, &place) in indices.iter().enumerate() {
                    result.set(place as usize, combine(result.get(place as usize), updates.get(first + pick)));
                }
                return;
            }
            for (place, update) in self.picks(first, indices) {
                let to = result.skip(place * len);
                (0..len).for_each(|i| to.set(i, combine(to.get(i), update.get(i))));
            }
        }
    }
}

/// Finds the places of a part that get `MAX_ROUNDINGS` updates or more, and keeps their totals in f64.
struct Crowds<'a> {
    part: &'a Part<f32>,
    /// The updates of each place of the axis so far, or for a crowded place at least `MAX_ROUNDINGS`.
    counts: Vec<u32>,
    /// Where each crowded place has its totals.
    starts: FxHashMap<usize, usize>,
    totals: Vec<f64>,
}

impl<'a> Crowds<'a> {
    fn new(part: &'a Part<f32>, size: usize) -> Result<Self> {
        let mut counts = memory::reserve(size)?;
        counts.resize(size, 0);
        Ok(Self { part, counts, starts: FxHashMap::default(), totals: Vec::new() })
    }

    /// Counts some updates, and tells whether any of them is for a crowded place.
    ///
    /// # Safety
    /// The indices are within the axis.
    #[inline(always)]
    unsafe fn count(&mut self, indices: &[u64]) -> bool {
        const { assert!(MAX_ROUNDINGS.is_power_of_two()) };
        let counts = &mut self.counts[..];
        // An `or` reaches a power of two if any of its operands does.
        let mut reached = 0;
        for &index in indices {
            // SAFETY: the caller's.
            let count = unsafe { counts.get_unchecked_mut(index as usize) };
            *count = count.wrapping_add(1);
            reached |= *count;
        }
        reached as usize >= MAX_ROUNDINGS
    }

    /// Applies updates that were just counted.
    ///
    /// # Safety
    /// As for `Part::update`.
    unsafe fn update(
        &mut self,
        first: usize,
        indices: &[u64],
        narrow: impl Fn(f32, f32) -> f32,
        wide: impl Fn(f64, f64) -> f64,
    ) {
        let Part { len, result, .. } = *self.part;
        for (place, update) in self.part.picks(first, indices) {
            let to = result.skip(place * len);
            // SAFETY: the place is in the part, and it and the update have `len` elements.
            unsafe {
                if (self.counts[place] as usize) < MAX_ROUNDINGS {
                    (0..len).for_each(|i| to.set(i, narrow(to.get(i), update.get(i))));
                    continue;
                }
                let start = *self.starts.entry(place).or_insert_with(|| {
                    self.totals.extend((0..len).map(|i| f64::from(to.get(i))));
                    self.totals.len() - len
                });
                for (i, total) in self.totals[start..][..len].iter_mut().enumerate() {
                    *total = wide(*total, update.get(i).into());
                }
            }
            // So the count never wraps.
            self.counts[place] = MAX_ROUNDINGS as u32;
        }
    }

    /// Rounds the totals into the result.
    ///
    /// # Safety
    /// The part is still this task's.
    unsafe fn store(self) {
        let Part { len, result, .. } = *self.part;
        for (place, start) in self.starts {
            for (i, &total) in self.totals[start..][..len].iter().enumerate() {
                // SAFETY: the places are in the part.
                unsafe { result.set(place * len + i, total as f32) };
            }
        }
    }
}
