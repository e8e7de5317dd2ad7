//! The normalisations over axes that an attribute names.

use super::{Standardized, affine, fused_affine, moments, to_variance, typed_like, weight};
use crate::decomp::{Fused, by_name, sorted_axes};
use crate::error::Result;
use crate::fused::norm as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values};
use crate::shape::{Axes, resolve_axis};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `y, mean, inv_std`: `y = (x - mean) inv_std scale + bias`, with `inv_std = rsqrt(variance + epsilon)` over the
    /// axes from `axis` on. The weights broadcast onto `x`. The statistics keep those axes, with size 1.
    pub struct LayerNorm: "layer_norm"("x", "scale?", "bias?") { axis: i64 = -1, epsilon: f64 = 1e-5 }

    /// `x rsqrt(mean(x²) + epsilon) scale`, over the axes from `axis` on. The scale broadcasts onto `x`.
    pub struct RmsNorm: "rms_norm"("x", "scale?") { axis: i64 = -1, epsilon: f64 = 1e-5 }

    /// `(x - mean) / (sqrt(variance) + epsilon)` over `axes`.
    pub struct MeanVarianceNorm: "mean_variance_norm"("x") { axes: Vec<i64> = vec![0, 2, 3], epsilon: f64 = 1e-9 }
}

/// The axes from `axis` on. ONNX allows the rank itself, for none.
fn trailing(axis: i64, rank: usize) -> Result<Axes> {
    Ok((if axis == rank as i64 { rank } else { resolve_axis(axis, rank)? }..rank).collect())
}

/// x widened, the axes to reduce, and the named weights in the shape of x.
fn operands<'g, const N: usize>(
    args: Args<'_, 'g>,
    axis: i64,
    names: [&str; N],
) -> Result<(Expr<'g>, Axes, [Option<Expr<'g>>; N])> {
    let x = args.float("x")?.widened();
    let mut weights = [None; N];
    for (slot, name) in weights.iter_mut().zip(names) {
        *slot = weight(args, name)?;
    }
    let weights = weights.map(|weight| Some(weight?.broadcast_to(x.shape())));
    Ok((x, trailing(axis, x.rank())?, weights))
}

/// The gradient of a weight, from its term at each element.
fn summed<'g>(args: Args<'_, 'g>, name: &str, terms: Option<Expr<'g>>) -> Option<Expr<'g>> {
    Some(terms?.sum_to(args.optional(name)?.shape()))
}

impl Composite for LayerNorm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, axes, [scale, bias]) = operands(args, self.axis, ["scale", "bias"])?;
        let (mean, variance) = moments(x, &axes);
        let inv_std = (variance + self.epsilon).rsqrt();
        let y = affine(Standardized::new(x, &axes, mean, inv_std).normal, scale, bias);
        Ok(values![y.cast_like(args.get("x")), mean.unsqueeze(&axes), inv_std.unsqueeze(&axes)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let axes = trailing(self.axis, x.shape().len());
        Some(axes.map(|axes| kernel::layer_norm(x, fused_affine(self, args), &axes, self.epsilon)))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[3, 8], f32[8], f32[8]",
            "f32[n, l, 6], f32[6], f32[6]",
            "f16[n, 3, 4], f16[3, 1]; axis=1",
            "f64[5]; epsilon=0.1",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:LayerNormalization", "paddle:layer_norm"]
    }
}

impl Gradient for LayerNorm {
    fn pull_back<'g>(&self, Pullback { args, results, cotangents }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let (x, axes, [scale]) = operands(args, self.axis, ["scale"]).expect("the call was checked");
        let standard = Standardized::saved(x, &axes, results[1], results[2]);
        let g = cotangents[0].map(Expr::widened);
        let dx = g.map(|g| {
            let h = affine(g, scale, None);
            standard.gradient(h, [h, h * standard.normal].map(|terms| terms.mean(&axes)), standard.inv_std)
        });
        let dx = standard.through_moments(dx, cotangents[1], to_variance(cotangents[2], results[2]));
        typed_like(args, &[Some(dx), summed(args, "scale", g.map(|g| g * standard.normal)), summed(args, "bias", g)])
    }
}

impl RmsNorm {
    /// The inverse of the root mean square, in the shape of `x`.
    fn factor<'g>(&self, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        (x.square().mean(axes) + self.epsilon).rsqrt().spread(x.shape(), axes)
    }
}

impl Composite for RmsNorm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, axes, [scale]) = operands(args, self.axis, ["scale"])?;
        Ok(values![affine(x * self.factor(x, &axes), scale, None).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let x = arg("x")?;
        let axes = trailing(self.axis, x.shape().len());
        Some(axes.map(|axes| vec![kernel::rms_norm(x, arg("scale"), &axes, self.epsilon)]))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &["f32[3, 8], f32[8]", "f16[n, 3, 4], f16[3, 4]; axis=1", "f64[n, 5]; epsilon=0.1"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:RMSNormalization", "paddle:fused_rms_norm_quant"]
    }
}

impl Gradient for RmsNorm {
    fn pull_back<'g>(&self, Pullback { args, cotangents, .. }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let (x, axes, [scale]) = operands(args, self.axis, ["scale"]).expect("the call was checked");
        let g = cotangents[0].map(Expr::widened);
        let factor = self.factor(x, &axes);
        let normal = x * factor;
        let h = g.map(|g| affine(g, scale, None));
        let dx = h.map(|h| factor * (h - normal * (h * normal).mean(&axes).spread(x.shape(), &axes)));
        typed_like(args, &[dx, summed(args, "scale", g.map(|g| g * normal))])
    }
}

impl Composite for MeanVarianceNorm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?.widened();
        let axes = sorted_axes(&self.axes, x.rank())?;
        let (mean, variance) = moments(x, &axes);
        let [mean, divisor] =
            [mean, super::lp::power(variance, 0.5) + self.epsilon].map(|row| row.spread(x.shape(), &axes));
        Ok(values![((x - mean) / divisor).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(
            sorted_axes(&self.axes, x.shape().len())
                .map(|axes| vec![kernel::mean_variance_norm(x, &axes, self.epsilon)]),
        )
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3, 2, 2]", "f16[n, 6]; axes=[1], epsilon=0.1"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:MeanVarianceNormalization"]
    }
}
