//! Finding composites where a graph spells them out, and the user's own rules.

use unfuse::{CheckOptions, GradOptions, Program, Sizes, Target, Tensor, Tensors};

use crate::common::{parse, snapshot};

const ALL: [&str; 10] = [
    "attention",
    "gelu",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "relu",
    "rms_norm",
    "silu",
    "softmax",
];

const ROWS: &str = "x: f32[n, t, 8], g: f32[8], b: f32[8]";
const IMAGE: &str = "x: f32[n, 6, h, 4], g: f32[6], b: f32[6]";
const HEADS: &str = "q: f32[n, 4, t, 8], k: f32[n, 4, t, 8], v: f32[n, 4, t, 8], m: f32[n, 1, 1, t], keep: bool[t, t]";

const CENTRED: &str = "m = mean(x, axes=[2]) mean = reshape(m, shape=[n, t, 1]) c = sub(x, mean)
    c2 = pow(c, 2.0) v = mean(c2, axes=[2]) variance = reshape(v, shape=[n, t, 1])";
const SCORES: &str = "kt = transpose(k, axes=[0, 1, 3, 2]) s = dot(q, kt, batch=[[0, 1], [0, 1]], contract=[[3], [2]])";
const MIXED: &str = "y = dot(p, v, batch=[[0, 1], [0, 1]], contract=[[3], [2]])";

/// A name, the inputs, statements that give `y`, and the composites that are found, in order.
fn spellings() -> Vec<(&'static str, &'static str, String, &'static str)> {
    let centred = |rest: &str| format!("{CENTRED} {rest}");
    let scores = |middle: &str| format!("{SCORES} {middle} {MIXED}");
    vec![
        ("layer_norm", ROWS, centred("e = add(variance, 1e-3) r = sqrt(e) z = div(c, r) s = mul(z, g) y = add(s, b)"), "layer_norm"),
        (
            "layer_norm with its factors gathered",
            ROWS,
            centred("e = add(variance, 1e-3) r = rsqrt(e) a = mul(r, g) p = mul(x, a) q = mul(mean, a) s = sub(b, q) y = add(p, s)"),
            "layer_norm",
        ),
        (
            "layer_norm over channels",
            IMAGE,
            "m = mean(x, axes=[1]) mean = reshape(m, shape=[n, 1, h, 4]) c = sub(x, mean) c2 = mul(c, c) v = mean(c2, axes=[1])
             e = add(v, 1e-6) r = pow(e, -0.5) rr = reshape(r, shape=[n, 1, h, 4]) z = mul(c, rr)
             gg = reshape(g, shape=[6, 1, 1]) y = mul(gg, z)".into(),
            "layer_norm",
        ),
        ("epsilon outside the root", ROWS, centred("r = sqrt(variance) e = add(r, 0.1) y = div(c, e)"), ""),
        ("rms_norm", ROWS, "p = mul(x, x) s = reduce(p, op=sum, axes=[2]) m = div(s, 8.0) e = add(m, 1e-6) r = sqrt(e)
             rr = reshape(r, shape=[n, t, 1]) z = div(x, rr) y = mul(g, z)".into(), "rms_norm"),
        (
            "instance_norm",
            IMAGE,
            "m = mean(x, axes=[2, 3]) mean = reshape(m, shape=[n, 6, 1, 1]) c = sub(x, mean) c2 = mul(c, c) v = mean(c2, axes=[2, 3])
             e = add(v, 1e-5) r = rsqrt(e) rr = reshape(r, shape=[n, 6, 1, 1]) z = mul(c, rr)
             gg = reshape(g, shape=[6, 1, 1]) bb = reshape(b, shape=[6, 1, 1]) s = mul(z, gg) y = add(s, bb)".into(),
            "instance_norm",
        ),
        (
            "group_norm as PyTorch exports it",
            IMAGE,
            "r = reshape(x, shape=[n, 2, 12 * h]) ones: f32[2] = const(1.0) zeros: f32[2] = const(0.0)
             i = instance_norm(r, ones, zeros, epsilon=0.01) z = reshape(i, shape=[n, 6, h, 4])
             gg = reshape(g, shape=[6, 1, 1]) bb = reshape(b, shape=[6, 1, 1]) s = mul(z, gg) y = add(s, bb)".into(),
            "group_norm",
        ),
        ("gelu", ROWS, "a = add(x, b) d = div(a, 1.4142135) e = erf(d) f = add(e, 1.0) p = mul(a, f) y = mul(p, 0.5)".into(), "gelu"),
        (
            "gelu by tanh",
            ROWS,
            "h = mul(x, 0.5) c = pow(x, 3.0) d = mul(c, 0.044715) e = add(x, d) f = mul(e, 0.7978846) u = tanh(f) w = add(u, 1.0) y = mul(h, w)".into(),
            "gelu",
        ),
        ("another constant", ROWS, "d = div(x, 1.42) e = erf(d) f = add(e, 1.0) p = mul(x, f) y = mul(p, 0.5)".into(), ""),
        ("silu", ROWS, "s = sigmoid(x) y = mul(s, x)".into(), "silu"),
        ("silu by exp", ROWS, "a = mul(x, -1.702) e = exp(a) d = add(1.0, e) y = div(x, d)".into(), "silu"),
        ("relu", ROWS, "y = max(0.0, x)".into(), "relu"),
        ("a relu that clears NaN", ROWS, "c = compare(0.0, x, op=lt) y = select(c, x, 0.0)".into(), ""),
        ("softmax with no shift", ROWS, "e = exp(x) s = reduce(e, op=sum, axes=[1]) r = reshape(s, shape=[n, 1, 8]) y = div(e, r)".into(), "softmax"),
        ("log_softmax", ROWS, "p = softmax(x) y = log(p)".into(), "log_softmax"),
        ("a sum over another axis", "x: f32[4, 4]", "e = exp(x) s = reduce(e, op=sum, axes=[1]) y = div(e, s)".into(), ""),
        ("attention", HEADS, scores("a = div(s, 3.0) c = add(a, m) p = softmax(c)"), "attention"),
        ("attention with no scale", HEADS, scores("p = softmax(s)"), "attention"),
        ("attention with a filled mask", HEADS, scores("a = mul(s, 0.25) c = select(keep, a, -3.4028235e38) p = softmax(c)"), "attention"),
        (
            "attention with a guard against NaN",
            HEADS,
            scores("c = add(s, m) w = softmax(c) bad = compare(w, w, op=ne) p = select(bad, 0.0, w)"),
            "attention",
        ),
        (
            "attention on merged heads, with the scale shared out",
            HEADS,
            "a = mul(q, 0.6) c = mul(k, 0.6) q3 = reshape(a, shape=[4 * n, t, 8]) k3 = reshape(c, shape=[4 * n, t, 8])
             v3 = reshape(v, shape=[4 * n, t, 8]) s = dot(q3, k3, batch=[[0], [0]], contract=[[2], [2]]) p = softmax(s)
             y = dot(p, v3, batch=[[0], [0]], contract=[[2], [1]])".into(),
            "attention",
        ),
        ("a softmax over the queries", HEADS, scores("p = softmax(s, axis=2)"), "softmax"),
    ]
}

fn composites_in(program: &Program) -> String {
    let calls = program.graph().all_nodes().filter(|node| matches!(node.op, unfuse::graph::Op::Call(_)));
    calls.map(|node| node.op_name()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_same_values(source: &Program, changed: &Program, tolerance: f32) {
    let sizes = ["n", "t", "h"]
        .into_iter()
        .zip([2, 5, 3])
        .filter(|(name, _)| source.specialize(&Sizes::default().dim(*name, 1)).is_ok());
    let fixed = source.specialize(&sizes.fold(Sizes::default(), |sizes, (name, size)| sizes.dim(name, size))).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut draw = |(name, ty): (&str, unfuse::Type)| {
        let shape = ty.shape.known().unwrap();
        let values = (0..shape.iter().product()).map(|_: usize| f64::from(random.i32(-4..5)) / 3.0);
        (name.to_owned(), Tensor::from_scalars(ty.dtype, &shape, values))
    };
    let inputs: Tensors = fixed.inputs().into_iter().map(&mut draw).collect();
    for (expected, found) in source.run(&inputs).unwrap().values().zip(changed.run(&inputs).unwrap().values()) {
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance;
        assert!(
            expected.shape() == found.shape() && expected.as_slice().iter().zip(found.as_slice()).all(is_close),
            "{changed}"
        );
    }
}

#[test]
fn each_spelling_is_found_and_each_near_miss_left_alone() {
    let target = Target::default().keeping(&ALL);
    let mut listings = String::new();
    let mut wrong = Vec::new();
    for (name, inputs, body, expected) in spellings() {
        let source = parse(&format!("fn main({inputs}) {{ {body} return y }}"));
        let found = source.lower_to(&target).unwrap();
        assert_same_values(&source, &found, 1e-4);
        if composites_in(&found) != expected {
            wrong.push(format!("{name}:\n{found}"));
        } else if expected.is_empty() {
            assert_eq!(found.to_string(), source.lower().unwrap().to_string());
        } else {
            listings += &format!("# {name}\n{}\n", crate::common::without_headings(&found.to_string()));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    snapshot("finding", "spellings", &listings);
}

#[test]
fn every_composite_that_has_a_pattern_is_found_in_its_own_primitives_with_the_same_values() {
    let mut found = Vec::new();
    for op in unfuse::build::composites().into_iter().filter(|op| !op.samples().is_empty()) {
        let (sample, options) = Program::sample(&*op, op.samples()[0]).unwrap();
        let again = sample.lower().unwrap().lower_to(&Target::default().keeping(&[op.name()])).unwrap();
        if again.calls(op.name()) {
            again.check(&options).unwrap();
            found.push(op.name().to_owned());
        }
    }
    for name in ALL.into_iter().filter(|&name| name != "attention") {
        assert!(found.iter().any(|found| found == name), "{name} is not among {found:?}");
    }
}

#[test]
fn arithmetic_that_cancels_is_no_composite() {
    let source = parse("fn main(x: f32[4]) { a = neg(x) y = neg(a) return y }");
    let target = Target::default().keeping(&["max_pool", "stop_gradient"]);
    assert_eq!(composites_in(&source.lower_to(&target).unwrap()), "");
}

#[test]
fn a_found_call_has_operands_of_one_dtype() {
    let source = parse(
        "fn main(x: f16[2, 8], g: f32[8]) { w = cast(x, to=f32) p = mul(w, w) m = mean(p, axes=[1]) e = add(m, 1e-6)
         r = rsqrt(e) rr = reshape(r, shape=[2, 1]) z = mul(w, rr) s = mul(z, g) y = cast(s, to=f16) return y }",
    );
    let found = source.lower_to(&Target::default().keeping(&["rms_norm"])).unwrap();
    let call = found.nodes().iter().find(|node| node.op_name() == "rms_norm").unwrap();
    assert!(call.args.iter().all(|&arg| found.graph()[arg].ty.dtype == call.ty.dtype), "{found}");
}

#[test]
fn a_composite_is_found_in_a_loop() {
    let source =
        parse("fn main(xs: f32[t, 4]) { y = loop() for (x in xs) { s = sigmoid(x) z = mul(x, s) return z } return y }");
    assert_eq!(composites_in(&source.lower_to(&Target::default().keeping(&["silu"])).unwrap()), "silu");
}

const RULES: &str = "
# A new composite, with an attribute.
fn scaled_norm(x: f32[n, d], gain: f32[], floor=0.5) {
  squares = mul(x, x)
  sum = reduce(squares, op=sum, axes=[1])
  safe = add(sum, floor)
  root = rsqrt(safe)
  column = reshape(root, shape=[n, 1])
  unit = mul(x, column)
  y = mul(unit, gain)
  return y
}

fn sigmoid(x: f32[n]) { h = mul(x, 0.5) t = tanh(h) a = mul(t, 0.5) y = add(a, 0.5) return y }
fn leaky_relu(x: f32[n], alpha=0.1) { a = mul(x, alpha) y = max(x, a) return y }
fn rsqrt(x: f32[n]) { y = pow(x, -0.5) return y }
";

fn with_rules(rules: &str, keys: &str) -> unfuse::Result<Target> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rules.uf"), rules).unwrap();
    std::fs::write(folder.path().join("target.toml"), format!("rules = 'rules.uf'\n{keys}")).unwrap();
    let hidden =
        |error: unfuse::Error| unfuse::Error::new(error.to_string().replace(folder.path().to_str().unwrap(), ""));
    Target::load(folder.path().join("target.toml")).map_err(hidden)
}

#[test]
fn a_function_with_a_new_name_is_lowered_differentiated_checked_and_found() {
    let target = with_rules(RULES, "").unwrap();
    let source = parse("fn main(x: f32[n, t, 8], g: f32[]) { y = scaled_norm(x, g, floor=0.25) return y }");
    source.check(&CheckOptions { grad: Some(GradOptions::default()), ..CheckOptions::default() }).unwrap();
    let spelt = parse(
        "fn main(x: f32[n, t, 8], g: f32[]) {
          p = pow(x, 2.0) s = reduce(p, op=sum, axes=[2]) e = add(0.25, s) r = sqrt(e) c = reshape(r, shape=[n, t, 1])
          f = div(g, c) y = mul(f, x)
          return y
        }",
    );
    assert_same_values(&spelt, &source.lower_to(&target).unwrap(), 1e-5);
    let found = spelt.lower_to(&target.keeping(&["scaled_norm"])).unwrap();
    assert!(found.to_string().contains("scaled_norm(x, g, floor=0.25)"), "{found}");
    assert_same_values(&spelt, &crate::common::reloaded(&found, "kept.onnx"), 1e-5);
}

#[test]
fn a_function_with_the_name_of_an_op_replaces_its_rule() {
    let source = parse(
        "fn main(x: f32[n, t], w: f32[n, t]) { a = sigmoid(x) b = leaky_relu(w, alpha=0.3) c = rsqrt(a) y = add(b, c) return y }",
    );
    let lowered = source.lower_to(&with_rules(RULES, "").unwrap()).unwrap();
    let counts = lowered.op_counts();
    assert!(["tanh", "max", "pow"].iter().all(|op| counts.contains_key(op)), "{lowered}");
    assert!(!["exp", "select", "rsqrt"].iter().any(|op| counts.contains_key(op)), "{lowered}");
    assert_same_values(&source, &lowered, 1e-5);
}

#[test]
fn faults_in_rules_are_named() {
    let faulty = [
        "fn twice(x: f32[n]) { y = mull(x, 2.0) return y }",
        "fn tanh(x: f32[n]) { y = tanh(x) return y }",
        "fn one(x: f32[n]) { return x } fn one(x: f32[n]) { return x }",
        "fn open(x: f32[n]) { return x",
    ];
    let errors = faulty.map(|rules| with_rules(rules, "").unwrap_err().to_string());
    let unknown = with_rules(RULES, "ops = ['scaled_nrom']").unwrap_err();
    snapshot("finding", "errors", &format!("{}\n{unknown}", errors.join("\n")));
}
