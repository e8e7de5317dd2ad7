//! Convolutions over the axes after the first two. Each output element is one sum over its own list of taps.

use itertools::{Itertools, iproduct};
use ndarray::{Array3, Dimension, indices};

use super::activation::sigmoid;
use super::window::Windows;
use crate::tensor::Tensor;

/// The input position that reaches an output position through a tap, unless that is padding or a gap.
/// In a transposed convolution the windows belong to the input, and lie on the output.
fn source(windows: &Windows, output: usize, tap: usize, input: usize, transposed: bool) -> Option<usize> {
    let past_first_window = output as i128 - windows.position(0, tap);
    let position = match transposed {
        false => windows.position(output, tap),
        true if past_first_window % i128::from(windows.stride) == 0 => past_first_window / i128::from(windows.stride),
        true => return None,
    };
    usize::try_from(position).ok().filter(|&position| position < input)
}

/// Convolves `x[N, C, ..]` with `w[M, C / groups, ..]`, or if it is `transposed` with `w[C, M / groups, ..]`.
pub fn convolve(
    x: &Tensor,
    w: &Tensor,
    bias: Option<&Tensor>,
    per_axis: &[Windows],
    groups: usize,
    transposed: bool,
) -> Tensor {
    let batch = x.shape()[0];
    let channels = x.shape()[1];
    let maps = if transposed { w.shape()[1] * groups } else { w.shape()[0] };
    let shape = [batch, maps].into_iter().chain(per_axis.iter().map(|windows| windows.count)).collect_vec();
    let [image, kernel, outputs] = [x.shape(), w.shape(), &shape].map(|shape| shape[2..].iter().product::<usize>());
    let group_channels = channels / groups;
    let group_maps = maps / groups;
    let pixels = x.to_vec::<f64>();
    let weights = w.to_vec::<f64>();
    let mut y = vec![0.0; batch * maps * outputs];
    for (o, position) in indices(&shape[2..]).into_iter().enumerate().take(y.len()) {
        let taps = taps(position.slice(), per_axis, &x.shape()[2..], &w.shape()[2..], transposed);
        for (n, m) in iproduct!(0..batch, 0..maps) {
            let mut sum = bias.map_or(0.0, |bias| bias.get(m % bias.numel()).to_f64());
            for c in 0..group_channels {
                let channel = m / group_maps * group_channels + c;
                let filter = if transposed { channel * group_maps + m % group_maps } else { m * group_channels + c };
                for &(i, k) in &taps {
                    sum += pixels[(n * channels + channel) * image + i] * weights[filter * kernel + k];
                }
            }
            y[(n * maps + m) * outputs + o] = sum;
        }
    }
    Tensor::from_scalars(x.dtype(), &shape, y)
}

/// The flat positions in the image and in the kernel whose products make up one output position.
fn taps(
    at: &[usize],
    per_axis: &[Windows],
    image: &[usize],
    kernel: &[usize],
    transposed: bool,
) -> Vec<(usize, usize)> {
    let mut taps = vec![(0, 0)];
    for (axis, windows) in per_axis.iter().enumerate() {
        let input = image[axis];
        let size = kernel[axis];
        let along = (0..size).filter_map(|k| Some((source(windows, at[axis], k, input, transposed)?, k)));
        taps = iproduct!(taps, along).map(|(outer, (i, k))| (outer.0 * input + i, outer.1 * size + k)).collect();
    }
    taps
}

/// Filters each channel of `x[N, C, L]` with `w[C, 1, K]`, whose last tap is the present. Gives the result, and the
/// samples that a next call would look back on.
pub fn causal_conv(
    x: &Tensor,
    w: &Tensor,
    [bias, state]: [Option<&Tensor>; 2],
    dilation: usize,
    silu: bool,
) -> Vec<Tensor> {
    let &[batch, channels, length] = x.shape() else { unreachable!("the composite checks the rank") };
    let taps = w.shape()[2];
    let memory = (taps - 1) * dilation;
    // Time counts from the oldest sample that is remembered.
    let sample = |row: usize, time: usize| match time.checked_sub(memory) {
        Some(time) => x.get(row * length + time).to_f64(),
        None => state.map_or(0.0, |state| state.get(row * memory + time).to_f64()),
    };
    let y = Array3::from_shape_fn((batch, channels, length), |(n, c, t)| {
        let terms = (0..taps).map(|k| w.get(c * taps + k).to_f64() * sample(n * channels + c, t + k * dilation));
        let sum = terms.sum::<f64>() + bias.map_or(0.0, |bias| bias.get(c % bias.numel()).to_f64());
        if silu { sum * sigmoid(sum) } else { sum }
    });
    let state = Array3::from_shape_fn((batch, channels, memory), |(n, c, t)| sample(n * channels + c, length + t));
    [y, state].iter().map(|result| Tensor::from_array(x.dtype(), result)).collect()
}
