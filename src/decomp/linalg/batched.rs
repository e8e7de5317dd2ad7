//! A scaled product of stacks of matrices.

use super::matmul::matmul;
use crate::decomp::{Fused, by_name};
use crate::error::Result;
use crate::fused::products as kernel;
use crate::ir::{Args, Composite, Values};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `alpha a b + beta c`, with NumPy's `matmul` and a `c` that broadcasts to the product. As in BLAS, a `beta` of 0
    /// ignores `c`, NaN or not.
    pub struct BatchedGemm: "batched_gemm"("a", "b", "c") { alpha: f64 = 1.0, beta: f64 = 1.0 }
}

impl Composite for BatchedGemm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let a = args.float("a")?;
        let product = matmul(a.widened(), args.get("b").widened())? * self.alpha;
        let addend = (args.get("c").widened() * self.beta).broadcast_to(product.shape());
        Ok(values![if self.beta == 0.0 { product } else { product + addend }.cast_like(a)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::batched_gemm(arg("a")?, arg("b")?, arg("c")?, self.alpha, self.beta)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 2, 3], f32[2, 3, 4], f32[2, 2, 4]; alpha=0.5, beta=2",
            "f16[n, 2, 3], f16[1, 3, 2], f16[2]",
            "f64[3], f64[2, 3, 2], f64[]",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:baddbmm"]
    }
}
