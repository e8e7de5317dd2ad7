//! Matrix products, one sum for each element of the result, and the determinant.

use itertools::Itertools;
use ndarray::{Array3, ArrayD, Axis, Ix3, s};

use crate::error::{Result, ensure};
use crate::tensor::{Element, Scalar, Tensor};

/// Integers wrap, and floats are doubles.
pub fn plus(a: Scalar, b: Scalar) -> Scalar {
    if let (Scalar::Int(a), Scalar::Int(b)) = (a, b) {
        Scalar::Int(a.wrapping_add(b))
    } else {
        (a.to_f64() + b.to_f64()).into()
    }
}

/// Integers wrap, and floats are doubles.
pub fn times(a: Scalar, b: Scalar) -> Scalar {
    if let (Scalar::Int(a), Scalar::Int(b)) = (a, b) {
        Scalar::Int(a.wrapping_mul(b))
    } else {
        (a.to_f64() * b.to_f64()).into()
    }
}

/// `alpha a b + beta c`. With `transpose`, the sum runs along the other axis of that matrix.
/// As in BLAS, `c` is not read when `beta` is 0.
pub fn gemm(a: &Tensor, b: &Tensor, c: Option<&Tensor>, [alpha, beta]: [f64; 2], transpose: [bool; 2]) -> Tensor {
    let inner = a.shape().len().saturating_sub(1 + usize::from(transpose[0]));
    let shape = [&a.shape()[..inner], &a.shape()[inner + 1..], &[b.shape()[usize::from(!transpose[1])]]].concat();
    let sums = match a.dtype().is_float() {
        true => products(a, inner, b, transpose[1], |row: &[f64], column| {
            row.iter().zip(column).fold(0.0, |sum, (x, y)| sum + x * y).into()
        }),
        false => products(a, inner, b, transpose[1], |row: &[i64], column| {
            let sum = row.iter().zip(column).map(|(&x, &y)| times(x.into(), y.into())).fold(Scalar::Int(0), plus);
            sum.cast(a.dtype())
        }),
    };
    // Whole factors keep integers exact.
    let are_whole = !a.dtype().is_float() && alpha.fract() == 0.0 && beta.fract() == 0.0;
    let [alpha, beta] = [alpha, beta].map(|factor| if are_whole { Scalar::Int(factor as i128) } else { factor.into() });
    let mut y = ArrayD::from_shape_vec(shape, sums)
        .expect("there is a sum for each row and column")
        .mapv(|sum| times(alpha, sum));
    if let Some(c) = c.filter(|_| beta.to_f64() != 0.0) {
        let c = ArrayD::from_shape_vec(c.shape(), c.scalars().collect()).expect("the elements fill the shape");
        y.zip_mut_with(&c, |y, &c| *y = plus(*y, times(beta, c)));
    }
    Tensor::from_scalars(a.dtype(), y.shape(), y.iter().copied())
}

/// The inner product of each lane of `a` along one axis with each column of `b`, or with each row.
fn products<T: Element>(
    a: &Tensor,
    axis: usize,
    b: &Tensor,
    rows: bool,
    inner: impl Fn(&[T], &[T]) -> Scalar,
) -> Vec<Scalar> {
    let lanes = |x: &Tensor, axis: usize| {
        x.to_array::<T>().lanes(Axis(axis)).into_iter().map(|lane| lane.to_vec()).collect_vec()
    };
    let left = lanes(a, axis);
    let right = lanes(b, usize::from(rows));
    left.iter().cartesian_product(&right).map(|(row, column)| inner(row, column)).collect()
}

/// `y[m, s] = x[m] weights[groups[m, s]] + bias[groups[m, s]]`.
pub fn grouped_matmul(
    x: &Tensor,
    weights: &Tensor,
    groups: &Tensor,
    bias: Option<&Tensor>,
    transpose: bool,
) -> Result<Tensor> {
    let rows = x.to_array::<f64>();
    let matrices = weights.to_array::<f64>().into_dimensionality::<Ix3>().expect("the composite checks the rank");
    let matrices = if transpose { matrices.permuted_axes([0, 2, 1]) } else { matrices };
    let (count, _, columns) = matrices.dim();
    let mut y = Array3::zeros((x.shape()[0], groups.shape()[1], columns));
    let mut offsets = ArrayD::zeros(vec![x.shape()[0], count, columns]);
    bias.iter().for_each(|bias| offsets.assign(&bias.to_array::<f64>()));
    for ((m, choice, n), y) in y.indexed_iter_mut() {
        let group = i128::from(groups.get(m * groups.shape()[1] + choice));
        ensure!((0..count as i128).contains(&group), "group {group} is out of range for {count} groups");
        let column = matrices.slice(s![group as usize, .., n]);
        *y = column.indexed_iter().map(|(k, w)| rows[[m, k]] * w).sum::<f64>() + offsets[[m, group as usize, n]];
    }
    Ok(Tensor::from_array(x.dtype(), &y))
}

/// The determinant of each matrix in the last two axes, by Givens rotations, which leave it unchanged.
pub fn det(x: &Tensor) -> Tensor {
    let (batch, &[order, _]) = x.shape().split_last_chunk().expect("the composite checks the rank");
    let elements = x.to_vec::<f64>();
    let of_matrix = |at: usize| {
        let mut m = elements[at * order * order..][..order * order].to_vec();
        for [column, row] in (0..order).array_combinations() {
            let top = m[column * order + column];
            let below = m[row * order + column];
            if below == 0.0 {
                continue;
            }
            let cos = top / top.hypot(below);
            let sin = below / top.hypot(below);
            for k in column..order {
                let a = m[column * order + k];
                let b = m[row * order + k];
                m[column * order + k] = cos * a + sin * b;
                m[row * order + k] = cos * b - sin * a;
            }
        }
        let (fraction, exponent) = (0..order).fold((1.0, 0), |(fraction, exponent), k| {
            let (fraction, more) = libm::frexp(fraction * m[k * order + k]);
            (fraction, exponent + more)
        });
        libm::ldexp(fraction, exponent)
    };
    Tensor::from_scalars(x.dtype(), batch, (0..batch.iter().product()).map(of_matrix))
}
