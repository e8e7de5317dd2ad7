//! Which standard ops there are, and how old an opset can hold the node of a kept composite.

use super::proto::{AttributeProto, NodeProto};
use crate::ir::Type;
use crate::tensor::DType;

/// The opset that kept ops are written in, unless one needs a later one or a target names another.
pub const USUAL_OPSET: i64 = 21;

/// A target may list these too, though we do not read them.
const UNREAD_OPS: [&str; 6] =
    ["ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"];

/// The op types of the standard domain.
pub fn op_types() -> impl Iterator<Item = &'static str> {
    super::supported().into_iter().chain(UNREAD_OPS)
}

/// Whether an attribute that an older opset may lack only states its default.
pub fn is_needless(attribute: &AttributeProto) -> bool {
    match &attribute.name[..] {
        "dilations" => attribute.ints.iter().all(|&dilation| dilation == 1),
        "training_mode" | "layout" | "ceil_mode" | "antialias" => attribute.i() == 0,
        "keep_aspect_ratio_policy" => attribute.s() == b"stretch",
        _ => false,
    }
}

/// The oldest opset in which a node that was made for opset `version` means the same. `x` is its first operand.
pub fn oldest_opset(node: &NodeProto, version: i64, x: Option<Type>) -> i64 {
    let Some(x) = x.filter(|x| version <= USUAL_OPSET && x.dtype != DType::BF16) else { return version };
    let attribute = |name: &str| node.attribute.iter().find(|own| own.name == name && !is_needless(own));
    let has = |name: &str| attribute(name).is_some();
    let says = |text: &str| node.attribute.iter().any(|attribute| attribute.s() == text.as_bytes());
    let is_last_axis = attribute("axis").is_some_and(|axis| [-1, x.shape.rank() as i64 - 1].contains(&axis.i()));
    match &node.op_type[..] {
        "MatMulInteger" | "ConvInteger" | "QLinearConv" | "DepthToSpace" | "SpaceToDepth" => 11,
        "Relu" | "Trilu" if !x.dtype.is_float() => 14,
        _ if !x.dtype.is_float() => version,
        "Softmax" | "LogSoftmax" | "Hardmax" if !is_last_axis => 13,
        "BatchNormalization" if has("training_mode") || x.dtype != DType::F32 => 15,
        "RNN" | "GRU" | "LSTM" if has("layout") => 14,
        "LpPool" if has("dilations") || has("ceil_mode") => 18,
        "AveragePool" if has("dilations") => 19,
        "Resize" if says("half_pixel_symmetric") => 19,
        "Resize" if has("axes") || has("antialias") || has("keep_aspect_ratio_policy") => 18,
        "Relu" | "Sigmoid" | "Elu" | "Selu" | "LeakyRelu" | "PRelu" | "HardSigmoid" | "Softplus" | "Softsign" => 11,
        "ThresholdedRelu" | "Shrink" | "Clip" | "Softmax" | "LogSoftmax" | "Hardmax" | "Gemm" | "Det" => 11,
        "Conv" | "ConvTranspose" | "MaxPool" | "AveragePool" | "LpPool" | "MaxUnpool" | "MaxRoiPool" => 11,
        "GlobalAveragePool" | "GlobalMaxPool" | "GlobalLpPool" | "RNN" | "GRU" | "LSTM" => 11,
        "BatchNormalization" | "InstanceNormalization" | "LRN" | "LpNormalization" | "MeanVarianceNormalization" => 11,
        "Tan" | "Asin" | "Acos" | "Sinh" | "Cosh" | "Asinh" | "Acosh" | "Atanh" | "Ceil" | "IsInf" => 11,
        "Celu" | "Einsum" | "Dropout" | "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" => 12,
        "Resize" => 13,
        "HardSwish" | "Trilu" => 14,
        "RoiAlign" => 16,
        "LayerNormalization" | "STFT" => 17,
        "Mish" | "CenterCropPad" | "Col2Im" => 18,
        op if op.starts_with("Reduce") => 18,
        "DeformConv" => 19,
        "Gelu" | "GridSample" | "AffineGrid" | "DFT" => 20,
        _ => version,
    }
}
