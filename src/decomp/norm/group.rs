//! Group normalisation: one mean and one variance for each group of adjacent channels of each sample.

use super::{Standardized, affine, fused_affine, moments, scale_and_bias, typed_like};
use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::norm as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values};
use crate::shape::{Dim, Guard};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `y, mean, variance`: as `instance_norm`, over `groups` runs of adjacent channels. The channels are axis 1, or
    /// the last. The weights are `[C]`, and the statistics `[N, groups]`.
    pub struct GroupNorm: "group_norm"("x", "scale?", "bias?") {
        groups: i64 = 1,
        epsilon: f64 = 1e-5,
        channels_last: bool = false,
    }
}

/// The operands with the channels split into G groups of K, and the M positions on one axis.
struct Grouped<'g> {
    /// `[N, G, K, M]`, or `[N, M, G, K]` with the channels last.
    x: Expr<'g>,
    /// `[G, K]` each.
    weights: [Option<Expr<'g>>; 2],
    /// The axes of G and K.
    channels: [usize; 2],
    /// The axis of M.
    positions: usize,
    /// The axes of K and M, in order.
    reduced: [usize; 2],
}

impl GroupNorm {
    fn channel_axis(&self, rank: usize) -> usize {
        if self.channels_last { rank - 1 } else { 1 }
    }

    fn grouped<'g>(&self, args: Args<'_, 'g>) -> Result<Grouped<'g>> {
        let x = args.float("x")?;
        let groups = Dim::from(self.groups);
        ensure!(x.rank() >= 2, "x must have a batch and a channel axis, but it is {}", x.ty());
        ensure!(self.groups >= 1, "groups must be 1 or more, but it is {groups}");
        let axis = self.channel_axis(x.rank());
        let cause = || format!("the {} channels of {} do not divide into {groups} groups", x.dim(axis), x.ty());
        args.builder().require(Guard::Equal(x.dim(axis) % groups, Dim::ZERO), cause)?;

        let n = x.dim(0);
        let k = x.dim(axis) / groups;
        let m = x.shape().without(&[0, axis]).numel();
        let weights = scale_and_bias(args, x.dim(axis))?.map(|weight| Some(weight?.reshape([groups, k])));
        let (shape, channels, positions, reduced) = match self.channels_last {
            true => ([n, m, groups, k], [2, 3], 1, [1, 3]),
            false => ([n, groups, k, m], [1, 2], 3, [2, 3]),
        };
        let x = x.widened().reshape(shape);
        Ok(Grouped { x, weights, channels, positions, reduced })
    }
}

impl Composite for GroupNorm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let Grouped { x, weights, channels, reduced, .. } = self.grouped(args)?;
        let [scale, bias] = weights.map(|weight| Some(weight?.broadcast_in(x.shape(), &channels)));
        let (mean, variance) = moments(x, &reduced);
        let normal = Standardized::new(x, &reduced, mean, (variance + self.epsilon).rsqrt()).normal;
        Ok(values![affine(normal, scale, bias).reshape(args.get("x").shape()).cast_like(args.get("x")), mean, variance])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let channel = self.channel_axis(x.shape().len());
        Some(Ok(kernel::group_norm(x, fused_affine(self, args), channel, self.groups as usize, self.epsilon)))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 6, 2, 3], f32[6], f32[6]; groups=3",
            "f32[n, 6, h, w], f32[6], f32[6]; groups=2",
            "f16[n, l, 8], f16[8]; groups=2, channels_last=true",
            "f64[3, 4], _, f64[4]; epsilon=0.1",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:GroupNormalization", "paddle:group_norm"]
    }
}

impl Gradient for GroupNorm {
    fn pull_back<'g>(&self, Pullback { args, results, cotangents }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let Grouped { x, weights: [scale, _], channels, positions, reduced } =
            self.grouped(args).expect("the call was checked");
        let standard = Standardized::new(x, &reduced, results[1], (results[2] + self.epsilon).rsqrt());
        let gradients = cotangents[0].map(|g| {
            let g = g.widened().reshape(x.shape());
            // These two sums, `[N, G, K]`, give the weights' gradients and the group's two means alike.
            let sums = [g, g * standard.normal].map(|terms| terms.sum(&[positions]));
            let means = sums.map(|sum| affine(sum, scale, None).sum(&[2]) / standard.count());
            let h = affine(g, scale.map(|scale| scale.broadcast_in(x.shape(), &channels)), None);
            [standard.gradient(h, means, standard.inv_std), sums[1].sum(&[0]), sums[0].sum(&[0])]
        });
        let [dx, dscale, dbias] = [0, 1, 2].map(|position| gradients.map(|gradients| gradients[position]));
        typed_like(args, &[Some(standard.through_moments(dx, cotangents[1], cotangents[2])), dscale, dbias])
    }
}
