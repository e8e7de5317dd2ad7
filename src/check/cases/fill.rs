//! The operands of a case. They are seeded, so a case is the same each time it is written.

use fastrand::Rng;

use crate::ir::{Graph, Prim, Type};
use crate::tensor::{DType, Scalar, Tensor};

/// The value of a dynamic size.
const DYNAMIC_SIZE: usize = 17;

/// What the floats are. Integers take their whole range, unless it says otherwise.
#[derive(Clone, Copy)]
pub enum Fill {
    /// Zeros, ones, halves, extremes, infinities and NaN. Two operands of 256 elements meet in every pair.
    Edges,
    /// Of both signs and of every size, from tiny to huge. Half of the integers are small.
    Wide,
    /// From -2 to 2.
    Plain,
    /// The same, with a NaN and an infinity near the end.
    Special,
    /// Near 1: a long product stays in range, and a long sum outgrows a half's digits. Integers are odd.
    NearOne,
    /// Far from 0, where `exp` overflows.
    Large,
}

/// Inputs for a graph of one primitive. Indices are in range, and repeat.
pub fn inputs(graph: &Graph, fill: Fill) -> Vec<Tensor> {
    let mut random = Rng::with_seed(0);
    let signature = graph.signature();
    let draw = |(position, &(_, Type { dtype, shape })): (usize, &(&str, Type))| {
        let shape = shape.known().unwrap_or(vec![DYNAMIC_SIZE]);
        let numel = shape.iter().product();
        let element = |index| match graph[graph.outputs()[0]].prim() {
            Some(&(Prim::Gather { axis, .. } | Prim::Scatter { axis, .. })) if position == 1 => {
                random.i64(0..signature[0].1.shape[axis].known().unwrap_or(1)).into()
            }
            Some(Prim::Select) if position == 0 => random.bool().into(),
            _ => fill.element(dtype, position, index, numel, &mut random),
        };
        Tensor::from_scalars(dtype, &shape, (0..numel).map(element))
    };
    signature.iter().enumerate().map(draw).collect()
}

impl Fill {
    fn element(self, dtype: DType, operand: usize, index: usize, numel: usize, random: &mut Rng) -> Scalar {
        let unit = 2.0 * random.f64() - 1.0;
        match self {
            Self::Edges => {
                let edges = edges(dtype);
                edges[if operand == 1 { index / edges.len() } else { index + operand * index / 7 } % edges.len()]
            }
            _ if dtype == DType::Bool => random.bool().into(),
            Self::Wide if dtype.is_integer() && random.bool() => random.i64(-9..10).into(),
            Self::NearOne if dtype.is_integer() => (random.i64(..) | 1).into(),
            _ if dtype.is_integer() => random.i64(..).into(),
            Self::Wide => {
                let octaves = if dtype == DType::F16 { 8 } else { 24 };
                (unit * 2f64.powi(random.i32(-octaves..=octaves / 2))).into()
            }
            Self::Special if index + 1 == numel => f64::NAN.into(),
            Self::Special if index + 8 == numel => f64::INFINITY.into(),
            Self::Plain | Self::Special => (2.0 * unit).into(),
            Self::NearOne => (1.0 + unit / 4.0).into(),
            Self::Large => (1000.0 * unit).into(),
        }
    }
}

fn edges(dtype: DType) -> [Scalar; 16] {
    if dtype.is_float() {
        let [inf, nan] = [f64::INFINITY, f64::NAN];
        return [0.0, -0.0, 1.0, -1.0, 0.5, -1.5, 2.5, 3.0, 1e-4, -1e-4, 0.999, 9.25, -300.0, inf, -inf, nan]
            .map(Scalar::Float);
    }
    let [low, high] = [dtype.lowest(), dtype.highest()].map(i128::from);
    let bits = 8 * dtype.size() as i128;
    [0, 1, -1, 2, -2, 3, 0, 7, -7, 100, bits - 1, bits, low, low + 1, high - 1, high].map(Scalar::Int)
}
