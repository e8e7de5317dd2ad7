//! The type of a primitive that could not be built.
//!
//! The rule that asked for it carries on, and may look at any axis that the result should have had. So the type has that
//! rank. Its sizes are 1, which fit anything and make every loop short.

use super::{Prim, Type};
use crate::shape::{Dim, MAX_RANK, Shape};
use crate::tensor::DType;

pub fn stand_in_type(prim: &Prim, args: &[Type]) -> Type {
    let rank_of = |position: usize| args.get(position).map_or(0, |ty| ty.shape.rank());
    let widest = (0..args.len()).map(rank_of).max().unwrap_or(0);
    let rank = match prim {
        Prim::Const(tensor) => tensor.shape().len(),
        Prim::Iota(_) => 1,
        Prim::Dim { shape, .. }
        | Prim::Random { shape, .. }
        | Prim::Reshape(shape)
        | Prim::Broadcast { shape, .. }
        | Prim::Slice { sizes: shape, .. }
        | Prim::Pad { low: shape, .. } => shape.rank(),
        Prim::Transpose(permutation) => permutation.len(),
        Prim::Unary(_) | Prim::Cast(_) | Prim::Bitcast(_) | Prim::Binary(_) | Prim::Compare(_) => widest,
        Prim::Bitwise(_) | Prim::Select | Prim::Concat { .. } => widest,
        Prim::Reverse(_) | Prim::Scatter { .. } | Prim::Scan { .. } | Prim::ArgSort { .. } => rank_of(0),
        Prim::Gather { batch, .. } => (rank_of(0) + rank_of(1)).saturating_sub(batch.saturating_add(1)),
        Prim::Reduce { axes, .. } | Prim::Mean { axes } => rank_of(0).saturating_sub(axes.len()),
        Prim::ArgMax { .. } => rank_of(0).saturating_sub(1),
        Prim::Dot(dot) => (rank_of(0) + rank_of(1)).saturating_sub(dot.batch[0].len() + 2 * dot.contract[0].len()),
        Prim::Conv(conv) => conv.size.rank() + 2,
    };
    let data = args.get(usize::from(*prim == Prim::Select)).map_or(DType::I64, |ty| ty.dtype);
    let dtype = if let Prim::Cast(to) | Prim::Bitcast(to) = prim { *to } else { data };
    Type::new(dtype, ones(rank))
}

pub fn ones(rank: usize) -> Shape {
    std::iter::repeat_n(Dim::ONE, rank.min(2 * MAX_RANK)).collect()
}
