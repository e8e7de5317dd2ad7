//! The few weights that are kept out of quads, because two products that are added in an i16 might overflow it.

use std::ops::Range;

use super::Panels;
use super::lanes::Quads;
use super::tile::Row;

/// Two weights may add up to this much: 255 times it fits an i16.
const MAX_PAIR: u16 = 128;

/// One such weight takes longer than a whole row of a panel, so quads pay only with so many rows for each.
const ROWS_PER_WEIGHT: usize = 8;

/// In the order of the panels.
#[derive(Default)]
pub struct Excess(Vec<Weight>);

struct Weight {
    /// Counted through all the batches.
    panel: usize,
    row: usize,
    lane: u8,
    /// Which of its lane's depths it has.
    place: u8,
    value: i8,
}

impl Excess {
    /// Takes them out of packed quads, unless they are too many.
    pub fn take_from(packed: &mut [i8], panels: &Panels) -> Option<Self> {
        let overflows = |&[a, b]: &[i8; 2]| (i16::from(a) + i16::from(b)).unsigned_abs() > MAX_PAIR;
        let rows = packed.as_chunks_mut::<2>().0.chunks_mut(2 * panels.width);
        let most = rows.len() / ROWS_PER_WEIGHT;
        let mut weights = Vec::new();
        for (row, pairs) in rows.enumerate() {
            if !pairs.iter().fold(false, |any, pair| any | overflows(pair)) {
                continue;
            }
            for (position, pair) in (0u8..).zip(pairs).filter(|(_, pair)| overflows(pair)) {
                let (panel, row) = (row / panels.depth, row % panels.depth);
                let value = std::mem::take(&mut pair[0]);
                weights.push(Weight { panel, row, lane: position / 2, place: position % 2 * 2, value });
            }
            if weights.len() > most {
                return None;
            }
        }
        Some(Self(weights))
    }

    /// Adds the products of those in some panels and some of their rows, which the left operand has at `offsets`.
    ///
    /// # Safety
    /// Each of `rows` is readable at those offsets, and is this task's to write in the columns of those panels.
    pub(super) unsafe fn add_to(
        &self,
        rows: &[Row<Quads<false>>],
        form: &Panels,
        [panels, depths]: [Range<usize>; 2],
        offsets: &[isize],
    ) {
        let first = self.0.partition_point(|weight| weight.panel < panels.start);
        let within = self.0[first..].iter().take_while(|weight| weight.panel < panels.end);
        let count = form.count();
        for &Weight { panel, row, lane, place, value } in within.filter(|weight| depths.contains(&weight.row)) {
            let offset = offsets[row] + isize::from(place);
            let column = panel % count * form.width + usize::from(lane);
            for Row { a, c } in rows {
                // SAFETY: the caller's. Lanes past the last column hold zeros, which never overflow.
                unsafe {
                    let product = i32::from(a.offset(offset).get(0)) * i32::from(value);
                    c.set(column, c.get(column).wrapping_add(product));
                }
            }
        }
    }
}
