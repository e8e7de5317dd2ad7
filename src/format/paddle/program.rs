//! Decodes `model.json` into a list of ops with plain attributes. It gives them no meaning.

use serde::Deserialize;

use super::saved::{self, Attribute, File, Region};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Attr, Metadata};
use crate::tensor::{DType, Scalar};

/// The number of a value. 0 is an operand that is left out.
pub type Id = i64;

pub struct Operation {
    /// Without its dialect, and without the `_` of an op that works in place. A weight is `parameter`, or `scratch` if it is not saved.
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

pub fn decode(bytes: &[u8]) -> Result<(Vec<Operation>, Metadata)> {
    let not_one = |cause: &dyn std::fmt::Display| {
        error!("it is not a Paddle program: {cause}").help("give the .json file that paddle.jit.save wrote")
    };
    let text = str::from_utf8(bytes).map_err(|cause| not_one(&cause))?;
    let File { base_code, program } = serde_json::from_str(text).map_err(|cause| not_one(&cause))?;
    ensure!(base_code.magic == "pir", "it is not a Paddle program: its magic is {:?}", base_code.magic);
    let [Region { blocks }] = program.regions;
    let Ok([saved::Block { mut ops, .. }]) = <[_; 1]>::try_from(blocks) else { bail!("it must have one block") };
    number(&mut ops, &mut 0);
    Ok((ops, base_code.metadata.into_iter().collect()))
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
        saved::Op::deserialize(deserializer).map(Self::new)
    }
}

impl Operation {
    fn new(saved::Op { name: tagged, attributes, inputs, outputs, flags, regions }: saved::Op) -> Self {
        // A weight's flags are numbers: persistable, stop_gradient and trainable.
        let weight_flag = |position: usize| flags.get(position).map(|flag| flag.value != Attr::Number(Scalar::Int(0)));
        let stops_gradient =
            |position: usize| match flags.iter().find(|flag| flag.name.as_deref() == Some("stop_gradient")) {
                Some(Attribute { value: Attr::List(each), .. }) => each.get(position) == Some(&Attr::Bool(true)),
                _ => tagged == "p" && weight_flag(1) == Some(true),
            };
        let name = match &*tagged {
            "p" if weight_flag(0) == Some(false) => "scratch",
            "p" => "parameter",
            // Paddle's dialect has a `split` of its own.
            "0.split" => "unpack",
            tagged => tagged.split_once('.').map_or(tagged, |(_, name)| name).trim_end_matches('_'),
        };
        let attributes = match &*tagged {
            "p" => vec![("name".to_owned(), attributes.into_iter().nth(3).map_or(Attr::None, |name| name.value))],
            _ => attributes.into_iter().filter_map(|Attribute { name, value }| Some((name?, value))).collect(),
        };
        let block = |saved::Block { args, ops }| Block {
            arguments: args.into_iter().map(|argument| Output::new(argument, true)).collect(),
            ops,
        };
        let outputs = outputs.0.into_iter().enumerate();
        Self {
            name: name.to_owned(),
            attributes,
            inputs: inputs.iter().map(|input| input.id).collect(),
            outputs: outputs.map(|(position, output)| Output::new(output, stops_gradient(position))).collect(),
            blocks: regions.into_iter().flat_map(|region| region.blocks).map(block).collect(),
            is_in_place: tagged.ends_with('_'),
            overwritten: None,
            position: 0,
        }
    }

    /// The text of an attribute of the program's own structure.
    pub fn text(&self, name: &str) -> Result<&str> {
        self.optional_text(name).ok_or_else(|| error!("it lacks the attribute {name}"))
    }

    fn optional_text(&self, name: &str) -> Option<&str> {
        match self.attributes.iter().find(|(given, _)| given == name)? {
            (_, Attr::Text(text)) => Some(text),
            _ => None,
        }
    }

    /// The name of its node: its layer's path, its op and its position.
    pub fn label(&self) -> String {
        let layer = self.optional_text("struct_name").unwrap_or_default().trim_start_matches('/');
        [layer, &self.name, "_", &self.position.to_string()].concat()
    }

    /// Its results, and the arguments of its blocks.
    pub fn values(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().chain(self.blocks.iter().flat_map(|block| &block.arguments))
    }
}

impl Output {
    fn new(saved::Value { id, ty }: saved::Value, stops_gradient: bool) -> Self {
        let saved::Type { dtype, is_complex, shape, length } = ty;
        Self { id, dtype, is_complex, shape, length, stops_gradient }
    }
}
