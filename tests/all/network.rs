//! The activations, norms, softmaxes and losses where they are hard: at kinks, far out, and on bad operands.

use unfuse::{GradOptions, Program, RunOptions, Tensor, Tensors};

use crate::common::{assert_close, floats, parse, snapshot, tensors};

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// `y` and `grad_x` for a cotangent of ones: by the composite's own gradient, and by that of its saved lowering.
fn both_ways(text: &str, inputs: &Tensors) -> [(Tensor, Tensor); 2] {
    let program = parse(text);
    let y = &program.run(inputs).unwrap()["y"];
    let mut inputs = inputs.clone();
    inputs.insert("grad_y".into(), Tensor::from_scalars(y.dtype(), y.shape(), vec![1; y.numel()]));
    let saved = parse(&program.lower().unwrap().to_string());
    [program, saved].map(|program| {
        let options = GradOptions { wrt: vec!["x".into()], of: vec!["y".into()] };
        let outputs = program.grad(&options).unwrap().run(&inputs).unwrap();
        (outputs["y"].clone(), outputs["grad_x"].clone())
    })
}

fn on_vector(call: &str, x: &[f32]) -> [(Tensor, Tensor); 2] {
    both_ways(&format!("fn main(x: f32[n]) {{ y = {call} return y }}"), &tensors([("x", floats(x))]))
}

#[track_caller]
fn assert_both(results: [(Tensor, Tensor); 2], value: &[f64], gradient: &[f64]) {
    for (y, dx) in results {
        assert_close(&y, value, 1e-5);
        assert_close(&dx, gradient, 1e-5);
    }
}

#[test]
fn activations_have_their_slopes_far_out_and_at_zero() {
    let slopes = [
        ("relu(x)", [0.0, 0.0, 1.0]),
        ("relu6(x)", [0.0, 0.0, 0.0]),
        ("leaky_relu(x, alpha=0.25)", [0.25, 0.25, 1.0]),
        ("thresholded_relu(x, alpha=0)", [0.0, 0.0, 1.0]),
        ("shrink(x)", [1.0, 0.0, 1.0]),
        ("hard_sigmoid(x)", [0.0, 0.2, 0.0]),
        ("hard_swish(x)", [0.0, 0.5, 1.0]),
        ("sigmoid(x)", [0.0, 0.25, 0.0]),
        ("softplus(x)", [0.0, 0.5, 1.0]),
        ("log_sigmoid(x)", [1.0, 0.5, 0.0]),
        ("silu(x)", [0.0, 0.5, 1.0]),
        ("elu(x, alpha=2)", [0.0, 2.0, 1.0]),
        ("selu(x, alpha=2, gamma=3)", [0.0, 6.0, 3.0]),
        ("celu(x, alpha=0.5)", [0.0, 1.0, 1.0]),
        ("gelu(x)", [0.0, 0.5, 1.0]),
        ("gelu(x, tanh=true)", [0.0, 0.5, 1.0]),
        ("mish(x)", [0.0, 0.6, 1.0]),
        ("softsign(x)", [1.0 / 40401.0, 1.0, 1.0 / 40401.0]),
    ];
    for (call, expected) in slopes {
        for (_, dx) in on_vector(call, &[-200.0, 0.0, 200.0]) {
            let right = dx.to_vec::<f64>().iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-4 * b);
            assert!(right, "{call}: {dx:?} is not {expected:?}");
        }
        let (y, _) = &on_vector(call, &[f32::NAN])[0];
        assert!(y.get(0).to_f64().is_nan(), "{call} drops NaN");
    }
}

#[test]
fn tails_keep_their_digits() {
    let tiny = (-30f64).exp();
    assert_both(on_vector("softplus(x)", &[-30.0, 30.0]), &[tiny, 30.0], &[tiny, 1.0]);
    assert_both(on_vector("log_sigmoid(x)", &[30.0, f32::NEG_INFINITY]), &[-tiny, -INF], &[tiny, 1.0]);
    assert_both(on_vector("sigmoid(x)", &[-30.0, 30.0]), &[tiny, 1.0], &[tiny, tiny]);
    assert_both(on_vector("celu(x)", &[-1e-20, -30.0]), &[-1e-20, -1.0], &[1.0, tiny]);
}

#[test]
fn kinks_have_the_slopes_of_pytorch() {
    assert_both(on_vector("relu6(x)", &[0.0, 3.0, 6.0]), &[0.0, 3.0, 6.0], &[0.0, 1.0, 0.0]);
    assert_both(on_vector("hard_swish(x)", &[-3.0, 3.0]), &[0.0, 3.0], &[0.0, 1.0]);
    let clip = "fn main(x: f32[n], low: f32[n]) { y = clip(x, low) return y }";
    let inputs = tensors([("x", floats(&[1.0, 0.0, 2.0])), ("low", floats(&[1.0, 1.0, f32::NAN]))]);
    assert_both(both_ways(clip, &inputs), &[1.0, 1.0, NAN], &[0.0; 3]);
    assert_both(both_ways(&clip.replace("low)", "low, closed=true)"), &inputs), &[1.0, 1.0, NAN], &[1.0, 0.0, 0.0]);
}

#[test]
fn softmaxes_take_masks_and_wide_rows() {
    let masked = [f32::NEG_INFINITY, 1000.0, 1000.0];
    assert_both(on_vector("softmax(x)", &masked), &[0.0, 0.5, 0.5], &[0.0; 3]);
    assert_both(on_vector("log_softmax(x)", &[0.0, -200.0]), &[0.0, -200.0], &[-1.0, 1.0]);
    assert_both(on_vector("logsumexp(x)", &masked), &[1000.0 + 2f64.ln()], &[0.0, 0.5, 0.5]);
    assert_both(on_vector("logsumexp(x)", &[f32::NEG_INFINITY; 2]), &[-INF], &[0.0; 2]);
    assert_both(on_vector("logsumexp(x)", &[]), &[-INF], &[]);
    assert_both(on_vector("hardmax(x)", &[]), &[], &[]);
}

#[test]
fn norms_are_safe_at_zero_and_at_high_powers() {
    for p in ["1", "2", "3", "0.5", "inf"] {
        assert_both(on_vector(&format!("lp_norm(x, p={p})"), &[0.0, 0.0]), &[0.0], &[0.0, 0.0]);
    }
    for unit in [1e19, 1e-25] {
        let x = [3.0 * unit, 4.0 * unit];
        assert_both(on_vector("lp_norm(x)", &x), &[5.0 * f64::from(unit)], &[0.6, 0.8]);
        assert_close(&on_vector("lp_normalize(x)", &x)[0].0, &[0.6, 0.8], 1e-6);
    }
    assert_both(on_vector("lp_norm(x, p=30)", &[-1000.0, 0.0]), &[1000.0], &[-1.0, 0.0]);
    assert_both(on_vector("lp_norm(x, p=-inf)", &[1.0, -3.0, 2.0]), &[1.0], &[1.0, 0.0, 0.0]);
}

#[test]
fn a_variance_survives_a_large_mean() {
    let x = Tensor::new(&[1, 1, 4], vec![3999f32, 4001.0, 3999.0, 4001.0]);
    let calls = ["instance_norm(x, epsilon=0)", "group_norm(x, epsilon=0)", "layer_norm(x, epsilon=0)"];
    for call in calls {
        let text = format!("fn main(x: f32[1, 1, 4]) {{ y, mean, spread = {call} return y }}");
        assert_both(both_ways(&text, &tensors([("x", x.clone())])), &[-1.0, 1.0, -1.0, 1.0], &[0.0; 4]);
    }
}

#[test]
fn a_constant_row_normalises_to_zero() {
    let inputs = tensors([("x", Tensor::new(&[2, 1, 777], vec![200.7f32; 1554]))]);
    for op in ["instance_norm", "group_norm", "layer_norm"] {
        let program = parse(&format!("fn main(x: f32[2, 1, n]) {{ y, mean, spread = {op}(x) return y }}"));
        assert_close(&program.run(&inputs).unwrap()["y"], &[0.0; 1554], 0.0);
    }
}

#[test]
fn cross_entropy_handles_labels_that_do_not_count() {
    let x = Tensor::new(&[2, 2], vec![f32::NEG_INFINITY, 0.0, 0.0, -100.0]);
    let hard = "fn main(x: f32[2, 2], label: i64[2, 1]) { p, y = cross_entropy_with_softmax(x, label) return y }";
    let with = |labels: [i64; 2]| tensors([("x", x.clone()), ("label", Tensor::new(&[2, 1], labels.into()))]);
    assert_both(both_ways(hard, &with([-100, 1])), &[0.0, 100.0], &[0.0, 0.0, 1.0, -1.0]);
    for fused in [false, true] {
        let error = parse(hard).run_with(&with([0, 2]), RunOptions { fused, ..Default::default() }).unwrap_err();
        assert!(error.to_string().contains("out of range"), "{error}");
    }

    // Soft labels need not sum to 1, and one of 0 makes a masked class harmless.
    let soft = hard.replace("i64[2, 1]", "f32[2, 2]").replace("label)", "label, soft_label=true)");
    let inputs = tensors([("x", x.clone()), ("label", Tensor::new(&[2, 2], vec![0f32, 1.0, 1.0, 1.0]))]);
    assert_both(both_ways(&soft, &inputs), &[0.0, 100.0], &[0.0, 0.0, 1.0, -1.0]);
}

#[test]
fn the_default_axis_of_cross_is_chosen_at_run_time() {
    let program = parse("fn main(x: f32[n, 3], y: f32[n, 3]) { z = cross(x, y) return z }").lower().unwrap();
    let cross = |rows: usize| {
        let x = Tensor::from_scalars(unfuse::DType::F32, &[rows, 3], (0..3 * rows as i32).map(|i| i / 3 + 1));
        program.run(&tensors([("x", x), ("y", Tensor::new(&[rows, 3], vec![1f32; 3 * rows]))])).unwrap()["z"].clone()
    };
    assert_close(&cross(3), &[-1.0, -1.0, -1.0, 2.0, 2.0, 2.0, -1.0, -1.0, -1.0], 0.0);
    assert_close(&cross(2), &[0.0; 6], 0.0);
}

#[test]
fn draws_have_their_distributions() {
    let program = parse(
        "fn main(p: f32[], logits: f32[1, 2]) {
            ones = broadcast(p, shape=[40000])
            normal = normal(shape=[40000], mean=3, std=2)
            uniform = uniform(shape=[40000], low=1, high=4)
            coin = bernoulli(ones)
            dropped, mask = dropout(ones, p)
            class = multinomial(logits, samples=40000)
            return normal, uniform, coin, dropped, class
        }",
    );
    let inputs = tensors([("p", Tensor::scalar(0.2f32)), ("logits", Tensor::new(&[1, 2], vec![0.0, 4f32.ln()]))]);
    let outputs = program.run_with(&inputs, RunOptions { seed: Some(1), ..Default::default() }).unwrap();
    for (draws, moments) in outputs.values().zip([[3.0, 4.0], [2.5, 0.75], [0.2, 0.16], [0.2, 0.01], [0.8, 0.16]]) {
        let draws = draws.to_array::<f64>();
        assert_close(&Tensor::new(&[2], vec![draws.mean().unwrap(), draws.var(0.0)]), &moments, 0.03);
    }
}

#[test]
fn bad_operands_are_refused() {
    let calls = [
        ("x: i32[2, 3, 4]", "y, m, r = instance_norm(x)"),
        ("x: f32[3]", "y, m, r = instance_norm(x)"),
        ("x: f32[1, 1, 1, 1, 1, 1]", "y, m, r = instance_norm(x)"),
        ("x: f32[2, 3, 4], s: f32[4]", "y, m, r = instance_norm(x, s)"),
        ("x: f32[2, 3, 4], b: f32[3, 1]", "y, m, r = instance_norm(x, _, b)"),
        ("x: f32[2, 6]", "y, m, v = group_norm(x, groups=4)"),
        ("x: f32[2, 6]", "y, m, v = group_norm(x, groups=0)"),
        ("x: f32[2]", "y = celu(x, alpha=0)"),
        ("x: i64[2]", "y = relu6(x)"),
        ("x: f32[batch, 64, 56, 56], s: f32[64]", "y = prelu(x, s)"),
        ("x: f32[]", "y = log_softmax(x, axis=1)"),
        ("x: f32[4, 5], l: f32[4, 1]", "p, y = cross_entropy_with_softmax(x, l)"),
        ("x: f32[4, 5], l: i64[3, 1]", "p, y = cross_entropy_with_softmax(x, l)"),
        ("x: f32[2, 4]", "y = cross(x, x)"),
        ("x: f32[3, 4]", "y = cross(x, x, axis=1)"),
        ("x: f32[2, 3], z: f32[1, 3]", "y = cross(x, z)"),
        ("x: f32[4]", "y = crop(x, shape=[-2])"),
        ("x: f32[4]", "y = crop(x, offsets=[-1])"),
        ("x: f32[4]", "y = crop(x, shape=[3], offsets=[2])"),
        ("x: f16[4]", "y = crop(x)"),
        ("x: f32[]", "y = crop(x)"),
        ("", "y = normal(shape=[2], dtype=i32)"),
    ];
    let refusal = |(inputs, call): (&str, &str)| {
        let error = Program::parse(&format!("fn main({inputs}) {{\n{call}\nreturn y }}")).unwrap_err();
        format!("# {inputs}\n{error}\n\n")
    };
    snapshot("errors", "network", &calls.map(refusal).concat());
}
