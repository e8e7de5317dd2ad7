//! A model as protobuf, in pieces that can be streamed.
//!
//! There is a node and a `value_info` for each tensor, so those two are encoded field by field, with no copy of a name.

use itertools::Itertools;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, message};
use rustc_hash::{FxHashMap, FxHashSet};

use super::model::{Kept, Model};
use super::names::Names;
use super::net::{Attribute, DOC_STRING, Producer, Scope, Subgraph};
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
const NODE_DOC_STRING: u32 = 6;
const ATTRIBUTE_GRAPH: u32 = 6;
const VALUE_INFO_NAME: u32 = 1;
const VALUE_INFO_TYPE: u32 = 2;
const TENSOR_RAW_DATA: u32 = 9;

/// Encoded fields, and the tensor data that follows them in the file.
pub type Piece<'a> = (Vec<u8>, &'a [u8]);

/// All of the graph message but its initializers.
pub fn structure(model: &Model, names: &Names) -> Vec<u8> {
    let mut bytes = Encoder::new(model, names).content(0, &model.outputs.iter().map(|output| output.id).collect_vec());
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

struct Encoder<'a> {
    model: &'a Model<'a>,
    names: &'a Names,
    /// The names of the outputs of each node that has further ones.
    results: FxHashMap<usize, Vec<&'a str>>,
    /// The tensors that are written in each graph.
    members: Vec<Vec<usize>>,
}

impl<'a> Encoder<'a> {
    fn new(model: &'a Model, names: &'a Names) -> Self {
        let mut results: FxHashMap<usize, Vec<&str>> = FxHashMap::default();
        let mut members = vec![Vec::new()];
        for (id, (producer, description)) in model.tensors.iter().enumerate() {
            if let &Producer::Result { node, index } = producer {
                let outputs = results.entry(node).or_default();
                outputs.resize(outputs.len().max(index + 1), "");
                outputs[index] = names.tensor(id).unwrap_or_default();
            }
            let scope = description.scope as usize;
            members.resize(members.len().max(scope + 1), Vec::new());
            members[scope].extend(names.tensor(id).map(|_| id));
        }
        Self { model, names, results, members }
    }

    fn name(&self, id: usize) -> &'a str {
        self.names.tensor(id).unwrap_or_default()
    }

    fn tensors(&self, scope: Scope) -> impl Iterator<Item = (usize, &'a Producer, Type)> {
        self.members[scope as usize].iter().map(|&id| {
            let (producer, description) = self.model.tensors.get_index(id).expect("an id is a position");
            (id, producer, description.ty)
        })
    }

    /// The nodes of one graph, and the `value_info` of each computed tensor that is none of its outputs.
    fn content(&self, scope: Scope, outputs: &[usize]) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut message = Vec::new();
        for (id, producer, _) in self.tensors(scope) {
            message.clear();
            self.node(id, producer, &mut message);
            if !message.is_empty() {
                field(GRAPH_NODE, &message, &mut bytes);
            }
        }
        let outputs: FxHashSet<usize> = outputs.iter().copied().collect();
        let mut types: FxHashMap<Type, Vec<u8>> = FxHashMap::default();
        for (id, producer, ty) in self.tensors(scope) {
            if matches!(producer, Producer::Op { .. } | Producer::Result { .. }) && !outputs.contains(&id) {
                message.clear();
                field(VALUE_INFO_NAME, self.name(id), &mut message);
                field(VALUE_INFO_TYPE, types.entry(ty).or_insert_with(|| type_proto(ty).encode_to_vec()), &mut message);
                field(GRAPH_VALUE_INFO, &message, &mut bytes);
            }
        }
        bytes
    }

    /// Encodes the node that gives a tensor, if that is the node's own id.
    fn node(&self, id: usize, producer: &Producer, node: &mut Vec<u8>) {
        let name = |id: usize| self.name(id);
        let results = self.results.get(&id).map_or(&[][..], Vec::as_slice);
        match producer {
            Producer::Op { op, inputs, attributes, .. } => {
                inputs.iter().for_each(|&input| field(NODE_INPUT, name(input), node));
                field(NODE_OUTPUT, name(id), node);
                results.iter().skip(1).for_each(|result| field(NODE_OUTPUT, result, node));
                field(NODE_NAME, self.names.node(id), node);
                field(NODE_OP_TYPE, op, node);
                attributes.iter().for_each(|pair| match pair {
                    (DOC_STRING, Attribute::Text(text)) => field(NODE_DOC_STRING, text, node),
                    _ => message::encode(NODE_ATTRIBUTE, &attribute(pair), node),
                });
            }
            Producer::Flow { op, inputs, subgraphs } => {
                inputs.iter().for_each(|input| field(NODE_INPUT, input.map_or("", name), node));
                results.iter().for_each(|result| field(NODE_OUTPUT, result, node));
                field(NODE_NAME, self.names.node(id), node);
                field(NODE_OP_TYPE, op, node);
                subgraphs.iter().for_each(|subgraph| field(NODE_ATTRIBUTE, self.subgraph(subgraph), node));
            }
            Producer::Kept { index, inputs } => {
                let Kept { node: kept, captures, .. } = &self.model.kept[*index];
                let mut input = inputs.iter().map(|input| input.map_or("", name).to_owned()).collect_vec();
                let captured = captures.iter().map(String::as_str).zip(input.drain(inputs.len() - captures.len()..));
                let captured = captured.collect();
                let output = results.iter().map(|&result| result.to_owned()).collect();
                let mut kept = NodeProto { input, output, name: self.names.node(id).to_owned(), ..kept.clone() };
                subgraphs::rename_within(&mut kept, &captured, &format!("{}/", name(id)));
                node.extend(kept.encode_to_vec());
            }
            Producer::Input(_) | Producer::Initializer(..) | Producer::Parameter(..) | Producer::Result { .. } => {}
        }
    }

    /// The attribute that holds it.
    fn subgraph(&self, Subgraph { attribute, scope, inputs, outputs }: &Subgraph) -> Vec<u8> {
        let stated = |&id: &usize| ValueInfoProto {
            name: self.name(id).to_owned(),
            r#type: Some(type_proto(self.model.tensors[id].ty)),
        };
        let edges = GraphProto {
            name: format!("{attribute}_{scope}"),
            input: inputs.iter().map(stated).collect(),
            output: outputs.iter().map(stated).collect(),
            ..GraphProto::default()
        };
        let head = AttributeProto {
            name: (*attribute).to_owned(),
            r#type: AttributeType::Graph.into(),
            ..AttributeProto::default()
        };
        let mut bytes = head.encode_to_vec();
        field(ATTRIBUTE_GRAPH, [self.content(*scope, outputs), edges.encode_to_vec()].concat(), &mut bytes);
        bytes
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
            // The first with overloads.
            ..=22 if functions.iter().any(|function| !function.overload.is_empty()) => 10,
            ..=11 => 6,
            12..=14 => 7,
            15..=18 => 8,
            19 | 20 => 9,
            21 | 22 => 10,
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

pub fn attribute((name, value): &(&str, Attribute)) -> AttributeProto {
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
