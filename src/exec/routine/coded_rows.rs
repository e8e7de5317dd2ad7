//! The product of a few rows with a coded matrix. Decoding it would cost far more than the products, so they are taken in
//! integers, which add exactly, and each span's sum is scaled.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use pulp::{Arch, Simd, WithSimd};
use smallvec::SmallVec;

use super::coded::{Strip, bit_of};
use super::fixed::{BASE, Conversion, FixedRow};
use super::instructions::{pair_products, to_floats};
use super::{BLOCK_UNIT, Coded, Context, Elements, Routine, VectorShape};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::exec::memory;
use crate::tensor::DType;

/// A digit times a code less its zero is under 2^24, so the sum of a span fits an i32.
const MAX_SPAN: usize = 128;
/// So many strips share each load of the digits.
const STRIPS: usize = 2;
/// The products that are worth another thread, and those that are worth converting the rows once more.
const SHORT_TASK: usize = 1 << 16;
const LONG_TASK: usize = 1 << 21;

pub struct CodedRows {
    /// The rows lie side by side from this offset on.
    pub left: (BufferId, isize),
    pub rows: usize,
    pub coded: Arc<Coded>,
    pub result: BufferId,
    pub arch: Arch,
}

impl Routine for CodedRows {
    fn reads(&self) -> Vec<View> {
        let (buffer, offset) = self.left;
        let layout = Layout::new(offset, [Run { size: self.rows * self.coded.depth, stride: 1 }]);
        vec![View { buffer, dtype: DType::F32, layout }]
    }

    fn writes(&self) -> View {
        View::dense(self.result, DType::F32, self.rows * self.coded.columns)
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        let Coded { depth, columns, block, levels, .. } = *self.coded;
        assert!(levels.is_none(), "levels are no integers");
        let spans = (BLOCK_UNIT..=MAX_SPAN).rev().step_by(BLOCK_UNIT);
        let span_len = spans.into_iter().find(|&len| block.is_multiple_of(len)).expect("a block is whole units");
        let factor = self.coded.common_zero.map_or(-1, |zero| -zero);
        let groups = columns.div_ceil(VectorShape::of(self.arch).lanes(DType::F32) * STRIPS);
        let worth = |products: usize| (self.rows * depth * columns / products).max(1);
        let tasks = worth(LONG_TASK).next_multiple_of(worth(SHORT_TASK).min(context.threads())).min(groups);
        // Each task converts the rows for itself, which is quicker than fetching them from another core.
        context.for_each_task(tasks, &|task, _| {
            // A copy is aligned, and cannot change while it is converted.
            let mut left = vec![0f32; self.rows * depth];
            let source = context.elements(self.left.0).offset(self.left.1);
            // SAFETY: these are the elements that it reads.
            unsafe { Elements(left.as_mut_ptr()).copy_from(source, left.len()) };
            let convert = |row| self.arch.dispatch(Conversion { row, span_len, factor });
            let rows: SmallVec<[FixedRow; 1]> = left.chunks(depth).map(convert).collect();
            let groups = groups * task / tasks..groups * (task + 1) / tasks;
            self.arch.dispatch(Products {
                coded: &self.coded,
                rows: &rows,
                groups,
                result: context.elements(self.result),
            });
        });
        Ok(())
    }
}

/// Only `run` makes one, so the result has these rows, and these groups of strips are this task's.
struct Products<'a> {
    coded: &'a Coded,
    rows: &'a [FixedRow],
    groups: Range<usize>,
    result: Elements<f32>,
}

impl WithSimd for Products<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { coded, rows, groups, result } = self;
        let last = (coded.columns - 1) / S::F32_LANES;
        for first in groups.map(|group| group * STRIPS) {
            let strips = [coded.strip::<S>(first), coded.strip::<S>(last.min(first + 1))];
            for (number, row) in rows.iter().enumerate() {
                let mut totals = match coded.bits {
                    4 => products::<S, 4>(simd, row, &strips),
                    _ => products::<S, 8>(simd, row, &strips),
                };
                for &(depth, x) in &row.strays {
                    for (total, strip) in totals.iter_mut().zip(&strips) {
                        *total = simd.mul_add_e_f32s(simd.splat_f32s(x), coded.weights(simd, strip, depth), *total);
                    }
                }
                let sums: &[f32] = cast_slice_mut(&mut totals);
                let column = first * S::F32_LANES;
                let to = result.skip(number * coded.columns + column);
                // SAFETY: these are columns of the task's strips.
                unsafe {
                    match coded.columns - column {
                        left if left < sums.len() => to.copy_from(Elements(sums.as_ptr().cast_mut()), left),
                        _ => to.cast().set(0, totals),
                    }
                }
            }
        }
    }
}

/// The products of a row's digits with some strips.
#[inline(always)]
fn products<S: Simd, const BITS: usize>(simd: S, row: &FixedRow, strips: &[Strip<S>; STRIPS]) -> [S::f32s; STRIPS] {
    let pairs_per_word = u32::BITS as usize / BITS / 2;
    let Strip { words, scales, zeros } = strips[0];
    let (span_words, block_spans) = (words.len() / row.spans.len(), row.spans.len() / scales.len());
    assert!(
        row.digits.iter().all(|digits| digits.len() == 2 * pairs_per_word * words.len()),
        "each code has its digits"
    );
    assert_eq!(block_spans * scales.len(), row.spans.len(), "each block has whole spans");
    let [mut highs, mut lows] = [0, 1].map(|digit| Elements(row.digits[digit].as_ptr().cast_mut()).cast::<i32>());
    let mask = simd.splat_u32s(((1 << BITS) - 1) * 0x1_0001);
    let mut totals = [simd.splat_f32s(0.0); STRIPS];
    let (mut word, mut block, mut spans_left) = (0, 0, block_spans);
    for span in &row.spans {
        // Σ digit (code - zero) = Σ digit code - zero Σ digit. The sums have a common zero in them already.
        let mut sums = [[simd.splat_i32s(span.sums[0]), simd.splat_i32s(span.sums[1])]; STRIPS];
        // SAFETY: all strips of a matrix have these words and blocks, and there are digits for each word.
        unsafe {
            if !zeros.is_empty() {
                for (sums, strip) in sums.iter_mut().zip(strips) {
                    let zero = *strip.zeros.get_unchecked(block);
                    *sums = [simd.mul_i32s(sums[0], zero), simd.mul_i32s(sums[1], zero)];
                }
            }
            // The next strips are fetched in order, at twice the pace of one.
            memory::prefetch(scales.as_ptr().wrapping_add(STRIPS * (scales.len() + block)).cast());
            for _ in 0..span_words {
                memory::prefetch(words.as_ptr().wrapping_add(STRIPS * (words.len() + word)).cast());
                for pair in 0..pairs_per_word {
                    let shift = simd.splat_u32s(bit_of(2 * pair, BITS));
                    let digits = [simd.splat_i32s(highs.get(pair)), simd.splat_i32s(lows.get(pair))];
                    for (sums, strip) in sums.iter_mut().zip(strips) {
                        let codes = simd.wrapping_dyn_shr_u32s(*strip.words.get_unchecked(word), shift);
                        let codes = simd.transmute_i32s_u32s(simd.and_u32s(codes, mask));
                        for (sum, digits) in sums.iter_mut().zip(digits) {
                            *sum = simd.add_i32s(*sum, pair_products(simd, codes, digits));
                        }
                    }
                }
                (highs, lows, word) = (highs.skip(pairs_per_word), lows.skip(pairs_per_word), word + 1);
            }
            for ((total, [high, low]), strip) in totals.iter_mut().zip(sums).zip(strips) {
                let units = simd.mul_add_e_f32s(to_floats(simd, high), simd.splat_f32s(BASE), to_floats(simd, low));
                let sum = simd.mul_f32s(units, simd.splat_f32s(span.unit));
                *total = simd.mul_add_e_f32s(sum, *strip.scales.get_unchecked(block), *total);
            }
        }
        spans_left -= 1;
        if spans_left == 0 {
            (block, spans_left) = (block + 1, block_spans);
        }
    }
    totals
}
