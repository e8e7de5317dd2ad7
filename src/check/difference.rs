//! How far one tensor is from another, and how much of that rounding can explain.

use itertools::Itertools;

use super::allowance::Allowance;
use super::{Precision, Reference};
use crate::error::Result;
use crate::ir::Graph;
use crate::tensor::{Scalar, Tensor};

/// How many perturbed runs measure the noise.
const NOISY_RUNS: u64 = 3;

/// A perturbation, as a share of [`Allowance::value`]: a few units in the last place.
pub const PERTURBATION: f64 = 1.0 / 32.0;

/// How many times the measured noise an error may be.
pub const NOISE_MARGIN: f64 = 8.0;

/// For each value, the largest allowance of its own dtype or of that of anything it is computed from.
pub fn coarsest(graph: &Graph, of: impl Fn(Allowance) -> f64) -> Vec<f64> {
    let mut worst: Vec<f64> = Vec::new();
    for node in graph.nodes() {
        worst.push(node.args.iter().map(|arg| worst[arg.index()]).fold(of(Allowance::of(node.ty.dtype)), f64::max));
    }
    worst
}

/// The largest finite magnitude, but no less than where the dtype starts to lose digits.
pub fn scale(x: &Tensor) -> f64 {
    let least = Allowance::of(x.dtype()).least_scale;
    x.scalars().map(|value| value.to_f64().abs()).filter(|value| value.is_finite()).fold(least, f64::max)
}

/// The distance of each pair of elements. It is infinite for integers that differ, and between finite and not.
pub fn distances<'a>(a: &'a Tensor, b: &'a Tensor) -> impl Iterator<Item = f64> + 'a {
    a.scalars().zip(b.scalars()).map(|pair| match pair {
        (a, b) if a == b => 0.0,
        (Scalar::Float(a), Scalar::Float(b)) if a.is_nan() && b.is_nan() => 0.0,
        (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() && b.is_finite() => (a - b).abs(),
        _ => f64::INFINITY,
    })
}

pub fn largest_distance(a: &Tensor, b: &Tensor) -> f64 {
    distances(a, b).fold(0.0, f64::max)
}

/// For each output, how far it moves when every float on the way is a little off. Where terms cancel, that is far more
/// than the output's own size suggests.
pub fn noise(graph: &Graph, inputs: &[Tensor], seed: u64) -> Vec<f64> {
    let run = |run| {
        let precision = Precision::Perturbed(fastrand::Rng::with_seed(run));
        Reference { seed, precision, ..Reference::default() }.run(graph, inputs)
    };
    // A perturbed index may be out of range, and then nothing is known.
    let runs: Vec<_> = (0..NOISY_RUNS).map(run).collect::<Result<_>>().unwrap_or_default();
    let spread = |output: usize| {
        let pairs = runs.iter().array_combinations();
        pairs.map(|[a, b]| largest_distance(&a[output], &b[output])).reduce(f64::max).unwrap_or(f64::INFINITY)
    };
    (0..graph.outputs().len()).map(spread).collect()
}
