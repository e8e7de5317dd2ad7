//! The p-norms. Where a norm is 0 its gradient is 0, as in PyTorch.

use crate::decomp::gradient::Invariant;
use crate::decomp::{Fused, sorted_axes};
use crate::error::{Result, ensure};
use crate::fused::norm as kernel;
use crate::ir::{Args, Composite, Expr, Reduce, Values, select};
use crate::shape::{Dim, resolve_axis};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `(Σ |x|^p)^(1/p)` over `axes`. `p = 0` counts what is not 0; `inf` and `-inf` give the largest and smallest `|x|`.
    pub struct LpNorm: "lp_norm"("x") { p: f64 = 2.0, axes: Vec<i64> = vec![-1], keep_dims: bool = false }

    /// `x` over its p-norm along `axis`. Where that norm is 0, `x` stays.
    pub struct LpNormalize: "lp_normalize"("x") { p: f64 = 2.0, axis: i64 = -1 }
}

/// `x^exponent` for `x >= 0`, with a slope of 0 at 0, where it would be infinite.
pub fn power(x: Expr, exponent: f64) -> Expr {
    let zero = x.eq(0.0);
    let masked = select(zero, 1.0, x);
    select(zero, 0f64.powf(exponent), if exponent == 0.5 { masked.sqrt() } else { masked.pow(exponent) })
}

/// `|x|^p`. An even power is smooth at 0, and `abs` would lose its derivatives there.
pub fn magnitude_to(x: Expr, p: f64) -> Expr {
    match p {
        1.0 => x.abs(),
        2.0 => x.square(),
        _ if p > 0.0 && p % 2.0 == 0.0 => x.pow(p),
        _ => power(x.abs(), p),
    }
}

fn norm<'g>(x: Expr<'g>, p: f64, axes: &[usize]) -> Result<Expr<'g>> {
    ensure!(!p.is_nan(), "p must be a number");
    Ok(match p {
        0.0 => x.ne(0.0).cast_like(x).sum(axes),
        1.0 => x.abs().sum(axes),
        f64::INFINITY if Dim::ONE.surely_at_most(x.shape().pick(axes).numel()) => x.abs().max(axes),
        f64::INFINITY => x.abs().max(axes).maximum(0.0),
        f64::NEG_INFINITY => x.abs().reduce(Reduce::Min, axes),
        _ => {
            // A power overflows or underflows long before the norm does, so each row is first scaled to 1.
            let unit = norm(x, f64::INFINITY.copysign(p), axes)?;
            let unit = select(unit.gt(0.0) & unit.lt(f64::INFINITY), unit, 1.0).call(Invariant {});
            let scaled = x / unit.spread(x.shape(), axes);
            unit * power(magnitude_to(scaled, p).sum(axes), p.recip())
        }
    })
}

impl Composite for LpNorm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let axes = sorted_axes(&self.axes, x.rank())?;
        let y = norm(x.widened(), self.p, &axes)?.cast_like(x);
        Ok(values![if self.keep_dims { y.unsqueeze(&axes) } else { y }])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(
            sorted_axes(&self.axes, x.shape().len())
                .map(|axes| vec![kernel::lp_norm(x, self.p, &axes, self.keep_dims)]),
        )
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 5]",
            "f32[n, 3, l]; p=3, axes=[0, 2], keep_dims=true",
            "f16[n, 4]; p=1",
            "f64[n, l]; p=inf",
            "f64[2, 4]; p=-inf",
            "f64[2, 4] in 1..3; p=-1.5",
            "f64[4]; p=0",
            "f64[3] in 20..90; p=400",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:ReduceL1", "onnx:ReduceL2", "paddle:p_norm", "paddle:frobenius_norm"]
    }
}

impl Composite for LpNormalize {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?.widened();
        let axes = [resolve_axis(self.axis, x.rank())?];
        let norm = norm(x, self.p, &axes)?;
        Ok(values![(x / select(norm.eq(0.0), 1.0, norm).spread(x.shape(), &axes)).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(resolve_axis(self.axis, x.shape().len()).map(|axis| vec![kernel::lp_normalize(x, self.p, axis)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 5]", "f16[4, n]; p=1, axis=0"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:LpNormalization"]
    }
}
