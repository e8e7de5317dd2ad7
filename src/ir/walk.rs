//! Running a graph node by node, on values of any kind.

use super::{Attr, AttrValue, Builder, Call, Graph, Node, Op, Prim, Type, Value, Values, eval, infer};
use crate::error::{Result, bail, ensure, error};
use crate::shape::Bindings;
use crate::tensor::Tensor;

/// A node in one run: every size is a number, and a random op has its seed.
#[derive(Clone, Debug)]
pub struct BoundNode {
    /// Its place in the graph.
    pub value: Value,
    /// A primitive, or the call of a composite that was kept. An input or a weight comes as the primitive `const`.
    pub op: Op,
    /// The types of its results. A primitive has one.
    pub types: Vec<Type>,
}

impl BoundNode {
    /// Its right results: from the plain evaluator, or from the composite's reference kernel.
    pub fn evaluate(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        match &self.op {
            Op::Prim(prim) => {
                let types: Vec<_> = operands.iter().map(Type::of).collect();
                let ty = infer(prim, &types, &mut Vec::new())?;
                Ok(vec![eval(prim, operands, ty)?])
            }
            Op::Call(call) => {
                // A kernel leaves the checking of its operands to the rule.
                self.alone(&operands.iter().map(Type::of).collect::<Vec<_>>())?;
                let results = call.op.fused(&call.spread(operands.iter().cloned()), 0);
                results.unwrap_or_else(|| Err(error!("{} has no fused kernel", call.op.name())))
            }
            Op::Input | Op::Weight(_) | Op::Result(_) => Err(error!("{} computes nothing", self.op.name())),
        }
    }

    /// A graph of this node alone, from inputs `a, b, ..` of these types to outputs `y, y1, ..`.
    pub(crate) fn alone(&self, operands: &[Type]) -> Result<Graph> {
        let builder = Builder::new();
        let input_name = |at: usize| ('a'..='w').nth(at).map_or_else(|| format!("x{at}"), String::from);
        let inputs: Values = operands.iter().enumerate().map(|(at, &ty)| builder.input(input_name(at), ty)).collect();
        let results = match &self.op {
            Op::Prim(prim) => {
                Values::from_elem(builder.push(self.op.clone(), &inputs, infer(prim, operands, &mut vec![])?), 1)
            }
            Op::Call(call) => builder.call_shared(call.op.clone(), &call.spread(inputs))?,
            Op::Input | Op::Weight(_) | Op::Result(_) => bail!("{} computes nothing", self.op.name()),
        };
        let output_name = |at: usize| if at == 0 { "y".to_owned() } else { format!("y{at}") };
        builder.finish(results.into_iter().enumerate().map(|(at, result)| (output_name(at), result)))
    }
}

impl Graph {
    /// Computes each node from its operands, and returns the wanted values. Any other is dropped after its last use.
    pub(crate) fn walk<T: Clone>(
        &self,
        run: &Run,
        wanted: &[Value],
        mut compute: impl FnMut(&BoundNode, &[T]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut uses = vec![0usize; self.nodes.len()];
        let computed = || self.iter().filter(|(_, node)| node.results() > 0);
        computed().flat_map(|(_, node)| &node.args).chain(wanted).for_each(|value| uses[value.index()] += 1);
        let mut live: Vec<Option<T>> = vec![None; uses.len()];
        let mut take = |live: &mut [Option<T>], value: &Value| {
            uses[value.index()] -= 1;
            let slot = &mut live[value.index()];
            if uses[value.index()] == 0 { slot.take() } else { slot.clone() }.expect("a value lives until its last use")
        };
        for (value, node) in computed() {
            let operands: Vec<_> = node.args.iter().map(|arg| take(&mut live, arg)).collect();
            let results = self.bound(value, node, run).and_then(|bound| {
                let results = compute(&bound, &operands)?;
                ensure!(results.len() == node.results(), "it gives {} results of {}", results.len(), node.results());
                Ok(results)
            });
            let results = results.map_err(|error| self.blame(node.origin, error))?;
            self.results(value).zip(results).for_each(|(value, result)| live[value.index()] = Some(result));
        }
        Ok(wanted.iter().map(|value| take(&mut live, value)).collect())
    }

    fn bound(&self, value: Value, node: &Node, run: &Run) -> Result<BoundNode> {
        let fix = |dim| run.bindings.apply(dim);
        let op = match &node.op {
            Op::Input => {
                let position = self.inputs.binary_search_by(|_, input| input.cmp(&value)).expect("an input has a name");
                Op::Prim(Prim::Const(run.inputs[position].clone()))
            }
            Op::Weight(weight) => Op::Prim(Prim::Const(weight.tensor.clone())),
            Op::Prim(prim) => Op::Prim(match prim.map_dims(fix) {
                Prim::Random { dtype, shape, stream, seed } => {
                    Prim::Random { dtype, shape, stream, seed: seed.or(Some(run.seed)) }
                }
                prim => prim,
            }),
            Op::Call(call) => {
                let op = call.map_dims(fix)?;
                let attributes = op.attributes();
                let draws = attributes.iter().any(|(name, _)| *name == "stream");
                let is_unseeded = draws && attributes.contains(&("seed", Attr::None));
                let op = if is_unseeded { op.configured(&[("seed", run.seed.to_attr())])? } else { op };
                Op::Call(Call { op, ..(**call).clone() }.into())
            }
            Op::Result(_) => unreachable!("a call computes all of its results"),
        };
        let sized = |ty: Type| Ok(Type::new(ty.dtype, run.bindings.sizes(ty.shape)?));
        Ok(BoundNode { value, op, types: self.result_types(value).into_iter().map(sized).collect::<Result<_>>()? })
    }
}

/// What one run of a graph is given.
pub(crate) struct Run<'a> {
    inputs: &'a [Tensor],
    bindings: Bindings,
    seed: u64,
}

impl<'a> Run<'a> {
    /// Checks the inputs, which are in order, against the graph's types and guards.
    pub fn new(graph: &Graph, inputs: &'a [Tensor], seed: u64) -> Result<Self> {
        Ok(Self { inputs, bindings: graph.bind(inputs)?, seed })
    }
}
