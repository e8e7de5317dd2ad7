//! The primitives that work along axes, one row at a time.

use std::cmp::Ordering;

use super::element::binary;
use super::movement::transpose;
use crate::ir::{Reduce, Scan};
use crate::shape::{Axes, inverse_permutation, other_axes};
use crate::tensor::{DType, Scalar, Tensor};

/// A tensor whose chosen axes were moved to the end.
struct Rows {
    moved: Tensor,
    order: Axes,
    count: usize,
    len: usize,
}

impl Rows {
    fn new(x: &Tensor, axes: &[usize]) -> Self {
        let others = other_axes(x.shape().len(), axes);
        let [count, len] = [&others[..], axes].map(|axes| axes.iter().map(|&axis| x.shape()[axis]).product());
        let order: Axes = others.iter().chain(axes).copied().collect();
        Self { moved: transpose(x, &order), order, count, len }
    }

    fn row(&self, row: usize) -> Vec<Scalar> {
        (0..self.len).map(|index| self.moved.get(row * self.len + index)).collect()
    }
}

/// One element for each row.
pub fn reduce_rows(x: &Tensor, axes: &[usize], dtype: DType, f: impl Fn(&[Scalar]) -> Scalar) -> Tensor {
    let rows = Rows::new(x, axes);
    let shape = &rows.moved.shape()[..x.shape().len() - axes.len()];
    Tensor::from_scalars(dtype, shape, (0..rows.count).map(|row| f(&rows.row(row))))
}

/// A new row for each row of the operands.
pub fn map(args: &[Tensor], axis: usize, dtype: DType, f: impl Fn(&[Vec<Scalar>]) -> Vec<Scalar>) -> Tensor {
    let operands: Vec<_> = args.iter().map(|arg| Rows::new(arg, &[axis])).collect();
    let Rows { moved, order, count, .. } = &operands[0];
    let elements = (0..*count).flat_map(|row| f(&operands.iter().map(|rows| rows.row(row)).collect::<Vec<_>>()));
    transpose(&Tensor::from_scalars(dtype, moved.shape(), elements), &inverse_permutation(order))
}

pub fn reduce(op: Reduce, row: &[Scalar], dtype: DType) -> Scalar {
    row.iter().fold(op.identity(dtype), |total, &element| binary(op.binary(), total, element))
}

pub fn mean(row: &[Scalar]) -> Scalar {
    Scalar::Float(reduce(Reduce::Sum, row, DType::F64).to_f64() / row.len() as f64)
}

/// The order of numbers, with every NaN after them.
fn order(a: Scalar, b: Scalar) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.to_f64().is_nan().cmp(&b.to_f64().is_nan()))
}

pub fn argmax(row: &[Scalar]) -> Scalar {
    let best = (1..row.len()).fold(0, |best, next| if order(row[next], row[best]).is_gt() { next } else { best });
    Scalar::Int(best as i128)
}

pub fn argsort(row: &[Scalar]) -> Vec<Scalar> {
    let mut positions: Vec<usize> = (0..row.len()).collect();
    positions.sort_by(|&a, &b| order(row[a], row[b]));
    positions.into_iter().map(|position| Scalar::Int(position as i128)).collect()
}

pub fn scan(op: Scan, rows: &[Vec<Scalar>]) -> Vec<Scalar> {
    let mut y = rows[rows.len() - 1].clone();
    for i in 1..y.len() {
        let before = y[i - 1];
        let next = y[i];
        y[i] = match op {
            Scan::Sum => binary(Reduce::Sum.binary(), before, next),
            Scan::Prod => binary(Reduce::Prod.binary(), before, next),
            Scan::Max => binary(Reduce::Max.binary(), before, next),
            Scan::LogSumExp => Scalar::Float(log_add_exp(before.to_f64(), next.to_f64())),
            Scan::Linear => Scalar::Float(rows[0][i].to_f64() * before.to_f64() + next.to_f64()),
        };
    }
    y
}

pub fn log_add_exp(a: f64, b: f64) -> f64 {
    // Equal infinities have no difference.
    let gap = if a == b { 0.0 } else { (a - b).abs() };
    a.max(b) + (-gap).exp().ln_1p()
}
