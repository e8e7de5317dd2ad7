//! Constants, sizes, ranges and random draws.

use super::{Rule, Site, one, unary};
use crate::decomp::gradient::StopGradient;
use crate::decomp::math::elementary::ceil;
use crate::decomp::random::{Bernoulli, Dropout, Normal, Uniform};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Attr, Expr, Values, select};
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "full" => |op| one(op.full(op.attr::<Vec<i64>>("shape")?.into(), op.attr::<f64>("value")?)?),
        "full_int_array" => |op| one(op.builder.sizes(op.attr::<Vec<i64>>("value")?).cast(op.dtype()?)),
        "full_like" => |op| filled(op, 1, op.input(0)?.shape()),
        "full_with_tensor" => |op| filled(op, 0, op.sizes(1)?),
        "full_batch_size_like" => batch_size_like,
        "assign_value" => |op| one(literal(op, op.dtype()?)?),
        "assign" | "assign_out" => |op| one(op.input(0)?),
        // What `detach` is saved as.
        "share_data" => |op| op.call(StopGradient {}),
        "cast" => |op| one(op.input(0)?.cast(op.dtype()?)),

        "shape" | "shape64" => |op| one(op.builder.sizes(op.input(0)?.shape()).cast(op.dtype()?)),
        "numel" => |op| unary(op, |x| op.builder.size(x.shape().numel())),
        "arange" => arange,
        "linspace" => linspace,
        "eye" => |op| {
            let (rows, columns) = (op.size(0)?, op.size(1)?);
            let shape = Shape::from([rows, if columns == -1 { rows } else { columns }]);
            one(op.builder.positions(shape, 0).eq(op.builder.positions(shape, 1)).cast(op.dtype()?))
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

fn batch_size_like<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let shape = Shape::from(op.attr::<Vec<i64>>("shape")?);
    let axis = crate::shape::resolve_axis(op.attr("output_dim_idx")?, shape.rank())?;
    one(op.full(shape.with(axis, op.input(0)?.dim(op.axis_attr("input_dim_idx")?)), op.attr::<f64>("value")?)?)
}

/// The tensor that the attributes `values` and `shape` spell out.
pub fn literal<'g>(op: &Site<'_, 'g>, dtype: DType) -> Result<Expr<'g>> {
    let Some((_, Attr::List(items))) = op.attributes.iter().find(|(name, _)| name == "values") else {
        bail!("it lacks its values")
    };
    let number = |item: &Attr| match *item {
        Attr::Number(number) => Ok(number),
        Attr::Bool(truth) => Ok(truth.into()),
        _ => Err(error!("its value {item} is no number")),
    };
    let numbers: Vec<_> = items.iter().map(number).collect::<Result<_>>()?;
    let flat = op.builder.constant(Tensor::from_scalars(dtype, &[numbers.len()], numbers));
    Ok(flat.reshape(op.attr::<Vec<i64>>("shape")?))
}

fn arange<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let is_real = (0..3)
        .any(|position| op.input(position).is_ok_and(|bound| bound.dtype().is_float() && bound.constant().is_some()));
    let like = op.builder.scalar(if is_real { DType::F64 } else { DType::I64 }, 0);
    let (start, end, step) = (op.scalar(0, like)?, op.scalar(1, like)?, op.scalar(2, like)?);
    let stride = op.number(2)?;
    ensure!(stride != 0.0, "the step must not be 0");
    let count = match ceil((end - start).cast(DType::F64) / stride).constant() {
        Some(count) => Dim::from(count.get(0).to_f64() as i64),
        // The bounds are sizes, which may have been cast to floats.
        None => {
            ensure!(stride.fract() == 0.0, "a range between dynamic bounds needs a whole step, but it has {stride}");
            ((op.size(1)? - op.size(0)?) * stride.signum() as i64).div_ceil(stride.abs() as i64)
        }
    };
    one((op.builder.iota(count.maximum(0)).cast_like(like) * step + start).cast(op.dtype()?))
}

fn linspace<'g>(op: &Site<'_, 'g>) -> Result<Values<'g>> {
    let count = op.size(2)?;
    let positions = op.builder.iota(count).cast(DType::F64);
    let (start, end) = (op.scalar(0, positions)?, op.scalar(1, positions)?);
    one((positions * (end - start) / (count - 1).maximum(1) + start).cast(op.dtype()?))
}

/// A seed of 0 is none.
fn seed(op: &Site) -> Result<Option<u64>> {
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
    let (x, upscales) = (op.input(0)?, op.attr::<String>("mode")? == "upscale_in_train");
    if op.attr("is_test")? {
        return one(if upscales { x } else { (x.widened() * (1.0 - op.scalar(2, x.widened())?)).cast_like(x) });
    }
    let seed = op.attr::<bool>("fix_seed")?.then(|| op.attr("seed").map(i64::cast_unsigned)).transpose()?;
    let results = op.call_on(Dropout { stream: op.builder.fresh_stream(), seed }, &[0, 2])?;
    let kept = results[1];
    Ok(values![if upscales { results[0] } else { select(kept, x, 0.0) }, kept.cast(DType::U8)])
}
