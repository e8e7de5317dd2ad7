//! Paddle's op for each primitive that the target leaves.
//!
//! A broadcast only lines the axes up. It is expanded where an op needs all of it, which one of two operands never does.

use itertools::{Itertools, izip};

use super::json::{Attribute, Kind};
use super::net::{Attributes, Handle, Net};
use super::sizes::{PLAIN, Sizes};
use crate::ir::{Binary, Bitwise, Compare, Conv, ConvRole, Prim, Reduce, Scan, Type, Unary};
use crate::shape::{Axes, Dim, Shape, signed};
use crate::target::onnx::fixed_pads;
use crate::tensor::{DType, Tensor};

/// A value of the graph, and a tensor that broadcasts to it.
#[derive(Clone, Copy)]
pub struct Held {
    pub tensor: Handle,
    pub shape: Shape,
}

impl From<Handle> for Held {
    fn from(tensor: Handle) -> Self {
        Self { tensor, shape: tensor.ty.shape }
    }
}

#[derive(Clone, Copy)]
pub struct Speller<'n> {
    pub net: &'n Net,
    pub sizes: &'n Sizes<'n>,
}

impl Speller<'_> {
    /// An operand in its full shape.
    pub fn whole(&self, Held { tensor, shape }: Held) -> Handle {
        self.sizes.expand(tensor, shape)
    }

    pub fn primitive(&self, prim: &Prim, args: &[Held], ty: Type) -> Held {
        match prim {
            Prim::Broadcast { axes, .. } => self.broadcast(args[0], axes, ty.shape),
            Prim::Binary(Binary::Atan2) => self.net.alike("atan2", &[self.whole(args[0]), self.whole(args[1])]).into(),
            Prim::Binary(op) => self.pairwise(binary_op(*op, ty.dtype), args, &[], ty),
            Prim::Compare(op) => self.pairwise(compare_op(*op), args, &[], ty),
            Prim::Bitwise(op @ (Bitwise::Shl | Bitwise::Shr)) => {
                self.pairwise(bitwise_op(*op), args, &[("is_arithmetic", Attribute::Bool(true))], ty)
            }
            Prim::Bitwise(op) => self.pairwise(bitwise_op(*op), args, &[], ty),
            _ => self.on_whole(prim, &args.iter().map(|&arg| self.whole(arg)).collect_vec(), ty).into(),
        }
    }

    fn on_whole(&self, prim: &Prim, args: &[Handle], ty: Type) -> Handle {
        use Attribute::{Bool, I32, I32s};
        let Self { net, sizes } = *self;
        let dtype = ("dtype", Attribute::DType(ty.dtype));
        let made = [dtype, ("place", Attribute::Cpu)];
        let forward = [("exclusive", Bool(false)), ("reverse", Bool(false))];
        let flat = ("flatten", Bool(false));
        match *prim {
            Prim::Const(ref tensor) => net.constant(tensor),
            Prim::Iota(length) => net.op("arange", &[Dim::ZERO, length, Dim::ONE].map(|n| sizes.of([n])), &made, ty),
            Prim::Dim { values, shape } => sizes.reshape(sizes.of(values), shape),
            Prim::Random { .. } => {
                let [low, high] = [0f32, 1.0].map(|bound| net.constant(&Tensor::new(&[1], vec![bound])));
                net.op("uniform", &[sizes.of(ty.shape), low, high], &[made[0], made[1], ("seed", I32(0))], ty)
            }

            Prim::Unary(Unary::Round) => net.op("round", args, &[("decimals", I32(0))], ty),
            Prim::Unary(Unary::Not) => net.alike("bitwise_not", args),
            Prim::Unary(Unary::Neg) | Prim::Bitcast(_) | Prim::Pad { .. } => replaced(prim.name()),
            Prim::Unary(op) => net.alike(op.name(), args),
            Prim::Cast(to) => net.cast(args[0], to),
            Prim::Select => net.op("where", args, &[], ty),

            Prim::Reshape(shape) => sizes.reshape(args[0], shape),
            Prim::Transpose(ref order) => net.op("transpose", args, &[("perm", I32s(order))], ty),
            Prim::Slice { starts, ref steps, .. } => self.slice(args[0], starts, steps, ty),
            Prim::Concat { axis } => net.concat(args, axis, ty),
            Prim::Reverse(ref axes) => net.op("flip", args, &[("axis", I32s(axes))], ty),
            Prim::Gather { axis, .. } => {
                let count = args[1].ty.shape.numel();
                let picked = Type::new(ty.dtype, args[0].ty.shape.with(axis, count));
                let operands = [args[0], sizes.reshape(args[1], [count].into())];
                sizes.reshape(net.op("index_select", &operands, &[("axis", I32(axis))], picked), ty.shape)
            }
            Prim::Scatter { axis, batch, combine } => self.scatter(args, axis, batch, combine),

            Prim::Reduce { op, ref axes } => self.reduce(op, args[0], axes, ty),
            Prim::Mean { ref axes } => net.op("mean", &[args[0], sizes.of(&axes[..])], &[("keepdim", Bool(false))], ty),
            Prim::ArgMax { axis } => {
                net.op("argmax", &[args[0], net.axis(axis)], &[("keepdims", Bool(false)), flat, dtype], ty)
            }
            Prim::ArgSort { axis } => {
                let attributes = [("axis", I32(axis)), ("descending", Bool(false)), ("stable", Bool(true))];
                let results = [args[0].ty, ty].map(Kind::Tensor);
                Handle { id: net.add("1.argsort", &[args[0].id], &attributes, &results, &[])[1], ty }
            }
            Prim::Scan { op: Scan::Sum, axis } => {
                net.op("cumsum", &[args[0], net.axis(axis)], &[flat, forward[0], forward[1]], ty)
            }
            Prim::Scan { op: Scan::Prod, axis } => {
                net.op("cumprod", args, &[("dim", I32(axis)), forward[0], forward[1]], ty)
            }
            Prim::Scan { op: Scan::Max | Scan::LogSumExp | Scan::Linear, .. } => replaced(prim.name()),

            Prim::Dot(_) => net.op("matmul", args, &[("transpose_x", Bool(false)), ("transpose_y", Bool(false))], ty),
            Prim::Conv(ref conv) => self.conv(conv, args, ty),
            Prim::Broadcast { .. } | Prim::Binary(_) | Prim::Compare(_) | Prim::Bitwise(_) => {
                unreachable!("its operands need not be whole")
            }
        }
    }

    /// One operand is whole, so the result is.
    fn pairwise(&self, op: &str, args: &[Held], attributes: Attributes, ty: Type) -> Held {
        let first = if args[1].tensor.ty.shape == ty.shape { args[0].tensor } else { self.whole(args[0]) };
        self.net.op(op, &[first, args[1].tensor], attributes, ty).into()
    }

    fn broadcast(&self, Held { tensor, .. }: Held, axes: &[usize], shape: Shape) -> Held {
        let axes = &axes[axes.len() - tensor.ty.shape.rank()..];
        let size = |axis| axes.iter().position(|&placed| placed == axis).map_or(Dim::ONE, |at| tensor.ty.shape[at]);
        let aligned = (axes.first().copied().unwrap_or(shape.rank())..shape.rank()).map(size).collect();
        let held = Held { tensor: self.sizes.reshape(tensor, aligned), shape };
        // Paddle takes two dynamic sizes to be equal when it reuses an operand's memory.
        let may_stretch = izip!(&*tensor.ty.shape, axes).any(|(&from, &axis)| from != 1 && from != shape[axis]);
        if may_stretch { self.whole(held).into() } else { held }
    }

    /// Names only the axes that change, so that the other sizes need not be built.
    fn slice(&self, x: Handle, starts: Shape, steps: &[usize], ty: Type) -> Handle {
        let changes = |&axis: &usize| (starts[axis], ty.shape[axis], steps[axis]) != (Dim::ZERO, x.ty.shape[axis], 1);
        let axes: Axes = (0..starts.rank()).filter(changes).collect();
        let ends = izip!(&*starts, &*ty.shape, steps).map(|(&start, &size, &step)| start + size * step).collect();
        let picked = |bounds: Shape| self.sizes.of(bounds.pick(&axes));
        if steps.iter().all(|&step| step == 1) {
            return self.sizes.slice(x, &axes, [starts, ends].map(picked), ty);
        }
        let operands = [x, picked(starts), picked(ends), picked(steps.into())];
        self.net.op("strided_slice", &operands, &[("axes", Attribute::I32s(&axes)), PLAIN], ty)
    }

    /// Paddle takes an index for each element of the updates, whose own axes are merged into the one that they address.
    fn scatter(&self, args: &[Handle], axis: usize, batch: usize, combine: Option<Reduce>) -> Handle {
        let Self { net, sizes } = *self;
        let &[x, indices, updates] = args else { unreachable!("a scatter has three operands") };
        let shape = x.ty.shape.with(axis, Shape::from(&indices.ty.shape[batch..]).numel());
        let aligned = (0..shape.rank()).map(|at| if at < batch || at == axis { shape[at] } else { Dim::ONE });
        let indices = sizes.expand(sizes.reshape(indices, aligned.collect()), shape);
        let reduce = match combine {
            None => "assign",
            Some(Reduce::Sum) => "add",
            Some(Reduce::Prod) => "mul",
            Some(Reduce::Max) => "amax",
            Some(Reduce::Min) => "amin",
        };
        let attributes = [
            ("axis", Attribute::I32(axis)),
            ("reduce", Attribute::Text(reduce)),
            ("include_self", Attribute::Bool(true)),
        ];
        net.op("put_along_axis", &[x, indices, sizes.reshape(updates, shape)], &attributes, x.ty)
    }

    fn reduce(&self, op: Reduce, x: Handle, axes: &[usize], ty: Type) -> Handle {
        let dropped = ("keepdim", Attribute::Bool(false));
        if ty.dtype == DType::Bool {
            let name = if matches!(op, Reduce::Max | Reduce::Sum) { "any" } else { "all" };
            let axes = signed(axes);
            return self.net.op(name, &[x], &[("axis", Attribute::I64s(&axes)), dropped], ty);
        }
        let attributes: Attributes = match op {
            Reduce::Sum => &[dropped, ("dtype", Attribute::DType(ty.dtype))],
            Reduce::Prod => &[dropped, ("reduce_all", Attribute::Bool(false))],
            Reduce::Max | Reduce::Min => &[dropped],
        };
        self.net.op(op.name(), &[x, self.sizes.of(axes)], attributes, ty)
    }

    fn conv(&self, conv: &Conv, args: &[Handle], ty: Type) -> Handle {
        let count = conv.size.len();
        let pads = fixed_pads(conv, args[0].ty.shape, args[1].ty.shape).unwrap_or_else(|| replaced("other padding"));
        let pairs = pads[..count].iter().interleave(&pads[count..]).copied().collect_vec();
        let mut attributes = vec![
            ("strides", Attribute::I32s(&conv.strides)),
            ("paddings", Attribute::I32s(&pairs)),
            ("padding_algorithm", Attribute::Text("EXPLICIT")),
            ("dilations", Attribute::I32s(&conv.dilations)),
            ("groups", Attribute::I32(conv.groups)),
            ("data_format", Attribute::Text(if count == 2 { "NCHW" } else { "NCDHW" })),
        ];
        if conv.role == ConvRole::Output {
            let y = self.net.op(&format!("conv{count}d"), args, &attributes, ty);
            // Paddle counts the windows rounding toward zero. With a stride, it may find one where there is none.
            let may_have_none = |&axis: &usize| conv.strides[axis - 2] > 1 && !Dim::ONE.surely_at_most(ty.shape[axis]);
            let axes: Axes = (2..2 + count).filter(may_have_none).collect();
            let bounds = || [self.sizes.of(vec![0; axes.len()]), self.sizes.of(ty.shape.pick(&axes))];
            return if axes.is_empty() { y } else { self.sizes.slice(y, &axes, bounds(), ty) };
        }
        // The size of the result, which it is not given, is an operand in two dimensions and an attribute in three.
        attributes.push(("output_padding", Attribute::I32s(&[])));
        if count == 2 {
            return self.net.op(
                "conv2d_transpose",
                &[args[0], args[1], self.net.integers(Vec::new())],
                &attributes,
                ty,
            );
        }
        attributes.push(("output_size", Attribute::I32s(&[])));
        self.net.op("conv3d_transpose", args, &attributes, ty)
    }
}

fn replaced(what: &str) -> ! {
    unreachable!("a rule of the target has replaced {what}")
}

pub fn binary_op(op: Binary, dtype: DType) -> &'static str {
    match op {
        Binary::Add => "add",
        Binary::Sub => "subtract",
        Binary::Mul => "multiply",
        Binary::Div if dtype.is_float() => "divide",
        Binary::Div => "trunc_divide",
        Binary::Rem => "remainder",
        Binary::Pow => "elementwise_pow",
        Binary::Max => "maximum",
        Binary::Min => "minimum",
        Binary::Atan2 => "atan2",
    }
}

fn compare_op(op: Compare) -> &'static str {
    match op {
        Compare::Eq => "equal",
        Compare::Ne => "not_equal",
        Compare::Lt => "less_than",
        Compare::Le => "less_equal",
    }
}

fn bitwise_op(op: Bitwise) -> &'static str {
    match op {
        Bitwise::And => "bitwise_and",
        Bitwise::Or => "bitwise_or",
        Bitwise::Xor => "bitwise_xor",
        Bitwise::Shl => "bitwise_left_shift",
        Bitwise::Shr => "bitwise_right_shift",
    }
}
