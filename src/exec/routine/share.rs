//! One task's share of a matrix product: passes over its depths, and in each a sweep of its rows for each panel.

use std::cell::RefCell;
use std::ops::Range;

use itertools::iproduct;
use pulp::{Simd, WithSimd};
use smallvec::SmallVec;

use super::instructions::is_avx;
use super::lanes::{Half, Lane, Pairs, Quads};
use super::left::LeftCopy;
use super::multiply::MAX_ROWS;
use super::panels::Pitches;
use super::tile::{Row, Sweep, panels_at_once};
use super::{BLOCK_UNIT, Elements, Multiply, Packing, Right};
use crate::tensor::{DType, Element};

/// The depths of one pass.
const MAX_DEPTH: usize = 512;
/// The sums of so many passes are added in `c`. A deeper product adds such totals in f64.
const MAX_PASSES: usize = 256;

thread_local! {
    /// One pass of a panel that was made of codes.
    static DECODED: RefCell<Vec<f32>> = RefCell::default();
}

#[derive(Clone)]
pub struct Share<'a> {
    pub multiply: &'a Multiply,
    pub a: Elements<u8>,
    pub b: Elements<u8>,
    pub c: Elements<u8>,
    pub batch: usize,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    /// `c` holds the sums of the depths before these.
    pub depths: Range<usize>,
}

impl Share<'_> {
    /// # Safety
    /// As for `Routine::run`, on this share of `c` and what it is made from.
    pub unsafe fn run(&self) {
        /// Only `run` makes one, so it carries that contract.
        struct Vouched<'a>(&'a Share<'a>);

        impl WithSimd for Vouched<'_> {
            type Output = ();

            fn with_simd<S: Simd>(self, simd: S) {
                let Self(share) = self;
                let panels = &share.multiply.panels;
                // SAFETY: each is the lane of the panels.
                unsafe {
                    match panels.packing {
                        Packing::Floats if panels.dtype() == DType::F64 => share.in_passes::<S, f64>(simd),
                        Packing::Floats => share.in_passes::<S, f32>(simd),
                        Packing::Bf16 => share.in_passes::<S, Half<false>>(simd),
                        Packing::F16 if const { is_avx::<S>() } => share.in_passes::<S, Half<true>>(simd),
                        Packing::Pairs => share.in_passes::<S, Pairs>(simd),
                        Packing::Quads if const { is_avx::<S>() } => {
                            share.in_passes::<S, Quads<false>>(simd);
                            share.add_excess();
                        }
                        Packing::Vnni if const { is_avx::<S>() } => share.in_passes::<S, Quads<true>>(simd),
                        Packing::F16 | Packing::Quads | Packing::Vnni => {
                            unreachable!("the panels were made for this instruction set")
                        }
                    }
                }
            }
        }
        self.multiply.arch.dispatch(Vouched(self));
    }

    fn row_starts<T: Lane>(&self) -> impl Iterator<Item = Row<T>> {
        let Multiply { batches, rows, .. } = self.multiply;
        let a = self.a.cast().offset(batches[0].at(self.batch));
        let c = self.c.cast().offset(batches[1].at(self.batch));
        self.rows.clone().map(move |row| Row { a: a.offset(rows[0].at(row)), c: c.offset(rows[1].at(row)) })
    }

    /// The strips of codes that some panels are made of.
    fn strips(&self, panels: Range<usize>) -> Range<usize> {
        let all = &self.multiply.panels;
        panels.start * all.vectors..(panels.end * all.vectors).min(all.columns().div_ceil(all.width / all.vectors))
    }

    /// # Safety
    /// As for `run`, on quads.
    unsafe fn add_excess(&self) {
        let Multiply { right: Right::Panels(_, Some(excess)), panels: form, depths, .. } = self.multiply else {
            return;
        };
        let rows: SmallVec<[_; MAX_ROWS]> = self.row_starts().collect();
        let first = self.batch * form.count();
        let panels = first + self.panels.start..first + self.panels.end;
        // SAFETY: these are the share's rows, panels and depths.
        unsafe { excess.add_to(&rows, form, [panels, self.depths.clone()], depths) };
    }

    /// # Safety
    /// As for `run`, and `T` is the lane of the panels.
    #[inline(never)]
    unsafe fn in_passes<S: Simd, T: Lane>(&self, simd: S) {
        let mut rows = SmallVec::<[Row<T>; MAX_ROWS]>::new();
        rows.extend(self.row_starts());
        let pass_len = self.depths.len().div_ceil(self.depths.len().div_ceil(MAX_DEPTH)).next_multiple_of(BLOCK_UNIT);
        let passes = self.depths.len().div_ceil(pass_len);
        let mut copy = self.multiply.copies_left(self.panels.len()).then(|| LeftCopy::with_room(rows.len(), pass_len));
        let rounds = T::Sum::DTYPE.is_float();
        let mut wide_totals = Vec::new();
        for (pass, depths) in self.multiply.depths[self.depths.clone()].chunks(pass_len).enumerate() {
            let first = self.depths.start + pass * pass_len;
            let adds = first > 0 && !(rounds && pass > 0 && pass % MAX_PASSES == 0);
            // SAFETY: the rows and the depths are those of views of `a` and `c`, or of a copy of them.
            unsafe {
                let (read, depths) = copy.as_mut().map_or((&rows[..], depths), |copy| copy.fill(&rows, depths));
                self.pass(simd, read, depths, first, adds);
                if rounds && passes > MAX_PASSES && (pass + 1 == passes || (pass + 1) % MAX_PASSES == 0) {
                    self.carry(&rows, &mut wide_totals);
                }
            }
        }
    }

    /// # Safety
    /// As for `in_passes`. These are the share's rows, at its depths from `first` on.
    unsafe fn pass<S: Simd, T: Lane>(&self, simd: S, rows: &[Row<T>], depths: &[isize], first: usize, adds: bool) {
        let Multiply { right, panels: form, .. } = self.multiply;
        let pitches = form.pitches;
        let panels = self.b.cast::<T>().offset(form.start_of(self.batch));
        let at =
            |panel: usize, depth: usize| panels.offset(panel as isize * pitches.panel + depth as isize * pitches.depth);
        // A packed pass of a panel is all in one piece, and is fetched in order.
        let in_order = Pitches { depth: pitches.vector, vector: depths.len() as isize * pitches.vector, ..pitches };
        let fetched = if form.is_in_place { pitches } else { in_order };
        let together = if form.run == 1 && matches!(right, Right::Panels(..)) { panels_at_once(rows.len()) } else { 1 };
        let columns = form.columns();
        let mut panel = self.panels.start;
        while panel < self.panels.end {
            let taken = if panel + together <= self.panels.end { together } else { 1 };
            let next = match panel + taken == self.panels.end {
                true => at(self.panels.start, first + depths.len()),
                false => at(panel + taken, first),
            };
            let sweep = Sweep {
                rows,
                depths,
                b: at(panel, first),
                panels: taken,
                pitches,
                vectors: form.vectors,
                next: (next, fetched),
                first_column: panel * form.width / form.run,
                columns: (taken * form.width).min(columns - panel * form.width),
                is_deep: form.run > 1,
                adds,
            };
            match right {
                // SAFETY: the caller's, and these panels have these depths.
                Right::Panels(..) => unsafe { sweep.run(simd) },
                Right::Coded(coded) => DECODED.with_borrow_mut(|room| {
                    room.resize(room.len().max((MAX_DEPTH + 1) * form.width), 0.0);
                    let aligned = room.as_ptr().addr().wrapping_neg() % size_of::<S::f32s>() / size_of::<f32>();
                    let decoded = S::as_mut_simd_f32s(&mut room[aligned..]).0;
                    for (vector, strip) in self.strips(panel..panel + 1).enumerate() {
                        coded.decode(simd, strip, first..first + depths.len(), &mut decoded[vector..], form.vectors);
                    }
                    let b = Elements(decoded.as_mut_ptr().cast());
                    // SAFETY: the caller's, and there is room for a pass of a panel.
                    unsafe { Sweep { b, next: (b, fetched), ..sweep }.run(simd) }
                }),
            }
            panel += taken;
        }
    }

    /// Adds the share of `c` to totals that start out empty, and rounds those back into it.
    ///
    /// # Safety
    /// These are the share's rows.
    #[cold]
    unsafe fn carry<T: Lane>(&self, rows: &[Row<T>], totals: &mut Vec<f64>) {
        let panels = &self.multiply.panels;
        let column = |panel: usize| (panel * panels.width).min(panels.columns()) / panels.run;
        let columns = column(self.panels.start)..column(self.panels.end);
        totals.resize(rows.len() * columns.len(), 0.0);
        for ((row, column), total) in iproduct!(rows, columns).zip(totals) {
            // SAFETY: these are the columns of the share's panels.
            unsafe {
                *total += row.c.get(column).into().to_f64();
                row.c.set(column, T::Sum::from_scalar((*total).into()));
            }
        }
    }
}
