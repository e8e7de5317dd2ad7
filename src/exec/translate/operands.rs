//! Brings the operands of a matrix product into the forms that its routine reads.

use super::{Lazy, Translator};
use crate::error::Result;
use crate::exec::buffer::{BufferId, Home, View};
use crate::exec::formula::Formula;
use crate::exec::layout::{Extents, Layout, Reindexing};
use crate::exec::memory;
use crate::exec::routine::{Pack, Packing, Panels, Right, VectorShape};
use crate::exec::row::Elementwise;
use crate::ir::{Binary, Reduce};
use crate::tensor::{DType, Scalar, Tensor};

/// With this many rows, packing takes a small part of a product's time.
const ROWS_THAT_HIDE_PACKING: usize = 512;
/// Up to so many rows do not pay for packing an operand at each run.
const ROWS_IN_PLACE: usize = 12;
/// A smaller weight stays in the cache as f32.
const MIN_HALVED_LEN: usize = if cfg!(test) { 1 } else { 1 << 16 };
const MIN_HALVED_COLUMNS: usize = 32;
/// In place, a transposed operand costs a sum across a vector for each result. That pays with so many depths for each row.
const DEPTHS_PER_ROW: usize = 8;

/// The right operand of a product.
pub struct RightOperand<'a> {
    pub view: &'a View,
    /// Of its batch, depth and columns.
    pub layouts: [Layout; 3],
    /// How many rows it meets, and how many depths those have side by side.
    pub rows: usize,
    pub dense_depths: usize,
    pub left_dtype: DType,
}

/// A right operand as the routine reads it.
pub struct Ready {
    pub panels: Panels,
    pub right: Right,
    /// For a weight in quads, the sum of each column.
    pub sums: Option<Tensor>,
}

impl Translator<'_> {
    pub(super) fn right_operand(&mut self, operand: RightOperand) -> Result<Ready> {
        let RightOperand { view: &View { buffer, dtype, .. }, ref layouts, rows, dense_depths, .. } = operand;
        if rows <= ROWS_IN_PLACE
            && self.weight(buffer).is_none()
            && let Some(panels) = Panels::in_place(layouts, dtype, dense_depths, self.arch)
            && (panels.run == 1 || layouts[1].count() >= DEPTHS_PER_ROW * rows)
        {
            return Ok(Ready { panels, right: Right::Panels(buffer, None), sums: None });
        }
        let best = if dtype.is_byte() { self.byte_packing(&operand) } else { self.float_packing(&operand) };
        let mut pack =
            |packing| self.pack(buffer, Panels::new(layouts.clone(), dtype, packing, dense_depths, self.arch), rows);
        match pack(best)? {
            Some(ready) => Ok(ready),
            None => Ok(pack(Packing::Pairs)?.expect("only quads may not suit")),
        }
    }

    fn byte_packing(&self, &RightOperand { view, dense_depths, left_dtype, .. }: &RightOperand) -> Packing {
        let is_weight = self.weight(view.buffer).is_some();
        let fills_quads = 4 * dense_depths.next_multiple_of(4) <= 5 * dense_depths;
        let shape = VectorShape::of(self.arch);
        if shape.has_vnni && (is_weight || left_dtype == DType::U8) {
            Packing::Vnni
        } else if shape.has_quads && is_weight && fills_quads {
            Packing::Quads
        } else {
            Packing::Pairs
        }
    }

    /// A large weight is kept in 16 bits if no number changes by that, as in one that was trained in them.
    fn float_packing(&mut self, RightOperand { view, layouts, .. }: &RightOperand) -> Packing {
        let is_large = layouts[2].count() >= MIN_HALVED_COLUMNS && view.layout.distinct() >= MIN_HALVED_LEN;
        let weight = self.weight(view.buffer).filter(|weight| is_large && weight.dtype() == view.dtype);
        match weight.and_then(|weight| self.weights.half_type(&weight)) {
            Some(DType::BF16) => Packing::Bf16,
            Some(DType::F16) if VectorShape::of(self.arch).has_f16 => Packing::F16,
            _ => Packing::Floats,
        }
    }

    fn weight(&self, buffer: BufferId) -> Option<Tensor> {
        if let Home::Constant(weight) = &self.buffers[buffer].home { Some(weight.clone()) } else { None }
    }

    /// Packs an operand that so many rows are multiplied with, unless quads do not suit it.
    fn pack(&mut self, source: BufferId, panels: Panels, rows: usize) -> Result<Option<Ready>> {
        let (dtype, len) = (panels.dtype(), panels.len());
        memory::check_room(len.saturating_mul(dtype.size()))?;
        let weight = self.weight(source);
        // A gradient needs each weight in a second form, which would be a third copy of the model.
        let is_second = weight.is_some()
            && panels.sum_dtype().is_float()
            && self.packed.entry(source).or_insert_with(|| panels.clone()) != &panels;
        let repacks_every_run = is_second && rows >= ROWS_THAT_HIDE_PACKING;
        let Some(weight) = weight.filter(|_| !repacks_every_run) else {
            let result = self.temporary(dtype, len).buffer;
            self.call(Pack { panels: panels.clone(), source, result, repacks_every_run });
            return Ok(Some(Ready { panels, right: Right::Panels(result, None), sums: None }));
        };
        Ok(self.weights.packed(&weight, &panels, self.threads)?.map(|packed| {
            let buffer = self.buffer(dtype, len, Home::Packed(packed.panels)).buffer;
            Ready { panels, right: Right::Panels(buffer, packed.excess), sums: packed.sums }
        }))
    }

    /// The whole buffer of a view, in the dtype that meets these panels.
    pub(super) fn left_operand(&mut self, view: &View, panels: &Panels) -> BufferId {
        let len = self.buffers[view.buffer].len;
        let mut formula = Formula::load(view.with(Layout::dense(len))).cast(panels.left_dtype());
        if (view.dtype, panels.left_dtype()) == (DType::I8, DType::U8) {
            formula = formula.binary(Binary::Add, Formula::constant(Scalar::Int(128), DType::U8, len));
        }
        if !panels.has_spare_depths() {
            return self.store_row_major(&mut formula).buffer;
        }
        let spare = panels.lane_depths() - 1;
        let filling = Formula::constant(Scalar::Int(0), panels.left_dtype(), spare);
        let parts = [formula, filling].map(|formula| Lazy { shape: [formula.count][..].into(), formula });
        self.concat(&parts, 0, &[len + spare]).as_view().expect("a concatenation is stored").buffer
    }

    /// The sum of each row of a left operand, at each result. It has this shape, whose axes from `kept` on are the depths.
    pub(super) fn row_sums(&mut self, left: &View, shape: &[usize], kept: usize) -> Formula {
        let strides = left.layout.strides(shape).expect("the shape is common");
        let size = |axis: usize| if axis < kept && strides[axis] == 0 { 1 } else { shape[axis] };
        let own: Extents = (0..shape.len()).map(size).collect();
        let distinct = left.reindexed(shape, &Reindexing::pick(&own, 0..own.len())).expect("the shape is common");
        let terms = Formula::load(distinct).cast(DType::I32);
        let formula = self.reduce(Reduce::Sum, terms, &own, &Extents::from_iter(kept..shape.len()));
        self.broadcast(&mut Lazy { formula, shape: own[..kept].into() }, &shape[..kept], &Extents::from_iter(0..kept))
    }

    /// Undoes what a product of bytes gained when `shift` was added to each element of one operand, from the other's sums.
    pub(super) fn unshifted(&mut self, product: Formula, shift: i32, sums: Formula) -> Formula {
        let gain = Formula::constant(Scalar::Int(shift.into()), DType::I32, sums.count).binary(Binary::Mul, sums);
        let mut terms = [product, gain].map(|formula| Lazy { shape: [formula.count][..].into(), formula });
        self.apply(Elementwise::Binary(Binary::Sub), DType::I32, &mut terms)
    }
}
