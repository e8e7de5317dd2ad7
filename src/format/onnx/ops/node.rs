//! One node as its rule sees it: operands and attributes, each checked as it is read.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::decomp::quantization::narrow::Format;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::calls;
use crate::format::flow::{Slot, Slots};
use crate::format::onnx::proto::{AttributeProto, AttributeType, GraphProto, NodeProto};
use crate::format::onnx::tensors::{self, Store};
use crate::format::unread::Tracked;
use crate::ir::{Attr, AttrValue, Builder, Composite, Expr, MAX_FOLLOWED, Values};
use crate::shape::{Dim, MAX_RANK, Shape, resolve_axis};
use crate::tensor::{DType, Scalar, Tensor};
use crate::values;

/// The most elements of a constant input that is read as an attribute.
const MAX_LIST: usize = 1 << 16;

/// A node's inputs. One that is left out is `None`.
pub type Inputs<'g> = SmallVec<[Option<Expr<'g>>; 4]>;

pub type Attributes<'m> = SmallVec<[(&'m str, &'m AttributeProto); 4]>;

pub struct Node<'r, 'm, 'g> {
    pub proto: &'m NodeProto,
    /// The opset of the standard domain.
    pub version: i64,
    inputs: Tracked<Option<Expr<'g>>>,
    attributes: Tracked<(&'m str, &'m AttributeProto)>,
    pub builder: &'g Builder,
    pub store: &'r Store<'m>,
    /// The names of the ops to leave whole.
    keep: &'r [String],
    refused: Cell<bool>,
    slots: &'r [Slot<'g>],
    /// The format of its first result, if that is narrow.
    result_format: Cell<Option<Format>>,
}

impl<'r, 'm, 'g> Node<'r, 'm, 'g> {
    pub fn new(
        proto: &'m NodeProto,
        version: i64,
        slots: &'r [Slot<'g>],
        attributes: Attributes<'m>,
        builder: &'g Builder,
        store: &'r Store<'m>,
        keep: &'r [String],
    ) -> Self {
        let attributes = attributes.into_iter().collect();
        let inputs = slots.iter().map(Slot::values).collect();
        let (refused, result_format) = Default::default();
        Self { proto, version, inputs, attributes, builder, store, keep, refused, slots, result_format }
    }

    /// The format of an input that is narrow.
    pub fn format(&self, position: usize) -> Option<Format> {
        if let Some(&Slot::Narrow(_, format)) = self.slots.get(position) { Some(format) } else { None }
    }

    /// Says that the first result holds the values of a narrow format.
    pub fn gives(&self, format: Option<Format>) {
        self.result_format.set(format);
    }

    pub fn slots_of(&self, results: Values<'g>) -> Slots<'g> {
        let mut slots: Slots = results.iter().copied().map(Slot::Value).collect();
        if let Some(format) = self.result_format.get() {
            slots[0] = Slot::Narrow(results[0], format);
        }
        slots
    }

    /// An error for what is valid ONNX and beyond us. The walk goes on, and lists it with the others.
    pub fn refuse(&self, what: impl Display) -> Error {
        self.refused.set(true);
        Error::new(what)
    }

    pub fn is_refused(&self) -> bool {
        self.refused.get()
    }

    /// Names the first attribute or input that the rule did not read.
    pub fn unread(&self) -> Option<String> {
        // ONNX leaves names with two underscores to tools, and `consumed_inputs` only lets a runtime reuse memory.
        let is_remark = |name: &str| name.starts_with("__") || name == "consumed_inputs";
        let attribute = self.attributes.unread().find(|(_, (name, _))| !is_remark(name));
        let attribute = attribute.map(|(_, (name, _))| {
            let is_repeated = self.proto.attribute.iter().filter(|attribute| attribute.name == name).count() > 1;
            format!("{} attribute {name:?}", if is_repeated { "a second" } else { "the" })
        });
        let input = || {
            let (position, _) = self.inputs.unread().find(|(_, input)| input.is_some())?;
            Some(format!("input {position}, {:?}", self.proto.input.get(position)?))
        };
        attribute.or_else(input)
    }

    /// Accepts attributes that have no bearing on the result.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.raw(name));
    }

    pub fn inputs(&self) -> Inputs<'g> {
        self.inputs.read_all().collect()
    }

    pub fn all_attributes(&self) -> impl Iterator<Item = (&'m str, &'m AttributeProto)> {
        self.attributes.read_all()
    }

    pub fn optional(&self, position: usize) -> Option<Expr<'g>> {
        self.inputs.read(position).flatten()
    }

    pub fn input(&self, position: usize) -> Result<Expr<'g>> {
        self.optional(position).ok_or_else(|| error!("it lacks input {position}"))
    }

    /// The first input.
    pub fn x(&self) -> Result<Expr<'g>> {
        self.input(0)
    }

    /// Every input, of which there is at least one.
    pub fn all(&self) -> Result<Values<'g>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// An optional input with one element, as a 0-D tensor.
    pub fn scalar(&self, position: usize) -> Option<Expr<'g>> {
        self.optional(position).map(|input| input.reshape(Shape::scalar()))
    }

    /// Whether the model names this output.
    pub fn wants(&self, output: usize) -> bool {
        self.proto.output.get(output).is_some_and(|name| !name.is_empty())
    }

    /// An integer input that gives sizes.
    pub fn sizes(&self, position: usize) -> Result<Shape> {
        let input = self.input(position)?;
        if !input.dtype().is_integer() {
            bail!("input {position} must hold integers, but it is {}", input.ty());
        }
        let count = self.known(input.shape().numel(), "a number of sizes")?;
        if count as usize <= MAX_FOLLOWED {
            return input.computed_sizes();
        }
        ensure!(count as usize <= MAX_LIST, "input {position} is too long: {}", input.ty());
        Ok(input.constant().ok_or_else(|| self.unfixed(input))?.to_vec::<i64>().into())
    }

    /// An integer input that gives a size for each axis.
    pub fn shape(&self, position: usize) -> Result<Shape> {
        let shape = self.sizes(position)?;
        ensure!(shape.rank() <= MAX_RANK, "a rank of {} is over the limit of {MAX_RANK}", shape.rank());
        Ok(shape)
    }

    /// An integer input that gives one size.
    pub fn size(&self, position: usize) -> Result<Dim> {
        match *self.sizes(position)? {
            [size] => Ok(size),
            _ => bail!("input {position} must have one element, but it is {}", self.input(position)?.ty()),
        }
    }

    /// The number that a size must be for the sake of `what`.
    pub fn known(&self, size: Dim, what: &str) -> Result<i64> {
        if let Dim::Known(number) = size {
            return Ok(number);
        }
        match self.builder.needs_of(size).filter(|needs| !needs.is_empty()) {
            Some(needs) => Err(error!("{what} must be known while lowering, but it is {size}").needing_all(needs)),
            None => Err(self.refuse(format_args!("{what} that depends on data"))),
        }
    }

    /// Why an input's value is not at hand: for lack of the dynamic sizes or a model's input, or because it is data.
    fn unfixed(&self, input: Expr) -> Error {
        match input.needs().filter(|needs| !needs.is_empty()) {
            Some(needs) => error!("an attribute that is an input or is computed").needing_all(needs),
            None => self.refuse("an attribute that depends on data"),
        }
    }

    /// An input that must be constant, as floats.
    pub fn floats(&self, position: usize) -> Result<Vec<f64>> {
        let input = self.input(position)?;
        let tensor = input.constant().ok_or_else(|| self.unfixed(input))?;
        ensure!(tensor.numel() <= MAX_LIST, "input {position} is too long: {}", input.ty());
        Ok(tensor
            .scalars()
            .map(|value| if tensor.dtype() == DType::F32 { decimal(value.to_f64() as f32) } else { value.to_f64() })
            .collect())
    }

    /// A list of sizes that was an attribute before the opset `since`, and is an input from then on.
    pub fn listed_sizes(&self, name: &str, since: i64, position: usize) -> Result<Option<Shape>> {
        match self.version < since {
            true => self.get(name),
            false => self.optional(position).map(|_| self.sizes(position)).transpose(),
        }
    }

    /// The same for numbers that must be known, such as axes.
    pub fn listed(&self, name: &str, since: i64, position: usize) -> Result<Option<Vec<i64>>> {
        let known = |sizes: Shape| sizes.iter().map(|&size| self.known(size, "an axis or a step")).collect();
        self.listed_sizes(name, since, position)?.map(known).transpose()
    }

    pub fn raw(&self, name: &str) -> Option<&'m AttributeProto> {
        self.attributes.read_named(name)
    }

    pub fn get<T: AttrValue>(&self, name: &str) -> Result<Option<T>> {
        let read = |attribute| {
            T::from_attr(&self.plain(attribute)).map_err(|error| error!("attribute {name}: {}", error.cause()))
        };
        self.raw(name).map(read).transpose()
    }

    pub fn or<T: AttrValue>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    pub fn required<T: AttrValue>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| error!("it lacks the attribute {name}"))
    }

    /// A list that is empty by default.
    pub fn list<T: AttrValue>(&self, name: &str) -> Result<Vec<T>> {
        self.or(name, Vec::new())
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.or(name, i64::from(default))? != 0)
    }

    /// The attribute `axis`, resolved for the first input.
    pub fn axis(&self, default: i64) -> Result<usize> {
        resolve_axis(self.or("axis", default)?, self.x()?.rank())
    }

    /// An element type, where 0 stands for none.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.get(name)?.filter(|&code| code != 0).map(|code| self.supported(code)).transpose()
    }

    fn supported(&self, code: i64) -> Result<DType> {
        tensors::foreign_type(code).map_or_else(|| tensors::dtype(code), |what| Err(self.refuse(what)))
    }

    /// An element type, if it is narrow.
    pub fn named_format(&self, name: &str) -> Result<Option<Format>> {
        Ok(self.get(name)?.and_then(tensors::format))
    }

    /// The values of a tensor, if it is narrow. The first result gets its format.
    pub fn narrow_tensor(&self, name: &str) -> Result<Option<Expr<'g>>> {
        let Some(tensor) = self.raw(name).and_then(|attribute| attribute.t.as_deref()) else { return Ok(None) };
        let format = tensors::format(tensor.data_type.into());
        self.gives(format);
        format.map(|format| self.store.decoded(self.builder, tensor, format)).transpose()
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(attribute) = self.raw(name) else { return Ok(None) };
        match (&attribute.t, &attribute.sparse_tensor) {
            (Some(dense), _) => self.supported(dense.data_type.into()).and_then(|_| self.store.dense(dense)).map(Some),
            (_, Some(sparse)) => self.store.sparse(sparse).map(Some),
            _ => bail!("attribute {name} must be a tensor"),
        }
    }

    pub fn graph(&self, name: &str) -> Result<&'m GraphProto> {
        self.raw(name).and_then(|attribute| attribute.g.as_deref()).ok_or_else(|| error!("it lacks the graph {name}"))
    }

    /// A number, a string or a list of them, in the form that every attribute type can be read from.
    fn plain(&self, attribute: &AttributeProto) -> Attr {
        let exact = || self.optional(0).is_some_and(|x| x.dtype() == DType::F64);
        let float = |&value: &f32| Attr::Number(Scalar::Float(if exact() { value.into() } else { decimal(value) }));
        let text = |bytes: &bytes::Bytes| Attr::Text(String::from_utf8_lossy(bytes).into());
        match attribute.r#type() {
            AttributeType::Int => attribute.i().to_attr(),
            AttributeType::Float => float(&attribute.f()),
            AttributeType::String => text(&attribute.s.clone().unwrap_or_default()),
            AttributeType::Ints => attribute.ints.to_attr(),
            AttributeType::Floats => Attr::List(attribute.floats.iter().map(float).collect()),
            AttributeType::Strings => Attr::List(attribute.strings.iter().map(text).collect()),
            AttributeType::Undefined | AttributeType::Tensor | AttributeType::Graph => Attr::None,
        }
    }

    /// Calls a composite on the node's inputs.
    pub fn call(&self, op: impl Composite) -> Result<Values<'g>> {
        self.call_on(op, &self.inputs())
    }

    pub fn call_on(&self, op: impl Composite, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
        calls::call(self.builder, Arc::new(op), operands)
    }

    /// Whether the options name this node's op, or the composite that it is read as.
    pub fn is_kept(&self, op: &dyn Composite) -> bool {
        self.keep.iter().any(|name| name == op.name() || *name == self.proto.op_type)
    }

    /// Calls a composite whose result follows from sizes.
    pub fn generate(&self, op: impl Composite, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
        calls::generate(self.builder, Arc::new(op), operands, &self.proto.op_type, self.keep)
    }
}

/// The results of an op that has one.
pub fn one(result: Expr) -> Result<Values> {
    Ok(values![result])
}

/// The shortest decimal that rounds to this f32, so that an epsilon of 1e-5 is shown as that.
pub fn decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}
