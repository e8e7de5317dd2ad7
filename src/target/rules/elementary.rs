//! Real functions in terms of simpler ones. Each is smooth where the function is, so the result differentiates.

use std::f64::consts::{FRAC_PI_2, PI};

use crate::ir::{Binary, Expr, Prim, Unary, select};
use crate::target::rule::Operation;
use crate::tensor::DType;

/// From this magnitude on, `exp(x) - 1` keeps its digits.
const FAR_FROM_ZERO: f64 = 0.5;

/// `1 / sqrt(x)`.
pub fn rsqrt<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Rsqrt).map(|x| 1.0 / x.sqrt())
}

/// For a runtime whose roots in f32 are estimates, and wrong at infinity and for denormals.
pub fn root_in_f64<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let is_root = matches!(op.prim, Prim::Unary(Unary::Sqrt | Unary::Rsqrt));
    (is_root && op.dtype() == DType::F32).then(|| op.computed_in(DType::F64))
}

/// `exp(x / 2)^2`, for a runtime that clamps x to where the result is a normal number, and so never gives 0.
pub fn exp_by_squaring<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Exp).map(|x| (x * 0.5).exp().square())
}

/// `tanh(x / 2) (exp(x) + 1)` near 0. Further out, the slope of that product cancels or is `0 * inf`.
pub fn expm1<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Expm1)?;
    let far = x.abs().gt(FAR_FROM_ZERO);
    let near = select(far, 0, x);
    Some(select(far, x.exp() - 1, (near * 0.5).tanh() * (x.exp() + 1)))
}

/// `log(u) + lost / u`, where `u` is `1 + x` and `lost` is what rounding it dropped.
pub fn log1p<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Log1p)?;
    let u = x + 1;
    let kept = u - 1;
    // Masked, or -1 would give 0 / 0 and an infinity `inf - inf`.
    let exact = kept.eq(x);
    Some(u.log() + select(exact, 0, x - kept) / select(exact, 1, u))
}

/// For a runtime with only `atan(y)`, which is `atan2(y, 1)`: the angle in the first octant, mirrored into place.
pub fn atan2<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Binary(Binary::Atan2), &[y, x]) = (op.prim, op.args) else { return None };
    if x.splat().is_some_and(|x| x.to_f64() == 1.0) {
        return None;
    }
    // The reciprocal shows the sign of a zero. Unlike `abs`, a product with the sign has a slope at 0.
    let is_negative = |v: Expr<'g>| (v + 1.0 / v).lt(0);
    let sign = |v: Expr<'g>| select(is_negative(v), -1, v.full_like(1));
    let rise = y * sign(y);
    let run = x * sign(x);

    let steep = run.lt(rise);
    // Two zeros or two infinities have no ratio, and their angle has no slope.
    let singular = rise.eq(run) & (rise + rise).eq(rise);
    let shorter = select(singular, rise.sign(), select(steep, run, rise));
    let longer = select(singular, 1, select(steep, rise, run));

    let in_octant = (shorter / longer).atan2(1);
    let in_quadrant = select(steep, FRAC_PI_2 - in_octant, in_octant);
    Some(select(is_negative(x), PI - in_quadrant, in_quadrant) * sign(y))
}
