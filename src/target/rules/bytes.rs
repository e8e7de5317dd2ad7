//! `dot` and `conv` on bytes, for a runtime that has them for one kind of byte, or not at all.

use super::contraction::{placed, reach};
use super::products::conv_by_dot;
use crate::decomp::quantization::centred::centred_product;
use crate::ir::{Conv, Dot, Expr, Prim};
use crate::shape::Dim;
use crate::target::rule::Operation;
use crate::tensor::DType;

/// The most products of bytes whose every partial sum is exact in f32.
const EXACT_TERMS: i64 = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

fn kinds(op: &Operation) -> Option<[DType; 2]> {
    op.prim.multiplies_bytes(op.dtype()).then(|| [0, 1].map(|side| op.args[side].dtype()))
}

/// For a runtime with no product of bytes.
pub fn widened<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    kinds(op).map(|_| in_wider_dtypes(op))
}

/// For a runtime that may saturate a sum of products with a signed byte.
pub fn unsigned<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    kinds(op).filter(|&kinds| kinds != [DType::U8; 2]).map(|kinds| in_bytes(op, kinds, DType::U8))
}

/// For a runtime that needs both operands to have one dtype.
pub fn alike<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    kinds(op).filter(|[a, b]| a != b).map(|kinds| in_bytes(op, kinds, kinds[1]))
}

/// The product with no operand of bytes. The operands may already be held in wider integers.
pub fn in_wider_dtypes<'g>(op: &Operation<'_, 'g>) -> Expr<'g> {
    let integers = [0, 1].map(|side| op.args[side].cast(DType::I32));
    match op.prim {
        Prim::Dot(dot) => op.builder.apply(Prim::Dot(Dot { wide: false, ..(**dot).clone() }.into()), &integers),
        _ if op.args[1].shape().without(&[0]).numel().surely_at_most(EXACT_TERMS) => op.computed_in(DType::F32),
        // Only a filter of dynamic size is no dot.
        _ => conv_by_dot(&Operation { args: &integers, limits: Default::default(), ..*op })
            .unwrap_or_else(|| op.map_data(|x| x.cast(DType::F64)).cast(DType::I64).cast(DType::I32)),
    }
}

/// The product on bytes of the dtype `to`. The operands have the values of these kinds, and one of the other kind moves by 128.
pub fn in_bytes<'g>(op: &Operation<'_, 'g>, kinds: [DType; 2], to: DType) -> Expr<'g> {
    let offset = if to == DType::U8 { 128 } else { -128 };
    let zeros = kinds.map(|kind| (kind != to).then(|| op.builder.scalar(DType::I32, offset)));
    let (product, a) = match op.prim {
        Prim::Conv(conv) if zeros[0].is_some() => {
            let padded = placed(op.args[0], conv.pads, reach(conv, &conv.size, op.args[1].shape()));
            (Prim::Conv(Conv { pads: conv.pads.map(|_| Dim::ZERO), ..(**conv).clone() }.into()), padded)
        }
        product => (product.clone(), op.args[0]),
    };
    let moved = |x: Expr<'g>, zero: Option<Expr<'g>>| zero.map_or(x, |zero| x.cast(DType::I32) + zero).cast(to);
    centred_product(&product, [moved(a, zeros[0]), moved(op.args[1], zeros[1])], zeros)
}
