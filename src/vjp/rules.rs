//! The gradient of each primitive, written in primitives. At kinks and ties they follow PyTorch.

use std::f64::consts::FRAC_2_SQRT_PI;

use crate::ir::{Binary, Conv, ConvRole, Dot, Expr, Op, Prim, Reduce, Scan, Type, Unary, abutting, concat, select};
use crate::shape::{Axes, Dim, Shape, other_axes};
use crate::tensor::DType;

/// The longest step that is laid out in full on a dynamic axis. Comparing each with the axis would clutter the sizes.
const MAX_LAID_OUT: usize = 256;

/// The cotangent of operand `i` of `y = prim(x)`, which is a float. `None` is a zero.
pub fn pull_back<'g>(prim: &Prim, i: usize, x: &[Expr<'g>], y: Expr<'g>, dy: Expr<'g>) -> Option<Expr<'g>> {
    let shape = x[0].shape();
    Some(match *prim {
        Prim::Const(_) | Prim::Iota(_) | Prim::Dim { .. } | Prim::Random { .. } => return None,
        Prim::Bitcast(_) | Prim::Compare(_) | Prim::Bitwise(_) | Prim::ArgMax { .. } | Prim::ArgSort { .. } => {
            return None;
        }
        Prim::Unary(op) => unary(op, x[0], y, dy)?,
        Prim::Cast(_) => dy.cast_like(x[0]),
        // These take several steps, of which one may overflow a half where the gradient does not.
        Prim::Binary(op @ (Binary::Div | Binary::Pow | Binary::Atan2)) => {
            binary(op, i, x[0].widened(), x[1].widened(), y.widened(), dy.widened())
        }
        Prim::Binary(op) => binary(op, i, x[0], x[1], y, dy),
        Prim::Select if i == 1 => select(x[0], dy, 0.0),
        Prim::Select => select(x[0], 0.0, dy),
        Prim::Reshape(_) => dy.reshape(shape),
        Prim::Transpose(ref permutation) => dy.untranspose(permutation),
        Prim::Broadcast { ref axes, .. } => dy.sum_into(shape, axes),
        Prim::Slice { starts, ref steps, .. } => unslice(dy, shape, starts, steps),
        Prim::Pad { low, .. } if i == 0 => dy.slice(low, shape, &vec![1; shape.rank()]),
        Prim::Pad { low, high } => select(x[0].full_like(0.0).pad(low, high, 1.0).eq(1.0), dy, 0.0).sum(&dy.axes()),
        Prim::Concat { axis } => split(dy, x, axis)[i],
        Prim::Reverse(ref axes) => dy.reverse(axes),
        Prim::Gather { axis, batch } => x[0].full_like(0.0).scatter(x[1], dy, axis, batch, Some(Reduce::Sum)),
        Prim::Scatter { axis, batch, combine } => {
            Indexing { indices: x[1], axis, batch }.unscatter(combine, i, x, y, dy)
        }
        Prim::Reduce { op: Reduce::Sum, ref axes } => dy.spread(shape, axes),
        Prim::Reduce { op: Reduce::Prod, ref axes } => dy.spread(shape, axes) * product_of_others(x[0], axes),
        Prim::Reduce { op: Reduce::Max | Reduce::Min, ref axes } => {
            // Ties share it evenly.
            let hits = x[0].eq(y.spread(shape, axes)).cast(y.dtype().widened());
            hits * (dy.widened() / hits.sum(axes)).spread(shape, axes)
        }
        Prim::Mean { ref axes } => (dy.widened() / shape.pick(axes).numel()).cast_like(y).spread(shape, axes),
        Prim::Scan { op, axis } => scan(op, axis, i, x[0].widened(), y.widened(), dy.widened()),
        Prim::Dot(ref pairs) => dot(pairs, i, x, dy),
        Prim::Conv(ref window) => conv(window, i, x, dy),
    })
}

/// Whether a primitive does to integers what it does to the same numbers as floats, so that its rule holds for them.
pub fn holds_for_integers(prim: &Prim) -> bool {
    let takes_reals = prim.accepts(DType::F64) || prim.multiplies_bytes(DType::U8);
    takes_reals && !matches!(prim, Prim::Bitcast(_) | Prim::Binary(Binary::Div | Binary::Pow))
}

/// The sum of two cotangents. Those of neighbouring slices are joined, since a gradient's zero has no promised sign.
pub fn added<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let zero_padded = |padded: Expr<'g>| {
        let Op::Prim(Prim::Pad { low, high }) = padded.op() else { return None };
        let operands = padded.operands();
        (operands[1].splat()?.to_f64() == 0.0).then(|| (operands[0], [low, operands[0].shape(), high]))
    };
    let joined = || {
        let a = zero_padded(a)?;
        let b = zero_padded(b)?;
        let (axis, is_swapped) = abutting([a.1, b.1])?;
        let [(first, [low, ..]), (second, [.., high])] = if is_swapped { [b, a] } else { [a, b] };
        Some(concat(&[first, second], axis).pad(low, high, 0.0))
    };
    joined().unwrap_or_else(|| a + b)
}

/// The cotangents of all operands of a concat.
pub fn split<'g>(dy: Expr<'g>, parts: &[Expr<'g>], axis: usize) -> Vec<Expr<'g>> {
    let mut end = Dim::ZERO;
    let piece = |part: &Expr| {
        let start = end;
        end = start + part.dim(axis);
        dy.narrow(axis, start, part.dim(axis))
    };
    parts.iter().map(piece).collect()
}

fn unary<'g>(op: Unary, x: Expr<'g>, y: Expr<'g>, dy: Expr<'g>) -> Option<Expr<'g>> {
    Some(match op {
        Unary::Sign | Unary::Floor | Unary::Round | Unary::Not => return None,
        Unary::Neg => -dy,
        Unary::Abs => dy * x.sign(),
        Unary::Exp => dy * y,
        // Not y + 1, which rounds to 0 far below zero.
        Unary::Expm1 => dy * x.exp(),
        Unary::Log => dy / x,
        Unary::Log1p => dy / (x + 1.0),
        Unary::Sqrt => dy / (y * 2.0),
        Unary::Rsqrt => dy * (y / x * -0.5),
        Unary::Sin => dy * x.cos(),
        Unary::Cos => -dy * x.sin(),
        Unary::Tanh => dy * (1.0 - y.square()),
        Unary::Erf => dy * ((-x.square()).exp() * FRAC_2_SQRT_PI),
    })
}

fn binary<'g>(op: Binary, i: usize, a: Expr<'g>, b: Expr<'g>, y: Expr<'g>, dy: Expr<'g>) -> Expr<'g> {
    let (own, other) = if i == 0 { (a, b) } else { (b, a) };
    match (op, i) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => dy,
        (Binary::Sub, _) => -dy,
        (Binary::Mul, _) => dy * other,
        (Binary::Div, 0) => dy / b,
        // -dy a / b^2, written with y = a / b because b^2 overflows early.
        (Binary::Div, _) => -(dy / b * y),
        (Binary::Rem, _) => -dy * ((a - y) / b).round(),
        // x^0 has slope 0 at 0 too, where x^-1 is infinite.
        (Binary::Pow, 0) if b.splat().is_some_and(|power| power.to_f64() != 0.0) => dy * (b * a.pow(b - 1.0)),
        (Binary::Pow, 0) => dy * (b * select(a.eq(0.0) & b.eq(0.0), 1.0, a).pow(b - 1.0)),
        (Binary::Pow, _) => dy * (y * select(a.eq(0.0) & b.ge(0.0), 1.0, a).log()),
        (Binary::Max, _) => select(own.lt(other), 0.0, select(a.eq(b), dy * 0.5, dy)),
        (Binary::Min, _) => select(own.gt(other), 0.0, select(a.eq(b), dy * 0.5, dy)),
        (Binary::Atan2, _) => {
            // Scaled, so that the squares neither overflow nor vanish. The scale cancels.
            // At the origin and at infinity the slope is 0.
            let scale = a.abs() + b.abs();
            let slope = other / scale / ((a / scale).square() + (b / scale).square()) / scale;
            let slope = select(scale.eq(0.0) | scale.eq(f64::INFINITY), 0.0, slope);
            if i == 0 { dy * slope } else { -dy * slope }
        }
    }
}

/// Puts a slice's elements back in their places, among zeros.
fn unslice<'g>(mut dy: Expr<'g>, whole: Shape, mut starts: Shape, steps: &[usize]) -> Expr<'g> {
    for (axis, &step) in steps.iter().enumerate().filter(|&(_, &step)| step > 1) {
        starts = starts.with(axis, starts[axis].minimum(whole[axis]));
        // A step beyond the axis takes one element, and must not be laid out in full.
        let beyond = whole[axis].known().is_some() || step > MAX_LAID_OUT;
        let step = if beyond { whole[axis].maximum(1).minimum(step) } else { step.into() };
        let spaced = dy.unsqueeze(&[axis + 1]).pad_axis(axis + 1, 0, step - 1, 0.0).merge_axes(axis..axis + 2);
        dy = spaced.narrow(axis, 0, spaced.dim(axis).minimum(whole[axis] - starts[axis]));
    }
    let high: Shape = (0..whole.rank()).map(|axis| whole[axis] - starts[axis] - dy.dim(axis)).collect();
    dy.pad(starts, high, 0.0)
}

/// Moves each element one place on along an axis.
fn shifted<'g>(x: Expr<'g>, axis: usize, first: f64) -> Expr<'g> {
    x.pad_axis(axis, 1, 0, first).narrow(axis, 0, x.dim(axis))
}

/// The product of what comes before times the product of what comes after: `y / x` fails at a zero.
fn product_of_others<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    let order: Axes = other_axes(x.rank(), axes).iter().chain(axes).copied().collect();
    let moved = x.widened().transpose(&order);
    let last = x.rank() - axes.len();
    let rows = moved.merge_axes(last..x.rank());
    let before = |rows: Expr<'g>| shifted(rows, last, 1.0).scan(Scan::Prod, last);
    let others = before(rows) * before(rows.reverse(&[last])).reverse(&[last]);
    others.reshape(moved.shape()).untranspose(&order).cast_like(x)
}

/// With `y[i] = f(y[i - 1], x[i])`, the whole cotangent of `y[i]` is `r[i] = dy[i] + r[i + 1] ∂y[i + 1] / ∂y[i]`.
fn scan<'g>(op: Scan, axis: usize, i: usize, x: Expr<'g>, y: Expr<'g>, dy: Expr<'g>) -> Expr<'g> {
    let carried = |slope: Expr<'g>| {
        let operands = [shifted(slope.reverse(&[axis]), axis, 0.0), dy.reverse(&[axis])];
        x.builder().apply(Prim::Scan { op: Scan::Linear, axis }, &operands).reverse(&[axis])
    };
    match op {
        Scan::Sum => dy.reverse(&[axis]).scan(Scan::Sum, axis).reverse(&[axis]),
        Scan::Prod => carried(x) * shifted(y, axis, 1.0),
        // The last of a tie takes it.
        Scan::Max => select(x.eq(y), carried(x.ne(y).cast_like(x)), 0.0),
        Scan::LogSumExp => {
            let finite = select(y.eq(f64::NEG_INFINITY), 0.0, y);
            carried((shifted(y, axis, f64::NEG_INFINITY) - finite).exp()) * (x - finite).exp()
        }
        Scan::Linear if i == 0 => carried(x) * shifted(y, axis, 0.0),
        Scan::Linear => carried(x),
    }
}

#[derive(Clone, Copy)]
struct Indexing<'g> {
    indices: Expr<'g>,
    axis: usize,
    batch: usize,
}

impl<'g> Indexing<'g> {
    fn take(self, x: Expr<'g>) -> Expr<'g> {
        x.gather(self.indices, self.axis, self.batch)
    }

    fn put(self, x: Expr<'g>, updates: Expr<'g>, combine: Option<Reduce>) -> Expr<'g> {
        x.scatter(self.indices, updates, self.axis, self.batch, combine)
    }

    fn unscatter(self, combine: Option<Reduce>, i: usize, x: &[Expr<'g>], y: Expr<'g>, dy: Expr<'g>) -> Expr<'g> {
        let base = x[0];
        let updates = x[2];
        match (combine, i) {
            (None, 0) => self.put(dy, updates.full_like(0.0), None),
            (None, _) => select(self.last_writers(base), self.take(dy), 0.0),
            (Some(Reduce::Sum), 0) => dy,
            (Some(Reduce::Sum), _) => self.take(dy),
            (Some(Reduce::Prod), 0) => dy * self.put(base.full_like(1.0), updates, combine),
            (Some(Reduce::Prod), _) => {
                // The other factors of a zero: those that are not zero, times the other zeros. Of k other
                // zeros, one keeps every derivative. More are `0^(k - 1/2)`, whose derivatives are 0 below order k,
                // as theirs are, and then not finite.
                let zero = updates.eq(0.0);
                let factors = select(zero, 1.0, updates);
                let zeros = select(zero, updates, 0.0);
                let total = |updates: Expr<'g>| self.take(self.put(base.full_like(0.0), updates, Some(Reduce::Sum)));
                let count = total(zero.cast_like(base));
                let many = select(zero & count.gt(2.0), total(zeros), 1.0).pow(count - 1.5);
                let other_zeros = select(count.eq(2.0), total(zeros) - zeros, many);
                let others =
                    select(zero, self.take(self.put(base, factors, combine)) * other_zeros, self.take(y) / factors);
                self.take(dy) * others
            }
            (Some(Reduce::Max | Reduce::Min), _) => {
                let [kept, won] = [base.eq(y), updates.eq(self.take(y))].map(|hits| hits.cast(y.dtype().widened()));
                let share = dy.widened() / self.put(kept, won, Some(Reduce::Sum));
                if i == 0 { kept * share } else { won * self.take(share) }
            }
        }
    }

    /// Which updates no later one overwrites.
    fn last_writers(self, base: Expr<'g>) -> Expr<'g> {
        let Self { indices, axis, batch } = self;
        let builder = base.builder();
        let order = builder.iota(indices.shape().numel()).reshape(indices.shape());
        let slots = indices.shape().splice(batch..indices.rank(), &[base.dim(axis)]);
        let last =
            builder.full(Type::new(DType::I64, slots), -1).scatter(indices, order, batch, batch, Some(Reduce::Max));
        let axes: Axes = (0..batch).chain(axis..axis + indices.rank() - batch).collect();
        last.gather(indices, batch, batch).eq(order).broadcast_in(self.take(base).shape(), &axes)
    }
}

/// Contracts the cotangent with the other operand, in the order that needs no transpose if there is one.
fn dot<'g>(pairs: &Dot, i: usize, x: &[Expr<'g>], dy: Expr<'g>) -> Expr<'g> {
    let other = 1 - i;
    let batch = pairs.batch[0].len();
    let free = [0, 1].map(|side| pairs.free(side, x[side].rank()));
    let start = if other == 0 { batch } else { batch + free[0].len() };
    let (dy_batch, dy_other): (Axes, Axes) = ((0..batch).collect(), (start..start + free[other].len()).collect());
    // The other operand's contracted axes reach the result in its own order.
    let mut contracted: Vec<_> = pairs.contract[other].iter().zip(&pairs.contract[i]).collect();
    contracted.sort_unstable();
    let contracted: Axes = contracted.into_iter().map(|(_, &own)| own).collect();
    let other_first = [&pairs.batch[i][..], &contracted, &free[i]].concat();
    match other_first.is_sorted() {
        true => x[other].dot(dy, [&pairs.batch[other], &dy_batch], [&free[other], &dy_other]),
        false => dy
            .dot(x[other], [&dy_batch, &pairs.batch[other]], [&dy_other, &free[other]])
            .untranspose(&[&pairs.batch[i][..], &free[i], &contracted].concat()),
    }
}

/// A convolution is linear in each of its three tensors, so each gradient is the same window in another role.
fn conv<'g>(window: &Conv, i: usize, x: &[Expr<'g>], dy: Expr<'g>) -> Expr<'g> {
    let (role, a, b) = match (window.role, i) {
        (ConvRole::Output, 0) => (ConvRole::Input, dy, x[1]),
        (ConvRole::Output, _) => (ConvRole::Filter, x[0], dy),
        (ConvRole::Input, 0) => (ConvRole::Output, dy, x[1]),
        (ConvRole::Input, _) => (ConvRole::Filter, dy, x[0]),
        (ConvRole::Filter, 0) => (ConvRole::Input, x[1], dy),
        (ConvRole::Filter, _) => (ConvRole::Output, x[0], dy),
    };
    a.conv(b, Conv { role, size: x[i].shape()[2..].into(), ..window.clone() })
}
