//! Graphviz's DOT, with a cluster for each source node.

use std::fmt::{self, Display};

use super::{COLOURS, Scene, printable};
use crate::ir::{Graph, Value};

/// Graphviz reads backslashes as escapes and `&..;` as entities, even in a quoted string.
fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"))
}

pub fn dot(graph: &Graph) -> impl Display {
    fmt::from_fn(move |f| {
        let scene = Scene::new(graph);
        let outputs = scene.outputs();
        let shape = |value: Value| {
            let (_, fill, line) =
                COLOURS.into_iter().find(|colours| colours.0 == scene.class(value)).unwrap_or_default();
            let label = quoted(&scene.label(value));
            let tooltip = quoted(&scene.tooltip(value));
            let width = if outputs.contains(&value) { 2.5 } else { 1.0 };
            format!("[label={label}, tooltip={tooltip}, fillcolor=\"{fill}\", color=\"{line}\", penwidth={width}]")
        };
        writeln!(f, "digraph main {{\n  graph [fontname=monospace, fontsize=11, labeljust=l, style=rounded];")?;
        writeln!(f, "  node [shape=box, style=\"rounded,filled\", fontname=monospace, fontsize=11, height=0.3];")?;
        writeln!(f, "  edge [fontname=monospace, fontsize=9, color=\"#777777\"];")?;
        for (index, group) in scene.groups.iter().enumerate() {
            let members = &scene.drawn[group.members.clone()];
            let mut edges = Vec::new();
            let kind = if group.framed { "cluster" } else { "loose" };
            writeln!(f, "  subgraph {kind}_{index} {{\n    label={};", quoted(&scene.title(group)))?;
            for &value in members {
                writeln!(f, "    n{} {};", value.index(), shape(value))?;
                for operand in scene.operands(value) {
                    let mut from = format!("n{}", scene.producer(operand).index());
                    if scene.is_data(operand) {
                        from = format!("{from}_{}", value.index());
                        writeln!(f, "    {from} {};", shape(operand))?;
                    }
                    edges.push(format!(
                        "{from} -> n{} [label={}]",
                        value.index(),
                        quoted(&graph[operand].ty.to_string())
                    ));
                }
            }
            writeln!(f, "  }}")?;
            edges.iter().try_for_each(|edge| writeln!(f, "  {edge};"))?;
        }
        writeln!(f, "}}")
    })
}
