//! Elementwise arithmetic, comparisons, logic and matrix products.

use std::f64::consts::{LOG2_E, LOG10_E};

use super::{Rule, Site, binary, one, unary, widened};
use crate::decomp::linalg::einsum::Einsum;
use crate::decomp::linalg::matmul::matmul;
use crate::decomp::math::elementary::{self, ceil, floor_mod};
use crate::decomp::{activation, linalg::cross::Cross};
use crate::error::{Result, ensure};
use crate::ir::{Expr, Values, select};
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "abs" => |op| unary(op, Expr::abs),
        "sign" => |op| unary(op, Expr::sign),
        "floor" => |op| rounded(op, Expr::floor),
        "ceil" => |op| rounded(op, ceil),
        "trunc" => |op| rounded(op, |x| x.abs().floor() * x.sign()),
        "round" => round,
        "square" => |op| unary(op, Expr::square),
        "reciprocal" => |op| real(op, |x| 1.0 / x),
        "sqrt" => |op| real(op, Expr::sqrt),
        "rsqrt" => |op| real(op, Expr::rsqrt),
        "exp" => |op| real(op, Expr::exp),
        "expm1" => |op| real(op, Expr::expm1),
        "log" => |op| real(op, Expr::log),
        "log1p" => |op| real(op, Expr::log1p),
        "log2" => |op| real(op, |x| (x.widened().log() * LOG2_E).cast_like(x)),
        "log10" => |op| real(op, |x| (x.widened().log() * LOG10_E).cast_like(x)),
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
        "pow" => |op| match op.attr::<f64>("y")? {
            2.0 => unary(op, Expr::square),
            exponent => one(elementary::power(op.input(0)?, op.builder.scalar(DType::F64, exponent))),
        },
        "add" => |op| binary(op, |x, y| if x.dtype() == DType::Bool { x | y } else { x + y }),
        "subtract" => |op| binary(op, |x, y| x - y),
        "multiply" => |op| binary(op, |x, y| if x.dtype() == DType::Bool { x & y } else { x * y }),
        "divide" => |op| one(op.input(0)?.cast(op.dtype()?) / op.input(1)?.cast(op.dtype()?)),
        "remainder" => |op| binary(op, floor_mod),
        "floor_divide" => |op| binary(op, floor_divide),
        "elementwise_pow" => |op| binary(op, Expr::pow),
        "maximum" => |op| binary(op, Expr::maximum),
        "minimum" => |op| binary(op, Expr::minimum),
        "fmax" => |op| binary(op, |x, y| select(x.ge(y) | y.is_nan(), x, y)),
        "fmin" => |op| binary(op, |x, y| select(x.le(y) | y.is_nan(), x, y)),
        "atan2" => |op| one(op.input(0)?.cast(op.dtype()?).atan2(op.input(1)?.cast(op.dtype()?))),
        "heaviside" => |op| {
            let (x, y) = (op.input(0)?, op.input(1)?);
            op.builder.call(activation::Heaviside {}, &[Some(x.broadcast_to(x.shape().broadcast(y.shape())?)), Some(y)])
        },
        "clip" => |op| {
            let x = op.input(0)?;
            op.builder
                .call(activation::Clip { closed: true }, &[Some(x), Some(op.scalar(1, x)?), Some(op.scalar(2, x)?)])
        },
        "lerp" => |op| widened(op, |x| Ok(x + op.input(2)?.cast_like(x) * (op.input(1)?.widened() - x))),
        "add_n" => |op| {
            let terms = op.list(0)?;
            one(terms[1..].iter().fold(terms[0].widened(), |sum, term| sum + term.widened()).cast_like(terms[0]))
        },
        "where" => |op| one(select(op.input(0)?, op.input(1)?, op.input(2)?)),
        "masked_fill" => |op| {
            let (x, value) = (op.input(0)?, op.input(2)?);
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

        "matmul" => |op| one(matmul(flipped(op, 0, "transpose_x")?, flipped(op, 1, "transpose_y")?)?),
        "bmm" | "mv" => |op| one(matmul(op.input(0)?, op.input(1)?)?),
        "dot" => |op| {
            widened(op, |x| Ok((x * op.input(1)?.widened()).sum(x.axes().last().map_or(&[], std::slice::from_ref))))
        },
        "linear_v2" => {
            |op| widened(op, |x| Ok(matmul(x, flipped(op, 1, "transpose_weight")?.widened())? + op.input(2)?.widened()))
        }
        "addmm" | "baddbmm" => add_product,
        "einsum" => |op| {
            op.builder.call(
                Einsum { equation: op.attr("equation")? },
                &op.list(0)?.iter().copied().map(Some).collect::<Vec<_>>(),
            )
        },
        "cross" => |op| op.call(cross(op)?),
        _ => return None,
    })
}

/// An axis of 9 stands for the first of size 3.
pub fn cross(op: &Site) -> Result<Cross> {
    Ok(Cross { axis: Some(op.attr("axis")?).filter(|&axis| axis != 9) })
}

/// A function of real numbers, which takes an integer as a float.
fn real<'g>(op: &Site<'_, 'g>, f: fn(Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    ensure!(op.dtype()?.is_float(), "x must be a float tensor, but it is {}", op.input(0)?.ty());
    one(f(op.input(0)?.cast(op.dtype()?)))
}

fn rounded<'g>(op: &Site<'_, 'g>, f: fn(Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    unary(op, |x| if x.dtype().is_float() { f(x) } else { x })
}

/// Integers stay as they are, whatever `decimals` is.
fn round<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let decimals: f64 = op.optional_attr("decimals")?.unwrap_or(0.0);
    if decimals == 0.0 || !op.input(0)?.dtype().is_float() {
        return rounded(op, Expr::round);
    }
    let factor = 10f64.powf(decimals.abs());
    widened(op, |x| Ok(if decimals > 0.0 { (x * factor).round() / factor } else { (x / factor).round() * factor }))
}

fn truth(x: Expr) -> Expr {
    x.cast(DType::Bool)
}

fn floor_divide<'g>(x: Expr<'g>, y: Expr<'g>) -> Expr<'g> {
    let quotient = (x - floor_mod(x, y)) / y;
    if x.dtype().is_float() { select(y.eq(0.0), x / y, quotient).round() } else { quotient }
}

/// `x scale + bias`, or `(x + bias) scale`.
pub fn scaled<'g>(op: &Site<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let (factor, bias) = (op.scalar(1, x)?, op.attr::<f64>("bias")?);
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

/// `beta input + alpha x y`. As in BLAS, a `beta` of 0 ignores the input, NaN or not.
fn add_product<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    widened(op, |input| {
        let product = matmul(op.input(1)?.widened(), op.input(2)?.widened())? * op.attr::<f64>("alpha")?;
        Ok(match op.attr("beta")? {
            0.0 => product,
            beta => product + (input * beta).broadcast_to(product.shape()),
        })
    })
}
