//! The mean of any numbers.

use crate::ir::{Expr, select};
use crate::tensor::DType;

/// The mean over some axes, in the dtype of x. That of integers is exact, and rounded toward zero.
pub fn mean<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    if x.dtype().is_float() {
        return x.mean(axes);
    }
    let count = x.shape().pick(axes).numel();
    if x.dtype().size() < DType::I64.size() {
        return (x.cast(DType::I64).sum(axes) / count).cast_like(x);
    }
    // No type holds the sum, so the terms are divided first: the mean is `Σ (x / n) + Σ (x % n) / n`.
    let remainders = (x % count).sum(axes);
    let whole = (x / count).sum(axes) + remainders / count;
    if x.dtype().is_unsigned() {
        return whole;
    }
    // A fraction of the other sign puts the mean between `whole` and zero.
    let opposed = ((remainders % count).sign() * whole.sign()).lt(0);
    select(opposed, whole - whole.sign(), whole)
}
