//! The form in which a product reads its right operand: panels of a few vectors' columns, each through all the depths.
//!
//! Packed panels lie as `[batch, panel, depth, width]`, with zeros past the last column. Others are read in place.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::instructions;
use crate::error::Result;
use crate::exec::layout::{Layout, Reindexing};
use crate::exec::memory;
use crate::tensor::{DType, Tensor};

/// The relative time of one step along the depth, for a panel of 1, 2, 3 and 4 vectors.
const STEP_TIMES: [usize; 4] = [4, 5, 7, 9];
/// Vectors run along the depth only if it fills so many.
const MIN_DEEP_VECTORS: usize = 4;
/// In place, rows that are longer than this spread a panel over many pages, so it may have only `SHALLOW` of them.
const LONGEST_ROW: usize = 128;
const SHALLOW: usize = 32;

/// What a lane of a panel holds. Bytes are packed as i8, so u8 have 128 taken off.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Packing {
    Floats,
    /// An f32 as bf16. Two vectors of them are the low and the high halves of one vector's words.
    Bf16,
    /// An f32 as f16.
    F16,
    /// Two depths, which are widened to meet i16.
    Pairs,
    /// Four depths, which meet u8. Two products are added in an i16, so what might overflow that is kept as `Excess`.
    Quads,
    /// Four depths, which meet u8 in one exact instruction.
    Vnni,
}

impl Packing {
    fn lane_depths(self) -> usize {
        match self {
            Self::Floats | Self::Bf16 | Self::F16 => 1,
            Self::Pairs => 2,
            Self::Quads | Self::Vnni => 4,
        }
    }
}

/// What the products' code needs to know of an instruction set.
pub struct VectorShape {
    bytes: usize,
    /// The most vectors of a tile's row that leave registers for the operands.
    most_in_row: usize,
    pub has_quads: bool,
    pub has_vnni: bool,
    pub has_f16: bool,
}

impl VectorShape {
    pub fn of(arch: Arch) -> Self {
        struct Probe;

        impl WithSimd for Probe {
            type Output = VectorShape;

            fn with_simd<S: Simd>(self, _: S) -> VectorShape {
                VectorShape {
                    bytes: size_of::<S::f32s>(),
                    most_in_row: if S::REGISTER_COUNT >= 32 { 4 } else { 2 },
                    has_quads: instructions::is_avx::<S>(),
                    has_vnni: instructions::has_vnni::<S>(),
                    has_f16: instructions::has_f16::<S>(),
                }
            }
        }
        arch.dispatch(Probe)
    }

    /// The sums in a vector, for products of this dtype.
    pub fn lanes(&self, dtype: DType) -> usize {
        (self.bytes / dtype.widened().size().max(size_of::<i32>())).max(1)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Panels {
    /// The layouts of the source's batch, depth and columns.
    pub(super) source: [Layout; 3],
    pub(super) source_dtype: DType,
    pub packing: Packing,
    /// The vectors in each row of a panel, and their lanes in all. Only plain floats may have an odd number.
    pub(super) vectors: usize,
    pub(super) width: usize,
    /// The depths in each vector. Above 1, a vector is of one column, and the layouts count its lanes as columns.
    pub run: usize,
    /// For bytes, the depths that lie side by side in the left operand. Zeros fill the last lane of each such stretch.
    dense_depths: usize,
    /// The rows of a panel.
    pub depth: usize,
    pub(super) pitches: Pitches,
    /// Whether they are read where the source has them.
    pub is_in_place: bool,
}

/// The lanes from one panel, one depth and one vector to the next.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pitches {
    pub panel: isize,
    pub depth: isize,
    pub vector: isize,
}

impl Panels {
    /// Packed panels. The left operand has its depths side by side in stretches of `dense_depths`.
    pub fn new(source: [Layout; 3], source_dtype: DType, packing: Packing, dense_depths: usize, arch: Arch) -> Self {
        let shape = VectorShape::of(arch);
        let is_missing = packing == Packing::Vnni && !shape.has_vnni || packing == Packing::F16 && !shape.has_f16;
        assert!(!is_missing, "the processor has the instructions of a packing");
        let lanes = shape.lanes(source_dtype);
        // A few columns would leave most lanes empty.
        let is_narrow = packing == Packing::Floats && 2 * source[2].count() <= lanes;
        let (source, run) = match is_narrow.then(|| deepened(&source, dense_depths, lanes)).flatten() {
            Some(deep) => (deep, lanes),
            None => (source, 1),
        };
        let needed = source[2].count().div_ceil(lanes);
        // Wide panels are quicker, unless much of the last one is empty.
        let effort = |&vectors: &usize| needed.div_ceil(vectors) * STEP_TIMES[vectors - 1];
        let step = if packing == Packing::Floats { 1 } else { 2 };
        let vectors = (1..=shape.most_in_row).rev().step_by(step).min_by_key(effort).expect("a row has a vector");
        let dense_depths = if source_dtype.is_byte() { dense_depths } else { 1 };
        let depth = source[1].count() / dense_depths * dense_depths.div_ceil(packing.lane_depths());
        let width = vectors * lanes;
        let pitches = Pitches { panel: (depth * width) as isize, depth: width as isize, vector: lanes as isize };
        Self { source, source_dtype, packing, vectors, width, run, dense_depths, depth, pitches, is_in_place: false }
    }

    /// Panels that need no copy: those of a matrix of f32 or f64 whose columns or depths are whole dense vectors.
    pub fn in_place(source: &[Layout; 3], dtype: DType, dense_depths: usize, arch: Arch) -> Option<Self> {
        let shape = VectorShape::of(arch);
        let lanes = shape.lanes(dtype);
        let ([depth], [columns], DType::F32 | DType::F64) = (source[1].runs(), source[2].runs(), dtype) else {
            return None;
        };
        let (source, run, vectors, vector_pitch) = match (depth.stride, columns.stride) {
            (pitch, 1) if pitch.unsigned_abs() <= LONGEST_ROW || depth.size <= SHALLOW => {
                let fills = |vectors: &usize| columns.size.is_multiple_of(vectors * lanes);
                (source.clone(), 1, (2..=shape.most_in_row).rfind(fills)?, lanes as isize)
            }
            (1, pitch) if lanes > 1 => (deepened(source, dense_depths, lanes)?, lanes, shape.most_in_row, pitch),
            _ => return None,
        };
        let pitches = Pitches {
            panel: vectors as isize * vector_pitch,
            depth: depth.stride * run as isize,
            vector: vector_pitch,
        };
        Some(Self {
            depth: source[1].count(),
            source,
            source_dtype: dtype,
            packing: Packing::Floats,
            vectors,
            width: vectors * lanes,
            run,
            dense_depths: 1,
            pitches,
            is_in_place: true,
        })
    }

    /// The lane at which a batch's first panel starts.
    pub(super) fn start_of(&self, batch: usize) -> isize {
        match self.is_in_place {
            true => self.source[0].at(batch) + self.source[1].offset + self.source[2].offset,
            false => (batch * self.count()) as isize * self.pitches.panel,
        }
    }

    /// All the elements that a product reads.
    pub(super) fn layout(&self) -> Layout {
        if self.is_in_place { Layout::nested(&self.source) } else { Layout::dense(self.len()) }
    }

    pub fn dtype(&self) -> DType {
        match self.packing {
            Packing::Floats => self.source_dtype.widened(),
            Packing::Bf16 => DType::BF16,
            Packing::F16 => DType::F16,
            Packing::Pairs | Packing::Quads | Packing::Vnni => DType::I8,
        }
    }

    /// The dtype that the left operand must have.
    pub fn left_dtype(&self) -> DType {
        match self.packing {
            Packing::Floats | Packing::Bf16 | Packing::F16 => self.source_dtype.widened(),
            Packing::Pairs => DType::I16,
            Packing::Quads | Packing::Vnni => DType::U8,
        }
    }

    pub fn sum_dtype(&self) -> DType {
        if self.source_dtype.is_byte() { DType::I32 } else { self.left_dtype() }
    }

    /// The depths in one lane.
    pub fn lane_depths(&self) -> usize {
        self.packing.lane_depths()
    }

    /// Whether a lane may hold zeros for depths that there are not. The left operand is then read that much further.
    pub fn has_spare_depths(&self) -> bool {
        !self.dense_depths.is_multiple_of(self.lane_depths())
    }

    /// For each row of a panel, the offset in a left operand whose depths have this layout.
    pub fn offsets(&self, depths: &Layout) -> Result<Vec<isize>> {
        memory::check_room(depths.count() * size_of::<isize>())?;
        let mut positions = memory::reserve(depths.count())?;
        depths.list_positions(&mut positions);
        (0..self.depth).for_each(|row| positions[row] = positions[self.depths_of(row).start * self.run]);
        positions.truncate(self.depth);
        positions.shrink_to_fit();
        Ok(positions)
    }

    /// The source's depths that a row holds.
    pub(super) fn depths_of(&self, row: usize) -> Range<usize> {
        let (dense, held) = (self.dense_depths, self.lane_depths());
        let start = row / dense.div_ceil(held) * dense;
        let within = row % dense.div_ceil(held) * held;
        start + within..start + dense.min(within + held)
    }

    pub fn columns(&self) -> usize {
        self.source[2].count()
    }

    /// The panels of one batch.
    pub fn count(&self) -> usize {
        self.columns().div_ceil(self.width)
    }

    /// The sum of each column of packed quads, as i32 `[batch, columns]`.
    pub fn column_sums(&self, packed: &[i8]) -> Tensor {
        let mut sums = Vec::new();
        for (panel, lanes) in packed.as_chunks::<4>().0.chunks(self.depth * self.width).enumerate() {
            let start = sums.len();
            sums.resize(start + self.width.min(self.columns() - panel % self.count() * self.width), 0i32);
            for row in lanes.chunks(self.width) {
                for (sum, lane) in sums[start..].iter_mut().zip(row) {
                    *sum = sum.wrapping_add(lane.iter().copied().map(i32::from).sum());
                }
            }
        }
        Tensor::new(&[self.source[0].count(), self.columns()], sums)
    }

    /// The elements in all, if they are packed.
    pub fn len(&self) -> usize {
        (self.source[0].count() * self.depth).saturating_mul(self.count() * self.width * self.lane_depths())
    }
}

/// The source with each vector's worth of depths counted as columns, if the left operand has them as vectors too.
fn deepened([batches, depths, columns]: &[Layout; 3], dense_depths: usize, lanes: usize) -> Option<[Layout; 3]> {
    if depths.count() < MIN_DEEP_VECTORS * lanes || !dense_depths.is_multiple_of(lanes) {
        return None;
    }
    let shape = [depths.count() / lanes, lanes];
    let [outer, inner] = [0, 1].map(|axis| depths.reindexed(&shape, &Reindexing::pick(&shape, [axis])));
    Some([batches.clone(), outer?, Layout::new(0, columns.runs().iter().chain(inner?.runs()).copied())])
}
