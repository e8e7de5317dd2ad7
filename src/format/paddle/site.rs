//! One op where it is applied: its operands as expressions, sizes or numbers, and its attributes.

use std::ops::Deref;

use rustc_hash::{FxHashMap, FxHashSet};

use super::program::{Id, Op};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Builder, Composite, Expr, Values};
use crate::shape::{Axes, Dim, Shape, resolve_axes, resolve_axis};
use crate::tensor::{DType, Scalar};
use crate::values;

/// The values so far. A tensor is a list of one.
pub struct Scope<'g> {
    values: FxHashMap<Id, Values<'g>>,
    used: FxHashSet<Id>,
    complex: FxHashSet<Id>,
}

impl<'g> Scope<'g> {
    pub fn new(ops: &[Op]) -> Self {
        let used = ops.iter().flat_map(|op| &op.inputs).copied().collect();
        let complex = ops.iter().flat_map(|op| &op.outputs).filter(|output| output.is_complex).map(|output| output.id);
        Self { values: FxHashMap::default(), used, complex: complex.collect() }
    }

    /// Whether an op takes or gives complex numbers.
    pub fn involves_complex(&self, op: &Op) -> bool {
        op.inputs.iter().any(|id| self.complex.contains(id)) || op.outputs.iter().any(|output| output.is_complex)
    }

    /// A list takes all the results. Outputs that a rule does not give stay undefined.
    pub fn define(&mut self, op: &Op, results: Values<'g>) {
        match op.outputs.first() {
            Some(list) if list.length.is_some() => self.values.extend([(list.id, results)]),
            _ => {
                self.values.extend(op.outputs.iter().zip(results).map(|(output, result)| (output.id, values![result])))
            }
        }
    }
}

pub struct Site<'a, 'g> {
    pub op: &'a Op,
    pub builder: &'g Builder,
    pub scope: &'a Scope<'g>,
}

impl Deref for Site<'_, '_> {
    type Target = Op;

    fn deref(&self) -> &Op {
        self.op
    }
}

impl<'a, 'g> Site<'a, 'g> {
    pub fn has(&self, position: usize) -> bool {
        self.inputs.get(position).is_some_and(|&id| id != 0)
    }

    pub fn is_complex(&self, position: usize) -> bool {
        self.inputs.get(position).is_some_and(|id| self.scope.complex.contains(id))
    }

    /// Whether another op reads this output.
    pub fn is_used(&self, position: usize) -> bool {
        self.outputs.get(position).is_some_and(|output| self.scope.used.contains(&output.id))
    }

    /// An operand that is a list of one or more tensors.
    pub fn list(&self, position: usize) -> Result<&'a [Expr<'g>]> {
        ensure!(self.has(position), "it lacks operand {position}");
        let list = self.scope.values.get(&self.inputs[position]).filter(|list| !list.is_empty());
        let cause =
            || error!("operand {position} is not defined before it, or is a result that unfuse does not compute");
        Ok(list.ok_or_else(cause)?)
    }

    pub fn input(&self, position: usize) -> Result<Expr<'g>> {
        let &[tensor] = self.list(position)? else { bail!("operand {position} must be a tensor, but it is a list") };
        Ok(tensor)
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
        let constant = self.input(position)?.constant().filter(|constant| constant.numel() == 1);
        Ok(constant.ok_or_else(|| error!("operand {position} must be one constant number"))?.get(0).to_f64())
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
            let cause = || {
                error!("operand {position} gives sizes, so it must follow from shapes, constants and integer inputs")
            };
            sizes.extend_from_slice(&part.cast(DType::I64).sizes().ok_or_else(cause)?);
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

    /// The dtype that the program declares for its first output.
    pub fn dtype(&self) -> Result<DType> {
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

    /// Calls a composite on the operands at these positions.
    pub fn call_on(&self, op: impl Composite, positions: &[usize]) -> Result<Values<'g>> {
        self.builder.call(op, &positions.iter().map(|&position| self.optional(position)).collect::<Result<Vec<_>>>()?)
    }

    /// Calls a composite on all operands.
    pub fn call(&self, op: impl Composite) -> Result<Values<'g>> {
        self.call_on(op, &(0..self.inputs.len()).collect::<Axes>())
    }
}
