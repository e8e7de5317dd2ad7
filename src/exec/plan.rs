//! A schedule with a place in memory for each buffer, and the running of it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::bounds;
use super::buffer::{Buffer, BufferId, Home};
use super::context::{Context, Settings};
use super::memory;
use super::placement::{Spot, place};
use super::pool::Pool;
use super::row::Backend;
use super::schedule::{Stage, schedule};
use super::translate::{Output, Translation};
use crate::error::Result;
use crate::ir::Graph;
use crate::tensor::Tensor;

pub struct Plan {
    buffers: Vec<Buffer>,
    stages: Vec<Stage>,
    outputs: Vec<Output>,
    /// The buffers that the caller gets, in order.
    returned: Vec<BufferId>,
    /// Where each temporary buffer is.
    spots: Vec<Spot>,
    arena_bytes: usize,
}

impl Plan {
    pub fn new(translation: Translation, backend: Backend) -> Result<Self> {
        let Translation { mut buffers, steps, outputs } = translation;
        steps.iter().try_for_each(|step| bounds::check_step(step, &buffers))?;
        let stages = schedule(steps, &mut buffers, backend);
        let (spots, arena_bytes) = place(&buffers, &stages);
        let returned: Vec<_> = (0..buffers.len()).filter(|&id| matches!(buffers[id].home, Home::Output)).collect();
        let held = returned.iter().map(|&id| buffers[id].bytes()).fold(arena_bytes, usize::saturating_add);
        let scratch = stages.iter().map(Stage::scratch_bytes).max().unwrap_or(0);
        memory::check_room(held.saturating_add(scratch))?;
        Ok(Self { buffers, stages, outputs, returned, spots, arena_bytes })
    }

    /// Runs on inputs that give the bindings that it was made for.
    pub fn run(&self, graph: &Graph, inputs: &[Tensor], settings: Settings, pool: &Arc<Pool>) -> Result<Vec<Tensor>> {
        let arena_bytes = Some(self.arena_bytes).filter(|&bytes| bytes > 0);
        let returned_bytes = self.returned.iter().map(|&id| self.buffers[id].bytes());
        let mut blocks = pool.take(arena_bytes.into_iter().chain(returned_bytes.clone()))?;
        let mut arena = arena_bytes.map(|_| blocks.remove(0));
        let arena_start = arena.as_mut().map_or(std::ptr::null_mut(), |arena| arena.as_mut_ptr());

        let mut unused_blocks = blocks.iter_mut();
        let start = |buffer: &Buffer| match &buffer.home {
            Home::Input(position) => start_of(inputs[*position].bytes(), buffer),
            Home::Constant(tensor) => start_of(tensor.bytes(), buffer),
            Home::Packed(block) => start_of((**block).as_ref(), buffer),
            Home::Temporary => arena_start,
            Home::Output => unused_blocks.next().expect("each output has a block").as_mut_ptr(),
        };
        let mut starts: SmallVec<[_; 64]> = self.buffers.iter().map(start).collect();
        for (id, spot) in self.spots.iter().enumerate() {
            starts[id] = starts[spot.host.unwrap_or(id)].wrapping_add(spot.offset);
        }

        let context = Context::new(&starts, settings);
        for stage in &self.stages {
            // SAFETY: each start has its buffer's bytes behind it. `bounds` has checked that the steps stay within
            // those and write only temporaries and outputs, and `place` overlaps no two buffers that are live at once.
            match stage {
                Stage::Group(group) => unsafe { group.run(&context) },
                Stage::Routine(call) => {
                    unsafe { call.routine.run(&context) }.map_err(|e| graph.blame(call.origin, e))?
                }
            }
            context.check_complete()?;
        }

        let filled: SmallVec<[_; 8]> =
            blocks.into_iter().zip(returned_bytes).map(|(block, bytes)| block.into_bytes(bytes)).collect();
        let tensor = |output: &Output| {
            let position = self.returned.partition_point(|&id| id < output.buffer);
            Tensor::from_bytes(output.dtype, &output.shape, filled[position].clone())
        };
        self.outputs.iter().map(tensor).collect()
    }
}

/// The start of a buffer that is only read.
fn start_of(bytes: &[u8], buffer: &Buffer) -> *mut u8 {
    assert_eq!(bytes.len(), buffer.bytes(), "a tensor has the size that it was planned with");
    bytes.as_ptr().cast_mut()
}
