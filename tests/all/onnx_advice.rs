//! Each piece of advice that a refusal gives is followed, and gets the model through.

use unfuse::{ReadOptions, Sizes, Tensor};

use crate::onnx_models::*;

fn advice(model: &Model) -> Vec<String> {
    model.error().lines().filter_map(|line| line.strip_prefix("help: ")).map(String::from).collect()
}

/// The ops that the advice says to keep.
fn advised_ops(model: &Model) -> Vec<String> {
    let listed = advice(model).into_iter().find_map(|line| Some(line.strip_prefix("keeping ")?.to_owned())).unwrap();
    listed.split(' ').next().unwrap().split(',').map(String::from).collect()
}

/// How many nodes are kept in the export of a model that is read with these options.
fn kept_in_export(model: &Model, options: &ReadOptions) -> usize {
    let lowered = model.read_with(options).unwrap().decompose(&options.keep).unwrap();
    let export = exported(&lowered).unwrap();
    export.read_with(&ReadOptions { keep: options.keep.clone(), ..Default::default() }).unwrap().op_counts()["onnx_op"]
}

fn chain() -> Graph {
    graph(&["x: f32[n, 3]"], &["y"]).op("a = acme.Fancy(x)").op("b = Relu(a)").op("y = acme.Odd(b)")
}

#[test]
fn keeping_passes_through_every_op_that_is_named() {
    // The dead node has no stated type, and nothing could cure the dead input.
    let main = chain().stating("a: f32[n, 3]").stating("y: f32[n]").op("dead = acme.Fancy(x)");
    let model = main.stored(tensor("words", "8", &[0])).model(21);
    assert_eq!((advice(&model).len(), advised_ops(&model)), (1, vec!["Fancy".into(), "Odd".into()]));
    assert_eq!(kept_in_export(&model, &keeping(&["Fancy", "Odd"])), 2);
}

#[test]
fn keeping_asks_for_the_types_that_it_needs() {
    let model = chain().stating("a: f32[n, 3]").model(21);
    assert!(advice(&model)[0].contains("value_info"));
    let kept = model.read_with(&keeping(&["Fancy", "Odd"])).unwrap_err().to_string();
    assert!(kept.contains("does not state the type and rank of \"y\"") && kept.contains("value_info"), "{kept}");
}

#[test]
fn what_lies_behind_a_refused_op_is_listed_and_advised_with_it() {
    let main = graph(&["x: f32[n, 3]", "axes: i64[1]"], &["y"]).op("a = acme.Fancy(x)").stating("a: f32[n, 3]");
    let main = main.op_with("b = com.microsoft.Gelu(a)", &[int("novel", 1)]).stating("b: f32[n, 3]");
    let model = main.op("c = Squeeze(b)").op("d = ReduceSum(b, axes)").op("y = Add(c, d)").model(21);
    let model = model.importing("com.microsoft", 1);
    assert_eq!(advice(&model)[0], "fix the size of n and the value of axes when you load the model");
    let sizes = Sizes::default().dim("n", 2).value("axes", Tensor::new(&[1], vec![0i64]));
    assert_eq!(kept_in_export(&model, &ReadOptions { sizes, keep: advised_ops(&model) }), 2);
}

#[test]
fn no_option_is_advised_that_cannot_work() {
    let fancy = || graph(&["x: f32[n, 3]"], &["y"]).op("a = acme.Fancy(x)").stating("a: f32[n, 3]");
    let narrow = graph(&[], &["y: f32[2]"]).stored(tensor("w", "21", &[2]).bytes(9, [0]));
    let models = [
        (fancy().op_with("y = Cast(a)", &[int("to", 8)]), "Cast"),
        (fancy().op("y = acme.Odd(a)").stating("y: 14[2]"), "Odd"),
        (fancy().op("y = unimported.Odd(a)").stating("y: f32[2]"), "Odd"),
        (fancy().list("to", &[-1, -1]).op("y = Reshape(a, to)"), "Reshape"),
        (narrow.op("y = acme.Odd(w)"), "Odd"),
    ];
    for (main, op) in models {
        assert_eq!(advice(&main.model(21)), [format!("neither keeping an op nor fixing a size helps with: {op}")]);
    }
}

#[test]
fn fixing_a_condition_avoids_what_one_branch_holds() {
    let refused = graph(&[], &["t"]).op_with("t = Cast(x)", &[int("to", 8)]);
    let branches = [subgraph("then_branch", refused), subgraph("else_branch", graph(&[], &["t"]).op("t = Neg(x)"))];
    let model = graph(&["x: f32[2]", "flag: bool[]"], &["y"]).op_with("y = If(flag)", &branches).model(21);
    assert_eq!(advice(&model), ["fix the value of flag when you load the model"]);
    let sizes = Sizes::default().value("flag", Tensor::scalar(false));
    assert_eq!(model.read_with(&ReadOptions { sizes, ..Default::default() }).unwrap().op_counts()["neg"], 1);
}

#[test]
fn a_node_of_another_opset_is_read_once_it_is_converted() {
    let main = || graph(&["x: f32[2, 3]"], &["y"]);
    let edited = main().op_with("y = ReduceSum(x)", &[ints("axes", &[1])]).model(13);
    assert!(advice(&edited)[0].contains("onnx.version_converter"));
    let converted = main().list("axes", &[1]).op("y = ReduceSum(x, axes)").model(13);
    assert_eq!(converted.run(&[counting(&[2, 3])]).to_vec::<f32>(), [3.0, 12.0]);
}

#[test]
fn an_op_of_onnx_runtime_is_kept_with_no_stated_type() {
    let main = graph(&["x: f32[n, 3]", "scale: f32[3]"], &["y"]).op("a = SimplifiedLayerNormalization(x, scale)");
    let model = main.op("b, , , c = com.microsoft.SkipLayerNormalization(a, x, scale)").op("y = Add(b, c)").model(21);
    let options = keeping(&["SimplifiedLayerNormalization", "SkipLayerNormalization"]);
    assert_eq!(kept_in_export(&model.importing("com.microsoft", 1), &options), 2);
}
