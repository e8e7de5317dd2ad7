//! Turns a graph with known sizes into steps.
//!
//! Each value is a formula for as long as it can be. It is stored only when a routine needs it, when a broadcast or a
//! second reader would repeat real work, or when its views cannot express a reindexing.

mod coded;
mod contract;
mod conv;
mod index;
mod operands;
mod padding;
mod product;
mod reduce;
mod store;
mod weights;

use std::sync::Arc;

use itertools::Itertools;
use pulp::Arch;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use self::coded::CodedOperand;
pub use self::weights::WeightCache;
use super::buffer::{Buffer, BufferId, Home, View};
use super::formula::Formula;
use super::layout::{AxisMap, Extents, Layout, Reindexing};
use super::routine::{AlongOp, Generate, Panels, Routine};
use super::row::Elementwise;
use super::step::{RoutineCall, Step};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Binary, Dot, Graph, Node, Op, Origin, Prim, Value};
use crate::shape::{Bindings, Shape};
use crate::tensor::{DType, Scalar, Tensor};

/// A formula with more terms is stored, which bounds the time of planning and the registers of a program.
const MAX_TERMS: usize = 48;

/// A value with several readers is computed anew by each, if that costs no more than this and reads one whole tensor.
const MAX_REPEATED_COST: usize = 8;

/// A cheap formula of more elements is computed anew for each repeat of a broadcast, and takes no memory.
const MAX_STORED_FOR_REPEATS: usize = 1 << 20;

/// A longer `iota` is left to a routine, so that no plan must keep it.
const MAX_CONSTANT_IOTA: usize = 1 << 16;

pub struct Translation {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// The graph's outputs, and then the sentinel of `padding` if there is one.
    pub outputs: Vec<Output>,
}

/// A whole buffer that the caller gets.
pub struct Output {
    pub buffer: BufferId,
    pub dtype: DType,
    pub shape: Extents,
}

/// A value of the graph.
#[derive(Clone)]
struct Lazy {
    formula: Formula,
    shape: Extents,
}

struct Translator<'a> {
    buffers: Vec<Buffer>,
    steps: Vec<Step>,
    bindings: &'a Bindings,
    arch: Arch,
    weights: &'a mut WeightCache,
    /// The first form that each weight was packed in.
    packed: FxHashMap<BufferId, Panels>,
    threads: usize,
    masks_padding: bool,
    sentinel: Option<Formula>,
    /// Of the node at hand.
    origin: Origin,
    /// If that is an `argsort`, the ranks that are read, unless all may be.
    ranks: Option<[usize; 2]>,
    /// Whether its first operand is a product that nothing else reads, as the squares of a variance are.
    reads_private_product: bool,
}

/// What a plan is made for.
#[derive(Clone, PartialEq)]
pub struct Situation {
    pub bindings: Bindings,
    /// Whether the padding of convolutions may meet numbers that are not finite.
    pub masks_padding: bool,
}

/// What was worked out of a graph's constants, once for all its plans.
#[derive(Default)]
pub struct Folded {
    pub tensors: FxHashMap<Value, Tensor>,
    /// By their `dot`.
    pub coded: FxHashMap<Value, CodedOperand>,
}

impl Folded {
    /// The operands of a node that a plan reads.
    pub fn operands(&self, value: Value, node: &Node) -> impl Iterator<Item = Value> {
        let count = if self.tensors.contains_key(&value) { 0 } else { node.args.len() };
        let coded = self.coded.get(&value).map(|operand| operand.side);
        (0..count).filter(move |&position| Some(position) != coded).map(|position| node.args[position])
    }
}

/// What every translation of one graph is made with.
pub struct Means<'a> {
    pub arch: Arch,
    pub weights: &'a mut WeightCache,
    pub threads: usize,
}

pub fn translate(graph: &Graph, folded: &Folded, situation: &Situation, means: Means) -> Result<Translation> {
    let mut translator = Translator::new(situation, means);
    let values = translator.values(graph, folded, true)?;
    let sentinel = translator.sentinel.take().map(|mut formula| {
        translator.hand_over(&mut formula);
        Lazy { formula, shape: Extents::new() }
    });
    let outputs = values.iter().chain(&sentinel).map(Lazy::output).collect();
    Ok(Translation { outputs, buffers: translator.buffers, steps: translator.steps })
}

/// For a graph of constants whose output is an operand of a `dot`: what [`Translator::coded_parts`] gives.
pub fn translate_coded(
    graph: &Graph,
    dot: &Dot,
    side: usize,
    means: Means,
) -> Result<Option<(Translation, [Layout; 2])>> {
    let situation = Situation { bindings: Bindings::default(), masks_padding: true };
    let mut translator = Translator::new(&situation, means);
    let operand = translator.values(graph, &Folded::default(), false)?.remove(0);
    Ok(translator.coded_parts(operand, dot, side))
}

impl Lazy {
    fn output(&self) -> Output {
        let view = self.formula.as_view().expect("an output is stored");
        Output { buffer: view.buffer, dtype: view.dtype, shape: self.shape.clone() }
    }
}

fn is_cheap(formula: &Formula) -> bool {
    let whole = formula.layouts().filter(|layout| layout.distinct() == formula.count);
    whole.count() <= 1 && formula.terms.cost() <= MAX_REPEATED_COST
}

impl<'a> Translator<'a> {
    fn new(situation: &'a Situation, Means { arch, weights, threads }: Means<'a>) -> Self {
        Self {
            buffers: Vec::new(),
            steps: Vec::new(),
            bindings: &situation.bindings,
            arch,
            weights,
            packed: FxHashMap::default(),
            threads,
            masks_padding: situation.masks_padding,
            sentinel: None,
            origin: Origin::default(),
            ranks: None,
            reads_private_product: false,
        }
    }

    /// Translates the nodes, and gives the outputs: as buffers for the caller, or else as they are.
    fn values(&mut self, graph: &Graph, folded: &Folded, hands_over: bool) -> Result<Vec<Lazy>> {
        let mut readers = vec![0; graph.nodes().len()];
        let mut is_output = vec![false; readers.len()];
        graph.outputs().values().for_each(|output| is_output[output.index()] = true);
        // A node that nothing reads may still check its indices, unless its only readers were folded.
        let mut is_folded_away = vec![false; readers.len()];
        for (value, node) in graph.iter().rev() {
            is_folded_away[value.index()] &= readers[value.index()] == 0 && !is_output[value.index()];
            node.args.iter().for_each(|arg| is_folded_away[arg.index()] = true);
            if !is_folded_away[value.index()] {
                folded.operands(value, node).dedup().for_each(|arg| readers[arg.index()] += 1);
            }
        }
        let ranks = index::sliced_ranks(graph, self.bindings);
        let mut values: Vec<Option<Lazy>> = vec![None; readers.len()];
        // Later readers may store an output again, in another order.
        let mut outputs = FxHashMap::default();
        let mut inputs = 0..;
        for (value, node) in graph.iter().filter(|(value, _)| !is_folded_away[value.index()]) {
            self.origin = node.origin;
            self.ranks = ranks.get(&value).copied();
            self.reads_private_product = (node.args.first()).is_some_and(|&arg| {
                readers[arg.index()] == 1 && matches!(graph[arg].prim(), Some(Prim::Binary(Binary::Mul)))
            });
            let operands = || folded.operands(value, node).map(Value::index);
            let mut args: SmallVec<[Lazy; 3]> = operands().filter_map(|arg| values[arg].clone()).collect();
            let lazy = self.node(value, node, folded, &mut args, &mut inputs);
            let mut lazy = lazy.map_err(|error| graph.blame(node.origin, error))?;
            // An operand that had to be stored serves its later readers from there.
            operands().zip(args).for_each(|(arg, stored)| values[arg] = Some(stored));
            if is_output[value.index()] && hands_over {
                self.hand_over(&mut lazy.formula);
            } else if lazy.formula.terms.len() > MAX_TERMS || readers[value.index()] > 1 && !is_cheap(&lazy.formula) {
                self.store(&mut lazy.formula);
            }
            if is_output[value.index()] {
                outputs.insert(value, lazy.clone());
            }
            values[value.index()] = Some(lazy);
        }
        Ok(graph.outputs().values().map(|output| outputs[output].clone()).collect())
    }

    fn node(
        &mut self,
        value: Value,
        node: &Node,
        folded: &Folded,
        args: &mut [Lazy],
        inputs: &mut impl Iterator<Item = usize>,
    ) -> Result<Lazy> {
        let dtype = node.ty.dtype;
        let shape = self.sizes(node.ty.shape)?;
        let count = shape.iter().product();
        let formula = match &node.op {
            _ if let Some(tensor) = folded.tensors.get(&value) => self.constant(tensor),
            Op::Prim(Prim::Dot(dot)) if let Some(operand) = folded.coded.get(&value) => {
                self.coded_dot(dot, &mut args[0], operand)?
            }
            Op::Input => {
                let position = inputs.next().expect("positions do not end");
                Formula::load(self.buffer(dtype, count, Home::Input(position)))
            }
            Op::Weight(weight) => self.constant(&weight.tensor),
            Op::Prim(prim) => self.prim(prim, args, dtype, &shape)?,
            Op::Call(call) => bail!("{} is kept whole, and only primitives can run", call.op.name()),
            Op::If(_) | Op::Loop(_) | Op::Size(_) | Op::Result(_) => unreachable!("a segment is straight-line code"),
        };
        ensure!(formula.count == count, "{} elements do not fill the shape {shape:?}", formula.count);
        Ok(Lazy { formula, shape })
    }

    fn prim(&mut self, prim: &Prim, args: &mut [Lazy], dtype: DType, shape: &[usize]) -> Result<Formula> {
        let count = shape.iter().product();
        if count == 0 {
            if let Prim::Gather { axis, .. } | Prim::Scatter { axis, .. } = *prim {
                let size = args[0].shape[axis];
                self.check_indices(&mut args[1], size);
            }
            return Ok(Formula::constant(Scalar::Int(0), dtype, 0));
        }
        Ok(match *prim {
            Prim::Const(ref tensor) => self.constant(tensor),
            Prim::Dim { values, .. } => self.constant(&Tensor::new(shape, self.integers(values)?)),
            Prim::Iota(_) if count <= MAX_CONSTANT_IOTA => {
                self.constant(&Tensor::new(shape, (0..count as i64).collect()))
            }
            Prim::Iota(_) => self.generate(dtype, count, None),
            Prim::Random { stream, seed, .. } => self.generate(dtype, count, Some((stream, seed))),

            Prim::Unary(op) => self.apply(Elementwise::Unary(op), dtype, args),
            Prim::Cast(to) => self.apply(Elementwise::Cast(to), dtype, args),
            Prim::Bitcast(_) => Formula::load(View { dtype, ..self.view(&mut args[0].formula) }),
            Prim::Binary(op) => self.apply(Elementwise::Binary(op), dtype, args),
            Prim::Compare(op) => self.apply(Elementwise::Compare(op), dtype, args),
            Prim::Bitwise(op) => self.apply(Elementwise::Bitwise(op), dtype, args),
            Prim::Select => self.apply(Elementwise::Select, dtype, args),

            Prim::Reshape(_) => args[0].formula.clone(),
            Prim::Transpose(ref order) => {
                let reindexing = Reindexing::pick(&args[0].shape, order.iter().copied());
                self.reindexed(&mut args[0], &reindexing)
            }
            Prim::Broadcast { ref axes, .. } => self.broadcast(&mut args[0], shape, axes),
            Prim::Slice { starts, ref steps, .. } => {
                let maps = (0..shape.len()).map(|axis| AxisMap::along(axis, shape[axis], steps[axis] as isize));
                let starts = self.offsets(starts)?;
                self.reindexed(&mut args[0], &Reindexing { starts, axes: maps.collect() })
            }
            Prim::Reverse(ref axes) => {
                let mut reindexing = Reindexing::window(&Extents::from_elem(0, shape.len()), shape);
                for &axis in axes {
                    reindexing.starts[axis] = shape[axis] - 1;
                    reindexing.axes[axis] = AxisMap::along(axis, shape[axis], -1);
                }
                self.reindexed(&mut args[0], &reindexing)
            }
            Prim::Pad { low, .. } => {
                let low = self.offsets(low)?;
                let filling = self.broadcast(&mut args[1], shape, &[]);
                self.pad(&args[0], &low, shape, &store::axis_order(&args[0].formula, &args[0].shape), filling)
            }
            Prim::Concat { axis } => self.concat(args, axis, shape),
            Prim::Gather { axis, batch } => self.gather(args, axis, batch, count),
            Prim::Scatter { axis, batch, combine } => self.scatter(args, axis, batch, combine),

            Prim::Reduce { op, ref axes } => self.reduce(op, args[0].formula.clone(), &args[0].shape, axes),
            Prim::Mean { ref axes } => {
                self.mean(args[0].formula.clone(), &args[0].shape, axes, !self.reads_private_product)
            }
            Prim::ArgMax { axis } => self.along(AlongOp::ArgMax, args, axis),
            Prim::Scan { op, axis } => self.along(AlongOp::Scan(op), args, axis),
            Prim::ArgSort { axis } => self.along(AlongOp::ArgSort(self.ranks.unwrap_or([0, shape[axis]])), args, axis),
            Prim::Dot(ref dot) => self.dot(dot, args, dtype, count)?,
            Prim::Conv(ref conv) => self.conv(conv, args, shape)?.cast(dtype),
        })
    }

    fn sizes(&self, shape: Shape) -> Result<Extents> {
        self.bindings.sizes(shape).map(Extents::from_vec)
    }

    fn integers(&self, dims: Shape) -> Result<Vec<i64>> {
        dims.iter().map(|&dim| self.bindings.value(dim)).collect()
    }

    fn offsets(&self, dims: Shape) -> Result<Extents> {
        let offset = |value: i64| usize::try_from(value).map_err(|_| error!("the offset {value} is negative"));
        self.integers(dims)?.into_iter().map(offset).collect()
    }

    /// A new buffer, as a row-major view.
    fn buffer(&mut self, dtype: DType, len: usize, home: Home) -> View {
        self.buffers.push(Buffer { dtype, len, home });
        View::dense(self.buffers.len() - 1, dtype, len)
    }

    fn temporary(&mut self, dtype: DType, len: usize) -> View {
        self.buffer(dtype, len, Home::Temporary)
    }

    fn call(&mut self, routine: impl Routine + 'static) {
        self.steps.push(Step::Routine(RoutineCall { routine: Arc::new(routine), origin: self.origin }));
    }

    fn constant(&mut self, tensor: &Tensor) -> Formula {
        // A NaN stays in memory, where it keeps its bits.
        if tensor.numel() == 1 && !tensor.get(0).to_f64().is_nan() {
            return Formula::constant(tensor.get(0), tensor.dtype(), 1);
        }
        Formula::load(self.buffer(tensor.dtype(), tensor.numel(), Home::Constant(tensor.clone())))
    }

    fn generate(&mut self, dtype: DType, count: usize, random: Option<(u32, Option<u64>)>) -> Formula {
        let result = self.temporary(dtype, count);
        self.call(Generate { result: result.buffer, dtype, count, random, arch: self.arch });
        Formula::load(result)
    }

    fn apply(&mut self, op: Elementwise, dtype: DType, args: &mut [Lazy]) -> Formula {
        for position in (0..args.len()).rev() {
            if args[0].formula.shape_with(args[1..].iter().flat_map(|arg| arg.formula.layouts())).is_some() {
                break;
            }
            self.store_row_major(&mut args[position].formula);
        }
        let rest: SmallVec<[Formula; 2]> = args[1..].iter().map(|arg| arg.formula.clone()).collect();
        Formula::apply(op, dtype, args[0].formula.clone(), &rest)
    }

    fn reindexed(&mut self, x: &mut Lazy, reindexing: &Reindexing) -> Formula {
        x.formula.reindexed(&x.shape, reindexing).unwrap_or_else(|| {
            self.store_row_major(&mut x.formula);
            x.formula.reindexed(&x.shape, reindexing).expect("a row-major view can be reindexed in any way")
        })
    }

    fn broadcast(&mut self, x: &mut Lazy, shape: &[usize], axes: &[usize]) -> Formula {
        let is_better_repeated = x.formula.count > MAX_STORED_FOR_REPEATS && is_cheap(&x.formula);
        if x.formula.count < shape.iter().product() && !is_better_repeated {
            self.store(&mut x.formula);
        }
        let mut reindexing = Reindexing::new(shape.iter().map(|&size| AxisMap::repeat(size)));
        for (from, &to) in axes.iter().enumerate().filter(|&(from, _)| x.shape[from] != 1) {
            reindexing.axes[to] = AxisMap::along(from, shape[to], 1);
        }
        self.reindexed(x, &reindexing)
    }
}
