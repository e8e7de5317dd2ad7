//! The activations: functions of one element at a time.
//!
//! A function with two branches is split by `select`, and the input of the branch that is not taken is masked, or its
//! overflow would reach the derived gradient as `0 * inf`. At a kink the gradient is PyTorch's. NaN passes through.

/// Declares activations of one float operand. Each states its value on the widened operand, its slope if the derived
/// one would be larger or less accurate, and its fused kernel. The attributes are in scope in all three.
macro_rules! activations {
    ($(
        $(#[doc = $doc:literal])*
        $Op:ident: $name:literal { $($field:ident: $T:ty = $default:expr),* } from $sources:tt $(tried with $varied:literal)? {
            $(check = $check:expr;)?
            value($x:ident) = $value:expr;
            $(slope($at:ident) = $slope:expr;)?
            fused($element:ident) = $fused:expr;
        }
    )+) => {$(
        $crate::composite! {
            $(#[doc = $doc])*
            pub struct $Op: $name("x") { $($field: $T = $default),* }
        }

        impl $crate::ir::Composite for $Op {
            fn decompose<'g>(&self, args: $crate::ir::Args<'_, 'g>) -> $crate::Result<$crate::ir::Values<'g>> {
                let &Self { $($field),* } = self;
                let $x = args.float("x")?.widened();
                $($check;)?
                Ok($crate::values![$value.cast_like(args.get("x"))])
            }

            fn fused(&self, args: &[Option<$crate::Tensor>], _seed: u64) -> $crate::decomp::Fused {
                let &Self { $($field),* } = self;
                Some(Ok(vec![$crate::fused::activation::map(args[0].as_ref()?, |$element| $fused)]))
            }

            $(fn gradient(&self) -> Option<&dyn $crate::ir::Gradient> {
                activations!(@given $at, Some(self))
            })?

            fn samples(&self) -> &[&str] {
                &["f32[2, 3] in -8..8", "f16[n, 5]", "f64[]" $(, concat!("f64[n] in -8..8; ", $varied))?]
            }

            fn sources(&self) -> &[&str] {
                &$sources
            }
        }

        activations!(@gradient $Op { $($field),* } $($at $slope)?);
    )+};
    (@given $_:ident, $then:expr) => { $then };
    (@gradient $Op:ident $fields:tt) => {};
    (@gradient $Op:ident $fields:tt $x:ident $slope:expr) => {
        impl $crate::ir::Gradient for $Op {
            fn pull_back<'g>(&self, call: $crate::ir::Pullback<'_, 'g>) -> Vec<Option<$crate::ir::Expr<'g>>> {
                let &Self $fields = self;
                let $x = call.args.get("x").widened();
                vec![call.cotangents[0].map(|g| (g.widened() * $slope).cast_like(g))]
            }
        }
    };
}

mod complex;
mod gated;
mod parametric;
mod piecewise;
mod smooth;

pub use complex::ComplexLogSigmoid;
pub use gated::{GeGlu, SwiGlu};
pub use parametric::{
    IntegerShrink, Logit, Maxout, ScaledSoftplus, ScaledTanh, TanhShrink, Threshold, ThresholdedMish,
};
pub use piecewise::{Clip, HardSigmoid, HardSwish, Heaviside, LeakyRelu, Prelu, Relu, Relu6, Shrink, ThresholdedRelu};
pub use smooth::{Celu, Elu, Gelu, LogSigmoid, Mish, Selu, Sigmoid, Silu, Softplus, Softsign};
