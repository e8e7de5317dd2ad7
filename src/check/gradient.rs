//! Gradient graphs against central differences of the fused kernels, taken in f64.
//!
//! With `L = Σ cotangent · output` and a random direction `v` for one input, `gradient · v` must be `dL/dv`.

use std::cell::LazyCell;

use rustc_hash::FxHashMap;

use super::difference::{NOISE_MARGIN, coarsest, noise};
use super::inputs::draw;
use super::reference::Stopped;
use super::straight_through::linearised;
use super::{CheckOptions, Lowered, Precision, Reference};
use crate::error::{Error, Result, ensure};
use crate::ir::{Graph, Op, Run, Type, Value};
use crate::tensor::{DType, Tensor};
use crate::vjp::{GradOptions, Selection, differentiate};

/// Rounding costs a difference `1e-16 / STEP`, and curvature `STEP^2`. A kink within the step is rarely met.
const STEP: f64 = 1e-7;

/// The ratio of a second step to the first, to see how noisy a difference is.
const OTHER_STEP: f64 = 0.7;

/// What rounding can add to a difference, for each unit of `Σ |cotangent · output|`.
const NOISE: f64 = 1e-15 / STEP;

pub struct GradientCheck<'a> {
    graph: &'a Graph,
    /// The function that is measured, and what of it.
    smooth: Graph,
    selection: Selection,
    lowered: Lowered<'a>,
    tolerance: f64,
}

impl<'a> GradientCheck<'a> {
    pub fn new(graph: &'a Graph, grad: &GradOptions, options: &'a CheckOptions) -> Result<Self> {
        let lowered = Lowered::new(&differentiate(graph, &Selection::new(graph, grad)?)?, options)?;
        let smooth = linearised(graph)?.unwrap_or_else(|| graph.clone());
        let selection = Selection::new(&smooth, grad)?;
        Ok(Self {
            graph,
            smooth,
            selection,
            lowered,
            tolerance: coarsest(graph, |allowed| allowed.gradient).into_iter().fold(0.0, f64::max),
        })
    }

    /// The largest error, if all are within tolerance. Otherwise it names the first call whose own gradient is off.
    /// `None` if the outputs are not finite around these inputs, so that there is no slope to measure.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Option<f64>> {
        self.compare(inputs).map_err(|error| self.first_wrong_call(inputs).unwrap_or(error))
    }

    fn compare(&self, inputs: &[Tensor]) -> Result<Option<f64>> {
        let Self { smooth: graph, selection: Selection { wrt, of }, lowered, .. } = self;
        let seed = lowered.options.seed;
        let values: Vec<_> = of.iter().chain(wrt).map(|target| target.value).collect();
        let shapes: FxHashMap<_, _> = values.iter().copied().zip(shapes(graph, inputs, &values, seed)?).collect();
        let mut random = fastrand::Rng::with_seed(!seed);
        let mut like = |value: Value, dtype| draw(&mut random, dtype, &shapes[&value], -1.0..1.0);
        let cotangents: Vec<_> = of.iter().map(|output| like(output.value, graph[output.value].ty.dtype)).collect();
        let given = [inputs, &cotangents].concat();
        let gradients = lowered.run(&given)?.split_off(graph.outputs().len());
        let noise = LazyCell::new(|| noise(&lowered.graph, &given, seed).split_off(graph.outputs().len()));

        let mut measure = Measure::new(graph, &self.selection, inputs, &cotangents, seed)?;
        let mut largest = 0.0f64;
        for (at, (leaf, gradient)) in wrt.iter().zip(&gradients).enumerate() {
            let direction = like(leaf.value, DType::F64);
            let Slope { value: expected, rounding } = measure.slope(leaf.value, &direction, STEP)?;
            if !expected.is_finite() {
                return Ok(None);
            }
            let found: f64 = floats(gradient).zip(floats(&direction)).map(|(slope, v)| slope * v).sum();
            let error = (found - expected).abs();
            let norm = floats(gradient).map(|slope| slope * slope).sum::<f64>().sqrt();
            let mut allowed = self.tolerance * norm + rounding;
            if error > allowed {
                // Where terms cancel, both slopes are noisier than their size suggests, but no more than at a norm of 1.
                let of_derived = noise[at] * (gradient.numel() as f64).sqrt();
                let of_measured = (measure.slope(leaf.value, &direction, STEP * OTHER_STEP)?.value - expected).abs();
                allowed =
                    allowed.max((self.tolerance + rounding).min(allowed + NOISE_MARGIN * (of_derived + of_measured)));
            }
            ensure!(
                found.is_finite() && error <= allowed,
                "the gradient for {:?} differs from central differences by {error:.3e}\n  along a random direction: \
                 derived {found:.7e}, measured {expected:.7e}; the tolerance is {allowed:.1e}",
                leaf.name
            );
            largest = largest.max(if error == 0.0 { 0.0 } else { error / norm.max(allowed / self.tolerance) });
        }
        Ok(Some(largest))
    }

    /// Checks each call alone, on the operands that it had.
    fn first_wrong_call(&self, inputs: &[Tensor]) -> Option<Error> {
        let graph = self.graph;
        let options = self.lowered.options;
        let mut reference = Reference { seed: options.seed, ..Reference::default() };
        let mut wrong = None;
        let walked = graph.walk(&Run::new(graph, inputs, options.seed).ok()?, &[], |node, operands| {
            if wrong.is_none() && matches!(node.op, Op::Call(_)) {
                let alone = node.alone(&operands.iter().map(Type::of).collect::<Vec<_>>())?;
                let check = GradientCheck::new(&alone, &GradOptions::default(), options).ok();
                let error = check.and_then(|check| check.compare(operands).err());
                wrong = error.map(|error| graph.blame(node.origin, error));
            }
            reference.compute(graph, node, operands)
        });
        walked.ok().and(wrong)
    }
}

/// The shapes of these values in a run. Only where sizes depend on data does that take the run.
fn shapes(graph: &Graph, inputs: &[Tensor], values: &[Value], seed: u64) -> Result<Vec<Vec<usize>>> {
    let bindings = graph.bind(inputs)?;
    values.iter().map(|&value| bindings.sizes(graph[value].ty.shape)).collect::<Result<_>>().or_else(|_| {
        let computed = Reference { seed, ..Reference::default() }.values(graph, inputs, values)?;
        Ok(computed.iter().map(|tensor| tensor.shape().to_vec()).collect())
    })
}

/// Central differences of `L` around one set of inputs.
struct Measure<'a> {
    graph: &'a Graph,
    inputs: &'a [Tensor],
    outputs: Vec<Value>,
    cotangents: &'a [Tensor],
    /// Holds the leaves where they are at these inputs.
    reference: Reference,
    /// The values that block a gradient, at these inputs.
    stopped: Vec<Tensor>,
}

struct Slope {
    value: f64,
    /// What rounding the outputs can have added to it.
    rounding: f64,
}

impl<'a> Measure<'a> {
    fn new(
        graph: &'a Graph,
        selection: &Selection,
        inputs: &'a [Tensor],
        cotangents: &'a [Tensor],
        seed: u64,
    ) -> Result<Self> {
        let mut reference = Reference { seed, precision: Precision::F64, ..Reference::default() };
        reference.stopped = Stopped::Noted(Vec::new());
        let leaves: Vec<_> = selection.wrt.iter().map(|leaf| leaf.value).collect();
        reference.fixed = leaves.iter().copied().zip(reference.values(graph, inputs, &leaves)?).collect();
        let Stopped::Noted(stopped) = std::mem::take(&mut reference.stopped) else { unreachable!("they were noted") };
        let outputs = selection.of.iter().map(|output| output.value).collect();
        Ok(Self { graph, inputs, outputs, cotangents, reference, stopped })
    }

    fn slope(&mut self, leaf: Value, direction: &Tensor, step: f64) -> Result<Slope> {
        let base = self.reference.fixed[&leaf].clone();
        let mut terms_at = |step: f64| -> Result<Vec<f64>> {
            let moved = floats(&base).zip(floats(direction)).map(|(x, v)| x + step * v);
            self.reference.fixed.insert(leaf, Tensor::new(base.shape(), moved.collect()));
            self.reference.stopped = Stopped::Held(self.stopped.clone().into_iter());
            let results = self.reference.values(self.graph, self.inputs, &self.outputs)?;
            let pairs = results.iter().flat_map(floats).zip(self.cotangents.iter().flat_map(floats));
            Ok(pairs.map(|(y, dy)| y * dy).collect())
        };
        let above = terms_at(step)?;
        let below = terms_at(-step)?;
        self.reference.fixed.insert(leaf, base);
        // An output that does not move adds nothing, even if it is infinite.
        let moving = || above.iter().zip(&below).filter(|(above, below)| above != below);
        let value = moving().map(|(above, below)| above - below).sum::<f64>() / (2.0 * step);
        // A slope that is too small to move an output is lost in that output's rounding.
        let magnitude = moving().map(|(term, _)| term.abs()).sum::<f64>();
        Ok(Slope { value, rounding: NOISE * magnitude.max(above.iter().map(|term| term.abs()).sum::<f64>().min(1.0)) })
    }
}

fn floats(tensor: &Tensor) -> impl Iterator<Item = f64> {
    tensor.scalars().map(|value| value.to_f64())
}
