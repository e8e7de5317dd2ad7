//! Graphviz's DOT, with a cluster for each source node and for each region.

use std::fmt::{self, Display, Formatter};

use super::{COLOURS, Scene, printable};
use crate::format::text::Listing;
use crate::ir::{Graph, Value};

/// Graphviz reads backslashes as escapes and `&..;` as entities, even in a quoted string.
fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"))
}

pub fn dot(graph: &Graph) -> impl Display {
    fmt::from_fn(move |f| {
        writeln!(f, "digraph main {{\n  graph [fontname=monospace, fontsize=11, labeljust=l, style=rounded];")?;
        writeln!(f, "  node [shape=box, style=\"rounded,filled\", fontname=monospace, fontsize=11, height=0.3];")?;
        writeln!(f, "  edge [fontname=monospace, fontsize=9, color=\"#777777\"];")?;
        write_scene(&Scene::new(&Listing::new(graph)), "", f)?;
        writeln!(f, "}}")
    })
}

/// Every identifier has `prefix`, which tells the regions apart.
fn write_scene(scene: &Scene, prefix: &str, f: &mut Formatter) -> fmt::Result {
    let outputs = scene.outputs();
    let id = |value: Value| format!("{prefix}n{}", value.index());
    let shape = |value: Value| {
        let (_, fill, line) = COLOURS.into_iter().find(|colours| colours.0 == scene.class(value)).unwrap_or_default();
        let label = quoted(&scene.label(value));
        let tooltip = quoted(&scene.tooltip(value));
        let width = if scene.graph.results(value).any(|result| outputs.contains(&result)) { 2.5 } else { 1.0 };
        format!("[label={label}, tooltip={tooltip}, fillcolor=\"{fill}\", color=\"{line}\", penwidth={width}]")
    };
    let carrying = |value: Value| {
        let ty = scene.graph[value].ty;
        quoted(&if scene.has_siblings(value) { format!("{}: {ty}", scene.name(value)) } else { ty.to_string() })
    };
    for (index, group) in scene.groups.iter().enumerate() {
        let mut edges = Vec::new();
        let kind = if group.framed { "cluster" } else { "loose" };
        writeln!(f, "  subgraph {kind}_{prefix}{index} {{\n    label={};", quoted(&scene.title(group)))?;
        for &value in &scene.drawn[group.members.clone()] {
            writeln!(f, "    {} {};", id(value), shape(value))?;
            for operand in scene.operands(value) {
                let mut from = id(scene.producer(operand));
                if scene.is_data(operand) {
                    from = format!("{from}_{}", value.index());
                    writeln!(f, "    {from} {};", shape(operand))?;
                }
                edges.push(format!("{from} -> {} [label={}]", id(value), carrying(operand)));
            }
        }
        writeln!(f, "  }}")?;
        edges.iter().try_for_each(|edge| writeln!(f, "  {edge};"))?;
    }
    for (position, (value, label)) in scene.endings().into_iter().enumerate() {
        writeln!(f, "  {prefix}e{position} [label={}, style=rounded];", quoted(&label))?;
        writeln!(f, "  {} -> {prefix}e{position} [label={}];", id(scene.producer(value)), carrying(value))?;
    }
    for &value in &scene.drawn {
        for (position, (region, role)) in scene.regions(value).enumerate() {
            let inner = format!("{}r{position}", id(value));
            writeln!(f, "  subgraph cluster_{inner} {{")?;
            writeln!(f, "  label={};", quoted(&format!("{}: {role}", scene.label(value))))?;
            write_scene(&region, &inner, f)?;
            writeln!(f, "  }}")?;
            for ending in 0..region.graph.outputs().len() {
                writeln!(f, "  {inner}e{ending} -> {} [style=dashed];", id(value))?;
            }
        }
    }
    Ok(())
}
