//! The normalisations, and the statistics that they share.
//!
//! The variance is the mean square of the centred values, never `E[x²] - E[x]²`. Half tensors are widened first, and
//! their statistics stay in f32.

mod batch;
mod group;
mod instance;
mod layer;
mod lp;
mod lrn;

pub use batch::BatchNorm;
pub use group::GroupNorm;
pub use instance::InstanceNorm;
pub use layer::{LayerNorm, MeanVarianceNorm, RmsNorm};
pub use lp::{LpNorm, LpNormalize, magnitude_to, power};
pub use lrn::Lrn;

use super::by_name;
use crate::error::{Result, ensure};
use crate::fused::norm::Affine;
use crate::ir::{Args, Declaration, Expr};
use crate::shape::{Axes, Dim, Guard};
use crate::tensor::Tensor;

/// The mean and the variance over some axes, which they drop.
fn moments<'g>(x: Expr<'g>, axes: &[usize]) -> (Expr<'g>, Expr<'g>) {
    let mean = x.mean(axes);
    (mean, (x - mean.spread(x.shape(), axes)).square().mean(axes))
}

/// `x̂ = (x - mean) inv_std`, and the parts of its gradient.
struct Standardized<'g> {
    normal: Expr<'g>,
    inv_std: Expr<'g>,
    axes: Axes,
}

impl<'g> Standardized<'g> {
    fn new(x: Expr<'g>, axes: &[usize], mean: Expr<'g>, inv_std: Expr<'g>) -> Self {
        let [shift, factor] = [mean, inv_std].map(|statistic| statistic.spread(x.shape(), axes));
        Self { normal: (x - shift) * factor, inv_std, axes: axes.into() }
    }

    /// With the statistics that a call returned, in any shape.
    fn saved(x: Expr<'g>, axes: &[usize], mean: Expr<'g>, inv_std: Expr<'g>) -> Self {
        let rows = x.shape().without(axes);
        Self::new(x, axes, mean.reshape(rows), inv_std.reshape(rows))
    }

    fn spread(&self, statistic: Expr<'g>) -> Expr<'g> {
        statistic.spread(self.normal.shape(), &self.axes)
    }

    fn count(&self) -> Dim {
        self.normal.shape().pick(&self.axes).numel()
    }

    /// The gradient of x for the cotangent `h` of x̂: `factor (h - mean(h) - x̂ mean(h x̂))`, given the two means.
    /// The factor is `inv_std`, times any scale that was left out of `h`.
    fn gradient(&self, h: Expr<'g>, [mean_h, mean_hx]: [Expr<'g>; 2], factor: Expr<'g>) -> Expr<'g> {
        self.spread(factor) * (h - self.spread(mean_h) - self.normal * self.spread(mean_hx))
    }

    /// Where each row has one scale: the gradient of x, and each row's share of the scale's and of the bias's.
    /// Two sums serve all three.
    fn row_gradients(&self, g: Expr<'g>, scale: Option<Expr<'g>>) -> [Expr<'g>; 3] {
        let [sum_g, sum_gx] = [g, g * self.normal].map(|terms| terms.sum(&self.axes));
        let factor = affine(self.inv_std, scale, None);
        [self.gradient(g, [sum_g, sum_gx].map(|sum| sum / self.count()), factor), sum_gx, sum_g]
    }

    /// Adds what reaches x through the mean and the variance, given their cotangents in any shape.
    fn through_moments(&self, dx: Option<Expr<'g>>, mean: Option<Expr<'g>>, variance: Option<Expr<'g>>) -> Expr<'g> {
        let share = |g: Expr<'g>| g.cast_like(self.normal).reshape(self.inv_std.shape()) / self.count();
        let mean = mean.map(|g| self.spread(share(g)));
        let variance = variance.map(|g| self.normal * self.spread(share(g) * 2.0 / self.inv_std));
        [dx, mean, variance].into_iter().flatten().reduce(|a, b| a + b).expect("some cotangent is not zero")
    }
}

/// The variance's cotangent for that of `inv_std = (variance + epsilon)^-½`.
fn to_variance<'g>(g: Option<Expr<'g>>, inv_std: Expr<'g>) -> Option<Expr<'g>> {
    g.map(|g| g * inv_std * inv_std.square() * -0.5)
}

fn affine<'g>(x: Expr<'g>, scale: Option<Expr<'g>>, bias: Option<Expr<'g>>) -> Expr<'g> {
    let scaled = scale.map_or(x, |scale| x * scale);
    bias.map_or(scaled, |bias| scaled + bias)
}

/// An optional float operand, in the dtype that x is computed in.
fn weight<'g>(args: Args<'_, 'g>, name: &str) -> Result<Option<Expr<'g>>> {
    let dtype = args.get("x").dtype().widened();
    args.optional(name).map(|_| Ok(args.float(name)?.cast(dtype))).transpose()
}

/// An optional operand with one element for each channel.
fn per_channel<'g>(args: Args<'_, 'g>, name: &str, channels: Dim) -> Result<Option<Expr<'g>>> {
    let Some(vector) = weight(args, name)? else { return Ok(None) };
    let x = args.get("x").ty();
    let given = args.get(name).ty();
    let cause =
        || format!("{name} must have one element for each of the {channels} channels of {x}, but it is {given}");
    ensure!(vector.rank() == 1, "{}", cause());
    args.builder().require(Guard::Equal(vector.dim(0), channels), cause)?;
    Ok(Some(vector.reshape([channels])))
}

fn scale_and_bias<'g>(args: Args<'_, 'g>, channels: Dim) -> Result<[Option<Expr<'g>>; 2]> {
    Ok([per_channel(args, "scale", channels)?, per_channel(args, "bias", channels)?])
}

fn fused_affine<'a>(op: &'a dyn Declaration, args: &'a [Option<Tensor>]) -> Affine<'a> {
    let arg = by_name(op, args);
    Affine { scale: arg("scale"), bias: arg("bias") }
}

/// Gives each gradient the type of its operand, and drops those of absent operands.
fn typed_like<'g>(args: Args<'_, 'g>, gradients: &[Option<Expr<'g>>]) -> Vec<Option<Expr<'g>>> {
    let typed = |(arg, gradient): (&Option<Expr<'g>>, &Option<Expr<'g>>)| {
        arg.zip(*gradient).map(|(arg, gradient)| gradient.reshape(arg.shape()).cast_like(arg))
    };
    args.all().iter().zip(gradients).map(typed).collect()
}
