//! Kinds of fault that compilers have shipped, each tried on the ops that could have it.

use half::f16;
use unfuse::{DType, GradOptions, Program, Tensor};

use crate::common::{assert_close, floats, parse};
use crate::onnx_models::*;

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

/// `y` as a function of an `x` that has this tensor's type.
fn program(x: &Tensor, body: &str) -> Program {
    parse(&format!("fn main(x: {}) {{ {body} return y }}", unfuse::Type::of(x)))
}

fn value(x: Tensor, body: &str) -> Tensor {
    program(&x, body).call(&[x], Default::default()).unwrap().remove(0)
}

/// The gradient of the sum of the output, from the lowered graph alone.
fn slope_of(program: &Program, x: Tensor) -> Tensor {
    let y = program.call(std::slice::from_ref(&x), Default::default()).unwrap().remove(0);
    let ones = Tensor::from_scalars(y.dtype(), y.shape(), vec![1; y.numel()]);
    let gradient = program.lower().unwrap().grad(&GradOptions { wrt: vec!["x".into()], ..Default::default() }).unwrap();
    gradient.call(&[x, ones], Default::default()).unwrap().pop().unwrap()
}

fn slope(x: Tensor, body: &str) -> Tensor {
    slope_of(&program(&x, body), x)
}

fn signal(values: &[f32]) -> Tensor {
    floats(values).reshape(&[1, 1, values.len()])
}

fn integers(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec())
}

#[test]
fn elementary_functions_keep_their_digits_at_both_ends() {
    type Function = fn(f64) -> f64;
    let functions: [(&str, Function, &[f32]); 6] = [
        ("sinh", f64::sinh, &[1e-20, -1e-5, 89.0, -89.0]),
        ("cosh", f64::cosh, &[0.0, 89.0, -89.0]),
        ("asinh", f64::asinh, &[1e-20, -1e-5, -1e4, 3e38, -3e38]),
        ("acosh", f64::acosh, &[1.0, 1.000_001, 3e38, 0.5, -1e9]),
        ("atanh", f64::atanh, &[1e-20, -0.999_999, 1.0]),
        ("acos", f64::acos, &[0.999_999, -1.0, 2.0]),
    ];
    for (name, exact, points) in functions {
        let expected: Vec<f64> = points.iter().map(|&x| exact(x.into())).collect();
        assert_close(&value(floats(points), &format!("y = {name}(x)")), &expected, 2e-6);
    }
}

#[test]
fn a_branch_that_is_not_taken_leaves_the_gradient_alone() {
    assert_close(&slope(floats(&[0.0, 1e30, -1e30]), "y = asinh(x)"), &[1.0, 1e-30, 1e-30], 1e-6);
    assert_close(&slope(floats(&[1e30]), "y = acosh(x)"), &[1e-30], 1e-6);
    assert_close(&slope(floats(&[-200.0, 0.0, 200.0]), "y = sinh(x)"), &[INFINITY, 1.0, INFINITY], 0.0);
}

#[test]
fn a_pool_passes_nan_on_from_any_place() {
    for (place, length) in [(0, 3), (1, 3), (2, 3), (0, 12), (11, 12)] {
        let mut x = vec![1.0; length];
        x[place] = f32::NAN;
        for pool in [format!("y = max_pool(x, kernel=[{length}])"), "y = adaptive_pool(x, max=true)".into()] {
            assert_close(&value(signal(&x), &pool), &[NAN], 0.0);
        }
    }
    assert_close(&value(floats(&[1.0, f32::NAN, 2.0]), "y, at = top_k(x, k=2)"), &[NAN, 2.0], 0.0);
}

#[test]
fn the_first_of_a_tie_gets_the_gradient_of_a_pool() {
    let tied = Tensor::new(&[1, 1, 2, 2], vec![0f32, 5.0, 5.0, 5.0]);
    for pool in [
        "y = max_pool(x, kernel=[2, 2])",
        "y, at = max_pool(x, kernel=[2, 2], indices=row_major)",
        "y = adaptive_pool(x, max=true)",
    ] {
        assert_close(&slope(tied.clone(), pool), &[0.0, 1.0, 0.0, 0.0], 0.0);
    }
}

#[test]
fn padding_never_wins_a_pool() {
    let zeros = Tensor::new(&[1, 1, 2], vec![0u8, 0]);
    assert_eq!(
        value(zeros, "top, y = max_pool(x, kernel=[2], pads=[1, 1], indices=row_major)").to_vec::<i64>(),
        [0, 0, 1]
    );
    let overhanging = "y = avg_pool(x, kernel=[3], strides=[2], pads=[1, 0], ceil=true, count_padding=true)";
    assert_close(&value(signal(&[3.0, 3.0, 3.0]), overhanging), &[2.0, 3.0], 0.0);
}

#[test]
fn a_norm_over_a_window_of_zeros_has_no_slope() {
    assert_close(
        &slope(signal(&[0.0, 0.0, 3.0, 4.0]), "y = lp_pool(x, kernel=[2], strides=[2])"),
        &[0.0, 0.0, 0.6, 0.8],
        1e-6,
    );
}

#[test]
fn halves_accumulate_in_f32() {
    let large = Tensor::new(&[1, 1, 4], vec![f16::from_f32(60_000.0); 4]);
    for body in ["y = avg_pool(x, kernel=[4])", "y = adaptive_pool(x)"] {
        assert_close(&value(large.clone(), body), &[60_000.0], 0.0);
    }
    let ones = Tensor::from_scalars(DType::F16, &[4096], vec![1; 4096]);
    let running = graph(&["x: f16[4096]"], &["y"]).list("axis", &[0]).op("y = CumSum(x, axis)").model(14);
    assert_eq!(running.run(&[ones]).get(4095).to_f64(), 4096.0);
    let mean = graph(&["x: f16[1, 1, 4]"], &["y"]).op("y = Mean(x, x, x)").model(13);
    assert_eq!(mean.run(std::slice::from_ref(&large)), large);
}

#[test]
fn integers_beyond_a_double_keep_their_last_bit() {
    let big = (1 << 60) + 1;
    let x = || graph(&["x: i64[2]"], &["y"]);
    let cases = [
        (x().op("y = ReduceL1(x)"), vec![2 * big + 2]),
        (x().op("y = ReduceMean(x)"), vec![big + 1]),
        (x().list("k", &[1]).op("y, at = TopK(x, k)"), vec![big + 2]),
        (x().op("y = ArgMax(x)"), vec![1]),
        (x().list("m", &[-4]).op("y = Mod(x, m)"), vec![-3, -1]),
        (x().list("size", &[4]).op("y = Resize(x, , , size)"), vec![big, big, big + 2, big + 2]),
        (
            x().list("at", &[0, 0]).op_with("y = ScatterElements(x, at, x)", &[word("reduction", "mean")]),
            vec![big, big + 2],
        ),
    ];
    for (graph, expected) in cases {
        assert_eq!(graph.model(29).run(&[integers(&[big, big + 2])]).to_vec::<i64>(), expected);
    }
    let least = x().op("y = ArgMin(x)").model(13).run(&[integers(&[0, i64::MIN])]);
    assert_eq!(least.to_vec::<i64>(), [1]);
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_no_nan_gradient() {
    let mask = Tensor::new(&[2, 2], vec![false, false, true, false]);
    let model =
        graph(&["x: f32[1, 1, 2, 1]"], &["y"]).constant("mask", mask).op("y = Attention(x, x, x, mask)").model(23);
    let x = floats(&[3.0, 1000.0]).reshape(&[1, 1, 2, 1]);
    assert_close(&model.run(std::slice::from_ref(&x)), &[0.0, 3.0], 0.0);
    assert_close(&slope_of(&model.read(), x), &[1.0, 0.0], 0.0);
}

#[test]
fn a_singular_matrix_has_its_cofactors_as_its_gradient() {
    let singular = floats(&[0.0, 1.0, 2.0, 0.0, 4.0, 4.0, 0.0, 2.0, 8.0]).reshape(&[3, 3]);
    assert_close(&slope(singular, "y = det(x)"), &[24.0, 0.0, 0.0, -4.0, 0.0, 0.0, -4.0, 0.0, 0.0], 1e-6);
}

#[test]
fn a_norm_holds_at_both_ends_of_the_range() {
    for unit in [1e-42f32, 1e-30, 1e30, 6e37] {
        let x = [3.0 * unit, 4.0 * unit];
        let expected = f64::from(x[0]).hypot(x[1].into()) as f32;
        assert_close(&value(floats(&x), "y = lp_norm(x)"), &[expected.into()], 1e-6);
    }
}

#[test]
fn linear_attention_in_chunks_sums_only_earlier_tokens() {
    for (tokens, spoilt) in [(64, 64), (150, 150), (150, 70)] {
        let x: Vec<f32> =
            (0..tokens).map(|token| if token == spoilt { f32::NAN } else { (token % 5) as f32 }).collect();
        let state = |token: usize| x[..=token].iter().map(|x| f64::from(x * x)).sum::<f64>();
        let expected: Vec<f64> = (0..tokens).map(|token| f64::from(x[token]) * state(token)).collect();
        let y = value(floats(&x).reshape(&[1, tokens, 1]), "y, state = linear_attention(x, x, x)");
        assert_close(&y, &expected, 0.0);
    }
}

#[test]
fn a_scale_is_the_fraction_that_was_meant() {
    // In f32, 0.7 is a little less and 1.1 a little more.
    assert_eq!(value(counting(&[10]), "y = resize(x, scales=[0.7])").numel(), 7);
    let stretched = value(counting(&[20]), "y = resize(x, scales=[1.1], coordinates=asymmetric, rounding=floor)");
    assert_eq!(stretched.get(11).to_f64(), 10.0);
}

#[test]
fn a_long_transform_is_as_accurate_as_a_short_one() {
    // A length with small factors, one with none, and a prime.
    for length in [4000, 37 * 41, 251] {
        let tone = (0..length).map(|n| (std::f64::consts::TAU * (100 * n) as f64 / length as f64).cos());
        let spectrum = value(Tensor::from_scalars(DType::F32, &[length, 1], tone), "y = dft(x, axis=0, onesided=true)");
        for (index, found) in spectrum.to_vec::<f64>().into_iter().enumerate() {
            let expected = if index == 200 { length as f64 / 2.0 } else { 0.0 };
            assert!((found - expected).abs() < 1e-6 * length as f64, "part {index} of {length} is {found}");
        }
    }
}

#[test]
fn what_lies_past_the_end_of_a_sequence_reaches_no_gradient() {
    let steps = floats(&[0.0, f32::NAN]).reshape(&[2, 1, 1]);
    let layer =
        graph(&["x: f32[1, 1, 1]"], &["y"]).constant("steps", steps).constant("lengths", Tensor::new(&[1], vec![1i32]));
    let program = layer.op("y = RNN(steps, x, x, , lengths)").model(14).read();
    assert_close(&slope_of(&program, signal(&[0.5])), &[0.0], 0.0);
}

#[test]
fn an_empty_batch_passes_through_every_family() {
    let bodies = [
        ("y = max_pool(x, kernel=[2, 2])", "[0, 2, 3, 3]"),
        ("y = avg_pool(x, kernel=[3, 3], pads=[1, 1, 1, 1])", "[0, 2, 4, 4]"),
        ("y = resize(x, axes=[2, 3], scales=[2, 0.5], mode=cubic)", "[0, 2, 8, 2]"),
        ("y = attention(x, x, x, causal=true)", "[0, 2, 4, 4]"),
        ("y = det(x)", "[0, 2]"),
        (r#"y = einsum(x, x, equation="bcij,bdij->cd")"#, "[2, 2]"),
    ];
    for (body, shape) in bodies {
        let program = parse(&format!("fn main(x: f32[n, 2, 4, 4]) {{ {body} return y }}"));
        let empty = counting(&[0, 2, 4, 4]);
        assert_eq!(
            format!("{:?}", program.call(std::slice::from_ref(&empty), Default::default()).unwrap()[0].shape()),
            shape
        );
        assert_eq!(slope_of(&program, empty.clone()), empty);
    }
}

#[test]
fn an_infinity_reaches_only_the_boxes_that_hold_it() {
    let image = floats(&[f32::INFINITY, 1.0, 1.0, 2.0, 2.0, 1.0, 1.0, f32::NAN]).reshape(&[1, 1, 1, 8]);
    let boxes = floats(&[0.0, 0.0, 2.0, 1.0, 3.0, 0.0, 5.0, 1.0, 6.0, 0.0, 8.0, 1.0]).reshape(&[3, 4]);
    let align = graph(&["x: f32[1, 1, 1, 8]"], &["y"]).constant("boxes", boxes).list("images", &[0, 0, 0]);
    assert_close(&align.op("y = RoiAlign(x, boxes, images)").model(16).run(&[image]), &[INFINITY, 2.0, NAN], 1e-6);
}

#[test]
fn inverse_trigonometric_functions_have_a_slope_at_the_ends_of_their_domains() {
    assert_close(&slope(floats(&[1.0, -1.0]), "y = asin(x)"), &[INFINITY, INFINITY], 0.0);
    assert_close(&slope(floats(&[1.0, -1.0]), "y = acos(x)"), &[-INFINITY, -INFINITY], 0.0);
    assert_close(&slope(floats(&[f32::INFINITY, f32::NEG_INFINITY, 1.0]), "y = atan(x)"), &[0.0, 0.0, 0.5], 1e-6);
    let angle = parse("fn main(x: f32[2]) { twice = add(x, x) y = atan2(x, twice) return y }");
    assert_close(&slope_of(&angle, floats(&[0.0, 0.0])), &[0.0, 0.0], 0.0);
}

#[test]
fn the_gradient_of_a_half_quotient_overflows_no_sooner_than_its_value() {
    let half = |power: i32| Tensor::from_scalars(DType::F16, &[1], [2f64.powi(power)]);
    let quotient = graph(&["x: f16[1]"], &["y"]).constant("a", half(-20)).op("y = Div(a, x)").model(14);
    assert_close(&slope_of(&quotient.read(), half(-17)), &[-16384.0], 0.0);
}

#[test]
fn a_high_power_in_a_pool_neither_overflows_nor_vanishes() {
    let x = signal(&[0.0, 2e5, 2e-6, 0.0, 0.0, 0.0]);
    let pool = "y = lp_pool(x, kernel=[2], strides=[2], p=8)";
    assert_close(&value(x.clone(), pool), &[2e5, 2e-6, 0.0], 1e-6);
    assert_close(&slope(x, pool), &[0.0, 1.0, 1.0, 0.0, 0.0, 0.0], 1e-6);
}

#[test]
fn an_upsample_that_shrinks_takes_the_pixel_below() {
    let shrunk = graph(&["x: f32[5]"], &["y"]).constant("scale", floats(&[0.6])).op("y = Upsample(x, scale)").model(9);
    assert_eq!(shrunk.run(&[floats(&[0.0, 1.0, 2.0, 3.0, 4.0])]), floats(&[0.0, 1.0, 3.0]));
}

#[test]
fn a_range_of_floats_counts_in_f64() {
    let count = |dtype, bounds: [f64; 3]| {
        let [start, limit, step] = bounds.map(|bound| Tensor::from_scalars(dtype, &[], [bound]));
        let range = graph(&[], &["y"]).constant("start", start).constant("limit", limit).constant("step", step);
        range.op("y = Range(start, limit, step)").model(11).run(&[]).numel()
    };
    assert_eq!(count(DType::F64, [1.0, 1.3, 0.1]), 4);
    assert_eq!(count(DType::F64, [0.0, 1.000_000_01, 0.25]), 5);
    assert_eq!(count(DType::F32, [0.0, 0.3, 0.1]), 4);
    assert_eq!(count(DType::F32, [0.0, 9.5e-10, 1e-10]), 10);
    assert_eq!(count(DType::F32, [3e18, 1e18, 5e17]), 0);
}

#[test]
fn a_slice_bound_from_an_input_may_be_any_integer() {
    let slice = graph(&["x: f32[n]", "start: i64[1]", "end: i64[1]"], &["y"]).list("axis", &[0]).list("step", &[-2]);
    let model = slice.op("y = Slice(x, start, end, axis, step)").model(13);
    let backward = model.run(&[floats(&[1.0, 2.0, 3.0]), integers(&[i64::MAX]), integers(&[i64::MIN])]);
    assert_eq!(backward, floats(&[3.0, 1.0]));
}

#[test]
fn a_step_far_beyond_a_dynamic_axis_takes_one_element_and_no_room() {
    let slice = graph(&["x: f32[n]"], &["y"]).list("one", &[1]).list("far", &[i64::MAX]).list("axis", &[0]);
    let program = slice.op("y = Slice(x, one, far, axis, far)").model(13).read();
    assert_eq!(slope_of(&program, floats(&[1.0, 2.0, 3.0])), floats(&[0.0, 1.0, 0.0]));
}

#[test]
fn a_reflected_sample_on_a_pixel_has_the_slope_that_pytorch_gives() {
    let sample = graph(&["x: f32[1, 4, 1]"], &["y"]).constant("image", signal(&[1.0, 2.0, 7.0]));
    let attributes = [word("padding_mode", "reflection"), int("align_corners", 1)];
    let program = sample.op_with("y = GridSample(image, x)", &attributes).model(20).read();
    let places = floats(&[-1.0, 0.0, 1.0, 2.0]).reshape(&[1, 4, 1]);
    assert_close(&slope_of(&program, places), &[0.0, 5.0, 0.0, -5.0], 0.0);
}

#[test]
fn large_integers_keep_their_last_bit_in_pow_and_shrink() {
    let odd = (1 << 53) + 1;
    let power = graph(&["x: f32[2]", "n: i64[2]"], &["y"]).op("y = Pow(x, n)").model(15);
    assert_eq!(power.run(&[floats(&[-1.0; 2]), integers(&[(1 << 24) + 1, 1 << 24])]), floats(&[-1.0, 1.0]));
    let shrink = graph(&["x: i64[3]"], &["y"]).op_with("y = Shrink(x)", &[real("bias", 2.0)]).model(9);
    assert_eq!(shrink.run(&[integers(&[odd, 0, -odd])]), integers(&[odd - 2, 0, 2 - odd]));
}
