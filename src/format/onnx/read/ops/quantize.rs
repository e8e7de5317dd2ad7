//! Quantisation, the products of quantised tensors, and packed codes.

use super::image::convolution;
use super::{Node, Rules, one};
use crate::decomp::image::conv::add_per_channel;
use crate::decomp::linalg::matmul::matmul;
use crate::decomp::quantization::packed::{Packing, dequantize_gguf};
use crate::decomp::quantization::quantize::{
    Dequantize, Quantize, exact_for_products, quantize_dynamically, saturated,
};
use crate::decomp::quantization::round::as_integers;
use crate::error::{Result, ensure};
use crate::ir::{Args, Composite, Expr, Values};
use crate::shape::Shape;
use crate::tensor::DType;

pub const RULES: Rules = &[
    ("ConvInteger", |n| one(integer_conv(n, [0, 2], [1, 3])?)),
    ("DequantizeLinear", dequantize),
    ("DequantizePacked", dequantize_packed),
    ("DynamicQuantizeLinear", |n| Ok(quantize_dynamically(n.x()?).into())),
    ("MatMulInteger", |n| one(integer_matmul(n, [0, 2], [1, 3])?)),
    ("Pack", pack),
    ("QLinearConv", linear_conv),
    ("QLinearMatMul", linear_matmul),
    ("QuantizeLinear", quantize),
    ("Unpack", unpack),
];

fn quantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // It applies to 8-bit floats alone.
    n.ignore(&["saturate"]);
    let stated = n.dtype("output_dtype")?;
    let dtype = n.optional(2).map(Expr::dtype).or(stated).unwrap_or(DType::U8);
    ensure!(stated.is_none_or(|stated| stated == dtype), "output_dtype is not the zero point's dtype, {dtype}");
    n.call(Quantize { dtype, axis: n.or("axis", 1)?, block: n.or("block_size", 0)?, precision: n.dtype("precision")? })
}

fn dequantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let dtype = n.dtype("output_dtype")?.unwrap_or(n.input(1)?.dtype());
    n.call(Dequantize { dtype, axis: n.or("axis", 1)?, block: n.or("block_size", 0)? })
}

/// A parameter with one element, or one for each position of the axis that has `after` axes behind it.
fn along(parameter: Expr, after: usize) -> Expr {
    match parameter.rank() {
        _ if parameter.shape().numel() == 1 => parameter.reshape(Shape::scalar()),
        1 => parameter.unsqueeze(&(1..=after).collect::<Vec<_>>()),
        _ => parameter,
    }
}

/// The input at one position less the zero point at the other.
fn centred<'g>(n: &Node<'_, '_, 'g>, [data, zero]: [usize; 2], after: usize) -> Result<Expr<'g>> {
    let x = n.input(data)?;
    ensure!(matches!(x.dtype(), DType::I8 | DType::U8), "input {data} must be i8 or u8, but it is {}", x.ty());
    let x = x.cast(DType::I32);
    let centred = n.optional(zero).map_or(x, |zero| x - along(zero.cast(DType::I32), after).broadcast_to(x.shape()));
    n.builder.status().map(|()| centred)
}

fn integer_matmul<'g>(n: &Node<'_, '_, 'g>, a: [usize; 2], b: [usize; 2]) -> Result<Expr<'g>> {
    matmul(centred(n, a, 1)?, centred(n, b, 0)?)
}

/// The `conv` primitive takes floats, in which these sums are exact.
fn integer_conv<'g>(n: &Node<'_, '_, 'g>, x: [usize; 2], w: [usize; 2]) -> Result<Expr<'g>> {
    let (x, w) = (centred(n, x, 0)?, centred(n, w, n.input(w[0])?.rank().saturating_sub(1))?);
    let exact = exact_for_products(w.shape().without(&[0]).numel());
    let op = convolution(n, w)?;
    let y = op.decompose(Args::of(&op, n.builder, &[Some(x.cast(exact)), Some(w.cast(exact))]))?[0];
    n.builder.status().map(|()| as_integers(y, DType::I32))
}

/// Turns integer sums into the quantised result, given the two operands' scales.
fn requantized<'g>(n: &Node<'_, '_, 'g>, sums: Expr<'g>, scales: [Expr<'g>; 2]) -> Result<Values<'g>> {
    let (factor, zero) = (scales[0].widened() * scales[1].widened() / along(n.input(6)?, 1).widened(), n.input(7)?);
    ensure!(zero.dtype().is_integer(), "the zero point must be an integer, but it is {}", zero.ty());
    one(saturated(sums.cast_like(factor) * factor, Some(along(zero, 1)), zero.dtype()))
}

fn linear_matmul<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    requantized(n, integer_matmul(n, [0, 2], [3, 5])?, [along(n.input(1)?, 1), along(n.input(4)?, 0)])
}

fn linear_conv<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let sums = integer_conv(n, [0, 2], [3, 5])?;
    let scales = [along(n.input(1)?, 0), along(n.input(4)?, sums.rank() - 2)];
    requantized(n, add_per_channel(sums, n.optional(8)), scales)
}

fn packing(n: &Node) -> Result<Packing> {
    let Some(bits) = n.get::<i64>("bits")? else {
        return Packing::new(n.required("radix")?, n.required("group_size")?);
    };
    ensure!((1..=8).contains(&bits) && n.raw("radix").is_none(), "it needs either 1 to 8 bits or a radix");
    Packing::new(1 << bits, 1)
}

fn check_word(dtype: DType) -> Result<DType> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), "packed words must be u8 or u32, not {dtype}");
    Ok(dtype)
}

fn pack<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, axis, word) = (n.x()?, n.axis(-1)?, check_word(n.dtype("output_type")?.unwrap_or(DType::U8))?);
    one(packing(n)?.pack(x.move_axis(axis, x.rank() - 1), word).move_axis(x.rank() - 1, axis))
}

fn unpack<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let (x, axis) = (n.x()?, n.axis(-1)?);
    check_word(x.dtype())?;
    one(packing(n)?.unpack(x.move_axis(axis, x.rank() - 1), n.size(1)?).move_axis(x.rank() - 1, axis))
}

fn dequantize_packed<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let format: String = n.required("format")?;
    let values = dequantize_gguf(n.x()?, format.strip_prefix("gguf:").unwrap_or(""), n.required("shape")?)?;
    let values = values.ok_or_else(|| n.refuse(format_args!("the format {format:?}")))?;
    one(values.cast(n.dtype("output_dtype")?.unwrap_or(DType::F32)))
}
