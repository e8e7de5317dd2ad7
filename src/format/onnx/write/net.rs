//! An ONNX graph under construction, in which equal nodes are merged.

use std::cell::{Cell, RefCell};

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::error::Result;
use crate::format::onnx::proto::code_of;
use crate::ir::{Binary, Origin, Type};
use crate::shape::{Dim, Shape};
use crate::target::Target;
use crate::tensor::{DType, Scalar, Tensor};

/// In topological order. Each entry is one tensor, and its position is its id.
pub type Entries = IndexMap<Producer, Description, FxBuildHasher>;

pub struct Net<'t> {
    pub target: &'t Target,
    pub opset: i64,
    tensors: RefCell<Entries>,
    origin: Cell<Origin>,
    /// The subgraphs that are being written, from the outermost.
    open: RefCell<Vec<Scope>>,
    scopes: Cell<Scope>,
}

/// The number of a subgraph. That of the model's own graph is 0.
pub type Scope = u32;

/// A branch, or the body of a loop.
#[derive(PartialEq, Eq, Hash)]
pub struct Subgraph {
    pub attribute: &'static str,
    pub scope: Scope,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

/// Where a tensor comes from.
#[derive(PartialEq, Eq, Hash)]
pub enum Producer {
    Input(String),
    /// A weight has a name, and a constant has none.
    Initializer(Option<String>, Tensor),
    /// An input of a subgraph, by its position.
    Parameter(Scope, usize),
    Op {
        /// Equal nodes of two branches stay apart.
        scope: Scope,
        op: &'static str,
        inputs: SmallVec<[usize; 4]>,
        attributes: Vec<(&'static str, Attribute)>,
    },
    /// A kept composite, by its place in the model's list of them. An absent operand is `None`.
    Kept {
        index: usize,
        inputs: Vec<Option<usize>>,
    },
    /// `If` or `Loop`.
    Flow {
        op: &'static str,
        inputs: Vec<Option<usize>>,
        subgraphs: Vec<Subgraph>,
    },
    /// An output of the op or the kept composite at `node`. An op's own id is its output 0.
    Result {
        node: usize,
        index: usize,
    },
}

#[derive(Clone, Copy)]
pub struct Description {
    pub ty: Type,
    /// Of the first node that needed it.
    pub origin: Origin,
    /// The graph that its node is in. Every initializer is in the model's own.
    pub scope: Scope,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
    Tensor(Tensor),
}

/// A text of this name is no attribute, but the node's field.
pub const DOC_STRING: &str = "doc_string";

/// A tensor of a [`Net`].
#[derive(Clone, Copy)]
pub struct Handle {
    pub id: usize,
    pub ty: Type,
}

impl<'t> Net<'t> {
    pub fn new(target: &'t Target, opset: i64) -> Self {
        Self {
            target,
            opset,
            tensors: <_>::default(),
            origin: <_>::default(),
            open: <_>::default(),
            scopes: <_>::default(),
        }
    }

    /// Says which source node the tensors from now on belong to.
    pub fn set_origin(&self, origin: Origin) {
        self.origin.set(origin);
    }

    pub fn add(&self, producer: Producer, ty: Type) -> Handle {
        let mut tensors = self.tensors.borrow_mut();
        let entry = tensors.entry(producer);
        let id = entry.index();
        entry.or_insert(Description { ty, origin: self.origin.get(), scope: self.scope() });
        Handle { id, ty }
    }

    /// An op, with the type of its first output.
    pub fn op(
        &self,
        op: &'static str,
        inputs: &[Handle],
        attributes: &[(&'static str, Attribute)],
        ty: Type,
    ) -> Handle {
        let inputs = inputs.iter().map(|input| input.id).collect();
        let mut producer = Producer::Op { scope: 0, op, inputs, attributes: attributes.to_vec() };
        for &inner in &*self.open.borrow() {
            if self.tensors.borrow().contains_key(&producer) {
                break;
            }
            if let Producer::Op { scope, .. } = &mut producer {
                *scope = inner;
            }
        }
        self.add(producer, ty)
    }

    /// An op that is merged with none of an outer graph.
    pub fn unshared(
        &self,
        op: &'static str,
        inputs: &[Handle],
        attributes: &[(&'static str, Attribute)],
        ty: Type,
    ) -> Handle {
        let inputs = inputs.iter().map(|input| input.id).collect();
        self.add(Producer::Op { scope: self.scope(), op, inputs, attributes: attributes.to_vec() }, ty)
    }

    /// Whether a tensor is an input or an initializer.
    pub fn is_given(&self, x: Handle) -> bool {
        matches!(self.tensors.borrow().get_index(x.id), Some((Producer::Input(_) | Producer::Initializer(..), _)))
    }

    /// Indices in i32, for a target without i64. They were made of such, or are a constant.
    pub fn narrow_indices(&self, indices: Handle) -> Handle {
        if self.target.has_dtype(DType::I64) {
            return indices;
        }
        let tensors = self.tensors.borrow();
        let (source, constant) = match tensors.get_index(indices.id).expect("an id is a position").0 {
            Producer::Op { op: "Cast", inputs, .. } => (Handle { id: inputs[0], ty: tensors[inputs[0]].ty }, None),
            Producer::Initializer(_, tensor) => (indices, Some(tensor.cast(DType::I32))),
            _ => (indices, None),
        };
        drop(tensors);
        constant.map_or_else(|| self.cast(source, DType::I32), |tensor| self.constant(tensor))
    }

    /// Changes the shape that the file states for a tensor.
    pub fn restate(&self, x: Handle, shape: Shape) {
        self.tensors.borrow_mut()[x.id].ty.shape = shape;
    }

    fn scope(&self) -> Scope {
        self.open.borrow().last().copied().unwrap_or(0)
    }

    /// Writes a subgraph on inputs of these types.
    pub fn subgraph(
        &self,
        attribute: &'static str,
        inputs: &[Type],
        write: impl FnOnce(&[Handle]) -> Result<Vec<Handle>>,
    ) -> Result<Subgraph> {
        self.scopes.update(|scopes| scopes + 1);
        let scope = self.scopes.get();
        let origin = self.origin.get();
        self.open.borrow_mut().push(scope);
        let inputs: Vec<_> = inputs
            .iter()
            .enumerate()
            .map(|(position, &ty)| self.add(Producer::Parameter(scope, position), ty))
            .collect();
        // Each output must be a result of its own, of a node of the subgraph.
        let mut outputs = IndexSet::new();
        for mut output in write(&inputs)? {
            let is_own = |id: usize| {
                let tensors = self.tensors.borrow();
                let (producer, description) = tensors.get_index(id).expect("an id is a position");
                description.scope == scope && matches!(producer, Producer::Op { .. } | Producer::Result { .. })
            };
            while !(is_own(output.id) && outputs.insert(output.id)) {
                output = self.copy(output);
            }
        }
        self.open.borrow_mut().pop();
        self.set_origin(origin);
        Ok(Subgraph {
            attribute,
            scope,
            inputs: inputs.iter().map(|input| input.id).collect(),
            outputs: outputs.into_iter().collect(),
        })
    }

    /// An op with no attributes, whose output has the type of its first input.
    pub fn alike(&self, op: &'static str, inputs: &[Handle]) -> Handle {
        self.op(op, inputs, &[], inputs[0].ty)
    }

    pub fn constant(&self, tensor: Tensor) -> Handle {
        let ty = Type::of(&tensor);
        self.add(Producer::Initializer(None, tensor), ty)
    }

    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Handle {
        self.constant(Tensor::from_scalars(dtype, &[], [value.into()]))
    }

    pub fn cast(&self, x: Handle, dtype: DType) -> Handle {
        if x.ty.dtype == dtype { x } else { self.op("Cast", &[x], &[("to", dtype.into())], Type { dtype, ..x.ty }) }
    }

    /// Vectors of one dtype and of fixed lengths, joined.
    pub fn join(&self, parts: &[Handle]) -> Handle {
        let length: Dim = parts.iter().map(|part| part.ty.shape[0]).sum();
        let ty = Type::new(parts[0].ty.dtype, [length]);
        if let [only] = *parts { only } else { self.op("Concat", parts, &[("axis", 0.into())], ty) }
    }

    pub fn finish(self) -> Entries {
        self.tensors.into_inner()
    }
}

impl Producer {
    pub fn inputs(&self) -> SmallVec<[usize; 4]> {
        match self {
            Self::Input(_) | Self::Initializer(..) | Self::Parameter(..) => SmallVec::new(),
            Self::Flow { inputs, subgraphs, .. } => {
                let edges = subgraphs.iter().flat_map(|subgraph| subgraph.inputs.iter().chain(&subgraph.outputs));
                inputs.iter().flatten().chain(edges).copied().collect()
            }
            Self::Op { inputs, .. } => inputs.clone(),
            Self::Kept { inputs, .. } => inputs.iter().flatten().copied().collect(),
            Self::Result { node, .. } => SmallVec::from_elem(*node, 1),
        }
    }
}

impl From<usize> for Attribute {
    fn from(value: usize) -> Self {
        Self::Int(value as i64)
    }
}

impl From<&[usize]> for Attribute {
    fn from(values: &[usize]) -> Self {
        Self::Ints(values.iter().map(|&value| value as i64).collect())
    }
}

impl From<DType> for Attribute {
    fn from(dtype: DType) -> Self {
        Self::Int(code_of(dtype).into())
    }
}

/// `Mod` is ours with `fmod`, and `Atan` is `atan2(y, 1)`.
pub fn binary_op(op: Binary) -> &'static str {
    match op {
        Binary::Add => "Add",
        Binary::Sub => "Sub",
        Binary::Mul => "Mul",
        Binary::Div => "Div",
        Binary::Rem => "Mod",
        Binary::Pow => "Pow",
        Binary::Max => "Max",
        Binary::Min => "Min",
        Binary::Atan2 => "Atan",
    }
}
