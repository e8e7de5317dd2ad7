//! Ops that make a tensor from nothing or from chance.

use super::{Node, Rules, one};
use crate::decomp::indexing::range::Bounds;
use crate::decomp::random::{Bernoulli, Dropout, Multinomial, Normal, Uniform};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Type, Values};
use crate::shape::Shape;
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
    let forms = ["value", "sparse_value", "value_float", "value_int", "value_floats", "value_ints"];
    if n.raw("value_string").or(n.raw("value_strings")).is_some() {
        return Err(n.refuse("strings"));
    }
    let Some((name, attribute)) = forms.into_iter().find_map(|name| Some((name, n.raw(name)?))) else {
        bail!("it has no value")
    };
    Ok(match name {
        "value_float" => Tensor::scalar(n.required::<f64>(name)? as f32),
        "value_int" => Tensor::scalar(n.required::<i64>(name)?),
        "value_floats" => Tensor::new(&[attribute.floats.len()], attribute.floats.clone()),
        "value_ints" => Tensor::new(&[attribute.ints.len()], attribute.ints.clone()),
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
    // Half types are stepped in f32, which is its default.
    n.ignore(&["stash_type"]);
    let bounds = Bounds::new(n.x()?, n.input(1)?, n.input(2)?)?;
    // ONNX Runtime and ONNX's evaluator both count in f64, whatever the dtype.
    let count = bounds.count(DType::F64)?.map_err(|bound| n.unfixed(bound))?;
    one(bounds.steps(count))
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
    let x = n.x()?;
    let seed = seed(n)?;
    let stated = |ratio: f64| n.builder.scalar(DType::F32, ratio);
    let (ratio, training) = match n.version {
        ..7 => (stated(n.or("ratio", 0.5)?), Some(n.builder.scalar(DType::Bool, !n.flag("is_test", false)?))),
        7..12 => (stated(n.or("ratio", 0.5)?), None),
        12.. => (n.scalar(1).unwrap_or_else(|| stated(0.5)), n.scalar(2)),
    };
    let mask = Type { dtype: if n.version < 10 { x.dtype() } else { DType::Bool }, ..x.ty() };
    let known = training.map_or(Some(Shape::from([0])), |training| training.sizes());
    if known.is_some_and(|training| training.iter().all(|&training| training == 0)) {
        return Ok(values![x, n.builder.full(mask, 1)]);
    }
    let results = n.call_on(Dropout { stream: n.builder.fresh_stream(), seed }, &[Some(x), Some(ratio), training])?;
    Ok(values![results[0], results[1].cast(mask.dtype)])
}
