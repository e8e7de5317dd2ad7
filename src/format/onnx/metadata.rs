//! A model's metadata in ONNX: its properties, and three fields that travel as properties named `onnx.<field>`.

use super::proto::{ModelProto, StringStringEntryProto};
use crate::ir::Metadata;

const DOC_STRING: &str = "onnx.doc_string";
const DOMAIN: &str = "onnx.domain";
const MODEL_VERSION: &str = "onnx.model_version";

pub fn read(model: &ModelProto) -> Metadata {
    let version = if model.model_version == 0 { String::new() } else { model.model_version.to_string() };
    let fields = [(DOC_STRING, &model.doc_string), (DOMAIN, &model.domain), (MODEL_VERSION, &version)];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    let properties = model.metadata_props.iter().map(|entry| (entry.key.as_str(), &entry.value));
    fields.chain(properties).map(|(key, value)| (key.to_owned(), value.clone())).collect()
}

/// A model that holds this metadata, and nothing else.
pub fn write(metadata: &Metadata) -> ModelProto {
    let mut model = ModelProto::default();
    for (key, value) in metadata.clone() {
        match (key.as_str(), value.parse()) {
            (DOC_STRING, _) => model.doc_string = value,
            (DOMAIN, _) => model.domain = value,
            (MODEL_VERSION, Ok(version)) => model.model_version = version,
            _ => model.metadata_props.push(StringStringEntryProto { key, value }),
        }
    }
    model
}
