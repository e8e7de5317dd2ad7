//! Copies the right operand of a product into panels: `[batch, panel, depth, width]`, with zeros past the last column.
//!
//! A lane of bytes holds two depths, which one instruction multiplies and adds.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};
use pulp::Arch;

use super::{Context, Elements, Routine};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::{Layout, Reindexing};
use crate::exec::memory;
use crate::tensor::DType;

/// Rows are copied this many at a time, so that a transposed source is read in whole cache lines.
const ROWS: usize = 32;
/// The side of the squares that are moved at once.
const SQUARE: usize = 4;
/// The elements in a row of the widest panel.
const MAX_WIDTH: usize = 64;
/// The relative time of one step along the depth, for a panel of 1, 2, 3 and 4 vectors.
const STEP_TIMES: [usize; 4] = [4, 5, 7, 9];
/// Vectors run along the depth only if it fills so many.
const MIN_DEEP_VECTORS: usize = 4;

/// The form of a packed operand, and where it comes from.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Panels {
    /// The layouts of the source's batch, depth and columns.
    source: [Layout; 3],
    source_dtype: DType,
    /// The vectors in each row of a panel, and their elements in all.
    pub(super) vectors: usize,
    pub(super) width: usize,
    /// The depths in each vector. Above 1, a vector is of one column, and the layouts count its lanes as columns.
    pub run: usize,
    /// For bytes, the depths that lie side by side in the left operand. They pair up, and an odd one pairs with a 0.
    paired: Option<usize>,
}

impl Panels {
    /// The left operand has its depths side by side in runs of `dense_depths`.
    pub fn new(mut source: [Layout; 3], source_dtype: DType, dense_depths: usize, arch: Arch) -> Self {
        let (vector_bytes, most) = super::multiply::vector_shape(arch);
        let paired = source_dtype.is_byte().then_some(dense_depths);
        let lanes = (vector_bytes / source_dtype.widened().size().max(size_of::<i32>())).max(1);
        let [depth, columns] = [1, 2].map(|part| source[part].count());
        let mut run = 1;
        // A few columns would leave most lanes empty.
        if paired.is_none()
            && 2 * columns <= lanes
            && depth >= MIN_DEEP_VECTORS * lanes
            && dense_depths.is_multiple_of(lanes)
            && let shape = [depth / lanes, lanes]
            && let [Some(outer), Some(inner)] =
                [0, 1].map(|axis| source[1].reindexed(&shape, &Reindexing::pick(&shape, [axis])))
        {
            source[2] = Layout::new(0, source[2].runs().iter().chain(inner.runs()).copied());
            source[1] = outer;
            run = lanes;
        }
        let needed = source[2].count().div_ceil(lanes);
        // Wide panels are quicker, unless much of the last one is empty.
        let effort = |&vectors: &usize| needed.div_ceil(vectors) * STEP_TIMES[vectors - 1];
        let vectors = (1..=most).rev().min_by_key(effort).unwrap_or(1);
        Self { source, source_dtype, vectors, width: vectors * lanes, run, paired }
    }

    pub fn dtype(&self) -> DType {
        self.source_dtype.widened()
    }

    /// The dtype that the left operand must have.
    pub fn left_dtype(&self) -> DType {
        if self.paired.is_some() { DType::I16 } else { self.dtype() }
    }

    pub fn sum_dtype(&self) -> DType {
        if self.paired.is_some() { DType::I32 } else { self.dtype() }
    }

    /// The depths in one lane.
    pub(super) fn lane_depths(&self) -> usize {
        if self.paired.is_some() { 2 } else { 1 }
    }

    /// Whether a lane may hold a 0 for a depth that there is not. The left operand is then read one element further.
    pub fn has_spare_depths(&self) -> bool {
        self.paired.is_some_and(|dense| dense % 2 == 1)
    }

    /// For each row of a panel, the offset in a left operand whose depths have this layout.
    pub fn offsets(&self, depths: &Layout) -> Result<Vec<isize>> {
        memory::check_room(depths.count() * size_of::<isize>())?;
        let mut positions = memory::reserve(depths.count())?;
        depths.list_positions(&mut positions);
        (0..self.depth()).for_each(|row| positions[row] = positions[self.depths_of(row).start * self.run]);
        positions.truncate(self.depth());
        positions.shrink_to_fit();
        Ok(positions)
    }

    /// The rows of a panel.
    pub fn depth(&self) -> usize {
        let count = self.source[1].count();
        self.paired.map_or(count, |dense| count / dense * dense.div_ceil(2))
    }

    /// The source's depths that a row holds.
    fn depths_of(&self, row: usize) -> Range<usize> {
        let Some(dense) = self.paired else { return row..row + 1 };
        let start = row / dense.div_ceil(2) * dense;
        let within = row % dense.div_ceil(2) * 2;
        start + within..start + dense.min(within + 2)
    }

    pub fn columns(&self) -> usize {
        self.source[2].count()
    }

    /// The panels of one batch.
    pub(super) fn count(&self) -> usize {
        self.columns().div_ceil(self.width)
    }

    /// The elements in all.
    pub fn len(&self) -> usize {
        (self.source[0].count() * self.depth()).saturating_mul(self.count() * self.width * self.lane_depths())
    }
}

pub struct Pack {
    pub panels: Panels,
    pub source: BufferId,
    pub result: BufferId,
    /// The panels are not worth their memory between calls.
    pub repacks_every_run: bool,
}

impl Pack {
    /// # Safety
    /// As for `Routine::run`. `S` is the source's dtype, and `T` a lane, which is made of a row's first depth and its last.
    unsafe fn copy<S: Pod, T: Copy + Default>(&self, context: &Context, lane: impl Fn([S; 2], usize) -> T + Sync) {
        let [batches, depths, columns] = &self.panels.source;
        let depth = self.panels.depth();
        let count = self.panels.count();
        let width = self.panels.width;
        let blocks = depth.div_ceil(ROWS);
        // The source is read in the order that it lies in.
        let reads_rows = columns.runs().last().is_some_and(|run| run.stride == 1);
        context.for_ranges(batches.count() * count * blocks, ROWS * width / SQUARE, &|range| {
            for index in range {
                let (panel, block) = match reads_rows {
                    true => (index / (count * blocks) * count + index % count, index / count % blocks),
                    false => (index / blocks, index % blocks),
                };
                let from = context.elements::<S>(self.source).offset(batches.at(panel / count));
                let to = context.elements::<T>(self.result).skip((panel * depth + block * ROWS) * width);
                let rows = block * ROWS..depth.min((block + 1) * ROWS);
                let first = panel % count * width;
                let mut offsets = [0; MAX_WIDTH];
                let offsets = columns.positions_from(first, &mut offsets[..width.min(columns.count() - first)]);
                // SAFETY: the layouts are those of a view of the source, and each row of a panel is written once.
                unsafe {
                    if offsets.len() < width {
                        (0..rows.len() * width).for_each(|element| to.set(element, T::default()));
                    }
                    if self.panels.paired.is_none() {
                        let mut starts = [0; ROWS];
                        let starts = depths.positions_from(rows.start, &mut starts[..rows.len()]);
                        // The processor's own guesses do not follow so many short streams.
                        if reads_rows {
                            starts.iter().for_each(|&row| from.offset(row + offsets[0]).skip(width).prefetch(width));
                            to.skip(depth * width).prefetch(ROWS * width);
                        } else {
                            offsets
                                .iter()
                                .for_each(|&column| from.offset(starts[0] + column).skip(ROWS).prefetch(ROWS));
                            to.skip(ROWS * width).prefetch(ROWS * width);
                        }
                        copy_rows(from, [starts, offsets], to, width, |x| lane([x; 2], 1));
                        continue;
                    }
                    for (row, held) in rows.map(|row| self.panels.depths_of(row)).enumerate() {
                        let pair = [held.start, held.end - 1].map(|depth| from.offset(depths.at(depth)));
                        for (column, &offset) in offsets.iter().enumerate() {
                            to.set(row * width + column, lane(pair.map(|from| from.offset(offset).get(0)), held.len()));
                        }
                    }
                }
            }
        });
    }
}

/// Copies the elements at each sum of a row's offset and a column's to rows of this width.
/// Where the source is dense either way, it goes by squares, whose lines move as vectors.
///
/// # Safety
/// Those elements are readable, and those rows are this task's.
unsafe fn copy_rows<S: Pod, T: Copy>(
    from: Elements<S>,
    [rows, columns]: [&[isize]; 2],
    to: Elements<T>,
    width: usize,
    convert: impl Fn(S) -> T,
) {
    let is_dense = |offsets: &[isize]| offsets.windows(2).all(|pair| pair[1] == pair[0] + 1);
    let whole = |offsets: &[isize]| offsets.len() - offsets.len() % SQUARE;
    // SAFETY: the caller's.
    unsafe {
        let read = |row: usize, column: usize| from.offset(rows[row] + columns[column]).cast::<[S; SQUARE]>().get(0);
        let write = |row: usize, column: usize, line: [S; SQUARE]| {
            to.skip(row * width + column).cast().set(0, line.map(&convert));
        };
        let mut done = [0, 0];
        if is_dense(columns) {
            done = [rows.len(), whole(columns)];
            for row in 0..rows.len() {
                (0..done[1]).step_by(SQUARE).for_each(|column| write(row, column, read(row, column)));
            }
        } else if is_dense(rows) {
            done = [whole(rows), whole(columns)];
            for column in (0..done[1]).step_by(SQUARE) {
                for row in (0..done[0]).step_by(SQUARE) {
                    let square: [_; SQUARE] = std::array::from_fn(|next| read(row, column + next));
                    transposed(square).into_iter().zip(row..).for_each(|(line, row)| write(row, column, line));
                }
            }
        }
        for (row, &start) in rows.iter().enumerate() {
            for (column, &offset) in columns.iter().enumerate().skip(if row < done[0] { done[1] } else { 0 }) {
                to.set(row * width + column, convert(from.offset(start + offset).get(0)));
            }
        }
    }
}

#[inline(always)]
fn transposed<S: Pod>(square: [[S; SQUARE]; SQUARE]) -> [[S; SQUARE]; SQUARE] {
    #[cfg(target_arch = "x86_64")]
    if let Ok([mut a, mut b, mut c, mut d]) = bytemuck::try_cast::<_, [std::arch::x86_64::__m128; 4]>(square) {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
        return bytemuck::cast([a, b, c, d]);
    }
    std::array::from_fn(|position| square.map(|line| line[position]))
}

impl Routine for Pack {
    fn reads(&self) -> Vec<View> {
        vec![View { buffer: self.source, dtype: self.panels.source_dtype, layout: Layout::nested(&self.panels.source) }]
    }

    fn writes(&self) -> View {
        View::dense(self.result, self.panels.dtype(), self.panels.len())
    }

    unsafe fn run(&self, context: &Context) -> Result<()> {
        // SAFETY: the caller's, and each arm has the types of the source and the panels.
        unsafe {
            match self.panels.source_dtype {
                DType::F16 => self.copy(context, |[x, _], _| f16::to_f32(x)),
                DType::BF16 => self.copy(context, |[x, _], _| bf16::to_f32(x)),
                DType::F32 => self.copy(context, |[x, _]: [f32; 2], _| x),
                DType::F64 => self.copy(context, |[x, _]: [f64; 2], _| x),
                DType::I8 | DType::U8 => self.copy(context, |[x, y]: [u8; 2], held| [x, if held == 2 { y } else { 0 }]),
                DType::Bool | DType::I16 | DType::I32 | DType::I64 | DType::U16 | DType::U32 | DType::U64 => {
                    unreachable!("only floats and bytes are multiplied as matrices")
                }
            }
        }
        Ok(())
    }

    fn repeats(&self) -> bool {
        self.repacks_every_run
    }
}
