//! Long accumulations. Their operands are constant, so that every rounding errs the same way.

use super::{Case, backends};
use crate::ir::{Reduce, Scan};
use crate::tensor::{DType, Tensor};

fn full(shape: &[usize], value: f32) -> Tensor {
    Tensor::new(shape, vec![value; shape.iter().product()])
}

#[track_caller]
fn assert_near(found: f32, expected: f64) {
    assert!((f64::from(found) / expected - 1.0).abs() < 1e-5, "{found} is not {expected}");
}

fn first_output(case: &Case) -> Vec<f32> {
    case.run(backends()[0])[0].to_vec()
}

#[test]
fn long_sums_are_accurate_along_any_axis() {
    for (shape, axis) in [([1, 1_000_003, 1], 1), ([1, 200_003, 3], 1), ([3, 40_000, 17], 1), ([20_001, 1, 70], 0)] {
        let x = Tensor::new(&shape, vec![0.1f32; shape.iter().product()]);
        let case = Case::of(&[x], |x| vec![x[0].mean(&[axis])]);
        for mean in case.run(backends()[0])[0].as_slice::<f32>() {
            assert!((mean - 0.1).abs() < 1e-6, "the mean over axis {axis} of {shape:?} is {mean}");
        }
    }
}

#[test]
fn many_updates_of_one_element_are_summed_accurately() {
    let inputs = [Tensor::new(&[2], vec![0f32; 2]), Tensor::new(&[100_000], vec![1i64; 100_000])];
    let case = Case::of(&inputs, |x| vec![x[0].scatter(x[1], x[1].cast(DType::F32) * 0.1, 0, 0, Some(Reduce::Sum))]);
    case.check_on(&backends()[..1], 1.0);
}

#[test]
fn the_mean_of_equal_numbers_is_that_number() {
    let rows = [3, 7, 31, 33, 100, 777, 4096, 20_000].map(|len| (vec![3, len], vec![1]));
    let others = [
        (vec![900, 70], vec![0]),
        (vec![901, 70], vec![0]),
        (vec![3, 902, 40], vec![1]),
        (vec![500, 3], vec![0]),
        (vec![9, 4, 49], vec![0, 2]),
        (vec![300, 3], vec![1]),
    ];
    for (shape, axes) in rows.into_iter().chain(others) {
        for value in [200.7, -0.1, 1e30] {
            // The longer formula gets more copies in the JIT.
            let case = Case::of(&[full(&shape, value)], |x| {
                let long = (x[0] * 0.0).tanh() + (x[0] * 0.0).erf() + x[0];
                vec![x[0].mean(&axes), long.mean(&axes)]
            });
            for backend in backends() {
                let means = case.run(backend);
                let is_exact = means.iter().flat_map(Tensor::as_slice::<f32>).all(|&mean| mean == value);
                assert!(is_exact, "{value} over {axes:?} of {shape:?} gives {means:?} on {backend:?}");
            }
        }
    }
}

#[test]
fn long_sums_of_short_runs_and_of_broadcasts_are_accurate() {
    const LONG: usize = 100_000;
    let sliced = Case::of(&[full(&[8, LONG, 4], 0.1)], |x| vec![x[0].narrow(2, 0, 3).sum(&[1, 2])]);
    first_output(&sliced).into_iter().for_each(|sum| assert_near(sum, 0.3 * LONG as f64));
    let repeated = Case::of(&[full(&[64], 0.1)], |x| vec![x[0].broadcast_to([LONG, 64]).sum(&[0])]);
    first_output(&repeated).into_iter().for_each(|sum| assert_near(sum, 0.1 * LONG as f64));
}

#[test]
fn long_products_and_scans_are_accurate() {
    const LONG: usize = 1 << 20;
    let factor = 1.0 + 3.0 * f32::EPSILON;
    let product = Case::of(&[full(&[LONG], factor)], |x| vec![x[0].reduce(Reduce::Prod, &[0])]);
    assert_near(first_output(&product)[0], f64::from(factor).powi(LONG as i32));
    let scan = Case::of(&[full(&[LONG], 0.1)], |x| vec![x[0].scan(Scan::Sum, 0).narrow(0, LONG - 1, 1)]);
    assert_near(first_output(&scan)[0], 0.1 * LONG as f64);
}

#[test]
fn a_very_deep_product_is_accurate() {
    const DEEP: usize = 1 << 20;
    // The first has vectors along its columns, and the second along its depths.
    for (depth, columns) in [(DEEP + 1, 8), (4 * DEEP, 3)] {
        let inputs = [full(&[depth], 0.1), Tensor::new(&[columns], (1..=columns).map(|n| n as f32).collect())];
        let case = Case::of(&inputs, |x| {
            let rows = if columns == 3 { 8 } else { 3 };
            let left = x[0].broadcast_to([rows, depth]);
            vec![left.dot(x[1].broadcast_to([depth, columns]), [&[], &[]], [&[1], &[0]])]
        });
        for (index, sum) in first_output(&case).into_iter().enumerate() {
            assert_near(sum, 0.1 * depth as f64 * (index % columns + 1) as f64);
        }
    }
}

#[test]
fn a_few_crowded_places_of_a_long_axis_are_accurate() {
    const PLACES: usize = 1 << 13;
    for (picks, len) in [(1 << 22, 1), (8000, 1), (1 << 17, 2), (1 << 17, 16)] {
        let crowded = [5, PLACES - 1];
        let indices = (0..picks).map(|pick| if pick < 100 { 100 + pick } else { crowded[pick % 2] } as i64);
        let inputs = [full(&[PLACES, len], 1.0), Tensor::new(&[picks], indices.collect()), full(&[picks, len], 0.1)];
        let sums = first_output(&Case::of(&inputs, |x| vec![x[0].scatter(x[1], x[2], 0, 0, Some(Reduce::Sum))]));
        for (place, sums) in sums.chunks(len).enumerate() {
            let updates = if crowded.contains(&place) { (picks - 100) / 2 } else { (100..200).contains(&place).into() };
            sums.iter().for_each(|&sum| assert_near(sum, 1.0 + 0.1 * updates as f64));
        }
    }
}

#[test]
fn crowded_places_are_found_in_every_slab_and_for_products() {
    const PICKS: usize = 50_000;
    // The first batch has no crowded place.
    let indices = (0..2 * PICKS).map(|pick| if pick < PICKS { pick % 100 } else { 7 } as i64);
    let factor = 1.0 + 3.0 * f32::EPSILON;
    let indices = Tensor::new(&[2, PICKS], indices.collect());
    for (op, places) in itertools::iproduct!([Reduce::Sum, Reduce::Prod], [100, PICKS + 1]) {
        let inputs = [full(&[2, 3, places], 1.0), indices.clone(), full(&[2, 3, PICKS], factor)];
        let case = Case::of(&inputs, |x| vec![x[0].scatter(x[1], x[2], 2, 1, Some(op))]);
        let expected = case.expected()[0].to_vec::<f64>();
        first_output(&case).into_iter().zip(expected).for_each(|(found, expected)| assert_near(found, expected));
    }
}

#[test]
fn a_sum_of_negative_zeros_is_positive() {
    for len in [1, 2, 3, 40] {
        let case = Case::of(&[full(&[9, len], -0.0), full(&[len, 9], 1.0)], |x| {
            let first_column = x[1].narrow(1, 0, 1);
            let dot = |right| x[0].dot(right, [&[], &[]], [&[1], &[0]]);
            vec![x[0].sum(&[1]), x[0].mean(&[1]), dot(x[1]), dot(first_column)]
        });
        for backend in backends() {
            let sums = case.run(backend);
            assert!(sums.iter().flat_map(Tensor::as_slice::<f32>).all(|sum| sum.to_bits() == 0), "{len}: {sums:?}");
        }
    }
}
