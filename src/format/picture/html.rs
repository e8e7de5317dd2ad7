//! The report: one page that needs no network, with the source graph beside the lowered one.

use std::collections::{BTreeMap, BTreeSet};

use html_escape::encode_text as escape;
use itertools::Itertools;
use serde_json::json;

use super::svg::{Page, pages, style};
use super::{Scene, printable};
use crate::format::text::Listing;
use crate::ir::{Graph, Op, Prim};
use crate::tensor::DType;

pub fn html(title: &str, source: &Graph, lowered: &Graph) -> String {
    let before = Listing::new(source);
    let after = Listing::new(lowered);
    // With its size given, the browser can skip a page that is out of sight.
    let sized = |page: &Page| {
        format!("<div style=\"width:{:.0}px;height:{:.0}px\">{}</div>", page.size.0, page.size.1, page.element())
    };
    let picture = |listing| pages(&Scene::new(listing)).iter().map(sized).join("");
    let title = printable(title);
    format!(
        include_str!("report.html"),
        title = escape(&title),
        style = style() + include_str!("report.css"),
        source_count = source.operation_count(),
        lowered_count = lowered.operation_count(),
        source = picture(&before),
        lowered = picture(&after),
        needs = needs(lowered),
        nodes = nodes(&before, &after),
        script = include_str!("report.js"),
    )
}

/// Rows of a table: each op of the graph, with its count and the dtypes that it computes on.
fn needs(graph: &Graph) -> String {
    let mut ops: BTreeMap<String, (usize, BTreeSet<DType>)> = BTreeMap::new();
    let nodes = graph.with_regions().flat_map(|graph| graph.nodes().iter().map(move |node| (graph, node)));
    for (graph, node) in nodes.filter(|(_, node)| !matches!(node.op, Op::Input | Op::Weight(_) | Op::Result(_))) {
        let attributes = node.prim().map(Prim::attributes).unwrap_or_default();
        let kind = attributes.iter().find(|(key, _)| ["op", "role", "to"].contains(key));
        let name = kind.map_or(node.op_name().to_owned(), |(key, kind)| format!("{}({key}={kind})", node.op_name()));
        let data = node.args.get(usize::from(node.prim() == Some(&Prim::Select))).map_or(node, |&arg| &graph[arg]);
        let (count, dtypes) = ops.entry(name).or_default();
        *count += 1;
        dtypes.insert(data.ty.dtype);
    }
    let row = |(op, (count, dtypes)): (&String, &(usize, BTreeSet<DType>))| {
        format!("<tr><td>{}</td><td>{}</td><td>{count}</td></tr>\n", escape(&printable(op)), dtypes.iter().format(" "))
    };
    ops.iter().map(row).collect()
}

/// JSON for the script: for each source node its name, its op, and its statements as read, lowered and in the gradient.
fn nodes(before: &Listing, after: &Listing) -> String {
    let sources = after.graph.sources();
    let mut lines = vec![[const { Vec::new() }; 3]; sources.len()];
    for (outermost, lowered) in [(before, false), (after, true)] {
        for listing in outermost.with_regions() {
            for (value, node) in listing.graph.iter() {
                if let Some((source, statement)) = node.origin.source.zip(listing.statement(value)) {
                    let column = usize::from(lowered) + usize::from(lowered && node.origin.backward);
                    lines[source as usize][column].push(statement.to_string());
                }
            }
        }
    }
    let nodes = sources.iter().zip(lines).map(|(source, [read, forward, backward])| {
        json!({"name": source.name, "op": source.op, "read": read, "forward": forward, "backward": backward})
    });
    // With no `<`, nothing in it can end the script element.
    json!(nodes.collect_vec()).to_string().replace('<', "\\u003c")
}
