//! The ONNX and StableHLO writers, without their runtimes: `python/tests` runs the files on those.

use unfuse::build::Dim;
use unfuse::{DType, GradOptions, Program, RunOptions, Sizes, Tensor, Tensors, Type};

use crate::common::{assert_close, floats, oddly_named, parse, snapshot, tensors};

fn onnx_bytes(program: &Program) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    program.save(folder.path().join("model.onnx")).unwrap();
    std::fs::read(folder.path().join("model.onnx")).unwrap()
}

fn through_onnx(program: &Program) -> Program {
    Program::from_onnx(onnx_bytes(program), &Default::default()).unwrap()
}

fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

fn integers(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec())
}

fn norm_gradient() -> Program {
    let text = "fn main(x: f32[n, 3, h, w], s: f32[3], b: f32[3]) { y, m, r = instance_norm(x, s, b) return y }";
    parse(text).grad(&GradOptions::default()).unwrap().lower().unwrap()
}

#[test]
fn onnx_keeps_the_signature_and_broadcasts_implicitly() {
    let program = norm_gradient();
    let bytes = onnx_bytes(&norm_gradient());
    assert_eq!(bytes, onnx_bytes(&program));
    assert!(!holds(&bytes, "Expand"));
    let back = through_onnx(&program);
    assert_eq!((back.inputs(), back.outputs()), (program.inputs(), program.outputs()));
}

#[test]
fn onnx_outputs_may_be_inputs_constants_or_each_other() {
    let program =
        parse("fn main(t0: f32[n], unused: i8[]) { a = neg(t0) t1 = neg(t0) k = iota(len=2) return t0, a, t1, k }");
    let inputs = tensors([("t0", floats(&[1.0, 2.0])), ("unused", Tensor::scalar(0i8))]);
    assert_eq!(through_onnx(&program).run(&inputs).unwrap(), program.run(&inputs).unwrap());
}

#[test]
fn onnx_holds_our_generator() {
    let program = parse("fn main() { y = uniform(shape=[5], seed=3) return y }").lower().unwrap();
    let run = |program: &Program| program.call(&[], RunOptions::default()).unwrap();
    assert_eq!(run(&through_onnx(&program)), run(&program));
}

#[test]
fn onnx_keeps_the_guards_and_still_differentiates() {
    let program = parse(
        "fn main(x: f32[n], z: f32[m]) {
            require n == 2 * m
            top, at = top_k(x, k=4)
            y = mul(top, top)
            return y
        }",
    );
    let once = through_onnx(&program.lower().unwrap());
    for back in [through_onnx(&once), once] {
        let inputs = |n: usize, m: usize| {
            let x = Tensor::from_scalars(DType::F32, &[n], 0..n as i32);
            tensors([("x", x), ("z", floats(&vec![0.0; m])), ("grad_y", floats(&[1.0; 4]))])
        };
        assert!(back.run(&inputs(2, 1)).is_err(), "k is beyond the axis");
        assert!(back.run(&inputs(6, 2)).is_err() && back.run(&inputs(6, 4)).is_err(), "n is not twice m");
        let gradient = back.grad(&GradOptions::default()).unwrap().run(&inputs(6, 3)).unwrap();
        assert_close(&gradient["grad_x"], &[0.0, 0.0, 4.0, 6.0, 8.0, 10.0], 0.0);
    }
}

#[test]
fn onnx_checks_of_sizes_leave_no_operations_when_read_back() {
    let program = parse("fn main(a: f32[n], b: f32[n], c: f32[m]) { require m <= n y = add(a, b) return y }");
    assert!(holds(&onnx_bytes(&program), "require the inputs' sizes of one name are equal; m <= n"));
    assert_eq!(through_onnx(&program).op_counts(), program.op_counts());
}

#[test]
fn onnx_gradients_of_broadcasts_read_back() {
    let program = Program::build(|graph| {
        let matrix =
            |name: &str| Type::new(DType::F32, ["rows", "columns"].map(|axis| Dim::named(format!("{name}_{axis}"))));
        let [a, b, c] = ["a", "b", "c"].map(|name| graph.input(name, matrix(name)));
        Ok(vec![("y", a * b * c)])
    });
    let gradient = program.unwrap().grad(&GradOptions::default()).unwrap().lower().unwrap();
    for rows in [0, 1, 2] {
        let counting = |shape: [usize; 2]| Tensor::from_scalars(DType::F32, &shape, 0..(shape[0] * shape[1]) as i32);
        let shapes = [("a", [rows, 1]), ("b", [1, 3]), ("c", [rows, 3]), ("grad_y", [rows, 3])];
        let inputs = tensors(shapes.map(|(name, shape)| (name, counting(shape))));
        assert_eq!(through_onnx(&gradient).run(&inputs).unwrap(), gradient.run(&inputs).unwrap());
    }
}

#[test]
fn onnx_seeds_a_draw_above_opset_21_without_a_random_op() {
    let export = |beside: &str| {
        let text = format!("fn main(x: f32[2]) {{ y = uniform(shape=[9]) z = {beside} return y, z }}");
        parse(&text).lower().unwrap()
    };
    let scan = onnx_bytes(&export("scan(x, op=prod, axis=0)"));
    assert!(holds(&scan, "RandomUniformLike") && !holds(&scan, "CumProd"));
    let bitcast = export("bitcast(x, to=u32)");
    assert!(!holds(&onnx_bytes(&bitcast), "RandomUniformLike"));
    let draw =
        |seed| through_onnx(&bitcast).call(&[floats(&[1.0, 2.0])], RunOptions { seed, ..Default::default() }).unwrap();
    assert_ne!(draw(Some(1))[0], draw(Some(2))[0]);
}

#[test]
fn onnx_with_fixed_sizes_checks_none() {
    let fixed = norm_gradient().specialize(&Sizes::default().dim("n", 2).dim("h", 3).dim("w", 4)).unwrap();
    assert!(holds(&onnx_bytes(&norm_gradient()), "Shape") && !holds(&onnx_bytes(&fixed), "Shape"));
}

#[test]
fn onnx_refuses_a_negative_index() {
    for statement in ["gather(x, i, axis=0)", "scatter(x, i, u, axis=0)", "scatter(x, i, u, axis=0, op=sum)"] {
        let program = parse(&format!("fn main(x: f32[n], i: i64[1], u: f32[1]) {{ y = {statement} return y }}"));
        let back = through_onnx(&program);
        let inputs =
            |index| tensors([("x", floats(&[1.0, 2.0, 3.0])), ("i", integers(&[index])), ("u", floats(&[7.0]))]);
        assert_eq!(back.run(&inputs(2)).unwrap(), program.run(&inputs(2)).unwrap());
        assert!([-1, -3, -5, 3, i64::MIN].iter().all(|&index| back.run(&inputs(index)).is_err()), "{statement}");
    }
}

#[test]
fn onnx_counts_an_index_from_the_end_only_once() {
    let program = parse(
        "fn main(x: f32[3], i: i64[1]) {
            negative = compare(i, 0, op=lt)
            from_end = add(i, 3)
            index = select(negative, from_end, i)
            y = gather(x, index, axis=0)
            return y
        }",
    );
    assert!(!holds(&onnx_bytes(&program), "Where"));
    let run =
        |index| through_onnx(&program).run(&tensors([("x", floats(&[1.0, 2.0, 3.0])), ("i", integers(&[index]))]));
    assert_eq!(run(-3).unwrap()["y"], floats(&[1.0]));
    assert!(run(-4).is_err());
}

#[test]
fn onnx_refuses_a_scan_beyond_its_steps() {
    let back = through_onnx(&parse("fn main(x: i32[n, m]) { y = scan(x, op=max, axis=0) return y }"));
    let fixed = |length: usize| back.specialize(&Sizes::default().dim("n", length).dim("m", 0));
    assert!(fixed(1 << 31).is_ok() && fixed((1 << 31) + 1).is_err());
}

#[test]
fn onnx_keeps_the_slopes_of_inverse_trigonometric_functions() {
    let x = [0.0, -0.0, 0.6, -0.8];
    type Slope = fn(f64) -> f64;
    let slopes: [(&str, Slope); 3] = [
        ("atan", |x| 1.0 / (1.0 + x * x)),
        ("asin", |x| 1.0 / (1.0 - x * x).sqrt()),
        ("acos", |x| -1.0 / (1.0 - x * x).sqrt()),
    ];
    for (name, slope) in slopes {
        let back = through_onnx(&parse(&format!("fn main(x: f64[n]) {{ y = {name}(x) return y }}")).lower().unwrap());
        let inputs = tensors([("x", Tensor::new(&[4], x.to_vec())), ("grad_y", Tensor::new(&[4], vec![1f64; 4]))]);
        let found = back.grad(&GradOptions::default()).unwrap().run(&inputs).unwrap();
        assert_close(&found["grad_x"], &x.map(slope), 1e-14);
    }
}

#[test]
fn onnx_expansions_read_back_with_the_gradients_of_their_primitives() {
    let x = floats(&[0.0, 0.0, -30.0, 1e-9, 2.0, 2.0, -0.5, 100.0]);
    let inputs = Tensors::from([("x".into(), x), ("grad_y".into(), floats(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]))]);
    let scans = ["sum", "prod", "max", "logsumexp"].map(|op| format!("scan(x, op={op}, axis=0)"));
    for call in scans.iter().map(String::as_str).chain(["expm1(x)", "log1p(x)", "atan2(x, 3.0)", "atan2(-2.0, x)"]) {
        let program = parse(&format!("fn main(x: f32[8]) {{ y = {call} return y }}"));
        let slope = |program: &Program| program.grad(&GradOptions::default()).unwrap().run(&inputs).unwrap();
        assert_close(&slope(&through_onnx(&program))["grad_x"], &slope(&program)["grad_x"].to_vec::<f64>(), 1e-5);
    }
}

#[test]
fn onnx_states_the_ir_version_of_its_opset() {
    // The version is the first field of the file.
    let version = |text: &str| onnx_bytes(&parse(text))[..2].to_vec();
    assert_eq!(version("fn main(x: f32[2]) { y = neg(x) return y }"), [8, 10]);
    assert_eq!(version("fn main(x: f32[2]) { y = bitcast(x, to=u32) return y }"), [8, 13]);
    assert_eq!(version("fn main(x: f64[2]) { y = celu(x) return y }"), [8, 14]);
}

#[test]
fn exports_name_nodes_after_their_source() {
    let program = parse("fn main(x: f32[2, 3]) { head = softmax(x) return head }");
    let lowered = program.grad(&GradOptions::default()).unwrap().lower().unwrap();
    let bytes = onnx_bytes(&lowered);
    assert!(holds(&bytes, "head/Exp_") && holds(&bytes, "head/grad/Mul_"));
    let module = lowered.to_stablehlo().unwrap();
    assert!(module.contains(r#"loc("head")"#) && module.contains(r#"loc("head/grad")"#));
}

#[test]
fn stablehlo_locations_stay_text() {
    let program = oddly_named();
    let sizes = program.inputs().iter().fold(Sizes::default(), |sizes, &(name, _)| sizes.shape(name, &[1]));
    let module = program.specialize(&sizes).unwrap().to_stablehlo().unwrap();
    assert!(module.contains(r#"loc("say \22hi\22")"#) && module.contains(r#"loc("two\0Alines")"#), "{module}");
}

#[test]
fn stablehlo_lists_bools() {
    let program = parse("fn main() { y: bool[2, 2] = const(values=[true, false, false, true]) return y }");
    assert!(program.to_stablehlo().unwrap().contains("dense<[[true, false], [false, true]]> : tensor<2x2xi1>"));
}

#[test]
fn stablehlo_cannot_keep_an_op_that_reads_an_offset() {
    let program = parse("fn main(x: f32[4], k: i64[1]) { y = crop(x, offsets=[k[0]], shape=[2]) return y }");
    let error = program.to_stablehlo().unwrap_err().to_string();
    assert!(error.contains("read from an input cannot be kept"), "{error}");
}

#[test]
fn stablehlo_asks_for_each_dynamic_size() {
    let error = norm_gradient().specialize(&Sizes::default().dim("h", 2)).unwrap().to_stablehlo().unwrap_err();
    insta::assert_snapshot!(error, @r#"
    StableHLO needs fixed sizes, but these are dynamic: "n", "w"
    help: fix the size of n and w when you load or specialize it
    "#);
}

#[test]
fn stablehlo_keeps_composites_and_names_stay_text() {
    let program = parse(r#"fn main("a\"}\n→": f32[2, 3]) { h = softmax("a\"}\n→") y = relu(h) return y }"#);
    snapshot("exports", "stablehlo", &program.decompose(&["softmax"]).unwrap().to_stablehlo().unwrap());
}

#[test]
fn a_sum_over_a_size_with_a_long_formula_is_exported() {
    let parts: Vec<_> = (2..40).map(|divisor| format!("n / {divisor}")).collect();
    let length = format!("max(n, {})", parts.join(" + "));
    let program = parse(&format!(
        "fn main(x: f32[n]) {{ i = iota(len={length}) f = cast(i, to=f32) y = reduce(f, op=sum, axes=[0]) return y }}"
    ));
    assert!(holds(&onnx_bytes(&program.lower().unwrap()), "ReduceSum"));
}
