//! Which opset a node is of, and whether it means the same in the opsets that we write.

use crate::error::{Result, error};
use crate::format::onnx::proto::{NodeProto, OperatorSetIdProto};
use crate::format::onnx::{NEWEST_OPSET, is_standard};

/// The opset that is imported for a domain. Of two imports, the higher holds.
pub fn version_of(domain: &str, opsets: &[OperatorSetIdProto]) -> Option<i64> {
    let same =
        |opset: &&OperatorSetIdProto| opset.domain == domain || is_standard(domain) && is_standard(&opset.domain);
    opsets.iter().filter(same).map(|opset| opset.version).max()
}

/// The opset of the standard domain, or 0 if none is imported.
pub fn standard_version(opsets: &[OperatorSetIdProto]) -> Result<i64> {
    match version_of("", opsets).unwrap_or(0) {
        version @ 0..=NEWEST_OPSET => Ok(version),
        version => {
            Err(error!("its opset is {version}, and we read 7 to {NEWEST_OPSET}").help("export it with one of those"))
        }
    }
}

/// Checks nodes of this standard opset that are to be written as they are.
pub fn check_unchanged<'m>(nodes: impl IntoIterator<Item = &'m NodeProto>, version: i64) -> Result<()> {
    match nodes.into_iter().find(|node| is_standard(&node.domain) && version < first_opset_of_todays_form(node)) {
        Some(NodeProto { op_type, .. }) => {
            Err(error!("a {op_type:?} of opset {version} cannot be kept: the opset that we write has no such op")
                .help("bring the model to opset 21 first, with onnx.version_converter"))
        }
        None => Ok(()),
    }
}

/// The opset since which a node like this one has had the form and the meaning that it has in opset 21.
fn first_opset_of_todays_form(node: &NodeProto) -> i64 {
    const NEVER: i64 = i64::MAX;
    let has = |name: &str| node.attribute.iter().any(|attribute| attribute.name == name);
    let says = |text: &str| node.attribute.iter().any(|attribute| attribute.s() == text.as_bytes());
    match &node.op_type[..] {
        "Affine" | "Crop" | "DynamicSlice" | "GivenTensorFill" | "GRUUnit" | "ImageScaler" => NEVER,
        "ParametricSoftplus" | "Scale" | "ScaledTanh" | "Scatter" | "Upsample" => NEVER,
        "BatchNormalization" if has("spatial") => NEVER,
        "Resize" if says("tf_half_pixel_for_nn") => NEVER,
        "MeanVarianceNormalization" | "Scan" => 9,
        "Slice" | "TopK" => 10,
        "Clip" | "OneHot" | "Pad" | "Resize" => 11,
        "Dropout" => 12,
        "Hardmax" | "LogSoftmax" | "ReduceSum" | "Softmax" | "Squeeze" | "Unsqueeze" => 13,
        "BatchNormalization" if node.output.len() > 1 => 14,
        "RoiAlign" => 16,
        "Split" if node.input.get(1).is_some_and(|sizes| !sizes.is_empty()) => 13,
        op if op == "Split" || op.starts_with("Reduce") => 18,
        "DFT" | "GridSample" => 20,
        "GroupNormalization" => 21,
        // Before it, most ops had other attributes and other rules for broadcasting.
        _ => 7,
    }
}
