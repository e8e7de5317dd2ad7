//! A composite's attributes under their ONNX names, declared once for reading and for writing.

use itertools::Itertools;

use super::node::Node;
use crate::error::{Result, error};
use crate::format::onnx::proto::code_of;
use crate::ir::{Attr, AttrValue, Composite};
use crate::tensor::DType;

/// A composite whose attributes ONNX spells. `attributes!` writes this.
pub trait Spelt: Composite + Sized {
    /// An attribute that the node lacks, or that is not declared, keeps the composite's default.
    fn read(n: &Node) -> Result<Self>;

    fn spell(&self) -> Vec<(&'static str, Attr)>;
}

/// Declares `field: "name"` for each attribute, then `as` and its [`Spelling`] unless that is [`Plain`].
macro_rules! attributes {
    ($($Op:ident { $($field:ident: $name:literal $(as $spelling:expr)?),* $(,)? })*) => {$(
        impl $crate::format::onnx::ops::attributes::Spelt for $Op {
            #[allow(unused_mut, unused_variables)]
            fn read(n: &$crate::format::onnx::ops::node::Node) -> $crate::error::Result<Self> {
                let mut op = Self::default();
                $(if let Some(value) = attributes!(@call read($($spelling)?) n, $name)? {
                    op.$field = value;
                })*
                Ok(op)
            }

            fn spell(&self) -> Vec<(&'static str, $crate::ir::Attr)> {
                vec![$(($name, attributes!(@call write($($spelling)?) &self.$field))),*]
            }
        }
    )*};
    (@call $method:ident() $($argument:expr),*) => {
        attributes!(@call $method($crate::format::onnx::ops::attributes::Plain) $($argument),*)
    };
    (@call $method:ident($spelling:expr) $($argument:expr),*) => {
        $crate::format::onnx::ops::attributes::Spelling::$method(&$spelling, $($argument),*)
    };
}

/// How ONNX holds a value of type `T`.
pub trait Spelling<T> {
    fn read(&self, n: &Node, name: &str) -> Result<Option<T>>;

    fn write(&self, value: &T) -> Attr;
}

/// As we do.
pub struct Plain;

/// As we do, and a node must have it.
pub struct Required;

/// A bool as an integer.
pub struct Flag;

/// A float that is whole, as an integer.
pub struct Whole;

/// A dtype by its number.
pub struct ElementType;

/// One of these words. Of two for one value, the first is written.
pub struct Words<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: AttrValue> Spelling<T> for Plain {
    fn read(&self, n: &Node, name: &str) -> Result<Option<T>> {
        n.get(name)
    }

    fn write(&self, value: &T) -> Attr {
        value.to_attr()
    }
}

impl<T: AttrValue> Spelling<T> for Required {
    fn read(&self, n: &Node, name: &str) -> Result<Option<T>> {
        n.required(name).map(Some)
    }

    fn write(&self, value: &T) -> Attr {
        value.to_attr()
    }
}

impl Spelling<bool> for Flag {
    fn read(&self, n: &Node, name: &str) -> Result<Option<bool>> {
        Ok(n.get::<i64>(name)?.map(|number| number != 0))
    }

    fn write(&self, value: &bool) -> Attr {
        value.to_attr()
    }
}

impl Spelling<f64> for Whole {
    fn read(&self, n: &Node, name: &str) -> Result<Option<f64>> {
        n.get(name)
    }

    fn write(&self, value: &f64) -> Attr {
        (*value as i64).to_attr()
    }
}

impl Spelling<DType> for ElementType {
    fn read(&self, n: &Node, name: &str) -> Result<Option<DType>> {
        n.dtype(name)
    }

    fn write(&self, value: &DType) -> Attr {
        i64::from(code_of(*value)).to_attr()
    }
}

impl<T: Copy + PartialEq> Spelling<T> for Words<T> {
    fn read(&self, n: &Node, name: &str) -> Result<Option<T>> {
        let value = |given: String| {
            let found = self.0.iter().find(|(word, _)| *word == given).map(|&(_, value)| value);
            let words = self.0.iter().map(|(word, _)| word).filter(|word| !word.is_empty());
            found.ok_or_else(|| error!("{name} must be one of {}, but it is {given:?}", words.format(", ")))
        };
        n.get(name)?.map(value).transpose()
    }

    fn write(&self, value: &T) -> Attr {
        self.0.iter().find(|(_, own)| own == value).map_or(Attr::None, |&(word, _)| Attr::Text(word.into()))
    }
}
