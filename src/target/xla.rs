//! StableHLO, as XLA runs it. Its shapes are fixed, it has no random numbers of ours, and it cannot fail a run.

use std::borrow::Cow;

use itertools::{Itertools, izip};

use super::descend::require_fixed_sizes;
use super::fit::fit;
use super::poison::poison_refused_runs;
use super::random;
use super::rule::{Rule, rules};
use super::rules::{bytes, dtypes, empty, indexing, integers, nan, scans, sums};
use super::sizes::SizeArithmetic;
use super::{Target, changed, fit_to};
use crate::decomp::math::elementary::floor_mod;
use crate::error::{Result, error};
use crate::ir::{Binary, Builder, Expr, Graph, Loop, Node, Op, Prim, Repeat, Site, Type, Values, select, stack};
use crate::shape::{Dim, Shape, Symbol};
use crate::tensor::DType;
use crate::values;

pub(super) const RULES: &[Rule] = &rules![
    empty::result,
    empty::convolution,
    empty::scatter,
    // What StableHLO lacks, or leaves undefined.
    scans::sum,
    scans::product,
    scans::maximum,
    scans::log_sum_exp,
    scans::linear,
    integers::remainder,
    integers::quotient,
    integers::power,
    integers::unsigned_abs,
    integers::unsigned_sign,
    sums::mean_as_sum,
    bytes::alike,
    indexing::scatter_in_any_order,
    // The precision of floats. XLA's own reductions add in a tree.
    dtypes::cast_through_f32,
    sums::filter_of_one_tap,
    sums::long_convolution,
    sums::long_dot,
    sums::long_scatter,
    dtypes::accumulate_in_f32,
    // XLA drops a NaN in a long reduction, and in a maximum that feeds one.
    nan::argmax_by_comparing,
    nan::extreme_over_axes,
    nan::extreme_of_pair,
];

const NOT_IN_STABLEHLO: &[&str] = &["dim", "random", "mean", "argmax", "scan"];

/// A graph in primitives that each are one StableHLO op, with the same values on XLA.
pub struct Fitted {
    pub graph: Graph,
    /// The name of the input that was added for the seed of the run, a 0-D u64.
    pub seed: Option<String>,
}

/// Fits a graph, or says which sizes must be fixed first.
pub fn fit_to_xla(graph: &Graph, target: &Target) -> Result<Fitted> {
    require_fixed_shapes(graph)?;
    let seed = seed_name(graph);
    let checked = poison_refused_runs(graph)?;
    let seed_type = Type::new(DType::U64, Shape::scalar());
    let drawn = random::written_out(&checked, |builder| builder.input(seed.clone().unwrap_or_default(), seed_type))?;
    let graph = fit(&*without_symbols(&drawn)?, RULES)?;
    // The rules may build what the target lacks. If it has no route for that, the module needs those ops.
    let refitted = fit_to(&graph, &target.in_own_ops(NOT_IN_STABLEHLO)).ok().and_then(changed);
    Ok(Fitted { graph: refitted.unwrap_or(graph), seed })
}

fn require_fixed_shapes(graph: &Graph) -> Result<()> {
    require_fixed_sizes(graph, "StableHLO")?;
    let is_moving_conv = |prim: &Prim| matches!(prim, Prim::Conv(_)) && !prim.is_static();
    let is_dynamic = |node: &&Node| !node.ty.shape.is_static() || node.prim().is_some_and(is_moving_conv);
    let Some(Node { ty, origin, .. }) = graph.all_nodes().filter(is_dynamic).last() else { return Ok(()) };
    let is_computed = |size: &Dim| size.symbols().iter().any(|symbol| !matches!(symbol, Symbol::Element(..)));
    let error = match ty.shape.iter().any(is_computed) {
        true => error!("StableHLO needs fixed sizes, but those of {ty} depend on data").help("write ONNX"),
        false => error!("StableHLO needs fixed sizes, but those of {ty} are read from an input's elements")
            .help("make that input a constant, or write ONNX"),
    };
    Err(graph.blame(*origin, error))
}

/// A name that no input has, if the graph draws random numbers.
fn seed_name(graph: &Graph) -> Option<String> {
    graph.all_nodes().find(|node| matches!(node.prim(), Some(Prim::Random { .. })))?;
    let mut names = std::iter::successors(Some("seed".to_owned()), |name| Some(format!("{name}_")));
    names.find(|name| !graph.inputs().contains_key(name))
}

/// The graph with each symbol computed from an input's element, or from the operand of its `size` node.
fn without_symbols(graph: &Graph) -> Result<Cow<'_, Graph>> {
    if graph.size_elements().is_empty() && graph.all_nodes().all(|node| node.op.sizes().is_empty()) {
        return Ok(Cow::Borrowed(graph));
    }
    let builder = Builder::continuing(graph);
    let images = builder.replay(graph, &mut |site, args| node_without_symbols(&builder, site, args))?;
    builder.finish_like(graph, &images).map(Cow::Owned)
}

fn node_without_symbols<'g>(builder: &'g Builder, site: Site, args: &[Expr<'g>]) -> Result<Option<Values<'g>>> {
    let result = match site.node.op {
        Op::Loop(ref repeat) if repeat.steps.is_some_and(|steps| steps.known().is_none()) => {
            return counting_loop(builder, site, repeat, args).map(Some);
        }
        Op::Prim(Prim::Dim { values, shape }) => {
            stack(&values.iter().map(|&size| FromElements(builder).size(size)).collect_vec(), 0).reshape(shape)
        }
        Op::Prim(ref prim) if prim.is_static() => return Ok(None),
        Op::Prim(Prim::Slice { starts, sizes, ref steps }) => moving_slice(args[0], starts, sizes, steps),
        Op::Prim(Prim::Pad { low, .. }) => moving_pad(args[0], args[1], low, site.node.ty.shape),
        _ => return Ok(None),
    };
    Ok(Some(values![result]))
}

/// A loop whose number of steps is data, as one that ends on a condition. Its shapes are fixed, so it slices and stacks nothing.
fn counting_loop<'g>(builder: &'g Builder, site: Site, old: &Loop, args: &[Expr<'g>]) -> Result<Values<'g>> {
    let steps = FromElements(builder).size(site.size(old.steps.expect("it has a number of steps")));
    let (firsts, captured) = args.split_at(old.carried);
    let goes_on = |taken: Expr<'g>, carried: &[Expr<'g>]| {
        if old.conditional { taken.lt(steps) & carried[0] } else { taken.lt(steps) }
    };
    let carried = [&[goes_on(builder.size(0), firsts)], firsts].concat();
    let results = builder.repeat(Repeat { conditional: true, carried: &carried, ..Repeat::default() }, |step| {
        let index = if old.reverse { steps - 1 - step.index } else { step.index };
        let inputs = [&[index], &step.carried[1..], captured].concat();
        let mut next =
            site.inline(builder, &old.body, &inputs, &mut |site, args| node_without_symbols(builder, site, args))?;
        next.insert(0, goes_on(step.index + 1, &next));
        Ok(next)
    })?;
    Ok(results[1..].into())
}

fn input<'g>(builder: &'g Builder, name: &str) -> Option<Expr<'g>> {
    builder.graph().inputs().get(name).map(|&input| Expr::new(builder, input))
}

/// An offset that is read from an input becomes an index.
fn moving_slice<'g>(x: Expr<'g>, starts: Shape, sizes: Shape, steps: &[usize]) -> Expr<'g> {
    let builder = x.builder();
    izip!(0.., &*starts, &*sizes, steps).fold(x, |x, (axis, &start, &size, &step)| match start {
        Dim::Known(_) => x.strided(axis, start, size, step),
        Dim::Symbolic(_) => x.gather(builder.iota(size) * step as i64 + FromElements(builder).size(start), axis, 0),
    })
}

/// Each position outside the operand reads one element of padding that is added at its end.
fn moving_pad<'g>(x: Expr<'g>, value: Expr<'g>, low: Shape, result: Shape) -> Expr<'g> {
    let builder = x.builder();
    izip!(0.., &*low, &*result).fold(x, |x, (axis, &low, &size)| {
        let source = builder.iota(size) - FromElements(builder).size(low);
        let indices = select(source.lt(0), x.dim(axis), source.minimum(x.dim(axis)));
        x.pad_axis(axis, 0, 1, value).gather(indices, axis, 0)
    })
}

/// Sizes as 0-D tensors, computed from the elements of the inputs and of computed integers.
struct FromElements<'g>(&'g Builder);

impl<'g> SizeArithmetic for FromElements<'g> {
    type Tensor = Expr<'g>;

    fn number(&self, value: i64) -> Expr<'g> {
        self.0.scalar(DType::I64, value)
    }

    fn symbol(&self, symbol: &Symbol) -> Expr<'g> {
        match (symbol, input(self.0, symbol.name())) {
            (&Symbol::Element(_, index), Some(input)) => input.flatten().at(0, index).cast(DType::I64),
            _ => self.0.number_of(symbol).expect("inputs come first, and any other symbol is that of a `size` node"),
        }
    }

    fn binary(&self, op: Binary, a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
        a.binary(Prim::Binary(op), b.into())
    }

    fn floor_mod(&self, a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
        floor_mod(a, b)
    }

    fn replace(&self, a: Expr<'g>, value: i64, instead: Expr<'g>) -> Expr<'g> {
        select(a.eq(value), instead, a)
    }
}
