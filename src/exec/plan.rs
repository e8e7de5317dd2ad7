//! A schedule with a place in memory for each buffer, and the running of it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Backend;
use super::memory::{self, Pool};
use super::placement::{Spot, place};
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
    /// Where each temporary buffer is.
    spots: Vec<Spot>,
    arena_bytes: usize,
}

impl Plan {
    pub fn new(translation: Translation, backend: Backend) -> Result<Self> {
        let Translation { mut buffers, steps, outputs } = translation;
        let stages = schedule(steps, &mut buffers, backend);
        let (spots, arena_bytes) = place(&buffers, &stages);
        let returned = buffers.iter().filter(|buffer| matches!(buffer.home, Home::Output));
        memory::check_room(returned.map(Buffer::bytes).fold(arena_bytes, usize::saturating_add))?;
        Ok(Self { buffers, stages, outputs, spots, arena_bytes })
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
                Home::Temporary => arena_start,
                Home::Output => {
                    let mut loan = pool.lend(buffer.bytes())?;
                    let start = loan.as_mut_ptr();
                    returned.push((id, loan));
                    start
                }
            });
        }
        for (id, spot) in self.spots.iter().enumerate() {
            starts[id] = starts[spot.host.unwrap_or(id)].wrapping_add(spot.offset);
        }
        let context = Context { starts: &starts, seed, threads };
        for stage in &self.stages {
            // SAFETY: each start has its buffer's bytes behind it: `Graph::bind` has checked the inputs' types. Steps
            // write only temporaries and outputs, and `place` overlaps no two buffers that are live at once.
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
