//! Tables that a network reads rows from and writes steps into.

use crate::decomp::math::elementary::floor_mod;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::indexing as kernel;
use crate::ir::{Args, Composite, Values, select};
use crate::shape::resolve_axis;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// The rows of `table` that `ids` name. That of the id `padding` reads as zeros, and has no gradient.
    pub struct Embedding: "embedding"("ids", "table") { padding: Option<i64> = None }

    /// `cache[B, ..]` with `update` written along `axis`, from `starts[b]` on, or from 0. With `circular`, what passes
    /// the end is written at the start.
    pub struct UpdateCache: "update_cache"("cache", "update", "starts?") { axis: i64 = -2, circular: bool = false }
}

impl Composite for Embedding {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let ids = args.get("ids");
        let rows = args.get("table").gather(ids, 0, 0);
        let Some(padding) = self.padding else { return Ok(values![rows]) };
        let is_padding = ids.cast(DType::I64).eq(padding);
        Ok(values![select(is_padding.broadcast_in(rows.shape(), &ids.axes()), 0, rows)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(kernel::embedding(arg("ids")?, arg("table")?, self.padding).map(|rows| vec![rows]))
    }

    fn samples(&self) -> &[&str] {
        &["i64[2, 3] in 0..4, f32[4, 2]", "i32[n] in 0..3, f32[3, 2]; padding=1"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:embedding"]
    }
}

impl Composite for UpdateCache {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let [cache, update] = ["cache", "update"].map(|name| args.get(name));
        let axis = resolve_axis(self.axis, cache.rank())?;
        let fits = axis > 0 && update.rank() == cache.rank();
        ensure!(fits, "{} cannot be written along axis {axis} of {}", update.ty(), cache.ty());
        let steps = args.builder().positions([cache.dim(0), update.dim(axis)].into(), 1);
        let places = args.optional("starts").map_or(steps, |starts| steps + starts.spread(steps.shape(), &[1]));
        let places = if self.circular { floor_mod(places, args.builder().size(cache.dim(axis))) } else { places };
        Ok(values![cache.scatter(places, update, axis, 1, None)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let cache = arg("cache")?;
        let axis = resolve_axis(self.axis, cache.shape().len()).ok()?;
        Some(kernel::update_cache(cache, arg("update")?, arg("starts"), axis, self.circular).map(|cache| vec![cache]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 2, 4, 2], f32[2, 2, 2, 2], i64[2] in 0..3",
            "f32[n, 3], f32[n, 2], i64[n] in 0..9; axis=1, circular=true",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:TensorScatter"]
    }
}
