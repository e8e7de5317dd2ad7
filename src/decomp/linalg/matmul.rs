//! Matrix products, each one `dot`.

use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::matmul as kernel;
use crate::ir::{Args, Composite, Expr, Values, einsum};
use crate::shape::Shape;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

/// NumPy's `matmul`: a vector has no row or column axis, and the axes before the last two broadcast.
pub fn matmul<'g>(a: Expr<'g>, b: Expr<'g>) -> Result<Expr<'g>> {
    let left = a.shape();
    let right = b.shape();
    ensure!(!left.is_empty() && !right.is_empty(), "{} and {} must each have an axis to multiply", a.ty(), b.ty());
    let columns = left.rank() - 1;
    let rows = right.rank().saturating_sub(2);
    if right.rank() <= 2 || left.rank() == 1 {
        return Ok(a.dot(b, [&[], &[]], [&[columns], &[rows]]));
    }
    if left.rank() == 2 {
        return Ok(a.dot(b, [&[], &[]], [&[columns], &[rows]]).move_axis(0, rows));
    }
    let (a, b) = match left[..columns - 1] == right[..rows] {
        true => (a, b),
        false => {
            let batch = Shape::from(&left[..columns - 1]).broadcast(right[..rows].into())?;
            (a.broadcast_to(left.splice(0..columns - 1, &batch)), b.broadcast_to(right.splice(0..rows, &batch)))
        }
    };
    Ok(einsum("...ik,...kj->...ij", [a, b]))
}

composite! {
    /// `alpha a b + beta c`, for `a[.., K]`, `b[K, N]` and a `c` that broadcasts to the product.
    pub struct Gemm: "gemm"("a", "b", "c?") {
        alpha: f64 = 1.0,
        beta: f64 = 1.0,
        transpose_a: bool = false,
        transpose_b: bool = false,
    }

    /// `y[m, s] = x[m] weights[groups[m, s]] + bias[groups[m, s]]`, as a mixture of experts computes it.
    pub struct GroupedMatMul: "grouped_matmul"("x", "weights", "groups", "bias?") { transpose: bool = false }
}

impl Composite for Gemm {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let a = args.get("a");
        let b = args.get("b");
        ensure!(a.rank() >= 1 && b.rank() == 2, "a needs an axis and b two, but they are {} and {}", a.ty(), b.ty());
        ensure!(a.dtype() == b.dtype(), "a and b must have one dtype, but they are {} and {}", a.ty(), b.ty());
        let inner = a.rank().saturating_sub(1 + usize::from(self.transpose_a));
        let product = a.widened().dot(b.widened(), [&[], &[]], [&[inner], &[usize::from(self.transpose_b)]]);
        let whole = a.dtype().is_float() || (self.alpha.fract(), self.beta.fract()) == (0.0, 0.0);
        let scaled = |x: Expr<'g>, factor: f64| {
            let x = if whole { x.widened() } else { x.cast(DType::F64) };
            if factor == 1.0 { x } else { x * factor }
        };
        let y = match args.optional("c").filter(|_| self.beta != 0.0) {
            Some(c) => scaled(product, self.alpha) + scaled(c, self.beta).broadcast_to(product.shape()),
            None => scaled(product, self.alpha),
        };
        Ok(values![y.cast_like(a)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let transpose = [self.transpose_a, self.transpose_b];
        Some(Ok(vec![kernel::gemm(arg("a")?, arg("b")?, arg("c"), [self.alpha, self.beta], transpose)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 3], f32[4, 3], f32[4]; transpose_b=true",
            "f32[3, n], f32[3, 2]; alpha=0.5, transpose_a=true",
            "f16[2, n, 3], f16[3, 4], f16[n, 1]; beta=-2",
            "i64[2, 3] in -4e9..4e9, i64[3, 2] in -4e9..4e9, i64[2] in -9..9; alpha=3",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Gemm", "paddle:addmm", "paddle:linear_v2"]
    }
}

impl Composite for GroupedMatMul {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let weights = args.get("weights");
        let groups = args.get("groups");
        ensure!(
            [x.rank(), weights.rank(), groups.rank()] == [2, 3, 2],
            "it takes x[M, K], weights[G, K, N] and groups[M, S]"
        );
        // Every group's product, and then a choice: a copy of the weights for each row would be far larger.
        let product = if self.transpose { "mk,gnk->mgn" } else { "mk,gkn->mgn" };
        let mut all = einsum(product, [x.widened(), weights.widened()]);
        if let Some(bias) = args.optional("bias") {
            all = all + bias.widened().broadcast_to(all.shape());
        }
        Ok(values![all.gather(groups, 1, 1).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let y = kernel::grouped_matmul(arg("x")?, arg("weights")?, arg("groups")?, arg("bias"), self.transpose);
        Some(y.map(|y| vec![y]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[3, 2], f32[4, 2, 5], i64[3, 2] in 0..4, f32[4, 5]", "f32[n, 2], f32[2, 3, 2], i32[n, 1]; transpose=true"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:GroupedMatMul"]
    }
}
