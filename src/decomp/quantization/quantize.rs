//! Linear quantisation: a float is `scale * (integer - zero)`.

use super::narrow::{CastNarrow, Codes, Format};
use super::round::saturated;
use crate::decomp::gradient::StopGradient;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::quantize::{self as kernel, Granularity, Grid};
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::shape::{Shape, resolve_axis};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `round(x / scale) + zero`, with halves to even, saturated to `dtype`. The division is in `precision`, by default
    /// the scale's dtype. The scale has one element, or one for each position of `axis`, or one for each `block` there.
    /// A narrow `format` takes the place of `dtype`. One of floats rounds as `cast_narrow` does, with `saturate`.
    pub struct Quantize: "quantize"("x", "scale", "zero?") {
        dtype: DType = DType::U8,
        axis: i64 = 1,
        block: usize = 0,
        precision: Option<DType> = None,
        format: Option<Format> = None,
        saturate: bool = true,
    }

    /// `(x - zero) * scale` in `dtype`, with the scale laid out as for `quantize`. `x` holds integers, or the
    /// floats that `decode` gives.
    pub struct Dequantize: "dequantize"("x", "scale", "zero?") {
        dtype: DType = DType::F32,
        axis: i64 = 1,
        block: usize = 0,
    }

    /// `y, scale, zero`: `x` as u8 over its own range, which is widened to hold 0. As in PyTorch, the range is a
    /// constant to the gradient.
    pub struct DynamicQuantize: "dynamic_quantize"("x") {}
}

/// A scale or a zero point, laid over a tensor of this shape.
fn laid_over(parameter: Expr, shape: Shape, axis: i64, block: usize) -> Result<Expr> {
    if parameter.shape().numel() == 1 {
        return Ok(parameter.reshape(Shape::scalar()));
    }
    let axis = resolve_axis(if shape.rank() == 1 { 0 } else { axis }, shape.rank())?;
    if block == 0 {
        return Ok(parameter.broadcast_in(shape, &[axis]));
    }
    let blocks = shape[axis].div_ceil(block);
    let repeated = parameter.assume_shape(shape.with(axis, blocks));
    let repeated = repeated.spread(shape.splice(axis..axis + 1, &[blocks, block.into()]), &[axis + 1]);
    Ok(repeated.reshape(shape.with(axis, blocks * block)).narrow(axis, 0, shape[axis]))
}

/// The nearest values that bytes over the tensor's own range can stand for.
pub fn through_bytes(x: Expr) -> Expr {
    match x.builder().call(DynamicQuantize {}, &[Some(x)]) {
        Ok(parts) => parts[0]
            .call_with(Dequantize { dtype: x.dtype(), ..Dequantize::default() }, &[Some(parts[1]), Some(parts[2])]),
        Err(error) => x.builder().placeholder(error, x.ty()),
    }
}

impl Quantize {
    fn precision(&self, scale: DType) -> DType {
        Some(self.precision.unwrap_or(scale)).filter(|dtype| dtype.is_float()).unwrap_or(DType::F64)
    }

    fn rounded<'g>(&self, ratio: Expr<'g>, zero: Option<Expr<'g>>) -> Result<Expr<'g>> {
        let Some(format) = self.format else {
            ensure!(self.dtype.is_integer() && self.dtype.size() <= 2, "it cannot quantise to {}", self.dtype);
            return Ok(saturated(ratio, zero, self.dtype));
        };
        let Codes::Integers { least, most } = format.codes() else {
            let sum = zero.map_or(ratio, |zero| ratio.widened() + zero.cast_like(ratio.widened()));
            return Ok(sum.call(CastNarrow { format, saturate: self.saturate, ..CastNarrow::default() }));
        };
        // With `select`, the ends of the range keep their whole gradient.
        let y = saturated(ratio, zero, format.dtype());
        Ok(select(y.lt(least), least, select(y.gt(most), most, y)))
    }
}

impl Composite for Quantize {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let [x, scale] = ["x", "scale"].map(|name| args.get(name));
        let laid = |parameter| laid_over(parameter, x.shape(), self.axis, self.block);
        let precision = self.precision(scale.dtype());
        let ratio = x.cast(precision) / laid(scale.cast(precision))?;
        Ok(values![self.rounded(ratio, args.optional("zero").map(laid).transpose()?)?])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let precision = self.precision(arg("scale")?.dtype());
        let granularity = Granularity { axis: self.axis, block: self.block };
        let grid = Grid { dtype: self.dtype, format: self.format, saturate: self.saturate };
        Some(Ok(vec![granularity.quantize([arg("x")?, arg("scale")?], arg("zero"), precision, grid)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 3], f32[] in 0.1..0.2, u8[] in 5..9",
            "f32[n, 5], f32[n, 3] in 0.1..0.2; dtype=i8, block=2",
            "f32[2, 9], f32[] in 0.1..0.2, i8[] in -2..2; format=int4",
            "f32[9], f32[] in 0.2..0.3; format=float4e2m1",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:QuantizeLinear"]
    }
}

impl Composite for Dequantize {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let wide = self.dtype.widened();
        ensure!(x.dtype() != DType::Bool && self.dtype.is_float(), "it cannot turn {} into {}", x.ty(), self.dtype);
        let laid = |parameter: Expr<'g>| laid_over(parameter.cast(wide), x.shape(), self.axis, self.block);
        let centred = args.optional("zero").map(laid).transpose()?.map_or(x.cast(wide), |zero| x.cast(wide) - zero);
        Ok(values![(centred * laid(args.float("scale")?)?).cast(self.dtype)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        // Central differences pass f64 for every float, and a result in a narrower `dtype` would drown their step.
        let scale = arg("scale").filter(|scale| scale.dtype() != DType::F64 || self.dtype == DType::F64)?;
        let granularity = Granularity { axis: self.axis, block: self.block };
        Some(Ok(vec![granularity.dequantize([arg("x")?, scale], arg("zero"), self.dtype)]))
    }

    fn samples(&self) -> &[&str] {
        &["u8[2, 3] in 0..200, f32[3], u8[3] in 0..200", "i8[n, 4] in -9..9, f32[n, 2]; block=2"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:DequantizeLinear"]
    }
}

impl Composite for DynamicQuantize {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let observed = x.call(StopGradient {});
        let [low, high] = [-observed, observed].map(|x| x.max(&x.axes()).maximum(0.0));
        let scale = select((high + low).eq(0.0), 1.0, (high + low) / f64::from(u8::MAX));
        let zero = saturated(low / scale, None, DType::U8);
        Ok(values![saturated(x / scale, Some(zero), DType::U8), scale, zero])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(kernel::quantize_dynamically(args[0].as_ref()?)))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3]", "f32[n, 4] in 1..9"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:DynamicQuantizeLinear"]
    }
}
