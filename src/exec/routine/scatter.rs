//! `scatter`. Every element gets its updates in order, from one task.

use std::ops::Range;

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
                (Kind::F32, Reduce::Sum) if is_long => self.update_counting(context, f32::plus, f64::plus),
                (Kind::F32, Reduce::Prod) if is_long => self.update_counting(context, f32::times, f64::times),
                (Kind::F32, _) => self.accumulate::<f32>(context, op),
                (Kind::F64, _) => self.accumulate::<f64>(context, op),
                (Kind::Int, _) => self.accumulate::<i64>(context, op),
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
                // SAFETY: the caller's.
                unsafe { self.update_part(&part, reader, &combine, |_, _| false)? };
            }
            Ok(())
        })
    }

    /// Counts the updates of each place, and goes on in f64 where they are too many for f32.
    ///
    /// # Safety
    /// As for `Routine::run`, and the dtype is f32.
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
                // SAFETY: the caller's, and `update_part` gives only places and updates of this part.
                unsafe {
                    if uncrowded == counted {
                        self.update_part(&part, reader, &narrow, |_, _| false)?;
                        continue;
                    }
                    let mut crowds = Crowds::new(&part, self.len)?;
                    self.update_part(&part, reader, &narrow, |place, update| crowds.takes(place, update, &wide))?;
                    uncrowded = counted.filter(|_| crowds.places.is_empty());
                    crowds.store();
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
                own: size * own.start / cuts..size * own.end / cuts,
                updates: updates.skip(slab * picks * self.len),
                result: context.elements::<T>(self.result).skip(slab * size * self.len),
            });
            work(&mut parts, &mut self.indices.reader(context, self.slabs))
        })
    }

    /// Applies each update of a part, unless `is_taken` says of its place and its elements that it has done so.
    ///
    /// # Safety
    /// As for `update`, and the part and the reader come from `share_parts`.
    #[inline(always)]
    unsafe fn update_part<T: Copy>(
        &self,
        part: &Part<T>,
        reader: &mut IndexReader,
        combine: impl Fn(T, T) -> T,
        mut is_taken: impl FnMut(usize, Elements<T>) -> bool,
    ) -> Result<()> {
        let Part { slab, ref own, updates, result } = *part;
        let len = self.len;
        // SAFETY: the indices are within the axis, and the part is this task's alone. Short updates have whole slabs.
        unsafe {
            reader.visit(slab, 0..self.indices.picks, |first, indices| {
                let picks = indices.iter().enumerate().map(|(pick, &index)| (first + pick, index as usize));
                if len == 1 {
                    for (pick, place) in picks {
                        if !is_taken(place, updates.skip(pick)) {
                            result.set(place, combine(result.get(place), updates.get(pick)));
                        }
                    }
                    return;
                }
                for (pick, place) in picks.filter(|(_, place)| own.contains(place)) {
                    let to = result.skip(place * len);
                    let from = updates.skip(pick * len);
                    if !is_taken(place, from) {
                        (0..len).for_each(|i| to.set(i, combine(to.get(i), from.get(i))));
                    }
                }
            })
        }
    }
}

/// The places of a part that get more than `MAX_ROUNDINGS` updates, and their totals in f64.
struct Crowds {
    result: Elements<f32>,
    len: usize,
    first_place: usize,
    /// The updates of each place so far. For `places[n]`, it is `MAX_ROUNDINGS + 1 + n`.
    counts: Vec<u32>,
    places: Vec<usize>,
    /// `len` for each of `places`.
    totals: Vec<f64>,
}

impl Crowds {
    fn new(part: &Part<f32>, len: usize) -> Result<Self> {
        let mut counts = memory::reserve(part.own.len())?;
        counts.resize(part.own.len(), 0);
        Ok(Self { result: part.result, len, first_place: part.own.start, counts, places: vec![], totals: vec![] })
    }

    /// Counts an update, and applies it if its place is crowded.
    ///
    /// # Safety
    /// The place is in the part, which is this task's, and the update has `len` elements.
    #[inline(always)]
    unsafe fn takes(&mut self, place: usize, update: Elements<f32>, combine: impl Fn(f64, f64) -> f64) -> bool {
        let count = &mut self.counts[place - self.first_place];
        if (*count as usize) < MAX_ROUNDINGS {
            *count += 1;
            return false;
        }
        // SAFETY: the caller's.
        unsafe { self.apply(place, update, combine) };
        true
    }

    /// # Safety
    /// As for `takes`.
    #[cold]
    unsafe fn apply(&mut self, place: usize, update: Elements<f32>, combine: impl Fn(f64, f64) -> f64) {
        let count = &mut self.counts[place - self.first_place];
        if *count as usize == MAX_ROUNDINGS {
            self.places.push(place);
            *count += self.places.len() as u32;
            let so_far = self.result.skip(place * self.len);
            // SAFETY: the caller's.
            self.totals.extend((0..self.len).map(|i| f64::from(unsafe { so_far.get(i) })));
        }
        let totals = &mut self.totals[(*count as usize - MAX_ROUNDINGS - 1) * self.len..][..self.len];
        for (i, total) in totals.iter_mut().enumerate() {
            // SAFETY: the caller's.
            *total = combine(*total, unsafe { update.get(i) }.into());
        }
    }

    /// Rounds the totals into the result.
    ///
    /// # Safety
    /// The part is still this task's.
    unsafe fn store(self) {
        for (place, totals) in self.places.iter().zip(self.totals.chunks(self.len)) {
            for (i, &total) in totals.iter().enumerate() {
                // SAFETY: the places are in the part.
                unsafe { self.result.set(place * self.len + i, total as f32) };
            }
        }
    }
}
