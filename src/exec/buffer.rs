//! Buffers, and strided views of them.

use std::sync::Arc;

use super::layout::{Layout, Reindexing};
use super::memory::Block;
use crate::tensor::{DType, Tensor};

/// The position of a buffer.
pub type BufferId = usize;

#[derive(Clone)]
pub struct Buffer {
    pub dtype: DType,
    pub len: usize,
    pub home: Home,
}

/// Whose memory a buffer is.
#[derive(Clone)]
pub enum Home {
    /// The caller's input at this position.
    Input(usize),
    Constant(Tensor),
    /// Weights that were rearranged while planning.
    Packed(Arc<Block>),
    /// A part of the run's arena, for as long as it is needed.
    Temporary,
    /// A block that the caller gets.
    Output,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

/// Elements of a buffer, read as any dtype of its width.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub buffer: BufferId,
    pub dtype: DType,
    pub layout: Layout,
}

impl View {
    /// The first `len` elements of a buffer.
    pub fn dense(buffer: BufferId, dtype: DType, len: usize) -> Self {
        Self { buffer, dtype, layout: Layout::dense(len) }
    }

    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub fn reindexed(&self, shape: &[usize], reindexing: &Reindexing) -> Option<Self> {
        Some(self.with(self.layout.reindexed(shape, reindexing)?))
    }
}
