//! Elementwise arithmetic, comparisons, logic and matrix products.

use super::{Rule, Site, binary, one, unary, widened};
use crate::decomp::linalg::batched::BatchedGemm;
use crate::decomp::linalg::det::Det;
use crate::decomp::linalg::einsum::Einsum;
use crate::decomp::linalg::matmul::{Gemm, matmul};
use crate::decomp::math::arithmetic::{FloorDivide, Lerp, LogBase, NanExtremum, RoundDecimals, Trunc};
use crate::decomp::math::elementary::{self, ceil, floor_mod};
use crate::decomp::{activation, linalg::cross::Cross};
use crate::error::{Result, ensure};
use crate::ir::{Expr, Values, select};
use crate::shape::Dim;
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "abs" => |op| unary(op, Expr::abs),
        "sign" => |op| unary(op, Expr::sign),
        "floor" => |op| rounded(op, Expr::floor),
        "ceil" => |op| rounded(op, ceil),
        "trunc" => |op| if op.input(0)?.dtype().is_float() { op.call(Trunc {}) } else { one(op.input(0)?) },
        "round" => round,
        "square" => |op| unary(op, Expr::square),
        "reciprocal" => |op| real(op, |x| 1.0 / x),
        "sqrt" => |op| real(op, Expr::sqrt),
        "rsqrt" => |op| real(op, Expr::rsqrt),
        "exp" => |op| real(op, Expr::exp),
        "expm1" => |op| real(op, Expr::expm1),
        "log" => |op| real(op, Expr::log),
        "log1p" => |op| real(op, Expr::log1p),
        "log2" => |op| logarithm(op, 2.0),
        "log10" => |op| logarithm(op, 10.0),
        "sin" => |op| real(op, Expr::sin),
        "cos" => |op| real(op, Expr::cos),
        "tanh" => |op| real(op, Expr::tanh),
        "erf" => |op| real(op, Expr::erf),
        "tan" => |op| op.call(elementary::Tan {}),
        "asin" => |op| op.call(elementary::Asin {}),
        "acos" => |op| op.call(elementary::Acos {}),
        "atan" => |op| op.call(elementary::Atan {}),
        "sinh" => |op| op.call(elementary::Sinh {}),
        "cosh" => |op| op.call(elementary::Cosh {}),
        "asinh" => |op| op.call(elementary::Asinh {}),
        "acosh" => |op| op.call(elementary::Acosh {}),
        "atanh" => |op| op.call(elementary::Atanh {}),
        "isnan" => |op| unary(op, Expr::is_nan),
        "isinf" => |op| unary(op, |x| x.cast(DType::F64).abs().eq(f64::INFINITY)),
        "isfinite" => |op| unary(op, |x| x.cast(DType::F64).abs().lt(f64::INFINITY)),

        "scale" => |op| widened(op, |x| scaled(op, x)),
        "increment" => |op| one(op.input(0)? + op.attr::<f64>("value")?),
        "pow" => |op| match op.attr::<f64>("y")? {
            2.0 => unary(op, Expr::square),
            exponent => one(elementary::power(op.input(0)?, op.builder.scalar(DType::F64, exponent))),
        },
        "add" => |op| binary(op, |x, y| if x.dtype() == DType::Bool { x | y } else { x + y }),
        "subtract" => |op| binary(op, |x, y| x - y),
        "multiply" => |op| binary(op, |x, y| if x.dtype() == DType::Bool { x & y } else { x * y }),
        "divide" => |op| one(op.input(0)?.cast(op.dtype()?) / op.input(1)?.cast(op.dtype()?)),
        "remainder" => |op| of_sizes(op, |a, b| a % b)?.map_or_else(|| binary(op, floor_mod), one),
        "floor_divide" => |op| of_sizes(op, |a, b| a / b)?.map_or_else(|| op.call(FloorDivide {}), one),
        "trunc_divide" => |op| match op.input(0)?.dtype().is_float() {
            true => op.apply(Trunc {}, &[Some(op.input(0)? / op.input(1)?)]),
            false => binary(op, |x, y| x / y),
        },
        "elementwise_pow" => |op| binary(op, Expr::pow),
        "maximum" => |op| binary(op, Expr::maximum),
        "minimum" => |op| binary(op, Expr::minimum),
        "fmax" => |op| op.call(NanExtremum { largest: true }),
        "fmin" => |op| op.call(NanExtremum { largest: false }),
        "atan2" => |op| one(op.input(0)?.cast(op.dtype()?).atan2(op.input(1)?.cast(op.dtype()?))),
        "heaviside" => |op| {
            let x = op.input(0)?;
            let y = op.input(1)?;
            op.builder.call(activation::Heaviside {}, &[Some(x.broadcast_to(x.shape().broadcast(y.shape())?)), Some(y)])
        },
        "clip" => |op| {
            let x = op.input(0)?;
            op.apply(activation::Clip { closed: true }, &[Some(x), Some(op.scalar(1, x)?), Some(op.scalar(2, x)?)])
        },
        "lerp" => |op| op.call(Lerp {}),
        "add_n" => |op| {
            let terms = op.list(0)?;
            one(terms[1..].iter().fold(terms[0].widened(), |sum, term| sum + term.widened()).cast_like(terms[0]))
        },
        "where" => |op| one(select(op.input(0)?, op.input(1)?, op.input(2)?)),
        "masked_fill" => |op| {
            let x = op.input(0)?;
            let value = op.input(2)?;
            let value = if value.shape().numel() == 1 { op.scalar(2, x)? } else { value.cast_like(x) };
            one(select(op.input(1)?.cast(DType::Bool), value, x))
        },

        "equal" => |op| binary(op, Expr::eq),
        "not_equal" => |op| binary(op, Expr::ne),
        "less_than" => |op| binary(op, Expr::lt),
        "less_equal" => |op| binary(op, Expr::le),
        "greater_than" => |op| binary(op, Expr::gt),
        "greater_equal" => |op| binary(op, Expr::ge),
        "logical_not" => |op| unary(op, |x| !truth(x)),
        "logical_and" => |op| binary(op, |x, y| truth(x) & truth(y)),
        "logical_or" => |op| binary(op, |x, y| truth(x) | truth(y)),
        "logical_xor" => |op| binary(op, |x, y| truth(x) ^ truth(y)),
        "bitwise_not" => |op| unary(op, |x| !x),
        "bitwise_and" => |op| binary(op, |x, y| x & y),
        "bitwise_or" => |op| binary(op, |x, y| x | y),
        "bitwise_xor" => |op| binary(op, |x, y| x ^ y),
        "bitwise_left_shift" | "bitwise_right_shift" => shift,

        "matmul" => |op| one(matmul(flipped(op, 0, "transpose_x")?, flipped(op, 1, "transpose_y")?)?),
        "bmm" | "mv" => |op| one(matmul(op.input(0)?, op.input(1)?)?),
        "dot" => |op| {
            widened(op, |x| Ok((x * op.input(1)?.widened()).sum(x.axes().last().map_or(&[], std::slice::from_ref))))
        },
        "linear_v2" => linear,
        "addmm" => {
            |op| op.call_on(Gemm { alpha: op.attr("alpha")?, beta: op.attr("beta")?, ..Gemm::default() }, &[1, 2, 0])
        }
        "baddbmm" => |op| op.call_on(BatchedGemm { alpha: op.attr("alpha")?, beta: op.attr("beta")? }, &[1, 2, 0]),
        "einsum" => |op| {
            op.builder.call(
                Einsum { equation: op.attr("equation")? },
                &op.list(0)?.iter().copied().map(Some).collect::<Vec<_>>(),
            )
        },
        "bilinear" => |op| {
            let y = op.call_on(Einsum { equation: "bi,oij,bj->bo".into() }, &[0, 2, 1])?[0];
            one(op.optional(3)?.map_or(y, |bias| y + bias))
        },
        "multi_dot" => |op| one(op.list(0)?[1..].iter().try_fold(op.list(0)?[0], |product, &x| matmul(product, x))?),
        "det" => |op| op.call(Det {}),
        "cross" => |op| op.call(cross(op)?),
        _ => return None,
    })
}

/// The `axis` of `cross` that stands for the first of size 3.
const FIRST_OF_THREE: i64 = 9;

pub fn cross(op: &Site) -> Result<Cross> {
    Ok(Cross { axis: Some(op.attr("axis")?).filter(|&axis| axis != FIRST_OF_THREE) })
}

/// A function of real numbers, which takes an integer as a float.
fn real<'g>(op: &Site<'_, 'g>, f: fn(Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    ensure!(op.dtype()?.is_float(), "x must be a float tensor, but it is {}", op.input(0)?.ty());
    one(f(op.input(0)?.cast(op.dtype()?)))
}

/// One size divided by a positive one, as a size. That keeps its formula short.
fn of_sizes<'g>(op: &Site<'_, 'g>, divide: fn(Dim, Dim) -> Dim) -> Result<Option<Expr<'g>>> {
    let [x, y] = [op.input(0)?, op.input(1)?];
    let size = |x: Expr| {
        let is_size = x.dtype() == DType::I64 && x.shape().numel() == 1 && x.is_size_arithmetic();
        Some(is_size.then(|| x.sizes())??[0])
    };
    let Some((a, b)) = size(x).zip(size(y)).filter(|&(_, b)| Dim::ONE.surely_at_most(b)) else { return Ok(None) };
    Ok(Some(op.builder.size(divide(a, b)).reshape(x.shape().broadcast(y.shape())?)))
}

/// Unless it is arithmetic, a shift to the right moves zeros in.
fn shift<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let [x, amount] = [op.input(0)?, op.input(1)?];
    let keeps_sign: bool = op.attr("is_arithmetic")?;
    if op.name == "bitwise_left_shift" {
        return one(x << amount);
    }
    let unsigned = DType::ALL.into_iter().find(|dtype| dtype.is_unsigned() && dtype.size() == x.dtype().size());
    let dtype = unsigned.filter(|_| !keeps_sign && x.dtype().is_integer()).unwrap_or(x.dtype());
    one((x.cast(dtype) >> amount.cast(dtype)).cast_like(x))
}

fn logarithm<'g>(op: &Site<'_, 'g>, base: f64) -> Result<Values<'g>> {
    op.apply(LogBase { base }, &[Some(op.input(0)?.cast(op.dtype()?))])
}

fn rounded<'g>(op: &Site<'_, 'g>, f: fn(Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    unary(op, |x| if x.dtype().is_float() { f(x) } else { x })
}

/// Integers stay as they are, whatever `decimals` is.
fn round<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    match op.optional_attr("decimals")?.unwrap_or(0) {
        decimals if decimals != 0 && op.input(0)?.dtype().is_float() => op.call(RoundDecimals { decimals }),
        _ => rounded(op, Expr::round),
    }
}

fn truth(x: Expr) -> Expr {
    x.cast(DType::Bool)
}

/// `x scale + bias`, or `(x + bias) scale`.
pub fn scaled<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let factor = op.scalar(1, x)?;
    let bias = op.attr::<f64>("bias")?;
    let times = |x: Expr<'g>| if factor.splat().is_some_and(|factor| factor.to_f64() == 1.0) { x } else { x * factor };
    Ok(match op.attr("bias_after_scale")? {
        _ if bias == 0.0 => times(x),
        true => times(x) + bias,
        false => times(x + bias),
    })
}

/// An operand of a product, with its last two axes swapped if the attribute says so.
fn flipped<'g>(op: &Site<'_, 'g>, position: usize, attribute: &str) -> Result<Expr<'g>> {
    let x = op.input(position)?;
    Ok(if op.attr(attribute)? && x.rank() >= 2 { x.move_axis(x.rank() - 1, x.rank() - 2) } else { x })
}

fn linear<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    if op.input(1)?.rank() == 2 {
        return op.call(Gemm { transpose_b: op.attr("transpose_weight")?, ..Gemm::default() });
    }
    op.apply(BatchedGemm::default(), &[op.optional(0)?, Some(flipped(op, 1, "transpose_weight")?), op.optional(2)?])
}
