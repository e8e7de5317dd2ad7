//! An activation of one operand times a second operand of the same shape.

use super::{Gelu, Silu};
use crate::decomp::Fused;
use crate::error::Result;
use crate::fused::activation as kernel;
use crate::ir::{Args, Composite, Values};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `silu(gate, alpha) x`.
    pub struct SwiGlu: "swiglu"("gate", "x") { alpha: f64 = 1.0 }

    /// `gelu(gate, tanh) x`.
    pub struct GeGlu: "geglu"("gate", "x") { tanh: bool = false }
}

fn gated<'g>(args: Args<'_, 'g>, activation: impl Composite) -> Result<Values<'g>> {
    let gate = args.float("gate")?;
    let x = args.float("x")?.assume_shape(gate.shape());
    Ok(values![(gate.widened().call(activation) * x.widened()).cast_like(gate)])
}

impl Composite for SwiGlu {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        gated(args, Silu { alpha: self.alpha })
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::zip(args[0].as_ref()?, args[1].as_ref()?, |gate, x| kernel::silu(gate, self.alpha) * x)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[2, 3]", "f16[n], f16[n]; alpha=0.5"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:SwiGLU", "paddle:swiglu"]
    }
}

impl Composite for GeGlu {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        gated(args, Gelu { tanh: self.tanh })
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::zip(args[0].as_ref()?, args[1].as_ref()?, |gate, x| kernel::gelu(gate, self.tanh) * x)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[2, 3]", "f16[n], f16[n]; tanh=true"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:GeGLU"]
    }
}
