//! The ops whose results have a size that depends on data.

use itertools::Itertools;

use super::attributes::{Flag, Spelt};
use super::node::{Node, one};
use super::table::Table;
use crate::decomp::image::suppression::NonMaxSuppression;
use crate::decomp::indexing::selection::{Compress, NonZero, unravel};
use crate::decomp::indexing::unique::Unique;
use crate::error::Result;
use crate::ir::Values;
use crate::shape::Dim;
use crate::tensor::Tensor;

attributes! {
    Compress { axis: "axis" }
    NonMaxSuppression { centered: "center_point_box" as Flag }
    NonZero {}
    Unique { axis: "axis", sorted: "sorted" as Flag }
}

pub fn declare(ops: &mut Table) {
    ops.op("Compress", whole::<Compress>).writes_alike::<Compress>();
    ops.alike::<NonMaxSuppression>("NonMaxSuppression");
    ops.op("NonZero", non_zero).writes_alike::<NonZero>();
    ops.op("Unique", whole::<Unique>).writes_alike::<Unique>();
}

/// A call that can be kept even on a short list of integers.
fn whole<'g, Op: Spelt>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    n.builder.call(Op::read(n)?, &n.inputs())
}

/// The count may follow from sizes and constants. Before it had Range, PyTorch counted with NonZero over ones.
fn non_zero<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let known = || x.is_size_arithmetic().then(|| x.constant()).flatten();
    let flat = match x.splat() {
        _ if n.is_kept(&NonZero {}) => return whole::<NonZero>(n),
        Some(value) => n.builder.iota(if value.to_f64() == 0.0 { Dim::ZERO } else { x.shape().numel() }),
        None => {
            let Some(known) = known() else { return whole::<NonZero>(n) };
            let found: Vec<_> = known.scalars().positions(|value| value.to_f64() != 0.0).map(|at| at as i64).collect();
            n.builder.constant(Tensor::new(&[found.len()], found))
        }
    };
    one(unravel(flat, x.shape()))
}
