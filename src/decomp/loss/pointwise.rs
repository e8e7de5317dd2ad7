//! The losses that compare each element with a label of the same shape.

use super::Reduction;
use crate::decomp::activation::{LogSigmoid, Softplus};
use crate::decomp::{Fused, by_name};
use crate::error::Result;
use crate::fused::loss::{self as kernel, Losses};
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values, select};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `-label log(p) - (1 - label) log(1 - p)`, with each logarithm at least -100.
    pub struct BceLoss: "bce_loss"("p", "label") {}

    /// `-label log(p + epsilon) - (1 - label) log(1 - p + epsilon)`.
    pub struct LogLoss: "log_loss"("p", "label") { epsilon: f64 = 1e-4 }

    /// With `r = label - x`: `r² / 2` up to `|r| = delta`, then `delta (|r| - delta / 2)`.
    pub struct HuberLoss: "huber_loss"("x", "label") { delta: f64 = 1.0 }

    /// `label (log(label) - x)`, or 0 where the label is not positive. With `log_target`, `exp(label) (label - x)`.
    pub struct KlDivLoss: "kl_div_loss"("x", "label") { reduction: Reduction = Reduction::Mean, log_target: bool = false }

    /// `(1 - label) x - weight log_sigmoid(x)`, or 0 where the label is `ignore_index`. The weight is 1 if absent.
    /// `normalize` divides by the number of labels that count.
    pub struct SigmoidCrossEntropy: "sigmoid_cross_entropy"("x", "label", "weight?") {
        ignore_index: i64 = -100,
        normalize: bool = false,
    }
}

/// The prediction and the label, widened and of one shape.
fn pair<'g>(args: Args<'_, 'g>) -> Result<(Expr<'g>, Expr<'g>)> {
    let x = args.float(0)?.widened();
    Ok((x, args.float("label")?.assume_shape(x.shape()).cast_like(x)))
}

fn fused_pairs(args: &[Option<Tensor>], reduction: Reduction, term: impl Fn(f64, f64) -> f64) -> Fused {
    Some(Ok(vec![reduction.fused(Losses::pairwise(args[0].as_ref()?, args[1].as_ref()?, term))]))
}

const PROBABILITIES: &[&str] = &["f32[2, 3] in 0.1..0.9, f32[2, 3] in 0..1", "f16[n] in 0.1..0.9, f16[n] in 0..1"];

/// PyTorch's floors, of a logarithm and of the `p (1 - p)` that its gradient divides by.
const LEAST_LOG: f64 = -100.0;
const LEAST_VARIANCE: f64 = 1e-12;

/// `log(p)` and `log(1 - p)`, each at least [`LEAST_LOG`].
fn floored_logs(p: Expr) -> [Expr; 2] {
    let never = p.eq(0.0);
    let always = p.eq(1.0);
    [
        select(never, LEAST_LOG, select(never, 1.0, p).log().maximum(LEAST_LOG)),
        select(always, LEAST_LOG, select(always, 0.0, -p).log1p()),
    ]
}

impl Composite for BceLoss {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (p, label) = pair(args)?;
        let [yes, no] = floored_logs(p);
        Ok(values![((label - 1.0) * no - label * yes).cast_like(args.get("p"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        fused_pairs(args, Reduction::None, kernel::binary_cross_entropy)
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        PROBABILITIES
    }

    fn sources(&self) -> &[&str] {
        &["paddle:bce_loss"]
    }
}

impl Gradient for BceLoss {
    /// At 0 and 1 the floor has no slope. As in PyTorch, a large finite one still pulls a wrong answer back.
    fn pull_back<'g>(&self, Pullback { args, cotangents, .. }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let (p, label) = pair(args).expect("the call was checked");
        let [yes, no] = floored_logs(p);
        let slopes = [(p - label) / (p * (1.0 - p)).maximum(LEAST_VARIANCE), no - yes];
        let gradient = |(slope, arg): (Expr<'g>, &Option<Expr<'g>>)| {
            Some((cotangents[0]?.widened() * slope).reshape((*arg)?.shape()).cast_like((*arg)?))
        };
        slopes.into_iter().zip(args.all()).map(gradient).collect()
    }
}

impl Composite for LogLoss {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (p, label) = pair(args)?;
        let [yes, no] = [p, 1.0 - p].map(|p| (p + self.epsilon).log());
        Ok(values![((label - 1.0) * no - label * yes).cast_like(args.get("p"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        fused_pairs(args, Reduction::None, |p, label| kernel::log_loss(p, label, self.epsilon))
    }

    fn samples(&self) -> &[&str] {
        PROBABILITIES
    }

    fn sources(&self) -> &[&str] {
        &["paddle:log_loss"]
    }
}

impl Composite for HuberLoss {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, label) = pair(args)?;
        let residual = label - x;
        let near = residual.abs().le(self.delta);
        let loss =
            select(near, select(near, residual, 0.0).square() * 0.5, (residual.abs() - self.delta / 2.0) * self.delta);
        Ok(values![loss.cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        fused_pairs(args, Reduction::None, |x, label| kernel::huber(x, label, self.delta))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[2, 3]", "f16[n], f16[n]; delta=0.5"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:huber_loss"]
    }
}

impl Composite for KlDivLoss {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, label) = pair(args)?;
        let absent = label.le(0.0);
        let losses = match self.log_target {
            true => label.exp() * (label - x),
            false => label * select(absent, 0.0, select(absent, 1.0, label).log() - x),
        };
        Ok(values![self.reduction.apply(losses).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        fused_pairs(args, self.reduction, |x, label| kernel::kl_divergence(x, label, self.log_target))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 3], f32[2, 3]",
            "f16[n], f16[n]; reduction=each, log_target=true",
            "f64[n], f64[n] in 1..2; reduction=sum",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:kldiv_loss"]
    }
}

impl Composite for SigmoidCrossEntropy {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, label) = pair(args)?;
        let weight = args.optional("weight").map(|_| args.float("weight")).transpose()?;
        // Each class has a term of its own, so that a confident right answer keeps its tiny loss.
        let positive = weight.map_or(label, |weight| weight.assume_shape(x.shape()).cast_like(x) - 1.0 + label);
        let ignored = label.eq(self.ignore_index);
        let mut losses = select(ignored, 0.0, (1.0 - label) * x.call(Softplus {}) - positive * x.call(LogSigmoid {}));
        if self.normalize {
            losses = losses / Reduction::Sum.apply((!ignored).cast_like(x)).maximum(1.0);
        }
        Ok(values![losses.cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let Self { ignore_index, normalize } = *self;
        Some(Ok(vec![kernel::sigmoid_cross_entropy(arg("x")?, arg("label")?, arg("weight"), ignore_index, normalize)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in -9..9, f32[2, 3] in 0..1", "f16[n], f16[n] in 0..1, f16[n] in 1..3; normalize=true"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:sigmoid_cross_entropy_with_logits"]
    }
}
