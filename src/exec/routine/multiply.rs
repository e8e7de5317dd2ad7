//! The matrix product: `c[row, column] = sum over k of a[rows(row) + depths[k]] * b[k, column]`.
//!
//! `a` is read one element at a time through offsets, so any strides will do, sliding windows among them, and it is
//! never copied. `b` comes in panels. A tile of six rows by one panel's width stays in registers. Fewer rows
//! take more panels at once, since a processor needs about eight independent sums to stay busy.

use std::ops::Range;

use bytemuck::Zeroable;
use itertools::{Itertools, iproduct};
use pulp::{Arch, Simd, WithSimd};
use smallvec::SmallVec;

use super::lanes::Lane;
use super::{Context, Elements, Panels, Routine};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Run};
use crate::exec::memory;
use crate::tensor::{DType, Element};

const TILE_ROWS: usize = 6;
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

pub struct Multiply {
    /// `a`, the panels of `b`, and `c`, whose columns are dense.
    pub buffers: [BufferId; 3],
    /// In `a` and in `c`.
    pub batches: [Layout; 2],
    pub rows: [Layout; 2],
    pub depths: Vec<isize>,
    pub panels: Panels,
    pub arch: Arch,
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
        let Self { buffers: [a, b, _], batches, rows, depths, panels, .. } = self;
        let (&first, &last) = depths.iter().minmax().into_option().expect("a product has a depth");
        let read_at_once = Run { size: panels.run * panels.lane_depths(), stride: 1 };
        let depth_ends = Layout::new(first, [Run { size: 2, stride: last - first }, read_at_once]);
        let layout = Layout::nested([&batches[0], &rows[0], &depth_ends]);
        let lanes = batches[0].count() * panels.count() * depths.len() * panels.width;
        vec![
            View { buffer: *a, dtype: panels.left_dtype(), layout },
            View::dense(*b, panels.dtype(), lanes * panels.lane_depths()),
        ]
    }

    fn writes(&self) -> View {
        let counts = |side: usize| [self.batches[side].count(), self.rows[side].count()];
        assert_eq!(counts(0), counts(1), "`a` and `c` have the same batches and rows");
        let columns = Layout::dense(self.panels.columns() / self.panels.run);
        let layout = Layout::nested([&self.batches[1], &self.rows[1], &columns]);
        View { buffer: self.buffers[2], dtype: self.panels.sum_dtype(), layout }
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        let batches = self.batches[0].count();
        let rows = self.rows[0].count();
        let panels = self.panels.count();
        let tiles = rows.div_ceil(TILE_ROWS);
        // Each element's sum has one order however the work is cut, so the cuts may depend on the threads.
        let products = (batches * rows * self.depths.len()).saturating_mul(panels * self.panels.width);
        let wanted = (products / TASK_PRODUCTS).clamp(1, TASKS_PER_THREAD * context.threads());
        let mut row_blocks = rows.div_ceil(MAX_ROWS);
        let panel_blocks = wanted.div_ceil(batches * row_blocks).min(panels);
        row_blocks = row_blocks.max(wanted.div_ceil(batches * panel_blocks).min(tiles.div_ceil(MIN_TASK_TILES)));
        context.for_each_task(batches * row_blocks * panel_blocks, &|task, _| {
            let part = |count: usize, block: usize, blocks: usize| count * block / blocks..count * (block + 1) / blocks;
            let tiles = part(tiles, task / panel_blocks % row_blocks, row_blocks);
            self.arch.dispatch(MultiplyTask {
                multiply: self,
                context,
                batch: task / (panel_blocks * row_blocks),
                rows: tiles.start * TILE_ROWS..rows.min(tiles.end * TILE_ROWS),
                panels: part(panels, task % panel_blocks, panel_blocks),
            });
        });
        Ok(())
    }
}

/// A block of `c` that no other task has, with the contract of `Routine::run`.
struct MultiplyTask<'a> {
    multiply: &'a Multiply,
    context: &'a Context<'a>,
    batch: usize,
    rows: Range<usize>,
    panels: Range<usize>,
}

impl WithSimd for MultiplyTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: each is the lane of the panels.
        unsafe {
            match self.multiply.panels.dtype() {
                DType::F32 => self.run::<S, f32>(simd),
                DType::F64 => self.run::<S, f64>(simd),
                DType::I8 => self.run::<S, [i8; 2]>(simd),
                DType::U8 => self.run::<S, [u8; 2]>(simd),
                dtype => unreachable!("no panel is of {dtype}"),
            }
        }
    }
}

impl MultiplyTask<'_> {
    /// # Safety
    /// `T` is the lane of the panels.
    #[inline(always)]
    unsafe fn run<S: Simd, T: Lane<S>>(&self, simd: S) {
        let Multiply { buffers, batches, rows, depths, panels, .. } = self.multiply;
        let a = self.context.elements::<T::Left>(buffers[0]).offset(batches[0].at(self.batch));
        let b = self.context.elements::<T>(buffers[1]);
        let c = self.context.elements::<T::Sum>(buffers[2]).offset(batches[1].at(self.batch));
        let (height, span) = tile_shape(self.rows.len(), panels.run > 1);
        // A short last tile repeats the last row.
        let mut a_rows = SmallVec::<[_; 256]>::new();
        let mut c_rows = SmallVec::<[_; 256]>::new();
        for position in 0..self.rows.len().next_multiple_of(height) {
            let row = (self.rows.start + position).min(self.rows.end - 1);
            a_rows.push(a.offset(rows[0].at(row)));
            c_rows.push(c.offset(rows[1].at(row)));
        }
        let width = panels.width;
        let block = depths.len().div_ceil(depths.len().div_ceil(MAX_DEPTH));
        let panel_at =
            |panel: usize, k: usize| b.skip(((self.batch * panels.count() + panel) * depths.len() + k) * width);
        let panel_len = depths.len() * width;
        let blocks = depths.len().div_ceil(block);
        let mut wide_totals = Vec::new();
        for (number, depths) in depths.chunks(block).enumerate() {
            let k = number * block;
            let mut panel = self.panels.start;
            while panel < self.panels.end {
                let span = if panel + span <= self.panels.end { span } else { 1 };
                let next = if panel + 1 < self.panels.end {
                    panel_at(panel + 1, k)
                } else {
                    panel_at(self.panels.start, k + block)
                };
                for (position, (a, c)) in a_rows.chunks_exact(height).zip(c_rows.chunks_exact(height)).enumerate() {
                    // The first tiles each fetch a part of the next panel, and the rest ask for what they have.
                    let ahead = if position < panels.vectors {
                        next.skip(position * depths.len() * width / panels.vectors)
                    } else {
                        panel_at(panel, k)
                    };
                    let tile = RegisterTile::<S, T> {
                        a,
                        depths,
                        b: panel_at(panel, k),
                        panel_len,
                        ahead,
                        c,
                        first_column: panel * width / panels.run,
                        rows: height.min(self.rows.len() - position * height),
                        columns: (span * width).min(panels.columns() - panel * width),
                        adds: if T::ROUNDS { number % MAX_BLOCKS > 0 } else { number > 0 },
                    };
                    // SAFETY: the offsets are those of views of `a` and `c`, and these panels have these rows.
                    unsafe {
                        match (height, span) {
                            _ if T::ROUNDS && panels.run > 1 => tile.run::<true, TILE_ROWS, 1>(simd, panels.vectors),
                            (1, 4) => tile.run::<false, 1, 4>(simd, panels.vectors),
                            (2, 2) => tile.run::<false, 2, 2>(simd, panels.vectors),
                            (..=4, _) => tile.run::<false, 4, 1>(simd, panels.vectors),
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

/// The rows of a tile, and the panels that it takes at once.
fn tile_shape(rows: usize, is_deep: bool) -> (usize, usize) {
    match rows {
        _ if is_deep => (TILE_ROWS, 1),
        1 => (1, 4),
        2 => (2, 2),
        3 | 4 | 7 | 8 | 16 => (4, 1),
        _ => (TILE_ROWS, 1),
    }
}

struct RegisterTile<'a, S: Simd, T: Lane<S>> {
    /// A tile with more rows than these repeats the last.
    a: &'a [Elements<T::Left>],
    depths: &'a [isize],
    b: Elements<T>,
    /// The elements from one panel to the next.
    panel_len: usize,
    /// What to prefetch, a vector for each step.
    ahead: Elements<T>,
    c: &'a [Elements<T::Sum>],
    first_column: usize,
    rows: usize,
    columns: usize,
    /// Whether `c` already holds the sums of the depths before.
    adds: bool,
}

impl<S: Simd, T: Lane<S>> RegisterTile<'_, S, T> {
    /// # Safety
    /// As for `sum`, with so many vectors.
    #[inline(always)]
    unsafe fn run<const DEEP: bool, const ROWS: usize, const PANELS: usize>(self, simd: S, vectors: usize) {
        // SAFETY: the caller's.
        unsafe {
            match vectors {
                1 => self.sum::<DEEP, ROWS, PANELS, 1>(simd),
                2 => self.sum::<DEEP, ROWS, PANELS, 2>(simd),
                3 if const { S::REGISTER_COUNT >= 32 } => self.sum::<DEEP, ROWS, PANELS, 3>(simd),
                4 if const { S::REGISTER_COUNT >= 32 } => self.sum::<DEEP, ROWS, PANELS, 4>(simd),
                _ => unreachable!("the panels were made for this instruction set"),
            }
        }
    }

    /// If it is `DEEP`, vectors run along the depths, and the lanes of each add up to one element of `c`.
    ///
    /// # Safety
    /// Each row of `a` is readable at each depth: a whole vector if it is `DEEP`, else an element. Each of `PANELS` panels
    /// of `b` has `VECTORS` vectors for each depth. The first `rows` rows of `c` are this task's to write, from
    /// `first_column` on, over what `columns` lanes give.
    #[inline(always)]
    unsafe fn sum<const DEEP: bool, const ROWS: usize, const PANELS: usize, const VECTORS: usize>(self, simd: S) {
        let a: [_; ROWS] = std::array::from_fn(|row| self.a[row.min(self.a.len() - 1)]);
        let b: [_; PANELS] = std::array::from_fn(|panel| self.b.skip(panel * self.panel_len));
        let c = self.c.iter().map(|row| row.skip(self.first_column));
        let mut sums = [[[T::Vector::zeroed(); VECTORS]; PANELS]; ROWS];
        // SAFETY: the caller's.
        unsafe {
            for (k, &offset) in self.depths.iter().enumerate() {
                if PANELS == 1 {
                    memory::prefetch(self.ahead.skip(k * T::LANES).0.cast());
                }
                for (panel, b) in b.iter().enumerate() {
                    let mut row = [T::Vector::zeroed(); VECTORS];
                    for (vector, lanes) in row.iter_mut().enumerate() {
                        *lanes = T::load(simd, b.skip((k * VECTORS + vector) * T::LANES));
                    }
                    for (sums, a) in sums.iter_mut().zip(a) {
                        let a = a.offset(offset);
                        let a = if DEEP { a.cast().get(0) } else { T::splat(simd, a) };
                        for (sum, b) in sums[panel].iter_mut().zip(row) {
                            *sum = T::mul_add(simd, a, b, *sum);
                        }
                    }
                }
            }
            if !DEEP && self.rows == ROWS && self.columns == PANELS * VECTORS * T::LANES {
                for (row, sums) in sums.into_iter().enumerate() {
                    let c = self.c[row].skip(self.first_column).cast::<T::Vector>();
                    for (panel, sums) in sums.into_iter().enumerate() {
                        for (vector, sum) in (panel * VECTORS..).zip(sums) {
                            c.set(vector, if self.adds { T::add_lanes(simd, c.get(vector), sum) } else { sum });
                        }
                    }
                }
                return;
            }
            let spilt = sums;
            for (sums, c) in spilt.iter().zip(c).take(self.rows) {
                let sums = sums.as_flattened();
                let write = |column, sum| c.set(column, if self.adds { T::add(c.get(column), sum) } else { sum });
                if DEEP {
                    let used = &sums[..self.columns / T::LANES];
                    for (column, &lanes) in used.iter().enumerate() {
                        write(column, T::total(simd, lanes));
                    }
                } else {
                    for (column, &sum) in bytemuck::cast_slice::<_, T::Sum>(sums)[..self.columns].iter().enumerate() {
                        write(column, sum);
                    }
                }
            }
        }
    }
}
