//! An ONNX graph under construction, in which equal nodes are merged.

use std::cell::{Cell, RefCell};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::format::onnx::proto::code_of;
use crate::ir::{Binary, Origin, Type};
use crate::shape::Dim;
use crate::tensor::{DType, Scalar, Tensor};

/// In topological order. Each entry is one tensor, and its position is its id.
pub type Entries = IndexMap<Producer, Description, FxBuildHasher>;

#[derive(Default)]
pub struct Net {
    tensors: RefCell<Entries>,
    origin: Cell<Origin>,
}

/// Where a tensor comes from.
#[derive(PartialEq, Eq, Hash)]
pub enum Producer {
    Input(String),
    /// A weight has a name, and a constant has none.
    Initializer(Option<String>, Tensor),
    Op {
        op: &'static str,
        inputs: SmallVec<[usize; 4]>,
        attributes: Vec<(&'static str, Attribute)>,
    },
    /// A kept composite, by its place in the model's list of them. An absent operand is `None`.
    Kept {
        index: usize,
        inputs: Vec<Option<usize>>,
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
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
    Tensor(Tensor),
}

/// A tensor of a [`Net`].
#[derive(Clone, Copy)]
pub struct Handle {
    pub id: usize,
    pub ty: Type,
}

impl Net {
    /// Says which source node the tensors from now on belong to.
    pub fn set_origin(&self, origin: Origin) {
        self.origin.set(origin);
    }

    pub fn add(&self, producer: Producer, ty: Type) -> Handle {
        let mut tensors = self.tensors.borrow_mut();
        let entry = tensors.entry(producer);
        let id = entry.index();
        entry.or_insert(Description { ty, origin: self.origin.get() });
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
        self.add(Producer::Op { op, inputs, attributes: attributes.to_vec() }, ty)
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
            Self::Input(_) | Self::Initializer(..) => SmallVec::new(),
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
