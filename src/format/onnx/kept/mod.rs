//! Composites that are still whole when a graph is written. Each becomes its standard ONNX op, held as a [`Foreign`]
//! call, so that the writer treats it like an op that we never knew.

mod layers;
mod tensors;

use std::borrow::Cow;
use std::rc::Rc;

use itertools::Itertools;
use prost::Message;
use rustc_hash::FxHashMap;

use super::proto::{AttributeProto, AttributeType, FunctionProto, GraphProto, NodeProto, code_of};
use crate::decomp::foreign::Foreign;
use crate::error::{Result, ensure, error};
use crate::ir::{Args, Attr, AttrValue, Builder, Composite, Expr, Graph, Op, Type, Values};
use crate::tensor::{DType, Scalar};

/// A standard op, as it is put together for one call.
struct Standard<'g> {
    node: NodeProto,
    /// The first opset that has it in this form.
    since: i64,
    inputs: Vec<Option<Expr<'g>>>,
}

/// One call of a composite.
#[derive(Clone, Copy)]
struct Call<'a, 'g> {
    op: &'a dyn Composite,
    args: Args<'a, 'g>,
    types: &'a [Type],
}

/// The graph with every composite as an ONNX op.
pub fn standardize(graph: &Graph) -> Result<Cow<'_, Graph>> {
    if !graph.nodes().iter().any(|node| matches!(node.op, Op::Call(_))) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    builder.set_keep(Rc::new(|op| op.downcast::<Foreign>().is_some()));
    let images = builder.replay(graph, &mut |value, node, args| match &node.op {
        Op::Call(call) if call.op.downcast::<Foreign>().is_none() => {
            let (operands, types) = (call.spread(args.iter().copied()), graph.result_types(value));
            Call { op: &*call.op, args: Args::of(&*call.op, &builder, &operands), types: &types }
                .standardized()
                .map(Some)
        }
        _ => Ok(None),
    })?;
    builder.finish_like(graph, &images).map(Cow::Owned)
}

impl<'g> Call<'_, 'g> {
    fn standardized(self) -> Result<Values<'g>> {
        let mut results = layers::standard(self).or_else(|| tensors::standard(self)).unwrap_or_else(|| {
            Err(error!("ONNX has no standard op for this {}", self.op.name())
                .help("leave it out of --keep, or write .uf"))
        })?;
        // The results that the standard op lacks, such as the statistics that a gradient reads, are primitives.
        if results.len() < self.types.len() {
            results.extend(self.op.decompose(self.args)?.into_iter().skip(results.len()));
        }
        Ok(results.into_iter().zip(self.types).map(|(result, ty)| result.reshape(ty.shape).cast(ty.dtype)).collect())
    }

    /// A standard op on the call's own operands.
    fn op(self, name: &str, since: i64) -> Standard<'g> {
        let since = since.max(match (name, self.types[0].dtype) {
            ("Celu", DType::F32) => since,
            ("Celu", _) | ("Einsum", DType::BF16) => 28,
            (_, DType::BF16) => 22,
            _ => since,
        });
        Standard {
            node: NodeProto { op_type: name.into(), ..NodeProto::default() },
            since,
            inputs: self.args.all().into(),
        }
    }

    fn x(self) -> Expr<'g> {
        self.args.get(0)
    }

    /// The op, with all of the call's results.
    fn finish(self, standard: Standard<'g>) -> Option<Result<Values<'g>>> {
        Some(standard.giving(self.args.builder(), self.types))
    }

    /// The op, with this one result.
    fn finish_as(self, standard: Standard<'g>, ty: Type) -> Option<Result<Values<'g>>> {
        Some(standard.giving(self.args.builder(), &[ty]))
    }
}

impl<'g> Standard<'g> {
    fn on(self, inputs: impl IntoIterator<Item = impl Into<Option<Expr<'g>>>>) -> Self {
        Self { inputs: inputs.into_iter().map_into().collect(), ..self }
    }

    /// Adds an attribute, unless it is `None` or an empty list.
    fn with(mut self, name: &str, value: &impl AttrValue) -> Self {
        self.node.attribute.extend(attribute(name, &value.to_attr()));
        self
    }

    fn text(self, name: &str, value: &str) -> Self {
        self.with(name, &String::from(value))
    }

    fn dtype(self, name: &str, dtype: DType) -> Self {
        self.with(name, &i64::from(code_of(dtype)))
    }

    fn giving(mut self, builder: &'g Builder, types: &[Type]) -> Result<Values<'g>> {
        if self.node.output.is_empty() {
            self.node.output = vec!["result".into(); types.len()];
        }
        let (dtypes, shapes) = types.iter().map(|ty| (ty.dtype, ty.shape)).unzip();
        let (op, node) = (self.node.op_type.clone(), encode(&self.node));
        builder.call(Foreign { op, version: self.since, dtypes, shapes, node, ..Foreign::default() }, &self.inputs)
    }
}

fn attribute(name: &str, value: &Attr) -> Option<AttributeProto> {
    let typed =
        |kind: AttributeType| AttributeProto { name: name.into(), r#type: kind.into(), ..AttributeProto::default() };
    Some(match value {
        Attr::None | Attr::Size(_) => return None,
        &Attr::Bool(flag) => AttributeProto { i: Some(flag.into()), ..typed(AttributeType::Int) },
        &Attr::Number(Scalar::Int(number)) => AttributeProto { i: Some(number as i64), ..typed(AttributeType::Int) },
        &Attr::Number(Scalar::Float(number)) => {
            AttributeProto { f: Some(number as f32), ..typed(AttributeType::Float) }
        }
        Attr::Text(text) => AttributeProto { s: Some(text.clone().into()), ..typed(AttributeType::String) },
        Attr::List(items) => {
            let items: Vec<_> = items.iter().map(|item| attribute(name, item)).collect::<Option<_>>()?;
            match items.first()?.r#type() {
                AttributeType::Int => {
                    AttributeProto { ints: items.iter().map(|item| item.i()).collect(), ..typed(AttributeType::Ints) }
                }
                AttributeType::Float => AttributeProto {
                    floats: items.iter().map(|item| item.f()).collect(),
                    ..typed(AttributeType::Floats)
                },
                _ => AttributeProto {
                    strings: items.into_iter().filter_map(|item| item.s).collect(),
                    ..typed(AttributeType::Strings)
                },
            }
        }
    })
}

/// A node or a function in the form that [`Foreign`] holds.
pub fn encode(message: &impl Message) -> String {
    message.encode_to_vec().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex<M: Message + Default>(text: &str) -> Option<M> {
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let bytes: Vec<u8> = text.as_bytes().chunks(2).map(byte).collect::<Option<_>>()?;
    M::decode(&bytes[..]).ok()
}

pub fn decode(foreign: &Foreign) -> Result<(NodeProto, Vec<FunctionProto>)> {
    let node: NodeProto = from_hex(&foreign.node).ok_or_else(|| error!("its node is damaged"))?;
    let functions: Option<_> = foreign.functions.iter().map(|function| from_hex(function)).collect();
    let results = node.output.iter().filter(|name| !name.is_empty()).count();
    ensure!(results == foreign.dtypes.len(), "its node has {results} results, and {} are typed", foreign.dtypes.len());
    Ok((node, functions.ok_or_else(|| error!("one of its functions is damaged"))?))
}

/// Makes a node's subgraphs fit another graph: what they capture gets its new name, and their own names get a prefix.
pub fn rename_within(node: &mut NodeProto, captured: &FxHashMap<&str, String>, prefix: &str) {
    let graphs = node
        .attribute
        .iter_mut()
        .flat_map(|attribute| attribute.g.as_deref_mut().into_iter().chain(&mut attribute.graphs));
    for GraphProto { node: nodes, initializer, input, output, value_info, sparse_initializer, .. } in graphs {
        nodes.iter_mut().for_each(|inner| rename_within(inner, captured, prefix));
        let stored =
            initializer.iter_mut().chain(sparse_initializer.iter_mut().filter_map(|sparse| sparse.values.as_mut()));
        let typed = input.iter_mut().chain(output).chain(value_info).map(|info| &mut info.name);
        let wired = nodes.iter_mut().flat_map(|inner| inner.input.iter_mut().chain(&mut inner.output));
        for name in stored.map(|tensor| &mut tensor.name).chain(typed).chain(wired).filter(|name| !name.is_empty()) {
            *name = captured.get(&name[..]).cloned().unwrap_or_else(|| format!("{prefix}{name}"));
        }
    }
}
