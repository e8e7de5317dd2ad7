//! A matrix of weights `(code - zero) scale` that stays 4 or 8 bits wide. Each block of a column has one zero and one scale.
//!
//! It lies in strips of a vector's columns. A lane of a strip is a word, which holds the codes of several depths.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use itertools::Itertools;
use pulp::{Arch, Simd, WithSimd};

use super::Elements;
use super::multiply::vector_shape;
use crate::error::Result;
use crate::exec::layout::Layout;
use crate::exec::memory::{self, Block};
use crate::exec::threads;
use crate::tensor::{DType, Tensor};

/// Every block is a multiple of the most codes that a word holds.
pub const BLOCK_UNIT: usize = 8;

/// A power of two up to 2^23 plus a whole zero up to this limit is exact.
const MAX_ZERO: f32 = (1 << 16) as f32;

/// A row adds so many words' products before it scales them, at most.
const WORDS_PER_SUM: usize = 64;
/// How far ahead of its products a row fetches the codes.
const LEAD_BYTES: usize = 2 << 10;

pub struct Coded {
    pub depth: usize,
    pub columns: usize,
    bits: usize,
    block: usize,
    /// `[strip, word, lane]`.
    words: Block,
    /// `[strip, block, lane]`.
    scales: Block,
    /// As the scales lie; or one vector, if all are equal.
    zeros: Block,
}

struct Strip<'a, S: Simd> {
    words: &'a [S::u32s],
    scales: &'a [S::f32s],
    zeros: &'a [S::f32s],
}

/// A matrix as the graph computes it.
pub struct Parts {
    /// Bytes, with the layouts of the columns and the depths in them.
    pub codes: Tensor,
    pub layouts: [Layout; 2],
    /// `[columns, blocks]`.
    pub scales: Tensor,
    pub zeros: Tensor,
}

impl Coded {
    /// `None` if a zero is no small integer.
    pub fn new(Parts { codes, layouts, scales, zeros }: &Parts, arch: Arch, threads: usize) -> Result<Option<Self>> {
        let [columns, depth] = layouts.each_ref().map(Layout::count);
        let lanes = vector_shape(arch).0 / size_of::<f32>();
        let zeros = zeros.as_slice::<f32>();
        if zeros.iter().any(|zero| *zero as i32 as f32 != *zero || zero.abs() > MAX_ZERO) {
            return Ok(None);
        }
        // Flipping the top bit puts signed bytes into the order of unsigned ones.
        let flip = if codes.dtype() == DType::I8 { 128 } else { 0 };
        let codes = &codes.bytes()[..];
        let (least, most) = codes.iter().fold((u8::MAX, 0), |(a, b), code| (a.min(code ^ flip), b.max(code ^ flip)));
        let bits = if most - least < 16 { 4 } else { 8 };

        let per_word = u32::BITS as usize / bits;
        let strip_len = depth / per_word * lanes;
        let mut words = Block::new(columns.div_ceil(lanes) * strip_len * size_of::<u32>())?;
        let mut offsets = Vec::new();
        layouts[1].list_positions(&mut offsets);
        let strips = cast_slice_mut::<_, u32>(words.as_mut()).chunks_mut(strip_len).map(Mutex::new).collect_vec();
        threads::for_each(strips.len(), threads, &|number, _| {
            let mut strip = strips[number].lock().expect("each strip has one task");
            for (lane, column) in (number * lanes..columns).take(lanes).enumerate() {
                let start = layouts[0].at(column);
                let code = |offset: isize| u32::from((codes[(start + offset) as usize] ^ flip) - least);
                let words = strip[lane..].iter_mut().step_by(lanes);
                if bits == 4 { fill_words::<8>(words, &offsets, code) } else { fill_words::<4>(words, &offsets, code) }
            }
        });
        drop(strips);

        let blocks = scales.numel() / columns;
        let shifted = |zero: f32| zero + f32::from(flip) - f32::from(least);
        let zeros = match zeros.iter().all_equal() {
            true => in_strips(&vec![zeros[0]; lanes], 1, lanes, shifted)?,
            false => in_strips(zeros, blocks, lanes, shifted)?,
        };
        let scales = in_strips(scales.as_slice(), blocks, lanes, |scale| scale)?;
        Ok(Some(Self { depth, columns, bits, block: depth / blocks, words, scales, zeros }))
    }

    #[inline(always)]
    fn strip<S: Simd>(&self, strip: usize) -> Strip<'_, S> {
        #[inline(always)]
        fn part<T: Pod>(block: &Block, strip: usize, len: usize) -> &[T] {
            let all: &[T] = cast_slice(block.as_ref());
            if all.len() == 1 { all } else { &all[strip * len..][..len] }
        }
        let blocks = self.depth / self.block;
        let words = part(&self.words, strip, self.depth * self.bits / u32::BITS as usize);
        Strip { words, scales: part(&self.scales, strip, blocks), zeros: part(&self.zeros, strip, blocks) }
    }

    /// The weights of a strip at these depths, whose ends are multiples of [`BLOCK_UNIT`]. They go `pitch` vectors apart.
    pub(super) fn decode<S: Simd>(
        &self,
        simd: S,
        strip: usize,
        depths: Range<usize>,
        to: &mut [S::f32s],
        pitch: usize,
    ) {
        struct Decode<'a>(&'a Coded, usize, Range<usize>, &'a mut [f32], usize);

        impl WithSimd for Decode<'_> {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                let Self(coded, strip, depths, to, pitch) = self;
                match coded.bits {
                    4 => coded.decode_in::<S, 4>(simd, strip, depths, cast_slice_mut(to), pitch),
                    _ => coded.decode_in::<S, 8>(simd, strip, depths, cast_slice_mut(to), pitch),
                }
            }
        }
        simd.vectorize(Decode(self, strip, depths, cast_slice_mut(to), pitch));
    }

    #[inline(always)]
    fn decode_in<S: Simd, const BITS: usize>(
        &self,
        simd: S,
        strip: usize,
        depths: Range<usize>,
        to: &mut [S::f32s],
        pitch: usize,
    ) {
        let Strip { words, scales, zeros } = self.strip::<S>(strip);
        let per_word = u32::BITS as usize / BITS;
        assert!((depths.len() - 1) * pitch < to.len(), "there is room for the weights");
        let mut to = Elements(to.as_mut_ptr());
        for (block, within) in super::pieces(depths, self.block) {
            let centring = Centring::<S, BITS>::new(simd, zeros[block.min(zeros.len() - 1)]);
            let scale = scales[block];
            // The next panel's strip is as far on as this panel is wide.
            memory::prefetch(scales.as_ptr().wrapping_add(pitch * scales.len() + block).cast());
            for word in &words[(block * self.block + within.start) / per_word..][..within.len() / per_word] {
                memory::prefetch(std::ptr::from_ref(word).wrapping_add(pitch * words.len()).cast());
                for position in 0..per_word {
                    // SAFETY: there is one of these for each depth.
                    unsafe { to.set(0, simd.mul_f32s(centring.code(simd, *word, position), scale)) };
                    to = to.skip(pitch);
                }
            }
        }
    }

    /// Writes the products of one row with some strips. Each block is summed before it is scaled.
    ///
    /// # Safety
    /// The row has an element for each depth, and `to` has the columns of these strips, which are this task's.
    pub(super) unsafe fn times(&self, arch: Arch, row: Elements<f32>, strips: Range<usize>, to: Elements<f32>) {
        /// Only `times` makes one, so it carries that contract.
        struct Times<'a>(&'a Coded, Elements<f32>, Range<usize>, Elements<f32>);

        impl WithSimd for Times<'_> {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                let Self(coded, row, strips, to) = self;
                for strip in strips {
                    // SAFETY: that of `times`.
                    unsafe {
                        let sums = [match coded.bits {
                            4 => coded.times_in::<S, 4>(simd, row, strip),
                            _ => coded.times_in::<S, 8>(simd, row, strip),
                        }];
                        for (column, &sum) in (strip * S::F32_LANES..coded.columns).zip(cast_slice(&sums)) {
                            to.set(column, sum);
                        }
                    }
                }
            }
        }
        arch.dispatch(Times(self, row, strips, to));
    }

    /// # Safety
    /// The row has an element for each depth.
    #[inline(always)]
    unsafe fn times_in<S: Simd, const BITS: usize>(&self, simd: S, mut row: Elements<f32>, strip: usize) -> S::f32s {
        let Strip { mut words, scales, zeros } = self.strip::<S>(strip);
        let per_word = u32::BITS as usize / BITS;
        let mut total = simd.splat_f32s(0.0);
        for (block, &scale) in scales.iter().enumerate() {
            let centring = Centring::<S, BITS>::new(simd, zeros[block.min(zeros.len() - 1)]);
            let mut left = self.block / per_word;
            while left > 0 {
                let summed;
                (summed, words) = words.split_at(left.min(WORDS_PER_SUM));
                left -= summed.len();
                let mut sums = [simd.splat_f32s(0.0); 4];
                for word in summed {
                    memory::prefetch(std::ptr::from_ref(word).cast::<u8>().wrapping_add(LEAD_BYTES));
                    for k in 0..per_word {
                        let code = centring.code(simd, *word, k);
                        // SAFETY: the strip has a code for each depth and no more.
                        sums[k % 4] = simd.mul_add_e_f32s(simd.splat_f32s(unsafe { row.get(k) }), code, sums[k % 4]);
                    }
                    row = row.skip(per_word);
                }
                let sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
                total = simd.mul_add_e_f32s(sum, scale, total);
            }
        }
        total
    }
}

/// Gives `code - zero` in few operations. Codes go by pairs into the fraction of a float whose exponent has every bit set.
/// A mask then keeps one code, and the exponent that makes its lowest bit worth 1. That leaves the float `carrier + code`.
struct Centring<S: Simd, const BITS: usize> {
    /// For each code of a pair, `carrier + zero`.
    offsets: [S::f32s; 2],
}

impl<S: Simd, const BITS: usize> Centring<S, BITS> {
    const CARRIERS: [f32; 2] = [(1 << 23) as f32, (1 << (23 - BITS)) as f32];

    #[inline(always)]
    fn new(simd: S, zero: S::f32s) -> Self {
        let [low, high] = Self::CARRIERS;
        Self { offsets: [simd.add_f32s(zero, simd.splat_f32s(low)), simd.add_f32s(zero, simd.splat_f32s(high))] }
    }

    #[inline(always)]
    fn code(&self, simd: S, word: S::u32s, position: usize) -> S::f32s {
        let place = position % 2;
        let pair = simd.wrapping_dyn_shr_u32s(word, simd.splat_u32s(((position - place) * BITS) as u32));
        let pair = simd.or_u32s(pair, simd.splat_u32s(f32::INFINITY.to_bits()));
        let mask = Self::CARRIERS[place].to_bits() | ((1 << BITS) - 1) << (place * BITS);
        simd.sub_f32s(simd.transmute_f32s_u32s(simd.and_u32s(pair, simd.splat_u32s(mask))), self.offsets[place])
    }
}

fn fill_words<'a, const PER_WORD: usize>(
    words: impl Iterator<Item = &'a mut u32>,
    offsets: &[isize],
    code: impl Fn(isize) -> u32,
) {
    for (word, offsets) in words.zip(offsets.as_chunks::<PER_WORD>().0) {
        *word = (0..PER_WORD).fold(0, |word, k| word | code(offsets[k]) << (k * u32::BITS as usize / PER_WORD));
    }
}

/// A function of a `[columns, blocks]` matrix, as `[strip, block, lane]`.
fn in_strips(matrix: &[f32], blocks: usize, lanes: usize, f: impl Fn(f32) -> f32) -> Result<Block> {
    let mut strips = Block::new(matrix.len().next_multiple_of(blocks * lanes) * size_of::<f32>())?;
    let elements = cast_slice_mut(strips.as_mut());
    for (column, values) in matrix.chunks(blocks).enumerate() {
        let places = elements[column / lanes * blocks * lanes + column % lanes..].iter_mut().step_by(lanes);
        places.zip(values).for_each(|(place, &value)| *place = f(value));
    }
    Ok(strips)
}
