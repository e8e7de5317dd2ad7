//! What the builder does as it goes: drop no-ops, join a move to the same kind of move, and compute small constants.
//!
//! Anything that needs a choice is left to `simplify`.

use itertools::Itertools;

use super::{Builder, Expr, Prim, Type, eval};
use crate::shape::{Axes, Shape};
use crate::tensor::Tensor;

/// The most elements that a folded operand may have.
const MAX_FOLDED: usize = 4096;

/// A folded constant may hold this many elements even where its operands hold fewer.
const FREE_GROWTH: usize = 16;

/// Whether a reshape only adds and removes axes of size 1.
pub fn reshapes_only_ones(from: Shape, to: Shape) -> bool {
    from.iter().filter(|&&dim| dim != 1).eq(to.iter().filter(|&&dim| dim != 1))
}

impl Builder {
    /// A simpler node with the same value, if there is a plain one.
    pub(super) fn fold<'g>(&'g self, prim: &Prim, args: &[Expr<'g>], ty: Type) -> Option<Expr<'g>> {
        if let Prim::Dim { values, .. } = prim {
            let known: Vec<i64> = values.iter().map(|value| value.known()).collect::<Option<_>>()?;
            return Some(self.constant(Tensor::new(&ty.shape.known()?, known)));
        }
        let &x = args.first()?;
        if does_nothing(prim, args, ty) {
            return Some(x);
        }
        self.join_moves(prim, x, ty).or_else(|| {
            let stored = |arg: &Expr| {
                let graph = self.graph();
                let node = &graph[arg.value()];
                let node = if let Some(Prim::Broadcast { .. }) = node.prim() { &graph[node.args[0]] } else { node };
                matches!(node.prim(), Some(Prim::Const(_) | Prim::Dim { .. }))
            };
            if !args.iter().all(stored) || matches!(prim, Prim::Broadcast { .. }) {
                return None;
            }
            self.fold_splats(prim, args, ty)
                .or_else(|| self.fold_constants(prim, args, ty))
                .or_else(|| self.fold_sizes(prim, args, ty))
        })
    }

    fn join_moves<'g>(&'g self, prim: &Prim, x: Expr<'g>, ty: Type) -> Option<Expr<'g>> {
        if !matches!(prim, Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. }) {
            return None;
        }
        let (inner, source) = {
            let graph = self.graph();
            let node = &graph[x.value()];
            (node.prim()?.clone(), node.args.first().map(|&arg| Expr::new(self, arg)))
        };
        let through = |outer: &[usize], inner: &[usize]| inner.iter().map(|&axis| outer[axis]).collect::<Axes>();
        let joined = match (prim, inner) {
            (Prim::Broadcast { axes, .. }, Prim::Const(one)) if one.numel() == 1 && !axes.is_empty() => {
                return Some(self.full(ty, one.get(0)));
            }
            (Prim::Reshape(_), Prim::Reshape(_)) => prim.clone(),
            (Prim::Transpose(outer), Prim::Transpose(inner)) => Prim::Transpose(through(&inner, outer)),
            (&Prim::Broadcast { shape, ref axes }, Prim::Broadcast { axes: inner, .. }) => {
                // Sizes that only the two guards together relate would need a third.
                let plain = source?.shape().iter().zip(&inner).all(|(&size, &axis)| size == 1 || size == x.dim(axis));
                plain.then(|| Prim::Broadcast { shape, axes: through(axes, &inner) })?
            }
            (&Prim::Broadcast { shape, ref axes }, Prim::Reshape(to)) => {
                Prim::Broadcast { shape, axes: through(axes, &embedding(source?.shape(), to)?) }
            }
            _ => return None,
        };
        Some(self.apply_typed(joined, &[source?], ty))
    }

    /// Moving or computing on uniform tensors gives a uniform tensor, of any shape.
    fn fold_splats<'g>(&'g self, prim: &Prim, args: &[Expr<'g>], ty: Type) -> Option<Expr<'g>> {
        let scalar = |arg: &Expr| Some(Tensor::from_scalars(arg.dtype(), &[], [arg.splat()?]));
        let scalars: Vec<Tensor> = args.iter().map(scalar).collect::<Option<_>>()?;
        let value = match prim {
            _ if prim.is_elementwise() => eval(prim, &scalars, Type::new(ty.dtype, Shape::scalar())).ok()?,
            Prim::Reshape(_) | Prim::Transpose(_) | Prim::Slice { .. } | Prim::Reverse(_) => scalars[0].clone(),
            Prim::Pad { .. } | Prim::Concat { .. } => scalars.into_iter().all_equal_value().ok()?,
            _ => return None,
        };
        Some(self.constant(value).broadcast_in(ty.shape, &[]))
    }

    fn fold_constants<'g>(&'g self, prim: &Prim, args: &[Expr<'g>], ty: Type) -> Option<Expr<'g>> {
        let numel =
            |shape: Shape| shape.numel().known().map(|numel| numel as usize).filter(|&numel| numel <= MAX_FOLDED);
        let (mut stored, mut tensors) = (0, Vec::new());
        let graph = self.graph();
        for arg in args {
            let node = &graph[arg.value()];
            numel(node.ty.shape)?;
            let source = node.args.first().map_or(node, |&source| &graph[source]).tensor()?;
            stored += source.numel();
            tensors.push(match node.prim()? {
                Prim::Const(tensor) => tensor.clone(),
                broadcast => eval(broadcast, std::slice::from_ref(source), node.ty).ok()?,
            });
        }
        drop(graph);
        if numel(ty.shape)? > stored.max(FREE_GROWTH) || !prim.is_static() {
            return None;
        }
        // A constant index that is out of range stays, and fails the run with its node's name.
        Some(self.constant(eval(prim, &tensors, ty).ok()?))
    }
}

fn does_nothing(prim: &Prim, args: &[Expr], ty: Type) -> bool {
    match prim {
        Prim::Cast(_) | Prim::Bitcast(_) | Prim::Reshape(_) | Prim::Broadcast { .. } => args[0].ty() == ty,
        Prim::Transpose(permutation) => permutation.is_sorted(),
        Prim::Slice { starts, steps, .. } => {
            args[0].ty() == ty && starts.iter().all(|&start| start == 0) && steps.iter().all(|&step| step == 1)
        }
        Prim::Pad { low, high } => low.iter().chain(high.iter()).all(|&amount| amount == 0),
        Prim::Concat { .. } => args.len() == 1,
        Prim::Reverse(axes) => axes.iter().all(|&axis| ty.shape[axis] == 1),
        Prim::Reduce { axes, .. } | Prim::Mean { axes } => axes.is_empty(),
        _ => false,
    }
}

/// Where the axes of `from` lie in `to`, if `to` only adds axes of size 1.
fn embedding(from: Shape, to: Shape) -> Option<Axes> {
    let mut candidates = to.iter().enumerate();
    let axes = from.iter().map(|size| candidates.find(|&(_, candidate)| candidate == size).map(|(axis, _)| axis));
    axes.collect::<Option<_>>().filter(|_| reshapes_only_ones(from, to))
}
