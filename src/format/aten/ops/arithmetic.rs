//! Elementwise arithmetic. Operands are converted to the dtype of the result, with half types computed in f32.

use std::f64::consts::PI;

use super::super::value::Value;
use super::{Rule, Site, apply, call, one};
use crate::decomp::activation::{Clip, Heaviside, Logit};
use crate::decomp::math::arithmetic::{FloorDivide, Lerp, LogBase, NanExtremum, RoundDecimals, Trunc};
use crate::decomp::math::elementary::*;
use crate::decomp::math::special::{ErfInv, Erfc, LogGamma, Polygamma};
use crate::decomp::norm::LpNorm;
use crate::decomp::reduction::softmax::LogSumExp;
use crate::error::{Result, bail};
use crate::ir::{Composite, Expr, Values, select, stack};
use crate::tensor::DType::{self, BF16, Bool, F16, F32, F64, I16, I32, I64};

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "add" => |op| binary(op, |a, b| Ok(a + times(op, "alpha", b)?)),
        "sub" | "subtract" => |op| binary(op, |a, b| Ok(a - times(op, "alpha", b)?)),
        "rsub" => |op| binary(op, |a, b| Ok(b - times(op, "alpha", a)?)),
        "mul" | "multiply" => |op| binary(op, |a, b| Ok(a * b)),
        "div" | "divide" | "true_divide" => |op| binary(op, |a, b| divide(a, b, op.optional("rounding_mode")?)),
        "floor_divide" => |op| binary(op, |a, b| divide(a, b, Some("floor"))),
        "remainder" => |op| binary(op, |a, b| Ok(floor_mod(a, b))),
        "fmod" => |op| binary(op, |a, b| Ok(a % b)),
        "pow" | "float_power" => |op| binary(op, |a, b| Ok(raised(a, b))),
        "atan2" | "arctan2" => |op| binary(op, |a, b| Ok(a.atan2(b))),
        "maximum" => |op| binary(op, |a, b| Ok(a.maximum(b))),
        "minimum" => |op| binary(op, |a, b| Ok(a.minimum(b))),
        "fmax" | "fmin" => |op| paired(op, NanExtremum { largest: op.name == "fmax" }),
        "heaviside" => |op| paired(op, Heaviside {}),
        "hypot" => |op| binary(op, |a, b| call(LpNorm::default(), paired_up(a, b)?, &[])),
        "logaddexp" => |op| binary(op, |a, b| call(LogSumExp::default(), paired_up(a, b)?, &[])),
        "copysign" => |op| binary(op, |a, b| Ok(select(sign_bit(a) ^ sign_bit(b), -a, a))),
        "addcmul" => |op| binary(op, |x, a| Ok(x + times(op, "value", a)? * op.operand(2, x.dtype())?)),
        "addcdiv" => |op| binary(op, |x, a| Ok(x + times(op, "value", a)? / op.operand(2, x.dtype())?)),
        "lerp" => |op| binary(op, |a, b| call(Lerp {}, a, &[Some(b), Some(op.operand(2, a.dtype())?)])),
        "clamp" | "clip" | "clamp_min" | "clamp_max" => |op| unary(op, |x| clamp(op, x)),

        "neg" | "negative" => |op| unary(op, |x| Ok(-x)),
        "abs" | "absolute" => |op| unary(op, |x| Ok(x.abs())),
        "sign" | "sgn" => |op| unary(op, |x| Ok(select(x.is_nan(), 0, x.sign()))),
        "angle" => |op| unary(op, |x| Ok(select(x.is_nan(), x.sign(), x.lt(0).cast_like(x) * PI))),
        "square" => |op| unary(op, |x| Ok(x.square())),
        "reciprocal" => |op| unary(op, |x| Ok(1.0 / x)),
        "sqrt" => |op| unary(op, |x| Ok(x.sqrt())),
        "rsqrt" => |op| unary(op, |x| Ok(x.rsqrt())),
        "exp" => |op| unary(op, |x| Ok(x.exp())),
        "exp2" => |op| unary(op, |x| Ok(x.full_like(2).pow(x))),
        "expm1" => |op| unary(op, |x| Ok(x.expm1())),
        "log" => |op| unary(op, |x| Ok(x.log())),
        "log1p" => |op| unary(op, |x| Ok(x.log1p())),
        "log2" => |op| apply(op, LogBase { base: 2.0 }),
        "log10" => |op| apply(op, LogBase { base: 10.0 }),
        "sin" => |op| unary(op, |x| Ok(x.sin())),
        "cos" => |op| unary(op, |x| Ok(x.cos())),
        "tanh" => |op| unary(op, |x| Ok(x.tanh())),
        "erf" => |op| unary(op, |x| Ok(x.erf())),
        "tan" => |op| apply(op, Tan {}),
        "asin" => |op| apply(op, Asin {}),
        "acos" => |op| apply(op, Acos {}),
        "atan" => |op| apply(op, Atan {}),
        "sinh" => |op| apply(op, Sinh {}),
        "cosh" => |op| apply(op, Cosh {}),
        "asinh" => |op| apply(op, Asinh {}),
        "acosh" => |op| apply(op, Acosh {}),
        "atanh" => |op| apply(op, Atanh {}),
        "erfc" => |op| apply(op, Erfc {}),
        "erfinv" => |op| apply(op, ErfInv {}),
        "lgamma" => |op| apply(op, LogGamma {}),
        "digamma" => |op| apply(op, Polygamma { order: 0 }),
        "polygamma" => |op| one(call(Polygamma { order: op.get("n")? }, op.operand("self", op.dtype()?)?, &[])?),
        "logit" => |op| match op.or("eps", -1.0)? {
            // Unlike the composite's own bounds, these pass the gradient where x equals them, and may cross.
            low @ 0.0.. => unary(op, |x| {
                call(Logit::default(), select(x.lt(low), low, select(x.gt(1.0 - low), 1.0 - low, x)), &[])
            }),
            _ => apply(op, Logit::default()),
        },
        "floor" => |op| rounding(op, |x| Ok(x.floor())),
        "ceil" => |op| rounding(op, |x| Ok(ceil(x))),
        "trunc" | "fix" => |op| rounding(op, |x| call(Trunc {}, x, &[])),
        "frac" => |op| unary(op, |x| Ok(x - call(Trunc {}, x, &[])?)),
        "round" => |op| match op.or("decimals", 0)? {
            0 => rounding(op, |x| Ok(x.round())),
            decimals => apply(op, RoundDecimals { decimals }),
        },
        "nan_to_num" => nan_to_num,

        "eq" => |op| compare(op, |a, b| a.eq(b)),
        "ne" | "not_equal" => |op| compare(op, |a, b| a.ne(b)),
        "lt" | "less" => |op| compare(op, |a, b| a.lt(b)),
        "le" | "less_equal" => |op| compare(op, |a, b| a.le(b)),
        "gt" | "greater" => |op| compare(op, |a, b| a.gt(b)),
        "ge" | "greater_equal" => |op| compare(op, |a, b| a.ge(b)),
        "isclose" => |op| one(is_close(op)?),
        "isnan" => |op| one(op.x()?.is_nan()),
        "isinf" => |op| one(op.operand(0, real(op.x()?))?.abs().eq(f64::INFINITY)),
        "isfinite" => |op| one(op.operand(0, real(op.x()?))?.abs().lt(f64::INFINITY)),
        "signbit" => |op| one(sign_bit(op.operand(0, real(op.x()?))?)),
        "logical_not" => |op| one(!op.operand(0, Bool)?),
        "logical_and" => |op| one(op.operand(0, Bool)? & op.operand(1, Bool)?),
        "logical_or" => |op| one(op.operand(0, Bool)? | op.operand(1, Bool)?),
        "logical_xor" => |op| one(op.operand(0, Bool)? ^ op.operand(1, Bool)?),
        "bitwise_not" => |op| one(!op.x()?),
        "bitwise_and" | "__and__" => |op| bitwise(op, |a, b| a & b),
        "bitwise_or" | "__or__" => |op| bitwise(op, |a, b| a | b),
        "bitwise_xor" | "__xor__" => |op| bitwise(op, |a, b| a ^ b),
        "bitwise_left_shift" | "__lshift__" => |op| bitwise(op, |a, b| a << b),
        "bitwise_right_shift" | "__rshift__" => |op| bitwise(op, |a, b| a >> b),
        "where" => |op| one(select(op.operand(0, Bool)?, op.operand(1, op.dtype()?)?, op.operand(2, op.dtype()?)?)),
        "masked_fill" => |op| one(select(op.operand(1, Bool)?, op.operand(2, op.dtype()?)?, op.x()?)),
        _ => return None,
    })
}

/// The dtype that arithmetic with this result is done in.
pub fn working(dtype: DType) -> DType {
    if dtype == Bool { I32 } else { dtype.widened() }
}

/// A float dtype that keeps the sign of x's elements.
fn real(x: Expr) -> DType {
    if x.dtype() == F64 { F64 } else { F32 }
}

pub fn unary<'g>(op: &Site<'_, '_, 'g>, f: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    one(f(op.operand(0, working(dtype))?)?.cast(dtype))
}

pub fn binary<'g>(op: &Site<'_, '_, 'g>, f: impl FnOnce(Expr<'g>, Expr<'g>) -> Result<Expr<'g>>) -> Result<Values<'g>> {
    unary(op, |a| f(a, op.operand(1, a.dtype())?))
}

fn broadcast<'g>(a: Expr<'g>, b: Expr<'g>) -> Result<[Expr<'g>; 2]> {
    let shape = a.shape().broadcast(b.shape())?;
    Ok([a, b].map(|x| x.broadcast_to(shape)))
}

/// Both along a new last axis.
fn paired_up<'g>(a: Expr<'g>, b: Expr<'g>) -> Result<Expr<'g>> {
    Ok(stack(&broadcast(a, b)?, a.rank().max(b.rank())))
}

fn paired<'g>(op: &Site<'_, '_, 'g>, composite: impl Composite) -> Result<Values<'g>> {
    binary(op, |a, b| broadcast(a, b).and_then(|[a, b]| call(composite, a, &[Some(b)])))
}

fn bitwise<'g>(op: &Site<'_, '_, 'g>, f: fn(Expr<'g>, Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    one(f(op.operand(0, op.dtype()?)?, op.operand(1, op.dtype()?)?))
}

fn rounding<'g>(op: &Site<'_, '_, 'g>, f: fn(Expr) -> Result<Expr>) -> Result<Values<'g>> {
    unary(op, |x| if x.dtype().is_float() { f(x) } else { Ok(x) })
}

/// x times an argument whose default is 1.
pub fn times<'g>(op: &Site<'_, '_, 'g>, name: &str, x: Expr<'g>) -> Result<Expr<'g>> {
    Ok(op.optional_operand(name, x.dtype())?.map_or(x, |factor| x * factor))
}

fn divide<'g>(a: Expr<'g>, b: Expr<'g>, mode: Option<&str>) -> Result<Expr<'g>> {
    match mode {
        Some("floor") => call(FloorDivide {}, a, &[Some(b)]),
        Some("trunc") if a.dtype().is_float() => call(Trunc {}, a / b, &[]),
        Some("trunc") | None => Ok(a / b),
        Some(other) => bail!("rounding_mode must be floor or trunc, but it is {other:?}"),
    }
}

/// PyTorch takes these exponents as products and roots.
fn raised<'g>(base: Expr<'g>, exponent: Expr<'g>) -> Expr<'g> {
    match exponent.splat().filter(|_| exponent.rank() == 0).map(|exponent| exponent.to_f64()) {
        Some(1.0) => base,
        Some(2.0) => base.square(),
        Some(3.0) => base.square() * base,
        Some(0.5) => base.sqrt(),
        Some(-0.5) => base.rsqrt(),
        _ => base.pow(exponent),
    }
}

/// For f32 or f64.
fn sign_bit(x: Expr) -> Expr {
    x.bitcast(if x.dtype() == F64 { I64 } else { I32 }).lt(0)
}

fn clamp<'g>(op: &Site<'_, '_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let bounds = [op.optional_operand("min", x.dtype())?, op.optional_operand("max", x.dtype())?];
    let shape = bounds.iter().flatten().try_fold(x.shape(), |shape, bound| shape.broadcast(bound.shape()))?;
    call(Clip { closed: true }, x.broadcast_to(shape), &bounds)
}

fn nan_to_num<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = op.x()?;
    let largest = match x.dtype() {
        F16 => half::f16::MAX.into(),
        BF16 => half::bf16::MAX.into(),
        F32 => f32::MAX.into(),
        _ => f64::MAX,
    };
    let [nan, high, low] = [op.or("nan", 0.0)?, op.or("posinf", largest)?, op.or("neginf", -largest)?];
    let replaced =
        || select(x.is_nan(), nan, select(x.eq(f64::INFINITY), high, select(x.eq(f64::NEG_INFINITY), low, x)));
    one(if x.dtype().is_float() { replaced() } else { x })
}

pub fn is_close<'g>(op: &Site<'_, '_, 'g>) -> Result<Expr<'g>> {
    let [a, b] = [op.operand(0, real(op.x()?))?, op.operand(1, real(op.x()?))?];
    let distance = (a - b).abs();
    let allowed = b.abs() * op.or("rtol", 1e-5)? + op.or("atol", 1e-8)?;
    let both_nan = a.is_nan() & b.is_nan() & op.or("equal_nan", false)?;
    Ok(op.x()?.eq(op.operand(1, op.x()?.dtype())?) | distance.le(allowed) & distance.lt(f64::INFINITY) | both_nan)
}

fn compare<'g>(op: &Site<'_, '_, 'g>, f: fn(Expr<'g>, Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    let dtype = promoted(op)?;
    one(f(op.operand(0, dtype)?.cast(working(dtype)), op.operand(1, dtype)?.cast(working(dtype))))
}

/// `torch.result_type` of the first two arguments. Floats beat integers and those beat bools. Within such a class, a tensor
/// with axes beats one without, and that beats a number.
pub fn promoted(op: &Site) -> Result<DType> {
    let ranked = |position: usize| -> Result<_> {
        let value: Value = op.get(position)?;
        let dtype = value.to_expr(op.builder)?.dtype();
        let class = (dtype.is_float(), dtype.is_integer());
        Ok(match value {
            Value::Tensor(x, _) => ((class, 1 + x.rank().min(1)), dtype),
            _ => ((class, 0), if dtype == F64 { F32 } else { dtype }),
        })
    };
    let [(first, a), (second, b)] = [ranked(0)?, ranked(1)?];
    Ok(match (a.size().cmp(&b.size()), first == second) {
        (_, false) if first > second => a,
        (_, false) => b,
        (std::cmp::Ordering::Equal, _) if a != b && a.is_float() => F32,
        (std::cmp::Ordering::Equal, _) if a != b && a.size() == 1 => I16,
        (std::cmp::Ordering::Less, _) => b,
        _ => a,
    })
}
