//! The determinant, by Gaussian elimination.

use std::f64::consts::LOG2_E;

use super::cross::cross;
use crate::decomp::Fused;
use crate::error::{Result, ensure, error};
use crate::fused::matmul as kernel;
use crate::ir::{Args, Composite, Expr, Reduce, Scan, Type, Values, select, stack};
use crate::shape::Guard;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

/// The largest matrix whose elimination is unrolled.
const MAX_ORDER: i64 = 1024;

/// The order of the last block, which is expanded by cofactors where it is singular.
const EXPANDED_ORDER: i64 = 3;

composite! {
    /// The determinant of each matrix in the last two axes, whose size must be known when it is lowered. Where the rank
    /// falls short by 4 or more, derivatives of that order and above are NaN.
    pub struct Det: "det"("x") {}
}

/// Swaps the chosen position along an axis of each row or matrix with the first. Gives the new first, and the others.
fn bring_first<'g>(x: Expr<'g>, chosen: Expr<'g>, axis: usize) -> [Expr<'g>; 2] {
    let is_chosen = chosen.builder().iota(x.dim(axis)).eq(chosen.unsqueeze(&[1])).broadcast_in(x.shape(), &[0, axis]);
    let others = |x: Expr<'g>| x.narrow(axis, 1, x.dim(axis) - 1);
    [select(is_chosen, x, 0.0).sum(&[axis]), select(others(is_chosen), x.narrow(axis, 0, 1), others(x))]
}

/// Factors of the determinant of each matrix, as `[matrices, order]`.
///
/// With the largest of all elements as the pivot, a pivot of 0 leaves only zeros, and elimination has nothing to divide
/// by. The last block is then expanded by cofactors, which keeps the derivatives of a singular matrix.
fn pivots(mut rest: Expr, order: i64) -> Expr {
    let mut pivots = Vec::new();
    let mut last_block = rest;
    for size in (1..=order).rev() {
        if size == EXPANDED_ORDER {
            last_block = rest;
        }
        let row = rest.abs().max(&[2]).argmax(1);
        let [top, below] = bring_first(rest, row, 1);
        let column = top.abs().argmax(1);
        let [pivot, top] = bring_first(top, column, 1);
        let [left, below] = bring_first(below, column, 2);
        pivots.push(select(row.ne(0) ^ column.ne(0), -pivot, pivot));
        let factors = left / select(pivot.eq(0.0), 1.0, pivot).unsqueeze(&[1]);
        rest = below - factors.unsqueeze(&[2]) * top.unsqueeze(&[1]);
    }
    let stalled = pivots[pivots.len() - 2].eq(0.0);
    let expanded = by_cofactors(select(stalled.unsqueeze(&[1, 2]), last_block, 0.0));
    for (from_end, pivot) in pivots.iter_mut().rev().take(EXPANDED_ORDER as usize).enumerate() {
        *pivot = if from_end == 0 { select(stalled, expanded, *pivot) } else { select(stalled, 1.0, *pivot) };
    }
    stack(&pivots, 1)
}

/// The determinants of matrices of order 2 or 3, without a division.
fn by_cofactors(m: Expr) -> Expr {
    let row = |i: i64| m.at(1, i);
    match m.dim(1) == 2 {
        true => row(0).at(1, 0) * row(1).at(1, 1) - row(0).at(1, 1) * row(1).at(1, 0),
        false => (row(0) * cross(row(1), row(2), (row(0).shape(), 1), row(0))).sum(&[1]),
    }
}

/// A zero to add to each determinant. If elimination stalls before the last block, with the rank short by `r`, the
/// derivatives below order `r` are rightly 0 but the others are lost. Those of `0^(r - 1/2)` make them NaN.
fn unknown_derivatives<'g>(matrices: Expr<'g>, early_pivots: Expr<'g>) -> Expr<'g> {
    let stalls = early_pivots.eq(0.0).cast_like(matrices).sum(&[1]);
    let is_lost = stalls.gt(0.0);
    // It depends on every element, so the NaN reaches them all.
    let zero = (matrices * 0.0).sum(&[1, 2]);
    select(is_lost, select(is_lost, zero, 1.0).pow(stalls + (EXPANDED_ORDER as f64 - 0.5)), -0.0)
}

/// The product of each row. Powers of two are taken out first, so that it overflows only if the result does.
fn product_in_range(factors: Expr) -> Expr {
    let magnitudes = factors.abs();
    let logs = select(magnitudes.gt(0.0) & magnitudes.lt(f64::INFINITY), magnitudes, 1.0).log() * LOG2_E;
    // Rounding the running sums, and not each term, keeps every running product near 1.
    let running = logs.scan(Scan::Sum, 1).round();
    let exponents = running - running.pad_axis(1, 1, 0, 0.0).narrow(1, 0, factors.dim(1));
    // Twice the largest exponent is still beyond every float, and each half of it is finite.
    let widest = 2 * if factors.dtype() == DType::F64 { f64::MAX_EXP - 1 } else { f32::MAX_EXP - 1 };
    let total = exponents.sum(&[1]).minimum(widest).maximum(-widest);
    times_two_to(times_two_to(factors, -exponents).reduce(Reduce::Prod, &[1]), total)
}

/// `x 2^exponent`, in two halves, since the power alone may be out of range.
fn times_two_to<'g>(x: Expr<'g>, exponent: Expr<'g>) -> Expr<'g> {
    let half = (exponent * 0.5).floor();
    let two = exponent.full_like(2.0);
    x * two.pow(half) * two.pow(exponent - half)
}

impl Composite for Det {
    fn infer(&self, args: Args) -> Result<Vec<Type>> {
        let x = args.float("x")?;
        let (batch, [rows, columns]) =
            x.shape().dims().split_last_chunk().ok_or_else(|| error!("x must hold matrices, but it is {}", x.ty()))?;
        args.builder().require(Guard::Equal(*rows, *columns), || format!("{} is not square", x.ty()))?;
        Ok(vec![Type::new(x.dtype(), batch)])
    }

    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let result = self.infer(args)?[0];
        let order = x.dim(x.rank() - 1).require_known("the order of a matrix")?;
        ensure!(order <= MAX_ORDER, "a matrix of order {order} is over the limit of {MAX_ORDER}");
        let matrices = x.widened().reshape([result.shape.numel(), order.into(), order.into()]);
        let det = match order {
            0 => args.builder().full(Type::new(matrices.dtype(), result.shape), 1.0),
            1 => matrices,
            2..=EXPANDED_ORDER => product_in_range(pivots(matrices, order)),
            _ => {
                let pivots = pivots(matrices, order);
                product_in_range(pivots) + unknown_derivatives(matrices, pivots.narrow(1, 0, order - EXPANDED_ORDER))
            }
        };
        Ok(values![det.reshape(result.shape).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::det(args[0].as_ref()?)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 2]", "f32[n, 3, 3]", "f64[5, 5]"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Det", "paddle:det"]
    }
}
