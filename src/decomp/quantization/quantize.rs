//! Linear quantisation: a float is `scale * (integer - zero)`.

pub use super::round::saturated;
use crate::decomp::gradient::StopGradient;
use crate::error::{Result, ensure};
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::shape::{Dim, Shape, resolve_axis};
use crate::tensor::DType;
use crate::{composite, values};

composite! {
    /// `round(x / scale) + zero`, with halves to even, saturated to `dtype`. The division is in `precision`, by default
    /// the scale's dtype. The scale has one element, or one for each position of `axis`, or one for each `block` there.
    pub struct Quantize: "quantize"("x", "scale", "zero?") {
        dtype: DType = DType::U8,
        axis: i64 = 1,
        block: usize = 0,
        precision: Option<DType> = None,
    }

    /// `(x - zero) * scale` in `dtype`, with the scale laid out as for `quantize`.
    pub struct Dequantize: "dequantize"("x", "scale", "zero?") { dtype: DType = DType::F32, axis: i64 = 1, block: usize = 0 }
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

impl Composite for Quantize {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, scale) = (args.get(0), args.get(1));
        ensure!(self.dtype.is_integer() && self.dtype.size() <= 2, "it cannot quantise to {}", self.dtype);
        let laid = |parameter| laid_over(parameter, x.shape(), self.axis, self.block);
        let precision = self.precision.or(Some(scale.dtype())).filter(|dtype| dtype.is_float()).unwrap_or(DType::F64);
        let ratio = x.cast(precision) / laid(scale.cast(precision))?;
        Ok(values![saturated(ratio, args.optional(2).map(laid).transpose()?, self.dtype)])
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3], f32[] in 0.1..0.2, u8[] in 5..9", "f32[n, 5], f32[n, 3] in 0.1..0.2; dtype=i8, block=2"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:QuantizeLinear"]
    }
}

impl Composite for Dequantize {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, wide) = (args.get(0), self.dtype.widened());
        ensure!(x.dtype().is_integer() && self.dtype.is_float(), "it cannot turn {} into {}", x.ty(), self.dtype);
        let laid = |parameter: Expr<'g>| laid_over(parameter.cast(wide), x.shape(), self.axis, self.block);
        let centred = args.optional(2).map(laid).transpose()?.map_or(x.cast(wide), |zero| x.cast(wide) - zero);
        Ok(values![(centred * laid(args.float(1)?)?).cast(self.dtype)])
    }

    fn samples(&self) -> &[&str] {
        &["u8[2, 3] in 0..200, f32[3], u8[3] in 0..200", "i8[n, 4] in -9..9, f32[n, 2]; block=2"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:DequantizeLinear"]
    }
}

/// x as u8 over its own range, widened to hold 0, with the scale and the zero point. As in PyTorch, the range is
/// a constant to the gradient.
pub fn quantize_dynamically(x: Expr) -> [Expr; 3] {
    let observed = x.call(StopGradient {});
    let [low, high] = [-observed, observed].map(|x| x.max(&x.axes()).maximum(0.0));
    let scale = select((high + low).eq(0.0), 1.0, (high + low) / 255.0);
    let zero = saturated(low / scale, None, DType::U8);
    [saturated(x / scale, Some(zero), DType::U8), scale, zero]
}

/// The float type in which this many products of two differences of bytes add up exactly.
pub fn exact_for_products(count: Dim) -> DType {
    if (count * 255 * 255).surely_at_most(1 << f32::MANTISSA_DIGITS) { DType::F32 } else { DType::F64 }
}
