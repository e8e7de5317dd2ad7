//! Integer and bool operations that a runtime lacks, traps on, or computes through floats.

use super::contraction::grouped;
use super::products::dot_by_sum;
use crate::ir::{Binary, Bitwise, Compare, Expr, Prim, Reduce, Scan, Type, Unary, select};
use crate::shape::{Guard, other_axes};
use crate::target::rule::Operation;
use crate::tensor::{DType, Scalar};

/// The operands of this binary primitive on integers.
fn operands<'g>(op: &Operation<'_, 'g>, binary: Binary) -> Option<(Expr<'g>, Expr<'g>)> {
    op.binary(binary).filter(|_| op.dtype().is_integer())
}

/// `a - (a / b) b`.
pub fn remainder<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (a, b) = operands(op, Binary::Rem)?;
    Some(a - a / b * b)
}

/// Never divides by 0 or -1, where a runtime may trap. For both, the quotient is `a b`.
pub fn quotient<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (a, b) = operands(op, Binary::Div)?;
    if b.splat().is_some_and(|b| !matches!(b, Scalar::Int(0 | -1))) {
        return None;
    }
    let traps = if b.dtype().is_unsigned() { b.eq(0) } else { b.eq(0) | b.eq(-1) };
    Some(select(traps, a * b, a / select(traps, 1, b)))
}

/// An exact power, by squaring: one step for each bit that the exponent may have.
pub fn power<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (base, exponent) = operands(op, Binary::Pow)?;
    let squares = std::iter::successors(Some(base), |square| Some(square.square()));
    if let Some(Scalar::Int(known @ 0..)) = exponent.splat() {
        let bits = (0..i128::BITS - known.leading_zeros()).map(|bit| known >> bit & 1 == 1);
        let factors = bits.zip(squares).filter_map(|(set, square)| set.then_some(square));
        return Some(factors.reduce(|a, b| a * b).unwrap_or_else(|| base.full_like(1)));
    }
    let bits = (0..8 * base.dtype().size()).map(|bit| (exponent & Scalar::Int(1 << bit)).ne(0));
    let product = bits.zip(squares).map(|(set, square)| select(set, square, 1)).reduce(|a, b| a * b)?;
    // Only 1 and -1 have a reciprocal, and for them the exponent's lowest bit has decided.
    Some(select(exponent.lt(0) & base.abs().ne(1), 0, product))
}

/// An unsigned number is its own magnitude.
pub fn unsigned_abs<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    (*op.prim == Prim::Unary(Unary::Abs) && op.dtype().is_unsigned()).then(|| op.args[0])
}

/// The sign of an unsigned number is whether it is not 0.
pub fn unsigned_sign<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Unary(Unary::Sign), &[x]) = (op.prim, op.args) else { return None };
    x.dtype().is_unsigned().then(|| x.cast(DType::Bool).cast_like(x))
}

/// For a runtime that shifts only unsigned numbers, and only by less than their width.
pub fn shift_in_u64<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    const WIDTH: i64 = u64::BITS as i64;
    let (&Prim::Bitwise(direction @ (Bitwise::Shl | Bitwise::Shr)), &[x, amount]) = (op.prim, op.args) else {
        return None;
    };
    let amount = amount.cast(DType::U64);
    let shifted = |x: Expr<'g>| {
        let by = |amount| op.on(&[x.cast(DType::U64), amount]);
        match amount.splat().is_some_and(|amount| i128::from(amount) < WIDTH.into()) {
            true => by(amount).cast_like(x),
            false => (by(amount & (WIDTH - 1)) * amount.lt(WIDTH).cast(DType::U64)).cast_like(x),
        }
    };
    if direction == Bitwise::Shl || x.dtype().is_unsigned() {
        return Some(shifted(x));
    }
    // A negative number is complemented before and after, so that ones move in.
    let sign = 0.0 - x.lt(0).cast_like(x);
    Some(shifted(x ^ sign) ^ sign)
}

/// Between integers of one width, a cast keeps the bits.
pub fn bitcast_as_cast<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Bitcast(to), &[x]) = (op.prim, op.args) else { return None };
    (x.dtype().is_integer() && to.is_integer()).then(|| x.cast(to))
}

/// For a runtime whose only `ne` is the test for NaN.
pub fn not_equal<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Compare(Compare::Ne), &[a, b]) = (op.prim, op.args) else { return None };
    let is_nan_test = a.value() == b.value() && a.dtype().is_float();
    (!is_nan_test).then(|| !a.eq(b))
}

/// For a runtime that cannot select bools.
pub fn select_by_logic<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Select, &[condition, then, otherwise]) = (op.prim, op.args) else { return None };
    (op.dtype() == DType::Bool).then(|| condition & then | !condition & otherwise)
}

/// A dot with ones is exact where a runtime's sum goes through f64.
pub fn sum_as_dot<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reduce { op: Reduce::Sum, axes }, &[x]) = (op.prim, op.args) else { return None };
    x.dtype().is_integer().then(|| {
        let rows = grouped(x, &[&other_axes(x.rank(), axes), axes]);
        let ones = op.builder.full(Type::new(x.dtype(), [rows.dim(1), 1.into()]), 1);
        rows.dot(ones, [&[], &[]], [&[1], &[0]]).reshape(op.ty.shape)
    })
}

/// For a runtime whose dots of integers go through floats. Those of 16-bit digits are exact in f64, unless they are
/// very long.
pub fn dot_in_digits<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    const BITS: i64 = 16;
    const EXACT_TERMS: i64 = 1 << (f64::MANTISSA_DIGITS as i64 - 2 * BITS);
    let (Prim::Dot(dot), &[a, b]) = (op.prim, op.args) else { return None };
    if !a.dtype().is_integer() {
        return None;
    }
    let is_short = Guard::AtMost(a.shape().pick(&dot.contract[0]).numel(), EXACT_TERMS.into());
    if is_short.holds() == Some(false) {
        return dot_by_sum(op);
    }
    op.limits.borrow_mut().push(is_short);
    let digit =
        |x: Expr<'g>, place: i64| ((x.cast(DType::I64) >> (place * BITS)) & ((1i64 << BITS) - 1)).cast(DType::F64);
    let product = |(i, j): (i64, i64)| op.on(&[digit(a, i), digit(b, j)]).cast(DType::I64) << ((i + j) * BITS);
    // The products at higher places wrap away.
    let places = op.ty.dtype.size().div_ceil(2) as i64;
    let pairs = (0..places).flat_map(|i| (0..places - i).map(move |j| (i, j)));
    Some(pairs.map(product).reduce(|sum, term| sum + term)?.cast(op.ty.dtype))
}

/// The last of the running products is exact where a runtime's product goes through f64.
pub fn product_as_scan<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Reduce { op: Reduce::Prod, axes }, &[x]) = (op.prim, op.args) else { return None };
    x.dtype().is_integer().then(|| {
        let rows = grouped(x, &[&other_axes(x.rank(), axes), axes]);
        // The leading 1 is the product of no factors.
        let running = rows.pad_axis(1, 1, 0, 1).scan(Scan::Prod, 1);
        running.gather(op.builder.sizes([rows.dim(1)]), 1, 0).reshape(op.ty.shape)
    })
}

/// For a runtime that holds u64 as i64: a fixed shift to the right, less the copies of the sign that move in.
pub fn shift_without_sign<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Bitwise(Bitwise::Shr), &[x, amount]) = (op.prim, op.args) else { return None };
    let Scalar::Int(amount @ 1..64) = amount.splat().filter(|_| x.dtype() == DType::U64)? else { return None };
    Some(((x.cast(DType::I64) >> Scalar::Int(amount)) & Scalar::from(u64::MAX >> amount)).cast_like(x))
}
