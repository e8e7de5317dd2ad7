//! The standard ops of the products, windows, images and sequences.

use super::{Call, Standard};
use crate::decomp::image::conv::{CausalConv, ConvTranspose, Convolution, add_per_channel};
use crate::decomp::image::pool::{AdaptivePool, AvgPool, Indices, LpPool, MaxPool};
use crate::decomp::image::region::{RoiAlign, RoiPool};
use crate::decomp::image::resize::{Coordinates, Resize};
use crate::decomp::image::sample::{AffineGrid, DeformConv, GridSample};
use crate::decomp::image::window::{Padding, per_axis};
use crate::decomp::indexing::layout::{Extend, pad_constant};
use crate::decomp::linalg::matmul::{Gemm, GroupedMatMul};
use crate::decomp::quantization::quantize::{Dequantize, Quantize};
use crate::decomp::reduction::order::TopK;
use crate::decomp::sequence::attention::{Attention, RotaryEmbedding, Scores};
use crate::decomp::sequence::fourier::{Dft, Stft};
use crate::decomp::sequence::linear_attention::LinearAttention;
use crate::decomp::sequence::recurrent::{GateFunction, Gru, Lstm, Rnn};
use crate::error::Result;
use crate::ir::{Attr, AttrValue, Type, Values};
use crate::shape::Dim;
use crate::tensor::{DType, Tensor};
use crate::values;

pub fn standard<'g>(call: Call<'_, 'g>) -> Option<Result<Values<'g>>> {
    if let Some(conv) = call.op.downcast::<ConvTranspose>() {
        return Some(conv_transpose(call, conv));
    }
    let op = [product, pool, image, attention, recurrent, other].iter().find_map(|family| family(call))?;
    call.finish(op)
}

impl Call<'_, '_> {
    /// An attribute that the composites of a family share.
    fn shared<T: AttrValue>(self, name: &str) -> Option<T> {
        Attr::find(&self.op.attributes(), name).ok()?
    }
}

/// An op with the attributes of the call's sliding window.
fn windowed<'g>(call: Call<'_, 'g>, name: &str) -> Standard<'g> {
    let list = |name: &str| call.shared::<Vec<i64>>(name);
    // Only from opset 22 is a window dropped that would start in the padding.
    let since = if call.shared("ceil") == Some(true) { 22 } else { 21 };
    let op = call.op(name, since).with("strides", &list("strides")).with("dilations", &list("dilations"));
    let op = op.with("kernel_shape", &list("kernel")).with("group", &call.shared::<i64>("groups"));
    match call.shared("padding").unwrap_or(Padding::Explicit) {
        Padding::Explicit => op.with("pads", &list("pads")).with("ceil_mode", &call.shared::<bool>("ceil")),
        same => op.text("auto_pad", &same.name().to_uppercase()),
    }
}

fn product<'g>(call: Call<'_, 'g>) -> Option<Standard<'g>> {
    Some(if let Some(gemm) = call.op.downcast::<Gemm>() {
        let op = call
            .op("Gemm", if call.x().rank() == 2 { 21 } else { 29 })
            .with("alpha", &gemm.alpha)
            .with("beta", &gemm.beta);
        op.with("transA", &gemm.transpose_a).with("transB", &gemm.transpose_b)
    } else if let Some(product) = call.op.downcast::<GroupedMatMul>() {
        call.op("GroupedMatMul", 29).with("transB", &product.transpose)
    } else if call.op.downcast::<Convolution>().is_some() {
        windowed(call, "Conv")
    } else if let Some(conv) = call.op.downcast::<DeformConv>() {
        windowed(call, "DeformConv").with("offset_group", &conv.offset_groups)
    } else {
        let conv = call.op.downcast::<CausalConv>()?;
        let dilation = Some(conv.dilation).filter(|&dilation| dilation != 1);
        let op = call.op("CausalConvWithState", if dilation.is_some() { 29 } else { 27 }).with("dilation", &dilation);
        op.text("activation", if conv.silu { "silu" } else { "none" })
    })
}

/// Runtimes refuse, or disagree on, a result that reaches past what the kernel writes. There the standard op writes
/// that much, and the padding and the bias follow it.
fn conv_transpose<'g>(call: Call<'_, 'g>, conv: &ConvTranspose) -> Result<Values<'g>> {
    let [x, w] = [0, 1].map(|position| call.args.get(position));
    let result = call.types[0];
    let count = x.rank() - 2;
    let strides = per_axis("strides", &conv.strides, count, 1)?;
    let dilations = per_axis("dilations", &conv.dilations, count, 1)?;
    let extra = per_axis("extra", &conv.extra, count, 0)?;
    let pads = per_axis("pads", &conv.pads, 2 * count, 0)?;
    let is_explicit = conv.padding == Padding::Explicit && conv.size.is_empty();

    let mut is_standard = conv.size.is_static();
    let mut written = result.shape;
    let mut low = result.shape.map(|_| Dim::ZERO);
    for (spatial, axis) in (2..x.rank()).enumerate() {
        let size = (x.dim(axis) - 1) * strides[spatial] + (w.dim(axis) - 1) * dilations[spatial] + 1;
        let cut = size + extra[spatial] - result.shape[axis];
        is_standard &= match is_explicit {
            true => extra[spatial] < strides[spatial],
            false => extra[spatial] == 0 && Dim::ZERO.surely_at_most(cut),
        };
        let near = match conv.size.is_empty() {
            _ if is_explicit => pads[spatial].into(),
            true => conv.padding.near_share(cut),
            false => conv.padding.near_share(cut.maximum(0)),
        };
        written = written.with(axis, size);
        low = low.with(axis, -near);
    }
    if is_standard {
        let op = windowed(call, "ConvTranspose").with("output_padding", &conv.extra).with("output_shape", &conv.size);
        return op.giving(x.builder(), &[result]);
    }
    let op = call.op("ConvTranspose", 21).on([x, w]).with("strides", &strides).with("dilations", &dilations);
    let y = op.with("group", &conv.groups).giving(x.builder(), &[Type::new(result.dtype, written)])?[0];
    let high = (0..x.rank()).map(|axis| result.shape[axis] - written[axis] - low[axis]).collect();
    Ok(values![add_per_channel(pad_constant(y, low, high, 0)?.widened(), call.args.optional(2))])
}

fn pool<'g>(call: Call<'_, 'g>) -> Option<Standard<'g>> {
    Some(if let Some(pool) = call.op.downcast::<MaxPool>() {
        windowed(call, "MaxPool").with("storage_order", &(pool.indices == Indices::ColumnMajor))
    } else if let Some(pool) = call.op.downcast::<AvgPool>() {
        windowed(call, "AveragePool").with("count_include_pad", &pool.count_padding)
    } else if let Some(pool) = call.op.downcast::<LpPool>().filter(|pool| pool.p.fract() == 0.0) {
        windowed(call, "LpPool").with("p", &(pool.p as i64))
    } else {
        let pool = call.op.downcast::<AdaptivePool>()?;
        if pool.sizes.iter().all(|&size| size == 1) {
            return Some(call.op(if pool.max { "GlobalMaxPool" } else { "GlobalAveragePool" }, 21));
        }
        let tile = |(&input, &output): (&Dim, &Dim)| (input / output).known().filter(|_| input % output == 0);
        let kernel: Vec<i64> = call.x().shape()[2..].iter().zip(pool.sizes.dims()).map(tile).collect::<Option<_>>()?;
        call.op(if pool.max { "MaxPool" } else { "AveragePool" }, 21)
            .with("kernel_shape", &kernel)
            .with("strides", &kernel)
    })
}

fn image<'g>(call: Call<'_, 'g>) -> Option<Standard<'g>> {
    let builder = call.args.builder();
    Some(
        if let Some(resize) =
            call.op.downcast::<Resize>().filter(|resize| resize.coordinates != Coordinates::TfHalfPixel)
        {
            let floats = |list: &[f64]| {
                (!list.is_empty())
                    .then(|| builder.constant(Tensor::from_scalars(DType::F32, &[list.len()], list.iter().copied())))
            };
            let sizes = (!resize.sizes.is_empty()).then(|| builder.sizes(resize.sizes));
            call.op("Resize", 21)
                .on([Some(call.x()), floats(&resize.crop), floats(&resize.scales), sizes])
                .with("axes", &resize.axes)
                .with("keep_aspect_ratio_policy", &sizes.and(Some(resize.fit)))
                .with("mode", &resize.mode)
                .with("coordinate_transformation_mode", &resize.coordinates)
                .with("nearest_mode", &resize.rounding)
                .with("cubic_coeff_a", &resize.cubic_a)
                .with("antialias", &resize.antialias)
                .with("exclude_outside", &resize.exclude_outside)
                .with("extrapolation_value", &resize.extrapolation)
        } else if let Some(sample) = call.op.downcast::<GridSample>() {
            let op = call.op("GridSample", 21).with("mode", &sample.mode).with("padding_mode", &sample.outside);
            op.with("align_corners", &sample.align_corners)
        } else if let Some(grid) = call.op.downcast::<AffineGrid>() {
            let size = builder.sizes(grid.sizes.splice(0..0, &[call.x().dim(0), Dim::ONE]));
            call.op("AffineGrid", 21).on([call.x(), size]).with("align_corners", &grid.align_corners)
        } else if let Some(align) = call.op.downcast::<RoiAlign>() {
            call.op("RoiAlign", 21)
                .on([call.x(), call.args.get(1), call.args.get(2).cast(DType::I64)])
                .with("output_height", &align.height)
                .with("output_width", &align.width)
                .with("sampling_ratio", &align.samples)
                .with("spatial_scale", &align.scale)
                .text(
                    "coordinate_transformation_mode",
                    if align.half_pixel { "half_pixel" } else { "output_half_pixel" },
                )
                .text("mode", if align.max { "max" } else { "avg" })
        } else if let Some(pool) = call.op.downcast::<RoiPool>() {
            call.op("MaxRoiPool", 21)
                .with("pooled_shape", &vec![pool.height, pool.width])
                .with("spatial_scale", &pool.scale)
        } else {
            let extend = call.op.downcast::<Extend>()?;
            call.op("Pad", 21)
                .on([call.x(), builder.sizes(extend.high.splice(0..0, &extend.low))])
                .with("mode", &extend.mode)
        },
    )
}

fn attention<'g>(call: Call<'_, 'g>) -> Option<Standard<'g>> {
    let packed = |heads: usize| Some(heads).filter(|_| call.x().rank() == 3);
    Some(if let Some(attention) = call.op.downcast::<Attention>() {
        let keys = |position| call.args.optional(position).map_or(Dim::ZERO, |keys| keys.dim(keys.rank() - 2));
        let short_mask = call.args.optional(3).is_some_and(|mask| mask.shape().last() != Some(&(keys(1) + keys(4))));
        let windowed = attention.before.or(attention.after).is_some();
        let since = if windowed { 25 } else { 23 + i64::from(short_mask || call.args.optional(6).is_some()) };
        let mut op = call
            .op("Attention", since)
            .with("scale", &attention.scale)
            .with("is_causal", &attention.causal)
            .with("left_window_size", &attention.before)
            .with("right_window_size", &attention.after)
            .with("softcap", &attention.softcap)
            .with("q_num_heads", &packed(attention.heads))
            .with("kv_num_heads", &packed(attention.kv_heads))
            .with("qk_matmul_output_mode", &Scores::ALL[1..].iter().position(|&stage| stage == attention.scores));
        if attention.scores != Scores::None && call.args.optional(4).is_none() {
            op.node.output = ["y", "", "", "scores"].map(String::from).into();
        }
        op
    } else if let Some(rotary) = call.op.downcast::<RotaryEmbedding>() {
        let turned = (*call.args.get(1).shape().last()? * 2).known()?;
        let op = call.op("RotaryEmbedding", 23).with("num_heads", &packed(rotary.heads));
        op.with("interleaved", &rotary.interleaved).with("rotary_embedding_dim", &turned)
    } else {
        let linear = call.op.downcast::<LinearAttention>()?;
        let given = |position| usize::from(call.args.optional(position).is_some());
        call.op("LinearAttention", if linear.states || linear.v_heads != linear.k_heads { 29 } else { 27 })
            .text("update_rule", ["linear", "gated", "delta", "gated_delta"][given(4) + 2 * given(5)])
            .with("q_num_heads", &linear.q_heads)
            .with("kv_num_heads", &linear.k_heads)
            .with("v_num_heads", &Some(linear.v_heads).filter(|&heads| heads != linear.k_heads))
            .with("scale", &linear.scale)
    })
}

fn recurrent<'g>(call: Call<'_, 'g>) -> Option<Standard<'g>> {
    let op = if let Some(gru) = call.op.downcast::<Gru>() {
        call.op("GRU", 21).with("linear_before_reset", &gru.linear_before_reset)
    } else if let Some(lstm) = call.op.downcast::<Lstm>() {
        call.op("LSTM", 21).with("input_forget", &lstm.couple_gates)
    } else {
        call.op.downcast::<Rnn>().map(|_| call.op("RNN", 21))?
    };
    let gates: Vec<GateFunction> = call.shared("gates")?;
    let parameters = |name: &str, which: usize| {
        let given: Vec<f64> = call.shared(name).unwrap_or_default();
        let taken = gates.iter().enumerate().filter(|(_, gate)| gate.defaults()[which].is_some());
        taken.map(|(position, _)| given.get(position).copied().unwrap_or(0.0)).collect::<Vec<_>>()
    };
    Some(
        op.with("hidden_size", &call.args.get(2).dim(2).known()?)
            .with("direction", &call.shared::<String>("direction"))
            .with("layout", &call.shared::<bool>("batch_first"))
            .with("clip", &call.shared::<Option<f64>>("clip"))
            .with("activations", &gates)
            .with("activation_alpha", &parameters("alphas", 0))
            .with("activation_beta", &parameters("betas", 1)),
    )
}

fn other<'g>(call: Call<'_, 'g>) -> Option<Standard<'g>> {
    let size = |size: Dim| call.args.builder().size(size);
    Some(if let Some(top) = call.op.downcast::<TopK>() {
        call.op("TopK", 21).on([call.x(), size(top.k).flatten()]).with("axis", &top.axis).with("largest", &top.largest)
    } else if let Some(dft) = call.op.downcast::<Dft>() {
        let op = call.op("DFT", 21).on([Some(call.x()), dft.length.map(size), Some(size(dft.axis.into()))]);
        op.with("inverse", &dft.inverse).with("onesided", &dft.onesided)
    } else if let Some(stft) = call.op.downcast::<Stft>() {
        let inputs = [Some(call.x()), Some(size(stft.step)), call.args.optional(1), Some(size(stft.length))];
        call.op("STFT", 21).on(inputs).with("onesided", &stft.onesided)
    } else if let Some(quantize) = call.op.downcast::<Quantize>() {
        let mixed = quantize.precision.is_some() || call.x().dtype() != call.args.get(1).dtype();
        let op = call.op("QuantizeLinear", if mixed { 23 } else { 21 }).dtype("output_dtype", quantize.dtype);
        let op = op.with("axis", &quantize.axis).with("block_size", &quantize.block);
        quantize.precision.into_iter().fold(op, |op, precision| op.dtype("precision", precision))
    } else {
        let dequantize = call.op.downcast::<Dequantize>()?;
        let op = match dequantize.dtype == call.args.get(1).dtype() {
            true => call.op("DequantizeLinear", 21),
            false => call.op("DequantizeLinear", 23).dtype("output_dtype", dequantize.dtype),
        };
        op.with("axis", &dequantize.axis).with("block_size", &dequantize.block)
    })
}
