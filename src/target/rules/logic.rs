//! Logic, comparisons and `select`, each from the others or from arithmetic.

use crate::ir::{Bitwise, Compare, Expr, Prim, Unary, concat, select};
use crate::target::rule::Operation;
use crate::tensor::DType;

fn negated<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    op.unary(Unary::Not).filter(|x| x.dtype() == DType::Bool)
}

fn of_bools<'g>(op: &Operation<'_, 'g>) -> Option<(Bitwise, Expr<'g>, Expr<'g>)> {
    let (&Prim::Bitwise(logic), &[a, b]) = (op.prim, op.args) else { return None };
    (a.dtype() == DType::Bool).then_some((logic, a, b))
}

fn compared<'g>(op: &Operation<'_, 'g>, compare: Compare) -> Option<(Expr<'g>, Expr<'g>)> {
    (*op.prim == Prim::Compare(compare)).then(|| (op.args[0], op.args[1]))
}

/// `x < 1`.
pub fn not_by_comparing<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    negated(op).map(|x| x.cast(DType::F32).lt(1))
}

/// `x xor true`.
pub fn not_by_xor<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    negated(op).map(|x| x ^ true)
}

/// A product, a sum or a difference is true unless it is 0.
pub fn by_numbers<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (logic, a, b) = of_bools(op)?;
    let [a, b] = [a, b].map(|x| x.cast(DType::F32));
    let number = match logic {
        Bitwise::And => a * b,
        Bitwise::Or => a + b,
        _ => a - b,
    };
    Some(number.cast(DType::Bool))
}

/// Each of `and` and `or` by the other, and `xor` by both.
pub fn by_de_morgan<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Bitwise(logic), &[a, b]) = (op.prim, op.args) else { return None };
    match logic {
        Bitwise::And => Some(!(!a | !b)),
        Bitwise::Or => Some(!(!a & !b)),
        Bitwise::Xor => Some((a | b) & !(a & b)),
        Bitwise::Shl | Bitwise::Shr => None,
    }
}

/// A bool as 1 or 0.
pub fn cast_by_select<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Cast(_), &[x]) = (op.prim, op.args) else { return None };
    (x.dtype() == DType::Bool).then(|| select(x, op.builder.full(op.ty, 1), 0))
}

/// A number is true unless it is 0.
pub fn cast_by_comparing<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Cast(DType::Bool), &[x]) = (op.prim, op.args) else { return None };
    Some(select(x.eq(0), x.full_like(0), 1).eq(1))
}

/// `not a == b`.
pub fn unequal<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    compared(op, Compare::Ne).map(|(a, b)| !a.eq(b))
}

/// `a < b or a == b`. With no NaN, that is `not b < a`.
pub fn at_most<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    compared(op, Compare::Le).map(|(a, b)| if a.dtype().is_float() { a.lt(b) | a.eq(b) } else { !b.lt(a) })
}

/// `a <= b and not b <= a`.
pub fn less<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    compared(op, Compare::Lt).map(|(a, b)| if a.dtype().is_float() { a.le(b) & !b.le(a) } else { !b.le(a) })
}

/// `a <= b and b <= a`.
pub fn equal_by_at_most<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    compared(op, Compare::Eq).map(|(a, b)| a.le(b) & b.le(a))
}

/// Neither is less, and neither is NaN.
pub fn equal_by_less<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (a, b) = compared(op, Compare::Eq)?;
    let is_number = |x: Expr<'g>| x.lt(1) | x.gt(0);
    Some(match a.dtype().is_float() {
        true if a.value() == b.value() => is_number(a),
        true => !(a.lt(b) | b.lt(a)) & is_number(a) & is_number(b),
        false => !(a.lt(b) | b.lt(a)),
    })
}

/// `b + (a - b) c`, which is exact since integers wrap.
pub fn select_of_integers<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Select, &[condition, a, b]) = (op.prim, op.args) else { return None };
    a.dtype().is_integer().then(|| b + (a - b) * condition.cast_like(a))
}

/// The condition picks one of the two, side by side. A product with it would turn an infinity into NaN.
pub fn select_by_gather<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (Prim::Select, &[condition, a, b]) = (op.prim, op.args) else { return None };
    let count = op.ty.shape.numel();
    let indices = op.builder.iota(count) + condition.flatten().cast(DType::I64) * count;
    Some(concat(&[b.flatten(), a.flatten()], 0).gather(indices, 0, 0).reshape(op.ty.shape))
}
