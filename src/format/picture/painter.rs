//! Drawing a scene as SVG, laid out in two levels: the nodes of each group, then the groups.
//!
//! Groups are laid out a page at a time, so that time is linear. An operand from far away is named in a dashed box,
//! in place of a long edge. A node's regions hang from its box.

use std::fmt::Write;
use std::ops::Range;

use html_escape::encode_double_quoted_attribute as escape;
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::{Arrangement, EDGE_WIDTH, Item, Pin, Point, add, arrange};
use super::names::Names;
use super::sheet::Sheet;
use super::{Scene, shorten};
use crate::ir::{Op, Value};

/// The groups of a page, and how many groups back an edge may reach.
const PAGE: usize = 40;
const REACH: usize = 10;

const BOX_HEIGHT: f64 = 22.0;
const TYPE_HEIGHT: f64 = 14.0;
const TITLE_HEIGHT: f64 = 22.0;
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

pub fn paint(scene: &Scene, names: &Names) -> Sheet {
    let mut home = FxHashMap::default();
    for (index, group) in scene.groups.iter().enumerate() {
        let values = scene.drawn[group.members.clone()].iter().flat_map(|&node| scene.graph.results(node));
        home.extend(values.map(|value| (value, index)));
    }
    let endings = scene.endings().into_iter().into_group_map().into_iter().collect();
    let painter = Painter { scene, names, home, outputs: scene.outputs(), endings };
    let count = scene.groups.len();
    Sheet::in_columns((0..count).step_by(PAGE).map(|first| painter.page(first..count.min(first + PAGE))).collect())
}

struct Painter<'a> {
    scene: &'a Scene<'a>,
    names: &'a Names<'a>,
    /// The group of each drawn value.
    home: FxHashMap<Value, usize>,
    outputs: FxHashSet<Value>,
    endings: FxHashMap<Value, Vec<String>>,
}

/// A thing within a group.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    /// Where an edge from another group comes in.
    Entry,
    /// A weight, a constant, or the name of a value that is far away.
    Tag,
    Node,
    /// One result of a node that has several.
    Result,
    /// One of the value's [`Scene::endings`].
    Ending(usize),
    Exit,
}

type Parts = IndexSet<(Part, Value)>;

/// The users that a value's edges reach in other groups.
type Exports = FxHashMap<Value, Vec<Value>>;

/// A group, drawn at the origin.
struct Drawing {
    size: Point,
    body: String,
    /// Where edges cross its border, from the middle of its top side.
    ports: IndexMap<(Part, Value), Point>,
    regions: Sheet,
}

impl Painter<'_> {
    /// Whether an edge leads from a value to its user in a later group.
    fn is_near(&self, value: Value, user: usize) -> bool {
        let home = self.home.get(&value).filter(|_| !self.scene.is_data(value));
        home.is_some_and(|&home| home < user && user - home <= REACH && home / PAGE == user / PAGE)
    }

    fn members(&self, group: usize) -> &[Value] {
        &self.scene.drawn[self.scene.groups[group].members.clone()]
    }

    fn page(&self, groups: Range<usize>) -> Sheet {
        let mut links: IndexMap<(Value, usize), Vec<Value>> = IndexMap::new();
        let mut exports = Exports::default();
        for group in groups.clone() {
            for &user in self.members(group) {
                for value in self.scene.operands(user).filter(|&value| self.is_near(value, group)) {
                    links.entry((value, group)).or_default().push(user);
                    exports.entry(value).or_default().push(user);
                }
            }
        }
        let drawings = groups.clone().map(|group| self.group(group, &exports)).collect_vec();
        let items = drawings.iter().map(|drawing| Item { size: drawing.size, pin: Pin::Free }).collect_vec();
        let edges =
            links.keys().map(|(value, user)| (self.home[value] - groups.start, user - groups.start)).collect_vec();
        let Arrangement { anchors, routes, size } = arrange(&items, &edges, GROUP_GAP);

        let mut body = format!("<g transform=\"translate({MARGIN} {MARGIN})\">\n");
        let port = |group: usize, part: (Part, Value)| add(anchors[group], drawings[group].ports[&part]);
        for (((&(value, _), users), &(from, to)), route) in links.iter().zip(&edges).zip(routes) {
            let start = port(from, (Part::Exit, value));
            let end = port(to, (Part::Entry, value));
            let points = [start, (start.0, route.leaves)].into_iter().chain(route.through).chain([end]);
            body += &self.edge(value, users, &line(points, false));
        }
        let mut regions = Sheet::default();
        for (drawing, (middle, y)) in drawings.into_iter().zip(anchors) {
            let x = middle - drawing.size.0 / 2.0;
            writeln!(body, "<g transform=\"translate({x:.1} {y:.1})\" {}</g>", drawing.body).ok();
            regions.put(drawing.regions, (x, y));
        }
        let mut page = Sheet::new((size.0 + 2.0 * MARGIN, size.1 + 2.0 * MARGIN), body + "</g>\n");
        page.put(regions, (MARGIN, MARGIN));
        page
    }

    /// The parts of a group, in an order in which its edges run forward, and those edges.
    fn parts(&self, index: usize, exports: &Exports) -> (Parts, Vec<(usize, usize)>) {
        let scene = self.scene;
        let defining = |value: Value| if scene.has_siblings(value) { Part::Result } else { Part::Node };
        let giving = |operand: Value| match self.home.get(&operand) {
            _ if self.is_near(operand, index) => Part::Entry,
            Some(&home) if home == index => defining(operand),
            _ => Part::Tag,
        };
        let mut parts = Parts::new();
        let mut edges = Vec::new();
        for &value in self.members(index) {
            let mut place = |part: Part, value: Value| parts.insert_full((part, value)).0;
            let sources = scene.operands(value).map(|operand| place(giving(operand), operand)).collect_vec();
            let node = place(Part::Node, value);
            edges.extend(sources.into_iter().map(|source| (source, node)));
            for result in scene.graph.results(value) {
                let from = place(defining(result), result);
                edges.extend((from != node).then_some((node, from)));
                let endings = (0..self.endings.get(&result).map_or(0, Vec::len)).map(Part::Ending);
                let exit = exports.contains_key(&result).then_some(Part::Exit);
                edges.extend(endings.chain(exit).map(|part| (from, place(part, result))));
            }
        }
        (parts, edges)
    }

    fn group(&self, index: usize, exports: &Exports) -> Drawing {
        let group = &self.scene.groups[index];
        let (parts, edges) = self.parts(index, exports);
        let hanging = parts.iter().map(|&(part, value)| self.regions(part, value)).collect_vec();
        let items = parts.iter().zip(&hanging).map(|(&(part, value), below)| self.item(part, value, below.size));
        let items = items.collect_vec();
        let Arrangement { anchors, routes, size } = arrange(&items, &edges, NODE_GAP);
        let (title, inset) =
            if group.framed { (self.scene.title(group), (MARGIN, TITLE_HEIGHT)) } else { Default::default() };
        let whole = (size.0.max(text_width(&title, TITLE_FONT)) + 2.0 * inset.0, size.1 + inset.1 + inset.0 / 2.0);
        let place = |point: Point| add(point, ((whole.0 - size.0) / 2.0, inset.1));

        let direction = if group.origin.backward { "back" } else { "fore" };
        let source = group.origin.source.filter(|_| group.framed);
        let source = source.map_or(String::new(), |source| format!(" data-source=\"{source}\""));
        let mut body = format!("class=\"group {direction}\"{source}>\n");
        if group.framed {
            writeln!(body, "<rect class=\"frame\" width=\"{:.1}\" height=\"{:.1}\" rx=\"8\"/>", whole.0, whole.1).ok();
        }
        for (&(from, to), route) in edges.iter().zip(routes) {
            let (x, top) = place(anchors[from]);
            let end = place(anchors[to]);
            let start = (x, if items[from].pin == Pin::Top { 0.0 } else { top + BOX_HEIGHT + hanging[from].size.1 });
            let exit = (items[to].pin == Pin::Bottom).then_some((end.0, whole.1));
            let through = route.through.into_iter().map(place);
            let points = [start, (x, route.leaves + inset.1)].into_iter().chain(through).chain([end]).chain(exit);
            let (value, users) = match parts[to] {
                (Part::Node, user) => (parts[from].1, vec![user]),
                (Part::Exit, value) => (value, exports[&value].clone()),
                (_, value) => (value, Vec::new()),
            };
            body += &self.edge(value, &users, &line(points, exit.is_none()));
        }
        let mut ports = IndexMap::new();
        let mut regions = Sheet::default();
        for ((&(part, value), (x, y)), below) in parts.iter().zip(anchors.into_iter().map(place)).zip(hanging) {
            match part {
                Part::Entry => ports.extend([((part, value), (x - whole.0 / 2.0, 0.0))]),
                Part::Exit => ports.extend([((part, value), (x - whole.0 / 2.0, whole.1))]),
                _ => body += &self.labelled_box(part, value, (x, y), below.size.1),
            }
            let corner = (x - below.size.0 / 2.0, y + BOX_HEIGHT);
            regions.put(below, corner);
        }
        if group.framed {
            writeln!(body, "<text class=\"title\" x=\"{MARGIN}\" y=\"15\">{}</text>", escape(&title)).ok();
        }
        Drawing { size: whole, body, ports, regions }
    }

    /// The regions of a node, side by side in frames of one height.
    fn regions(&self, part: Part, value: Value) -> Sheet {
        let regions = self.scene.regions(value).filter(|_| part == Part::Node);
        let insides = regions.map(|(scene, role)| (paint(&scene, self.names), role)).collect_vec();
        let height = insides.iter().map(|(inside, _)| inside.size.1).fold(0.0, f64::max) + TITLE_HEIGHT;
        let mut sheet = Sheet::default();
        for (inside, role) in insides {
            let left = sheet.size.0;
            let width = inside.size.0.max(text_width(role, TITLE_FONT) + 2.0 * MARGIN);
            let frame = format!(
                "<g data-region=\"{}\"><rect class=\"region\" x=\"1\" y=\"1\" width=\"{:.1}\" height=\"{:.1}\" rx=\"8\"/>\
                 <text class=\"role\" x=\"{MARGIN}\" y=\"16\">{role}</text></g>\n",
                self.number(value),
                width - 2.0,
                height - 2.0,
            );
            sheet.put(Sheet::new((width, height), frame), (left, 0.0));
            sheet.put(inside, (left, TITLE_HEIGHT));
        }
        sheet
    }

    /// The text in a box, and the type on the edge that leaves it.
    fn labels(&self, part: Part, value: Value) -> [String; 2] {
        let scene = self.scene;
        let ty = || shorten(&scene.graph[value].ty.to_string());
        match part {
            Part::Node if scene.has_siblings(value) => [scene.label(value), String::new()],
            Part::Node => [scene.label(value), ty()],
            Part::Ending(position) => [self.endings[&value][position].clone(), String::new()],
            _ => [shorten(scene.name(value)), ty()],
        }
    }

    fn item(&self, part: Part, value: Value, below: Point) -> Item {
        match part {
            Part::Entry => Item { size: (EDGE_WIDTH, 0.0), pin: Pin::Top },
            Part::Exit => Item { size: (EDGE_WIDTH, 0.0), pin: Pin::Bottom },
            _ => {
                let [label, ty] = self.labels(part, value);
                let width = box_width(&label).max(text_width(&ty, TYPE_FONT)).max(below.0);
                let footer = if ty.is_empty() { 0.0 } else { TYPE_HEIGHT };
                Item { size: (width, BOX_HEIGHT + below.1 + footer), pin: Pin::Free }
            }
        }
    }

    fn labelled_box(&self, part: Part, value: Value, (x, y): Point, below: f64) -> String {
        let scene = self.scene;
        let [label, ty] = self.labels(part, value);
        let is_output = scene.region.is_none() && self.outputs.contains(&value);
        let is_captured = matches!(scene.graph[value].op, Op::Input)
            && scene.region.is_some_and(|region| region.binding(value).is_none());
        let mark = match part {
            Part::Ending(_) => " ending output",
            Part::Result if is_output => " result output",
            Part::Result => " result",
            Part::Tag if !scene.is_data(value) => " far",
            Part::Node if is_captured => " far",
            Part::Node if is_output && !scene.has_siblings(value) => " output",
            _ => "",
        };
        let width = box_width(&label);
        format!(
            "<g class=\"{}{mark}\" data-value=\"{}\" transform=\"translate({x:.1} {y:.1})\"><title>{}</title>\
             <rect x=\"{:.1}\" width=\"{width:.1}\" height=\"{BOX_HEIGHT}\" rx=\"5\"/>\
             <text y=\"15\">{}</text><text class=\"type\" y=\"{:.0}\">{}</text></g>\n",
            scene.class(value),
            self.number(value),
            escape(&scene.tooltip(value)),
            -width / 2.0,
            escape(&label),
            BOX_HEIGHT + below + TYPE_FONT + 2.0,
            escape(&ty),
        )
    }

    fn edge(&self, value: Value, users: &[Value], line: &str) -> String {
        let users = users.iter().map(|&user| self.number(user)).format(" ");
        format!("<path data-edge=\"{}\" data-users=\"{users}\" d=\"{line}\"/>\n", self.number(value))
    }

    fn number(&self, value: Value) -> usize {
        self.names.number(self.scene.listing, value).expect("what is drawn has a name")
    }
}

fn box_width(label: &str) -> f64 {
    text_width(label, LABEL_FONT) + 2.0 * PADDING
}

/// In a monospaced font.
fn text_width(text: &str, font_size: f64) -> f64 {
    text.chars().map(|c| if c >= FIRST_WIDE { 1.2 } else { 0.61 }).sum::<f64>() * font_size
}

/// A line that falls through these points, upright at each.
fn line(points: impl Iterator<Item = Point>, arrow: bool) -> String {
    let points = points.dedup().collect_vec();
    let curves = points.iter().tuple_windows().map(|(&(x0, y0), &(x1, y1))| match (x0 - x1).abs() < STRAIGHT {
        true => format!("V{y1:.1}"),
        false => format!("C{x0:.1} {0:.1} {x1:.1} {0:.1} {x1:.1} {y1:.1}", (y0 + y1) / 2.0),
    });
    let head = if arrow { "m-3 -4l3 4l3 -4" } else { "" };
    format!("M{:.1} {:.1}{}{head}", points[0].0, points[0].1, curves.format(""))
}
