//! A finished graph: nodes in topological order, each the definition of one value.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::{Attr, AttrValue, Composite, If, Loop, Prim};
use crate::error::{Error, Result};
use crate::shape::{Dim, Guard, Shape, Symbol};
use crate::tensor::{DType, Scalar, Tensor};

/// The handle of a node, and of the tensor that it defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub(crate) u32);

/// The dtype and shape of a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of its elements.
    pub dtype: DType,
    /// Its sizes, which may be symbolic.
    pub shape: Shape,
}

/// One step of a graph, and the definition of one value.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it does.
    pub op: Op,
    /// Earlier values. A call's absent operands are left out.
    pub args: SmallVec<[Value; 4]>,
    /// The type of its value.
    pub ty: Type,
    /// Where it came from.
    pub origin: Origin,
}

/// What a node does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Op {
    /// Named in [`Graph::inputs`].
    Input,
    /// A float tensor of the model.
    Weight(Arc<Weight>),
    /// One of the 50 primitives.
    Prim(Prim),
    /// The call itself is its first result. The others follow it at once.
    Call(Arc<Call>),
    /// A choice between two regions. Its further results follow it, as a call's do.
    If(Arc<If>),
    /// A region that is run step by step. Its further results follow it, as a call's do.
    Loop(Arc<Loop>),
    /// Gives back its 0-D i64 operand, and makes that the value of this symbol.
    Size(&'static Symbol),
    /// A further result of the call, branch or loop that is its operand.
    Result(usize),
}

/// A named float tensor of the model.
#[derive(Clone, Debug)]
pub struct Weight {
    /// Its name in the model.
    pub name: String,
    /// Its data.
    pub tensor: Tensor,
    /// Whether it has a gradient.
    pub role: Role,
}

/// How the passes treat a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Keeps its name through every pass, and is never folded.
    Trainable,
    /// 0-D: a constant, unless a gradient is asked for it by name.
    Scalar,
    /// Its value went into a size or an attribute, so it has no gradient.
    Attribute,
}

/// The use of a composite.
#[derive(Clone, Debug)]
pub struct Call {
    /// The composite, with its attributes.
    pub op: Arc<dyn Composite>,
    /// The positions of the optional operands that are left out.
    pub absent: SmallVec<[usize; 2]>,
    /// How many results it has.
    pub results: usize,
    /// The sizes of its results that depend on data. Each is new here, and is the whole size of an axis.
    pub sizes: Vec<&'static Symbol>,
}

/// The node of the user's model that a node came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    /// Its position in [`Graph::sources`].
    pub source: Option<u32>,
    /// Whether the node belongs to that source's gradient.
    pub backward: bool,
}

/// A node of the user's model, in the model's own words.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Its name.
    pub name: String,
    /// Its op, such as `LayerNormalization`.
    pub op: String,
}

/// What a model says about itself, such as its class labels. Every pass keeps it.
pub type Metadata = IndexMap<String, String>;

/// The key of [`Graph::lost_gradient`]. As metadata, it also travels in `.uf` and `.onnx` files.
pub(super) const LOST_GRADIENT: &str = "unfuse.lost_gradient";

pub(super) type Guards = IndexMap<Guard, Origin, rustc_hash::FxBuildHasher>;

/// Nodes in topological order, with named inputs and outputs. It never changes.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(super) nodes: Vec<Node>,
    pub(super) inputs: IndexMap<String, Value>,
    pub(super) outputs: IndexMap<String, Value>,
    pub(super) guards: Guards,
    /// The guards on sizes that nodes compute, each under the last of those nodes. A builder has them among `guards`.
    pub(super) later_guards: BTreeMap<Value, Vec<(Guard, Origin)>>,
    pub(super) sources: Arc<Vec<Source>>,
    /// Every [`Symbol::Element`] that a size may hold.
    pub(super) elements: Vec<&'static Symbol>,
    pub(super) metadata: Metadata,
    /// Whether it was fitted to a target, so that the builder must not join ops into one that the target may lack.
    pub(super) fitted: bool,
    /// Whether it is a part of another graph, whose symbols it may hold.
    pub(super) is_region: bool,
    /// The symbols that a region's inputs bind anew each time it runs.
    pub(super) varying: Vec<&'static Symbol>,
}

impl Value {
    /// Its position among the nodes.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl Type {
    /// The type with this dtype and shape.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The type of a tensor.
    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape())
    }
}

impl Op {
    /// The name of a primitive or a composite; or `input`, `weight`, `if`, `loop`, `size` or `result`.
    pub fn name(&self) -> &str {
        match self {
            Self::Input => "input",
            Self::Weight(_) => "weight",
            Self::Prim(prim) => prim.name(),
            Self::Call(call) => call.op.name(),
            Self::If(_) => "if",
            Self::Loop(_) => "loop",
            Self::Size(_) => "size",
            Self::Result(_) => "result",
        }
    }

    /// Every attribute by its name in the text form, with the defaults filled in.
    pub fn attributes(&self) -> Vec<(&'static str, Attr)> {
        match self {
            Self::Input | Self::Weight(_) | Self::If(_) | Self::Size(_) => Vec::new(),
            Self::Loop(repeat) => repeat.attributes(),
            Self::Prim(prim) => prim.attributes(),
            Self::Call(call) => call.op.attributes(),
            Self::Result(position) => vec![("position", position.to_attr())],
        }
    }
}

impl Node {
    /// Its primitive, if it is one.
    pub fn prim(&self) -> Option<&Prim> {
        match &self.op {
            Op::Prim(prim) => Some(prim),
            _ => None,
        }
    }

    /// The data of a constant or a weight.
    pub fn tensor(&self) -> Option<&Tensor> {
        match &self.op {
            Op::Prim(Prim::Const(tensor)) => Some(tensor),
            Op::Weight(weight) => Some(&weight.tensor),
            _ => None,
        }
    }

    /// The name of its op.
    pub fn op_name(&self) -> &str {
        self.op.name()
    }

    /// How many values it defines, counting its further results.
    pub fn results(&self) -> usize {
        match &self.op {
            Op::Call(call) => call.results,
            Op::If(choice) => choice.branches[0].outputs.len(),
            Op::Loop(repeat) => repeat.body.outputs.len(),
            Op::Result(_) => 0,
            Op::Input | Op::Weight(_) | Op::Prim(_) | Op::Size(_) => 1,
        }
    }
}

impl Call {
    /// The composite with a function applied to each size in its attributes.
    pub(crate) fn map_dims(&self, f: impl Fn(Dim) -> Dim) -> Result<Arc<dyn Composite>> {
        let changed = self
            .op
            .attributes()
            .into_iter()
            .filter_map(|(name, attr)| Some((name, attr.map_dims(&f))).filter(|_| attr.is_symbolic()));
        let changed: Vec<_> = changed.collect();
        if changed.is_empty() { Ok(self.op.clone()) } else { self.op.configured(&changed) }
    }

    /// Puts the operands that are present back at their positions.
    pub fn spread<T>(&self, present: impl IntoIterator<Item = T>) -> Vec<Option<T>> {
        let mut operands: Vec<_> = present.into_iter().map(Some).collect();
        self.absent.iter().for_each(|&position| operands.insert(position, None));
        operands
    }
}

impl Graph {
    /// Node `i` defines `Value(i)`.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The nodes in order, each with its value.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(index, node)| (Value(index as u32), node))
    }

    /// The inputs by name, in order.
    pub fn inputs(&self) -> &IndexMap<String, Value> {
        &self.inputs
    }

    /// The name of a value that is an input.
    pub fn input_name(&self, input: Value) -> Option<&str> {
        let position = self.inputs.binary_search_by(|_, value| value.cmp(&input)).ok()?;
        self.inputs.get_index(position).map(|(name, _)| name.as_str())
    }

    /// The outputs by name, in order.
    pub fn outputs(&self) -> &IndexMap<String, Value> {
        &self.outputs
    }

    /// The weights, used or not.
    pub fn weights(&self) -> impl Iterator<Item = (Value, &Weight)> {
        self.iter().filter_map(|(value, node)| match &node.op {
            Op::Weight(weight) => Some((value, &**weight)),
            _ => None,
        })
    }

    /// What must hold between the sizes of a run, each with the node that needs it.
    pub fn guards(&self) -> impl Iterator<Item = (Guard, Origin)> {
        self.entry_guards().chain(self.later_guards.values().flatten().copied())
    }

    /// The guards that can be checked before any node has run.
    pub fn entry_guards(&self) -> impl Iterator<Item = (Guard, Origin)> {
        self.guards.iter().map(|(&guard, &origin)| (guard, origin))
    }

    /// The guards that can be checked once this node has computed its sizes.
    pub fn guards_after(&self, value: Value) -> impl Iterator<Item = (Guard, Origin)> {
        self.later_guards.get(&value).into_iter().flatten().copied()
    }

    /// For a loop's body, the carried sizes that may change from step to step. Each is the whole size of an input's axis.
    pub fn varying(&self) -> &[&'static Symbol] {
        &self.varying
    }

    /// What the model says about itself.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The first op that was lowered to primitives with another gradient than its own.
    pub(crate) fn lost_gradient(&self) -> Option<&str> {
        self.metadata.get(LOST_GRADIENT).map(String::as_str)
    }

    /// The nodes of the user's model.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// The node of the user's model that an origin names.
    pub fn source(&self, origin: Origin) -> Option<&Source> {
        self.sources.get(origin.source? as usize)
    }

    /// The values that a node defines.
    pub fn results(&self, value: Value) -> impl Iterator<Item = Value> + use<> {
        (value.0..).take(self[value].results()).map(Value)
    }

    /// The types of all results of a node.
    pub fn result_types(&self, value: Value) -> Vec<Type> {
        self.nodes[value.index()..][..self[value].results()].iter().map(|node| node.ty).collect()
    }

    /// The same graph with other outputs.
    pub(crate) fn with_outputs(&self, outputs: IndexMap<String, Value>) -> Self {
        Self { outputs, ..self.clone() }.pruned()
    }

    /// Names the source node in an error.
    pub(crate) fn blame(&self, origin: Origin, error: Error) -> Error {
        match self.source(origin) {
            Some(source) if origin.backward => error.at(format_args!("the gradient of {source}")),
            Some(source) => error.at(source),
            None => error,
        }
    }

    /// The one value of a constant whose elements are all that value by construction.
    pub(crate) fn splat(&self, value: Value) -> Option<Scalar> {
        let node = &self[value];
        let stored = if let Prim::Broadcast { .. } = node.prim()? { &self[node.args[0]] } else { node };
        match stored.prim()? {
            Prim::Const(tensor) if tensor.numel() == 1 => Some(tensor.get(0)),
            _ => None,
        }
    }

    pub(crate) fn operation_count(&self) -> usize {
        self.operations().count()
    }

    /// The nodes that compute, those of regions included: no inputs or weights, and no constants or sizes, broadcast or not.
    pub(crate) fn operations(&self) -> impl Iterator<Item = &Node> {
        self.with_regions().flat_map(|graph| graph.nodes.iter().filter(|node| graph.computes(node)))
    }

    pub(crate) fn computes(&self, node: &Node) -> bool {
        let is_leaf = |node: &Node| matches!(node.prim(), Some(Prim::Const(_) | Prim::Dim { .. }));
        match &node.op {
            Op::Prim(Prim::Broadcast { .. }) => !is_leaf(&self[node.args[0]]),
            Op::Prim(_) | Op::Call(_) | Op::If(_) | Op::Loop(_) | Op::Size(_) => !is_leaf(node),
            Op::Input | Op::Weight(_) | Op::Result(_) => false,
        }
    }
}

impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.index()]
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "node {:?} ({})", self.name, self.op.escape_debug())
    }
}
