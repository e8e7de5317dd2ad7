//! The loop that every pass shares: build a graph again, node by node, changing some.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Args, Builder, Expr, Graph, Node, Op, Role, Type, Value, Values};
use crate::error::{Result, ensure, error};
use crate::shape::{Bindings, Dim};
use crate::values;

/// A pass's answer for one node, given its operands in the new graph: its results, or `None` to copy it.
pub type Rewrite<'a, 'g> = dyn FnMut(Value, &Node, &[Expr<'g>]) -> Result<Option<Values<'g>>> + 'a;

impl Builder {
    /// A builder that starts with a graph's sources, guards and metadata.
    pub(crate) fn continuing(graph: &Graph) -> Self {
        let builder = Self::new();
        let mut state = builder.state.borrow_mut();
        state.graph.sources = graph.sources.clone();
        state.graph.guards = graph.guards.clone();
        state.graph.elements = graph.elements.clone();
        state.graph.metadata = graph.metadata.clone();
        state.graph.fitted = graph.fitted;
        state.graph.nodes.reserve(2 * graph.nodes.len());
        drop(state);
        builder
    }

    /// Builds a graph's nodes again, and returns what each of its values became.
    pub(crate) fn replay<'g>(&'g self, graph: &Graph, rewrite: &mut Rewrite<'_, 'g>) -> Result<Vec<Expr<'g>>> {
        let mut images: Vec<Expr> = Vec::with_capacity(graph.nodes.len());
        for (value, node) in graph.iter().filter(|(_, node)| node.results() > 0) {
            self.set_origin(node.origin);
            let args: Values = node.args.iter().map(|arg| images[arg.index()]).collect();
            match (rewrite(value, node, &args).map_err(|error| self.blame(error))?, &node.op) {
                (Some(results), _) => images.extend(results),
                (None, Op::Prim(prim)) => images.push(self.apply_typed(prim.clone(), &args, node.ty)),
                (None, Op::Weight(weight)) => images.push(self.add_weight(weight.clone())),
                (None, Op::Call(call)) => {
                    images.extend(self.push_call(call.clone(), &args, &graph.result_types(value)))
                }
                (None, _) => images.push(self.input(graph.input_name(value).expect("an input has a name"), node.ty)),
            }
            assert_eq!(images.len(), value.index() + node.results(), "a pass keeps the number of a node's results");
            self.status()?;
        }
        Ok(images)
    }

    /// Finishes with the outputs of the graph that was replayed.
    pub(crate) fn finish_like<'g>(&'g self, graph: &Graph, images: &[Expr<'g>]) -> Result<Graph> {
        self.finish(graph.outputs.iter().map(|(name, output)| (name, images[output.index()])))
    }
}

impl Graph {
    /// The graph with some nodes replaced. The rule is given each node but the inputs, with its operands in the new
    /// graph, and returns results of the node's types, or `None` to keep it.
    pub(crate) fn rewrite(
        &self,
        mut rule: impl for<'g> FnMut(&Node, Args<'_, 'g>) -> Result<Option<Values<'g>>>,
    ) -> Result<Self> {
        let builder = Builder::continuing(self);
        let images = builder.replay(self, &mut |value, node, args| {
            let operands: SmallVec<[Option<Expr>; 4]> = match &node.op {
                Op::Input => return Ok(None),
                Op::Call(call) => call.spread(args.iter().copied()).into(),
                Op::Weight(_) | Op::Prim(_) | Op::Result(_) => args.iter().copied().map(Some).collect(),
            };
            let args = match &node.op {
                Op::Call(call) => Args::of(&*call.op, &builder, &operands),
                _ => Args::new(&builder, &operands),
            };
            let results = rule(node, args);
            let Some(results) = builder.status().and(results)? else { return Ok(None) };
            ensure!(
                results.iter().all(|result| std::ptr::eq(result.builder(), &builder)),
                "a result is of another graph"
            );
            let expected = || self.nodes[value.index()..][..node.results()].iter().map(|result| result.ty);
            let found = || results.iter().map(|result| result.ty());
            ensure!(
                found().eq(expected()),
                "the rule for {} must give {}, but it gives {}",
                node.op_name(),
                expected().format(", "),
                found().format(", ")
            );
            Ok(Some(results))
        })?;
        builder.finish_like(self, &images)
    }

    /// The same graph with some symbols fixed.
    pub(crate) fn specialize(&self, bindings: &Bindings) -> Result<Self> {
        let fix = |dim: Dim| bindings.apply(dim);
        let builder = Builder::continuing(self);
        builder.state.borrow_mut().graph.guards.clear();
        for (guard, origin) in self.guards() {
            builder.set_origin(origin);
            let checked = builder.require(guard.map(fix), || format!("{guard} does not hold with {bindings}"));
            checked.map_err(|error| builder.blame(error))?;
        }
        let images = builder.replay(self, &mut |value, node, args| {
            Ok(match &node.op {
                Op::Input => {
                    let name = self.input_name(value).ok_or_else(|| error!("an input has no name"))?;
                    Some(values![builder.input(name, Type::new(node.ty.dtype, node.ty.shape.map(fix)))])
                }
                Op::Prim(prim) => Some(values![builder.apply(prim.map_dims(fix), args)]),
                Op::Call(call) => Some(builder.call_shared(call.map_dims(fix)?, &call.spread(args.iter().copied()))?),
                Op::Weight(_) | Op::Result(_) => None,
            })
        })?;
        builder.finish_like(self, &images)
    }

    /// The same graph with its trainable weights as further inputs.
    pub(crate) fn with_weights_as_inputs(&self) -> Result<Self> {
        let builder = Builder::continuing(self);
        let mut leaves: FxHashMap<Value, Expr> = FxHashMap::default();
        let weights = self.weights().filter(|(_, weight)| weight.role == Role::Trainable);
        let inputs = self.inputs.iter().map(|(name, &input)| (input, name));
        for (leaf, name) in inputs.chain(weights.map(|(leaf, weight)| (leaf, &weight.name))) {
            leaves.insert(leaf, builder.input(name, self[leaf].ty));
        }
        let images = builder.replay(self, &mut |value, _, _| Ok(leaves.get(&value).map(|&input| values![input])))?;
        builder.finish_like(self, &images)
    }
}
