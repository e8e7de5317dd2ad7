//! The bits of integers, by arithmetic.

use super::arithmetic::minus_one;
use crate::ir::{Bitwise, Expr, Prim, Unary, select};
use crate::target::rule::Operation;
use crate::tensor::Scalar;

fn width(x: Expr) -> u32 {
    8 * x.dtype().size() as u32
}

fn power_of_two(x: Expr, exponent: u32) -> Scalar {
    Scalar::Int(1 << exponent).cast(x.dtype())
}

/// `x / 2^count`, rounded down. The divisor stays clear of the sign bit.
fn shifted_down(x: Expr, count: u32) -> Expr {
    let step = count.min(width(x) - 2);
    let quotient = x / power_of_two(x, step);
    let y = if x.dtype().is_unsigned() {
        quotient
    } else {
        select(x.lt(quotient * power_of_two(x, step)), quotient - 1, quotient)
    };
    if step < count { shifted_down(y, count - step) } else { y }
}

/// `-1 - x`.
pub fn not<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let x = op.unary(Unary::Not).filter(|x| x.dtype().is_integer())?;
    Some(x.full_like(minus_one(x.dtype())) - x)
}

/// A mask of neighbouring bits takes the difference of two roundings.
pub fn low_bits<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Bitwise(Bitwise::And), &[a, b]) = (op.prim, op.args) else { return None };
    let (x, mask) = b.splat().map(|mask| (a, mask)).or_else(|| Some((b, a.splat()?)))?;
    let mask = u64::try_from(i128::from(mask)).ok().filter(|&mask| x.dtype().is_integer() && mask > 0)?;
    let [first, end] = [mask.trailing_zeros(), mask.ilog2() + 1];
    let without_bits_below = |bit| if bit == 0 { x } else { shifted_down(x, bit) * power_of_two(x, bit) };
    (mask.count_ones() == end - first).then(|| without_bits_below(first) - without_bits_below(end))
}

/// `and` as the sum of the products of the bits. `or` and `xor` are the sum less that, once or twice.
pub fn bit_by_bit<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Bitwise(logic), &[a, b]) = (op.prim, op.args) else { return None };
    match logic {
        _ if !a.dtype().is_integer() => None,
        Bitwise::And => {
            let products = bits(a).zip(bits(b)).zip(0..width(a));
            products.map(|((p, q), bit)| p * q * power_of_two(a, bit)).reduce(|sum, term| sum + term)
        }
        Bitwise::Or => Some(a + b - (a & b)),
        Bitwise::Xor => Some(a + b - (a & b) * 2),
        Bitwise::Shl | Bitwise::Shr => None,
    }
}

/// Each bit as 0 or 1, from the lowest.
fn bits(mut x: Expr) -> impl Iterator<Item = Expr> {
    std::iter::repeat_with(move || {
        let rest = shifted_down(x, 1);
        std::mem::replace(&mut x, rest) - rest * 2
    })
}

/// A product or a quotient: one for a fixed amount, else one for each bit of the amount.
pub fn shift<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Bitwise(direction @ (Bitwise::Shl | Bitwise::Shr)), &[x, amount]) = (op.prim, op.args) else {
        return None;
    };
    let by = |x: Expr<'g>, count| {
        if direction == Bitwise::Shl { x * power_of_two(x, count) } else { shifted_down(x, count) }
    };
    let all = width(x);
    if let Some(amount) = amount.splat() {
        return Some(by(x, u32::try_from(i128::from(amount)).map_or(all, |amount| amount.min(all))));
    }
    let shifted =
        (0..all.ilog2()).zip(bits(amount)).fold(x, |y, (bit, is_set)| select(is_set.eq(1), by(y, 1 << bit), y));
    Some(select(amount.lt(0) | amount.ge(i64::from(all)), by(x, all), shifted))
}
