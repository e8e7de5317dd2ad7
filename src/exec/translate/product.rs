//! Lets a matrix product join the groups that pass over blocks of rows, where that spares storing a large tensor whole.

use super::Translator;
use crate::exec::buffer::View;
use crate::exec::formula::Formula;
use crate::exec::layout::{Layout, Run};
use crate::exec::routine::{Cut, Multiply};
use crate::exec::step::{LoopNest, Product, Step, Write};

/// One of a product's three tensors is large from this many elements on, if it is so many times each of the others.
const LARGE_LEN: usize = if cfg!(test) { 1 << 8 } else { 1 << 19 };
const LARGE_RATIO: usize = 4;

/// A product that is cut along its depths adds all its parts in f32, so it may be only so deep.
const MAX_CUT_DEPTH: usize = 1 << 17;

/// Threads share such a product only by its batches. With fewer than these, it joins a group only to spare a huge tensor.
const CUT_BATCHES: usize = 4;
const HUGE_LEN: usize = LARGE_LEN << if cfg!(test) { 1 } else { 5 };

pub fn is_large(len: usize, others: [usize; 2]) -> bool {
    len >= LARGE_LEN && others.iter().all(|&other| len / LARGE_RATIO >= other)
}

impl Translator<'_> {
    /// `depths` is their layout in the left operand.
    pub(super) fn add_product(&mut self, multiply: Multiply, depths: &Layout, right_len: usize) {
        let Multiply { buffers, batches, rows, panels, .. } = &multiply;
        let repeated = |size| Layout::new(0, [Run { size, stride: 0 }]);
        let columns = panels.columns() / panels.run;
        let mut axes = [
            [batches[0].clone(), rows[0].clone(), depths.clone(), repeated(columns)],
            [batches[1].clone(), rows[1].clone(), repeated(depths.count()), Layout::dense(columns)],
        ];
        let [left_len, result_len] = axes.each_ref().map(|axes| Layout::nested(axes).distinct());
        let outermost = |layout: &Layout| layout.runs().first().map_or(0, |run| run.stride);
        let (cut, large) = match outermost(depths) > outermost(&rows[0]) {
            // No group would know what these read.
            _ if panels.has_spare_depths() || panels.is_in_place => return self.call(multiply),
            _ if is_large(result_len, [left_len, right_len]) => (Cut::Rows, buffers[1]),
            _ if !is_large(left_len, [result_len, right_len]) => return self.call(multiply),
            false => (Cut::Rows, buffers[0]),
            // A cut might part the depths that share a row of a panel.
            true if depths.count() > MAX_CUT_DEPTH || depths.count() != panels.depth => return self.call(multiply),
            true if batches[0].count() < CUT_BATCHES && left_len < HUGE_LEN => return self.call(multiply),
            true => (Cut::Depths, buffers[0]),
        };
        if cut == Cut::Depths {
            axes.iter_mut().for_each(|axes| axes.swap(1, 2));
        }
        let dtypes = [panels.left_dtype(), panels.sum_dtype()];
        let [left, view] =
            [0, 1].map(|side| View { buffer: buffers[side], dtype: dtypes[side], layout: Layout::nested(&axes[side]) });
        let Formula { terms, root, count } = Formula::load(left);
        let product = Some(Product { multiply: multiply.into(), cut, large });
        self.steps.push(Step::Nest(LoopNest {
            product,
            ..LoopNest::new(count, terms, Write { term: root, view, reduction: None })
        }));
    }
}
