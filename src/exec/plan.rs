//! A schedule with a place in memory for each buffer, and the running of it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::bounds;
use super::buffer::{Buffer, BufferId, Home};
use super::context::{Context, Settings};
use super::memory;
use super::placement::{Spot, place};
use super::pool::{Pool, PooledBlock, PooledBlocks};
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
    /// The bytes of each returned buffer, and then those of the arena if there is one.
    block_bytes: Vec<usize>,
}

impl Plan {
    pub fn new(translation: Translation, backend: Backend) -> Result<Self> {
        let Translation { mut buffers, steps, outputs } = translation;
        steps.iter().try_for_each(|step| bounds::check_step(step, &buffers))?;
        let stages = schedule(steps, &mut buffers, backend);
        let (spots, arena_bytes) = place(&buffers, &stages);
        let returned: Vec<_> = (0..buffers.len()).filter(|&id| matches!(buffers[id].home, Home::Output)).collect();
        let arena = Some(arena_bytes).filter(|&bytes| bytes > 0);
        let block_bytes: Vec<_> = returned.iter().map(|&id| buffers[id].bytes()).chain(arena).collect();
        let scratch = stages.iter().map(Stage::scratch_bytes).max().unwrap_or(0);
        memory::check_room(block_bytes.iter().copied().fold(scratch, usize::saturating_add))?;
        Ok(Self { buffers, stages, outputs, returned, spots, block_bytes })
    }

    /// Runs on inputs that give the bindings that it was made for.
    pub fn run(&self, graph: &Graph, inputs: &[Tensor], settings: Settings, pool: &Arc<Pool>) -> Result<Vec<Tensor>> {
        let mut blocks = PooledBlocks::new();
        pool.take(&self.block_bytes, &mut blocks)?;
        let arena = blocks.get_mut(self.returned.len()).map_or(std::ptr::null_mut(), PooledBlock::as_mut_ptr);

        let mut unused_blocks = blocks.iter_mut();
        let mut starts = SmallVec::<[_; 64]>::with_capacity(self.buffers.len());
        for buffer in &self.buffers {
            starts.push(match &buffer.home {
                Home::Input(position) => start_of(inputs[*position].bytes(), buffer),
                Home::Constant(tensor) => start_of(tensor.bytes(), buffer),
                Home::Packed(block) => start_of((**block).as_ref(), buffer),
                Home::Temporary => arena,
                Home::Output => unused_blocks.next().expect("each output has a block").as_mut_ptr(),
            });
        }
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

        blocks.truncate(self.returned.len());
        let mut filled = SmallVec::<[_; 4]>::new();
        for (block, &bytes) in blocks.drain(..).zip(&self.block_bytes) {
            filled.push(block.into_bytes(bytes));
        }
        let mut tensors = Vec::with_capacity(self.outputs.len());
        for output in &self.outputs {
            let position = self.returned.partition_point(|&id| id < output.buffer);
            tensors.push(Tensor::from_bytes(output.dtype, &output.shape, filled[position].clone())?);
        }
        Ok(tensors)
    }
}

/// The start of a buffer that is only read.
fn start_of(bytes: &[u8], buffer: &Buffer) -> *mut u8 {
    assert_eq!(bytes.len(), buffer.bytes(), "a tensor has the size that it was planned with");
    bytes.as_ptr().cast_mut()
}
