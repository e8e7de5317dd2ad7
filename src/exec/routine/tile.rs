//! The innermost loops of a matrix product. A tile of six rows by one panel's width stays in registers. Fewer rows take more
//! panels at once, since a processor needs about eight independent sums to stay busy.

use bytemuck::Zeroable;
use pulp::{Simd, WithSimd};

use super::Elements;
use super::lanes::{Lane, Sum, Vector};
use super::panels::Pitches;
use crate::exec::memory;
use crate::exec::number::Number;

pub const TILE_ROWS: usize = 6;
/// The last rows go in tiles of this height, where that leaves fewer of a tile's rows idle.
const SHORT_TILE_ROWS: usize = 4;

/// How many panels so many rows take at once.
pub fn panels_at_once(rows: usize) -> usize {
    match rows {
        1 => 4,
        2 | 3 => 2,
        _ => 1,
    }
}

/// Where a row starts in the left operand and in the result.
pub struct Row<T: Lane> {
    pub a: Elements<T::Left>,
    pub c: Elements<T::Sum>,
}

/// The products of some rows with some depths of a panel, or of a few panels at once.
///
/// Whoever makes one vouches for it. Each row of `a` is readable at each depth: a whole vector if it `is_deep`, else a lane.
/// Each panel has `vectors` vectors for each depth, but if it `is_deep` only those of `columns`. Each row of `c` is this task's to write, from `first_column` on, over
/// what `columns` lanes give.
pub struct Sweep<'a, T: Lane> {
    pub rows: &'a [Row<T>],
    pub depths: &'a [isize],
    pub b: Elements<T>,
    pub panels: usize,
    pub pitches: Pitches,
    pub vectors: usize,
    /// What a later sweep will read. Each of the first tiles fetches what these pitches make one vector of it.
    pub next: (Elements<T>, Pitches),
    pub first_column: usize,
    pub columns: usize,
    /// Whether vectors run along the depths, so that the lanes of each add up to one element of `c`.
    pub is_deep: bool,
    /// Whether `c` already holds the sums of the depths before.
    pub adds: bool,
}

impl<T: Lane> Sweep<'_, T> {
    /// # Safety
    /// The sweep is as its type says, and its panels were made for this instruction set.
    pub unsafe fn run<S: Simd>(&self, simd: S) {
        let (count, panels) = (self.rows.len(), self.panels);
        let short_tiles = [0, 2, 2, 1, 1, 0][count % TILE_ROWS];
        let tall = count.next_multiple_of(2).saturating_sub(short_tiles * SHORT_TILE_ROWS).min(count);
        // SAFETY: the caller's.
        unsafe {
            if const { T::IS_PLAIN } && self.is_deep {
                self.in_tiles::<S, true, TILE_ROWS, 1>(simd, 0, tall);
                return self.in_tiles::<S, true, SHORT_TILE_ROWS, 1>(simd, tall, count);
            }
            match panels {
                4 => self.in_tiles::<S, false, 1, 4>(simd, 0, count),
                2 => self.in_tiles::<S, false, 3, 2>(simd, 0, count),
                _ => {
                    self.in_tiles::<S, false, TILE_ROWS, 1>(simd, 0, tall);
                    self.in_tiles::<S, false, SHORT_TILE_ROWS, 1>(simd, tall, count);
                }
            }
        }
    }

    /// Each shape of tile is a function of its own, which has all the registers for itself.
    ///
    /// # Safety
    /// As for `run`.
    unsafe fn in_tiles<S: Simd, const DEEP: bool, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        start: usize,
        end: usize,
    ) {
        // SAFETY: the caller's.
        unsafe {
            match self.vectors {
                _ if start == end => {}
                1 if const { T::IS_PLAIN } => T::vectorize(simd, Tiles::<T, DEEP, ROWS, PANELS, 1>(self, start, end)),
                2 => T::vectorize(simd, Tiles::<T, DEEP, ROWS, PANELS, 2>(self, start, end)),
                3 if const { T::IS_PLAIN && S::REGISTER_COUNT >= 32 } => {
                    T::vectorize(simd, Tiles::<T, DEEP, ROWS, PANELS, 3>(self, start, end))
                }
                4 if const { S::REGISTER_COUNT >= 32 } => {
                    T::vectorize(simd, Tiles::<T, DEEP, ROWS, PANELS, 4>(self, start, end))
                }
                _ => unreachable!("the panels were made for this instruction set"),
            }
        }
    }
}

/// A sweep's rows from one to another.
struct Tiles<'a, T: Lane, const DEEP: bool, const ROWS: usize, const PANELS: usize, const VECTORS: usize>(
    &'a Sweep<'a, T>,
    usize,
    usize,
);

impl<T: Lane, const DEEP: bool, const ROWS: usize, const PANELS: usize, const VECTORS: usize> WithSimd
    for Tiles<'_, T, DEEP, ROWS, PANELS, VECTORS>
{
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(sweep, start, end) = self;
        let lanes = T::lanes::<S>();
        for (position, rows) in (start.div_ceil(TILE_ROWS)..).zip(sweep.rows[start..end].chunks(ROWS)) {
            // The first tiles each fetch a part of the next panel, and the rest ask for what they have.
            let (next, pitches) = sweep.next;
            let ahead = if position < VECTORS { next.offset(position as isize * pitches.vector) } else { sweep.b };
            // SAFETY: the sweep's.
            unsafe {
                let sums = self.sums(simd, rows, ahead);
                if !DEEP && rows.len() == ROWS && sweep.columns == PANELS * VECTORS * lanes {
                    self.write_whole(simd, rows, sums);
                } else {
                    let spilt = sums;
                    write_part::<S, T, DEEP>(simd, sweep, rows, spilt.as_flattened().as_flattened(), PANELS * VECTORS);
                }
            }
        }
    }
}

impl<T: Lane, const DEEP: bool, const ROWS: usize, const PANELS: usize, const VECTORS: usize>
    Tiles<'_, T, DEEP, ROWS, PANELS, VECTORS>
{
    /// A short tile repeats its last row. With one panel, each step prefetches a vector from `ahead` on.
    ///
    /// # Safety
    /// These are rows of the sweep.
    #[inline(always)]
    unsafe fn sums<S: Simd>(
        &self,
        simd: S,
        rows: &[Row<T>],
        ahead: Elements<T>,
    ) -> [[[Vector<T, S>; VECTORS]; PANELS]; ROWS] {
        let Sweep { depths, b, pitches, columns, next, .. } = *self.0;
        let last_column = columns.div_ceil(T::lanes::<S>()) - 1;
        let mut reader = Reader::<T, DEEP, ROWS, VECTORS> {
            a: std::array::from_fn(|row| rows[row.min(rows.len() - 1)].a),
            b,
            pitches,
            deep_offsets: std::array::from_fn(|vector| vector.min(last_column) as isize * pitches.vector),
            ahead,
            ahead_pitch: next.1.depth,
        };
        let mut sums = [[[Vector::<T, S>::zeroed(); VECTORS]; PANELS]; ROWS];
        for &offset in depths {
            // SAFETY: the sweep's.
            unsafe { reader.step(simd, offset, &mut sums) };
        }
        sums
    }

    /// # Safety
    /// These are `ROWS` rows of the sweep, which has a column for every lane.
    #[inline(always)]
    unsafe fn write_whole<S: Simd>(&self, simd: S, rows: &[Row<T>], sums: [[[Vector<T, S>; VECTORS]; PANELS]; ROWS]) {
        for (row, sums) in sums.into_iter().enumerate() {
            let c = rows[row].c.skip(self.0.first_column).cast::<Vector<T, S>>();
            for (panel, sums) in sums.into_iter().enumerate() {
                for (vector, sum) in (panel * VECTORS..).zip(sums) {
                    // SAFETY: the caller's.
                    unsafe {
                        c.set(vector, if self.0.adds { T::Sum::add_lanes(simd, c.get(vector), sum) } else { sum })
                    };
                }
            }
        }
    }
}

/// Where a tile is in its operands.
struct Reader<T: Lane, const DEEP: bool, const ROWS: usize, const VECTORS: usize> {
    a: [Elements<T::Left>; ROWS],
    b: Elements<T>,
    pitches: Pitches,
    /// Of each vector of a deep panel. One that is short of columns repeats its last.
    deep_offsets: [isize; VECTORS],
    ahead: Elements<T>,
    ahead_pitch: isize,
}

impl<T: Lane, const DEEP: bool, const ROWS: usize, const VECTORS: usize> Reader<T, DEEP, ROWS, VECTORS> {
    /// Adds the products of one depth. Whichever operand has fewer vectors stays in registers while the other passes.
    ///
    /// # Safety
    /// This is the next of the sweep's depths.
    #[inline(always)]
    unsafe fn step<S: Simd, const PANELS: usize>(
        &mut self,
        simd: S,
        offset: isize,
        sums: &mut [[[Vector<T, S>; VECTORS]; PANELS]; ROWS],
    ) {
        let Self { a, b, pitches, deep_offsets, ahead, ahead_pitch } = *self;
        let zero = Vector::<T, S>::zeroed();
        // SAFETY: the caller's.
        unsafe {
            if const { PANELS == 1 } {
                memory::prefetch(ahead.0.cast());
                let mut right = [zero; VECTORS];
                for (vector, right) in right.iter_mut().enumerate() {
                    let (row, vector) = if DEEP { (b.offset(deep_offsets[vector]), 0) } else { (b, vector) };
                    *right = T::load(simd, row, vector);
                }
                for (sums, a) in sums.iter_mut().zip(a) {
                    let a = a.offset(offset);
                    let left = if const { DEEP } { a.cast().get(0) } else { T::Sum::splat(simd, a.cast().get(0)) };
                    for (sum, right) in sums[0].iter_mut().zip(right) {
                        *sum = T::mul_add(simd, left, right, *sum);
                    }
                }
            } else {
                let mut left = [zero; ROWS];
                for (left, a) in left.iter_mut().zip(a) {
                    *left = T::Sum::splat(simd, a.offset(offset).cast().get(0));
                }
                for panel in 0..PANELS {
                    for vector in 0..VECTORS {
                        let right = T::load(simd, b.offset(panel as isize * pitches.panel), vector);
                        for (sums, left) in sums.iter_mut().zip(left) {
                            sums[panel][vector] = T::mul_add(simd, left, right, sums[panel][vector]);
                        }
                    }
                }
            }
        }
        (self.b, self.ahead) = (b.offset(pitches.depth), ahead.offset(ahead_pitch));
    }
}

/// Writes those of a tile's sums that have a place. Each row has so many vectors of them.
///
/// # Safety
/// These are rows of the sweep.
#[inline(always)]
unsafe fn write_part<S: Simd, T: Lane, const DEEP: bool>(
    simd: S,
    sweep: &Sweep<T>,
    rows: &[Row<T>],
    sums: &[Vector<T, S>],
    vectors: usize,
) {
    let Sweep { first_column, columns, adds, .. } = *sweep;
    let whole = columns / T::lanes::<S>();
    for (row, sums) in rows.iter().zip(sums.chunks(vectors)) {
        let c = row.c.skip(first_column);
        // SAFETY: the caller's.
        unsafe {
            let write = |column, sum| c.set(column, if adds { c.get(column).plus(sum) } else { sum });
            for (vector, &sum) in sums.iter().enumerate() {
                if vector >= whole {
                    break;
                } else if DEEP {
                    write(vector, T::Sum::total(simd, sum));
                } else {
                    c.cast().set(vector, if adds { T::Sum::add_lanes(simd, c.cast().get(vector), sum) } else { sum });
                }
            }
            for column in whole * T::lanes::<S>()..columns {
                write(column, bytemuck::cast_slice::<_, T::Sum>(sums)[column]);
            }
        }
    }
}
