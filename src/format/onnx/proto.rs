//! The messages of `onnx.proto`, with the fields that we read or write.
//!
//! Decoding from `Bytes` shares `raw_data` with the buffer, so weights are never copied.

use bytes::Bytes;
use prost::Message;
use rustc_hash::FxHashSet;

use crate::tensor::DType;

/// `TensorProto.data_location` of a tensor whose bytes are in another file.
pub const EXTERNAL: i32 = 1;

pub fn dtype_of(code: i64) -> Option<DType> {
    DType::ALL.iter().copied().find(|&dtype| i64::from(code_of(dtype)) == code)
}

/// A dtype's number in `TensorProto.DataType`.
pub fn code_of(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 1,
        DType::U8 => 2,
        DType::I8 => 3,
        DType::U16 => 4,
        DType::I16 => 5,
        DType::I32 => 6,
        DType::I64 => 7,
        DType::Bool => 9,
        DType::F16 => 10,
        DType::F64 => 11,
        DType::U32 => 12,
        DType::U64 => 13,
        DType::BF16 => 16,
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ModelProto {
    #[prost(int64, tag = 1)]
    pub ir_version: i64,
    #[prost(string, tag = 2)]
    pub producer_name: String,
    #[prost(string, tag = 3)]
    pub producer_version: String,
    #[prost(string, tag = 4)]
    pub domain: String,
    #[prost(int64, tag = 5)]
    pub model_version: i64,
    #[prost(string, tag = 6)]
    pub doc_string: String,
    #[prost(message, optional, tag = 7)]
    pub graph: Option<GraphProto>,
    #[prost(message, repeated, tag = 8)]
    pub opset_import: Vec<OperatorSetIdProto>,
    #[prost(message, repeated, tag = 14)]
    pub metadata_props: Vec<StringStringEntryProto>,
    #[prost(message, repeated, tag = 25)]
    pub functions: Vec<FunctionProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OperatorSetIdProto {
    #[prost(string, tag = 1)]
    pub domain: String,
    #[prost(int64, tag = 2)]
    pub version: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct GraphProto {
    #[prost(message, repeated, tag = 1)]
    pub node: Vec<NodeProto>,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(message, repeated, tag = 5)]
    pub initializer: Vec<TensorProto>,
    #[prost(message, repeated, tag = 11)]
    pub input: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = 12)]
    pub output: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = 13)]
    pub value_info: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = 15)]
    pub sparse_initializer: Vec<SparseTensorProto>,
}

impl GraphProto {
    /// Its inputs, without those that are also initializers: they are weights.
    pub fn given_inputs(&self) -> Vec<&ValueInfoProto> {
        let stored: FxHashSet<&str> = self.stored().map(|tensor| &tensor.name[..]).collect();
        self.input.iter().filter(|input| !stored.contains(&input.name[..])).collect()
    }

    fn stored(&self) -> impl Iterator<Item = &TensorProto> {
        self.initializer.iter().chain(self.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref()))
    }

    /// The names of its inputs, its initializers and its nodes' results.
    pub fn defined_names(&self) -> impl Iterator<Item = &str> {
        let stored = self.stored().map(|tensor| &tensor.name);
        let computed = self.node.iter().flat_map(|node| &node.output);
        self.input.iter().map(|input| &input.name).chain(stored).chain(computed).map(String::as_str)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct FunctionProto {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, repeated, tag = 4)]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = 5)]
    pub output: Vec<String>,
    /// The attributes that have no default.
    #[prost(string, repeated, tag = 6)]
    pub attribute: Vec<String>,
    #[prost(message, repeated, tag = 7)]
    pub node: Vec<NodeProto>,
    #[prost(message, repeated, tag = 9)]
    pub opset_import: Vec<OperatorSetIdProto>,
    #[prost(string, tag = 10)]
    pub domain: String,
    /// The attributes that have a default.
    #[prost(message, repeated, tag = 11)]
    pub attribute_proto: Vec<AttributeProto>,
    #[prost(message, repeated, tag = 12)]
    pub value_info: Vec<ValueInfoProto>,
    #[prost(string, tag = 13)]
    pub overload: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeProto {
    /// An empty name is an optional operand that is left out.
    #[prost(string, repeated, tag = 1)]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    pub output: Vec<String>,
    #[prost(string, tag = 3)]
    pub name: String,
    #[prost(string, tag = 4)]
    pub op_type: String,
    #[prost(message, repeated, tag = 5)]
    pub attribute: Vec<AttributeProto>,
    #[prost(bytes = "bytes", tag = 6)]
    pub doc_string: Bytes,
    #[prost(string, tag = 7)]
    pub domain: String,
    #[prost(string, tag = 8)]
    pub overload: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct AttributeProto {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(float, optional, tag = 2)]
    pub f: Option<f32>,
    #[prost(int64, optional, tag = 3)]
    pub i: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub s: Option<Bytes>,
    #[prost(message, optional, boxed, tag = 5)]
    pub t: Option<Box<TensorProto>>,
    #[prost(message, optional, boxed, tag = 6)]
    pub g: Option<Box<GraphProto>>,
    #[prost(float, repeated, packed = "false", tag = 7)]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, packed = "false", tag = 8)]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = 9)]
    pub strings: Vec<Bytes>,
    #[prost(message, repeated, tag = 10)]
    pub tensors: Vec<TensorProto>,
    #[prost(message, repeated, tag = 11)]
    pub graphs: Vec<GraphProto>,
    /// An encoded `TypeProto`, which only passes through.
    #[prost(bytes = "bytes", optional, tag = 14)]
    pub tp: Option<Bytes>,
    #[prost(enumeration = "AttributeType", tag = 20)]
    pub r#type: i32,
    /// In a function's body: the attribute of the call that gives the value.
    #[prost(string, tag = 21)]
    pub ref_attr_name: String,
    #[prost(message, optional, boxed, tag = 22)]
    pub sparse_tensor: Option<Box<SparseTensorProto>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum AttributeType {
    Undefined = 0,
    Float = 1,
    Int = 2,
    String = 3,
    Tensor = 4,
    Graph = 5,
    Floats = 6,
    Ints = 7,
    Strings = 8,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorProto {
    #[prost(int64, repeated, packed = "false", tag = 1)]
    pub dims: Vec<i64>,
    #[prost(int32, tag = 2)]
    pub data_type: i32,
    #[prost(float, repeated, tag = 4)]
    pub float_data: Vec<f32>,
    /// Also holds bool, the narrower integers, and the bits of f16 and bf16.
    #[prost(int32, repeated, tag = 5)]
    pub int32_data: Vec<i32>,
    #[prost(bytes = "bytes", repeated, tag = 6)]
    pub string_data: Vec<Bytes>,
    #[prost(int64, repeated, tag = 7)]
    pub int64_data: Vec<i64>,
    #[prost(string, tag = 8)]
    pub name: String,
    #[prost(bytes = "bytes", tag = 9)]
    pub raw_data: Bytes,
    #[prost(double, repeated, tag = 10)]
    pub double_data: Vec<f64>,
    /// Also holds u32.
    #[prost(uint64, repeated, tag = 11)]
    pub uint64_data: Vec<u64>,
    /// The keys are `location`, `offset` and `length`.
    #[prost(message, repeated, tag = 13)]
    pub external_data: Vec<StringStringEntryProto>,
    #[prost(int32, tag = 14)]
    pub data_location: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct SparseTensorProto {
    #[prost(message, optional, tag = 1)]
    pub values: Option<TensorProto>,
    #[prost(message, optional, tag = 2)]
    pub indices: Option<TensorProto>,
    #[prost(int64, repeated, packed = "false", tag = 3)]
    pub dims: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct StringStringEntryProto {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ValueInfoProto {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(message, optional, tag = 2)]
    pub r#type: Option<TypeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TypeProto {
    /// Absent for sequences, maps, optionals and sparse tensors.
    #[prost(message, optional, tag = 1)]
    pub tensor_type: Option<TensorTypeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorTypeProto {
    #[prost(int32, tag = 1)]
    pub elem_type: i32,
    /// Absent when even the rank is unknown.
    #[prost(message, optional, tag = 2)]
    pub shape: Option<TensorShapeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorShapeProto {
    #[prost(message, repeated, tag = 1)]
    pub dim: Vec<Dimension>,
}

/// A number, a name, or neither.
#[derive(Clone, PartialEq, Message)]
pub struct Dimension {
    #[prost(int64, optional, tag = 1)]
    pub dim_value: Option<i64>,
    #[prost(string, optional, tag = 2)]
    pub dim_param: Option<String>,
}
