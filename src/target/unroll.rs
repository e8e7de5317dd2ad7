//! For a target with no `loop` or no `if`: a loop of a known count is unrolled, and a branch becomes a `select`.
//!
//! A `select` computes what is not taken too, so it serves only where that cannot fail or run on for ever.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Target;
use super::ranges::AllRanges;
use crate::error::{Result, ensure};
use crate::ir::{Builder, Expr, Graph, Loop, Node, Op, Prim, Site, Type, Values, select, stack};
use crate::shape::Dim;
use crate::values;

/// The most nodes that one loop is unrolled into.
const MAX_UNROLLED_NODES: i64 = 1 << 22;

/// Whether a graph has a branch or a loop that the target lacks.
pub fn lacks_flow(graph: &Graph, target: &Target) -> bool {
    let is_lacking = |node: &Node| matches!(node.op, Op::If(_) | Op::Loop(_)) && !target.has_flow(node.op_name());
    target.ops.is_some() && graph.all_nodes().any(is_lacking)
}

/// The graph without those of them that can be taken out.
pub fn unroll(graph: &Graph, target: &Target) -> Result<Graph> {
    let stream = |node: &Node| if let Some(&Prim::Random { stream, .. }) = node.prim() { Some(stream) } else { None };
    let builder = Builder::continuing(graph);
    let mut unroller = Unroller {
        builder: &builder,
        target,
        ranges: AllRanges::new(graph),
        last_stream: graph.all_nodes().filter_map(stream).max().unwrap_or(0),
        streams: FxHashMap::default(),
    };
    let images = builder.replay(graph, &mut |site, args| unroller.node(site, args, 0))?;
    builder.finish_like(graph, &images)
}

/// Why a branch or a loop is still there.
pub fn obstacle(node: &Node) -> String {
    match &node.op {
        Op::Loop(repeat) => match repeat.steps {
            Some(steps) if steps.known().is_none() => format!("a loop of {steps} steps"),
            _ => "a loop that ends on a condition".into(),
        },
        _ => "an if whose branches may fail or differ in size".into(),
    }
}

/// The sizes of the inputs that would let a loop be unrolled.
pub fn sizes_to_fix(graph: &Graph, node: &Node) -> Vec<String> {
    let Op::Loop(repeat) = &node.op else { return Vec::new() };
    let of_inputs =
        graph.signature().into_iter().flat_map(|(_, ty)| ty.shape.dims()).flat_map(|size| size.symbols()).collect_vec();
    let symbols =
        repeat.steps.map(Dim::symbols).filter(|symbols| symbols.iter().all(|symbol| of_inputs.contains(symbol)));
    symbols.into_iter().flatten().map(|symbol| symbol.name().to_owned()).collect()
}

struct Unroller<'a, 'g> {
    builder: &'g Builder,
    target: &'a Target,
    ranges: AllRanges<'a>,
    last_stream: u32,
    /// The stream that stands for a draw with the run's seed, by its own stream and its step's salt.
    streams: FxHashMap<(u32, u64), u32>,
}

impl<'g> Unroller<'_, 'g> {
    /// `salt` is the [`Loop::salt`] of the step that the node is in.
    fn node(&mut self, site: Site, args: &[Expr<'g>], salt: u64) -> Result<Option<Values<'g>>> {
        match &site.node.op {
            &Op::Prim(Prim::Random { dtype, shape, stream, seed }) if salt != 0 => {
                // A gradient's loop meets the same salts, and so the same streams.
                let fresh = self.last_stream.wrapping_add(1 + self.streams.len() as u32);
                let stream = if seed.is_some() { stream } else { *self.streams.entry((stream, salt)).or_insert(fresh) };
                let seed = seed.map(|seed| seed.wrapping_add(salt));
                Ok(Some(values![self.builder.apply(Prim::Random { dtype, shape, stream, seed }, &[])]))
            }
            Op::Loop(repeat) if !self.target.has_flow("loop") => {
                let can_overrun = || {
                    repeat.sizes.is_empty()
                        && repeat.body.varying().is_empty()
                        && site.types.len() == repeat.carried
                        && self.is_harmless(&repeat.body)
                };
                match repeat.steps.and_then(|steps| site.size(steps).known()) {
                    Some(steps) if !repeat.conditional || can_overrun() => {
                        self.unrolled(site, repeat, steps, args, salt).map(Some)
                    }
                    _ => Ok(None),
                }
            }
            Op::If(choice) if !self.target.has_flow("if") => {
                let known = args[0].splat().map(|condition| condition.to_f64() != 0.0);
                let is_safe = choice.sizes.is_empty() && choice.branches.iter().all(|branch| self.is_harmless(branch));
                let mut branch =
                    |taken: bool| self.region(site, &choice.branches[usize::from(!taken)], &args[1..], salt);
                match known {
                    Some(taken) => branch(taken).map(Some),
                    None if is_safe => Ok(Some(chosen(args[0], &branch(true)?, &branch(false)?))),
                    None => Ok(None),
                }
            }
            _ => Ok(None),
        }
    }

    fn region(&mut self, site: Site, region: &Graph, inputs: &[Expr<'g>], salt: u64) -> Result<Values<'g>> {
        site.inline(self.builder, region, inputs, &mut |site, args| self.node(site, args, salt))
    }

    /// Whether a region always ends, and never fails a run.
    fn is_harmless(&self, region: &Graph) -> bool {
        region.with_regions().all(|graph| {
            let is_harmless = |node: &Node| match &node.op {
                Op::Size(_) | Op::Call(_) if !node.op.sizes().is_empty() => false,
                Op::Loop(repeat) => repeat.steps.is_some_and(|steps| steps.known().is_some()),
                _ => self.ranges.of(graph).unproved(graph, node).is_none(),
            };
            graph.guards().next().is_none() && graph.nodes().iter().all(is_harmless)
        })
    }

    /// Once a condition is false, the steps that remain change nothing.
    fn unrolled(&mut self, site: Site, repeat: &Loop, steps: i64, args: &[Expr<'g>], salt: u64) -> Result<Values<'g>> {
        let nodes = steps.saturating_mul(repeat.body.all_nodes().count() as i64);
        ensure!(nodes <= MAX_UNROLLED_NODES, "the target has no loop, and {steps} steps are too many to unroll");
        let builder = self.builder;
        let mut carried: Values = args[..repeat.carried].into();
        let (sliced, captured) = args[repeat.carried..].split_at(repeat.sliced);
        let mut stacks = vec![Vec::new(); site.types.len() - repeat.carried];
        for step in 0..steps {
            let index = if repeat.reverse { steps - 1 - step } else { step };
            let slices = sliced.iter().map(|x| x.at(0, index)).collect_vec();
            let inputs = [&[builder.size(index)], &carried[..], &slices, captured].concat();
            let outputs = self.region(site, &repeat.body, &inputs, Loop::salt(salt, index as u64))?;
            let (next, rows) = outputs.split_at(repeat.carried);
            carried = if repeat.conditional { chosen(carried[0], next, &carried) } else { next.into() };
            stacks.iter_mut().zip(rows).for_each(|(stack, &row)| stack.push(row));
        }
        for (mut rows, ty) in stacks.into_iter().zip(&site.types[repeat.carried..]) {
            if repeat.reverse {
                rows.reverse();
            }
            let is_decided_by_steps = |size: Dim| size.symbol().is_some_and(|symbol| repeat.sizes.contains(&symbol));
            let none =
                Type::new(ty.dtype, ty.shape.map(|size| if is_decided_by_steps(size) { Dim::ZERO } else { size }));
            carried.push(if rows.is_empty() { builder.full(none, 0) } else { stack(&rows, 0) });
        }
        Ok(carried)
    }
}

fn chosen<'g>(condition: Expr<'g>, then: &[Expr<'g>], otherwise: &[Expr<'g>]) -> Values<'g> {
    let pick = |(&then, &otherwise): (&Expr<'g>, &Expr<'g>)| match condition.splat() {
        Some(known) if known.to_f64() == 0.0 => otherwise,
        Some(_) => then,
        None => select(condition, then, otherwise),
    };
    then.iter().zip(otherwise).map(pick).collect()
}
