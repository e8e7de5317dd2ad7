//! Products and convolutions of bytes. A zero point is taken off each, and the sums are i32.

use super::centred::{centred_product, is_all_zeros};
use super::round::saturated;
use crate::decomp::image::conv::{Convolution, add_per_channel, primitive};
use crate::decomp::image::window::Padding;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::products as kernel;
use crate::fused::window::Sliding;
use crate::ir::{Args, Composite, ConvRole, Dot, Expr, Prim, Values};
use crate::shape::{Axes, Dim, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `(a - a_zero) (b - b_zero)` in i32, with NumPy's `matmul`. A vector of zero points has one for each row of `a`,
    /// or for each column of `b`.
    pub struct IntegerMatMul: "integer_matmul"("a", "b", "a_zero?", "b_zero?") {}

    /// `integer_matmul` times `a_scale b_scale / y_scale`, quantised to the dtype of `y_zero`.
    pub struct QuantizedMatMul: "quantized_matmul"(
        "a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "y_scale", "y_zero"
    ) {}
}

macro_rules! convolutions {
    ($($(#[doc = $doc:literal])* $Op:ident: $name:literal $operands:tt)*) => {$(
        composite! {
            $(#[doc = $doc])*
            pub struct $Op: $name $operands {
                strides: Vec<i64> = Vec::new(),
                dilations: Vec<i64> = Vec::new(),
                pads: Vec<i64> = Vec::new(),
                padding: Padding = Padding::Explicit,
                groups: usize = 1,
            }
        }

        impl $Op {
            fn of_floats(&self) -> Convolution {
                let Self { strides, dilations, pads, padding, groups } = self.clone();
                Convolution { strides, dilations, pads, padding, groups }
            }

            fn sliding(&self) -> Sliding<'_> {
                let Self { ref strides, ref dilations, ref pads, padding, .. } = *self;
                Sliding { strides, dilations, pads, padding, ceil: false }
            }
        }
    )*};
}

convolutions! {
    /// The `convolution` of `x - x_zero` with `w - w_zero`, in i32. `w_zero` may have an element for each filter.
    IntegerConv: "integer_conv"("x", "w", "x_zero?", "w_zero?")

    /// `integer_conv` plus an i32 `bias`, times `x_scale w_scale / y_scale`, quantised to the dtype of `y_zero`.
    QuantizedConv: "quantized_conv"("x", "x_scale", "x_zero", "w", "w_scale", "w_zero", "y_scale", "y_zero", "bias?")
}

/// A parameter with one element, or one for each position of the axis that has `after` axes behind it.
fn along(parameter: Expr, after: usize) -> Expr {
    match parameter.rank() {
        _ if parameter.shape().numel() == 1 => parameter.reshape(Shape::scalar()),
        1 => parameter.unsqueeze(&(1..=after).collect::<Axes>()),
        _ => parameter,
    }
}

/// An operand, and its zero point as i32, which lies as [`along`] has it.
fn with_zero<'g>(args: Args<'_, 'g>, [name, zero]: [&str; 2], after: usize) -> Result<(Expr<'g>, Option<Expr<'g>>)> {
    let x = args.get(name);
    ensure!(x.dtype().is_byte(), "{name} must be i8 or u8, but it is {}", x.ty());
    Ok((x, args.optional(zero).map(|zero| along(zero.cast(DType::I32), after))))
}

fn integer_matmul<'g>(args: Args<'_, 'g>) -> Result<Expr<'g>> {
    let (a, a_zero) = with_zero(args, ["a", "a_zero"], 1)?;
    let (b, b_zero) = with_zero(args, ["b", "b_zero"], 0)?;
    ensure!(a.rank() > 0 && b.rank() > 0, "{} and {} must each have an axis to multiply", a.ty(), b.ty());
    // A vector is a matrix of one row or column, which the result lacks.
    let vectors = [a.rank() == 1, b.rank() == 1];
    let [mut a, mut b] = [(0, a), (1, b)].map(|(side, x)| if vectors[side] { x.unsqueeze(&[side]) } else { x });
    if b.rank() > 2 {
        let batch = Shape::from(&a.shape()[..a.rank() - 2]).broadcast(b.shape()[..b.rank() - 2].into())?;
        [a, b] = [a, b].map(|x| x.broadcast_to(x.shape().splice(0..x.rank() - 2, &batch)));
    }
    let batch: Axes = (0..b.rank() - 2).collect();
    let contract = [a.rank() - 1, batch.len()].map(|axis| Axes::from_elem(axis, 1));
    let dot = Dot { batch: [batch.clone(), batch], contract, wide: true };
    let y = centred_product(&Prim::Dot(dot.into()), [a, b], [a_zero, b_zero]);
    Ok(y.squeeze(&(0..2).filter(|&side| vectors[side]).map(|side| a.rank() - 2 + side).collect::<Axes>()))
}

fn integer_conv<'g>(args: Args<'_, 'g>, of_floats: &Convolution) -> Result<Expr<'g>> {
    let (mut x, x_zero) = with_zero(args, ["x", "x_zero"], 0)?;
    let (w, w_zero) = with_zero(args, ["w", "w_zero"], args.get("w").rank().saturating_sub(2))?;
    let slides = of_floats.slides(x.shape(), w.shape())?;
    let mut conv = primitive(ConvRole::Output, &slides, of_floats.groups);
    // The padding stands for 0, so it holds the zero point.
    if let Some(zero) = x_zero.filter(|&zero| !is_all_zeros(zero)) {
        ensure!(zero.rank() == 0, "x_zero must have one element, but it is {}", args.get("x_zero").ty());
        let high: Shape = slides.iter().map(|slide| slide.high).collect();
        let [low, high] = [conv.pads, high].map(|pads| pads.splice(0..0, &[Dim::ZERO; 2]));
        x = x.pad(low, high, zero.cast_like(x));
        conv.pads = conv.pads.map(|_| Dim::ZERO);
    }
    Ok(centred_product(&Prim::Conv(conv.into()), [x, w], [x_zero, w_zero]))
}

/// Turns integer sums into the quantised result, given the two operands' scales.
fn requantized<'g>(args: Args<'_, 'g>, sums: Expr<'g>, [left, right]: [Expr<'g>; 2]) -> Result<Values<'g>> {
    let zero = args.get("y_zero");
    ensure!(zero.dtype().is_integer(), "y_zero must be an integer, but it is {}", zero.ty());
    let factor = left.widened() * right.widened() / along(args.float("y_scale")?, 1).widened();
    let real = sums.cast_like(factor) * factor.broadcast_to(sums.shape());
    Ok(values![saturated(real, Some(along(zero, 1)), zero.dtype())])
}

impl Composite for IntegerMatMul {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        Ok(values![integer_matmul(args)?])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::integer_matmul([arg("a")?, arg("b")?], [arg("a_zero"), arg("b_zero")])]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "u8[2, 3] in 0..256, i8[3, 4] in -128..128, u8[2] in 0..256, i8[4] in -9..9",
            "u8[n, 2, 3] in 0..256, u8[3] in 0..256, _, u8[] in 0..256",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:MatMulInteger"]
    }
}

impl Composite for QuantizedMatMul {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        requantized(args, integer_matmul(args)?, [along(args.get("a_scale"), 1), along(args.get("b_scale"), 0)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let sums = kernel::integer_matmul([arg("a")?, arg("b")?], [arg("a_zero"), arg("b_zero")]);
        Some(Ok(vec![kernel::requantize(
            &sums,
            [arg("a_scale")?, arg("b_scale")?, arg("y_scale")?],
            0,
            arg("y_zero")?,
        )]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "u8[2, 3] in 0..99, f32[2] in 0.1..0.2, u8[2] in 40..60, i8[3, 4] in -50..50, f32[4] in 0.1..0.2, \
             i8[4] in -9..9, f32[] in 0.5..1, u8[] in 99..140",
            "i8[n, 2, 3] in -50..50, f32[] in 0.1..0.2, i8[], i8[3, 2] in -50..50, f32[] in 0.1..0.2, i8[], \
             f32[] in 0.2..0.3, i8[]",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:QLinearMatMul"]
    }
}

impl Composite for IntegerConv {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        Ok(values![integer_conv(args, &self.of_floats())?])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let zeros = [arg("x_zero"), arg("w_zero")];
        Some(Ok(vec![kernel::integer_conv([arg("x")?, arg("w")?], zeros, None, &self.sliding(), self.groups)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "u8[1, 2, 3, 4] in 0..256, i8[3, 2, 2, 2] in -128..128, u8[] in 0..256, i8[3] in -9..9; pads=[1, 0, 0, 1]",
            "u8[n, 2, l] in 0..256, u8[2, 1, 3] in 0..256; strides=[2], padding=same_upper, groups=2",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:ConvInteger"]
    }
}

impl Composite for QuantizedConv {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let sums = add_per_channel(integer_conv(args, &self.of_floats())?, args.optional("bias"));
        let per_filter = along(args.get("w_scale"), sums.rank().saturating_sub(2));
        requantized(args, sums, [args.get("x_scale").reshape(Shape::scalar()), per_filter])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let zeros = [arg("x_zero"), arg("w_zero")];
        let sums = kernel::integer_conv([arg("x")?, arg("w")?], zeros, arg("bias"), &self.sliding(), self.groups);
        let scales = [arg("x_scale")?, arg("w_scale")?, arg("y_scale")?];
        Some(Ok(vec![kernel::requantize(&sums, scales, sums.shape().len() - 2, arg("y_zero")?)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "u8[1, 2, 3, 4] in 0..99, f32[] in 0.1..0.2, u8[] in 40..60, i8[3, 2, 2, 2] in -50..50, \
             f32[3] in 0.1..0.2, i8[3] in -9..9, f32[] in 1..2, u8[] in 99..140, i32[3] in -999..999; \
             pads=[1, 0, 0, 1]",
            "i8[n, 1, l] in -50..50, f32[] in 0.1..0.2, i8[], i8[2, 1, 3] in -50..50, f32[] in 0.1..0.2, i8[], \
             f32[] in 0.2..0.3, i8[]; padding=same_lower",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:QLinearConv"]
    }
}
