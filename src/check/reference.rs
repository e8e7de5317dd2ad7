//! Runs a graph as it was read: composites on their fused kernels, and primitives on the plain evaluator.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::allowance::Allowance;
use super::difference::PERTURBATION;
use crate::decomp;
use crate::error::{Result, ensure};
use crate::ir::{BoundNode, Call, Graph, Node, Op, Prim, Run, Type, Value, eval};
use crate::tensor::{DType, Tensor};

/// One way to run a graph slowly and exactly.
#[derive(Default)]
pub struct Reference {
    pub seed: u64,
    pub precision: Precision,
    /// Values that are given, and not computed.
    pub fixed: FxHashMap<Value, Tensor>,
    /// The calls met so far that have no fused kernel, and ran as their decomposition.
    pub without_kernel: IndexSet<String>,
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

pub fn describe(graph: &Graph, node: &Node) -> String {
    graph.source(node.origin).map_or_else(|| node.op_name().to_owned(), ToString::to_string)
}

impl Reference {
    pub fn run(&mut self, graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.values(graph, inputs, &graph.outputs().values().copied().collect::<Vec<_>>())
    }

    /// Runs the whole graph, and returns these of its values.
    pub fn values(&mut self, graph: &Graph, inputs: &[Tensor], wanted: &[Value]) -> Result<Vec<Tensor>> {
        graph.walk(&Run::new(graph, inputs, self.seed)?, wanted, |node, operands| self.compute(graph, node, operands))
    }

    /// The results of one node of a graph.
    pub fn compute(&mut self, graph: &Graph, node: &BoundNode, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let typed = || graph[node.value].args.iter().zip(operands).map(|(&arg, x)| x.cast(graph[arg].ty.dtype));
        let ty = Type { dtype: self.stored(node.types[0].dtype), ..node.types[0] };
        let results = match &node.op {
            Op::Prim(Prim::Cast(_)) => vec![operands[0].cast(ty.dtype)],
            Op::Prim(prim @ Prim::Bitcast(_)) => vec![eval(prim, &typed().collect::<Vec<_>>(), ty)?],
            Op::Prim(prim) => vec![eval(prim, operands, ty)?],
            Op::Call(call) => match self.fused(node, call, operands)? {
                Some(results) => results,
                None => {
                    self.without_kernel.insert(describe(graph, &graph[node.value]));
                    self.decomposed(node, &typed().collect::<Vec<_>>(), operands)?
                }
            },
            Op::Input | Op::Weight(_) | Op::Result(_) => unreachable!("a bound node is a primitive or a call"),
        };
        let kept = graph.results(node.value).zip(results).map(|(value, result)| {
            let result = self.fixed.get(&value).unwrap_or(&result);
            self.rounded(result.cast(self.stored(result.dtype())), graph[value].ty.dtype)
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
            let fits = found.shape == ty.shape && self.stored(found.dtype) == self.stored(ty.dtype);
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
