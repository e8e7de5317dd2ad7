//! Convolutions over the axes after the first two. Each output element is one sum over its own list of taps.

use itertools::{Itertools, iproduct};
use ndarray::{Dimension, indices};

use crate::tensor::Tensor;

/// A window along one axis. Tap `k` of window `o` lies at `o * stride + k * dilation - low`.
pub struct Slide {
    pub stride: i64,
    pub dilation: i64,
    pub low: i64,
    pub output: usize,
}

impl Slide {
    /// The input position that reaches an output position through a tap, unless that is padding or a gap.
    /// In a transposed convolution the windows belong to the input, and lie on the output.
    fn source(&self, output: usize, tap: usize, input: usize, transposed: bool) -> Option<usize> {
        let (output, stride) = (output as i128, i128::from(self.stride));
        let offset = tap as i128 * i128::from(self.dilation) - i128::from(self.low);
        let position = match transposed {
            false => output * stride + offset,
            true if (output - offset) % stride == 0 => (output - offset) / stride,
            true => return None,
        };
        usize::try_from(position).ok().filter(|&position| position < input)
    }
}

/// Convolves `x[N, C, ..]` with `w[M, C / groups, ..]`, or if it is `transposed` with `w[C, M / groups, ..]`.
pub fn convolve(
    x: &Tensor,
    w: &Tensor,
    bias: Option<&Tensor>,
    slides: &[Slide],
    groups: usize,
    transposed: bool,
) -> Tensor {
    let (batch, channels) = (x.shape()[0], x.shape()[1]);
    let maps = if transposed { w.shape()[1] * groups } else { w.shape()[0] };
    let shape = [batch, maps].into_iter().chain(slides.iter().map(|slide| slide.output)).collect_vec();
    let [image, kernel, outputs] = [x.shape(), w.shape(), &shape].map(|shape| shape[2..].iter().product::<usize>());
    let (group_channels, group_maps) = (channels / groups, maps / groups);
    let (pixels, weights) = (x.to_vec::<f64>(), w.to_vec::<f64>());
    let mut y = vec![0.0; batch * maps * outputs];
    for (o, position) in indices(&shape[2..]).into_iter().enumerate().take(y.len()) {
        let taps = taps(position.slice(), slides, &x.shape()[2..], &w.shape()[2..], transposed);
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
fn taps(at: &[usize], slides: &[Slide], image: &[usize], kernel: &[usize], transposed: bool) -> Vec<(usize, usize)> {
    let mut taps = vec![(0, 0)];
    for (axis, slide) in slides.iter().enumerate() {
        let (input, size) = (image[axis], kernel[axis]);
        let along = (0..size).filter_map(|k| Some((slide.source(at[axis], k, input, transposed)?, k)));
        taps = iproduct!(taps, along).map(|(outer, (i, k))| (outer.0 * input + i, outer.1 * size + k)).collect();
    }
    taps
}
