//! The sum of two quantised tensors.

use super::round::saturated;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::quantize as kernel;
use crate::ir::{Args, Composite, Expr, Values};
use crate::shape::Shape;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `round((a - a_zero) (a_scale / y_scale) + (b - b_zero) (b_scale / y_scale) + y_zero)` in f32, saturated to the
    /// dtype of `a`. The operands broadcast, and each scale and zero point has one element.
    pub struct QuantizedAdd: "quantized_add"(
        "a", "a_scale", "a_zero?", "b", "b_scale", "b_zero?", "y_scale", "y_zero?"
    ) {}
}

impl Composite for QuantizedAdd {
    // Scales are often equal, which puts many sums halfway between two steps. In this order they stay exactly there.
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let dtype = args.get("a").dtype();
        let are_bytes = matches!(dtype, DType::I8 | DType::U8) && args.get("b").dtype() == dtype;
        ensure!(are_bytes, "a and b must both be i8 or u8, but they are {} and {}", dtype, args.get("b").dtype());
        let number = |x: Expr<'g>| x.reshape(Shape::scalar()).cast(DType::F32);
        let in_steps = |[x, scale, zero]: [&str; 3]| {
            let x = args.get(x).cast(DType::F32);
            let centred = args.optional(zero).map_or(x, |zero| x - number(zero));
            centred * (number(args.get(scale)) / number(args.get("y_scale")))
        };
        let sum = in_steps(["a", "a_scale", "a_zero"]) + in_steps(["b", "b_scale", "b_zero"]);
        Ok(values![saturated(args.optional("y_zero").map_or(sum, |zero| sum + number(zero)), None, dtype)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let numbers = |names: [&str; 3]| names.map(|name| arg(name).map_or(0.0, |x| x.get(0).to_f64() as f32));
        let scales = numbers(["a_scale", "b_scale", "y_scale"]);
        Some(Ok(vec![kernel::add([arg("a")?, arg("b")?], scales, numbers(["a_zero", "b_zero", "y_zero"]))]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "u8[2, 3] in 0..256, f32[] in 0.1..0.2, u8[] in 99..140, u8[3] in 0..256, f32[] in 0.1..0.2, \
             u8[] in 99..140, f32[] in 0.1..0.2, u8[] in 99..140",
            "i8[n, 1] in -99..99, f32[1] in 0.1..0.2, _, i8[4] in -99..99, f32[] in 0.1..0.2, _, f32[] in 0.2..0.3",
        ]
    }
}
