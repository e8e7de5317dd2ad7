//! Lowered values against fused ones, source node by source node.

use indexmap::{IndexMap, IndexSet};

use super::{CheckOptions, Lowered, Reference};
use crate::error::{Result, bail};
use crate::ir::{Graph, Op, Value};
use crate::tensor::{DType, Scalar, Tensor};

pub struct Check<'a> {
    graph: &'a Graph,
    /// The results of each source node, in order.
    probes: Vec<Value>,
    /// Returns the probes. They change what gets simplified and fused, so the graph itself runs too.
    probed: Lowered<'a>,
    plain: Lowered<'a>,
    /// For each value, the error that it may have, as a share of its scale.
    tolerances: Vec<f64>,
}

/// For each value, the most that a function gives for its own dtype or for that of anything it is computed from.
pub fn coarsest(graph: &Graph, of: impl Fn(DType) -> f64) -> Vec<f64> {
    let mut worst: Vec<f64> = Vec::new();
    for node in graph.nodes() {
        worst.push(node.args.iter().map(|arg| worst[arg.index()]).fold(of(node.ty.dtype), f64::max));
    }
    worst
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        DType::F32 => 5e-5,
        _ => 1e-11,
    }
}

impl<'a> Check<'a> {
    pub fn new(graph: &'a Graph, options: &'a CheckOptions) -> Result<Self> {
        let mut is_result: Vec<_> =
            graph.nodes().iter().map(|node| matches!(node.op, Op::Call(_) | Op::Result(_))).collect();
        for node in graph.nodes() {
            let foreign =
                node.args.iter().filter(|&&arg| graph[arg].origin != node.origin && !graph[arg].args.is_empty());
            foreign.for_each(|&arg| is_result[arg.index()] |= graph.splat(arg).is_none());
        }
        graph.outputs().values().for_each(|output| is_result[output.index()] = true);
        let probes: Vec<_> = graph.iter().map(|(value, _)| value).filter(|value| is_result[value.index()]).collect();
        let outputs: IndexMap<_, _> = probes.iter().map(|&probe| (probe.index().to_string(), probe)).collect();
        let (probed, plain) = (Lowered::new(&graph.with_outputs(outputs), options)?, Lowered::new(graph, options)?);
        Ok(Self { graph, probes, probed, plain, tolerances: coarsest(graph, tolerance) })
    }

    /// The largest error, if all are within tolerance.
    pub fn run(&self, inputs: &[Tensor], without_kernel: &mut IndexSet<String>) -> Result<f64> {
        let mut reference = Reference { seed: self.plain.options.seed, ..Reference::default() };
        let values: Vec<_> = self.probes.iter().chain(self.graph.outputs().values()).copied().collect();
        let fused = reference.values(self.graph, inputs, &values)?;
        without_kernel.extend(reference.without_kernel);
        let lowered = [self.probed.run(inputs)?, self.plain.run(inputs)?].concat();
        itertools::izip!(values, lowered, fused).try_fold(0.0, |largest: f64, (value, lowered, fused)| {
            let error = compare(&lowered, &fused, self.tolerances[value.index()]);
            Ok(largest.max(error.map_err(|cause| self.graph.blame(self.graph[value].origin, cause))?))
        })
    }
}

/// The largest error, as a share of the largest finite fused value, or of 1 if that is more.
fn compare(lowered: &Tensor, fused: &Tensor, tolerance: f64) -> Result<f64> {
    let magnitudes = fused.scalars().map(|value| value.to_f64().abs()).filter(|value| value.is_finite());
    let scale = magnitudes.fold(1.0, f64::max);
    let error = |(a, b): (Scalar, Scalar)| match (a, b) {
        _ if a == b => 0.0,
        (Scalar::Float(a), Scalar::Float(b)) if a.is_nan() && b.is_nan() => 0.0,
        (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() && b.is_finite() => (a - b).abs() / scale,
        _ => f64::INFINITY,
    };
    let errors = || lowered.scalars().zip(fused.scalars()).map(error);
    let (worst, largest) = errors().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    if largest > tolerance {
        let (wrong, [a, b]) =
            (errors().filter(|&error| error > tolerance).count(), [lowered, fused].map(|x| x.get(worst).to_f64()));
        bail!(
            "lowered and fused differ by up to {:.3e}, in {wrong} of {} elements\n  element {worst}: lowered {a:.7e}, \
             fused {b:.7e}; the tolerance is {:.1e}",
            (a - b).abs(),
            fused.numel(),
            tolerance * scale
        );
    }
    Ok(largest)
}
