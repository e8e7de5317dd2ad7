//! An ONNX graph under construction. Equal nodes are merged, and only those that an output needs are written.

use std::cell::{Cell, RefCell};
use std::ops::{Add, Div, Mul, Sub};

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::sizes::Sizes;
use crate::format::onnx::proto::code_of;
use crate::shape::{Axes, Shape};
use crate::tensor::{DType, Scalar, Tensor};

/// The newest opset whose every primitive loads in ONNX Runtime.
const OPSET: i64 = 21;

pub struct Net {
    /// In topological order.
    nodes: RefCell<IndexSet<Node, FxBuildHasher>>,
    opset: Cell<i64>,
    pub sizes: Sizes,
}

/// Each node is one tensor, and its position is its id.
#[derive(PartialEq, Eq, Hash)]
pub enum Node {
    Input(String),
    Initializer(Option<String>, Tensor),
    Op {
        op: &'static str,
        inputs: SmallVec<[usize; 4]>,
        attributes: Vec<(&'static str, Attribute)>,
    },
    /// A kept composite, by its place in the writer's list of them. An absent operand is `None`.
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

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
}

/// A tensor of a [`Net`]. Its methods write exactly the op that they name, with ONNX's implicit broadcasting.
#[derive(Clone, Copy)]
pub struct Wire<'n> {
    pub net: &'n Net,
    pub id: usize,
    pub dtype: DType,
}

impl Net {
    pub fn new() -> Self {
        Self { nodes: RefCell::default(), opset: Cell::new(OPSET), sizes: Sizes::default() }
    }

    pub fn add(&self, node: Node, dtype: DType) -> Wire<'_> {
        self.wire(self.nodes.borrow_mut().insert_full(node).0, dtype)
    }

    pub fn wire(&self, id: usize, dtype: DType) -> Wire<'_> {
        Wire { net: self, id, dtype }
    }

    pub fn constant(&self, tensor: Tensor) -> Wire<'_> {
        let dtype = tensor.dtype();
        self.add(Node::Initializer(None, tensor), dtype)
    }

    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Wire<'_> {
        self.constant(Tensor::from_scalars(dtype, &[], [value.into()]))
    }

    pub fn axes(&self, axes: &[usize]) -> Wire<'_> {
        self.shape(axes.into())
    }

    pub fn require_opset(&self, opset: i64) {
        self.opset.set(self.opset.get().max(opset));
    }

    /// The nodes, and the opset that they need.
    pub fn finish(self) -> (Vec<Node>, i64) {
        (self.nodes.into_inner().into_iter().collect(), self.opset.get())
    }
}

impl Node {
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

/// A wire, or a number in the dtype of the wire that it meets.
pub trait Operand<'n> {
    fn beside(self, other: Wire<'n>) -> Wire<'n>;
}

impl<'n> Operand<'n> for Wire<'n> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'n, T: Into<Scalar>> Operand<'n> for T {
    fn beside(self, other: Wire<'n>) -> Wire<'n> {
        other.net.scalar(other.dtype, self)
    }
}

impl<'n> Wire<'n> {
    /// An op on this wire and others, whose result has this wire's dtype.
    pub fn op(self, op: &'static str, others: &[Self], attributes: &[(&'static str, Attribute)]) -> Self {
        let inputs = [self].iter().chain(others).map(|wire| wire.id).collect();
        self.net.add(Node::Op { op, inputs, attributes: attributes.to_vec() }, self.dtype)
    }

    /// States the dtype of an op's result, where it is not the first operand's.
    pub fn giving(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub fn unary(self, op: &'static str) -> Self {
        self.op(op, &[], &[])
    }

    pub fn binary(self, op: &'static str, other: impl Operand<'n>) -> Self {
        self.op(op, &[other.beside(self)], &[])
    }

    pub fn compare(self, op: &'static str, other: impl Operand<'n>) -> Self {
        self.binary(op, other).giving(DType::Bool)
    }

    pub fn equal(self, other: impl Operand<'n>) -> Self {
        self.compare("Equal", other)
    }

    pub fn less(self, other: impl Operand<'n>) -> Self {
        self.compare("Less", other)
    }

    pub fn is_nan(self) -> Self {
        self.unary("IsNaN").giving(DType::Bool)
    }

    /// This wire, but `value` where the condition holds.
    pub fn replace(self, condition: Self, value: impl Operand<'n>) -> Self {
        condition.op("Where", &[value.beside(self), self], &[]).giving(self.dtype)
    }

    pub fn cast(self, dtype: DType) -> Self {
        match self.literal() {
            _ if dtype == self.dtype => self,
            Some(value) => self.net.scalar(dtype, value),
            None => self.op("Cast", &[], &[("to", dtype.into())]).giving(dtype),
        }
    }

    /// In i32, i64, f32 or f64, for which runtimes have every kernel. Sums and products still wrap as they should.
    pub fn promoted(self) -> Self {
        use DType::*;
        self.cast(match self.dtype {
            Bool | I8 | I16 | I32 | U8 | U16 => I32,
            I64 | U32 | U64 => I64,
            float => float.widened(),
        })
    }

    /// Promoted, in the same order: u64 has its top bit flipped.
    pub fn ordered(self) -> Self {
        if self.dtype == DType::U64 { self.promoted().binary("BitwiseXor", i64::MIN) } else { self.promoted() }
    }

    /// Undoes [`Self::ordered`].
    pub fn unordered(self, dtype: DType) -> Self {
        if dtype == DType::U64 { self.binary("BitwiseXor", i64::MIN) } else { self }.cast(dtype)
    }

    /// The value of a 0-D constant that is not a weight.
    pub fn literal(self) -> Option<Scalar> {
        match &self.net.nodes.borrow()[self.id] {
            Node::Initializer(None, tensor) if tensor.shape().is_empty() => Some(tensor.get(0)),
            _ => None,
        }
    }

    /// Reshapes from one shape to another, without building a dynamic shape where only axes of size 1 differ.
    pub fn reshape(self, from: Shape, to: Shape) -> Self {
        match (added_units(from, to), added_units(to, from)) {
            (Some(axes), _) => self.unsqueeze(&axes),
            (_, Some(axes)) => self.op("Squeeze", &[self.net.axes(&axes)], &[]),
            // Without `allowzero`, a size of 0 would mean "as before".
            _ => self.op("Reshape", &[self.net.shape(to)], &[("allowzero", 1.into())]),
        }
    }

    pub fn unsqueeze(self, axes: &[usize]) -> Self {
        if axes.is_empty() { self } else { self.op("Unsqueeze", &[self.net.axes(axes)], &[]) }
    }

    pub fn transpose(self, permutation: &[usize]) -> Self {
        if permutation.is_sorted() { self } else { self.op("Transpose", &[], &[("perm", permutation.into())]) }
    }

    pub fn expand(self, shape: Shape) -> Self {
        let x = if self.dtype == DType::BF16 { self.promoted() } else { self };
        x.op("Expand", &[self.net.shape(shape)], &[]).cast(self.dtype)
    }
}

/// The axes of size 1 that turn one shape into the other, if that is all that differs.
fn added_units(from: Shape, to: Shape) -> Option<Axes> {
    let mut rest = from.iter().peekable();
    let added: Axes = (0..to.rank()).filter(|&axis| rest.next_if_eq(&&to[axis]).is_none()).collect();
    (rest.next().is_none() && added.iter().all(|&axis| to[axis] == 1)).then_some(added)
}

macro_rules! operators {
    ($($Op:ident $method:ident),*) => {$(
        impl<'n, T: Operand<'n>> $Op<T> for Wire<'n> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(stringify!($Op), other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
