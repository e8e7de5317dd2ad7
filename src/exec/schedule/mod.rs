//! Orders the steps, and fuses nests at two levels.
//!
//! `cluster` gathers nests that can take turns on one block of rows while it is in the cache, as `rows` decides. Within
//! such a group, `fuse` joins the nests that can be one loop. `assemble` then compiles a `group`, which runs.

mod assemble;
mod cluster;
mod fuse;
mod group;
mod nest;
mod place;
mod prefetch;
mod rows;
mod tiling;

use self::assemble::Assembler;
use self::group::Group;
use super::buffer::{Buffer, BufferId, Home};
use super::row::Kernels;
use super::step::{LoopNest, RoutineCall, Step};
use crate::ir::Origin;

pub enum Stage {
    Group(Group),
    Routine(RoutineCall),
}

impl Stage {
    /// Every buffer that it reads or writes, perhaps more than once.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Group(group) => group.buffers().collect(),
            Self::Routine(call) => call.buffers().collect(),
        }
    }

    /// What it allocates while it runs.
    pub fn scratch_bytes(&self) -> usize {
        match self {
            Self::Group(_) => 0,
            Self::Routine(call) => call.routine.scratch_bytes(),
        }
    }
}

/// The stages in the order that they run. It may add temporaries, and shrink those that one group keeps to itself.
pub fn schedule(steps: Vec<Step>, buffers: &mut Vec<Buffer>, kernels: &Kernels) -> Vec<Stage> {
    let clusters = cluster::cluster(steps, buffers);
    // The one cluster that uses each temporary, if there is just one.
    let mut owners = vec![None; buffers.len()];
    let mut is_private: Vec<bool> = buffers.iter().map(|buffer| matches!(buffer.home, Home::Temporary)).collect();
    for (position, steps) in clusters.iter().enumerate() {
        for buffer in steps.iter().flat_map(Step::buffers) {
            is_private[buffer] &= *owners[buffer].get_or_insert(position) == position;
        }
    }
    let shared = buffers.iter().zip(&is_private).filter(|(_, is_private)| !**is_private);
    let plan_bytes = shared.map(|(buffer, _)| buffer.bytes()).fold(0, usize::saturating_add);
    let mut assembler = Assembler { buffers, kernels, plan_bytes };
    let mut stages = Vec::new();
    for steps in clusters {
        let mut nests = Vec::new();
        let is_alone = steps.len() == 1;
        for step in steps {
            match step {
                // By itself, a product has better ways to share out its work.
                Step::Nest(LoopNest { product: Some(product), .. }) if is_alone => {
                    stages.push(Stage::Routine(RoutineCall { routine: product.multiply, origin: Origin::default() }));
                }
                Step::Nest(nest) => nests.push(nest),
                Step::Routine(call) => stages.push(Stage::Routine(call)),
            }
        }
        let groups = assembler.groups(nests, &|buffer| is_private.get(buffer) == Some(&true));
        stages.extend(groups.into_iter().map(Stage::Group));
    }
    stages
}
