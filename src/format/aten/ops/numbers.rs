//! Ops on Python's numbers. Integers and truths stay sizes, and floats are computed in f64.

use super::super::formula::operate;
use super::super::memory::detached;
use super::super::value::Value;
use super::super::walk::as_size;
use super::Site;
use super::arithmetic::{is_close, promoted};
use crate::decomp::math::elementary::{ceil, floor_mod};
use crate::error::{Result, bail, error};
use crate::ir::{Expr, Reduce};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::DType::{Bool, F64, I64};

pub type Rule = for<'a, 'g> fn(&Site<'_, 'a, 'g>) -> Result<Value<'a, 'g>>;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "sym_size" => |op| Ok(Value::Int(op.x()?.dim(op.axis("dim", op.x()?)?))),
        "sym_numel" => |op| Ok(Value::Int(op.x()?.shape().numel())),
        "item" | "_local_scalar_dense" => |op| {
            let number = detached(op.x()?).reshape(Shape::scalar());
            Ok(match number.dtype() {
                Bool => Value::Computed(number),
                dtype if dtype.is_float() => Value::Computed(number.cast(F64)),
                _ => Value::Int(as_size(number)?),
            })
        },
        "allclose" => |op| Ok(everywhere(is_close(op)?)),
        "equal" => |op| {
            let [a, b] = [op.operand(0, promoted(op)?)?, op.operand(1, promoted(op)?)?];
            let differs =
                a.rank() != b.rank() || a.shape().iter().zip(b.shape().dims()).any(|(a, b)| a.equals(b) == Some(false));
            Ok(if differs { Value::Bool(Dim::ZERO) } else { everywhere(a.eq(b.assume_shape(a.shape()))) })
        },
        "_assert_scalar" => |op| {
            let message: &str = op.get(1)?;
            op.builder.require(Guard::AtMost(Dim::ONE, integer(op, 0)?), || message.escape_debug().to_string())?;
            Ok(Value::None)
        },
        "sym_constrain_range" | "sym_constrain_range_for_size" => |op| {
            let size = op.get(0)?;
            for guard in [Guard::AtMost(op.or("min", size)?, size), Guard::AtMost(size, op.or("max", size)?)] {
                op.builder.require(guard, || format!("{size} is out of its range"))?;
            }
            Ok(Value::None)
        },
        // Every value's type is checked already.
        "_assert_tensor_metadata" => |op| {
            op.rest(0);
            Ok(Value::None)
        },
        _ => return None,
    })
}

pub fn python_rule(name: &str) -> Option<Rule> {
    Some(match name {
        // No file has this. The Python package gives a result a second name by it.
        "getitem" => |op| op.get(0),
        "add" => |op| arithmetic(op, "+", |a, b| a + b),
        "sub" => |op| arithmetic(op, "-", |a, b| a - b),
        "mul" => |op| arithmetic(op, "*", |a, b| a * b),
        "floordiv" => |op| arithmetic(op, "//", |a, b| ((a - floor_mod(a, b)) / b).round()),
        "mod" => |op| arithmetic(op, "%", floor_mod),
        "pow" => |op| arithmetic(op, "**", |a, b| a.pow(b)),
        "sym_max" => |op| arithmetic(op, "max", |a, b| a.maximum(b)),
        "sym_min" => |op| arithmetic(op, "min", |a, b| a.minimum(b)),
        "truediv" => |op| Ok(Value::Computed(op.operand(0, F64)? / op.operand(1, F64)?)),
        "eq" => |op| comparison(op, "==", |a, b| a.eq(b)),
        "ne" => |op| comparison(op, "!=", |a, b| a.ne(b)),
        "lt" => |op| comparison(op, "<", |a, b| a.lt(b)),
        "le" => |op| comparison(op, "<=", |a, b| a.le(b)),
        "gt" => |op| comparison(op, ">", |a, b| a.gt(b)),
        "ge" => |op| comparison(op, ">=", |a, b| a.ge(b)),
        "and_" => |op| Ok(Value::Bool(truth(op, 0)? * truth(op, 1)?)),
        "or_" => |op| Ok(Value::Bool(truth(op, 0)?.maximum(truth(op, 1)?))),
        "sym_not" => |op| Ok(Value::Bool(Dim::ONE - truth(op, 0)?)),
        "sym_ite" => |op| Ok(Value::Int(truth(op, 0)?.choose(op.get::<Dim>(1)?, op.get::<Dim>(2)?))),
        "sym_sum" => |op| Ok(Value::Int(op.get::<Shape>(0)?.iter().copied().sum())),
        "neg" => |op| match op.get(0)? {
            Value::Int(size) => Ok(Value::Int(-size)),
            _ => Ok(Value::Computed(-op.operand(0, F64)?)),
        },
        "sym_float" => |op| Ok(Value::Computed(op.operand(0, F64)?)),
        "_sym_sqrt" | "sym_sqrt" | "sqrt" => |op| Ok(Value::Computed(op.operand(0, F64)?.sqrt())),
        "sym_int" | "trunc" => |op| rounded(op, |x| x),
        "floor" => |op| rounded(op, |x| x.floor()),
        "ceil" => |op| rounded(op, ceil),
        "round" => |op| rounded(op, |x| x.round()),
        _ => return None,
    })
}

type Formula = for<'g> fn(Expr<'g>, Expr<'g>) -> Expr<'g>;

fn everywhere<'a, 'g>(holds: Expr<'g>) -> Value<'a, 'g> {
    Value::Computed(holds.reduce(Reduce::Min, &holds.axes()))
}

fn integer(op: &Site, position: usize) -> Result<Dim> {
    op.get(position).or_else(|_| as_size(op.operand(position, I64)?))
}

fn truth(op: &Site, position: usize) -> Result<Dim> {
    match op.get(position)? {
        Value::Int(_) => bail!("the bits of a size are not supported"),
        _ => integer(op, position),
    }
}

/// The result as a size, if both operands are integers.
fn on_integers(op: &Site, operator: &str) -> Result<Option<Dim>> {
    let (Ok(a), Ok(b)) = (op.get(0), op.get(1)) else { return Ok(None) };
    operate(operator, a, b).map(Some).ok_or_else(|| error!("{a} {operator} {b} is not supported"))
}

fn arithmetic<'a, 'g>(op: &Site<'_, 'a, 'g>, operator: &str, on_floats: Formula) -> Result<Value<'a, 'g>> {
    Ok(match on_integers(op, operator)? {
        Some(size) => Value::Int(size),
        None => Value::Computed(on_floats(op.operand(0, F64)?, op.operand(1, F64)?)),
    })
}

fn comparison<'a, 'g>(op: &Site<'_, 'a, 'g>, operator: &str, on_floats: Formula) -> Result<Value<'a, 'g>> {
    Ok(match arithmetic(op, operator, on_floats)? {
        Value::Int(truth) => Value::Bool(truth),
        computed => computed,
    })
}

fn rounded<'a, 'g>(op: &Site<'_, 'a, 'g>, round: fn(Expr) -> Expr) -> Result<Value<'a, 'g>> {
    Ok(Value::Int(op.get(0).or_else(|_| as_size(round(op.operand(0, F64)?).cast(I64)))?))
}
