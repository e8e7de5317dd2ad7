//! Elementwise arithmetic that takes several primitives. Operands broadcast against each other.

use std::f64::consts::LOG2_E;

use super::elementary::floor_mod;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::activation::map;
use crate::fused::elementwise as kernel;
use crate::ir::{Args, Composite, Values, select};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `x + weight (y - x)`.
    pub struct Lerp: "lerp"("x", "y", "weight") {}

    /// The logarithm to a `base`.
    pub struct LogBase: "log_base"("x") { base: f64 = 10.0 }

    /// `x` without its fraction.
    pub struct Trunc: "trunc"("x") {}

    /// `x` rounded to `decimals` places after the point, or if that is negative, before it. Halves go to even.
    pub struct RoundDecimals: "round_decimals"("x") { decimals: i64 = 1 }

    /// `x / y` rounded down, for integers too.
    pub struct FloorDivide: "floor_divide"("x", "y") {}

    /// The larger of each pair, or without `largest` the smaller. A number wins against NaN, and `x` wins a tie.
    pub struct NanExtremum: "nan_extremum"("x", "y") { largest: bool = true }
}

impl Composite for Lerp {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?.widened();
        let [y, weight] = ["y", "weight"].map(|name| args.get(name).cast_like(x));
        Ok(values![(x + weight * (y - x)).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::lerp(arg("x")?, arg("y")?, arg("weight")?)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[2, 3], f32[] in 0..1", "f16[3], f16[n, 1], f16[n, 3]"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:lerp"]
    }
}

impl Composite for LogBase {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        Ok(values![(x.widened().log() * (LOG2_E / self.base.log2())).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![map(args[0].as_ref()?, |x| x.log2() / self.base.log2())]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in 0.1..9", "f16[n] in 2..9; base=2"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:log2", "paddle:log10"]
    }
}

impl Composite for Trunc {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        Ok(values![x.abs().floor() * x.sign()])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![map(args[0].as_ref()?, f64::trunc)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in -9..9", "f16[n] in -9..9"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:trunc"]
    }
}

impl Composite for RoundDecimals {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?.widened();
        // A float holds the positive powers of ten exactly, and not their reciprocals.
        let factor = 10f64.powf(self.decimals.unsigned_abs() as f64);
        let y = if self.decimals > 0 { (x * factor).round() / factor } else { (x / factor).round() * factor };
        Ok(values![y.cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::round_decimals(args[0].as_ref()?, self.decimals)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3]", "f64[n] in -900..900; decimals=-2"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:round"]
    }
}

impl Composite for FloorDivide {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let [x, y] = ["x", "y"].map(|name| args.get(name));
        // The difference is a multiple of y, so a float's quotient is off only by its rounding.
        let quotient = (x - floor_mod(x, y)) / y;
        Ok(values![if x.dtype().is_float() { select(y.eq(0.0), x / y, quotient).round() } else { quotient }])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::floor_divide(arg("x")?, arg("y")?)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3] in -9..9, f32[3] in 1..2", "i64[n, 4] in -9e17..9e17, i64[n, 1] in -9..-1"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:floor_divide"]
    }
}

impl Composite for NanExtremum {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let [x, y] = ["x", "y"].map(|name| args.get(name));
        ensure!(x.dtype() == y.dtype(), "x and y must have one dtype, but they are {} and {}", x.ty(), y.ty());
        let x_wins = if self.largest { x.ge(y) } else { x.le(y) };
        Ok(values![select(x_wins | y.is_nan(), x, y)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::nan_extremum(arg("x")?, arg("y")?, self.largest)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[3]", "i32[n, 1] in -9..9, i32[4] in -9..9; largest=false"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:fmax", "paddle:fmin"]
    }
}
