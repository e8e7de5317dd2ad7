//! The transcendental functions as branch-free polynomials, for f32 and f64 and for both back ends.
//!
//! Each is within 4 units in the last place, and right at NaN, the infinities and both zeros.

use std::f64::consts::{FRAC_PI_2, LN_2, LOG2_E, PI, SQRT_2};

use super::RowOp::{self, Add, And, Div, Fma, Mul, Or, Scale, Sub, Xor};
use super::tables::{self, Table};
use super::{Id, Kind, RowBuilder};
use crate::ir::Compare::{Eq, Le, Lt, Ne};

/// What differs between the two precisions.
struct Precision {
    /// Adding it rounds a small number to a whole one.
    rounder: f64,
    /// `log(2)` is the sum of these two.
    ln_2: [f64; 2],
    /// `exp` is 0 below the first, and infinite above the second.
    exp_range: [f64; 2],
    /// `tanh` and `erf` round to 1 from here on.
    tanh_end: f64,
    erf_end: f64,
}

const SINGLE: Precision = Precision {
    rounder: (3u64 << 22) as f64,
    ln_2: [LN_2 as f32 as f64, LN_2 - LN_2 as f32 as f64],
    exp_range: [-104.0, 89.0],
    tanh_end: 10.0,
    erf_end: 4.0,
};

const DOUBLE: Precision = Precision {
    rounder: (3u64 << 51) as f64,
    ln_2: [LN_2, 2.319_046_813_846_299_6e-17],
    exp_range: [-746.0, 710.0],
    tanh_end: 20.0,
    erf_end: 6.0,
};

impl RowBuilder {
    /// `2^n exp(r)`.
    pub(super) fn exp(&mut self, x: Id) -> Id {
        let [low, high] = self.precision(x).exp_range;
        let x = self.clamp(x, low, high);
        let (n, r) = self.octaves(x);
        let power = self.polynomial(r, &[1.0, 1.0], tables::EXP);
        self.op(Scale, &[power, n])
    }

    pub(super) fn expm1(&mut self, x: Id) -> Id {
        let held = self.clamp(x, -40.0, self.precision(x).exp_range[1]);
        let (n, small) = self.expm1_parts(held);
        // In halves, since 2^n can overflow where the result does not.
        let half = self.like(x, 0.5);
        let power = self.op(Scale, &[half, n]);
        let offset = self.op(Sub, &[power, half]);
        let result = self.op(Fma, &[power, small, offset]);
        let result = self.op(Add, &[result, result]);
        // Halving would cost a denormal its last bit, and zero its sign.
        self.choose(Eq, [small, held], x, result)
    }

    /// `t / (t + 2)` with `t = expm1(2 |x|)`.
    pub(super) fn tanh(&mut self, x: Id) -> Id {
        let size = self.magnitude_up_to(x, self.precision(x).tanh_end);
        let doubled = self.op(Add, &[size, size]);
        let (n, small) = self.expm1_parts(doubled);
        let one = self.like(x, 1.0);
        let power = self.op(Scale, &[one, n]);
        let offset = self.op(Sub, &[power, one]);
        let t = self.op(Fma, &[power, small, offset]);
        let below = self.with(Add, t, 2.0);
        let ratio = self.op(Div, &[t, below]);
        self.signed_as(ratio, x)
    }

    pub(super) fn erf(&mut self, x: Id) -> Id {
        let size = self.magnitude_up_to(x, self.precision(x).erf_end);
        let t = self.with(Sub, size, 1.0);
        let exponent = self.polynomial(t, &[], tables::ERF_FAR);
        let n = self.op(RowOp::Round, &[exponent]);
        let fraction = self.op(Sub, &[exponent, n]);
        let power = self.polynomial(fraction, &[1.0], tables::EXP2);
        let complement = self.op(Scale, &[power, n]);
        let one = self.like(x, 1.0);
        let far = self.op(Sub, &[one, complement]);
        let square = self.op(Mul, &[size, size]);
        let slope = self.polynomial(square, &[], tables::ERF_NEAR);
        let near = self.op(Fma, &[size, slope, size]);
        let border = self.like(x, 0.875);
        let result = self.choose(Lt, [border, size], far, near);
        self.signed_as(result, x)
    }

    pub(super) fn log(&mut self, x: Id) -> Id {
        let (n, mantissa) = self.mantissa(x);
        let f = self.with(Sub, mantissa, 1.0);
        self.log_of_parts(x, n, f)
    }

    /// The log of `u = 1 + x`, with the rounding error of that sum put back.
    pub(super) fn log1p(&mut self, x: Id) -> Id {
        let u = self.with(Add, x, 1.0);
        let kept = self.with(Sub, u, 1.0);
        let lost = self.op(Sub, &[x, kept]);
        let (n, mantissa) = self.mantissa(u);
        let down = self.with(Xor, n, -0.0);
        let lost = self.op(Scale, &[lost, down]);
        let f = self.with(Sub, mantissa, 1.0);
        let f = self.op(Add, &[f, lost]);
        let result = self.log_of_parts(u, n, f);
        let zero = self.like(x, 0.0);
        self.choose(Eq, [kept, zero], x, result)
    }

    /// `sin(x + pi phase)` of an f32. Whole turns are taken off exactly, however large `x` is.
    pub(super) fn sine(&mut self, x: Id, phase: f64) -> Id {
        let wide = self.convert(x, Kind::F64);
        let mut turns = self.like(wide, 0.0);
        for (place, piece) in tables::INVERSE_PI.iter().enumerate() {
            turns = self.add_multiple(wide, piece / 2.0, turns);
            // The later pieces add less than a turn.
            if place < 6 {
                let whole = self.op(RowOp::Round, &[turns]);
                turns = self.op(Sub, &[turns, whole]);
            }
        }
        // sin(pi (n + t)) = (-1)^n sin(pi t)
        let phase_shift = self.like(wide, phase);
        let halves = self.add_multiple(turns, 2.0, phase_shift);
        let n = self.op(RowOp::Round, &[halves]);
        let t = self.op(Sub, &[halves, n]);
        let [n, t] = [n, t].map(|value| self.convert(value, Kind::F32));
        let square = self.op(Mul, &[t, t]);
        let slope = self.polynomial(square, &[], tables::SIN);
        let sine = self.op(Mul, &[t, slope]);
        let sine = self.clamp(sine, -1.0, 1.0);
        let negated = self.with(Xor, sine, -0.0);
        let even = self.even_test(n);
        let result = self.choose(Eq, even, sine, negated);
        if phase != 0.0 {
            return result;
        }
        let size = self.abs(x);
        let tiny = self.like(x, 1e-4);
        self.choose(Lt, [size, tiny], x, result)
    }

    /// From the angle within the first eighth of a turn.
    pub(super) fn atan2(&mut self, y: Id, x: Id) -> Id {
        let [zero, one, quarter, half] = [0.0, 1.0, FRAC_PI_2, PI].map(|value| self.like(x, value));
        let sides = [x, y].map(|side| self.abs(side));
        let short = self.choose(Lt, sides, sides[0], sides[1]);
        let long = self.choose(Lt, sides, sides[1], sides[0]);
        let ratio = self.op(Div, &[short, long]);
        // Two zeros and two infinities have no ratio.
        let of_equals = self.choose(Eq, [long, zero], zero, one);
        let t = self.choose(Eq, sides, of_equals, ratio);
        let square = self.op(Mul, &[t, t]);
        let curve = self.polynomial(square, &[], tables::ATAN);
        let cube = self.op(Mul, &[square, t]);
        let angle = self.op(Fma, &[cube, curve, t]);
        let steep = self.op(Sub, &[quarter, angle]);
        let angle = self.choose(Lt, sides, steep, angle);
        let direction = self.signed_as(one, x);
        let backward = self.op(Sub, &[half, angle]);
        let angle = self.choose(Lt, [direction, zero], backward, angle);
        self.signed_as(angle, y)
    }

    /// `x^y` as C defines it. For f64 there are only the exponents that need no logarithm.
    pub(super) fn pow(&mut self, x: Id, y: Id) -> Option<Id> {
        let zero = self.like(x, 0.0);
        let one = self.like(x, 1.0);
        let square = self.op(Mul, &[x, x]);
        match self.literal(y) {
            Some(1.0) => return Some(x),
            Some(2.0) => return Some(square),
            Some(3.0) => return Some(self.op(Mul, &[square, x])),
            Some(-1.0) => return Some(self.op(Div, &[one, x])),
            Some(0.5) => {
                let [lowest, infinity] = [f64::NEG_INFINITY, f64::INFINITY].map(|value| self.like(x, value));
                let root = self.op(RowOp::Sqrt, &[x]);
                let root = self.abs(root);
                return Some(self.choose(Eq, [x, lowest], infinity, root));
            }
            _ if self.kind(x) == Kind::F64 => return None,
            _ => {}
        }
        let size = self.abs(x);
        let [base, exponent] = [size, y].map(|value| self.convert(value, Kind::F64));
        let log = self.log(base);
        let product = self.op(Mul, &[log, exponent]);
        let power = self.exp(product);
        let power = self.convert(power, Kind::F32);
        // A base of -1 to an infinite power is 1 too.
        let unit = self.choose(Eq, [y, y], one, y);
        let power = self.choose(Eq, [size, one], unit, power);

        let signed = self.signed_as(power, x);
        let even = self.even_test(y);
        let for_whole = self.choose(Eq, even, power, signed);
        let [nan, infinity] = [f64::NAN, f64::INFINITY].map(|value| self.like(x, value));
        let of_negative = self.choose(Eq, [size, infinity], power, nan);
        let for_fraction = self.choose(Lt, [x, zero], of_negative, power);
        let floor = self.op(RowOp::Floor, &[y]);
        let result = self.choose(Ne, [floor, y], for_fraction, for_whole);
        let result = self.choose(Eq, [x, one], one, result);
        Some(self.choose(Eq, [y, zero], one, result))
    }

    fn precision(&self, x: Id) -> &'static Precision {
        if self.kind(x) == Kind::F32 { &SINGLE } else { &DOUBLE }
    }

    /// Horner's rule, over the `leading` coefficients and then the table's.
    fn polynomial(&mut self, x: Id, leading: &[f64], table: Table) -> Id {
        let coefficients = [leading, table[usize::from(self.kind(x) == Kind::F64)]].concat();
        let mut sum = self.like(x, coefficients[coefficients.len() - 1]);
        for &coefficient in coefficients.iter().rev().skip(1) {
            let coefficient = self.like(x, coefficient);
            sum = self.op(Fma, &[sum, x, coefficient]);
        }
        sum
    }

    /// `a factor + b`.
    fn add_multiple(&mut self, a: Id, factor: f64, b: Id) -> Id {
        let factor = self.like(a, factor);
        self.op(Fma, &[a, factor, b])
    }

    /// `x = n log(2) + r`, with a whole `n` and the least `r`.
    fn octaves(&mut self, x: Id) -> (Id, Id) {
        let Precision { rounder, ln_2, .. } = *self.precision(x);
        let rounder = self.like(x, rounder);
        let shifted = self.add_multiple(x, LOG2_E, rounder);
        let n = self.op(Sub, &[shifted, rounder]);
        (n, ln_2.iter().fold(x, |rest, part| self.add_multiple(n, -part, rest)))
    }

    /// `exp(x) = 2^n (1 + small)`.
    fn expm1_parts(&mut self, x: Id) -> (Id, Id) {
        let (n, r) = self.octaves(x);
        let square = self.op(Mul, &[r, r]);
        let curve = self.polynomial(r, &[], tables::EXP);
        (n, self.op(Fma, &[square, curve, r]))
    }

    /// `x = 2^n mantissa`, with the mantissa within a factor of `sqrt(2)` from 1.
    fn mantissa(&mut self, x: Id) -> (Id, Id) {
        let [least, most] = match self.kind(x) {
            Kind::F32 => [-149.0, 128.0],
            _ => [-1074.0, 1024.0],
        };
        let raised = self.with(Mul, x, SQRT_2);
        let n = self.op(RowOp::Exponent, &[raised]);
        let n = self.clamp(n, least, most);
        let down = self.with(Xor, n, -0.0);
        (n, self.op(Scale, &[x, down]))
    }

    /// `log(x)` for `x = 2^n (1 + f)`. With `s = f / (2 + f)`, `log(1 + f) = f + s (s^2 P(s^2) - f)`.
    fn log_of_parts(&mut self, x: Id, n: Id, f: Id) -> Id {
        let below = self.with(Add, f, 2.0);
        let s = self.op(Div, &[f, below]);
        let square = self.op(Mul, &[s, s]);
        let curve = self.polynomial(square, &[], tables::LOG);
        let minus_f = self.with(Xor, f, -0.0);
        let bend = self.op(Fma, &[square, curve, minus_f]);
        let fraction = self.op(Fma, &[s, bend, f]);
        let log = self.add_multiple(n, LN_2, fraction);

        let [zero, infinity, lowest, nan] = [0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN].map(|v| self.like(x, v));
        let log = self.choose(Eq, [x, infinity], x, log);
        let log = self.choose(Le, [zero, x], log, nan);
        self.choose(Eq, [x, zero], lowest, log)
    }

    /// `min(|x|, end)`. NaN passes.
    fn magnitude_up_to(&mut self, x: Id, end: f64) -> Id {
        let size = self.abs(x);
        let end = self.like(x, end);
        self.op(RowOp::Lesser, &[end, size])
    }

    /// A magnitude with the sign of `x`.
    fn signed_as(&mut self, magnitude: Id, x: Id) -> Id {
        let sign = self.with(And, x, -0.0);
        self.op(Or, &[magnitude, sign])
    }

    /// Two values that are equal if the whole number `n` is even.
    fn even_test(&mut self, n: Id) -> [Id; 2] {
        let half = self.with(Mul, n, 0.5);
        [half, self.op(RowOp::Floor, &[half])]
    }
}
