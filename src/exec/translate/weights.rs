//! What is worked out once for a weight, and serves all the plans of its graph.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::exec::bounds;
use crate::exec::buffer::{Buffer, Home};
use crate::exec::context::{Context, Settings};
use crate::exec::memory::Block;
use crate::exec::routine::{Pack, Panels, Routine};
use crate::tensor::{DType, Tensor};

/// Tells a graph's tensors apart by where they are, for as long as the graph lives.
type Identity = (usize, usize, DType);

fn identity(weight: &Tensor) -> Identity {
    (weight.bytes().as_ptr().addr(), weight.numel(), weight.dtype())
}

#[derive(Default)]
pub struct WeightCache {
    packed: FxHashMap<(Identity, Panels), Weak<Block>>,
    is_finite: FxHashMap<Identity, bool>,
}

impl WeightCache {
    pub(super) fn is_finite(&mut self, weight: &Tensor) -> bool {
        *self.is_finite.entry(identity(weight)).or_insert_with(|| weight.is_finite())
    }

    /// The weight in the matrix routine's form.
    pub(super) fn packed(&mut self, weight: &Tensor, panels: Panels, threads: usize) -> Result<Arc<Block>> {
        let known = self.packed.entry((identity(weight), panels.clone())).or_default();
        if let Some(block) = known.upgrade() {
            return Ok(block);
        }
        let source = Buffer { dtype: weight.dtype(), len: weight.numel(), home: Home::Constant(weight.clone()) };
        let result = Buffer { dtype: panels.dtype(), len: panels.len(), home: Home::Output };
        let mut block = Block::new(result.bytes())?;
        let pack = Pack { panels, source: 0, result: 1, repacks_every_run: false };
        bounds::check_routine(&pack, &[source, result])?;
        let starts = [weight.bytes().as_ptr().cast_mut(), block.as_mut_ptr()];
        // SAFETY: the views were just checked against the weight and the new block.
        unsafe { pack.run(&Context::new(&starts, Settings::on_threads(threads)))? };
        let block = Arc::new(block);
        *known = Arc::downgrade(&block);
        Ok(block)
    }
}
