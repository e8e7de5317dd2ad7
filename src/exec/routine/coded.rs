//! A matrix of weights `(code - zero) scale` that stays 4 or 8 bits wide. Each block of a column has one zero and one scale.
//!
//! It lies in strips of a vector's columns. A lane of a strip is a word, which holds the codes of several depths.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use itertools::{Itertools, izip};
use pulp::{Arch, Simd};

use super::multiply::vector_shape;
use crate::error::Result;
use crate::exec::layout::Layout;
use crate::exec::memory::Block;
use crate::exec::threads;
use crate::tensor::{DType, Tensor};

/// Every block is a multiple of the most codes that a word holds.
pub const BLOCK_UNIT: usize = 8;

/// With a code in its lowest bits, this float is itself plus that code. So is it plus any zero up to the limit.
const CARRIER: f32 = (1 << 23) as f32;
const MAX_ZERO: f32 = (1 << 16) as f32;

/// A row adds so many words' products before it scales them, at most.
const WORDS_PER_SUM: usize = 64;

pub struct Coded {
    pub depth: usize,
    pub columns: usize,
    bits: usize,
    block: usize,
    /// `[strip, word, lane]`.
    words: Block,
    /// `[strip, block, lane]`.
    scales: Block,
    /// `CARRIER + zero`, as the scales lie; or one vector, if all zeros are equal.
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
        if zeros.iter().any(|zero| zero.fract() != 0.0 || zero.abs() > MAX_ZERO) {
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
                let code = |offset: &isize| u32::from((codes[(start + offset) as usize] ^ flip) - least);
                for (word, offsets) in strip[lane..].iter_mut().step_by(lanes).zip(offsets.chunks(per_word)) {
                    *word = offsets.iter().rev().fold(0, |word, offset| word << bits | code(offset));
                }
            }
        });
        drop(strips);

        let blocks = scales.numel() / columns;
        let carried = |zero: f32| CARRIER + (zero + f32::from(flip) - f32::from(least));
        let zeros = match zeros.iter().all_equal() {
            true => in_strips(&vec![zeros[0]; lanes], 1, lanes, carried)?,
            false => in_strips(zeros, blocks, lanes, carried)?,
        };
        let scales = in_strips(scales.as_slice(), blocks, lanes, |scale| scale)?;
        Ok(Some(Self { depth, columns, bits, block: depth / blocks, words, scales, zeros }))
    }

    #[inline(always)]
    fn strip<S: Simd>(&self, strip: usize) -> Strip<'_, S> {
        fn part<T: Pod>(block: &Block, strip: usize, len: usize) -> &[T] {
            let all: &[T] = cast_slice(block.as_ref());
            if all.len() == 1 { all } else { &all[strip * len..][..len] }
        }
        let blocks = self.depth / self.block;
        let words = part(&self.words, strip, self.depth * self.bits / u32::BITS as usize);
        Strip { words, scales: part(&self.scales, strip, blocks), zeros: part(&self.zeros, strip, blocks) }
    }

    /// The weights of a strip at these depths, whose ends are multiples of [`BLOCK_UNIT`]. They go `pitch` vectors apart.
    #[inline(always)]
    pub(super) fn decode<S: Simd>(
        &self,
        simd: S,
        strip: usize,
        depths: Range<usize>,
        to: &mut [S::f32s],
        pitch: usize,
    ) {
        match self.bits {
            4 => self.decode_in::<S, 8>(simd, strip, depths, to, pitch),
            _ => self.decode_in::<S, 4>(simd, strip, depths, to, pitch),
        }
    }

    #[inline(always)]
    fn decode_in<S: Simd, const PER_WORD: usize>(
        &self,
        simd: S,
        strip: usize,
        depths: Range<usize>,
        to: &mut [S::f32s],
        pitch: usize,
    ) {
        let Strip { words, scales, zeros } = self.strip::<S>(strip);
        let bits = u32::BITS as usize / PER_WORD;
        let mut next = 0;
        for (block, within) in super::pieces(depths, self.block) {
            let zero = zeros[block.min(zeros.len() - 1)];
            let scale = scales[block];
            for &word in &words[(block * self.block + within.start) / PER_WORD..][..within.len() / PER_WORD] {
                for position in 0..PER_WORD {
                    to[next] = simd.mul_f32s(centred(simd, word, bits, position, zero), scale);
                    next += pitch;
                }
            }
        }
    }

    /// The products of one row with a strip. Each block is summed before it is scaled.
    #[inline(always)]
    pub(super) fn times<S: Simd>(&self, simd: S, row: &[f32], strip: usize) -> S::f32s {
        if self.bits == 4 { self.times_in::<S, 8>(simd, row, strip) } else { self.times_in::<S, 4>(simd, row, strip) }
    }

    #[inline(always)]
    fn times_in<S: Simd, const PER_WORD: usize>(&self, simd: S, row: &[f32], strip: usize) -> S::f32s {
        let Strip { words, scales, zeros } = self.strip::<S>(strip);
        let bits = u32::BITS as usize / PER_WORD;
        let run = self.block / PER_WORD;
        let mut total = simd.splat_f32s(0.0);
        for (block, (words, row)) in izip!(words.chunks(run), row.as_chunks::<PER_WORD>().0.chunks(run)).enumerate() {
            let zero = zeros[block.min(zeros.len() - 1)];
            for (words, row) in words.chunks(WORDS_PER_SUM).zip(row.chunks(WORDS_PER_SUM)) {
                let mut sums = [simd.splat_f32s(0.0); 4];
                for (&word, row) in words.iter().zip(row) {
                    for (position, &x) in row.iter().enumerate() {
                        let code = centred(simd, word, bits, position, zero);
                        sums[position % 4] = simd.mul_add_e_f32s(simd.splat_f32s(x), code, sums[position % 4]);
                    }
                }
                let sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
                total = simd.mul_add_e_f32s(sum, scales[block], total);
            }
        }
        total
    }
}

/// `code - zero` for the code at a position of each word.
#[inline(always)]
fn centred<S: Simd>(simd: S, word: S::u32s, bits: usize, position: usize, zero: S::f32s) -> S::f32s {
    let shifted = simd.wrapping_dyn_shr_u32s(word, simd.splat_u32s((position * bits) as u32));
    let code = simd.and_u32s(shifted, simd.splat_u32s((1 << bits) - 1));
    simd.sub_f32s(simd.transmute_f32s_u32s(simd.or_u32s(code, simd.splat_u32s(CARRIER.to_bits()))), zero)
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
