//! The names by which a target lists primitives: ours, and the ONNX op types.

use crate::ir::{Bitwise, Compare, ConvRole, PRIMITIVES, Prim, Reduce, Scan};

/// Each of our names, with the ONNX ops that it is written as. One with a colon is a variant.
#[rustfmt::skip]
const WRITTEN_AS: &[(&str, &[&str])] = &[
    ("const", &["Constant"]), ("iota", &["Range"]), ("dim", &["Shape", "ConstantOfShape"]),
    ("random", &["RandomUniformLike", "Dropout"]),
    ("neg", &["Neg"]), ("abs", &["Abs"]), ("sign", &["Sign"]), ("floor", &["Floor"]), ("round", &["Round"]),
    ("exp", &["Exp"]), ("log", &["Log"]), ("sqrt", &["Sqrt"]), ("rsqrt", &["Sqrt", "Reciprocal"]),
    ("sin", &["Sin"]), ("cos", &["Cos"]), ("tanh", &["Tanh"]), ("erf", &["Erf"]), ("not", &["Not", "BitwiseNot"]),
    ("cast", &["Cast"]), ("bitcast", &["BitCast"]),
    ("add", &["Add"]), ("sub", &["Sub"]), ("mul", &["Mul"]), ("div", &["Div", "Reciprocal"]), ("rem", &["Mod"]),
    ("pow", &["Pow"]), ("max", &["Max"]), ("min", &["Min"]), ("atan2", &["Atan"]),
    ("compare:eq", &["Equal"]), ("compare:ne", &["Equal", "Not", "IsNaN"]), ("compare:lt", &["Less"]),
    ("compare:le", &["LessOrEqual"]),
    ("bitwise:and", &["And", "BitwiseAnd"]), ("bitwise:or", &["Or", "BitwiseOr"]),
    ("bitwise:xor", &["Xor", "BitwiseXor"]), ("bitwise:shl", &["BitShift"]), ("bitwise:shr", &["BitShift"]),
    ("select", &["Where"]),
    ("reshape", &["Reshape", "Squeeze", "Unsqueeze", "Identity"]), ("transpose", &["Transpose"]),
    ("broadcast", &["Expand"]), ("slice", &["Slice"]), ("pad", &["Pad"]), ("concat", &["Concat"]),
    ("reverse", &["Slice"]), ("gather", &["Gather", "GatherElements"]),
    ("scatter:none", &["ScatterElements"]), ("scatter:sum", &["ScatterElements"]), ("scatter:prod", &["ScatterElements"]),
    ("scatter:max", &["ScatterElements"]), ("scatter:min", &["ScatterElements"]),
    ("reduce:sum", &["ReduceSum"]), ("reduce:prod", &["ReduceProd"]), ("reduce:max", &["ReduceMax"]),
    ("reduce:min", &["ReduceMin"]), ("mean", &["ReduceMean"]), ("argmax", &["ArgMax"]), ("argsort", &["TopK"]),
    ("scan:sum", &["CumSum"]), ("scan:prod", &["CumProd"]), ("scan:max", &[]), ("scan:logsumexp", &[]), ("scan:linear", &[]),
    ("dot", &["MatMul", "MatMulInteger"]), ("conv:output", &["Conv", "ConvInteger"]),
    ("conv:input", &["ConvTranspose"]), ("conv:filter", &["Conv"]),
    ("if", &["If"]), ("loop", &["Loop"]),
];

/// Our names of the primitives, their variants, `if` and `loop`.
pub fn own_names() -> impl Iterator<Item = &'static str> {
    PRIMITIVES.iter().map(|entry| entry.name).chain(WRITTEN_AS.iter().map(|&(name, _)| name))
}

/// The same, but for the names that stand for several variants.
pub fn variant_names() -> impl Iterator<Item = &'static str> {
    let is_family =
        |name: &str| WRITTEN_AS.iter().any(|(own, _)| own.split_once(':').is_some_and(|(family, _)| family == name));
    own_names().filter(move |name| !is_family(name))
}

/// The ONNX ops that one of our names stands for.
pub fn written_as(name: &str) -> impl Iterator<Item = &'static str> {
    let is_meant = move |own: &str| own == name || own.split(':').next() == Some(name);
    WRITTEN_AS.iter().filter(move |(own, _)| is_meant(own)).flat_map(|(_, ops)| ops.iter().copied())
}

/// Whether an ONNX op is that of a primitive. A target that lists it has that primitive, and no composite.
pub fn is_primitive_op(op: &str) -> bool {
    // These do more than the primitive that they are written for.
    !matches!(op, "Dropout" | "MatMulInteger" | "ConvInteger") && WRITTEN_AS.iter().any(|(_, ops)| ops.contains(&op))
}

/// A primitive's name, with its variant if it has any.
pub fn variant_name(prim: &Prim) -> &'static str {
    match prim {
        Prim::Compare(Compare::Eq) => "compare:eq",
        Prim::Compare(Compare::Ne) => "compare:ne",
        Prim::Compare(Compare::Lt) => "compare:lt",
        Prim::Compare(Compare::Le) => "compare:le",
        Prim::Bitwise(Bitwise::And) => "bitwise:and",
        Prim::Bitwise(Bitwise::Or) => "bitwise:or",
        Prim::Bitwise(Bitwise::Xor) => "bitwise:xor",
        Prim::Bitwise(Bitwise::Shl) => "bitwise:shl",
        Prim::Bitwise(Bitwise::Shr) => "bitwise:shr",
        Prim::Scatter { combine, .. } => match combine {
            None => "scatter:none",
            Some(Reduce::Sum) => "scatter:sum",
            Some(Reduce::Prod) => "scatter:prod",
            Some(Reduce::Max) => "scatter:max",
            Some(Reduce::Min) => "scatter:min",
        },
        Prim::Reduce { op, .. } => match op {
            Reduce::Sum => "reduce:sum",
            Reduce::Prod => "reduce:prod",
            Reduce::Max => "reduce:max",
            Reduce::Min => "reduce:min",
        },
        Prim::Scan { op, .. } => match op {
            Scan::Sum => "scan:sum",
            Scan::Prod => "scan:prod",
            Scan::Max => "scan:max",
            Scan::LogSumExp => "scan:logsumexp",
            Scan::Linear => "scan:linear",
        },
        Prim::Conv(conv) => match conv.role {
            ConvRole::Output => "conv:output",
            ConvRole::Input => "conv:input",
            ConvRole::Filter => "conv:filter",
        },
        _ => prim.name(),
    }
}
