//! Random draws.

use super::attributes::{ElementType, Spelling, Spelt};
use super::node::Node;
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::random::{Bernoulli, Dropout, Multinomial, Normal, Uniform};
use crate::error::Result;
use crate::ir::{Attr, AttrValue, Type, Values};
use crate::shape::Shape;
use crate::tensor::DType;
use crate::values;

/// A seed as a float. One that is not whole stands for its bits.
struct FloatSeed;

impl Spelling<Option<u64>> for FloatSeed {
    fn read(&self, n: &Node, name: &str) -> Result<Option<Option<u64>>> {
        let whole = |seed: f64| if seed.fract() == 0.0 { seed as i64 as u64 } else { seed.to_bits() };
        Ok(n.get(name)?.map(|seed| Some(whole(seed))))
    }

    fn write(&self, seed: &Option<u64>) -> Attr {
        seed.map(|seed| seed as f64).to_attr()
    }
}

attributes! {
    Bernoulli { seed: "seed" as FloatSeed, dtype: "dtype" as ElementType }
    Multinomial { seed: "seed" as FloatSeed, dtype: "dtype" as ElementType, samples: "sample_size" }
    Normal { seed: "seed" as FloatSeed, mean: "mean", std: "scale" }
    Uniform { seed: "seed" as FloatSeed, low: "low", high: "high" }
}

pub fn declare(ops: &mut Table) {
    ops.op("Bernoulli", bernoulli).writes_alike::<Bernoulli>();
    ops.op("Dropout", dropout).writes(write_dropout);
    ops.op("Multinomial", |n| n.call(Multinomial { stream: n.builder.fresh_stream(), ..Multinomial::read(n)? }))
        .writes_alike::<Multinomial>();
    ops.op("RandomNormal", |n| normal(n, stated_type(n)?));
    ops.op("RandomNormalLike", |n| normal(n, type_like_input(n)?)).writes(write_like::<Normal>);
    ops.op("RandomUniform", |n| uniform(n, stated_type(n)?));
    ops.op("RandomUniformLike", |n| uniform(n, type_like_input(n)?)).writes(write_like::<Uniform>);
}

fn stated_type(n: &Node) -> Result<Type> {
    Ok(Type { dtype: n.dtype("dtype")?.unwrap_or(DType::F32), shape: n.required("shape")? })
}

/// The input's type, unless an attribute states another dtype.
pub fn type_like_input(n: &Node) -> Result<Type> {
    let like = n.x()?.ty();
    Ok(Type { dtype: n.dtype("dtype")?.unwrap_or(like.dtype), ..like })
}

fn bernoulli<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.call(Bernoulli { dtype: type_like_input(n)?.dtype, stream: n.builder.fresh_stream(), ..Bernoulli::read(n)? })
}

fn normal<'g>(n: &Node<'_, '_, 'g>, Type { dtype, shape }: Type) -> Result<Values<'g>> {
    n.call_on(Normal { shape, dtype, stream: n.builder.fresh_stream(), ..Normal::read(n)? }, &[])
}

fn uniform<'g>(n: &Node<'_, '_, 'g>, Type { dtype, shape }: Type) -> Result<Values<'g>> {
    n.call_on(Uniform { shape, dtype, stream: n.builder.fresh_stream(), ..Uniform::read(n)? }, &[])
}

/// An op that takes the type of its result from an input.
pub fn write_like<'g, Op: Spelt>(op: &Op, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish(call.standard_of(op).on([call.builder().full(call.types[0], 0)]))
}

fn dropout<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let seed = FloatSeed.read(n, "seed")?.flatten();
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

fn write_dropout<'g>(dropout: &Dropout, call: KeptCall<'_, 'g>) -> Written<'g> {
    let training = call.args.optional("training").unwrap_or_else(|| call.builder().scalar(DType::Bool, true));
    call.finish(call.standard().on([call.x(), call.args.get("ratio"), training]).with("seed", &dropout.seed))
}
