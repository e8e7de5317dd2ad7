//! The ops that take or give complex numbers, each held as its real and imaginary part on a last axis.

use std::f64::consts::FRAC_1_SQRT_2;

use super::{Rule, Site, arithmetic, creation, one};
use crate::decomp::activation::ComplexLogSigmoid;
use crate::error::{Result, ensure};
use crate::ir::{Expr, Values, stack};
use crate::shape::Shape;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "as_complex" | "as_real" | "assign" => |op| one(op.input(0)?),
        "complex" => |op| {
            let shape = op.input(0)?.shape().broadcast(op.input(1)?.shape())?;
            joined(op.input(0)?.broadcast_to(shape), op.input(1)?.broadcast_to(shape))
        },
        "real" => |op| one(parts(op, 0)?[0]),
        "imag" => |op| one(parts(op, 0)?[1]),
        "conj" => |op| joined(parts(op, 0)?[0], -parts(op, 0)?[1]),
        "shape" | "shape64" => |op| one(op.builder.sizes(parts(op, 0)?[0].shape()).cast(op.dtype()?)),

        "add" | "subtract" => |op| {
            let [a, b] = parts(op, 0)?;
            let [c, d] = parts(op, 1)?;
            if op.name == "add" { joined(a + c, b + d) } else { joined(a - c, b - d) }
        },
        "multiply" => |op| product(op, |x, y| Ok(x * y)),
        "cross" => |op| product(op, |x, y| Ok(op.builder.call(arithmetic::cross(op)?, &[Some(x), Some(y)])?[0])),
        "scale" => |op| {
            let [real, imaginary] = parts(op, 0)?;
            ensure!(!op.is_complex(1), "a complex scale is not supported");
            joined(arithmetic::scaled(op, real)?, imaginary * op.scalar(1, imaginary)?)
        },
        "logsigmoid" => |op| op.call(ComplexLogSigmoid {}),
        // Each part has half of the variance.
        "gaussian" => |op| {
            let shape: Shape = op.sizes(0)?.iter().copied().chain([2.into()]).collect();
            creation::normal(op, shape, op.attr("mean")?, op.attr::<f64>("std")? * FRAC_1_SQRT_2)
        },
        _ => return None,
    })
}

/// The real and the imaginary part of an operand, which may be real.
fn parts<'g>(op: &Site<'_, 'g>, position: usize) -> Result<[Expr<'g>; 2]> {
    let z = op.input(position)?;
    if !op.is_complex(position) {
        return Ok([z, z.full_like(0)]);
    }
    ensure!(z.shape().last().is_some_and(|&size| size == 2), "operand {position} does not hold complex numbers");
    Ok([0, 1].map(|part| z.at(z.rank() - 1, part)))
}

fn joined<'g>(real: Expr<'g>, imaginary: Expr<'g>) -> Result<Values<'g>> {
    one(stack(&[real, imaginary], real.rank()))
}

/// Extends a product that is linear in each operand.
fn product<'g>(op: &Site<'_, 'g>, times: impl Fn(Expr<'g>, Expr<'g>) -> Result<Expr<'g>>) -> Result<Values<'g>> {
    let [a, b] = parts(op, 0)?;
    let [c, d] = parts(op, 1)?;
    joined(times(a, c)? - times(b, d)?, times(a, d)? + times(b, c)?)
}
