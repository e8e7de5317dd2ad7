//! Why an ONNX node is refused, and what would get it through.

use crate::format::onnx::is_standard;
use crate::format::unread::Cure;

/// For what is not a node of its opset as we know it.
pub const CONVERT: Cure =
    Cure::Edit("export the model again, or change its opset with onnx.version_converter and not by hand");

/// Why an op has no rule, and what would get it through.
pub fn why_not(domain: &str, op: &str) -> (String, Cure) {
    let (what, cure) = match op {
        _ if !is_standard(domain) => return (format!("an op of the domain {domain:?}"), Cure::Keep),
        "RegexFullMatch" => ("strings", Cure::None),
        _ if op.starts_with("String") => ("strings", Cure::None),
        _ => ("an op that we do not know", Cure::Keep),
    };
    (what.into(), cure)
}
