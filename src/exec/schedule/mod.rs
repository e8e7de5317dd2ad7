//! Orders the steps, and fuses passes at two levels.
//!
//! `cluster` gathers passes that can take turns on one block of rows while it is in the cache, as `rows` decides. Within
//! such a group, `fuse` joins the passes that can be one loop. `group` and `nest` then compile and run them.

mod cluster;
mod fuse;
mod group;
mod nest;
mod prefetch;
mod rows;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::group::Group;
use super::Backend;
use super::buffer::{Buffer, BufferId, Home};
use super::row::{Kernel, Program};
use super::step::{Call, Step};

pub enum Stage {
    Group(Group),
    Call(Call),
}

impl Stage {
    /// Every buffer that it reads or writes, perhaps more than once.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Group(group) => group.buffers().collect(),
            Self::Call(call) => call.buffers().collect(),
        }
    }

    /// What it allocates while it runs.
    pub fn scratch_bytes(&self) -> usize {
        match self {
            Self::Group(_) => 0,
            Self::Call(call) => call.routine.scratch_bytes(),
        }
    }
}

/// What the stages of one plan are made with.
struct Scheduler<'a> {
    buffers: &'a mut Vec<Buffer>,
    backend: Backend,
    /// The layers of a model repeat, and so do their programs.
    kernels: FxHashMap<Program, Arc<Kernel>>,
    stages: Vec<Stage>,
}

/// The stages in the order that they run. It may add temporaries, and shrink those that one group keeps to itself.
pub fn schedule(steps: Vec<Step>, buffers: &mut Vec<Buffer>, backend: Backend) -> Vec<Stage> {
    let clusters = cluster::cluster(steps, buffers);
    // The one cluster that uses each temporary, if there is just one.
    let mut owners = vec![None; buffers.len()];
    let mut is_private: Vec<bool> = buffers.iter().map(|buffer| matches!(buffer.home, Home::Temporary)).collect();
    for (position, steps) in clusters.iter().enumerate() {
        for buffer in steps.iter().flat_map(Step::buffers) {
            is_private[buffer] &= *owners[buffer].get_or_insert(position) == position;
        }
    }
    let mut scheduler = Scheduler { buffers, backend, kernels: FxHashMap::default(), stages: Vec::new() };
    for steps in clusters {
        let mut passes = Vec::new();
        for step in steps {
            match step {
                Step::Pass(pass) => passes.push(pass),
                Step::Call(call) => scheduler.stages.push(Stage::Call(call)),
            }
        }
        scheduler.add_group(passes, &|buffer| is_private.get(buffer) == Some(&true));
    }
    scheduler.stages
}
