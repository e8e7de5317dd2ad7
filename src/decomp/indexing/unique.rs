//! The distinct elements or parts of a tensor, found by sorting.

use super::selection::true_positions;
use crate::decomp::Fused;
use crate::error::Result;
use crate::fused::selection as kernel;
use crate::ir::{Args, Composite, Expr, Repeat, Scan, Values};
use crate::shape::resolve_axis;
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// The distinct parts of x along `axis`, or with no axis its distinct elements: upward if `sorted`, and else in the
    /// order that they first occur. Further results give where each first occurs, which of them each of x's is, and how
    /// often each occurs. All NaNs are one value, and the largest.
    pub struct Unique: "unique"("x") { axis: Option<i64> = None, sorted: bool = true }
}

/// The positions that sort the rows of a matrix, stably: by each column in turn, from the last.
fn row_order(rows: Expr) -> Result<Expr> {
    if rows.dim(1) == 1 {
        return Ok(rows.flatten().argsort(0));
    }
    let builder = rows.builder();
    let columns = rows.transpose(&[1, 0]);
    let repeat =
        Repeat { reverse: true, carried: &[builder.iota(rows.dim(0))], sliced: &[columns], ..Repeat::default() };
    let sorted = builder.repeat(repeat, |step| {
        let order = step.carried[0];
        Ok(values![order.gather(step.slices[0].gather(order, 0, 0).argsort(0), 0, 0)])
    })?;
    Ok(sorted[0])
}

impl Composite for Unique {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let builder = args.builder();
        let x = if self.axis.is_some() { args.get("x") } else { args.get("x").flatten() };
        let axis = resolve_axis(self.axis.unwrap_or(0), x.rank())?;
        let numbers = if x.dtype() == DType::Bool { x.cast(DType::U8) } else { x };
        let rows = numbers.move_axis(axis, 0).flatten_around(1);
        let order = row_order(rows)?;

        let places = builder.iota(rows.dim(0));
        let row = rows.gather(order, 0, 0);
        let before = row.gather((places - 1).maximum(0), 0, 0);
        let differs =
            if x.dtype().is_float() { row.ne(before) & !(row.is_nan() & before.is_nan()) } else { row.ne(before) };
        let starts_run = differs.max(&[1]) | places.eq(0);
        let starts = true_positions(starts_run, "distinct");
        let ends = starts.pad_axis(0, 0, 1, rows.dim(0)).narrow(0, 1, starts.dim(0));

        let mut firsts = order.gather(starts, 0, 0);
        let mut counts = ends - starts;
        let mut inverse = places.scatter(order, starts_run.cast(DType::I64).scan(Scan::Sum, 0) - 1, 0, 0, None);
        if !self.sorted {
            let by_first = firsts.argsort(0);
            [firsts, counts] = [firsts, counts].map(|list| list.gather(by_first, 0, 0));
            inverse = by_first.argsort(0).gather(inverse, 0, 0);
        }
        Ok(values![x.gather(firsts, axis, 0), firsts, inverse, counts])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(kernel::unique(args[0].as_ref()?, self.axis, self.sorted)))
    }

    fn samples(&self) -> &[&str] {
        &[
            "i64[3, 4] in -2..4",
            "f32[n]; sorted=false",
            "i32[2, 9, 1]; axis=1, sorted=false",
            "bool[n, m]; axis=0",
            "f32[2, 3]; axis=-1",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Unique", "paddle:unique"]
    }
}
