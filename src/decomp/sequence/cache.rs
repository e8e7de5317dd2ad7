//! Caches of keys or values, `[B, H, C, D]`, in which each sequence fills its own number of rows.

use crate::decomp::indexing::tables::UpdateCache;
use crate::ir::{Expr, select};
use crate::shape::Dim;

/// The first `counts[b]` rows, and zeros after them.
fn first_rows<'g>(cache: Expr<'g>, counts: Expr<'g>) -> Expr<'g> {
    let is_held = cache.builder().iota(cache.dim(2)).lt(counts.unsqueeze(&[1]));
    select(is_held.broadcast_in(cache.shape(), &[0, 2]), cache, 0)
}

/// The first `held[b]` rows of the cache, then the fresh ones, then zeros up to `capacity` rows.
pub fn appended<'g>(cache: Option<Expr<'g>>, fresh: Expr<'g>, held: Expr<'g>, capacity: Dim) -> Expr<'g> {
    let widened = |x: Expr<'g>| x.pad_axis(2, 0, capacity - x.dim(2), 0);
    let Some(cache) = cache else { return widened(fresh) };
    let cache = cache.assume_shape(fresh.shape().with(2, cache.dim(2)));
    first_rows(widened(cache), held).call_with(UpdateCache { axis: 2, circular: false }, &[Some(fresh), Some(held)])
}

/// `count` positions of an axis, from `starts[b]` on. One past the end repeats the last.
pub fn run_from<'g>(x: Expr<'g>, axis: usize, starts: Expr<'g>, count: Dim) -> Expr<'g> {
    let positions = starts.unsqueeze(&[1]) + x.builder().iota(count);
    x.gather(positions.minimum(x.dim(axis) - 1), axis, 1)
}

/// A cache that holds only the latest rows, from its row 0 on. When it is full, it drops all that the window has left.
#[derive(Clone, Copy)]
pub struct Sliding {
    pub capacity: Dim,
    pub window: i64,
}

impl Sliding {
    /// How many of so many tokens it has dropped.
    pub fn dropped<'g>(self, tokens: Expr<'g>) -> Expr<'g> {
        let at_once = self.capacity - self.window + 1;
        ((tokens - self.capacity).maximum(0) + (at_once - 1)) / at_once * at_once
    }

    /// The cache after `tokens[b]`, out of rows that start at token `first[b]`.
    pub fn retained<'g>(self, rows: Expr<'g>, first: Expr<'g>, tokens: Expr<'g>) -> Expr<'g> {
        let dropped = self.dropped(tokens);
        first_rows(run_from(rows, 2, dropped - first, self.capacity), tokens - dropped)
    }
}
