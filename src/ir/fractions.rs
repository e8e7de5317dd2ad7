//! Float arithmetic on sizes, followed exactly: exporters write `floor(h * 0.5)` and `ceil(w / 7)` in floats.
//!
//! A followed float tensor is a list of sizes: its numerators, then its denominators, which are not negative.

use super::{Binary, Compare, Prim, Unary};
use crate::shape::{Dim, Shape, simplest_fraction};
use crate::tensor::{DType, Tensor};

/// A numerator and a denominator.
pub type Fraction = [Dim; 2];

pub fn pack(fractions: &[Fraction]) -> Shape {
    (0..2).flat_map(|part| fractions.iter().map(move |fraction| fraction[part])).collect()
}

/// The elements of a followed tensor of any dtype.
pub fn unpack(dtype: DType, sizes: Shape) -> Vec<Fraction> {
    if !dtype.is_float() {
        return sizes.iter().map(|&size| [size, Dim::ONE]).collect();
    }
    let (numerators, denominators) = sizes.split_at(sizes.len() / 2);
    numerators.iter().zip(denominators).map(|(&p, &q)| [p, q]).collect()
}

pub fn of_constant(tensor: &Tensor) -> Option<Shape> {
    let fraction = |value: f64| match value.fract() == 0.0 && value.abs() < 1e15 {
        true => Some([value as i64, 1]),
        false => simplest_fraction(value),
    };
    let fractions: Vec<_> =
        tensor.to_vec().into_iter().map(|value| Some(fraction(value)?.map(Dim::from))).collect::<Option<_>>()?;
    Some(pack(&fractions))
}

/// One element of an elementwise primitive whose result has this dtype. Half types round too coarsely to follow.
pub fn follow_element(prim: &Prim, operands: &[Fraction], dtype: DType) -> Option<Fraction> {
    let whole = |size: Dim| [size, Dim::ONE];
    let common = |[a, b]: Fraction, [c, d]: Fraction| if b == d { (a, c, b) } else { (a * d, c * b, b * d) };
    let [p, q] = match (prim, operands) {
        _ if dtype.is_half() => return None,
        (Prim::Cast(_), &[x]) if dtype.is_float() => x,
        (Prim::Cast(DType::I32 | DType::I64), &[[p, q]]) if q == 1 => whole(p),
        (Prim::Cast(DType::I32 | DType::I64), &[[p, q]]) => whole(p.maximum(0) / q - (-p).maximum(0) / q),
        (Prim::Unary(Unary::Neg), &[[p, q]]) => [-p, q],
        (Prim::Unary(Unary::Floor), &[[p, q]]) => whole(p / q),
        (Prim::Binary(Binary::Mul), &[[a, b], [c, d]]) => [a * c, b * d],
        (Prim::Binary(Binary::Div), &[[a, b], [c, d]]) if c != 0 && Dim::ZERO.surely_at_most(c) => [a * d, b * c],
        (Prim::Select, &[[condition, _], [a, b], [c, d]]) => [condition.choose(a, c), condition.choose(b, d)],
        (_, &[x, y]) => match (prim, common(x, y)) {
            (Prim::Binary(Binary::Add), (a, b, q)) => [a + b, q],
            (Prim::Binary(Binary::Sub), (a, b, q)) => [a - b, q],
            (Prim::Binary(Binary::Max), (a, b, q)) => [a.maximum(b), q],
            (Prim::Binary(Binary::Min), (a, b, q)) => [a.minimum(b), q],
            (Prim::Compare(Compare::Lt), (a, b, _)) => whole(a.less_than(b)),
            (Prim::Compare(Compare::Le), (a, b, _)) => whole(Dim::ONE - b.less_than(a)),
            _ => return None,
        },
        _ => return None,
    };
    Some(if q.known().is_some() && p % q == 0 { whole(p / q) } else { [p, q] })
}
