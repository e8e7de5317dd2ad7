//! A gradient is right or refused: at guards against NaN, at zeros, through quantisation, and after lowering.

use fastrand::Rng;
use unfuse::build::composites;
use unfuse::{CheckOptions, GradOptions, Program, RunOptions, Tensor, Tensors};

use crate::common::{assert_close, floats, parse, reloaded, tensors};
use crate::onnx_models::graph;

const INF: f32 = f32::INFINITY;

fn wrt(name: &str, of: &str) -> GradOptions {
    GradOptions { wrt: vec![name.into()], of: vec![of.into()] }
}

/// The gradient for `x` of `dy · y`.
fn pulled(program: &Program, x: Tensor, dy: Tensor) -> Tensor {
    let gradient = program.grad(&wrt("x", "y")).unwrap();
    gradient.run(&tensors([("x", x), ("grad_y", dy)])).unwrap()["grad_x"].clone()
}

/// The Hessian of the sum of `y`, times a direction.
fn curvature(program: &Program, x: Tensor, direction: &[f32]) -> Tensor {
    let y = program.run(&tensors([("x", x.clone())])).unwrap()["y"].clone();
    let twice = program.grad(&wrt("x", "y")).unwrap().lower().unwrap().grad(&wrt("x", "grad_x")).unwrap();
    let ones = Tensor::new(y.shape(), vec![1f32; y.numel()]);
    let direction = floats(direction).reshape(x.shape());
    twice.run(&tensors([("x", x), ("grad_y", ones), ("grad_grad_x", direction)])).unwrap()["grad_x_2"].clone()
}

#[test]
fn a_guarded_softmax_gives_a_masked_row_the_gradient_zero() {
    let x = floats(&[-INF, -INF, 0.0, 0.0]).reshape(&[2, 2]);
    let dy = floats(&[1.0, 2.0, 1.0, 3.0]).reshape(&[2, 2]);
    for guard in [
        "c = compare(p, p, op=ne) y = select(c, 0.0, p)",
        "c = compare(p, p, op=eq) y = select(c, p, 7.0)",
        "c = compare(p, p, op=ne) d = not(c) y = select(d, p, 0.0)",
    ] {
        for (dtype, x, dy) in [unfuse::DType::F32, unfuse::DType::F16].map(|to| (to, x.cast(to), dy.cast(to))) {
            let program = parse(&format!("fn main(x: {dtype}[2, 2]) {{ p = softmax(x) {guard} return y }}"));
            for program in [program.lower().unwrap(), program] {
                assert_close(&pulled(&program, x.clone(), dy.clone()), &[0.0, 0.0, -0.5, 0.5], 1e-6);
            }
        }
    }
}

#[test]
fn a_guard_covers_other_ops_and_second_derivatives() {
    let guarded = |body: &str| {
        parse(&format!("fn main(x: f32[2, 2]) {{ {body} c = compare(p, p, op=ne) y = select(c, 0.0, p) return y }}"))
    };
    let square = |values: [f32; 4]| floats(&values).reshape(&[2, 2]);
    let root = guarded("p = sqrt(x)");
    assert_close(&pulled(&root, square([-1.0, 4.0, 1.0, -4.0]), square([1.0; 4])), &[0.0, 0.25, 0.5, 0.0], 1e-6);
    assert_close(&curvature(&root, square([-1.0, 4.0, 1.0, -4.0]), &[1.0; 4]), &[0.0, -0.03125, -0.25, 0.0], 1e-6);
    let masked = square([-INF, -INF, 0.0, 0.0]);
    let logs = guarded("p = log_softmax(x)");
    assert_close(&pulled(&logs, masked.clone(), square([1.0, 2.0, 1.0, 3.0])), &[0.0, 0.0, -1.0, 1.0], 1e-6);
    assert_close(&curvature(&logs, masked, &[1.0, 0.0, 1.0, 0.0]), &[0.0, 0.0, -0.5, 0.5], 1e-6);
}

#[test]
fn a_nan_that_is_not_discarded_reaches_the_gradient() {
    let program = parse("fn main(x: f32[2]) { p = sqrt(x) c = compare(p, p, op=ne) y = select(c, 0.0, p) return y }");
    assert_close(&pulled(&program, floats(&[4.0, 4.0]), floats(&[f32::NAN, 1.0])), &[f64::NAN, 0.25], 0.0);
}

#[test]
fn padding_never_takes_the_gradient_of_a_max_pool() {
    for (attributes, expected) in [
        ("kernel=[3], pads=[2, 2]", [3.0, 1.0, 1.0]),
        ("kernel=[3], pads=[1, 1], strides=[2]", [1.0, 1.0, 0.0]),
        ("kernel=[2], pads=[2, 0], dilations=[2]", [2.0, 1.0, 0.0]),
        ("kernel=[9], pads=[7, 0]", [2.0, 0.0, 0.0]),
    ] {
        let program = parse(&format!(
            "fn main(x: f32[1, 1, l]) {{ p = max_pool(x, {attributes}) y = reduce(p, op=sum, axes=[0, 1, 2]) return y }}"
        ));
        assert_close(&pulled(&program, floats(&[-INF; 3]).reshape(&[1, 1, 3]), Tensor::scalar(1f32)), &expected, 0.0);
    }
}

fn det(order: usize) -> Program {
    parse(&format!("fn main(x: f32[{order}, {order}]) {{ y = det(x) return y }}"))
}

fn diagonal(values: &[f32]) -> Tensor {
    let n = values.len();
    Tensor::new(&[n, n], (0..n * n).map(|at| if at / n == at % n { values[at / n] } else { 0.0 }).collect())
}

#[test]
fn a_determinant_overflows_only_if_its_value_does() {
    for (values, expected) in [
        (&[1e30, 1e30, 1e-30, 1e-30][..], 1.0),
        (&[1e30, -1e30, 1e30, 0.0], 0.0),
        (&[3e38, 1e-38], 3.0),
        (&[1e30, -1e30], f64::NEG_INFINITY),
    ] {
        assert_close(&det(values.len()).run(&tensors([("x", diagonal(values))])).unwrap()["y"], &[expected], 1e-6);
    }
}

#[test]
fn second_derivatives_hold_at_zeros() {
    let pool = parse("fn main(x: f32[1, 1, 2]) { y = lp_pool(x, kernel=[2]) return y }");
    assert_close(&curvature(&pool, floats(&[2.0, 0.0]).reshape(&[1, 1, 2]), &[0.0, 1.0]), &[0.0, 0.5], 1e-6);
    assert_close(&curvature(&det(2), diagonal(&[0.0; 2]), &[1.0, 2.0, 3.0, 4.0]), &[4.0, -3.0, -2.0, 1.0], 1e-6);
    let direction: Vec<_> = (0..16).map(|at| at as f32).collect();
    let mut expected = [0.0; 16];
    (expected[0], expected[3], expected[12], expected[15]) = (90.0, -72.0, -18.0, 0.0);
    assert_close(&curvature(&det(4), diagonal(&[0.0, 2.0, 3.0, 0.0]), &direction), &expected, 1e-6);
}

/// The derivative of this order of the sum of `y`: for each element of `x`, and otherwise along one direction.
fn derivative(program: &Program, order: usize, x: Tensor, direction: Tensor) -> Tensor {
    let mut program = program.clone();
    for _ in 0..order {
        let last = program.outputs().last().unwrap().0.to_owned();
        program = program.grad(&wrt("x", &last)).unwrap();
    }
    let shape = program.inputs()[1].1.shape.known().unwrap();
    let mut inputs = vec![x, Tensor::new(&shape, vec![1f32; shape.iter().product()])];
    inputs.resize(order + 1, direction);
    program.call(&inputs, RunOptions::default()).unwrap().pop().unwrap()
}

#[test]
fn high_derivatives_of_a_singular_determinant_are_right_or_nan() {
    let at = |order, values: [f32; 4]| derivative(&det(4), order, diagonal(&values), diagonal(&[1.0; 4]));
    assert_close(&at(3, [0.0; 4]), &[0.0; 16], 0.0);
    assert_close(&at(4, [0.0; 4]), &[f64::NAN; 16], 0.0);
    assert_close(&at(4, [2.0, 0.0, 0.0, 0.0]), &diagonal(&[6.0; 4]).to_vec::<f64>(), 1e-6);
}

#[test]
fn high_derivatives_of_a_scattered_product_are_right_or_not_finite() {
    let program = parse(
        "fn main(x: f32[3]) { one: f32[1] = const(values=[1]) i: i64[3] = const(values=[0, 0, 0])
           y = scatter(one, i, x, axis=0, op=prod) return y }",
    );
    let at = |order, x: [f32; 3]| derivative(&program, order, floats(&x), floats(&[1.0; 3]));
    assert_close(&at(2, [0.0; 3]), &[0.0; 3], 0.0);
    assert!(at(3, [0.0; 3]).to_vec::<f64>().iter().all(|value| !value.is_finite()));
    assert_close(&at(3, [0.0, 0.0, 2.0]), &[2.0; 3], 1e-6);
}

/// Whether a program's gradient matches its slope along a random direction. `None` at a kink, where it has no slope.
fn has_its_slope(program: &Program, inputs: &Tensors, random: &mut Rng) -> Option<bool> {
    const STEP: f64 = 1e-6;
    let options = RunOptions { seed: Some(0), ..RunOptions::default() };
    let mut like_floats = |tensors: &Tensors| -> Tensors {
        let mut draw = |x: &Tensor| Tensor::new(x.shape(), (0..x.numel()).map(|_| random.f64() - 0.5).collect());
        tensors.iter().filter(|(_, x)| x.dtype().is_float()).map(|(name, x)| (name.clone(), draw(x))).collect()
    };
    let direction = like_floats(inputs);
    let cotangents = like_floats(&program.run_with(inputs, options).unwrap());
    let inner =
        |a: &Tensor, b: &Tensor| a.to_vec::<f64>().iter().zip(b.to_vec::<f64>()).map(|(a, b)| a * b).sum::<f64>();
    let [below, at, above] = [-STEP, 0.0, STEP].map(|step| {
        let mut moved = inputs.clone();
        for (name, v) in &direction {
            moved[name] = Tensor::from_array(v.dtype(), &(inputs[name].to_array::<f64>() + v.to_array::<f64>() * step));
        }
        let outputs = program.run_with(&moved, options).unwrap();
        cotangents.iter().map(|(name, dy)| inner(dy, &outputs[name])).sum::<f64>()
    });
    let gradient = program.grad(&GradOptions::default()).unwrap();
    let given: Vec<_> = inputs.values().chain(cotangents.values()).cloned().collect();
    let gradients = gradient.call(&given, options).unwrap().split_off(program.outputs().len());
    let derived: f64 = gradients.iter().zip(direction.values()).map(|(dx, v)| inner(dx, v)).sum();
    let left = (at - below) / STEP;
    let right = (above - at) / STEP;
    let close = |a: f64, b: f64, share: f64| (a - b).abs() < share * (1.0 + b.abs());
    (close(left, right, 1e-4) && right.abs() < 1e4).then(|| close(derived, right, 1e-3))
}

#[test]
fn every_composite_keeps_two_derivatives_where_it_is_smooth_at_zeros() {
    let mut random = Rng::with_seed(0);
    let mut measured = 0;
    for op in composites().iter().filter(|op| !["stop_gradient", "invariant"].contains(&op.name())) {
        let in_f64 = |sample: &&str| sample.replace("bf16", "f64").replace("f16", "f64").replace("f32", "f64");
        for sample in op.samples().iter().map(in_f64) {
            let (program, CheckOptions { ranges, .. }) = Program::sample(&**op, &sample).unwrap();
            let Ok(gradient) = program.grad(&GradOptions::default()) else { continue };
            let is_f64 = |(_, ty): &(&str, unfuse::Type)| !ty.dtype.is_float() || ty.dtype == unfuse::DType::F64;
            let is_quantised = gradient.lower().unwrap().grad(&GradOptions::default()).is_err();
            if is_quantised || !gradient.inputs().iter().all(|input| input.1.shape.is_static() && is_f64(input)) {
                continue;
            }
            for program in [program, gradient] {
                let draw = |(name, ty): (&str, unfuse::Type)| {
                    let range =
                        ranges.get(name).cloned().unwrap_or(if ty.dtype.is_float() { -2.0..2.0 } else { 0.0..1.0 });
                    let shape = ty.shape.known().unwrap();
                    let value = |_| match range.start < 0.0 && range.end > 0.0 && random.bool() {
                        true => 0.0,
                        false => range.start + random.f64() * (range.end - range.start),
                    };
                    (
                        name.to_owned(),
                        Tensor::from_scalars(ty.dtype, &shape, (0..shape.iter().product::<usize>()).map(value)),
                    )
                };
                let inputs: Tensors = program.inputs().into_iter().map(draw).collect();
                let outcome = has_its_slope(&program, &inputs, &mut random);
                assert_ne!(outcome, Some(false), "{}({sample}) at {inputs:?}\n{program}", op.name());
                measured += usize::from(outcome.is_some());
            }
        }
    }
    assert!(measured > 100, "only {measured} slopes were measured");
}

fn quantised(between: &str) -> Program {
    parse(&format!(
        "fn main(x: f32[4]) {{ s: f32[] = weight(values=[0.5]) z: i8[] = const(3)
           p = quantize(x, s, z, dtype=i8) {between} y = dequantize(q, s, z) return y }}"
    ))
}

#[test]
fn gradients_pass_straight_through_quantised_integers() {
    let x = floats(&[0.3, -1.1, 62.2, 62.3]);
    let dy = floats(&[1.0, 2.0, 3.0, 4.0]);
    for (between, expected) in [
        ("q = reshape(p, shape=[4])", [1.0, 2.0, 3.0, 0.0]),
        ("q = reverse(p, axes=[0])", [4.0, 3.0, 2.0, 0.0]),
        ("q = clip(p, 2, _)", [1.0, 0.0, 3.0, 0.0]),
        ("w = cast(p, to=i32) v = sub(3, w) q = cast(v, to=i8)", [-1.0, -2.0, -3.0, 0.0]),
    ] {
        assert_close(&pulled(&quantised(between), x.clone(), dy.clone()), &expected, 1e-6);
        let options = CheckOptions { grad: Some(wrt("x", "y")), ..CheckOptions::default() };
        quantised(&between.replace("clip(p, 2, _)", "neg(p)")).check(&options).unwrap();
    }
}

#[test]
fn a_scale_gets_the_gradient_of_a_learned_step_size() {
    let gradient = quantised("q = reshape(p, shape=[4])").grad(&wrt("s", "y")).unwrap();
    let inputs = tensors([("x", floats(&[0.3, -1.1, 0.0, 100.0])), ("grad_y", floats(&[1.0; 4]))]);
    // round(x / s) - x / s within the range, and the bound less the zero point beyond it.
    assert_close(&gradient.run(&inputs).unwrap()["grad_s"], &[0.4 + 0.2 + 124.0], 1e-6);
}

#[test]
fn integer_products_pass_the_gradient_on() {
    let weights = |shape: &[usize]| Tensor::new(shape, vec![2u8, 5]);
    let model = |x: &str, product: &str, w: Tensor| {
        let quantise = graph(&[x], &["y"]).constant("w", w).op("q, s, z = DynamicQuantizeLinear(x)");
        let sums =
            quantise.op(&format!("p = {product}(q, w, z)")).op_with("f = Cast(p)", &[crate::onnx_models::int("to", 1)]);
        sums.op("y = Mul(f, s)").model(21).read()
    };
    let x = floats(&[-0.7, 1.9]);
    let product = model("x: f32[1, 2]", "MatMulInteger", weights(&[2, 1]));
    assert_close(&pulled(&product, x.reshape(&[1, 2]), floats(&[1.0]).reshape(&[1, 1])), &[2.0, 5.0], 1e-6);
    let convolution = model("x: f32[1, 1, 2]", "ConvInteger", weights(&[1, 1, 2]));
    assert_close(&pulled(&convolution, x.reshape(&[1, 1, 2]), floats(&[1.0]).reshape(&[1, 1, 1])), &[2.0, 5.0], 1e-6);
}

#[test]
fn bits_of_quantised_integers_refuse_a_gradient() {
    let error = quantised("q = bitwise(p, 1, op=shr)").grad(&wrt("x", "y")).unwrap_err().to_string();
    assert!(error.contains("node \"q\"") && error.contains("quantised integers has no gradient"), "{error}");
}

#[test]
fn a_gradient_that_lowering_has_lost_is_refused() {
    let stopped = parse("fn main(x: f32[4]) { s = stop_gradient(x) y = mul(x, s) return y }");
    for source in [stopped.clone(), quantised("q = neg(p)")] {
        let lowered = source.lower().unwrap();
        for program in [reloaded(&lowered, "m.uf"), reloaded(&lowered, "m.onnx"), lowered] {
            let error = program.grad(&wrt("x", "y")).unwrap_err().to_string();
            assert!(error.contains("whose gradient its primitives do not have"), "{error}");
        }
    }
    assert!(reloaded(&stopped, "m.onnx").grad(&wrt("x", "y")).is_err());
    let as_advised = reloaded(&stopped.grad(&wrt("x", "y")).unwrap(), "m.uf").grad(&wrt("x", "grad_x")).unwrap();
    let inputs = tensors(["x", "grad_y", "grad_grad_x"].map(|name| (name, floats(&[1.0; 4]))));
    assert_close(&as_advised.run(&inputs).unwrap()["grad_x_2"], &[0.0; 4], 0.0);
}
