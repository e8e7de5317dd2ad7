//! What one lane of a matrix product multiplies: two floats, or a few bytes of each operand.

use std::marker::PhantomData;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};

use super::{Elements, instructions};
use crate::exec::number::Number;

/// The type of a product's sums, with their arithmetic in each instruction set.
pub trait Sum: Number {
    type Vector<S: Simd>: Pod;

    fn splat<S: Simd>(simd: S, value: Self) -> Self::Vector<S>;
    fn add_lanes<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn total<S: Simd>(simd: S, lanes: Self::Vector<S>) -> Self;
}

pub type Vector<T, S> = <<T as Lane>::Sum as Sum>::Vector<S>;

/// The type of a lane of a panel. It meets as many bytes of the left operand as a sum has.
pub trait Lane: Copy {
    /// An element of the left operand.
    type Left: Pod;
    type Sum: Sum;

    /// Whether it is a float as it is, whose panels may have any form.
    const IS_PLAIN: bool = false;

    #[inline(always)]
    fn lanes<S: Simd>() -> usize {
        size_of::<Vector<Self, S>>() / size_of::<Self::Sum>()
    }

    /// Runs work on these lanes with the instructions that they need.
    ///
    /// # Safety
    /// The panels were made for this processor and this instruction set.
    #[inline(always)]
    unsafe fn vectorize<S: Simd>(simd: S, work: impl WithSimd<Output = ()>) {
        simd.vectorize(work);
    }

    /// One of the vectors of a panel's row.
    ///
    /// # Safety
    /// As for `vectorize`, and the row is readable.
    unsafe fn load<S: Simd>(simd: S, row: Elements<Self>, vector: usize) -> Vector<Self, S>;

    /// # Safety
    /// As for `vectorize`.
    unsafe fn mul_add<S: Simd>(
        simd: S,
        a: Vector<Self, S>,
        b: Vector<Self, S>,
        sums: Vector<Self, S>,
    ) -> Vector<Self, S>;
}

macro_rules! sum {
    ($T:ty, $Vector:ident, $splat:ident, $add:ident, |$simd:pat_param, $lanes:ident| $total:expr) => {
        impl Sum for $T {
            type Vector<S: Simd> = S::$Vector;

            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: Self) -> S::$Vector {
                simd.$splat(value)
            }

            #[inline(always)]
            fn add_lanes<S: Simd>(simd: S, a: S::$Vector, b: S::$Vector) -> S::$Vector {
                simd.$add(a, b)
            }

            #[inline(always)]
            fn total<S: Simd>($simd: S, $lanes: S::$Vector) -> Self {
                $total
            }
        }
    };
}

sum!(f32, f32s, splat_f32s, add_f32s, |simd, lanes| simd.reduce_sum_f32s(lanes));
sum!(f64, f64s, splat_f64s, add_f64s, |simd, lanes| simd.reduce_sum_f64s(lanes));
sum!(i32, i32s, splat_i32s, add_i32s, |_, lanes| cast_slice(&[lanes]).iter().copied().fold(0, i32::wrapping_add));

macro_rules! plain {
    ($T:ty, $Vector:ident, $mul_add:ident) => {
        impl Lane for $T {
            type Left = Self;
            type Sum = Self;

            const IS_PLAIN: bool = true;

            #[inline(always)]
            unsafe fn load<S: Simd>(_: S, row: Elements<Self>, vector: usize) -> S::$Vector {
                // SAFETY: the caller's.
                unsafe { row.cast().get(vector) }
            }

            #[inline(always)]
            unsafe fn mul_add<S: Simd>(simd: S, a: S::$Vector, b: S::$Vector, sums: S::$Vector) -> S::$Vector {
                simd.$mul_add(a, b, sums)
            }
        }
    };
}

plain!(f32, f32s, mul_add_e_f32s);
plain!(f64, f64s, mul_add_e_f64s);

/// An f32 that is stored as f16, or else as bf16.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Half<const IS_F16: bool>(u16);

impl<const IS_F16: bool> Lane for Half<IS_F16> {
    type Left = f32;
    type Sum = f32;

    #[inline(always)]
    unsafe fn vectorize<S: Simd>(simd: S, work: impl WithSimd<Output = ()>) {
        // SAFETY: the caller's.
        if const { IS_F16 } { unsafe { instructions::with_f16(simd, work) } } else { simd.vectorize(work) }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, row: Elements<Self>, vector: usize) -> S::f32s {
        if const { IS_F16 } {
            // SAFETY: the caller's.
            return unsafe { instructions::load_f16(simd, row.skip(vector * S::F32_LANES).0.cast()) };
        }
        // SAFETY: the caller's, and a row has an even number of vectors.
        let words = unsafe { row.cast().get(vector / 2) };
        simd.transmute_f32s_u32s(match vector % 2 {
            0 => simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16)),
            _ => simd.and_u32s(words, simd.splat_u32s(0xFFFF << 16)),
        })
    }

    #[inline(always)]
    unsafe fn mul_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sums: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(a, b, sums)
    }
}

/// So many depths of a column, which meet as many elements of the left operand in 32 bits. `Packing` describes each form.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bytes<Left, const DEPTHS: usize, const VNNI: bool>([i8; DEPTHS], PhantomData<Left>);

pub type Pairs = Bytes<i16, 2, false>;
pub type Quads<const VNNI: bool> = Bytes<u8, 4, VNNI>;

impl<Left: Pod, const DEPTHS: usize, const VNNI: bool> Lane for Bytes<Left, DEPTHS, VNNI> {
    type Left = Left;
    type Sum = i32;

    #[inline(always)]
    unsafe fn vectorize<S: Simd>(simd: S, work: impl WithSimd<Output = ()>) {
        // SAFETY: the caller's.
        if const { VNNI } { unsafe { instructions::with_vnni(simd, work) } } else { simd.vectorize(work) }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, row: Elements<Self>, vector: usize) -> S::i32s {
        let lanes = row.skip(vector * S::F32_LANES);
        if const { DEPTHS == 4 } {
            // SAFETY: the caller's.
            return unsafe { lanes.cast().get(0) };
        }
        let mut wide = [simd.splat_i32s(0)];
        for (position, half) in cast_slice_mut::<_, i16>(&mut wide).iter_mut().enumerate() {
            // SAFETY: the caller's.
            *half = unsafe { lanes.cast::<i8>().get(position) }.into();
        }
        wide[0]
    }

    #[inline(always)]
    unsafe fn mul_add<S: Simd>(simd: S, a: S::i32s, b: S::i32s, sums: S::i32s) -> S::i32s {
        if const { VNNI } {
            // SAFETY: the caller's.
            unsafe { instructions::add_quad_products(simd, sums, a, b) }
        } else if const { DEPTHS == 4 } {
            simd.add_i32s(sums, instructions::saturating_quad_products(simd, a, b))
        } else {
            simd.add_i32s(sums, instructions::pair_products(simd, a, b))
        }
    }
}
