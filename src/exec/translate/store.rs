//! Makes the nests that store formulas, and chooses the order of their loops.
//!
//! A temporary takes the memory order of the largest tensor that it is computed from. So a transpose is seldom carried
//! out, and what follows a convolution stays channels-last.

use std::ops::RangeInclusive;

use super::{Lazy, Translator};
use crate::exec::buffer::{Home, View};
use crate::exec::formula::Formula;
use crate::exec::layout::{Extents, Layout, Reindexing, Run, divisor_in, memory_order};
use crate::exec::step::{LoopNest, Step, Write};
use crate::ir::Reduce;
use crate::tensor::DType;

/// The f32 in the widest vector, and in a cache line.
pub const LANES: usize = 16;

/// Lines shorter than this leave too much of each vector unused.
pub const SHORT_LINE: usize = 32;

/// Lines of f32 up to this length are better taken apart: a vector then has one element of many lines.
const TINY_LINE: usize = 4;
/// That pays from so many lines on.
const MANY_LINES: usize = 64;

/// So are rows and matrices up to this side when they are stored, from so many on.
const SMALL_SIDE: usize = 8;
const MANY_MATRICES: usize = if cfg!(test) { 9 } else { 256 };

/// A transpose is cut into lines of at most this length, so that the cache lines that one reads stay for the next.
const TRANSPOSE_TILE: usize = 128;

/// Short lines are joined only in a loop over at least so many elements.
const WORTH_JOINING: usize = 4096;
/// How many of them become one, unless they are fewer in all.
const JOINED_LINES: RangeInclusive<usize> = 64..=1024;
/// For that, an operand's repeats are written out only if the loop is this many times larger.
const USES_OF_WRITTEN_OUT: usize = 8;

/// Around so many elements, padding is written border by border. Around fewer, one loop fills the whole first.
const WORTH_BORDERS: usize = if cfg!(test) { 1 << 4 } else { 1 << 12 };

/// Whether lines of this length in these views should be taken apart.
pub fn is_tiny<'a>(line: usize, count: usize, mut views: impl Iterator<Item = &'a View>) -> bool {
    line <= TINY_LINE && count >= MANY_LINES * line && views.all(|view| view.dtype == DType::F32)
}

/// The axes of a shape in the order that a formula has them in memory.
pub fn axis_order(formula: &Formula, shape: &[usize]) -> Extents {
    let strides = formula.dominant().filter(|_| formula.count > 0).and_then(|layout| layout.strides(shape));
    strides.map_or_else(|| (0..shape.len()).collect(), |strides| memory_order(&strides))
}

/// The same for a common shape, but that many short rows or small matrices go side by side: a vector has one element of each.
pub fn loop_order(formula: &Formula, shape: &[usize]) -> Extents {
    let mut order = axis_order(formula, shape);
    let small = order.iter().rev().take_while(|&&axis| shape[axis] <= SMALL_SIDE).count();
    let first_small = order.len() - small;
    if matches!(small, 1 | 2) && first_small > 0 && shape[order[first_small - 1]] >= MANY_MATRICES && !formula.slides()
    {
        order[first_small - 1..].rotate_left(1);
    }
    order
}

impl Translator<'_> {
    /// Stores a formula in any order, unless it computes nothing.
    pub(super) fn store(&mut self, formula: &mut Formula) {
        if formula.computes() {
            self.view(formula);
        }
    }

    /// The formula as a view, in any order.
    pub(super) fn view(&mut self, formula: &mut Formula) -> View {
        if let Some(view) = formula.as_view() {
            return view.clone();
        }
        let shape = formula.shape_with([]).expect("a formula has a common shape");
        let layout = Layout::packed(&shape, &loop_order(formula, &shape));
        let view = self.temporary(formula.dtype(), formula.count).with(layout);
        self.replace(formula, view)
    }

    pub(super) fn store_row_major(&mut self, formula: &mut Formula) -> View {
        if let Some(view) = formula.as_view().filter(|view| view.layout.runs() == Layout::dense(formula.count).runs()) {
            return view.clone();
        }
        let view = self.temporary(formula.dtype(), formula.count);
        self.replace(formula, view)
    }

    /// The formula without gaps, and with its axes in this order.
    pub(super) fn store_in_order(&mut self, formula: Formula, shape: &[usize], order: &[usize]) -> View {
        let layout = Layout::packed(shape, order);
        formula.as_view().filter(|view| view.layout.runs() == layout.runs()).cloned().unwrap_or_else(|| {
            let view = self.temporary(formula.dtype(), formula.count).with(layout);
            self.write(formula, view.clone());
            view
        })
    }

    /// Makes a formula a whole row-major buffer that the caller gets.
    pub(super) fn hand_over(&mut self, formula: &mut Formula) {
        let is_own = |view: &&View| {
            let buffer = &self.buffers[view.buffer];
            matches!(buffer.home, Home::Temporary | Home::Output) && view.layout == Layout::dense(buffer.len)
        };
        let view = formula.as_view().filter(is_own).cloned().unwrap_or_else(|| {
            let view = self.temporary(formula.dtype(), formula.count);
            self.replace(formula, view)
        });
        self.buffers[view.buffer].home = Home::Output;
    }

    fn replace(&mut self, formula: &mut Formula, view: View) -> View {
        let computed = std::mem::replace(formula, Formula::load(view.clone()));
        self.write(computed, view.clone());
        view
    }

    /// The result has its axes in this order.
    pub(super) fn pad(
        &mut self,
        x: &Lazy,
        low: &[usize],
        shape: &[usize],
        order: &[usize],
        filling: Formula,
    ) -> Formula {
        if x.formula.count == 0 {
            return filling;
        }
        let whole = self.temporary(filling.dtype(), filling.count).with(Layout::packed(shape, order));
        let is_thin = x.formula.count >= WORTH_BORDERS && filling.count < 2 * x.formula.count;
        if is_thin {
            let reindexed = |border: Reindexing| filling.reindexed(shape, &border).map(|formula| (formula, border));
            for border in borders(&x.shape, low, shape, order) {
                let (formula, border) = reindexed(border).expect("the filling is the same throughout");
                self.write_part(formula, &whole, shape, &border);
            }
        } else if filling.count > x.formula.count {
            self.write(filling, whole.clone());
        }
        self.write_part(x.formula.clone(), &whole, shape, &Reindexing::window(low, &x.shape));
        Formula::load(whole)
    }

    pub(super) fn concat(&mut self, parts: &[Lazy], axis: usize, shape: &[usize]) -> Formula {
        let largest = parts.iter().max_by_key(|part| part.formula.count).expect("concat has an operand");
        let mut order = axis_order(&largest.formula, &largest.shape);
        // Thin slices side by side would be stored one element at a time.
        if largest.shape[axis] == 1
            && shape[axis] > TINY_LINE
            && order.iter().rfind(|&&other| shape[other] > 1) == Some(&axis)
        {
            order.retain(|other| *other != axis);
            order.insert(order.len().saturating_sub(2), axis);
        }
        let whole = self.temporary(largest.formula.dtype(), shape.iter().product()).with(Layout::packed(shape, &order));
        let mut starts = Extents::from_elem(0, shape.len());
        for part in parts.iter().filter(|part| part.formula.count > 0) {
            self.write_part(part.formula.clone(), &whole, shape, &Reindexing::window(&starts, &part.shape));
            starts[axis] += part.shape[axis];
        }
        Formula::load(whole)
    }

    /// Writes to a part of a packed tensor.
    pub(super) fn write_part(&mut self, formula: Formula, whole: &View, shape: &[usize], part: &Reindexing) {
        self.write(formula, whole.reindexed(shape, part).expect("a packed view can be reindexed in any way"));
    }

    /// Writes each element to its own place in a view, in the view's memory order.
    pub(super) fn write(&mut self, mut formula: Formula, to: View) {
        if formula.count == 0 {
            return;
        }
        if formula.shape_with([&to.layout]).is_none() {
            self.store_row_major(&mut formula);
        }
        let mut shape = formula.shape_with([&to.layout]).expect("a row-major view suits any other");
        let strides = |layout: &Layout, shape: &[usize]| layout.strides(shape).expect("the shape is common");
        let mut order = memory_order(&strides(&to.layout, &shape));
        let source = formula.dominant().map(|layout| strides(layout, &shape));
        if let (Some(source), Some(&lanes)) = (source, order.last())
            && source[lanes].unsigned_abs() >= LANES
            && let Some(dense) = source.iter().position(|&stride| stride == 1)
        {
            // Strided loads are slow, so a formula of several is computed first, and only its result is transposed.
            let strided = |axis: usize| {
                formula.layouts().filter(|layout| strides(layout, &shape)[axis].unsigned_abs() >= LANES).count()
            };
            if strided(lanes) > strided(dense) + 1 {
                let own = formula.shape_with([]).expect("a formula has a common shape");
                let order = axis_order(&formula, &own);
                let computed = self.store_in_order(formula, &own, &order);
                return self.write(Formula::load(computed), to);
            }
            // A transpose: the next line should read the rest of the cache lines that this one has touched.
            order.retain(|axis| *axis != dense);
            order.insert(order.len() - 1, dense);
            if let Some(tile) =
                divisor_in(shape[lanes], LANES..=TRANSPOSE_TILE).filter(|_| shape[lanes] > TRANSPOSE_TILE)
            {
                shape[lanes] /= tile;
                shape.insert(lanes + 1, tile);
                order.iter_mut().filter(|axis| **axis >= lanes).for_each(|axis| *axis += 1);
                order.insert(order.len() - 2, lanes);
            }
        }
        self.add_nest(&formula, &to, None, &shape, &order);
    }

    /// Adds a nest whose loops are these axes of a common shape.
    pub(super) fn add_nest(
        &mut self,
        formula: &Formula,
        to: &View,
        reduction: Option<Reduce>,
        shape: &[usize],
        order: &[usize],
    ) {
        let loops = Reindexing::pick(shape, order.iter().copied());
        let (formula, view) =
            formula.reindexed(shape, &loops).zip(to.reindexed(shape, &loops)).expect("the shape is common");
        let Formula { terms, root, count } = formula;
        let mut nest = LoopNest::new(count, terms, Write { term: root, view, reduction });
        self.lengthen_lines(&mut nest);
        let lanes = nest.lanes();
        if reduction.is_some() || lanes == 1 || !is_tiny(lanes, count, nest.views()) {
            return self.steps.push(Step::Nest(nest));
        }
        for lane in 0..lanes {
            let mut column = nest.clone();
            let reindexing = Reindexing::window(&[0, lane], &[count / lanes, 1]);
            column.count /= lanes;
            for view in column.terms.views_mut().chain([&mut column.writes[0].view]) {
                *view = view.reindexed(&[count / lanes, lanes], &reindexing).expect("the shape is common");
            }
            self.steps.push(Step::Nest(column));
        }
    }

    /// Joins short lines, where only small operands keep them apart: those get stored with their repeats written out.
    fn lengthen_lines(&mut self, nest: &mut LoopNest) {
        let mut shape = nest.shape();
        let [.., lines, lanes] = shape[..] else { return };
        if lanes >= SHORT_LINE || nest.count < WORTH_JOINING {
            return;
        }
        let joined = if lines <= *JOINED_LINES.end() { Some(lines) } else { divisor_in(lines, JOINED_LINES) };
        let Some(joined) = joined else { return };
        let rank = shape.len() + 1;
        shape[rank - 3] /= joined;
        shape.insert(rank - 2, joined);
        let strides = |view: &View| view.layout.strides(&shape).expect("the shape is common");
        let parts = |view: &View| matches!(strides(view)[..], [.., line, lane] if line != lane * lanes as isize);
        let kept = |view: &View| -> Extents {
            (0..rank).filter(|&axis| axis >= rank - 2 || strides(view)[axis] != 0).collect()
        };
        let is_small = |view: &View| {
            kept(view).iter().map(|&axis| shape[axis]).product::<usize>() * USES_OF_WRITTEN_OUT <= nest.count
        };
        if parts(&nest.writes[0].view) || !nest.terms.views().filter(|view| parts(view)).all(is_small) {
            return;
        }
        for view in nest.terms.views_mut().filter(|view| parts(view)) {
            let axes = kept(view);
            let small =
                view.reindexed(&shape, &Reindexing::pick(&shape, axes.iter().copied())).expect("the shape is common");
            let written_out = self.temporary(view.dtype, small.layout.count());
            self.write(Formula::load(small), written_out.clone());
            *view = written_out.with(Layout::packed(&shape, &axes));
        }
    }
}

/// The windows that cover a shape around `inner` from `low` on. Those across the outermost axis of `order` are the largest.
fn borders(inner: &[usize], low: &[usize], shape: &[usize], order: &[usize]) -> Vec<Reindexing> {
    let (mut starts, mut sizes) = (Extents::from_elem(0, shape.len()), Extents::from(shape));
    let mut borders = Vec::new();
    for &axis in order {
        let end = low[axis] + inner[axis];
        for (start, size) in [(0, low[axis]), (end, shape[axis] - end)] {
            (starts[axis], sizes[axis]) = (start, size);
            borders.extend((size > 0).then(|| Reindexing::window(&starts, &sizes)));
        }
        (starts[axis], sizes[axis]) = (low[axis], inner[axis]);
    }
    borders
}

/// The runs of a layout on a shape that is common to it.
pub fn runs_on(layout: &Layout, shape: &[usize]) -> Vec<Run> {
    let strides = layout.strides(shape).expect("the shape is common");
    shape.iter().zip(strides).map(|(&size, stride)| Run { size, stride }).collect()
}
