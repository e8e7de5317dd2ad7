//! Our generator, written out: a runtime's own would draw other numbers.

use std::borrow::Cow;

use super::Target;
use super::replacement::Situation;
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Loop, Node, Prim, Site};
use crate::shape::Shape;
use crate::tensor::{DType, Scalar, Stream};
use crate::values;

/// The graph with each draw computed from its seed. `run_seed` gives that of the run, as a 0-D u64, outside every region.
pub fn written_out<'a>(graph: &'a Graph, run_seed: impl FnOnce(&Builder) -> Expr) -> Result<Cow<'a, Graph>> {
    if !graph.all_nodes().any(|node| matches!(node.prim(), Some(Prim::Random { .. }))) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    let run_seed = run_seed(&builder);
    let images = builder
        .replay(graph, &mut |site, _| Ok(site.node.prim().and_then(|prim| Some(values![draw(prim, run_seed)?]))))?;
    builder.finish_like(graph, &images).map(Cow::Owned)
}

/// For a target that lacks `random`: the graph with the draws that have a seed of their own computed from it.
pub fn seeded_written_out(graph: &Graph, target: &Target) -> Result<Option<Graph>> {
    let is_lacking = |graph: &Graph, node: &Node| match node.prim() {
        Some(prim @ Prim::Random { seed: Some(_), .. }) => {
            !target.has(&Situation::new(graph, prim, [].into_iter(), node.ty))
        }
        _ => false,
    };
    if !graph.all_nodes().any(|node| is_lacking(graph, node)) {
        return Ok(None);
    }
    let builder = Builder::continuing(graph);
    let unused_seed = builder.scalar(DType::U64, 0);
    let images = builder.replay(graph, &mut |Site { graph, node, .. }, _| {
        Ok(node.prim().filter(|_| is_lacking(graph, node)).and_then(|prim| Some(values![draw(prim, unused_seed)?])))
    })?;
    builder.finish_like(graph, &images).map(Some)
}

/// 48 bits from the one `random` that is left to the runtime.
pub fn seed_from_runtime(builder: &Builder) -> Expr<'_> {
    let bits = Stream::precision(DType::F32) as i32;
    let fresh = Prim::Random { dtype: DType::F32, shape: Shape::from([2]), stream: 0, seed: None };
    let halves = (builder.apply(fresh, &[]) * 2f64.powi(bits)).cast(DType::U64);
    halves.at(0, 0) << bits | halves.at(0, 1)
}

fn draw<'g>(prim: &Prim, run_seed: Expr<'g>) -> Option<Expr<'g>> {
    let &Prim::Random { dtype, shape, stream, seed } = prim else { return None };
    let builder = run_seed.builder();
    let seed = seed.map_or(run_seed, |seed| builder.scalar(DType::U64, seed));
    let key = bits(mix(salt(builder).map_or(seed, |salt| seed + salt)), builder.scalar(DType::U64, stream));
    let words = bits(key, builder.iota(shape.numel()).cast(DType::U64));
    let precision = Stream::precision(dtype) as i32;
    Some(((words >> (64 - precision)).cast(dtype) * 0.5f64.powi(precision)).reshape(shape))
}

/// [`Loop::salt`], of the loops that are being built.
fn salt(builder: &Builder) -> Option<Expr<'_>> {
    builder.loop_indices().into_iter().fold(None, |around, index| {
        let count = index.cast(DType::U64) + 1;
        Some(around.map_or(count, |around| around + count) * Scalar::from(Loop::SALT_FACTOR))
    })
}

/// [`Stream::bits`].
fn bits<'g>(key: Expr<'g>, index: Expr<'g>) -> Expr<'g> {
    mix(key + (index + 1) * Scalar::from(Stream::GAMMA))
}

fn mix(state: Expr) -> Expr {
    Stream::ROUNDS.iter().fold(state, |z, &(shift, multiplier)| (z ^ (z >> shift as i32)) * Scalar::from(multiplier))
}
