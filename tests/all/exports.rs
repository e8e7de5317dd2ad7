//! The ONNX and StableHLO writers, without their runtimes: `python/tests` runs the files on those.

use unfuse::{GradOptions, Program, RunOptions, Sizes, Tensor};

use crate::common::{floats, parse, snapshot, tensors};

fn onnx_bytes(program: &Program) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    program.save(folder.path().join("model.onnx")).unwrap();
    std::fs::read(folder.path().join("model.onnx")).unwrap()
}

fn through_onnx(program: &Program) -> Program {
    Program::from_onnx(onnx_bytes(program), &Default::default()).unwrap()
}

fn norm_gradient() -> Program {
    let text = "fn main(x: f32[n, 3, h, w], s: f32[3], b: f32[3]) { y, m, r = instance_norm(x, s, b) return y }";
    parse(text).grad(&GradOptions::default()).unwrap().lower().unwrap()
}

#[test]
fn onnx_keeps_the_signature_and_broadcasts_implicitly() {
    let (program, bytes) = (norm_gradient(), onnx_bytes(&norm_gradient()));
    assert_eq!(bytes, onnx_bytes(&program));
    assert!(!bytes.windows(6).any(|name| name == b"Expand"));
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
