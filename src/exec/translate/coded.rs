//! Products with a weight that the graph computes as `(code - zero) scale`. It is decoded as it is multiplied.

use std::sync::Arc;

use super::{Lazy, Output, Translation, Translator};
use crate::error::Result;
use crate::exec::buffer::Home;
use crate::exec::formula::{Formula, Subterm, SubtermId};
use crate::exec::layout::{Extents, Layout, Reindexing, Run, gcd, memory_order};
use crate::exec::routine::{BLOCK_UNIT, Coded, CodedRows, Multiply, Packing, Panels, Right};
use crate::exec::row::Elementwise;
use crate::ir::{Binary, Dot};
use crate::tensor::{DType, Scalar};

/// Up to so many rows are not worth decoding the weights for.
const FEW_ROWS: usize = 3;

/// A `dot`'s operand, by its side.
pub struct CodedOperand {
    pub side: usize,
    pub coded: Arc<Coded>,
}

/// The terms of a formula's codes, its zeros if it has any, and its scales.
fn affine_terms(x: &Formula) -> Option<(SubtermId, Option<SubtermId>, SubtermId)> {
    let operands = |id: SubtermId, wanted: Elementwise| match &x.terms[id] {
        Subterm::Apply(op, args, DType::F32) if *op == wanted => Some(&args[..]),
        _ => None,
    };
    let factors = operands(x.root, Elementwise::Binary(Binary::Mul))?;
    [(factors[0], factors[1]), (factors[1], factors[0])].into_iter().find_map(|(centred, scales)| {
        let difference = operands(centred, Elementwise::Binary(Binary::Sub));
        let codes = operands(difference.map_or(centred, |args| args[0]), Elementwise::Cast(DType::F32))?[0];
        x.terms[codes].dtype().is_byte().then_some((codes, difference.map(|args| args[1]), scales))
    })
}

impl Translator<'_> {
    /// If a `dot`'s operand has that form: the steps that give its codes, scales and zeros, and the layouts of the columns and
    /// the depths in the codes.
    pub(super) fn coded_parts(mut self, mut x: Lazy, dot: &Dot, side: usize) -> Option<(Translation, [Layout; 2])> {
        let order = dot.free(side, x.shape.len()).into_iter().chain(dot.contract[side].iter().copied());
        let reindexing = Reindexing::pick(&x.shape, order);
        let matrix = self.reindexed(&mut x, &reindexing);
        let depth: usize = dot.contract[side].iter().map(|&axis| x.shape[axis]).product();
        let columns = matrix.count / depth;
        let (codes, zeros, scales) = affine_terms(&matrix)?;
        let zeros = zeros.map_or(Formula::constant(Scalar::Int(0), DType::F32, matrix.count), |id| matrix.part(id));
        let parameters = [matrix.part(scales), zeros];

        let repeats = |layout: &Layout| layout.runs().last().filter(|run| run.stride == 0).map_or(1, |run| run.size);
        let block = parameters.iter().flat_map(Formula::layouts).map(repeats).fold(depth, gcd);
        if !block.is_multiple_of(BLOCK_UNIT) {
            return None;
        }
        // Several codes of one byte go to planes of their own, so that lines are long.
        let codes = matrix.part(codes);
        let shape = codes.shape_with([])?;
        let strides = codes.dominant()?.strides(&shape)?;
        let mut order = memory_order(&strides);
        order.sort_by_key(|&axis| strides[axis] != 0);
        let stored = self.buffer(codes.dtype(), codes.count, Home::Output).with(Layout::packed(&shape, &order));
        let whole = [columns, depth];
        let layouts = [0, 1].map(|axis| stored.layout.reindexed(&whole, &Reindexing::pick(&whole, [axis])));
        let mut outputs = vec![Output { buffer: stored.buffer, dtype: stored.dtype, shape: [codes.count][..].into() }];
        self.write(codes, stored);

        let blocks = [columns, depth / block, block];
        for parameter in parameters {
            let mut formula = parameter.reindexed(&blocks, &Reindexing::pick(&blocks, [0, 1]))?;
            self.hand_over(&mut formula);
            outputs.push(Lazy { formula, shape: blocks[..2].into() }.output());
        }
        let [columns, depths] = layouts;
        Some((Translation { buffers: self.buffers, steps: self.steps, outputs }, [columns?, depths?]))
    }

    /// A `dot` without batch axes, of `x` and such an operand.
    pub(super) fn coded_dot(&mut self, dot: &Dot, x: &mut Lazy, operand: &CodedOperand) -> Result<Formula> {
        let Coded { depth, columns, .. } = *operand.coded;
        let side = 1 - operand.side;
        let rows = x.formula.count / depth;
        if rows == 0 {
            return Ok(Formula::constant(Scalar::Int(0), DType::F32, 0));
        }
        // Other products may read it too.
        self.store(&mut x.formula);
        let order: Extents =
            dot.free(side, x.shape.len()).into_iter().chain(dot.contract[side].iter().copied()).collect();
        let reindexing = Reindexing::pick(&x.shape, order);
        let mut matrix = self.reindexed(x, &reindexing);
        let left = self.store_row_major(&mut matrix);
        let result = self.temporary(DType::F32, rows * columns);
        let run = |size: usize, stride: usize| Run { size, stride: stride as isize };
        let (coded, arch) = (operand.coded.clone(), self.arch);
        if rows <= FEW_ROWS && coded.levels.is_none() {
            self.call(CodedRows { left: (left.buffer, left.layout.offset), rows, coded, result: result.buffer, arch });
        } else {
            let panels = Panels::new([1, depth, columns].map(Layout::dense), DType::F32, Packing::Floats, 1, arch);
            self.call(Multiply {
                buffers: [left.buffer, result.buffer],
                right: Right::Coded(coded),
                batches: [left.layout.offset, 0].map(|offset| Layout::new(offset, [])),
                rows: [depth, columns].map(|stride| Layout::new(0, [run(rows, stride)])),
                depths: panels.offsets(&Layout::dense(depth))?,
                panels,
                arch,
            });
        }
        let transposed = Layout::new(0, [run(columns, 1), run(rows, columns)]);
        Ok(Formula::load(if side == 0 { result } else { result.with(transposed) }))
    }
}
