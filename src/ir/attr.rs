//! Attributes in the one form that the text format, the registry and the passes all read.

use std::fmt;

use itertools::Itertools;

use crate::error::{Result, bail, ensure, error};
use crate::shape::{Axes, Dim, Name, Shape};
use crate::tensor::{DType, Scalar};

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum Attr {
    /// Left out.
    None,
    /// `true` or `false`.
    Bool(bool),
    /// An integer or a float.
    Number(Scalar),
    /// A symbolic size.
    Size(Dim),
    /// A keyword, a dtype or a name.
    Text(String),
    /// A list.
    List(Vec<Attr>),
}

/// A Rust type that an attribute can have.
pub trait AttrValue: Sized {
    /// The general form.
    fn to_attr(&self) -> Attr;

    /// Reads the general form.
    fn from_attr(attr: &Attr) -> Result<Self>;
}

impl Attr {
    /// The attribute of this name, if it is in the list.
    pub fn find<T: AttrValue>(attributes: &[(&str, Self)], name: &str) -> Result<Option<T>> {
        let found = attributes.iter().find(|(given, _)| *given == name);
        found.map(|(_, attr)| T::from_attr(attr).map_err(|error| error!("{name}: {}", error.cause()))).transpose()
    }

    /// Refuses an attribute that `op` does not know, or that is given twice.
    pub fn check_names(op: &str, attributes: &[(&str, Self)], known: &[&str]) -> Result<()> {
        for (position, &(name, _)) in attributes.iter().enumerate() {
            if !known.contains(&name) {
                return Err(error!("{op} has no attribute {name:?}").suggest(name, known.iter().copied()));
            }
            ensure!(attributes[..position].iter().all(|(earlier, _)| *earlier != name), "{name} is given twice");
        }
        Ok(())
    }

    pub(crate) fn is_symbolic(&self) -> bool {
        matches!(self, Self::Size(_)) || matches!(self, Self::List(items) if items.iter().any(Self::is_symbolic))
    }

    pub(crate) fn map_dims(&self, f: &impl Fn(Dim) -> Dim) -> Self {
        match self {
            Self::Size(dim) => f(*dim).to_attr(),
            Self::List(items) => Self::List(items.iter().map(|item| item.map_dims(f)).collect()),
            other => other.clone(),
        }
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Number(Scalar::Int(value)) => write!(f, "{value}"),
            Self::Number(Scalar::Float(value)) if value.is_nan() => f.write_str("nan"),
            Self::Number(Scalar::Float(value)) => write!(f, "{value:?}"),
            Self::Size(dim) => write!(f, "{dim}"),
            Self::Text(text) => write!(f, "{}", Name(text)),
            Self::List(items) => write!(f, "[{}]", items.iter().format(", ")),
        }
    }
}

macro_rules! attr_values {
    ($($T:ty, $what:literal, |$value:ident| $to:expr, { $($pattern:pat => $from:expr),+ };)*) => {$(
        impl AttrValue for $T {
            fn to_attr(&self) -> Attr {
                let $value = self;
                $to
            }

            fn from_attr(attr: &Attr) -> Result<Self> {
                let value = match attr {
                    $($pattern => $from,)+
                    _ => None,
                };
                value.ok_or_else(|| error!("expected {}, found {attr}", $what))
            }
        }
    )*};
}

attr_values! {
    bool, "true or false", |value| Attr::Bool(*value), { Attr::Bool(value) => Some(*value) };
    f64, "a number", |value| Attr::Number((*value).into()), { Attr::Number(value) => Some(value.to_f64()) };
    i64, "an integer", |value| Attr::Number((*value).into()), { Attr::Number(Scalar::Int(n)) => (*n).try_into().ok() };
    u32, "a count", |value| Attr::Number((*value).into()), { Attr::Number(Scalar::Int(n)) => (*n).try_into().ok() };
    u64, "a count", |value| Attr::Number((*value).into()), { Attr::Number(Scalar::Int(n)) => (*n).try_into().ok() };
    usize, "a count", |value| (*value as u64).to_attr(), {
        Attr::Number(Scalar::Int(n)) => i64::try_from(*n).ok().and_then(|n| n.try_into().ok())
    };
    String, "a string", |value| Attr::Text(value.clone()), { Attr::Text(text) => Some(text.clone()) };
    DType, "a dtype", |value| Attr::Text(value.name().into()), { Attr::Text(text) => DType::from_name(text) };
    Dim, "a size", |value| value.known().map_or(Attr::Size(*value), |n| n.to_attr()), {
        Attr::Number(Scalar::Int(n)) => (*n).try_into().ok().map(Dim::Known),
        Attr::Size(dim) => Some(*dim),
        Attr::Text(name) => Some(Dim::named(name))
    };
}

impl<T: AttrValue> AttrValue for Option<T> {
    fn to_attr(&self) -> Attr {
        self.as_ref().map_or(Attr::None, T::to_attr)
    }

    fn from_attr(attr: &Attr) -> Result<Self> {
        (*attr != Attr::None).then(|| T::from_attr(attr)).transpose()
    }
}

macro_rules! attr_lists {
    ($([$($generic:tt)*] $List:ty, $Item:ty;)*) => {$(
        impl<$($generic)*> AttrValue for $List {
            fn to_attr(&self) -> Attr {
                Attr::List(self.iter().map(AttrValue::to_attr).collect())
            }

            fn from_attr(attr: &Attr) -> Result<Self> {
                let Attr::List(items) = attr else { bail!("expected a list, found {attr}") };
                items.iter().map(<$Item>::from_attr).collect()
            }
        }
    )*};
}

attr_lists! {
    [T: AttrValue] Vec<T>, T;
    [] Axes, usize;
    [] Shape, Dim;
}

/// Declares enums whose variants are spelt as keywords, and can be attributes.
macro_rules! keywords {
    ($($(#[$meta:meta])* $vis:vis enum $Enum:ident { $($(#[$doc:meta])* $Variant:ident = $name:literal),+ $(,)? })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $vis enum $Enum {
            $(#[doc = concat!("`", $name, "`")] $(#[$doc])* $Variant),+
        }

        impl $Enum {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$Variant),+];

            /// Its keyword.
            pub fn name(self) -> &'static str {
                [$($name),+][self as usize]
            }

            /// The variant of this keyword.
            pub fn from_name(name: &str) -> $crate::error::Result<Self> {
                let found = Self::ALL.iter().copied().find(|variant| variant.name() == name);
                found.ok_or_else(|| $crate::error::error!("{name:?} is not one of {}", [$($name),+].join(", ")))
            }
        }

        impl $crate::ir::AttrValue for $Enum {
            fn to_attr(&self) -> $crate::ir::Attr {
                $crate::ir::Attr::Text(self.name().into())
            }

            fn from_attr(attr: &$crate::ir::Attr) -> $crate::error::Result<Self> {
                Self::from_name(&<String as $crate::ir::AttrValue>::from_attr(attr)?)
            }
        }
    )+};
}
pub(crate) use keywords;
