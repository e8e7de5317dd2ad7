//! A model as protobuf, in pieces that can be streamed.
//!
//! There is a node and a `value_info` for each tensor, so those two are encoded field by field, with no copy of a name.

use itertools::Itertools;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, message};
use rustc_hash::{FxHashMap, FxHashSet};

use super::model::{Kept, Model};
use super::names::Names;
use super::net::{Attribute, Producer};
use crate::format::onnx::proto::*;
use crate::format::onnx::{is_standard, metadata, subgraphs};
use crate::ir::Type;
use crate::shape::Dim;
use crate::tensor::Tensor;

/// Field numbers of the messages that are encoded here.
const MODEL_GRAPH: u32 = 7;
const GRAPH_NODE: u32 = 1;
const GRAPH_INITIALIZER: u32 = 5;
const GRAPH_VALUE_INFO: u32 = 13;
const NODE_INPUT: u32 = 1;
const NODE_OUTPUT: u32 = 2;
const NODE_NAME: u32 = 3;
const NODE_OP_TYPE: u32 = 4;
const NODE_ATTRIBUTE: u32 = 5;
const VALUE_INFO_NAME: u32 = 1;
const VALUE_INFO_TYPE: u32 = 2;
const TENSOR_RAW_DATA: u32 = 9;

/// Encoded fields, and the tensor data that follows them in the file.
pub type Piece<'a> = (Vec<u8>, &'a [u8]);

/// All of the graph message but its initializers.
pub fn structure(model: &Model, names: &Names) -> Vec<u8> {
    let mut bytes = Vec::new();
    nodes(model, names, &mut bytes);
    inner_types(model, names, &mut bytes);
    let outputs = || model.graph.outputs().keys().zip(&model.outputs);
    let copies = outputs().filter_map(|(output, tensor)| {
        let source = names.tensor(tensor.id).filter(|source| source != output)?;
        let op_type = "Identity".to_owned();
        Some(NodeProto { op_type, input: vec![source.into()], output: vec![output.clone()], ..NodeProto::default() })
    });
    let stated = |name: &str, ty| ValueInfoProto { name: name.to_owned(), r#type: Some(type_proto(ty)) };
    let rest = GraphProto {
        node: copies.collect(),
        name: "main".to_owned(),
        input: model.graph.signature().into_iter().map(|(name, ty)| stated(name, ty)).collect(),
        output: outputs().map(|(name, tensor)| stated(name, tensor.ty)).collect(),
        ..GraphProto::default()
    };
    bytes.extend(rest.encode_to_vec());
    bytes
}

fn nodes(model: &Model, names: &Names, bytes: &mut Vec<u8>) {
    let name = |id: usize| names.tensor(id).unwrap_or_default();
    let mut results: FxHashMap<usize, Vec<&str>> = FxHashMap::default();
    for (id, producer) in model.tensors.keys().enumerate() {
        if let &Producer::Result { node, index } = producer {
            let outputs = results.entry(node).or_default();
            outputs.resize(outputs.len().max(index + 1), "");
            outputs[index] = name(id);
        }
    }

    let mut node = Vec::new();
    for (id, producer) in model.tensors.keys().enumerate().filter(|&(id, _)| names.tensor(id).is_some()) {
        let results = results.get(&id).map_or(&[][..], Vec::as_slice);
        match producer {
            Producer::Op { op, inputs, attributes } => {
                node.clear();
                inputs.iter().for_each(|&input| field(NODE_INPUT, name(input), &mut node));
                field(NODE_OUTPUT, name(id), &mut node);
                results.iter().skip(1).for_each(|result| field(NODE_OUTPUT, result, &mut node));
                field(NODE_NAME, names.node(id), &mut node);
                field(NODE_OP_TYPE, op, &mut node);
                attributes.iter().for_each(|pair| message::encode(NODE_ATTRIBUTE, &attribute(pair), &mut node));
                field(GRAPH_NODE, &node, bytes);
            }
            Producer::Kept { index, inputs } => {
                let Kept { node, captures, .. } = &model.kept[*index];
                let mut input = inputs.iter().map(|input| input.map_or("", name).to_owned()).collect_vec();
                let captured = captures.iter().map(String::as_str).zip(input.drain(inputs.len() - captures.len()..));
                let captured = captured.collect();
                let output = results.iter().map(|&result| result.to_owned()).collect();
                let mut node = NodeProto { input, output, name: names.node(id).to_owned(), ..node.clone() };
                subgraphs::rename_within(&mut node, &captured, &format!("{}/", name(id)));
                message::encode(GRAPH_NODE, &node, bytes);
            }
            Producer::Input(_) | Producer::Initializer(..) | Producer::Result { .. } => {}
        }
    }
}

/// The `value_info` of each computed tensor that is no output.
fn inner_types(model: &Model, names: &Names, bytes: &mut Vec<u8>) {
    let outputs: FxHashSet<usize> = model.outputs.iter().map(|output| output.id).collect();
    let mut types: FxHashMap<Type, Vec<u8>> = FxHashMap::default();
    let mut info = Vec::new();
    for (id, (producer, description)) in model.tensors.iter().enumerate() {
        let is_inner = matches!(producer, Producer::Op { .. } | Producer::Result { .. }) && !outputs.contains(&id);
        let Some(name) = names.tensor(id).filter(|_| is_inner) else { continue };
        let ty = types.entry(description.ty).or_insert_with(|| type_proto(description.ty).encode_to_vec());
        info.clear();
        field(VALUE_INFO_NAME, name, &mut info);
        field(VALUE_INFO_TYPE, ty, &mut info);
        field(GRAPH_VALUE_INFO, &info, bytes);
    }
}

/// The model's own fields, up to the start of a graph message of this size.
pub fn header(model: &Model, graph_size: usize) -> Vec<u8> {
    let functions = functions(model);
    let called = model.kept.iter().map(|kept| (kept.node.domain.clone(), kept.opset));
    let imported = functions.iter().flat_map(|function| &function.opset_import);
    let custom = called.chain(imported.map(|opset| (opset.domain.clone(), opset.version)));
    let custom = custom.filter(|(domain, _)| !is_standard(domain)).unique_by(|(domain, _)| domain.clone());
    let opsets = [(String::new(), model.opset)].into_iter().chain(custom);
    let model = ModelProto {
        ir_version: match model.opset {
            ..=22 => 10,
            23 => 11,
            24 => 12,
            25..=27 => 13,
            28.. => 14,
        },
        producer_name: env!("CARGO_PKG_NAME").to_owned(),
        producer_version: env!("CARGO_PKG_VERSION").to_owned(),
        opset_import: opsets.map(|(domain, version)| OperatorSetIdProto { domain, version }).collect(),
        functions,
        ..metadata::write(model.graph.metadata())
    };
    [model.encode_to_vec(), field_start(MODEL_GRAPH, graph_size)].concat()
}

/// Each function that a kept op calls, in the model's own standard opset, as ONNX requires.
fn functions(model: &Model) -> Vec<FunctionProto> {
    let all = model.kept.iter().flat_map(|kept| &kept.functions);
    let mut functions =
        all.unique_by(|function| [&function.domain, &function.name, &function.overload]).cloned().collect_vec();
    let imports = functions.iter_mut().flat_map(|function| &mut function.opset_import);
    imports.filter(|opset| is_standard(&opset.domain)).for_each(|opset| opset.version = model.opset);
    functions
}

/// A string, or an encoded message.
fn field(number: u32, content: impl AsRef<[u8]>, bytes: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, bytes);
    encode_varint(content.as_ref().len() as u64, bytes);
    bytes.extend_from_slice(content.as_ref());
}

fn field_start(field: u32, length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(field, WireType::LengthDelimited, &mut bytes);
    encode_varint(length as u64, &mut bytes);
    bytes
}

fn tensor_header(name: &str, tensor: &Tensor) -> TensorProto {
    let dims = tensor.shape().iter().map(|&size| size as i64).collect();
    TensorProto { name: name.to_owned(), dims, data_type: code_of(tensor.dtype()), ..TensorProto::default() }
}

pub fn inline<'a>(name: &str, tensor: &'a Tensor) -> Piece<'a> {
    let data = tensor.bytes();
    let head = [tensor_header(name, tensor).encode_to_vec(), field_start(TENSOR_RAW_DATA, data.len())].concat();
    ([field_start(GRAPH_INITIALIZER, head.len() + data.len()), head].concat(), data)
}

pub fn external(name: &str, tensor: &Tensor, location: &str, offset: usize) -> Piece<'static> {
    let entries = [
        ("location", location.to_owned()),
        ("offset", offset.to_string()),
        ("length", tensor.bytes().len().to_string()),
    ];
    let external_data = entries.map(|(key, value)| StringStringEntryProto { key: key.to_owned(), value }).into();
    let mut bytes = Vec::new();
    message::encode(
        GRAPH_INITIALIZER,
        &TensorProto { external_data, data_location: EXTERNAL, ..tensor_header(name, tensor) },
        &mut bytes,
    );
    (bytes, &[])
}

fn attribute((name, value): &(&str, Attribute)) -> AttributeProto {
    let typed = |kind: AttributeType| AttributeProto {
        name: (*name).to_owned(),
        r#type: kind.into(),
        ..AttributeProto::default()
    };
    match value {
        Attribute::Int(value) => AttributeProto { i: Some(*value), ..typed(AttributeType::Int) },
        Attribute::Ints(values) => AttributeProto { ints: values.clone(), ..typed(AttributeType::Ints) },
        Attribute::Text(text) => AttributeProto { s: Some(text.as_bytes().into()), ..typed(AttributeType::String) },
        Attribute::Tensor(tensor) => {
            let tensor = TensorProto { raw_data: tensor.bytes().clone(), ..tensor_header("", tensor) };
            AttributeProto { t: Some(Box::new(tensor)), ..typed(AttributeType::Tensor) }
        }
    }
}

/// A dynamic size keeps its name, and one that is computed is named by its formula.
fn type_proto(ty: Type) -> TypeProto {
    let dimension =
        |&dim: &Dim| Dimension { dim_value: dim.known(), dim_param: dim.known().is_none().then(|| dim.label()) };
    let shape = Some(TensorShapeProto { dim: ty.shape.iter().map(dimension).collect() });
    TypeProto { tensor_type: Some(TensorTypeProto { elem_type: code_of(ty.dtype), shape }) }
}
