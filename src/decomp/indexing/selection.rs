//! Selecting the elements that a mask names. Only the data knows how many there are.

use itertools::Itertools;

use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::selection as kernel;
use crate::ir::{Args, Composite, Expr, Scan, Type, Values, select, stack};
use crate::shape::{Shape, resolve_axis};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// The positions of the elements that are not 0, in row-major order, as `i64[rank, found]`. NaN is not 0.
    pub struct NonZero: "non_zero"("x") {}

    /// The parts of x along `axis` for which the bool list `mask` is true, or with no axis its elements. Whatever one of
    /// the two has beyond the other's length is left out.
    pub struct Compress: "compress"("x", "mask") { axis: Option<i64> = None }
}

/// The positions at which a list of bools is true. Their number is a new size with this name.
pub fn true_positions<'g>(mask: Expr<'g>, name: &str) -> Expr<'g> {
    let builder = mask.builder();
    let ones = mask.cast(DType::I64);
    let count = ones.sum(&[0]).to_size(name);
    // All that are false go to place 0, which is then cut off.
    let places = select(mask, ones.scan(Scan::Sum, 0), 0);
    let blank = builder.full(Type::new(DType::I64, [count + 1]), 0);
    blank.scatter(places, builder.iota(mask.dim(0)), 0, 0, None).narrow(0, 1, count)
}

/// Positions in row-major order as `[rank, count]`, with a row for each axis of this shape.
pub fn unravel(flat: Expr, shape: Shape) -> Expr {
    let along = |axis: usize| {
        let whole =
            if axis + 1 == shape.rank() { flat } else { flat / Shape::from(&shape[axis + 1..]).numel().maximum(1) };
        if axis == 0 { whole } else { whole % shape[axis].maximum(1) }
    };
    match shape.rank() {
        0 => flat.builder().full(Type::new(DType::I64, [0.into(), flat.dim(0)]), 0),
        rank => stack(&(0..rank).map(along).collect_vec(), 0),
    }
}

impl Composite for NonZero {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        Ok(values![unravel(true_positions(x.cast(DType::Bool).flatten(), "found"), x.shape())])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::non_zero(args[0].as_ref()?)]))
    }

    fn samples(&self) -> &[&str] {
        &["bool[3, 4]", "i32[n] in -1..2", "f32[2, n, 2]", "u8[]", "bool[0, 2]"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:NonZero", "paddle:nonzero"]
    }
}

impl Composite for Compress {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let mask = args.get("mask");
        let is_mask = mask.dtype() == DType::Bool && mask.rank() == 1;
        ensure!(is_mask, "mask must be a list of bools, but it is {}", mask.ty());
        let x = if self.axis.is_some() { args.get("x") } else { args.get("x").flatten() };
        let axis = resolve_axis(self.axis.unwrap_or(0), x.rank())?;
        let mask = mask.narrow(0, 0, mask.dim(0).minimum(x.dim(axis)));
        Ok(values![x.gather(true_positions(mask, "selected"), axis, 0)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        Some(Ok(vec![kernel::compress(arg("x")?, arg("mask")?, self.axis)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 5], bool[5]; axis=-1", "f32[n, 3], bool[m]", "i64[3, 2], bool[5]; axis=0"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Compress", "paddle:masked_select"]
    }
}
