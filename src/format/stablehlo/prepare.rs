//! Rewrites a graph until each primitive is one StableHLO op that means the same on XLA.

use std::cell::Cell;

use super::takes_seed;
use crate::error::Result;
use crate::format::portable;
use crate::ir::{Binary, Builder, Expr, Graph, Prim, Reduce, Type, Unary, Value, select};
use crate::shape::Shape;
use crate::tensor::DType;

/// The prepared graph, and the name of the input that was added for the seed.
pub fn prepare(graph: &Graph) -> Result<(Graph, Option<String>)> {
    let names = std::iter::successors(Some("seed".to_owned()), |name| Some(format!("{name}_")));
    let name = names.take(graph.inputs().len() + 1).find(|name| !graph.inputs().contains_key(name)).unwrap_or_default();
    let seed: Cell<Option<Value>> = Cell::new(None);
    let expanded = portable::rewrite(graph, portable::is_unportable, &|builder, prim, args, _| {
        if matches!(prim, Prim::Random { .. }) && seed.get().is_none() {
            seed.set(Some(builder.input(&name, Type::new(DType::U64, Shape::scalar())).value()));
        }
        portable::expand(builder, prim, args, || Expr::new(builder, seed.get().expect("a draw has added the seed")))
    })?;
    let prepared = portable::rewrite(&expanded, |_, _| true, &replace)?.into_owned();
    Ok((prepared, takes_seed(graph).then_some(name)))
}

fn replace<'g>(builder: &'g Builder, prim: &Prim, args: &[Expr<'g>], ty: Type) -> Option<Expr<'g>> {
    let is_empty = |shape: Shape| shape.numel() == 0;
    if is_empty(ty.shape) || matches!(prim, Prim::Conv(_)) && args.iter().any(|arg| is_empty(arg.shape())) {
        return Some(builder.full(ty, 0));
    }
    Some(match (prim, args) {
        (Prim::Unary(Unary::Abs), &[x]) if ty.dtype.is_unsigned() => x,
        (Prim::Unary(Unary::Sign), &[x]) if ty.dtype.is_unsigned() => x.ne(0).cast_like(x),
        (Prim::Cast(to), &[x]) if to.is_half() => x.cast(DType::F32).cast(*to),
        (Prim::Binary(Binary::Max | Binary::Min), &[a, b]) if ty.dtype.is_float() => {
            // XLA drops a NaN where the result feeds a long sum.
            let may_be_nan = |x: &Expr| x.splat().is_none_or(|value| value.to_f64().is_nan());
            [a, b]
                .into_iter()
                .filter(may_be_nan)
                .fold(builder.apply(prim.clone(), args), |y, x| select(x.is_nan(), x, y))
        }
        (&Prim::Reduce { op, ref axes }, &[x]) => reduce(op, x.widened(), axes).cast_like(x),
        (Prim::Mean { axes }, &[x]) => (x.widened().sum(axes) / x.shape().pick(axes).numel()).cast_like(x),
        (&Prim::ArgMax { axis }, &[x]) => {
            let top = reduce(Reduce::Max, x, &[axis]).spread(x.shape(), &[axis]);
            let positions = select(x.eq(top) | x.is_nan(), builder.positions(x.shape(), axis), x.dim(axis));
            positions.reduce(Reduce::Min, &[axis])
        }
        (&Prim::Scatter { .. }, &[x, _, updates]) if is_empty(updates.shape()) => x,
        (&Prim::Scatter { axis, batch, combine: combine @ Some(_) }, &[x, indices, updates]) => {
            x.widened().scatter(indices, updates.widened(), axis, batch, combine).cast_like(x)
        }
        _ => return None,
    })
}

/// XLA's long max and min reductions drop NaN.
fn reduce<'g>(op: Reduce, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    match op {
        Reduce::Max | Reduce::Min if x.dtype().is_float() => select(x.is_nan().max(axes), f64::NAN, x.reduce(op, axes)),
        _ => x.reduce(op, axes),
    }
}
