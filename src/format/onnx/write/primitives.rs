//! The ONNX op of each primitive that the target leaves.
//!
//! A broadcast only lines the axes up. Its result stays small through elementwise ops, which broadcast by themselves,
//! and is expanded where something needs all of it. So a handle's shape is one that broadcasts to its value's.

use itertools::{Itertools, izip};
use smallvec::SmallVec;

use super::net::{Attribute, DOC_STRING, Handle, Net, Producer, binary_op};
use super::sizes::SizeVectors;
use crate::format::onnx::FIRST_WINS;
use crate::ir::{Binary, Bitwise, Compare, Conv, ConvRole, Prim, Reduce, Scan, Type, Unary};
use crate::shape::{Axes, Dim, Shape};
use crate::target::extremes::Extreme;
use crate::target::onnx::fixed_pads;
use crate::tensor::{DType, Scalar, Stream, Tensor};

/// The newest opset in which ONNX Runtime has every op that a primitive needs, `RandomUniformLike` among them.
pub const BASE_OPSET: i64 = 21;

/// The first opset with `BitCast` and `CumProd`.
const BIT_CAST_OPSET: i64 = 26;

/// The least opset in which a primitive can be written.
pub fn opset_of(prim: &Prim) -> i64 {
    if matches!(prim, Prim::Bitcast(_) | Prim::Scan { op: Scan::Prod, .. }) { BIT_CAST_OPSET } else { BASE_OPSET }
}

/// A value of the graph, and the tensor that holds it.
#[derive(Clone, Copy)]
pub struct HeldValue {
    pub held: Handle,
    /// That of the value.
    pub shape: Shape,
    pub splat: Option<Scalar>,
}

#[derive(Clone, Copy)]
pub struct Speller<'n> {
    pub net: &'n Net<'n>,
    pub sizes: &'n SizeVectors<'n>,
}

impl Speller<'_> {
    pub fn primitive(&self, prim: &Prim, args: &[HeldValue], ty: Type) -> Handle {
        let Self { net, sizes } = *self;
        let whole = |position: usize| self.whole(args[position]);
        let elementwise = |op, args: &[HeldValue], attributes: &[_]| {
            let inputs: SmallVec<[Handle; 3]> = args.iter().map(|arg| arg.held).collect();
            net.op(op, &inputs, attributes, Type::new(ty.dtype, joint_shape(&inputs, ty.shape)))
        };
        let dropping_axes = |op, axes| net.with_axes(op, if op == "ReduceSum" { 13 } else { 18 }, whole(0), axes, ty);
        let ordered = |op, mirrored| {
            if net.has(op) { elementwise(op, args, &[]) } else { elementwise(mirrored, &[args[1], args[0]], &[]) }
        };
        let indices = || self.whole(HeldValue { held: net.narrow_indices(args[1].held), ..args[1] });
        match *prim {
            Prim::Const(ref tensor) => net.constant(tensor.clone()),
            Prim::Iota(length) => net.op("Range", &[Dim::ZERO, length, Dim::ONE].map(|n| sizes.scalar(n)), &[], ty),
            Prim::Dim { values, shape } if shape.is_empty() => sizes.scalar(values[0]),
            Prim::Dim { values, shape } => self.sizes.reshape(sizes.of(values), shape),
            Prim::Random { .. } => self.random(ty),

            Prim::Unary(op) => elementwise(unary_op(op, ty.dtype), args, &[]),
            // It is at the edge, so no op may follow it.
            Prim::Cast(to) if !net.target.has_dtype(to) => net.cast(whole(0), to),
            Prim::Cast(to) => elementwise("Cast", args, &[("to", to.into())]),
            Prim::Bitcast(to) => elementwise("BitCast", args, &[("to", to.into())]),
            Prim::Binary(Binary::Div) if args[0].splat == Some(Scalar::Float(1.0)) && net.has("Reciprocal") => {
                elementwise("Reciprocal", &args[1..], &[])
            }
            Prim::Binary(op @ Binary::Atan2) => elementwise(binary_op(op), &args[..1], &[]),
            Prim::Binary(op @ Binary::Rem) => elementwise(binary_op(op), args, &[("fmod", 1.into())]),
            Prim::Binary(op) => elementwise(binary_op(op), args, &[]),
            Prim::Compare(Compare::Eq) => elementwise("Equal", args, &[]),
            // Where OpenVINO fuses an `IsNaN` with other readers of its operand, those may get wrong numbers.
            Prim::Compare(Compare::Ne) if net.has("Equal") && net.has("Not") => {
                net.alike("Not", &[elementwise("Equal", args, &[])])
            }
            Prim::Compare(Compare::Ne) => elementwise("IsNaN", &args[..1], &[]),
            Prim::Compare(Compare::Lt) => ordered("Less", "Greater"),
            Prim::Compare(Compare::Le) => ordered("LessOrEqual", "GreaterOrEqual"),
            Prim::Bitwise(op) => {
                let (name, direction) = bitwise_op(op, ty.dtype);
                elementwise(name, args, direction.map(|to| ("direction", Attribute::Text(to))).as_slice())
            }
            Prim::Select => elementwise("Where", args, &[]),

            Prim::Broadcast { ref axes, .. } => self.aligned(args[0].held, axes, ty.shape.rank()),
            Prim::Reshape(to) => self.sizes.reshape(whole(0), to),
            Prim::Transpose(ref order) => net.op("Transpose", &[whole(0)], &[("perm", order[..].into())], ty),
            Prim::Slice { starts, ref steps, .. } => self.slice(whole(0), starts, steps, ty),
            Prim::Pad { low, high } => net.op("Pad", &[whole(0), sizes.of(high.splice(0..0, &low)), whole(1)], &[], ty),
            Prim::Concat { axis } => {
                net.op("Concat", &(0..args.len()).map(whole).collect_vec(), &[("axis", axis.into())], ty)
            }
            Prim::Reverse(ref axes) => self.reversed(whole(0), axes),
            Prim::Gather { axis, batch: 0 } => net.op("Gather", &[whole(0), indices()], &[("axis", axis.into())], ty),
            Prim::Gather { axis, batch } => {
                let indices = self.index_of_each_element(args[0].shape, indices(), axis, batch);
                let merged = Type { dtype: ty.dtype, ..indices.ty };
                self.sizes
                    .reshape(net.op("GatherElements", &[whole(0), indices], &[("axis", axis.into())], merged), ty.shape)
            }
            // Never `ScatterND`: ONNX Runtime's loses updates where indices repeat.
            Prim::Scatter { axis, batch, combine } => {
                let indices = self.index_of_each_element(args[0].shape, indices(), axis, batch);
                let attributes = [("axis", axis.into()), ("reduction", Attribute::Text(reduction(combine)))];
                net.op(
                    "ScatterElements",
                    &[whole(0), indices, self.sizes.reshape(whole(2), indices.ty.shape)],
                    &attributes[..if net.opset < 16 { 1 } else { 2 }],
                    ty,
                )
            }

            Prim::Reduce { op: Reduce::Sum, ref axes } => dropping_axes("ReduceSum", axes),
            Prim::Reduce { op: Reduce::Prod, ref axes } => dropping_axes("ReduceProd", axes),
            Prim::Reduce { op: Reduce::Max, ref axes } => dropping_axes("ReduceMax", axes),
            Prim::Reduce { op: Reduce::Min, ref axes } => dropping_axes("ReduceMin", axes),
            Prim::Mean { ref axes } => dropping_axes("ReduceMean", axes),
            Prim::ArgMax { axis } => {
                net.op("ArgMax", &[whole(0)], &[("axis", axis.into()), ("keepdims", 0.into())], ty)
            }
            Prim::ArgSort { axis } => {
                let attributes = [("axis", axis.into()), ("largest", 0.into())];
                let sorted = net.op("TopK", &[whole(0), sizes.of([ty.shape[axis]])], &attributes, whole(0).ty);
                net.add(Producer::Result { node: sorted.id, index: 1 }, ty)
            }
            Prim::Scan { op: Scan::Sum, axis } => net.op("CumSum", &[whole(0), sizes.scalar(axis.into())], &[], ty),
            Prim::Scan { op: Scan::Prod, axis } => net.op("CumProd", &[whole(0), sizes.scalar(axis.into())], &[], ty),
            Prim::Scan { op: Scan::Max | Scan::LogSumExp | Scan::Linear, .. } => replaced(prim.name()),

            Prim::Dot(ref dot) if dot.wide => net.op("MatMulInteger", &[whole(0), whole(1)], &[], ty),
            Prim::Dot(_) => net.op("MatMul", &[whole(0), whole(1)], &[], ty),
            Prim::Conv(ref conv) => self.conv(conv, whole(0), whole(1), ty),
        }
    }

    /// A `select` on these operands as `Max` or `Min`, if the target has that.
    pub fn extreme(&self, Extreme { op, is_inclusive }: Extreme, args: &[HeldValue], ty: Type) -> Option<Handle> {
        let inputs = if is_inclusive { [1, 2] } else { [2, 1] }.map(|position| args[position].held);
        let ty = Type::new(ty.dtype, joint_shape(&inputs, ty.shape));
        self.net
            .has(binary_op(op))
            .then(|| self.net.op(binary_op(op), &inputs, &[(DOC_STRING, Attribute::Text(FIRST_WINS))], ty))
    }

    /// An operand in its full shape.
    pub fn whole(&self, HeldValue { held, shape, .. }: HeldValue) -> Handle {
        if held.ty.shape == shape {
            return held;
        }
        // ONNX Runtime's optimiser drops an `Expand` from a size of 1 to one of 0.
        if shape.contains(&Dim::ZERO) {
            if let Some(sizes) = shape.known().filter(|_| self.net.target.restricts()) {
                return self.net.constant(Tensor::from_scalars(held.ty.dtype, &sizes, [0; 0]));
            }
            let flat = self.sizes.reshape(held, [held.ty.shape.numel()].into());
            let none = self.slice(flat, [0].into(), &[1], Type::new(held.ty.dtype, [0]));
            return self.sizes.reshape(none, shape);
        }
        self.sizes.expand(held, shape)
    }

    pub fn reversed(&self, x: Handle, axes: &[usize]) -> Handle {
        let each = |value: i64| self.sizes.of(vec![value; axes.len()]);
        self.net.alike("Slice", &[x, each(-1), each(i64::MIN), self.sizes.of(axes), each(-1)])
    }

    /// Puts a tensor's axes where a broadcast to this rank puts them, counting from the last.
    fn aligned(&self, x: Handle, axes: &[usize], rank: usize) -> Handle {
        let axes = &axes[axes.len() - x.ty.shape.rank()..];
        let size = |axis| axes.iter().position(|&placed| placed == axis).map_or(Dim::ONE, |at| x.ty.shape[at]);
        self.sizes.reshape(x, (axes.first().copied().unwrap_or(rank)..rank).map(size).collect())
    }

    /// Names only the axes that change, so that the other sizes need not be built.
    fn slice(&self, x: Handle, starts: Shape, steps: &[usize], ty: Type) -> Handle {
        let changes = |&axis: &usize| (starts[axis], ty.shape[axis], steps[axis]) != (Dim::ZERO, x.ty.shape[axis], 1);
        let axes: Axes = (0..starts.rank()).filter(changes).collect();
        let ends: Shape =
            izip!(&*starts, &*ty.shape, steps).map(|(&start, &size, &step)| start + size * step).collect();
        let [starts, ends, steps] = [starts, ends, steps.into()].map(|bounds| self.sizes.of(bounds.pick(&axes)));
        self.net.op("Slice", &[x, starts, ends, self.sizes.of(&axes[..]), steps], &[], ty)
    }

    /// Indices as `GatherElements` and `ScatterElements` take them: in the shape of x, with their own axes merged into
    /// the one that they address.
    fn index_of_each_element(&self, x: Shape, indices: Handle, axis: usize, batch: usize) -> Handle {
        let shape = x.with(axis, Shape::from(&indices.ty.shape[batch..]).numel());
        let aligned = (0..shape.rank()).map(|at| if at < batch || at == axis { shape[at] } else { Dim::ONE });
        self.whole(HeldValue { held: self.sizes.reshape(indices, aligned.collect()), shape, splat: None })
    }

    fn conv(&self, conv: &Conv, operand: Handle, filter: Handle, ty: Type) -> Handle {
        let op = match conv.role {
            ConvRole::Output if operand.ty.dtype.is_byte() => "ConvInteger",
            ConvRole::Output => "Conv",
            ConvRole::Input => "ConvTranspose",
            ConvRole::Filter => replaced("a filter's gradient"),
        };
        let pads = fixed_pads(conv, operand.ty.shape, filter.ty.shape).unwrap_or_else(|| replaced("other padding"));
        let attributes = [
            ("dilations", conv.dilations[..].into()),
            ("group", conv.groups.into()),
            ("strides", conv.strides[..].into()),
            ("pads", pads[..].into()),
        ];
        self.net.op(op, &[operand, filter], &attributes, ty)
    }

    /// Draws of the runtime's own. From opset 22 on, the only random op that ONNX Runtime loads is `Dropout`, whose
    /// mask then gives the binary digits.
    fn random(&self, ty: Type) -> Handle {
        let net = self.net;
        let zeros = |shape| self.whole(HeldValue { held: net.scalar(ty.dtype, 0), shape, splat: None });
        if net.opset <= BASE_OPSET && net.has("RandomUniformLike") {
            return net.alike("RandomUniformLike", &[zeros(ty.shape)]);
        }
        let digits = Stream::precision(ty.dtype) as usize;
        let shape = Shape::from([digits]).splice(0..0, &ty.shape);
        let dropout = net.alike("Dropout", &[zeros(shape), net.scalar(DType::F32, 0.5), net.scalar(DType::Bool, true)]);
        let mask = net.add(Producer::Result { node: dropout.id, index: 1 }, Type::new(DType::Bool, shape));
        // As integers, so that they do not read back as a weight.
        let places = net.constant(Tensor::new(&[digits], (1..=digits).map(|digit| 1i64 << digit).collect()));
        let fractions = net.alike("Div", &[net.cast(mask, ty.dtype), net.cast(places, ty.dtype)]);
        net.with_axes("ReduceSum", 13, fractions, &[ty.shape.rank()], ty)
    }
}

fn replaced(what: &str) -> ! {
    unreachable!("a rule of the target has replaced {what}")
}

fn unary_op(op: Unary, dtype: DType) -> &'static str {
    match op {
        Unary::Neg => "Neg",
        Unary::Abs => "Abs",
        Unary::Sign => "Sign",
        Unary::Floor => "Floor",
        Unary::Round => "Round",
        Unary::Exp => "Exp",
        Unary::Log => "Log",
        Unary::Sqrt => "Sqrt",
        Unary::Sin => "Sin",
        Unary::Cos => "Cos",
        Unary::Tanh => "Tanh",
        Unary::Erf => "Erf",
        Unary::Not if dtype == DType::Bool => "Not",
        Unary::Not => "BitwiseNot",
        Unary::Expm1 | Unary::Log1p | Unary::Rsqrt => replaced(op.name()),
    }
}

/// The op, and the direction of a shift.
fn bitwise_op(op: Bitwise, dtype: DType) -> (&'static str, Option<&'static str>) {
    let logic = |on_bools, on_bits| (if dtype == DType::Bool { on_bools } else { on_bits }, None);
    match op {
        Bitwise::And => logic("And", "BitwiseAnd"),
        Bitwise::Or => logic("Or", "BitwiseOr"),
        Bitwise::Xor => logic("Xor", "BitwiseXor"),
        Bitwise::Shl => ("BitShift", Some("LEFT")),
        Bitwise::Shr => ("BitShift", Some("RIGHT")),
    }
}

fn reduction(combine: Option<Reduce>) -> &'static str {
    match combine {
        None => "none",
        Some(Reduce::Sum) => "add",
        Some(Reduce::Prod) => "mul",
        Some(Reduce::Max) => "max",
        Some(Reduce::Min) => "min",
    }
}

/// The shape that operands broadcast to as they are held, where their values have the shape `full`.
fn joint_shape(operands: &[Handle], full: Shape) -> Shape {
    let shapes = || operands.iter().map(|operand| operand.ty.shape);
    if shapes().contains(&full) {
        return full;
    }
    let size = |from_end: usize| {
        let sizes = shapes().filter_map(|shape| shape.iter().rev().nth(from_end).copied());
        let full = full[full.rank() - 1 - from_end];
        sizes.reduce(|a, b| if a == full || b == full { full } else { a.broadcast(b) })
    };
    (0..full.rank()).rev().filter_map(size).collect()
}
