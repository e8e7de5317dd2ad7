//! The trigonometric and hyperbolic functions that are not primitives, and arithmetic that rounds another way.

use std::f64::consts::LN_2;

use crate::decomp::Fused;
use crate::error::Result;
use crate::fused::activation::map;
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::tensor::Tensor;
use crate::{composite, values};

/// Beyond this, `x² + 1` is `x²` in every float type.
const HUGE: f64 = 1e8;

macro_rules! functions {
    ($($(#[doc = $doc:literal])* $Op:ident $name:literal in $range:literal = $rule:expr, $kernel:path;)*) => {$(
        composite! { $(#[doc = $doc])* pub struct $Op: $name("x") {} }

        impl Composite for $Op {
            fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
                let x = args.float("x")?;
                let rule: fn(Expr) -> Expr = $rule;
                Ok(values![rule(x.widened()).cast_like(x)])
            }

            fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
                Some(Ok(vec![map(args[0].as_ref()?, $kernel)]))
            }

            fn samples(&self) -> &[&str] {
                &[concat!("f32[2, 3] in ", $range), concat!("f16[n] in ", $range)]
            }

            fn sources(&self) -> &[&str] {
                &[concat!("onnx:", stringify!($Op)), concat!("paddle:", $name)]
            }
        }
    )*};
}

functions! {
    /// The tangent.
    Tan "tan" in "-1..1" = |x| x.sin() / x.cos(), f64::tan;
    /// The inverse sine.
    Asin "asin" in "-0.9..0.9" = |x| x.atan2(other_leg(x)), f64::asin;
    /// The inverse cosine.
    Acos "acos" in "-0.9..0.9" = |x| other_leg(x).atan2(x), f64::acos;
    /// The inverse tangent.
    Atan "atan" in "-3..3" = |x| x.atan2(1.0), f64::atan;
    /// The hyperbolic sine.
    Sinh "sinh" in "-3..3" = |x| half_expm1(x) - half_expm1(-x), f64::sinh;
    /// The hyperbolic cosine.
    Cosh "cosh" in "-3..3" = |x| half_expm1(x) + half_expm1(-x) + 1.0, f64::cosh;
    /// The inverse hyperbolic sine.
    Asinh "asinh" in "-3..3" = asinh, libm::asinh;
    /// The inverse hyperbolic cosine.
    Acosh "acosh" in "1.1..4" = acosh, libm::acosh;
    /// The inverse hyperbolic tangent.
    Atanh "atanh" in "-0.9..0.9" = |x| 0.5 * (x.log1p() - (-x).log1p()), f64::atanh;
}

/// `sqrt(1 - x²)`, factored so that it keeps its digits near 1, and its slope at 1 is infinite and not `0 * inf`.
fn other_leg(x: Expr) -> Expr {
    (1.0 - x).sqrt() * (1.0 + x).sqrt()
}

/// `(exp(x) - 1) / 2`, through `exp(x / 2)` so that it overflows no sooner than its value does.
fn half_expm1(x: Expr) -> Expr {
    let half = (0.5 * x).expm1();
    half * (0.5 * half + 1.0)
}

/// `log(2x)` for a huge `x`, and `near(x)` otherwise. Each branch sees only values that it can differentiate.
fn log_when_huge(x: Expr, near: fn(Expr) -> Expr) -> Expr {
    let huge = x.gt(HUGE);
    select(huge, select(huge, x, 1.0).log() + LN_2, near(select(huge, 2.0, x)))
}

fn asinh(x: Expr) -> Expr {
    let negative = x.lt(0.0);
    let y = log_when_huge(select(negative, -x, x), |x| (x + x.square() / (1.0 + (1.0 + x.square()).sqrt())).log1p());
    select(negative, -y, y)
}

fn acosh(x: Expr) -> Expr {
    log_when_huge(x, |x| ((x - 1.0) + (x - 1.0).sqrt() * (x + 1.0).sqrt()).log1p())
}

pub fn ceil(x: Expr) -> Expr {
    -(-x).floor()
}

/// The remainder with the divisor's sign.
pub fn floor_mod<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let rest = a % b;
    if rest.dtype().is_unsigned() {
        return rest;
    }
    select(rest.ne(0) & (rest.lt(0) ^ b.lt(0)), rest + b, rest)
}

/// `base` to the power of an exponent of any dtype, in the dtype of `base`.
pub fn power<'g>(base: Expr<'g>, exponent: Expr<'g>) -> Expr<'g> {
    use crate::tensor::DType::{F32, F64, I64};
    let fits_f32 = exponent.dtype().size() < F32.size()
        || exponent.splat().is_some_and(|power| power.to_f64().abs() < f64::from(1 << f32::MANTISSA_DIGITS));
    let common = match (base.dtype(), exponent.dtype()) {
        (a, b) if a == b => a,
        // f32 would round a large odd exponent to an even one.
        (a, b) if a.is_float() && b.is_integer() && !fits_f32 => F64,
        (a, b) if a.is_float() => a.widened().max(b.widened()),
        (_, b) if b.is_float() => F64,
        _ => I64,
    };
    base.cast(common).pow(exponent.cast(common)).cast_like(base)
}
