//! The ops with a sliding window: convolutions and pools.

use super::attributes::{Flag, Required, Spelling, Spelt, Whole, Words};
use super::node::{Node, one};
use super::standard::{KeptCall, Standard, Written};
use super::table::Table;
use crate::decomp::image::conv::{CausalConv, ConvTranspose, Convolution, add_per_channel, sum_blocks};
use crate::decomp::image::pool::{AdaptivePool, AvgPool, Indices, LpPool, MaxPool};
use crate::decomp::image::sample::DeformConv;
use crate::decomp::image::unpool::MaxUnpool;
use crate::decomp::image::window::{Padding, Window, per_axis, spatial};
use crate::decomp::indexing::pad::pad_constant;
use crate::decomp::norm::LpNorm;
use crate::decomp::quantization::products::{IntegerConv, QuantizedConv};
use crate::error::{Result, ensure};
use crate::ir::{Attr, AttrValue, Expr, Type, Values};
use crate::shape::{Dim, Guard, Shape};
use crate::values;

const AUTO_PAD: Words<Padding> = Words(&[
    ("NOTSET", Padding::Explicit),
    ("", Padding::Explicit),
    ("VALID", Padding::Explicit),
    ("SAME_UPPER", Padding::SameUpper),
    ("SAME_LOWER", Padding::SameLower),
]);

fn pads_itself(n: &Node) -> Result<bool> {
    Ok(n.get::<String>("auto_pad")?.is_some_and(|mode| !matches!(&mode[..], "NOTSET" | "")))
}

/// Amounts of padding, which `auto_pad` excludes unless they are zeros.
struct Pads;

impl Spelling<Vec<i64>> for Pads {
    fn read(&self, n: &Node, name: &str) -> Result<Option<Vec<i64>>> {
        let pads: Vec<i64> = n.list(name)?;
        if !pads_itself(n)? {
            return Ok(Some(pads));
        }
        let are_zeros = pads.iter().all(|&pad| pad == 0);
        ensure!(are_zeros, "it has both auto_pad and the pads {pads:?}, which exclude each other");
        Ok(None)
    }

    fn write(&self, pads: &Vec<i64>) -> Attr {
        pads.to_attr()
    }
}

/// A flag that `auto_pad` overrides: its formulas give the same size in either mode.
struct CeilMode;

impl Spelling<bool> for CeilMode {
    fn read(&self, n: &Node, name: &str) -> Result<Option<bool>> {
        Ok(Some(n.flag(name, false)? && !pads_itself(n)?))
    }

    fn write(&self, ceil: &bool) -> Attr {
        ceil.to_attr()
    }
}

/// `attributes!`, with those of a window added to each op's own.
macro_rules! windows {
    ($($Op:ident { $($own:tt)* })*) => {
        attributes! {$(
            $Op {
                strides: "strides",
                dilations: "dilations",
                padding: "auto_pad" as AUTO_PAD,
                pads: "pads" as Pads,
                $($own)*
            }
        )*}
    };
}

windows! {
    AvgPool {
        kernel: "kernel_shape" as Required,
        ceil: "ceil_mode" as CeilMode,
        count_padding: "count_include_pad" as Flag,
    }
    ConvTranspose { groups: "group", extra: "output_padding", size: "output_shape" }
    Convolution { groups: "group" }
    IntegerConv { groups: "group" }
    LpPool { kernel: "kernel_shape" as Required, ceil: "ceil_mode" as CeilMode, p: "p" as Whole }
    MaxPool { kernel: "kernel_shape" as Required, ceil: "ceil_mode" as CeilMode }
    QuantizedConv { groups: "group" }
}

attributes! {
    CausalConv {
        dilation: "dilation",
        silu: "activation" as Words(&[("none", false), ("silu", true), ("swish", true)]),
    }
    DeformConv {
        strides: "strides",
        dilations: "dilations",
        pads: "pads",
        groups: "group",
        offset_groups: "offset_group",
    }
    MaxUnpool { kernel: "kernel_shape" as Required, strides: "strides", pads: "pads" }
}

pub fn declare(ops: &mut Table) {
    ops.op("CausalConvWithState", |n| n.call(CausalConv::read(n)?)).writes(write_causal_conv).since(27);
    ops.op("Col2Im", col2im);
    ops.op("Conv", |n| n.call(convolution::<Convolution>(n, 1)?))
        .writes(|conv: &Convolution, call| call.finish(windowed(conv, conv.padding, call)));
    ops.op("ConvInteger", |n| n.call(convolution::<IntegerConv>(n, 1)?))
        .writes(|conv: &IntegerConv, call| call.finish(windowed(conv, conv.padding, call)));
    ops.op("ConvTranspose", conv_transpose).writes(|conv: &ConvTranspose, call| Some(write_conv_transpose(conv, call)));
    ops.op("DeformConv", |n| n.call(convolution::<DeformConv>(n, 1)?)).writes_alike::<DeformConv>();
    ops.op("QLinearConv", |n| n.call(convolution::<QuantizedConv>(n, 3)?))
        .writes(|conv: &QuantizedConv, call| call.finish(windowed(conv, conv.padding, call)));

    ops.op("GlobalAveragePool", |n| n.call(AdaptivePool::default()))
        .writes(|pool: &AdaptivePool, call| write_global_pool(pool, call, false));
    ops.op("GlobalLpPool", global_lp_pool).writes(write_global_lp_pool);
    ops.op("GlobalMaxPool", |n| n.call(AdaptivePool { max: true, ..AdaptivePool::default() }))
        .writes(|pool: &AdaptivePool, call| write_global_pool(pool, call, true));
    ops.op("AveragePool", average_pool)
        .writes(|pool: &AvgPool, call| call.finish(pooled(pool, pool.padding, pool.ceil, call)))
        .writes(|pool: &AdaptivePool, call| write_tiled_pool(pool, call, false));
    ops.op("LpPool", |n| n.call(LpPool::read(n)?)).writes(write_lp_pool);
    ops.op("MaxPool", max_pool)
        .writes(write_max_pool)
        .writes(|pool: &AdaptivePool, call| write_tiled_pool(pool, call, true));
    ops.op("MaxUnpool", max_unpool).writes(write_max_unpool);
}

/// The attributes of a convolution whose weights are this input.
pub fn convolution<Op: Spelt>(n: &Node, weights: usize) -> Result<Op> {
    check_kernel(n, n.input(weights)?)?;
    Op::read(n)
}

/// `kernel_shape` only repeats the weights' sizes.
pub fn check_kernel(n: &Node, w: Expr) -> Result<()> {
    let stated: Vec<i64> = n.list("kernel_shape")?;
    let kernel = spatial(w.shape())?;
    let cause = || format!("kernel_shape is {stated:?}, but the weights are {}", w.ty());
    ensure!(stated.is_empty() || stated.len() == kernel.len(), "{}", cause());
    for (&stated, &size) in stated.iter().zip(kernel) {
        n.builder.require(Guard::Equal(stated.into(), size), cause)?;
    }
    Ok(())
}

/// An op with either `auto_pad` or the attributes that it excludes.
fn windowed<'g>(op: &impl Spelt, padding: Padding, call: KeptCall<'_, 'g>) -> Standard<'g> {
    call.standard_of(op).without(if padding == Padding::Explicit { &["auto_pad"] } else { &["pads", "ceil_mode"] })
}

/// Only from opset 22 is a window dropped that would start in the padding.
fn pooled<'g>(op: &impl Spelt, padding: Padding, ceil: bool, call: KeptCall<'_, 'g>) -> Standard<'g> {
    windowed(op, padding, call).since_if(ceil, 22)
}

fn conv_transpose<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let mut conv: ConvTranspose = convolution(n, 1)?;
    // Some exporters put the batch and the channels first.
    if conv.size.len() == n.x()?.rank() {
        conv.size = spatial(conv.size)?.into();
    }
    n.call(conv)
}

/// Runtimes refuse, or disagree on, a result that reaches past what the kernel writes. There the standard op writes
/// that much, and the padding and the bias follow it.
fn write_conv_transpose<'g>(conv: &ConvTranspose, call: KeptCall<'_, 'g>) -> Result<Values<'g>> {
    let [x, w] = ["x", "w"].map(|name| call.args.get(name));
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
        return windowed(conv, conv.padding, call).giving(&[result]);
    }
    let op = call.standard().on([x, w]).with("strides", &strides).with("dilations", &dilations);
    let y = op.with("group", &conv.groups).giving(&[Type::new(result.dtype, written)])?[0];
    let high = (0..x.rank()).map(|axis| result.shape[axis] - written[axis] - low[axis]).collect();
    Ok(values![add_per_channel(pad_constant(y, low, high, 0)?.widened(), call.args.optional("bias"))])
}

fn write_causal_conv<'g>(conv: &CausalConv, call: KeptCall<'_, 'g>) -> Written<'g> {
    let dilation = Some(conv.dilation).filter(|&dilation| dilation != 1);
    call.finish(call.standard_of(conv).without(&["dilation"]).with_since(29, "dilation", dilation))
}

fn col2im<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let window = Window {
        strides: &n.list("strides")?,
        dilations: &n.list("dilations")?,
        pads: &n.list("pads")?,
        padding: Padding::Explicit,
        ceil: false,
    };
    one(sum_blocks(n.x()?, &n.shape(1)?, &n.shape(2)?, &window)?)
}

fn average_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let pool = AvgPool::read(n)?;
    let is_sparse = pool.strides.iter().zip(&pool.dilations).any(|(&stride, &dilation)| stride > 1 && dilation > 1);
    // ONNX's own tests count the overhang here, ONNX Runtime does not, and PyTorch has no such pool.
    if pool.ceil && pool.count_padding && is_sparse {
        return Err(
            n.refuse("dilations with ceil_mode and count_include_pad, on whose divisor ONNX's runtimes disagree")
        );
    }
    n.call(pool)
}

fn write_lp_pool<'g>(pool: &LpPool, call: KeptCall<'_, 'g>) -> Written<'g> {
    call.finish((pool.p.fract() == 0.0).then(|| pooled(pool, pool.padding, pool.ceil, call))?)
}

fn max_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let order = if n.flag("storage_order", false)? { Indices::ColumnMajor } else { Indices::RowMajor };
    n.call(MaxPool { indices: if n.wants(1) { order } else { Indices::None }, ..MaxPool::read(n)? })
}

fn write_max_pool<'g>(pool: &MaxPool, call: KeptCall<'_, 'g>) -> Written<'g> {
    let op = pooled(pool, pool.padding, pool.ceil, call);
    call.finish(op.with("storage_order", &(pool.indices == Indices::ColumnMajor)))
}

fn max_unpool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let shape = n.optional(2).map(|_| n.shape(2)).transpose()?;
    n.call_on(MaxUnpool { shape, ..MaxUnpool::read(n)? }, &[n.optional(0), n.optional(1)])
}

fn write_max_unpool<'g>(unpool: &MaxUnpool, call: KeptCall<'_, 'g>) -> Written<'g> {
    let shape = unpool.shape.map(|shape| call.builder().sizes(shape));
    call.finish(call.standard_of(unpool).on([Some(call.x()), Some(call.args.get("indices")), shape]))
}

fn write_global_pool<'g>(pool: &AdaptivePool, call: KeptCall<'_, 'g>, max: bool) -> Written<'g> {
    call.finish((pool.max == max && pool.sizes.iter().all(|&size| size == 1)).then(|| call.standard())?)
}

/// An adaptive pool whose windows are of one known size. The global pools are tried first.
fn write_tiled_pool<'g>(pool: &AdaptivePool, call: KeptCall<'_, 'g>, max: bool) -> Written<'g> {
    let tile = |(&input, &output): (&Dim, &Dim)| (input / output).known().filter(|_| input % output == 0);
    let kernel: Vec<i64> = call.x().shape()[2..].iter().zip(pool.sizes.dims()).map(tile).collect::<Option<_>>()?;
    call.finish((pool.max == max).then(|| call.standard())?.with("kernel_shape", &kernel).with("strides", &kernel))
}

fn spatial_axes(shape: Shape) -> Vec<i64> {
    (2..shape.rank() as i64).collect()
}

fn global_lp_pool<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.call(LpNorm { p: n.or("p", 2.0)?, axes: spatial_axes(n.x()?.shape()), keep_dims: true })
}

/// For the norms that no reduction computes.
fn write_global_lp_pool<'g>(norm: &LpNorm, call: KeptCall<'_, 'g>) -> Written<'g> {
    let is_pool = norm.keep_dims && !norm.axes.is_empty() && norm.axes == spatial_axes(call.x().shape());
    let op = (is_pool && norm.p > 2.0 && norm.p.fract() == 0.0).then(|| call.standard())?;
    call.finish(op.with("p", &(norm.p as i64)))
}
