//! StableHLO's shapes are fixed. A window may still move: an offset that is read from an input becomes an index.

use std::borrow::Cow;

use itertools::{Itertools, izip};

use crate::decomp::math::elementary::floor_mod;
use crate::error::{Result, error};
use crate::format::portable;
use crate::ir::{Builder, Expr, Graph, Prim, Type, select, stack};
use crate::shape::{Atom, Dim, Symbol};
use crate::tensor::DType;

/// The graph with no symbol left, or an error that says how to fix one.
pub fn without_symbols(graph: &Graph) -> Result<Cow<'_, Graph>> {
    let symbols = graph.signature().into_iter().flat_map(|(_, ty)| ty.shape.dims()).flat_map(|dim| dim.symbols());
    let names = symbols.filter(|symbol| matches!(symbol, Symbol::Size(_))).map(|symbol| symbol.name().to_owned());
    let names = names.unique().collect_vec();
    if !names.is_empty() {
        let listed = names.iter().map(|name| format!("{name:?}")).join(", ");
        return Err(error!("StableHLO needs fixed sizes, but these are dynamic: {listed}").needing(names));
    }
    let is_moving_conv = |prim: &Prim| matches!(prim, Prim::Conv(_)) && !prim.is_static();
    if let Some(node) =
        graph.nodes().iter().rfind(|node| !node.ty.shape.is_static() || node.prim().is_some_and(is_moving_conv))
    {
        let error = error!("StableHLO needs fixed sizes, but those of {} are read from an input's elements", node.ty);
        return Err(graph.blame(node.origin, error.help("make that input a constant, or write ONNX")));
    }
    portable::rewrite(graph, |prim, _| !prim.is_static(), &index)
}

fn index<'g>(builder: &'g Builder, prim: &Prim, args: &[Expr<'g>], ty: Type) -> Option<Expr<'g>> {
    Some(match *prim {
        Prim::Dim { values, shape } => {
            stack(&values.iter().map(|&dim| value(builder, dim)).collect_vec(), 0).reshape(shape)
        }
        Prim::Slice { starts, sizes, ref steps } => {
            izip!(0.., &*starts, &*sizes, steps).fold(args[0], |x, (axis, &start, &size, &step)| match start {
                Dim::Known(_) => x.strided(axis, start, size, step),
                _ => x.gather(builder.iota(size) * step as i64 + value(builder, start), axis, 0),
            })
        }
        // Each position outside the operand reads one element of padding that is added at its end.
        Prim::Pad { low, .. } => izip!(0.., &*low, &*ty.shape).fold(args[0], |x, (axis, &low, &size)| {
            let source = builder.iota(size) - value(builder, low);
            x.pad_axis(axis, 0, 1, args[1]).gather(
                select(source.lt(0), x.dim(axis), source.minimum(x.dim(axis))),
                axis,
                0,
            )
        }),
        _ => return None,
    })
}

/// A size as a 0-D i64 that is computed from the inputs.
fn value(builder: &Builder, dim: Dim) -> Expr<'_> {
    let of = |dim: Dim| value(builder, dim);
    let atom = |atom: &Atom| match *atom {
        Atom::Symbol(Symbol::Element(ref name, index)) => {
            let input = builder.graph().inputs()[name];
            Expr::new(builder, input).flatten().at(0, index).cast(DType::I64)
        }
        Atom::Div(a, b) => (of(a) - floor_mod(of(a), of(b))) / of(b),
        Atom::Mod(a, b) => floor_mod(of(a), of(b)),
        Atom::Min(a, b) => of(a).minimum(of(b)),
        Atom::Max(a, b) => of(a).maximum(of(b)),
        Atom::Broadcast(ref dims) => dims.iter().fold(of(Dim::ONE), |size, &dim| select(size.eq(1), of(dim), size)),
        Atom::Symbol(Symbol::Size(_)) | Atom::Overflow => unreachable!("only elements of inputs are left"),
    };
    let terms = dim.terms().into_iter();
    let products = terms
        .map(|term| term.factors.iter().fold(builder.size(term.coefficient), |product, factor| product * atom(factor)));
    products.reduce(|a, b| a + b).unwrap_or_else(|| builder.size(0))
}
