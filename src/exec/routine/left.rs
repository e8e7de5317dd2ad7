//! A copy of a block of a product's left operand, for one whose depths lie far apart, as in the gradient of a weight.
//!
//! Read in place, a tile would use a few bytes of each cache line, and often all those lines fall into a few of the cache's sets.

use smallvec::SmallVec;

use super::Elements;
use super::lanes::Lane;
use super::tile::{Row, TILE_ROWS};
use crate::exec::memory;

/// So many depths are copied at a time, so that the source is read in whole cache lines.
const DEPTHS: usize = 8;

pub struct LeftCopy<T: Lane> {
    /// `[tile, depth, row]`.
    elements: Vec<[T::Left; TILE_ROWS]>,
    rows: Vec<Row<T>>,
    /// The offset of each depth from the start of its row.
    offsets: Vec<isize>,
}

impl<T: Lane> LeftCopy<T> {
    pub fn with_room(rows: usize, depth: usize) -> Self {
        let offsets = (0..).step_by(TILE_ROWS).take(depth).collect();
        Self { elements: Vec::with_capacity(rows.div_ceil(TILE_ROWS) * depth), rows: Vec::with_capacity(rows), offsets }
    }

    /// Copies these depths of these rows, and gives the rows and the depths of the copy.
    ///
    /// # Safety
    /// Each row is readable at each depth, and there is room for them.
    pub unsafe fn fill(&mut self, rows: &[Row<T>], depths: &[isize]) -> (&[Row<T>], &[isize]) {
        let start = Elements(self.elements.as_mut_ptr());
        let copy_of = |tile: usize| start.skip(tile * depths.len());
        let is_dense =
            |rows: &[Row<T>]| rows.len() == TILE_ROWS && rows.windows(2).all(|pair| pair[0].a.skip(1).0 == pair[1].a.0);
        let dense: SmallVec<[bool; 64]> = rows.chunks(TILE_ROWS).map(is_dense).collect();
        for first in (0..depths.len()).step_by(DEPTHS) {
            for (tile, (rows, &is_dense)) in rows.chunks(TILE_ROWS).zip(&dense).enumerate() {
                for k in first..depths.len().min(first + DEPTHS) {
                    memory::prefetch(rows[0].a.offset(depths[(k + DEPTHS).min(depths.len() - 1)]).0.cast());
                    let to = copy_of(tile).skip(k);
                    // SAFETY: the caller's.
                    unsafe {
                        if is_dense {
                            to.set(0, rows[0].a.offset(depths[k]).cast().get(0));
                        } else {
                            for (position, row) in rows.iter().enumerate() {
                                to.cast().set(position, row.a.offset(depths[k]).get(0));
                            }
                        }
                    }
                }
            }
        }
        let copied = |(position, row): (usize, &Row<T>)| Row {
            a: copy_of(position / TILE_ROWS).cast().skip(position % TILE_ROWS),
            c: row.c,
        };
        self.rows.clear();
        self.rows.extend(rows.iter().enumerate().map(copied));
        (&self.rows, &self.offsets[..depths.len()])
    }
}
