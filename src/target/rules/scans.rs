//! Scans by doubling: step k combines each element with the one 2^k before it. A sum is then pairwise, and accurate.

use crate::ir::{Expr, Prim, Reduce, Scan, select};
use crate::shape::{Dim, Guard};
use crate::target::rule::Operation;
use crate::tensor::Scalar;

/// The steps for an axis of dynamic length, which limit it to 2^31.
const DYNAMIC_STEPS: u32 = 31;

/// For a runtime with no running sum.
pub fn sum<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    doubling(op, Scan::Sum, |y, step| y + step.earlier(y, 0))
}

/// For a runtime with no running product.
pub fn product<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    doubling(op, Scan::Prod, |y, step| y * step.earlier(y, 1))
}

/// For a runtime with no running maximum.
pub fn maximum<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    doubling(op, Scan::Max, |y, step| {
        let earlier = step.earlier(y, Reduce::Max.identity(y.dtype()));
        // The last of a tie takes the scan's gradient, where `max` would share it.
        if y.dtype().is_float() { select(y.lt(earlier) | earlier.is_nan(), earlier, y) } else { y.maximum(earlier) }
    })
}

/// For a runtime with no running log-sum-exp.
pub fn log_sum_exp<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let y = doubling(op, Scan::LogSumExp, |y, step| log_add_exp(y, step.earlier(y, f64::NEG_INFINITY)))?;
    // A sum of no weight has no slope.
    Some(select(y.eq(f64::NEG_INFINITY), f64::NEG_INFINITY, y))
}

/// For a runtime with no linear recurrence. Each step also multiplies the factors over the distance that it spans.
pub fn linear<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let mut factors = None;
    doubling(op, Scan::Linear, |y, step| {
        let factor = factors.unwrap_or_else(|| op.args[0].widened());
        factors = Some(factor * step.earlier(factor, 1));
        let finished = op.builder.iota(y.dim(step.axis)).lt(step.distance).broadcast_in(y.shape(), &[step.axis]);
        y + select(finished, 0, factor) * step.earlier(y, 0)
    })
}

/// One step of a scan.
#[derive(Clone, Copy)]
struct Doubling {
    axis: usize,
    distance: Dim,
}

impl Doubling {
    /// The element that lies the step's distance before each, or `identity` where there is none.
    fn earlier(self, x: Expr, identity: impl Into<Scalar>) -> Expr {
        let Self { axis, distance } = self;
        x.narrow(axis, 0, x.dim(axis) - distance).pad_axis(axis, distance, 0, identity.into())
    }
}

fn doubling<'g>(
    op: &Operation<'_, 'g>,
    kind: Scan,
    combine: impl FnMut(Expr<'g>, Doubling) -> Expr<'g>,
) -> Option<Expr<'g>> {
    let (&Prim::Scan { op: scan, axis }, &[.., x]) = (op.prim, op.args) else { return None };
    (scan == kind).then(|| {
        let length = x.dim(axis);
        let count = length.known().map_or(DYNAMIC_STEPS, |length| (length as u64).next_power_of_two().ilog2());
        op.limits.borrow_mut().push(Guard::AtMost(length, Dim::Known(1 << count)));
        let steps = (0..count).map(|step| Doubling { axis, distance: Dim::Known(1 << step).minimum(length) });
        steps.fold(x.widened(), combine).cast_like(x)
    })
}

/// `high + log1p(exp(low - high))`, which is smooth where the two are equal.
fn log_add_exp<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let high = select(a.lt(b), b, a);
    let low = select(a.lt(b), a, b);
    // Two equal infinities have no difference.
    let shift = select(low.abs().eq(f64::INFINITY), 0, high);
    high + (low - shift).exp().log1p()
}
