//! The elementwise primitives, on one element. Integer results wrap when they are stored.

use crate::ir::{Binary, Bitwise, Compare, Unary};
use crate::tensor::{DType, Scalar};

pub fn unary(op: Unary, x: Scalar, dtype: DType) -> Scalar {
    let x = match (op, x) {
        (Unary::Neg, Scalar::Int(x)) => return Scalar::Int(-x),
        (Unary::Abs, Scalar::Int(x)) => return Scalar::Int(x.abs()),
        (Unary::Sign, Scalar::Int(x)) => return Scalar::Int(x.signum()),
        (Unary::Not, Scalar::Int(x)) => return Scalar::Int(if dtype == DType::Bool { 1 - x } else { !x }),
        (_, x) => x.to_f64(),
    };
    Scalar::Float(match op {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => x,
        Unary::Sign => x.signum(),
        Unary::Floor => x.floor(),
        Unary::Round => x.round_ties_even(),
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.exp_m1(),
        Unary::Log => x.ln(),
        Unary::Log1p => x.ln_1p(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => x.sqrt().recip(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => libm::erf(x),
        Unary::Not => unreachable!("not takes no floats"),
    })
}

pub fn binary(op: Binary, a: Scalar, b: Scalar) -> Scalar {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(match op {
            Binary::Add => a.wrapping_add(b),
            Binary::Sub => a.wrapping_sub(b),
            Binary::Mul => a.wrapping_mul(b),
            Binary::Div => a.checked_div(b).unwrap_or(0),
            Binary::Rem => a.checked_rem(b).unwrap_or(a),
            Binary::Pow => power(a, b),
            Binary::Max => a.max(b),
            Binary::Min => a.min(b),
            Binary::Atan2 => unreachable!("atan2 takes no integers"),
        }),
        _ => Scalar::Float(float_binary(op, a.to_f64(), b.to_f64())),
    }
}

fn float_binary(op: Binary, a: f64, b: f64) -> f64 {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => a % b,
        Binary::Pow => a.powf(b),
        Binary::Max | Binary::Min if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Max => std::cmp::max_by(a, b, f64::total_cmp),
        Binary::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Binary::Atan2 => a.atan2(b),
    }
}

fn power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 {
        return if base.abs() == 1 { base.pow((exponent & 1) as u32) } else { 0 };
    }
    let high = base.wrapping_pow(1 << 16).wrapping_pow(1 << 16);
    high.wrapping_pow((exponent >> 32) as u32).wrapping_mul(base.wrapping_pow(exponent as u32))
}

pub fn compare(op: Compare, a: Scalar, b: Scalar) -> bool {
    match op {
        Compare::Eq => a == b,
        Compare::Ne => a != b,
        Compare::Lt => a < b,
        Compare::Le => a <= b,
    }
}

pub fn bitwise(op: Bitwise, a: i128, b: i128) -> Scalar {
    let shift = if (0..64).contains(&b) { b } else { 64 };
    Scalar::Int(match op {
        Bitwise::And => a & b,
        Bitwise::Or => a | b,
        Bitwise::Xor => a ^ b,
        Bitwise::Shl => a << shift,
        Bitwise::Shr => a >> shift,
    })
}
