//! StableHLO, as XLA runs it. Its shapes are fixed, it has no random numbers of ours, and it cannot fail a run.

use std::borrow::Cow;

use itertools::{Itertools, izip};

use super::fit::fit;
use super::indices;
use super::rule::{Rule, rules};
use super::rules::{dtypes, empty, integers, nan, random, scans, sums};
use super::sizes::SizeArithmetic;
use crate::decomp::math::elementary::floor_mod;
use crate::error::{Result, error};
use crate::ir::{Binary, Builder, Expr, Graph, Node, Prim, Type, select, stack};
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
    // The precision of floats. XLA's own reductions add in a tree.
    dtypes::cast_through_f32,
    sums::long_dot,
    sums::long_scatter,
    dtypes::accumulate_in_f32,
    // XLA drops a NaN in a long reduction, and in a maximum that feeds one.
    nan::argmax_by_comparing,
    nan::extreme_over_axes,
    nan::extreme_of_pair,
];

/// A graph in primitives that each are one StableHLO op, with the same values on XLA.
pub struct Fitted {
    pub graph: Graph,
    /// The name of the input that was added for the seed of the run, a 0-D u64.
    pub seed: Option<String>,
}

/// Fits a graph, or says which sizes must be fixed first.
pub fn fit_to_xla(graph: &Graph) -> Result<Fitted> {
    require_fixed_shapes(graph)?;
    let seed = seed_name(graph);
    let checked = indices::poison_refused_runs(graph)?;
    let graph = fit(&*reading_inputs(&checked, seed.as_deref())?, RULES)?;
    Ok(Fitted { graph, seed })
}

fn require_fixed_shapes(graph: &Graph) -> Result<()> {
    let symbols = graph.signature().into_iter().flat_map(|(_, ty)| ty.shape.dims()).flat_map(|dim| dim.symbols());
    let names = symbols.filter(|symbol| matches!(symbol, Symbol::Size(_))).map(|symbol| symbol.name().to_owned());
    let names = names.unique().collect_vec();
    if !names.is_empty() {
        let listed = names.iter().map(|name| format!("{name:?}")).join(", ");
        return Err(error!("StableHLO needs fixed sizes, but these are dynamic: {listed}").needing(names));
    }
    let is_moving_conv = |prim: &Prim| matches!(prim, Prim::Conv(_)) && !prim.is_static();
    match graph.nodes().iter().rfind(|node| !node.ty.shape.is_static() || node.prim().is_some_and(is_moving_conv)) {
        None => Ok(()),
        Some(Node { ty, origin, .. }) => {
            let error = error!("StableHLO needs fixed sizes, but those of {ty} are read from an input's elements");
            Err(graph.blame(*origin, error.help("make that input a constant, or write ONNX")))
        }
    }
}

/// A name that no input has, if the graph draws random numbers.
fn seed_name(graph: &Graph) -> Option<String> {
    graph.nodes().iter().find(|node| matches!(node.prim(), Some(Prim::Random { .. })))?;
    let mut names = std::iter::successors(Some("seed".to_owned()), |name| Some(format!("{name}_")));
    names.find(|name| !graph.inputs().contains_key(name))
}

/// The graph with each draw and each symbol computed from an input.
fn reading_inputs<'a>(graph: &'a Graph, seed: Option<&str>) -> Result<Cow<'a, Graph>> {
    if seed.is_none() && graph.size_elements().is_empty() {
        return Ok(Cow::Borrowed(graph));
    }
    let rewritten = graph.rewrite(|node, args| {
        let Some(prim) = node.prim() else { return Ok(None) };
        let builder = args.builder();
        let result = match (prim, seed) {
            (Prim::Random { .. }, Some(name)) => {
                let seed = input(builder, name);
                let seed = seed.unwrap_or_else(|| builder.input(name, Type::new(DType::U64, Shape::scalar())));
                random::draw(builder, prim, || seed)
            }
            (&Prim::Dim { values, shape }, _) => Some(
                stack(&values.iter().map(|&size| FromElements(builder).size(size)).collect_vec(), 0).reshape(shape),
            ),
            _ if prim.is_static() => None,
            (Prim::Slice { starts, sizes, steps }, _) => Some(moving_slice(args.get(0), *starts, *sizes, steps)),
            (&Prim::Pad { low, .. }, _) => Some(moving_pad(args.get(0), args.get(1), low, node.ty.shape)),
            _ => None,
        };
        Ok(result.map(|result| values![result]))
    });
    rewritten.map(Cow::Owned)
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

/// Sizes as 0-D tensors, computed from the elements of the inputs.
struct FromElements<'g>(&'g Builder);

impl<'g> SizeArithmetic for FromElements<'g> {
    type Tensor = Expr<'g>;

    fn number(&self, value: i64) -> Expr<'g> {
        self.0.scalar(DType::I64, value)
    }

    fn symbol(&self, symbol: &Symbol) -> Expr<'g> {
        match (symbol, input(self.0, symbol.name())) {
            (&Symbol::Element(_, index), Some(input)) => input.flatten().at(0, index).cast(DType::I64),
            _ => unreachable!("only elements of inputs are left, and inputs come first"),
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
