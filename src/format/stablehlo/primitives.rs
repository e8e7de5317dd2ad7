//! The StableHLO op of each primitive that the target leaves.

use itertools::{Itertools, izip};

use super::function::{Function, Register};
use super::syntax::{array, list};
use crate::error::Result;
use crate::ir::{Binary, Bitwise, Compare, Conv, ConvRole, Prim, Reduce, Type, Unary};
use crate::shape::{Axes, Dim, Shape};
use crate::tensor::DType;

/// Without this, a GPU would multiply f32 at half its precision.
const PRECISION: &str = "precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]";

pub fn write(f: &mut Function, prim: &Prim, x: &[Register], ty: Type) -> Result<Register> {
    let plain = |name| (name, String::new());
    let (name, attributes) = match *prim {
        Prim::Const(ref tensor) => return f.constant(tensor),
        Prim::Iota(_) => ("iota", "iota_dimension = 0".to_owned()),

        Prim::Unary(op) => plain(unary(op)),
        Prim::Cast(_) => plain("convert"),
        Prim::Bitcast(_) => plain("bitcast_convert"),
        Prim::Binary(op) => plain(binary(op)),
        Prim::Compare(op) => return compare(f, op, x[0], x[1]),
        Prim::Bitwise(Bitwise::Shl) => plain("shift_left"),
        Prim::Bitwise(Bitwise::Shr) if ty.dtype.is_unsigned() => plain("shift_right_logical"),
        Prim::Bitwise(Bitwise::Shr) => plain("shift_right_arithmetic"),
        Prim::Bitwise(op @ (Bitwise::And | Bitwise::Or | Bitwise::Xor)) => plain(op.name()),
        Prim::Select => plain("select"),

        Prim::Reshape(_) => plain("reshape"),
        Prim::Transpose(ref permutation) => ("transpose", format!("permutation = {}", array(permutation))),
        Prim::Broadcast { ref axes, .. } => ("broadcast_in_dim", format!("broadcast_dimensions = {}", array(axes))),
        Prim::Slice { starts, sizes, ref steps } => {
            let limits =
                array(izip!(&*starts, &*sizes, steps).map(|(&start, &size, &step)| start + (size - 1) * step + 1));
            (
                "slice",
                format!("start_indices = {}, limit_indices = {limits}, strides = {}", array(&*starts), array(steps)),
            )
        }
        Prim::Pad { low, high } => {
            let [low, high, interior] = [low, high, low.map(|_| Dim::ZERO)].map(|amounts| array(&*amounts));
            ("pad", format!("edge_padding_low = {low}, edge_padding_high = {high}, interior_padding = {interior}"))
        }
        Prim::Concat { axis } => ("concatenate", format!("dimension = {axis}")),
        Prim::Reverse(ref axes) => ("reverse", format!("dimensions = {}", array(axes))),
        Prim::Gather { axis, batch } => ("gather", gather(x, axis, batch)),
        Prim::Scatter { axis, batch, combine } => {
            return combining(f, "scatter", x, combine, &scatter(x, axis, batch), ty);
        }

        Prim::Reduce { op, ref axes } => {
            let operands = [x[0], f.scalar(ty.dtype, op.identity(ty.dtype))?];
            return combining(f, "reduce", &operands, Some(op), &format!("dimensions = {}", array(axes)), ty);
        }
        Prim::ArgSort { axis } => return argsort(f, x[0], axis, ty),

        Prim::Dot(ref dot) => {
            let pairs = [("batching", &dot.batch), ("contracting", &dot.contract)];
            let numbers = pairs.map(|(kind, [left, right])| {
                format!("lhs_{kind}_dimensions = {}, rhs_{kind}_dimensions = {}", list(left), list(right))
            });
            ("dot_general", format!("dot_dimension_numbers = #stablehlo.dot<{}>, {PRECISION}", numbers.join(", ")))
        }
        Prim::Conv(ref conv) => return convolution(f, conv, x[0], x[1], ty),

        Prim::Dim { .. } | Prim::Random { .. } | Prim::Mean { .. } | Prim::ArgMax { .. } | Prim::Scan { .. } => {
            unreachable!("a rule of the target has replaced {}", prim.name())
        }
    };
    f.op(name, x, &attributes, ty)
}

fn unary(op: Unary) -> &'static str {
    match op {
        Unary::Neg => "negate",
        Unary::Round => "round_nearest_even",
        Unary::Exp => "exponential",
        Unary::Expm1 => "exponential_minus_one",
        Unary::Log1p => "log_plus_one",
        Unary::Sin => "sine",
        Unary::Cos => "cosine",
        Unary::Erf => "chlo.erf",
        Unary::Abs
        | Unary::Sign
        | Unary::Floor
        | Unary::Log
        | Unary::Sqrt
        | Unary::Rsqrt
        | Unary::Tanh
        | Unary::Not => op.name(),
    }
}

fn binary(op: Binary) -> &'static str {
    match op {
        Binary::Add => "add",
        Binary::Sub => "subtract",
        Binary::Mul => "multiply",
        Binary::Div => "divide",
        Binary::Rem => "remainder",
        Binary::Pow => "power",
        Binary::Max => "maximum",
        Binary::Min => "minimum",
        Binary::Atan2 => "atan2",
    }
}

fn compare(f: &mut Function, op: Compare, a: Register, b: Register) -> Result<Register> {
    let direction = format!("comparison_direction = #stablehlo<comparison_direction {}>", op.name().to_uppercase());
    f.op("compare", &[a, b], &direction, Type { dtype: DType::Bool, ..a.ty })
}

/// An op whose region combines two elements, or takes the second.
fn combining(
    f: &mut Function,
    name: &str,
    x: &[Register],
    op: Option<Reduce>,
    attributes: &str,
    ty: Type,
) -> Result<Register> {
    let element = Type::new(ty.dtype, Shape::scalar());
    let body =
        |f: &mut Function, pair: &[Register]| op.map_or(Ok(pair[1]), |op| f.op(binary(op.binary()), pair, "", element));
    Ok(f.general(name, x, Some((&[element; 2], &body)), attributes, &[ty])?[0])
}

/// The axes of the gathered tensor that are taken whole from `x[0]`. The indices are `x[1]`.
fn window_axes(x: &[Register], axis: usize, batch: usize) -> String {
    let after = axis + x[1].ty.shape.rank() - batch;
    list((batch..axis).chain((after..).take(x[0].ty.shape.rank() - axis - 1)))
}

fn gather(x: &[Register], axis: usize, batch: usize) -> String {
    let sizes =
        x[0].ty.shape.iter().enumerate().map(|(at, &size)| if at < batch || at == axis { Dim::ONE } else { size });
    let window = window_axes(x, axis, batch);
    let batched = list(0..batch);
    let rank = x[1].ty.shape.rank();
    format!(
        "dimension_numbers = #stablehlo.gather<offset_dims = {window}, collapsed_slice_dims = [{axis}], \
         operand_batching_dims = {batched}, start_indices_batching_dims = {batched}, start_index_map = [{axis}], \
         index_vector_dim = {rank}>, slice_sizes = {}",
        array(sizes)
    )
}

fn scatter(x: &[Register], axis: usize, batch: usize) -> String {
    let window = window_axes(x, axis, batch);
    let batched = list(0..batch);
    let rank = x[1].ty.shape.rank();
    format!(
        "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {window}, inserted_window_dims = [{axis}], \
         input_batching_dims = {batched}, scatter_indices_batching_dims = {batched}, \
         scatter_dims_to_operand_dims = [{axis}], index_vector_dim = {rank}>"
    )
}

fn argsort(f: &mut Function, x: Register, axis: usize, ty: Type) -> Result<Register> {
    let positions = f.op("iota", &[], &format!("iota_dimension = {axis}"), ty)?;
    // a comes before b if it is smaller, or if only b is NaN.
    let before = |f: &mut Function, pair: &[Register]| {
        let [a, b] = [pair[0], pair[1]];
        let smaller = compare(f, Compare::Lt, a, b)?;
        let tests = [compare(f, Compare::Eq, a, a)?, compare(f, Compare::Ne, b, b)?];
        let only_nan = f.op("and", &tests, "", smaller.ty)?;
        f.op("or", &[smaller, only_nan], "", smaller.ty)
    };
    let elements = [x.ty, x.ty, ty, ty].map(|ty| Type::new(ty.dtype, Shape::scalar()));
    let attributes = format!("dimension = {axis}, is_stable = true");
    Ok(f.general("sort", &[x, positions], Some((&elements, &before)), &attributes, &[x.ty, ty])?[1])
}

fn convolution(f: &mut Function, conv: &Conv, input: Register, kernel: Register, ty: Type) -> Result<Register> {
    let ones = Axes::from_elem(1, conv.size.rank());
    let spans = |dilations: &Axes| {
        izip!(&kernel.ty.shape[2..], dilations).map(|(&size, &dilation)| (size - 1) * dilation).collect_vec()
    };
    // The window's stride, the input's dilation and the kernel's; and the order of the three tensors' first two axes.
    let ([stride, spread, dilation], layouts) = match conv.role {
        ConvRole::Output => ([&conv.strides, &ones, &conv.dilations], ["b, f", "o, i", "b, f"]),
        ConvRole::Input => ([&ones, &conv.strides, &conv.dilations], ["b, f", "o, i", "b, f"]),
        ConvRole::Filter => ([&conv.dilations, &ones, &conv.strides], ["f, b", "i, o", "f, b"]),
    };
    let padding = izip!(&*conv.pads, &*conv.size, &input.ty.shape[2..], spans(dilation), stride, spread);
    let padding = padding.map(|(&pad, &size, &length, span, &stride, &spread)| {
        let low = if conv.role == ConvRole::Input { span - pad } else { pad };
        list([low, (size - 1) * stride + span - low - (length - 1) * spread])
    });
    let [from, by, to] = layouts.map(|first| format!("[{first}, {}]", (0..ones.len()).format(", ")));
    let (features, batches) = if conv.role == ConvRole::Filter { (1, conv.groups) } else { (conv.groups, 1) };
    let attributes = format!(
        "dimension_numbers = #stablehlo.conv<{from}x{by}->{to}>, window_strides = {}, lhs_dilation = {}, \
         rhs_dilation = {}, padding = dense<{}> : tensor<{}x2xi64>, feature_group_count = {features}, \
         batch_group_count = {batches}, {PRECISION}",
        array(stride),
        array(spread),
        array(dilation),
        list(padding),
        ones.len()
    );
    let kernel = if conv.role == ConvRole::Input { mirrored(f, kernel, conv.groups)? } else { kernel };
    f.op("convolution", &[input, kernel], &attributes, ty)
}

/// The filter of the transposed convolution: reversed, with the two channel axes of each group swapped.
fn mirrored(f: &mut Function, w: Register, groups: usize) -> Result<Register> {
    let shape = w.ty.shape;
    let outputs = shape[0] / groups;
    let inputs = shape[1];
    let typed = |channels: &[Dim]| Type::new(w.ty.dtype, shape.splice(0..2, channels));
    let reversed = write(f, &Prim::Reverse((2..shape.rank()).collect()), &[w], w.ty)?;
    let split = f.op("reshape", &[reversed], "", typed(&[groups.into(), outputs, inputs]))?;
    let swap = Prim::Transpose([0, 2, 1].into_iter().chain(3..=shape.rank()).collect());
    let swapped = write(f, &swap, &[split], typed(&[groups.into(), inputs, outputs]))?;
    f.op("reshape", &[swapped], "", typed(&[inputs * groups, outputs]))
}
