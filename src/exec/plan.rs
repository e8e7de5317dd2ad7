//! A schedule with a place in memory for each buffer, and the running of it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::bounds;
use super::buffer::{Buffer, BufferId, Home};
use super::context::{Context, Settings};
use super::memory;
use super::placement::{Spot, place};
use super::pool::{Pool, PooledBlock, PooledBlocks};
use super::row::Kernels;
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
    /// The buffer of each input that is read, and that input's position.
    inputs: Vec<(BufferId, usize)>,
    /// In a loop's body, the steps that need to run only once. Their outputs are further inputs.
    pub prelude: Option<Box<Plan>>,
}

/// A plan with memory to run in, as often as needed.
pub struct Frame<'p> {
    plan: &'p Plan,
    blocks: PooledBlocks,
    starts: SmallVec<[*mut u8; 64]>,
}

impl Plan {
    pub fn new(translation: Translation, kernels: &Kernels) -> Result<Self> {
        let Translation { mut buffers, steps, outputs } = translation;
        steps.iter().try_for_each(|step| bounds::check_step(step, &buffers))?;
        let stages = schedule(steps, &mut buffers, kernels);
        let (spots, arena_bytes) = place(&buffers, &stages);
        let returned: Vec<_> = (0..buffers.len()).filter(|&id| matches!(buffers[id].home, Home::Output)).collect();
        let arena = Some(arena_bytes).filter(|&bytes| bytes > 0);
        let block_bytes: Vec<_> = returned.iter().map(|&id| buffers[id].bytes()).chain(arena).collect();
        let scratch = stages.iter().map(Stage::scratch_bytes).max().unwrap_or(0);
        memory::check_room(block_bytes.iter().copied().fold(scratch, usize::saturating_add))?;
        let input = |(id, buffer): (_, &Buffer)| {
            if let Home::Input(position) = buffer.home { Some((id, position)) } else { None }
        };
        let inputs = buffers.iter().enumerate().filter_map(input).collect();
        Ok(Self { buffers, stages, outputs, returned, spots, block_bytes, inputs, prelude: None })
    }

    /// Runs on inputs that give the bindings that it was made for.
    pub fn run(&self, graph: &Graph, inputs: &[Tensor], settings: Settings, pool: &Arc<Pool>) -> Result<Vec<Tensor>> {
        let mut frame = self.frame(pool)?;
        frame.run(graph, |position| inputs[position].bytes(), settings)?;
        frame.into_outputs()
    }

    pub fn frame(&self, pool: &Arc<Pool>) -> Result<Frame<'_>> {
        let mut frame =
            Frame { plan: self, blocks: PooledBlocks::new(), starts: SmallVec::with_capacity(self.buffers.len()) };
        let Frame { blocks, starts, .. } = &mut frame;
        pool.take(&self.block_bytes, blocks)?;
        let arena = blocks.get_mut(self.returned.len()).map_or(std::ptr::null_mut(), PooledBlock::as_mut_ptr);
        let mut unused_blocks = blocks.iter_mut();
        for buffer in &self.buffers {
            starts.push(match &buffer.home {
                Home::Input(_) => std::ptr::null_mut(),
                Home::Constant(tensor) => start_of(tensor.bytes(), buffer),
                Home::Packed(block) => start_of((**block).as_ref(), buffer),
                Home::Temporary => arena,
                Home::Output => unused_blocks.next().expect("each output has a block").as_mut_ptr(),
            });
        }
        for (id, spot) in self.spots.iter().enumerate() {
            starts[id] = starts[spot.host.unwrap_or(id)].wrapping_add(spot.offset);
        }
        Ok(frame)
    }

    /// What a run takes of the pool.
    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.block_bytes.iter().sum()
    }

    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    fn block_of(&self, output: &Output) -> usize {
        self.returned.partition_point(|&id| id < output.buffer)
    }
}

impl Frame<'_> {
    /// Runs on the bytes of the input at each position.
    #[inline]
    pub fn run<'i>(&mut self, graph: &Graph, input: impl Fn(usize) -> &'i [u8], settings: Settings) -> Result<()> {
        for &(id, position) in &self.plan.inputs {
            self.starts[id] = start_of(input(position), &self.plan.buffers[id]);
        }
        let context = Context::new(&self.starts, settings);
        for stage in &self.plan.stages {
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
        Ok(())
    }

    /// The bytes that the last run gave an output.
    pub fn output(&self, position: usize) -> &[u8] {
        let block = self.plan.block_of(&self.plan.outputs[position]);
        &self.blocks[block].as_ref()[..self.plan.block_bytes[block]]
    }

    #[inline]
    pub fn into_outputs(mut self) -> Result<Vec<Tensor>> {
        let plan = self.plan;
        self.blocks.truncate(plan.returned.len());
        let mut filled = SmallVec::<[_; 4]>::new();
        for (block, &bytes) in self.blocks.drain(..).zip(&plan.block_bytes) {
            filled.push(block.into_bytes(bytes));
        }
        let mut tensors = Vec::with_capacity(plan.outputs.len());
        for output in &plan.outputs {
            tensors.push(Tensor::from_bytes(output.dtype, &output.shape, filled[plan.block_of(output)].clone())?);
        }
        Ok(tensors)
    }
}

/// The start of a buffer that is only read.
fn start_of(bytes: &[u8], buffer: &Buffer) -> *mut u8 {
    assert_eq!(bytes.len(), buffer.bytes(), "a tensor has the size that it was planned with");
    bytes.as_ptr().cast_mut()
}
