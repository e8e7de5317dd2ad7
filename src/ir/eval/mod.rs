//! The plain evaluator, which defines what each primitive means.
//!
//! It computes element by element, floats in f64 and integers exactly, and rounds each result to its dtype once.

mod along;
mod contraction;
mod element;
mod movement;

pub use self::along::log_add_exp;
pub use self::element::{binary, bitwise, unary};
use super::{Prim, Type};
use crate::error::{Result, ensure, error};
use crate::process;
use crate::shape::Shape;
use crate::tensor::{Scalar, Stream, Tensor};

/// Evaluates a primitive. Its sizes and those of `ty`, the type of its result, are known, and `random` has its seed.
pub fn eval(prim: &Prim, args: &[Tensor], ty: Type) -> Result<Tensor> {
    let shape = &known(ty.shape)?;
    let numel = shape.iter().product::<usize>();
    Tensor::check_room(ty.dtype, shape)?;
    let fill =
        |element: &mut dyn FnMut(usize) -> Scalar| Tensor::from_scalars(ty.dtype, shape, (0..numel).map(element));
    if let Prim::Gather { axis, .. } | Prim::Scatter { axis, .. } = *prim {
        movement::check_indices(&args[1], args[0].shape()[axis])?;
    }
    if numel == 0 {
        return Ok(fill(&mut |_| Scalar::Int(0)));
    }
    let working = working_bytes(prim, args, numel);
    ensure!(process::can_allocate(working), "there is not enough memory to evaluate {} to {ty}", prim.name());
    let operand = |position: usize, index: usize| args[position].get(index);
    Ok(match *prim {
        Prim::Const(ref tensor) => tensor.clone(),
        Prim::Iota(_) => fill(&mut |index| Scalar::Int(index as i128)),
        Prim::Dim { values, .. } => Tensor::new(shape, known_signed(values)?),
        Prim::Random { dtype, stream, seed, .. } => {
            let stream = Stream::new(seed.ok_or_else(|| error!("random has no seed"))?, stream);
            fill(&mut |index| stream.uniform(index as u64, dtype).into())
        }
        Prim::Unary(op) => fill(&mut |i| element::unary(op, operand(0, i), ty.dtype)),
        Prim::Cast(dtype) => args[0].cast(dtype),
        Prim::Bitcast(dtype) => Tensor::from_bytes(dtype, shape, args[0].bytes().clone())?,
        Prim::Binary(op) => fill(&mut |i| element::binary(op, operand(0, i), operand(1, i))),
        Prim::Compare(op) => fill(&mut |i| element::compare(op, operand(0, i), operand(1, i)).into()),
        Prim::Bitwise(op) => fill(&mut |i| element::bitwise(op, operand(0, i).into(), operand(1, i).into())),
        Prim::Select => fill(&mut |i| operand(if operand(0, i) == Scalar::Int(1) { 1 } else { 2 }, i)),
        Prim::Reshape(_) => args[0].reshape(shape),
        Prim::Transpose(ref permutation) => movement::transpose(&args[0], permutation),
        Prim::Broadcast { ref axes, .. } => movement::broadcast(&args[0], shape, axes),
        Prim::Slice { starts, ref steps, .. } => movement::slice(&args[0], &known(starts)?, shape, steps),
        Prim::Pad { low, .. } => movement::pad(&args[0], &args[1], &known(low)?, shape),
        Prim::Concat { axis } => movement::concat(args, axis, shape),
        Prim::Reverse(ref axes) => movement::reverse(&args[0], axes),
        Prim::Gather { axis, batch } => movement::gather(&args[0], &args[1], axis, batch, shape),
        Prim::Scatter { axis, batch, combine } => movement::scatter(args, axis, batch, combine),
        Prim::Reduce { op, ref axes } => {
            along::reduce_rows(&args[0], axes, ty.dtype, |row| along::reduce(op, row, ty.dtype))
        }
        Prim::Mean { ref axes } => along::reduce_rows(&args[0], axes, ty.dtype, along::mean),
        Prim::ArgMax { axis } => along::reduce_rows(&args[0], &[axis], ty.dtype, along::argmax),
        Prim::Scan { op, axis } => along::map(args, axis, ty.dtype, |rows| along::scan(op, rows)),
        Prim::ArgSort { axis } => along::map(args, axis, ty.dtype, |rows| along::argsort(&rows[0])),
        Prim::Dot(ref dot) => contraction::dot(dot, args, shape),
        Prim::Conv(ref conv) => contraction::conv(conv, &known_signed(conv.pads)?, args, shape),
    })
}

/// About the most memory that evaluating a primitive holds at once, beside its operands.
fn working_bytes(prim: &Prim, args: &[Tensor], results: usize) -> usize {
    let elements = results + args.iter().map(Tensor::numel).sum::<usize>();
    let rows = |axes: &[usize]| {
        let row: usize = axes.iter().map(|&axis| args[0].shape()[axis]).product();
        // The operands and the result are transposed, and each has a row of scalars.
        2 * elements * size_of::<f64>() + (args.len() + 1) * row * size_of::<Scalar>()
    };
    match *prim {
        Prim::Reduce { ref axes, .. } | Prim::Mean { ref axes } => rows(axes),
        Prim::ArgMax { axis } | Prim::Scan { axis, .. } | Prim::ArgSort { axis } => rows(&[axis]),
        Prim::Scatter { .. } => results * size_of::<Scalar>(),
        Prim::Dot(_) | Prim::Conv(_) => 2 * elements * size_of::<f64>(),
        Prim::Const(_) | Prim::Iota(_) | Prim::Dim { .. } | Prim::Random { .. } => 0,
        Prim::Unary(_) | Prim::Cast(_) | Prim::Bitcast(_) | Prim::Binary(_) => 0,
        Prim::Compare(_) | Prim::Bitwise(_) | Prim::Select => 0,
        Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } | Prim::Slice { .. } | Prim::Pad { .. } => 0,
        Prim::Concat { .. } | Prim::Reverse(_) | Prim::Gather { .. } => 0,
    }
}

fn known(dims: Shape) -> Result<Vec<usize>> {
    dims.known().ok_or_else(|| error!("the sizes {dims} must be known and not negative"))
}

fn known_signed(dims: Shape) -> Result<Vec<i64>> {
    dims.iter().map(|dim| dim.require_known("a size")).collect()
}
