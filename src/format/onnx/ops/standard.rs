//! A standard op, as it is put together for one call of a kept composite.

use itertools::Itertools;

use super::attributes::{ElementType, Spelling, Spelt};
use crate::error::Result;
use crate::format::onnx::foreign::{Foreign, to_hex};
use crate::format::onnx::proto::{AttributeProto, AttributeType, NodeProto};
use crate::ir::{Args, Attr, AttrValue, Builder, Expr, Type, Values};
use crate::tensor::{DType, Scalar};

/// The opset from which most ops take bf16.
const BF16_OPSET: i64 = 22;

/// A call's results from a standard op, or `None` if that op cannot express the call.
pub type Written<'g> = Option<Result<Values<'g>>>;

/// One call of a kept composite, and the op that it is to be written as.
#[derive(Clone, Copy)]
pub struct KeptCall<'a, 'g> {
    pub args: Args<'a, 'g>,
    pub types: &'a [Type],
    pub name: &'static str,
    pub since: i64,
}

pub struct Standard<'g> {
    builder: &'g Builder,
    node: NodeProto,
    /// The first opset that has it in this form.
    since: i64,
    inputs: Vec<Option<Expr<'g>>>,
}

impl<'g> KeptCall<'_, 'g> {
    pub fn x(self) -> Expr<'g> {
        self.args.get(0)
    }

    pub fn builder(self) -> &'g Builder {
        self.args.builder()
    }

    /// The op on the call's own operands, with no attributes.
    pub fn standard(self) -> Standard<'g> {
        let node = NodeProto { op_type: self.name.into(), ..NodeProto::default() };
        let op = Standard { builder: self.builder(), node, since: self.since, inputs: self.args.all().into() };
        op.since_if(self.types[0].dtype == DType::BF16, BF16_OPSET)
    }

    /// The same with a composite's declared attributes.
    pub fn standard_of(self, op: &impl Spelt) -> Standard<'g> {
        let mut standard = self.standard();
        standard.node.attribute.extend(op.spell().iter().filter_map(|(name, value)| attribute(name, value)));
        standard
    }

    /// The op, with all of the call's results.
    pub fn finish(self, standard: Standard<'g>) -> Written<'g> {
        Some(standard.giving(self.types))
    }
}

impl<'g> Standard<'g> {
    pub fn on(self, inputs: impl IntoIterator<Item = impl Into<Option<Expr<'g>>>>) -> Self {
        Self { inputs: inputs.into_iter().map_into().collect(), ..self }
    }

    /// Adds an attribute, unless it is `None` or an empty list.
    pub fn with(mut self, name: &str, value: &impl AttrValue) -> Self {
        self.node.attribute.extend(attribute(name, &value.to_attr()));
        self
    }

    /// Adds an attribute that only a later opset has, unless it is `None`.
    pub fn with_since(self, opset: i64, name: &str, value: Option<impl AttrValue>) -> Self {
        self.since_if(value.is_some(), opset).with(name, &value)
    }

    pub fn spelling<T>(mut self, name: &str, spelling: impl Spelling<T>, value: &T) -> Self {
        self.node.attribute.extend(attribute(name, &spelling.write(value)));
        self
    }

    pub fn with_dtype(self, name: &str, dtype: DType) -> Self {
        self.spelling(name, ElementType, &dtype)
    }

    pub fn without(mut self, names: &[&str]) -> Self {
        self.node.attribute.retain(|attribute| !names.contains(&&attribute.name[..]));
        self
    }

    pub fn since_if(self, condition: bool, opset: i64) -> Self {
        Self { since: if condition { self.since.max(opset) } else { self.since }, ..self }
    }

    /// Says which of its outputs are given, where some in between are left out.
    pub fn outputs(mut self, given: &[bool]) -> Self {
        self.node.output = given.iter().map(|&is_given| if is_given { "result" } else { "" }.into()).collect();
        self
    }

    /// Calls it, for results of these types.
    pub fn giving(self, types: &[Type]) -> Result<Values<'g>> {
        let Self { builder, node, since, inputs } =
            if self.node.output.is_empty() { self.outputs(&vec![true; types.len()]) } else { self };
        let (dtypes, shapes) = types.iter().map(|ty| (ty.dtype, ty.shape)).unzip();
        let foreign =
            Foreign { node: to_hex(&node), op: node.op_type, version: since, dtypes, shapes, ..Foreign::default() };
        builder.call(foreign, &inputs)
    }
}

pub fn attribute(name: &str, value: &Attr) -> Option<AttributeProto> {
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
