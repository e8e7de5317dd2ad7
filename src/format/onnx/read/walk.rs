//! The walk over a graph's nodes, into subgraphs and into the bodies of functions.
//!
//! It recurses only where the file nests, and no deeper than [`MAX_DEPTH`].

use std::path::Path;
use std::rc::Rc;

use smallvec::smallvec;

use super::control::{self, ControlRule, Holder};
use super::functions::{self, Functions};
use super::opsets::standard_version;
use super::refusal::{CONVERT, why_not};
use super::scope::{Frame, Scope};
use super::types::StatedTypes;
use super::weights::InnerWeights;
use super::{flex, order, unknown};
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::ReadOptions;
use crate::format::flow::{MAX_INNER_NODES, Slot, Slots};
use crate::format::onnx::is_standard;
use crate::format::onnx::ops::{self, Attributes, Node, training};
use crate::format::onnx::proto::{FunctionProto, GraphProto, ModelProto, NodeProto};
use crate::format::onnx::subgraphs::{reads, subgraphs};
use crate::format::onnx::tensors::{Store, foreign_type, format};
use crate::format::unread::{Cure, Refusals};
use crate::ir::Builder;
use crate::shape::Bindings;

/// How deep functions and subgraphs may nest.
const MAX_DEPTH: usize = 48;

/// How a node is read.
enum Meaning<'m> {
    Op(OpMeaning),
    Function(&'m FunctionProto),
}

#[derive(Clone, Copy)]
enum OpMeaning {
    Rule(ops::Rule),
    /// One of ONNX Runtime's own ops.
    Runtime(ops::Rule),
    Slots(ops::SlotRule),
    Control(ControlRule),
    /// It passes through whole.
    Kept,
}

/// Whether it is neither narrow nor a sequence.
fn is_plain(slot: &Slot) -> bool {
    !matches!(slot, Slot::Narrow(..) | Slot::Sequence(_))
}

pub struct Reader<'m, 'g> {
    pub builder: &'g Builder,
    pub options: &'m ReadOptions,
    /// The sizes that the options fix.
    pub bindings: Bindings,
    pub refusals: Refusals,
    /// Whether refused nodes give results of their stated types.
    pub is_surveying: bool,
    store: Rc<Store<'m>>,
    functions: Functions<'m>,
    inner_weights: InnerWeights<'m, 'g>,
    inner_nodes: usize,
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
            is_surveying: false,
            store: Store::new(path).into(),
            functions: Functions::new(model)?,
            inner_weights: InnerWeights::new(model),
            inner_nodes: 0,
        })
    }

    /// Reads a graph whose inputs are in the scope, and gives its outputs.
    pub fn graph(
        &mut self,
        graph: &'m GraphProto,
        mut scope: Scope<'_, 'm, 'g>,
        frame: &Frame<'m>,
    ) -> Result<Slots<'g>> {
        self.inner_nodes += if frame.depth == 0 { 0 } else { 1 + graph.node.len() };
        let is_modest = self.inner_nodes <= MAX_INNER_NODES;
        ensure!(is_modest, "reading its subgraphs takes over the limit of {MAX_INNER_NODES} nodes");
        let dense = graph.initializer.iter().map(|tensor| (tensor, None));
        let sparse = graph.sparse_initializer.iter().filter_map(|sparse| Some((sparse.values.as_ref()?, Some(sparse))));
        for (tensor, sparse) in dense.chain(sparse) {
            let name = &tensor.name[..];
            let blame = |error: Error| error.at(format_args!("initializer {name:?}"));
            if let Some(format) = format(tensor.data_type.into()).filter(|_| sparse.is_none()) {
                let values = self.store.decoded(self.builder, tensor, format).map_err(blame)?;
                scope.define(name, Slot::Narrow(values, format))?;
                continue;
            }
            if let Some(what) = foreign_type(tensor.data_type.into()) {
                self.refusals.add("initializer", name, &what, Cure::None);
                scope.define(name, Slot::Refused)?;
                continue;
            }
            let data =
                || sparse.map_or_else(|| self.store.dense(tensor), |sparse| self.store.sparse(sparse)).map_err(blame);
            let value = match frame.depth {
                0 => self.builder.weight(name, data()?),
                // A function's body is read once for each call.
                _ if !frame.prefix.is_empty() => self.builder.constant(data()?),
                _ => self.inner_weights.get(self.builder, tensor, data)?,
            };
            scope.define(name, Slot::Value(value))?;
        }
        let frame = frame.of_graph(graph);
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
            let blame = |error: Error| error.at(frame.place_of(node));
            let inputs = reads(node).map(|name| scope.get(name)).collect::<Result<_>>().map_err(blame)?;
            self.node(node, inputs, &mut scope, frame)?;
        }
        let output = |name: &str| match scope.get(name)? {
            _ if frame.depth == 0 && name.is_empty() => bail!("it has no name"),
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
                let slot = results.as_ref().map_or(Some(Slot::Refused), |results| results.get(position).cloned());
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
        let is_reachable = !inputs.iter().any(Slot::is_refused);
        let meaning = match self.meaning(proto, frame) {
            Some(Meaning::Function(function)) => {
                let inputs = &inputs[..proto.input.len()];
                return self.call(function, inputs, attributes, frame.name_of(proto), frame).map(Some);
            }
            Some(Meaning::Op(meaning)) if is_reachable => meaning,
            meaning => {
                self.list_unknown(proto, inputs, frame);
                return meaning.map_or_else(|| self.stand_ins(proto, frame), |_| Ok(None));
            }
        };
        let has_opset = frame.version > 0 || !is_standard(&proto.domain);
        ensure!(has_opset, "the model imports no opset for the standard domain");
        let store = self.store.clone();
        let node = Node::new(proto, frame.version, inputs, attributes, self.builder, &store, &self.options.keep);
        let can_be_kept = matches!(meaning, OpMeaning::Runtime(_) | OpMeaning::Kept);
        let (cause, cure) = match self.translate(meaning, &node, inputs, scope, frame) {
            Ok(results) => match node.unread() {
                None => return Ok(Some(results)),
                Some(what) if can_be_kept => (format!("{what}, which we do not read"), Cure::Keep),
                Some(what) => (format!("{what}, which we do not read in opset {}", frame.version), CONVERT),
            },
            Err(error) => {
                let error = self.builder.needing_inputs(error);
                if error.needs().is_empty() && !node.is_refused() {
                    return Err(error);
                }
                let cure =
                    if can_be_kept && error.needs().is_empty() { Cure::Keep } else { Cure::fixing(error.needs()) };
                (error.cause_within(&frame.place_of(proto)), cure)
            }
        };
        // Once its sizes are fixed, it may give other types than the stated ones.
        let awaits_sizes = matches!(cure, Cure::Fix(_));
        self.refuse(proto, inputs, frame, &cause, cure);
        self.list_unknown(proto, inputs, frame);
        if awaits_sizes { Ok(None) } else { self.stand_ins(proto, frame) }
    }

    fn translate(
        &mut self,
        meaning: OpMeaning,
        node: &Node<'_, 'm, 'g>,
        inputs: &[Slot<'g>],
        scope: &Scope<'_, 'm, 'g>,
        frame: &Frame<'m>,
    ) -> Result<Slots<'g>> {
        let own = &inputs[..node.proto.input.len()];
        let mut unusual = inputs.iter().enumerate().filter(|(_, input)| !is_plain(input));
        match meaning {
            OpMeaning::Slots(rule) => Ok(smallvec![rule(node, own)?]),
            OpMeaning::Control(rule) => {
                node.inputs();
                rule(&mut Holder { reader: self, node, inputs: own, scope, frame })
            }
            OpMeaning::Rule(rule) | OpMeaning::Runtime(rule) => {
                unusual.try_for_each(|(at, input)| match *input {
                    Slot::Narrow(_, format) => ops::admit_narrow(node, at, format),
                    _ => bail!("input {at} must be a tensor, but it is {input}"),
                })?;
                Ok(node.slots_of(rule(node)?))
            }
            OpMeaning::Kept => match unusual.next() {
                Some((_, input)) => Err(node.refuse(format_args!("a kept op that reads {input}"))),
                None => Ok(node.slots_of(unknown::keep(node, frame, &self.functions, &self.bindings)?)),
            },
        }
    }

    fn meaning(&self, node: &'m NodeProto, frame: &Frame) -> Option<Meaning<'m>> {
        let op = &node.op_type[..];
        let is_kept = self.options.keep.contains(&node.op_type);
        let control = || control::RULES.iter().find(|(name, _)| *name == op && !is_kept);
        let standard = || {
            (ops::slot_rule(op).map(OpMeaning::Slots))
                .or_else(|| ops::rule(op, frame.version).map(OpMeaning::Rule))
                .or_else(|| control().map(|&(_, rule)| OpMeaning::Control(rule)))
        };
        let runtime = || ops::runtime_rule(node).map(|rule| Meaning::Op(OpMeaning::Runtime(rule)));
        let known = match &node.domain[..] {
            domain if is_standard(domain) => standard(),
            flex::DOMAIN if op == "FlexAttention" && !is_kept => Some(OpMeaning::Control(flex::read_flex_attention)),
            training::DOMAIN => {
                training::RULES.iter().find(|(name, _)| *name == op).map(|&(_, rule)| OpMeaning::Rule(rule))
            }
            _ => None,
        };
        match known {
            None if !is_kept => self.functions.find(node).map(Meaning::Function).or_else(runtime),
            meaning => Some(Meaning::Op(meaning.unwrap_or(OpMeaning::Kept))),
        }
    }

    /// Lists a node. Keeping it is advised only with all else that this takes.
    fn refuse(&mut self, proto: &'m NodeProto, inputs: &[Slot<'g>], frame: &Frame<'m>, cause: &str, cure: Cure) {
        let obstacle = match cure {
            Cure::Keep if !inputs.iter().all(is_plain) => Some(Cure::None),
            Cure::Keep => unknown::obstacle(proto, frame, &self.functions),
            _ => None,
        };
        for cure in obstacle.into_iter().chain([cure]) {
            self.refusals.add(&proto.op_type, &frame.name_of(proto), cause, cure);
        }
    }

    /// Lists a node that is passed over if we do not know its op, and likewise the nodes of its subgraphs.
    fn list_unknown(&mut self, proto: &'m NodeProto, inputs: &[Slot<'g>], frame: &Frame<'m>) {
        if self.meaning(proto, frame).is_none() {
            let (what, cure) = why_not(&proto.domain, &proto.op_type);
            self.refuse(proto, inputs, frame, &what, cure);
        }
        for graph in subgraphs(proto) {
            let frame = frame.of_graph(graph);
            graph.node.iter().for_each(|inner| self.list_unknown(inner, &[], &frame));
        }
    }

    fn stand_ins(&self, proto: &NodeProto, frame: &Frame<'m>) -> Result<Option<Slots<'g>>> {
        self.is_surveying.then(|| unknown::stand_ins(self.builder, proto, frame, &self.bindings)).transpose()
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
            scope.define(name, inputs.get(position).cloned().unwrap_or(Slot::Absent))?;
        }
        attributes.extend(function.attribute_proto.iter().map(|default| (&default.name[..], default)));
        let opsets = if function.opset_import.is_empty() { caller.opsets } else { &function.opset_import };
        let version = standard_version(opsets)?;
        let types = StatedTypes::new([&function.value_info, &[]]);
        let frame = Frame { opsets, version, attributes, prefix: name + "/", types, depth: caller.depth + 1 };
        self.body(&function.node, function.output.iter().map(String::as_str), scope, &frame)
    }
}
