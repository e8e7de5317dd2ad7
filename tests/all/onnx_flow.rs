//! ONNX's If, Loop and Scan.

use unfuse::{GradOptions, Program, ReadOptions, Sizes, Tensor};

use crate::common::{floats, integers, snapshot, tensors};
use crate::onnx_models::*;

pub fn branches(then: Graph, otherwise: Graph) -> [Message; 2] {
    [subgraph("then_branch", then), subgraph("else_branch", otherwise)]
}

fn giving(op: &str) -> Graph {
    graph(&[], &["t"]).op(op)
}

pub fn call(program: &Program, inputs: &[Tensor]) -> Vec<Tensor> {
    program.call(inputs, Default::default()).unwrap()
}

fn fixing(name: &str, value: Tensor) -> ReadOptions {
    ReadOptions { sizes: Sizes::default().value(name, value), ..Default::default() }
}

#[test]
fn an_if_on_data_runs_one_branch_and_its_weights_have_gradients() {
    let scaling = |factor| giving("t = Mul(x, w)").constant("w", floats(&[factor]));
    let main = graph(&["x: f32[1]", "flag: bool[1]"], &["y"]);
    let program = main.op_with("y = If(flag)", &branches(scaling(2.0), scaling(3.0))).model(17).read();
    let gradient = program.grad(&GradOptions::default()).unwrap();
    let run = |flag| {
        let inputs = [("x", floats(&[5.0])), ("flag", Tensor::new(&[1], vec![flag])), ("grad_y", floats(&[1.0]))];
        let outputs = gradient.run(&tensors(inputs)).unwrap();
        ["y", "grad_w", "grad_w_2"].map(|name| outputs[name].to_vec::<f32>()[0])
    };
    assert_eq!([run(true), run(false)], [[10.0, 5.0, 0.0], [15.0, 0.0, 5.0]]);
}

#[test]
fn a_condition_on_a_trained_weight_leaves_it_its_gradient() {
    let main = graph(&["x: f32[2]"], &["y"]).constant("w", floats(&[1.0, 2.0])).op("total = ReduceSum(w)");
    let main = main.op_with("flag = Cast(total)", &[int("to", 9)]);
    let program =
        main.op_with("y = If(flag)", &branches(giving("t = Mul(x, w)"), giving("t = Neg(x)"))).model(17).read();
    let inputs = tensors([("x", floats(&[3.0, 4.0])), ("grad_y", floats(&[1.0, 1.0]))]);
    assert_eq!(program.grad(&GradOptions::default()).unwrap().run(&inputs).unwrap()["grad_w"], floats(&[3.0, 4.0]));
}

#[test]
fn branches_that_cannot_be_one_node_ask_for_their_condition() {
    let choosing = |otherwise| {
        let main = graph(&["x: f32[1]", "flag: bool[]"], &["y"]);
        main.op_with("y = If(flag)", &branches(giving("t = Squeeze(x)"), giving(otherwise))).model(17)
    };
    let models = ["t = Neg(x)", "t = acme.Fancy(x)", "t = Add(x)"].map(choosing);
    snapshot("onnx", "branches", &models.each_ref().map(Model::error).join("\n\n"));
    for model in models {
        let program = model.read_with(&fixing("flag", Tensor::scalar(true))).unwrap();
        assert_eq!(call(&program, &[floats(&[4.0])]), [Tensor::scalar(4f32)]);
    }
}

#[test]
fn a_size_that_a_branch_gives_is_asked_for_by_its_condition() {
    let listing = |axes: &[i64]| graph(&[], &["axes"]).list("axes", axes);
    let main = graph(&["x: f32[n, 2]"], &["y"]).number("two", 2).op("size = Size(x)").op("single = Equal(size, two)");
    let model = main.op_with("axes = If(single)", &branches(listing(&[1]), listing(&[0, 1])));
    let model = model.op("y = ReduceSum(x, axes)").model(17);
    assert!(model.error().ends_with("help: fix the size of n when you load the model"), "{}", model.error());
}

/// Doubles `a` while it is below 10, and stacks the index.
fn doubling() -> Message {
    let body = graph(&["i", "go", "a"], &["more", "twice", "i"]).constant("ten", Tensor::scalar(10f32));
    subgraph("body", body.op("twice = Add(a, a)").op("more = Less(twice, ten)"))
}

#[test]
fn a_loop_ends_at_its_count_or_its_condition() {
    let run = |call_text: &str, count: i64, go: bool| {
        let main = graph(&["x: f32[]", "count: i64[]", "go: bool[]"], &["y", "indices"]);
        let program = main.op_with(call_text, &[doubling()]).model(17).read();
        let outputs = call(&program, &[Tensor::scalar(1f32), Tensor::scalar(count), Tensor::scalar(go)]);
        (outputs[0].to_vec::<f32>()[0], outputs[1].to_vec::<i64>())
    };
    let both = "y, indices = Loop(count, go, x)";
    assert_eq!(run(both, 2, true), (4.0, vec![0, 1]));
    assert_eq!(run(both, i64::MAX, true), (16.0, vec![0, 1, 2, 3]));
    assert_eq!([run(both, 5, false), run(both, 0, true), run(both, -3, true)], [(); 3].map(|()| (1.0, vec![])));
    assert_eq!(run("y, indices = Loop(, go, x)", 0, true).0, 16.0);
    assert_eq!(run("y, indices = Loop(count, , x)", 9, false).0, 16.0);
}

#[test]
fn a_count_and_a_condition_that_are_weights_leave_a_plain_loop() {
    let body = graph(&["i", "go", "a"], &["again", "b", "row"]).op("again = Identity(flag)").op("row = Gather(x, i)");
    let main = graph(&["x: f32[n]"], &["y", "rows"]).constant("three", floats(&[3.0])).constant("one", floats(&[1.0]));
    let main = main.op_with("count = Cast(three)", &[int("to", 7)]).op_with("flag = Cast(one)", &[int("to", 9)]);
    let main = main.constant("zero", Tensor::scalar(0f32));
    let body = subgraph("body", body.op("b = Add(a, row)"));
    let program = main.op_with("y, rows = Loop(count, flag, zero)", &[body]).model(17).read();
    assert_eq!(program.outputs()[1].1.to_string(), "f32[3]");
    // The index is never negative, so nothing selects another.
    assert!(!program.op_counts().contains_key("select"));
    assert_eq!(call(&program, &[floats(&[1.0, 2.0, 4.0, 8.0])])[0], Tensor::scalar(7f32));
}

#[test]
fn a_body_that_is_read_again_keeps_one_weight() {
    let body = graph(&["i", "go", "a"], &["go", "longer"]).constant("w", floats(&[7.0]));
    let body = subgraph("body", body.op_with("longer = Concat(a, w)", &[int("axis", 0)]));
    let main = graph(&["x: f32[1]", "count: i64[]"], &["y"]).op_with("y = Loop(count, , x)", &[body]);
    let (program, weights) = main.model(17).read().split_weights().unwrap();
    assert_eq!(weights, tensors([("w", floats(&[7.0]))]));
    assert_eq!(call(&program, &[floats(&[1.0]), Tensor::scalar(2i64), floats(&[5.0])]), [floats(&[1.0, 5.0, 5.0])]);
}

#[test]
fn a_loop_whose_carried_value_changes_its_rank_is_unrolled() {
    let body = subgraph("body", graph(&["i", "go", "a"], &["go", "b", "i"]).op("b = Add(a, x)"));
    let main = graph(&["x: f32[2]", "count: i64[]"], &["y", "indices"]).constant("zero", Tensor::scalar(0f32));
    let model = main.op_with("y, indices = Loop(count, , zero)", &[body]).model(17);
    assert!(model.error().ends_with("help: fix the value of count when you load the model"), "{}", model.error());
    let at = |count: i64| model.read_with(&fixing("count", Tensor::scalar(count)));
    assert_eq!(call(&at(3).unwrap(), &[floats(&[1.0, 2.0])]), [floats(&[3.0, 6.0]), integers(&[0, 1, 2])]);
    assert!(at(1 << 30).unwrap_err().to_string().contains("over 16384 steps are not unrolled"));
}

#[test]
fn a_window_that_slides_with_the_index_keeps_its_shape() {
    let sliding = |width: i64| {
        let body = graph(&["i", "go"], &["go", "total"]).list("two", &[2]).list("width", &[width]);
        let body = body.op("start = Mul(i, two)").op("end = Add(start, width)").op("part = Slice(x, start, end)");
        let body = subgraph("body", body.op_with("total = ReduceSum(part)", &[int("keepdims", 0)]));
        let main = graph(&["x: f32[n]"], &["y"]).number("stride", 2).op("n = Size(x)").op("count = Div(n, stride)");
        main.op_with("y = Loop(count, )", &[body]).model(17).read()
    };
    let x = [counting(&[6])];
    assert_eq!(call(&sliding(2), &x), [floats(&[1.0, 5.0, 9.0])]);
    assert!(!sliding(2).op_counts().contains_key("size"));
    // The last of these is cut short.
    assert_eq!(call(&sliding(3), &x), [floats(&[3.0, 9.0, 9.0])]);
}

fn summing() -> Message {
    subgraph("body", graph(&["sum", "x"], &["next", "next"]).op("next = Add(sum, x)"))
}

#[test]
fn a_scan_has_axes_and_directions() {
    let run = |attributes: &[Message]| {
        let attributes = [attributes, &[summing(), int("num_scan_inputs", 1)]].concat();
        let main = graph(&["first: f32[2]", "xs: f32[2, t]"], &["sums"]);
        main.op_with("last, sums = Scan(first, xs)", &attributes).model(17).run(&[floats(&[0.0; 2]), counting(&[2, 3])])
    };
    let along = || ints("scan_input_axes", &[-1]);
    assert_eq!(run(&[along()]), floats(&[0.0, 3.0, 1.0, 7.0, 3.0, 12.0]).reshape(&[3, 2]));
    let backward = [along(), ints("scan_input_directions", &[1]), ints("scan_output_axes", &[1])];
    assert_eq!(run(&backward), floats(&[2.0, 3.0, 3.0, 5.0, 9.0, 12.0]).reshape(&[2, 3]));
    let restored = [&backward[..], &[ints("scan_output_directions", &[1])]].concat();
    assert_eq!(run(&restored), floats(&[3.0, 3.0, 2.0, 12.0, 9.0, 5.0]).reshape(&[2, 3]));
}

#[test]
fn a_scan_of_opset_8_has_a_batch_with_lengths() {
    let main = graph(&["lengths: i64[b]", "first: f32[b]", "xs: f32[b, t]"], &["last", "sums"]);
    let attributes = [summing(), int("num_scan_inputs", 1), ints("directions", &[1])];
    let program = main.op_with("last, sums = Scan(lengths, first, xs)", &attributes).model(8).read();
    let outputs = call(&program, &[integers(&[3, 2]), floats(&[0.0, 10.0]), counting(&[2, 3])]);
    assert_eq!(outputs, [floats(&[3.0, 17.0]), floats(&[2.0, 3.0, 3.0, 14.0, 17.0, 0.0]).reshape(&[2, 3])]);
}

#[test]
fn malformed_subgraphs_are_named() {
    let looping = |inputs: &[&str], outputs: &[&str], op: &str| {
        let body = subgraph("body", graph(inputs, outputs).op(op));
        graph(&["x: f32[2]", "count: i64[]"], &["y"]).op_with("y = Loop(count, , x)", &[body]).model(17).error()
    };
    let errors = [
        looping(&["i", "go"], &["go", "b"], "b = Neg(x)"),
        looping(&["i", "go", "a"], &["go"], "b = Neg(a)"),
        looping(&["i", "go", "a"], &["i", "b"], "b = Neg(a)"),
        looping(&["i", "go", "a"], &["go", "b"], "b = Add(a, i)"),
        looping(&["i", "go", "a"], &["more", "a"], "more = acme.Fancy(a)"),
        graph(&["x: f32[2]"], &["y"]).op("y = If(x)").model(17).error(),
        graph(&["x: f32[2]"], &["y"]).op_with("y = Scan(x)", &[summing(), int("num_scan_inputs", 2)]).model(17).error(),
    ];
    snapshot("onnx", "subgraphs", &errors.join("\n\n"));
}
