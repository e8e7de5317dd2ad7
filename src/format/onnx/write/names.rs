//! Chooses the nodes to write, and their names. Inputs, outputs and weights keep their own; the rest are numbered.

use rustc_hash::FxHashMap;

use super::encode::Model;
use super::net::Node;
use crate::error::{Result, ensure};

/// The name of each node, or `None` if it is not written.
pub fn names(model: &Model) -> Result<Vec<Option<String>>> {
    let (nodes, needed) = (&model.nodes, needed(model));
    let mut names = vec![None; nodes.len()];
    let mut owners: FxHashMap<&str, usize> = FxHashMap::default();
    let mut claim = |name, id| *owners.entry(name).or_insert(id) == id;

    let inputs = nodes.iter().enumerate().filter_map(|(id, node)| match node {
        Node::Input(name) => Some((name, id)),
        _ => None,
    });
    for (name, id) in inputs.chain(model.outputs.iter().map(|(name, _, id)| (name, *id))) {
        ensure!(!name.is_empty(), "ONNX cannot hold an input or an output with an empty name");
        ensure!(claim(name.as_str(), id), "ONNX cannot hold an input and another output both named {name:?}");
        // A constant that took an output's name would read back as a weight.
        if !matches!(nodes[id], Node::Initializer(..)) {
            names[id].get_or_insert_with(|| name.clone());
        }
    }
    for (id, node) in nodes.iter().enumerate() {
        if let Node::Initializer(Some(name), _) = node {
            names[id] = (!name.is_empty() && claim(name, id)).then(|| name.clone());
        }
    }

    let mut fresh = (0..).map(|number| format!("t{number}")).filter(|name| !owners.contains_key(name.as_str()));
    for (id, name) in names.iter_mut().enumerate().filter(|(_, name)| name.is_none()) {
        // A runtime may need a name for a result that nothing reads.
        if needed[id] || matches!(nodes[id], Node::Result { node, .. } if needed[node]) {
            *name = fresh.next();
        }
    }
    Ok(names)
}

/// The inputs, the weights, and what the outputs are computed from.
fn needed(model: &Model) -> Vec<bool> {
    let stays = |node: &Node| matches!(node, Node::Input(_) | Node::Initializer(Some(_), _));
    let mut needed: Vec<bool> = model.nodes.iter().map(stays).collect();
    model.outputs.iter().for_each(|&(.., id)| needed[id] = true);
    for (id, node) in model.nodes.iter().enumerate().rev() {
        if needed[id] {
            node.inputs().into_iter().for_each(|input| needed[input] = true);
        }
    }
    needed
}
