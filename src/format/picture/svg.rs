//! SVG, laid out in two levels: the nodes of each group, then the groups.
//!
//! Groups are laid out a page at a time, so that time is linear. An operand from far away is named in a dashed box,
//! in place of a long edge. A region is drawn in a frame, below the page that has its node.

use std::fmt::Write;
use std::ops::Range;

use html_escape::encode_double_quoted_attribute as escape;
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::{Arrangement, EDGE_WIDTH, Item, Pin, Point, arrange};
use super::{COLOURS, Scene, shorten};
use crate::format::text::Listing;
use crate::ir::{Graph, Value};

/// The groups of a page, and how many groups back an edge may reach.
const PAGE: usize = 40;
const REACH: usize = 10;

const BOX_HEIGHT: f64 = 22.0;
const TYPE_HEIGHT: f64 = 14.0;
const TITLE_HEIGHT: f64 = 22.0;
const HEADING_HEIGHT: f64 = 36.0;
const MARGIN: f64 = 10.0;

/// The space between rows of groups, and between rows of nodes within one.
const GROUP_GAP: f64 = 26.0;
const NODE_GAP: f64 = 14.0;

/// Font sizes, as in `picture.css`.
const LABEL_FONT: f64 = 12.0;
const TITLE_FONT: f64 = 11.0;
const TYPE_FONT: f64 = 10.0;

/// The space on each side of a label in its box.
const PADDING: f64 = 8.0;

/// An edge that shifts sideways by less than this is drawn straight.
const STRAIGHT: f64 = 0.05;

/// The first of the East Asian characters, which take two cells.
const FIRST_WIDE: char = '\u{2e80}';

/// A part of a picture, as SVG elements.
pub struct Page {
    pub size: Point,
    pub body: String,
}

pub fn style() -> String {
    let boxes = COLOURS.iter().map(|(class, fill, line)| format!(".unfuse .{class} rect{{fill:{fill};stroke:{line}}}"));
    boxes.chain([include_str!("picture.css").to_owned()]).collect()
}

pub fn svg(graph: &Graph) -> String {
    let mut body = String::new();
    let mut width = 0.0f64;
    let mut top = 0.0;
    for page in pages(&Scene::new(&Listing::new(graph))) {
        body += &format!("<g transform=\"translate(0 {top:.0})\">\n{}</g>\n", page.body);
        width = width.max(page.size.0);
        top += page.size.1;
    }
    let background = "<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>";
    Page { size: (width, top), body: format!("<style>{}</style>\n{background}\n{body}", style()) }.element()
}

impl Page {
    pub fn element(&self) -> String {
        let Self { size: (width, height), body } = self;
        let size = format!("width=\"{width:.0}\" height=\"{height:.0}\" viewBox=\"0 0 {width:.0} {height:.0}\"");
        format!("<svg xmlns=\"http://www.w3.org/2000/svg\" class=\"unfuse\" {size}>\n{body}</svg>\n")
    }

    fn framed(self, heading: &[String; 2]) -> Self {
        let widest = heading.iter().map(|line| text_width(line, TITLE_FONT) + 2.0 * MARGIN).fold(self.size.0, f64::max);
        let height = self.size.1 + HEADING_HEIGHT;
        let [statement, returns] = heading.each_ref().map(|line| escape(line));
        let body = format!(
            "<g transform=\"translate({MARGIN} {MARGIN})\">\
             <rect class=\"region\" width=\"{widest:.1}\" height=\"{height:.1}\" rx=\"8\"/>\n\
             <text class=\"title\" x=\"{MARGIN}\" y=\"17\">{statement}</text>\n\
             <text class=\"title\" x=\"{MARGIN}\" y=\"32\">{returns}</text>\n\
             <g transform=\"translate(0 {HEADING_HEIGHT})\">{}</g></g>\n",
            self.body
        );
        Self { size: (widest + 2.0 * MARGIN, height + 2.0 * MARGIN), body }
    }
}

pub(super) fn pages(scene: &Scene) -> Vec<Page> {
    let mut pages = Vec::new();
    add_pages(scene, None, &mut pages);
    pages
}

fn add_pages(scene: &Scene, heading: Option<&[String; 2]>, pages: &mut Vec<Page>) {
    let members =
        scene.groups.iter().enumerate().flat_map(|(index, group)| group.members.clone().map(move |at| (at, index)));
    let painter = Painter {
        scene,
        home: members.map(|(at, group)| (scene.drawn[at], group)).collect(),
        outputs: scene.outputs(),
    };
    for (number, groups) in scene.groups.chunks(PAGE).enumerate() {
        let page = painter.page(number * PAGE..number * PAGE + groups.len());
        pages.push(heading.into_iter().fold(page, Page::framed));
        let values = groups.iter().flat_map(|group| &scene.drawn[group.members.clone()]);
        for (region, heading) in values.flat_map(|&value| scene.regions(value)) {
            add_pages(&region, Some(&heading), pages);
        }
    }
}

struct Painter<'a> {
    scene: &'a Scene<'a>,
    /// The group of each drawn value.
    home: FxHashMap<Value, usize>,
    outputs: FxHashSet<Value>,
}

/// A thing within a group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum GroupPart {
    /// Where an edge from another group comes in.
    Entry(Value),
    /// A weight, a constant, or the name of a value that is far away.
    Tag(Value),
    Node(Value),
    Exit(Value),
}

/// A group, drawn at the origin.
struct Drawing {
    size: Point,
    body: String,
    /// Where edges cross its border, from the middle of its top side.
    ports: IndexMap<GroupPart, Point>,
}

impl Painter<'_> {
    /// Whether an edge leads from a value to its user in a later group.
    fn is_near(&self, value: Value, user: usize) -> bool {
        let home = self.home.get(&value).filter(|_| !self.scene.is_data(value));
        home.is_some_and(|&home| home < user && user - home <= REACH && home / PAGE == user / PAGE)
    }

    fn page(&self, groups: Range<usize>) -> Page {
        let scene = self.scene;
        let uses = |group: usize| {
            let operands =
                scene.drawn[scene.groups[group].members.clone()].iter().flat_map(|&value| scene.operands(value));
            operands
                .map(|operand| scene.producer(operand))
                .filter(move |&value| self.is_near(value, group))
                .map(move |value| (value, group))
        };
        let links: IndexSet<(Value, usize)> = groups.clone().flat_map(uses).collect();
        let exported: FxHashSet<Value> = links.iter().map(|&(value, _)| value).collect();
        let drawings = groups.clone().map(|group| self.group(group, &exported)).collect_vec();
        let items = drawings.iter().map(|drawing| Item { size: drawing.size, pin: Pin::Free }).collect_vec();
        let edges =
            links.iter().map(|(value, user)| (self.home[value] - groups.start, user - groups.start)).collect_vec();
        let Arrangement { anchors, routes, size } = arrange(&items, &edges, GROUP_GAP);

        let mut body = format!("<g transform=\"translate({MARGIN} {MARGIN})\">\n");
        let port = |group: usize, part: GroupPart| add(anchors[group], drawings[group].ports[&part]);
        for ((&(value, _), &(from, to)), route) in links.iter().zip(&edges).zip(routes) {
            let start = port(from, GroupPart::Exit(value));
            let end = port(to, GroupPart::Entry(value));
            body += &path([start, (start.0, route.leaves)].into_iter().chain(route.through).chain([end]), false);
        }
        for (drawing, (x, y)) in drawings.iter().zip(anchors) {
            writeln!(body, "<g transform=\"translate({:.1} {y:.1})\" {}</g>", x - drawing.size.0 / 2.0, drawing.body)
                .ok();
        }
        Page { size: (size.0 + 2.0 * MARGIN, size.1 + 2.0 * MARGIN), body: body + "</g>\n" }
    }

    /// The parts of a group, in an order in which its edges run forward, and those edges.
    fn parts(&self, index: usize, exported: &FxHashSet<Value>) -> (IndexSet<GroupPart>, Vec<(usize, usize)>) {
        let scene = self.scene;
        let members = &scene.drawn[scene.groups[index].members.clone()];
        let mut parts = IndexSet::new();
        let mut edges = Vec::new();
        for &value in members {
            let part = |operand: Value| match scene.producer(operand) {
                source if self.is_near(source, index) => GroupPart::Entry(source),
                source if self.home.get(&source) == Some(&index) => GroupPart::Node(source),
                _ => GroupPart::Tag(operand),
            };
            let sources =
                scene.operands(value).map(|operand| parts.insert_full(part(operand)).0).unique().collect_vec();
            let node = parts.insert_full(GroupPart::Node(value)).0;
            edges.extend(sources.into_iter().map(|source| (source, node)));
            if exported.contains(&value) {
                edges.push((node, parts.insert_full(GroupPart::Exit(value)).0));
            }
        }
        (parts, edges)
    }

    fn group(&self, index: usize, exported: &FxHashSet<Value>) -> Drawing {
        let scene = self.scene;
        let group = &self.scene.groups[index];
        let (parts, edges) = self.parts(index, exported);
        let items = parts.iter().map(|&part| self.item(part)).collect_vec();
        let Arrangement { anchors, routes, size } = arrange(&items, &edges, NODE_GAP);
        let (title, inset) =
            if group.framed { (scene.title(group), (MARGIN, TITLE_HEIGHT)) } else { Default::default() };
        let whole = (size.0.max(text_width(&title, TITLE_FONT)) + 2.0 * inset.0, size.1 + inset.1 + inset.0 / 2.0);
        let place = |point: Point| add(point, ((whole.0 - size.0) / 2.0, inset.1));

        let direction = if group.origin.backward { "back" } else { "fore" };
        let source = group
            .origin
            .source
            .filter(|_| group.framed)
            .map_or(String::new(), |source| format!(" data-source=\"{source}\""));
        let mut body = format!("class=\"group {direction}\"{source}>\n");
        if group.framed {
            writeln!(body, "<rect class=\"frame\" width=\"{:.1}\" height=\"{:.1}\" rx=\"8\"/>", whole.0, whole.1).ok();
        }
        for (&(from, to), route) in edges.iter().zip(routes) {
            let (x, top) = place(anchors[from]);
            let end = place(anchors[to]);
            let start = (x, if items[from].pin == Pin::Top { 0.0 } else { top + BOX_HEIGHT });
            let points = [start, (x, route.leaves + inset.1)]
                .into_iter()
                .chain(route.through.into_iter().map(place))
                .chain([end]);
            let exit = (items[to].pin == Pin::Bottom).then_some((end.0, whole.1));
            body += &path(points.chain(exit), exit.is_none());
        }
        let mut ports = IndexMap::new();
        for (&part, (x, y)) in parts.iter().zip(anchors.into_iter().map(place)) {
            match part {
                GroupPart::Entry(_) => ports.extend([(part, (x - whole.0 / 2.0, 0.0))]),
                GroupPart::Exit(_) => ports.extend([(part, (x - whole.0 / 2.0, whole.1))]),
                GroupPart::Tag(value) | GroupPart::Node(value) => body += &self.node(part, value, (x, y)),
            }
        }
        if group.framed {
            writeln!(body, "<text class=\"title\" x=\"{MARGIN}\" y=\"15\">{}</text>", escape(&title)).ok();
        }
        Drawing { size: whole, body, ports }
    }

    /// The text in a box, and the type on the edge that leaves it.
    fn labels(&self, part: GroupPart, value: Value) -> [String; 2] {
        let scene = self.scene;
        let named = || shorten(scene.listing.name(value).unwrap_or_default());
        [
            if part == GroupPart::Tag(value) { named() } else { scene.label(value) },
            shorten(&scene.graph[value].ty.to_string()),
        ]
    }

    fn item(&self, part: GroupPart) -> Item {
        match part {
            GroupPart::Entry(_) => Item { size: (EDGE_WIDTH, 0.0), pin: Pin::Top },
            GroupPart::Exit(_) => Item { size: (EDGE_WIDTH, 0.0), pin: Pin::Bottom },
            GroupPart::Tag(value) | GroupPart::Node(value) => {
                let [label, ty] = self.labels(part, value);
                let width = box_width(&label).max(text_width(&ty, TYPE_FONT));
                Item { size: (width, BOX_HEIGHT + TYPE_HEIGHT), pin: Pin::Free }
            }
        }
    }

    fn node(&self, part: GroupPart, value: Value, (x, y): Point) -> String {
        let scene = self.scene;
        let [label, ty] = self.labels(part, value);
        let mark = match part {
            GroupPart::Tag(_) if !scene.is_data(value) => " far",
            GroupPart::Node(_) if self.outputs.contains(&value) => " output",
            _ => "",
        };
        let width = box_width(&label);
        format!(
            "<g class=\"{}{mark}\" transform=\"translate({x:.1} {y:.1})\"><title>{}</title>\
             <rect x=\"{:.1}\" width=\"{width:.1}\" height=\"{BOX_HEIGHT}\" rx=\"5\"/>\
             <text y=\"15\">{}</text><text class=\"type\" y=\"34\">{}</text></g>\n",
            scene.class(value),
            escape(&scene.tooltip(value)),
            -width / 2.0,
            escape(&label),
            escape(&ty),
        )
    }
}

fn add(a: Point, b: Point) -> Point {
    (a.0 + b.0, a.1 + b.1)
}

fn box_width(label: &str) -> f64 {
    text_width(label, LABEL_FONT) + 2.0 * PADDING
}

/// In a monospaced font.
fn text_width(text: &str, font_size: f64) -> f64 {
    text.chars().map(|c| if c >= FIRST_WIDE { 1.2 } else { 0.61 }).sum::<f64>() * font_size
}

/// A line that falls through these points, upright at each.
fn path(points: impl Iterator<Item = Point>, arrow: bool) -> String {
    let points = points.dedup().collect_vec();
    let curves = points.iter().tuple_windows().map(|(&(x0, y0), &(x1, y1))| match (x0 - x1).abs() < STRAIGHT {
        true => format!("V{y1:.1}"),
        false => format!("C{x0:.1} {0:.1} {x1:.1} {0:.1} {x1:.1} {y1:.1}", (y0 + y1) / 2.0),
    });
    let head = if arrow { "m-3 -4l3 4l3 -4" } else { "" };
    format!("<path d=\"M{:.1} {:.1}{}{head}\"/>\n", points[0].0, points[0].1, curves.format(""))
}
