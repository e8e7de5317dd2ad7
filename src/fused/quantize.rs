//! Linear quantisation, one element at a time.

use ndarray::{ArrayD, Dimension, IxDyn};

use super::broadcast::zip;
use super::narrow::{Codes, Format, Toward, round_float};
use crate::tensor::{DType, Scalar, Tensor};

/// `round(x) + zero`, clamped to a dtype's range. NaN gives the lowest value.
pub fn on_grid(x: f64, zero: f64, dtype: DType) -> f64 {
    (x.round_ties_even() + zero).max(dtype.lowest().to_f64()).min(dtype.highest().to_f64())
}

pub fn round_to_grid(x: &Tensor, zero: Option<&Tensor>, dtype: DType) -> Tensor {
    let mut y = x.to_array::<f64>();
    let zero = zero.map_or_else(|| ArrayD::zeros(&[][..]), Tensor::to_array);
    y.zip_mut_with(&zero, |y, &zero| *y = on_grid(*y, zero, dtype));
    Tensor::from_array(dtype, &y)
}

/// Which side of a half a number falls on depends on the precision that it is computed in.
pub fn in_precision(x: f64, dtype: DType) -> f64 {
    Scalar::Float(x).cast(dtype).to_f64()
}

/// The numbers that a quantised element can be.
#[derive(Clone, Copy)]
pub struct Grid {
    pub dtype: DType,
    pub format: Option<Format>,
    pub saturate: bool,
}

impl Grid {
    fn nearest(self, x: f64, zero: f64) -> f64 {
        let Some(format) = self.format else { return on_grid(x, zero, self.dtype) };
        match format.codes() {
            Codes::Integers { least, most } => on_grid(x, zero, format.dtype()).clamp(least.into(), most.into()),
            _ => round_float(x + zero, format, self.saturate, Toward::Up),
        }
    }
}

/// Which elements share a scale and a zero point: those at one position of `axis`, or with `block`, each run there.
#[derive(Clone, Copy)]
pub struct Granularity {
    pub axis: i64,
    pub block: usize,
}

impl Granularity {
    fn parameter(self, parameter: &Tensor, at: &IxDyn) -> f64 {
        if parameter.numel() == 1 {
            return parameter.get(0).to_f64();
        }
        let axis = self.axis.rem_euclid(at.ndim() as i64) as usize;
        if self.block == 0 {
            return parameter.get(at[axis]).to_f64();
        }
        let index = |own: usize| if own == axis { at[own] / self.block } else { at[own] };
        parameter
            .get(parameter.shape().iter().enumerate().fold(0, |flat, (own, size)| flat * size + index(own)))
            .to_f64()
    }

    /// Applies a function of an element, its scale and its zero point.
    fn map(self, [x, scale]: [&Tensor; 2], zero: Option<&Tensor>, f: impl Fn(f64, f64, f64) -> f64) -> ArrayD<f64> {
        let values = x.to_array::<f64>();
        ArrayD::from_shape_fn(x.shape(), |at| {
            f(values[&at], self.parameter(scale, &at), zero.map_or(0.0, |zero| self.parameter(zero, &at)))
        })
    }

    pub fn quantize(self, operands: [&Tensor; 2], zero: Option<&Tensor>, precision: DType, grid: Grid) -> Tensor {
        let stored = |x: f64| in_precision(x, precision);
        let y = self.map(operands, zero, |x, scale, zero| grid.nearest(stored(stored(x) / stored(scale)), zero));
        Tensor::from_array(grid.format.map_or(grid.dtype, Format::dtype), &y)
    }

    pub fn dequantize(self, operands: [&Tensor; 2], zero: Option<&Tensor>, dtype: DType) -> Tensor {
        Tensor::from_array(dtype, &self.map(operands, zero, |x, scale, zero| (x - zero) * scale))
    }
}

/// The bytes, their scale and their zero point.
pub fn quantize_dynamically(x: &Tensor) -> Vec<Tensor> {
    let stored = |value: f64| in_precision(value, x.dtype());
    let values = x.to_vec::<f64>();
    let least = values.iter().copied().fold(0.0, f64::min);
    let most = values.iter().copied().fold(0.0, f64::max);
    let scale = if least == most { 1.0 } else { stored(stored(most - least) / f64::from(u8::MAX)) };
    let zero = on_grid(stored(-least / scale), 0.0, DType::U8);
    vec![
        Tensor::from_scalars(DType::U8, x.shape(), values.iter().map(|x| on_grid(stored(x / scale), zero, DType::U8))),
        Tensor::from_scalars(x.dtype(), &[], [scale]),
        Tensor::from_scalars(DType::U8, &[], [zero]),
    ]
}

/// The nearest values that bytes over the tensor's own range can stand for.
pub fn through_bytes(x: &Tensor) -> Tensor {
    let parts = quantize_dynamically(x);
    Granularity { axis: 0, block: 0 }.dequantize([&parts[0], &parts[1]], Some(&parts[2]), x.dtype())
}

/// The sum of two tensors of bytes, in f32. The scales and zero points are the operands' and then the result's.
pub fn add(operands: [&Tensor; 2], scales: [f32; 3], zeros: [f32; 3]) -> Tensor {
    zip(operands, |codes| {
        let [a, b] = [0, 1].map(|i| (codes[i].to_f64() as f32 - zeros[i]) * (scales[i] / scales[2]));
        Scalar::Float(on_grid((a + b + zeros[2]).into(), 0.0, operands[0].dtype()))
    })
}
