//! The inverse of a max pool.

use super::window::{per_axis, spatial};
use crate::decomp::{Fused, by_name};
use crate::error::Result;
use crate::fused::indexing as kernel;
use crate::ir::{Args, Composite, Type, Values};
use crate::shape::Shape;
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// Zeros, with each element of `x[N, C, ..]` at its flat index. Without `shape`, the result is the least that a max
    /// pool with these attributes turns into `x`.
    pub struct MaxUnpool: "max_unpool"("x", "indices") {
        kernel: Vec<i64> = Vec::new(),
        strides: Vec<i64> = Vec::new(),
        pads: Vec<i64> = Vec::new(),
        shape: Option<Shape> = None,
    }
}

impl Composite for MaxUnpool {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let sizes = spatial(x.shape())?;
        let count = sizes.len();
        let kernel = per_axis("kernel", &self.kernel, count, 1)?;
        let strides = per_axis("strides", &self.strides, count, 1)?;
        let pads = per_axis("pads", &self.pads, 2 * count, 0)?;
        let least = |axis: usize| (sizes[axis] - 1) * strides[axis] + (kernel[axis] - pads[axis] - pads[count + axis]);
        let shape =
            self.shape.unwrap_or_else(|| x.shape().splice(2..x.rank(), &(0..count).map(least).collect::<Shape>()));
        let zeros = args.builder().full(Type::new(x.dtype(), [shape.numel()]), 0);
        Ok(values![zeros.scatter(args.get("indices"), x, 0, 0, None).reshape(shape)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let shape = match self.shape {
            Some(shape) => shape.known()?.to_vec(),
            None => kernel::unpooled_shape(arg("x")?.shape(), &self.kernel, &self.strides, &self.pads),
        };
        Some(kernel::unpool(arg("x")?, arg("indices")?, &shape).map(|y| vec![y]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 1, 2, 2], i64[1, 1, 2, 2] in 0..15; kernel=[2, 3], strides=[3, 2], pads=[0, 1, 0, 1]",
            "f32[n, 2, 2], i64[n, 2, 2] in 0..10; kernel=[2], strides=[2], shape=[n, 2, 5]",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:MaxUnpool"]
    }
}
