//! One step of an optimiser, for one tensor `x` with the gradient `g`. `rate` and `step` are 0-D.
//!
//! Each first adds `weight_decay x` to `g`. Its results are the new `x`, and then the new state.

use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::optimizer as kernel;
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::shape::Shape;
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `h = h + g²`, and `x = x - rate / (1 + step decay) g / (sqrt(h) + epsilon)`.
    pub struct Adagrad: "adagrad"("rate", "step", "x", "g", "h") {
        decay: f64 = 0.0,
        epsilon: f64 = 1e-6,
        weight_decay: f64 = 0.0,
    }

    /// `v = alpha v + (1 - alpha) g`, `h = beta h + (1 - beta) g²`, and `x = (1 - shrink) (x - r v / (sqrt(h) + epsilon))`.
    /// `r` is `rate`, and after step 0 that times `sqrt(1 - beta^step) / (1 - alpha^step)`.
    pub struct Adam: "adam"("rate", "step", "x", "g", "v", "h") {
        alpha: f64 = 0.9,
        beta: f64 = 0.999,
        epsilon: f64 = 1e-6,
        weight_decay: f64 = 0.0,
        shrink: f64 = 0.0,
    }

    /// `v = alpha v + beta g`, with a `beta` of 1 at step 0. `x` moves by `-rate v`, or with `nesterov` by
    /// `-rate (g + alpha v)`.
    pub struct Momentum: "momentum"("rate", "step", "x", "g", "v") {
        alpha: f64 = 0.9,
        beta: f64 = 1.0,
        weight_decay: f64 = 0.0,
        nesterov: bool = false,
    }
}

/// The operands that every optimiser has, in the dtype that it computes in.
struct Update<'g> {
    rate: Expr<'g>,
    step: Expr<'g>,
    x: Expr<'g>,
    g: Expr<'g>,
}

impl<'g> Update<'g> {
    fn of(args: Args<'_, 'g>, weight_decay: f64) -> Result<Self> {
        ensure!(args.get("step").dtype().is_integer(), "step must be an integer, but it is {}", args.get("step").ty());
        let x = args.float("x")?.widened();
        let [rate, step] = [args.float("rate")?, args.get("step")].map(|y| y.reshape(Shape::scalar()).cast_like(x));
        // The gradient and the state may be smaller than x, and the results may not.
        let g = args.float("g")?.widened().broadcast_to(x.shape());
        Ok(Self { rate, step, x, g: if weight_decay == 0.0 { g } else { weight_decay * x + g } })
    }
}

fn like_x<'g>(args: Args<'_, 'g>, results: Values<'g>) -> Result<Values<'g>> {
    Ok(results.into_iter().map(|y| y.broadcast_to(args.get("x").shape()).cast_like(args.get("x"))).collect())
}

impl Composite for Adagrad {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let Update { rate, step, x, g } = Update::of(args, self.weight_decay)?;
        let h = args.float("h")?.widened() + g * g;
        like_x(args, values![x - rate / (1.0 + step * self.decay) * g / (h.sqrt() + self.epsilon), h])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let update = kernel::Update::new(arg("rate")?, arg("step")?, self.weight_decay);
        Some(Ok(update.adagrad([arg("x")?, arg("g")?, arg("h")?], self.decay, self.epsilon)))
    }

    fn samples(&self) -> &[&str] {
        &["f32[] in 0.1..0.5, i64[] in 0..9, f32[n], f32[n], f32[n] in 0.5..2; decay=0.1, weight_decay=0.25"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Adagrad"]
    }
}

impl Composite for Adam {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let Update { rate, step, x, g } = Update::of(args, self.weight_decay)?;
        ensure!(self.alpha >= 0.0 && self.beta >= 0.0, "alpha and beta must not be negative");
        let v = self.alpha * args.float("v")?.widened() + (1.0 - self.alpha) * g;
        let h = self.beta * args.float("h")?.widened() + (1.0 - self.beta) * (g * g);
        // `1 - base^step`, which for a base near 1 would lose its digits. Step 0 would divide 0 by 0.
        let weight_so_far = |base: f64| -(step.maximum(1.0) * base.ln()).expm1();
        let rate = select(step.gt(0.0), rate * (weight_so_far(self.beta).sqrt() / weight_so_far(self.alpha)), rate);
        let moved = x - rate * v / (h.sqrt() + self.epsilon);
        like_x(args, values![moved * (1.0 - self.shrink), v, h])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let update = kernel::Update::new(arg("rate")?, arg("step")?, self.weight_decay);
        let operands = [arg("x")?, arg("g")?, arg("v")?, arg("h")?];
        Some(Ok(update.adam(operands, [self.alpha, self.beta], self.epsilon, self.shrink)))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[] in 0.1..0.5, i64[] in 1..9, f32[n], f32[n], f32[n], f32[n] in 0.5..2; weight_decay=0.25, shrink=0.1",
            "f32[] in 0.1..0.5, i64[] in 0..1, f32[2, 3], f32[2, 3], f32[2, 3], f32[2, 3] in 0.5..2; alpha=0.0",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Adam"]
    }
}

impl Composite for Momentum {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let Update { rate, step, x, g } = Update::of(args, self.weight_decay)?;
        let v = self.alpha * args.float("v")?.widened() + select(step.gt(0.0), step.full_like(self.beta), 1.0) * g;
        like_x(args, values![x - rate * if self.nesterov { g + self.alpha * v } else { v }, v])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let update = kernel::Update::new(arg("rate")?, arg("step")?, self.weight_decay);
        Some(Ok(update.momentum([arg("x")?, arg("g")?, arg("v")?], [self.alpha, self.beta], self.nesterov)))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[] in 0.1..0.5, i64[] in 0..1, f32[n], f32[n], f32[n]; beta=0.5",
            "f32[] in 0.1..0.5, i64[] in 1..9, f32[2], f32[2], f32[2]; beta=0.5, weight_decay=0.25, nesterov=true",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Momentum"]
    }
}
