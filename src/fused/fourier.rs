//! Fourier transforms, as the sums that define them.

use std::f64::consts::TAU;

use ndarray::{ArrayD, Axis, Dimension, IxDyn};

use crate::tensor::Tensor;

/// A complex number.
type Complex = [f64; 2];

/// `Σ signal(t) exp(sign 2πi bin t / length)`.
fn bin_of(signal: impl Fn(usize) -> Complex, length: usize, bin: usize, sign: f64) -> Complex {
    (0..length).fold([0.0; 2], |[re, im], t| {
        let (sin, cos) = (sign * TAU * (bin * t % length) as f64 / length as f64).sin_cos();
        let [x, y] = signal(t);
        [re + x * cos - y * sin, im + x * sin + y * cos]
    })
}

/// The element of `x[.., 1 or 2]` at a position, whatever that says of the last axis.
fn complex_at(x: &ArrayD<f64>, mut at: IxDyn) -> Complex {
    let last = x.ndim() - 1;
    [0, 1].map(|part| {
        at[last] = part;
        x.get(&at).copied().unwrap_or(0.0)
    })
}

pub fn dft(x: &Tensor, axis: usize, length: Option<usize>, inverse: bool, onesided: bool) -> Tensor {
    let input = x.to_array::<f64>();
    let is_real = inverse && onesided;
    let length =
        length.unwrap_or_else(|| if is_real { 2 * (input.len_of(Axis(axis)) - 1) } else { input.len_of(Axis(axis)) });
    let mut shape = input.raw_dim();
    shape[axis] = if onesided && !inverse { length / 2 + 1 } else { length };
    shape[input.ndim() - 1] = if is_real { 1 } else { 2 };
    let y = ArrayD::from_shape_fn(shape, |at: IxDyn| {
        let stored = |t: usize| {
            let mut at = at.clone();
            at[axis] = t;
            complex_at(&input, at)
        };
        // The spectrum of a real signal mirrors itself, conjugated.
        let mirrored = |t: usize| [stored(length - t)[0], -stored(length - t)[1]];
        let signal = |t: usize| if is_real && 2 * t > length { mirrored(t) } else { stored(t) };
        let part = bin_of(signal, length, at[axis], if inverse { 1.0 } else { -1.0 })[at[at.ndim() - 1]];
        if inverse { part / length as f64 } else { part }
    });
    Tensor::from_array(x.dtype(), &y)
}

/// `[B, frames, bins, 2]` from `x[B, L, 1 or 2]`.
pub fn stft(x: &Tensor, window: Option<&Tensor>, step: usize, length: usize, onesided: bool) -> Tensor {
    let input = x.to_array::<f64>();
    let frames = (0..).step_by(step).take_while(|start| start + length <= x.shape()[1]).count();
    let bins = if onesided { length / 2 + 1 } else { length };
    let y = ndarray::Array4::from_shape_fn((x.shape()[0], frames, bins, 2), |(b, frame, bin, part)| {
        let weight = |t: usize| window.map_or(1.0, |window| window.get(t).to_f64());
        let signal = |t: usize| complex_at(&input, IxDyn(&[b, frame * step + t, 0])).map(|part| part * weight(t));
        bin_of(signal, length, bin, -1.0)[part]
    });
    Tensor::from_array(x.dtype(), &y)
}
