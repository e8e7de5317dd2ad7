//! A loop nest as a row program, and the outer loops around it.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::place::{Place, Position};
use super::prefetch::Prefetch;
use super::tiling::LONGEST_REDUCED_LINE;
use crate::exec::buffer::{BufferId, View};
use crate::exec::formula::Subterm;
use crate::exec::layout::{Extents, Layout, Strides};
use crate::exec::row::{Access, Cursor, Kernel, Kernels, Kind, RowBuilder, RowOp, RowOperand, RowProgram, Tiles};
use crate::exec::step::LoopNest;
use crate::tensor::DType;

/// Views of one buffer that start this near each other share a pointer.
const NEARBY_BYTES: usize = 1 << 28;

/// An operand of the program, in bytes.
struct Pointer {
    place: Place,
    offset: isize,
    strides: Strides,
    stream: bool,
}

pub struct CompiledNest {
    kernel: Arc<Kernel>,
    /// At least two: the last are the lines and the lanes.
    shape: Extents,
    pointers: Vec<Pointer>,
    /// The elements of the loop in each row of the group.
    row_len: usize,
    /// The most lanes of one call.
    longest: usize,
}

impl CompiledNest {
    /// `places` has the buffers that are not simply whole.
    pub fn new(
        kernels: &Kernels,
        nest: &LoopNest,
        rows: usize,
        places: &[Place],
        streamed: &[BufferId],
        prefetches: &[Prefetch],
    ) -> Self {
        let mut shape = nest.shape();
        shape.insert_many(0, std::iter::repeat_n(1, 2usize.saturating_sub(shape.len())));
        let mut operands = Operands { shape: &shape, places, streamed, pointers: Vec::new() };
        // Operands that advance along the lanes come first, where the JIT has registers for them.
        for view in nest.views().filter(|view| view.layout.runs().last().is_some_and(|run| run.stride != 0)) {
            operands.access(view);
        }
        let mut builder = RowBuilder::default();
        for prefetch in prefetches {
            builder.push(RowOp::Prefetch(operands.ahead(prefetch, nest.count)), Kind::F32, &[]);
        }
        let mut values = Vec::with_capacity(nest.terms.len());
        for (id, term) in nest.terms.iter().enumerate() {
            let kind = Kind::of(term.dtype());
            let value = match term {
                Subterm::Load(view) => builder.push(RowOp::Load(operands.access(view)), kind, &[]),
                Subterm::Constant(bits, _) => builder.push(RowOp::Constant(*bits), kind, &[]),
                Subterm::Apply(op, args, _) => {
                    let dtype = nest.terms[args[args.len() - 1]].dtype();
                    builder.apply(*op, dtype, &args.iter().map(|&arg| values[arg]).collect::<SmallVec<[_; 3]>>())
                }
            };
            values.push(value);
            for write in nest.writes.iter().filter(|write| write.term == id) {
                let access = operands.access(&write.view);
                let op = write.reduction.map_or(RowOp::Store(access), |op| RowOp::Accumulate(op, access));
                let stored_kind = Kind::of(access.dtype);
                // Only lanes that share a total are added before they are widened.
                if stored_kind != kind && !operands.lanes_share(access) {
                    let widened = builder.push(RowOp::Convert, stored_kind, &[value]);
                    builder.push(op, stored_kind, &[widened]);
                } else {
                    builder.push(op, kind, &[value]);
                }
            }
        }
        let pointers = operands.pointers;
        let lanes = shape.len() - 1;
        let operand = |p: &Pointer| RowOperand { lane: p.strides[lanes], stream: p.stream };
        let width = shape[lanes].next_power_of_two().min(RowProgram::WIDE);
        let program = builder.finish(pointers.iter().map(operand).collect(), width);
        let kernel = kernels.get(program);
        let longest =
            if nest.writes.iter().any(|write| write.reduction.is_some()) { LONGEST_REDUCED_LINE } else { usize::MAX };
        Self { kernel, shape, pointers, row_len: nest.count / rows, longest }
    }

    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.pointers.iter().map(|pointer| pointer.place.buffer)
    }

    /// # Safety
    /// The context's starts are those of the plan's buffers, and these rows are this thread's to compute.
    pub unsafe fn run(&self, position: &Position, rows: Range<usize>, tiles: &mut Tiles) {
        let mut at = rows.start * self.row_len;
        let end = rows.end * self.row_len;
        let rank = self.shape.len();
        let mut index = Extents::from_elem(0, rank);
        let mut cursors = SmallVec::<[_; 16]>::new();
        let shape = &self.shape[..];
        let index = &mut index[..];
        while at < end {
            let mut rest = at;
            for axis in (1..rank).rev() {
                index[axis] = rest % shape[axis];
                rest /= shape[axis];
            }
            index[0] = rest;
            let lanes = (shape[rank - 1] - index[rank - 1]).min(end - at).min(self.longest);
            let lines =
                if lanes == shape[rank - 1] { ((end - at) / lanes).min(shape[rank - 2] - index[rank - 2]) } else { 1 };
            cursors.clear();
            for pointer in &self.pointers {
                let reindexed: isize =
                    pointer.strides.iter().zip(&*index).map(|(stride, &i)| stride * i as isize).sum();
                let start = pointer.place.start(position).wrapping_offset(pointer.offset + reindexed);
                cursors.push(Cursor { start, line: pointer.strides[rank - 2] });
            }
            // SAFETY: these lanes of these lines are elements of the nest's views, within the caller's rows.
            unsafe { self.kernel.run(&mut cursors, lanes, lines, tiles) };
            at += lanes * lines;
        }
    }
}

/// The pointers of a program so far.
struct Operands<'a> {
    shape: &'a [usize],
    places: &'a [Place],
    streamed: &'a [BufferId],
    pointers: Vec<Pointer>,
}

impl Operands<'_> {
    fn access(&mut self, view: &View) -> Access {
        let place = Place::among(self.places, view.buffer);
        let size = view.dtype.size();
        self.share(place, view.layout.offset * size as isize, &view.layout, size, view.dtype)
    }

    fn lanes_share(&self, access: Access) -> bool {
        self.pointers[access.operand].strides.last() == Some(&0)
    }

    fn ahead(&mut self, prefetch: &Prefetch, count: usize) -> Access {
        // As dense elements, it has the simplest addresses.
        let dtype = DType::ALL.into_iter().find(|dtype| dtype.size() == prefetch.stride).unwrap_or(DType::U8);
        self.share(prefetch.place, prefetch.offset as isize, &Layout::dense(count), prefetch.stride, dtype)
    }

    fn share(&mut self, place: Place, offset: isize, layout: &Layout, size: usize, dtype: DType) -> Access {
        let mut strides = layout.strides(self.shape).expect("the shape is common");
        // A single lane is as good as a dense one.
        if self.shape.last() == Some(&1) {
            strides[self.shape.len() - 1] = 1;
        }
        strides.iter_mut().for_each(|stride| *stride *= size as isize);
        let is_near =
            |p: &Pointer| p.place == place && p.strides == strides && p.offset.abs_diff(offset) < NEARBY_BYTES;
        let operand = self.pointers.iter().position(is_near).unwrap_or_else(|| {
            self.pointers.push(Pointer { place, offset, strides, stream: self.streamed.contains(&place.buffer) });
            self.pointers.len() - 1
        });
        Access { operand, offset: offset - self.pointers[operand].offset, dtype }
    }
}
