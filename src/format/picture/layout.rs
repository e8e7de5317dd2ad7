//! Placing boxes in rows, from top to bottom. rust-sugiyama orders and aligns each row.

use itertools::Itertools;
use rust_sugiyama::configure::Config;

/// The least space between two things in a row.
const SPACING: f64 = 12.0;

/// The room that an edge takes in a row that it passes.
pub const EDGE_WIDTH: f64 = 2.0;

pub type Point = (f64, f64);

pub fn add(a: Point, b: Point) -> Point {
    (a.0 + b.0, a.1 + b.1)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pin {
    Top,
    Free,
    Bottom,
}

#[derive(Clone, Copy)]
pub struct Item {
    pub size: Point,
    pub pin: Pin,
}

pub struct Arrangement {
    /// The middle of each item's top side.
    pub anchors: Vec<Point>,
    /// For each edge, the points that take it past the rows between its ends, and to the foot of its first row.
    pub routes: Vec<Route>,
    pub size: Point,
}

pub struct Route {
    /// The foot of the row where it starts.
    pub leaves: f64,
    pub through: Vec<Point>,
}

/// Each item's row: as high as its operands allow, but a source just above its first user.
fn rows(items: &[Item], edges: &[(usize, usize)]) -> Vec<usize> {
    let pinned = items.iter().any(|item| item.pin == Pin::Top);
    let mut rows = items.iter().map(|item| usize::from(pinned && item.pin != Pin::Top)).collect_vec();
    edges.iter().sorted_by_key(|edge| edge.1).for_each(|&(from, to)| rows[to] = rows[to].max(rows[from] + 1));
    let last = items.iter().zip(&rows).map(|(item, row)| row + usize::from(item.pin != Pin::Bottom)).max().unwrap_or(0);
    for index in (0..items.len()).rev() {
        let users = edges.iter().filter(|edge| edge.0 == index).map(|edge| rows[edge.1]).collect_vec();
        let operands = edges.iter().filter(|edge| edge.1 == index).count();
        rows[index] = match (items[index].pin, users.iter().min()) {
            (Pin::Bottom, _) => last,
            (Pin::Free, Some(first)) if operands <= users.len() => first - 1,
            _ => rows[index],
        };
    }
    rows
}

/// Lays out items whose edges run from earlier ones to later ones, with `gap` between rows.
pub fn arrange(items: &[Item], edges: &[(usize, usize)], gap: f64) -> Arrangement {
    let mut rows = rows(items, edges);
    let mut widths = items.iter().map(|item| item.size.0).collect_vec();
    // The library keeps its waypoints to itself, so long edges get theirs here, shared by all from one item.
    let mut waypoints = indexmap::IndexMap::new();
    let mut links = indexmap::IndexSet::new();
    let mut chains = Vec::new();
    for &(from, to) in edges {
        let chain =
            (rows[from] + 1..rows[to]).map(|row| items.len() + waypoints.insert_full((from, row), ()).0).collect_vec();
        links.extend([from].iter().chain(&chain).chain([&to]).map(|&vertex| vertex as u32).tuple_windows::<(_, _)>());
        chains.push(chain);
    }
    rows.extend(waypoints.keys().map(|&(_, row)| row));
    widths.resize(rows.len(), EDGE_WIDTH);

    let centres = centres(&rows, &widths, &links.into_iter().collect_vec());
    let mut heights = vec![0.0f64; rows.iter().max().map_or(0, |last| last + 1)];
    items.iter().zip(&rows).for_each(|(item, &row)| heights[row] = heights[row].max(item.size.1));
    let tops =
        heights.iter().scan(0.0, |next, height| Some(std::mem::replace(next, *next + height + gap))).collect_vec();
    let foot = |row: usize| tops[row] + heights[row];
    let route = |(chain, &(from, _)): (&Vec<usize>, &(usize, usize))| Route {
        leaves: foot(rows[from]),
        through: chain.iter().flat_map(|&at| [(centres[at], tops[rows[at]]), (centres[at], foot(rows[at]))]).collect(),
    };
    Arrangement {
        anchors: (0..items.len()).map(|index| (centres[index], tops[rows[index]])).collect(),
        routes: chains.iter().zip(edges).map(route).collect(),
        size: (
            centres.iter().zip(&widths).map(|(centre, width)| centre + width / 2.0).fold(0.0, f64::max),
            heights.len().checked_sub(1).map_or(0.0, foot),
        ),
    }
}

/// The horizontal middle of each vertex. Parts that no edge joins stand side by side, where they share rows.
fn centres(rows: &[usize], widths: &[f64], links: &[(u32, u32)]) -> Vec<f64> {
    let vertices = (0..).zip(widths).map(|(index, &width)| (index, (width, 1.0))).collect_vec();
    let config = Config { vertex_spacing: SPACING, ..Config::default() };
    let parts = rust_sugiyama::from_vertices_and_edges(&vertices, links, &config).into_iter().map(|(part, ..)| part);
    let mut centres = vec![0.0; widths.len()];
    let mut free = vec![0.0; rows.iter().max().map_or(0, |last| last + 1)];
    for part in parts.sorted_by_key(|part| part.iter().map(|&(vertex, _)| vertex).min()) {
        let shift = part
            .iter()
            .map(|&(vertex, (x, _))| free[rows[vertex]] - (x - widths[vertex] / 2.0))
            .fold(f64::MIN, f64::max);
        for (vertex, (x, _)) in part.into_iter().sorted_by(|a, b| a.1.0.total_cmp(&b.1.0).then(a.0.cmp(&b.0))) {
            centres[vertex] = (x + shift).max(free[rows[vertex]] + widths[vertex] / 2.0);
            free[rows[vertex]] = centres[vertex] + widths[vertex] / 2.0 + SPACING;
        }
    }
    centres
}
