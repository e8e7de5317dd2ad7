//! Elementwise arithmetic, comparisons, logic and casts.

use super::narrow::cast_narrow;
use super::node::{Node, one};
use super::table::Table;
use crate::decomp::math::elementary::{Acos, Acosh, Asin, Asinh, Atan, Atanh, Cosh, Sinh, Tan, ceil, floor_mod, power};
use crate::error::{Result, bail, error};
use crate::format::onnx::FIRST_WINS;
use crate::ir::{Expr, Values, select};
use crate::tensor::DType;

attributes! {
    Acos {} Acosh {} Asin {} Asinh {} Atan {} Atanh {} Cosh {} Sinh {} Tan {}
}

pub fn declare(ops: &mut Table) {
    ops.op("Abs", |n| one(n.x()?.abs()));
    ops.alike::<Acos>("Acos");
    ops.alike::<Acosh>("Acosh");
    ops.op("Add", |n| one(n.x()? + n.input(1)?));
    ops.op("And", |n| one(n.x()? & n.input(1)?));
    ops.alike::<Asin>("Asin");
    ops.alike::<Asinh>("Asinh");
    ops.alike::<Atan>("Atan");
    ops.alike::<Atanh>("Atanh");
    ops.op("BitCast", bit_cast);
    ops.op("BitShift", bit_shift);
    ops.op("BitwiseAnd", |n| one(n.x()? & n.input(1)?));
    ops.op("BitwiseNot", |n| one(!n.x()?));
    ops.op("BitwiseOr", |n| one(n.x()? | n.input(1)?));
    ops.op("BitwiseXor", |n| one(n.x()? ^ n.input(1)?));
    ops.op("Cast", |n| n.named_format("to")?.map_or_else(|| cast(n, target(n)?), |format| cast_narrow(n, format)));
    ops.op("CastLike", |n| {
        let like = n.input(1)?;
        n.format(1).map_or_else(|| cast(n, like.dtype()), |format| cast_narrow(n, format))
    });
    ops.op("Ceil", |n| one(ceil(n.x()?)));
    ops.op("Cos", |n| one(n.x()?.cos()));
    ops.alike::<Cosh>("Cosh");
    ops.op("Div", |n| one(n.x()? / n.input(1)?));
    ops.op("Equal", |n| one(n.x()?.eq(n.input(1)?)));
    ops.op("Erf", |n| one(as_float(n.x()?).erf().cast_like(n.x()?)));
    ops.op("Exp", |n| one(n.x()?.exp()));
    ops.op("Expm1", |n| one(n.x()?.expm1()));
    ops.op("Floor", |n| one(n.x()?.floor()));
    ops.op("Greater", |n| one(n.x()?.gt(n.input(1)?)));
    ops.op("GreaterOrEqual", |n| one(n.x()?.ge(n.input(1)?)));
    ops.op("IsInf", is_inf);
    ops.op("IsNaN", |n| one(n.x()?.is_nan()));
    ops.op("Less", |n| one(n.x()?.lt(n.input(1)?)));
    ops.op("LessOrEqual", |n| one(n.x()?.le(n.input(1)?)));
    ops.op("Log", |n| one(n.x()?.log()));
    ops.op("Log1p", |n| one(n.x()?.log1p()));
    ops.op("Max", |n| {
        one(n.all()?[1..].iter().fold(n.x()?, |a, &b| if first_wins(n) { chosen(b.le(a), a, b) } else { a.maximum(b) }))
    });
    ops.op("Mean", |n| one((wide_sum(n)? / n.all()?.len() as i64).cast_like(n.x()?)));
    ops.op("Min", |n| {
        one(n.all()?[1..].iter().fold(n.x()?, |a, &b| if first_wins(n) { chosen(a.le(b), a, b) } else { a.minimum(b) }))
    });
    ops.op("Mod", |n| one(if n.flag("fmod", false)? { n.x()? % n.input(1)? } else { floor_mod(n.x()?, n.input(1)?) }));
    ops.op("Mul", |n| one(n.x()? * n.input(1)?));
    ops.op("Neg", |n| one(-n.x()?));
    ops.op("Not", |n| one(!n.x()?));
    ops.op("Or", |n| one(n.x()? | n.input(1)?));
    ops.op("Pow", |n| one(power(n.x()?, n.input(1)?)));
    ops.op("Reciprocal", |n| one(1.0 / n.x()?));
    ops.op("Round", |n| one(n.x()?.round()));
    ops.op("Sign", |n| one(n.x()?.sign()));
    ops.op("Sin", |n| one(n.x()?.sin()));
    ops.alike::<Sinh>("Sinh");
    ops.op("Sqrt", |n| one(n.x()?.sqrt()));
    ops.op("Sub", |n| one(n.x()? - n.input(1)?));
    ops.op("Sum", |n| one(wide_sum(n)?.cast_like(n.x()?)));
    ops.alike::<Tan>("Tan");
    ops.op("Tanh", |n| one(n.x()?.tanh()));
    ops.op("Where", |n| one(select(n.x()?, n.input(1)?, n.input(2)?)));
    ops.op("Xor", |n| one(n.x()? ^ n.input(1)?));
}

/// Integers as f64, for the ops that allow them and are defined on reals.
pub fn as_float(x: Expr) -> Expr {
    if x.dtype().is_float() { x } else { x.cast(DType::F64) }
}

fn target(n: &Node) -> Result<DType> {
    n.dtype("to")?.ok_or_else(|| error!("it lacks the attribute to"))
}

fn cast<'g>(n: &Node<'_, '_, 'g>, dtype: DType) -> Result<Values<'g>> {
    // They apply to 8-bit floats alone.
    n.ignore(&["saturate", "round_mode"]);
    one(n.x()?.cast(dtype))
}

fn wide_sum<'g>(n: &Node<'_, '_, 'g>) -> Result<Expr<'g>> {
    Ok(n.all()?[1..].iter().fold(n.x()?.widened(), |sum, term| sum + term.widened()))
}

fn bit_cast<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let byte = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    let x = n.x()?;
    let to = target(n)?;
    one(x.cast(byte(x.dtype())).bitcast(byte(to)).cast(to))
}

fn bit_shift<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    match &n.required::<String>("direction")?[..] {
        "LEFT" => one(n.x()? << n.input(1)?),
        "RIGHT" => one(n.x()? >> n.input(1)?),
        other => bail!("the direction must be LEFT or RIGHT, but it is {other:?}"),
    }
}

fn is_inf<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    one(match (n.flag("detect_positive", true)?, n.flag("detect_negative", true)?) {
        (true, true) => x.abs().eq(f64::INFINITY),
        (true, false) => x.eq(f64::INFINITY),
        (false, true) => x.eq(f64::NEG_INFINITY),
        (false, false) => x.is_nan().full_like(false),
    })
}

fn first_wins(n: &Node) -> bool {
    n.proto.doc_string == FIRST_WINS
}

/// The first where it wins or is NaN, else the second.
fn chosen<'g>(wins: Expr<'g>, first: Expr<'g>, second: Expr<'g>) -> Expr<'g> {
    let is_number = first.splat().is_some_and(|value| !value.to_f64().is_nan());
    select(if is_number { wins } else { wins | first.is_nan().broadcast_to(wins.shape()) }, first, second)
}
