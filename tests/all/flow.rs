//! Branches, loops and sizes that depend on data.

use std::sync::atomic::{AtomicUsize, Ordering};

use unfuse::build::{Dim, Repeat, concat};
use unfuse::{CheckOptions, DType, GradOptions, Program, RunOptions, Sizes, Tensor, Tensors, Type, values};

use crate::common::{assert_close, floats, parse, reloaded, snapshot, tensors};

const BRANCH: &str = "fn main(x: f32[n], w: f32[n]) {
  total = reduce(x, op=sum, axes=[0])
  positive = compare(0.0, total, op=lt)
  y = if(positive) {
    root = sqrt(total)
    a = mul(w, root)
    return a
  } else {
    b = silu(x)
    return b
  }
  return y
}";

const RECURRENCE: &str = "fn main(xs: f32[t, 3], h0: f32[3], w: f32[3]) {
  h, ys = loop() for (state = h0, x in xs) {
    scaled = mul(state, w)
    sum = add(scaled, x)
    next = tanh(sum)
    y = sigmoid(next)
    return next, y
  }
  return h, ys
}";

const HALVING: &str = "fn main(x: f32[]) {
  go0 = compare(1.0, x, op=lt)
  _, y, path = loop() for (while go = go0, a = x) {
    half = mul(a, 0.5)
    more = compare(1.0, half, op=lt)
    square = mul(a, a)
    return more, half, square
  }
  return y, path
}";

const DOUBLING: &str = "fn main(x: f32[2], count: i64[]) {
  y = loop(steps=count[0]) for (list: f32[m] = x) {
    more = add(list, 1.0)
    both = concat(list, more, axis=0)
    return both
  }
  return y
}";

const PREFIX: &str = "fn main(x: f32[n]) {
  positive = compare(0.0, x, op=lt)
  ones = cast(positive, to=i64)
  count = reduce(ones, op=sum, axes=[0])
  _ = size(count, as=k)
  head = slice(x, starts=[0], shape=[k])
  y = silu(head)
  return y
}";

pub const NESTED: &str = "fn main(xs: f32[t, u], w: f32[]) {
  zero: f32[] = const(0.0)
  total, partial = loop(reverse=true) for (sum = zero, row in xs) {
    inner = loop() for (a = sum, x in row) {
      negative = compare(x, 0.0, op=lt)
      b = if(negative) {
        c = mul(a, w)
        d = add(c, x)
        return d
      } else {
        e = sqrt(x)
        f = add(a, e)
        g = sin(f)
        return g
      }
      return b
    }
    return inner, inner
  }
  return total, partial
}";

const ALL: [(&str, &str); 6] = [
    ("branch", BRANCH),
    ("recurrence", RECURRENCE),
    ("halving", HALVING),
    ("doubling", DOUBLING),
    ("prefix", PREFIX),
    ("nested", NESTED),
];

fn grad(program: &Program) -> Program {
    program.grad(&GradOptions::default()).unwrap()
}

/// The outputs, on which the executor, the reference kernels and the saved text agree.
#[track_caller]
fn run(program: &Program, inputs: &Tensors) -> Tensors {
    let options = RunOptions { seed: Some(1), ..RunOptions::default() };
    let outputs = program.run_with(inputs, options).unwrap();
    let fused = program.run_with(inputs, RunOptions { fused: true, ..options }).unwrap();
    let saved = reloaded(&program.lower().unwrap(), "flow.uf").run_with(inputs, options).unwrap();
    for (name, output) in &outputs {
        for other in [&fused[name], &saved[name]] {
            assert_eq!(output.shape(), other.shape(), "{name}");
            assert_close(output, &other.to_vec(), 1e-5);
        }
    }
    outputs
}

fn error_of(text: &str) -> String {
    Program::parse(text).unwrap_err().to_string().lines().next().unwrap().to_owned()
}

#[test]
fn the_text_form_reads_back_what_it_prints() {
    for (name, text) in ALL {
        let lowered = parse(text).lower().unwrap();
        snapshot("flow", name, &lowered.to_string());
        let again = parse(&lowered.to_string());
        assert_eq!(parse(&again.to_string()).to_string(), again.to_string());
        assert_eq!(again.op_counts(), lowered.op_counts());
    }
}

#[test]
fn the_gradient_of_a_loop_is_a_loop_the_other_way() {
    snapshot("flow", "recurrence_gradient", &grad(&parse(RECURRENCE)).lower().unwrap().to_string());
}

#[test]
fn gradients_of_first_and_second_order_match_differences() {
    for (name, text) in ALL.into_iter().filter(|(name, _)| *name != "doubling") {
        let options = CheckOptions { grad: Some(GradOptions::default()), ..CheckOptions::default() };
        let program = parse(text);
        program.check(&options).unwrap_or_else(|error| panic!("{name}: {error}"));
        if !matches!(name, "halving" | "prefix") {
            grad(&program).check(&options).unwrap_or_else(|error| panic!("the gradient of {name}: {error}"));
        }
    }
}

#[test]
fn a_branch_that_is_not_taken_puts_no_nan_into_a_gradient() {
    let inputs = tensors([("x", floats(&[0.0, -30.0])), ("w", floats(&[1.0, 2.0])), ("grad_y", floats(&[1.0, 0.0]))]);
    let outputs = run(&grad(&parse(BRANCH)), &inputs);
    assert_close(&outputs["grad_x"], &[0.5, 0.0], 1e-6);
    assert_close(&outputs["grad_w"], &[0.0, 0.0], 0.0);
}

#[test]
fn a_branch_that_is_not_taken_cannot_fail_a_run() {
    let program = parse(
        "fn main(x: f32[n], c: bool[]) {
          y = if(c) { pairs = reshape(x, shape=[2, n / 2]) a = reduce(pairs, op=sum, axes=[0]) return a } else { return x }
          return y
        }",
    );
    let given = |c: bool| tensors([("x", floats(&[1.0, 2.0, 3.0])), ("c", Tensor::scalar(c))]);
    let fixed = program.specialize(&Sizes::default().dim("n", 3)).unwrap();
    for program in [&program, &fixed] {
        assert_close(&run(program, &given(false))["y"], &[1.0, 2.0, 3.0], 0.0);
    }
    insta::assert_snapshot!(program.run(&given(true)).unwrap_err(), @r#"node "pairs" (reshape): the sizes must satisfy n == 2 * (n / 2), but this run gives n = 3"#);
    insta::assert_snapshot!(fixed.run(&given(true)).unwrap_err(), @r#"node "y" (if): the sizes do not fit in the branch that this run takes"#);
}

#[test]
fn a_loop_with_a_condition_stacks_the_steps_that_it_took() {
    let program = parse(HALVING);
    let from = |x: f32| run(&program, &tensors([("x", Tensor::scalar(x))]));
    assert_close(&from(6.0)["path"], &[36.0, 9.0, 2.25], 0.0);
    assert_close(&from(6.0)["y"], &[0.75], 0.0);
    assert_eq!(from(2f32.powi(40))["path"].shape(), [40]);
    assert_eq!(from(0.5)["path"].shape(), [0]);
    assert_close(&from(0.5)["y"], &[0.5], 0.0);

    let inputs =
        [("x", Tensor::scalar(6f32)), ("grad_y", Tensor::scalar(8f32)), ("grad_path", floats(&[0.0, 1.0, 0.0]))];
    assert_close(&run(&grad(&program), &tensors(inputs))["grad_x"], &[1.0 + 3.0], 0.0);
}

#[test]
fn a_carried_size_may_change_but_then_has_no_gradient() {
    let program = parse(DOUBLING);
    let after = |count: i64| run(&program, &tensors([("x", floats(&[0.0, 5.0])), ("count", Tensor::scalar(count))]));
    assert_close(&after(0)["y"], &[0.0, 5.0], 0.0);
    assert_close(&after(2)["y"], &[0.0, 5.0, 1.0, 6.0, 1.0, 6.0, 2.0, 7.0], 0.0);
    insta::assert_snapshot!(program.grad(&GradOptions::default()).unwrap_err(), @r#"node "y" (loop): a loop whose carried sizes change has no gradient: f32[4] must have the shape [2]"#);
}

#[test]
fn the_builder_finds_which_carried_sizes_change() {
    let program = Program::build(|graph| {
        let x = graph.input("x", Type::new(DType::F32, [2, 1]));
        let repeat = Repeat { steps: Some(Dim::from(3)), carried: &[x, x, x], ..Repeat::default() };
        let results = graph.repeat(repeat, |step| {
            let [a, b, c] = [0, 1, 2].map(|position| step.carried[position]);
            Ok(values![concat(&[a, x], 1), concat(&[a + b, x], 1), c * 2.0])
        })?;
        Ok(vec![("a", results[0]), ("b", results[1]), ("c", results[2])])
    });
    let program = program.unwrap();
    let shapes: Vec<_> =
        program.graph().outputs().values().map(|&output| program.graph()[output].ty.to_string()).collect();
    assert_eq!(shapes, ["f32[2, size]", "f32[2, size]", "f32[2, 1]"]);
    let outputs = run(&program, &tensors([("x", Tensor::new(&[2, 1], vec![1f32, 0.0]))]));
    assert_close(&outputs["b"], &[4.0, 3.0, 2.0, 1.0, 0.0, 0.0, 0.0, 0.0], 0.0);
}

#[test]
fn a_size_may_be_computed_from_data() {
    let program = parse(PREFIX);
    assert_eq!(run(&program, &tensors([("x", floats(&[1.0, -1.0, 2.0]))]))["y"].shape(), [2]);
    assert_eq!(run(&program, &tensors([("x", floats(&[-1.0]))]))["y"].shape(), [0]);
    let inputs = tensors([("x", floats(&[0.0, 9.0])), ("grad_y", floats(&[2.0]))]);
    assert_close(&run(&grad(&program), &inputs)["grad_x"], &[1.0, 0.0], 0.0);

    let program = parse("fn main(a: i64[]) { b = neg(a) _ = size(b, as=k) y = iota(len=k) return y }");
    insta::assert_snapshot!(program.run(&tensors([("a", Tensor::scalar(2i64))])).unwrap_err(), @r#"node "_" (size): a size must be 0 to 2^40, but this run gives k = -2"#);
}

#[test]
fn each_step_draws_its_own_numbers_and_the_gradient_sees_the_same() {
    let program = parse(
        "fn main(xs: f32[4, 1]) { ys = loop() for (x in xs) { r = uniform(shape=[1]) y = mul(x, r) return y } return ys }",
    );
    let ones = Tensor::new(&[4, 1], vec![1f32; 4]);
    let outputs = run(&grad(&program), &tensors([("xs", ones.clone()), ("grad_ys", ones)]));
    let drawn = outputs["ys"].as_slice::<f32>();
    assert!((0..4).all(|i| !drawn[..i].contains(&drawn[i])), "{drawn:?}");
    assert_eq!(outputs["grad_xs"], outputs["ys"]);
}

#[test]
fn what_does_not_change_leaves_a_loop_that_surely_runs() {
    let exp_is_outside = |steps: &str| {
        let text = format!(
            "fn main(xs: f32[{steps}], w: f32[]) {{ ys = loop() for (x in xs) {{ e = exp(w) y = mul(x, e) return y }} return ys }}"
        );
        parse(&text).nodes().iter().any(|node| node.op_name() == "exp")
    };
    assert!(exp_is_outside("5") && !exp_is_outside("t"));
}

#[test]
fn a_loop_that_never_ends_can_be_interrupted() {
    let program = parse(HALVING);
    for fused in [false, true] {
        let asked = AtomicUsize::new(0);
        let should_stop = || asked.fetch_add(1, Ordering::Relaxed) > 200;
        let stopped = program.call_interruptible(
            &[Tensor::scalar(f32::INFINITY)],
            RunOptions { fused, ..RunOptions::default() },
            &should_stop,
        );
        assert!(stopped.unwrap_err().to_string().ends_with("the run was interrupted"));
    }
}

#[test]
fn checking_a_loop_that_never_ends_can_be_interrupted_or_gives_up() {
    let options =
        CheckOptions { inputs: Some(tensors([("x", Tensor::scalar(f32::INFINITY))])), ..CheckOptions::default() };
    assert!(parse(HALVING).check_interruptible(&options, &|| true).unwrap_err().to_string().ends_with("interrupted"));
    let endless = parse(
        "fn main(x: f32[]) { t: bool[] = const(true) _, y = loop() for (while go = t, a = x) { b = neg(a) return go, b } return y }",
    );
    assert!(endless.check(&CheckOptions::default()).unwrap_err().to_string().contains("has not ended after"));
}

#[test]
fn an_output_never_shares_memory_with_an_input() {
    let program = parse(
        "fn main(x: f32[2], c: bool[], n: i64[]) {
          y = if(c) { return x } else { z = neg(x) return z }
          last = loop(steps=n[0]) for (a = x) { b = exp(a) return b }
          return x2 = x, y, last
        }",
    );
    let inputs = tensors([("x", floats(&[1.0, 2.0])), ("c", Tensor::scalar(true)), ("n", Tensor::scalar(0i64))]);
    for output in program.run(&inputs).unwrap().values() {
        assert!(*output == inputs["x"] && output.bytes().as_ptr() != inputs["x"].bytes().as_ptr());
    }
}

#[test]
fn faults_in_regions_are_named() {
    let nest = |depth: usize| {
        let (open, close) = ("y = if(c) { ".repeat(depth), " return x } else { return x }".repeat(depth));
        format!("fn main(x: f32[], c: bool[]) {{ {open}{close} return x }}")
    };
    assert!(Program::parse(&nest(30)).is_ok());
    let errors = [
        nest(31),
        "fn main(x: f32[2], c: bool[]) { y = if(c) { a = neg(x) return a } else { return c } return y }".into(),
        "fn main(x: f32[2], c: bool[]) { y = if(c) { a = neg(x) return a } else { return a } return y }".into(),
        "fn main(x: f32[2]) { y = if(x) { return x } else { return x } return y }".into(),
        "fn main(x: f32[2]) { y = loop() for (a = x) { return a } return y }".into(),
        "fn main(x: f32[2]) { y = loop(steps=2) for (a = x) { b = concat(a, a, axis=0) return b } return y }".into(),
        "fn main(x: f32[2]) { y = loop(steps=3) for (a in x) { return a } return y }".into(),
        "fn main(x: f32[]) { y = size(x, as=k) return y }".into(),
    ];
    snapshot("flow", "errors", &errors.map(|text| error_of(&text)).join("\n"));
}

#[test]
fn a_value_cannot_leak_out_of_a_region() {
    let leaked = Program::build(|graph| {
        let x = graph.input("x", Type::new(DType::F32, [1]));
        let mut inner = x;
        graph.branch(x.gt(0.0), |_| {
            inner = x.exp();
            Ok(values![inner])
        })?;
        Ok(vec![("y", inner + 1.0)])
    });
    insta::assert_snapshot!(leaked.unwrap_err(), @r#"
    a value of a branch or a loop's body is used outside it
    help: return it from there
    "#);
}
