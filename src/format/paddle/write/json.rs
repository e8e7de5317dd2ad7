//! The JSON of programs, ops, types and attributes.

use std::fmt::{self, Display};

use itertools::Itertools;
use serde_json::json;

use crate::format::paddle::dtypes::spelling;
use crate::format::paddle::program::Id;
use crate::ir::{Graph, Type};
use crate::tensor::DType;

/// Paddle tells the two widths of integers apart, and each op has its own.
#[derive(Clone, Copy)]
pub enum Attribute<'a> {
    Bool(bool),
    I32(usize),
    I64(i64),
    F64(f64),
    Text(&'a str),
    I32s(&'a [usize]),
    I64s(&'a [i64]),
    Lines(&'a str),
    Shape(&'a [i64]),
    DType(DType),
    Cpu,
}

/// The type of a value.
#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Tensor(Type),
    List(&'a [Type]),
    Array(Type),
}

/// The dtype that holds one in the file. The target leaves u64 only where i64 gives the same bits.
pub fn held(dtype: DType) -> DType {
    if dtype == DType::U64 { DType::I64 } else { dtype }
}

/// A dynamic size is -1.
pub fn declared_sizes(ty: Type) -> Vec<i64> {
    ty.shape.iter().map(|size| size.known().unwrap_or(-1)).collect()
}

fn tagged(f: &mut fmt::Formatter, tag: &str, data: impl Display) -> fmt::Result {
    write!(f, r##"{{"#":"{tag}","D":{data}}}"##)
}

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    format!("[{}]", items.into_iter().format(","))
}

impl Display for Attribute<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Bool(value) => tagged(f, "0.a_bool", value),
            Self::I32(value) => tagged(f, "0.a_i32", value),
            Self::I64(value) => tagged(f, "0.a_i64", value),
            Self::F64(value) if value.is_finite() => tagged(f, "0.a_f64", json!(value)),
            Self::F64(value) => {
                let special = if value.is_nan() { "NaN".to_owned() } else { value.to_string().to_uppercase() };
                write!(f, r##"{{"#":"0.a_f64","VD":"{special}"}}"##)
            }
            Self::Text(text) => tagged(f, "0.a_str", json!(text)),
            Self::I32s(values) => tagged(f, "0.a_array", list(values.iter().copied().map(Self::I32))),
            Self::I64s(values) => tagged(f, "0.a_array", list(values.iter().copied().map(Self::I64))),
            Self::Lines(text) => tagged(f, "0.a_array", list(text.lines().map(Self::Text))),
            Self::Shape(sizes) => tagged(f, "1.a_intarray", list(sizes)),
            Self::DType(dtype) => tagged(f, "1.a_dtype", json!(spelling(held(dtype)).0)),
            Self::Cpu => tagged(f, "1.a_place", r#"[1,0,""]"#),
        }
    }
}

impl Display for Kind<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let layout =
            |ty: Type| format!(r##"{{"#":"{}"}},{},"NCHW""##, spelling(held(ty.dtype)).1, list(declared_sizes(ty)));
        match *self {
            Self::Tensor(ty) => tagged(f, "0.t_dtensor", format_args!("[{},[],0]", layout(ty))),
            Self::List(types) => tagged(f, "0.t_vec", list(types.iter().copied().map(Self::Tensor))),
            Self::Array(ty) => tagged(f, "1.t_dense_tensor_array", format_args!("[{}]", layout(ty))),
        }
    }
}

impl Kind<'_> {
    fn has_gradient(self) -> bool {
        match self {
            Self::Tensor(ty) | Self::Array(ty) | Self::List(&[ty, ..]) => ty.dtype.is_float(),
            Self::List([]) => false,
        }
    }
}

pub fn attribute(name: &str, value: Attribute) -> String {
    format!(r#"{{"N":"{name}","AT":{value}}}"#)
}

/// An op, by its name with its dialect. The attributes and the regions are JSON already.
pub fn op(name: &str, inputs: &[Id], attributes: &[String], results: &[(Id, Kind)], regions: &[String]) -> String {
    let inputs = list(inputs.iter().map(|id| format!(r#"{{"%":{id}}}"#)));
    let stops = list(results.iter().map(|(_, kind)| Attribute::Bool(!kind.has_gradient())));
    let flags = match results {
        [] => String::new(),
        _ => format!(r##"{{"N":"stop_gradient","AT":{{"#":"0.a_array","D":{stops}}}}}"##),
    };
    let results = list(results.iter().map(|(id, kind)| format!(r#"{{"%":{id},"TT":{kind}}}"#)));
    let regions = if regions.is_empty() { String::new() } else { format!(r#","regions":{}"#, list(regions)) };
    format!(r##"{{"#":"{name}","A":{},"I":{inputs},"O":{results},"OA":[{flags}]{regions}}}"##, list(attributes))
}

/// Its flags say that it is saved, whether its gradient stops, and whether it is trained.
pub fn parameter(name: &str, id: Id, ty: Type, is_trained: bool) -> String {
    let flags = if is_trained { "[1,0,1]" } else { "[1,1,0]" };
    let result = format!(r#"{{"%":{id},"TT":{}}}"#, Kind::Tensor(ty));
    format!(r##"{{"#":"p","A":[0,1,1,{}],"O":{result},"DA":[],"OA":{flags},"QA":[]}}"##, json!(name))
}

/// A region of one block, with an op on each line.
pub fn region(number: usize, arguments: &[(Id, Type)], ops: &[String]) -> String {
    let arguments = list(arguments.iter().map(|&(id, ty)| format!(r##"{{"#":{id},"TT":{}}}"##, Kind::Tensor(ty))));
    let block = format!("{{\"#\":\"block_{number}\",\"args\":{arguments},\"ops\":[\n{}]}}", ops.join(",\n"));
    format!(r##"{{"#":"region_{number}","blocks":[{block}]}}"##)
}

/// Paddle refuses to train one whose gradient was lost in lowering.
pub fn program(graph: &Graph, ops: &[String]) -> String {
    let header = json!({
        "magic": "pir",
        "version": 4,
        "trainable": graph.lost_gradient().is_none(),
        "metadata": graph.metadata().iter().collect_vec(),
    });
    format!("{{\"base_code\":{header},\"program\":{{\"regions\":[{}]}}}}\n", region(0, &[], ops))
}
