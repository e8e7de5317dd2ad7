//! Gradient graphs: their signature, each primitive's rule, and what happens at kinks, zeros and extremes.

use unfuse::build::composites;
use unfuse::{CheckOptions, DType, GradOptions, Program, Tensor, Type};

use crate::common::{assert_close, floats, parse, reloaded, tensors};

fn options(wrt: &[&str], of: &[&str]) -> GradOptions {
    let owned = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
    GradOptions { wrt: owned(wrt), of: owned(of) }
}

fn names(values: Vec<(&str, Type)>) -> Vec<&str> {
    values.into_iter().map(|(name, _)| name).collect()
}

/// The gradient of the sum of `y`, a program of `x: f32[n]` alone.
fn slopes(program: &Program, x: &[f32]) -> Tensor {
    let y = program.run(&tensors([("x", floats(x))])).unwrap().swap_remove_index(0).unwrap();
    let ones = Tensor::new(y.1.shape(), vec![1f32; y.1.numel()]);
    let gradient = program.grad(&GradOptions::default()).unwrap();
    gradient.run(&tensors([("x", floats(x)), (&format!("grad_{}", y.0), ones)])).unwrap()["grad_x"].clone()
}

fn of_x(body: &str) -> Program {
    parse(&format!("fn main(x: f32[n]) {{ {body} return y }}"))
}

/// Statements over `a` and `b`, both `f64[n, 4, 3]`; `p`, which is positive; and `i`, indices with repeats.
#[rustfmt::skip]
const PRIMITIVES: &[&str] = &[
    "y = neg(a)", "y = abs(a)", "y = sign(a)", "y = floor(a)", "y = round(a)", "y = exp(a)", "y = expm1(a)", "y = log(p)",
    "y = log1p(p)", "y = sqrt(p)", "y = rsqrt(p)", "y = sin(a)", "y = cos(a)", "y = tanh(a)", "y = erf(a)",
    "y = add(a, b)", "y = sub(a, b)", "y = mul(a, b)", "y = div(a, p)", "y = rem(b, p)", "y = pow(p, b)", "y = pow(a, 3.0)",
    "y = max(a, b)", "y = min(a, b)", "y = atan2(a, b)", "c = compare(a, b, op=lt) y = select(c, a, p)",
    "y = reshape(a, shape=[3 * n, 4])",
    "y = transpose(a, axes=[2, 0, 1])",
    "y = broadcast(a, shape=[2, n, 4, n, 3], axes=[1, 2, 4])",
    "y = slice(a, starts=[0, 1, 0], shape=[(n + 2) / 3, 2, 1], steps=[3, 2, 5])",
    "v = reduce(b, op=sum, axes=[0, 1, 2]) y = pad(a, v, low=[1, 0, 2], high=[n, 1, 0])",
    "y = concat(a, b, a, axis=0)",
    "y = reverse(a, axes=[0, 2])",
    "y = gather(a, i, axis=1)",
    "j = broadcast(i, shape=[n, 4], axes=[1]) y = gather(a, j, axis=2, batch=1)",
    "y = scatter(a, i, b, axis=1)",
    "y = scatter(a, i, b, axis=1, op=sum)",
    "y = scatter(a, i, b, axis=1, op=prod)",
    "y = scatter(a, i, b, axis=1, op=max)",
    "j = broadcast(i, shape=[n, 4], axes=[1]) y = scatter(a, j, b, axis=1, batch=1, op=min)",
    "j = broadcast(i, shape=[n, 4], axes=[1]) y = scatter(a, j, b, axis=1, batch=1)",
    "y = reduce(a, op=sum, axes=[0, 2])", "y = reduce(a, op=prod, axes=[0, 2])", "y = reduce(a, op=max, axes=[0])",
    "y = reduce(a, op=min, axes=[1, 2])", "y = mean(a, axes=[0, 1])",
    "y = scan(a, op=sum, axis=0)", "y = scan(a, op=prod, axis=1)", "y = scan(a, op=max, axis=1)",
    "y = scan(a, op=logsumexp, axis=0)", "y = scan(a, b, op=linear, axis=1)",
    "y = dot(a, b, batch=[[2], [2]], contract=[[0], [0]])",
    "t = transpose(b, axes=[2, 1, 0]) y = dot(a, t, contract=[[0, 2], [2, 0]])",
];

const CONVOLUTIONS: &[&str] = &[
    "fn main(x: f64[2, 4, h, w], k: f64[6, 2, 3, 2]) {
       y = conv(x, k, size=[(h + 1) / 2, w], strides=[2, 1], dilations=[1, 2], pads=[1, 2], groups=2) return y }",
    "fn main(x: f64[n, 4, l], k: f64[4, 3, 3]) {
       y = conv(x, k, role=input, size=[3 * l], strides=[3], dilations=[2], pads=[1], groups=2) return y }",
    "fn main(x: f64[n, 2, l], k: f64[n, 4, 3]) { y = conv(x, k, role=filter, size=[2], strides=[2], pads=[-1]) return y }",
];

#[test]
fn every_primitive_matches_central_differences_to_second_order() {
    let around = |body: &&str| {
        let prelude = "e = exp(a) p = add(e, 0.5) i: i64[4] = const(values=[2, 0, 2, 2])";
        format!("fn main(a: f64[n, 4, 3], b: f64[n, 4, 3]) {{ {prelude} {body} return y }}")
    };
    let check = CheckOptions { grad: Some(GradOptions::default()), ..CheckOptions::default() };
    for text in PRIMITIVES.iter().map(around).chain(CONVOLUTIONS.iter().map(|text| text.to_string())) {
        for program in [parse(&text), parse(&text).grad(&GradOptions::default()).unwrap()] {
            program.check(&check).unwrap_or_else(|error| panic!("{error}\n{program}"));
        }
    }
}

#[test]
fn products_have_the_right_gradient_at_zeros() {
    let product = of_x("y = reduce(x, op=prod, axes=[0])");
    let running = of_x("y = scan(x, op=prod, axis=0)");
    assert_close(&slopes(&product, &[2.0, 0.0, 3.0]), &[0.0, 6.0, 0.0], 0.0);
    assert_close(&slopes(&product, &[0.0, 0.0, 3.0]), &[0.0; 3], 0.0);
    assert_close(&slopes(&running, &[2.0, 0.0, 3.0]), &[1.0, 8.0, 0.0], 0.0);
    let scattered = of_x("one: f32[1] = const(5) i: i64[n] = const(0) y = scatter(one, i, x, axis=0, op=prod)");
    assert_close(&slopes(&scattered, &[2.0, 0.0, 3.0]), &[0.0, 30.0, 0.0], 0.0);
}

#[test]
fn ties_share_the_gradient() {
    assert_close(&slopes(&of_x("y = reduce(x, op=max, axes=[0])"), &[3.0, 1.0, 3.0]), &[0.5, 0.0, 0.5], 0.0);
    assert_close(&slopes(&of_x("y = min(x, 1.0)"), &[0.0, 1.0, 2.0]), &[1.0, 0.5, 0.0], 0.0);
}

#[test]
fn a_size_of_one_that_broadcasts_gets_its_gradient_summed() {
    let gradient =
        parse("fn main(a: f32[n], b: f32[m]) { y = mul(a, b) return y }").grad(&GradOptions::default()).unwrap();
    let run = |a: &[f32], b: &[f32], dy: &[f32]| {
        gradient
            .run(&tensors([("a", floats(a)), ("b", floats(b)), ("grad_y", floats(dy))]))
            .map(|found| found["grad_a"].clone())
    };
    assert_close(&run(&[2.0], &[1.0, 2.0, 3.0], &[1.0; 3]).unwrap(), &[6.0], 0.0);
    assert_close(&run(&[2.0; 3], &[1.0, 2.0, 3.0], &[1.0; 3]).unwrap(), &[1.0, 2.0, 3.0], 0.0);
    assert_close(&run(&[2.0], &[], &[]).unwrap(), &[0.0], 0.0);
    assert_close(&run(&[], &[5.0], &[]).unwrap(), &[], 0.0);
    assert!(run(&[2.0; 2], &[1.0; 3], &[1.0; 3]).is_err());
}

const WEIGHTED: &str = "fn main(x: f32[2], k: i64[2]) {
    w: f32[2] = weight(values=[3, 4]) unused: f32[1] = weight(values=[1]) gain: f32[] = weight(values=[2])
    scaled = mul(w, gain) y = mul(x, scaled) z = exp(x)
    return y, z, k }";

#[test]
fn the_signature_follows_wrt_and_of() {
    let all = parse(WEIGHTED).grad(&GradOptions::default()).unwrap();
    assert_eq!(names(all.inputs()), ["x", "k", "grad_y", "grad_z"]);
    assert_eq!(names(all.outputs()), ["y", "z", "k", "grad_x", "grad_w", "grad_unused"]);

    let some = parse(WEIGHTED).grad(&options(&["gain", "unused", "w"], &["y"])).unwrap();
    let (some, weights) = some.split_weights().unwrap();
    assert_eq!(names(some.inputs()), ["x", "k", "grad_y", "w", "unused", "gain"]);
    let mut inputs =
        tensors([("x", floats(&[1.0, 10.0])), ("k", Tensor::new(&[2], vec![0i64; 2])), ("grad_y", floats(&[1.0; 2]))]);
    inputs.extend(weights);
    let found = some.lower().unwrap().run(&inputs).unwrap();
    assert_close(&found["grad_gain"], &[43.0], 0.0);
    assert_close(&found["grad_w"], &[2.0, 20.0], 0.0);
    assert_close(&found["grad_unused"], &[0.0], 0.0);
}

#[test]
fn only_what_is_asked_for_is_built() {
    let program = parse("fn main(a: f32[2, 2], b: f32[2, 2]) { y = gemm(a, b) return y }");
    assert_eq!(program.grad(&options(&["b"], &[])).unwrap().lower().unwrap().op_counts()["dot"], 2);
}

#[test]
fn bad_names_are_refused() {
    let error = |wrt: &[&str], of: &[&str]| parse(WEIGHTED).grad(&options(wrt, of)).unwrap_err();
    insta::assert_snapshot!(error(&["gian"], &[]), @r#"
    there is no float input or weight named "gian"
    help: did you mean "gain"?
    "#);
    insta::assert_snapshot!(error(&["k"], &[]), @r#""k" is i64[2], and only floats have gradients"#);
    insta::assert_snapshot!(error(&[], &["yy"]), @r#"
    there is no float output named "yy"
    help: did you mean "y"?
    "#);
}

#[test]
fn a_saved_gradient_differentiates_again() {
    let first = reloaded(&of_x("y = sigmoid(x)").grad(&GradOptions::default()).unwrap().lower().unwrap(), "first.onnx");
    let second = first.grad(&options(&["x"], &["grad_x"])).unwrap();
    let x = [-3.0, 0.0, 0.5, 200.0];
    let ones = floats(&[1.0; 4]);
    let found = second.run(&tensors([("x", floats(&x)), ("grad_y", ones.clone()), ("grad_grad_x", ones)])).unwrap();
    let expected = x.map(|x| 1.0 / (1.0 + f64::from(-x).exp())).map(|s| s * (1.0 - s) * (1.0 - 2.0 * s));
    assert_close(&found["grad_x_2"], &expected, 1e-5);
}

#[test]
fn lowered_activations_have_the_right_gradient_far_out_and_at_zero() {
    let selu = 1.050_700_987_355_480_5;
    let expected = [
        ("celu", [0.0, 1.0, 1.0]),
        ("elu", [0.0, 1.0, 1.0]),
        ("gelu", [0.0, 0.5, 1.0]),
        ("hard_sigmoid", [0.0, 0.2, 0.0]),
        ("hard_swish", [0.0, 0.5, 1.0]),
        ("leaky_relu", [0.01, 0.01, 1.0]),
        ("log_sigmoid", [1.0, 0.5, 0.0]),
        ("mish", [0.0, 0.6, 1.0]),
        ("relu", [0.0, 0.0, 1.0]),
        ("relu6", [0.0; 3]),
        ("selu", [0.0, selu * 1.673_263_242_354_377, selu]),
        ("shrink", [1.0, 0.0, 1.0]),
        ("sigmoid", [0.0, 0.25, 0.0]),
        ("silu", [0.0, 0.5, 1.0]),
        ("softplus", [0.0, 0.5, 1.0]),
        ("softsign", [1.0 / 40401.0, 1.0, 1.0 / 40401.0]),
        ("thresholded_relu", [0.0, 0.0, 1.0]),
    ];
    for (name, expected) in expected {
        let whole = of_x(&format!("y = {name}(x)"));
        for program in [reloaded(&whole.lower().unwrap(), "lowered.uf"), whole] {
            let found = slopes(&program, &[-200.0, 0.0, 200.0]).to_vec::<f64>();
            let close =
                found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= 1e-4 * expected + 1e-30);
            assert!(close, "{name}: {found:?}, not {expected:?}\n{program}");
        }
    }
}

#[test]
fn a_kept_composite_stays_whole_and_its_backward_pass_is_primitives() {
    let program = parse("fn main(x: f32[n, 4]) { a = layer_norm(x) y = celu(a) return y }");
    let lowered =
        program.grad(&GradOptions::default()).unwrap().decompose(&["layer_norm", "celu"]).unwrap().simplify().unwrap();
    let calls = lowered.op_counts().into_iter().filter(|(op, _)| composites().iter().any(|known| known.name() == *op));
    assert_eq!(calls.collect::<Vec<_>>(), [("celu", 1), ("layer_norm", 1)]);
}

#[test]
fn a_draw_is_not_made_again_for_the_gradient() {
    let program = parse("fn main(s: f32[64]) { z = normal(shape=[64]) y = mul(z, s) return y }");
    let ones = Tensor::from_scalars(DType::F32, &[64], [1.0; 64]);
    let found =
        program.grad(&GradOptions::default()).unwrap().run(&tensors([("s", ones.clone()), ("grad_y", ones)])).unwrap();
    assert_eq!(found["grad_s"], found["y"]);
}

#[test]
fn stop_gradient_stops_it() {
    assert_close(&slopes(&of_x("fixed = stop_gradient(x) y = mul(x, fixed)"), &[3.0]), &[3.0], 0.0);
}
