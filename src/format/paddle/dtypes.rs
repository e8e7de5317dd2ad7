//! What Paddle calls each dtype.

use crate::tensor::DType;

/// Each dtype, its name in an attribute, and its tag in a type.
const NAMES: [(DType, &str, &str); 10] = [
    (DType::Bool, "bool", "0.t_bool"),
    (DType::U8, "uint8", "0.t_ui8"),
    (DType::I8, "int8", "0.t_i8"),
    (DType::I16, "int16", "0.t_i16"),
    (DType::I32, "int32", "0.t_i32"),
    (DType::I64, "int64", "0.t_i64"),
    (DType::F16, "float16", "0.t_f16"),
    (DType::BF16, "bfloat16", "0.t_bf16"),
    (DType::F32, "float32", "0.t_f32"),
    (DType::F64, "float64", "0.t_f64"),
];

pub fn dtype_tagged(tag: &str) -> Option<DType> {
    NAMES.iter().find(|(.., own)| *own == tag).map(|&(dtype, ..)| dtype)
}

/// The name and the tag of a dtype that Paddle has.
pub fn spelling(dtype: DType) -> (&'static str, &'static str) {
    let &(_, name, tag) = NAMES.iter().find(|(own, ..)| *own == dtype).expect("the target has the dtype");
    (name, tag)
}
