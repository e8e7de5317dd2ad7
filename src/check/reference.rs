//! Runs a graph as it was read: composites on their fused kernels, and primitives on the plain evaluator.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::allowance::Allowance;
use super::difference::PERTURBATION;
use crate::decomp::{self, gradient::blocks_gradient};
use crate::error::{Result, ensure};
use crate::ir::{BeforeStep, BoundNode, Call, Graph, Op, Origin, Prim, Run, Type, Value, eval};
use crate::shape::Dim;
use crate::tensor::{DType, Tensor};

/// One way to run a graph slowly and exactly.
#[derive(Default)]
pub struct Reference {
    pub seed: u64,
    pub precision: Precision,
    /// Values that are given, and not computed.
    pub fixed: FxHashMap<Value, Tensor>,
    pub stopped: Stopped,
    /// The calls met so far that have no fused kernel, and ran as their decomposition.
    pub without_kernel: IndexSet<String>,
}

/// What becomes of the values that block a gradient.
#[derive(Default)]
pub enum Stopped {
    #[default]
    Computed,
    /// They are noted in the order in which they are computed.
    Noted(Vec<Tensor>),
    /// Each is replaced by the next of these.
    Held(std::vec::IntoIter<Tensor>),
}

/// What becomes of each float that a node gives.
#[derive(Clone, Default)]
pub enum Precision {
    /// It is rounded to its dtype.
    #[default]
    Typed,
    /// It stays in f64, whatever its type says.
    F64,
    /// It stays in f64, and moves up or down by a few rounding errors of its dtype.
    Perturbed(fastrand::Rng),
}

pub fn describe(graph: &Graph, op: &Op, origin: Origin) -> String {
    graph.source(origin).map_or_else(|| op.name().to_owned(), ToString::to_string)
}

impl Reference {
    pub fn run(&mut self, graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_until(graph, inputs, &|| Ok(()))
    }

    pub fn run_until(&mut self, graph: &Graph, inputs: &[Tensor], before_step: BeforeStep) -> Result<Vec<Tensor>> {
        self.values_until(graph, inputs, &graph.outputs().values().copied().collect::<Vec<_>>(), before_step)
    }

    /// Runs the whole graph, and returns these of its values.
    pub fn values(&mut self, graph: &Graph, inputs: &[Tensor], wanted: &[Value]) -> Result<Vec<Tensor>> {
        self.values_until(graph, inputs, wanted, &|| Ok(()))
    }

    pub fn values_until(
        &mut self,
        graph: &Graph,
        inputs: &[Tensor],
        wanted: &[Value],
        before_step: BeforeStep,
    ) -> Result<Vec<Tensor>> {
        let run = Run::new(graph, inputs, self.seed)?.until(before_step);
        graph.walk(&run, wanted, |node, operands| self.compute(graph, node, operands))
    }

    /// The results of one node of a graph.
    pub fn compute(&mut self, graph: &Graph, node: &BoundNode, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let typed = || node.operand_dtypes.iter().zip(operands).map(|(&dtype, x)| x.cast(dtype));
        let ty = Type { dtype: self.stored(node.types[0].dtype), ..node.types[0] };
        let results = match &node.op {
            Op::Prim(Prim::Cast(_)) => vec![operands[0].cast(ty.dtype)],
            Op::Prim(prim @ Prim::Bitcast(_)) => vec![eval(prim, &typed().collect::<Vec<_>>(), ty)?],
            Op::Prim(prim) => vec![eval(prim, operands, ty)?],
            Op::Call(call) if blocks_gradient(&*call.op) => vec![self.stopped.pass(&operands[0])],
            Op::Call(call) => match self.fused(node, call, operands)? {
                Some(results) => results,
                None => {
                    self.without_kernel.insert(describe(graph, &node.op, node.origin));
                    self.decomposed(node, &typed().collect::<Vec<_>>(), operands)?
                }
            },
            _ => unreachable!("a bound node is a primitive or a call"),
        };
        let kept = results.iter().zip(&node.types).zip(0..).map(|((result, ty), position)| {
            let result = node.value.and_then(|first| self.fixed.get(&Value(first.0 + position))).unwrap_or(result);
            self.rounded(result.cast(self.stored(result.dtype())), ty.dtype)
        });
        Ok(kept.collect())
    }

    fn stored(&self, dtype: DType) -> DType {
        if dtype.is_float() && !matches!(self.precision, Precision::Typed) { DType::F64 } else { dtype }
    }

    fn rounded(&mut self, x: Tensor, dtype: DType) -> Tensor {
        let (Precision::Perturbed(random), true) = (&mut self.precision, dtype.is_float()) else { return x };
        let step = Allowance::of(dtype).value * PERTURBATION;
        let moved = x.as_slice::<f64>().iter().map(|x| x * (1.0 + step * (2.0 * random.f64() - 1.0)));
        Tensor::new(x.shape(), moved.collect())
    }

    fn fused(&self, node: &BoundNode, call: &Call, operands: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        node.types
            .iter()
            .filter_map(|ty| ty.shape.known())
            .try_for_each(|shape| Tensor::check_room(DType::F64, &shape))?;
        let Some(results) = call.op.fused(&call.spread(operands.iter().cloned()), self.seed).transpose()? else {
            return Ok(None);
        };
        let count = node.types.len();
        ensure!(results.len() == count, "the fused kernel gives {} results of {count}", results.len());
        for (found, ty) in results.iter().map(Type::of).zip(&node.types) {
            let size_fits = |(found, due): (&Dim, &Dim)| found == due || due.known().is_none();
            let shape_fits =
                found.shape.rank() == ty.shape.rank() && found.shape.iter().zip(ty.shape.dims()).all(size_fits);
            let fits = shape_fits && self.stored(found.dtype) == self.stored(ty.dtype);
            ensure!(fits, "the fused kernel gives {found}, and the decomposition {ty}");
        }
        Ok(Some(results))
    }

    /// `typed` has the operands in their own dtypes, and `stored` as this run keeps them.
    fn decomposed(&self, node: &BoundNode, typed: &[Tensor], stored: &[Tensor]) -> Result<Vec<Tensor>> {
        let primitives = decomp::decompose(&node.alone(&typed.iter().map(Type::of).collect::<Vec<_>>())?, &[])?;
        let fixed = primitives.inputs().values().copied().zip(stored.iter().cloned()).collect();
        Self { seed: self.seed, precision: self.precision.clone(), fixed, ..Self::default() }.run(&primitives, typed)
    }
}

impl Stopped {
    fn pass(&mut self, x: &Tensor) -> Tensor {
        match self {
            Self::Computed => {}
            Self::Noted(noted) => noted.push(x.clone()),
            // A run that has taken another path has no slope to measure anyway.
            Self::Held(held) => {
                return held.next().filter(|held| Type::of(held) == Type::of(x)).unwrap_or_else(|| x.clone());
            }
        }
        x.clone()
    }
}
