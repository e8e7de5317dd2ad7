//! One task's block of a matrix product: passes over its depths, and in each a sweep of its rows for each panel.

use std::cell::RefCell;
use std::ops::Range;

use itertools::iproduct;
use pulp::{Simd, WithSimd};
use smallvec::SmallVec;

use super::lanes::Lane;
use super::left::LeftCopy;
use super::multiply::MAX_ROWS;
use super::tile::{Row, Sweep, span};
use super::{BLOCK_UNIT, Coded, Elements, Multiply, Right};
use crate::tensor::{DType, Element};

/// The depths of one pass.
const MAX_DEPTH: usize = 512;
/// The sums of so many passes are added in `c`. A deeper product adds such totals in f64.
const MAX_PASSES: usize = 256;
/// Up to so many rows each decode the codes for themselves.
const FEW_ROWS: usize = 2;

thread_local! {
    /// One pass of a panel that was made of codes.
    static DECODED: RefCell<Vec<f32>> = RefCell::default();
}

#[derive(Clone)]
pub struct Block<'a> {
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

impl Block<'_> {
    /// # Safety
    /// As for `Routine::run`, on this block of `c` and what it is made from.
    pub unsafe fn run(&self) {
        /// Only `run` makes one, so it carries that contract.
        struct Vouched<'a>(&'a Block<'a>);

        impl WithSimd for Vouched<'_> {
            type Output = ();

            fn with_simd<S: Simd>(self, simd: S) {
                let Self(block) = self;
                let Multiply { right, rows, panels, .. } = block.multiply;
                // SAFETY: each is the lane of the panels.
                unsafe {
                    match (right, panels.dtype()) {
                        (Right::Coded(coded), _) if rows[0].count() <= FEW_ROWS => block.row_by_row(coded),
                        (_, DType::F32) => block.in_passes::<S, f32>(simd),
                        (_, DType::F64) => block.in_passes::<S, f64>(simd),
                        (_, DType::I8) => block.in_passes::<S, [i8; 2]>(simd),
                        (_, DType::U8) => block.in_passes::<S, [u8; 2]>(simd),
                        (_, dtype) => unreachable!("no panel is of {dtype}"),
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
    /// As for `run`, and `a` and `c` are f32.
    unsafe fn row_by_row(&self, coded: &Coded) {
        let Multiply { depths, arch, .. } = self.multiply;
        assert_eq!([depths[0], depths[depths.len() - 1] + 1], [0, coded.depth as isize], "the depths are dense");
        for Row { a, c } in self.row_starts::<f32>() {
            // SAFETY: the row's depths are in a view of `a`, and these are the strips of the block's panels.
            unsafe { coded.times(*arch, a, self.strips(self.panels.clone()), c) };
        }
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
        let mut wide_totals = Vec::new();
        for (pass, depths) in self.multiply.depths[self.depths.clone()].chunks(pass_len).enumerate() {
            let first = self.depths.start + pass * pass_len;
            let adds = first > 0 && !(T::ROUNDS && pass > 0 && pass % MAX_PASSES == 0);
            // SAFETY: the rows and the depths are those of views of `a` and `c`, or of a copy of them.
            unsafe {
                let (read, depths) = copy.as_mut().map_or((&rows[..], depths), |copy| copy.fill(&rows, depths));
                self.pass(simd, read, depths, first, adds);
                if T::ROUNDS && passes > MAX_PASSES && (pass + 1 == passes || (pass + 1) % MAX_PASSES == 0) {
                    self.carry(&rows, &mut wide_totals);
                }
            }
        }
    }

    /// # Safety
    /// As for `in_passes`. These are the block's rows, at its depths from `first` on.
    unsafe fn pass<S: Simd, T: Lane>(&self, simd: S, rows: &[Row<T>], depths: &[isize], first: usize, adds: bool) {
        let Multiply { right, panels: form, .. } = self.multiply;
        let panel_len = self.multiply.depths.len() * form.width;
        let panels = self.b.cast::<T>().skip(self.batch * form.count() * panel_len);
        let at = |panel: usize, depth: usize| panels.skip(panel * panel_len + depth * form.width);
        let span = if form.run == 1 && matches!(right, Right::Packed(_)) { span(rows.len()) } else { 1 };
        let columns = form.columns();
        let mut panel = self.panels.start;
        while panel < self.panels.end {
            let taken = if panel + span <= self.panels.end { span } else { 1 };
            let is_last = panel + 1 == self.panels.end;
            let sweep = Sweep {
                rows,
                depths,
                b: at(panel, first),
                panels: taken,
                panel_len,
                vectors: form.vectors,
                next: if is_last { at(self.panels.start, first + depths.len()) } else { at(panel + 1, first) },
                first_column: panel * form.width / form.run,
                columns: (taken * form.width).min(columns - panel * form.width),
                is_deep: form.run > 1,
                adds,
            };
            match right {
                // SAFETY: the caller's, and these panels have these depths.
                Right::Packed(_) => unsafe { sweep.run(simd) },
                Right::Coded(coded) => DECODED.with_borrow_mut(|room| {
                    room.resize(room.len().max((MAX_DEPTH + 1) * form.width), 0.0);
                    let aligned = room.as_ptr().addr().wrapping_neg() % size_of::<S::f32s>() / size_of::<f32>();
                    let decoded = S::as_mut_simd_f32s(&mut room[aligned..]).0;
                    for (vector, strip) in self.strips(panel..panel + 1).enumerate() {
                        coded.decode(simd, strip, first..first + depths.len(), &mut decoded[vector..], form.vectors);
                    }
                    let b = Elements(decoded.as_mut_ptr().cast());
                    // SAFETY: the caller's, and there is room for a pass of a panel.
                    unsafe { Sweep { b, next: b, ..sweep }.run(simd) }
                }),
            }
            panel += taken;
        }
    }

    /// Adds the block of `c` to totals that start out empty, and rounds those back into it.
    ///
    /// # Safety
    /// These are the block's rows.
    #[cold]
    unsafe fn carry<T: Lane>(&self, rows: &[Row<T>], totals: &mut Vec<f64>) {
        let panels = &self.multiply.panels;
        let column = |panel: usize| (panel * panels.width).min(panels.columns()) / panels.run;
        let columns = column(self.panels.start)..column(self.panels.end);
        totals.resize(rows.len() * columns.len(), 0.0);
        for ((row, column), total) in iproduct!(rows, columns).zip(totals) {
            // SAFETY: these are the columns of the block's panels.
            unsafe {
                *total += row.c.get(column).into().to_f64();
                row.c.set(column, T::Sum::from_scalar((*total).into()));
            }
        }
    }
}
