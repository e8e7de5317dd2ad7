//! Streams the nodes that the outputs need as protobuf. Tensor data goes straight to the file.

use std::io::Write;
use std::path::Path;

use itertools::Itertools;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, message};
use rustc_hash::{FxHashMap, FxHashSet};

use super::names::names;
use super::net::{Attribute, Node};
use crate::error::{Result, ensure};
use crate::format::file::Staged;
use crate::format::onnx::proto::*;
use crate::format::onnx::{is_standard, kept, metadata};
use crate::ir::{Metadata, Type};
use crate::shape::Dim;
use crate::tensor::Tensor;

/// The largest message that protobuf's readers accept.
const MAX_MESSAGE: usize = i32::MAX as usize;

/// Smaller tensors stay in the model, where shape inference can read them.
const MIN_EXTERNAL: usize = 1024;

/// External tensors start on a page, so that they can be mapped.
const PAGE: usize = 4096;

/// Field numbers of the messages that are streamed.
const MODEL_GRAPH: u32 = 7;
const GRAPH_NODE: u32 = 1;
const GRAPH_INITIALIZER: u32 = 5;
const TENSOR_RAW_DATA: u32 = 9;

/// The op of a kept composite.
pub struct Kept {
    /// Its inputs and outputs are named when it is written.
    pub node: NodeProto,
    /// The model's own functions that it calls.
    pub functions: Vec<FunctionProto>,
    /// Of its domain.
    pub opset: i64,
    /// The names by which its subgraphs know its last operands.
    pub captures: Vec<String>,
    pub types: Vec<Type>,
}

pub struct Model {
    pub nodes: Vec<Node>,
    pub kept: Vec<Kept>,
    pub opset: i64,
    pub metadata: Metadata,
    pub inputs: Vec<(String, Type)>,
    /// With the node of each.
    pub outputs: Vec<(String, Type, usize)>,
}

/// Encoded fields, and the tensor data that follows them in the file.
type Piece<'a> = (Vec<u8>, &'a [u8]);

impl Model {
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_within(path, MAX_MESSAGE)
    }

    fn save_within(&self, path: &Path, limit: usize) -> Result<()> {
        let names = names(self)?;
        let tensors = self.nodes.iter().zip(&names).filter_map(|pair| match pair {
            (Node::Initializer(_, tensor), Some(name)) => Some((name.as_str(), tensor)),
            _ => None,
        });
        let structure = self.structure(&names);
        let mut initializers: Vec<_> = tensors.clone().map(|(name, tensor)| inline(name, tensor)).collect();
        let size = |pieces: &[Piece]| {
            structure.len() + pieces.iter().map(|(head, data)| head.len() + data.len()).sum::<usize>()
        };

        let mut data_file = None;
        if self.header(size(&initializers)).len() + size(&initializers) > limit {
            let data_path = path.with_added_extension("data");
            let location = data_path.file_name().unwrap_or_default().to_string_lossy();
            data_file = Some(Staged::part_of(path, &data_path, |out| {
                let mut offset = 0;
                for (piece, (name, tensor)) in initializers.iter_mut().zip(tensors) {
                    if tensor.bytes().len() >= MIN_EXTERNAL {
                        let start = usize::next_multiple_of(offset, PAGE);
                        out.write_all(&[0; PAGE][..start - offset])?;
                        out.write_all(tensor.bytes())?;
                        (*piece, offset) = (external(name, tensor, &location, start), start + tensor.bytes().len());
                    }
                }
                Ok(())
            })?);
        }
        ensure!(size(&initializers) <= MAX_MESSAGE, "the graph is over ONNX's limit of 2 GB even without its weights");
        let model_file = Staged::new(path, |out: &mut dyn Write| {
            let pieces = initializers.iter().flat_map(|(head, data)| [&head[..], data]);
            out.write_all(&self.header(size(&initializers)))?;
            Ok([&structure[..]].into_iter().chain(pieces).try_for_each(|bytes| out.write_all(bytes))?)
        })?;
        Staged::commit(data_file.into_iter().chain([model_file]))
    }

    /// All of the graph message but its initializers.
    fn structure(&self, names: &[Option<String>]) -> Vec<u8> {
        let name = |id: usize| names[id].clone().unwrap_or_default();
        let mut results: FxHashMap<usize, Vec<String>> = FxHashMap::default();
        for (id, node) in self.nodes.iter().enumerate() {
            if let &Node::Result { node, index } = node {
                let first = || Vec::from_iter(matches!(self.nodes[node], Node::Op { .. }).then(|| name(node)));
                let outputs = results.entry(node).or_insert_with(first);
                outputs.resize(outputs.len().max(index + 1), String::new());
                outputs[index] = name(id);
            }
        }

        let (mut bytes, mut stated, mut taken) = (Vec::new(), Vec::new(), FxHashSet::default());
        for (id, node) in self.nodes.iter().enumerate().filter(|&(id, _)| names[id].is_some()) {
            let mut proto = match node {
                Node::Op { op, inputs, attributes } => NodeProto {
                    op_type: (*op).to_owned(),
                    input: inputs.iter().map(|&input| name(input)).collect(),
                    attribute: attributes.iter().map(attribute).collect(),
                    ..NodeProto::default()
                },
                Node::Kept { index, inputs } => {
                    let Kept { node, captures, types, .. } = &self.kept[*index];
                    let mut input: Vec<_> = inputs.iter().map(|input| input.map(name).unwrap_or_default()).collect();
                    let captured =
                        captures.iter().map(String::as_str).zip(input.drain(inputs.len() - captures.len()..));
                    let (captured, mut node) = (captured.collect(), node.clone());
                    kept::rename_within(&mut node, &captured, &format!("{}/", name(id)));
                    // A reader that keeps the op needs the types of its results.
                    let named = results.get(&id).into_iter().flatten().filter(|name| !name.is_empty()).zip(types);
                    let inner = named.filter(|(name, _)| !self.outputs.iter().any(|(output, ..)| output == *name));
                    stated.extend(inner.map(|(name, &ty)| value_info(name, ty)));
                    // Two calls of one function hold nodes of one name.
                    let name = if taken.insert(node.name.clone()) { node.name.clone() } else { String::new() };
                    NodeProto { input, name, ..node }
                }
                Node::Input(_) | Node::Initializer(..) | Node::Result { .. } => continue,
            };
            proto.output = results.remove(&id).unwrap_or_else(|| vec![name(id)]);
            message::encode(GRAPH_NODE, &proto, &mut bytes);
        }

        let copies = self.outputs.iter().filter(|(output, _, id)| names[*id].as_ref() != Some(output));
        let copy = |(output, _, id): &(String, Type, usize)| NodeProto {
            op_type: "Identity".to_owned(),
            input: vec![name(*id)],
            output: vec![output.clone()],
            ..NodeProto::default()
        };
        let rest = GraphProto {
            node: copies.map(copy).collect(),
            name: "main".to_owned(),
            value_info: stated,
            input: self.inputs.iter().map(|(name, ty)| value_info(name, *ty)).collect(),
            output: self.outputs.iter().map(|(name, ty, _)| value_info(name, *ty)).collect(),
            ..GraphProto::default()
        };
        bytes.extend(rest.encode_to_vec());
        bytes
    }

    /// The model's own fields, up to the start of a graph message of this size.
    fn header(&self, graph_size: usize) -> Vec<u8> {
        let functions = self.functions();
        let called = self.kept.iter().map(|kept| (kept.node.domain.clone(), kept.opset));
        let imported = functions.iter().flat_map(|function| &function.opset_import);
        let custom = called.chain(imported.map(|opset| (opset.domain.clone(), opset.version)));
        let custom = custom.filter(|(domain, _)| !is_standard(domain)).unique_by(|(domain, _)| domain.clone());
        let opsets = [(String::new(), self.opset)].into_iter().chain(custom);
        let model = ModelProto {
            ir_version: match self.opset {
                ..=22 => 10,
                23 => 11,
                24 => 12,
                _ => 13,
            },
            producer_name: env!("CARGO_PKG_NAME").to_owned(),
            producer_version: env!("CARGO_PKG_VERSION").to_owned(),
            opset_import: opsets.map(|(domain, version)| OperatorSetIdProto { domain, version }).collect(),
            functions,
            ..metadata::write(&self.metadata)
        };
        [model.encode_to_vec(), field_start(MODEL_GRAPH, graph_size)].concat()
    }

    /// Each function that a kept op calls, in the model's own standard opset, as ONNX requires.
    fn functions(&self) -> Vec<FunctionProto> {
        let all = self.kept.iter().flat_map(|kept| &kept.functions);
        let mut functions =
            all.unique_by(|function| [&function.domain, &function.name, &function.overload]).cloned().collect_vec();
        let imports = functions.iter_mut().flat_map(|function| &mut function.opset_import);
        imports.filter(|opset| is_standard(&opset.domain)).for_each(|opset| opset.version = self.opset);
        functions
    }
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

fn inline<'a>(name: &str, tensor: &'a Tensor) -> Piece<'a> {
    let data = tensor.bytes();
    let head = [tensor_header(name, tensor).encode_to_vec(), field_start(TENSOR_RAW_DATA, data.len())].concat();
    ([field_start(GRAPH_INITIALIZER, head.len() + data.len()), head].concat(), data)
}

fn external(name: &str, tensor: &Tensor, location: &str, offset: usize) -> Piece<'static> {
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
    }
}

/// A dynamic size keeps its name, and one that is computed is named by its formula.
fn value_info(name: &str, ty: Type) -> ValueInfoProto {
    let dimension =
        |&dim: &Dim| Dimension { dim_value: dim.known(), dim_param: dim.known().is_none().then(|| dim.label()) };
    let shape = Some(TensorShapeProto { dim: ty.shape.iter().map(dimension).collect() });
    let tensor_type = Some(TensorTypeProto { elem_type: code_of(ty.dtype), shape });
    ValueInfoProto { name: name.to_owned(), r#type: Some(TypeProto { tensor_type }) }
}

#[cfg(test)]
mod tests {
    use super::super::translate::translate;
    use crate::ir::{Builder, Type};
    use crate::{DType, Program, Tensor, Tensors};

    #[test]
    fn weights_over_the_limit_go_to_a_file_beside_the_model() {
        let builder = Builder::new();
        let weight =
            |name, factor| builder.weight(name, Tensor::from_scalars(DType::F32, &[300], (0..300).map(|i| i * factor)));
        let y = builder.input("x", Type::new(DType::F32, [1])) * weight("a", 1) + weight("b", 10);
        let model = translate(&builder.finish([("y", y)]).unwrap()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("large.onnx");
        model.save_within(&path, 2000).unwrap();

        let size = |name| folder.path().join(name).metadata().unwrap().len();
        assert!(size("large.onnx") < 500 && size("large.onnx.data") == 4096 + 1200);
        let inputs = Tensors::from([("x".into(), Tensor::new(&[1], vec![2f32]))]);
        assert_eq!(Program::load(&path).unwrap().run(&inputs).unwrap()["y"].as_slice::<f32>()[299], 299.0 * 12.0);
    }
}
