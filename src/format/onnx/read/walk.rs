//! The walk over a graph's nodes, into the chosen branch of an `If` and into the bodies of functions.
//!
//! It recurses only where the file nests, and no deeper than [`MAX_DEPTH`].

use std::path::Path;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::functions::{self, Functions};
use super::opsets::standard_version;
use super::refusal::{Cure, Refusals, why_not};
use super::types::StatedTypes;
use super::{order, unknown};
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::ReadOptions;
use crate::format::onnx::is_standard;
use crate::format::onnx::ops::{self, Attributes, Node};
use crate::format::onnx::proto::{FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto};
use crate::format::onnx::subgraphs::{nested, reads};
use crate::format::onnx::tensors::{Store, foreign_type};
use crate::ir::{Builder, Expr, Values};
use crate::shape::Bindings;

/// How deep functions and branches may nest.
const MAX_DEPTH: usize = 48;

/// What a name stands for.
#[derive(Clone, Copy)]
pub enum Slot<'g> {
    Value(Expr<'g>),
    /// An optional operand that is left out.
    Absent,
    /// It comes from something that we cannot lower.
    Refused,
}

type Slots<'g> = SmallVec<[Slot<'g>; 4]>;

impl<'g> Slot<'g> {
    pub fn value(self) -> Option<Expr<'g>> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }
}

/// The names of one graph, and of those around it.
#[derive(Default)]
pub struct Scope<'s, 'm, 'g> {
    names: FxHashMap<&'m str, Slot<'g>>,
    outer: Option<&'s Scope<'s, 'm, 'g>>,
}

impl<'m, 'g> Scope<'_, 'm, 'g> {
    pub fn with_capacity(names: usize) -> Self {
        Self { names: FxHashMap::with_capacity_and_hasher(names, Default::default()), outer: None }
    }

    pub fn define(&mut self, name: &'m str, slot: Slot<'g>) -> Result<()> {
        ensure!(name.is_empty() || self.names.insert(name, slot).is_none(), "{name:?} is defined twice");
        Ok(())
    }

    fn find(&self, name: &str) -> Option<Slot<'g>> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        if name.is_empty() { Some(Slot::Absent) } else { scopes.find_map(|scope| scope.names.get(name).copied()) }
    }

    fn get(&self, name: &str) -> Result<Slot<'g>> {
        let missing =
            || error!("nothing defines {name:?}").suggest(name, itertools::sorted(self.names.keys().copied()));
        self.find(name).ok_or_else(missing)
    }
}

/// What the nodes of one graph or function body have in common.
#[derive(Clone)]
pub struct Frame<'m> {
    opsets: &'m [OperatorSetIdProto],
    /// The opset of the standard domain, or 0.
    version: i64,
    /// In a function: the call's attributes, then the defaults.
    attributes: Attributes<'m>,
    /// In a function: the names of the calls that lead to it.
    prefix: String,
    types: Rc<StatedTypes<'m>>,
    depth: usize,
}

impl<'m> Frame<'m> {
    pub fn main(model: &'m ModelProto) -> Result<Self> {
        Ok(Self {
            opsets: &model.opset_import,
            version: standard_version(&model.opset_import)?,
            attributes: Attributes::new(),
            prefix: String::new(),
            types: Rc::default(),
            depth: 0,
        })
    }

    /// A node's attributes, with those that refer to the call's filled in.
    fn attributes_of(&self, node: &'m NodeProto) -> Attributes<'m> {
        let resolved = node.attribute.iter().filter_map(|attribute| match &attribute.ref_attr_name[..] {
            "" => Some((&attribute.name[..], attribute)),
            reference => {
                self.attributes.iter().find(|(name, _)| *name == reference).map(|given| (&attribute.name[..], given.1))
            }
        });
        resolved.collect()
    }

    fn name_of(&self, node: &NodeProto) -> String {
        let own =
            if node.name.is_empty() { node.output.iter().find(|name| !name.is_empty()) } else { Some(&node.name) };
        [&self.prefix[..], own.map_or("", String::as_str)].concat()
    }
}

/// How a node is read.
enum Meaning<'m> {
    Op(OpMeaning),
    Function(&'m FunctionProto),
}

enum OpMeaning {
    Rule(ops::Rule),
    Branch,
    /// We have no rule for it, and it passes through.
    Kept,
}

/// What an op is translated to.
enum Outcome<'m, 'g> {
    Results(Values<'g>),
    /// The graph that gives its results.
    Branch(&'m GraphProto),
    Refused(String, Cure),
}

pub struct Reader<'m, 'g> {
    pub builder: &'g Builder,
    pub options: &'m ReadOptions,
    /// The sizes that the options fix.
    pub bindings: Bindings,
    pub refusals: Refusals,
    store: Store<'m>,
    functions: Functions<'m>,
    /// The names of the weights that branches hold.
    inner_weights: FxHashSet<&'m str>,
}

impl<'m, 'g> Reader<'m, 'g> {
    pub fn new(
        model: &'m ModelProto,
        builder: &'g Builder,
        path: Option<&'m Path>,
        options: &'m ReadOptions,
    ) -> Result<Self> {
        Ok(Self {
            builder,
            options,
            bindings: Bindings::default(),
            refusals: Refusals::default(),
            store: Store::new(path),
            functions: Functions::new(model)?,
            inner_weights: FxHashSet::default(),
        })
    }

    /// Reads a graph whose inputs are in the scope, and gives its outputs.
    pub fn graph(
        &mut self,
        graph: &'m GraphProto,
        mut scope: Scope<'_, 'm, 'g>,
        frame: &Frame<'m>,
    ) -> Result<Slots<'g>> {
        let dense = graph.initializer.iter().map(|tensor| (tensor, None));
        let sparse = graph.sparse_initializer.iter().filter_map(|sparse| Some((sparse.values.as_ref()?, Some(sparse))));
        for (tensor, sparse) in dense.chain(sparse) {
            let name = &tensor.name[..];
            if let Some(what) = foreign_type(tensor.data_type.into()) {
                self.refusals.add("initializer", name, what, Cure::None);
                scope.define(name, Slot::Refused)?;
                continue;
            }
            let tensor = sparse.map_or_else(|| self.store.dense(tensor), |sparse| self.store.sparse(sparse));
            let tensor = tensor.map_err(|error| error.at(format_args!("initializer {name:?}")))?;
            // Two branches may use one name, and a function's body may be read many times. Those are constants.
            let named = frame.depth == 0 || frame.prefix.is_empty() && self.inner_weights.insert(name);
            scope.define(
                name,
                Slot::Value(if named { self.builder.weight(name, tensor) } else { self.builder.constant(tensor) }),
            )?;
        }
        let frame = Frame { types: StatedTypes::new([&graph.value_info, &graph.output]), ..frame.clone() };
        self.body(&graph.node, graph.output.iter().map(|output| &output.name[..]), scope, &frame)
    }

    fn body(
        &mut self,
        nodes: &'m [NodeProto],
        outputs: impl Iterator<Item = &'m str>,
        mut scope: Scope<'_, 'm, 'g>,
        frame: &Frame<'m>,
    ) -> Result<Slots<'g>> {
        ensure!(frame.depth <= MAX_DEPTH, "functions and branches nest deeper than the limit of {MAX_DEPTH}");
        // Files list their nodes in order, nearly always. The rest is sorted from the first node that is early.
        let mut pending = nodes;
        while let Some((node, rest)) = pending.split_first()
            && let Some(inputs) = reads(node).map(|name| scope.find(name)).collect()
        {
            self.node(node, inputs, &mut scope, frame)?;
            pending = rest;
        }
        for node in order::sorted(pending)? {
            let blame = |error: Error| {
                error.at(format_args!("node {:?} ({})", frame.name_of(node), node.op_type.escape_debug()))
            };
            let inputs = reads(node).map(|name| scope.get(name)).collect::<Result<_>>().map_err(blame)?;
            self.node(node, inputs, &mut scope, frame)?;
        }
        let output = |name: &str| match scope.get(name)? {
            Slot::Absent if frame.depth == 0 => bail!("it has no name"),
            slot => Ok(slot),
        };
        outputs.map(|name| output(name).map_err(|error| error.at(format_args!("output {name:?}")))).collect()
    }

    /// `inputs` are the node's own, then those that its subgraphs read.
    fn node(
        &mut self,
        proto: &'m NodeProto,
        inputs: Slots<'g>,
        scope: &mut Scope<'_, 'm, 'g>,
        frame: &Frame<'m>,
    ) -> Result<()> {
        self.builder.begin(frame.name_of(proto), &proto.op_type);
        let defined = self.results(proto, &inputs, scope, frame).and_then(|results| {
            for (position, name) in proto.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                let slot = results.as_ref().map_or(Some(Slot::Refused), |results| results.get(position).copied());
                scope.define(name, slot.ok_or_else(|| error!("it has no result {position} to name {name:?}"))?)?;
            }
            Ok(())
        });
        // An error that the builder kept came first, and may be the cause of the rule's own.
        self.builder.status().and(defined.map_err(|error| self.builder.blame(error)))
    }

    /// `None` if they are refused.
    fn results(
        &mut self,
        proto: &'m NodeProto,
        inputs: &[Slot<'g>],
        scope: &Scope<'_, 'm, 'g>,
        frame: &Frame<'m>,
    ) -> Result<Option<Slots<'g>>> {
        let attributes = frame.attributes_of(proto);
        let is_reachable = !inputs.iter().any(|input| matches!(input, Slot::Refused));
        let meaning = match self.meaning(proto, frame) {
            Some(Meaning::Function(function)) => {
                let inputs = &inputs[..proto.input.len()];
                return self.call(function, inputs, attributes, frame.name_of(proto), frame).map(Some);
            }
            Some(Meaning::Op(meaning)) if is_reachable => meaning,
            _ => {
                self.list_unknown(proto, frame);
                return Ok(None);
            }
        };
        match self.translate(meaning, proto, inputs, attributes, frame)? {
            Outcome::Results(results) => Ok(Some(results.into_iter().map(Slot::Value).collect())),
            Outcome::Branch(branch) => {
                let scope = Scope { names: FxHashMap::default(), outer: Some(scope) };
                self.graph(branch, scope, &Frame { depth: frame.depth + 1, ..frame.clone() }).map(Some)
            }
            Outcome::Refused(cause, cure) => {
                self.refusals.add(&proto.op_type, &frame.name_of(proto), &cause, cure);
                self.list_unknown(proto, frame);
                Ok(None)
            }
        }
    }

    fn translate(
        &self,
        meaning: OpMeaning,
        proto: &'m NodeProto,
        inputs: &[Slot<'g>],
        attributes: Attributes<'m>,
        frame: &Frame<'m>,
    ) -> Result<Outcome<'m, 'g>> {
        let has_opset = frame.version > 0 || !is_standard(&proto.domain);
        ensure!(has_opset, "the model imports no opset for the standard domain");
        let operands = inputs.iter().map(|input| input.value()).collect();
        let node = Node::new(proto, frame.version, operands, attributes, self.builder, &self.store, &self.options.keep);
        let outcome = match meaning {
            OpMeaning::Rule(rule) => rule(&node).map(Outcome::Results),
            OpMeaning::Branch => ops::chosen_branch(&node).map(Outcome::Branch),
            OpMeaning::Kept => {
                unknown::keep(&node, frame.opsets, &self.functions, &frame.types, &self.bindings).map(Outcome::Results)
            }
        };
        let error = match outcome {
            Ok(outcome) => return Ok(node.unread().map_or(outcome, |what| Outcome::Refused(what, Cure::Convert))),
            Err(error) => error,
        };
        let cure = match error.needed_symbols() {
            [] if !node.is_refused() => return Err(error),
            [] if ops::may_depend_on_data(&proto.op_type) => Cure::Keep,
            [] => Cure::None,
            symbols => Cure::Sizes(symbols.into()),
        };
        Ok(Outcome::Refused(error.cause().into(), cure))
    }

    fn meaning(&self, node: &'m NodeProto, frame: &Frame) -> Option<Meaning<'m>> {
        let is_standard = is_standard(&node.domain);
        let is_kept = self.options.keep.contains(&node.op_type);
        Some(Meaning::Op(match ops::rule(&node.op_type, frame.version).filter(|_| is_standard) {
            Some(_) if is_kept && ops::may_depend_on_data(&node.op_type) => OpMeaning::Kept,
            Some(rule) => OpMeaning::Rule(rule),
            None if is_kept => OpMeaning::Kept,
            None if is_standard && node.op_type == "If" => OpMeaning::Branch,
            None => return self.functions.find(node).map(Meaning::Function),
        }))
    }

    /// Lists a node that is passed over if we do not know its op, and likewise the nodes of its subgraphs.
    fn list_unknown(&mut self, proto: &'m NodeProto, frame: &Frame<'m>) {
        for inner in [proto].into_iter().chain(nested(proto)) {
            if self.meaning(inner, frame).is_none() {
                let (what, cure) = why_not(&inner.domain, &inner.op_type);
                self.refusals.add(&inner.op_type, &frame.name_of(inner), &what, cure);
            }
        }
    }

    fn call(
        &mut self,
        function: &'m FunctionProto,
        inputs: &[Slot<'g>],
        mut attributes: Attributes<'m>,
        name: String,
        caller: &Frame<'m>,
    ) -> Result<Slots<'g>> {
        ensure!(inputs.len() <= function.input.len(), "the function takes only {} operands", function.input.len());
        for (name, _) in &attributes {
            ensure!(functions::takes(function, name), "the function takes no attribute {name:?}");
        }
        let mut scope = Scope::default();
        for (position, name) in function.input.iter().enumerate() {
            scope.define(name, inputs.get(position).copied().unwrap_or(Slot::Absent))?;
        }
        attributes.extend(function.attribute_proto.iter().map(|default| (&default.name[..], default)));
        let opsets = if function.opset_import.is_empty() { caller.opsets } else { &function.opset_import };
        let version = standard_version(opsets)?;
        let types = StatedTypes::new([&function.value_info, &[]]);
        let frame = Frame { opsets, version, attributes, prefix: name + "/", types, depth: caller.depth + 1 };
        self.body(&function.node, function.output.iter().map(String::as_str), scope, &frame)
    }
}
