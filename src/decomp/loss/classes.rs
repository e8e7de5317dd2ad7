//! The losses over classes. An ignored label is never used as an index; any other out of range fails the run.

use super::Reduction;
use crate::decomp::reduction::softmax::{Exponentials, LogSoftmax, Softmax, softmax_gradient};
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::loss::Predictions;
use crate::fused::softmax as softmax_kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values, select};
use crate::shape::resolve_axis;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `softmax, loss`: with `p = softmax(logits)` along `axis`, the loss is `-log p[label]`, or 0 for `ignore_index`.
    /// It has the logits' shape with 1 at `axis`, as the labels do. With `soft_label` they are weights in the logits'
    /// shape, and the loss is `-Σ label log p`. Without `use_softmax`, the first operand is `p` itself.
    pub struct CrossEntropyWithSoftmax: "cross_entropy_with_softmax"("logits", "label") {
        axis: i64 = -1,
        soft_label: bool = false,
        use_softmax: bool = true,
        ignore_index: Option<i64> = Some(-100),
    }

    /// `loss, log_prob`: `nll_loss` of `log_prob = log_softmax(scores)` along axis 1.
    pub struct CrossEntropy: "cross_entropy"("scores", "labels", "weights?") {
        reduction: Reduction = Reduction::Mean,
        ignore_index: Option<i64> = None,
    }

    /// `-weights[label] x[n, label, ..]` at each position, or 0 for `ignore_index`. The mean divides by the weights
    /// of the labels that count.
    pub struct NllLoss: "nll_loss"("x", "labels", "weights?") {
        reduction: Reduction = Reduction::Mean,
        ignore_index: Option<i64> = None,
    }
}

/// Class numbers, in the shape of the scores without their class axis.
struct ClassLabels<'g> {
    axis: usize,
    /// As i64, with 0 in place of an ignored one.
    classes: Expr<'g>,
    ignored: Option<Expr<'g>>,
}

impl<'g> ClassLabels<'g> {
    fn new(labels: Expr<'g>, scores: Expr<'g>, axis: usize, ignore_index: Option<i64>) -> Result<Self> {
        ensure!(labels.dtype().is_integer(), "the labels must be integers, but they are {}", labels.ty());
        let labels = labels.assume_shape(scores.shape().without(&[axis])).cast(DType::I64);
        let ignored = ignore_index.map(|index| labels.eq(index));
        let classes = ignored.map_or(labels, |ignored| select(ignored, 0, labels));
        Ok(Self { axis, classes, ignored })
    }

    /// Each position's score for its label.
    fn pick(&self, scores: Expr<'g>) -> Expr<'g> {
        let last = scores.rank() - 1;
        scores.move_axis(self.axis, last).gather(self.classes, last, last)
    }

    /// `value` at the ignored positions.
    fn mask(&self, x: Expr<'g>, value: f64) -> Expr<'g> {
        self.ignored.map_or(x, |ignored| select(ignored, value, x))
    }

    /// Weighs and reduces losses that are already 0 where they are ignored.
    fn reduce(&self, losses: Expr<'g>, args: Args<'_, 'g>, reduction: Reduction) -> Result<Expr<'g>> {
        let x = args.get(0);
        let weights = args.optional("weights").map(|_| args.float("weights")).transpose()?;
        let weights =
            weights.map(|all| all.assume_shape([x.dim(1)].into()).cast_like(losses).gather(self.classes, 0, 0));
        let weighted = weights.map_or(losses, |weights| losses * weights);
        let reduced = match reduction {
            Reduction::Mean if weights.or(self.ignored).is_some() => {
                let counted = self.mask(weights.unwrap_or_else(|| losses.full_like(1.0)), 0.0);
                Reduction::Sum.apply(weighted) / Reduction::Sum.apply(counted)
            }
            _ => reduction.apply(weighted),
        };
        Ok(reduced.cast_like(x))
    }
}

/// Scores `[N, C, ..]`, widened, and their labels.
fn scored<'g>(args: Args<'_, 'g>, ignore_index: Option<i64>) -> Result<(Expr<'g>, ClassLabels<'g>)> {
    let x = args.float(0)?;
    ensure!(x.rank() >= 2, "the scores must be [N, C, ..], but they are {}", x.ty());
    Ok((x.widened(), ClassLabels::new(args.get("labels"), x, 1, ignore_index)?))
}

impl CrossEntropyWithSoftmax {
    fn labels<'g>(&self, args: Args<'_, 'g>) -> Result<ClassLabels<'g>> {
        let x = args.get("logits");
        let axis = resolve_axis(self.axis, args.get("logits").rank())?;
        ClassLabels::new(
            args.get("label").assume_shape(x.shape().with(axis, 1)).squeeze(&[axis]),
            x,
            axis,
            self.ignore_index,
        )
    }

    fn hard_loss<'g>(&self, x: Expr<'g>, labels: &ClassLabels<'g>) -> Expr<'g> {
        if !self.use_softmax {
            return -labels.mask(labels.pick(x), 1.0).log();
        }
        let rows = Exponentials::of(x, &[labels.axis]);
        labels.mask(rows.total.log() - (labels.pick(x) - rows.shift), 0.0)
    }

    /// A class that has neither weight nor probability adds 0, not `0 * inf`.
    fn soft_loss<'g>(&self, x: Expr<'g>, labels: Expr<'g>, axis: usize) -> Expr<'g> {
        let logs = if self.use_softmax {
            let logs = x.call(LogSoftmax { axis: self.axis });
            select(labels.eq(0.0) & logs.eq(f64::NEG_INFINITY), 0.0, logs)
        } else {
            select(labels.eq(0.0) & x.eq(0.0), 1.0, x).log()
        };
        -(labels * logs).sum(&[axis])
    }
}

impl Composite for CrossEntropyWithSoftmax {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("logits")?.widened();
        let axis = resolve_axis(self.axis, x.rank())?;
        let loss = match self.soft_label {
            true => self.soft_loss(x, args.float("label")?.assume_shape(x.shape()).cast_like(x), axis),
            false => self.hard_loss(x, &self.labels(args)?),
        };
        let p = if self.use_softmax {
            x.call(Softmax { axis: self.axis }).cast_like(args.get("logits"))
        } else {
            args.get("logits")
        };
        Ok(values![p, loss.unsqueeze(&[axis]).cast_like(p)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let x = arg("logits")?;
        let labels = arg("label")?;
        let axis = resolve_axis(self.axis, x.shape().len()).ok()?;
        let (scores, p) = match self.use_softmax {
            true => (Predictions::Logits, softmax_kernel::softmax(x, &[axis])),
            false => (Predictions::Probabilities, x.clone()),
        };
        Some(match self.soft_label {
            true => Ok(vec![p, scores.soft_loss(x, axis, labels)]),
            false => scores.hard_loss(x, axis, labels, None, self.ignore_index).map(|terms| vec![p, terms.each()]),
        })
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        (self.use_softmax && !self.soft_label).then_some(self)
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[4, 5], i64[4, 1] in 0..5",
            "f32[n, 3, l], i32[n, 1, l] in 0..3; axis=1, ignore_index=1",
            "f16[n, 4], u8[n, 1] in 0..4",
            "f64[n, 3] in 1..2, i64[n, 1] in 0..3; use_softmax=false, ignore_index=2",
            "f32[n, c], f32[n, c] in 0..1; soft_label=true",
            "f64[3, 2] in 1..2, f64[3, 2] in 0..1; axis=0, soft_label=true, use_softmax=false",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:cross_entropy_with_softmax"]
    }
}

impl Gradient for CrossEntropyWithSoftmax {
    /// `g (p - onehot)`.
    fn pull_back<'g>(&self, Pullback { args, cotangents, .. }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let x = args.get("logits").widened();
        let labels = self.labels(args).expect("the call was checked");
        let shape = x.shape();
        let axes = [labels.axis];
        let rows = Exponentials::of(x, &axes);
        let of_loss = cotangents[1].map(|g| {
            let g = labels.mask(g.widened().squeeze(&axes), 0.0);
            let chosen = args.builder().positions(shape, labels.axis).eq(labels.classes.spread(shape, &axes));
            rows.softmax_times(g) - select(chosen, g.spread(shape, &axes), 0.0)
        });
        let of_softmax = cotangents[0].map(|g| softmax_gradient(rows.softmax(), g.widened(), &axes));
        vec![of_loss.into_iter().chain(of_softmax).reduce(|a, b| a + b).map(|dx| dx.cast_like(args.get("logits")))]
    }
}

const SAMPLES: &[&str] = &[
    "f32[4, 5], i64[4] in 0..5",
    "f32[n, 3, 4], i64[n, 4] in 0..3, f32[3] in 1..2; ignore_index=7",
    "f16[n, 3], i32[n] in -1..3; reduction=sum, ignore_index=-1",
    "f64[n, 3], i64[n] in 0..3, f64[3]; reduction=each, ignore_index=1",
];

impl Composite for CrossEntropy {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, labels) = scored(args, self.ignore_index)?;
        let each = CrossEntropyWithSoftmax { axis: 1, ignore_index: self.ignore_index, ..Default::default() };
        let losses = args.builder().call(each, &[Some(x), Some(args.get("labels").unsqueeze(&[1]))])?[1].squeeze(&[1]);
        Ok(values![labels.reduce(losses, args, self.reduction)?, args.get("scores").call(LogSoftmax { axis: 1 })])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let x = arg("scores")?;
        let terms = Predictions::Logits.hard_loss(x, 1, arg("labels")?, arg("weights"), self.ignore_index);
        Some(terms.map(|terms| vec![self.reduction.fused(terms), softmax_kernel::log_softmax(x, &[1])]))
    }

    fn samples(&self) -> &[&str] {
        SAMPLES
    }

    fn sources(&self) -> &[&str] {
        &["onnx:SoftmaxCrossEntropyLoss"]
    }
}

impl Composite for NllLoss {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, labels) = scored(args, self.ignore_index)?;
        Ok(values![labels.reduce(labels.mask(-labels.pick(x), 0.0), args, self.reduction)?])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let terms =
            Predictions::LogProbabilities.hard_loss(arg("x")?, 1, arg("labels")?, arg("weights"), self.ignore_index);
        Some(terms.map(|terms| vec![self.reduction.fused(terms)]))
    }

    fn samples(&self) -> &[&str] {
        SAMPLES
    }

    fn sources(&self) -> &[&str] {
        &["onnx:NegativeLogLikelihoodLoss", "paddle:nll_loss"]
    }
}
