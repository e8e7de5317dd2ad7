//! A kept node that we have no rule for. It travels whole, with the types that the file states for its results.

use std::cell::OnceCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::node::Node;
use super::{order, stated_type, unsupported_type};
use crate::decomp::foreign::Foreign;
use crate::error::{Result, error};
use crate::format::onnx::proto::{AttributeProto, NodeProto, ValueInfoProto};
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
    version: Option<i64>,
    stated: &StatedTypes<'m>,
    bindings: &Bindings,
) -> Result<Values<'g>> {
    let (proto, mut foreign) = (node.proto, Foreign::default());
    let changed = |inner: &&NodeProto| is_standard(&inner.domain) && node.version < last_change(&inner.op_type);
    if let Some(inner) = order::nested(proto).into_iter().find(changed) {
        return Err(error!(
            "it holds a {:?} of opset {}, which is another op in the opset that we write",
            inner.op_type, node.version
        )
        .help("bring the model to opset 21 first, with onnx.version_converter"));
    }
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
    foreign.version = version.ok_or_else(|| error!("the model imports no opset for the domain {:?}", proto.domain))?;
    foreign.captures = order::captures(proto).into_iter().map(String::from).collect();
    foreign.node = kept::encode(&whole);
    let mut results = node.builder.call(foreign, &node.inputs)?.into_iter();
    // A result that is left out keeps its place, and nothing reads it.
    let unread = node.builder.size(0);
    Ok(proto.output.iter().map(|name| if name.is_empty() { None } else { results.next() }.unwrap_or(unread)).collect())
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
