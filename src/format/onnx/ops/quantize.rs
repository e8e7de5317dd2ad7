//! Quantisation, the matrix products of quantised tensors, and packed codes.

use super::attributes::Spelt;
use super::node::{Node, one};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::quantization::narrow::Format;
use crate::decomp::quantization::packed::Packing;
use crate::decomp::quantization::products::{IntegerMatMul, QuantizedMatMul};
use crate::decomp::quantization::quantize::{Dequantize, DynamicQuantize, Quantize};
use crate::error::{Result, ensure};
use crate::format::gguf;
use crate::ir::{Expr, Values};
use crate::shape::Shape;
use crate::tensor::DType;

attributes! {
    Dequantize { axis: "axis", block: "block_size" }
    DynamicQuantize {}
    IntegerMatMul {}
    Quantize { axis: "axis", block: "block_size" }
    QuantizedMatMul {}
}

pub fn declare(ops: &mut Table) {
    ops.op("DequantizeLinear", dequantize).writes(write_dequantize);
    ops.op("DequantizePacked", dequantize_packed);
    ops.alike::<DynamicQuantize>("DynamicQuantizeLinear");
    ops.alike::<IntegerMatMul>("MatMulInteger");
    ops.op("Pack", pack);
    ops.alike::<QuantizedMatMul>("QLinearMatMul");
    ops.op("QuantizeLinear", quantize).writes(write_quantize);
    ops.op("Unpack", unpack);
}

pub fn quantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let stated_format = n.named_format("output_dtype")?;
    let format = if n.optional(2).is_some() { n.format(2) } else { stated_format };
    let stated = stated_format.map_or_else(|| n.dtype("output_dtype"), |format| Ok(Some(format.dtype())))?;
    let dtype = n.optional(2).map(Expr::dtype).or(stated).unwrap_or(DType::U8);
    let name = format.map_or(dtype.name(), Format::name);
    let agree = stated.is_none_or(|stated| (stated, stated_format) == (dtype, format));
    ensure!(agree, "output_dtype is not the zero point's dtype, {name}");
    // It applies to 8-bit floats alone.
    let saturate = n.flag("saturate", true)? || format.is_none();
    n.gives(format);
    n.call(Quantize { dtype, format, saturate, precision: n.dtype("precision")?, ..Quantize::read(n)? })
}

fn write_quantize<'g>(quantize: &Quantize, call: KeptCall<'_, 'g>) -> Written<'g> {
    if quantize.format.is_some() {
        return None;
    }
    let is_mixed = quantize.precision.is_some() || call.x().dtype() != call.args.get("scale").dtype();
    let op = call.standard_of(quantize).since_if(is_mixed, 23).with_dtype("output_dtype", quantize.dtype);
    call.finish(quantize.precision.into_iter().fold(op, |op, precision| op.with_dtype("precision", precision)))
}

pub fn dequantize<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.call(Dequantize { dtype: n.dtype("output_dtype")?.unwrap_or(n.input(1)?.dtype()), ..Dequantize::read(n)? })
}

fn write_dequantize<'g>(dequantize: &Dequantize, call: KeptCall<'_, 'g>) -> Written<'g> {
    let has_own_dtype = |zero: Expr| zero.dtype() != call.x().dtype();
    if call.x().dtype().is_float() || call.args.optional("zero").is_some_and(has_own_dtype) {
        return None;
    }
    let scale = call.args.get("scale");
    let zero = call.args.optional("zero").map(|zero| match zero.shape().numel() == 1 {
        true => zero.reshape(Shape::scalar()).broadcast_to(scale.shape()),
        false => zero,
    });
    let is_mixed = dequantize.dtype != call.args.get("scale").dtype();
    let op = call.standard_of(dequantize).on([Some(call.x()), Some(scale), zero]).since_if(is_mixed, 23);
    call.finish(if is_mixed { op.with_dtype("output_dtype", dequantize.dtype) } else { op })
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
    let x = n.x()?;
    let axis = n.axis(-1)?;
    let word = check_word(n.dtype("output_type")?.unwrap_or(DType::U8))?;
    one(packing(n)?.pack(x.move_axis(axis, x.rank() - 1), word).move_axis(x.rank() - 1, axis))
}

fn unpack<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let axis = n.axis(-1)?;
    check_word(x.dtype())?;
    one(packing(n)?.unpack(x.move_axis(axis, x.rank() - 1), n.size(1)?).move_axis(x.rank() - 1, axis))
}

fn dequantize_packed<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let format: String = n.required("format")?;
    let values = gguf::dequantize(n.x()?, format.strip_prefix("gguf:").unwrap_or(""), n.required("shape")?)?;
    let values = values.ok_or_else(|| n.refuse(format_args!("the format {format:?}")))?;
    one(values.cast(n.dtype("output_dtype")?.unwrap_or(DType::F32)))
}
