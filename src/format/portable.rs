//! The primitives that neither ONNX nor StableHLO has with our meaning, spelt out in those that both have.

use std::borrow::Cow;
use std::f64::consts::LN_2;

use crate::error::Result;
use crate::ir::{Binary, Builder, Expr, Graph, Node, Prim, Reduce, Scan, Type, select};
use crate::shape::Dim;
use crate::tensor::{DType, Scalar, Stream};
use crate::values;

/// Doubling this often covers every dynamic length below 2^31.
const DYNAMIC_STEPS: u32 = 31;

/// A writer's replacement for a primitive, or `None` to leave it.
pub type Rule<'a> = dyn for<'g> Fn(&'g Builder, &Prim, &[Expr<'g>], Type) -> Option<Expr<'g>> + 'a;

/// The graph with a rule applied to each primitive that is `concerned`. What the rule builds is left as it is.
pub fn rewrite<'a>(graph: &'a Graph, concerned: fn(&Prim, Type) -> bool, rule: &Rule) -> Result<Cow<'a, Graph>> {
    let is_concerned = |node: &Node| node.prim().is_some_and(|prim| concerned(prim, node.ty));
    if !graph.nodes().iter().any(is_concerned) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    let images = builder.replay(graph, &mut |_, node, args| {
        let prim = node.prim().filter(|_| is_concerned(node));
        Ok(prim.and_then(|prim| rule(&builder, prim, args, node.ty)).map(|result| values![result]))
    })?;
    builder.finish_like(graph, &images).map(Cow::Owned)
}

/// Whether [`expand`] may have something to say.
pub fn is_unportable(prim: &Prim, ty: Type) -> bool {
    match prim {
        Prim::Binary(Binary::Div | Binary::Rem | Binary::Pow) => ty.dtype.is_integer(),
        _ => matches!(prim, Prim::Random { .. } | Prim::Scan { .. }),
    }
}

/// Spells out one primitive. `run_seed` gives the seed of the run, as a 0-D u64.
pub fn expand<'g>(
    builder: &'g Builder,
    prim: &Prim,
    args: &[Expr<'g>],
    run_seed: impl FnOnce() -> Expr<'g>,
) -> Option<Expr<'g>> {
    Some(match (prim, args) {
        (Prim::Binary(Binary::Div), &[a, b]) => quotient(a, b),
        (Prim::Binary(Binary::Rem), &[a, b]) => a - quotient(a, b) * b,
        (Prim::Binary(Binary::Pow), &[a, b]) => power(a, b),
        (&Prim::Scan { op, axis }, _) => scan(op, args, axis),
        (&Prim::Random { dtype, shape, stream, seed }, _) => {
            let seed = seed.map_or_else(run_seed, |seed| builder.scalar(DType::U64, seed));
            let key = bits(mix(seed), builder.scalar(DType::U64, stream));
            let words = bits(key, builder.iota(shape.numel()).cast(DType::U64));
            let precision = Stream::precision(dtype) as i32;
            ((words >> (64 - precision)).cast(dtype) * 0.5f64.powi(precision)).reshape(shape)
        }
        _ => return None,
    })
}

/// [`Stream::bits`].
fn bits<'g>(key: Expr<'g>, index: Expr<'g>) -> Expr<'g> {
    mix(key + (index + 1) * Scalar::from(Stream::GAMMA))
}

fn mix(state: Expr) -> Expr {
    Stream::ROUNDS.iter().fold(state, |z, &(shift, multiplier)| (z ^ (z >> shift as i32)) * Scalar::from(multiplier))
}

/// Integer division that never divides by 0 or -1, where a runtime may trap. For both, the quotient is `a b`.
fn quotient<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    if b.splat().is_some_and(|b| !matches!(b, Scalar::Int(0 | -1))) {
        return a / b;
    }
    let traps = if b.dtype().is_unsigned() { b.eq(0) } else { b.eq(0) | b.eq(-1) };
    select(traps, a * b, a / select(traps, 1, b))
}

/// An exact integer power, by squaring: one step for each bit that the exponent may have.
fn power<'g>(base: Expr<'g>, exponent: Expr<'g>) -> Expr<'g> {
    let squares = std::iter::successors(Some(base), |square| Some(square.square()));
    let factors: Vec<_> = match exponent.splat() {
        Some(Scalar::Int(known @ 0..)) => (0..i128::BITS - known.leading_zeros())
            .zip(squares)
            .filter(|(bit, _)| known >> bit & 1 == 1)
            .map(|pair| pair.1)
            .collect(),
        _ => {
            let bits = (0..8 * base.dtype().size()).map(|bit| (exponent & Scalar::Int(1 << bit)).ne(0));
            bits.zip(squares).map(|(set, square)| select(set, square, 1)).collect()
        }
    };
    let product = factors.into_iter().reduce(|a, b| a * b).unwrap_or_else(|| base.full_like(1));
    match exponent.splat() {
        Some(Scalar::Int(0..)) => product,
        // Only 1 and -1 have a reciprocal, and for them the exponent's lowest bit has decided.
        _ => select(exponent.lt(0) & base.abs().ne(1), 0, product),
    }
}

/// A scan by doubling: step k combines each element with the one 2^k before it.
fn scan<'g>(op: Scan, args: &[Expr<'g>], axis: usize) -> Expr<'g> {
    let (mut factor, mut y) = (args[0].widened(), args[args.len() - 1].widened());
    let length = y.dim(axis);
    let steps = length.known().map_or(DYNAMIC_STEPS, |length| (length as u64).next_power_of_two().ilog2());
    for step in 0..steps {
        let distance = Dim::Known(1 << step).minimum(length);
        let earlier =
            |x: Expr<'g>, identity: Scalar| x.narrow(axis, 0, length - distance).pad_axis(axis, distance, 0, identity);
        let combined = |op: Reduce| y.binary(Prim::Binary(op.binary()), earlier(y, op.identity(y.dtype())).into());
        y = match op {
            Scan::Sum => combined(Reduce::Sum),
            Scan::Prod => combined(Reduce::Prod),
            Scan::Max => combined(Reduce::Max),
            Scan::LogSumExp => log_add_exp(y, earlier(y, f64::NEG_INFINITY.into())),
            Scan::Linear => {
                let finished = y.builder().iota(length).lt(distance).broadcast_in(y.shape(), &[axis]);
                let next = y + select(finished, 0, factor) * earlier(y, 0.into());
                factor = factor * earlier(factor, 1.into());
                next
            }
        };
    }
    y.cast_like(args[0])
}

fn log_add_exp<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    // Two equal infinities have no difference.
    select(a.eq(b), a.maximum(b) + LN_2, a.maximum(b) + (-select(a.eq(b), 0, a - b).abs()).exp().log1p())
}
