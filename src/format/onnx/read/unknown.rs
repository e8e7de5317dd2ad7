//! A node that is kept as the model has it. It travels whole, with the types that the model states for its results.

use super::functions::Functions;
use super::opsets::{check_unchanged, version_of};
use super::refusal::STATE_TYPES;
use super::scope::Frame;
use super::types::{stated_type, unsupported_type};
use crate::error::{Result, error};
use crate::format::flow::{Slot, Slots};
use crate::format::onnx::foreign::{Foreign, to_hex};
use crate::format::onnx::ops::{Node, runtime_rule};
use crate::format::onnx::proto::{AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto};
use crate::format::onnx::subgraphs::{captures, with_nested};
use crate::format::onnx::tensors::Store;
use crate::format::unread::Cure;
use crate::ir::{Builder, Type, Values};
use crate::shape::Bindings;

fn named_results(proto: &NodeProto) -> impl Iterator<Item = (usize, &str)> {
    proto.output.iter().map(String::as_str).enumerate().filter(|(_, name)| !name.is_empty())
}

/// The type of a result, if the model states its dtype and rank and we have them.
fn stated(name: &str, frame: &Frame, bindings: &Bindings) -> Option<Type> {
    let ty = stated_type(frame.types.find(name)?, None).ok()??;
    Some(Type::new(ty.dtype, ty.shape.map(|size| bindings.apply(size))))
}

/// The opset of a node's domain, if the node means the same in an export.
fn opset<'m>(proto: &'m NodeProto, frame: &Frame, functions: &Functions<'m>) -> Result<i64> {
    let nodes = with_nested(std::slice::from_ref(proto)).filter(|node| functions.find(node).is_none());
    check_unchanged(nodes, frame.version)?;
    version_of(&proto.domain, frame.opsets)
        .ok_or_else(|| error!("the model imports no opset for the domain {:?}", proto.domain))
}

/// What stands in the way of keeping a node, as the cure for that.
pub fn obstacle<'m>(proto: &'m NodeProto, frame: &Frame, functions: &Functions<'m>) -> Option<Cure> {
    let is_foreign = |(_, name)| frame.types.find(name).and_then(unsupported_type).is_some();
    if opset(proto, frame, functions).is_err() || named_results(proto).any(is_foreign) {
        return Some(Cure::None);
    }
    named_results(proto).any(|(_, name)| stated(name, frame, &Bindings::default()).is_none()).then_some(STATE_TYPES)
}

/// Results of the stated types, which nothing computes.
pub fn stand_ins<'g>(builder: &'g Builder, proto: &NodeProto, frame: &Frame, bindings: &Bindings) -> Result<Slots<'g>> {
    let stand_in = |name: &String| {
        let Some(ty) = stated(name, frame, bindings) else { return Ok(Slot::Refused) };
        let foreign = Foreign { dtypes: vec![ty.dtype], shapes: vec![ty.shape], ..Foreign::default() };
        Ok(Slot::Value(builder.call(foreign, &[])?[0]))
    };
    proto.output.iter().map(stand_in).collect()
}

/// The types of a node's named results. Those that the model does not state come from the op's rule, if it has one.
fn result_types(node: &Node, frame: &Frame, bindings: &Bindings) -> Result<Vec<Type>> {
    let mut by_rule = None;
    let mut types = Vec::new();
    for (position, name) in named_results(node.proto) {
        if let Some(what) = frame.types.find(name).and_then(unsupported_type) {
            return Err(node.refuse(what));
        }
        let ty = stated(name, frame, bindings);
        if ty.is_none() && by_rule.is_none() {
            by_rule = runtime_rule(node.proto).map(|rule| rule(node).map(|all| node.slots_of(all))).transpose()?;
        }
        let ty = ty.or_else(|| Some(by_rule.as_ref()?.get(position)?.value()?.ty()));
        let unstated = || node.refuse(format_args!("the model does not state the type and rank of {name:?}"));
        types.push(ty.ok_or_else(unstated)?);
    }
    Ok(types)
}

pub fn keep<'m, 'g>(
    node: &Node<'_, 'm, 'g>,
    frame: &Frame,
    functions: &Functions<'m>,
    bindings: &Bindings,
) -> Result<Values<'g>> {
    let proto = node.proto;
    let version = opset(proto, frame, functions)?;
    let (dtypes, shapes) = result_types(node, frame, bindings)?.into_iter().map(|ty| (ty.dtype, ty.shape)).unzip();
    let mut foreign = Foreign { version, dtypes, shapes, ..Foreign::default() };
    let named = |(name, attribute): (&str, &AttributeProto)| AttributeProto { name: name.into(), ..attribute.clone() };
    let mut whole = NodeProto { attribute: node.all_attributes().map(named).collect(), ..proto.clone() };
    whole.attribute.iter_mut().try_for_each(|attribute| node.store.embed(attribute))?;
    foreign.op = proto.op_type.clone();
    foreign.captures = captures(proto).into_iter().map(String::from).collect();
    foreign.node = to_hex(&whole);
    for function in functions.called_by(proto) {
        foreign.functions.push(to_hex(&self_contained(function, frame.opsets, node.store)?));
    }
    let mut results = node.builder.call(foreign, &node.inputs())?.into_iter();
    // A result that is left out keeps its place, and nothing reads it.
    let unread = node.builder.size(0);
    Ok(proto.output.iter().map(|name| if name.is_empty() { None } else { results.next() }.unwrap_or(unread)).collect())
}

/// A function that needs nothing of its model: it states its opsets and holds its tensors.
fn self_contained(function: &FunctionProto, opsets: &[OperatorSetIdProto], store: &Store) -> Result<FunctionProto> {
    let mut whole = function.clone();
    if whole.opset_import.is_empty() {
        whole.opset_import = opsets.into();
    }
    check_unchanged(with_nested(&function.node), version_of("", &whole.opset_import).unwrap_or(0))?;
    let attributes = whole.node.iter_mut().flat_map(|node| &mut node.attribute);
    attributes.chain(&mut whole.attribute_proto).try_for_each(|attribute| store.embed(attribute))?;
    Ok(whole)
}
