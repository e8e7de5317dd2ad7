//! The JSON of `model.json`, decoded straight into the little that is needed of it.

use std::borrow::Cow;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::dtypes::dtype_tagged;
use super::program::{Id, Operation};
use crate::ir::Attr;
use crate::tensor::{DType, Scalar};

#[derive(Deserialize)]
pub struct File {
    pub base_code: Header,
    pub program: Program,
}

#[derive(Deserialize)]
pub struct Header {
    pub magic: String,
    /// Our own addition, which Paddle passes over.
    #[serde(default)]
    pub metadata: Vec<(String, String)>,
}

#[derive(Deserialize)]
pub struct Program {
    pub regions: [Region; 1],
}

#[derive(Deserialize)]
pub struct Region {
    pub blocks: Vec<Block>,
}

#[derive(Deserialize)]
pub struct Block {
    #[serde(default)]
    pub args: Vec<Value>,
    pub ops: Vec<Operation>,
}

#[derive(Deserialize)]
pub struct Op<'a> {
    #[serde(rename = "#", borrow)]
    pub name: Cow<'a, str>,
    #[serde(rename = "A", default)]
    pub attributes: Vec<Attribute>,
    #[serde(rename = "I", default)]
    pub inputs: Vec<Value>,
    #[serde(rename = "O", default)]
    pub outputs: Outputs,
    #[serde(rename = "OA", default)]
    pub flags: Vec<Attribute>,
    #[serde(default)]
    pub regions: Vec<Region>,
}

/// An operand, a result, or the argument of a block.
#[derive(Deserialize)]
pub struct Value {
    #[serde(rename = "%", alias = "#")]
    pub id: Id,
    #[serde(rename = "TT", default)]
    pub ty: Type,
}

/// A list, or a weight's one result.
#[derive(Default)]
pub struct Outputs(pub Vec<Value>);

/// An attribute without its tags. Those of a weight have no names.
pub struct Attribute {
    pub name: Option<String>,
    pub value: Attr,
}

/// See [`Output`](super::program::Output).
#[derive(Default)]
pub struct Type {
    pub dtype: Option<DType>,
    pub is_complex: bool,
    pub shape: Vec<i64>,
    pub length: Option<usize>,
}

#[derive(Deserialize)]
struct Tagged<'a> {
    #[serde(rename = "#", borrow, default)]
    tag: Cow<'a, str>,
    #[serde(rename = "D", default)]
    parts: Parts,
}

/// What a type is made of: the types of a list, or a tensor's element type, its sizes and more.
#[derive(Default)]
struct Parts {
    first: Type,
    second: Sizes,
    count: usize,
}

/// Empty where another type stands in their place.
#[derive(Default)]
struct Sizes(Vec<i64>);

#[derive(Deserialize)]
#[serde(field_identifier)]
enum Key {
    #[serde(rename = "N")]
    Name,
    #[serde(rename = "AT", alias = "D")]
    Value,
    /// JSON has no "INF" and no "NaN", so they are saved as text under a key of their own.
    #[serde(rename = "VD")]
    Special,
    #[serde(other)]
    Other,
}

impl<'de> Deserialize<'de> for Type {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Tagged { tag, parts: Parts { first, second, count } } = Tagged::deserialize(deserializer)?;
        let element = |dtype, is_complex| Self { dtype, is_complex, ..Self::default() };
        Ok(match &*tag {
            "0.t_vec" => Self { length: Some(count), ..first },
            _ if count > 0 => Self { shape: second.0, length: None, ..first },
            "0.t_c64" => element(Some(DType::F32), true),
            "0.t_c128" => element(Some(DType::F64), true),
            tag => element(dtype_tagged(tag), false),
        })
    }
}

/// Decodes a type from the kinds of JSON that these methods of a visitor take.
macro_rules! visited {
    ($Type:ident as $expected:literal { $($methods:tt)* }) => {
        impl<'de> Deserialize<'de> for $Type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Own;
                impl<'de> Visitor<'de> for Own {
                    type Value = $Type;

                    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                        f.write_str($expected)
                    }

                    $($methods)*
                }
                deserializer.deserialize_any(Own)
            }
        }
    };
}

fn items<'de, T: Deserialize<'de>, A: SeqAccess<'de>>(mut list: A) -> Result<Vec<T>, A::Error> {
    std::iter::from_fn(|| list.next_element().transpose()).collect()
}

visited!(Outputs as "results" {
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Outputs, A::Error> {
        items(list).map(Outputs)
    }

    fn visit_map<A: MapAccess<'de>>(self, only: A) -> Result<Outputs, A::Error> {
        Ok(Outputs(vec![Value::deserialize(MapAccessDeserializer::new(only))?]))
    }
});

visited!(Parts as "the parts of a type" {
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Parts, A::Error> {
        let Some(first) = list.next_element()? else { return Ok(Parts::default()) };
        let Some(second) = list.next_element()? else { return Ok(Parts { first, count: 1, ..Parts::default() }) };
        Ok(Parts { first, second, count: 2 + items::<IgnoredAny, _>(list)?.len() })
    }
});

visited!(Sizes as "sizes" {
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Sizes, A::Error> {
        items(list).map(Sizes)
    }

    fn visit_map<A: MapAccess<'de>>(self, other: A) -> Result<Sizes, A::Error> {
        IgnoredAny.visit_map(other).map(|_| Sizes::default())
    }
});

fn unnamed<E>(value: Attr) -> Result<Attribute, E> {
    Ok(Attribute { name: None, value })
}

visited!(Attribute as "an attribute" {
    fn visit_unit<E>(self) -> Result<Attribute, E> {
        unnamed(Attr::None)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Attribute, E> {
        unnamed(Attr::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Attribute, E> {
        unnamed(Attr::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Attribute, E> {
        unnamed(Attr::Number(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Attribute, E> {
        unnamed(Attr::Number(value.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Attribute, E> {
        unnamed(Attr::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Attribute, A::Error> {
        unnamed(Attr::List(items(list)?.into_iter().map(|item: Attribute| item.value).collect()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Attribute, A::Error> {
        let mut attribute = Attribute { name: None, value: Attr::None };
        while let Some(key) = entries.next_key()? {
            match key {
                Key::Name => attribute.name = Some(entries.next_value()?),
                Key::Value => attribute.value = entries.next_value::<Attribute>()?.value,
                Key::Special => {
                    let special = entries.next_value::<String>()?.parse().map(Scalar::Float);
                    attribute.value = special.map_or(Attr::None, Attr::Number);
                }
                Key::Other => _ = entries.next_value::<IgnoredAny>()?,
            }
        }
        Ok(attribute)
    }
});
