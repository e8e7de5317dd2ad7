//! Label smoothing.

use crate::decomp::{Fused, by_name};
use crate::error::Result;
use crate::fused::elementwise as kernel;
use crate::ir::{Args, Composite, Values};
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `(1 - epsilon) label + epsilon prior`. The classes lie on the last axis. `prior` is read flat, and is by default
    /// uniform.
    pub struct LabelSmooth: "label_smooth"("label", "prior?") { epsilon: f64 = 0.1 }
}

impl Composite for LabelSmooth {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let label = args.float("label")?.widened();
        let classes = label.shape().last().copied().unwrap_or(Dim::ONE);
        let prior = match args.optional("prior") {
            Some(prior) => prior.flatten().cast_like(label),
            None => args.builder().scalar(label.dtype(), 1.0) / classes,
        };
        let smoothed = label * (1.0 - self.epsilon) + (prior * self.epsilon).broadcast_to(label.shape());
        Ok(values![smoothed.cast_like(args.get("label"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::label_smooth(arg("label")?, arg("prior"), self.epsilon)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in 0..1", "f16[n, c] in 0..1, f16[1, c] in 0..1; epsilon=0.25"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:label_smooth"]
    }
}
