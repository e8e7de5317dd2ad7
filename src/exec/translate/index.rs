//! Sets up the routines that find their elements at run time: gather, scatter, and those that walk along an axis.

use rustc_hash::FxHashMap;

use super::reduce::{signed, unsigned};
use super::store::{LANES, axis_order};
use super::{Lazy, Translator};
use crate::exec::buffer::View;
use crate::exec::formula::Formula;
use crate::exec::layout::{Extents, Layout, Reindexing, Run, memory_order};
use crate::exec::number::MAX_ROUNDINGS;
use crate::exec::routine::{Along, AlongOp, CheckIndices, Gather, Indices, Scatter};
use crate::ir::{Graph, Prim, Reduce, Scan, Value};
use crate::shape::Bindings;
use crate::tensor::{DType, Scalar};

/// A gather that takes less than one element in so many reads them before they are computed.
const SPARSE_GATHER: usize = 8;

impl Translator<'_> {
    /// Makes a run fail on an index that is out of range, though nothing is copied.
    pub(super) fn check_indices(&mut self, indices: &mut Lazy, size: usize) {
        let indices = self.indices(indices, 1, size);
        let result = self.temporary(DType::Bool, 0);
        self.call(CheckIndices { indices, result });
    }

    fn indices(&mut self, indices: &mut Lazy, batches: usize, size: usize) -> Indices {
        let view = self.store_row_major(&mut indices.formula);
        let count = indices.formula.count;
        Indices {
            buffer: view.buffer,
            offset: view.layout.offset,
            count,
            picks: count / batches,
            size,
            arch: self.arch,
        }
    }

    pub(super) fn gather(&mut self, args: &mut [Lazy], axis: usize, batch: usize, count: usize) -> Formula {
        let [x, indices] = args else { unreachable!("gather has two operands") };
        if x.formula.count == 0 || x.formula.layouts().next().is_none() {
            self.check_indices(indices, x.shape[axis]);
            let uniform = x.formula.with_views(count, |_| None);
            return uniform.unwrap_or_else(|| Formula::constant(Scalar::Int(0), x.formula.dtype(), count));
        }
        // A few elements of a formula are the formula of those elements of its views.
        if count * SPARSE_GATHER > x.formula.count {
            self.store(&mut x.formula);
        }
        let sizes = |axes: &[usize]| axes.iter().product::<usize>();
        let shape = [&x.shape[..batch], &x.shape[batch..axis], &x.shape[axis..=axis], &x.shape[axis + 1..]].map(sizes);
        let parts = Layout::new(0, shape.iter().zip([0, 1, 0, 1]).map(|(&size, stride)| Run { size, stride }));
        let has_one_run = |layout: &Layout| {
            let along = layout.reindexed(&shape, &Reindexing::pick(&shape, [2]));
            along.is_some_and(|along| along.runs().len() <= 1)
        };
        if x.formula.shape_with([&parts]).is_none() || !x.formula.layouts().all(has_one_run) {
            self.store_row_major(&mut x.formula);
        }
        let picks = indices.formula.count / shape[0];
        // Many picks from each of a few rows, such as an image's channels, are better copied as whole columns.
        if shape[1] >= LANES && shape[3] == 1 && picks >= shape[2].max(shape[1] + 1) {
            x.formula = Formula::load(self.store_in_order(x.formula.clone(), &shape, &[0, 2, 1, 3]));
        }
        let indices = self.indices(indices, shape[0], shape[2]);
        let gathered = x.formula.with_views(count, |view| Some(self.gather_view(view, shape, indices)));
        gathered.expect("no view is refused")
    }

    /// Gathers from a view of shape `[batch, before, axis, after]`. What is inside the axis in memory stays inside.
    fn gather_view(&mut self, x: &View, shape: [usize; 4], indices: Indices) -> View {
        let part =
            |axis| x.layout.reindexed(&shape, &Reindexing::pick(&shape, [axis])).expect("the shape suits the view");
        let [batches, before, along, after] = [0, 1, 2, 3].map(part);
        let step = along.runs().first().map_or(0, |run| run.stride);
        let picks = indices.picks;
        let mut runs: Vec<Run> = [before.runs(), &[Run { size: picks, stride: step }], after.runs()].concat();
        let mut order = memory_order(&runs.iter().map(|run| run.stride).collect::<Vec<_>>());
        let picked = before.runs().len();
        // Only a dense innermost run is worth keeping inside.
        let inside = order.last().copied().filter(|&last| last != picked && runs[last].stride == 1);
        order.retain(|axis| *axis != picked && Some(*axis) != inside);
        let outer =
            Layout::new(x.layout.offset, batches.runs().iter().copied().chain(order.iter().map(|&axis| runs[axis])));
        let len = inside.map_or(1, |axis| runs[axis].size);
        let result = self.temporary(x.dtype, outer.count() * picks * len);
        self.call(Gather { source: x.buffer, result: result.buffer, dtype: x.dtype, slabs: outer, step, len, indices });

        runs.insert(0, Run { size: shape[0], stride: 0 });
        let stored: Extents =
            [0].into_iter().chain(order.into_iter().chain([picked]).chain(inside).map(|axis| axis + 1)).collect();
        result.with(Layout::packed(&runs.iter().map(|run| run.size).collect::<Extents>(), &stored))
    }

    pub(super) fn scatter(&mut self, args: &mut [Lazy], axis: usize, batch: usize, combine: Option<Reduce>) -> Formula {
        let [x, indices, updates] = args else { unreachable!("scatter has three operands") };
        let dtype = x.formula.dtype();
        let shape = &x.shape;
        if updates.formula.count == 0 {
            return x.formula.clone();
        }
        // The axes that the indices do not touch keep the order that the updates have in memory.
        let batches = shape[..batch].iter().product::<usize>();
        let picks = indices.formula.count / batches;
        let mut updates_shape = shape.clone();
        updates_shape[axis] = picks;
        let mut order = axis_order(&updates.formula, &updates_shape);
        order.retain(|other| *other >= batch);
        order.insert_many(0, 0..batch);

        let widen =
            |formula: &Formula| if let Some(op) = combine { for_routine(formula.clone(), op) } else { formula.clone() };
        let start = widen(&x.formula);
        let updates = widen(&updates.formula);
        // The routine finds single places with very many updates. Where the average place has that many, all go to f64.
        let is_deep =
            (combine, start.dtype()) == (Some(Reduce::Sum), DType::F32) && picks > MAX_ROUNDINGS * shape[axis];
        let [start, updates] = [start, updates].map(|formula| if is_deep { formula.cast(DType::F64) } else { formula });
        let updates = self.store_in_order(updates, &updates_shape, &order);
        let result = self.temporary(start.dtype(), start.count).with(Layout::packed(shape, &order));
        self.write(start, result.clone());
        let [slabs, _, len] = around(shape, &order, axis);
        let indices = self.indices(indices, batches, shape[axis]);
        self.call(Scatter { updates, result: result.buffer, combine, slabs, len, indices });
        match combine {
            Some(op) => unsigned(Formula::load(result), dtype, op),
            None => Formula::load(result),
        }
    }

    /// `argmax`, `scan` and `argsort`.
    pub(super) fn along(&mut self, op: AlongOp, args: &[Lazy], axis: usize) -> Formula {
        let compared = match op {
            AlongOp::ArgMax | AlongOp::ArgSort(_) | AlongOp::Scan(Scan::Max) => Reduce::Max,
            AlongOp::Scan(Scan::Sum | Scan::Prod | Scan::LogSumExp | Scan::Linear) => Reduce::Sum,
        };
        let dtype = args[0].formula.dtype();
        let mut shape = args[0].shape.clone();
        let order = axis_order(&args[args.len() - 1].formula, &shape);
        let operands: Vec<View> = args
            .iter()
            .map(|arg| self.store_in_order(for_routine(arg.formula.clone(), compared), &shape, &order))
            .collect();
        let sizes = around(&shape, &order, axis);
        if op == AlongOp::ArgMax {
            shape[axis] = 1;
        }
        let result_dtype = if let AlongOp::Scan(_) = op { operands[0].dtype } else { DType::I64 };
        let result = self.temporary(result_dtype, shape.iter().product()).with(Layout::packed(&shape, &order));
        self.call(Along { op, operands, result: result.buffer, sizes, arch: self.arch });
        if let AlongOp::Scan(_) = op { unsigned(Formula::load(result), dtype, compared) } else { Formula::load(result) }
    }
}

/// As [`signed`], with every integer as i64.
fn for_routine(x: Formula, op: Reduce) -> Formula {
    let x = signed(x, op);
    if x.dtype().is_integer() { x.cast(DType::I64) } else { x }
}

/// For each `argsort` that is only ever sliced, the range of ranks that the slices read.
pub fn sliced_ranks(graph: &Graph, bindings: &Bindings) -> FxHashMap<Value, [usize; 2]> {
    let mut ranges = FxHashMap::default();
    let mut whole = Vec::from_iter(graph.outputs().values().copied());
    for (node, &arg) in graph.nodes().iter().flat_map(|node| node.args.iter().map(move |arg| (node, arg))) {
        let Some(&Prim::ArgSort { axis }) = graph[arg].prim() else { continue };
        if let Some(Prim::Slice { starts, sizes, steps }) = node.prim()
            && let [Ok(start @ 0..), Ok(size @ 1..)] = [starts, sizes].map(|dims| bindings.value(dims[axis]))
        {
            let [start, end] = [start as usize, start as usize + (size as usize - 1) * steps[axis] + 1];
            let range = ranges.entry(arg).or_insert([start, end]);
            *range = [start.min(range[0]), end.max(range[1])];
        } else {
            whole.push(arg);
        }
    }
    whole.iter().for_each(|value| _ = ranges.remove(value));
    ranges
}

/// The elements outside an axis, along it, and inside it, when the axes are in this order.
fn around(shape: &[usize], order: &[usize], axis: usize) -> [usize; 3] {
    let size = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
    let position = order.iter().position(|&other| other == axis).expect("the order has every axis");
    [size(&order[..position]), shape[axis], size(&order[position + 1..])]
}
