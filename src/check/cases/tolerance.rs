//! How far a back end's result for one node may be from the right one.

use crate::check::allowance::Allowance;
use crate::check::difference::{distances, scale};
use crate::ir::{Binary, Op, Prim, Reduce, Scan, Type, Unary, eval};
use crate::tensor::{DType, Tensor};

/// An element passes if it is within `absolute + relative |right|`.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

/// A few units in the last place of f32, as fast approximations of `sin` and `cos` reach them near their zeros.
const NEAR_A_ROOT: f64 = 1.0 / 32.0;

enum Accuracy {
    Exact,
    Relative,
    /// Relative, but near the roots of a periodic function.
    Periodic,
    /// Relative to the sum of the terms' magnitudes, in whatever order they are added.
    OfTerms,
}

fn accuracy(prim: &Prim) -> Accuracy {
    match prim {
        Prim::Unary(Unary::Neg | Unary::Abs | Unary::Sign | Unary::Floor | Unary::Round | Unary::Not) => {
            Accuracy::Exact
        }
        Prim::Unary(Unary::Sin | Unary::Cos) => Accuracy::Periodic,
        Prim::Binary(Binary::Max | Binary::Min) => Accuracy::Exact,
        Prim::Unary(_) | Prim::Binary(_) => Accuracy::Relative,
        Prim::Reduce { op, .. } | Prim::Scatter { combine: Some(op), .. } => match op {
            Reduce::Sum => Accuracy::OfTerms,
            Reduce::Prod => Accuracy::Relative,
            Reduce::Max | Reduce::Min => Accuracy::Exact,
        },
        Prim::Scan { op: Scan::Max, .. } => Accuracy::Exact,
        Prim::Scan { op: Scan::Prod, .. } => Accuracy::Relative,
        Prim::Scan { .. } | Prim::Mean { .. } | Prim::Dot(_) | Prim::Conv(_) => Accuracy::OfTerms,
        Prim::Const(_) | Prim::Iota(_) | Prim::Dim { .. } | Prim::Random { .. } => Accuracy::Exact,
        Prim::Cast(_) | Prim::Bitcast(_) | Prim::Compare(_) | Prim::Bitwise(_) | Prim::Select => Accuracy::Exact,
        Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } | Prim::Slice { .. } => Accuracy::Exact,
        Prim::Pad { .. } | Prim::Concat { .. } | Prim::Reverse(_) | Prim::Gather { .. } => Accuracy::Exact,
        Prim::Scatter { combine: None, .. } | Prim::ArgMax { .. } | Prim::ArgSort { .. } => Accuracy::Exact,
    }
}

impl Tolerance {
    /// For an op with these operands and these right results.
    pub fn of(op: &Op, operands: &[Tensor], results: &[Tensor]) -> Self {
        let Op::Prim(prim) = op else { return Self::of_long_computation(results) };
        let dtype = results[0].dtype();
        if !dtype.is_float() {
            return Self { relative: 0.0, absolute: 0.0 };
        }
        let Allowance { node, underflow, .. } = Allowance::of(dtype);
        let accumulated = Allowance::of(dtype.widened()).node;
        let (relative, absolute) = match accuracy(prim) {
            Accuracy::Exact => (0.0, 0.0),
            Accuracy::Relative => (node, 0.0),
            Accuracy::Periodic => (node, accumulated * NEAR_A_ROOT),
            Accuracy::OfTerms => (node, accumulated * magnitude_of_terms(prim, operands, &results[0])),
        };
        Self { relative, absolute: absolute.max(underflow) }
    }

    pub fn is_exact(self) -> bool {
        self.relative == 0.0 && self.absolute <= Allowance::of(DType::F16).underflow
    }

    /// For a result whose operands may have been rounded differently too.
    pub fn loosened(self, result: &Tensor) -> Self {
        Self { absolute: self.absolute + Self::of_long_computation(std::slice::from_ref(result)).absolute, ..self }
    }

    /// As `check` allows it: a share of the largest value.
    fn of_long_computation(results: &[Tensor]) -> Self {
        let floats = results.iter().filter(|result| result.dtype().is_float());
        let allowed = floats.map(|result| Allowance::of(result.dtype()).value * scale(result));
        Self { relative: 0.0, absolute: allowed.fold(0.0, f64::max) }
    }

    /// The positions of the elements that are too far off.
    pub fn misses<'a>(self, found: &'a Tensor, right: &'a Tensor) -> impl Iterator<Item = usize> + 'a {
        let misses = move |&(at, distance): &(usize, f64)| {
            distance == f64::INFINITY || distance > self.absolute + self.relative * right.get(at).to_f64().abs()
        };
        distances(found, right).enumerate().filter(misses).map(|(at, _)| at)
    }
}

/// The largest result that the same sums give with every finite term positive.
fn magnitude_of_terms(prim: &Prim, operands: &[Tensor], result: &Tensor) -> f64 {
    let magnitudes = |x: &Tensor| {
        let finite = x.scalars().map(|x| x.to_f64().abs()).map(|x| if x.is_finite() { x } else { 0.0 });
        if x.dtype().is_float() { Tensor::new(x.shape(), finite.collect()) } else { x.clone() }
    };
    let operands: Vec<_> = operands.iter().map(magnitudes).collect();
    eval(prim, &operands, Type::new(DType::F64, result.shape())).map_or(0.0, |sums| scale(&sums))
}
