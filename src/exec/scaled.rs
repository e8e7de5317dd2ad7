//! Takes the scales out of a product of two scaled tensors of bytes, which is then one of bytes.
//!
//! `Σ (a - za) sa (b - zb) sb = sa sb Σ (a - za) (b - zb)`. The sum on the right is exact, and about twice as quick.

use std::sync::Arc;

use itertools::Itertools;

use super::cut;
use crate::decomp::quantization::centred::centred_product;
use crate::ir::{Binary, Conv, ConvRole, Dot, Expr, Graph, Node, Op, Prim, Values};
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};
use crate::values;

/// So many products of two centred bytes fit an i32.
const MAX_DEPTH: usize = 1 << 15;
/// Fewer terms do not pay for scaling the result.
const MIN_DEPTH: i64 = 16;

/// The graph with each such product of f32 in integers, where one operand is a weight.
pub fn in_integers(graph: Arc<Graph>) -> Arc<Graph> {
    let is_constant = cut::constants(&graph);
    let widens_bytes = |node: &Node| {
        node.prim() == Some(&Prim::Cast(DType::F32))
            && node.args.iter().any(|&arg| graph[arg].ty.dtype.is_byte() && !is_constant[arg.index()])
    };
    if !graph.nodes().iter().any(widens_bytes) || graph.verify().is_err() {
        return graph;
    }
    let rewritten = graph.rewrite(|node, args| match node.prim() {
        Some(prim @ (Prim::Dot(_) | Prim::Conv(_))) => Ok(product(prim, [args.get(0), args.get(1)], node.ty.shape)),
        _ => Ok(None),
    });
    rewritten.map_or(graph, Arc::new)
}

fn product<'g>(prim: &Prim, operands: [Expr<'g>; 2], shape: Shape) -> Option<Values<'g>> {
    let [a, b] = [Scaled::of(operands[0])?, Scaled::of(operands[1])?];
    let rank = b.codes.rank();
    // The axis of the result that each parameter of `b` runs along.
    let (depth, to_result): (_, &dyn Fn(usize) -> Option<usize>) = match prim {
        Prim::Dot(dot) => (b.codes.shape().pick(&dot.contract[1]).numel(), &|axis| {
            let free = dot.free(1, rank);
            Some(shape.rank() - free.len() + free.iter().position(|&other| other == axis)?)
        }),
        Prim::Conv(conv) if conv.role == ConvRole::Output && conv.groups == 1 => {
            (b.codes.shape().without(&[0]).numel(), &|axis| (axis == 0).then_some(1))
        }
        _ => return None,
    };
    let is_deep = depth.surely_at_most(MAX_DEPTH) && depth.known()? >= MIN_DEPTH;
    if !is_deep || stored(b.codes).is_none() || a.scale.axis.is_some() || a.zero.axis.is_some() || shape.numel() == 0 {
        return None;
    }
    let factors: Vec<f64> = b.scale.numbers.iter().map(|scale| scale * a.scale.numbers[0]).collect();
    // Then nothing overflows or underflows, whichever way it is computed.
    let is_moderate = |x: &f64| (1e-15..1e12).contains(&x.abs());
    if !a.scale.numbers.iter().chain(&b.scale.numbers).all(is_moderate) {
        return None;
    }
    let builder = a.codes.builder();
    let on_result = |dtype, numbers: &[f64], axis: Option<usize>| {
        let after = axis.map_or(Some(0), |axis| Some(shape.rank() - to_result(axis)?))?;
        let sizes: Vec<usize> = (0..after).map(|place| if place == 0 { numbers.len() } else { 1 }).collect();
        Some(builder.constant(Tensor::from_scalars(dtype, &sizes, numbers.iter().copied())))
    };
    let factors = on_result(DType::F32, &factors, b.scale.axis)?;
    let a_zero = on_result(DType::I32, &a.zero.numbers, None)?;
    let b_zero = on_result(DType::I32, &b.zero.numbers, b.zero.axis)?;
    let (prim, left) = match prim {
        Prim::Dot(dot) => (Prim::Dot(Dot { wide: true, ..(**dot).clone() }.into()), a.codes),
        Prim::Conv(conv) => {
            let (conv, image) = with_zero_as_padding(conv, a.codes, b.codes.shape(), a_zero)?;
            (Prim::Conv(conv.into()), image)
        }
        _ => return None,
    };
    let sums = centred_product(&prim, [left, b.codes], [Some(a_zero), Some(b_zero)]);
    Some(values![sums.cast(DType::F32) * factors.broadcast_to(shape)])
}

/// The padding stands for 0, so the image gets its zero there, and the convolution reads no other.
fn with_zero_as_padding<'g>(conv: &Conv, image: Expr<'g>, filter: Shape, zero: Expr<'g>) -> Option<(Conv, Expr<'g>)> {
    if !conv.pads.iter().all(|&pad| Dim::ZERO.surely_at_most(pad)) {
        return None;
    }
    let high = |axis: usize| {
        let reach = (conv.size[axis] - 1) * conv.strides[axis] + (filter[2 + axis] - 1) * conv.dilations[axis] + 1;
        (reach - conv.pads[axis] - image.dim(2 + axis)).maximum(Dim::ZERO)
    };
    let [low, high] =
        [conv.pads, (0..conv.pads.rank()).map(high).collect()].map(|pads| pads.splice(0..0, &[Dim::ZERO; 2]));
    Some((Conv { pads: conv.pads.map(|_| Dim::ZERO), ..conv.clone() }, image.pad(low, high, zero.cast_like(image))))
}

/// `(codes - zero) scale`, where each zero is a number that a code could be.
struct Scaled<'g> {
    codes: Expr<'g>,
    zero: Parameter,
    scale: Parameter,
}

/// One stored number, or one for each position of an axis.
struct Parameter {
    numbers: Vec<f64>,
    axis: Option<usize>,
}

impl<'g> Scaled<'g> {
    fn of(x: Expr<'g>) -> Option<Self> {
        let mut moves = Vec::new();
        let mut x = Some(x).filter(|x| x.dtype() == DType::F32)?;
        while let Op::Prim(prim @ (Prim::Reshape(_) | Prim::Transpose(_))) = x.op() {
            moves.push(prim);
            x = x.operands()[0];
        }
        let factors = operands_of(x, &Prim::Binary(Binary::Mul))?;
        let scaled = Self::times(factors[0], factors[1]).or_else(|| Self::times(factors[1], factors[0]))?;
        let can_move = moves.is_empty() || scaled.zero.axis.or(scaled.scale.axis).is_none();
        let moved = |codes: Expr<'g>| moves.into_iter().rfold(codes, |codes, prim| x.builder().apply(prim, &[codes]));
        can_move.then(|| Self { codes: moved(scaled.codes), ..scaled })
    }

    fn times(centred: Expr<'g>, scale: Expr) -> Option<Self> {
        let difference = operands_of(centred, &Prim::Binary(Binary::Sub));
        let widened = difference.as_ref().map_or(centred, |operands| operands[0]);
        let codes = Some(operands_of(widened, &Prim::Cast(DType::F32))?[0]).filter(|codes| codes.dtype().is_byte())?;
        let zero = match difference {
            Some(operands) => Parameter::of(operands[1])?,
            None => Parameter { numbers: vec![0.0], axis: None },
        };
        let range = codes.dtype().lowest().to_f64()..=codes.dtype().highest().to_f64();
        let could_be_codes = zero.numbers.iter().all(|zero| zero.fract() == 0.0 && range.contains(zero));
        let scale = Parameter::of(scale)?;
        (could_be_codes && codes.shape() == centred.shape()).then_some(Self { codes, zero, scale })
    }
}

impl Parameter {
    fn of(x: Expr) -> Option<Self> {
        let (source, axes) = match x.op() {
            Op::Prim(Prim::Broadcast { axes, .. }) => (x.operands()[0], Some(axes)),
            _ => (x, None),
        };
        let bytes =
            operands_of(source, &Prim::Cast(DType::F32)).map(|args| args[0]).filter(|arg| arg.dtype().is_byte());
        let tensor = stored(bytes.unwrap_or(source))?;
        let axis = match tensor.shape().iter().positions(|&size| size != 1).at_most_one().ok()? {
            Some(long) => Some(axes?[long]),
            None => None,
        };
        Some(Self { numbers: tensor.scalars().map(|number| number.to_f64()).collect(), axis })
    }
}

fn operands_of<'g>(x: Expr<'g>, prim: &Prim) -> Option<Values<'g>> {
    matches!(x.op(), Op::Prim(own) if own == *prim).then(|| x.operands())
}

fn stored(x: Expr) -> Option<Tensor> {
    match x.op() {
        Op::Weight(weight) => Some(weight.tensor.clone()),
        Op::Prim(Prim::Const(tensor)) => Some(tensor),
        _ => None,
    }
}
