//! Runs a graph as it was read: composites on their fused kernels, and primitives on the plain evaluator.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use crate::decomp;
use crate::error::{Result, ensure, error};
use crate::ir::{Builder, Call, Graph, Node, Op, Prim, Type, Value, eval};
use crate::shape::Bindings;
use crate::tensor::{DType, Tensor};

/// One way to run a graph slowly and exactly.
#[derive(Default)]
pub struct Reference {
    pub seed: u64,
    /// Whether every float is computed and kept in f64, whatever its type says.
    pub wide: bool,
    /// Values that are given, and not computed.
    pub fixed: FxHashMap<Value, Tensor>,
    /// The calls met so far that have no fused kernel, and ran as their decomposition.
    pub without_kernel: IndexSet<String>,
}

pub fn describe(graph: &Graph, node: &Node) -> String {
    graph.source(node.origin).map_or_else(|| node.op_name().to_owned(), ToString::to_string)
}

/// A graph of one call alone, whose inputs are these operands.
pub fn isolate(call: &Call, bindings: &Bindings, operands: &[Type]) -> Result<Graph> {
    let builder = Builder::new();
    let inputs = operands.iter().enumerate().map(|(position, &ty)| builder.input(format!("operand {position}"), ty));
    let results = builder.call_shared(call.map_dims(|dim| bindings.apply(dim))?, &call.spread(inputs))?;
    builder.finish(results.into_iter().enumerate().map(|(position, result)| (format!("result {position}"), result)))
}

impl Reference {
    pub fn run(&mut self, graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.values(graph, inputs, &graph.outputs().values().copied().collect::<Vec<_>>())
    }

    /// Runs the whole graph, and returns these of its values.
    pub fn values(&mut self, graph: &Graph, inputs: &[Tensor], wanted: &[Value]) -> Result<Vec<Tensor>> {
        self.evaluate(graph, &graph.bind(inputs)?, inputs, wanted)
    }

    fn evaluate(
        &mut self,
        graph: &Graph,
        bindings: &Bindings,
        inputs: &[Tensor],
        wanted: &[Value],
    ) -> Result<Vec<Tensor>> {
        let mut uses = vec![0usize; graph.nodes().len()];
        let computed = || graph.iter().filter(|(_, node)| node.results() > 0);
        computed().flat_map(|(_, node)| &node.args).chain(wanted).for_each(|value| uses[value.index()] += 1);
        let mut live: Vec<Option<Tensor>> = vec![None; uses.len()];
        let mut take = |live: &mut [Option<Tensor>], value: &Value| {
            uses[value.index()] -= 1;
            let slot = &mut live[value.index()];
            if uses[value.index()] == 0 { slot.take() } else { slot.clone() }.expect("a value lives until its last use")
        };
        let mut inputs = inputs.iter().cloned();
        for (value, node) in computed() {
            let args: Vec<_> = node.args.iter().map(|arg| take(&mut live, arg)).collect();
            let results = match &node.op {
                Op::Input | Op::Result(_) => Ok(inputs.next().into_iter().collect()),
                Op::Weight(weight) => Ok(vec![weight.tensor.clone()]),
                Op::Prim(prim) => self.primitive(graph, node, prim, args, bindings).map(|result| vec![result]),
                Op::Call(call) => self.call(graph, value, call, args, bindings),
            };
            for (index, result) in (value.0..).zip(results.map_err(|error| graph.blame(node.origin, error))?) {
                let result = self.fixed.get(&Value(index)).unwrap_or(&result);
                live[index as usize] = Some(result.cast(self.stored(result.dtype())));
            }
        }
        Ok(wanted.iter().map(|value| take(&mut live, value)).collect())
    }

    fn stored(&self, dtype: DType) -> DType {
        if self.wide && dtype.is_float() { DType::F64 } else { dtype }
    }

    fn primitive(
        &self,
        graph: &Graph,
        node: &Node,
        prim: &Prim,
        mut args: Vec<Tensor>,
        bindings: &Bindings,
    ) -> Result<Tensor> {
        let mut prim = prim.map_dims(|dim| bindings.apply(dim));
        match &mut prim {
            Prim::Random { seed, .. } => *seed = seed.or(Some(self.seed)),
            Prim::Cast(dtype) => *dtype = self.stored(*dtype),
            Prim::Bitcast(_) => args[0] = args[0].cast(graph[node.args[0]].ty.dtype),
            _ => {}
        }
        eval(&prim, &args, Type::new(self.stored(node.ty.dtype), bindings.sizes(node.ty.shape)?))
    }

    fn call(
        &mut self,
        graph: &Graph,
        value: Value,
        call: &Call,
        args: Vec<Tensor>,
        bindings: &Bindings,
    ) -> Result<Vec<Tensor>> {
        let types = graph.result_types(value);
        let shapes: Vec<_> = types.iter().map(|ty| bindings.sizes(ty.shape)).collect::<Result<_>>()?;
        shapes.iter().try_for_each(|shape| Tensor::check_room(DType::F64, shape))?;
        let op = call.map_dims(|dim| bindings.apply(dim))?;
        let Some(results) = op.fused(&call.spread(args.iter().cloned()), self.seed).transpose()? else {
            self.without_kernel.insert(describe(graph, &graph[value]));
            let operands =
                graph[value].args.iter().zip(&args).map(|(&arg, x)| Type::new(graph[arg].ty.dtype, x.shape()));
            let primitives = decomp::decompose(&isolate(call, bindings, &operands.collect::<Vec<_>>())?, &[])?;
            let outputs: Vec<_> = primitives.outputs().values().copied().collect();
            return Self { seed: self.seed, wide: self.wide, ..Self::default() }.evaluate(
                &primitives,
                bindings,
                &args,
                &outputs,
            );
        };
        ensure!(results.len() == types.len(), "the fused kernel gives {} results of {}", results.len(), types.len());
        for ((result, ty), shape) in results.iter().zip(types).zip(shapes) {
            if result.shape() != shape || self.stored(result.dtype()) != self.stored(ty.dtype) {
                let lowered = Type::new(ty.dtype, shape);
                return Err(error!("the fused kernel gives {}, and the decomposition {lowered}", Type::of(result)));
            }
        }
        Ok(results)
    }
}
