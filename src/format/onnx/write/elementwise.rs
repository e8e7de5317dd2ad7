//! The elementwise primitives. Operands may be smaller than the result, since ONNX broadcasts them.
//!
//! Half floats are computed in f32 between explicit casts: a runtime would skip the rounding, or have no kernel.

use std::f64::consts::PI;

use super::net::{Attribute, Wire};
use crate::ir::{Binary, Bitwise, Compare, Unary};
use crate::tensor::{DType, Scalar};

pub fn unary(op: Unary, operand: Wire) -> Wire {
    let x = operand.promoted();
    let y = match op {
        Unary::Not => return operand.unary(if operand.dtype == DType::Bool { "Not" } else { "BitwiseNot" }),
        Unary::Abs if operand.dtype.is_unsigned() => return operand,
        Unary::Sign if operand.dtype.is_unsigned() => x.cast(DType::Bool),
        Unary::Sign => x.unary("Sign"),
        Unary::Neg => x.unary("Neg"),
        Unary::Abs => x.unary("Abs"),
        Unary::Floor => x.unary("Floor"),
        Unary::Round => x.unary("Round"),
        Unary::Exp => x.unary("Exp"),
        Unary::Expm1 => (x * 0.5).unary("Tanh") * (x.unary("Exp") + 1),
        Unary::Log => x.unary("Log"),
        Unary::Log1p => log1p(x),
        Unary::Sqrt => x.unary("Sqrt"),
        Unary::Rsqrt => x.unary("Sqrt").unary("Reciprocal"),
        Unary::Sin => x.unary("Sin"),
        Unary::Cos => x.unary("Cos"),
        Unary::Tanh => x.unary("Tanh"),
        Unary::Erf => x.unary("Erf"),
    };
    y.cast(operand.dtype)
}

/// `log(1 + x)`, scaled by how far rounding moved `x`. The ratio is masked, so that the saved graph differentiates.
fn log1p(x: Wire) -> Wire {
    let sum = x + 1;
    let rounded = sum - 1;
    let (lost, exact) = (sum.equal(1), rounded.equal(x));
    let plain = lost.binary("Or", exact);
    (sum.unary("Log") * (x.replace(plain, 1) / rounded.replace(plain, 1))).replace(lost, x)
}

/// Of integer `div`, `rem` and `pow`, only a `div` that cannot trap arrives here.
pub fn binary<'n>(op: Binary, left: Wire<'n>, right: Wire<'n>) -> Wire<'n> {
    let dtype = left.dtype;
    let [a, b] = [left, right].map(|x| if dtype.is_integer() { x } else { x.promoted() });
    let y = match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => a.op("Mod", &[b], &[("fmod", 1.into())]),
        Binary::Pow => a.binary("Pow", b),
        Binary::Max => left.ordered().binary("Max", right.ordered()).unordered(dtype),
        Binary::Min => left.ordered().binary("Min", right.ordered()).unordered(dtype),
        Binary::Atan2 => atan2(a, b),
    };
    y.cast(dtype)
}

/// The angle in the first quadrant, mirrored by the signs, those of zeros included.
fn atan2<'n>(y: Wire<'n>, x: Wire<'n>) -> Wire<'n> {
    let is_negative = |v: Wire<'n>| v.less(0).binary("Or", v.unary("Reciprocal").less(0));
    let (rise, run) = (y.unary("Abs"), x.unary("Abs"));
    let angle = (rise / run).replace(rise.equal(run), rise.unary("Sign")).unary("Atan");
    let upper = angle.replace(is_negative(x), angle.unary("Neg") + PI);
    upper * y.net.scalar(y.dtype, 1).replace(is_negative(y), -1)
}

pub fn compare<'n>(op: Compare, left: Wire<'n>, right: Wire<'n>) -> Wire<'n> {
    let [a, b] = [left, right].map(|x| if x.dtype.is_integer() { x } else { x.promoted() });
    match op {
        Compare::Eq => a.equal(b),
        Compare::Ne if a.id == b.id && a.dtype.is_float() => a.is_nan(),
        Compare::Ne => a.equal(b).unary("Not"),
        Compare::Lt => a.less(b),
        Compare::Le => a.compare("LessOrEqual", b),
    }
}

pub fn bitwise<'n>(op: Bitwise, a: Wire<'n>, b: Wire<'n>) -> Wire<'n> {
    let logic = |on_bool, on_bits| a.binary(if a.dtype == DType::Bool { on_bool } else { on_bits }, b);
    match op {
        Bitwise::And => logic("And", "BitwiseAnd"),
        Bitwise::Or => logic("Or", "BitwiseOr"),
        Bitwise::Xor => logic("Xor", "BitwiseXor"),
        Bitwise::Shl => shift("LEFT", a, b),
        Bitwise::Shr if a.dtype.is_unsigned() => shift("RIGHT", a, b),
        Bitwise::Shr => {
            // A negative number is complemented before and after, so that ones move in.
            let sign = a.less(0).cast(a.dtype).unary("Neg");
            shift("RIGHT", a.binary("BitwiseXor", sign), b).binary("BitwiseXor", sign)
        }
    }
}

/// `BitShift` takes unsigned types only, and amounts below their width.
fn shift<'n>(direction: &'static str, x: Wire<'n>, amount: Wire<'n>) -> Wire<'n> {
    let shifted = |by| x.cast(DType::U64).op("BitShift", &[by], &[("direction", Attribute::Text(direction))]);
    let amount = amount.cast(DType::U64);
    match amount.literal() {
        Some(Scalar::Int(0..64)) => shifted(amount),
        _ => shifted(amount.binary("BitwiseAnd", 63)) * amount.less(64).cast(DType::U64),
    }
    .cast(x.dtype)
}

pub fn select<'n>(condition: Wire<'n>, then: Wire<'n>, otherwise: Wire<'n>) -> Wire<'n> {
    match then.dtype {
        DType::Bool => condition.binary("And", then).binary("Or", condition.unary("Not").binary("And", otherwise)),
        dtype => otherwise.promoted().replace(condition, then.promoted()).cast(dtype),
    }
}

pub fn cast(x: Wire, to: DType) -> Wire {
    if !(x.dtype.is_float() && to.is_integer()) {
        return x.cast(to.widened()).cast(to);
    }
    // `Cast` leaves NaN and values out of range undefined. The highest integer may round up as a float.
    let x = x.promoted();
    let (beyond, inside) = (x.compare("GreaterOrEqual", to.highest()), x.binary("Max", to.lowest()));
    let truncated = inside.replace(beyond.binary("Or", x.is_nan()), 0).cast(to);
    select(beyond, x.net.scalar(to, to.highest()), truncated)
}

pub fn bitcast(x: Wire, to: DType) -> Wire {
    if x.dtype.is_integer() && to.is_integer() {
        return x.cast(to);
    }
    x.net.require_opset(26);
    x.op("BitCast", &[], &[("to", to.into())]).giving(to)
}
