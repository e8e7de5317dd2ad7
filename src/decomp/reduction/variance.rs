//! The variance and the standard deviation.

use crate::decomp::norm::power;
use crate::decomp::{Fused, sorted_axes};
use crate::error::Result;
use crate::ir::{Args, Composite, Values};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `Σ (x - mean)² / max(count - correction, 0)` over `axes`, which are dropped; with `root`, the square root of that,
    /// whose gradient at 0 is 0.
    pub struct Variance: "variance"("x") { axes: Vec<i64> = vec![-1], correction: f64 = 1.0, root: bool = false }
}

impl Composite for Variance {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?.widened();
        let axes = sorted_axes(&self.axes, x.rank())?;
        let count = args.builder().size(x.shape().pick(&axes).numel()).cast_like(x);
        let deviations = x - x.mean(&axes).spread(x.shape(), &axes);
        let variance = deviations.square().sum(&axes) / (count - self.correction).maximum(0.0);
        Ok(values![if self.root { power(variance, 0.5) } else { variance }.cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let axes = sorted_axes(&self.axes, x.shape().len());
        Some(axes.map(|axes| vec![crate::fused::statistics::variance(x, &axes, self.correction, self.root)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 5]", "f32[n, 3, 2]; axes=[1, 2], correction=0, root=true", "f16[n, 4]; root=true"]
    }
}
