//! Which values that pass through an `if` or a `while` are needed.
//!
//! Paddle carries every Python variable that a loop assigns. One that has no value before the loop starts as a 0-D
//! placeholder, whatever its shape.

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::program::{Block, Id, Operation, with_nested};

#[derive(Default)]
pub struct Liveness {
    /// What an op computes with, and the conditions.
    read: FxHashSet<Id>,
    /// Those, and whatever is passed on to them.
    needed: FxHashSet<Id>,
}

impl Liveness {
    pub fn of(ops: &[Operation]) -> Self {
        if ops.iter().all(|op| op.blocks.is_empty()) {
            return Self::default();
        }
        let mut read = FxHashSet::default();
        let mut sources = Vec::new();
        for op in with_nested(ops).filter(|op| op.name != "yield") {
            if op.blocks.is_empty() {
                read.extend(&op.inputs);
            }
            for block in &op.blocks {
                let is_loop = op.name == "while";
                let (condition, yielded) = block.yielded().split_at(block.yielded().len().min(is_loop.into()));
                read.extend(op.inputs.first().into_iter().chain(condition));
                for receivers in [&op.outputs, &block.arguments] {
                    let ids = || receivers.iter().map(|receiver| receiver.id);
                    sources.extend(ids().zip(yielded).chain(ids().zip(op.inputs.iter().skip(1))));
                }
            }
        }
        let sources = sources.into_iter().into_group_map();
        let mut needed = read.clone();
        let mut pending = sources.keys().copied().filter(|id| read.contains(id)).collect_vec();
        while let Some(id) = pending.pop() {
            pending.extend(sources.get(&id).into_iter().flatten().copied().filter(|&&source| needed.insert(source)));
        }
        Self { read, needed }
    }

    pub fn is_read(&self, id: Id) -> bool {
        self.read.contains(&id)
    }

    pub fn is_needed(&self, id: Id) -> bool {
        self.needed.contains(&id)
    }
}

impl Block {
    pub fn yielded(&self) -> &[Id] {
        self.ops.last().filter(|last| last.name == "yield").map_or(&[], |last| &last.inputs)
    }
}
