//! A matrix of weights `(code - zero) scale` that stays 4 or 8 bits wide. Each block of a column has one zero and one scale.
//! A level from a table of 16 may stand for `code - zero`.
//!
//! It lies in strips of a vector's columns. A lane of a strip is a word, which holds the codes of several depths: the
//! even ones in its low half, and the odd ones in its high half.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use itertools::Itertools;
use pulp::{Arch, Simd, WithSimd};

use super::instructions::{LEVELS, look_up, to_floats};
use super::{Elements, VectorShape};
use crate::error::Result;
use crate::exec::layout::Layout;
use crate::exec::memory::{self, Block};
use crate::exec::threads;
use crate::tensor::{DType, Tensor};

/// Every block is a multiple of the most codes that a word holds.
pub const BLOCK_UNIT: usize = 8;

/// A zero is a whole number up to this, so that a code less its zero has 9 bits and a sign.
const MAX_ZERO: f32 = 255.0;

pub struct Coded {
    pub depth: usize,
    pub columns: usize,
    pub(super) bits: usize,
    pub(super) block: usize,
    /// `[strip, word, lane]`.
    words: Block,
    /// `[strip, block, lane]`.
    scales: Block,
    /// As the scales lie, unless there is a common one.
    zeros: Block,
    pub(super) common_zero: Option<i32>,
    pub levels: Option<[f32; LEVELS]>,
}

pub struct Strip<'a, S: Simd> {
    pub words: &'a [S::u32s],
    pub scales: &'a [S::f32s],
    pub zeros: &'a [S::i32s],
}

/// Where a word has the code of one of its depths.
#[inline(always)]
pub fn bit_of(depth: usize, bits: usize) -> u32 {
    (depth % 2 * 16 + depth / 2 * bits) as u32
}

/// A matrix as the graph computes it.
pub struct Parts {
    /// Bytes, with the layouts of the columns and the depths in them.
    pub codes: Tensor,
    pub layouts: [Layout; 2],
    /// `[columns, blocks]`.
    pub scales: Tensor,
    pub zeros: Tensor,
    /// What each code stands for, if it is not for itself.
    pub levels: Option<Tensor>,
}

impl Coded {
    /// `None` if a zero is no small integer, a scale is not finite, or a code has no level.
    pub fn new(
        Parts { codes, layouts, scales, zeros, levels }: &Parts,
        arch: Arch,
        threads: usize,
    ) -> Result<Option<Self>> {
        let [columns, depth] = layouts.each_ref().map(Layout::count);
        let lanes = VectorShape::of(arch).lanes(DType::F32);
        let zeros = zeros.as_slice::<f32>();
        // Flipping the top bit puts signed bytes into the order of unsigned ones.
        let flip = if codes.dtype() == DType::I8 { 128 } else { 0 };
        let codes = &codes.bytes()[..];
        let (least, most) = codes.iter().fold((u8::MAX, 0), |(a, b), code| (a.min(code ^ flip), b.max(code ^ flip)));
        if levels.as_ref().is_some_and(|levels| usize::from(most) >= levels.numel().min(LEVELS)) {
            return Ok(None);
        }
        let level =
            |levels: &Tensor, code: usize| levels.as_slice().get(usize::from(least) + code).copied().unwrap_or(0.0);
        let levels = levels.as_ref().map(|levels| std::array::from_fn(|code| level(levels, code)));
        let bits = if most - least < 16 { 4 } else { 8 };
        let shifted = |zero: f32| zero + (f32::from(flip) - f32::from(least));
        let suits = |&zero: &f32| zero as i32 as f32 == zero && shifted(zero).abs() <= MAX_ZERO;
        if !zeros.iter().all(suits) || !scales.is_finite() {
            return Ok(None);
        }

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
        let shifted = |zero: f32| shifted(zero) as i32;
        let common_zero = zeros.iter().all_equal().then(|| shifted(zeros[0]));
        let zeros = in_strips(if common_zero.is_some() { &[] } else { zeros }, blocks, lanes, shifted)?;
        let scales = in_strips(scales.as_slice(), blocks, lanes, |scale| scale)?;
        Ok(Some(Self { depth, columns, bits, block: depth / blocks, words, scales, zeros, common_zero, levels }))
    }

    #[inline(always)]
    pub(super) fn strip<S: Simd>(&self, strip: usize) -> Strip<'_, S> {
        #[inline(always)]
        fn part<T: Pod>(block: &Block, strip: usize, len: usize) -> &[T] {
            let all: &[T] = cast_slice(block.as_ref());
            if all.is_empty() { all } else { &all[strip * len..][..len] }
        }
        let blocks = self.depth / self.block;
        let words = part(&self.words, strip, self.depth * self.bits / u32::BITS as usize);
        Strip { words, scales: part(&self.scales, strip, blocks), zeros: part(&self.zeros, strip, blocks) }
    }

    #[inline(always)]
    fn zero<S: Simd>(&self, simd: S, strip: &Strip<S>, block: usize) -> S::i32s {
        match self.common_zero {
            Some(zero) => simd.splat_i32s(zero),
            None => strip.zeros[block],
        }
    }

    /// The weights of a strip at one depth.
    #[inline(always)]
    pub(super) fn weights<S: Simd>(&self, simd: S, strip: &Strip<S>, depth: usize) -> S::f32s {
        let (per_word, block) = (if self.bits == 4 { 8 } else { 4 }, depth / self.block);
        let shift = simd.splat_u32s(bit_of(depth & (per_word - 1), self.bits));
        let word = simd.wrapping_dyn_shr_u32s(strip.words[depth * self.bits / u32::BITS as usize], shift);
        let codes = simd.transmute_i32s_u32s(simd.and_u32s(word, simd.splat_u32s((1 << self.bits) - 1)));
        simd.mul_f32s(to_floats(simd, simd.sub_i32s(codes, self.zero(simd, strip, block))), strip.scales[block])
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
                let to = cast_slice_mut(to);
                match coded.bits {
                    _ if coded.levels.is_some() => coded.decode_in::<S, 4, true>(simd, strip, depths, to, pitch),
                    4 => coded.decode_in::<S, 4, false>(simd, strip, depths, to, pitch),
                    _ => coded.decode_in::<S, 8, false>(simd, strip, depths, to, pitch),
                }
            }
        }
        simd.vectorize(Decode(self, strip, depths, cast_slice_mut(to), pitch));
    }

    #[inline(always)]
    fn decode_in<S: Simd, const BITS: usize, const HAS_LEVELS: bool>(
        &self,
        simd: S,
        strip: usize,
        depths: Range<usize>,
        to: &mut [S::f32s],
        pitch: usize,
    ) {
        let strip = self.strip::<S>(strip);
        let Strip { words, scales, .. } = strip;
        let per_word = u32::BITS as usize / BITS;
        assert!((depths.len() - 1) * pitch < to.len(), "there is room for the weights");
        let mut to = Elements(to.as_mut_ptr());
        let levels = self.levels.unwrap_or_default();
        for (block, within) in super::pieces(depths, self.block) {
            let centring = Centring::<S, BITS>::new(simd, to_floats(simd, self.zero(simd, &strip, block)));
            let scale = scales[block];
            // The next panel's strip is as far on as this panel is wide.
            memory::prefetch(scales.as_ptr().wrapping_add(pitch * scales.len() + block).cast());
            for word in &words[(block * self.block + within.start) / per_word..][..within.len() / per_word] {
                memory::prefetch(std::ptr::from_ref(word).wrapping_add(pitch * words.len()).cast());
                let word = *word;
                for position in 0..per_word {
                    let shift = simd.splat_u32s(bit_of(position, BITS));
                    let level = match HAS_LEVELS {
                        true => look_up(simd, &levels, simd.wrapping_dyn_shr_u32s(word, shift)),
                        false => centring.code(simd, word, position),
                    };
                    // SAFETY: there is one of these for each depth.
                    unsafe { to.set(0, simd.mul_f32s(level, scale)) };
                    to = to.skip(pitch);
                }
            }
        }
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
    fn code(&self, simd: S, word: S::u32s, depth: usize) -> S::f32s {
        let place = depth / 2 % 2;
        let pair = simd.wrapping_dyn_shr_u32s(word, simd.splat_u32s(bit_of(depth - 2 * place, BITS)));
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
        *word = (0..PER_WORD).fold(0, |word, k| word | code(offsets[k]) << bit_of(k, u32::BITS as usize / PER_WORD));
    }
}

/// A function of a `[columns, blocks]` matrix, as `[strip, block, lane]`.
fn in_strips<T: Pod>(matrix: &[f32], blocks: usize, lanes: usize, f: impl Fn(f32) -> T) -> Result<Block> {
    let mut strips = Block::new(matrix.len().next_multiple_of(blocks * lanes) * size_of::<T>())?;
    let elements = cast_slice_mut(strips.as_mut());
    for (column, values) in matrix.chunks(blocks).enumerate() {
        let places = elements[column / lanes * blocks * lanes + column % lanes..].iter_mut().step_by(lanes);
        places.zip(values).for_each(|(place, &value)| *place = f(value));
    }
    Ok(strips)
}
