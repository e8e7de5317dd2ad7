//! The arithmetic of the types that the executor computes in: f32, f64, i32 and i64.

use bytemuck::Pod;

use crate::tensor::Element;

/// An f32 total that is rounded more often than this in a row loses too much, and is split or kept in f64.
pub const MAX_ROUNDINGS: usize = 1024;

pub trait Number: Element + Pod + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The `max` primitive.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }

    /// The `min` primitive.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }
}

/// The operations of a row program that only floats have.
pub trait Float: Number {
    fn over(self, other: Self) -> Self;
    fn fma(self, factor: Self, addend: Self) -> Self;
    fn root(self) -> Self;
    fn round_down(self) -> Self;
    fn round_to_even(self) -> Self;
    fn scale(self, power: Self) -> Self;
    fn exponent(self) -> Self;
}

/// Defines methods that are always inlined, so that they take on their caller's instruction set.
macro_rules! inlined {
    ($(fn $name:ident($($arg:ident),*) $body:block)*) => {
        $(#[inline(always)] fn $name($($arg: Self),*) -> Self $body)*
    };
}

macro_rules! integer {
    ($($T:ty),*) => {$(
        impl Number for $T {
            inlined! {
                fn plus(self, other) { self.wrapping_add(other) }
                fn minus(self, other) { self.wrapping_sub(other) }
                fn times(self, other) { self.wrapping_mul(other) }
            }
        }
    )*};
}

integer!(i32, i64);

macro_rules! float {
    ($T:ty, $Bits:ty) => {
        impl Number for $T {
            inlined! {
                fn plus(self, other) { self + other }
                fn minus(self, other) { self - other }
                fn times(self, other) { self * other }
            }
        }

        impl Float for $T {
            inlined! {
                fn over(self, other) { self / other }
                fn fma(self, factor, addend) { self.mul_add(factor, addend) }
                fn root(self) { self.sqrt() }
                fn round_down(self) { self.floor() }
                fn round_to_even(self) { self.round_ties_even() }

                // Two factors reach the denormals, and only the second one rounds.
                fn scale(self, power) {
                    const SHIFT: u32 = <$T>::MANTISSA_DIGITS - 1;
                    // Adding this leaves the biased exponent in the low bits.
                    const BIAS: $T = (((1 as $Bits) << SHIFT) + (<$T>::MAX_EXP - 1) as $Bits) as $T;
                    let two_to = |n: $T| <$T>::from_bits((n + BIAS).to_bits() << SHIFT);
                    let half = (power * 0.5).floor();
                    self * two_to(half) * two_to(power - half)
                }

                fn exponent(self) {
                    const SHIFT: u32 = <$T>::MANTISSA_DIGITS - 1;
                    const UNIT: $T = ((1 as $Bits) << SHIFT) as $T;
                    let (normal, raised) = if self < <$T>::MIN_POSITIVE { (self * UNIT, SHIFT as $T) } else { (self, 0.0) };
                    let biased = <$T>::from_bits(UNIT.to_bits() | normal.to_bits() >> SHIFT) - UNIT;
                    biased - (<$T>::MAX_EXP - 1) as $T - raised
                }
            }
        }
    };
}

float!(f32, u32);
float!(f64, u64);
