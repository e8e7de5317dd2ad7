//! `dot` and `conv`, summed in f64 or in wrapping integers.

use std::num::Wrapping;

use itertools::{iproduct, izip};
use ndarray::{ArrayView2, Dimension, LinalgScalar, indices};

use super::movement::transpose;
use crate::ir::{Conv, ConvRole, Dot};
use crate::tensor::{DType, Tensor};

pub fn dot(dot: &Dot, args: &[Tensor], shape: &[usize]) -> Tensor {
    let left = &args[0];
    let right = &args[1];
    let count = |x: &Tensor, axes: &[usize]| axes.iter().map(|&axis| x.shape()[axis]).product::<usize>();
    let rows = dot.free(0, left.shape().len());
    let columns = dot.free(1, right.shape().len());
    let sizes = [count(left, &dot.batch[0]), count(left, &rows), count(left, &dot.contract[0]), count(right, &columns)];
    let a = transpose(left, &[&dot.batch[0][..], &rows, &dot.contract[0]].concat());
    let b = transpose(right, &[&dot.batch[1][..], &dot.contract[1], &columns].concat());
    if a.dtype().is_float() {
        return Tensor::from_scalars(a.dtype(), shape, products::<f64>(&a.to_vec(), &b.to_vec(), sizes));
    }
    let [a, b] = [a, b].map(|x| x.to_vec::<i64>().into_iter().map(Wrapping).collect::<Vec<_>>());
    let dtype = if dot.wide { DType::I32 } else { left.dtype() };
    Tensor::from_scalars(dtype, shape, products(&a, &b, sizes).into_iter().map(|sum| sum.0))
}

fn products<T: LinalgScalar>(a: &[T], b: &[T], [batches, m, k, n]: [usize; 4]) -> Vec<T> {
    fn matrix<T>(elements: &[T], batch: usize, (rows, columns): (usize, usize)) -> ArrayView2<'_, T> {
        ArrayView2::from_shape((rows, columns), &elements[batch * rows * columns..]).expect("the batch holds a matrix")
    }
    (0..batches).flat_map(|batch| matrix(a, batch, (m, k)).dot(&matrix(b, batch, (k, n)))).collect()
}

pub fn conv(conv: &Conv, pads: &[i64], args: &[Tensor], shape: &[usize]) -> Tensor {
    // Positions in the triple (x, w, y): the two operands, then the result.
    let [first, second, result] = match conv.role {
        ConvRole::Output => [0, 1, 2],
        ConvRole::Input => [2, 1, 0],
        ConvRole::Filter => [0, 2, 1],
    };
    let mut shapes = [shape; 3];
    (shapes[first], shapes[second]) = (args[0].shape(), args[1].shape());
    let [x, w, y] = shapes;
    let [image, kernel, outputs] = shapes.map(|shape| shape[2..].iter().product::<usize>());
    let a = args[0].to_vec::<f64>();
    let b = args[1].to_vec::<f64>();
    let mut sums = vec![0.0; shape.iter().product()];
    for (k, tap) in indices(&w[2..]).into_iter().enumerate() {
        let pairs = reached(conv, pads, tap.slice(), &x[2..], &y[2..]);
        for (n, m, c) in iproduct!(0..x[0], 0..w[0], 0..w[1]) {
            let channel = m / (w[0] / conv.groups) * w[1] + c;
            for &(i, o) in &pairs {
                let at = [(n * x[1] + channel) * image + i, (m * w[1] + c) * kernel + k, (n * y[1] + m) * outputs + o];
                sums[at[result]] += a[at[first]] * b[at[second]];
            }
        }
    }
    match args[0].dtype() {
        // Sums of products of bytes are exact in f64, and wrap from an integer.
        dtype if dtype.is_byte() => Tensor::from_scalars(DType::I32, shape, sums.into_iter().map(|sum| sum as i64)),
        dtype => Tensor::from_scalars(dtype, shape, sums),
    }
}

/// The flat positions `(i, o)` of image and output that one tap of the kernel joins.
fn reached(conv: &Conv, pads: &[i64], tap: &[usize], image: &[usize], output: &[usize]) -> Vec<(usize, usize)> {
    let source = |position: &[usize]| {
        let mut axes = izip!(position, tap, &conv.strides, &conv.dilations, pads, image);
        axes.try_fold(0, |flat, (&o, &k, &stride, &dilation, &pad, &size)| {
            let i = o as i128 * stride as i128 + k as i128 * dilation as i128 - i128::from(pad);
            (0..size as i128).contains(&i).then(|| flat * size + i as usize)
        })
    };
    indices(output).into_iter().enumerate().filter_map(|(o, position)| Some((source(position.slice())?, o))).collect()
}
