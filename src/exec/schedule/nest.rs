//! A pass as a row program, and the outer loops around it.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Scheduler;
use super::prefetch::Prefetch;
use crate::exec::buffer::{BufferId, View};
use crate::exec::context::Context;
use crate::exec::formula::Term;
use crate::exec::layout::{Layout, Sizes, Strides};
use crate::exec::row::{Access, Builder, Kernel, Kind, Op, Operand, Program, Tiles};
use crate::exec::step::Pass;
use crate::tensor::DType;

/// Views of one buffer that start this near each other share a pointer.
const NEARBY_BYTES: usize = 1 << 28;

/// Where a buffer's first element is for a block: so many bytes further for each task, worker and row before it.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub buffer: BufferId,
    pub per_task: usize,
    pub per_worker: usize,
    pub per_row: isize,
}

/// The block that a thread is at.
pub struct Position<'a> {
    pub context: &'a Context<'a>,
    pub task: usize,
    pub worker: usize,
    pub row: usize,
}

impl Place {
    pub fn whole(buffer: BufferId) -> Self {
        Self { buffer, per_task: 0, per_worker: 0, per_row: 0 }
    }

    #[inline]
    pub fn start(&self, at: &Position) -> *mut u8 {
        let own = at.context.starts[self.buffer].wrapping_add(at.task * self.per_task + at.worker * self.per_worker);
        own.wrapping_offset(at.row as isize * self.per_row)
    }
}

/// An operand of the program, in bytes.
struct Pointer {
    place: Place,
    offset: isize,
    strides: Strides,
    stream: bool,
}

pub struct Nest {
    kernel: Arc<Kernel>,
    /// At least two: the last are the lines and the lanes.
    shape: Sizes,
    pointers: Vec<Pointer>,
    /// The elements of the loop in each row of the group.
    row_len: usize,
    /// The most lanes of one call.
    longest: usize,
}

impl Nest {
    /// Lines that are summed are cut to this length, so that no lane adds up very many elements.
    pub const LONGEST_FOLD: usize = 1 << 14;

    /// `places` has the buffers that are not simply whole.
    pub(super) fn new(
        scheduler: &mut Scheduler,
        pass: &Pass,
        rows: usize,
        places: &[Place],
        streamed: &[BufferId],
        prefetches: &[Prefetch],
    ) -> Self {
        let mut shape = pass.shape();
        shape.insert_many(0, std::iter::repeat_n(1, 2usize.saturating_sub(shape.len())));
        let mut operands = Operands { shape: &shape, places, streamed, pointers: Vec::new() };
        // Operands that move along the lanes come first, where the JIT has registers for them.
        for view in pass.views().filter(|view| view.layout.runs().last().is_some_and(|run| run.stride != 0)) {
            operands.access(view);
        }
        let mut builder = Builder::default();
        for prefetch in prefetches {
            builder.push(Op::Prefetch(operands.ahead(prefetch, pass.count)), Kind::F32, &[]);
        }
        let mut values = Vec::with_capacity(pass.terms.len());
        for (id, term) in pass.terms.iter().enumerate() {
            let kind = Kind::of(term.dtype());
            let value = match term {
                Term::Load(view) => builder.push(Op::Load(operands.access(view)), kind, &[]),
                Term::Constant(bits, _) => builder.push(Op::Constant(*bits), kind, &[]),
                Term::Apply(op, args, _) => {
                    let dtype = pass.terms[args[args.len() - 1]].dtype();
                    builder.apply(*op, dtype, &args.iter().map(|&arg| values[arg]).collect::<SmallVec<[_; 3]>>())
                }
            };
            values.push(value);
            for write in pass.writes.iter().filter(|write| write.term == id) {
                let access = operands.access(&write.view);
                let op = write.fold.map_or(Op::Store(access), |op| Op::Fold(op, access));
                let stored_kind = Kind::of(access.dtype);
                // Only lanes that share a total are added before they are widened.
                if stored_kind != kind && !operands.lanes_share(access) {
                    let widened = builder.push(Op::Convert, stored_kind, &[value]);
                    builder.push(op, stored_kind, &[widened]);
                } else {
                    builder.push(op, kind, &[value]);
                }
            }
        }
        let (pointers, [lines, lanes]) = (operands.pointers, [2, 1].map(|back| shape.len() - back));
        let operand = |p: &Pointer| Operand { lane: p.strides[lanes], line: p.strides[lines], stream: p.stream };
        let width = shape[lanes].next_power_of_two().min(Program::WIDE);
        let program = builder.finish(pointers.iter().map(operand).collect(), width);
        let backend = scheduler.backend;
        let kernel =
            scheduler.kernels.entry(program).or_insert_with_key(|program| Kernel::new(program, backend)).clone();
        let longest =
            if pass.writes.iter().any(|write| write.fold.is_some()) { Self::LONGEST_FOLD } else { usize::MAX };
        Self { kernel, shape, pointers, row_len: pass.count / rows, longest }
    }

    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.pointers.iter().map(|pointer| pointer.place.buffer)
    }

    /// # Safety
    /// The context's starts are those of the plan's buffers, and these rows are this thread's to compute.
    pub unsafe fn run(&self, position: &Position, rows: Range<usize>, tiles: &mut Tiles) {
        let (mut at, end, rank) = (rows.start * self.row_len, rows.end * self.row_len, self.shape.len());
        let (mut index, mut pointers) = (Sizes::from_elem(0, rank), SmallVec::<[_; 16]>::new());
        let (shape, index) = (&self.shape[..], &mut index[..]);
        while at < end {
            let mut rest = at;
            for axis in (1..rank).rev() {
                (index[axis], rest) = (rest % shape[axis], rest / shape[axis]);
            }
            index[0] = rest;
            let lanes = (shape[rank - 1] - index[rank - 1]).min(end - at).min(self.longest);
            let lines =
                if lanes == shape[rank - 1] { ((end - at) / lanes).min(shape[rank - 2] - index[rank - 2]) } else { 1 };
            pointers.clear();
            for pointer in &self.pointers {
                let moved: isize = pointer.strides.iter().zip(&*index).map(|(stride, &i)| stride * i as isize).sum();
                pointers.push(pointer.place.start(position).wrapping_offset(pointer.offset + moved));
            }
            // SAFETY: these lanes of these lines are elements of the pass's views, within the caller's rows.
            unsafe { self.kernel.run(&mut pointers, lanes, lines, tiles) };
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
        let place = self.places.iter().find(|place| place.buffer == view.buffer);
        let place = place.copied().unwrap_or(Place::whole(view.buffer));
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
