//! Gradient graphs against central differences of the fused kernels, taken in f64.
//!
//! With `L = Σ cotangent · output` and a random direction `v` for one input, `gradient · v` must be `dL/dv`.

use super::inputs::draw;
use super::reference::isolate;
use super::values::coarsest;
use super::{CheckOptions, Lowered, Reference};
use crate::decomp::gradient::StopGradient;
use crate::error::{Error, Result, ensure};
use crate::ir::{Graph, Op, Type, Value};
use crate::tensor::{DType, Tensor};
use crate::vjp::{GradOptions, Selection, differentiate};

/// Rounding costs a difference `1e-16 / STEP`, and curvature `STEP^2`. A kink within the step is rarely met.
const STEP: f64 = 1e-7;

/// What rounding can add to a difference, for each unit of `Σ |cotangent · output|`.
const NOISE: f64 = 1e-15 / STEP;

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 6e-2,
        DType::F16 => 8e-3,
        DType::F32 => 2e-4,
        _ => 1e-6,
    }
}

pub struct Check<'a> {
    graph: &'a Graph,
    selection: Selection,
    lowered: Lowered<'a>,
    tolerance: f64,
}

impl<'a> Check<'a> {
    pub fn new(graph: &'a Graph, grad: &GradOptions, options: &'a CheckOptions) -> Result<Self> {
        let selection = Selection::new(graph, grad)?;
        let lowered = Lowered::new(&differentiate(graph, &selection)?, options)?;
        Ok(Self { graph, selection, lowered, tolerance: coarsest(graph, tolerance).into_iter().fold(0.0, f64::max) })
    }

    /// The largest error, if all are within tolerance. Otherwise it names the first call whose own gradient is off.
    /// `None` if the outputs are not finite around these inputs, so that there is no slope to measure.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Option<f64>> {
        self.compare(inputs).map_err(|error| self.first_wrong_call(inputs).unwrap_or(error))
    }

    fn compare(&self, inputs: &[Tensor]) -> Result<Option<f64>> {
        let (graph, Selection { wrt, of }) = (self.graph, &self.selection);
        let (bindings, mut random) = (graph.bind(inputs)?, fastrand::Rng::with_seed(!self.lowered.options.seed));
        let mut like =
            |value: Value, dtype| Ok(draw(&mut random, dtype, &bindings.sizes(graph[value].ty.shape)?, -1.0..1.0));
        let cotangents: Vec<_> =
            of.iter().map(|output| like(output.value, graph[output.value].ty.dtype)).collect::<Result<_>>()?;
        let gradients = self.lowered.run(&[inputs, &cotangents].concat())?.split_off(graph.outputs().len());

        let mut reference = Reference { seed: self.lowered.options.seed, wide: true, ..Reference::default() };
        let stops = graph
            .iter()
            .filter(|(_, node)| matches!(&node.op, Op::Call(call) if call.op.downcast::<StopGradient>().is_some()));
        let held: Vec<_> = stops.map(|(value, _)| value).chain(wrt.iter().map(|leaf| leaf.value)).collect();
        reference.fixed = held.iter().copied().zip(reference.values(graph, inputs, &held)?).collect();

        let outputs: Vec<_> = of.iter().map(|output| output.value).collect();
        let mut largest = 0.0f64;
        for (leaf, gradient) in wrt.iter().zip(&gradients) {
            let (base, direction) = (reference.fixed[&leaf.value].clone(), like(leaf.value, DType::F64)?);
            let mut terms_at = |step: f64| -> Result<Vec<f64>> {
                let moved = floats(&base).zip(floats(&direction)).map(|(x, v)| x + step * v);
                reference.fixed.insert(leaf.value, Tensor::new(base.shape(), moved.collect()));
                let results = reference.values(graph, inputs, &outputs)?;
                Ok(results
                    .iter()
                    .flat_map(floats)
                    .zip(cotangents.iter().flat_map(floats))
                    .map(|(y, dy)| y * dy)
                    .collect())
            };
            let (above, below) = (terms_at(STEP)?, terms_at(-STEP)?);
            reference.fixed.insert(leaf.value, base);
            // An output that does not move adds nothing, even if it is infinite.
            let moving = || above.iter().zip(&below).filter(|(above, below)| above != below);
            let expected = moving().map(|(above, below)| above - below).sum::<f64>() / (2.0 * STEP);
            let noise = NOISE * moving().map(|(term, _)| term.abs()).sum::<f64>();
            let found: f64 = floats(gradient).zip(floats(&direction)).map(|(slope, v)| slope * v).sum();
            let norm = floats(gradient).map(|slope| slope * slope).sum::<f64>().sqrt().max(1.0);
            let name = &leaf.name;
            if !expected.is_finite() {
                return Ok(None);
            }
            ensure!(
                found.is_finite() && (found - expected).abs() <= self.tolerance * norm + noise,
                "the gradient for {name:?} differs from central differences by {:.3e}\n  along a random direction: \
                 derived {found:.7e}, measured {expected:.7e}; the tolerance is {:.1e}",
                (found - expected).abs(),
                self.tolerance * norm + noise
            );
            largest = largest.max((found - expected).abs() / norm);
        }
        Ok(Some(largest))
    }

    /// Checks each call alone, on the operands that it had.
    fn first_wrong_call(&self, inputs: &[Tensor]) -> Option<Error> {
        let (graph, options) = (self.graph, self.lowered.options);
        let all: Vec<_> = graph.iter().map(|(value, _)| value).collect();
        let values = Reference { seed: options.seed, ..Reference::default() }.values(graph, inputs, &all).ok()?;
        let bindings = graph.bind(inputs).ok()?;
        graph.nodes().iter().find_map(|node| {
            let Op::Call(call) = &node.op else { return None };
            let operands: Vec<_> = node.args.iter().map(|arg| values[arg.index()].clone()).collect();
            let alone = isolate(call, &bindings, &operands.iter().map(Type::of).collect::<Vec<_>>()).ok()?;
            let error = Check::new(&alone, &GradOptions::default(), options).ok()?.compare(&operands).err()?;
            Some(graph.blame(node.origin, error))
        })
    }
}

fn floats(tensor: &Tensor) -> impl Iterator<Item = f64> {
    tensor.scalars().map(|value| value.to_f64())
}
