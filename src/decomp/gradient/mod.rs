//! The composite that only a gradient can see.

use crate::error::Result;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `x`, with a gradient of zero. It lowers to nothing, so differentiate before lowering.
    pub struct StopGradient: "stop_gradient"("x") {}
}

impl Composite for StopGradient {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        Ok(values![args.get(0)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Option<Result<Vec<Tensor>>> {
        Some(Ok(args.iter().flatten().cloned().collect()))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3]", "f32[n]"]
    }
}

impl Gradient for StopGradient {
    fn pull_back<'g>(&self, _: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        vec![None]
    }
}
