//! Rewrites of elementwise arithmetic. For floats, `x + 0`, `x * 0`, `x - x` and `x / x` are none of them.

use egg::Id;

use super::{Class, Match, Rewriter};
use crate::ir::{Binary, Bitwise, Prim, Reduce, Unary};
use crate::tensor::{DType, Scalar};

/// The operands as `(x, other)`: as they stand, and swapped if the op commutes.
fn orders<'a>(m: &Match<'a>) -> impl Iterator<Item = (&'a Class, &'a Class)> {
    let pairs = if let [a, b] = m.args { [Some((a, b)), m.prim.commutes().then_some((b, a))] } else { [None; 2] };
    pairs.into_iter().flatten()
}

fn binary(e: &mut Rewriter, op: Binary, a: Id, b: Id) -> Option<Id> {
    e.make(Prim::Binary(op), &[a, b])
}

fn negate(e: &mut Rewriter, x: Id) -> Option<Id> {
    e.make(Prim::Unary(Unary::Neg), &[x])
}

/// `x * 1`, `x / 1`, `x - 0`, `x + -0`, `x ^ 1`, `max(x, -inf)`, `x and true` → `x`
pub fn neutral_operand(_: &mut Rewriter, m: &Match) -> Option<Id> {
    let dtype = m.ty.dtype;
    let is_neutral = |other: &Class| match m.prim {
        Prim::Binary(Binary::Mul | Binary::Div | Binary::Pow) => other.is(1.0),
        Prim::Binary(Binary::Add) => other.is(-0.0),
        Prim::Binary(Binary::Sub) | Prim::Bitwise(Bitwise::Or | Bitwise::Xor | Bitwise::Shl | Bitwise::Shr) => {
            other.is(0.0)
        }
        Prim::Binary(Binary::Max) => other.splat == Some(dtype.lowest()),
        Prim::Binary(Binary::Min) => other.splat == Some(dtype.highest()),
        Prim::Bitwise(Bitwise::And) => dtype == DType::Bool && other.is(1.0),
        _ => false,
    };
    orders(m).find(|(_, other)| other.splat.is_some() && is_neutral(other)).map(|(x, _)| x.id)
}

/// Integer `x * 0` → `0`, `x and false` → `false`, `x or true` → `true`
pub fn absorbing_operand(_: &mut Rewriter, m: &Match) -> Option<Id> {
    let absorbing = match m.prim {
        Prim::Binary(Binary::Mul) | Prim::Bitwise(Bitwise::And) if !m.ty.dtype.is_float() => 0.0,
        Prim::Bitwise(Bitwise::Or) if m.ty.dtype == DType::Bool => 1.0,
        _ => return None,
    };
    m.args.iter().find(|arg| arg.is(absorbing)).map(|arg| arg.id)
}

/// `max(x, x)`, `min(x, x)`, `x and x`, `x or x`, `select(c, x, x)` → `x`
pub fn same_operands(_: &mut Rewriter, m: &Match) -> Option<Id> {
    let idempotent = matches!(
        m.prim,
        Prim::Binary(Binary::Max | Binary::Min) | Prim::Bitwise(Bitwise::And | Bitwise::Or) | Prim::Select
    );
    let [.., a, b] = m.args else { return None };
    (idempotent && a.id == b.id).then_some(a.id)
}

/// `--x` → `x`, `not not x` → `x`
pub fn double_negation(_: &mut Rewriter, m: &Match) -> Option<Id> {
    let Prim::Unary(op @ (Unary::Neg | Unary::Not)) = *m.prim else { return None };
    m.args[0].unary(op)
}

/// `a + -b` → `a - b`, `a - -b` → `a + b`, `-a * c` → `a * -c` and `-(a * c)` likewise, `x * -1` → `-x`, `|-x|` → `|x|`
pub fn absorb_negation(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let scale = |e: &mut Rewriter, x: Id, factor: Scalar| {
        let negated = if let Scalar::Float(factor) = factor { e.full(m.ty, -factor)? } else { return None };
        binary(e, Binary::Mul, x, negated)
    };
    match *m.prim {
        Prim::Binary(op @ (Binary::Add | Binary::Sub)) => {
            let (a, b) = orders(m).find_map(|(a, b)| Some((a.id, b.unary(Unary::Neg)?)))?;
            binary(e, if op == Binary::Add { Binary::Sub } else { Binary::Add }, a, b)
        }
        Prim::Binary(Binary::Mul) => match orders(m).find_map(|(x, factor)| Some((x, factor.splat?)))? {
            (x, factor) if factor.to_f64() == -1.0 => negate(e, x.id),
            (x, factor) => scale(e, x.unary(Unary::Neg)?, factor),
        },
        Prim::Unary(Unary::Neg) => {
            let &[a, b] = m.args[0].find(|prim, x| matches!(prim, Prim::Binary(Binary::Mul)).then_some(x))? else {
                return None;
            };
            let (x, factor) = [(a, b), (b, a)].into_iter().find_map(|(x, factor)| Some((x, e.class(factor).splat?)))?;
            scale(e, x, factor)
        }
        Prim::Unary(Unary::Abs) if m.ty.dtype.is_float() => e.make(m.prim.clone(), &[m.args[0].unary(Unary::Neg)?]),
        _ => None,
    }
}

/// `-a * b` → `-(a * b)`, `-a / b` → `-(a / b)`, `sum(-x)` → `0 - sum(x)`, for floats
pub fn lift_negation(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let linear = matches!(m.prim, Prim::Binary(Binary::Mul | Binary::Div) | Prim::Reduce { op: Reduce::Sum, .. });
    if !linear || !m.ty.dtype.is_float() || m.args.iter().any(|arg| arg.splat.is_some()) {
        return None;
    }
    let negations = m.args.iter().filter(|arg| arg.unary(Unary::Neg).is_some()).count();
    let plain = m.args.iter().map(|arg| arg.unary(Unary::Neg).unwrap_or(arg.id));
    let result = (negations > 0).then(|| e.make(m.prim.clone(), &plain.collect::<Vec<_>>()))??;
    match m.prim {
        // Terms that cancel give 0 with either sign, and never -0.
        Prim::Reduce { .. } => e.full(m.ty, 0.0).and_then(|zero| binary(e, Binary::Sub, zero, result)),
        _ if negations == 1 => negate(e, result),
        _ => Some(result),
    }
}

/// `x ^ 2` → `x * x`, `x ^ -1` → `1 / x`
pub fn small_power(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (Prim::Binary(Binary::Pow), [x, power]) = (m.prim, m.args) else { return None };
    if power.is(2.0) {
        return binary(e, Binary::Mul, x.id, x.id);
    }
    let one = (power.is(-1.0) && m.ty.dtype.is_float()).then(|| e.full(m.ty, 1.0))??;
    binary(e, Binary::Div, one, x.id)
}

/// `x / c` → `x * (1 / c)`, where `c` is a power of two, so that both are exact
pub fn exact_reciprocal(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (Prim::Binary(Binary::Div), [x, divisor]) = (m.prim, m.args) else { return None };
    let Scalar::Float(divisor) = divisor.splat? else { return None };
    // Every float type holds these as normal numbers.
    let exact = (-14..=14).any(|exponent| divisor.abs() == 2f64.powi(exponent));
    let reciprocal = exact.then(|| e.full(m.ty, divisor.recip()))??;
    binary(e, Binary::Mul, x.id, reciprocal)
}

/// `select(true, a, b)` → `a`, `select(not c, a, b)` → `select(c, b, a)`, `select(c, select(c, a, _), b)` → `select(c, a, b)`
pub fn known_selection(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (Prim::Select, [condition, then, otherwise]) = (m.prim, m.args) else { return None };
    if condition.splat.is_some() {
        return Some(if condition.is(1.0) { then.id } else { otherwise.id });
    }
    if let Some(opposite) = condition.unary(Unary::Not) {
        return e.make(Prim::Select, &[opposite, otherwise.id, then.id]);
    }
    let decided = |branch: &Class, taken: usize| {
        branch.find(|prim, x| (matches!(prim, Prim::Select) && x[0] == condition.id).then(|| x[taken]))
    };
    match (decided(then, 1), decided(otherwise, 2)) {
        (None, None) => None,
        (a, b) => e.make(Prim::Select, &[condition.id, a.unwrap_or(then.id), b.unwrap_or(otherwise.id)]),
    }
}

/// `cast(cast(x))` → `cast(x)`, where the inner one changes no value
pub fn exact_cast(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let Prim::Cast(_) = m.prim else { return None };
    let x = m.args[0].find(|prim, x| matches!(prim, Prim::Cast(_)).then(|| x[0]))?;
    let from = e.ty(x).dtype;
    let via = m.args[0].ty.dtype;
    let exact = match from {
        DType::Bool => true,
        _ if from.is_float() => via.is_float() && via.size() > from.size(),
        _ => via.is_integer() && via.lowest() <= from.lowest() && from.highest() <= via.highest(),
    };
    exact.then(|| e.make(m.prim.clone(), &[x]))?
}
