//! The stacked results of one run of a loop.

use std::sync::Arc;

use super::layout::Extents;
use super::memory::check_room;
use super::pool::{Pool, PooledBlocks};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// The room at first, for a loop that may end early.
const FIRST_ROWS: usize = 16;

pub struct Stacks {
    /// The dtype and shape of one row of each.
    rows: Vec<(DType, Extents)>,
    blocks: PooledBlocks,
    /// In rows.
    capacity: usize,
}

impl Stacks {
    /// With room for all steps, if their number is known.
    pub fn new(rows: Vec<(DType, Extents)>, steps: Option<usize>, pool: &Arc<Pool>) -> Result<Self> {
        let mut stacks = Self { rows, blocks: PooledBlocks::new(), capacity: 0 };
        stacks.grow(steps.unwrap_or(FIRST_ROWS), pool).map(|()| stacks)
    }

    pub fn row_shape(&self, stack: usize) -> &[usize] {
        &self.rows[stack].1
    }

    /// Copies in the bytes that `row` gives for each stack. Past the room, the indices come in order.
    #[inline]
    pub fn put<'r>(&mut self, index: usize, row: impl Fn(usize) -> &'r [u8], pool: &Arc<Pool>) -> Result<()> {
        if index >= self.capacity {
            self.grow(2 * self.capacity, pool)?;
        }
        for (stack, block) in self.blocks.iter_mut().enumerate() {
            let row = row(stack);
            block.as_mut()[index * row.len()..][..row.len()].copy_from_slice(row);
        }
        Ok(())
    }

    /// The first `count` rows of each.
    pub fn into_tensors(self, count: usize) -> Result<Vec<Tensor>> {
        let lengths = self.lengths(count);
        let stacks = self.rows.iter().zip(self.blocks).zip(lengths);
        stacks
            .map(|(((dtype, row), block), len)| {
                Tensor::from_bytes(*dtype, &[&[count], &row[..]].concat(), block.into_bytes(len))
            })
            .collect()
    }

    fn lengths(&self, count: usize) -> Vec<usize> {
        self.rows
            .iter()
            .map(|(dtype, shape)| count.saturating_mul(shape.iter().product::<usize>() * dtype.size()))
            .collect()
    }

    fn grow(&mut self, capacity: usize, pool: &Arc<Pool>) -> Result<()> {
        let filled = self.lengths(self.capacity);
        let lengths = self.lengths(capacity);
        check_room(filled.iter().chain(&lengths).copied().fold(0, usize::saturating_add))?;
        let mut blocks = PooledBlocks::new();
        pool.take(&lengths, &mut blocks)?;
        for ((new, old), len) in blocks.iter_mut().zip(&self.blocks).zip(filled) {
            new.as_mut()[..len].copy_from_slice(&old.as_ref()[..len]);
        }
        (self.blocks, self.capacity) = (blocks, capacity);
        Ok(())
    }
}
