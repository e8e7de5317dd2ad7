//! What can be proved of the values of indices, so that those within their axis need no check.

use std::marker::PhantomData;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::ir::{Binary, Graph, Node, Op, Prim, Reduce, Scan, Unary, Value};
use crate::shape::{Dim, Symbol};
use crate::tensor::DType;

/// Bounds on every element of an integer tensor.
#[derive(Clone, Copy, Default)]
pub struct Interval {
    pub low: Option<Dim>,
    pub high: Option<Dim>,
}

/// The range of each value that indices are computed from.
pub struct Ranges(Vec<Interval>);

/// The indices of a gather or a scatter, and the size of the axis that they address.
pub fn indexing(graph: &Graph, node: &Node) -> Option<(Value, Dim)> {
    let (&Prim::Gather { axis, .. } | &Prim::Scatter { axis, .. }) = node.prim()? else { return None };
    Some((node.args[1], graph[node.args[0]].ty.shape[axis]))
}

/// The ranges of a graph and of each of its regions, which are told apart by where they are.
pub struct AllRanges<'a>(FxHashMap<*const Graph, Ranges>, PhantomData<&'a Graph>);

impl<'a> AllRanges<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self::with(graph, false)
    }

    /// Also for the values that are no indices.
    pub fn of_every_value(graph: &'a Graph) -> Self {
        Self::with(graph, true)
    }

    fn with(graph: &'a Graph, every_value: bool) -> Self {
        let regions = graph.all_nodes().flat_map(|node| {
            let steps = if let Op::Loop(repeat) = &node.op { Some(repeat.steps) } else { None };
            let index = steps.map(|steps| Interval {
                low: Some(Dim::ZERO),
                high: steps.filter(|&steps| follows_from_shapes(steps)).map(|steps| steps - 1),
            });
            node.op
                .regions()
                .iter()
                .map(move |region| (std::ptr::from_ref(region), Ranges::new(region, index, every_value)))
        });
        Self(regions.chain([(std::ptr::from_ref(graph), Ranges::new(graph, None, every_value))]).collect(), PhantomData)
    }

    /// Whether an empty result has indices to check. A constant in its place would take the check with it.
    pub fn checks_indices_alone(&self, graph: &Graph) -> bool {
        graph.with_regions().any(|graph| {
            let mut empty = graph.nodes().iter().filter(|node| node.ty.shape.contains(&Dim::ZERO));
            empty.any(|node| self.of(graph).unproved(graph, node).is_some())
        })
    }

    pub fn of(&self, graph: &Graph) -> &Ranges {
        &self.0[&std::ptr::from_ref(graph)]
    }
}

impl Ranges {
    /// `index` is the range of the first node, if the graph is a loop's body.
    fn new(graph: &Graph, mut index: Option<Interval>, every_value: bool) -> Self {
        let mut wanted = vec![every_value; graph.nodes().len()];
        for (value, node) in graph.iter().rev() {
            if wanted[value.index()] && node.ty.dtype == DType::I64 {
                node.args.iter().for_each(|arg| wanted[arg.index()] = true);
            }
            if let Some((indices, _)) = indexing(graph, node) {
                wanted[indices.index()] = true;
            }
        }
        let mut ranges = Self(Vec::with_capacity(wanted.len()));
        for (node, wanted) in graph.nodes().iter().zip(wanted) {
            let range = index.take().or_else(|| wanted.then(|| ranges.derive(graph, node))?).unwrap_or_default();
            // Where one bound overflows, values may wrap past the other.
            let overflowed = range.low.into_iter().chain(range.high).any(Dim::overflowed);
            ranges.0.push(if overflowed { Interval::default() } else { range });
        }
        ranges
    }

    pub fn of(&self, value: Value) -> Interval {
        self.0[value.index()]
    }

    /// The [`indexing`] of a node that may have an index out of range.
    pub fn unproved(&self, graph: &Graph, node: &Node) -> Option<(Value, Dim)> {
        let may_fail =
            |&(indices, size): &(Value, Dim)| graph[indices].ty.shape.numel() != 0 && !self.of(indices).is_within(size);
        indexing(graph, node).filter(may_fail)
    }

    fn derive(&self, graph: &Graph, node: &Node) -> Option<Interval> {
        let dtype = node.ty.dtype;
        if dtype != DType::I64 {
            return (!dtype.is_float()).then(|| Interval::between(dtype.lowest().into(), dtype.highest().into()));
        }
        let operand = |position: usize| self.of(node.args[position]);
        let union = |from: usize| node.args[from..].iter().map(|&arg| self.of(arg)).reduce(Interval::union);
        match *node.prim()? {
            Prim::Const(ref tensor) => {
                let (low, high) = tensor.scalars().map(i128::from).minmax().into_option()?;
                Some(Interval::between(low, high))
            }
            // An input's element may be anything, and arithmetic on it may wrap.
            Prim::Dim { values, .. } if values.iter().all(|&size| follows_from_shapes(size)) => {
                values.iter().map(|&size| Interval::new(size, size)).reduce(Interval::union)
            }
            Prim::Iota(length) => Some(Interval::new(Dim::ZERO, length - 1)),
            Prim::ArgMax { axis } | Prim::ArgSort { axis } => {
                Some(Interval::new(Dim::ZERO, graph[node.args[0]].ty.shape[axis] - 1))
            }
            // A u64 has no upper bound here, and may become negative.
            Prim::Cast(_) => operand(0).bounds().map(|_| operand(0)),
            Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } | Prim::Slice { .. } => Some(operand(0)),
            Prim::Reverse(_) | Prim::Gather { .. } => Some(operand(0)),
            Prim::Pad { .. } | Prim::Concat { .. } => union(0),
            Prim::Select => union(1),
            Prim::Reduce { op: Reduce::Max | Reduce::Min, ref axes } => {
                Dim::ONE.surely_at_most(graph[node.args[0]].ty.shape.pick(axes).numel()).then(|| operand(0))
            }
            Prim::Unary(Unary::Sign) => Some(Interval::between(-1, 1)),
            Prim::Reduce { op: Reduce::Sum, ref axes } => {
                operand(0).times_up_to(graph[node.args[0]].ty.shape.pick(axes).numel())
            }
            Prim::Scan { op: Scan::Sum, axis } => operand(0).times_up_to(node.ty.shape[axis]),
            Prim::Unary(Unary::Neg) => operand(0).bounds().map(|(low, high)| Interval::new(-high, -low)),
            Prim::Unary(Unary::Abs) => {
                operand(0).bounds().map(|(low, high)| Interval::new(Dim::ZERO, high.maximum(-low)))
            }
            Prim::Binary(op) => binary(op, operand(0), operand(1)),
            _ => None,
        }
    }
}

fn follows_from_shapes(size: Dim) -> bool {
    size.symbols().iter().all(|symbol| matches!(symbol, Symbol::Size(_)))
}

fn binary(op: Binary, a: Interval, b: Interval) -> Option<Interval> {
    let either = |a: Option<Dim>, b: Option<Dim>, pick: fn(Dim, Dim) -> Dim| a.into_iter().chain(b).reduce(pick);
    match op {
        Binary::Max => return Some(Interval { low: either(a.low, b.low, Dim::maximum), ..a.union(b) }),
        Binary::Min => return Some(Interval { high: either(a.high, b.high, Dim::minimum), ..a.union(b) }),
        _ => {}
    }
    // Arithmetic on what is unbounded may wrap.
    let (a_low, a_high) = a.bounds()?;
    let (b_low, b_high) = b.bounds()?;
    let neither_negative = || Dim::ZERO.surely_at_most(a_low) && Dim::ZERO.surely_at_most(b_low);
    Some(match op {
        Binary::Add => Interval::new(a_low + b_low, a_high + b_high),
        Binary::Sub => Interval::new(a_low - b_high, a_high - b_low),
        Binary::Mul if neither_negative() => Interval::new(a_low * b_low, a_high * b_high),
        Binary::Mul => {
            let [a, b] = [a_high.maximum(-a_low), b_high.maximum(-b_low)];
            Interval::new(-(a * b), a * b)
        }
        Binary::Div if neither_negative() => Interval::new(Dim::ZERO, a_high / b_low.maximum(1)),
        Binary::Rem if neither_negative() && Dim::ONE.surely_at_most(b_low) => Interval::new(Dim::ZERO, b_high - 1),
        Binary::Rem if neither_negative() => Interval::new(Dim::ZERO, a_high),
        Binary::Div | Binary::Rem => Interval::new(a_low.minimum(-a_high), a_high.maximum(-a_low)),
        _ => return None,
    })
}

impl Interval {
    fn new(low: Dim, high: Dim) -> Self {
        Self { low: Some(low), high: Some(high) }
    }

    fn between(low: i128, high: i128) -> Self {
        let bound = |value| i64::try_from(value).ok().map(Dim::Known);
        Self { low: bound(low), high: bound(high) }
    }

    /// Both bounds, if it has both.
    pub fn bounds(self) -> Option<(Dim, Dim)> {
        self.low.zip(self.high)
    }

    fn union(self, other: Self) -> Self {
        Self {
            low: self.low.zip(other.low).map(|(a, b)| a.minimum(b)),
            high: self.high.zip(other.high).map(|(a, b)| a.maximum(b)),
        }
    }

    /// That of a sum of at most this many such elements.
    fn times_up_to(self, count: Dim) -> Option<Self> {
        self.bounds().map(|(low, high)| Self::new(low.minimum(0) * count, high.maximum(0) * count))
    }

    /// Whether every element is this size.
    pub fn is_exactly(self, size: Dim) -> bool {
        self.bounds() == Some((size, size))
    }

    /// Whether every element is at least this.
    pub fn is_at_least(self, least: Dim) -> bool {
        self.low.is_some_and(|low| least.surely_at_most(low))
    }

    /// Whether every element is an index into an axis of this size.
    pub fn is_within(self, size: Dim) -> bool {
        self.is_at_least(Dim::ZERO) && self.high.is_some_and(|high| high.surely_at_most(size - 1))
    }
}
