//! Tensors from sizes and numbers, and random ones. Memory that PyTorch leaves as it finds it holds zeros here.

use super::super::memory::detached;
use super::super::site::call_all;
use super::super::value::Value;
use super::arithmetic::{binary, working};
use super::{Rule, Site, call, one};
use crate::decomp::indexing::bounds::Bounds;
use crate::decomp::indexing::diagonal::Eye;
use crate::decomp::indexing::range::{Linspace, Range};
use crate::decomp::random::{Bernoulli, Dropout, Normal, Uniform};
use crate::error::Result;
use crate::ir::{Expr, Values};
use crate::shape::{Dim, Shape};
use crate::tensor::DType;
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "zeros"
        | "zeros_like"
        | "new_zeros"
        | "zero"
        | "_efficientzerotensor"
        | "empty"
        | "empty_like"
        | "new_empty"
        | "empty_strided"
        | "new_empty_strided"
        | "empty_permuted" => |op| {
            op.ignore(&["stride", "physical_layout"]);
            one(op.builder.scalar(op.dtype()?, 0).broadcast_to(shape(op)?))
        },
        "ones" | "ones_like" | "new_ones" => |op| one(op.builder.scalar(op.dtype()?, 1).broadcast_to(shape(op)?)),
        "full" | "full_like" | "new_full" => |op| one(op.operand("fill_value", op.dtype()?)?.broadcast_to(shape(op)?)),
        "fill" => |op| one(op.operand(1, op.dtype()?)?.broadcast_to(op.x()?.shape())),
        "scalar_tensor" => |op| one(op.operand(0, op.dtype()?)?),
        "arange" => arange,
        "iota" => |op| {
            let positions = op.builder.iota(op.get::<Dim>(0)?);
            one((positions * op.get::<Dim>("step")? + op.get::<Dim>("start")?).cast(op.dtype()?))
        },
        "linspace" => |op| {
            let [start, end] = [op.operand(0, DType::F64)?, op.operand(1, DType::F64)?];
            // PyTorch rounds the ends of an integer result first.
            let dtype = op.dtype()?;
            let ends = [start, end].map(|end| Some(end.cast(dtype).cast(DType::F64)));
            one(op.generate(Linspace { count: op.get("steps")? }, &ends)?.cast(dtype))
        },
        "eye" => |op| {
            let rows = op.get("n")?;
            one(op.generate(Eye { rows, columns: op.or("m", rows)?, offset: 0, dtype: op.dtype()? }, &[])?)
        },

        "rand" | "rand_like" | "uniform" => |op| one(uniform(op, op.dtype()?, op.or("from", 0.0)?, op.or("to", 1.0)?)?),
        "randint" | "randint_like" => |op| {
            let draws = uniform(op, DType::F64, op.or("low", 0.0)?, op.get("high")?)?;
            one(draws.floor().cast(op.dtype()?))
        },
        "randn" | "randn_like" | "normal" | "normal_functional" => normal,
        "bernoulli" => |op| {
            let x = op.x()?;
            let given = op.optional_operand("p", x.dtype().widened().max(DType::F32))?;
            let draw = Bernoulli { dtype: x.dtype(), stream: op.builder.fresh_stream(), seed: None };
            one(call(draw, given.map_or(x, |p| p.broadcast_to(x.shape())), &[])?)
        },
        "dropout" | "native_dropout" => |op| {
            let ratio = op.get("p")?;
            dropout(op.x()?, if op.or("train", true)? { ratio } else { 0.0 })
        },
        "native_dropout_backward" => |op| binary(op, |g, mask| Ok(g * mask * op.get::<f64>("scale")?)),
        "feature_dropout" => |op| {
            let x = op.x()?;
            let channels =
                x.shape().dims().iter().enumerate().map(|(axis, &size)| if axis < 2 { size } else { Dim::ONE });
            let ones = op.builder.scalar(x.dtype(), 1).broadcast_to(channels.collect::<Shape>());
            let ratio = op.get("p")?;
            one(if op.get("train")? { x * dropout(ones, ratio)?[0] } else { x })
        },
        _ => return None,
    })
}

/// The argument `size`, or else the shape of the first argument.
fn shape(op: &Site) -> Result<Shape> {
    let like = op.optional::<Expr>("self")?;
    like.filter(|_| !op.has("size")).map_or_else(|| op.get("size"), |x| Ok(x.shape()))
}

fn arange<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    let is_whole = ["start", "end", "step"].iter().all(|&name| matches!(op.raw(name), None | Some(Value::Int(_))));
    let wide = if is_whole || dtype == DType::I64 { DType::I64 } else { DType::F64 };
    let bound =
        |name, default: i64| if op.has(name) { op.operand(name, wide) } else { Ok(op.builder.scalar(wide, default)) };
    let bounds = Bounds::new(bound("start", 0)?, op.operand("end", wide)?, bound("step", 1)?)?;
    one(op.generate(Range { count: bounds.count(DType::F64)? }, &bounds.start_and_step())?.cast(dtype))
}

fn uniform<'g>(op: &Site<'_, '_, 'g>, dtype: DType, low: f64, high: f64) -> Result<Expr<'g>> {
    let draw = Uniform { shape: shape(op)?, dtype, low, high, stream: op.builder.fresh_stream(), seed: None };
    Ok(op.builder.call(draw, &[])?[0])
}

/// Its gradient for the mean and the deviation is 0, as in PyTorch.
fn normal<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    let dtype = working(op.dtype()?);
    let [mean, std] = [op.optional_operand("mean", dtype)?, op.optional_operand("std", dtype)?];
    let shape = match op.has("self") || op.has("size") {
        true => shape(op)?,
        false => [mean, std].iter().flatten().try_fold(Shape::scalar(), |shape, x| shape.broadcast(x.shape()))?,
    };
    let draws =
        op.builder.call(Normal { shape, dtype, stream: op.builder.fresh_stream(), ..Normal::default() }, &[])?[0];
    let scaled = std.map_or(draws, |std| draws * std);
    one(detached(mean.map_or(scaled, |mean| scaled + mean)).cast(op.dtype()?))
}

/// The result and the mask.
pub fn dropout(x: Expr, ratio: f64) -> Result<Values> {
    let builder = x.builder();
    let mask = |kept: bool| builder.scalar(DType::Bool, kept).broadcast_to(x.shape());
    match ratio {
        0.0 => Ok(values![x, mask(true)]),
        1.0 => Ok(values![x * 0.0, mask(false)]),
        _ => {
            let ratio = builder.scalar(x.dtype().widened(), ratio);
            call_all(Dropout { stream: builder.fresh_stream(), seed: None }, x, &[Some(ratio)])
        }
    }
}
