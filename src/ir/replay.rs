//! The loop that every pass shares: build a graph again, node by node, changing some.

use std::borrow::Cow;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Args, Builder, Call, Changing, Expr, Graph, Loop, Node, Op, Origin, Repeat, Role, Type, Value, Values};
use crate::error::{Result, ensure};
use crate::shape::{Bindings, Dim, Guard, Symbol};
use crate::tensor::Tensors;
use crate::values;

/// A node on its way into the new graph, in the symbols of that graph.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    /// The old graph or region that it is in.
    pub graph: &'a Graph,
    /// Its place in the old graph. A node of a region has none.
    pub value: Option<Value>,
    pub node: &'a Node,
    /// The types of its results.
    pub types: &'a [Type],
    /// Whether results may spell their sizes in another way than `types` does.
    pub is_renamed: bool,
    renamed: &'a Renamed,
}

/// The symbols of the old graph that stand for something else in the new one.
type Renamed = FxHashMap<&'static Symbol, Dim>;

fn renamed_size(renamed: &Renamed, old: Dim) -> Dim {
    old.substitute(&|symbol| renamed.get(symbol).copied())
}

impl Site<'_> {
    /// A size of the old graph, in the new one.
    pub fn size(&self, old: Dim) -> Dim {
        renamed_size(self.renamed, old)
    }

    /// Builds the nodes and guards of one of its regions through a pass, on these inputs, and returns its outputs.
    pub fn inline<'g>(
        &self,
        builder: &'g Builder,
        region: &Graph,
        inputs: &[Expr<'g>],
        rewrite: &mut Rewrite<'_, 'g>,
    ) -> Result<Values<'g>> {
        Replay { builder, rewrite, renamed: self.renamed.clone() }.region(region, inputs)
    }
}

/// A pass's answer for one node, given its operands in the new graph: its results, or `None` to copy it.
/// A branch or a loop that is copied has the nodes of its regions offered in turn. A `size` node must be copied.
pub type Rewrite<'a, 'g> = dyn FnMut(Site, &[Expr<'g>]) -> Result<Option<Values<'g>>> + 'a;

struct Replay<'a, 'r, 'g> {
    builder: &'g Builder,
    rewrite: &'a mut Rewrite<'r, 'g>,
    renamed: Renamed,
}

impl<'g> Replay<'_, '_, 'g> {
    fn size(&self, old: Dim) -> Dim {
        renamed_size(&self.renamed, old)
    }

    fn ty(&self, old: Type) -> Type {
        if self.renamed.is_empty() { old } else { Type::new(old.dtype, old.shape.map(|dim| self.size(dim))) }
    }

    fn rename(&mut self, symbol: &'static Symbol, size: Dim) {
        if size.symbol() == Some(symbol) {
            self.renamed.remove(symbol);
        } else {
            self.renamed.insert(symbol, size);
        }
    }

    /// Renames each of these symbols to the new size at its place, and gives the values the sizes that the old graph spelt.
    fn meet(&mut self, symbols: &[&'static Symbol], old: &[Type], new: &mut [Expr<'g>]) {
        let axes = old.iter().zip(&*new).flat_map(|(old, new)| old.shape.dims().iter().zip(new.shape().dims()));
        let met = axes.filter_map(|(old, &new)| Some((old.symbol().filter(|symbol| symbols.contains(symbol))?, new)));
        met.unique_by(|&(symbol, _)| symbol).for_each(|(symbol, size)| self.rename(symbol, size));
        for (&old, new) in old.iter().zip(new) {
            let due = self.ty(old).shape;
            if new.shape() != due {
                *new = new.assume_shape(due);
            }
        }
    }

    fn require(&self, guards: impl Iterator<Item = (Guard, Origin)>) -> Result<()> {
        for (guard, origin) in guards {
            let cause = || {
                let values = guard.symbols().unique().filter_map(|symbol| Some((symbol, self.renamed.get(symbol)?)));
                let values = values.map(|(symbol, size)| format!("{symbol} = {size}")).join(", ");
                if values.is_empty() {
                    format!("{guard} does not hold")
                } else {
                    format!("{guard} does not hold with {values}")
                }
            };
            self.builder.set_origin(origin);
            let checked = self.builder.require(guard.map(|dim| self.size(dim)), cause);
            checked.map_err(|error| self.builder.blame(error))?;
        }
        Ok(())
    }

    /// Builds a region's nodes on these inputs, and gives its outputs.
    fn region(&mut self, region: &Graph, inputs: &[Expr<'g>]) -> Result<Values<'g>> {
        let origin = self.builder.origin();
        let mut inputs: Values = inputs.into();
        self.meet(&region.varying, &region.inputs.values().map(|&input| region[input].ty).collect_vec(), &mut inputs);
        self.require(region.entry_guards())?;
        let images = self.nodes(region, Some(&inputs))?;
        self.builder.set_origin(origin);
        Ok(region.outputs.values().map(|output| images[output.index()]).collect())
    }

    fn nodes(&mut self, graph: &Graph, region_inputs: Option<&[Expr<'g>]>) -> Result<Vec<Expr<'g>>> {
        let builder = self.builder;
        let mut inputs = region_inputs.into_iter().flatten();
        let mut images: Vec<Expr> = Vec::with_capacity(graph.nodes.len());
        for (value, node) in graph.iter().filter(|(_, node)| node.results() > 0) {
            if let (Op::Input, Some(_)) = (&node.op, region_inputs) {
                images.extend(inputs.next());
                continue;
            }
            builder.set_origin(node.origin);
            let args: Values = node.args.iter().map(|arg| images[arg.index()]).collect();
            let results = self.node(graph, value, region_inputs.is_none(), &args);
            images.extend_from_slice(&results.map_err(|error| builder.blame(error))?);
            assert_eq!(images.len(), value.index() + node.results(), "a pass keeps the number of a node's results");
            builder.status()?;
            if !node.op.sizes().is_empty() {
                self.require(graph.guards_after(value))?;
            }
        }
        Ok(images)
    }

    fn node(&mut self, graph: &Graph, value: Value, is_outermost: bool, args: &[Expr<'g>]) -> Result<Values<'g>> {
        let old = &graph[value];
        let sizes = old.op.sizes();
        let is_renamed = !(self.renamed.is_empty() && sizes.is_empty());
        let site = Site {
            graph,
            value: is_outermost.then_some(value),
            node: old,
            types: &[old.ty],
            is_renamed,
            renamed: &self.renamed,
        };
        if !is_renamed && old.results() == 1 && !old.op.is_flow() {
            return (self.rewrite)(site, args)?.map_or_else(|| self.copy(graph, value, old, &[old.ty], args), Ok);
        }
        let old_types: SmallVec<[Type; 3]> = graph.results(value).map(|result| graph[result].ty).collect();
        let types: SmallVec<[Type; 3]> = old_types.iter().map(|&ty| self.ty(ty)).collect();
        let node = if is_renamed { Cow::Owned(self.renamed_node(old)?) } else { Cow::Borrowed(old) };
        self.builder.suggest_names(sizes.iter().map(|symbol| symbol.name().to_owned()));
        let mut results = match (self.rewrite)(Site { node: &node, types: &types, ..site }, args)? {
            Some(results) => results,
            None => self.copy(graph, value, &node, &types, args)?,
        };
        self.builder.suggest_names([]);
        if is_renamed || old.op.is_flow() {
            self.builder.status()?;
            self.meet(sizes, &old_types, &mut results);
        }
        Ok(results)
    }

    fn renamed_node(&self, old: &Node) -> Result<Node> {
        let size = |dim| self.size(dim);
        let op = match &old.op {
            Op::Prim(prim) => Op::Prim(prim.map_dims(size)),
            Op::Call(call) => Op::Call(Arc::new(Call { op: call.map_dims(size)?, ..(**call).clone() })),
            Op::Input | Op::Weight(_) | Op::If(_) | Op::Loop(_) | Op::Size(_) | Op::Result(_) => old.op.clone(),
        };
        Ok(Node { op, args: old.args.clone(), ty: self.ty(old.ty), origin: old.origin })
    }

    fn copy(
        &mut self,
        graph: &Graph,
        value: Value,
        node: &Node,
        types: &[Type],
        args: &[Expr<'g>],
    ) -> Result<Values<'g>> {
        let builder = self.builder;
        Ok(match &node.op {
            Op::Input => values![builder.input(graph.input_name(value).expect("an input has a name"), node.ty)],
            Op::Weight(weight) => values![builder.add_weight(weight.clone())],
            Op::Prim(prim) if !self.renamed.is_empty() => values![builder.apply(prim.clone(), args)],
            Op::Prim(prim) => values![builder.apply_typed(prim.clone(), args, node.ty)],
            Op::Call(call) if call.sizes.is_empty() => builder.push_call(call.clone(), args, types),
            Op::Call(call) => {
                let sizes =
                    call.sizes.iter().map(|symbol| builder.fresh_symbol(symbol.name(), Symbol::Size)).collect_vec();
                call.sizes.iter().zip(&sizes).for_each(|(old, &new)| self.rename(old, new.into()));
                let types = graph.results(value).map(|result| self.ty(graph[result].ty)).collect_vec();
                builder.push_call(Arc::new(Call { sizes, ..(**call).clone() }), args, &types)
            }
            Op::If(choice) => {
                builder.branch(args[0], |taken| self.region(&choice.branches[usize::from(!taken)], &args[1..]))?
            }
            Op::Loop(repeat) => self.copy_loop(repeat, args)?,
            Op::Size(symbol) => {
                let kind = if let Symbol::Signed(_) = symbol { Symbol::Signed } else { Symbol::Size };
                self.rename(symbol, args[0].to_symbol(symbol.name(), kind));
                values![args[0]]
            }
            Op::Result(_) => unreachable!("a node gives all of its results"),
        })
    }

    fn copy_loop(&mut self, old: &Loop, args: &[Expr<'g>]) -> Result<Values<'g>> {
        let Loop { conditional, reverse, ref body, .. } = *old;
        let (carried, rest) = args.split_at(old.carried);
        let (sliced, captured) = rest.split_at(old.sliced);
        let name =
            |dim: &Dim| dim.symbol().filter(|symbol| body.varying.contains(symbol)).map(|symbol| symbol.name().into());
        let names = |position: usize| body[body.input_at(1 + position)].ty.shape.iter().map(name).collect();
        let changing: Changing = (0..old.carried).map(names).collect();
        let repeat = Repeat { steps: old.steps.map(|steps| self.size(steps)), conditional, reverse, carried, sliced };
        self.builder.repeat_with(repeat, &changing, |step| {
            self.region(body, &[&[step.index], step.carried, step.slices, captured].concat())
        })
    }
}

impl Builder {
    /// A builder that starts with a graph's sources, metadata and entry guards.
    pub(crate) fn continuing(graph: &Graph) -> Self {
        let builder = Self::new();
        let mut state = builder.state.borrow_mut();
        state.graph.sources = graph.sources.clone();
        state.graph.guards = graph.guards.clone();
        state.graph.elements = graph.elements.clone();
        state.graph.metadata = graph.metadata.clone();
        state.graph.fitted = graph.fitted;
        state.graph.is_region = graph.is_region;
        state.graph.varying = graph.varying.clone();
        state.reserve_for(graph.nodes.len());
        drop(state);
        graph.inputs.values().for_each(|&input| builder.reserve_names(graph[input].ty));
        if graph.is_region {
            builder.reserve_outer_names(graph);
        }
        builder
    }

    /// For a pass that adds the nodes that compute sizes as they are, and does not replay.
    pub(crate) fn keep_later_guards(&self, graph: &Graph) {
        self.state.borrow_mut().graph.guards.extend(graph.later_guards.values().flatten().copied());
    }

    /// Builds a graph's nodes again, and returns what each of its values became.
    pub(crate) fn replay<'g>(&'g self, graph: &Graph, rewrite: &mut Rewrite<'_, 'g>) -> Result<Vec<Expr<'g>>> {
        Replay { builder: self, rewrite, renamed: FxHashMap::default() }.nodes(graph, None)
    }

    /// Builds a region's nodes and guards here, on these inputs, and returns its outputs. The symbols that it holds from
    /// around it must be this builder's.
    pub(crate) fn inline<'g>(&'g self, region: &Graph, inputs: &[Expr<'g>]) -> Result<Values<'g>> {
        region.metadata.iter().for_each(|(key, value)| self.set_metadata(key, value));
        Replay { builder: self, rewrite: &mut |_, _| Ok(None), renamed: FxHashMap::default() }.region(region, inputs)
    }

    /// The same, with every node from the present source.
    pub(crate) fn inline_here<'g>(&'g self, graph: &Graph, inputs: &[Expr<'g>]) -> Result<Values<'g>> {
        let origin = self.origin();
        let mut keep_origin = |_: Site, _: &[Expr<'g>]| {
            self.set_origin(origin);
            Ok(None)
        };
        Replay { builder: self, rewrite: &mut keep_origin, renamed: FxHashMap::default() }.region(graph, inputs)
    }

    /// Finishes with the outputs of the graph that was replayed.
    pub(crate) fn finish_like<'g>(&'g self, graph: &Graph, images: &[Expr<'g>]) -> Result<Graph> {
        self.finish(graph.outputs.iter().map(|(name, output)| (name, images[output.index()])))
    }
}

impl Graph {
    /// The graph with some nodes replaced. The rule is given each node but the inputs and the `size` nodes, in regions
    /// too, with its operands in the new graph. It returns results of the node's types, or `None` to keep it.
    pub(crate) fn rewrite(
        &self,
        mut rule: impl for<'g> FnMut(&Node, Args<'_, 'g>) -> Result<Option<Values<'g>>>,
    ) -> Result<Self> {
        let builder = Builder::continuing(self);
        let images = builder.replay(self, &mut |Site { node, types, is_renamed, .. }, args| {
            let operands: SmallVec<[Option<Expr>; 4]> = match &node.op {
                Op::Input | Op::Size(_) => return Ok(None),
                Op::Call(call) => call.spread(args.iter().copied()).into(),
                _ => args.iter().copied().map(Some).collect(),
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
            let fits = |(result, due): (&Expr, &Type)| {
                result.ty() == *due || is_renamed && result.dtype() == due.dtype && result.rank() == due.shape.rank()
            };
            ensure!(
                results.len() == types.len() && results.iter().zip(types).all(fits),
                "the rule for {} must give {}, but it gives {}",
                node.op_name(),
                types.iter().format(", "),
                results.iter().map(|result| result.ty()).format(", ")
            );
            Ok(Some(results))
        })?;
        builder.finish_like(self, &images)
    }

    /// The same graph with some symbols fixed.
    pub(crate) fn specialize(&self, bindings: &Bindings) -> Result<Self> {
        self.specialize_with(bindings, &Tensors::new())
    }

    /// The same, with these constants in place of the inputs of their names.
    pub(super) fn specialize_with(&self, bindings: &Bindings, values: &Tensors) -> Result<Self> {
        let builder = Builder::continuing(self);
        builder.state.borrow_mut().graph.guards.clear();
        builder.state.borrow_mut().graph.elements.retain(|element| !values.contains_key(element.name()));
        let value_of = |input: Value| Some(values![builder.constant(values.get(self.input_name(input)?)?.clone())]);
        let mut replay = Replay {
            builder: &builder,
            // A composite may refuse sizes that it now knows.
            rewrite: &mut |site, args| match &site.node.op {
                Op::Call(call) => builder.call_shared(call.op.clone(), &call.spread(args.iter().copied())).map(Some),
                Op::Input => Ok(site.value.and_then(value_of)),
                _ => Ok(None),
            },
            renamed: bindings.iter().map(|(symbol, value)| (symbol, value.into())).collect(),
        };
        replay.require(self.entry_guards())?;
        let images = replay.nodes(self, None)?;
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
        let images = builder
            .replay(self, &mut |site, _| Ok(site.value.and_then(|value| Some(values![*leaves.get(&value)?]))))?;
        builder.finish_like(self, &images)
    }
}
