//! The list of composites. The text form, `check`, the snapshots and the operator reference all come from it.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use super::*;
use crate::error::{Result, ensure};
use crate::ir::{Composite, Prim};

/// Each composite, with its default attributes.
macro_rules! composites {
    ($($Op:ty),* $(,)?) => { vec![$(Arc::new(<$Op>::default()) as Arc<dyn Composite>),*] };
}

static REGISTRY: LazyLock<RwLock<Vec<Arc<dyn Composite>>>> = LazyLock::new(|| {
    RwLock::new(composites![
        // Activations, norms, softmaxes, losses and random draws.
        activation::Celu,
        activation::Clip,
        activation::ComplexLogSigmoid,
        activation::Elu,
        activation::GeGlu,
        activation::Gelu,
        activation::HardSigmoid,
        activation::HardSwish,
        activation::Heaviside,
        activation::LeakyRelu,
        activation::LogSigmoid,
        activation::Mish,
        activation::Prelu,
        activation::Relu,
        activation::Relu6,
        activation::Selu,
        activation::Shrink,
        activation::Sigmoid,
        activation::Silu,
        activation::Softplus,
        activation::Softsign,
        activation::SwiGlu,
        activation::ThresholdedRelu,
        norm::BatchNorm,
        norm::GroupNorm,
        norm::InstanceNorm,
        norm::LayerNorm,
        norm::LpNorm,
        norm::LpNormalize,
        norm::Lrn,
        norm::MeanVarianceNorm,
        norm::RmsNorm,
        softmax::Hardmax,
        softmax::LogSoftmax,
        softmax::LogSumExp,
        softmax::Softmax,
        loss::BceLoss,
        loss::CrossEntropy,
        loss::CrossEntropyWithSoftmax,
        loss::HuberLoss,
        loss::KlDivLoss,
        loss::LogLoss,
        loss::NllLoss,
        loss::SigmoidCrossEntropy,
        random::Bernoulli,
        random::Dropout,
        random::Multinomial,
        random::Normal,
        random::Uniform,
        crop::Crop,
        cross::Cross,
        // Gradient control.
        StopGradient,
        // Products, windows, images, sequences and indexing.
        attention::Attention,
        attention::RotaryEmbedding,
        conv::CausalConv,
        conv::ConvTranspose,
        conv::Convolution,
        det::Det,
        einsum::Einsum,
        elementary::Acos,
        elementary::Acosh,
        elementary::Asin,
        elementary::Asinh,
        elementary::Atan,
        elementary::Atanh,
        elementary::Cosh,
        elementary::Sinh,
        elementary::Tan,
        foreign::Foreign,
        fourier::Dft,
        fourier::Stft,
        layout::Extend,
        linear_attention::LinearAttention,
        matmul::Gemm,
        matmul::GroupedMatMul,
        order::TopK,
        pool::AdaptivePool,
        pool::AvgPool,
        pool::LpPool,
        pool::MaxPool,
        quantize::Dequantize,
        quantize::Quantize,
        recurrent::Gru,
        recurrent::Lstm,
        recurrent::Rnn,
        region::RoiAlign,
        region::RoiPool,
        resize::Resize,
        sample::AffineGrid,
        sample::DeformConv,
        sample::GridSample,
    ])
});

/// Every composite, by name.
pub fn composites() -> Vec<Arc<dyn Composite>> {
    let mut all = REGISTRY.read().unwrap_or_else(PoisonError::into_inner).clone();
    all.sort_by(|a, b| a.name().cmp(b.name()));
    all
}

/// The composite of this name, with its default attributes.
pub fn find(name: &str) -> Option<Arc<dyn Composite>> {
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner).iter().find(|op| op.name() == name).cloned()
}

/// The composite of this name, or the one that a source op of this name is read as.
pub fn find_any(name: &str) -> Option<Arc<dyn Composite>> {
    let read_from = |op: &Arc<dyn Composite>| op.sources().iter().any(|source| source.rsplit(':').next() == Some(name));
    find(name).or_else(|| composites().into_iter().find(read_from))
}

/// Adds a composite of your own, so that the text form can call it by name. Its attributes become the defaults.
pub fn register(op: impl Composite) -> Result<()> {
    let mut all = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
    let primitive = !matches!(Prim::from_attributes(op.name(), &[]), Ok(None));
    ensure!(!primitive && all.iter().all(|other| other.name() != op.name()), "the name {:?} is taken", op.name());
    all.push(Arc::new(op));
    Ok(())
}
