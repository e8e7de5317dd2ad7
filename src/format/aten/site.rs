//! One op where it is applied: its arguments, and the types that the file gives its results.
//!
//! An argument that the caller left out is not in the file. So a rule asks for a required one by its position or its name,
//! and for any other by its name, with the default.

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::Arc;

use super::memory::Place;
use super::schema::TensorMeta;
use super::value::{FromValue, Value};
use crate::error::{Result, error};
use crate::format::calls;
use crate::format::unread::Tracked;
use crate::ir::{Builder, Composite, Expr, Values};
use crate::shape::{Axes, resolve_axes, resolve_axis};
use crate::tensor::DType;

/// The arguments that say where and how a result is stored or computed, and have no bearing on its elements.
const BOOKKEEPING: [&str; 10] = [
    "device",
    "layout",
    "memory_format",
    "pin_memory",
    "non_blocking",
    "copy",
    "requires_grad",
    "cudnn_enable",
    "cudnn_enabled",
    "sparse_grad",
];

pub type Arguments<'a, 'g> = Vec<(&'a str, Value<'a, 'g>)>;

/// What a rule needs to know of a node, but for its arguments.
#[derive(Clone)]
pub struct Header<'a, 'g> {
    /// Without its namespace, its overload, and the ending of a variant that writes in place or copies.
    pub name: &'a str,
    pub builder: &'g Builder,
    /// The file's type of the first argument.
    pub operand: Option<&'a TensorMeta>,
    pub results: Vec<Option<&'a TensorMeta>>,
    /// The names of the ops to leave whole.
    pub keep: &'a [String],
}

pub struct Site<'s, 'a, 'g> {
    header: &'s Header<'a, 'g>,
    arguments: Tracked<(&'a str, &'s Value<'a, 'g>)>,
    updates: RefCell<Vec<(Place, Expr<'g>)>>,
}

impl<'a, 'g> std::ops::Deref for Site<'_, 'a, 'g> {
    type Target = Header<'a, 'g>;

    fn deref(&self) -> &Self::Target {
        self.header
    }
}

/// The position of an argument, or its name.
pub trait Key: Copy + Display {
    fn read<T: Copy>(self, arguments: &Tracked<(&str, T)>) -> Option<T>;
}

impl Key for usize {
    fn read<T: Copy>(self, arguments: &Tracked<(&str, T)>) -> Option<T> {
        arguments.read(self).map(|(_, value)| value)
    }
}

impl Key for &str {
    fn read<T: Copy>(self, arguments: &Tracked<(&str, T)>) -> Option<T> {
        arguments.read_named(self)
    }
}

impl<'s, 'a, 'g> Site<'s, 'a, 'g> {
    pub fn new(header: &'s Header<'a, 'g>, arguments: &'s Arguments<'a, 'g>) -> Self {
        let arguments = arguments.iter().map(|(name, value)| (*name, value)).collect();
        Self { header, arguments, updates: RefCell::default() }
    }

    /// Refuses an argument that the rule did not read, and gives what the rule has written to its arguments.
    pub fn finish(&self) -> Result<Vec<(Place, Expr<'g>)>> {
        let matters = |(name, value): &(&str, &Value)| !BOOKKEEPING.contains(name) && !matches!(value, Value::None);
        match self.arguments.unread().find(|(_, argument)| matters(argument)) {
            Some((_, (name, _))) => Err(error!("it has the argument {name:?}, which unfuse does not read")
                .help("compute the same without that argument")),
            None => Ok(self.updates.take()),
        }
    }

    /// Accepts arguments that have no bearing on the result.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.has(*name));
    }

    pub fn has(&self, key: impl Key) -> bool {
        self.raw(key).is_some()
    }

    pub fn raw(&self, key: impl Key) -> Option<&'s Value<'a, 'g>> {
        key.read(&self.arguments).filter(|value| !matches!(value, Value::None))
    }

    /// The arguments from this position on.
    pub fn rest(&self, start: usize) -> Vec<Value<'a, 'g>> {
        (start..self.arguments.len()).map(|position| self.raw(position).cloned().unwrap_or(Value::None)).collect()
    }

    pub fn optional<T: FromValue<'a, 'g>>(&self, key: impl Key) -> Result<Option<T>> {
        self.raw(key).map(T::from_value).transpose().map_err(|error| error.context(format_args!("argument {key}")))
    }

    pub fn get<T: FromValue<'a, 'g>>(&self, key: impl Key) -> Result<T> {
        self.optional(key)?.ok_or_else(|| error!("it lacks argument {key}"))
    }

    pub fn or<T: FromValue<'a, 'g>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub fn tensor(&self, key: impl Key) -> Result<Expr<'g>> {
        self.get(key)
    }

    /// The first argument, which is a tensor.
    pub fn x(&self) -> Result<Expr<'g>> {
        self.get(0)
    }

    /// A tensor or a number, in this dtype.
    pub fn operand(&self, key: impl Key, dtype: DType) -> Result<Expr<'g>> {
        Ok(self.get::<Value>(key)?.to_expr(self.builder)?.cast(dtype))
    }

    pub fn optional_operand(&self, key: impl Key, dtype: DType) -> Result<Option<Expr<'g>>> {
        self.has(key).then(|| self.operand(key, dtype)).transpose()
    }

    /// The dtype of the first result, which an argument `dtype` only repeats.
    pub fn dtype(&self) -> Result<DType> {
        self.ignore(&["dtype"]);
        self.dtype_of(0)
    }

    pub fn dtype_of(&self, result: usize) -> Result<DType> {
        self.results.get(result).copied().flatten().ok_or_else(|| error!("result {result} is no tensor"))?.dtype()
    }

    /// An axis of x.
    pub fn axis(&self, key: impl Key, x: Expr) -> Result<usize> {
        resolve_axis(self.get(key)?, x.rank())
    }

    pub fn axes(&self, key: impl Key, x: Expr) -> Result<Axes> {
        resolve_axes(&self.get::<Vec<i64>>(key)?, x.rank())
    }

    /// Writes to an argument, as batch norm does to its statistics.
    pub fn update(&self, key: impl Key, value: Expr<'g>) -> Result<()> {
        self.updates.borrow_mut().push((self.get(key)?, value));
        Ok(())
    }

    /// Calls a composite whose result follows from sizes.
    pub fn generate(&self, op: impl Composite, operands: &[Option<Expr<'g>>]) -> Result<Expr<'g>> {
        Ok(calls::generate(self.builder, Arc::new(op), operands, self.name, self.keep)?[0])
    }
}

/// All results of a composite on x and these further operands.
pub fn call_all<'g>(op: impl Composite, x: Expr<'g>, others: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
    calls::call(x.builder(), Arc::new(op), &[&[Some(x)], others].concat())
}

/// The first of those.
pub fn call<'g>(op: impl Composite, x: Expr<'g>, others: &[Option<Expr<'g>>]) -> Result<Expr<'g>> {
    Ok(call_all(op, x, others)?[0])
}
