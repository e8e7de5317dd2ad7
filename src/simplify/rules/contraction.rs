//! Rewrites that fold layout into `dot` and the reductions, which name their axes.

use std::sync::Arc;

use egg::Id;

use super::layout::groups;
use super::{Match, Rewriter, reorder, sorted};
use crate::ir::{Dot, Prim, Reduce, reshapes_only_ones};
use crate::shape::{Axes, MAX_RANK, other_axes};

/// A label for each axis of a dot's result: batch axes by their position, and free ones by their side and axis.
fn labels(batch: usize, free: [&[usize]; 2]) -> Axes {
    let side = |side: usize| free[side].iter().map(move |axis| (side + 1) * MAX_RANK + axis);
    (0..batch).chain(side(0)).chain(side(1)).collect()
}

fn map_side(dot: &mut Dot, side: usize, f: impl Fn(usize) -> Option<usize>) -> Option<()> {
    dot.batch[side].iter_mut().chain(&mut dot.contract[side]).try_for_each(|axis| f(*axis).map(|new| *axis = new))
}

/// `dot(transpose(a), b)` → `dot(a, b)` on other axes, transposed if a's free axes change order
pub fn dot_of_transpose(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let Prim::Dot(old) = m.prim else { return None };
    if m.args.iter().all(|arg| arg.transposed().is_none()) {
        return None;
    }
    let mut dot = (**old).clone();
    let mut args = [m.args[0].id, m.args[1].id];
    let mut wanted = [0, 1].map(|side| old.free(side, m.args[side].ty.shape.rank()));
    for (side, (x, permutation)) in (0..2).filter_map(|side| Some((side, m.args[side].transposed()?))) {
        map_side(&mut dot, side, |axis| Some(permutation[axis]))?;
        wanted[side].iter_mut().for_each(|axis| *axis = permutation[*axis]);
        args[side] = x;
    }
    let batch = dot.batch[0].len();
    let given = wanted.clone().map(sorted);
    let result = e.make(Prim::Dot(Arc::new(dot)), &args)?;
    e.transpose(result, reorder(&labels(batch, [&given[0], &given[1]]), &labels(batch, [&wanted[0], &wanted[1]]))?)
}

/// `transpose(dot(a, b))` → a dot with its batch axes in another order, or `dot(b, a)`
pub fn transpose_of_dot(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let Prim::Transpose(permutation) = m.prim else { return None };
    let (dot, args) = m.args[0].find(|prim, args| if let Prim::Dot(dot) = prim { Some((dot, args)) } else { None })?;
    let (order, rest) = permutation.split_at(dot.batch[0].len());
    let batch = order.len();
    let middle = e.shape(args[0]).rank() - dot.contract[0].len();
    let sides = match rest.iter().copied() {
        rest if rest.clone().eq(batch..permutation.len()) => [0, 1],
        rest if rest.clone().eq((middle..permutation.len()).chain(batch..middle)) => [1, 0],
        _ => return None,
    };
    let batch = sides.map(|side| order.iter().map(|&position| dot.batch[side][position]).collect());
    let contract = sides.map(|side| dot.contract[side].clone());
    e.make(Prim::Dot(Arc::new(Dot { batch, contract, ..**dot })), &sides.map(|side| args[side]))
}

/// `dot(reshape(a), b)` → `reshape(dot(a, b))`, where the reshape touches only free axes
pub fn dot_of_reshape(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let Prim::Dot(old) = m.prim else { return None };
    let (dot, args) = (0..2).find_map(|side| {
        let x = m.args[side].reshaped()?;
        let groups = groups(e.shape(x), m.args[side].ty.shape)?;
        let untouched =
            |axis: usize| groups.iter().find(|(before, after)| before.len() == 1 && *after == (axis..axis + 1));
        let mut dot = (**old).clone();
        let mut args = [m.args[0].id, m.args[1].id];
        map_side(&mut dot, side, |axis| Some(untouched(axis)?.0.start))?;
        args[side] = x;
        Some((dot, args))
    })?;
    let result = e.make(Prim::Dot(Arc::new(dot)), &args)?;
    e.reshape(result, m.ty.shape)
}

fn reduced_axes(prim: &Prim) -> Option<&Axes> {
    if let Prim::Reduce { axes, .. } | Prim::Mean { axes } = prim { Some(axes) } else { None }
}

fn reduce_like(e: &mut Rewriter, prim: &Prim, x: Id, axes: Axes) -> Option<Id> {
    e.make(if let Prim::Reduce { op, .. } = *prim { Prim::Reduce { op, axes } } else { Prim::Mean { axes } }, &[x])
}

/// A reduction over axes of size 1 → a reshape
pub fn reduce_ones(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let is_trivial = reduced_axes(m.prim)?.iter().all(|&axis| m.args[0].ty.shape[axis] == 1);
    (is_trivial && !adds_floats(m)).then(|| e.reshape(m.args[0].id, m.ty.shape))?
}

/// Such a sum changes even a single term: it starts from 0, which turns -0 into 0.
fn adds_floats(m: &Match) -> bool {
    m.ty.dtype.is_float() && matches!(m.prim, Prim::Reduce { op: Reduce::Sum, .. } | Prim::Mean { .. })
}

/// `reduce(transpose(x))` → `transpose(reduce(x))`
pub fn reduce_of_transpose(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let (axes, (x, permutation)) = (reduced_axes(m.prim)?, m.args[0].transposed()?);
    let wanted: Axes = other_axes(permutation.len(), axes).iter().map(|&axis| permutation[axis]).collect();
    let result = reduce_like(e, m.prim, x, sorted(axes.iter().map(|&axis| permutation[axis])))?;
    e.transpose(result, reorder(&sorted(wanted.clone()), &wanted)?)
}

/// `reduce(reshape(x))` → `reshape(reduce(x))`, where the reshape only adds and drops axes of size 1
pub fn reduce_of_reshape(e: &mut Rewriter, m: &Match) -> Option<Id> {
    let axes = reduced_axes(m.prim)?;
    let x = m.args[0].reshaped()?;
    let from = e.shape(x);
    let to = m.args[0].ty.shape;
    let groups = reshapes_only_ones(from, to).then(|| groups(from, to))??;
    let reduced = groups.into_iter().filter(|(_, after)| after.clone().any(|axis| axes.contains(&axis)));
    let reduced: Axes = reduced.flat_map(|(before, _)| before).collect();
    let with_ones: Axes = (0..from.rank()).filter(|axis| reduced.contains(axis) || from[*axis] == 1).collect();
    let reduced = if from.without(&with_ones) == m.ty.shape { with_ones } else { reduced };
    let result = (!reduced.is_empty() || !adds_floats(m)).then(|| reduce_like(e, m.prim, x, reduced))??;
    e.reshape(result, m.ty.shape)
}
