//! What each ATen op is in our terms. One rule serves all overloads of an op, and its variants that write in place or copy.

mod activation;
mod arithmetic;
mod attention;
mod creation;
mod images;
mod indexing;
mod layout;
mod loss;
mod norm;
mod numbers;
mod order;
mod product;
mod recurrent;
mod reduction;

use super::control;
use super::site::{Site, call};
use crate::error::Result;
use crate::ir::{Composite, Expr, Values};
use crate::shape::Shape;
use crate::values;

/// Gives an op's results in order. It may leave off later ones that programs do not read.
pub type Rule = for<'g> fn(&Site<'_, '_, 'g>) -> Result<Values<'g>>;

pub enum Kind {
    Tensors(Rule, Sharing),
    Number(numbers::Rule),
    Control(control::Rule),
}

/// How an op's results share memory with its first argument.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Fresh,
    View,
    /// It is that very tensor.
    Same,
    Detached,
    InPlace,
}

/// An op as messages name it, such as `aten.add.Tensor`.
pub fn label(target: &str) -> &str {
    let label = target.strip_prefix("torch.ops.").unwrap_or(target);
    label.strip_suffix(".default").unwrap_or(label)
}

/// The name that an op's rule knows it by, and that rule.
pub fn find(target: &str) -> Option<(&str, Kind)> {
    let Some(path) = target.strip_prefix("torch.ops.") else {
        let (module, name) = target.rsplit_once('.')?;
        let rule = numbers::python_rule(name).filter(|_| matches!(module, "_operator" | "torch" | "math" | "builtins"));
        return Some((name, Kind::Number(rule?)));
    };
    let (namespace, rest) = path.split_once('.')?;
    let name = rest.split('.').next()?;
    match namespace {
        "higher_order" => Some((name, Kind::Control(control::rule(name)?))),
        "prims" => Some((name, Kind::Tensors(primitive(name)?, Sharing::Fresh))),
        "aten" => numbers::rule(name).map(|rule| (name, Kind::Number(rule))).or_else(|| variant(name)),
        _ => None,
    }
}

fn variant(name: &str) -> Option<(&str, Kind)> {
    let viewed = name.strip_suffix("_copy").filter(|name| *name == "detach" || layout::view(name).is_some());
    let written = match name {
        "__iand__" => Some("__and__"),
        "__ior__" => Some("__or__"),
        "__ixor__" => Some("__xor__"),
        _ => name.strip_suffix('_').filter(|name| !name.ends_with('_')),
    };
    let (name, sharing) = match (viewed, written) {
        (Some(name), _) => (name, Sharing::Fresh),
        // Such an op changes a tensor's shape, and not its elements.
        (_, Some(name)) if layout::view(name).is_some() => (name, Sharing::View),
        (_, Some("detach")) => ("detach", Sharing::Detached),
        (_, Some(name)) => (name, Sharing::InPlace),
        _ if name == "detach" => (name, Sharing::Detached),
        _ if layout::view(name).is_some() => (name, Sharing::View),
        _ if layout::may_return_its_operand(name) => (name, Sharing::Same),
        _ => (name, Sharing::Fresh),
    };
    Some((name, Kind::Tensors(rule(name)?, sharing)))
}

fn rule(name: &str) -> Option<Rule> {
    let families = [
        layout::view,
        layout::rule,
        arithmetic::rule,
        product::rule,
        activation::rule,
        creation::rule,
        indexing::rule,
        reduction::rule,
        order::rule,
        norm::rule,
        images::rule,
        attention::rule,
        loss::rule,
        recurrent::rule,
    ];
    families.iter().find_map(|family| family(name))
}

/// PyTorch's own decompositions end in these.
fn primitive(name: &str) -> Option<Rule> {
    match name {
        "convert_element_type" => rule("to"),
        "broadcast_in_dim" | "iota" => layout::rule(name).or_else(|| creation::rule(name)),
        "abs" | "add" | "sub" | "mul" | "neg" | "exp" | "log" | "sqrt" | "where" | "eq" | "ne" | "lt" | "le" | "gt"
        | "ge" | "maximum" | "minimum" | "signbit" | "fill" | "clone" => rule(name),
        _ => None,
    }
}

impl Sharing {
    /// What it is at this node: some ops copy or not, as the strides and the dtype of their operand require.
    pub fn of(self, op: &Site) -> Result<Self> {
        Ok(if matches!(self, Self::View | Self::Same) && layout::copies(op)? { Self::Fresh } else { self })
    }
}

fn one(result: Expr) -> Result<Values> {
    Ok(values![result])
}

/// A composite on the first argument, in the dtype of the result.
fn apply<'g>(op: &Site<'_, '_, 'g>, composite: impl Composite) -> Result<Values<'g>> {
    one(call(composite, op.operand(0, op.dtype()?)?, &[])?)
}

/// Runs an op that takes axes. PyTorch lets a 0-D tensor have the axis 0, and gives results without axes for it.
fn with_an_axis<'g>(x: Expr<'g>, f: impl FnOnce(Expr<'g>) -> Result<Values<'g>>) -> Result<Values<'g>> {
    match x.rank() {
        0 => Ok(f(x.flatten())?.iter().map(|result| result.reshape(Shape::scalar())).collect()),
        _ => f(x),
    }
}

/// A `*_backward` op: the pull-back of its first argument through `forward`, at these operands.
fn backward<'g, const N: usize>(
    op: &Site<'_, '_, 'g>,
    operands: [Expr<'g>; N],
    forward: impl for<'h> FnOnce([Expr<'h>; N]) -> Result<Expr<'h>>,
) -> Result<Values<'g>> {
    crate::vjp::pull_back(op.x()?, operands, forward)
}

/// The operand to pull back at, where the forward op is linear and only its shape is given.
fn zeros<'g>(op: &Site<'_, '_, 'g>, shape: Shape) -> Result<Expr<'g>> {
    Ok(op.builder.scalar(op.x()?.dtype(), 0).broadcast_to(shape))
}
