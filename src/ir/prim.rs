//! The 50 primitives. `eval` defines what each computes, and `infer` what it accepts.
//!
//! Elementwise operands have one shape and, but for `select`'s condition, one dtype: broadcasting is a node of its own.
//! Each primitive rounds its result to its dtype once. Integers wrap.

use std::sync::Arc;

use super::attr::keywords;
use crate::shape::{Axes, Dim, Shape, other_axes};
use crate::tensor::{DType, Scalar, Tensor};

/// An operation that every back end implements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Prim {
    /// A tensor that is given.
    Const(Tensor),
    /// `0, 1, .., len - 1` as i64.
    Iota(Dim),
    /// Sizes as an i64 tensor.
    Dim {
        /// The elements, in row-major order.
        values: Shape,
        /// The tensor's own shape, which is static.
        shape: Shape,
    },
    /// Uniform in `[0, 1)`: element `i` is a hash of the seed, the stream and `i`.
    Random {
        /// f32 or f64.
        dtype: DType,
        /// The shape of the result.
        shape: Shape,
        /// Every draw of a program has a stream of its own.
        stream: u32,
        /// Without one, the run's.
        seed: Option<u64>,
    },

    /// A function of each element.
    Unary(Unary),
    /// Floats truncate and saturate to integers, with NaN as 0. Anything but 0 is true.
    Cast(DType),
    /// The same bits as another type of the same width, bool aside.
    Bitcast(DType),

    /// A function of each pair of elements.
    Binary(Binary),
    /// A comparison of each pair of elements, as bool.
    Compare(Compare),
    /// A function of the bits of each pair of elements.
    Bitwise(Bitwise),
    /// `select(condition, then, otherwise)`.
    Select,

    /// The same elements in row-major order, in this shape.
    Reshape(Shape),
    /// Axis `i` of the result is axis `permutation[i]` of the operand.
    Transpose(Axes),
    /// Repeats the operand. Each of its sizes equals the result's or is 1; for a symbolic size, the run decides which.
    Broadcast {
        /// The shape of the result.
        shape: Shape,
        /// Axis `i` of the operand becomes axis `axes[i]` of the result. They rise.
        axes: Axes,
    },
    /// `result[i] = x[starts + i * steps]` on every axis, all within the operand.
    Slice {
        /// The first position on each axis.
        starts: Shape,
        /// The shape of the result.
        sizes: Shape,
        /// Each is 1 or more.
        steps: Axes,
    },
    /// `pad(x, value)`, with a 0-D value.
    Pad {
        /// The amount before each axis: 0 or more.
        low: Shape,
        /// The amount after each axis: 0 or more.
        high: Shape,
    },
    /// Joins any number of operands.
    Concat {
        /// The one axis on which their sizes may differ.
        axis: usize,
    },
    /// Reverses these axes, which rise.
    Reverse(Axes),
    /// `gather(x, indices)`: `result[b, a, i, r] = x[b, a, indices[b, i], r]`, where each letter is a run of axes.
    /// Indices are i64; one out of range fails the run.
    Gather {
        /// The axis of x that is indexed. `b` and `a` come before it.
        axis: usize,
        /// How many axes `b` is.
        batch: usize,
    },
    /// `scatter(x, indices, updates)`: x, with each update combined into the element that `gather` would read for it,
    /// in row-major order.
    Scatter {
        /// As for `gather`.
        axis: usize,
        /// As for `gather`.
        batch: usize,
        /// Without it, the last update replaces the element.
        combine: Option<Reduce>,
    },

    /// Combines elements. Over none it gives the identity.
    Reduce {
        /// How they combine.
        op: Reduce,
        /// The axes that are dropped. They rise.
        axes: Axes,
    },
    /// The mean. Over no elements it is NaN.
    Mean {
        /// The axes that are dropped. They rise.
        axes: Axes,
    },
    /// The position of the largest element: the first of a tie, with NaN largest.
    ArgMax {
        /// It is dropped, and is not empty.
        axis: usize,
    },
    /// A running result, each element included.
    Scan {
        /// How elements combine.
        op: Scan,
        /// It runs along this axis, from the first element on.
        axis: usize,
    },
    /// The indices of a stable ascending sort, with NaN last.
    ArgSort {
        /// The axis that is sorted.
        axis: usize,
    },

    /// A sum of products.
    Dot(Arc<Dot>),
    /// A convolution, or either of its gradients.
    Conv(Arc<Conv>),
}

keywords! {
    /// `round` takes halves to the even neighbour. `sign` keeps NaN and zeros. `not` is logical on bool and bitwise on integers.
    pub enum Unary {
        Neg = "neg", Abs = "abs", Sign = "sign", Floor = "floor", Round = "round", Exp = "exp", Expm1 = "expm1",
        Log = "log", Log1p = "log1p", Sqrt = "sqrt", Rsqrt = "rsqrt", Sin = "sin", Cos = "cos", Tanh = "tanh",
        Erf = "erf", Not = "not",
    }

    /// Integer `div` rounds toward zero, and `rem` takes the dividend's sign; by an integer 0 they give 0 and the
    /// dividend. `max` and `min` pass NaN on, and of 0 and -0 may give either. An integer to a negative power is `1 / x^-y`, as `div` rounds it.
    pub enum Binary {
        Add = "add", Sub = "sub", Mul = "mul", Div = "div", Rem = "rem", Pow = "pow", Max = "max", Min = "min",
        Atan2 = "atan2",
    }

    /// With a NaN, only `ne` holds.
    pub enum Compare { Eq = "eq", Ne = "ne", Lt = "lt", Le = "le" }

    /// `and`, `or` and `xor` take bool too. `shr` keeps the sign of a signed type. A shift by a negative amount, or by
    /// the width or more, moves every bit out.
    pub enum Bitwise { And = "and", Or = "or", Xor = "xor", Shl = "shl", Shr = "shr" }

    /// `max` and `min` pass NaN on, and on bool they are "any" and "all". f16 and bf16 accumulate in f32 or wider.
    pub enum Reduce { Sum = "sum", Prod = "prod", Max = "max", Min = "min" }

    /// `linear` takes two operands, `a` and `b`: `y[0] = b[0]`, `y[i] = a[i] y[i - 1] + b[i]`. It is the gradient of the others.
    pub enum Scan { Sum = "sum", Prod = "prod", Max = "max", LogSumExp = "logsumexp", Linear = "linear" }

    /// Which of a convolution's three tensors is computed from the other two.
    ///
    /// | role | operands | result |
    /// | --- | --- | --- |
    /// | `output` | x, w | y: the convolution |
    /// | `input` | y, w | x: the transposed convolution, which is x's gradient |
    /// | `filter` | x, y | w: the filter's gradient |
    pub enum ConvRole { Output = "output", Input = "input", Filter = "filter" }
}

/// A sum of products over paired axes. The result has the batch axes as listed, then the left operand's other
/// axes, then the right one's. Index 0 is the left operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dot {
    /// The pairs of axes that reach the result as one.
    pub batch: [Axes; 2],
    /// The pairs of axes that are summed over.
    pub contract: [Axes; 2],
    /// Whether it gives i32 from operands that are each i8 or u8.
    pub wide: bool,
}

/// Relates `x[N, C, i..]`, `w[M, C / groups, k..]` and `y[N, M, o..]` at `i = o * strides + k * dilations - pads`.
/// The result sums the products of the other two tensors over every such triple that lies within all three.
/// In the role `output`, operands that are each i8 or u8 give i32.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// Which tensor is the result.
    pub role: ConvRole,
    /// The spatial sizes of the result. They stand in for the padding at the far end.
    pub size: Shape,
    /// For each spatial axis, the step of `o`.
    pub strides: Axes,
    /// For each spatial axis, the step of `k`.
    pub dilations: Axes,
    /// The padding before each spatial axis of x. It may be negative.
    pub pads: Shape,
    /// The channels fall into this many groups that do not mix.
    pub groups: usize,
}

impl Dot {
    /// The axes of an operand of this rank that reach the result alone.
    pub fn free(&self, side: usize, rank: usize) -> Axes {
        other_axes(rank, &self.batch[side].iter().chain(&self.contract[side]).copied().collect::<Axes>())
    }
}

impl Reduce {
    /// The op that combines two elements.
    pub(crate) fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Prod => Binary::Mul,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The result over no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::Int(0).cast(dtype),
            Self::Prod => Scalar::Int(1).cast(dtype),
            Self::Max => dtype.lowest(),
            Self::Min => dtype.highest(),
        }
    }
}

impl Prim {
    /// One of the 50 names.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Const(_) => "const",
            Self::Iota(_) => "iota",
            Self::Dim { .. } => "dim",
            Self::Random { .. } => "random",
            Self::Unary(op) => op.name(),
            Self::Cast(_) => "cast",
            Self::Bitcast(_) => "bitcast",
            Self::Binary(op) => op.name(),
            Self::Compare(_) => "compare",
            Self::Bitwise(_) => "bitwise",
            Self::Select => "select",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Broadcast { .. } => "broadcast",
            Self::Slice { .. } => "slice",
            Self::Pad { .. } => "pad",
            Self::Concat { .. } => "concat",
            Self::Reverse(_) => "reverse",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Reduce { .. } => "reduce",
            Self::Mean { .. } => "mean",
            Self::ArgMax { .. } => "argmax",
            Self::Scan { .. } => "scan",
            Self::ArgSort { .. } => "argsort",
            Self::Dot(_) => "dot",
            Self::Conv(_) => "conv",
        }
    }

    /// Whether each element of the result depends on the same element of each operand alone.
    pub fn is_elementwise(&self) -> bool {
        use Prim::*;
        matches!(self, Unary(_) | Cast(_) | Bitcast(_) | Binary(_) | Compare(_) | Bitwise(_) | Select)
    }

    /// Whether it is a `dot` or a `conv` that gives i32 from bytes, when an operand has this dtype.
    pub fn multiplies_bytes(&self, operand: DType) -> bool {
        match self {
            Self::Dot(dot) => dot.wide && operand.is_byte(),
            Self::Conv(conv) => conv.role == ConvRole::Output && operand.is_byte(),
            _ => false,
        }
    }

    /// Whether its two operands may change places.
    pub fn commutes(&self) -> bool {
        match self {
            Self::Binary(op) => matches!(op, Binary::Add | Binary::Mul | Binary::Max | Binary::Min),
            Self::Compare(op) => matches!(op, Compare::Eq | Compare::Ne),
            Self::Bitwise(op) => matches!(op, Bitwise::And | Bitwise::Or | Bitwise::Xor),
            _ => false,
        }
    }

    /// Whether every size in its attributes is known.
    pub(crate) fn is_static(&self) -> bool {
        self.map_dims(|dim| Dim::Known(dim.known().unwrap_or(0))) == *self
    }

    /// The same primitive with a function applied to each size in its attributes.
    pub(crate) fn map_dims(&self, f: impl Fn(Dim) -> Dim) -> Self {
        let mut prim = self.clone();
        match &mut prim {
            Self::Iota(len) => *len = f(*len),
            Self::Dim { values: dims, .. }
            | Self::Random { shape: dims, .. }
            | Self::Reshape(dims)
            | Self::Broadcast { shape: dims, .. } => *dims = dims.map(&f),
            Self::Slice { starts: a, sizes: b, .. } | Self::Pad { low: a, high: b } => {
                *a = a.map(&f);
                *b = b.map(&f);
            }
            Self::Conv(conv) => {
                *conv = Arc::new(Conv { size: conv.size.map(&f), pads: conv.pads.map(&f), ..(**conv).clone() })
            }
            Self::Const(_) | Self::Unary(_) | Self::Cast(_) | Self::Bitcast(_) | Self::Binary(_) | Self::Compare(_) => {
            }
            Self::Bitwise(_) | Self::Select | Self::Transpose(_) | Self::Concat { .. } | Self::Reverse(_) => {}
            Self::Gather { .. } | Self::Scatter { .. } | Self::Reduce { .. } | Self::Mean { .. } => {}
            Self::ArgMax { .. } | Self::Scan { .. } | Self::ArgSort { .. } | Self::Dot(_) => {}
        }
        prim
    }
}
