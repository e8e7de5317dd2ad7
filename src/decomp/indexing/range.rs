//! Evenly spaced numbers.

use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::indexing as kernel;
use crate::ir::{Args, Composite, Expr, Values};
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `start + i step` for each `i` below `count`, from two 0-D numbers.
    pub struct Range: "range"("start", "step") { count: Dim = Dim::ONE }

    /// `count` evenly spaced numbers from the 0-D `start` to `end`, both included, in the dtype of `start`.
    pub struct Linspace: "linspace"("start", "end") { count: Dim = Dim::ONE }
}

fn is_constantly(x: Expr, number: f64) -> bool {
    x.splat().is_some_and(|value| value.to_f64() == number)
}

impl Range {
    /// The numbers at these positions.
    pub fn at<'g>(positions: Expr<'g>, start: Expr<'g>, step: Expr<'g>) -> Expr<'g> {
        let positions = positions.cast(start.dtype().widened());
        let offsets = if is_constantly(step, 1.0) { positions } else { positions * step.widened() };
        if is_constantly(start, 0.0) { offsets } else { offsets + start.widened() }.cast_like(start)
    }
}

impl Composite for Range {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let [start, step] = ["start", "step"].map(|name| args.get(name).assume_shape(Shape::scalar()));
        ensure!(
            start.dtype() == step.dtype(),
            "start and step must have one dtype, not {} and {}",
            start.ty(),
            step.ty()
        );
        Ok(values![Self::at(args.builder().iota(self.count), start, step)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::range(arg("start")?, arg("step")?, self.count.known()? as usize)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[], f32[]; count=5", "i64[] in 4e17..9e17, i64[] in -9..9; count=3"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Range", "paddle:arange"]
    }
}

impl Composite for Linspace {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let [start, end] = ["start", "end"].map(|name| args.get(name).assume_shape(Shape::scalar()).cast(DType::F64));
        let positions = args.builder().iota(self.count).cast(DType::F64);
        Ok(values![(positions * (end - start) / (self.count - 1).maximum(1) + start).cast_like(args.get("start"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::linspace(arg("start")?, arg("end")?, self.count.known()? as usize)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[], f32[]; count=4", "i32[] in -9..0, i32[] in 20..40; count=7", "f64[], f64[]"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:linspace"]
    }
}
