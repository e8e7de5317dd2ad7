//! Cyclic shifts.

use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::indexing as kernel;
use crate::ir::{Args, Composite, Expr, Values, concat};
use crate::shape::{Dim, Shape, resolve_axis};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// Moves the elements `shifts` places on along each of `axes`; what leaves one end enters at the other. Without
    /// axes, it rolls the flat tensor.
    pub struct Roll: "roll"("x") { shifts: Shape = Shape::from([1]), axes: Vec<i64> = Vec::new() }
}

fn roll(x: Expr, axis: usize, shift: Dim) -> Expr {
    let size = x.dim(axis);
    let wrapped = shift % size.maximum(1);
    concat(&[x.narrow(axis, size - wrapped, wrapped), x.narrow(axis, 0, size - wrapped)], axis)
}

impl Composite for Roll {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let mut x = args.get("x");
        ensure!(
            self.shifts.len() == self.axes.len().max(1),
            "it has {} shifts for {} axes",
            self.shifts.len(),
            self.axes.len()
        );
        if self.axes.is_empty() {
            return Ok(values![roll(x.flatten(), 0, self.shifts[0]).reshape(x.shape())]);
        }
        for (&axis, &shift) in self.axes.iter().zip(self.shifts.dims()) {
            x = roll(x, resolve_axis(axis, x.rank())?, shift);
        }
        Ok(values![x])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let shifts: Vec<i64> = self.shifts.iter().map(|shift| shift.known()).collect::<Option<_>>()?;
        Some(Ok(vec![kernel::roll(args[0].as_ref()?, &shifts, &self.axes)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 3]; shifts=[8]", "f32[n, 4]; shifts=[-1, 1, 2], axes=[0, 1, -1]"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:roll"]
    }
}
