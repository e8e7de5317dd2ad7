//! Local response normalisation across channels.

use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::norm as kernel;
use crate::ir::{Args, Composite, Values};
use crate::tensor::Tensor;
use crate::{composite, values};

/// The window is summed term by term.
const MAX_WINDOW: i64 = 4096;

composite! {
    /// `x / (bias + alpha / size Σ x²)^beta`, summed over the `size` channels around each one, on axis 1.
    pub struct Lrn: "lrn"("x") { size: i64 = 5, alpha: f64 = 1e-4, beta: f64 = 0.75, bias: f64 = 1.0 }
}

impl Composite for Lrn {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?.widened();
        let size = self.size;
        ensure!(x.rank() >= 2, "x must have a batch and a channel axis, but it is {}", x.ty());
        ensure!((1..=MAX_WINDOW).contains(&size), "size must be 1 to {MAX_WINDOW}, but it is {size}");
        let squares = x.square().pad_axis(1, (size - 1) / 2, size / 2, 0.0);
        let term = |offset| squares.narrow(1, offset, x.dim(1));
        let sum = (1..size).map(term).fold(term(0), |sum, term| sum + term);
        Ok(values![(x * (sum * (self.alpha / size as f64) + self.bias).pow(-self.beta)).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::lrn(args[0].as_ref()?, self.size as usize, self.alpha, self.beta, self.bias)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 5, 3]; size=3, alpha=0.5", "f16[n, c]; size=4, alpha=2, beta=0.5, bias=2"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:LRN"]
    }
}
