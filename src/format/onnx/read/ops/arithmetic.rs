//! Elementwise ops and matrix products.

use super::{Node, Rules, one};
use crate::decomp::linalg::det::Det;
use crate::decomp::linalg::einsum::Einsum;
use crate::decomp::linalg::matmul::{Gemm, GroupedMatMul, matmul};
use crate::decomp::math::elementary::{Acos, Acosh, Asin, Asinh, Atan, Atanh, Cosh, Sinh, Tan, ceil, floor_mod, power};
use crate::error::{Result, bail, error};
use crate::ir::{Expr, Values, select};
use crate::tensor::DType;

pub const RULES: Rules = &[
    ("Abs", |n| one(n.x()?.abs())),
    ("Acos", |n| n.call(Acos {})),
    ("Acosh", |n| n.call(Acosh {})),
    ("Add", |n| one(n.x()? + n.input(1)?)),
    ("And", |n| one(n.x()? & n.input(1)?)),
    ("Asin", |n| n.call(Asin {})),
    ("Asinh", |n| n.call(Asinh {})),
    ("Atan", |n| n.call(Atan {})),
    ("Atanh", |n| n.call(Atanh {})),
    ("BitCast", bit_cast),
    ("BitShift", bit_shift),
    ("BitwiseAnd", |n| one(n.x()? & n.input(1)?)),
    ("BitwiseNot", |n| one(!n.x()?)),
    ("BitwiseOr", |n| one(n.x()? | n.input(1)?)),
    ("BitwiseXor", |n| one(n.x()? ^ n.input(1)?)),
    ("Cast", |n| cast(n, target(n)?)),
    ("CastLike", |n| cast(n, n.input(1)?.dtype())),
    ("Ceil", |n| one(ceil(n.x()?))),
    ("Cos", |n| one(n.x()?.cos())),
    ("Cosh", |n| n.call(Cosh {})),
    ("Det", |n| n.call(Det {})),
    ("Div", |n| one(n.x()? / n.input(1)?)),
    ("Einsum", |n| n.call(Einsum { equation: n.required("equation")? })),
    ("Equal", |n| one(n.x()?.eq(n.input(1)?))),
    ("Erf", |n| one(as_float(n.x()?).erf().cast_like(n.x()?))),
    ("Exp", |n| one(n.x()?.exp())),
    ("Expm1", |n| one(n.x()?.expm1())),
    ("Floor", |n| one(n.x()?.floor())),
    ("Gemm", gemm),
    ("Greater", |n| one(n.x()?.gt(n.input(1)?))),
    ("GreaterOrEqual", |n| one(n.x()?.ge(n.input(1)?))),
    ("GroupedMatMul", |n| n.call(GroupedMatMul { transpose: n.flag("transB", false)? })),
    ("IsInf", is_inf),
    ("IsNaN", |n| one(n.x()?.is_nan())),
    ("Less", |n| one(n.x()?.lt(n.input(1)?))),
    ("LessOrEqual", |n| one(n.x()?.le(n.input(1)?))),
    ("Log", |n| one(n.x()?.log())),
    ("Log1p", |n| one(n.x()?.log1p())),
    ("MatMul", |n| one(matmul(n.x()?, n.input(1)?)?)),
    ("Max", |n| one(n.all()?[1..].iter().fold(n.x()?, |a, &b| a.maximum(b)))),
    ("Mean", |n| one((wide_sum(n)? / n.all()?.len() as i64).cast_like(n.x()?))),
    ("Min", |n| one(n.all()?[1..].iter().fold(n.x()?, |a, &b| a.minimum(b)))),
    ("Mod", |n| one(if n.flag("fmod", false)? { n.x()? % n.input(1)? } else { floor_mod(n.x()?, n.input(1)?) })),
    ("Mul", |n| one(n.x()? * n.input(1)?)),
    ("Neg", |n| one(-n.x()?)),
    ("Not", |n| one(!n.x()?)),
    ("Or", |n| one(n.x()? | n.input(1)?)),
    ("Pow", |n| one(power(n.x()?, n.input(1)?))),
    ("Reciprocal", |n| one(1.0 / n.x()?)),
    ("Round", |n| one(n.x()?.round())),
    ("Sign", |n| one(n.x()?.sign())),
    ("Sin", |n| one(n.x()?.sin())),
    ("Sinh", |n| n.call(Sinh {})),
    ("Sqrt", |n| one(n.x()?.sqrt())),
    ("Sub", |n| one(n.x()? - n.input(1)?)),
    ("Sum", |n| one(wide_sum(n)?.cast_like(n.x()?))),
    ("Tan", |n| n.call(Tan {})),
    ("Tanh", |n| one(n.x()?.tanh())),
    ("Where", |n| one(select(n.x()?, n.input(1)?, n.input(2)?))),
    ("Xor", |n| one(n.x()? ^ n.input(1)?)),
];

/// Integers as f64, for the ops that allow them and are defined on reals.
pub fn as_float(x: Expr) -> Expr {
    if x.dtype().is_float() { x } else { x.cast(DType::F64) }
}

fn target(n: &Node) -> Result<DType> {
    n.dtype("to")?.ok_or_else(|| error!("it lacks the attribute to"))
}

fn cast<'g>(n: &Node<'_, '_, 'g>, dtype: DType) -> Result<Values<'g>> {
    // They apply to 8-bit floats alone.
    n.ignore(&["saturate", "round_mode"]);
    one(n.x()?.cast(dtype))
}

fn wide_sum<'g>(n: &Node<'_, '_, 'g>) -> Result<Expr<'g>> {
    Ok(n.all()?[1..].iter().fold(n.x()?.widened(), |sum, term| sum + term.widened()))
}

fn bit_cast<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let byte = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    let (x, to) = (n.x()?, target(n)?);
    one(x.cast(byte(x.dtype())).bitcast(byte(to)).cast(to))
}

fn bit_shift<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    match &n.required::<String>("direction")?[..] {
        "LEFT" => one(n.x()? << n.input(1)?),
        "RIGHT" => one(n.x()? >> n.input(1)?),
        other => bail!("the direction must be LEFT or RIGHT, but it is {other:?}"),
    }
}

fn is_inf<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    one(match (n.flag("detect_positive", true)?, n.flag("detect_negative", true)?) {
        (true, true) => x.abs().eq(f64::INFINITY),
        (true, false) => x.eq(f64::INFINITY),
        (false, true) => x.eq(f64::NEG_INFINITY),
        (false, false) => x.is_nan().full_like(false),
    })
}

fn gemm<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (transpose_a, transpose_b) = (n.flag("transA", false)?, n.flag("transB", false)?);
    n.call(Gemm { alpha: n.or("alpha", 1.0)?, beta: n.or("beta", 1.0)?, transpose_a, transpose_b })
}
