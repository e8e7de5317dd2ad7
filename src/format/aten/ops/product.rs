//! Matrix products and distances. Within `autocast`, the dtype of the result says what the operands are rounded to.

use super::arithmetic::times;
use super::{Rule, Site, backward, call, one};
use crate::decomp::indexing::selection::unravel;
use crate::decomp::linalg::batched::BatchedGemm;
use crate::decomp::linalg::cross::Cross;
use crate::decomp::linalg::det::Det;
use crate::decomp::linalg::einsum::Einsum;
use crate::decomp::linalg::matmul::{Gemm, matmul};
use crate::decomp::norm::LpNorm;
use crate::error::{Error, Result, ensure};
use crate::ir::{Expr, Reduce, Scan, einsum, select};
use crate::shape::{Shape, resolve_axis};
use crate::tensor::DType;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "mm" | "bmm" | "matmul" | "linalg_matmul" | "mv" | "dot" | "vdot" => |op| {
            let dtype = op.dtype()?;
            one(matmul(factor(op, 0)?.widened(), factor(op, 1)?.widened())?.cast(dtype))
        },
        "outer" | "ger" => |op| one(factor(op, 0)?.unsqueeze(&[1]) * factor(op, 1)?),
        "linear" => |op| {
            let [x, weight] = [factor(op, 0)?, factor(op, 1)?];
            let bias = op.optional_operand("bias", x.dtype())?;
            match weight.rank() {
                1 => one(bias.into_iter().fold(matmul(x, weight)?, |y, bias| y + bias)),
                _ => one(call(Gemm { transpose_b: true, ..Gemm::default() }, x, &[Some(weight), bias])?),
            }
        },
        "addmm" => |op| {
            let gemm = Gemm { alpha: op.or("alpha", 1.0)?, beta: op.or("beta", 1.0)?, ..Gemm::default() };
            one(call(gemm, factor(op, 1)?, &[Some(factor(op, 2)?), Some(factor(op, 0)?)])?)
        },
        "baddbmm" | "addmv" => |op| {
            let gemm = BatchedGemm { alpha: op.or("alpha", 1.0)?, beta: op.or("beta", 1.0)? };
            one(call(gemm, factor(op, 1)?, &[Some(factor(op, 2)?), Some(factor(op, 0)?)])?)
        },
        "addbmm" => |op| {
            let [c, a, b] = [factor(op, 0)?, factor(op, 1)?, factor(op, 2)?].map(Expr::widened);
            let product = times(op, "alpha", einsum("bik,bkj->ij", [a, b]))?;
            one(if op.or("beta", 1.0)? == 0.0 { product } else { product + times(op, "beta", c)? }.cast(op.dtype()?))
        },
        "einsum" => |op| {
            // The order of the contractions.
            op.ignore(&["path"]);
            let dtype = op.dtype()?;
            let operands: Vec<_> = op.get::<Vec<Expr>>(1)?.iter().map(|x| Some(x.cast(dtype))).collect();
            op.builder.call(Einsum { equation: op.get::<&str>(0)?.replace(' ', "") }, &operands)
        },
        "linalg_cross" => |op| {
            let [a, b] = [factor(op, 0)?, factor(op, 1)?];
            let shape = a.shape().broadcast(b.shape())?;
            one(call(Cross { axis: Some(op.or("dim", -1)?) }, a.broadcast_to(shape), &[Some(b.broadcast_to(shape))])?)
        },
        "cosine_similarity" => |op| {
            let [a, b] = [factor(op, 0)?, factor(op, 1)?].map(Expr::widened);
            let shape = a.shape().broadcast(b.shape())?;
            let axis = resolve_axis(op.or("dim", 1)?, shape.rank())?;
            let least: f64 = op.or("eps", 1e-8)?;
            let [a, b] = [a, b].map(|x| x.broadcast_to(shape));
            let unit = |x| {
                let length = call(LpNorm { p: 2.0, axes: vec![axis as i64], keep_dims: true }, x, &[])?;
                Ok::<_, Error>(x / length.maximum(least))
            };
            one((unit(a)? * unit(b)?).sum(&[axis]).cast(op.dtype()?))
        },
        "linalg_det" | "det" => |op| one(call(Det {}, op.x()?, &[])?),
        "cdist" | "_cdist_forward" => |op| one(distances(op, op.x()?, op.get(1)?)?),
        "_cdist_backward" => |op| {
            op.ignore(&["cdist"]);
            let [g, x] = [op.x()?, op.get(1)?];
            ensure!(g.rank() >= 2 && x.rank() >= 2, "it needs matrices");
            let x = x.broadcast_to(g.shape().with(g.rank() - 1, x.dim(x.rank() - 1)));
            one(backward(op, [x, op.get(2)?], |[x, other]| distances(op, x, other))?[0])
        },
        "pdist" | "_pdist_forward" => |op| one(pair_distances(op, op.x()?)?),
        "_pdist_backward" => |op| {
            op.ignore(&["pdist"]);
            backward(op, [op.get(1)?], |[x]| pair_distances(op, x))
        },
        _ => return None,
    })
}

fn factor<'g>(op: &Site<'_, '_, 'g>, position: usize) -> Result<Expr<'g>> {
    Ok(op.tensor(position)?.cast(op.dtype()?))
}

fn length<'h>(op: &Site, x: Expr<'h>) -> Result<Expr<'h>> {
    call(LpNorm { p: op.or("p", 2.0)?, ..LpNorm::default() }, x, &[])
}

fn distances<'h>(op: &Site, a: Expr<'h>, b: Expr<'h>) -> Result<Expr<'h>> {
    // Whether a matrix product may stand in for the differences.
    op.ignore(&["compute_mode"]);
    ensure!(a.rank() >= 2 && b.rank() >= 2, "it needs matrices, but they are {} and {}", a.ty(), b.ty());
    length(op, a.unsqueeze(&[a.rank() - 1]) - b.unsqueeze(&[b.rank() - 2]))
}

/// Those above the diagonal, row by row.
fn pair_distances<'h>(op: &Site, x: Expr<'h>) -> Result<Expr<'h>> {
    let builder = x.builder();
    let square = Shape::from([x.dim(0); 2]);
    let count = x.dim(0) * (x.dim(0) - 1) / 2;
    let is_above = builder.positions(square, 0).lt(builder.positions(square, 1)).flatten();
    let places = select(is_above, is_above.cast(DType::I64).scan(Scan::Sum, 0), 0);
    let slots = builder.scalar(DType::I64, 0).broadcast_to([count + 1]);
    let flat = slots.scatter(places, builder.iota(square.numel()), 0, 0, Some(Reduce::Max)).narrow(0, 1, count);
    let pairs = x.gather(unravel(flat, square), 0, 0);
    length(op, pairs.at(0, 0) - pairs.at(0, 1))
}
