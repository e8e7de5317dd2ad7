//! Real functions by a reduction of the argument and a polynomial. Floats here are f32 or f64.

use std::f64::consts::{FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, PI, SQRT_2};

use super::arithmetic::is_odd;
use crate::ir::{Binary, Expr, Unary, select};
use crate::target::rule::Operation;
use crate::tensor::{DType, Scalar};

/// What f64 drops of pi and of `log 2`, and what it drops of the first of those.
const PI_REST: [f64; 2] = [1.2246467991473532e-16, -2.9947698097183397e-33];
const LN_2_REST: f64 = 2.3190468138462996e-17;

/// Abramowitz and Stegun's 7.1.26: `erfc(x) = t p(t) exp(-x^2)` to within 1.5e-7, where `t = 1 / (1 + ERFC_SLOPE x)`.
const ERFC_SLOPE: f64 = 0.3275911;
const ERFC_TERMS: [f64; 5] = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429];

/// The binary digits of a float.
pub fn digits(x: Expr) -> i32 {
    by_precision(x, 24, 53)
}

fn by_precision<T>(x: Expr, single: T, double: T) -> T {
    if x.dtype() == DType::F64 { double } else { single }
}

/// The rounded product, and what rounding dropped. By Dekker's method, so neither factor may be near overflow.
pub fn exact_product<'g>(a: Expr<'g>, b: Expr<'g>) -> (Expr<'g>, Expr<'g>) {
    let halves = |x: Expr<'g>| {
        let spread = x * (2f64.powi((digits(x) + 1) / 2) + 1.0);
        let high = spread - (spread - x);
        (high, x - high)
    };
    let [(a_high, a_low), (b_high, b_low)] = [a, b].map(halves);
    let product = a * b;
    (product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)
}

/// The sum of `coefficient(k) x^k` over the first `terms`, by Horner's method.
fn polynomial(x: Expr, terms: u32, coefficient: impl Fn(u32) -> f64) -> Expr {
    (0..terms - 1).rev().fold(x.full_like(coefficient(terms - 1)), |sum, k| sum * x + coefficient(k))
}

fn factorial(n: u32) -> f64 {
    (1..=n).map(f64::from).product()
}

fn alternating(k: u32) -> f64 {
    (-1f64).powi(k as i32)
}

/// Powers of two, from the largest, of which every exponent of a float is a sum.
fn exponent_steps(x: Expr) -> impl Iterator<Item = i32> {
    let largest: u32 = by_precision(x, 6, 9);
    [largest].into_iter().chain((0..=largest).rev()).map(|bit| 1 << bit)
}

/// `2^k exp(r)`, where `x = k log 2 + r`.
pub fn exp<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Exp)?;
    let bound = by_precision(x, 110.0, 750.0);
    let x = x.maximum(-bound).minimum(bound);
    let k = (x * LOG2_E + 0.5).floor();
    // The first part is short, so that its product is exact.
    let short = (LN_2 * 4096.0).round() / 4096.0;
    let r = x - k * short - k * (LN_2 - short + LN_2_REST);
    let near = polynomial(r, by_precision(x, 8, 14), |k| 1.0 / factorial(k));
    let scale = |(y, left): (Expr<'g>, Expr<'g>), step: i32| {
        let is_due = left.gt(f64::from(step) - 0.5);
        let factor = select(k.lt(0), 2f64.powi(-step), k.full_like(2f64.powi(step)));
        (select(is_due, y * factor, y), select(is_due, left - step, left))
    };
    Some(exponent_steps(x).fold((near, k.abs()), scale).0)
}

/// Taylor's series near 0, where `exp(x) - 1` loses its digits.
pub fn expm1<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Expm1)?;
    let near = x * polynomial(x, by_precision(x, 7, 13), |k| 1.0 / factorial(k + 1));
    Some(select(x.square().lt(0.125), near, x.exp() - 1))
}

/// `k log 2 + 2 atanh((m - 1) / (m + 1))`, where `x = 2^k m` and m is near 1.
pub fn log<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Log)?;
    let reduce = |(m, k): (Expr<'g>, Expr<'g>), step: i32| {
        let power = 2f64.powi(step);
        let by_size = |large: f64, small: f64, otherwise: f64| {
            select(m.gt(power / SQRT_2), large, select(m.lt(SQRT_2 / power), small, m.full_like(otherwise)))
        };
        (m * by_size(1.0 / power, power, 1.0), k + by_size(step.into(), (-step).into(), 0.0))
    };
    let (m, k) = exponent_steps(x).fold((x, x.full_like(0)), reduce);
    let t = (m - 1) / (m + 1);
    let y = k * LN_2 + t * polynomial(t.square(), by_precision(x, 5, 11), |k| 2.0 / f64::from(2 * k + 1));
    let outside = select(x.eq(0), f64::NEG_INFINITY, x.full_like(f64::NAN));
    Some(select(x.gt(0), select(x.lt(f64::INFINITY), y, x), outside))
}

/// `e / (e + 2)`, where `e = expm1(2 x)`.
pub fn tanh<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    const SATURATED: f64 = 20.0;
    let x = op.unary(Unary::Tanh)?;
    let e = (x.minimum(SATURATED) * 2).expm1();
    Some(e / (e + 2))
}

/// In f32, Taylor's series near 0 and a fit of `erfc` beyond.
pub fn erf<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Erf)?;
    if x.dtype() == DType::F64 {
        return Some(double_erf(x));
    }
    let square = x.square();
    let near = x * polynomial(square, 8, |k| FRAC_2_SQRT_PI * alternating(k) / (factorial(k) * f64::from(2 * k + 1)));
    let sign = select(x.lt(0), -1, x.full_like(1));
    let t = 1.0 / (x * sign * ERFC_SLOPE + 1);
    let far = polynomial(t, 5, |k| -ERFC_TERMS[k as usize]) * t * (-square).exp() + 1;
    Some(select(square.lt(0.5), near, far * sign))
}

/// `2 / sqrt(pi) exp(-x^2)` times the sum of `x (2 x^2)^k / (2 k + 1)!!`, whose terms do not cancel.
fn double_erf(x: Expr) -> Expr {
    const SATURATED: f64 = 6.0;
    const TERMS: u32 = 100;
    let square = x.square();
    let sum = polynomial(square, TERMS, |k| (1..=k).map(|j| 2.0 / f64::from(2 * j + 1)).product());
    select(square.lt(SATURATED * SATURATED), x * FRAC_2_SQRT_PI * (-square).exp() * sum, x.sign())
}

/// `sin(r)`, where `x = k pi + r`, and for the cosine k ends in a half. Where floats are too far apart for that, it is NaN.
pub fn sin_and_cos<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (x, shift) = op.unary(Unary::Sin).map(|x| (x, 0.0)).or_else(|| op.unary(Unary::Cos).map(|x| (x, 0.5)))?;
    let turns = (x * (1.0 / PI) + (0.5 + shift)).floor();
    let k = turns - shift;
    let rounded = |value: f64| Scalar::Float(value).cast(x.dtype()).to_f64();
    let high = rounded(PI);
    let middle = rounded(PI - high + PI_REST[0]);
    let low = PI - high - middle + PI_REST[0] + PI_REST[1];
    let [first, second] = [high, middle].map(|part| exact_product(k, k.full_like(part)));
    let r = x - first.0 - first.1 - second.0 - (second.1 + k * low);
    let y = r * polynomial(r.square(), by_precision(x, 8, 13), |k| alternating(k) / factorial(2 * k + 1));
    Some(select(x.abs().lt(2f64.powi(digits(x) - 1)), select(is_odd(turns), -y, y), f64::NAN))
}

/// `atan2(x, 1)`, by Taylor's series around 0, 1 or infinity.
pub fn atan<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (x, _) = op.binary(Binary::Atan2).filter(|(_, run)| run.splat() == Some(Scalar::Float(1.0)))?;
    let a = x.abs();
    let is_steep = a.gt(SQRT_2 + 1.0);
    let is_middle = a.gt(SQRT_2 - 1.0);
    let t = select(is_steep, -1.0 / a, select(is_middle, (a - 1) / (a + 1), a));
    let centre = select(is_steep, FRAC_PI_2, select(is_middle, FRAC_PI_4, a.full_like(0)));
    let y = centre + t * polynomial(t.square(), by_precision(x, 9, 20), |k| alternating(k) / f64::from(2 * k + 1));
    Some(select(x.lt(0), -y, y))
}
