//! Fourier transforms as matrix products, and the windows and filter banks that go with them.
//!
//! A complex tensor is a real one with a last axis of 2.

use std::f64::consts::TAU;

use crate::error::{Result, ensure};
use crate::ir::{Args, Builder, Composite, Expr, Values, select, stack};
use crate::shape::{Dim, Guard, resolve_axis};
use crate::tensor::DType;
use crate::{composite, values};

/// A transform up to this length is one matrix. A longer one is split by a factor of its length, if it has one.
const MAX_DIRECT: i64 = 32;

composite! {
    /// The discrete Fourier transform along an axis of `x[.., 1 or 2]`, cut or padded to `length`. With `onesided`,
    /// the forward transform gives the first `length / 2 + 1` bins, and the inverse takes those and gives a real signal.
    pub struct Dft: "dft"("x") {
        axis: i64 = -2,
        length: Option<Dim> = None,
        inverse: bool = false,
        onesided: bool = false,
    }

    /// The transforms of the frames of `x[B, L, 1 or 2]` that start `step` apart, each times `window`.
    pub struct Stft: "stft"("x", "window?") { step: Dim = Dim::ONE, length: Dim = Dim::ONE, onesided: bool = true }
}

/// A real part, and an imaginary one unless that is 0.
type Complex<'g> = (Expr<'g>, Option<Expr<'g>>);

/// `(a + bi) (c + di)`, for any product that is linear in both.
fn times<'g>(
    (a, b): Complex<'g>,
    [c, d]: [Expr<'g>; 2],
    product: impl Fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
) -> Complex<'g> {
    match b {
        Some(b) => (product(a, c) - product(b, d), Some(product(a, d) + product(b, c))),
        None => (product(a, c), Some(product(a, d))),
    }
}

fn each<'g>((re, im): Complex<'g>, f: impl Fn(Expr<'g>) -> Expr<'g>) -> Complex<'g> {
    (f(re), im.map(f))
}

/// `exp(2πi sign j k / length)` for `j < rows` and `k < columns`. Whole turns are dropped in integers, where it is exact.
fn roots(like: Expr, [rows, columns]: [Dim; 2], length: Dim, sign: f64) -> [Expr; 2] {
    let builder = like.builder();
    let steps = (builder.iota(rows).unsqueeze(&[1]) * builder.iota(columns) + length / 2) % length - length / 2;
    let angle = steps.cast_like(like) / length * (sign * TAU);
    [angle.cos(), angle.sin()]
}

/// The first `bins` bins of the transform of `length` along axis 1 of `x[rows, length]`.
fn transform(x: Complex, length: Dim, bins: Dim, sign: f64) -> Complex {
    let factor = length.known().filter(|&length| length > MAX_DIRECT).and_then(|length| {
        // The largest small factor, or else the least of the others.
        let mut factors = (2..=length.isqrt().min(MAX_DIRECT)).rev().chain(MAX_DIRECT..=length.isqrt().min(1 << 12));
        factors.find(|factor| length % factor == 0)
    });
    let Some(factor) = factor.map(Dim::from) else {
        return times(x, roots(x.0, [length, bins], length, sign), |x, matrix| x.dot(matrix, [&[], &[]], [&[1], &[0]]));
    };
    // Cooley and Tukey: sample `j rest + m` goes to bin `k + factor l` by a transform over j, a turn, and one over m.
    let (rows, rest) = (x.0.shape().first().copied().unwrap_or(Dim::ONE), length / factor);
    let grid = each(x, |x| x.reshape([rows, factor, rest]));
    let first =
        times(grid, roots(x.0, [factor, factor], factor, sign), |x, matrix| x.dot(matrix, [&[], &[]], [&[1], &[0]]));
    let turned = times(first, roots(x.0, [rest, factor], length, sign), |x, turn| x * turn);
    let second = transform(each(turned, |x| x.move_axis(1, 2).reshape([rows * factor, rest])), rest, rest, sign);
    each(second, |x| x.reshape([rows, factor, rest]).move_axis(1, 2).reshape([rows, length]).narrow(1, 0, bins))
}

impl Composite for Dft {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, builder) = (args.float(0)?, args.builder());
        let (axis, last) = (resolve_axis(self.axis, x.rank())?, x.rank() - 1);
        let parts = x.dim(last).require_known("the number of parts of an element")?;
        ensure!(
            axis != last && matches!(parts, 1 | 2),
            "the last axis of {} must hold 1 or 2 parts, and no signal",
            x.ty()
        );
        let real_result = self.inverse && self.onesided;
        let length = self.length.unwrap_or(if real_result { (x.dim(axis) - 1) * 2 } else { x.dim(axis) });
        builder.require(Guard::AtMost(Dim::ONE, length), || format!("a transform of length {length} is empty"))?;
        let half = length / 2 + 1;
        let (read, bins) = match (self.onesided, self.inverse) {
            (true, true) => (half, length),
            (true, false) => (length, half),
            (false, _) => (length, length),
        };
        let (read, others) = (read.minimum(x.dim(axis)), x.shape().without(&[axis, last]));
        let part = |part: i64| {
            let rows = x.widened().at(last, part).narrow(axis, 0, read).move_axis(axis, last - 1);
            rows.reshape([others.numel(), read]).pad_axis(1, 0, length - read, 0.0)
        };
        let mut signal = (part(0), (parts == 2).then(|| part(1)));
        if real_result {
            // Each bin but the first and the middle one also stands for its mirror image.
            let bin = builder.iota(length);
            signal = each(signal, |x| select(bin.eq(0) | (bin * 2).eq(length), x, x * 2.0));
        }
        let (re, im) = transform(signal, length, bins, if self.inverse { 1.0 } else { -1.0 });
        let results: Vec<_> = [re].into_iter().chain(im.filter(|_| !real_result)).collect();
        let y = stack(&results, 2).reshape(others.splice(last - 1..last - 1, &[bins, results.len().into()]));
        let y = if self.inverse { y / length } else { y };
        Ok(values![y.move_axis(last - 1, axis).cast_like(x)])
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 6, 1]; onesided=true",
            "f32[1, 30, 1]; length=36",
            "f32[l, 2, 2]; axis=0, inverse=true",
            "f32[n, 3, 2]; inverse=true, onesided=true, length=5",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:DFT"]
    }
}

impl Composite for Stft {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, builder) = (args.float(0)?, args.builder());
        ensure!(x.rank() == 3, "the signal must be [B, L, 1 or 2], but it is {}", x.ty());
        builder.require(Guard::AtMost(Dim::ONE, self.step), || "the step between frames must be positive".into())?;
        let starts = builder.iota((x.dim(1) - self.length) / self.step + 1) * self.step;
        let mut frames = x.widened().gather(starts.unsqueeze(&[1]) + builder.iota(self.length), 1, 0);
        if let Some(window) = args.optional(1) {
            frames = frames * window.assume_shape([self.length].into()).cast_like(frames).unsqueeze(&[1]);
        }
        Ok(values![frames.call(Dft { onesided: self.onesided, ..Dft::default() }).cast_like(x)])
    }

    fn samples(&self) -> &[&str] {
        &["f32[1, 9, 1], f32[4]; step=2, length=4", "f32[n, 5, 2]; length=3, onesided=false"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:STFT"]
    }
}

/// `Σ terms[k] cos(2π k n / period)` for `n < size`, where the period is `size`, or one less if it is not `periodic`.
pub fn cosine_window<'g>(builder: &'g Builder, size: Dim, periodic: bool, terms: &[f64], dtype: DType) -> Expr<'g> {
    let wide = if dtype.is_float() { dtype.widened() } else { DType::F64 };
    let turns = builder.iota(size).cast(wide) / (size - i64::from(!periodic));
    let add = |sum: Expr<'g>, (k, &term): (usize, &f64)| sum + term * (turns * (TAU * k as f64)).cos();
    terms.iter().enumerate().skip(1).fold(builder.scalar(wide, terms[0]), add).cast(dtype)
}

/// `[length / 2 + 1, bands]` in f64: triangles on the bins of a transform, evenly spaced in mels between two frequencies.
pub fn mel_filters<'g>(bands: Dim, length: Dim, sample_rate: Expr<'g>, edges: [Expr<'g>; 2]) -> Expr<'g> {
    let counted = |count: Dim| sample_rate.builder().iota(count).cast(DType::F64);
    // A mel is proportional to `log1p(hertz / 700)`.
    let [low, high] = edges.map(|hertz| (hertz.cast(DType::F64) / 700.0).log1p());
    let hertz = 700.0 * (low + counted(bands + 2) * ((high - low) / (bands + 2))).expm1();
    let corners = (hertz * (length + 1) / sample_rate.cast(DType::F64)).floor();
    let ([left, peak, right], bin) =
        ([0, 1, 2].map(|start| corners.narrow(0, start, bands)), counted(length / 2 + 1).unsqueeze(&[1]));
    let slope = ((bin - left) / (peak - left).maximum(1.0)).minimum((right - bin) / (right - peak).maximum(1.0));
    select(bin.eq(peak), 1.0, slope.maximum(0.0))
}
