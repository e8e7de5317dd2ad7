//! Keeps blocks of memory between runs, since fresh pages cost more than most arithmetic.
//!
//! It keeps no more than the next runs are likely to use, however many outputs the caller once held.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use smallvec::SmallVec;

use super::memory::{Block, CACHE_LINE};
use crate::error::Result;
use crate::process::fork;

/// So much may always be idle.
const SPARE_BYTES: usize = 64 << 20;
/// Beyond that, so many times the most that one recent run took: callers overlap, and hold on to the last outputs.
const RUNS_KEPT: usize = 2;
/// A run is recent for at least so many further runs, and at most twice as many.
const RUNS_IN_PERIOD: usize = 32;
const MAX_IDLE_BLOCKS: usize = 1024;
/// Lengths are rounded up to one of so many, but by no more than these bytes.
const LENGTHS_PER_DOUBLING: usize = 4;
const MAX_ROUNDING: usize = 1 << 18;

#[derive(Default)]
pub struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    /// Oldest first.
    blocks: VecDeque<Block>,
    bytes: usize,
    runs: usize,
    /// The most bytes that one run took, in this period and in the one before.
    demands: [usize; 2],
}

/// A block that goes back to its pool when it is dropped.
pub struct PooledBlock {
    block: Option<Block>,
    pool: Weak<Pool>,
}

pub type PooledBlocks = SmallVec<[PooledBlock; 4]>;

impl Pool {
    /// Appends the blocks for one run. Each has at least the length that is asked for, and at most about twice that.
    pub fn take(self: &Arc<Self>, lengths: &[usize], taken: &mut PooledBlocks) -> Result<()> {
        fork::with_lock(&self.0, |idle| {
            let mut bytes = 0;
            for &len in lengths {
                let block = idle.take(len)?;
                bytes += block.len();
                taken.push(PooledBlock { block: Some(block), pool: Arc::downgrade(self) });
            }
            idle.record_run(bytes);
            Ok(())
        })
    }
}

impl Idle {
    fn take(&mut self, len: usize) -> Result<Block> {
        // With few lengths in use, a tensor that grows from run to run finds its last block again.
        let len =
            len.next_multiple_of((len.next_power_of_two() / LENGTHS_PER_DOUBLING / 2).clamp(CACHE_LINE, MAX_ROUNDING));
        // The newest of equals is the likeliest to be in the cache.
        let lengths = self.blocks.iter().map(Block::len).enumerate().rev();
        let fitting = lengths.filter(|(_, found)| (len..=2 * len).contains(found));
        let best = fitting.clone().find(|&(_, found)| found == len).or_else(|| fitting.min_by_key(|&(_, found)| found));
        if let Some(block) = best.and_then(|(position, _)| self.blocks.remove(position)) {
            self.bytes -= block.len();
            return Ok(block);
        }
        // The new block can serve in place of one that it has outgrown.
        let outgrown = self.blocks.iter().position(|block| (len / 2..len).contains(&block.len()));
        self.bytes -= outgrown.and_then(|position| self.blocks.remove(position)).map_or(0, |block| block.len());
        self.trim_to(SPARE_BYTES);
        Block::new(len)
    }

    fn put_back(&mut self, block: Block) {
        self.bytes += block.len();
        self.blocks.push_back(block);
        self.trim_to(SPARE_BYTES + RUNS_KEPT * self.demands[0].max(self.demands[1]));
    }

    fn record_run(&mut self, bytes: usize) {
        self.runs += 1;
        if self.runs.is_multiple_of(RUNS_IN_PERIOD) {
            self.demands = [0, self.demands[0]];
        }
        self.demands[0] = self.demands[0].max(bytes);
    }

    fn trim_to(&mut self, bytes: usize) {
        while (self.bytes > bytes || self.blocks.len() > MAX_IDLE_BLOCKS)
            && let Some(oldest) = self.blocks.pop_front()
        {
            self.bytes -= oldest.len();
        }
    }
}

impl PooledBlock {
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.block.as_mut().map_or(std::ptr::null_mut(), Block::as_mut_ptr)
    }

    /// Its first `len` bytes. The block goes back once nobody holds them.
    pub fn into_bytes(self, len: usize) -> Bytes {
        let mut bytes = Bytes::from_owner(self);
        bytes.truncate(len);
        bytes
    }
}

impl AsRef<[u8]> for PooledBlock {
    fn as_ref(&self) -> &[u8] {
        self.block.as_ref().map_or(&[], Block::as_ref)
    }
}

impl AsMut<[u8]> for PooledBlock {
    fn as_mut(&mut self) -> &mut [u8] {
        self.block.as_mut().map_or(&mut [], Block::as_mut)
    }
}

impl Drop for PooledBlock {
    fn drop(&mut self) {
        if let Some((pool, block)) = self.pool.upgrade().zip(self.block.take()) {
            fork::with_lock(&pool.0, |idle| idle.put_back(block));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn take(pool: &Arc<Pool>, bytes: usize) -> PooledBlocks {
        let mut blocks = PooledBlocks::new();
        pool.take(&[bytes], &mut blocks).unwrap();
        blocks
    }

    fn idle_bytes(pool: &Pool) -> usize {
        pool.0.lock().unwrap().bytes
    }

    #[test]
    fn outputs_that_were_held_together_are_freed() {
        let pool = Arc::<Pool>::default();
        drop(Vec::from_iter((0..100).map(|_| take(&pool, 4 * MIB))));
        assert_eq!(idle_bytes(&pool), 72 * MIB);
    }

    #[test]
    fn a_growing_output_leaves_one_block() {
        let pool = Arc::<Pool>::default();
        (10..=100).for_each(|tokens| drop(take(&pool, tokens * 1000)));
        assert_eq!(idle_bytes(&pool), 112 << 10);
    }

    #[test]
    fn a_large_block_is_kept_until_only_small_runs_are_recent() {
        let pool = Arc::<Pool>::default();
        let run = |bytes: usize| drop(take(&pool, bytes));
        run(MIB);
        run(100 * MIB);
        (0..RUNS_IN_PERIOD).for_each(|_| run(MIB));
        assert_eq!(idle_bytes(&pool), 101 * MIB);
        (0..RUNS_IN_PERIOD).for_each(|_| run(MIB));
        assert_eq!(idle_bytes(&pool), MIB);
    }
}
