//! Sums of products, which is what `dot` and all of `conv` come to.
//!
//! Both operands are reindexed to one index space: the result's axes, then the summed ones. If each is reused often
//! enough there, the matrix routine takes their strides as they are. Else it is a multiplication and a sum like any
//! other.

use super::operands::{Ready, RightOperand};
use super::product::is_large;
use super::store::{LANES, axis_order, runs_on};
use super::{Lazy, Translator};
use crate::error::{Result, ensure};
use crate::exec::buffer::{Home, View};
use crate::exec::formula::{Formula, Subterm};
use crate::exec::layout::{AxisMap, Extents, Layout, Reindexing, Run};
use crate::exec::routine::Multiply;
use crate::exec::row::Elementwise;
use crate::ir::{Binary, Dot, Reduce};
use crate::tensor::{DType, Scalar};

/// Up to so many uses of an element, or terms of a sum, are not worth storing an operand or a matrix product.
const FEW: usize = 2;
/// A matrix product pays if the elements of one operand are used so often, and those of the other more than `FEW`
/// times.
const MANY_USES: usize = 8;
/// A product is tall if it has so many rows for each column.
const TALL: usize = 4;
/// A sum of more terms than this hides the cost of packing.
const DEEP: usize = 64;

/// An operand, and its reindexing to the common index space.
pub type Factor<'a> = (&'a mut Lazy, Reindexing);

impl Translator<'_> {
    pub(super) fn dot(&mut self, dot: &Dot, args: &mut [Lazy], dtype: DType, count: usize) -> Result<Formula> {
        let [left, right] = args else { unreachable!("dot has two operands") };
        if left.formula.count == 0 {
            return Ok(Formula::constant(Scalar::Int(0), dtype, count));
        }
        let [mut left_halves, mut right_halves] = [&*left, &*right].map(|x| self.halves(x));
        let left = left_halves.as_mut().unwrap_or(left);
        let right = right_halves.as_mut().unwrap_or(right);
        let shapes = [&left.shape, &right.shape];
        let [to_left, to_right] = [0, 1].map(|side| {
            let own = |axis: &usize| AxisMap::along(*axis, shapes[side][*axis], 1);
            let free = [0, 1].into_iter().flat_map(|owner| {
                let axes = dot.free(owner, shapes[owner].len()).into_iter();
                axes.map(move |axis| if owner == side { own(&axis) } else { AxisMap::repeat(shapes[owner][axis]) })
            });
            Reindexing::new(dot.batch[side].iter().map(own).chain(free).chain(dot.contract[side].iter().map(own)))
        });
        self.contract([(left, to_left), (right, to_right)], dot.contract[0].len(), dtype)
    }

    /// The weight of f16 or bf16 that an operand only widens. Packing does that too.
    fn halves(&self, x: &Lazy) -> Option<Lazy> {
        let Subterm::Apply(Elementwise::Cast(DType::F32), args, _) = &x.formula.terms[x.formula.root] else {
            return None;
        };
        let formula = x.formula.part(args[0]);
        (formula.dtype().is_half() && self.is_weight(&formula)).then(|| Lazy { formula, shape: x.shape.clone() })
    }

    /// Multiplies two operands that are not empty, and sums over the last `summed` axes to a result of this dtype.
    pub(super) fn contract(&mut self, mut factors: [Factor; 2], summed: usize, dtype: DType) -> Result<Formula> {
        let shape = index_space(&factors[0].1)?;
        let products: usize = shape.iter().product();
        let kept = shape.len() - summed;
        let depth: usize = shape[kept..].iter().product();
        // How often each element of an operand is used.
        let [left_uses, right_uses] = factors.each_ref().map(|(_, reindexing)| {
            reindexing.axes[..kept].iter().filter(|map| map.along.is_none()).map(|map| map.size).product::<usize>()
        });
        let of_bytes = factors[0].0.formula.dtype().is_byte();
        let [left_is_weight, right_is_weight] = factors.each_ref().map(|(x, _)| self.is_weight(&x.formula));
        let is_reused = left_uses.min(right_uses) > FEW && left_uses.max(right_uses) >= MANY_USES;
        let is_wide_weight = right_is_weight && left_uses >= LANES || left_is_weight && right_uses >= LANES;
        let is_deep_window = summed > 1 && depth > DEEP && shape[kept].is_multiple_of(LANES) && right_uses >= LANES;
        let pays = depth > FEW && (is_reused || is_wide_weight || is_deep_window);
        let is_matrix = pays && (dtype.is_float() || of_bytes);

        for (x, reindexing) in &mut factors {
            if is_matrix {
                self.view(&mut x.formula);
            } else if reindexing.axes.iter().any(|map| map.along.is_none() && map.size > FEW) || summed > 1 {
                self.store(&mut x.formula);
            }
        }
        let results = Layout::packed(&[products / depth, depth], &[0]);
        let mut reindexed = factors.each_mut().map(|(x, reindexing)| self.reindexed(x, reindexing));
        if reindexed[0].shape_with(reindexed[1].layouts().chain([&results])).is_none() {
            reindexed = factors.each_mut().map(|(x, reindexing)| {
                self.store_row_major(&mut x.formula);
                self.reindexed(x, reindexing)
            });
        }
        if !is_matrix {
            self.lay_along_lanes(&mut factors, &mut reindexed);
            let [a, b] = reindexed.map(|x| x.cast(dtype.widened()));
            return Ok(self
                .reduce(Reduce::Sum, a.binary(Binary::Mul, b), &[products / depth, depth], &[1])
                .cast(dtype));
        }
        let [a, b] = reindexed.each_ref().map(|x| x.as_view().expect("both operands are stored"));
        // Vectors run along the right operand's own axes, and that operand is packed: for a weight, only once.
        let swaps = match (a.layout.overlaps(), b.layout.overlaps()) {
            (false, false) if left_is_weight != right_is_weight && is_wide_weight => left_is_weight,
            (false, false) if is_large(b.layout.distinct(), [a.layout.distinct(), results.distinct()]) => true,
            (false, false) if is_large(a.layout.distinct(), [b.layout.distinct(), results.distinct()]) => false,
            (false, false) => left_uses < LANES && right_uses > 2 * left_uses && depth < DEEP,
            (_, right_slides) => right_slides,
        };
        let (a, b) = if swaps { (b, a) } else { (a, b) };
        Ok(self.multiply(a, b, &results)?.cast(dtype))
    }

    /// A small operand that the lines of a loop would read with a stride is first stored with that axis last.
    /// The filters of a depthwise convolution thus follow an image that has its channels last.
    fn lay_along_lanes(&mut self, factors: &mut [Factor; 2], reindexed: &mut [Formula; 2]) {
        let small = usize::from(factors[1].0.formula.count < factors[0].0.formula.count);
        let [(x, to_x), (large, to_large)] = factors.get_disjoint_mut([small, 1 - small]).expect("there are two");
        let innermost = |x: &Lazy| axis_order(&x.formula, &x.shape).into_iter().rfind(|&axis| x.shape[axis] > 1);
        let source = |map: &AxisMap| map.along.map(|(axis, _)| axis);
        let lanes = to_large.axes.iter().position(|map| source(map) == innermost(large));
        let Some(axis) = lanes.and_then(|lanes| source(&to_x.axes[lanes])) else { return };
        if x.formula.count * MANY_USES > reindexed[0].count || x.shape[axis] < LANES / 2 || innermost(x) == Some(axis) {
            return;
        }
        let order: Extents = (0..x.shape.len()).filter(|&other| other != axis).chain([axis]).collect();
        let stored = Formula::load(self.store_in_order(x.formula.clone(), &x.shape, &order));
        let suits = |formula: &Formula| formula.shape_with(reindexed[1 - small].layouts()).is_some();
        if let Some(formula) = stored.reindexed(&x.shape, to_x).filter(suits) {
            reindexed[small] = formula;
        }
    }

    /// As `contract`, without the products where `mask`, which is reindexed as the first operand is, is false. It is slow.
    pub(super) fn contract_where(&mut self, mask: &mut Lazy, factors: [Factor; 2], summed: usize) -> Result<Formula> {
        let [(a, to_a), (b, to_b)] = factors;
        let shape = index_space(&to_a)?;
        let dtype = a.formula.dtype();
        let [mask, a, b] = [(mask, &to_a), (a, &to_a), (b, &to_b)].map(|(x, reindexing)| {
            self.store_row_major(&mut x.formula);
            self.reindexed(x, reindexing)
        });
        let products = a.cast(dtype.widened()).binary(Binary::Mul, b.cast(dtype.widened()));
        let zeros = Formula::constant(Scalar::Int(0), products.dtype(), products.count);
        let kept = Formula::apply(Elementwise::Select, products.dtype(), mask, &[products, zeros]);
        let axes: Extents = (shape.len() - summed..shape.len()).collect();
        Ok(self.reduce(Reduce::Sum, kept, &shape, &axes).cast(dtype))
    }

    fn is_weight(&self, formula: &Formula) -> bool {
        formula.as_view().is_some_and(|view| matches!(self.buffers[view.buffer].home, Home::Constant(_)))
    }

    /// `results` has a stride on the axes that are not summed.
    fn multiply(&mut self, a: &View, b: &View, results: &Layout) -> Result<Formula> {
        let shape =
            Formula::load(a.clone()).shape_with([&b.layout, results]).expect("the operands have a common shape");
        let [a_runs, b_runs, result_runs] = [&a.layout, &b.layout, results].map(|layout| runs_on(layout, &shape));
        let mut batch = Extents::new();
        let mut rows = Extents::new();
        let mut columns = Extents::new();
        let mut depth = Extents::new();
        for axis in 0..shape.len() {
            match (result_runs[axis].stride, a_runs[axis].stride, b_runs[axis].stride) {
                (0, _, _) => depth.push(axis),
                (_, _, 0) => rows.push(axis),
                (_, 0, _) => columns.push(axis),
                _ => batch.push(axis),
            }
        }
        depth.sort_by_key(|&axis| std::cmp::Reverse(a_runs[axis].stride.abs()));
        let on = |runs: &[Run], axes: &[usize]| Layout::new(0, axes.iter().map(|&axis| runs[axis]));
        let from = |offset: isize, layout: Layout| Layout::new(offset, layout.runs().iter().copied());

        let layouts = [from(b.layout.offset, on(&b_runs, &batch)), on(&b_runs, &depth), on(&b_runs, &columns)];
        let depths = on(&a_runs, &depth);
        let dense_depths = depths.runs().last().filter(|run| run.stride == 1).map_or(1, |run| run.size);
        let operand =
            RightOperand { view: b, layouts, rows: on(&a_runs, &rows).count(), dense_depths, left_dtype: a.dtype };
        let Ready { panels, right, sums: column_sums } = self.right_operand(operand)?;
        let left = self.left_operand(a, &panels);

        // Groups of a convolution are a batch here, and belong between the pixels and the channels.
        // Many rows with few columns keep the order that they have in the left operand.
        let outermost = |axes: &[usize]| axes.iter().map(|&axis| a_runs[axis].stride.abs()).max();
        let is_tall = on(&a_runs, &rows).count() >= TALL * panels.columns()
            && !is_large(a.layout.distinct(), [results.distinct(), 0]);
        let follows_left = is_tall && outermost(&rows) > outermost(&batch) && panels.columns() <= depths.count();
        let interleaves = a.layout.overlaps() || follows_left || batch.first() > rows.first() && !rows.is_empty();
        let outer = if interleaves { [&rows[..], &batch] } else { [&batch[..], &rows] };
        let stored = Layout::packed(&shape, &[outer[0], outer[1], &columns].concat());
        let result = self.temporary(panels.sum_dtype(), results.distinct());
        let stored_runs = runs_on(&stored, &shape);
        // Rows that are a filter's channels and taps are copied in the order of the image.
        if a.layout.overlaps() && Multiply::may_copy_left(&panels, panels.count()) {
            rows.sort_by_key(|&axis| std::cmp::Reverse(a_runs[axis].stride.abs()));
        }
        let multiply = Multiply {
            buffers: [left, result.buffer],
            right,
            batches: [from(a.layout.offset, on(&a_runs, &batch)), on(&stored_runs, &batch)],
            rows: [on(&a_runs, &rows), on(&stored_runs, &rows)],
            depths: panels.offsets(&depths)?,
            panels,
            arch: self.arch,
        };
        self.add_product(multiply, &depths, b.layout.distinct());
        let kept = shape.len() - depth.len();
        let mut product = Formula::load(result.with(Layout::new(0, stored_runs[..kept].iter().copied())));
        // Panels hold u8 as i8, and quads meet i8 as u8.
        if b.dtype == DType::U8 {
            let sums = self.row_sums(a, &shape, kept);
            product = self.unshifted(product, -128, sums);
        }
        if let Some(sums) = column_sums.filter(|_| a.dtype == DType::I8) {
            let sums = self.buffer(DType::I32, sums.numel(), Home::Constant(sums));
            let layout = Layout::packed(&shape[..kept], &[&batch[..], &columns].concat());
            product = self.unshifted(product, 128, Formula::load(sums.with(layout)));
        }
        Ok(product)
    }
}

/// The sizes of the axes that an operand is reindexed to.
fn index_space(reindexing: &Reindexing) -> Result<Extents> {
    const MAX_PRODUCTS: u64 = 1 << 52;
    let shape: Extents = reindexing.axes.iter().map(|map| map.size).collect();
    let products = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
    ensure!(products <= MAX_PRODUCTS, "it takes more than 2^52 multiplications");
    Ok(shape)
}
