//! Rewrites that move reshapes, transposes and broadcasts past each other and past arithmetic.

use std::ops::Range;

use egg::Id;
use smallvec::SmallVec;

use super::{Class, Match, Rewriter, reorder, sorted};
use crate::ir::{Prim, Type, joined_layout};
use crate::shape::{Axes, Dim, Shape, inverse_permutation};
use crate::simplify::egraph::Children;

/// Runs of axes before and after a reshape that hold the same elements. An axis of size 1 may be paired with none.
pub type Groups = SmallVec<[(Range<usize>, Range<usize>); 6]>;

pub fn groups(from: Shape, to: Shape) -> Option<Groups> {
    let mut groups = Groups::new();
    let mut i = 0;
    let mut j = 0;
    let product = |dims: &[Dim]| Shape::from(dims).numel();
    while i < from.rank() || j < to.rank() {
        let (a, b) = match (from.get(i), to.get(j)) {
            (a, b) if a == b => (1, 1),
            (Some(&Dim::ONE), _) => (1, 0),
            (_, Some(&Dim::ONE)) => (0, 1),
            _ => {
                let left = from.rank() - i;
                let right = to.rank() - j;
                let mut lengths = (3..=left + right).flat_map(|both| (1..both).map(move |a| (a, both - a)));
                lengths.find(|&(a, b)| a <= left && b <= right && product(&from[i..i + a]) == product(&to[j..j + b]))?
            }
        };
        groups.push((i..i + a, j..j + b));
        (i, j) = (i + a, j + b);
    }
    Some(groups)
}

/// Two reshapes, transposes, broadcasts or reversals in a row → one
pub fn join_layouts(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let ([x], Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } | Prim::Reverse(_)) = (m.args, m.prim)
    else {
        return None;
    };
    let (joined, source) =
        x.find(|inner, args| Some((joined_layout(m.prim, inner, e.shape(*args.first()?), x.ty.shape)?, args[0])))?;
    e.make(joined, &[source])
}

/// A transpose that moves only axes of size 1 → a reshape
pub fn transpose_of_ones(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (Prim::Transpose(permutation), [x]) = (m.prim, m.args) else { return None };
    permutation.iter().filter(|&&axis| x.ty.shape[axis] != 1).is_sorted().then(|| e.reshape(x.id, m.ty.shape))?
}

/// `transpose(broadcast(x))` → `broadcast(transpose(x))`
pub fn transpose_of_broadcast(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let Prim::Transpose(permutation) = m.prim else { return None };
    let (x, axes) = m.args[0].broadcast()?;
    let inverse = inverse_permutation(permutation);
    let landing: Axes = axes.iter().map(|&axis| inverse[axis]).collect();
    let rising = sorted(landing.clone());
    let moved = e.transpose(x, reorder(&landing, &rising)?)?;
    e.broadcast(moved, m.ty.shape, rising)
}

/// The shape and the axes that a broadcast's operand needs to be broadcast to `to` in place of `from`.
fn respread(source: Shape, axes: &[usize], from: Shape, to: Shape) -> Option<(Shape, Axes)> {
    let size_at = |axis: usize| axes.iter().position(|&at| at == axis).map_or(Dim::ONE, |position| source[position]);
    let mut sizes = Vec::new();
    let mut landing = Axes::new();
    for (before, after) in
        groups(from, to)?.into_iter().filter(|(before, _)| before.clone().any(|axis| size_at(axis) != 1))
    {
        match before.len() == 1 && after.len() == 1 {
            true => sizes.push(size_at(before.start)),
            false if before.clone().all(|axis| size_at(axis) == from[axis]) => sizes.extend(&to[after.clone()]),
            false => return None,
        }
        landing.extend(after);
    }
    Some((sizes.into(), landing))
}

/// `reshape(broadcast(x))` → `broadcast(reshape(x))`, unless it mixes repeated axes with real ones
pub fn reshape_of_broadcast(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (Prim::Reshape(_), [arg]) = (m.prim, m.args) else { return None };
    let (x, axes) = arg.broadcast()?;
    let (shape, landing) = respread(e.shape(x), axes, arg.ty.shape, m.ty.shape)?;
    let moved = e.reshape(x, shape)?;
    e.broadcast(moved, m.ty.shape, landing)
}

/// `reshape(transpose(x))` → `transpose(reshape(x))`, where it merges only axes that were neighbours in x
pub fn reshape_of_transpose(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (Prim::Reshape(_), [arg]) = (m.prim, m.args) else { return None };
    let (x, permutation) = arg.transposed()?;
    let mut groups = groups(arg.ty.shape, m.ty.shape)?;
    let neighbours = |before: &Range<usize>| permutation[before.clone()].is_sorted_by(|a, b| a + 1 == *b);
    if !groups.iter().all(|(before, _)| neighbours(before)) {
        return None;
    }
    groups.sort_by_key(|(before, _)| permutation.get(before.start).copied().unwrap_or(usize::MAX));
    let order: Axes = groups.into_iter().flat_map(|(_, after)| after).collect();
    let moved = e.reshape(x, m.ty.shape.pick(&order))?;
    e.transpose(moved, inverse_permutation(&order))
}

/// `f(broadcast(a), broadcast(b))` → `broadcast(f(a, b))`, on the axes that either has
pub fn compute_before_broadcast(e: &mut Rewriter, m: &Match) -> Option<Id> {
    if !m.prim.is_elementwise() || m.args.iter().any(|arg| arg.broadcast().is_none()) {
        return None;
    }
    let varying = || m.args.iter().filter(|arg| arg.splat.is_none()).filter_map(Class::broadcast);
    // Each axis of the result has a size in the smaller tensor, or is left out of it.
    let mut sizes: SmallVec<[Option<Dim>; 6]> = SmallVec::from_elem(None, m.ty.shape.rank());
    for (x, axes) in varying() {
        for (&axis, &size) in axes.iter().zip(e.shape(x).dims()) {
            sizes[axis] = Some(match sizes[axis] {
                Some(other) if size == 1 => other,
                Some(other) if other != 1 && other != size => m.ty.shape[axis],
                _ => size,
            });
        }
    }
    let (kept, shape): (Axes, Vec<Dim>) =
        sizes.iter().enumerate().filter_map(|(axis, &size)| Some((axis, size?))).unzip();
    let shape = Shape::from(shape);
    let shrunk = |arg: &Class| match (arg.splat, arg.broadcast()?) {
        (Some(value), _) => e.full(Type { shape, ..arg.ty }, value),
        (None, (x, axes)) => e.broadcast(x, shape, reorder(&kept, axes)?),
    };
    let args: Children = (shape != m.ty.shape).then(|| m.args.iter().map(shrunk).collect::<Option<_>>())??;
    let result = e.make(m.prim.clone(), &args)?;
    e.broadcast(result, m.ty.shape, kept)
}

/// `f(transpose(a), b)` → `transpose(f(a, b'))`, where b is transposed alike or is a broadcast
pub fn compute_before_transpose(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (_, permutation) = m.args.iter().filter(|_| m.prim.is_elementwise()).find_map(Class::transposed)?;
    let alike = |arg: &Class| arg.transposed().is_some_and(|(_, other)| other == permutation);
    if !m.args.iter().all(|arg| alike(arg) || arg.broadcast().is_some())
        || m.args.iter().all(|arg| arg.broadcast().is_some())
    {
        return None;
    }
    let inverse = inverse_permutation(permutation);
    let undone =
        |arg: &Class| if alike(arg) { Some(arg.transposed()?.0) } else { e.transpose(arg.id, inverse.clone()) };
    let args: Children = m.args.iter().map(undone).collect::<Option<_>>()?;
    let result = e.make(m.prim.clone(), &args)?;
    e.transpose(result, permutation.clone())
}

/// `f(reshape(a), b)` → `reshape(f(a, b'))`, where b is reshaped alike or is a broadcast along axes that stay
pub fn compute_before_reshape(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let real = m.args.iter().filter(|arg| m.prim.is_elementwise() && arg.broadcast().is_none());
    let shape = e.shape(real.into_iter().next()?.reshaped()?);
    let plan = |arg: &Class| match (arg.reshaped().filter(|&x| e.shape(x) == shape), arg.broadcast()) {
        (Some(x), _) => Some((x, None)),
        (None, Some((x, axes))) if axes.is_empty() => Some((x, Some(Axes::new()))),
        (None, Some((x, axes))) => {
            let (needed, landing) = respread(e.shape(x), axes, m.ty.shape, shape)?;
            (needed == e.shape(x)).then_some((x, Some(landing)))
        }
        (None, None) => None,
    };
    let plans: SmallVec<[_; 3]> = m.args.iter().map(plan).collect::<Option<_>>()?;
    let undone = plans.into_iter().map(|(x, axes)| axes.map_or(Some(x), |axes| e.broadcast(x, shape, axes)));
    let args: Children = undone.collect::<Option<_>>()?;
    let result = e.make(m.prim.clone(), &args)?;
    e.reshape(result, m.ty.shape)
}
