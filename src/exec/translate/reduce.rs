//! Reductions: as a chain of elementwise terms when they are short, and else as nests that accumulate.

use std::ops::Range;

use super::Translator;
use super::store::{SHORT_LINE, axis_order, is_tiny, loop_order, runs_on};
use crate::exec::formula::Formula;
use crate::exec::layout::{AxisMap, Extents, Layout, Reindexing, divisor_in};
use crate::exec::number::MAX_ROUNDINGS;
use crate::exec::row::{Elementwise, Kind};
use crate::ir::{Binary, Bitwise, Reduce};
use crate::shape::other_axes;
use crate::tensor::{DType, Scalar};

/// The most terms of a chain.
const MAX_CHAIN: usize = 320;
/// The most elements that a chain combines: the taps of a window, or elements that lie in different lines.
const MAX_CHAINED_TAPS: usize = 64;
const MAX_CHAINED_LINES: usize = 16;

/// Short rows are first reduced across at least so many positions of the outer axes.
const MIN_OUTER_DEPTH: usize = 8;
/// Short lines that are reduced across are joined to at least this length, if so many joined lines are left.
const JOINED_LINE: usize = 256;
const MIN_JOINED_LINES: usize = 16;

/// Every back end adds up at least this many lanes of a long line before they reach the total in memory.
const LANES_PER_ROUNDING: usize = 512;

/// A sum over leading axes is shared out among tasks if it has this many elements at each position of those.
const WIDE_ENOUGH_TO_SHARE: usize = 64;
/// An operand that repeats more often than this is too small to be shared out.
const MAX_SHARED_REPEATS: usize = 64;

impl Translator<'_> {
    pub(super) fn reduce(&mut self, op: Reduce, x: Formula, shape: &[usize], axes: &[usize]) -> Formula {
        let dtype = x.dtype();
        if x.count == 0 {
            let count = other_axes(shape.len(), axes).iter().map(|&axis| shape[axis]).product();
            return Formula::constant(op.identity(dtype), dtype, count);
        }
        let x = signed(x, op);
        let totals = x.dtype();
        unsigned(self.reduce_to(op, x, shape, axes, totals), dtype, op)
    }

    /// A mean that `may_cancel` against its operand is summed in f64, so that the mean of equal numbers is that number.
    /// A normalisation would multiply the least error by `rsqrt(epsilon)`.
    pub(super) fn mean(&mut self, x: Formula, shape: &[usize], axes: &[usize], may_cancel: bool) -> Formula {
        let dtype = x.dtype();
        let terms: usize = axes.iter().map(|&axis| shape[axis]).product();
        let x = x.cast(dtype.widened());
        // One addition of equal numbers is exact.
        if may_cancel && dtype == DType::F32 && terms > 2 {
            let sum = self.reduce_to(Reduce::Sum, x, shape, axes, DType::F64);
            let reciprocal = Formula::constant(Scalar::Float((terms as f64).recip()), DType::F64, sum.count);
            return sum.binary(Binary::Mul, reciprocal).cast(dtype);
        }
        let sum = self.reduce(Reduce::Sum, x, shape, axes);
        let divisor = Formula::constant(Scalar::Int(terms as i128), sum.dtype(), sum.count);
        sum.binary(Binary::Div, divisor).cast(dtype)
    }

    /// Reduces a formula that is not empty, and whose dtype is its kind's own, to totals of that dtype or of f64.
    fn reduce_to(&mut self, op: Reduce, mut x: Formula, shape: &[usize], axes: &[usize], dtype: DType) -> Formula {
        let row_major = Layout::packed(shape, &other_axes(shape.len(), axes));
        if x.shape_with([&row_major]).is_none() {
            self.store_row_major(&mut x);
        }
        let mut shape = x.shape_with([&row_major]).expect("a row-major view suits any other");
        let is_kept: Vec<bool> = runs_on(&row_major, &shape).iter().map(|run| run.stride != 0).collect();
        let mut order = loop_order(&x, &shape);
        // Lanes that share a total gain nothing by lying apart.
        if order.last().is_some_and(|&lanes| !is_kept[lanes]) {
            order = axis_order(&x, &shape);
        }
        if let Some(dominant) = x.dominant().filter(|_| x.slides()) {
            // A loop over the taps of a window belongs outside the loops over a plane.
            let runs = runs_on(dominant, &shape);
            let taps = order.iter().rev().take_while(|&&axis| runs[axis].stride == 0).count();
            let plane = order.len().saturating_sub(taps + 2);
            order[plane..].rotate_right(taps);
        }
        let (kept, reduced): (Extents, Extents) = order.iter().copied().partition(|&axis| is_kept[axis]);
        let size = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product::<usize>();
        let trailing = order.iter().rev().take_while(|&&axis| !is_kept[axis]).count();
        let (outer, inner) = reduced.split_at(reduced.len() - trailing);
        let results = size(&kept);
        let depth = size(outer);
        let row = size(inner);

        let is_across_lines = row <= 2 || is_tiny(row, x.count, x.terms.views());
        let longest_chain =
            if x.slides() { MAX_CHAINED_TAPS } else { MAX_CHAINED_LINES * usize::from(is_across_lines) };
        if depth * row == 1 || depth * row <= longest_chain && depth * row * (x.terms.len() + 1) <= MAX_CHAIN {
            return chain(op, &x.cast(dtype), &shape, &reduced);
        }
        // Both of these first reduce the outer axes alone, which leaves longer lines.
        let mut first = None;
        if (2..SHORT_LINE).contains(&row) && depth >= MIN_OUTER_DEPTH {
            first = Some((Extents::from(outer), Extents::from(inner)));
        } else if let [.., lines, lanes] = order[..]
            && row == 1
            && !is_kept[lines]
            && shape[lanes] < SHORT_LINE
            && let most = (shape[lines] / MIN_JOINED_LINES).min(JOINED_LINE)
            && let Some(joined) = divisor_in(shape[lines], JOINED_LINE / shape[lanes]..=most)
        {
            let outer = outer.iter().map(|&axis| axis + usize::from(axis > lines)).collect();
            shape[lines] /= joined;
            shape.insert(lines + 1, joined);
            first = Some((outer, Extents::from_slice(&[lines + 1])));
        }
        if let Some((outer, inner)) = first {
            let partial = self.reduce_to(op, x, &shape, &outer, dtype);
            let left = other_axes(shape.len(), &outer);
            let inner: Extents = (0..left.len()).filter(|&position| inner.contains(&left[position])).collect();
            return self.reduce_to(
                op,
                partial,
                &left.iter().map(|&axis| shape[axis]).collect::<Extents>(),
                &inner,
                dtype,
            );
        }

        // Totals in memory are slow to add to in f64. Adding neighbours in pairs first is exact for equal numbers.
        if let Some(&axis) = outer.last().filter(|_| dtype != x.dtype() && row == 1 && !x.computes())
            && let Some(together) = [4, 2].into_iter().find(|&together| shape[axis].is_multiple_of(together))
        {
            let sums = add_in_pairs(&x, &shape, axis, 0..together, together);
            shape[axis] /= together;
            return self.reduce_to(op, sums, &shape, &reduced, dtype);
        }

        let lanes = inner.last().map_or(1, |&axis| shape[axis]);
        let row_roundings = if lanes < SHORT_LINE { row } else { row / lanes * lanes.div_ceil(LANES_PER_ROUNDING) };
        // Over the leading axes of a wide tensor, each task has totals of its own, and those stay shallow.
        let is_large = x.dominant().is_some_and(|layout| layout.distinct() * MAX_SHARED_REPEATS >= x.count);
        let is_shared_out = order.starts_with(outer) && results * row >= WIDE_ENOUGH_TO_SHARE && is_large;
        let roundings = match op {
            Reduce::Sum if is_shared_out => row_roundings,
            Reduce::Sum => depth * row_roundings,
            // The relative errors of a product add up, in whatever order it is taken.
            Reduce::Prod => depth * row,
            Reduce::Max | Reduce::Min => 0,
        };
        let totals_dtype = if dtype == DType::F32 && roundings > MAX_ROUNDINGS { DType::F64 } else { dtype };
        if op != Reduce::Sum {
            x = x.cast(totals_dtype);
        }
        let totals = self.temporary(totals_dtype, results).with(Layout::packed(&shape, &kept));
        self.add_nest(&x, &totals, Some(op), &shape, &order);
        let totals =
            totals.reindexed(&shape, &Reindexing::pick(&shape, (0..shape.len()).filter(|&axis| is_kept[axis])));
        Formula::load(totals.expect("a packed view can be reindexed in any way")).cast(dtype)
    }
}

/// A formula in its kind's own dtype, on which `op` does what it does on the formula's own dtype.
pub fn signed(x: Formula, op: Reduce) -> Formula {
    let dtype = x.dtype();
    flip_order(x.cast(Kind::of(dtype).dtype()), dtype, op)
}

/// Undoes [`signed`].
pub fn unsigned(x: Formula, dtype: DType, op: Reduce) -> Formula {
    flip_order(x, dtype, op).cast(dtype)
}

/// Flipping the top bit turns the order of u64 into that of i64, and back.
fn flip_order(x: Formula, dtype: DType, op: Reduce) -> Formula {
    if dtype != DType::U64 || matches!(op, Reduce::Sum | Reduce::Prod) {
        return x;
    }
    let top = Formula::constant(Scalar::Int(i64::MIN.into()), DType::I64, x.count);
    Formula::apply(Elementwise::Bitwise(Bitwise::Xor), DType::I64, x, &[top])
}

/// The sum of the slices of an axis that have this step and these starts, of which there are a power of two.
fn add_in_pairs(x: &Formula, shape: &[usize], axis: usize, starts: Range<usize>, step: usize) -> Formula {
    if starts.len() > 1 {
        let middle = starts.start + starts.len() / 2;
        let [low, high] =
            [starts.start..middle, middle..starts.end].map(|half| add_in_pairs(x, shape, axis, half, step));
        return low.binary(Binary::Add, high);
    }
    let mut slice = Reindexing::window(&Extents::from_elem(0, shape.len()), shape);
    slice.starts[axis] = starts.start;
    slice.axes[axis] = AxisMap::along(axis, shape[axis] / step, step as isize);
    x.reindexed(shape, &slice).expect("the shape is common")
}

/// Combines the slices at each position of the reduced axes of a common shape.
fn chain(op: Reduce, x: &Formula, shape: &[usize], reduced: &[usize]) -> Formula {
    let mut slice = Reindexing::pick(shape, other_axes(shape.len(), reduced));
    slice.starts = Extents::from_elem(0, shape.len());
    let slices = (0..reduced.iter().map(|&axis| shape[axis]).product()).map(|mut index: usize| {
        for &axis in reduced.iter().rev() {
            slice.starts[axis] = index % shape[axis];
            index /= shape[axis];
        }
        x.reindexed(shape, &slice).expect("the shape is common")
    });
    let total = slices.reduce(|total, slice| total.binary(op.binary(), slice)).expect("the axes are not empty");
    if op != Reduce::Sum || !total.dtype().is_float() {
        return total;
    }
    // A sum starts from +0, so it is +0 even if all its terms are -0.
    let zero = Formula::constant(Scalar::Int(0), total.dtype(), total.count);
    total.binary(Binary::Add, zero)
}
