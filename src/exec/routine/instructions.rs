//! The vector instructions of products that `pulp` has no portable name for.
//!
//! On x86-64, a token whose vectors have 32 bytes proves AVX2, and one whose vectors have 64 proves AVX-512BW.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};

/// Whether it is AVX2 or AVX-512, which have [`saturating_quad_products`].
pub const fn is_avx<S: Simd>() -> bool {
    cfg!(target_arch = "x86_64") && size_of::<S::i32s>() >= 32
}

/// Whether the processor has [`add_quad_products`] at this width.
pub fn has_vnni<S: Simd>() -> bool {
    match size_of::<S::i32s>() {
        #[cfg(target_arch = "x86_64")]
        32 => is_x86_feature_detected!("avxvnni"),
        #[cfg(target_arch = "x86_64")]
        64 => is_x86_feature_detected!("avx512vnni"),
        _ => false,
    }
}

/// Whether the processor has [`load_f16`] at this width.
pub fn has_f16<S: Simd>() -> bool {
    match size_of::<S::i32s>() {
        #[cfg(target_arch = "x86_64")]
        32 | 64 => is_x86_feature_detected!("f16c"),
        _ => false,
    }
}

/// Defines a function like `Simd::vectorize`, with these features for vectors of 32 bytes and those for vectors of 64.
macro_rules! with_features {
    ($(#[$doc:meta])* $name:ident, $narrow:literal, $wide:literal) => {
        $(#[$doc])*
        pub unsafe fn $name<S: Simd>(simd: S, work: impl WithSimd<Output = ()>) {
            #[cfg_attr(target_arch = "x86_64", target_feature(enable = $narrow))]
            unsafe fn narrow<S: Simd>(simd: S, work: impl WithSimd<Output = ()>) {
                work.with_simd(simd);
            }

            #[cfg_attr(target_arch = "x86_64", target_feature(enable = $wide))]
            unsafe fn wide<S: Simd>(simd: S, work: impl WithSimd<Output = ()>) {
                work.with_simd(simd);
            }
            // SAFETY: the caller's, and the token's.
            unsafe { if const { size_of::<S::i32s>() == 32 } { narrow(simd, work) } else { wide(simd, work) } }
        }
    };
}

with_features! {
    /// # Safety
    /// The processor [`has_vnni`] at this width.
    with_vnni, "avx2,avxvnni", "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
}

with_features! {
    /// # Safety
    /// The processor [`has_f16`] at this width.
    with_f16, "avx2,fma,f16c", "avx512f,avx512bw,avx512dq,avx512vl"
}

/// # Safety
/// The processor [`has_f16`] at this width, and a vector's lanes are readable.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub unsafe fn load_f16<S: Simd>(_: S, halves: *const u16) -> S::f32s {
    match size_of::<S::f32s>() {
        // SAFETY: the caller's.
        #[cfg(target_arch = "x86_64")]
        32 => cast(unsafe { _mm256_cvtph_ps(halves.cast::<__m128i>().read_unaligned()) }),
        #[cfg(target_arch = "x86_64")]
        64 => cast(unsafe { _mm512_cvtph_ps(halves.cast::<__m256i>().read_unaligned()) }),
        _ => unreachable!("this instruction set has no f16"),
    }
}

/// In each lane, the sum of the products of its two i16.
#[inline(always)]
pub fn pair_products<S: Simd>(_: S, a: S::i32s, b: S::i32s) -> S::i32s {
    match size_of::<S::i32s>() {
        // SAFETY: the token's.
        #[cfg(target_arch = "x86_64")]
        32 => cast(unsafe { _mm256_madd_epi16(cast(a), cast(b)) }),
        #[cfg(target_arch = "x86_64")]
        64 => cast(unsafe { _mm512_madd_epi16(cast(a), cast(b)) }),
        // SAFETY: every AArch64 processor has NEON.
        #[cfg(target_arch = "aarch64")]
        16 => unsafe {
            let (a, b) = (cast(a), cast(b));
            cast(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        },
        _ => {
            let mut sums = [a];
            for (lane, &b) in cast_slice_mut::<_, i32>(&mut sums).iter_mut().zip(cast_slice::<_, i32>(&[b])) {
                let [a, b] = [*lane, b].map(|pair| cast::<_, [i16; 2]>(pair).map(i32::from));
                *lane = a[0] * b[0] + a[1] * b[1];
            }
            sums[0]
        }
    }
}

/// In each lane, the sum of the products of its four u8 in `a` and i8 in `b`. Each half is first held within an i16.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn saturating_quad_products<S: Simd>(_: S, a: S::i32s, b: S::i32s) -> S::i32s {
    match size_of::<S::i32s>() {
        // SAFETY: the token's.
        #[cfg(target_arch = "x86_64")]
        32 => cast(unsafe { _mm256_madd_epi16(_mm256_maddubs_epi16(cast(a), cast(b)), _mm256_set1_epi16(1)) }),
        #[cfg(target_arch = "x86_64")]
        64 => cast(unsafe { _mm512_madd_epi16(_mm512_maddubs_epi16(cast(a), cast(b)), _mm512_set1_epi16(1)) }),
        _ => unreachable!("this instruction set has no quads"),
    }
}

/// Adds to each lane the products of its four u8 in `a` and i8 in `b`.
///
/// # Safety
/// The processor [`has_vnni`] at this width.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub unsafe fn add_quad_products<S: Simd>(_: S, sums: S::i32s, a: S::i32s, b: S::i32s) -> S::i32s {
    match size_of::<S::i32s>() {
        // SAFETY: the caller's.
        #[cfg(target_arch = "x86_64")]
        32 => cast(unsafe { _mm256_dpbusd_avx_epi32(cast(sums), cast(a), cast(b)) }),
        #[cfg(target_arch = "x86_64")]
        64 => cast(unsafe { _mm512_dpbusd_epi32(cast(sums), cast(a), cast(b)) }),
        _ => unreachable!("this instruction set has no VNNI"),
    }
}

pub const LEVELS: usize = 16;

/// For each lane, the element of a table that its low four bits pick.
#[inline(always)]
pub fn look_up<S: Simd>(simd: S, table: &[f32; LEVELS], picks: S::u32s) -> S::f32s {
    match size_of::<S::f32s>() {
        // SAFETY: the token's.
        #[cfg(target_arch = "x86_64")]
        32 => unsafe {
            let ([low, high], picks): ([__m256; 2], __m256i) = (cast(*table), cast(picks));
            let is_high = cast(_mm256_slli_epi32::<28>(picks));
            cast(_mm256_blendv_ps(_mm256_permutevar8x32_ps(low, picks), _mm256_permutevar8x32_ps(high, picks), is_high))
        },
        #[cfg(target_arch = "x86_64")]
        64 => cast(unsafe { _mm512_permutexvar_ps(cast(picks), cast(*table)) }),
        _ => {
            let mut found = [simd.splat_f32s(0.0)];
            for (found, &pick) in cast_slice_mut::<_, f32>(&mut found).iter_mut().zip(cast_slice::<_, u32>(&[picks])) {
                *found = table[pick as usize % LEVELS];
            }
            found[0]
        }
    }
}

#[inline(always)]
pub fn to_floats<S: Simd>(simd: S, integers: S::i32s) -> S::f32s {
    let mut floats = [simd.splat_f32s(0.0)];
    for (float, &integer) in cast_slice_mut::<_, f32>(&mut floats).iter_mut().zip(cast_slice::<_, i32>(&[integers])) {
        *float = integer as f32;
    }
    floats[0]
}
