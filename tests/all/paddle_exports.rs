//! Writing Paddle's programs, as seen by reading them back. `python/tests/test_paddle_exports.py` runs them on Paddle.

use unfuse::{GradOptions, Program, Tensor, Tensors};

use crate::common::{assert_close, floats, parse, reloaded, snapshot, tensors};

fn assert_reads_back(program: &Program, inputs: &Tensors) {
    let expected = program.run(inputs).unwrap();
    let found = reloaded(program, "model.json").run(inputs).unwrap();
    assert!(found.keys().eq(expected.keys()));
    for (name, expected) in expected {
        assert_eq!(found[&name].shape(), expected.shape(), "{name}");
        assert_close(&found[&name], &expected.to_vec(), 1e-5);
    }
}

const RECURRENCE: &str = "fn main(xs: f32[t, 2]) {
  w: f32[2] = weight(values=[0.5, -2.0])
  last, all = loop(reverse=true) for (i, h = w, x in xs) {
    sum = reduce(x, op=sum, axes=[0])
    is_small = compare(sum, 2.0, op=lt)
    next = if(is_small) { a = mul(h, x) return a } else { b = add(h, w) c = sin(b) return c }
    return next, next
  }
  return last, all
}";

#[test]
fn a_loop_with_a_branch_and_its_gradient_read_back_at_any_length() {
    let program = parse(RECURRENCE).grad(&GradOptions::default()).unwrap().lower().unwrap();
    for steps in [0, 1, 3] {
        let xs = Tensor::new(&[steps, 2], (1..=2 * steps).map(|i| 0.4 * i as f32).collect());
        assert_reads_back(
            &program,
            &tensors([("xs", xs.clone()), ("grad_last", floats(&[1.0, 2.0])), ("grad_all", xs)]),
        );
    }
}

#[test]
fn a_loop_that_is_read_back_has_its_gradient_and_its_weights() {
    let program = parse(RECURRENCE);
    let xs = Tensor::new(&[3, 2], vec![0.5f32, 1.0, 1.5, 2.0, 0.3, 0.2]);
    let inputs = tensors([("xs", xs.clone()), ("grad_last", floats(&[1.0, 2.0])), ("grad_all", xs)]);
    let gradients = |program: &Program| program.grad(&GradOptions::default()).unwrap().run(&inputs).unwrap();
    let found = gradients(&reloaded(&program, "model.json"));
    gradients(&program).iter().for_each(|(name, expected)| assert_close(&found[name], &expected.to_vec(), 1e-5));
}

#[test]
fn sizes_that_pass_through_floats_read_back() {
    let program = parse(
        "fn main(x: f32[2]) {
          counts = cast(x, to=i64)
          first = slice(counts, starts=[0], shape=[1])
          count = reshape(first, shape=[])
          _ = size(count, as=k)
          square = broadcast(x, shape=[k, k, 2], axes=[2])
          y = reshape(square, shape=[2 * k * k])
          return y
        }",
    );
    assert_reads_back(&program, &tensors([("x", floats(&[2.5, 1.0]))]));
}

#[test]
fn guards_and_sizes_of_one_name_read_back() {
    let program = parse("fn main(a: f32[n], b: f32[n]) { c = add(a, b) y, i = top_k(c, k=2) return y }");
    let program = reloaded(&program, "model.json");
    let run = |a: &[f32], b: &[f32]| program.run(&tensors([("a", floats(a)), ("b", floats(b))]));
    assert_eq!(run(&[1.0, 5.0, 2.0], &[1.0; 3]).unwrap()["y"], floats(&[6.0, 3.0]));
    assert!(run(&[1.0], &[1.0]).is_err());
    assert!(run(&[1.0, 5.0, 2.0], &[1.0]).is_err());
}

#[test]
fn constants_and_draws_keep_their_bits() {
    let program = parse(
        "fn main(x: f32[1]) {
          large: i64[] = const(9007199254740993)
          flags: bool[2] = const(values=[true, false])
          low = mul(x, -inf)
          draw = random(dtype=f64, shape=[3], stream=1, seed=7)
          return large, flags, low, draw, x
        }",
    );
    let inputs = tensors([("x", floats(&[2.0]))]);
    assert_eq!(reloaded(&program, "model.json").run(&inputs).unwrap(), program.run(&inputs).unwrap());
}

#[test]
fn names_stay_text() {
    let names = |program: &Program| {
        program.inputs().iter().chain(&program.outputs()).map(|(name, _)| name.to_string()).collect::<Vec<_>>()
    };
    let program = Program::build(|graph| {
        let x = graph.input("say \"hi\"\n", unfuse::Type::new(unfuse::DType::F32, [1]));
        graph.begin("back\\slash\"", "op");
        Ok(vec![("重み", x * graph.weight("w\"\u{1}", floats(&[2.0])))])
    });
    let program = program.unwrap();
    assert_eq!(names(&reloaded(&program, "model.json")), names(&program));
}

#[test]
fn a_lost_gradient_stays_lost() {
    let program = parse("fn main(x: f32[2]) { a = stop_gradient(x) y = mul(a, x) return y }");
    let error = reloaded(&program, "model.json").grad(&GradOptions::default()).unwrap_err();
    assert!(error.to_string().contains("stop_gradient"), "{error}");
}

#[test]
fn both_files_are_written_or_neither() {
    let folder = tempfile::tempdir().unwrap();
    let [model, weights] = ["model.json", "model.pdiparams"].map(|name| folder.path().join(name));
    let weightless = parse("fn main(x: f32[2]) { y = neg(x) return y }");
    std::fs::create_dir(&weights).unwrap();
    assert!(weightless.save(&model).unwrap_err().to_string().contains("model.pdiparams"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);

    // The weights of an earlier save do not stay beside a program that has none.
    std::fs::remove_dir(&weights).unwrap();
    parse(RECURRENCE).save(&model).unwrap();
    let earlier = std::fs::read(&weights).unwrap();
    weightless.save(&model).unwrap();
    assert_ne!(std::fs::read(&weights).unwrap(), earlier);
    Program::load(&model).unwrap();
}

#[test]
fn what_paddle_lacks_is_refused() {
    let programs = [
        "fn main(x: u16[2]) { y = cast(x, to=f32) return y }",
        "fn main(x: i64[2]) { u = cast(x, to=u64) q = div(u, 3) y = cast(q, to=i64) return y }",
        "fn main(x: f32[2]) { y = bitcast(x, to=i32) return y }",
        "fn main(x: f32[2, 2]) { y = loop() for (i, row in x) { found = non_zero(row) return found } return y }",
    ];
    let folder = tempfile::tempdir().unwrap();
    let refusal = |text: &str| {
        let error = parse(text).save(folder.path().join("model.json")).unwrap_err().to_string();
        format!("{}\n\n", &error[error.find("model.json").unwrap()..])
    };
    snapshot("errors", "paddle_exports", &programs.map(refusal).concat());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
