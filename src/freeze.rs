//! Folds what depends on weights alone into constants.
//!
//! A scale and a shift for each channel first move into the convolution or the product before them, as a batch norm's do.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::exec::Executable;
use crate::ir::{Binary, Builder, ConvRole, Expr, Graph, Node, Op, Prim, Site, Value, Values};
use crate::shape::Shape;
use crate::values;

/// A folded constant may hold this many elements even where its operands hold fewer.
const FREE_GROWTH: i64 = 1 << 10;

/// The graph with its weights as constants, and with nothing left to compute from constants alone.
pub fn freeze(graph: &Graph) -> Result<Graph> {
    folded(&with_scales_in_weights(graph)?)
}

/// For each value, whether it is the same in every run.
fn fixed_values(graph: &Graph) -> Vec<bool> {
    let mut is_fixed: Vec<bool> = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let is_pure = match &node.op {
            Op::Weight(_) => true,
            Op::Prim(prim) => prim.is_static() && !matches!(prim, Prim::Random { .. }),
            _ => false,
        };
        is_fixed.push(is_pure && node.args.iter().all(|arg| is_fixed[arg.index()]));
    }
    is_fixed
}

/// Computes the last fixed values that are no larger than what they are made from.
fn folded(graph: &Graph) -> Result<Graph> {
    let is_fixed = fixed_values(graph);
    let mut stored: Vec<i64> = Vec::with_capacity(is_fixed.len());
    let mut is_folded = vec![false; is_fixed.len()];
    for (value, node) in graph.iter() {
        let size = node.ty.shape.numel().known().unwrap_or(i64::MAX);
        let sources = node.args.iter().map(|arg| stored[arg.index()]).fold(0, i64::saturating_add);
        stored.push(if node.tensor().is_some() { size } else { sources.min(size) });
        let is_repeated = matches!(node.prim(), Some(Prim::Broadcast { .. }));
        is_folded[value.index()] =
            is_fixed[value.index()] && !is_repeated && size <= stored[value.index()].max(FREE_GROWTH);
    }
    let read = graph.iter().filter(|(value, _)| !is_folded[value.index()]).flat_map(|(_, node)| &node.args);
    let is_computed = |value: &Value| is_folded[value.index()] && graph[*value].tensor().is_none();
    let last = read.chain(graph.outputs().values()).copied().filter(is_computed).unique().collect_vec();

    let builder = Builder::new();
    let mut images: FxHashMap<Value, Expr> = FxHashMap::default();
    for (value, node) in graph.iter().filter(|(value, _)| is_fixed[value.index()]) {
        let operands: Values = node.args.iter().map(|arg| images[arg]).collect();
        let prim = node.tensor().cloned().map(Prim::Const).or_else(|| node.prim().cloned());
        images.extend(prim.map(|prim| (value, builder.apply_typed(prim, &operands, node.ty))));
    }
    let alone = builder.finish(last.iter().map(|value| (value.index().to_string(), images[value])))?;
    let tensors = if last.is_empty() { Vec::new() } else { Executable::new(alone.into()).run(&[], 0, None)? };
    let tensors: FxHashMap<_, _> = last.into_iter().zip(tensors).collect();

    let builder = Builder::continuing(graph);
    let images = builder.replay(graph, &mut |Site { node, value, .. }, _| {
        let tensor = value.and_then(|value| tensors.get(&value)).or(node.tensor());
        Ok(tensor.map(|tensor| values![builder.constant(tensor.clone())]))
    })?;
    builder.finish_like(graph, &images)
}

/// A convolution or a product with fixed weights, and a fixed shift for each channel of its result.
#[derive(Clone)]
struct Layer<'g> {
    prim: Prim,
    operands: [Expr<'g>; 2],
    /// The operand that is the weights, and its axis of channels.
    weights: (usize, usize),
    /// The result's axis of channels.
    axis: usize,
    shift: Option<Expr<'g>>,
}

fn with_scales_in_weights(graph: &Graph) -> Result<Graph> {
    let is_fixed = fixed_values(graph);
    let uses = graph.nodes().iter().flat_map(|node| &node.args).chain(graph.outputs().values()).counts();
    let builder = Builder::continuing(graph);
    let mut layers: FxHashMap<Value, Layer> = FxHashMap::default();
    let images = builder.replay(graph, &mut |Site { node, value, .. }, args| {
        let Some(value) = value.filter(|_| node.ty.dtype.is_float()) else { return Ok(None) };
        if let Some(layer) = Layer::new(node, args, &is_fixed) {
            layers.insert(value, layer);
            return Ok(None);
        }
        let Some(&Prim::Binary(op)) = node.prim() else { return Ok(None) };
        let extended = |side: usize| {
            let layer = layers.get(&node.args[side]).filter(|_| uses[&node.args[side]] == 1)?;
            let Some(Prim::Broadcast { axes, .. }) = graph[node.args[1 - side]].prim() else { return None };
            let source = graph[node.args[1 - side]].args[0];
            let is_per_channel =
                axes.iter().zip(graph[source].ty.shape.iter()).all(|(&axis, &size)| axis == layer.axis || size == 1);
            let &numbers = args[1 - side].operands().first().filter(|_| is_per_channel && is_fixed[source.index()])?;
            layer.followed_by(op, numbers.flatten().broadcast_to([node.ty.shape[layer.axis]]))
        };
        let Some(layer) = extended(0).or_else(|| extended(1).filter(|_| Prim::Binary(op).commutes())) else {
            return Ok(None);
        };
        let y = layer.result(node.ty.shape);
        layers.insert(value, layer);
        Ok(Some(values![y]))
    })?;
    builder.finish_like(graph, &images)
}

impl<'g> Layer<'g> {
    fn new(node: &Node, args: &[Expr<'g>], is_fixed: &[bool]) -> Option<Self> {
        let prim = node.prim()?;
        let has_weights = |side: usize| is_fixed[node.args[side].index()];
        let (weights, axis) = match prim {
            Prim::Conv(conv) if has_weights(1) && conv.role == ConvRole::Output => ((1, 0), 1),
            Prim::Conv(conv) if has_weights(1) && conv.role == ConvRole::Input && conv.groups == 1 => ((1, 1), 1),
            Prim::Dot(dot) if has_weights(1) => ((1, *dot.free(1, args[1].rank()).last()?), node.ty.shape.rank() - 1),
            Prim::Dot(dot) if has_weights(0) => ((0, *dot.free(0, args[0].rank()).first()?), dot.batch[0].len()),
            _ => return None,
        };
        Some(Self { prim: prim.clone(), operands: [args[0], args[1]], weights, axis, shift: None })
    }

    fn followed_by(&self, op: Binary, numbers: Expr<'g>) -> Option<Self> {
        let mut layer = self.clone();
        let (side, channels) = self.weights;
        let weights = self.operands[side];
        let with = |x: Expr<'g>, numbers| x.builder().apply(Prim::Binary(op), &[x, numbers]);
        match op {
            Binary::Add | Binary::Sub => {
                layer.shift = Some(with(self.shift.unwrap_or_else(|| numbers.full_like(0)), numbers))
            }
            Binary::Mul | Binary::Div => {
                layer.operands[side] = with(weights, numbers.broadcast_in(weights.shape(), &[channels]));
                layer.shift = self.shift.map(|shift| with(shift, numbers));
            }
            _ => return None,
        }
        Some(layer)
    }

    fn result(&self, shape: Shape) -> Expr<'g> {
        let y = self.operands[0].builder().apply(self.prim.clone(), &self.operands);
        self.shift.map_or(y, |shift| y + shift.broadcast_in(shape, &[self.axis]))
    }
}
