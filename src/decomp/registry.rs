//! The list of composites. The text form, `check`, the snapshots and the operator reference all come from it.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use super::*;
use crate::error::{Result, ensure};
use crate::ir::{Composite, Prim};
use crate::process::fork;

/// Each composite, with its default attributes.
macro_rules! composites {
    ($($Op:ty),* $(,)?) => { vec![$(Arc::new(<$Op>::default()) as Arc<dyn Composite>),*] };
}

static REGISTRY: LazyLock<RwLock<Vec<Arc<dyn Composite>>>> = LazyLock::new(|| {
    RwLock::new(composites![
        activation::Celu,
        activation::Clip,
        activation::ComplexLogSigmoid,
        activation::Elu,
        activation::GeGlu,
        activation::Gelu,
        activation::HardSigmoid,
        activation::HardSwish,
        activation::Heaviside,
        activation::IntegerShrink,
        activation::LeakyRelu,
        activation::LogSigmoid,
        activation::Logit,
        activation::Maxout,
        activation::Mish,
        activation::Prelu,
        activation::Relu,
        activation::Relu6,
        activation::ScaledSoftplus,
        activation::ScaledTanh,
        activation::Selu,
        activation::Shrink,
        activation::Sigmoid,
        activation::Silu,
        activation::Softplus,
        activation::Softsign,
        activation::SwiGlu,
        activation::TanhShrink,
        activation::Threshold,
        activation::ThresholdedMish,
        activation::ThresholdedRelu,
        gradient::Invariant,
        gradient::StopGradient,
        gradient::optimizer::Adagrad,
        gradient::optimizer::Adam,
        gradient::optimizer::Momentum,
        image::conv::CausalConv,
        image::conv::ConvTranspose,
        image::conv::Convolution,
        image::pool::AdaptivePool,
        image::pool::AvgPool,
        image::pool::LpPool,
        image::pool::MaxPool,
        image::region::RoiAlign,
        image::region::RoiPool,
        image::resize::Resize,
        image::sample::AffineGrid,
        image::sample::DeformConv,
        image::sample::GridSample,
        image::suppression::NonMaxSuppression,
        image::unpool::MaxUnpool,
        image::yolo::YoloBox,
        indexing::crop::Crop,
        indexing::diagonal::Diag,
        indexing::diagonal::Diagonal,
        indexing::diagonal::Eye,
        indexing::pad::CenterCropPad,
        indexing::pad::Extend,
        indexing::range::Linspace,
        indexing::range::Range,
        indexing::roll::Roll,
        indexing::selection::Compress,
        indexing::selection::NonZero,
        indexing::tables::Embedding,
        indexing::tables::UpdateCache,
        indexing::unique::Unique,
        linalg::batched::BatchedGemm,
        linalg::cross::Cross,
        linalg::det::Det,
        linalg::einsum::Einsum,
        linalg::matmul::Gemm,
        linalg::matmul::GroupedMatMul,
        loss::BceLoss,
        loss::CrossEntropy,
        loss::CrossEntropyWithSoftmax,
        loss::HuberLoss,
        loss::KlDivLoss,
        loss::LabelSmooth,
        loss::LogLoss,
        loss::NllLoss,
        loss::SigmoidCrossEntropy,
        math::arithmetic::FloorDivide,
        math::arithmetic::Lerp,
        math::arithmetic::LogBase,
        math::arithmetic::NanExtremum,
        math::arithmetic::RoundDecimals,
        math::arithmetic::Trunc,
        math::elementary::Acos,
        math::elementary::Acosh,
        math::elementary::Asin,
        math::elementary::Asinh,
        math::elementary::Atan,
        math::elementary::Atanh,
        math::elementary::Cosh,
        math::elementary::Sinh,
        math::elementary::Tan,
        math::special::ErfInv,
        math::special::Erfc,
        math::special::LogGamma,
        math::special::Polygamma,
        norm::BatchNorm,
        norm::GroupNorm,
        norm::InstanceNorm,
        norm::LayerNorm,
        norm::LpNorm,
        norm::LpNormalize,
        norm::Lrn,
        norm::MeanVarianceNorm,
        norm::RmsNorm,
        quantization::narrow::CastNarrow,
        quantization::narrow::Decode,
        quantization::products::IntegerConv,
        quantization::products::IntegerMatMul,
        quantization::products::QuantizedConv,
        quantization::products::QuantizedMatMul,
        quantization::quantize::Dequantize,
        quantization::quantize::DynamicQuantize,
        quantization::quantize::Quantize,
        quantization::round::RoundToGrid,
        quantization::sum::QuantizedAdd,
        random::Bernoulli,
        random::Dropout,
        random::Multinomial,
        random::Normal,
        random::Uniform,
        reduction::order::TopK,
        reduction::softmax::Hardmax,
        reduction::softmax::LogSoftmax,
        reduction::softmax::LogSumExp,
        reduction::softmax::Softmax,
        reduction::variance::Variance,
        sequence::attention::Attention,
        sequence::attention::RotaryEmbedding,
        sequence::fourier::Dft,
        sequence::fourier::Stft,
        sequence::linear_attention::LinearAttention,
        sequence::recurrent::Gru,
        sequence::recurrent::Lstm,
        sequence::recurrent::Rnn,
    ])
});

/// The functions of the targets that have been read. They can be called by name, and are in no list of composites.
static FUNCTIONS: RwLock<Vec<Arc<dyn Composite>>> = RwLock::new(Vec::new());

/// Every composite, by name.
pub fn composites() -> Vec<Arc<dyn Composite>> {
    let _fork = fork::postpone();
    let mut all = REGISTRY.read().unwrap_or_else(PoisonError::into_inner).clone();
    all.sort_by(|a, b| a.name().cmp(b.name()));
    all
}

/// The composite of this name, with its default attributes.
pub fn find(name: &str) -> Option<Arc<dyn Composite>> {
    let _fork = fork::postpone();
    let among = |all: &RwLock<Vec<Arc<dyn Composite>>>| {
        all.read().unwrap_or_else(PoisonError::into_inner).iter().find(|op| op.name() == name).cloned()
    };
    among(&REGISTRY).or_else(|| among(&FUNCTIONS))
}

/// The composite of this name, or the one that a source op of this name is read as.
pub fn find_any(name: &str) -> Option<Arc<dyn Composite>> {
    let read_from = |op: &Arc<dyn Composite>| op.sources().iter().any(|source| source.rsplit(':').next() == Some(name));
    find(name).or_else(|| composites().into_iter().find(read_from))
}

/// Adds a target's function, in place of any earlier one of its name.
pub fn register_function(op: Arc<dyn Composite>) {
    let _fork = fork::postpone();
    let mut all = FUNCTIONS.write().unwrap_or_else(PoisonError::into_inner);
    all.retain(|other| other.name() != op.name());
    all.push(op);
}

/// Adds a composite of your own, so that the text form can call it by name. Its attributes become the defaults.
pub fn register(op: impl Composite) -> Result<()> {
    let _fork = fork::postpone();
    let mut all = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
    let primitive = !matches!(Prim::from_attributes(op.name(), &[]), Ok(None));
    ensure!(!primitive && all.iter().all(|other| other.name() != op.name()), "the name {:?} is taken", op.name());
    all.push(Arc::new(op));
    Ok(())
}
