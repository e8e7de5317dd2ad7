//! Decodes `model.json` into a list of ops with plain attributes. It gives them no meaning.

use serde::Deserialize;
use serde_json::Value;

use crate::error::{Result, bail, ensure, error};
use crate::ir::Attr;
use crate::tensor::{DType, Scalar};

/// The number of a value. 0 is an operand that is left out.
pub type Id = i64;

pub struct Operation {
    /// Without its dialect, and without the `_` of an op that works in place. A weight is `parameter`.
    pub name: String,
    pub attributes: Vec<(String, Attr)>,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Output>,
    pub blocks: Vec<Block>,
    pub is_in_place: bool,
    /// The value that its first result replaces: see [`writes`](super::writes).
    pub overwritten: Option<Id>,
    /// How many ops come before it in the file.
    pub position: usize,
}

pub struct Block {
    pub arguments: Vec<Output>,
    pub ops: Vec<Operation>,
}

pub struct Output {
    pub id: Id,
    /// For a list, that of its first tensor. Complex numbers have the dtype of their parts.
    pub dtype: Option<DType>,
    pub is_complex: bool,
    /// Only to be trusted for inputs and weights. -1 is a dynamic size.
    pub shape: Vec<i64>,
    /// The number of tensors, if it is a list.
    pub length: Option<usize>,
    /// Paddle's flag, which is the only record of `no_grad`.
    pub stops_gradient: bool,
}

#[derive(Deserialize)]
struct File {
    base_code: Header,
    program: SavedProgram,
}

#[derive(Deserialize)]
struct Header {
    magic: String,
}

#[derive(Deserialize)]
struct SavedProgram {
    regions: [Region; 1],
}

#[derive(Deserialize)]
struct Region {
    blocks: Vec<SavedBlock>,
}

#[derive(Deserialize)]
struct SavedBlock {
    #[serde(default)]
    args: Vec<Value>,
    ops: Vec<Operation>,
}

#[derive(Deserialize)]
struct SavedOperation {
    #[serde(rename = "#")]
    name: String,
    #[serde(rename = "A", default)]
    attributes: Vec<Value>,
    #[serde(rename = "I", default)]
    inputs: Vec<SavedInput>,
    #[serde(rename = "O", default)]
    outputs: Value,
    #[serde(rename = "OA", default)]
    flags: Vec<Value>,
    #[serde(default)]
    regions: Vec<Region>,
}

#[derive(Deserialize)]
struct SavedInput {
    #[serde(rename = "%")]
    id: Id,
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Operation>> {
    let File { base_code, program } = serde_json::from_slice(bytes).map_err(|cause| {
        error!("it is not a Paddle program: {cause}").help("give the .json file that paddle.jit.save wrote")
    })?;
    ensure!(base_code.magic == "pir", "it is not a Paddle program: its magic is {:?}", base_code.magic);
    let [Region { blocks }] = program.regions;
    let Ok([SavedBlock { mut ops, .. }]) = <[_; 1]>::try_from(blocks) else { bail!("it must have one block") };
    number(&mut ops, &mut 0);
    Ok(ops)
}

fn number(ops: &mut [Operation], count: &mut usize) {
    for op in ops {
        op.position = std::mem::replace(count, *count + 1);
        op.blocks.iter_mut().for_each(|block| number(&mut block.ops, count));
    }
}

/// These ops, each followed by those of its blocks.
pub fn with_nested(ops: &[Operation]) -> impl Iterator<Item = &Operation> + Clone {
    let mut pending = vec![ops.iter()];
    std::iter::from_fn(move || {
        loop {
            let Some(op) = pending.last_mut()?.next() else {
                pending.pop();
                continue;
            };
            pending.extend(op.blocks.iter().rev().map(|block| block.ops.iter()));
            return Some(op);
        }
    })
}

impl<'de> Deserialize<'de> for Operation {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(SavedOperation::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl SavedOperation {
    fn stops_gradient(&self, position: usize) -> bool {
        // A weight's flags are numbers: persistable, stop_gradient and trainable.
        if self.name == "p" {
            return self.flags.get(1).is_some_and(|flag| flag == 1);
        }
        let flags = self.flags.iter().find(|entry| entry["N"] == "stop_gradient");
        flags.is_some_and(|flags| flags["AT"]["D"][position]["D"] == true)
    }
}

impl Operation {
    fn new(saved: SavedOperation) -> Result<Self> {
        let inputs = saved.inputs.iter().map(|input| input.id).collect();
        let outputs = saved.outputs.as_array().map_or(std::slice::from_ref(&saved.outputs), Vec::as_slice);
        let outputs = outputs.iter().filter(|output| !output.is_null()).enumerate();
        let outputs = outputs.map(|(position, output)| Output::new(output, "%", saved.stops_gradient(position)));
        let outputs = outputs.collect::<Result<_>>()?;
        let (name, attributes) = match saved.name.as_str() {
            "p" => ("parameter", vec![("name".to_owned(), saved.attributes.get(3).map_or(Attr::None, attribute))]),
            tagged => {
                let named = |entry: &Value| Some((entry["N"].as_str()?.to_owned(), attribute(&entry["AT"])));
                let name = match tagged {
                    // Paddle's dialect has a `split` of its own.
                    "0.split" => "unpack",
                    _ => tagged.split_once('.').map_or(tagged, |(_, name)| name).trim_end_matches('_'),
                };
                (name, saved.attributes.iter().filter_map(named).collect())
            }
        };
        let block = |SavedBlock { args, ops }| {
            let arguments = args.iter().map(|argument| Output::new(argument, "#", true)).collect::<Result<_>>()?;
            Ok(Block { arguments, ops })
        };
        let blocks = saved.regions.into_iter().flat_map(|region| region.blocks).map(block).collect::<Result<_>>()?;
        let is_in_place = saved.name.ends_with('_');
        Ok(Self {
            name: name.to_owned(),
            attributes,
            inputs,
            outputs,
            blocks,
            is_in_place,
            overwritten: None,
            position: 0,
        })
    }

    /// The text of an attribute of the program's own structure.
    pub fn text(&self, name: &str) -> Result<&str> {
        match self.attributes.iter().find(|(given, _)| given == name) {
            Some((_, Attr::Text(text))) => Ok(text),
            _ => bail!("it lacks the attribute {name}"),
        }
    }
}

impl Output {
    fn new(saved: &Value, id_key: &str, stops_gradient: bool) -> Result<Self> {
        let Some(id) = saved[id_key].as_i64() else { bail!("a result has no number") };
        let mut ty = &saved["TT"];
        let length = ty["D"].as_array().filter(|_| ty["#"] == "0.t_vec").map(Vec::len);
        if length.is_some() {
            ty = &ty["D"][0];
        }
        let (dtype, is_complex) = match ty["D"][0]["#"].as_str().and_then(|tag| tag.strip_prefix("0.t_")) {
            Some("c64") => (Some(DType::F32), true),
            Some("c128") => (Some(DType::F64), true),
            Some("ui8") => (Some(DType::U8), false),
            name => (name.and_then(DType::from_name), false),
        };
        let sizes = ty["D"][1].as_array().into_iter().flatten();
        let shape = sizes
            .map(|size| size.as_i64().ok_or_else(|| error!("the size {size} is no integer")))
            .collect::<Result<_>>()?;
        Ok(Self { id, dtype, is_complex, shape, length, stops_gradient })
    }
}

/// An attribute without its tags.
fn attribute(saved: &Value) -> Attr {
    match saved {
        Value::Null => Attr::None,
        Value::Bool(value) => Attr::Bool(*value),
        Value::Number(number) => Attr::Number(
            number.as_i128().map_or_else(|| Scalar::Float(number.as_f64().unwrap_or(f64::NAN)), Scalar::Int),
        ),
        Value::String(text) => Attr::Text(text.clone()),
        Value::Array(items) => Attr::List(items.iter().map(attribute).collect()),
        // JSON has no "INF" and no "NaN", so they are saved as text under another key.
        Value::Object(_) => match saved["VD"].as_str().and_then(|text| text.parse::<f64>().ok()) {
            Some(special) => Attr::Number(special.into()),
            None => attribute(&saved["D"]),
        },
    }
}
