//! Constants, sizes, ranges and random draws.

use super::{Rule, Site, one, unary};
use crate::decomp::gradient::StopGradient;
use crate::decomp::indexing::bounds::Bounds;
use crate::decomp::indexing::diagonal::Eye;
use crate::decomp::indexing::range::{Linspace, Range};
use crate::decomp::random::{Bernoulli, Dropout, Normal, Uniform};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Attr, Compare, Expr, Op, Prim, Type, Values, select};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::{DType, Tensor};
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "full" => |op| one(op.overwriting(0).full(op.attr::<Vec<i64>>("shape")?.into(), op.attr::<f64>("value")?)?),
        "full_int_array" => |op| one(op.builder.sizes(op.attr::<Vec<i64>>("value")?).cast(op.dtype()?)),
        "full_like" => |op| filled(op, 1, op.input(0)?.shape()),
        "full_with_tensor" => |op| filled(op, 0, op.sizes(1)?),
        "empty" => |op| one(op.full(op.sizes(0)?, 0)?),
        "empty_like" => |op| one(op.full(op.input(0)?.shape(), 0)?),
        "full_batch_size_like" => batch_size_like,
        "assign_value" => |op| one(literal(op.overwriting(0), op.dtype()?)?),
        "assign" => |op| one(op.input(0)?),
        "assign_out" => |op| one(op.overwriting(1).input(0)?),
        // What `detach` is saved as.
        "share_data" => |op| one(op.input(0)?.call(StopGradient {})),
        "assert" => assertion,
        "cast" => |op| one(op.input(0)?.cast(op.dtype()?)),

        "shape" | "shape64" => |op| one(op.builder.sizes(op.input(0)?.shape()).cast(op.dtype()?)),
        "numel" => |op| unary(op, |x| op.builder.size(x.shape().numel())),
        "is_empty" => |op| unary(op, |x| op.builder.size(x.shape().numel()).eq(0)),
        "sequence_mask" => sequence_mask,
        "arange" => arange,
        "linspace" => linspace,
        "eye" => |op| {
            let rows = op.size(0)?;
            let columns = Some(op.size(1)?).filter(|&columns| columns != -1).unwrap_or(rows);
            op.generate(Eye { rows, columns, offset: 0, dtype: op.dtype()? }, &[])
        },

        "gaussian" => |op| normal(op, op.sizes(0)?, op.attr("mean")?, op.attr("std")?),
        "uniform" => |op| uniform(op, op.dtype()?, op.number(1)?, op.number(2)?),
        "randint" => |op| one(uniform(op, DType::F64, op.attr("low")?, op.attr("high")?)?[0].floor().cast(op.dtype()?)),
        "bernoulli" => |op| op.call(Bernoulli { dtype: op.dtype()?, stream: op.builder.fresh_stream(), seed: None }),
        "dropout" => dropout,
        _ => return None,
    })
}

fn filled<'g>(op: &Site<'_, 'g>, value: usize, shape: Shape) -> Result<Values<'g>> {
    one(op.input(value)?.reshape(Shape::scalar()).cast(op.dtype()?).broadcast_to(shape))
}

/// Whether each position of a new last axis is below a length. Without a size, that axis has the largest length.
fn sequence_mask<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    op.ignore(&["out_dtype"]);
    let lengths = op.input(0)?;
    let size = match op.size(1)? {
        Dim::Known(..0) => lengths.max(&lengths.axes()).cast(DType::I64).maximum(0).to_size("length"),
        size => size,
    };
    one(op.builder.iota(size).cast_like(lengths).lt(lengths.unsqueeze(&[lengths.rank()])).cast(op.dtype()?))
}

/// A guard. The other operands are only printed.
fn assertion<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    op.overwriting(1).ignore(&["summarize"]);
    let condition = op.input(0)?;
    ensure!(condition.dtype() == DType::Bool, "the condition must be bool, but it is {}", condition.ty());
    let guard = match (condition.op(), &condition.operands()[..]) {
        (Op::Prim(Prim::Compare(Compare::Le)), &[low, high]) if low.ty() == Type::new(DType::I64, [1]) => {
            Guard::AtMost(low.computed_sizes()?[0], high.computed_sizes()?[0])
        }
        _ => Guard::AtMost(Dim::ONE, condition.reshape(Shape::scalar()).computed_sizes()?[0]),
    };
    op.builder.require(guard, || "its condition does not hold".to_owned())?;
    Ok(Values::new())
}

fn batch_size_like<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let shape = Shape::from(op.attr::<Vec<i64>>("shape")?);
    let axis = crate::shape::resolve_axis(op.attr("output_dim_idx")?, shape.rank())?;
    one(op.full(shape.with(axis, op.input(0)?.dim(op.axis_attr("input_dim_idx")?)), op.attr::<f64>("value")?)?)
}

/// The tensor that the attributes `values` and `shape` spell out.
pub fn literal<'g>(op: &Site<'_, 'g>, dtype: DType) -> Result<Expr<'g>> {
    let Some(Attr::List(items)) = op.raw("values") else { bail!("it lacks its values") };
    let number = |item: &Attr| match *item {
        Attr::Number(number) => Ok(number),
        Attr::Bool(truth) => Ok(truth.into()),
        _ => Err(error!("its value {item} is no number")),
    };
    let numbers: Vec<_> = items.iter().map(number).collect::<Result<_>>()?;
    let flat = op.builder.constant(Tensor::from_scalars(dtype, &[numbers.len()], numbers));
    Ok(flat.reshape(op.attr::<Vec<i64>>("shape")?))
}

/// The bounds are cast to the result's dtype first, and the steps are counted in it.
fn arange<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    let bound = |position| op.input(position).map(|bound| bound.cast(dtype.widened()));
    let bounds = Bounds::new(bound(0)?, bound(1)?, bound(2)?)?;
    let count = bounds.count(dtype.widened())?;
    one(op.generate(Range { count }, &bounds.start_and_step())?[0].cast(dtype))
}

/// The bounds are cast to the result's dtype first.
fn linspace<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let dtype = op.dtype()?;
    let bounds = [op.input(0)?, op.input(1)?].map(|bound| Some(bound.reshape(Shape::scalar()).cast(dtype)));
    op.generate(Linspace { count: op.size(2)? }, &bounds)
}

/// A seed of 0 is none.
pub fn seed(op: &Site) -> Result<Option<u64>> {
    Ok(op.optional_attr::<i64>("seed")?.filter(|&seed| seed != 0).map(i64::cast_unsigned))
}

pub fn normal<'g>(op: &Site<'_, 'g>, shape: Shape, mean: f64, std: f64) -> Result<Values<'g>> {
    op.call_on(Normal { shape, dtype: op.dtype()?, mean, std, stream: op.builder.fresh_stream(), seed: seed(op)? }, &[])
}

fn uniform<'g>(op: &Site<'_, 'g>, dtype: DType, low: f64, high: f64) -> Result<Values<'g>> {
    op.call_on(
        Uniform { shape: op.sizes(0)?, dtype, low, high, stream: op.builder.fresh_stream(), seed: seed(op)? },
        &[],
    )
}

fn dropout<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    let upscales = op.attr::<String>("mode")? == "upscale_in_train";
    let ratio = op.scalar(2, x.widened())?;
    let seed = op.attr::<bool>("fix_seed")?.then_some(op.attr::<i64>("seed")?.cast_unsigned());
    if op.attr("is_test")? {
        return one(if upscales { x } else { (x.widened() * (1.0 - ratio)).cast_like(x) });
    }
    let results = op.call_on(Dropout { stream: op.builder.fresh_stream(), seed }, &[0, 2])?;
    let kept = results[1];
    Ok(values![if upscales { results[0] } else { select(kept, x, 0.0) }, kept.cast(DType::U8)])
}
