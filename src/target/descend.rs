//! Fits a graph to a [`Target`]: its dtypes, then its ops and ranks. What cannot fit is gathered into one error.

use std::borrow::Cow;

use itertools::Itertools;

use super::extremes::extreme;
use super::misfits::Misfits;
use super::replacement::Situation;
use super::retype::Proof;
use super::route::Routes;
use super::vocabulary::variant_name;
use super::{Target, random, retype, unroll};
use crate::error::{Result, error};
use crate::ir::{Builder, Compare, Expr, Graph, Node, Op, Prim, Type, Value};
use crate::shape::Symbol;
use crate::values;

/// No route is followed through more rules than this.
const MAX_DEPTH: usize = 32;

/// The graph with only what the target has. Its composites stay as they are.
pub fn fit_to<'a>(graph: &'a Graph, target: &Target) -> Result<Cow<'a, Graph>> {
    let mut graph = Cow::Borrowed(graph);
    if !target.restricts() {
        return Ok(graph);
    }
    if target.is_static {
        require_fixed_sizes(&graph, "the target")?;
    }
    let mut step = |pass: &mut dyn FnMut(&Graph) -> Result<Option<Graph>>| {
        pass(&graph).map(|changed| changed.into_iter().for_each(|changed| graph = Cow::Owned(changed)))
    };
    let mut misfits = Misfits::default();
    step(&mut |graph| unroll::lacks_flow(graph, target).then(|| unroll::unroll(graph, target)).transpose())?;
    step(&mut |graph| with_extremes(graph, target))?;
    step(&mut |graph| random::seeded_written_out(graph, target))?;
    step(&mut |graph| retype::in_dtypes_of(graph, target, Proof::Needed, &mut misfits))?;
    step(&mut |graph| routed(graph, target, &mut misfits))?;
    step(&mut |graph| retype::in_dtypes_of(graph, target, Proof::Given, &mut misfits))?;
    note_leftovers(&graph, target, &mut misfits);
    misfits.into_result(&graph).map(|()| graph)
}

/// The graph that a pass made, if it made one.
pub fn changed(graph: Cow<Graph>) -> Option<Graph> {
    if let Cow::Owned(graph) = graph { Some(graph) } else { None }
}

/// Fails if a size of an input is dynamic. `who` cannot take those.
pub fn require_fixed_sizes(graph: &Graph, who: &str) -> Result<()> {
    let symbols = graph.signature().into_iter().flat_map(|(_, ty)| ty.shape.dims()).flat_map(|dim| dim.symbols());
    let names = symbols.filter(|symbol| matches!(symbol, Symbol::Size(_))).map(|symbol| symbol.name().to_owned());
    let names = names.unique().collect_vec();
    if names.is_empty() {
        return Ok(());
    }
    let listed = names.iter().map(|name| format!("{name:?}")).join(", ");
    Err(error!("{who} needs fixed sizes, but these are dynamic: {listed}").needing(names))
}

/// The graph with a `max` or a `min` for each `select` that is one, where the target has that and lacks the choice.
fn with_extremes(graph: &Graph, target: &Target) -> Result<Option<Graph>> {
    let has = |graph: &Graph, prim: &Prim, args: &[Value], ty| {
        target.has(&Situation::new(graph, prim, args.iter().copied(), ty))
    };
    let better = |graph: &Graph, node: &Node| {
        let prim = Prim::Binary(extreme(graph, node)?.op);
        let data = &node.args[1..];
        let tests =
            [Compare::Le, Compare::Ne].into_iter().all(|test| has(graph, &Prim::Compare(test), &[data[0]; 2], node.ty));
        (has(graph, &prim, data, node.ty) && !(tests && has(graph, &Prim::Select, &node.args, node.ty))).then_some(prim)
    };
    if !graph.with_regions().any(|graph| graph.nodes().iter().any(|node| better(graph, node).is_some())) {
        return Ok(None);
    }
    let builder = Builder::continuing(graph);
    let images = builder.replay(graph, &mut |site, args| {
        Ok(better(site.graph, site.node).map(|prim| values![builder.apply(prim, &args[1..])]))
    })?;
    builder.finish_like(graph, &images).map(Some)
}

/// The graph with each primitive that the target lacks replaced along its cheapest route.
fn routed(graph: &Graph, target: &Target, misfits: &mut Misfits) -> Result<Option<Graph>> {
    let is_lacking = |graph: &Graph, node: &Node| {
        node.prim().is_some_and(|prim| !target.has(&Situation::new(graph, prim, node.args.iter().copied(), node.ty)))
    };
    if !graph.with_regions().any(|graph| graph.nodes().iter().any(|node| is_lacking(graph, node))) {
        return Ok(None);
    }
    let builder = Builder::continuing(graph);
    builder.mark_fitted();
    let mut router = Router { builder: &builder, target, routes: Routes::new(target), misfits, stuck: Vec::new() };
    let images = builder.replay(graph, &mut |site, args| {
        site.node.prim().map(|prim| Ok(values![router.apply(prim, args, site.node.ty, 0)?])).transpose()
    })?;
    if !router.stuck.is_empty() {
        let stuck = router.stuck.into_iter().unique().collect_vec();
        router.routes.additions(&stuck).into_iter().for_each(|name| router.misfits.add_op(name));
    }
    builder.finish_like(graph, &images).map(Some)
}

struct Router<'a, 'g> {
    builder: &'g Builder,
    target: &'a Target,
    routes: Routes<'a>,
    misfits: &'a mut Misfits,
    stuck: Vec<Situation>,
}

impl<'g> Router<'_, 'g> {
    /// This recurses along a route, and never along the graph.
    fn apply(&mut self, prim: &Prim, args: &[Expr<'g>], ty: Type, depth: usize) -> Result<Expr<'g>> {
        let builder = self.builder;
        let unchanged = || builder.apply_typed(prim.clone(), args, ty);
        let situation = Situation::of(builder, prim, args, ty);
        if self.target.has(&situation) {
            return Ok(unchanged());
        }
        let is_constant =
            |x: &Expr| x.splat().is_some() || matches!(builder.graph()[x.value()].prim(), Some(Prim::Const(_)));
        if let Some(folded) = args.iter().all(is_constant).then(unchanged).filter(is_constant) {
            return Ok(folded);
        }
        if let Some(route) = self.routes.cheapest(&situation).filter(|_| depth < MAX_DEPTH) {
            return route.inline(builder, args, |prim, args, ty| self.apply(prim, args, ty, depth + 1));
        }
        let name = variant_name(prim);
        let what = match self.target.has_rank(situation.rank()) {
            true => name.into(),
            false => format!("{name} with {} axes", situation.rank()),
        };
        self.misfits.add(what, builder.origin());
        self.stuck.push(situation);
        Ok(unchanged())
    }
}

/// What no rule takes: branches, loops, sizes that depend on data, and values that had to keep their axes.
fn note_leftovers(graph: &Graph, target: &Target, misfits: &mut Misfits) {
    for region in graph.with_regions() {
        let edges: Vec<_> = if std::ptr::eq(region, graph) { edges(graph) } else { Vec::new() };
        let is_edge = |value| edges.contains(&value);
        for (value, node) in region.iter() {
            let rank = node.ty.shape.rank();
            match &node.op {
                Op::If(_) | Op::Loop(_) if !target.has_flow(node.op_name()) => {
                    misfits.add(unroll::obstacle(node), node.origin);
                    let name = if let Op::If(_) = node.op { ["if", "If"] } else { ["loop", "Loop"] };
                    misfits.add_op(name[usize::from(target.speaks_onnx())]);
                    misfits.needs_sizes(unroll::sizes_to_fix(graph, node));
                }
                _ if target.is_static && !(node.ty.shape.is_static() && node.prim().is_none_or(Prim::is_static)) => {
                    misfits.add("a size that depends on data".into(), node.origin);
                }
                Op::Prim(Prim::Reshape(_)) | Op::Call(_) | Op::If(_) | Op::Loop(_) | Op::Result(_)
                    if !target.has_rank(rank) && !is_edge(value) && misfits.is_empty() =>
                {
                    misfits.add(format!("{} with {rank} axes", node.op_name()), node.origin);
                }
                _ => {}
            }
        }
    }
}

/// The outputs, and what they are casts of.
fn edges(graph: &Graph) -> Vec<Value> {
    let uncast = |&output: &Value| matches!(graph[output].prim(), Some(Prim::Cast(_))).then(|| graph[output].args[0]);
    graph.outputs().values().copied().chain(graph.outputs().values().filter_map(uncast)).collect()
}
