//! Batch normalisation: one mean and one variance for each channel, stored or taken from the batch.

use super::{Standardized, affine, fused_affine, moments, per_channel, scale_and_bias, typed_like};
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::norm as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values};
use crate::shape::{Axes, other_axes};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `(x - mean) rsqrt(variance + epsilon) scale + bias` for each channel: axis 1, or the last. With `training`, it
    /// uses the batch's statistics, and also returns `momentum stored + (1 - momentum) batch` of the two.
    pub struct BatchNorm: "batch_norm"("x", "scale?", "bias?", "mean", "variance") {
        epsilon: f64 = 1e-5,
        momentum: f64 = 0.9,
        training: bool = false,
        channels_last: bool = false,
    }
}

impl BatchNorm {
    fn channel_axis(&self, rank: usize) -> usize {
        if self.channels_last { rank.max(2) - 1 } else { 1 }
    }

    /// x widened, with a vector taken as one channel; its channel axis; and its other axes.
    fn channels<'g>(&self, x: Expr<'g>) -> (Expr<'g>, usize, Axes) {
        let x = if x.rank() == 1 { x.unsqueeze(&[1]) } else { x };
        let axis = self.channel_axis(x.rank());
        (x.widened(), axis, other_axes(x.rank(), &[axis]))
    }

    fn standardize<'g>(&self, x: Expr<'g>, axes: &[usize]) -> Standardized<'g> {
        let (mean, variance) = moments(x, axes);
        Standardized::new(x, axes, mean, (variance + self.epsilon).rsqrt())
    }
}

impl Composite for BatchNorm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        ensure!(args.float("x")?.rank() >= 1, "x must have a batch axis, but it is {}", args.get("x").ty());
        let (x, axis, others) = self.channels(args.get("x"));
        let [scale, bias] = scale_and_bias(args, x.dim(axis))?;
        let stored = |name| per_channel(args, name, x.dim(axis)).map(|vector| vector.expect("it is required"));
        let mean = stored("mean")?;
        let variance = stored("variance")?;

        let spread = |weight: Option<Expr<'g>>| Some(weight?.spread(x.shape(), &others));
        let result = |y: Expr<'g>| y.reshape(args.get("x").shape()).cast_like(args.get("x"));
        if !self.training {
            let factor = affine((variance + self.epsilon).rsqrt(), scale, None);
            return Ok(values![result(affine(Standardized::new(x, &others, mean, factor).normal, None, spread(bias)))]);
        }
        let y = affine(self.standardize(x, &others).normal, spread(scale), spread(bias));
        let running = |stored: Expr<'g>, batch: Expr<'g>| stored * self.momentum + batch * (1.0 - self.momentum);
        let batch = moments(x, &others);
        Ok(values![
            result(y),
            running(mean, batch.0).cast_like(args.get("mean")),
            running(variance, batch.1).cast_like(args.get("variance"))
        ])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let given = arg("x")?;
        let stored = [arg("mean")?, arg("variance")?];
        let x = if let &[length] = given.shape() { given.reshape(&[length, 1]) } else { given.clone() };
        let affine = fused_affine(self, args);
        let channel = self.channel_axis(x.shape().len());
        let mut results = match self.training {
            true => kernel::batch_norm_training(&x, affine, stored, channel, self.epsilon, self.momentum),
            false => vec![kernel::batch_norm(&x, affine, stored, channel, self.epsilon)],
        };
        results[0] = results[0].reshape(given.shape());
        Some(Ok(results))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        self.training.then_some(self)
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 3, 2, 2], f32[3], f32[3], f32[3], f32[3] in 1..2",
            "f32[n, 3, 4], f32[3], f32[3], f32[3], f32[3] in 1..2; training=true",
            "f16[n, 4, 2], _, _, f32[2], f32[2] in 1..2; training=true, channels_last=true",
            "f64[n], f64[1], _, f64[1], f64[1] in 1..2",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:BatchNormalization", "paddle:batch_norm"]
    }
}

impl Gradient for BatchNorm {
    fn pull_back<'g>(&self, Pullback { args, cotangents, .. }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let (x, axis, others) = self.channels(args.get("x"));
        let [scale, _] = scale_and_bias(args, x.dim(axis)).expect("the call was checked");
        let standard = self.standardize(x, &others);
        let gradients = cotangents[0].map(|g| standard.row_gradients(g.widened().reshape(x.shape()), scale));
        let [dx, dscale, dbias] = [0, 1, 2].map(|position| gradients.map(|gradients| gradients[position]));
        let part = |result: usize, share: f64| cotangents[result].map(|g| g.widened() * share);
        let dx = standard.through_moments(dx, part(1, 1.0 - self.momentum), part(2, 1.0 - self.momentum));
        typed_like(args, &[Some(dx), dscale, dbias, part(1, self.momentum), part(2, self.momentum)])
    }
}
