//! Keeps a convolution's padding out of its sums.
//!
//! Multiplying the padding's zeros like any other element is quickest, and right unless they meet an infinity or a NaN.
//! A weight is searched for those while planning. Any other operand is watched by the plan's *sentinel*, an extra
//! output that becomes NaN if there is one. The run is then repeated on a plan that masks all padding.

use super::contract::Factor;
use super::{Lazy, Translator};
use crate::error::Result;
use crate::exec::buffer::Home;
use crate::exec::formula::{Formula, Subterm};
use crate::exec::layout::{Extents, Reindexing};
use crate::exec::row::Kind;
use crate::ir::{Binary, Reduce};
use crate::tensor::{DType, Scalar};

/// The operand that windows slide over, with its padding.
pub(super) struct Image {
    pub pixels: Lazy,
    pub padding: Padding,
}

pub(super) enum Padding {
    /// There is none, or it meets only finite numbers.
    Harmless,
    /// What it meets is known only at run time.
    Watched,
    /// This is false in the padding.
    Masked(Lazy),
}

impl Translator<'_> {
    /// What to do about the padding that brings `inner` to `shape` from `low` on, which `other` is multiplied with.
    pub(super) fn padding(&mut self, inner: &Extents, low: &[usize], shape: &Extents, other: &Formula) -> Padding {
        if inner == shape {
            return Padding::Harmless;
        }
        match self.is_finite(other) {
            Some(true) => Padding::Harmless,
            None if !self.masks_padding => Padding::Watched,
            None | Some(false) => {
                let all =
                    |truth: bool, shape: &Extents| Formula::constant(truth.into(), DType::Bool, shape.iter().product());
                let inside = Lazy { formula: all(true, inner), shape: inner.clone() };
                let order: Extents = (0..shape.len()).collect();
                let formula = self.pad(&inside, low, shape, &order, all(false, shape));
                Padding::Masked(Lazy { formula, shape: shape.clone() })
            }
        }
    }

    /// Multiplies the windows of an image with another operand, and sums over the last `summed` axes.
    pub(super) fn sum_windows(
        &mut self,
        image: &mut Image,
        windows: Reindexing,
        other: Factor,
        summed: usize,
    ) -> Result<Formula> {
        let (other, reindexing) = other;
        let dtype = if other.formula.dtype().is_byte() { DType::I32 } else { other.formula.dtype() };
        let factors = [(&mut image.pixels, windows), (&mut *other, reindexing)];
        match &mut image.padding {
            Padding::Harmless => self.contract(factors, summed, dtype),
            Padding::Masked(mask) => self.contract_where(mask, factors, summed),
            Padding::Watched => {
                let sums = self.contract(factors, summed, dtype)?;
                // A stray NaN shows in the sums too, so it is enough to watch the smaller.
                if sums.count < other.formula.count {
                    self.watch(sums.clone());
                } else {
                    self.watch(other.formula.clone());
                    image.padding = Padding::Harmless;
                }
                Ok(sums)
            }
        }
    }

    /// Whether a constant or a weight holds only finite numbers. Of anything else that is unknown.
    fn is_finite(&mut self, x: &Formula) -> Option<bool> {
        match x.terms[x.root] {
            _ if !x.dtype().is_float() => Some(true),
            Subterm::Constant(bits, dtype) => Kind::of(dtype).float(bits).map(f64::is_finite),
            Subterm::Load(ref view) => match &self.buffers[view.buffer].home {
                Home::Constant(weight) if weight.dtype() == view.dtype => Some(self.weights.is_finite(weight)),
                _ => None,
            },
            Subterm::Apply(..) => None,
        }
    }

    /// Adds `Σ 0 x` to the sentinel.
    fn watch(&mut self, x: Formula) {
        let dtype = x.dtype().widened();
        let count = x.count;
        let zeros = x.cast(dtype).binary(Binary::Mul, Formula::constant(Scalar::Int(0), dtype, count));
        let mut total = self.reduce(Reduce::Sum, zeros, &[count], &[0]).cast(DType::F32);
        if let Some(earlier) = self.sentinel.take() {
            total = total.binary(Binary::Add, earlier);
        }
        self.store(&mut total);
        self.sentinel = Some(total);
    }
}
