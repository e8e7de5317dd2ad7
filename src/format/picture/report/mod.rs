//! The report: one page that needs no network, with the source graph beside the lowered one.
//!
//! The pictures are laid out here. The scripts only move them, mark them, and show the [`records`].

mod records;

use html_escape::encode_text as escape;
use itertools::Itertools;
use serde_json::json;

use super::names::Names;
use super::painter::paint;
use super::sheet::{Sheet, Tile};
use super::{Scene, printable, svg};
use crate::format::text::Listing;
use crate::ir::Graph;

/// Each uses only those before it.
const SCRIPTS: [&str; 8] = [
    include_str!("model.js"),
    include_str!("elements.js"),
    include_str!("viewport.js"),
    include_str!("pane.js"),
    include_str!("finder.js"),
    include_str!("inspector.js"),
    include_str!("main.js"),
    include_str!("keys.js"),
];

/// `plain` is what lowering gives without the target that `lowered` was made for.
pub fn html(title: &str, source: &Graph, plain: Option<&Graph>, lowered: &Graph) -> String {
    let stages = [
        Some(("read", "As read", source)),
        plain.map(|plain| ("plain", "Without the target", plain)),
        Some(("lowered", if plain.is_some() { "For the target" } else { "Lowered" }, lowered)),
    ];
    let mut pictures = String::new();
    let mut graphs = Vec::new();
    for (key, title, graph) in stages.into_iter().flatten() {
        let listing = Listing::new(graph);
        let names = Names::new(&listing);
        pictures += &picture(key, &paint(&Scene::new(&listing), &names));
        graphs.push(json!({
            "key": key, "title": title, "values": records::values(&names),
            "outputs": records::outputs(&listing, &names), "meanings": records::meanings(graph),
        }));
    }
    // A pass only ever adds sources.
    let sources = [source, lowered].into_iter().chain(plain).map(Graph::sources).max_by_key(|sources| sources.len());
    let sources = sources.into_iter().flatten().map(|source| json!({"name": source.name, "op": source.op}));
    format!(
        include_str!("page.html"),
        title = escape(&printable(title)),
        style = svg::style() + include_str!("page.css"),
        pictures = pictures,
        // With no `<`, nothing in it can end the script element.
        data = json!({"graphs": graphs, "sources": sources.collect_vec()}).to_string().replace('<', "\\u003c"),
        script = SCRIPTS.concat(),
    )
}

fn picture(key: &str, sheet: &Sheet) -> String {
    let tile = |&Tile { at: (x, y), size: (width, height), ref body }: &Tile| {
        let place = format!("left:{x:.0}px;top:{y:.0}px;width:{width:.0}px;height:{height:.0}px");
        format!("<div style=\"{place}\">{}</div>", svg::element((width, height), body))
    };
    let (width, height) = sheet.size;
    let tiles = sheet.tiles.iter().map(tile).format("");
    format!("<div id=\"sheet-{key}\" class=\"sheet\" style=\"width:{width:.0}px;height:{height:.0}px\">{tiles}</div>\n")
}
