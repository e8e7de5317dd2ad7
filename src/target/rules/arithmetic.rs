//! Arithmetic from other arithmetic. Floats here are f32 or f64.

use super::series::{digits, exact_product};
use crate::ir::{Binary, Expr, Prim, Unary, select};
use crate::target::rule::Operation;
use crate::tensor::{DType, Scalar};

/// The largest whole exponent that is multiplied out.
const MAX_MULTIPLIED: f64 = 16.0;

fn floats<'g>(op: &Operation<'_, 'g>, binary: Binary) -> Option<(Expr<'g>, Expr<'g>)> {
    op.binary(binary).filter(|(a, _)| a.dtype().is_float())
}

/// -1, as an unsigned number has it too.
pub fn minus_one(dtype: DType) -> Scalar {
    if dtype.is_unsigned() { dtype.highest() } else { Scalar::Int(-1) }
}

/// The numbers in reverse order. The lowest integer has no negative, but it has a complement.
pub fn mirrored(x: Expr) -> Expr {
    if x.dtype().is_float() { -x } else { !x }
}

/// `-1 x`.
pub fn neg_by_mul<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Neg).map(|x| x * minus_one(x.dtype()))
}

/// `-0 - x`.
pub fn neg_by_sub<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Neg).map(|x| -0.0 - x)
}

/// Each of `add` and `sub` by the other.
pub fn by_negating<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.binary(Binary::Sub).map(|(a, b)| a + -b).or_else(|| op.binary(Binary::Add).map(|(a, b)| a - -b))
}

/// `a (1 / b)`, where both are first scaled so that the reciprocal is a normal number.
pub fn div_by_reciprocal<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (a, b) = floats(op, Binary::Div).filter(|(a, _)| a.splat() != Some(Scalar::Float(1.0)))?;
    let scale =
        select(b.abs().lt(2f64.powi(-100)), 2f64.powi(60), select(b.abs().gt(2f64.powi(100)), 0.25, b.full_like(1)));
    Some(a * (1.0 / (b * scale)) * scale)
}

/// `-x` below 0. The sum turns -0 into 0.
pub fn abs_by_select<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Abs).map(|x| select(x.lt(0), -x, if x.dtype().is_float() { x + 0 } else { x }))
}

/// `max(x, -x)`.
pub fn abs_by_max<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Abs).filter(|x| !x.dtype().is_unsigned())?;
    Some(if x.dtype().is_float() { x.maximum(-x) + 0 } else { x.maximum(-x) })
}

/// 1 above 0 and -1 below. Zeros and NaN stay.
pub fn sign<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Sign).map(|x| select(x.gt(0), 1, select(x.lt(0), minus_one(x.dtype()), x)))
}

/// The first operand, unless the second beats it or is NaN.
pub fn extreme_by_select<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Binary(extreme @ (Binary::Max | Binary::Min)), &[a, b]) = (op.prim, op.args) else { return None };
    let may_be_nan = |x: Expr| x.dtype().is_float() && x.splat().is_none_or(|value| value.to_f64().is_nan());
    let (a, b) = if may_be_nan(a) { (a, b) } else { (b, a) };
    let y = select(if extreme == Binary::Max { a.lt(b) } else { b.lt(a) }, b, a);
    Some(if may_be_nan(b) { select(b.eq(b), y, b) } else { y })
}

/// Each of `max` and `min` by the other.
pub fn extreme_by_opposite<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let by_min = op.binary(Binary::Max).map(|(a, b)| mirrored(a).minimum(mirrored(b)));
    by_min.or_else(|| op.binary(Binary::Min).map(|(a, b)| mirrored(a).maximum(mirrored(b)))).map(mirrored)
}

fn whole_below<'g>(x: Expr<'g>, near: Expr<'g>) -> Expr<'g> {
    select(x.lt(near), near - 1, near)
}

/// The nearest integer, less 1 where that lies above.
pub fn floor_by_round<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Floor).map(|x| whole_below(x, x.round()))
}

/// Through an integer. A float that is too large for that is whole already.
pub fn floor_by_cast<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Floor)?;
    let has_fraction = x.abs().lt(2f64.powi(digits(x)));
    let truncated = select(has_fraction, x, 0).cast(if x.dtype() == DType::F64 { DType::I64 } else { DType::I32 });
    Some(select(has_fraction, whole_below(x, truncated.cast_like(x)), x))
}

pub fn is_odd(whole: Expr) -> Expr {
    (whole * 0.5).floor().lt(whole * 0.5)
}

/// Up from above a half, and from a half above an odd number.
pub fn round<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Round)?;
    let below = x.floor();
    // Just above -0.5, `x - below` would round to a half.
    let middle = below + 0.5;
    let is_up = x.gt(below) & (x.gt(middle) | x.eq(middle) & is_odd(below));
    Some(select(is_up, below + 1, below))
}

/// Long division, with a float's worth of digits in each step. The remainder of a rounded quotient is exact.
pub fn remainder<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    const STEPS: usize = 5;
    let (a, b) = floats(op, Binary::Rem)?;
    let divisor = b.abs();
    let step = |rest: Expr<'g>, _| {
        let (product, lost) = exact_product((rest / divisor).floor(), divisor);
        rest - product - lost
    };
    let rest = (0..STEPS).fold(a.abs(), step);
    let rest = select(rest.lt(0), rest + divisor, rest);
    Some(select(a.abs().lt(divisor), a, select(a.lt(0), -rest, rest)))
}

/// For a runtime whose remainder has the divisor's sign. Of magnitudes, the two agree.
pub fn remainder_of_magnitudes<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (a, b) = floats(op, Binary::Rem)?;
    // Unlike `abs`, a product with the sign has a slope at 0.
    let sign = select(a.lt(0), -1, a.full_like(1));
    Some((a * sign) % b.abs() * sign)
}

/// A small whole power, by squaring.
pub fn whole_power<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (x, exponent) = floats(op, Binary::Pow)?;
    let exponent = exponent.splat().map(Scalar::to_f64).filter(|n| n.fract() == 0.0 && n.abs() <= MAX_MULTIPLIED)?;
    let count = exponent.abs() as u32;
    let squares = std::iter::successors(Some(if exponent < 0.0 { 1.0 / x } else { x }), |square| Some(square.square()));
    let factors = (0..u32::BITS - count.leading_zeros()).zip(squares).filter(|(bit, _)| count >> bit & 1 == 1);
    Some(factors.map(|(_, square)| square).reduce(|a, b| a * b).unwrap_or_else(|| x.full_like(1)))
}

/// `exp(y log |x|)`, with the signs and the special cases of C's `pow`.
pub fn power<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (x, y) = floats(op, Binary::Pow)?;
    let magnitude = select(x.abs().eq(1) | y.eq(0), 1, (y * x.abs().log()).exp());
    let is_whole = y.floor().eq(y);
    // The reciprocal shows the sign of a zero.
    let signed = select((x + 1.0 / x).lt(0) & is_whole & is_odd(y), -magnitude, magnitude);
    Some(select(x.lt(0) & x.gt(f64::NEG_INFINITY) & !is_whole, f64::NAN, signed))
}

/// `1 / rsqrt(x)`.
pub fn sqrt_by_rsqrt<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Sqrt).map(|x| 1.0 / x.rsqrt())
}

/// `x^0.5`, and one step of Newton's method. That also makes NaN of -inf, as `pow` does not.
pub fn sqrt_by_power<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Sqrt)?;
    let root = x.pow(0.5);
    Some(select(x.eq(0) | x.eq(f64::INFINITY), x, (root + x / root) * 0.5))
}
