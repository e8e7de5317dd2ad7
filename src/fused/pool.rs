//! Pooling over the axes after the first two. Each output element is computed from its own list of input positions.

use itertools::{Itertools, izip};
use ndarray::{Dimension, IxDyn};

use super::window::{Sliding, Windows};
use crate::tensor::{DType, Scalar, Tensor};

/// The input positions that one output position reads along one axis.
#[derive(Clone)]
pub struct Span {
    inside: Vec<usize>,
    /// How many positions lie in the input or in its stated padding.
    padded: usize,
}

/// The windows of a pool over each spatial axis of `x`.
pub fn sliding_spans(x: &Tensor, sliding: &Sliding, kernel: &[i64]) -> Vec<Vec<Span>> {
    let sizes = &x.shape()[2..];
    let kernel = (0..sizes.len()).map(|axis| kernel.get(axis).map_or(1, |&size| size as usize)).collect_vec();
    let along = |(windows, &size, &taps): (Windows, &usize, &usize)| {
        let end = size as i128 + i128::from(windows.pads[1]);
        let span = |window: usize| {
            let padded = (0..taps).map(|tap| windows.position(window, tap)).take_while(|&at| at < end).collect_vec();
            let inside = padded.iter().filter_map(|&at| usize::try_from(at).ok()).filter(|&at| at < size).collect();
            Span { inside, padded: padded.len() }
        };
        (0..windows.count).map(span).collect()
    };
    izip!(sliding.windows(sizes, &kernel), sizes, &kernel).map(along).collect()
}

/// The windows that cover `input` positions with `output` nearly equal parts.
pub fn adaptive_spans(input: usize, output: usize) -> Vec<Span> {
    let span = |o: usize| {
        let inside = (o * input / output..((o + 1) * input).div_ceil(output)).collect_vec();
        Span { padded: inside.len(), inside }
    };
    (0..output).map(span).collect()
}

/// Calls `pool` for each output element with the flat indices of its window, in row-major order, and its padded size.
fn windows<T>(x: &Tensor, spans: &[Vec<Span>], pool: impl Fn(&[usize], usize) -> T) -> (Vec<usize>, Vec<T>) {
    let shape = x.shape()[..2].iter().copied().chain(spans.iter().map(Vec::len)).collect_vec();
    let element = |at: IxDyn| {
        let mut flat = vec![at[0] * shape[1] + at[1]];
        let mut padded = 1;
        for ((spans, &size), &o) in spans.iter().zip(&x.shape()[2..]).zip(&at.slice()[2..]) {
            flat = flat.iter().cartesian_product(&spans[o].inside).map(|(outer, i)| outer * size + i).collect();
            padded *= spans[o].padded;
        }
        pool(&flat, padded)
    };
    let elements = ndarray::indices(&shape[..]).into_iter().map(element).collect();
    (shape, elements)
}

/// The largest element of each window and its flat index in `x`: the first of a tie, with NaN largest.
pub fn max_pool(x: &Tensor, spans: &[Vec<Span>]) -> [Tensor; 2] {
    let beats = |a: Scalar, b: Scalar| a > b || (a.to_f64().is_nan() && !b.to_f64().is_nan());
    let (shape, winners) = windows(x, spans, |window, _| {
        window.iter().copied().reduce(|best, i| if beats(x.get(i), x.get(best)) { i } else { best })
    });
    let values = winners.iter().map(|winner| winner.map_or(x.dtype().lowest(), |i| x.get(i)));
    let indices = winners.iter().map(|winner| winner.map_or(-1, |i| i as i64));
    [Tensor::from_scalars(x.dtype(), &shape, values), Tensor::from_scalars(DType::I64, &shape, indices)]
}

/// Renumbers flat indices into `shape` so that the first spatial axis runs fastest.
pub fn column_major(indices: &Tensor, shape: &[usize]) -> Tensor {
    let renumber = |&index: &i64| {
        let mut plane = index;
        let mut within = 0;
        for &size in shape[2..].iter().rev() {
            within = within * size as i64 + plane % size as i64;
            plane /= size as i64;
        }
        plane * shape[2..].iter().product::<usize>() as i64 + within
    };
    Tensor::new(indices.shape(), indices.as_slice::<i64>().iter().map(renumber).collect())
}

pub fn avg_pool(x: &Tensor, spans: &[Vec<Span>], count_padding: bool) -> Tensor {
    let (shape, means) = windows(x, spans, |window, padded| {
        let sum: f64 = window.iter().map(|&i| x.get(i).to_f64()).sum();
        sum / if count_padding { padded } else { window.len() } as f64
    });
    Tensor::from_scalars(x.dtype(), &shape, means)
}

pub fn lp_pool(x: &Tensor, spans: &[Vec<Span>], p: f64) -> Tensor {
    let (shape, norms) = windows(x, spans, |window, _| {
        window.iter().map(|&i| x.get(i).to_f64().abs().powf(p)).sum::<f64>().powf(1.0 / p)
    });
    Tensor::from_scalars(x.dtype(), &shape, norms)
}
