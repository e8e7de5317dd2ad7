//! A picture as one SVG element.

use itertools::Itertools;

use super::layout::Point;
use super::names::Names;
use super::painter::paint;
use super::sheet::Tile;
use super::{COLOURS, Scene};
use crate::format::text::Listing;
use crate::ir::Graph;

pub fn style() -> String {
    let boxes = COLOURS.iter().map(|(class, fill, line)| format!(".unfuse .{class} rect{{fill:{fill};stroke:{line}}}"));
    boxes.chain([include_str!("picture.css").to_owned()]).collect()
}

pub fn svg(graph: &Graph) -> String {
    let listing = Listing::new(graph);
    let sheet = paint(&Scene::new(&listing), &Names::new(&listing));
    let placed =
        |Tile { at: (x, y), body, .. }: &Tile| format!("<g transform=\"translate({x:.0} {y:.0})\">\n{body}</g>\n");
    let background = "<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>";
    element(
        sheet.size,
        &format!("<style>{}</style>\n{background}\n{}", style(), sheet.tiles.iter().map(placed).join("")),
    )
}

pub fn element((width, height): Point, body: &str) -> String {
    let size = format!("width=\"{width:.0}\" height=\"{height:.0}\" viewBox=\"0 0 {width:.0} {height:.0}\"");
    format!("<svg xmlns=\"http://www.w3.org/2000/svg\" class=\"unfuse\" {size}>\n{body}</svg>\n")
}
