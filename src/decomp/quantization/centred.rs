//! Zero points, moved out of a product of bytes so that the product stays one of bytes.

use crate::ir::{Conv, Dot, Expr, Prim, Type};
use crate::shape::{Axes, Dim, Shape};
use crate::tensor::DType;

/// The product of `a - za` and `b - zb`, as `a b - za (1 b) - zb (a 1) + za zb terms`. In i32, which wraps, that is exact.
///
/// `product` is a `dot` or a `conv` of bytes, which reads no padding if there is a `za`. The zero points are i32, and
/// broadcast to its result.
pub fn centred_product<'g>(product: &Prim, [a, b]: [Expr<'g>; 2], zeros: [Option<Expr<'g>>; 2]) -> Expr<'g> {
    let plain = a.builder().apply(product.clone(), &[a, b]);
    let shape = plain.shape();
    let (terms, sums): (Dim, &dyn Fn(usize, Expr<'g>) -> Expr<'g>) = match product {
        Prim::Dot(dot) => (a.shape().pick(&dot.contract[0]).numel(), &|side, x| contracted(dot, side, x, shape)),
        Prim::Conv(conv) => (b.shape().without(&[0]).numel(), &|side, x| match side {
            0 => window_sums(conv, x, b.shape()),
            _ => x.cast(DType::I32).sum(&x.axes()[1..]).unsqueeze(&(1..x.rank() - 1).collect::<Axes>()),
        }),
        _ => unreachable!("{} is no product", product.name()),
    };
    let [a_zero, b_zero] = zeros.map(|zero| zero.filter(|&zero| !is_all_zeros(zero)));
    let centred_sums = || b_zero.map_or(sums(1, b), |zero| sums(1, b) - zero * terms);
    let corrections = [a_zero.map(|zero| zero * centred_sums()), b_zero.map(|zero| zero * sums(0, a))];
    corrections.into_iter().flatten().fold(plain, |product, correction| product - correction.broadcast_to(shape))
}

pub fn is_all_zeros(x: Expr) -> bool {
    x.constant().is_some_and(|tensor| tensor.scalars().all(|number| number.to_f64() == 0.0))
}

/// An operand's sums over the contracted axes, with sizes of 1 for the other operand's axes in the result.
fn contracted<'g>(dot: &Dot, side: usize, x: Expr<'g>, result: Shape) -> Expr<'g> {
    let free = dot.free(side, x.rank());
    let order = [&dot.batch[side][..], &free, &dot.contract[side]].concat();
    let kept = dot.batch[side].len() + free.len();
    let sums = x.transpose(&order).cast(DType::I32).sum(&x.axes()[kept..]);
    let first_missing = if side == 0 { kept } else { dot.batch[side].len() };
    sums.unsqueeze(&(first_missing..).take(result.rank().saturating_sub(kept)).collect::<Axes>())
}

/// What each filter's window covers of x, summed.
fn window_sums<'g>(conv: &Conv, x: Expr<'g>, filters: Shape) -> Expr<'g> {
    let groups = Dim::from(conv.groups);
    let ones = x.builder().full(Type::new(x.dtype(), filters.with(0, groups)), 1);
    let sums = x.conv(ones, conv.clone());
    if conv.groups == 1 {
        return sums;
    }
    sums.spread(sums.shape().splice(2..2, &[filters[0] / groups]), &[2]).merge_axes(1..3)
}
