//! A copy of a block of a product's left operand, for one whose depths lie far apart, as in the gradient of a weight.
//!
//! Read in place, a tile would use a few bytes of each cache line, and often all those lines fall into a few of the cache's sets.

use smallvec::SmallVec;

use super::Elements;
use super::tile::TILE_ROWS;
use crate::exec::memory;

/// So many depths are copied at a time, so that the source is read in whole cache lines.
const DEPTHS: usize = 8;

/// `[tile, depth, row]`.
pub struct LeftCopy<T> {
    elements: Vec<[T; TILE_ROWS]>,
    /// The offset of each depth from the start of its row.
    pub offsets: Vec<isize>,
}

impl<T: Copy> LeftCopy<T> {
    pub fn with_room(rows: usize, depth: usize) -> Self {
        let offsets = (0..).step_by(TILE_ROWS).take(depth).collect();
        Self { elements: Vec::with_capacity(rows / TILE_ROWS * depth), offsets }
    }

    /// Copies these depths of these rows, and gives the start of each row's copy.
    ///
    /// # Safety
    /// Each row is readable at each depth. They are whole tiles, and there is room for them.
    #[inline(always)]
    pub unsafe fn fill(&mut self, rows: &[Elements<T>], depths: &[isize]) -> SmallVec<[Elements<T>; 256]> {
        let start = Elements(self.elements.as_mut_ptr());
        let copy_of = |tile: usize| start.skip(tile * depths.len());
        let tiles = rows.as_chunks::<TILE_ROWS>().0;
        let is_dense = |rows: &[Elements<T>; TILE_ROWS]| rows.windows(2).all(|pair| pair[0].skip(1).0 == pair[1].0);
        let dense: SmallVec<[bool; 64]> = tiles.iter().map(is_dense).collect();
        for first in (0..depths.len()).step_by(DEPTHS) {
            for (tile, (rows, &is_dense)) in tiles.iter().zip(&dense).enumerate() {
                for k in first..depths.len().min(first + DEPTHS) {
                    memory::prefetch(rows[0].offset(depths[(k + DEPTHS).min(depths.len() - 1)]).0.cast());
                    let to = copy_of(tile).skip(k);
                    // SAFETY: the caller's.
                    unsafe {
                        if is_dense {
                            to.set(0, rows[0].offset(depths[k]).cast().get(0));
                        } else {
                            (0..TILE_ROWS).for_each(|row| to.cast().set(row, rows[row].offset(depths[k]).get(0)));
                        }
                    }
                }
            }
        }
        (0..rows.len()).map(|row| copy_of(row / TILE_ROWS).cast().skip(row % TILE_ROWS)).collect()
    }
}
