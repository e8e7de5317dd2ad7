//! One op where it is applied: its operands as expressions, sizes or numbers, and its attributes.

use std::cell::Cell;
use std::sync::Arc;

use super::program::{Id, Operation, Output};
use super::scope::Scope;
use crate::error::{Result, bail, ensure, error};
use crate::format::calls;
use crate::format::flow::Sequence;
use crate::format::unread::Tracked;
use crate::ir::{Attr, AttrValue, Builder, Composite, Expr, Values, concat};
use crate::shape::{Axes, Dim, Shape, resolve_axes, resolve_axis};
use crate::tensor::{DType, Scalar, Tensor};

/// The attributes that any op may have, and that have no bearing on its results.
const BOOKKEEPING: [&str; 9] = [
    // The device that it runs on.
    "place",
    // Where it came from: its layer, its lines of source, its name scope, and the op that Paddle decomposed into it.
    "struct_name",
    "op_callstack",
    "op_namescope",
    "comp_op_name",
    // How distributed training spreads it over devices, and its stage and its chunk in a pipeline.
    "op_dist_attr",
    "op_role",
    "chunk_id",
    // Its number before Paddle's passes ran.
    "origin_id",
];

pub struct Site<'a, 'g> {
    pub name: &'a str,
    pub outputs: &'a [Output],
    pub builder: &'g Builder,
    inputs: Tracked<Id>,
    attributes: Tracked<(&'a str, &'a Attr)>,
    scope: &'a Scope<'g>,
    /// The names of the ops to leave whole.
    keep: &'a [String],
    has_refused: Cell<bool>,
}

impl<'a, 'g> Site<'a, 'g> {
    pub fn new(op: &'a Operation, builder: &'g Builder, scope: &'a Scope<'g>, keep: &'a [String]) -> Self {
        Self {
            name: &op.name,
            outputs: &op.outputs,
            builder,
            inputs: op.inputs.iter().copied().collect(),
            attributes: op.attributes.iter().map(|(name, value)| (name.as_str(), value)).collect(),
            scope,
            keep,
            has_refused: Cell::new(false),
        }
    }

    /// Refuses an attribute or an operand that the rule did not read.
    pub fn check_read(&self) -> Result<()> {
        let attribute = self.attributes.unread().find(|(_, (name, _))| !BOOKKEEPING.contains(name));
        let attribute = attribute.map(|(_, (name, _))| format!("the attribute {name:?}"));
        let operand = self.inputs.unread().find(|&(_, id)| id != 0).map(|(position, _)| format!("operand {position}"));
        attribute.or(operand).map_or(Ok(()), |what| bail!("it has {what}, which unfuse does not read"))
    }

    /// Refuses a variant of the op, which Paddle has, unless it is supported.
    pub fn supports(&self, is_supported: bool, variant: &str) -> Result<()> {
        self.has_refused.set(!is_supported);
        ensure!(is_supported, "{variant} is not supported");
        Ok(())
    }

    pub fn has_refused(&self) -> bool {
        self.has_refused.get()
    }

    /// Accepts attributes that have no bearing on the result.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.raw(name));
    }

    /// Accepts the tensor that an op in place writes over, whose old elements do not matter.
    pub fn overwriting(&self, position: usize) -> &Self {
        self.inputs.read(position);
        self
    }

    pub fn raw(&self, name: &str) -> Option<&'a Attr> {
        self.attributes.read_named(name)
    }

    pub fn attr<T: AttrValue>(&self, name: &str) -> Result<T> {
        self.optional_attr(name)?.ok_or_else(|| error!("it lacks the attribute {name}"))
    }

    /// An attribute that not every version of Paddle saves.
    pub fn optional_attr<T: AttrValue>(&self, name: &str) -> Result<Option<T>> {
        let read = |attr| T::from_attr(attr).map_err(|cause| error!("attribute {name}: {}", cause.cause()));
        self.raw(name).map(read).transpose()
    }

    /// The number of its operands, with those that are left out.
    pub fn arity(&self) -> usize {
        self.inputs.len()
    }

    /// The number of an operand's value, unless it is left out.
    fn id(&self, position: usize) -> Option<Id> {
        self.inputs.read(position).filter(|&id| id != 0)
    }

    pub fn has(&self, position: usize) -> bool {
        self.id(position).is_some()
    }

    pub fn is_complex(&self, position: usize) -> bool {
        self.id(position).is_some_and(|id| self.scope.is_complex(id))
    }

    /// Whether another op reads this output.
    pub fn is_used(&self, position: usize) -> bool {
        self.outputs.get(position).is_some_and(|output| self.scope.is_used(output.id))
    }

    /// An operand that is a list of one or more tensors.
    pub fn list(&self, position: usize) -> Result<&'a [Expr<'g>]> {
        let id = self.id(position).ok_or_else(|| error!("it lacks operand {position}"))?;
        let list = self.scope.get(id).filter(|list| !list.is_empty());
        let cause =
            || error!("operand {position} is not defined before it, or is a result that unfuse does not compute");
        list.ok_or_else(cause)
    }

    pub fn input(&self, position: usize) -> Result<Expr<'g>> {
        let &[tensor] = self.list(position)? else { bail!("operand {position} must be a tensor, but it is a list") };
        Ok(tensor)
    }

    pub fn array(&self, position: usize) -> Result<&'a Sequence<'g>> {
        let array = self.id(position).and_then(|id| self.scope.array(id));
        array.ok_or_else(|| error!("operand {position} must be an array that is defined before it"))
    }

    /// The elements of a tensor or of a list of them, as one i64 list.
    pub fn joined(&self, position: usize) -> Result<Expr<'g>> {
        Ok(concat(&self.list(position)?.iter().map(|part| part.flatten().cast(DType::I64)).collect::<Values>(), 0))
    }

    /// The value of an operand that must be constant.
    pub fn constant(&self, position: usize) -> Result<Tensor> {
        let operand = self.input(position)?;
        let needs = || operand.needs().unwrap_or_default();
        operand.constant().ok_or_else(|| error!("operand {position} must be a constant").needing_all(needs()))
    }

    pub fn optional(&self, position: usize) -> Result<Option<Expr<'g>>> {
        self.has(position).then(|| self.input(position)).transpose()
    }

    /// An operand of one element, with no axes and the dtype of `like`.
    pub fn scalar(&self, position: usize, like: Expr<'g>) -> Result<Expr<'g>> {
        Ok(self.input(position)?.reshape(Shape::scalar()).cast_like(like))
    }

    /// An operand of one element that must be a constant.
    pub fn number(&self, position: usize) -> Result<f64> {
        let constant = self.constant(position)?;
        ensure!(constant.numel() == 1, "operand {position} must be one number");
        Ok(constant.get(0).to_f64())
    }

    /// The elements of a tensor or of a list of them, as sizes.
    pub fn sizes(&self, position: usize) -> Result<Shape> {
        let mut sizes = Vec::new();
        for &part in self.list(position)? {
            // Paddle saves a number as a float, whatever it is used as.
            ensure!(
                !part.dtype().is_float() || part.constant().is_some(),
                "operand {position} must hold integers, but it is {}",
                part.ty()
            );
            part.shape().numel().require_known("the number of sizes")?;
            sizes.extend_from_slice(&part.cast(DType::I64).computed_sizes()?);
        }
        Ok(sizes.into())
    }

    pub fn size(&self, position: usize) -> Result<Dim> {
        let [size] = self.sizes(position)?[..] else { bail!("operand {position} must be one number") };
        Ok(size)
    }

    pub fn integers(&self, position: usize) -> Result<Vec<i64>> {
        self.sizes(position)?.iter().map(|size| size.require_known(&format!("operand {position}"))).collect()
    }

    /// An axis of the first operand, given as an operand.
    pub fn axis(&self, position: usize) -> Result<usize> {
        resolve_axis(self.size(position)?.require_known("the axis")?, self.list(0)?[0].rank())
    }

    /// An axis of the first operand, given as an attribute.
    pub fn axis_attr(&self, name: &str) -> Result<usize> {
        resolve_axis(self.attr(name)?, self.input(0)?.rank())
    }

    /// Axes of the first operand, given as an attribute.
    pub fn axes_attr(&self, name: &str) -> Result<Axes> {
        resolve_axes(&self.attr::<Vec<i64>>(name)?, self.input(0)?.rank())
    }

    /// The dtype that the program declares for its first output, which an attribute `dtype` only repeats.
    pub fn dtype(&self) -> Result<DType> {
        self.ignore(&["dtype"]);
        self.outputs
            .first()
            .and_then(|output| output.dtype)
            .ok_or_else(|| error!("its result's dtype is not supported"))
    }

    /// One value throughout, in the declared dtype.
    pub fn full(&self, shape: Shape, value: impl Into<Scalar>) -> Result<Expr<'g>> {
        Ok(self.builder.scalar(self.dtype()?, value).broadcast_to(shape))
    }

    /// Whether `data_format` puts the channels last.
    pub fn channels_last(&self) -> Result<bool> {
        match self.attr::<String>("data_format")?.as_str() {
            "NC" | "NCL" | "NCW" | "NCHW" | "NCDHW" | "AnyLayout" => Ok(false),
            "NLC" | "NWC" | "NHWC" | "NDHWC" => Ok(true),
            other => bail!("data_format must be like NCHW or NHWC, but it is {other:?}"),
        }
    }

    /// Calls a composite on these values.
    pub fn apply(&self, op: impl Composite, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
        calls::call(self.builder, Arc::new(op), operands)
    }

    /// Calls a composite whose result follows from sizes.
    pub fn generate(&self, op: impl Composite, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
        calls::generate(self.builder, Arc::new(op), operands, self.name, self.keep)
    }

    /// Calls a composite on the operands at these positions.
    pub fn call_on(&self, op: impl Composite, positions: &[usize]) -> Result<Values<'g>> {
        self.apply(op, &positions.iter().map(|&position| self.optional(position)).collect::<Result<Vec<_>>>()?)
    }

    /// Calls a composite on all operands.
    pub fn call(&self, op: impl Composite) -> Result<Values<'g>> {
        self.call_on(op, &(0..self.arity()).collect::<Axes>())
    }
}
