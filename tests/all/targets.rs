//! Lowering to a target: its file, its routes, its dtypes and ranks, and what cannot fit.

use unfuse::{DType, GradOptions, Program, RunOptions, Target, Tensor, Tensors};

use crate::common::{assert_close, floats, parse, reloaded, tensors};

const FEW_OPS: &str = r#"ops = ["add", "mul", "div", "floor", "compare:lt", "select", "cast", "reshape", "broadcast", "slice", "concat"]"#;

fn target(text: &str) -> Target {
    Target::parse(text).unwrap()
}

fn inputs_of(program: &Program) -> Tensors {
    let mut random = fastrand::Rng::with_seed(3);
    let draw = |(name, ty): (&str, unfuse::Type)| {
        let shape = ty.shape.known().unwrap();
        let element = |_| if ty.dtype.is_float() { 4.0 * random.f64() - 2.0 } else { random.i32(0..2).into() };
        (
            name.to_owned(),
            Tensor::from_scalars(ty.dtype, &shape, (0..shape.iter().product()).map(element).collect::<Vec<f64>>()),
        )
    };
    program.inputs().into_iter().map(draw).collect()
}

#[track_caller]
fn assert_alike(found: &Program, expected: &Program) {
    let inputs = inputs_of(expected);
    let found = found.run(&inputs).unwrap();
    for (name, expected) in expected.run(&inputs).unwrap() {
        assert_eq!((found[&name].dtype(), found[&name].shape()), (expected.dtype(), expected.shape()));
        for (a, b) in found[&name].to_vec::<f64>().into_iter().zip(expected.to_vec::<f64>()) {
            assert!((a - b).abs() <= 1e-4 * b.abs().max(1.0), "{name}: {a} is not {b}");
        }
    }
}

fn network() -> Program {
    let text = "fn main(x: f32[2, 2, 6, 6], w: f32[4, 2, 3, 3], table: f32[5, 4], ids: i64[2]) {
      c = conv(x, w, size=[6, 6], pads=[1, 1])
      g = gelu(c)
      p = max_pool(g, kernel=[2, 2], strides=[2, 2])
      s = reshape(p, shape=[2, 2, 2, 3, 3])
      t = transpose(s, axes=[0, 4, 2, 3, 1])
      m = mean(t, axes=[1, 3])
      f = reshape(m, shape=[2, 4])
      e = gather(table, ids, axis=0)
      h = mul(f, e)
      y = softmax(h)
      best = argmax(y, axis=1)
      return y, best
    }";
    parse(text).grad(&GradOptions::default()).unwrap()
}

fn refusal(program: &str, text: &str) -> String {
    parse(program).lower_to(&target(text)).unwrap_err().to_string()
}

#[test]
fn eleven_kernels_run_a_network_and_its_gradient() {
    let lowered = network().lower_to(&target(FEW_OPS)).unwrap();
    let listed = |name: &str| FEW_OPS.contains(&format!("\"{name}"));
    assert!(lowered.op_counts().keys().all(|name| listed(name)), "{:?}", lowered.op_counts());
    assert_alike(&lowered, &network());
}

#[test]
fn an_export_has_the_ops_dtypes_and_ranks_of_its_target() {
    let edge = Target::load("examples/edge.toml").unwrap();
    let lowered = network().lower_to(&edge).unwrap();
    assert!(lowered.op_counts().contains_key("softmax") && !lowered.op_counts().contains_key("erf"));
    assert!(lowered.nodes().iter().all(|node| node.ty.shape.rank() <= 4 || node.tensor().is_some()));
    assert!(
        lowered
            .nodes()
            .iter()
            .all(|node| node.ty.dtype != DType::I64 || ["input", "const", "cast"].contains(&node.op_name()))
    );
    let back = reloaded(&lowered, "edge.onnx");
    let text = std::fs::read_to_string("examples/edge.toml").unwrap();
    assert!(back.graph().sources().iter().all(|node| text.contains(&format!("{:?}", node.op))));
    assert_alike(&back, &network());
}

#[test]
fn every_opset_and_rank_gives_the_same_numbers() {
    for limit in ["opset = 11", "opset = 12", "opset = 14", "opset = 17", "opset = 18", "max_rank = 3"] {
        assert_alike(&reloaded(&network().lower_to(&target(limit)).unwrap(), "limited.onnx"), &network());
    }
}

#[test]
fn a_composite_stays_only_where_the_opset_can_write_that_call() {
    let stays = |statement: &str, opset: i64| {
        let program = parse(&format!("fn main(x: f32[2, 3, 4]) {{ y = {statement} return y }}"));
        let ops = r#""Softmax", "Gelu", "erf", "exp", "reduce", "add", "mul", "div", "max", "compare", "select", "broadcast", "transpose""#;
        program.lower_to(&target(&format!("opset = {opset}\nops = [{ops}]"))).unwrap().op_counts().len() == 1
    };
    assert!(stays("softmax(x)", 11) && !stays("softmax(x, axis=1)", 12) && stays("softmax(x, axis=1)", 13));
    assert!(!stays("gelu(x)", 19) && stays("gelu(x)", 20));
}

#[test]
fn the_cheapest_route_is_taken() {
    let negated = parse("fn main(x: f32[8]) { y = abs(x) return y }");
    let lowered = negated.lower_to(&target(r#"ops = ["neg", "max", "add", "mul", "compare", "select"]"#)).unwrap();
    assert!(lowered.op_counts().contains_key("max") && !lowered.op_counts().contains_key("select"));
}

#[test]
fn no_later_pass_undoes_a_fit() {
    let lowered = parse("fn main(x: f32[8], z: f32[8]) { r = rsqrt(x) y = sub(z, r) return y }");
    let lowered = lowered.lower_to(&target(r#"ops = ["sqrt", "div", "add", "mul"]"#)).unwrap();
    for later in [lowered.simplify().unwrap(), lowered.grad(&GradOptions::default()).unwrap()] {
        assert!(later.op_counts().keys().all(|name| ["sqrt", "div", "add", "mul"].contains(name)), "{later}");
    }
}

#[test]
fn a_saved_program_keeps_to_its_target() {
    let few = target("ops = ['Sqrt', 'Div', 'Softmax']\ndtypes = ['f32']\nmax_rank = 2\nstatic = true\nopset = 13");
    let lowered = parse("fn main(x: f32[8]) { r = rsqrt(x) y = softmax(r) return y }").lower_to(&few).unwrap();
    let workspace = crate::command::Workspace::new();
    let exported = |program: &Program| {
        program.save(workspace.path("model.onnx")).unwrap();
        std::fs::read(workspace.path("model.onnx")).unwrap()
    };
    for copy in [reloaded(&lowered, "few.uf"), Program::from_bytes(lowered.to_bytes().unwrap()).unwrap()] {
        assert_eq!(copy.to_string(), lowered.to_string());
        assert_eq!(copy.to_bytes().unwrap(), lowered.to_bytes().unwrap());
        assert!(exported(&copy) == exported(&lowered));
    }

    lowered.save(workspace.path("few.uf")).unwrap();
    workspace.write("all.toml", "");
    assert_eq!(workspace.stdout("few.uf"), lowered.to_string());
    assert!(workspace.stdout("few.uf --target all.toml").contains("exp("));
}

#[test]
fn a_text_is_fitted_to_the_target_that_it_states() {
    let stating =
        |keys: &str| Program::parse(&format!("target {{ {keys} }} fn main(x: f32[2]) {{ y = neg(x) return y }}"));
    assert!(stating(r#"ops = ["mul"]"#).unwrap().op_counts().keys().eq(&["mul"]));
    assert!(stating(r#"rules = "rules.uf""#).unwrap_err().to_string().contains("its target: it cannot have rules"));
    assert!(stating("opset = 3").unwrap_err().to_string().contains("its target: its opset is 3"));
}

#[test]
fn recurrent_layers_are_unrolled_without_a_loop() {
    let no_loops = Target::load("examples/no_loops.toml").unwrap();
    let layer = |steps| {
        format!(
            "fn main(x: f32[{steps}, 2, 3], w: f32[1, 4, 3], r: f32[1, 4, 4]) {{ y, h = rnn(x, w, r) return y, h }}"
        )
    };
    let program = parse(&layer("5")).grad(&GradOptions::default()).unwrap();
    assert!(program.lower().unwrap().op_counts().contains_key("loop"));
    let unrolled = program.lower_to(&no_loops).unwrap();
    assert!(!unrolled.op_counts().contains_key("loop"));
    assert_alike(&reloaded(&unrolled, "unrolled.onnx"), &program);
    let error = parse(&layer("t")).lower_to(&no_loops).unwrap_err().to_string();
    assert!(error.contains("a loop of t steps") && error.contains("fix the size of t"), "{error}");
}

#[test]
fn unrolled_steps_draw_numbers_of_their_own() {
    let drawn = |seed: &str| {
        parse(&format!(
            "fn main() {{ y = loop(steps=2) for (i) {{ d = random(dtype=f32, shape=[3], stream=1{seed}) return d }} return y }}"
        ))
    };
    let no_loops = Target::load("examples/no_loops.toml").unwrap();
    let run =
        |program: &Program| program.call(&[], RunOptions { seed: Some(1), ..RunOptions::default() }).unwrap().remove(0);
    assert_eq!(run(&drawn(", seed=7").lower_to(&no_loops).unwrap()), run(&drawn(", seed=7")));
    let fresh = run(&drawn("").lower_to(&no_loops).unwrap()).to_vec::<f32>();
    assert_ne!(fresh[..3], fresh[3..]);
}

#[test]
fn a_branch_becomes_a_select_only_if_it_cannot_fail() {
    let choice = |then| {
        format!(
            "fn main(c: bool[], x: f32[3], i: i64[3]) {{ y = if(c) {{ a = {then} return a }} else {{ return x }} return y }}"
        )
    };
    let ops = r#"ops = ["exp", "gather", "select", "broadcast"]"#;
    let lowered = parse(&choice("exp(x)")).lower_to(&target(ops)).unwrap();
    for (condition, expected) in [(true, [1.0; 3]), (false, [0.0; 3])] {
        let inputs = tensors([
            ("c", Tensor::scalar(condition)),
            ("x", floats(&[0.0; 3])),
            ("i", Tensor::new(&[3], vec![0i64; 3])),
        ]);
        assert_close(&lowered.run(&inputs).unwrap()["y"], &expected, 0.0);
    }
    assert!(refusal(&choice("gather(x, i, axis=0)"), ops).ends_with("help: add \"if\" to its ops"));
}

#[test]
fn i64_is_narrowed_only_where_that_is_safe() {
    let narrow = r#"dtypes = ["f32", "i32", "bool"]"#;
    let program = parse("fn main(i: i64[3]) { c = compare(i, 5, op=lt) f = cast(i, to=f32) return c, f }");
    let inputs = tensors([("i", Tensor::new(&[3], vec![1i64 << 32, -(1 << 40) + 9, 4]))]);
    assert_eq!(program.lower_to(&target(narrow)).unwrap().run(&inputs).unwrap(), program.run(&inputs).unwrap());

    let lookup =
        parse("fn main(x: f32[2], i: i64[1]) { y = gather(x, i, axis=0) return y }").lower_to(&target(narrow)).unwrap();
    assert!(lookup.run(&tensors([("x", floats(&[1.0, 2.0])), ("i", Tensor::new(&[1], vec![1i64 << 32]))])).is_err());
    assert!(
        refusal("fn main(i: i64[3]) { y = mul(i, i) return y }", narrow).ends_with("help: add \"i64\" to its dtypes")
    );
}

#[test]
fn check_takes_indices_that_a_target_narrows() {
    let program =
        parse("fn main(x: f32[2], i: i64[3]) { j = reshape(i, shape=[3, 1]) y = gather(x, j, axis=0) return y }");
    let options = unfuse::CheckOptions { target: target(r#"dtypes = ["f32", "i32", "bool"]"#), ..Default::default() };
    assert_eq!(program.check(&options).unwrap().trials.len(), 1);
}

#[test]
fn narrow_dtypes_wrap_and_round_in_wider_ones() {
    let program = parse(
        "fn main(x: f32[8], k: i8[2]) {
          h = cast(x, to=f16) y = cast(h, to=f32)
          b = cast(x, to=bf16) z = cast(b, to=f32)
          s = mul(k, k) n = cast(s, to=i32)
          return y, z, n
        }",
    );
    let x = floats(&[2049.0, 2051.0, 65519.0, 65520.0, 3e-8, -0.1, 3.39e38, f32::NEG_INFINITY]);
    let inputs = tensors([("x", x), ("k", Tensor::new(&[2], vec![100i8, -13]))]);
    let lowered = program.lower_to(&target(r#"dtypes = ["f32", "i32", "bool"]"#)).unwrap();
    assert!(lowered.nodes().iter().all(|node| !node.ty.dtype.is_half()));
    assert_eq!(lowered.run(&inputs).unwrap(), program.run(&inputs).unwrap());
}

#[test]
fn one_error_lists_all_that_has_no_route() {
    let program = "fn main(x: f32[4], d: f64[2]) { a = tanh(x) b = erf(a) c = sqrt(b) e = add(d, d) return c, e }";
    let text = "dtypes = [\"f32\", \"bool\"]\nops = [\"Add\", \"Mul\", \"Less\", \"Where\", \"Cast\", \"Exp\", \"Log\", \"Floor\"]";
    insta::assert_snapshot!(refusal(program, text), @r#"
    the target has no way to compute
      f64, in node "e" (add)
      tanh, in node "a" (tanh)
      erf, in node "b" (erf)
      sqrt, in node "c" (sqrt)
    help: add "Div" to its ops, and "f64" to its dtypes
    "#);
}

#[test]
fn keeping_an_op_adds_it() {
    let lowered = parse("fn main(x: f32[4]) { e = erf(x) y = softmax(e) return y }")
        .lower_to(&target("ops = []").keeping(&["Erf", "softmax"]));
    assert_eq!(lowered.unwrap().op_counts().into_keys().collect::<Vec<_>>(), ["erf", "softmax"]);
}

#[test]
fn a_target_needs_no_comparisons_for_a_relu_and_a_maximum() {
    let program = parse("fn main(x: f32[2, 3]) { r = relu(x) y = reduce(r, op=max, axes=[1]) return y }");
    assert_alike(
        &reloaded(&program.lower_to(&target(r#"ops = ["Max", "ReduceMax"]"#)).unwrap(), "plain.onnx"),
        &program,
    );
}

#[test]
fn a_static_target_asks_for_sizes() {
    assert!(refusal("fn main(x: f32[n]) { y = exp(x) return y }", "static = true").contains("fix the size of n"));
}

#[test]
fn a_slip_in_the_file_is_refused() {
    let slips = [
        ("opsett = 13", "did you mean \"opset\""),
        ("ops = [\"Sofmax\"]", "did you mean \"Softmax\""),
        ("ops = [\"reduce:mean\"]", "there is no op named"),
        ("ops = \"Add\"", "ops must be a list"),
        ("dtypes = [\"float\"]", "there is no dtype"),
        ("opset = 9", "we write 11 to"),
        ("max_rank = 0", "from 1 up"),
        ("ops = [\n", "line "),
    ];
    for (text, said) in slips {
        let error = Target::parse(text).unwrap_err().to_string();
        assert!(error.contains(said), "{text}: {error}");
    }
}

#[test]
fn freezing_folds_a_batch_norm_into_its_convolution() {
    let program = Program::build(|graph| {
        let weight = |name, shape: &[usize], first: f64| {
            graph.weight(
                name,
                Tensor::from_scalars(
                    DType::F32,
                    shape,
                    (0..shape.iter().product()).map(|at: usize| first + 0.1 * at as f64),
                ),
            )
        };
        let call = |name: &str, operands: &[_]| {
            let op = unfuse::build::composites().into_iter().find(|op| op.name() == name).unwrap();
            graph.call_shared(op, &operands.iter().copied().map(Some).collect::<Vec<_>>()).map(|results| results[0])
        };
        let x = graph.input("x", unfuse::Type::new(DType::F32, [2, 2, 4, 4]));
        let y = call("convolution", &[x, weight("w", &[3, 2, 2, 2], -1.0), weight("b", &[3], 0.3)])?;
        let statistics = [("scale", 0.7), ("bias", -0.2), ("mean", 0.4), ("variance", 1.5)]
            .map(|(name, first)| weight(name, &[3], first));
        Ok(vec![("y", call("batch_norm", &[&[y], &statistics[..]].concat())?)])
    })
    .unwrap();
    for frozen in [program.freeze().unwrap().lower().unwrap(), program.lower().unwrap().freeze().unwrap()] {
        assert_eq!(frozen.op_counts().into_iter().collect::<Vec<_>>(), [("add", 1), ("conv", 1)]);
        assert_eq!(frozen.graph().weights().count(), 0);
        assert_alike(&frozen, &program);
    }
}

#[test]
fn relu_and_max_pooling_are_exported_as_max() {
    let program = parse(
        "fn main(x: f32[1, 1, 7, 7]) { r = relu(x) y = max_pool(r, kernel=[5, 5], strides=[2, 2], pads=[2, 2, 2, 2]) return y }",
    );
    let back = reloaded(&program.lower().unwrap(), "pool.onnx");
    assert!(back.graph().sources().iter().all(|node| ["Max", "Pad", "Slice"].contains(&&node.op[..])), "{back}");
    assert_alike(&back, &program);

    let ties = [
        ("x", Tensor::new(&[1, 1, 7, 7], (0..49).map(|at| (at / 30) as f32).collect())),
        ("grad_y", Tensor::new(&[1, 1, 4, 4], vec![1f32; 16])),
    ];
    let [found, expected] = [back, program]
        .map(|program| program.grad(&GradOptions::default()).unwrap().run(&tensors(ties.clone())).unwrap());
    assert_eq!(found, expected);
}

#[cfg(feature = "cli")]
#[test]
fn the_command_lists_checks_and_tests_a_target() {
    let workspace = crate::command::Workspace::new();
    let list = workspace.stdout("ops --target examples/edge.toml");
    let (kernels, built) = list.split_once("Built from").unwrap();
    assert!(
        kernels.contains("reduce:sum ")
            && kernels.contains("softmax ")
            && !kernels.contains("erf")
            && built.contains("erf")
    );
    assert!(workspace.stdout("ops softmax --target examples/edge.toml --cases fused").starts_with("wrote "));
    assert!(workspace.stdout("ops erf --target examples/edge.toml --cases none").starts_with("wrote 0 "));
}

#[test]
fn a_stablehlo_export_keeps_to_the_target() {
    let few = target(r#"ops = ["mul", "add", "div", "select", "compare", "broadcast", "reshape", "cast"]"#);
    // XLA's quotient is undefined where the divisor is 0 or it overflows.
    let program = parse("fn main(i: i32[4], j: i32[4]) { q = div(i, j) return q }");
    assert!(program.to_stablehlo().unwrap().contains("stablehlo.or"));
    assert!(!program.lower_to(&few).unwrap().to_stablehlo().unwrap().contains("stablehlo.or"));
}
