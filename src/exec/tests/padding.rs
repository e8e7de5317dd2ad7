//! The padding of a convolution is no part of its sums, even where it would meet an infinity or a NaN.

use fastrand::Rng;

use super::{Case, backends};
use crate::ir::{Builder, Conv, ConvRole, Type};
use crate::tensor::{DType, Tensor};

/// Small whole numbers, so that every order of summing is exact, and perhaps one that is not finite.
fn operand(rng: &mut Rng, dtype: DType, shape: &[usize], is_finite: bool) -> Tensor {
    let mut elements: Vec<f64> = (0..shape.iter().product()).map(|_: usize| rng.i8(1..3).into()).collect();
    if !is_finite {
        let position = rng.usize(..elements.len());
        elements[position] = rng.choice([f64::INFINITY, f64::NEG_INFINITY, f64::NAN]).unwrap();
    }
    Tensor::from_scalars(dtype, shape, elements)
}

#[test]
fn padding_is_skipped_in_every_role() {
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let rank = rng.usize(1..3);
        let groups = rng.choice([1, 1, 4]).unwrap();
        let [channels, filters] = [(); 2].map(|()| rng.choice([1, 3, 16]).unwrap());
        let [image, taps, outputs, strides, dilations] =
            [6, 4, 6, 3, 3].map(|end| (0..rank).map(|_| rng.usize(1..end)).collect::<Vec<_>>());
        let x = [&[2, groups * channels], &image[..]].concat();
        let w = [&[groups * filters, channels], &taps[..]].concat();
        let y = [&[2, groups * filters], &outputs[..]].concat();
        let (role, shapes, size) = match seed % 3 {
            0 => (ConvRole::Output, [x, w], outputs),
            1 => (ConvRole::Input, [y, w], image),
            _ => (ConvRole::Filter, [x, y], taps),
        };
        let pads = (0..rank).map(|_| rng.i64(0..3)).collect();
        let conv = Conv { role, size: size.into(), strides: strides.into(), dilations: dilations.into(), pads, groups };

        let dtype = rng.choice([DType::F16, DType::F32, DType::F32, DType::F64]).unwrap();
        let first_is_finite = rng.u8(..4) > 0;
        let mut inputs = vec![operand(rng, dtype, &shapes[0], first_is_finite), operand(rng, dtype, &shapes[1], false)];
        let builder = Builder::new();
        let first = builder.input("a", Type::of(&inputs[0]));
        let second = match rng.u8(..3) {
            0 => builder.input("b", Type::of(&inputs[1])),
            1 => builder.weight("b", inputs.remove(1)),
            _ => -builder.weight("b", inputs.remove(1)),
        };
        Case::new(&builder, inputs, &[first.conv(second, conv)]).check_on(&backends()[..2], 0.0);
    }
}
