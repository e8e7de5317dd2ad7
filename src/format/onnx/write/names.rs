//! Chooses the tensors to write, and their names.
//!
//! Inputs, outputs and weights keep their own. The rest are `<source node>/<op>_<number>`, with `/grad` before the op
//! in a gradient, and a node is named like its first output.

use std::fmt::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use super::model::Model;
use super::net::Producer;
use crate::error::{Result, ensure};
use crate::format::origin::scope;

/// Room for most names, which then need one allocation.
const USUAL_LENGTH: usize = 64;

pub struct Names {
    /// `None` for a tensor that is not written.
    tensors: Vec<Option<String>>,
    /// Those of the nodes that are not named like their first output.
    nodes: FxHashMap<usize, String>,
}

impl Names {
    pub fn new(model: &Model) -> Result<Self> {
        let mut tensors = given_names(model)?;
        let mut nodes = given_node_names(model);
        let given = tensors.iter().flatten().chain(model.graph.outputs().keys()).chain(nodes.values());
        let could_be_derived = |name: &&String| name.ends_with(|last: char| last == '_' || last.is_ascii_digit());
        let taken: FxHashSet<String> = given.filter(could_be_derived).cloned().collect();
        let needed = needed(model);
        for (id, producer) in model.tensors.keys().enumerate() {
            // A runtime may need a name for a result that nothing reads.
            if !(needed[id] || matches!(*producer, Producer::Result { node, .. } if needed[node])) {
                continue;
            }
            let is_node = matches!(producer, Producer::Op { .. } | Producer::Kept { .. } | Producer::Flow { .. });
            if tensors[id].is_some() && !is_node {
                continue;
            }
            let mut name = derived_name(model, id);
            while taken.contains(&name) {
                name.push('_');
            }
            if tensors[id].is_none() {
                tensors[id] = Some(name);
            } else {
                nodes.entry(id).or_insert(name);
            }
        }
        Ok(Self { tensors, nodes })
    }

    pub fn tensor(&self, id: usize) -> Option<&str> {
        self.tensors[id].as_deref()
    }

    pub fn node(&self, id: usize) -> &str {
        self.nodes.get(&id).or(self.tensors[id].as_ref()).map_or("", String::as_str)
    }
}

/// The number at its end makes it unique.
fn derived_name(model: &Model, id: usize) -> String {
    let (producer, description) = model.tensors.get_index(id).expect("an id is a position");
    let op = match *producer {
        Producer::Input(_) | Producer::Initializer(..) => return format!("const_{id}"),
        Producer::Op { op, .. } | Producer::Flow { op, .. } => op,
        Producer::Parameter(..) => "input",
        Producer::Kept { index, .. } => &model.kept[index].node.op_type,
        Producer::Result { .. } => "result",
    };
    let mut name = String::with_capacity(USUAL_LENGTH);
    if let Some(scope) = scope(model.graph, description.origin) {
        name.extend(scope);
        name.push('/');
    }
    name.extend([op, "_"]);
    write!(name, "{id}").expect("a string takes any text");
    name
}

/// The names that the program's user knows tensors by.
fn given_names(model: &Model) -> Result<Vec<Option<String>>> {
    let producers = || model.tensors.keys().enumerate();
    let mut names = vec![None; model.tensors.len()];
    let mut owners: FxHashMap<&str, usize> = FxHashMap::default();
    let mut claim = |name, id| *owners.entry(name).or_insert(id) == id;

    let inputs = producers().filter_map(|(id, producer)| match producer {
        Producer::Input(name) => Some((name, id)),
        _ => None,
    });
    let outputs = model.graph.outputs().keys().zip(model.outputs.iter().map(|output| output.id));
    for (name, id) in inputs.chain(outputs) {
        ensure!(!name.is_empty(), "ONNX cannot hold an input or an output with an empty name");
        ensure!(claim(name.as_str(), id), "ONNX cannot hold an input and another output both named {name:?}");
        // A constant that took an output's name would read back as a weight.
        if !matches!(model.tensors.get_index(id), Some((Producer::Initializer(..), _))) {
            names[id].get_or_insert_with(|| name.clone());
        }
    }
    for (id, producer) in producers() {
        if let Producer::Initializer(Some(name), _) = producer {
            names[id] = (!name.is_empty() && claim(name, id)).then(|| name.clone());
        }
    }
    Ok(names)
}

/// A check is named by what it requires, and a kept op as it was. Two calls of one function hold nodes of one name.
fn given_node_names(model: &Model) -> FxHashMap<usize, String> {
    let given = model.tensors.keys().enumerate().filter_map(|(id, producer)| match *producer {
        Producer::Kept { index, .. } => Some((id, &model.kept[index].node.name)),
        _ => Some((id, model.labels.get(&id)?)),
    });
    let mut seen = FxHashSet::default();
    given.filter(|&(_, name)| !name.is_empty() && seen.insert(name)).map(|(id, name)| (id, name.clone())).collect()
}

/// The inputs, the weights, and what the outputs are computed from.
pub fn needed(model: &Model) -> Vec<bool> {
    let stays = |producer: &Producer| matches!(producer, Producer::Input(_) | Producer::Initializer(Some(_), _));
    let mut needed: Vec<bool> = model.tensors.keys().map(stays).collect();
    model.outputs.iter().for_each(|output| needed[output.id] = true);
    for (id, producer) in model.tensors.keys().enumerate().rev() {
        if needed[id] {
            producer.inputs().into_iter().for_each(|input| needed[input] = true);
        }
    }
    needed
}
