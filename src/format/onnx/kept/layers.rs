//! The standard ops of the activations, norms, softmaxes, losses and random draws.

use super::{Call, Standard, attribute};
use crate::decomp::activation::{Clip, GeGlu, Gelu, LogSigmoid, Relu6};
use crate::decomp::gradient::blocks_gradient;
use crate::decomp::loss::{CrossEntropy, CrossEntropyWithSoftmax, NllLoss, Reduction};
use crate::decomp::norm::{
    BatchNorm, GroupNorm, InstanceNorm, LayerNorm, LpNorm, LpNormalize, MeanVarianceNorm, RmsNorm,
};
use crate::decomp::random::{Bernoulli, Dropout, Multinomial, Normal, Uniform};
use crate::decomp::reduction::softmax::LogSumExp;
use crate::error::Result;
use crate::ir::{Expr, Type, Values};
use crate::shape::{Shape, resolve_axis};
use crate::tensor::DType;

/// The composites whose operands and attributes are those of their ONNX op, each with the opset that it needs.
const ALIKE: &[(&str, i64)] = &[
    ("Acos", 21),
    ("Acosh", 21),
    ("Asin", 21),
    ("Asinh", 21),
    ("Atan", 21),
    ("Atanh", 21),
    ("Celu", 21),
    ("Cosh", 21),
    ("Det", 21),
    ("Einsum", 21),
    ("Elu", 21),
    ("HardSigmoid", 21),
    ("HardSwish", 21),
    ("Hardmax", 21),
    ("LRN", 21),
    ("LeakyRelu", 21),
    ("LogSoftmax", 21),
    ("Mish", 21),
    ("PRelu", 21),
    ("Relu", 21),
    ("Selu", 21),
    ("Shrink", 21),
    ("Sigmoid", 21),
    ("Sinh", 21),
    ("Softmax", 21),
    ("Softplus", 21),
    ("Softsign", 21),
    ("SwiGLU", 28),
    ("Swish", 24),
    ("Tan", 21),
    ("ThresholdedRelu", 21),
];

pub fn standard<'g>(call: Call<'_, 'g>) -> Option<Result<Values<'g>>> {
    alike(call).or_else(|| activation(call)).or_else(|| norm(call)).or_else(|| loss(call)).or_else(|| random(call))
}

fn alike<'g>(call: Call<'_, 'g>) -> Option<Result<Values<'g>>> {
    let source = call.op.sources().iter().find_map(|source| source.strip_prefix("onnx:"))?;
    let &(name, since) = ALIKE.iter().find(|(name, _)| *name == source)?;
    let mut op = call.op(name, since);
    let renamed = |(name, value)| attribute(if name == "lambda" { "lambd" } else { name }, &value);
    op.node.attribute = call.op.attributes().into_iter().filter_map(renamed).collect();
    // ONNX's ops along an axis need one.
    if name.ends_with("max") && call.x().rank() == 0 {
        return call.finish_as(op.on([call.x().flatten()]), call.x().flatten().ty());
    }
    call.finish(op)
}

fn activation<'g>(call: Call<'_, 'g>) -> Option<Result<Values<'g>>> {
    let approximation = |tanh: bool| if tanh { "tanh" } else { "none" };
    if let Some(gelu) = call.op.downcast::<Gelu>() {
        call.finish(call.op("Gelu", 21).text("approximate", approximation(gelu.tanh)))
    } else if let Some(geglu) = call.op.downcast::<GeGlu>() {
        call.finish(call.op("GeGLU", 29).text("approximate", approximation(geglu.tanh)))
    } else if blocks_gradient(call.op) {
        if call.op.overrides_gradient() {
            call.args.builder().lose_gradient(call.op);
        }
        call.finish(call.op("Identity", 21))
    } else if call.op.downcast::<Relu6>().is_some() {
        let bound = |value: i32| call.args.builder().scalar(call.x().dtype(), value);
        call.finish(call.op("Clip", 21).on([call.x(), bound(0), bound(6)]))
    } else if call.op.downcast::<LogSigmoid>().is_some() {
        Some(call.finish(call.op("Softplus", 21).on([-call.x()]))?.map(|results| crate::values![-results[0]]))
    } else {
        call.op.downcast::<Clip>()?;
        let bounds = [1, 2].map(|position| call.args.optional(position));
        let single = bounds.iter().flatten().all(|bound| bound.shape().numel() == 1).then_some(bounds)?;
        let [low, high] = single.map(|bound| bound.map(|bound| bound.reshape(Shape::scalar()).cast_like(call.x())));
        call.finish_as(call.op("Clip", 21).on([Some(call.x()), low, high]), call.x().ty())
    }
}

/// x, and its scale and bias in its dtype. ONNX needs them where we take them as optional.
fn affine<'g>(call: Call<'_, 'g>, x: Expr<'g>, shape: Shape) -> [Expr<'g>; 3] {
    let [scale, bias] = [1, 2].map(|position| {
        let neutral = || x.builder().full(Type::new(x.dtype(), shape), i64::from(position == 1));
        call.args.optional(position).map_or_else(neutral, |weight| weight.cast_like(x))
    });
    [x, scale, bias]
}

/// A norm over channels, which ONNX has at axis 1. It gives y alone unless `more` lists further results.
fn per_channel<'g>(call: Call<'_, 'g>, op: Standard<'g>, channels_last: bool, more: &[Type]) -> Result<Values<'g>> {
    let whole = if call.x().rank() == 1 { call.x().unsqueeze(&[1]) } else { call.x() };
    let channel = if channels_last { whole.rank() - 1 } else { 1 };
    let moved = whole.move_axis(channel, 1);
    let x = if moved.rank() == 2 && op.node.op_type != "BatchNormalization" { moved.unsqueeze(&[2]) } else { moved };
    let stored = call.args.all().iter().skip(3).flatten().copied();
    let inputs = affine(call, x, [x.dim(1)].into()).into_iter().chain(stored);
    let mut results = op.on(inputs).giving(x.builder(), &[&[x.ty()], more].concat())?;
    results[0] = results[0].reshape(moved.shape()).move_axis(1, channel);
    Ok(results)
}

fn norm<'g>(call: Call<'_, 'g>) -> Option<Result<Values<'g>>> {
    // Unless told, ONNX takes the statistics of f64 in f32.
    let stashing =
        |op: Standard<'g>| if call.x().dtype() == DType::F64 { op.dtype("stash_type", DType::F64) } else { op };
    let trailing = |axis: i64| Some(Shape::from(&call.x().shape()[resolve_axis(axis, call.x().rank()).ok()?..]));
    if let Some(norm) = call.op.downcast::<InstanceNorm>() {
        Some(per_channel(call, call.op("InstanceNormalization", 21).with("epsilon", &norm.epsilon), false, &[]))
    } else if let Some(norm) = call.op.downcast::<GroupNorm>() {
        let op = call.op("GroupNormalization", 21).with("epsilon", &norm.epsilon).with("num_groups", &norm.groups);
        Some(per_channel(call, stashing(op), norm.channels_last, &[]))
    } else if let Some(norm) = call.op.downcast::<BatchNorm>() {
        let op = call.op("BatchNormalization", 21).with("epsilon", &norm.epsilon).with("momentum", &norm.momentum);
        Some(per_channel(call, op.with("training_mode", &norm.training), norm.channels_last, &call.types[1..]))
    } else if let Some(norm) = call.op.downcast::<LayerNorm>() {
        let [x, scale, bias] = affine(call, call.x(), trailing(norm.axis)?);
        let op = call.op("LayerNormalization", 21).with("axis", &norm.axis).with("epsilon", &norm.epsilon);
        let op = op.on([Some(x), Some(scale), call.args.optional(2).and(Some(bias))]);
        // Its statistics cannot be f64.
        if x.dtype() == DType::F64 { call.finish_as(op, x.ty()) } else { call.finish(op) }
    } else if let Some(norm) = call.op.downcast::<RmsNorm>() {
        let [x, scale, _] = affine(call, call.x(), trailing(norm.axis)?);
        call.finish(
            stashing(call.op("RMSNormalization", 23))
                .on([x, scale])
                .with("axis", &norm.axis)
                .with("epsilon", &norm.epsilon),
        )
    } else if let Some(norm) = call.op.downcast::<MeanVarianceNorm>().filter(|norm| !norm.axes.is_empty()) {
        let epsilon = Some(norm.epsilon).filter(|&epsilon| epsilon as f32 != 1e-9);
        let op = call.op("MeanVarianceNormalization", if epsilon.is_some() { 29 } else { 21 });
        call.finish(op.with("axes", &norm.axes).with("epsilon", &epsilon))
    } else if let Some(norm) = call.op.downcast::<LpNormalize>().filter(|norm| [1.0, 2.0].contains(&norm.p)) {
        call.finish(call.op("LpNormalization", 21).with("axis", &norm.axis).with("p", &(norm.p as i64)))
    } else if let Some(norm) = call.op.downcast::<LpNorm>().filter(|norm| pools(norm, call.x().rank())) {
        call.finish(call.op("GlobalLpPool", 21).with("p", &(norm.p as i64)))
    } else if let Some(norm) = call.op.downcast::<LpNorm>().filter(|norm| [1.0, 2.0].contains(&norm.p)) {
        reduction(call, if norm.p == 1.0 { "ReduceL1" } else { "ReduceL2" }, &norm.axes, norm.keep_dims)
    } else {
        let sum = call.op.downcast::<LogSumExp>()?;
        reduction(call, "ReduceLogSumExp", &sum.axes, sum.keep_dims)
    }
}

/// Whether a norm that no reduction computes is a pool over all spatial axes.
fn pools(norm: &LpNorm, rank: usize) -> bool {
    norm.p > 2.0 && norm.p.fract() == 0.0 && norm.keep_dims && rank > 2 && norm.axes.iter().copied().eq(2..rank as i64)
}

fn reduction<'g>(call: Call<'_, 'g>, name: &str, axes: &[i64], keep_dims: bool) -> Option<Result<Values<'g>>> {
    let op = call.op(name, 21).on([call.x(), call.args.builder().sizes(axes)]).with("keepdims", &keep_dims);
    call.finish(op.with("noop_with_empty_axes", &axes.is_empty().then_some(true)))
}

fn loss<'g>(call: Call<'_, 'g>) -> Option<Result<Values<'g>>> {
    let op = |name: &str, reduction: Reduction, ignored: &Option<i64>| {
        let reduction = if reduction == Reduction::None { "none" } else { reduction.name() };
        let inputs = [Some(call.x()), Some(call.args.get(1).cast(DType::I64)), call.args.optional(2)];
        call.op(name, 21).on(inputs).text("reduction", reduction).with("ignore_index", ignored)
    };
    if let Some(loss) = call.op.downcast::<CrossEntropy>() {
        return call.finish(op("SoftmaxCrossEntropyLoss", loss.reduction, &loss.ignore_index));
    }
    if let Some(loss) = call.op.downcast::<NllLoss>() {
        return call.finish(op("NegativeLogLikelihoodLoss", loss.reduction, &loss.ignore_index));
    }
    let loss = call.op.downcast::<CrossEntropyWithSoftmax>().filter(|loss| loss.use_softmax && !loss.soft_label)?;
    let (axis, last) = (resolve_axis(loss.axis, call.x().rank()).ok()?, call.x().rank() - 1);
    let classes_last = call.x().move_axis(axis, last);
    let (rows, labels) = (classes_last.flatten_around(last), call.args.get(1).flatten().cast(DType::I64));
    let op = op("SoftmaxCrossEntropyLoss", Reduction::None, &loss.ignore_index).on([rows, labels]);
    let results = op.giving(rows.builder(), &[Type::new(rows.dtype(), labels.shape()), rows.ty()]);
    Some(results.map(|results| {
        crate::values![results[1].exp().reshape(classes_last.shape()).move_axis(last, axis), results[0]]
    }))
}

fn random<'g>(call: Call<'_, 'g>) -> Option<Result<Values<'g>>> {
    let seeded = |name: &str, seed: Option<u64>| call.op(name, 21).with("seed", &seed.map(|seed| seed as f64));
    let like = || [call.args.builder().full(call.types[0], 0)];
    if let Some(draw) = call.op.downcast::<Uniform>() {
        call.finish(seeded("RandomUniformLike", draw.seed).on(like()).with("low", &draw.low).with("high", &draw.high))
    } else if let Some(draw) = call.op.downcast::<Normal>() {
        call.finish(seeded("RandomNormalLike", draw.seed).on(like()).with("mean", &draw.mean).with("scale", &draw.std))
    } else if let Some(draw) = call.op.downcast::<Bernoulli>() {
        call.finish(seeded("Bernoulli", draw.seed).dtype("dtype", draw.dtype))
    } else if let Some(draw) = call.op.downcast::<Multinomial>() {
        call.finish(seeded("Multinomial", draw.seed).dtype("dtype", draw.dtype).with("sample_size", &draw.samples))
    } else {
        let dropout = call.op.downcast::<Dropout>()?;
        let training = call.args.optional(2).unwrap_or_else(|| call.args.builder().scalar(DType::Bool, true));
        call.finish(call.op("Dropout", 21).on([call.x(), call.args.get(1), training]).with("seed", &dropout.seed))
    }
}
