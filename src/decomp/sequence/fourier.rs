//! Fourier transforms as matrix products, and the windows and filter banks that go with them.
//!
//! A complex tensor is a real one with a last axis of 2.

use std::f64::consts::TAU;

use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::fourier as kernel;
use crate::ir::{Args, Builder, Composite, Expr, Values, einsum, select, stack};
use crate::shape::{Dim, Guard, resolve_axis};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

/// A transform up to this length is one matrix. A longer one is split by a factor of its length, if it has one.
const MAX_DIRECT: i64 = 32;

/// The radix shrinks to keep the matrices of one stage near this many complex numbers.
const MAX_MATRICES: i64 = 1 << 18;

/// But it may always be this large.
const MIN_RADIX_LIMIT: i64 = 4;

/// The largest factor of a length that is looked for.
const MAX_FACTOR: i64 = 1 << 12;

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

/// The radix of the next stage, after stages whose radices multiply to `done`: all that is left, if it cannot be split.
fn radix(done: Dim, left: Dim) -> Dim {
    let (Some(done), Some(count)) = (done.known(), left.known()) else { return left };
    let most = (MAX_MATRICES / done).isqrt().clamp(MIN_RADIX_LIMIT, MAX_DIRECT);
    // The largest small factor, or else the least of the others.
    let mut factors = (2..=count.isqrt().min(most)).rev().chain(most..=count.isqrt().min(MAX_FACTOR));
    factors.find(|factor| count > most && count % factor == 0).map_or(left, Dim::from)
}

/// `w[k, j, p, l, q]`: part `q` of the product of unit `p` and `exp(2πi sign j (k + done l) / (done radix))`.
fn roots(like: Expr, [done, radix, bins]: [Dim; 3], [read, written]: [Dim; 2], sign: f64) -> Expr {
    let builder = like.builder();
    let length = done * radix;
    let position = |axis| builder.positions([done, radix, bins].into(), axis);
    // Whole turns are dropped in integers, where it is exact.
    let steps = (position(1) * (position(0) + position(2) * done) + length / 2) % length - length / 2;
    let angle = steps.cast_like(like) / length * (sign * TAU);
    let [cos, sin] = [angle.cos(), angle.sin()];
    stack(&[stack(&[cos, sin], 3), stack(&[-sin, cos], 3)], 2).narrow(2, 0, read).narrow(4, 0, written)
}

/// The first `bins` bins and the first `parts` parts of the transform along axis 1 of `x[rows, length, 1 or 2]`.
///
/// Stockham's form of Cooley and Tukey: `y[r, m, k]` is bin `k` of the transform of every `left`-th sample from `m`.
/// A stage joins `radix` of those in one batched product, whose matrices hold the turns between stages too.
fn transform(x: Expr, bins: Dim, parts: Dim, sign: f64) -> Expr {
    let rows = x.dim(0);
    let mut left = x.dim(1);
    let mut done = Dim::ONE;
    let mut y = x;
    loop {
        let radix = radix(done, left);
        let read = y.dim(y.rank() - 1);
        let last = radix == left;
        let (rest, kept, written) =
            if last { (Dim::ONE, bins.div_ceil(done), parts) } else { (left / radix, radix, 2.into()) };
        let matrices = roots(x, [done, radix, kept], [read, written], sign);
        y = einsum("rjmkp,kjplq->rmlkq", [y.reshape([rows, radix, rest, done, read]), matrices]);
        if last {
            return y.reshape([rows, kept * done, parts]).narrow(1, 0, bins);
        }
        left = rest;
        done = done * radix;
    }
}

impl Composite for Dft {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float(0)?;
        let builder = args.builder();
        let axis = resolve_axis(self.axis, x.rank())?;
        let last = x.rank() - 1;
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
        let read = read.minimum(x.dim(axis));
        let others = x.shape().without(&[axis, last]);
        let rows = x.widened().narrow(axis, 0, read).move_axis(axis, last - 1);
        let mut signal = rows.reshape([others.numel(), read, parts.into()]).pad_axis(1, 0, length - read, 0.0);
        if real_result {
            // Each bin but the first and the middle one also stands for its mirror image.
            let bin = builder.iota(length).unsqueeze(&[1]);
            signal = select(bin.eq(0) | (bin * 2).eq(length), signal, signal * 2.0);
        }
        let written = Dim::from(if real_result { 1 } else { 2 });
        let y = transform(signal, bins, written, if self.inverse { 1.0 } else { -1.0 });
        let y = y.reshape(others.splice(last - 1..last - 1, &[bins, written]));
        let y = if self.inverse { y / length } else { y };
        Ok(values![y.move_axis(last - 1, axis).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let length = self.length.and_then(Dim::known).map(|length| length as usize);
        let axis = resolve_axis(self.axis, x.shape().len());
        Some(axis.map(|axis| vec![kernel::dft(x, axis, length, self.inverse, self.onesided)]))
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
        let x = args.float("x")?;
        let builder = args.builder();
        ensure!(x.rank() == 3, "the signal must be [B, L, 1 or 2], but it is {}", x.ty());
        builder.require(Guard::AtMost(Dim::ONE, self.step), || "the step between frames must be positive".into())?;
        let starts = builder.iota((x.dim(1) - self.length) / self.step + 1) * self.step;
        let mut frames = x.widened().gather(starts.unsqueeze(&[1]) + builder.iota(self.length), 1, 0);
        if let Some(window) = args.optional("window") {
            frames = frames * window.assume_shape([self.length].into()).cast_like(frames).unsqueeze(&[1]);
        }
        Ok(values![frames.call(Dft { onesided: self.onesided, ..Dft::default() }).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let step = self.step.known()? as usize;
        let length = self.length.known()? as usize;
        Some(Ok(vec![kernel::stft(arg("x")?, arg("window"), step, length, self.onesided)]))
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
    let [left, peak, right] = [0, 1, 2].map(|start| corners.narrow(0, start, bands));
    let bin = counted(length / 2 + 1).unsqueeze(&[1]);
    let slope = ((bin - left) / (peak - left).maximum(1.0)).minimum((right - bin) / (right - peak).maximum(1.0));
    select(bin.eq(peak), 1.0, slope.maximum(0.0))
}
