//! What is worked out once for a weight, and serves all the plans of its graph.

use std::sync::{Arc, Weak};

use half::f16;
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::exec::bounds;
use crate::exec::buffer::{Buffer, Home};
use crate::exec::context::{Context, Settings};
use crate::exec::memory::Block;
use crate::exec::routine::{Excess, Pack, Packing, Panels, Routine};
use crate::tensor::{DType, Tensor};

/// Tells a graph's tensors apart by where they are, for as long as the graph lives.
type Identity = (usize, usize, DType);

fn identity(weight: &Tensor) -> Identity {
    (weight.bytes().as_ptr().addr(), weight.numel(), weight.dtype())
}

/// A weight in the matrix routine's form.
#[derive(Clone, Default)]
pub struct Packed<Memory> {
    pub panels: Memory,
    pub excess: Option<Arc<Excess>>,
    /// For quads, the sum of each column as i32 `[batch, columns]`.
    pub sums: Option<Tensor>,
}

#[derive(Default)]
pub struct WeightCache {
    /// `None` if quads do not suit it.
    packed: FxHashMap<(Identity, Panels), Option<Packed<Weak<Block>>>>,
    is_finite: FxHashMap<Identity, bool>,
    half_types: FxHashMap<Identity, Option<DType>>,
}

impl WeightCache {
    pub(super) fn is_finite(&mut self, weight: &Tensor) -> bool {
        *self.is_finite.entry(identity(weight)).or_insert_with(|| weight.is_finite())
    }

    /// The float of 16 bits that holds every element exactly, if one does.
    pub(super) fn half_type(&mut self, weight: &Tensor) -> Option<DType> {
        *self.half_types.entry(identity(weight)).or_insert_with(|| match weight.dtype() {
            DType::F32 if holds_only(weight, is_bf16) => Some(DType::BF16),
            DType::F32 if holds_only(weight, is_f16) => Some(DType::F16),
            dtype => dtype.is_half().then_some(dtype),
        })
    }

    /// The packed weight, unless the panels are of quads and those do not suit it.
    pub(super) fn packed(
        &mut self,
        weight: &Tensor,
        form: &Panels,
        threads: usize,
    ) -> Result<Option<Packed<Arc<Block>>>> {
        let known = self.packed.entry((identity(weight), form.clone())).or_insert_with(|| Some(Packed::default()));
        let Some(Packed { panels, excess, sums }) = known.clone() else { return Ok(None) };
        if let Some(panels) = panels.upgrade() {
            return Ok(Some(Packed { panels, excess, sums }));
        }
        let packed = pack(weight, form, threads)?;
        *known = packed.clone().map(|Packed { panels, excess, sums }| Packed {
            panels: Arc::downgrade(&panels),
            excess,
            sums,
        });
        Ok(packed)
    }
}

fn holds_only(weight: &Tensor, suits: impl Fn(f32) -> bool) -> bool {
    // Within a chunk nothing stops early, so that is vectorised.
    let all_suit = |chunk: &[[u8; 4]]| chunk.iter().fold(true, |all, &bytes| all & suits(f32::from_le_bytes(bytes)));
    weight.bytes().as_chunks().0.chunks(1 << 10).all(all_suit)
}

fn is_bf16(x: f32) -> bool {
    x.to_bits() as u16 == 0
}

/// Of finite numbers. Below 2^-14 they must be multiples of 2^-24, which is the last place of 1/2.
fn is_f16(x: f32) -> bool {
    let size = x.abs();
    let has_few_digits = x.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
    has_few_digits & (size <= f16::MAX.to_f32_const()) & ((size >= 0.5) | (size + 0.5 - 0.5 == size))
}

fn pack(weight: &Tensor, form: &Panels, threads: usize) -> Result<Option<Packed<Arc<Block>>>> {
    let source = Buffer { dtype: weight.dtype(), len: weight.numel(), home: Home::Constant(weight.clone()) };
    let result = Buffer { dtype: form.dtype(), len: form.len(), home: Home::Output };
    let mut block = Block::new(result.bytes())?;
    let pack = Pack { panels: form.clone(), source: 0, result: 1, repacks_every_run: false };
    bounds::check_routine(&pack, &[source, result])?;
    let starts = [weight.bytes().as_ptr().cast_mut(), block.as_mut_ptr()];
    // SAFETY: the views were just checked against the weight and the new block.
    unsafe { pack.run(&Context::new(&starts, Settings::on_threads(threads)))? };

    let bytes = bytemuck::cast_slice_mut(block.as_mut());
    let sums = (form.left_dtype() == DType::U8).then(|| form.column_sums(bytes));
    let mut excess = None;
    if form.packing == Packing::Quads {
        let Some(taken) = Excess::take_from(bytes, form) else { return Ok(None) };
        excess = Some(Arc::new(taken));
    }
    Ok(Some(Packed { panels: Arc::new(block), excess, sums }))
}
