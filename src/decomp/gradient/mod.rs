//! The composites that only a gradient can see, which lower to nothing; and the optimisers that a gradient feeds.

pub mod optimizer;

use crate::error::Result;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `x`, with a gradient of zero. A graph in which it was lowered refuses a gradient, so differentiate first.
    pub struct StopGradient: "stop_gradient"("x") {}

    /// `x`, where the results do not depend on it, such as a scale that is divided out again. No gradient is built
    /// for it, since that would only cancel.
    pub struct Invariant: "invariant"("x") {}
}

macro_rules! identities {
    ($($Op:ident overrides: $overrides:literal),*) => {$(
        impl Composite for $Op {
            fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
                Ok(values![args.get("x")])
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

        impl Gradient for $Op {
            fn pull_back<'g>(&self, _: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
                vec![None]
            }

            fn overrides(&self) -> bool {
                $overrides
            }
        }
    )*};
}

identities!(StopGradient overrides: true, Invariant overrides: false);

/// Whether no gradient passes through an op.
pub fn blocks_gradient(op: &dyn Composite) -> bool {
    op.downcast::<StopGradient>().is_some() || op.downcast::<Invariant>().is_some()
}
