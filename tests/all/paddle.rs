//! Reading Paddle's programs: ones that Paddle saved, and small ones that are spelt out here.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use unfuse::{
    DType, GradOptions, Program, ReadOptions, Result, RunOptions, Sizes, Tensor, Tensors, Type, load_tensors,
};

use crate::common::{assert_close, floats, integers, snapshot, tensors};

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/paddle").join(name)
}

/// An op whose one f32 result has this shape. Values are numbered from 1, in the order of their ops.
pub fn op(name: &str, inputs: &[usize], attributes: Value, shape: &[i64]) -> Value {
    let attributes = attributes.as_object().unwrap().iter().map(|(name, value)| json!({"N": name, "AT": {"D": value}}));
    json!({
        "#": format!("1.{name}"),
        "A": attributes.collect::<Vec<_>>(),
        "I": inputs.iter().map(|id| json!({"%": id})).collect::<Vec<_>>(),
        "O": [{"TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, shape]}}],
    })
}

pub fn input(name: &str, shape: &[i64]) -> Value {
    op("data", &[], json!({"name": name}), shape)
}

/// The program that returns the last op's result as `y`.
pub fn load(ops: Vec<Value>) -> Result<Program> {
    load_with(ops, &unfuse::ReadOptions::default())
}

pub fn load_with(mut ops: Vec<Value>, options: &unfuse::ReadOptions) -> Result<Program> {
    ops.push(op("fetch", &[ops.len()], json!({"name": "y", "col": 0}), &[]));
    ops.iter_mut().zip(1..).for_each(|(op, id)| op["O"][0]["%"] = id.into());
    let folder = tempfile::tempdir().unwrap();
    let saved = json!({"base_code": {"magic": "pir"}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}});
    std::fs::write(folder.path().join("model.json"), saved.to_string()).unwrap();
    Program::load_with(folder.path().join("model.json"), options)
}

fn without_folder(error: unfuse::Error) -> String {
    let text = error.to_string();
    text[text.find("model.").unwrap()..].to_owned()
}

/// Compares a saved model with what Paddle computed for it, gradients included where the folder has them.
fn assert_like_paddle(folder: &Path) {
    let tensors = |name: &str| {
        let path = folder.join(name).with_extension("safetensors");
        if path.exists() { load_tensors(path).unwrap() } else { Tensors::new() }
    };
    let wrt: Vec<_> = tensors("grads").keys().map(|name| name["grad_".len()..].to_owned()).collect();
    let program = Program::load(folder.join("model.json")).unwrap();
    let program = if wrt.is_empty() { program } else { program.grad(&GradOptions { wrt, of: Vec::new() }).unwrap() };
    let found = program.run(&tensors("inputs").into_iter().chain(tensors("cotangents")).collect()).unwrap();
    assert_eq!(found.len(), tensors("outputs").len() + tensors("grads").len());
    for (name, expected) in tensors("outputs").into_iter().chain(tensors("grads")) {
        assert_eq!(Type::of(&found[&name]), Type::of(&expected), "{name} of {folder:?}");
        let expected = expected.to_array::<f64>();
        let scale = expected.abs().fold(1.0, |largest: f64, &value| largest.max(value));
        let errors = found[&name].to_array::<f64>() - expected;
        assert!(errors.iter().all(|error| error.abs() < 5e-5 * scale), "{name} of {folder:?}");
    }
}

#[test]
fn a_dynamic_model_has_the_outputs_and_gradients_of_paddle() {
    assert_like_paddle(&data("style"));
}

#[test]
fn branches_loops_arrays_and_masks_have_the_results_of_paddle() {
    for name in ["appending", "assigning", "lists", "masks", "nms", "no_grad", "placeholders", "returns", "unique"] {
        assert_like_paddle(&data("flow").join(name));
    }
}

#[test]
fn recurrent_layers_detectors_and_windows_have_the_results_of_paddle() {
    for name in ["recurrent", "sampling", "boxes", "windows", "indexed"] {
        assert_like_paddle(&data(name));
    }
}

#[test]
fn increment_adds_its_value_in_the_dtype_of_the_counter() {
    for (tag, x, y) in [
        ("0.t_f32", floats(&[-7.0]), floats(&[-4.5])),
        ("0.t_i64", integers(&[-7]), integers(&[-5])),
        ("0.t_i64", integers(&[1 << 60]), integers(&[(1 << 60) + 2])),
    ] {
        let mut counter = input("x", &[1]);
        counter["O"][0]["TT"]["D"][0]["#"] = tag.into();
        let program = load(vec![counter, op("increment_", &[1], json!({"value": 2.5}), &[1])]).unwrap();
        assert_eq!(program.run(&tensors([("x", x)])).unwrap()["y"], y);
    }
}

#[test]
fn a_loop_that_counts_through_an_axis_needs_no_size_from_the_run() {
    let program = Program::load(data("flow/appending/model.json")).unwrap();
    assert_eq!((program.op_counts()["loop"], program.op_counts().get("size")), (1, None));
}

#[test]
fn an_input_that_gives_an_axis_must_be_fixed() {
    let mut axis = input("axis", &[1]);
    axis["O"][0]["TT"]["D"][0]["#"] = "0.t_i64".into();
    let ops = vec![input("x", &[2, 2]), axis, op("sum", &[1, 2], json!({}), &[])];
    assert!(load(ops.clone()).unwrap_err().to_string().contains("help: fix the value of axis"));
    let options = ReadOptions { sizes: Sizes::default().value("axis", Tensor::scalar(1i64)), keep: Vec::new() };
    let x = floats(&[1.0, 2.0, 3.0, 4.0]).reshape(&[2, 2]);
    assert_eq!(load_with(ops, &options).unwrap().run(&tensors([("x", x)])).unwrap()["y"], floats(&[3.0, 7.0]));
}

#[test]
fn one_crop_program_serves_calls_with_other_shapes() {
    let program = Program::load(data("crop.json")).unwrap().lower().unwrap();
    let crop = |shape: [i32; 2], offsets: [i32; 2]| {
        let x = Tensor::new(&[3, 4], (0..12u8).map(f32::from).collect());
        let [shape, offsets] = [shape, offsets].map(|list| Tensor::new(&[2], list.into()));
        program.call(&[x, shape, offsets], RunOptions::default()).map(|outputs| outputs[0].clone())
    };
    assert_eq!(crop([2, 1], [1, 2]).unwrap(), Tensor::new(&[2, 1], vec![6f32, 10.0]));
    assert_eq!(crop([1, -1], [0, 1]).unwrap(), Tensor::new(&[1, 3], vec![1f32, 2.0, 3.0]));
    assert_eq!(crop([0, 2], [3, 0]).unwrap().shape(), [0, 2]);
    for (shape, offsets) in [([2, 2], [2, 0]), ([-2, 1], [0, 0]), ([1, 1], [-1, 0])] {
        assert!(crop(shape, offsets).unwrap_err().to_string().contains("(crop)"));
    }
}

#[test]
fn normal_draws_afresh_and_differentiates_through_its_draw() {
    let program = Program::load(data("normal.json")).unwrap().grad(&GradOptions::default()).unwrap();
    let inputs = [(DType::F64, 3), (DType::F32, 2), (DType::F64, 1)]
        .map(|(dtype, value)| Tensor::from_scalars(dtype, &[5000, 4], [value; 20000]));
    let run = |seed| program.call(&inputs, RunOptions { seed, ..Default::default() }).unwrap();
    assert_ne!(run(None), run(None));
    assert_eq!(run(Some(5)), run(Some(5)));

    let [y, dmean, dstd] = [0, 1, 2].map(|position| run(Some(5))[position].to_array::<f64>());
    assert_close(&Tensor::new(&[2], vec![y.mean().unwrap(), y.std(0.0)]), &[3.0, 2.0], 0.02);
    assert!(dmean.iter().all(|&slope| slope == 1.0));
    assert!((dstd * 2.0 + 3.0 - y).iter().all(|error| error.abs() < 1e-5));
}

#[test]
fn complex_log_sigmoid_has_its_value_and_gradient() {
    let program = Program::load(data("complex_log_sigmoid.json")).unwrap().grad(&GradOptions::default()).unwrap();
    let quarter = std::f64::consts::FRAC_PI_2;
    let z = Tensor::new(&[1, 2, 2], vec![0.0, quarter, -1000.0, 1.0]);
    let outputs = program.call(&[z, Tensor::new(&[1, 2, 2], vec![1.0, 0.0, 2.0, 3.0])], RunOptions::default()).unwrap();
    // 1 / (1 - i) has the size √½ and the angle π/4, and far to the left the function is z itself.
    assert_close(&outputs[0], &[0.5f64.sqrt().ln(), quarter / 2.0, -1000.0, 1.0], 1e-12);
    assert_close(&outputs[1], &[0.5, 0.5, 2.0, 3.0], 1e-12);
}

#[test]
fn prelu_reads_its_slopes_by_mode() {
    let x = Tensor::new(&[1, 2, 2], vec![-1f32; 4]);
    let modes: [(&str, &str, &[f32], [f64; 4]); 4] = [
        ("all", "NCHW", &[2.0], [-2.0; 4]),
        ("channel", "NCHW", &[2.0, 3.0], [-2.0, -2.0, -3.0, -3.0]),
        ("channel", "NHWC", &[2.0, 3.0], [-2.0, -3.0, -2.0, -3.0]),
        ("element", "NHWC", &[1.0, 2.0, 3.0, 4.0], [-1.0, -2.0, -3.0, -4.0]),
    ];
    for (mode, format, slopes, expected) in modes {
        let prelu = op("prelu", &[1, 2], json!({"mode": mode, "data_format": format}), &[]);
        let program = load(vec![input("x", &[-1, -1, 2]), input("a", &[-1]), prelu]).unwrap();
        assert_close(&program.run(&tensors([("x", x.clone()), ("a", floats(slopes))])).unwrap()["y"], &expected, 0.0);
    }
}

#[test]
fn an_average_counts_no_more_padding_after_an_axis_than_before() {
    let attributes = json!({
        "kernel_size": [1, 3], "strides": [1, 2], "paddings": [], "padding_algorithm": "SAME", "exclusive": false,
        "pooling_type": "avg", "global_pooling": false, "adaptive": false, "data_format": "NCHW",
    });
    let program = load(vec![input("x", &[1, 1, 1, -1]), op("pool2d", &[1], attributes, &[])]).unwrap();
    let pooled = |width| program.run(&tensors([("x", Tensor::new(&[1, 1, 1, width], vec![3f32; width]))])).unwrap();
    assert_close(&pooled(4)["y"], &[3.0, 3.0], 1e-6);
    assert_close(&pooled(5)["y"], &[2.0, 3.0, 2.0], 1e-6);
}

#[test]
fn bad_programs_are_refused() {
    let prelu = |mode, format| op("prelu", &[1, 2], json!({"mode": mode, "data_format": format}), &[]);
    let unknown = |name| op(name, &[1], json!({}), &[]);
    let last_ops = [
        vec![unknown("eig"), unknown("relu"), unknown("svd"), unknown("eig")],
        vec![
            op("eig", &[1], json!({}), &[2, 3]),
            op("relu", &[3], json!({"leak": 1}), &[-1, 3]),
            op("rrelu", &[4], json!({"is_test": false}), &[-1, 3]),
            prelu("channel", "NCHW"),
        ],
        vec![prelu("channel", "NCHW")],
        vec![prelu("channel", "CHWN")],
        vec![prelu("each", "NCHW")],
        vec![op("relu", &[9], json!({}), &[])],
        vec![op("celu", &[1], json!({}), &[])],
        vec![op("celu", &[1], json!({"alpha": "one"}), &[])],
        vec![op("crop", &[1, 2, 0], json!({}), &[])],
        vec![op("reshape", &[1, 2], json!({}), &[])],
        vec![op("if", &[1], json!({}), &[])],
        vec![op("while", &[1], json!({}), &[])],
        vec![op("yield", &[1], json!({}), &[])],
        vec![op("array_length", &[1], json!({}), &[])],
    ];
    let refusal = |ops: Vec<Value>| {
        let error = load([input("x", &[2, 3]), input("a", &[2])].into_iter().chain(ops).collect()).unwrap_err();
        without_folder(error) + "\n\n"
    };
    snapshot("errors", "paddle", &last_ops.map(refusal).concat());
}

#[test]
fn weights_that_do_not_fit_the_program_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let whole = std::fs::read(data("style/model.pdiparams")).unwrap();
    std::fs::copy(data("style/model.json"), folder.path().join("model.json")).unwrap();
    let refusal = |weights: &[u8]| {
        std::fs::write(folder.path().join("model.pdiparams"), weights).unwrap();
        without_folder(Program::load(folder.path().join("model.json")).unwrap_err()) + "\n\n"
    };
    let mut resized = whole.clone();
    resized[23] += 1;
    let files = [&whole[..whole.len() - 1], &[&whole[..], &[0]].concat(), &resized];
    snapshot("errors", "paddle_weights", &files.map(refusal).concat());
}

#[test]
fn a_scalar_flattens_to_one_element() {
    let flatten = op("flatten", &[1], json!({"start_axis": 0, "stop_axis": -1}), &[1]);
    assert_eq!(load(vec![input("x", &[]), flatten]).unwrap().outputs()[0].1.to_string(), "f32[1]");
}
