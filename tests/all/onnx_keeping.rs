//! Ops that are kept whole through an ONNX export.

use itertools::Itertools;
use unfuse::build::composites;
use unfuse::{DType, GradOptions, Program, ReadOptions, Tensor};

use crate::common::{assert_close, floats, parse, snapshot};
use crate::onnx_models::*;

/// Every dynamic size as 3, floats between 0 and 1, and integers of 0 and 1.
fn inputs_for(program: &Program) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(0);
    let input = |(_, ty): (&str, unfuse::Type)| {
        let shape = ty.shape.iter().map(|size| size.known().unwrap_or(3) as usize).collect_vec();
        let draw = |_| if ty.dtype.is_float() { 0.05 + 0.9 * random.f64() } else { random.f64().round() };
        Tensor::from_scalars(ty.dtype, &shape, (0..shape.iter().product::<usize>()).map(draw))
    };
    program.inputs().into_iter().map(input).collect()
}

#[test]
fn each_composite_is_read_back_from_its_standard_op() {
    let mut unwritten = Vec::new();
    for op in composites() {
        for sample in op.samples() {
            let program = Program::sample(&*op, sample).unwrap().0;
            let back = match exported(&program) {
                Ok(model) => {
                    model.read_with(&ReadOptions::default()).unwrap_or_else(|error| panic!("{sample}: {error}"))
                }
                Err(error) => {
                    assert!(error.to_string().contains("ONNX has no standard op"), "{error}");
                    unwritten.push(op.name().to_owned());
                    continue;
                }
            };
            let inputs = inputs_for(&program);
            let options = unfuse::RunOptions { seed: Some(1), ..Default::default() };
            let Ok(expected) = program.call(&inputs, options) else { panic!("{}({sample}) does not run", op.name()) };
            for (found, expected) in back.call(&inputs, options).unwrap().iter().zip_eq(&expected) {
                let tolerance = if expected.dtype().is_half() { 2e-2 } else { 1e-5 };
                let close = |(a, b): (f64, f64)| {
                    a == b || (a - b).abs() <= tolerance * b.abs().max(1.0) || a.is_nan() && b.is_nan()
                };
                let same =
                    found.shape() == expected.shape() && found.to_vec().into_iter().zip(expected.to_vec()).all(close);
                assert!(
                    same && found.dtype() == expected.dtype(),
                    "{}({sample}): {found:?} is not {expected:?}",
                    op.name()
                );
            }
        }
    }
    // Some or all of the samples of these have no counterpart.
    snapshot("onnx", "no_standard_op", &unwritten.iter().dedup().join("\n"));
}

#[test]
fn a_kept_norm_stays_whole_beside_its_gradient() {
    let norm = graph(&["x: f32[n, 3]"], &["y"]).constant("scale", floats(&[1.0, 2.0, 3.0]));
    let gradient = norm.op("t = LayerNormalization(x, scale)").op("y = Gelu(t)").model(20).read();
    let gradient = gradient.grad(&GradOptions::default()).unwrap();
    for name in ["layer_norm", "LayerNormalization"] {
        let back = exported(&gradient.decompose(&[name]).unwrap().simplify().unwrap()).unwrap().read();
        assert_eq!((back.op_counts().get("layer_norm"), back.op_counts().get("gelu")), (Some(&1), None));
        let [found, expected] =
            [&back, &gradient].map(|program| program.call(&inputs_for(&back), Default::default()).unwrap());
        found.iter().zip_eq(&expected).for_each(|(found, expected)| assert_close(found, &expected.to_vec(), 1e-3));
    }
}

#[test]
fn a_recurrence_of_unknown_length_is_a_loop_unless_it_is_kept() {
    let layer =
        graph(&["x: f32[steps, 1, 2]"], &["y"]).constant("w", counting(&[1, 8, 2])).constant("r", counting(&[1, 8, 2]));
    let program = layer.op_with("y = LSTM(x, w, r)", &[int("hidden_size", 2)]).model(14).read();
    assert_eq!(program.lower().unwrap().op_counts()["loop"], 1);
    assert_eq!(exported(&program.decompose(&["LSTM"]).unwrap()).unwrap().read().op_counts()["lstm"], 1);
    assert_eq!(program.call(&[counting(&[5, 1, 2])], Default::default()).unwrap()[0].shape(), [5, 1, 1, 2]);
}

#[test]
fn an_unknown_op_passes_through_with_its_attributes_and_sizes() {
    let attributes = [word("flavour", "mint"), ints("taps", &[3, -1])];
    let main = graph(&["x: f32[n, 3]"], &["y"]).op("a = Relu(x)").op_with("b = acme.Fancy(a, , x)", &attributes);
    let model = main.stating("b: f32[found, 3]").op("y = Softmax(b)").model(17);
    let program = model.read_with(&keeping(&["Fancy"])).unwrap();
    let written = exported(&program.decompose(&["Fancy"]).unwrap().simplify().unwrap()).unwrap();
    let holds = |part: &[u8]| written.0.0.windows(part.len()).any(|window| window == part);
    assert!(holds(b"flavour") && holds(b"mint") && holds(&Message::default().bytes(1, "acme").int(2, 3).0));

    let back = written.read_with(&keeping(&["Fancy"])).unwrap();
    assert_eq!((back.op_counts()["onnx_op"], back.outputs()[0].1.to_string()), (1, "f32[found, 3]".into()));
    let refusals = [
        program.grad(&GradOptions::default()).map(drop),
        program.call(&[counting(&[1, 3])], Default::default()).map(drop),
    ];
    refusals.into_iter().for_each(|refusal| assert!(refusal.unwrap_err().to_string().contains("(Fancy)")));
}

#[test]
fn a_kept_branch_still_reads_the_values_around_it() {
    let branch = |name, op| subgraph(name, graph(&[], &["t0"]).op(op));
    let branches = [branch("then_branch", "t0 = Add(twice, x)"), branch("else_branch", "t0 = Neg(x)")];
    let main = graph(&["x: f32[2]"], &["y: f32[2]"]).constant("yes", Tensor::from_scalars(DType::Bool, &[], [true]));
    let model = main.op("twice = Add(x, x)").op_with("y = If(yes)", &branches).model(17);
    let kept = model.read_with(&keeping(&["If"])).unwrap().decompose(&["If"]).unwrap();
    assert_eq!(kept.op_counts()["onnx_op"], 1);
    assert_eq!(exported(&kept).unwrap().run(&[floats(&[1.0, 2.0])]), floats(&[3.0, 6.0]));
}

#[test]
fn a_kept_body_is_not_carried_into_an_opset_where_it_means_something_else() {
    let body = subgraph("body", graph(&[], &["t"]).op("t = Softmax(x)"));
    let looping = graph(&["x: f32[2, 2, 2]"], &["y: f32[2, 2, 2]"]).op_with("y = Loop(x)", &[body]);
    let error = looping.clone().model(12).read_with(&keeping(&["Loop"])).unwrap_err();
    assert!(error.to_string().contains("\"Softmax\" of opset 12"), "{error}");
    assert!(looping.model(13).read_with(&keeping(&["Loop"])).is_ok());
}

#[test]
fn no_op_is_kept_in_a_form_that_its_opset_has_lost() {
    let main = || graph(&["x: f32[2, 2]"], &["y: f32[2, 2]"]);
    let looping = |text: &str, attributes: &[Message], opset| {
        let body = subgraph("body", graph(&[], &["t"]).op_with(text, attributes));
        main().op_with("y = Loop(x)", &[body]).model(opset).read_with(&keeping(&["Loop"]))
    };
    let scan = |opset| main().op("y = Scan(, x)").model(opset).read_with(&keeping(&["Scan"]));
    let refused = [
        scan(8),
        looping("t = Add(x, x)", &[int("broadcast", 1)], 6),
        looping("t = BatchNormalization(x, x, x, x, x)", &[int("spatial", 1)], 8),
        looping("t, mean, variance = BatchNormalization(x, x, x, x, x)", &[], 13),
        looping("t = MeanVarianceNormalization(x)", &[], 8),
        looping("t = ImageScaler(x)", &[], 9),
        looping("t = Resize(x, x, x)", &[word("coordinate_transformation_mode", "tf_half_pixel_for_nn")], 11),
    ];
    refused.into_iter().for_each(|kept| assert!(kept.unwrap_err().to_string().contains("cannot be kept")));
    assert!(scan(9).is_ok() && looping("t = BatchNormalization(x, x, x, x, x)", &[], 8).is_ok());
}

#[test]
fn a_kept_transposed_convolution_is_padded_outside_its_op_where_the_kernel_is_short() {
    let call = "y = conv_transpose(x, w, b, strides=[3], padding=same_upper)";
    let program = parse(&format!("fn main(x: f32[1, 1, n], w: f32[1, 1, 1], b: f32[1]) {{ {call} return y }}"));
    let written = exported(&program).unwrap();
    assert!(!written.0.0.windows(4).any(|bytes| bytes == b"SAME"));
    assert_eq!(written.read().op_counts()["conv_transpose"], 1);
    let inputs = [floats(&[1.0, 2.0]).reshape(&[1, 1, 2]), floats(&[2.0]).reshape(&[1, 1, 1]), floats(&[0.5])];
    assert_close(&written.run(&inputs), &[0.5, 2.5, 0.5, 0.5, 4.5, 0.5], 0.0);
}

#[test]
fn a_kept_function_is_written_with_its_body_and_those_that_it_calls() {
    let leaky = function("Leaky", &[node("y = LeakyRelu(x)", &[reference("alpha", "slope")])]).bytes(6, "slope");
    let twice = [node("t = local.Leaky(x)", &[real("slope", 0.25)]), node("y = local.Leaky(t)", &[real("slope", 0.5)])];
    let main = graph(&["x: f32[2]"], &["y: f32[2]"]).op("a = local.Twice(x)").stating("a: f32[2]");
    let model = main.op("y = local.Twice(a)").model(17).defining(function("Twice", &twice)).defining(leaky);
    let kept = model.read_with(&keeping(&["Twice"])).unwrap().decompose(&["Twice"]).unwrap();
    assert_eq!(kept.op_counts()["onnx_op"], 2);
    let folder = tempfile::tempdir().unwrap();
    kept.save(folder.path().join("kept.uf")).unwrap();
    let kept = Program::load(folder.path().join("kept.uf")).unwrap().decompose(&["Twice"]).unwrap();
    assert_eq!(exported(&kept).unwrap().run(&[floats(&[-64.0, 1.0])]), floats(&[-1.0, 1.0]));
}

#[test]
fn non_zero_of_data_can_be_kept() {
    let model = graph(&["x: f32[n]"], &["y: i64[1, found]"]).op("y = NonZero(x)").model(13);
    let kept = model.read_with(&keeping(&["NonZero"])).unwrap().decompose(&["NonZero"]).unwrap();
    assert_eq!(exported(&kept).unwrap().read().op_counts().into_iter().collect_vec(), [("non_zero", 1)]);
}
