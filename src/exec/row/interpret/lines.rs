//! Runs a program that is one chain straight on its operands' memory, line by line. No value then passes through a tile.

use pulp::Simd;

use super::chain::Chain;
use super::compute::{Source, Splat};
use crate::exec::number::Number;
use crate::exec::row::{Access, Cursor, Id, Kind, RowOp, RowProgram};
use crate::ir::Reduce;
use crate::tensor::DType;

pub struct Lines {
    chain: Chain,
    /// What the chain finds in memory.
    in_place: Vec<(Id, Access)>,
    /// Each of these has a chunk of its own: loads that are the same along a line, totals of a line, and what the chain keeps.
    uniform: Vec<(Id, Access)>,
    totals: Vec<Total>,
    kept: Vec<Id>,
}

struct Total {
    id: Id,
    access: Access,
    op: Reduce,
    identity: f32,
}

impl Lines {
    /// `None` unless all is in f32, and dense or the same along a line.
    pub fn new(program: &RowProgram) -> Option<Self> {
        let (mut in_place, mut uniform, mut totals, mut chained) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let is_among = |places: &[(Id, Access)], id: Id| places.iter().any(|place| place.0 == id);
        for (id, inst) in program.insts.iter().enumerate() {
            let lane = |access: Access| program.operands[access.operand].lane;
            let is_taken = Chain::takes(program, id) || Chain::takes_on_lines(program, id);
            match inst.op {
                RowOp::Constant(_) => {}
                RowOp::Load(access) if access.dtype == DType::F32 && lane(access) == 0 => uniform.push((id, access)),
                RowOp::Load(access) if access.dtype == DType::F32 && lane(access) == 4 => in_place.push((id, access)),
                _ if !is_taken => return None,
                // The chain keeps the value there, which saves a link.
                RowOp::Store(access)
                    if !program.operands[access.operand].stream
                        && Chain::takes(program, inst.args[0])
                        && !is_among(&in_place, inst.args[0]) =>
                {
                    in_place.push((inst.args[0], access));
                    continue;
                }
                RowOp::Accumulate(op, access) if lane(access) == 0 => {
                    totals.push(Total { id, access, op, identity: op.identity(DType::F32).to_f64() as f32 });
                }
                RowOp::Store(access) | RowOp::Accumulate(_, access) | RowOp::Prefetch(access) => {
                    in_place.push((id, access))
                }
                _ => {}
            }
            chained.extend(is_taken.then_some(id));
        }
        let chain = Chain::new(program, &program.readers(), &chained, |id| is_among(&in_place, id));
        let kept = chain.kept().filter(|&id| !is_among(&in_place, id)).collect();
        Some(Self { kept, chain, in_place, uniform, totals })
    }

    /// Runs the first so many chunks of each line.
    ///
    /// # Safety
    /// As for `Kernel::run`. There is a source for each instruction, and those of the constants are set.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(
        &self,
        simd: S,
        cursors: &[Cursor],
        [chunks, lines]: [usize; 2],
        sources: &mut [Source],
        room: &mut Vec<Splat>,
    ) {
        let owners = (self.uniform.iter().map(|load| load.0)).chain(self.totals.iter().map(|total| total.id));
        let count = self.uniform.len() + self.totals.len() + self.kept.len();
        room.resize_with(count.max(room.len()), || Splat::of(0, Kind::F32));
        owners.chain(self.kept.iter().copied()).zip(room).for_each(|(id, chunk)| sources[id] = chunk.writable());
        for line in 0..lines {
            let at = |access: Access| {
                let Cursor { start, line: pitch } = cursors[access.operand];
                start.wrapping_offset(access.offset + line as isize * pitch)
            };
            self.in_place.iter().for_each(|&(id, access)| sources[id] = Source::dense(at(access)));
            // SAFETY: the caller's for the operands. Each chunk is this thread's, and has room for what repeats.
            unsafe {
                for &(id, access) in &self.uniform {
                    let block = std::slice::from_raw_parts_mut(sources[id].at(0).cast(), Chain::most_vectors::<S>());
                    block.fill(simd.splat_f32s(at(access).cast::<f32>().read_unaligned()));
                }
                for &Total { id, identity, .. } in &self.totals {
                    // Only sums go to f64, and the bits of their identity are 0 either way.
                    *sources[id].at(0).cast() = [simd.splat_f32s(identity); 2];
                }
                self.chain.run(simd, sources, chunks);
                for &Total { id, access, op, .. } in &self.totals {
                    let (to, from) = (at(access), sources[id].at(0));
                    match op {
                        Reduce::Sum if access.dtype == DType::F64 => combine_lanes::<S, f64>(to, from, f64::plus),
                        Reduce::Sum => combine_lanes::<S, f32>(to, from, f32::plus),
                        Reduce::Prod => combine_lanes::<S, f32>(to, from, f32::times),
                        Reduce::Max => combine_lanes::<S, f32>(to, from, f32::larger),
                        Reduce::Min => combine_lanes::<S, f32>(to, from, f32::smaller),
                    }
                }
            }
        }
    }
}

/// Combines as many elements as a vector of f32 has lanes into one more.
///
/// # Safety
/// Both are aligned elements of `T`, and the caller's to write.
#[inline(always)]
unsafe fn combine_lanes<S: Simd, T: Copy>(to: *mut u8, from: *mut u8, combine: impl Fn(T, T) -> T) {
    // SAFETY: the caller's.
    let (total, lanes) =
        unsafe { (&mut *to.cast::<T>(), std::slice::from_raw_parts_mut(from.cast::<T>(), S::F32_LANES)) };
    for half in [8, 4, 2, 1].into_iter().filter(|&half| half < S::F32_LANES) {
        (0..half).for_each(|lane| lanes[lane] = combine(lanes[lane], lanes[lane + half]));
    }
    *total = combine(*total, lanes[0]);
}
