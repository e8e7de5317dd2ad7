//! The cheapest way from an operation that a target lacks to ones that it has.
//!
//! The graph of routes has a vertex for each situation that was met, and one for each rule that takes it. A situation leads to
//! its rules, of which it needs one. A rule leads to the lacking situations that it builds, and needs them all.

use std::rc::Rc;

use itertools::Itertools;
use petgraph::algo::tarjan_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, NodeFiltered};
use rustc_hash::FxHashMap;

use super::Target;
use super::replacement::{Replacement, Situation};
use super::routes::{FEWER_AXES, ROUTES, WIDER};
use super::rule::Rule;
use crate::ir::Prim;
use crate::shape::Shape;

/// What one more node costs, counted in elements.
const NODE_COST: f64 = 256.0;

/// What a dynamic size is taken to be.
const USUAL_SIZE: f64 = 64.0;

/// How many products a matrix kernel adds for the cost of one element.
const PRODUCTS_PER_ELEMENT: f64 = 16.0;

/// Rules may build ever larger tensors, so one search ends after tracing this many nodes.
const MAX_TRACED: usize = 1 << 13;

/// How many levels of rules are searched from the first that gives a route.
const SPARE_LEVELS: usize = 3;

/// Smaller sets of additions are tried until this many vertices have been visited.
const MAX_VISITS: usize = 1 << 21;

enum Vertex {
    Lacking(Box<Situation>),
    /// With the cost of the nodes that the target has.
    Route(Rc<Replacement>, f64),
}

pub struct Routes<'t> {
    target: &'t Target,
    graph: DiGraph<Vertex, ()>,
    lacking: FxHashMap<Situation, NodeIndex>,
    /// Of each vertex: infinite where there is no way.
    costs: Vec<f64>,
}

impl<'t> Routes<'t> {
    pub fn new(target: &'t Target) -> Self {
        Self { target, graph: DiGraph::new(), lacking: FxHashMap::default(), costs: Vec::new() }
    }

    /// The first step of the cheapest route, if there is one.
    pub fn cheapest(&mut self, situation: &Situation) -> Option<Rc<Replacement>> {
        let start = self.lacking.get(situation).copied().unwrap_or_else(|| self.explore(situation));
        let cost = |route: &NodeIndex| self.costs[route.index()];
        let best = self.graph.neighbors(start).min_by(|a, b| cost(a).total_cmp(&cost(b)).then(a.cmp(b)))?;
        match &self.graph[best] {
            Vertex::Route(replacement, _) if cost(&best).is_finite() => Some(replacement.clone()),
            _ => None,
        }
    }

    /// Adds a situation and what it leads to, a level of rules at a time, with their costs.
    fn explore(&mut self, situation: &Situation) -> NodeIndex {
        let known = self.graph.node_count();
        let mut level = Vec::new();
        let start = self.vertex(situation.clone(), &mut level);
        let mut work = 0;
        let mut spare_levels = SPARE_LEVELS;
        while !level.is_empty() && spare_levels > 0 && work < MAX_TRACED {
            for (from, situation) in std::mem::take(&mut level) {
                for replacement in if work < MAX_TRACED { self.replacements(&situation) } else { Vec::new() } {
                    work += replacement.graph.nodes().len();
                    self.add_route(from, replacement, &mut level);
                }
            }
            let mut costs = std::mem::take(&mut self.costs);
            costs.resize(self.graph.node_count(), f64::INFINITY);
            self.settle(
                &tarjan_scc(&NodeFiltered::from_fn(&self.graph, |vertex: NodeIndex| vertex.index() >= known)),
                &mut costs,
            );
            self.costs = costs;
            spare_levels -= usize::from(self.costs[start.index()].is_finite());
        }
        // A search that was cut short proves nothing of those that it found no route for.
        if !level.is_empty() || work >= MAX_TRACED {
            self.lacking.retain(|_, vertex| vertex.index() <= known || self.costs[vertex.index()].is_finite());
        }
        start
    }

    fn vertex(&mut self, situation: Situation, unexplored: &mut Vec<(NodeIndex, Situation)>) -> NodeIndex {
        *self.lacking.entry(situation).or_insert_with_key(|situation| {
            let vertex = self.graph.add_node(Vertex::Lacking(situation.clone().into()));
            unexplored.push((vertex, situation.clone()));
            vertex
        })
    }

    /// Too many axes are dealt with first, and then half precision.
    fn replacements(&self, situation: &Situation) -> Vec<Replacement> {
        let all = |mut rules: &[Rule]| {
            let next = || {
                // A rule that cannot be built at these sizes is no route.
                let found = situation.trace(rules, self.target.max_rank.unwrap_or(usize::MAX)).ok()??;
                rules = &rules[found.rule + 1..];
                Some(found)
            };
            std::iter::from_fn(next).collect_vec()
        };
        let merged = if self.target.has_rank(situation.rank()) { Vec::new() } else { all(FEWER_AXES) };
        let widened = if merged.is_empty() { all(WIDER) } else { merged };
        if widened.is_empty() { all(ROUTES) } else { widened }
    }

    fn add_route(&mut self, from: NodeIndex, replacement: Replacement, unexplored: &mut Vec<(NodeIndex, Situation)>) {
        let graph = &replacement.graph;
        let built = graph
            .nodes()
            .iter()
            .filter_map(|node| Some(Situation::new(graph, node.prim()?, node.args.iter().copied(), node.ty)));
        let (had, lacking): (Vec<_>, Vec<_>) = built.partition(|situation| self.target.has(situation));
        let route =
            self.graph.add_node(Vertex::Route(Rc::new(replacement), had.iter().map(cost).fold(1.0, |a, b| a + b)));
        self.graph.add_edge(from, route, ());
        for situation in lacking {
            let needed = self.vertex(situation, unexplored);
            self.graph.add_edge(route, needed, ());
        }
    }

    /// Lowers the costs until none falls. The components come after those that they lead to, and every rule has a cost,
    /// so no cycle is ever the cheapest.
    fn settle(&self, components: &[Vec<NodeIndex>], costs: &mut [f64]) {
        for component in components {
            let mut is_falling = true;
            while std::mem::take(&mut is_falling) {
                for &vertex in component {
                    let next = self.graph.neighbors(vertex).map(|next| costs[next.index()]);
                    let cost = match self.graph[vertex] {
                        Vertex::Lacking(_) => next.fold(f64::INFINITY, f64::min),
                        Vertex::Route(_, own) => own + next.sum::<f64>(),
                    };
                    if cost < costs[vertex.index()] {
                        costs[vertex.index()] = cost;
                        is_falling = true;
                    }
                }
            }
        }
    }

    /// The fewest ops to add, for these situations to have routes. Those that no op would help are left out.
    pub fn additions(&self, stuck: &[Situation]) -> Vec<&'static str> {
        let starts = stuck.iter().filter_map(|situation| self.lacking.get(situation).copied()).collect_vec();
        let mut walk = Dfs::empty(&self.graph);
        walk.stack.extend(starts.iter().rev());
        let reached =
            std::iter::from_fn(|| walk.next(&self.graph)).filter(|vertex| self.costs[vertex.index()].is_infinite());
        let reached: Vec<NodeIndex> = reached.collect();
        let name = |vertex: NodeIndex| match &self.graph[vertex] {
            Vertex::Lacking(situation) => Some((vertex, self.target.name_to_add(situation)?)),
            Vertex::Route(..) => None,
        };
        let named = starts.iter().chain(&reached).copied().filter_map(name).collect_vec();
        let components = tarjan_scc(&NodeFiltered::from_fn(&self.graph, |vertex: NodeIndex| {
            self.costs[vertex.index()].is_infinite()
        }));
        let routed = |added: &[&str]| {
            let mut costs = self.costs.clone();
            named.iter().filter(|(_, name)| added.contains(name)).for_each(|(vertex, _)| costs[vertex.index()] = 0.0);
            self.settle(&components, &mut costs);
            starts.iter().filter(|start| costs[start.index()].is_finite()).count()
        };
        let mut enough = named.iter().map(|&(_, name)| name).unique().collect_vec();
        let candidates = enough.clone();
        let most = routed(&enough);
        for name in candidates.iter().rev() {
            let fewer = enough.iter().copied().filter(|other| other != name).collect_vec();
            if routed(&fewer) == most {
                enough = fewer;
            }
        }
        let sizes = 1..enough.len();
        let sets = sizes.flat_map(|size| candidates.iter().copied().combinations(size));
        let mut smaller = sets.take(MAX_VISITS / self.costs.len().max(1));
        smaller.find(|added| routed(added) == most).unwrap_or(enough)
    }
}

/// About how many elements an operation touches.
fn cost(Situation { prim, operands, ty }: &Situation) -> f64 {
    let elements =
        |shape: Shape| shape.iter().map(|size| size.known().map_or(USUAL_SIZE, |size| size as f64)).product::<f64>();
    let touched = operands.iter().map(|operand| elements(operand.ty.shape)).fold(elements(ty.shape), f64::max);
    let products = |terms: Shape| elements(ty.shape) * elements(terms) / PRODUCTS_PER_ELEMENT;
    match prim {
        Prim::Const(_) => 0.0,
        Prim::Broadcast { .. } if operands[0].splat().is_some() => 0.0,
        Prim::Reshape(_) => NODE_COST / 4.0,
        Prim::Slice { .. } | Prim::Gather { .. } => NODE_COST + elements(ty.shape),
        Prim::Dot(dot) => NODE_COST + touched + products(operands[0].ty.shape.pick(&dot.contract[0])),
        Prim::Conv(_) => NODE_COST + touched + 2.0 * products(operands[1].ty.shape.without(&[0])),
        _ => NODE_COST + touched,
    }
}
