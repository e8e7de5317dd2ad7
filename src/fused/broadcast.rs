//! NumPy's broadcasting, for kernels whose operands differ in shape.

use ndarray::ArrayD;

use crate::tensor::{Scalar, Tensor};

/// The shape that all of these broadcast to. The composite has checked that there is one.
pub fn common_shape(shapes: &[&[usize]]) -> Vec<usize> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let size = |from_end: usize| {
        let mut sizes = shapes.iter().filter_map(|shape| shape.iter().rev().nth(from_end).copied());
        sizes.find(|&size| size != 1).unwrap_or(1)
    };
    (0..rank).rev().map(size).collect()
}

pub fn stretched<T: Clone>(x: &ArrayD<T>, shape: &[usize]) -> ArrayD<T> {
    x.broadcast(shape).expect("the composite checked the shapes").to_owned()
}

/// Applies a function to the elements at each position. The result has the dtype of the first operand.
pub fn zip<const N: usize>(operands: [&Tensor; N], f: impl Fn([Scalar; N]) -> Scalar) -> Tensor {
    let shape = common_shape(&operands.map(Tensor::shape));
    let arrays = operands.map(|x| {
        let exact = ArrayD::from_shape_vec(x.shape(), x.scalars().collect()).expect("the elements fill the shape");
        stretched(&exact, &shape)
    });
    let results = ndarray::indices(&shape[..]).into_iter().map(|at| f(arrays.each_ref().map(|x| x[&at])));
    Tensor::from_scalars(operands[0].dtype(), &shape, results)
}
