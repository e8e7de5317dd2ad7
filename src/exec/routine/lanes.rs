//! What one lane of a matrix product multiplies: two floats, or two pairs of small integers.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::Elements;
use crate::tensor::Element;

/// The type of a lane of a panel, with its arithmetic in each instruction set.
pub trait Lane: Pod {
    /// An element of the left operand.
    type Left: Pod;
    type Sum: Element + Pod;
    type Vector<S: Simd>: Pod;

    /// Whether sums round, so that a long one must go on in a wider type.
    const ROUNDS: bool;

    #[inline(always)]
    fn lanes<S: Simd>() -> usize {
        size_of::<Self::Vector<S>>() / size_of::<Self::Sum>()
    }

    /// What a lane takes of the left operand, in every lane.
    ///
    /// # Safety
    /// As many elements are readable as a lane has depths.
    unsafe fn splat<S: Simd>(simd: S, left: Elements<Self::Left>) -> Self::Vector<S>;

    /// # Safety
    /// A vector's lanes are readable.
    unsafe fn load<S: Simd>(simd: S, lanes: Elements<Self>) -> Self::Vector<S>;

    fn mul_add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>, sums: Self::Vector<S>) -> Self::Vector<S>;
    fn add_lanes<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn add(a: Self::Sum, b: Self::Sum) -> Self::Sum;
    fn total<S: Simd>(simd: S, lanes: Self::Vector<S>) -> Self::Sum;
}

macro_rules! float {
    ($T:ty, $Vector:ident, $splat:ident, $add:ident, $mul_add:ident, $total:ident) => {
        impl Lane for $T {
            type Left = Self;
            type Sum = Self;
            type Vector<S: Simd> = S::$Vector;

            const ROUNDS: bool = true;

            #[inline(always)]
            unsafe fn splat<S: Simd>(simd: S, left: Elements<Self>) -> Self::Vector<S> {
                // SAFETY: the caller's.
                simd.$splat(unsafe { left.get(0) })
            }

            #[inline(always)]
            unsafe fn load<S: Simd>(_: S, lanes: Elements<Self>) -> Self::Vector<S> {
                // SAFETY: the caller's.
                unsafe { lanes.cast().get(0) }
            }

            #[inline(always)]
            fn mul_add<S: Simd>(
                simd: S,
                a: Self::Vector<S>,
                b: Self::Vector<S>,
                sums: Self::Vector<S>,
            ) -> Self::Vector<S> {
                simd.$mul_add(a, b, sums)
            }

            #[inline(always)]
            fn add_lanes<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S> {
                simd.$add(a, b)
            }

            #[inline(always)]
            fn add(a: Self, b: Self) -> Self {
                a + b
            }

            #[inline(always)]
            fn total<S: Simd>(simd: S, lanes: Self::Vector<S>) -> Self {
                simd.$total(lanes)
            }
        }
    };
}

float!(f32, f32s, splat_f32s, add_f32s, mul_add_e_f32s, reduce_sum_f32s);
float!(f64, f64s, splat_f64s, add_f64s, mul_add_e_f64s, reduce_sum_f64s);

/// Bytes are multiplied as i16. An instruction that adds products of bytes in i16 would saturate.
impl<Byte: Pod + Into<i16>> Lane for [Byte; 2] {
    type Left = i16;
    type Sum = i32;
    type Vector<S: Simd> = S::i32s;

    const ROUNDS: bool = false;

    #[inline(always)]
    unsafe fn splat<S: Simd>(simd: S, left: Elements<i16>) -> S::i32s {
        // SAFETY: the caller's.
        simd.splat_i32s(unsafe { left.cast().get(0) })
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, lanes: Elements<Self>) -> S::i32s {
        let mut wide = [simd.splat_i32s(0)];
        for (position, half) in cast_slice_mut::<_, i16>(&mut wide).iter_mut().enumerate() {
            // SAFETY: the caller's.
            *half = unsafe { lanes.cast::<Byte>().get(position) }.into();
        }
        wide[0]
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, a: S::i32s, b: S::i32s, sums: S::i32s) -> S::i32s {
        simd.add_i32s(sums, pair_products(simd, a, b))
    }

    #[inline(always)]
    fn add_lanes<S: Simd>(simd: S, a: S::i32s, b: S::i32s) -> S::i32s {
        simd.add_i32s(a, b)
    }

    #[inline(always)]
    fn add(a: i32, b: i32) -> i32 {
        a.wrapping_add(b)
    }

    #[inline(always)]
    fn total<S: Simd>(_: S, lanes: S::i32s) -> i32 {
        cast_slice(&[lanes]).iter().copied().fold(0, i32::wrapping_add)
    }
}

/// In each lane, the sum of the products of its two i16.
#[inline(always)]
fn pair_products<S: Simd>(_: S, a: S::i32s, b: S::i32s) -> S::i32s {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm256_madd_epi16, _mm512_madd_epi16};
        // SAFETY: a token with vectors of 32 bytes proves AVX2, and one with vectors of 64 proves AVX-512BW.
        match size_of::<S::i32s>() {
            32 => return cast(unsafe { _mm256_madd_epi16(cast(a), cast(b)) }),
            64 => return cast(unsafe { _mm512_madd_epi16(cast(a), cast(b)) }),
            _ => {}
        }
    }
    let mut sums = [a];
    for (lane, &b) in cast_slice_mut::<_, i32>(&mut sums).iter_mut().zip(cast_slice::<_, i32>(&[b])) {
        let [a, b] = [*lane, b].map(|pair| cast::<_, [i16; 2]>(pair).map(i32::from));
        *lane = a[0] * b[0] + a[1] * b[1];
    }
    sums[0]
}
