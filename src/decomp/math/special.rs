//! The complement and the inverse of `erf`, and the logarithm of the gamma function with its derivatives. All are computed in f64.

use std::f64::consts::{FRAC_2_SQRT_PI, PI};

use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::activation::map;
use crate::fused::special as kernel;
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

/// Up to here, `1 - erf(x)` keeps 13 digits.
const ERFC_TAIL: f64 = 2.0;
const ERFC_TERMS: i32 = 24;
const NEWTON_STEPS: usize = 3;

/// The recurrence of the gamma function moves its operand so far up, where the asymptotic series is exact.
const SHIFT: i32 = 12;
const MAX_ORDER: i64 = 8;
/// `B₂`, `B₄` and so on.
const BERNOULLI: [f64; 8] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0, -3617.0 / 510.0];

composite! {
    /// `1 - erf(x)`, accurate where that is small too.
    pub struct Erfc: "erfc"("x") {}

    /// The inverse of `erf`.
    pub struct ErfInv: "erf_inv"("x") {}

    /// `log |Γ(x)|`.
    pub struct LogGamma: "log_gamma"("x") {}

    /// Derivative number `order + 1` of `log Γ(x)`, for an order of 0 to 8. At a pole, an odd order gives inf. An even one
    /// gives -inf, but order 0 gives NaN below 0 and inf at -0.
    pub struct Polygamma: "polygamma"("x") { order: i64 = 0 }
}

macro_rules! functions {
    ($($Op:ident($op:pat) = $rule:expr, $kernel:expr, $samples:expr;)*) => {$(
        impl Composite for $Op {
            fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
                let $op = self;
                let x = args.float("x")?;
                Ok(values![$rule(x.cast(DType::F64))?.cast_like(x)])
            }

            fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
                let $op = self;
                Some(Ok(vec![map(args[0].as_ref()?, $kernel)]))
            }

            fn samples(&self) -> &[&str] {
                &$samples
            }
        }
    )*};
}

functions! {
    Erfc(_) = |x| Result::<_>::Ok(erfc(x)), libm::erfc, ["f32[2, 3] in -3..9", "f16[n]", "f64[n] in 1..5"];
    ErfInv(_) = |x| Result::<_>::Ok(erf_inv(x)), kernel::erf_inv, ["f32[2, 3] in -0.9..0.9", "f64[n] in 0.9..0.99"];
    LogGamma(_) = |x| Result::<_>::Ok(log_gamma(x)), libm::lgamma, ["f32[2, 3] in 2.5..30", "f64[n] in -2.9..-2.1"];
    Polygamma(op) = |x| polygamma(x, op.order), |x| kernel::polygamma(op.order as i32, x),
        ["f32[2, 3] in 2..30", "f64[n] in -1.9..-1.1; order=1", "f64[n] in -0.4..-0.1; order=4"];
}

/// In the tail, `exp(-x²) x / √π` over Laplace's continued fraction in `x²`.
fn erfc(x: Expr) -> Expr {
    let is_tail = x.gt(ERFC_TAIL);
    let far = select(is_tail, x.minimum(30.0), ERFC_TAIL);
    let square = far.square();
    let level = |rest, k: i32| {
        let k = f64::from(k);
        square + (2.0 * k - 1.5) - k * (k - 0.5) / rest
    };
    let fraction = (1..=ERFC_TERMS).rev().fold(square + f64::from(ERFC_TERMS), level);
    select(is_tail, (-square).exp() * far * (FRAC_2_SQRT_PI / 2.0) / fraction, 1.0 - x.erf())
}

/// Newton's method from Winitzki's estimate: on `erf` near 0, and on `log erfc` beyond, where that is nearly straight.
fn erf_inv(x: Expr) -> Expr {
    const A: f64 = 0.147;
    let size = select(x.lt(0.0), -x, x);
    let is_near = size.lt(0.5);
    let slope = |y| (-Expr::square(y)).exp() * FRAC_2_SQRT_PI;

    let near = select(is_near, x, 0.0);
    let start = near / FRAC_2_SQRT_PI * (1.0 + near.square() * (PI / 12.0));
    let inner = (0..NEWTON_STEPS).fold(start, |y, _| y - (y.erf() - near) / slope(y));

    let rest = select(is_near | size.eq(1.0), 0.5, 1.0 - size);
    let log = (rest * (2.0 - rest)).log();
    let middle = log / 2.0 + 2.0 / (PI * A);
    let start = ((middle.square() - log / A).sqrt() - middle).sqrt();
    let outer = (0..NEWTON_STEPS).fold(start, |y, _| y + (erfc(y) / rest).log() * erfc(y) / slope(y));
    select(is_near, inner, select(size.eq(1.0), f64::INFINITY, outer) * x.sign())
}

/// `π x`, less whole half turns, for the x that are reflected.
fn angle<'g>(x: Expr<'g>, is_reflected: Expr<'g>) -> Expr<'g> {
    select(is_reflected, x - x.round(), 0.5) * PI
}

/// Stirling's series, and below 0 the reflection `Γ(x) Γ(1 - x) = π / sin(π x)`.
fn log_gamma(x: Expr) -> Expr {
    let is_reflected = x.lt(0.0);
    let positive = select(is_reflected, 1.0 - x, x);
    let is_small = positive.lt(SHIFT);
    let small = select(is_small, positive, 1.0);
    let skipped = (1..SHIFT).fold(small, |product, k| product * (small + k)).log();
    let z = select(is_small, small + SHIFT, positive);
    let term = |sum, (k, b): (usize, &f64)| sum / z.square() + b / ((2 * k + 2) * (2 * k + 1)) as f64;
    let series = BERNOULLI.iter().enumerate().rev().fold(z.full_like(0.0), term) / z;
    let direct = (z - 0.5) * (z.log() - 1.0) + ((2.0 * PI).ln() - 1.0) / 2.0 + series - select(is_small, skipped, 0.0);
    let y = select(is_reflected, (PI / angle(x, is_reflected).sin().abs()).log() - direct, direct);
    select(x.abs().eq(f64::INFINITY), f64::INFINITY, y)
}

fn factorial(n: i64) -> f64 {
    (1..=n).map(|factor| factor as f64).product()
}

/// The same series and reflection, differentiated.
fn polygamma(x: Expr, order: i64) -> Result<Expr> {
    ensure!((0..=MAX_ORDER).contains(&order), "the order must be 0 to {MAX_ORDER}, but it is {order}");
    let is_reflected = x.lt(0.0);
    let positive = select(is_reflected, 1.0 - x, x);
    let z = positive + SHIFT;
    let inverse_power = |x, power: i64| Expr::pow(1.0 / x, power as f64);
    let term = |sum, (k, b): (usize, &f64)| {
        let even = 2 * k as i64 + 2;
        sum / z.square() + b * factorial(even + order - 1) / factorial(even)
    };
    let series = BERNOULLI.iter().enumerate().rev().fold(z.full_like(0.0), term) * inverse_power(z, order + 2);
    let skipped =
        (1..SHIFT).fold(inverse_power(positive, order + 1), |sum, k| sum + inverse_power(positive + k, order + 1));
    let leading = if order == 0 { -z.log() } else { inverse_power(z, order) * factorial(order - 1) };
    // `(-1)^(order + 1)` times the function.
    let size = leading + (skipped + inverse_power(z, order + 1) * 0.5) * factorial(order) + series;
    let is_odd = order % 2 == 1;

    // Each derivative of `cot` is a polynomial in it, since `cot' = -1 - cot²`.
    let mut polynomial = vec![0.0, 1.0];
    for _ in 0..order {
        let slope =
            |power: Option<usize>| power.and_then(|power| Some(polynomial.get(power)? * power as f64)).unwrap_or(0.0);
        polynomial =
            (0..=polynomial.len()).map(|power| -slope(Some(power + 1)) - slope(power.checked_sub(1))).collect();
    }
    let turn = angle(x, is_reflected);
    let cot = turn.cos() / turn.sin();
    let derivative = polynomial.iter().rev().fold(cot.full_like(0.0), |sum, &coefficient| sum * cot + coefficient);
    let reflected = -size - derivative * PI.powi(order as i32 + 1);
    let at_pole = if is_odd {
        f64::INFINITY
    } else if order == 0 {
        f64::NAN
    } else {
        f64::NEG_INFINITY
    };
    Ok(select(is_reflected, select(turn.eq(0.0), at_pole, reflected), if is_odd { size } else { -size }))
}
