//! The innermost loop of a matrix product. A tile of six rows by one panel's width stays in registers. Fewer rows take more
//! panels at once, since a processor needs about eight independent sums to stay busy.

use bytemuck::Zeroable;
use pulp::Simd;

use super::Elements;
use super::lanes::Lane;
use crate::exec::memory;

pub const TILE_ROWS: usize = 6;

/// The rows of a tile, and the panels that it takes at once.
pub fn tile_shape(rows: usize, is_deep: bool) -> (usize, usize) {
    match rows {
        _ if is_deep => (TILE_ROWS, 1),
        1 => (1, 4),
        2 => (2, 2),
        3 | 4 | 7 | 8 | 16 => (4, 1),
        _ => (TILE_ROWS, 1),
    }
}

pub struct RegisterTile<'a, S: Simd, T: Lane<S>> {
    /// A tile with more rows than these repeats the last.
    pub a: &'a [Elements<T::Left>],
    pub depths: &'a [isize],
    pub b: Elements<T>,
    /// The elements from one panel to the next.
    pub panel_len: usize,
    /// What to prefetch, a vector for each step.
    pub ahead: Elements<T>,
    pub c: &'a [Elements<T::Sum>],
    pub first_column: usize,
    pub rows: usize,
    pub columns: usize,
    /// Whether `c` already holds the sums of the depths before.
    pub adds: bool,
}

impl<S: Simd, T: Lane<S>> RegisterTile<'_, S, T> {
    /// # Safety
    /// As for `sum`, with so many vectors.
    #[inline(always)]
    pub unsafe fn run<const DEEP: bool, const ROWS: usize, const PANELS: usize>(self, simd: S, vectors: usize) {
        // SAFETY: the caller's.
        unsafe {
            match vectors {
                1 => self.sum::<DEEP, ROWS, PANELS, 1>(simd),
                2 => self.sum::<DEEP, ROWS, PANELS, 2>(simd),
                3 if const { S::REGISTER_COUNT >= 32 } => self.sum::<DEEP, ROWS, PANELS, 3>(simd),
                4 if const { S::REGISTER_COUNT >= 32 } => self.sum::<DEEP, ROWS, PANELS, 4>(simd),
                _ => unreachable!("the panels were made for this instruction set"),
            }
        }
    }

    /// If it is `DEEP`, vectors run along the depths, and the lanes of each add up to one element of `c`.
    ///
    /// # Safety
    /// Each row of `a` is readable at each depth: a whole vector if it is `DEEP`, else an element. Each of `PANELS` panels
    /// of `b` has `VECTORS` vectors for each depth. The first `rows` rows of `c` are this task's to write, from
    /// `first_column` on, over what `columns` lanes give.
    #[inline(always)]
    unsafe fn sum<const DEEP: bool, const ROWS: usize, const PANELS: usize, const VECTORS: usize>(self, simd: S) {
        let a: [_; ROWS] = std::array::from_fn(|row| self.a[row.min(self.a.len() - 1)]);
        let b: [_; PANELS] = std::array::from_fn(|panel| self.b.skip(panel * self.panel_len));
        let c = self.c.iter().map(|row| row.skip(self.first_column));
        let mut sums = [[[T::Vector::zeroed(); VECTORS]; PANELS]; ROWS];
        // SAFETY: the caller's.
        unsafe {
            for (k, &offset) in self.depths.iter().enumerate() {
                if PANELS == 1 {
                    memory::prefetch(self.ahead.skip(k * T::LANES).0.cast());
                }
                for (panel, b) in b.iter().enumerate() {
                    let mut row = [T::Vector::zeroed(); VECTORS];
                    for (vector, lanes) in row.iter_mut().enumerate() {
                        *lanes = T::load(simd, b.skip((k * VECTORS + vector) * T::LANES));
                    }
                    for (sums, a) in sums.iter_mut().zip(a) {
                        let a = a.offset(offset);
                        let a = if DEEP { a.cast().get(0) } else { T::splat(simd, a) };
                        for (sum, b) in sums[panel].iter_mut().zip(row) {
                            *sum = T::mul_add(simd, a, b, *sum);
                        }
                    }
                }
            }
            if !DEEP && self.rows == ROWS && self.columns == PANELS * VECTORS * T::LANES {
                for (row, sums) in sums.into_iter().enumerate() {
                    let c = self.c[row].skip(self.first_column).cast::<T::Vector>();
                    for (panel, sums) in sums.into_iter().enumerate() {
                        for (vector, sum) in (panel * VECTORS..).zip(sums) {
                            c.set(vector, if self.adds { T::add_lanes(simd, c.get(vector), sum) } else { sum });
                        }
                    }
                }
                return;
            }
            let spilt = sums;
            for (sums, c) in spilt.iter().zip(c).take(self.rows) {
                let sums = sums.as_flattened();
                let write = |column, sum| c.set(column, if self.adds { T::add(c.get(column), sum) } else { sum });
                if DEEP {
                    let used = &sums[..self.columns / T::LANES];
                    for (column, &lanes) in used.iter().enumerate() {
                        write(column, T::total(simd, lanes));
                    }
                } else {
                    for (column, &sum) in bytemuck::cast_slice::<_, T::Sum>(sums)[..self.columns].iter().enumerate() {
                        write(column, sum);
                    }
                }
            }
        }
    }
}
