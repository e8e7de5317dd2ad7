//! What the builder does as it goes: drop no-ops, merge a layout op into one of its kind, and fold small constants.
//!
//! Anything that needs a choice is left to `simplify`.

use itertools::Itertools;

use super::{Binary, Builder, Expr, Prim, Type, Unary, eval};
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
    /// Says that the graph is being fitted to a target. From here on, and in later passes, no fold brings in a
    /// primitive that a rule has replaced.
    pub(crate) fn mark_fitted(&self) {
        self.state.borrow_mut().graph.fitted = true;
    }

    /// A simpler node with the same value, if there is a plain one.
    pub(super) fn fold<'g>(&'g self, prim: &Prim, args: &[Expr<'g>], ty: Type) -> Option<Expr<'g>> {
        if let Prim::Dim { values, .. } = prim {
            let known: Vec<i64> = values.iter().map(|value| value.known()).collect::<Option<_>>()?;
            return Some(self.constant(Tensor::new(&ty.shape.known()?, known)));
        }
        let &x = args.first()?;
        if does_nothing(prim, x.ty(), args.len(), ty) {
            return Some(x);
        }
        self.join_layouts(prim, x, ty).or_else(|| self.reciprocal_root(prim, args)).or_else(|| {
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

    fn join_layouts<'g>(&'g self, prim: &Prim, x: Expr<'g>, ty: Type) -> Option<Expr<'g>> {
        if let Prim::Broadcast { axes, .. } = prim
            && !axes.is_empty()
            && let Some(value) = x.splat()
        {
            return Some(self.full(ty, value));
        }
        let (joined, source) = {
            let graph = self.graph();
            let node = &graph[x.value()];
            let &source = node.args.first()?;
            (joined_layout(prim, node.prim()?, graph[source].ty.shape, node.ty.shape)?, source)
        };
        Some(self.apply_typed(joined, &[Expr::new(self, source)], ty))
    }

    /// `1 / sqrt(x)` is how ONNX spells `rsqrt`. Joined before the gradient is taken, it halves that too.
    fn reciprocal_root<'g>(&'g self, prim: &Prim, args: &[Expr<'g>]) -> Option<Expr<'g>> {
        let (Prim::Binary(Binary::Div), [one, root]) = (prim, args) else { return None };
        let x = {
            let node = &self.graph()[root.value()];
            (node.prim()? == &Prim::Unary(Unary::Sqrt)).then(|| node.args[0])?
        };
        (one.splat()?.to_f64() == 1.0 && !self.graph().fitted).then(|| Expr::new(self, x).rsqrt())
    }

    /// A layout op or an elementwise op on uniform tensors gives a uniform tensor, of any shape.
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
        let mut stored = 0;
        let mut tensors = Vec::new();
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

/// Whether a primitive gives its first operand back, from that operand's type and the number of operands.
pub fn does_nothing(prim: &Prim, first: Type, operands: usize, ty: Type) -> bool {
    match prim {
        Prim::Cast(_) | Prim::Bitcast(_) | Prim::Reshape(_) | Prim::Broadcast { .. } => first == ty,
        Prim::Transpose(permutation) => permutation.is_sorted(),
        Prim::Slice { starts, steps, .. } => {
            first == ty && starts.iter().all(|&start| start == 0) && steps.iter().all(|&step| step == 1)
        }
        Prim::Pad { low, high } => low.iter().chain(high.iter()).all(|&amount| amount == 0),
        Prim::Concat { .. } => operands == 1,
        Prim::Reverse(axes) => axes.iter().all(|&axis| ty.shape[axis] == 1),
        Prim::Reduce { axes, .. } | Prim::Mean { axes } => axes.is_empty(),
        _ => false,
    }
}

/// The one layout op that does `inner`, from the shape `source` to `middle`, and then `outer`.
pub fn joined_layout(outer: &Prim, inner: &Prim, source: Shape, middle: Shape) -> Option<Prim> {
    let through = |outer: &[usize], inner: &[usize]| inner.iter().map(|&axis| outer[axis]).collect::<Axes>();
    Some(match (outer, inner) {
        (Prim::Reshape(_), Prim::Reshape(_)) => outer.clone(),
        (Prim::Transpose(outer), Prim::Transpose(inner)) => Prim::Transpose(through(inner, outer)),
        (Prim::Reverse(outer), Prim::Reverse(inner)) => {
            Prim::Reverse((0..middle.rank()).filter(|axis| outer.contains(axis) != inner.contains(axis)).collect())
        }
        (&Prim::Broadcast { shape, ref axes }, Prim::Broadcast { axes: inner, .. }) => {
            Prim::Broadcast { shape, axes: through(axes, inner) }
        }
        (&Prim::Broadcast { shape, ref axes }, Prim::Reshape(_)) if reshapes_only_ones(source, middle) => {
            let real = axes.iter().zip(middle.dims()).filter(|&(_, &size)| size != 1).map(|(&axis, _)| axis);
            Prim::Broadcast { shape, axes: placement(source, real, shape.rank())? }
        }
        _ => return None,
    })
}

/// For two tensors that are padded to one shape, each given as `[low, its shape, high]`: the axis along which one starts
/// just where the other ends, and whether the second comes first.
pub fn abutting(padded @ [[a_low, _, a_high], [b_low, _, b_high]]: [[Shape; 3]; 2]) -> Option<(usize, bool)> {
    let differs = |&axis: &usize| (a_low[axis], a_high[axis]) != (b_low[axis], b_high[axis]);
    let axis = (0..a_low.len()).filter(differs).exactly_one().ok()?;
    let comes_first = |[low, shape, _]: [Shape; 3], [next, ..]: [Shape; 3]| low[axis] + shape[axis] == next[axis];
    let [a, b] = padded;
    (comes_first(a, b) || comes_first(b, a)).then(|| (axis, !comes_first(a, b)))
}

/// Rising axes below `rank` for a shape: the `real` ones for its sizes other than 1, and any that is free for a 1.
fn placement(shape: Shape, mut real: impl Iterator<Item = usize>, rank: usize) -> Option<Axes> {
    let mut axes = Axes::new();
    for &size in shape.iter() {
        let next = axes.last().map_or(0, |last| last + 1);
        axes.push(if size == 1 { Some(next) } else { real.next() }.filter(|axis| (next..rank).contains(axis))?);
    }
    Some(axes)
}
