//! A kept node that we have no rule for. It travels whole, with the types that the file states for its results.

use std::cell::OnceCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::functions::{Functions, with_nested};
use super::node::Node;
use super::tensors::Store;
use super::walk::version_of;
use super::{order, stated_type, unsupported_type};
use crate::decomp::foreign::Foreign;
use crate::error::{Result, error};
use crate::format::onnx::proto::{AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, ValueInfoProto};
use crate::format::onnx::{is_standard, kept};
use crate::ir::Values;
use crate::shape::Bindings;

/// The types that a graph or a function states. They are indexed only if an unknown op asks.
#[derive(Default)]
pub struct StatedTypes<'m> {
    lists: [&'m [ValueInfoProto]; 2],
    by_name: OnceCell<FxHashMap<&'m str, &'m ValueInfoProto>>,
}

impl<'m> StatedTypes<'m> {
    pub fn new(lists: [&'m [ValueInfoProto]; 2]) -> Rc<Self> {
        Rc::new(Self { lists, by_name: OnceCell::new() })
    }

    fn find(&self, name: &str) -> Option<&'m ValueInfoProto> {
        let typed = || self.lists.into_iter().flatten().filter(|info| info.r#type.is_some());
        self.by_name.get_or_init(|| typed().map(|info| (&info.name[..], info)).collect()).get(name).copied()
    }
}

pub fn keep<'m, 'g>(
    node: &Node<'_, 'm, 'g>,
    opsets: &[OperatorSetIdProto],
    functions: &Functions<'m>,
    stated: &StatedTypes<'m>,
    bindings: &Bindings,
) -> Result<Values<'g>> {
    let (proto, mut foreign) = (node.proto, Foreign::default());
    check_unchanged(order::nested(proto), node.version)?;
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
    let named =
        |&(name, attribute): &(&str, &AttributeProto)| AttributeProto { name: name.into(), ..attribute.clone() };
    let mut whole = NodeProto { attribute: node.attributes.iter().map(named).collect(), ..proto.clone() };
    whole.attribute.iter_mut().try_for_each(|attribute| node.store.embed(attribute))?;
    foreign.op = proto.op_type.clone();
    foreign.version = version_of(&proto.domain, opsets)
        .ok_or_else(|| error!("the model imports no opset for the domain {:?}", proto.domain))?;
    foreign.captures = order::captures(proto).into_iter().map(String::from).collect();
    foreign.node = kept::encode(&whole);
    for function in functions.called_by(proto) {
        foreign.functions.push(kept::encode(&self_contained(function, opsets, node.store)?));
    }
    let mut results = node.builder.call(foreign, &node.inputs)?.into_iter();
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

/// Nodes of this standard opset are written as they are, so they must mean the same in ours.
fn check_unchanged<'m>(nodes: impl IntoIterator<Item = &'m NodeProto>, version: i64) -> Result<()> {
    match nodes.into_iter().find(|node| is_standard(&node.domain) && version < last_change(&node.op_type)) {
        Some(NodeProto { op_type, .. }) => {
            Err(error!("it holds a {op_type:?} of opset {version}, which is another op in the opset that we write")
                .help("bring the model to opset 21 first, with onnx.version_converter"))
        }
        None => Ok(()),
    }
}

/// The last opset up to 21 that changed the form or the meaning of an op.
fn last_change(op: &str) -> i64 {
    match op {
        "Slice" | "TopK" => 10,
        "Clip" | "OneHot" | "Pad" | "Resize" | "Scatter" | "Upsample" => 11,
        "Dropout" => 12,
        "Hardmax" | "LogSoftmax" | "ReduceSum" | "Softmax" | "Squeeze" | "Unsqueeze" => 13,
        "RoiAlign" => 16,
        "DFT" | "GridSample" => 20,
        "GroupNormalization" => 21,
        _ if op == "Split" || op.starts_with("Reduce") => 18,
        _ => 0,
    }
}
