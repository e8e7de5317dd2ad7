//! Rewrites of slices, pads and concats. A position is compared with another only where that can be proved.

use egg::Id;
use itertools::{Itertools, izip};

use super::{Class, Match, Rewriter, sorted};
use crate::ir::{Binary, Prim, abutting};
use crate::shape::{Axes, Dim, Shape, inverse_permutation};
use crate::simplify::egraph::Children;

#[derive(Clone, Copy)]
struct Padded {
    x: Id,
    value: Id,
    low: Shape,
    high: Shape,
}

impl Class {
    fn padded(&self) -> Option<Padded> {
        self.find(|prim, x| {
            if let Prim::Pad { low, high } = *prim { Some(Padded { x: x[0], value: x[1], low, high }) } else { None }
        })
    }

    fn joined(&self) -> Option<(&[Id], usize)> {
        self.find(|prim, parts| if let Prim::Concat { axis } = *prim { Some((parts, axis)) } else { None })
    }

    fn sliced(&self) -> Option<(Id, Shape, &Axes)> {
        self.find(
            |prim, x| if let Prim::Slice { starts, steps, .. } = prim { Some((x[0], *starts, steps)) } else { None },
        )
    }
}

fn zip_with(a: Shape, b: Shape, f: impl Fn(Dim, Dim) -> Dim) -> Shape {
    a.iter().zip(b.dims()).map(|(&a, &b)| f(a, b)).collect()
}

/// Whether a window of one axis lies within `begin..end`.
fn lies_within(start: Dim, size: Dim, step: usize, begin: Dim, end: Dim) -> bool {
    begin.surely_at_most(start) && (start + (size - 1) * step + 1).surely_at_most(end)
}

/// A slice, pad, concat or reversal of tensors that are transposed alike → the transpose of one
pub fn window_of_transpose(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (Prim::Slice { .. } | Prim::Pad { .. } | Prim::Concat { .. } | Prim::Reverse(_)) = m.prim else { return None };
    let (_, permutation) = m.args[0].transposed()?;
    let inverse = inverse_permutation(permutation);
    let prim = match m.prim {
        Prim::Slice { starts, sizes, steps } => {
            let steps = inverse.iter().map(|&axis| steps[axis]).collect();
            Prim::Slice { starts: starts.pick(&inverse), sizes: sizes.pick(&inverse), steps }
        }
        Prim::Pad { low, high } => Prim::Pad { low: low.pick(&inverse), high: high.pick(&inverse) },
        Prim::Concat { axis } => Prim::Concat { axis: permutation[*axis] },
        Prim::Reverse(axes) => Prim::Reverse(sorted(axes.iter().map(|&axis| permutation[axis]))),
        _ => return None,
    };
    let undone = |arg: &Class| match arg.ty.shape.is_empty() {
        true => Some(arg.id),
        false => arg.transposed().filter(|(_, other)| *other == permutation).map(|(x, _)| x),
    };
    let result = e.make(prim, &m.args.iter().map(undone).collect::<Option<Children>>()?)?;
    e.transpose(result, permutation.clone())
}

/// `slice(slice(x))` → `slice(x)`
pub fn slice_of_slice(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let &Prim::Slice { starts, sizes, ref steps } = m.prim else { return None };
    let (x, first_starts, first_steps) = m.args[0].sliced()?;
    let starts =
        izip!(first_starts.dims(), starts.dims(), first_steps).map(|(&first, &start, &step)| first + start * step);
    let steps = steps.iter().zip(first_steps).map(|(step, first)| step.checked_mul(*first)).collect::<Option<_>>()?;
    e.make(Prim::Slice { starts: starts.collect(), sizes, steps }, &[x])
}

/// `slice(broadcast(x))` → `broadcast(slice(x))`
pub fn slice_of_broadcast(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let &Prim::Slice { starts, sizes, ref steps } = m.prim else { return None };
    let (x, axes) = m.args[0].broadcast()?;
    let window = |(&axis, &size): (&usize, &Dim)| match m.args[0].ty.shape[axis] {
        whole if size == 1 || (starts[axis], sizes[axis], steps[axis]) == (Dim::ZERO, whole, 1) => {
            Some((Dim::ZERO, size, 1))
        }
        whole => (size == whole).then(|| (starts[axis], sizes[axis], steps[axis])),
    };
    let windows: Vec<_> = axes.iter().zip(e.shape(x).dims()).map(window).collect::<Option<_>>()?;
    let (starts, cut, steps): (Vec<_>, Vec<_>, _) = windows.into_iter().multiunzip();
    let result = e.make(Prim::Slice { starts: starts.into(), sizes: cut.into(), steps }, &[x])?;
    e.broadcast(result, sizes, axes.clone())
}

/// A slice within one part of a concat → a slice of that part
pub fn slice_of_concat(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let &Prim::Slice { starts, sizes, ref steps } = m.prim else { return None };
    let (parts, axis) = m.args[0].joined().filter(|(parts, _)| parts.len() <= MAX_PARTS)?;
    let mut end = Dim::ZERO;
    let (part, begin) = parts.iter().find_map(|&part| {
        let begin = end;
        end = begin + e.shape(part)[axis];
        lies_within(starts[axis], sizes[axis], steps[axis], begin, end).then_some((part, begin))
    })?;
    e.make(Prim::Slice { starts: starts.with(axis, starts[axis] - begin), sizes, steps: steps.clone() }, &[part])
}

/// A slice within what was padded → a slice of that
pub fn slice_of_pad(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let &Prim::Slice { starts, sizes, ref steps } = m.prim else { return None };
    let Padded { x, low, .. } = m.args[0].padded()?;
    let mut axes = izip!(starts.dims(), sizes.dims(), steps, low.dims(), e.shape(x).dims());
    let inside = axes.all(|(&start, &size, &step, &low, &inner)| lies_within(start, size, step, low, low + inner));
    inside.then(|| {
        e.make(
            Prim::Slice { starts: zip_with(starts, low, |start, low| start - low), sizes, steps: steps.clone() },
            &[x],
        )
    })?
}

/// `pad(pad(x, v), v)` → `pad(x, v)`
pub fn pad_of_pad(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let &Prim::Pad { low, high } = m.prim else { return None };
    let inner = m.args[0].padded().filter(|inner| inner.value == m.args[1].id)?;
    let [low, high] = [(low, inner.low), (high, inner.high)].map(|(a, b)| zip_with(a, b, |a, b| a + b));
    e.make(Prim::Pad { low, high }, &[inner.x, inner.value])
}

/// `pad(a, 0) + pad(b, 0)` → `pad(concat(a, b), 0) + 0`, where b starts just where a ends. The last addition turns
/// -0 into 0, as the first did.
pub fn sum_of_pads(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let Prim::Binary(Binary::Add) = m.prim else { return None };
    let zero_padded = |arg: &Class| {
        let before_addition = |prim: &Prim, x: &[Id]| {
            (matches!(prim, Prim::Binary(Binary::Add)) && e.class(x[1]).is(0.0)).then(|| e.class(x[0]).padded())?
        };
        arg.padded().or_else(|| arg.find(before_addition)).filter(|padded| e.class(padded.value).is(0.0))
    };
    let a = zero_padded(&m.args[0])?;
    let b = zero_padded(&m.args[1])?;
    let (axis, is_swapped) = abutting([a, b].map(|padded| [padded.low, e.shape(padded.x), padded.high]))?;
    let (first, second) = if is_swapped { (b, a) } else { (a, b) };
    let both = e.make(Prim::Concat { axis }, &[first.x, second.x])?;
    let padded = e.make(Prim::Pad { low: first.low, high: second.high }, &[both, first.value])?;
    let zero = e.full(m.ty, 0.0)?;
    e.make(Prim::Binary(Binary::Add), &[padded, zero])
}

/// A concat of neighbouring slices of one tensor → one slice
pub fn concat_of_slices(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let &Prim::Concat { axis } = m.prim else { return None };
    let (x, starts, steps) = m.args[0].sliced().filter(|(_, _, steps)| steps[axis] == 1)?;
    m.args.iter().try_fold(starts[axis], |start, part| {
        (part.sliced()? == (x, starts.with(axis, start), steps)).then(|| start + part.ty.shape[axis])
    })?;
    e.make(Prim::Slice { starts, sizes: m.ty.shape, steps: steps.clone() }, &[x])
}

/// Rules that look through a concat's parts stop at this many, or a long chain of them would take quadratic time.
const MAX_PARTS: usize = 64;

/// A concat with parts that are empty, or are concats along the same axis → one concat
pub fn concat_of_concat(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let &Prim::Concat { axis } = m.prim else { return None };
    let mut parts = Children::new();
    for part in m.args.iter().filter(|part| part.ty.shape[axis] != 0) {
        let inner = part.joined().filter(|&(inner, along)| along == axis && inner.len() < MAX_PARTS);
        parts.extend_from_slice(inner.map_or(&[part.id], |(inner, _)| inner));
    }
    parts.iter().ne(m.args.iter().map(|part| &part.id)).then(|| e.make(m.prim.clone(), &parts))?
}

/// A gather at one known index, or at `0, 1, ..`, all surely in range → a slice
pub fn gather_of_range(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (&Prim::Gather { axis, batch: 0 }, [x, indices]) = (m.prim, m.args) else { return None };
    let (start, size) = match indices.splat {
        Some(index) if indices.ty.shape.numel() == 1 => (Dim::Known(i128::from(index) as i64), Dim::ONE),
        _ => {
            let flat = indices.reshaped().map(|flat| e.class(flat));
            (
                Dim::ZERO,
                flat.as_ref()
                    .unwrap_or(indices)
                    .find(|prim, _| if let Prim::Iota(len) = *prim { Some(len) } else { None })?,
            )
        }
    };
    let shape = x.ty.shape;
    let starts = shape.map(|_| Dim::ZERO).with(axis, start);
    let slice = Prim::Slice { starts, sizes: shape.with(axis, size), steps: Axes::from_elem(1, shape.rank()) };
    let window = lies_within(start, size, 1, Dim::ZERO, shape[axis]).then(|| e.make(slice, &[x.id]))??;
    e.reshape(window, m.ty.shape)
}
