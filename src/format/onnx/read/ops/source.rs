//! Ops that make a tensor from nothing or from chance.

use super::{Node, Rules, one};
use crate::decomp::math::elementary::ceil;
use crate::decomp::random::{Bernoulli, Dropout, Multinomial, Normal, Uniform};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Expr, Type, Values};
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};
use crate::values;

pub const RULES: Rules = &[
    ("Bernoulli", |n| n.call(Bernoulli { dtype: drawn(n)?.dtype, stream: n.builder.fresh_stream(), seed: seed(n)? })),
    ("Constant", |n| one(n.builder.constant(constant(n)?))),
    ("ConstantOfShape", constant_of_shape),
    ("Dropout", dropout),
    ("EyeLike", eye_like),
    ("Multinomial", multinomial),
    ("RandomNormal", normal),
    ("RandomNormalLike", normal),
    ("RandomUniform", uniform),
    ("RandomUniformLike", uniform),
    ("Range", range),
];

fn constant(n: &Node) -> Result<Tensor> {
    let Some(&(name, attribute)) = n.attributes.first() else { bail!("it has no value") };
    Ok(match name {
        "value_float" => Tensor::scalar(n.required::<f64>(name)? as f32),
        "value_int" => Tensor::scalar(n.required::<i64>(name)?),
        "value_floats" => Tensor::new(&[attribute.floats.len()], attribute.floats.clone()),
        "value_ints" => Tensor::new(&[attribute.ints.len()], attribute.ints.clone()),
        "value_string" | "value_strings" => return Err(n.refuse("strings")),
        _ => n.tensor(name)?.ok_or_else(|| error!("it has no value"))?,
    })
}

fn constant_of_shape<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let value = n.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
    ensure!(value.numel() == 1, "its value must have one element, but it is {}", Type::of(&value));
    one(n.builder.full(Type::new(value.dtype(), n.shape(0)?), value.get(0)))
}

fn eye_like<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let Type { dtype, shape } = drawn(n)?;
    ensure!(shape.rank() == 2, "x must be a matrix, but its shape is {shape}");
    one((n.builder.positions(shape, 1) - n.builder.positions(shape, 0)).eq(n.or("k", 0i64)?).cast(dtype))
}

fn range<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [start, limit, step] = [n.x()?, n.input(1)?, n.input(2)?].map(|bound| bound.reshape(Shape::scalar()).widened());
    n.builder.status()?;
    if start.dtype().is_float() && [start, limit, step].iter().all(|bound| bound.constant().is_some()) {
        // In the bounds' own precision: 1 to 1.3 by 0.1 has four elements in f64, and three as fractions.
        let count = ceil((limit - start) / step).constant().map_or(f64::NAN, |count| count.get(0).to_f64());
        ensure!(count.is_finite(), "its bounds must be finite, and its step must not be 0");
        return one((n.builder.iota(count.max(0.0) as i64).cast_like(start) * step + start).cast_like(n.x()?));
    }
    let fraction = |bound: Expr| bound.fractions().map(|fractions| fractions[0]).ok_or_else(|| n.unfixed(bound));
    let ([a, b], [c, d], [p, q]) = (fraction(start)?, fraction(limit)?, fraction(step)?);
    ensure!(p != 0, "its step must not be 0");
    // `ceil((c / d - a / b) / (p / q))`, where division rounds down.
    let count = (-((a * d - c * b) * q / (b * d * p))).maximum(0);
    let steps = n.builder.iota(count).cast_like(start);
    let steps = if [p, q] == [Dim::ONE; 2] { steps } else { steps * step };
    one(if a == 0 { steps } else { steps + start }.cast_like(n.x()?))
}

/// The type that the attributes state, with the input's where they do not.
fn drawn(n: &Node) -> Result<Type> {
    let like = n
        .optional(0)
        .map_or_else(|| n.required("shape").map(|shape| Type { dtype: DType::F32, shape }), |x| Ok(x.ty()))?;
    Ok(Type { dtype: n.dtype("dtype")?.unwrap_or(like.dtype), ..like })
}

fn seed(n: &Node) -> Result<Option<u64>> {
    Ok(n.get::<f64>("seed")?.map(|seed| if seed.fract() == 0.0 { seed as i64 as u64 } else { seed.to_bits() }))
}

fn normal<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (Type { dtype, shape }, stream) = (drawn(n)?, n.builder.fresh_stream());
    n.call_on(Normal { shape, dtype, mean: n.or("mean", 0.0)?, std: n.or("scale", 1.0)?, stream, seed: seed(n)? }, &[])
}

fn uniform<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (Type { dtype, shape }, stream) = (drawn(n)?, n.builder.fresh_stream());
    n.call_on(Uniform { shape, dtype, low: n.or("low", 0.0)?, high: n.or("high", 1.0)?, stream, seed: seed(n)? }, &[])
}

fn multinomial<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (samples, dtype) = (n.or("sample_size", 1)?, n.dtype("dtype")?.unwrap_or(DType::I32));
    n.call(Multinomial { samples, dtype, stream: n.builder.fresh_stream(), seed: seed(n)? })
}

fn dropout<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, training) = (n.x()?, n.scalar(2));
    let known = training.map_or(Some(Shape::from([0])), |training| training.sizes());
    if known.is_some_and(|training| training.iter().all(|&training| training == 0)) {
        let mask = Type { dtype: if n.version < 10 { x.dtype() } else { DType::Bool }, ..x.ty() };
        return Ok(values![x, n.builder.full(mask, 1)]);
    }
    let ratio = n.scalar(1).unwrap_or_else(|| n.builder.scalar(DType::F32, 0.5));
    n.call_on(Dropout { stream: n.builder.fresh_stream(), seed: seed(n)? }, &[Some(x), Some(ratio), training])
}
