//! What the command gives the author of a back end: cases, the right values, and the name of a wrong kernel.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use unfuse::graph::{BoundNode, Op, Prim, Unary};
use unfuse::{GradOptions, Program, Result, Tensor, Tensors, load_tensors, save_tensors};

use crate::command::{Outcome, Workspace};
use crate::common::{assert_close, floats, parse, tensors};

const MODEL: &str = "fn main(x: f32[n]) { grown = exp(x) y = softmax(grown) return y }";

fn cases(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn ops_of(cases: &[PathBuf]) -> BTreeSet<&str> {
    cases.iter().map(|case| case.file_name().unwrap().to_str().unwrap().split('-').next().unwrap()).collect()
}

fn tensors_of(case: &Path, name: &str) -> Tensors {
    load_tensors(case.join(format!("{name}.safetensors"))).unwrap()
}

/// Whether a back end is within the case's own tolerance.
fn passes(case: &Path, run: impl Fn(&Program, &Tensors) -> Result<Tensors>) -> bool {
    let outputs = run(&Program::load(case.join("model.uf")).unwrap(), &tensors_of(case, "inputs")).unwrap();
    let settings: serde_json::Value = serde_json::from_slice(&std::fs::read(case.join("case.json")).unwrap()).unwrap();
    let [rtol, atol] = ["rtol", "atol"].map(|key| settings[key].as_f64().unwrap());
    let close = |(found, right): (f64, f64)| match right.is_finite() {
        true => (found - right).abs() <= atol + rtol * right.abs(),
        false => found == right || found.is_nan() && right.is_nan(),
    };
    tensors_of(case, "outputs").iter().all(|(name, right)| {
        let found = &outputs[name];
        if !right.dtype().is_float() {
            return found == right;
        }
        let same_type = found.dtype() == right.dtype() && found.shape() == right.shape();
        same_type && found.to_vec().into_iter().zip(right.to_vec()).all(close)
    })
}

fn failures(cases: &[PathBuf]) -> Vec<&PathBuf> {
    cases.iter().filter(|case| !passes(case, Program::run)).collect()
}

/// A back end whose `exp` is 0.1% too large.
fn faulty(node: &BoundNode, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let right = node.evaluate(operands)?;
    if !matches!(node.op, Op::Prim(Prim::Unary(Unary::Exp))) {
        return Ok(right);
    }
    Ok(vec![Tensor::new(right[0].shape(), right[0].as_slice::<f32>().iter().map(|y| y * 1.001).collect())])
}

fn inputs() -> Tensors {
    tensors([("x", floats(&[0.0, 0.5, -1.0]))])
}

fn with_model() -> Workspace {
    let workspace = Workspace::new();
    workspace.write("model.uf", MODEL);
    save_tensors(&inputs(), workspace.path("in.safetensors")).unwrap();
    workspace
}

#[test]
fn the_cases_of_every_primitive_pass_on_the_executor() {
    let workspace = Workspace::new();
    workspace.stdout("ops --cases cases");
    let cases = cases(&workspace.path("cases"));
    assert_eq!(failures(&cases), [] as [&PathBuf; 0]);
    assert_eq!(ops_of(&cases).len(), 50);
}

#[test]
fn a_model_gives_a_case_for_each_of_its_ops() {
    let workspace = Workspace::new();
    workspace.stdout("ops --cases cases --from examples/classifier.uf --grad --dim batch=5 --keep log_softmax");
    let cases = cases(&workspace.path("cases"));
    assert_eq!(failures(&cases), [] as [&PathBuf; 0]);

    let gradient = Program::load("examples/classifier.uf").unwrap().grad(&GradOptions::default()).unwrap();
    let lowered = gradient.decompose(&["log_softmax"]).unwrap().simplify().unwrap();
    let ops = ops_of(&cases);
    assert!(ops.contains("log_softmax") && lowered.op_counts().keys().all(|op| ops.contains(op)), "{ops:?}");
}

#[test]
fn the_case_of_a_node_has_the_operands_of_the_run() {
    let workspace = with_model();
    // The model's two `exp`s have one type, so the first stands for both.
    assert_eq!(workspace.stdout("ops exp --cases cases --from model.uf -i in.safetensors"), "wrote 1 cases to cases\n");
    let case = &cases(&workspace.path("cases"))[0];
    assert_eq!(tensors_of(case, "inputs")["a"], inputs()["x"]);
    assert!(!passes(case, |program, inputs| program.interpret(inputs, faulty)));

    let Outcome { status, stderr, .. } = workspace.run("ops erf --cases none --from model.uf");
    assert!(status == 1 && stderr.contains("model.uf: its lowered graph has no \"erf\""), "{stderr}");
}

#[test]
fn all_values_have_the_names_of_the_text_form() {
    let workspace = with_model();
    workspace.stdout("run model.uf -i in.safetensors --all-values -o values.safetensors");
    let values = load_tensors(workspace.path("values.safetensors")).unwrap();

    let text = workspace.stdout("model.uf");
    let statements = text.lines().filter(|line| line.contains(" = "));
    let defined = statements.map(|line| line.trim().split(':').next().unwrap()).chain(["x"]);
    assert_eq!(values.keys().map(String::as_str).collect::<BTreeSet<_>>(), defined.collect());
    assert_close(&values["v0"], &[0.0, 0.5, -1.0].map(f64::exp), 1e-6);
    assert_close(&values["v1"], &[0.5f64.exp()], 1e-6);

    let report = workspace.stdout("check model.uf --against values.safetensors");
    assert_eq!(report, format!("ok: {} values of values.safetensors are right\n", values.len()));
}

#[test]
fn the_first_wrong_value_is_named_and_written_as_a_case() {
    let workspace = with_model();
    let all_values = parse(MODEL).lower().unwrap().with_all_values().unwrap();
    save_tensors(&all_values.interpret(&inputs(), faulty).unwrap(), workspace.path("mine.safetensors")).unwrap();

    let Outcome { status, stderr, .. } = workspace.run("check model.uf --against mine.safetensors --case wrong");
    assert_eq!(status, 1);
    insta::assert_snapshot!(stderr, @r#"
    error: model.uf: node "grown" (exp): "v0" is the first wrong value
      v0: f32[n] = exp(x)
      exp: 3 of 3 elements differ; element 0 is 1.001, and must be 1.0
    help: wrong holds that node alone, as a case
    "#);
    assert!(passes(&workspace.path("wrong"), Program::run));
    assert!(!passes(&workspace.path("wrong"), |program, inputs| program.interpret(inputs, faulty)));
}

#[test]
fn a_back_end_may_give_only_some_values() {
    let workspace = with_model();
    let check = |name: &str, value: Tensor| {
        save_tensors(&tensors([(name, value)]), workspace.path("mine.safetensors")).unwrap();
        let Outcome { stdout, stderr, .. } =
            workspace.run("check model.uf -i in.safetensors --against mine.safetensors");
        stdout + &stderr
    };
    let right = parse(MODEL).run(&inputs()).unwrap()["y"].clone();
    assert!(check("y", right.clone()).starts_with("ok: 1 values"));
    assert!(check("y", floats(&[0.3, 0.6, 0.1])).contains("\"y\" is the first wrong value"));
    assert!(check("y", floats(&[1.0])).contains("it is f32[1], and must be f32[3]"));
    assert!(check("z", right).contains("has no value named \"z\""));
}
