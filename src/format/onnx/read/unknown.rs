//! A kept node that we have no rule for. It travels whole, with the types that the file states for its results.

use super::functions::Functions;
use super::opsets::{check_unchanged, version_of};
use super::types::{StatedTypes, stated_type, unsupported_type};
use crate::error::{Result, error};
use crate::format::onnx::foreign::{Foreign, to_hex};
use crate::format::onnx::ops::Node;
use crate::format::onnx::proto::{AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto};
use crate::format::onnx::subgraphs::{captures, with_nested};
use crate::format::onnx::tensors::Store;
use crate::ir::Values;
use crate::shape::Bindings;

pub fn keep<'m, 'g>(
    node: &Node<'_, 'm, 'g>,
    opsets: &[OperatorSetIdProto],
    functions: &Functions<'m>,
    stated: &StatedTypes<'m>,
    bindings: &Bindings,
) -> Result<Values<'g>> {
    let proto = node.proto;
    check_unchanged(
        with_nested(std::slice::from_ref(proto)).filter(|node| functions.find(node).is_none()),
        node.version,
    )?;
    let mut foreign = Foreign::default();
    for name in proto.output.iter().filter(|name| !name.is_empty()) {
        if let Some(what) = stated.find(name).and_then(unsupported_type) {
            return Err(node.refuse(what));
        }
        let ty = stated.find(name).map(|info| stated_type(info, None)).transpose()?.flatten().ok_or_else(|| {
            error!("the model does not state the type and rank of {name:?}, which a kept op needs")
                .help("add it to the graph's value_info")
        })?;
        foreign.dtypes.push(ty.dtype);
        foreign.shapes.push(ty.shape.map(|size| bindings.apply(size)));
    }
    let named = |(name, attribute): (&str, &AttributeProto)| AttributeProto { name: name.into(), ..attribute.clone() };
    let mut whole = NodeProto { attribute: node.all_attributes().map(named).collect(), ..proto.clone() };
    whole.attribute.iter_mut().try_for_each(|attribute| node.store.embed(attribute))?;
    foreign.op = proto.op_type.clone();
    foreign.version = version_of(&proto.domain, opsets)
        .ok_or_else(|| error!("the model imports no opset for the domain {:?}", proto.domain))?;
    foreign.captures = captures(proto).into_iter().map(String::from).collect();
    foreign.node = to_hex(&whole);
    for function in functions.called_by(proto) {
        foreign.functions.push(to_hex(&self_contained(function, opsets, node.store)?));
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
