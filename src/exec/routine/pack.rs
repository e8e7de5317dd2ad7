//! Copies the right operand of a product into panels.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};

use super::{Context, Elements, Packing, Panels, Routine};
use crate::error::Result;
use crate::exec::buffer::{BufferId, View};
use crate::exec::layout::Layout;
use crate::tensor::DType;

/// Rows are copied this many at a time, so that a transposed source is read in whole cache lines.
const ROWS: usize = 32;
/// The side of the squares that are moved at once.
const SQUARE: usize = 4;
/// The lanes in a row of the widest panel.
const MAX_WIDTH: usize = 64;

pub struct Pack {
    pub panels: Panels,
    pub source: BufferId,
    pub result: BufferId,
    /// The panels are not worth their memory between calls.
    pub repacks_every_run: bool,
}

/// Some rows of one panel, which are one task's to write.
struct Piece<'a> {
    /// The start of its batch in the source.
    from: isize,
    /// Its first lane in the result.
    to: usize,
    rows: Range<usize>,
    /// The offset of each column that there is.
    columns: &'a [isize],
}

impl Pack {
    /// Whether neighbouring columns are neighbours in the source.
    fn reads_rows(&self) -> bool {
        self.panels.source[2].runs().last().is_some_and(|run| run.stride == 1)
    }

    /// Shares out the pieces, in the order that the source lies in, with zeros past their last column.
    ///
    /// # Safety
    /// As for `Routine::run`.
    unsafe fn for_pieces(&self, context: &Context, copy: &(dyn Fn(Piece) + Sync)) {
        let Panels { source: [batches, _, columns], width, .. } = &self.panels;
        let (depth, count, width) = (self.panels.depth, self.panels.count(), *width);
        let row_bytes = width * self.panels.lane_depths() * self.panels.dtype().size();
        let blocks = depth.div_ceil(ROWS);
        context.for_ranges(batches.count() * count * blocks, ROWS * width / SQUARE, &|range| {
            for index in range {
                let (panel, block) = match self.reads_rows() {
                    true => (index / (count * blocks) * count + index % count, index / count % blocks),
                    false => (index / blocks, index % blocks),
                };
                let rows = block * ROWS..depth.min((block + 1) * ROWS);
                let first_row = panel * depth + rows.start;
                let first = panel % count * width;
                let mut offsets = [0; MAX_WIDTH];
                let columns = columns.positions_from(first, &mut offsets[..width.min(columns.count() - first)]);
                if columns.len() < width {
                    let start = context.elements::<u8>(self.result).skip(first_row * row_bytes);
                    // SAFETY: each row of a panel is in one piece.
                    unsafe { start.0.write_bytes(0, rows.len() * row_bytes) };
                }
                copy(Piece { from: batches.at(panel / count), to: first_row * width, rows, columns });
            }
        });
    }

    /// # Safety
    /// As for `Routine::run`. `S` is the source's dtype, and `T` that of the panels.
    unsafe fn copy_floats<S: Pod, T: Copy>(&self, context: &Context, convert: impl Fn(S) -> T + Sync) {
        let (depth, width) = (self.panels.depth, self.panels.width);
        let copy = |Piece { from, to, rows, columns }: Piece| {
            let from = context.elements::<S>(self.source).offset(from);
            let to = context.elements::<T>(self.result).skip(to);
            let mut starts = [0; ROWS];
            let starts = self.panels.source[1].positions_from(rows.start, &mut starts[..rows.len()]);
            // The processor's own guesses do not follow so many short streams.
            if self.reads_rows() {
                starts.iter().for_each(|&row| from.offset(row + columns[0]).skip(width).prefetch(width));
                to.skip(depth * width).prefetch(ROWS * width);
            } else {
                columns.iter().for_each(|&column| from.offset(starts[0] + column).skip(ROWS).prefetch(ROWS));
                to.skip(ROWS * width).prefetch(ROWS * width);
            }
            // SAFETY: the layouts are those of a view of the source, and the piece is this task's.
            unsafe {
                copy_rows(from, [starts, columns], to, width, &convert);
                if self.panels.packing == Packing::Bf16 {
                    interleave(
                        std::slice::from_raw_parts_mut(to.0.cast(), rows.len() * width),
                        width / self.panels.vectors,
                    );
                }
            }
        };
        // SAFETY: the caller's.
        unsafe { self.for_pieces(context, &copy) };
    }

    /// # Safety
    /// As for `Routine::run`, on bytes of which a lane holds so many.
    unsafe fn copy_bytes<const DEPTHS: usize>(&self, context: &Context) {
        let flip = if self.panels.source_dtype == DType::U8 { 128 } else { 0 };
        let copy = |Piece { from, to, rows, columns }: Piece| {
            let from = context.elements::<u8>(self.source).offset(from);
            let mut to = context.elements::<[u8; DEPTHS]>(self.result).skip(to);
            for held in rows.map(|row| self.panels.depths_of(row)) {
                let depth = |place: usize| self.panels.source[1].at((held.start + place).min(held.end - 1));
                let starts: [_; DEPTHS] = std::array::from_fn(|place| from.offset(depth(place)));
                let masks: [u8; DEPTHS] = std::array::from_fn(|place| if place < held.len() { u8::MAX } else { 0 });
                for (column, &offset) in columns.iter().enumerate() {
                    // SAFETY: the layouts are those of a view of the source, and the piece is this task's.
                    unsafe {
                        let byte = |place: usize| (starts[place].offset(offset).get(0) ^ flip) & masks[place];
                        to.set(column, std::array::from_fn(byte));
                    }
                }
                to = to.skip(self.panels.width);
            }
        };
        // SAFETY: the caller's.
        unsafe { self.for_pieces(context, &copy) };
    }
}

/// Shuffles each two vectors of so many lanes into one another.
fn interleave(halves: &mut [u16], lanes: usize) {
    let mut copy = [0; ROWS * MAX_WIDTH];
    copy[..halves.len()].copy_from_slice(halves);
    for (words, vectors) in halves.as_chunks_mut().0.chunks_mut(lanes).zip(copy.chunks(2 * lanes)) {
        let (low, high) = vectors.split_at(lanes);
        words.iter_mut().zip(low.iter().zip(high)).for_each(|(word, (&low, &high))| *word = [low, high]);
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
            match (self.panels.source_dtype, self.panels.packing) {
                (DType::F16, Packing::F16) | (DType::BF16, Packing::Bf16) => self.copy_floats(context, |x: u16| x),
                (DType::F32, Packing::Bf16) => self.copy_floats(context, |x: u32| (x >> 16) as u16),
                (DType::F32, Packing::F16) => self.copy_floats(context, f16::from_f32),
                (DType::F16, Packing::Floats) => self.copy_floats(context, f16::to_f32),
                (DType::BF16, Packing::Floats) => self.copy_floats(context, bf16::to_f32),
                (DType::F32, Packing::Floats) => self.copy_floats(context, |x: f32| x),
                (DType::F64, Packing::Floats) => self.copy_floats(context, |x: f64| x),
                (DType::I8 | DType::U8, Packing::Pairs) => self.copy_bytes::<2>(context),
                (DType::I8 | DType::U8, Packing::Quads | Packing::Vnni) => self.copy_bytes::<4>(context),
                (dtype, _) => unreachable!("{dtype} is not packed so"),
            }
        }
        Ok(())
    }

    fn repeats(&self) -> bool {
        self.repacks_every_run
    }
}
