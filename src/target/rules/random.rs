//! Our generator, written out: a runtime's own would draw other numbers.

use crate::ir::{Builder, Expr, Prim};
use crate::shape::Shape;
use crate::target::rule::Operation;
use crate::tensor::{DType, Scalar, Stream};

/// Without a seed of its own, a draw takes 48 bits from the one `random` that is left to the runtime.
pub fn seeded_by_runtime<'g>(op: &Operation<'_, 'g>) -> Option<Expr<'g>> {
    draw(op.builder, op.prim, || {
        let bits = Stream::precision(DType::F32) as i32;
        let fresh = Prim::Random { dtype: DType::F32, shape: Shape::from([2]), stream: 0, seed: None };
        let halves = (op.builder.apply(fresh, &[]) * 2f64.powi(bits)).cast(DType::U64);
        halves.at(0, 0) << bits | halves.at(0, 1)
    })
}

/// The numbers of a `random`. `run_seed` gives the seed of the run, as a 0-D u64.
pub fn draw<'g>(builder: &'g Builder, prim: &Prim, run_seed: impl FnOnce() -> Expr<'g>) -> Option<Expr<'g>> {
    let &Prim::Random { dtype, shape, stream, seed } = prim else { return None };
    let seed = seed.map_or_else(run_seed, |seed| builder.scalar(DType::U64, seed));
    let key = bits(mix(seed), builder.scalar(DType::U64, stream));
    let words = bits(key, builder.iota(shape.numel()).cast(DType::U64));
    let precision = Stream::precision(dtype) as i32;
    Some(((words >> (64 - precision)).cast(dtype) * 0.5f64.powi(precision)).reshape(shape))
}

/// [`Stream::bits`].
fn bits<'g>(key: Expr<'g>, index: Expr<'g>) -> Expr<'g> {
    mix(key + (index + 1) * Scalar::from(Stream::GAMMA))
}

fn mix(state: Expr) -> Expr {
    Stream::ROUNDS.iter().fold(state, |z, &(shift, multiplier)| (z ^ (z >> shift as i32)) * Scalar::from(multiplier))
}
