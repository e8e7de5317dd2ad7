//! The matrix product: `c[row, column] = sum over k of a[rows(row) + depths[k]] * b[k, column]`.
//!
//! `a` is read one element at a time through offsets, so any strides will do, sliding windows among them. A task
//! copies its part only if the depths lie far apart. `b` comes in panels, or as codes that a task makes panels of.

use std::ops::Range;
use std::sync::Arc;

use itertools::{Itertools, iproduct};
use pulp::{Arch, Simd, WithSimd};
use smallvec::SmallVec;

use super::lanes::Lane;
use super::left::LeftCopy;
use super::tile::{RegisterTile, TILE_ROWS, tile_shape};
use super::{BLOCK_UNIT, Coded, Context, Elements, Panels, Routine, pieces};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::exec::memory::CACHE_LINE;
use crate::tensor::{DType, Element};

/// A task's rows of `a`, to this depth, stay in the second cache beside a panel.
const MAX_ROWS: usize = 32 * TILE_ROWS;
const MAX_DEPTH: usize = 512;
/// The sums of so many blocks of depths are added in `c`. A deeper product adds such totals in f64.
const MAX_BLOCKS: usize = 256;
/// The multiplications that are worth a task.
const TASK_PRODUCTS: usize = 1 << 19;
const TASKS_PER_THREAD: usize = 16;
/// A task reads each of its panels for at least so many tiles.
const MIN_TASK_TILES: usize = 4;
/// Up to so many rows each decode the codes for themselves.
const FEW_ROWS: usize = 2;
/// A copy of `a` pays if it meets so many vectors of columns, and is this deep.
const COPY_VECTORS: usize = 16;
const COPY_DEPTH: usize = 32;

pub struct Multiply {
    /// `a`, and `c`, whose columns are dense.
    pub buffers: [BufferId; 2],
    pub right: Right,
    /// In `a` and in `c`.
    pub batches: [Layout; 2],
    pub rows: [Layout; 2],
    pub depths: Vec<isize>,
    pub panels: Panels,
    pub arch: Arch,
}

pub enum Right {
    Packed(BufferId),
    Coded(Arc<Coded>),
}

/// The axis, after the batches, along which a product is cut into parts.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    Rows,
    /// The parts of one batch add to `c`, and so must run in order.
    Depths,
}

/// The bytes of a vector, and the most vectors of a tile's row that leave registers for the operands.
pub fn vector_shape(arch: Arch) -> (usize, usize) {
    struct Probe;
    impl WithSimd for Probe {
        type Output = (usize, usize);

        fn with_simd<S: Simd>(self, _: S) -> (usize, usize) {
            (size_of::<S::f32s>(), if S::REGISTER_COUNT >= 32 { 4 } else { 2 })
        }
    }
    arch.dispatch(Probe)
}

impl Routine for Multiply {
    fn reads(&self) -> Vec<View> {
        let Self { buffers: [a, _], batches, rows, depths, panels, .. } = self;
        let (&first, &last) = depths.iter().minmax().into_option().expect("a product has a depth");
        let read_at_once = Run { size: panels.run * panels.lane_depths(), stride: 1 };
        let depth_ends = Layout::new(first, [Run { size: 2, stride: last - first }, read_at_once]);
        let layout = Layout::nested([&batches[0], &rows[0], &depth_ends]);
        let lanes = batches[0].count() * panels.count() * depths.len() * panels.width;
        let b = self.packed().map(|b| View::dense(b, panels.dtype(), lanes * panels.lane_depths()));
        [View { buffer: *a, dtype: panels.left_dtype(), layout }].into_iter().chain(b).collect()
    }

    fn writes(&self) -> View {
        let counts = |side: usize| [self.batches[side].count(), self.rows[side].count()];
        assert_eq!(counts(0), counts(1), "`a` and `c` have the same batches and rows");
        let columns = Layout::dense(self.panels.columns() / self.panels.run);
        let layout = Layout::nested([&self.batches[1], &self.rows[1], &columns]);
        View { buffer: self.buffers[1], dtype: self.panels.sum_dtype(), layout }
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        let batches = self.batches[0].count();
        let rows = self.rows[0].count();
        let panels = self.panels.count();
        let tiles = rows.div_ceil(TILE_ROWS);
        // Each element's sum has one order however the work is cut, so the cuts may depend on the threads.
        // A short tile takes about as long as a whole one, since it waits for the panel.
        let products = (batches * tiles * TILE_ROWS * self.depths.len()).saturating_mul(panels * self.panels.width);
        let wanted = (products / TASK_PRODUCTS).clamp(1, TASKS_PER_THREAD * context.threads());
        let mut row_blocks = rows.div_ceil(MAX_ROWS);
        let least_panels = if self.copies_left(panels) { (2 * COPY_VECTORS).div_ceil(self.panels.vectors) } else { 1 };
        let panel_blocks = wanted.div_ceil(batches * row_blocks).min(panels / least_panels).max(1);
        row_blocks = row_blocks.max(wanted.div_ceil(batches * panel_blocks).min(tiles.div_ceil(MIN_TASK_TILES)));
        context.for_each_task(batches * row_blocks * panel_blocks, &|task, _| {
            let part = |count: usize, block: usize, blocks: usize| count * block / blocks..count * (block + 1) / blocks;
            let tiles = part(tiles, task / panel_blocks % row_blocks, row_blocks);
            self.arch.dispatch(MultiplyTask {
                batch: task / (panel_blocks * row_blocks),
                rows: tiles.start * TILE_ROWS..rows.min(tiles.end * TILE_ROWS),
                panels: part(panels, task % panel_blocks, panel_blocks),
                ..self.task(&|buffer| context.elements(buffer).0)
            });
        });
        Ok(())
    }
}

impl Multiply {
    pub fn packed(&self) -> Option<BufferId> {
        if let Right::Packed(buffer) = self.right { Some(buffer) } else { None }
    }

    /// Whether a task with so many panels copies its part of `a`.
    fn copies_left(&self, panels: usize) -> bool {
        let Self { depths, panels: form, .. } = self;
        let is_worth =
            panels * form.vectors >= COPY_VECTORS && depths.len() >= COPY_DEPTH && self.len(Cut::Rows) > TILE_ROWS;
        is_worth
            && form.run * form.lane_depths() == 1
            && depths[0].abs_diff(depths[1]) * form.dtype().size() >= CACHE_LINE
    }

    /// The positions along a cut in one batch.
    pub fn len(&self, cut: Cut) -> usize {
        if cut == Cut::Rows { self.rows[0].count() } else { self.depths.len() }
    }

    /// Computes a part on this thread. Its positions count through all the batches.
    ///
    /// # Safety
    /// As for `Routine::run`, on the elements of `a` and `c` that this part has. `start` gives each buffer's address.
    pub unsafe fn run_part(&self, cut: Cut, positions: Range<usize>, start: &dyn Fn(BufferId) -> *mut u8) {
        for (batch, within) in pieces(positions, self.len(cut)) {
            let whole = MultiplyTask { batch, ..self.task(start) };
            let part = match cut {
                Cut::Rows => MultiplyTask { rows: within, ..whole },
                Cut::Depths => MultiplyTask { depths: within, ..whole },
            };
            for first in part.rows.clone().step_by(MAX_ROWS) {
                self.arch.dispatch(MultiplyTask { rows: first..part.rows.end.min(first + MAX_ROWS), ..part.clone() });
            }
        }
    }

    /// All of the first batch.
    fn task(&self, start: &dyn Fn(BufferId) -> *mut u8) -> MultiplyTask<'_> {
        let [a, c] = self.buffers.map(|buffer| Elements(start(buffer)));
        let b = Elements(self.packed().map_or(std::ptr::null_mut(), start));
        let [rows, panels, depths] = [self.rows[0].count(), self.panels.count(), self.depths.len()].map(|len| 0..len);
        MultiplyTask { multiply: self, a, b, c, batch: 0, rows, panels, depths }
    }
}

/// A block of `c` that no other task has, with the contract of `Routine::run`.
#[derive(Clone)]
struct MultiplyTask<'a> {
    multiply: &'a Multiply,
    a: Elements<u8>,
    b: Elements<u8>,
    c: Elements<u8>,
    batch: usize,
    rows: Range<usize>,
    panels: Range<usize>,
    /// `c` holds the sums of the depths before these.
    depths: Range<usize>,
}

impl WithSimd for MultiplyTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Multiply { right, rows, panels, .. } = self.multiply;
        // SAFETY: each is the lane of the panels.
        unsafe {
            match (right, panels.dtype()) {
                (Right::Coded(coded), _) if rows[0].count() <= FEW_ROWS => self.row_by_row(simd, coded),
                (_, DType::F32) => self.run::<S, f32>(simd),
                (_, DType::F64) => self.run::<S, f64>(simd),
                (_, DType::I8) => self.run::<S, [i8; 2]>(simd),
                (_, DType::U8) => self.run::<S, [u8; 2]>(simd),
                (_, dtype) => unreachable!("no panel is of {dtype}"),
            }
        }
    }
}

impl MultiplyTask<'_> {
    /// The starts of a row in `a` and in `c`.
    #[inline(always)]
    fn row<A: Copy, C: Copy>(&self, row: usize) -> (Elements<A>, Elements<C>) {
        let Multiply { batches, rows, .. } = self.multiply;
        let start = |side: usize| batches[side].at(self.batch) + rows[side].at(row);
        (self.a.cast().offset(start(0)), self.c.cast().offset(start(1)))
    }

    /// The strips of codes that some panels are made of.
    #[inline(always)]
    fn strips(&self, panels: Range<usize>) -> Range<usize> {
        let all = &self.multiply.panels;
        panels.start * all.vectors..(panels.end * all.vectors).min(all.columns().div_ceil(all.width / all.vectors))
    }

    /// # Safety
    /// `a` and `c` are f32.
    #[inline(always)]
    unsafe fn row_by_row<S: Simd>(&self, simd: S, coded: &Coded) {
        let lanes = <f32 as Lane<S>>::LANES;
        for row in self.rows.clone() {
            let (a, c) = self.row::<f32, f32>(row);
            // SAFETY: the offsets are those of a view of `a`.
            let factors = self.multiply.depths.iter().map(|&offset| unsafe { a.offset(offset).get(0) }).collect_vec();
            for strip in self.strips(self.panels.clone()) {
                let sums = [coded.times(simd, &factors, strip)];
                for (column, &sum) in (strip * lanes..self.multiply.panels.columns()).zip(bytemuck::cast_slice(&sums)) {
                    // SAFETY: these are the columns of the task's panels.
                    unsafe { c.set(column, sum) };
                }
            }
        }
    }

    /// # Safety
    /// `T` is the lane of the panels.
    #[inline(always)]
    unsafe fn run<S: Simd, T: Lane<S>>(&self, simd: S) {
        let Multiply { right, depths, panels, .. } = self.multiply;
        let coded = if let Right::Coded(coded) = right { Some(coded).filter(|_| T::ROUNDS) } else { None };
        let (height, span) = tile_shape(self.rows.len(), panels.run > 1);
        // A short last tile repeats the last row.
        let padded = (self.rows.start..).take(self.rows.len().next_multiple_of(height));
        let (a_rows, c_rows): (SmallVec<[_; 256]>, SmallVec<[_; 256]>) =
            padded.map(|row| self.row::<T::Left, T::Sum>(row.min(self.rows.end - 1))).unzip();
        let width = panels.width;
        let panel_len = depths.len() * width;
        let b = self.b.cast::<T>().skip(self.batch * panels.count() * panel_len);
        let panel_at = |panel: usize, k: usize| b.skip(panel * panel_len + k * width);
        let block = self.depths.len().div_ceil(self.depths.len().div_ceil(MAX_DEPTH)).next_multiple_of(BLOCK_UNIT);
        let blocks = self.depths.len().div_ceil(block);
        let mut decoded = vec![simd.splat_f32s(0.0); coded.map_or(0, |_| block * panels.vectors)];
        let mut wide_totals = Vec::new();
        let copies = height == TILE_ROWS && self.multiply.copies_left(self.panels.len());
        let mut copy = copies.then(|| LeftCopy::with_room(a_rows.len(), block));
        for (number, depths) in depths[self.depths.clone()].chunks(block).enumerate() {
            let copied_rows;
            let (a_rows, depths) = match &mut copy {
                Some(copy) => {
                    // SAFETY: the offsets are those of a view of `a`.
                    copied_rows = unsafe { copy.fill(&a_rows, depths) };
                    (&copied_rows, &copy.offsets[..depths.len()])
                }
                None => (&a_rows, depths),
            };
            let k = self.depths.start + number * block;
            let mut panel = self.panels.start;
            while panel < self.panels.end {
                let span = if panel + span <= self.panels.end && coded.is_none() { span } else { 1 };
                let mut b = panel_at(panel, k);
                let mut next = match panel + 1 < self.panels.end {
                    true => panel_at(panel + 1, k),
                    false => panel_at(self.panels.start, k + block),
                };
                if let Some(coded) = coded {
                    for (vector, strip) in self.strips(panel..panel + 1).enumerate() {
                        coded.decode(simd, strip, k..k + depths.len(), &mut decoded[vector..], panels.vectors);
                    }
                    b = Elements(decoded.as_mut_ptr().cast());
                    next = b;
                }
                for (position, (a, c)) in a_rows.chunks_exact(height).zip(c_rows.chunks_exact(height)).enumerate() {
                    // The first tiles each fetch a part of the next panel, and the rest ask for what they have.
                    let share = position * depths.len() * width / panels.vectors;
                    let tile = RegisterTile::<S, T> {
                        a,
                        depths,
                        b,
                        panel_len,
                        ahead: if position < panels.vectors { next.skip(share) } else { b },
                        c,
                        first_column: panel * width / panels.run,
                        rows: height.min(self.rows.len() - position * height),
                        columns: (span * width).min(panels.columns() - panel * width),
                        adds: k > 0 && !(T::ROUNDS && number > 0 && number % MAX_BLOCKS == 0),
                    };
                    // SAFETY: the offsets are those of views of `a` and `c`, and these panels have these rows.
                    unsafe {
                        match (height, span) {
                            _ if T::ROUNDS && panels.run > 1 => tile.run::<true, TILE_ROWS, 1>(simd, panels.vectors),
                            (1, 4) => tile.run::<false, 1, 4>(simd, panels.vectors),
                            (2, 2) => tile.run::<false, 2, 2>(simd, panels.vectors),
                            _ if tile.rows <= 4 => tile.run::<false, 4, 1>(simd, panels.vectors),
                            _ => tile.run::<false, TILE_ROWS, 1>(simd, panels.vectors),
                        }
                    }
                }
                panel += span;
            }
            if T::ROUNDS && blocks > MAX_BLOCKS && (number + 1 == blocks || (number + 1) % MAX_BLOCKS == 0) {
                // SAFETY: these are the task's rows.
                unsafe { self.carry(&c_rows[..self.rows.len()], &mut wide_totals) };
            }
        }
    }

    /// Adds the task's block of `c` to totals that start out empty, and rounds those back into it.
    ///
    /// # Safety
    /// `c_rows` are the starts of the task's rows of `c`.
    #[cold]
    unsafe fn carry<T: Element>(&self, c_rows: &[Elements<T>], totals: &mut Vec<f64>) {
        let panels = &self.multiply.panels;
        let column = |panel: usize| (panel * panels.width).min(panels.columns()) / panels.run;
        let columns = column(self.panels.start)..column(self.panels.end);
        totals.resize(c_rows.len() * columns.len(), 0.0);
        for ((row, column), total) in iproduct!(c_rows, columns).zip(totals) {
            // SAFETY: these are the columns of the task's panels.
            unsafe {
                *total += row.get(column).into().to_f64();
                row.set(column, T::from_scalar((*total).into()));
            }
        }
    }
}
