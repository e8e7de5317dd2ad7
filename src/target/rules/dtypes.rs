//! Computing in a dtype for which the runtime has a kernel, and casts that give our values.

use crate::ir::{Binary, Expr, Prim, Reduce, Unary, select};
use crate::shape::Dim;
use crate::target::rule::Operation;
use crate::tensor::DType;

/// Rounds to f16 and bf16 through f32, as `cast` does. A runtime may round only once.
pub fn cast_through_f32<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Cast(to), &[x]) = (op.prim, op.args) else { return None };
    (to.is_half() && x.dtype() != DType::F32).then(|| x.cast(DType::F32).cast(to))
}

/// For a runtime that leaves NaN and values out of range undefined in a cast to an integer.
pub fn saturating_cast<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let (&Prim::Cast(to), &[x]) = (op.prim, op.args) else { return None };
    (x.dtype().is_float() && to.is_integer()).then(|| {
        let x = x.widened();
        // The highest integer may round up as a float, so it is no bound to clamp to.
        let beyond = x.ge(to.highest());
        let truncated = select(beyond | x.is_nan(), 0, x.maximum(to.lowest())).cast(to);
        select(beyond, to.highest(), truncated)
    })
}

/// For a runtime that has no kernels for f16 and bf16, or skips the rounding between two of them.
pub fn halves_in_f32<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let needs_kernel = match op.prim {
        Prim::Unary(_) | Prim::Binary(_) | Prim::Compare(_) | Prim::Bitwise(_) | Prim::Select => true,
        Prim::Reduce { .. } | Prim::Mean { .. } | Prim::Scan { .. } | Prim::Dot(_) | Prim::Conv(_) => true,
        Prim::ArgMax { .. } | Prim::ArgSort { .. } | Prim::Pad { .. } | Prim::Scatter { .. } => true,
        Prim::Const(_) | Prim::Iota(_) | Prim::Dim { .. } | Prim::Random { .. } => false,
        Prim::Cast(_) | Prim::Bitcast(_) | Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } => false,
        Prim::Slice { .. } | Prim::Concat { .. } | Prim::Reverse(_) | Prim::Gather { .. } => false,
    };
    (needs_kernel && op.dtype().is_half()).then(|| op.computed_in(DType::F32))
}

/// For a runtime that would round f16 and bf16 after each element that it combines.
pub fn accumulate_in_f32<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let accumulates = matches!(op.prim, Prim::Reduce { .. } | Prim::Scatter { combine: Some(_), .. });
    (accumulates && op.dtype().is_half()).then(|| op.computed_in(DType::F32))
}

/// For a runtime that cannot reduce an empty axis of bools.
pub fn reduce_bools_in_u8<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    (matches!(op.prim, Prim::Reduce { .. }) && op.dtype() == DType::Bool).then(|| op.computed_in(DType::U8))
}

/// For a runtime that cannot order u64. With its top bit flipped, it is in the order of an i64.
pub fn order_u64_as_i64<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let flipped = || op.map_data(|x| x.cast(DType::I64) ^ i64::MIN);
    match op.prim {
        _ if op.dtype() != DType::U64 => None,
        Prim::ArgMax { .. } | Prim::ArgSort { .. } => Some(flipped()),
        Prim::Binary(Binary::Max | Binary::Min) | Prim::Reduce { op: Reduce::Max | Reduce::Min, .. } => {
            Some((flipped() ^ i64::MIN).cast(DType::U64))
        }
        _ => None,
    }
}

/// For a runtime that has some kernels only for i32 and i64. Sums and products still wrap as they should.
pub fn integers_in_i32_or_i64<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let dtype = op.dtype();
    let wide = match dtype {
        DType::Bool | DType::I8 | DType::I16 | DType::U8 | DType::U16 => DType::I32,
        DType::U32 | DType::U64 => DType::I64,
        DType::I32 | DType::I64 | DType::F16 | DType::BF16 | DType::F32 | DType::F64 => return None,
    };
    let lacks_kernel = match *op.prim {
        Prim::Unary(unary) => unary != Unary::Not,
        Prim::Binary(binary) => matches!(binary, Binary::Max | Binary::Min),
        Prim::Compare(_) | Prim::Scatter { .. } => dtype == DType::Bool,
        Prim::Reduce { op: Reduce::Max | Reduce::Min, .. } | Prim::ArgMax { .. } => dtype != DType::U8,
        Prim::Dot(ref dot) => !dot.wide,
        Prim::Reduce { .. } | Prim::Scan { .. } | Prim::ArgSort { .. } => true,
        Prim::Select | Prim::Pad { .. } => true,
        Prim::Const(_) | Prim::Iota(_) | Prim::Dim { .. } | Prim::Random { .. } | Prim::Bitwise(_) => false,
        Prim::Cast(_) | Prim::Bitcast(_) | Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } => false,
        Prim::Slice { .. } | Prim::Concat { .. } | Prim::Reverse(_) | Prim::Gather { .. } => false,
        Prim::Mean { .. } | Prim::Conv(_) => false,
    };
    let y = lacks_kernel.then(|| op.map_data(|x| x.cast(wide)))?;
    let y = match *op.prim {
        // Over nothing, the wide type's identity is not this type's.
        Prim::Reduce { op: extreme @ (Reduce::Max | Reduce::Min), ref axes }
            if !Dim::ONE.surely_at_most(op.args[0].shape().pick(axes).numel()) =>
        {
            y.binary(Prim::Binary(extreme.binary()), extreme.identity(dtype).into())
        }
        _ => y,
    };
    Some(y.cast(op.ty.dtype))
}

/// For a runtime that moves every dtype and has logic on bools, but computes on nothing else below 32 bits.
pub fn in_32_bits_or_more<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let dtype = op.dtype();
    let has_kernel = match op.prim {
        Prim::Const(_) | Prim::Cast(_) | Prim::Bitcast(_) | Prim::Reshape(_) | Prim::Broadcast { .. } => true,
        Prim::Slice { .. } | Prim::Concat { .. } | Prim::Transpose(_) => true,
        Prim::Unary(_) | Prim::Bitwise(_) | Prim::Select | Prim::Reduce { .. } => dtype == DType::Bool,
        _ => false,
    };
    let wide = if dtype.is_float() { DType::F32 } else { DType::I32 };
    (!has_kernel && dtype.size() < wide.size()).then(|| op.computed_in(wide))
}

/// For a runtime that only combines bools by logic. f32 is the dtype that every kernel has.
pub fn bools_as_numbers<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    let as_numbers = || op.map_data(|x| x.cast(DType::F32));
    match op.prim {
        _ if op.dtype() != DType::Bool => None,
        Prim::Compare(_) => Some(as_numbers()),
        // The maximum of nothing is below 0.
        Prim::Reduce { .. } => Some(as_numbers().gt(0)),
        Prim::Select | Prim::Pad { .. } | Prim::Gather { .. } | Prim::Scatter { .. } => {
            Some(as_numbers().cast(DType::Bool))
        }
        _ => None,
    }
}
