//! `log_sigmoid` of complex numbers, each held as two reals on a last axis.

use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::activation as kernel;
use crate::ir::{Args, Composite, Values, select, stack};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `log(1 / (1 + exp(-z)))` on the principal branch. The last axis of `z` and of the result holds the real and the
    /// imaginary part, so the gradient is `g conj(1 / (1 + exp(z)))`.
    pub struct ComplexLogSigmoid: "complex_log_sigmoid"("z") {}
}

impl Composite for ComplexLogSigmoid {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let z = args.float("z")?.widened();
        ensure!(z.shape().last().is_some_and(|&size| size == 2), "z must have a last axis of 2, but it is {}", z.ty());
        let last = z.rank() - 1;
        let a = z.at(last, 0);
        let b = z.at(last, 1);

        // With e = exp(-|a|), 1 + exp(-z) is 1 + e (cos b - i sin b) for a > 0, else exp(-a) (e + cos b - i sin b).
        let positive = a.gt(0.0);
        let decay = select(positive, -a, a);
        let e = decay.exp();
        // These two vanish at the poles, where `1 - e` and `1 + cos b` would cancel.
        let gap = -decay.expm1();
        let turn = (b * 0.5).cos().square() * 2.0;
        let angle = select(positive, e * b.sin(), b.sin()).atan2(select(positive, gap + e * turn, turn - gap));

        let excess = e * (b.cos() * 2.0 + e);
        let near_pole = excess.lt(-0.5);
        let log_square =
            select(near_pole, (gap.square() + e * turn * 2.0).log(), select(near_pole, 0.0, excess).log1p());
        Ok(values![stack(&[select(positive, 0.0, a) - log_square * 0.5, angle], last).cast_like(args.get("z"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::complex_log_sigmoid(args[0].as_ref()?)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[3, 2]", "f64[n, 4, 2] in -6..6"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:logsigmoid"]
    }
}
