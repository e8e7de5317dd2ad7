//! Small ONNX models, written field by field.

use prost::encoding::{bytes, float, int64};
use unfuse::{DType, Program, ReadOptions, Result, Tensor};

/// An encoded protobuf message.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn int(mut self, tag: u32, value: i64) -> Self {
        int64::encode(tag, &value, &mut self.0);
        self
    }

    pub fn bytes(mut self, tag: u32, value: impl AsRef<[u8]>) -> Self {
        bytes::encode(tag, &value.as_ref().to_vec(), &mut self.0);
        self
    }

    fn ints(self, tag: u32, values: &[i64]) -> Self {
        values.iter().fold(self, |message, &value| message.int(tag, value))
    }

    fn each(self, tag: u32, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(tag, value))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn attribute(name: &str, kind: i64) -> Message {
    Message::default().bytes(1, name).int(20, kind)
}

pub fn int(name: &str, value: i64) -> Message {
    attribute(name, 2).int(3, value)
}

pub fn ints(name: &str, values: &[i64]) -> Message {
    attribute(name, 7).ints(8, values)
}

pub fn real(name: &str, value: f32) -> Message {
    let mut message = attribute(name, 1);
    float::encode(2, &value, &mut message.0);
    message
}

pub fn reals(name: &str, values: &[f32]) -> Message {
    let mut message = attribute(name, 6);
    float::encode_repeated(7, values, &mut message.0);
    message
}

pub fn word(name: &str, value: &str) -> Message {
    attribute(name, 3).bytes(4, value)
}

pub fn subgraph(name: &str, graph: Graph) -> Message {
    attribute(name, 5).bytes(6, graph.0)
}

/// In a function's body: a float attribute that takes its value from the call's.
pub fn reference(name: &str, to: &str) -> Message {
    attribute(name, 1).bytes(21, to)
}

/// ONNX's number for one of our dtypes, or a number as it is.
fn code(dtype: &str) -> i64 {
    let names = ["", "f32", "u8", "i8", "u16", "i16", "i32", "i64", "", "bool", "f16", "f64", "u32", "u64"];
    names.iter().position(|name| *name == dtype).map_or_else(|| dtype.parse().unwrap(), |code| code as i64)
}

/// A tensor with no data yet.
pub fn tensor(name: &str, dtype: &str, dims: &[i64]) -> Message {
    Message::default().ints(1, dims).int(2, code(dtype)).bytes(8, name)
}

/// An f32 vector whose data is in another file.
pub fn external(name: &str, length: i64, location: &str, offset: &str) -> Message {
    let entry = |(key, value): (&str, &str)| Message::default().bytes(1, key).bytes(2, value);
    tensor(name, "f32", &[length]).int(14, 1).each(13, [("location", location), ("offset", offset)].map(entry))
}

/// `name`, `name: f32` or `name: f32[n, 3]`.
fn value_info(text: &str) -> Message {
    let Some((name, ty)) = text.split_once(": ") else { return Message::default().bytes(1, text) };
    let (dtype, dims) = ty.split_once('[').map_or((ty, None), |(dtype, dims)| (dtype, dims.strip_suffix(']')));
    let dim = |size: &str| {
        size.parse().map_or_else(|_| Message::default().bytes(2, size), |size| Message::default().int(1, size))
    };
    let shape = dims.map(|dims| Message::default().each(1, dims.split(", ").filter(|size| !size.is_empty()).map(dim)));
    let tensor = Message::default().int(1, code(dtype)).each(2, shape);
    Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, tensor))
}

/// `a, b = domain.Op(x, , z)`, where the domain may be left out.
pub fn node(text: &str, attributes: &[Message]) -> Message {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let (op, inputs) = call.strip_suffix(')').unwrap().split_once('(').unwrap();
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    let inputs = inputs.split_terminator(',').map(str::trim);
    Message::default().each(1, inputs).each(2, outputs.split(", ")).bytes(4, op).each(5, attributes).bytes(7, domain)
}

/// The function `y = local.name(x)`.
pub fn function(name: &str, nodes: &[Message]) -> Message {
    Message::default().bytes(1, name).bytes(4, "x").bytes(5, "y").each(7, nodes).bytes(10, "local")
}

#[derive(Clone, Default)]
pub struct Graph(Message);

pub fn graph(inputs: &[&str], outputs: &[&str]) -> Graph {
    let listed = |values: &[&str]| values.iter().copied().map(value_info).collect::<Vec<_>>();
    Graph(Message::default().each(11, listed(inputs)).each(12, listed(outputs)))
}

impl Graph {
    pub fn op(self, text: &str) -> Self {
        self.op_with(text, &[])
    }

    pub fn op_with(self, text: &str, attributes: &[Message]) -> Self {
        Self(self.0.bytes(1, node(text, attributes)))
    }

    pub fn stating(self, value: &str) -> Self {
        Self(self.0.bytes(13, value_info(value)))
    }

    pub fn stored(self, tensor: Message) -> Self {
        Self(self.0.bytes(5, tensor))
    }

    pub fn sparse(self, values: Message, indices: Message, dims: &[i64]) -> Self {
        Self(self.0.bytes(15, Message::default().bytes(1, values).bytes(2, indices).ints(3, dims)))
    }

    pub fn constant(self, name: &str, value: Tensor) -> Self {
        let dims: Vec<i64> = value.shape().iter().map(|&size| size as i64).collect();
        self.stored(tensor(name, value.dtype().name(), &dims).bytes(9, value.bytes()))
    }

    pub fn list(self, name: &str, values: &[i64]) -> Self {
        self.constant(name, Tensor::from_scalars(DType::I64, &[values.len()], values.iter().copied()))
    }

    /// A 0-D i64.
    pub fn number(self, name: &str, value: i64) -> Self {
        self.constant(name, Tensor::scalar(value))
    }

    pub fn model(self, opset: i64) -> Model {
        let opsets = [("", opset), ("local", 1), ("acme", 3)];
        let opsets = opsets.map(|(domain, version)| Message::default().bytes(1, domain).int(2, version));
        Model(Message::default().int(1, 10).bytes(7, self.0).each(8, opsets))
    }
}

#[derive(Clone)]
pub struct Model(pub Message);

impl Model {
    pub fn defining(self, function: Message) -> Self {
        Self(self.0.bytes(25, function))
    }

    pub fn importing(self, domain: &str, opset: i64) -> Self {
        Self(self.0.bytes(8, Message::default().bytes(1, domain).int(2, opset)))
    }

    pub fn read_with(&self, options: &ReadOptions) -> Result<Program> {
        Program::from_onnx(self.0.0.clone(), options)
    }

    pub fn read(&self) -> Program {
        self.read_with(&ReadOptions::default()).unwrap()
    }

    pub fn error(&self) -> String {
        self.read_with(&ReadOptions::default()).unwrap_err().to_string()
    }

    /// The first output, for these inputs in order.
    pub fn run(&self, inputs: &[Tensor]) -> Tensor {
        self.read().call(inputs, Default::default()).unwrap().remove(0)
    }
}

pub fn keeping(ops: &[&str]) -> ReadOptions {
    ReadOptions { keep: ops.iter().map(|&op| op.into()).collect(), ..Default::default() }
}

pub fn exported(program: &Program) -> Result<Model> {
    let folder = tempfile::tempdir().unwrap();
    program.save(folder.path().join("kept.onnx"))?;
    Ok(Model(Message(std::fs::read(folder.path().join("kept.onnx")).unwrap())))
}

/// `0, 1, 2, ..` as f32, in this shape.
pub fn counting(shape: &[usize]) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(|index: usize| index as f32).collect())
}
