//! The cross product of vectors along one axis. Integers are exact, and wrap.

use crate::tensor::{Scalar, Tensor};

pub fn cross(x: &Tensor, y: &Tensor, axis: usize) -> Tensor {
    let stride: usize = x.shape()[axis + 1..].iter().product();
    let values = (0..x.numel()).map(|index| {
        let component = index / stride % 3;
        let [next, last] = [1, 2].map(|step| index - component * stride + (component + step) % 3 * stride);
        match [x.get(next), y.get(last), x.get(last), y.get(next)] {
            [Scalar::Int(a), Scalar::Int(b), Scalar::Int(c), Scalar::Int(d)] => {
                Scalar::Int(a.wrapping_mul(b).wrapping_sub(c.wrapping_mul(d)))
            }
            [a, b, c, d] => Scalar::Float(a.to_f64() * b.to_f64() - c.to_f64() * d.to_f64()),
        }
    });
    Tensor::from_scalars(x.dtype(), x.shape(), values)
}
