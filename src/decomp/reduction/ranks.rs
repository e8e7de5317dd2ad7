//! Positions that follow from the order of a row's elements. NaN is the largest, and x is no bool.

use crate::ir::{Expr, Reduce, Scan, select};
use crate::tensor::DType;

/// The position of the largest or the smallest element so far: of a tie the last. NaN wins either way.
pub fn running_extreme(x: Expr, axis: usize, largest: bool) -> Expr {
    let key = match x.dtype().is_float() {
        _ if largest => x,
        true => -x,
        false => !x,
    };
    let leads = key.eq(key.scan(Scan::Max, axis)) | key.is_nan();
    select(leads, x.builder().positions(x.shape(), axis), 0).scan(Scan::Max, axis)
}

/// The position of the lower median. Unless it `skips_nan`, that of a row with NaN is its first NaN.
pub fn median(x: Expr, axis: usize, skips_nan: bool) -> Expr {
    let numbers = (!x.is_nan()).cast(DType::I64).sum(&[axis]);
    let middle = (numbers - 1).maximum(0) / 2;
    let rank = if skips_nan { middle } else { select(numbers.eq(x.dim(axis)), middle, numbers) };
    x.argsort(axis).take_along(rank.unsqueeze(&[axis]), axis).squeeze(&[axis])
}

/// The last position of the smallest of the most frequent elements.
pub fn most_frequent(x: Expr, axis: usize) -> Expr {
    let order = x.argsort(axis);
    let sorted = x.take_along(order, axis);
    let ranks = x.builder().positions(x.shape(), axis);
    let starts_run = sorted.ne(sorted.take_along((ranks - 1).maximum(0), axis));
    let earlier_in_run = ranks - select(starts_run, ranks, 0).scan(Scan::Max, axis);
    order.take_along(earlier_in_run.argmax(axis).unsqueeze(&[axis]), axis).squeeze(&[axis])
}

/// For each query, how many of the sorted boundaries lie below it, or with `includes_equal` not above it. The boundaries are
/// one list, or one for each row of queries.
pub fn count_below<'g>(boundaries: Expr<'g>, queries: Expr<'g>, includes_equal: bool) -> Expr<'g> {
    let batch = boundaries.rank() - 1;
    let length = boundaries.dim(batch);
    let is_below =
        |boundary: Expr<'g>, query: Expr<'g>| !if includes_equal { boundary.gt(query) } else { boundary.ge(query) };
    let Some(known @ 1..) = length.known() else {
        let all = if batch == 0 { boundaries } else { boundaries.unsqueeze(&[batch]) };
        return is_below(all, queries.unsqueeze(&[queries.rank()]))
            .cast(DType::I64)
            .reduce(Reduce::Sum, &[queries.rank()]);
    };
    // A binary search, one bit of the count at a time.
    (0..=known.ilog2()).rev().fold(queries.cast(DType::I64).full_like(0), |count, bit| {
        let more = count + (1i64 << bit);
        let boundary = boundaries.gather(more.minimum(length) - 1, batch, batch);
        select(more.le(length) & is_below(boundary, queries), more, count)
    })
}
