//! Where a node stands: the names that it can read, and the opsets and attributes of its graph or function.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::opsets::standard_version;
use super::types::StatedTypes;
use crate::error::{Result, ensure, error};
use crate::format::flow::Slot;
use crate::format::onnx::ops::Attributes;
use crate::format::onnx::proto::{GraphProto, ModelProto, NodeProto, OperatorSetIdProto};
use crate::ir::Source;

/// The names of one graph, and of those around it.
#[derive(Default)]
pub struct Scope<'s, 'm, 'g> {
    names: FxHashMap<&'m str, Slot<'g>>,
    outer: Option<&'s Scope<'s, 'm, 'g>>,
}

impl<'s, 'm, 'g> Scope<'s, 'm, 'g> {
    pub fn within(outer: &'s Self) -> Self {
        Self { names: FxHashMap::default(), outer: Some(outer) }
    }

    pub fn with_capacity(names: usize) -> Self {
        Self { names: FxHashMap::with_capacity_and_hasher(names, Default::default()), outer: None }
    }

    pub fn define(&mut self, name: &'m str, slot: Slot<'g>) -> Result<()> {
        ensure!(name.is_empty() || self.names.insert(name, slot).is_none(), "{name:?} is defined twice");
        Ok(())
    }

    pub fn find(&self, name: &str) -> Option<Slot<'g>> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        if name.is_empty() { Some(Slot::Absent) } else { scopes.find_map(|scope| scope.names.get(name).cloned()) }
    }

    pub fn get(&self, name: &str) -> Result<Slot<'g>> {
        let missing =
            || error!("nothing defines {name:?}").suggest(name, itertools::sorted(self.names.keys().copied()));
        self.find(name).ok_or_else(missing)
    }
}

/// What the nodes of one graph or function body have in common.
#[derive(Clone)]
pub struct Frame<'m> {
    pub opsets: &'m [OperatorSetIdProto],
    /// The opset of the standard domain, or 0.
    pub version: i64,
    /// In a function: the call's attributes, then the defaults.
    pub attributes: Attributes<'m>,
    /// In a function: the names of the calls that lead to it.
    pub prefix: String,
    pub types: Rc<StatedTypes<'m>>,
    pub depth: usize,
}

impl<'m> Frame<'m> {
    pub fn main(model: &'m ModelProto) -> Result<Self> {
        Ok(Self {
            opsets: &model.opset_import,
            version: standard_version(&model.opset_import)?,
            attributes: Attributes::new(),
            prefix: String::new(),
            types: Rc::default(),
            depth: 0,
        })
    }

    /// The same with the types that a graph states.
    pub fn of_graph(&self, graph: &'m GraphProto) -> Self {
        Self { types: StatedTypes::new([&graph.value_info, &graph.output]), ..self.clone() }
    }

    /// That of a subgraph.
    pub fn deeper(&self) -> Self {
        Self { depth: self.depth + 1, ..self.clone() }
    }

    /// A node's attributes, with those that refer to the call's filled in.
    pub fn attributes_of(&self, node: &'m NodeProto) -> Attributes<'m> {
        let resolved = node.attribute.iter().filter_map(|attribute| match &attribute.ref_attr_name[..] {
            "" => Some((&attribute.name[..], attribute)),
            reference => {
                self.attributes.iter().find(|(name, _)| *name == reference).map(|given| (&attribute.name[..], given.1))
            }
        });
        resolved.collect()
    }

    /// How an error names a node.
    pub fn place_of(&self, node: &NodeProto) -> String {
        Source { name: self.name_of(node), op: node.op_type.clone() }.to_string()
    }

    pub fn name_of(&self, node: &NodeProto) -> String {
        let own =
            if node.name.is_empty() { node.output.iter().find(|name| !name.is_empty()) } else { Some(&node.name) };
        [&self.prefix[..], own.map_or("", String::as_str)].concat()
    }
}
