//! The arguments and results of nodes, and their conversion to what a rule asks for.

use super::memory::Place;
use super::schema::Graph;
use crate::error::{Error, Result, error};
use crate::ir::{Builder, Expr};
use crate::shape::{Dim, Shape};
use crate::tensor::DType;

#[derive(Clone)]
pub enum Value<'a, 'g> {
    None,
    /// Its elements when it was looked up, and where later writes go.
    Tensor(Expr<'g>, Place),
    Int(Dim),
    /// 0 or 1.
    Bool(Dim),
    Float(f64),
    /// A float or a bool that is computed when the graph runs, as a 0-D tensor.
    Computed(Expr<'g>),
    Text(&'a str),
    List(Vec<Self>),
    Graph(&'a Graph),
    /// A device or an object, which no rule reads.
    Other,
}

impl<'g> Value<'_, 'g> {
    /// A tensor as it is, or a number as a 0-D one.
    pub fn to_expr(&self, builder: &'g Builder) -> Result<Expr<'g>> {
        match *self {
            Self::Tensor(value, _) | Self::Computed(value) => Ok(value),
            Self::Int(Dim::Known(number)) => Ok(builder.scalar(DType::I64, number)),
            Self::Int(size) => Ok(builder.size(size)),
            Self::Bool(truth) => Ok(builder.size(truth).cast(DType::Bool)),
            Self::Float(number) => Ok(builder.scalar(DType::F64, number)),
            _ => Err(expected("a tensor or a number")),
        }
    }
}

pub trait FromValue<'a, 'g>: Sized {
    fn from_value(value: &Value<'a, 'g>) -> Result<Self>;
}

fn expected(what: &str) -> Error {
    error!("it must be {what}")
}

macro_rules! conversions {
    ($($T:ty, $what:literal { $($pattern:pat => $result:expr),* })*) => {$(
        impl<'a, 'g> FromValue<'a, 'g> for $T {
            fn from_value(value: &Value<'a, 'g>) -> Result<Self> {
                match *value {
                    $($pattern => $result,)*
                    _ => Err(expected($what)),
                }
            }
        }
    )*};
}

conversions! {
    Expr<'g>, "a tensor" { Value::Tensor(value, _) => Ok(value) }
    Place, "a tensor" { Value::Tensor(_, place) => Ok(place) }
    Dim, "an integer" { Value::Int(size) | Value::Bool(size) => Ok(size) }
    i64, "an integer" { Value::Int(size) | Value::Bool(size) => size.require_known("it") }
    bool, "a bool" { Value::Bool(truth) | Value::Int(truth) => Ok(truth.require_known("it")? != 0) }
    f64, "a number" {
        Value::Float(number) => Ok(number),
        Value::Int(size) | Value::Bool(size) => Ok(size.require_known("it")? as f64),
        Value::Computed(number) => match number.constant() {
            Some(constant) => Ok(constant.get(0).to_f64()),
            None => Err(expected("a constant").needing_all(number.needs().unwrap_or_default())),
        }
    }
    &'a str, "a string" { Value::Text(text) => Ok(text) }
    &'a Graph, "a graph" { Value::Graph(graph) => Ok(graph) }
}

impl<'a, 'g> FromValue<'a, 'g> for Value<'a, 'g> {
    fn from_value(value: &Self) -> Result<Self> {
        Ok(value.clone())
    }
}

impl<'a, 'g, T: FromValue<'a, 'g>> FromValue<'a, 'g> for Option<T> {
    fn from_value(value: &Value<'a, 'g>) -> Result<Self> {
        if let Value::None = value { Ok(None) } else { T::from_value(value).map(Some) }
    }
}

/// One item stands for a list of it.
impl<'a, 'g, T: FromValue<'a, 'g>> FromValue<'a, 'g> for Vec<T> {
    fn from_value(value: &Value<'a, 'g>) -> Result<Self> {
        match value {
            Value::List(items) => items.iter().map(T::from_value).collect(),
            _ => Ok(vec![T::from_value(value)?]),
        }
    }
}

impl<'a, 'g> FromValue<'a, 'g> for Shape {
    fn from_value(value: &Value<'a, 'g>) -> Result<Self> {
        Vec::<Dim>::from_value(value).map(Self::from)
    }
}
