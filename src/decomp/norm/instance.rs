//! Instance normalisation: one mean and one variance for each channel of each sample.

use super::{Standardized, affine, fused_affine, moments, scale_and_bias, to_variance, typed_like};
use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::norm as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values};
use crate::shape::{Axes, Shape};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `y, mean, inv_std`: `y = (x - mean) inv_std scale + bias`, with `inv_std = rsqrt(variance + epsilon)` over each
    /// channel of each sample. `x` is `[N, C, ..]` of rank 2 to 5, the weights are `[C]`, and the statistics `[N * C]`.
    pub struct InstanceNorm: "instance_norm"("x", "scale?", "bias?") { epsilon: f64 = 1e-5 }
}

/// `x` and the axes to reduce. Known sizes make plain rows, `[N * C, M]`; unknown ones are left as they are.
fn rows(x: Expr) -> (Expr, Axes) {
    match x.shape().is_static() {
        true => (x.widened().flatten_around(2), (1..2).collect()),
        false => (x.widened(), (2..x.rank()).collect()),
    }
}

impl Composite for InstanceNorm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        ensure!((2..=5).contains(&x.rank()), "x must be [N, C, ..] of rank 2 to 5, but it is {}", x.ty());
        let [scale, bias] = scale_and_bias(args, x.dim(1))?.map(|weight| Some(weight?.broadcast_in(x.shape(), &[1])));
        let (rows, axes) = rows(x);
        let (mean, variance) = moments(rows, &axes);
        let inv_std = (variance + self.epsilon).rsqrt();
        let normal = Standardized::new(rows, &axes, mean, inv_std).normal.reshape(x.shape());
        Ok(values![affine(normal, scale, bias).cast_like(x), mean.flatten(), inv_std.flatten()])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(kernel::instance_norm(args[0].as_ref()?, fused_affine(self, args), self.epsilon)))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 3, 4, 5], f32[3], f32[3]",
            "f32[n, 3, h, w], f32[3], f32[3]",
            "f16[n, 3, l], f32[3]",
            "f64[2, 2, 2, 1, 3], _, f64[2]; epsilon=0.1",
            "f64[2, 3], f64[3], f64[3]",
            "f64[n, c]",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:InstanceNormalization", "paddle:instance_norm"]
    }
}

impl Gradient for InstanceNorm {
    fn pull_back<'g>(&self, Pullback { args, results, cotangents }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let x = args.get("x");
        let (rows, axes) = rows(x);
        let planes = Shape::from(&x.shape()[..2]);
        let standard = Standardized::saved(rows, &axes, results[1], results[2]);
        let [scale, _] = scale_and_bias(args, x.dim(1)).expect("the call was checked");
        let scale = scale.map(|scale| scale.broadcast_to(planes).reshape(standard.inv_std.shape()));
        let gradients = cotangents[0].map(|g| standard.row_gradients(g.widened().reshape(rows.shape()), scale));
        let dx = gradients.map(|[dx, ..]| dx);
        let dx = standard.through_moments(dx, cotangents[1], to_variance(cotangents[2], results[2]));
        let over_samples = |position: usize| gradients.map(|gradients| gradients[position].reshape(planes).sum(&[0]));
        typed_like(args, &[Some(dx), over_samples(1), over_samples(2)])
    }
}
