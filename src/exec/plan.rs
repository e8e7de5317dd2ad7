//! A schedule with a place in memory for each buffer, and the running of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Backend;
use super::memory::{self, LINE, Pool};
use super::routine::Context;
use super::schedule::{Stage, schedule};
use super::step::{Buffer, Home};
use super::translate::{Output, Translation};
use crate::error::Result;
use crate::ir::Graph;
use crate::tensor::Tensor;

pub struct Plan {
    buffers: Vec<Buffer>,
    stages: Vec<Stage>,
    outputs: Vec<Output>,
    /// Where each temporary buffer is in the arena.
    offsets: Vec<usize>,
    arena_bytes: usize,
}

impl Plan {
    pub fn new(translation: Translation, backend: Backend) -> Result<Self> {
        let Translation { mut buffers, steps, outputs } = translation;
        let stages = schedule(steps, &mut buffers, backend);
        let (offsets, arena_bytes) = place(&buffers, &stages);
        let returned = buffers.iter().filter(|buffer| matches!(buffer.home, Home::Output));
        memory::check_room(returned.map(Buffer::bytes).fold(arena_bytes, usize::saturating_add))?;
        Ok(Self { buffers, stages, outputs, offsets, arena_bytes })
    }

    /// Runs on inputs that give the bindings that it was made for.
    pub fn run(
        &self,
        graph: &Graph,
        inputs: &[Tensor],
        seed: u64,
        threads: usize,
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensor>> {
        let mut arena = (self.arena_bytes > 0).then(|| pool.lend(self.arena_bytes)).transpose()?;
        let arena_start = arena.as_mut().map_or(std::ptr::null_mut(), |arena| arena.as_mut_ptr());
        let mut returned = SmallVec::<[_; 8]>::new();
        let mut starts = SmallVec::<[_; 64]>::with_capacity(self.buffers.len());
        for (id, buffer) in self.buffers.iter().enumerate() {
            starts.push(match &buffer.home {
                Home::Input(position) => inputs[*position].bytes().as_ptr().cast_mut(),
                Home::Constant(tensor) => tensor.bytes().as_ptr().cast_mut(),
                Home::Packed(block) => block.as_ptr().cast_mut(),
                Home::Temporary => arena_start.wrapping_add(self.offsets[id]),
                Home::Output => {
                    let mut loan = pool.lend(buffer.bytes())?;
                    let start = loan.as_mut_ptr();
                    returned.push((id, loan));
                    start
                }
            });
        }
        let context = Context { starts: &starts, seed, threads };
        for stage in &self.stages {
            // SAFETY: each start has its buffer's bytes behind it: `Graph::bind` has checked the inputs' types. Steps
            // write only temporaries and outputs, and `place` overlaps no two buffers that one stage uses.
            match stage {
                Stage::Group(group) => unsafe { group.run(&context) },
                Stage::Call(call) => unsafe { call.routine.run(&context) }.map_err(|e| graph.blame(call.origin, e))?,
            }
        }
        let returned: SmallVec<[_; 8]> =
            returned.into_iter().map(|(id, loan)| (id, loan.into_bytes(self.buffers[id].bytes()))).collect();
        let tensor = |output: &Output| {
            let position = returned.partition_point(|(id, _)| *id < output.buffer);
            Tensor::from_bytes(output.dtype, &output.shape, returned[position].1.clone())
        };
        self.outputs.iter().map(tensor).collect()
    }
}

/// Gives each temporary the smallest gap that is free from its first stage to its last. Also gives the total.
fn place(buffers: &[Buffer], stages: &[Stage]) -> (Vec<usize>, usize) {
    let is_temporary = |id: &usize| matches!(buffers[*id].home, Home::Temporary);
    let uses: Vec<Vec<_>> =
        stages.iter().map(|stage| stage.buffers().into_iter().filter(is_temporary).collect()).collect();
    let mut uses_left = vec![0; buffers.len()];
    uses.iter().flatten().for_each(|&id| uses_left[id] += 1);
    let size = |id: usize| buffers[id].bytes().max(1).next_multiple_of(LINE);
    let (mut offsets, mut arena) = (vec![None; buffers.len()], Arena::default());
    for ids in &uses {
        for &id in ids {
            offsets[id].get_or_insert_with(|| arena.take(size(id)));
        }
        for &id in ids {
            uses_left[id] -= 1;
            if let (0, Some(offset)) = (uses_left[id], offsets[id]) {
                arena.give_back(offset, size(id));
            }
        }
    }
    (offsets.into_iter().map(Option::unwrap_or_default).collect(), arena.peak)
}

#[derive(Default)]
struct Arena {
    /// The length of each gap below `end`, by its start. No two touch.
    gaps: BTreeMap<usize, usize>,
    end: usize,
    peak: usize,
}

impl Arena {
    fn take(&mut self, size: usize) -> usize {
        let best = self.gaps.iter().filter(|(_, len)| **len >= size).min_by_key(|(_, len)| **len);
        if let Some((&start, &len)) = best {
            self.gaps.remove(&start);
            self.gaps.extend((len > size).then_some((start + size, len - size)));
            return start;
        }
        let start = self.end;
        self.end = start.saturating_add(size);
        self.peak = self.peak.max(self.end);
        start
    }

    fn give_back(&mut self, mut start: usize, size: usize) {
        let mut end = start.saturating_add(size);
        end += self.gaps.remove(&end).unwrap_or(0);
        if let Some((&before, _)) = self.gaps.range(..start).next_back().filter(|(before, len)| *before + *len == start)
        {
            self.gaps.remove(&before);
            start = before;
        }
        if end == self.end {
            self.end = start;
        } else {
            self.gaps.insert(start, end - start);
        }
    }
}
