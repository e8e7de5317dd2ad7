//! Lowered values against fused ones, source node by source node.

use std::cell::LazyCell;

use indexmap::{IndexMap, IndexSet};

use super::difference::{NOISE_MARGIN, coarsest, distances, largest_distance, noise, scale};
use super::{CheckOptions, Lowered, Precision, Reference};
use crate::error::{Error, Result, error};
use crate::ir::{BeforeStep, Graph, Op, Value};
use crate::tensor::{DType, Tensor};

/// Rounding is blamed for a mismatch if the plain evaluator is off by at least this share of what is allowed.
const ROUNDING_SHARE: f64 = 0.1;

pub struct ValueCheck<'a> {
    graph: &'a Graph,
    /// The results of each source node, in order.
    probes: Vec<Value>,
    /// Returns the probes. They change what gets simplified and fused, so the graph itself runs too.
    probed: Lowered<'a>,
    plain: Lowered<'a>,
    /// For each value, the error that it may have, as a share of its scale.
    tolerances: Vec<f64>,
}

impl<'a> ValueCheck<'a> {
    pub fn new(graph: &'a Graph, options: &'a CheckOptions) -> Result<Self> {
        let mut is_result: Vec<_> = graph
            .nodes()
            .iter()
            .map(|node| matches!(node.op, Op::Call(_) | Op::If(_) | Op::Loop(_) | Op::Result(_)))
            .collect();
        for node in graph.nodes() {
            let foreign =
                node.args.iter().filter(|&&arg| graph[arg].origin != node.origin && !graph[arg].args.is_empty());
            foreign.for_each(|&arg| is_result[arg.index()] |= graph.splat(arg).is_none());
        }
        // An i32 may do for all that the graph does with an i64, and still not hold its value.
        if !options.target.has_dtype(DType::I64) {
            let narrowed = graph.iter().filter(|(_, node)| node.ty.dtype == DType::I64);
            narrowed.for_each(|(value, _)| is_result[value.index()] = false);
        }
        graph.outputs().values().for_each(|output| is_result[output.index()] = true);
        let probes: Vec<_> = graph.iter().map(|(value, _)| value).filter(|value| is_result[value.index()]).collect();
        let outputs: IndexMap<_, _> = probes.iter().map(|&probe| (probe.index().to_string(), probe)).collect();
        let probed = Lowered::new(&graph.with_outputs(outputs), options)?;
        let plain = Lowered::new(graph, options)?;
        Ok(Self { graph, probes, probed, plain, tolerances: coarsest(graph, |allowed| allowed.value) })
    }

    /// The largest error as a share of its tensor's scale, if all are within tolerance.
    pub fn run(
        &self,
        inputs: &[Tensor],
        without_kernel: &mut IndexSet<String>,
        before_step: BeforeStep,
    ) -> Result<f64> {
        let seed = self.plain.options.seed;
        let mut reference = Reference { seed, ..Reference::default() };
        let values: Vec<_> = self.probes.iter().chain(self.graph.outputs().values()).copied().collect();
        let fused = reference.values_until(self.graph, inputs, &values, before_step)?;
        without_kernel.extend(reference.without_kernel);
        let lowered = [self.probed.run(inputs)?, self.plain.run(inputs)?].concat();
        let noise = LazyCell::new(|| noise(&self.probed.graph, inputs, seed));

        let mut largest = 0.0f64;
        for (at, &value) in values.iter().enumerate() {
            if lowered[at].shape() != fused[at].shape() {
                let cause =
                    error!("lowered has the shape {:?}, and fused {:?}", lowered[at].shape(), fused[at].shape());
                return Err(self.graph.blame(self.graph[value].origin, cause));
            }
            let error = largest_distance(&lowered[at], &fused[at]);
            let tolerance = self.tolerances[value.index()];
            let mut allowed = tolerance * scale(&fused[at]);
            if error > allowed {
                let noise = noise[self.probes.binary_search(&value).expect("every output is probed")];
                // A perturbation can also flip a `floor`, so noise counts only as much as a scale of 1 would.
                allowed = allowed.max(tolerance.min(allowed + NOISE_MARGIN * noise));
            }
            if error > allowed {
                let mut mismatch = mismatch(&lowered[at], &fused[at], allowed);
                if self.is_rounding(inputs, value, &fused[at], allowed).unwrap_or(false) {
                    mismatch = mismatch.help("they agree in f64, so the cause is rounding or overflow on these inputs");
                }
                return Err(self.graph.blame(self.graph[value].origin, mismatch));
            }
            largest = largest.max(error / allowed * tolerance);
        }
        Ok(largest)
    }

    /// Whether the primitives give the right value in f64, and a wrong one in their own dtypes without the executor.
    fn is_rounding(&self, inputs: &[Tensor], value: Value, fused: &Tensor, allowed: f64) -> Result<bool> {
        let run = |graph: &Graph, precision: Precision| {
            let outputs =
                Reference { seed: self.plain.options.seed, precision, ..Reference::default() }.run(graph, inputs);
            outputs.map(|mut outputs| outputs.remove(0))
        };
        let source = self.graph.with_outputs(IndexMap::from([(String::new(), value)]));
        let primitives = Lowered::new(&source, self.plain.options)?.graph;
        let agree = largest_distance(&run(&primitives, Precision::F64)?, &run(&source, Precision::F64)?) <= allowed;
        Ok(agree && largest_distance(&run(&primitives, Precision::Typed)?, fused) > allowed * ROUNDING_SHARE)
    }
}

fn mismatch(lowered: &Tensor, fused: &Tensor, allowed: f64) -> Error {
    let (worst, _) = distances(lowered, fused).enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    let wrong = distances(lowered, fused).filter(|&error| error > allowed).count();
    let [a, b] = [lowered, fused].map(|x| x.get(worst).to_f64());
    error!(
        "lowered and fused differ by up to {:.3e}, in {wrong} of {} elements\n  element {worst}: lowered {a:.7e}, \
         fused {b:.7e}; the tolerance is {allowed:.1e}",
        (a - b).abs(),
        fused.numel(),
    )
}
