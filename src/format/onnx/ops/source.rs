//! Constants, ranges and identity matrices.

use super::attributes::Spelt;
use super::node::{Node, one};
use super::random::{type_like_input, write_like};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::indexing::bounds::Bounds;
use crate::decomp::indexing::diagonal::Eye;
use crate::decomp::indexing::range::Range;
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Type, Values};
use crate::shape::Shape;
use crate::tensor::{DType, Tensor};
use crate::values;

attributes! {
    Eye { offset: "k" }
}

pub fn declare(ops: &mut Table) {
    ops.op("Constant", |n| {
        one(n.narrow_tensor("value")?.map_or_else(|| constant(n).map(|x| n.builder.constant(x)), Ok)?)
    });
    ops.op("ConstantOfShape", constant_of_shape);
    ops.op("EyeLike", eye_like).writes(write_like::<Eye>);
    ops.op("Range", range).writes(write_range);
}

fn constant(n: &Node) -> Result<Tensor> {
    let forms = ["value", "sparse_value", "value_float", "value_int", "value_floats", "value_ints"];
    if n.raw("value_string").or(n.raw("value_strings")).is_some() {
        return Err(n.refuse("the dtype string"));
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
    if let Some(value) = n.narrow_tensor("value")? {
        return one(value.reshape(Shape::scalar()).broadcast_to(n.shape(0)?));
    }
    let value = n.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
    ensure!(value.numel() == 1, "its value must have one element, but it is {}", Type::of(&value));
    one(n.builder.full(Type::new(value.dtype(), n.shape(0)?), value.get(0)))
}

fn eye_like<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let Type { dtype, shape } = type_like_input(n)?;
    let [rows, columns] = shape[..] else { bail!("x must be a matrix, but its shape is {shape}") };
    n.generate(Eye { rows, columns, dtype, ..Eye::read(n)? }, &[])
}

fn range<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // Half types are stepped in f32, which is its default.
    n.ignore(&["stash_type"]);
    let bounds = Bounds::new(n.x()?, n.input(1)?, n.input(2)?)?;
    // ONNX Runtime and ONNX's evaluator both count in f64, whatever the dtype.
    let count = bounds.count(DType::F64)?;
    n.generate(Range { count }, &bounds.start_and_step())
}

/// A limit fixes the count only for integers with a step that is not 0. Otherwise the op gives the positions alone.
fn write_range<'g>(range: &Range, call: KeptCall<'_, 'g>) -> Written<'g> {
    let [start, step] = ["start", "step"].map(|name| call.args.get(name));
    let count = call.builder().size(range.count);
    let is_exact = start.dtype().is_integer() && step.splat().is_some_and(|step| step.to_f64() != 0.0);
    let inputs = match is_exact {
        true => {
            [start, start.cast_like(count) + count * step.cast_like(count), step].map(|bound| bound.cast_like(count))
        }
        false => [call.builder().size(0), count, call.builder().size(1)],
    };
    let numbers = call.standard().on(inputs).giving(&[Type::new(DType::I64, [range.count])]);
    Some(numbers.map(|numbers| if is_exact { numbers } else { values![Range::at(numbers[0], start, step)] }))
}
