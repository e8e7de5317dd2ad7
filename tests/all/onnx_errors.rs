//! Damaged, hostile and unsupported ONNX models, with the errors exactly as a user sees them.

use unfuse::{ReadOptions, Sizes, Tensor};

use crate::common::snapshot;
use crate::onnx_models::*;

fn from_x() -> Graph {
    graph(&["x: f32[n, 3]"], &["y"])
}

#[test]
fn one_error_lists_all_that_is_unsupported() {
    // The body is read twice, because what it carries turns out to be refused.
    let body = graph(&["i", "go", "z"], &["go", "next"]).op_with("text = Cast(z)", &[int("to", 8)]);
    let body = body.op("next = acme.Odd(text)").op("dead = acme.Unused(z)");
    let model = graph(&["x: f32[n, 3]", "words: 8[2]", "axes: i64[1]", "count: i64[]"], &["y", "d"])
        .op("a = acme.Fancy(x)")
        .op("b = acme.Fancy(words)")
        .op_with("c = Loop(count, , x)", &[subgraph("body", body)])
        .op("d = SequenceConstruct(x)")
        .op("e = ReduceSum(x, axes)")
        .op("f = Squeeze(x)")
        .op("g = ArgMax(x)")
        .op("h = Unsqueeze(x, g)")
        .op("y = Sum(a, b, c, e, f, h)");
    snapshot("onnx", "unsupported", &model.model(21).error());
}

#[test]
fn a_graph_must_be_well_formed() {
    let errors = [
        from_x().op("y = Add(x, b)").op("a = Neg(b)").op("b = Neg(a)").model(17),
        from_x().op("y = Add(x, y)").model(17),
        from_x().op("hidden = Neg(x)").op("y = Relu(hiden)").model(17),
        from_x().op("z = Neg(x)").model(17),
        from_x().op("y = Neg(x)").op("y = Relu(x)").model(17),
        from_x().op("y, extra = Neg(x)").model(17),
        from_x().op("y = Add(x)").model(17),
        from_x().op_with("y = Softmax(x)", &[word("axis", "last")]).model(17),
        from_x().op("y = Neg(x)").model(30),
    ];
    snapshot("onnx", "malformed", &errors.map(|model| model.error()).join("\n\n"));
}

#[test]
fn sizes_must_be_possible_and_data_must_fill_them() {
    let adding = |tensor| from_x().stored(tensor).op("y = Add(x, w)").model(17);
    let errors = [
        adding(tensor("w", "f32", &[3]).bytes(9, [0; 8])),
        adding(tensor("w", "i64", &[3]).int(7, 1)),
        adding(tensor("w", "f32", &[-3])),
        adding(tensor("w", "f32", &[1 << 32, 1 << 32])),
        adding(tensor("w", "99", &[3])),
        graph(&["x: f32[-5]"], &["x"]).model(17),
        from_x().list("size", &[1 << 30, 1 << 30]).op("y = ConstantOfShape(size)").model(17),
        from_x().list("to", &[-1, -1]).op("y = Reshape(x, to)").model(17),
        from_x().list("at", &[3]).op_with("y = Gather(x, at)", &[int("axis", 1)]).model(17),
        from_x().sparse(tensor("y", "i64", &[1]).int(7, 1), tensor("", "i64", &[1]).int(7, 0), &[1 << 35]).model(17),
    ];
    snapshot("onnx", "sizes", &errors.map(|model| model.error()).join("\n\n"));
}

#[test]
fn a_huge_constant_costs_nothing_until_it_is_run() {
    let program = graph(&[], &["y"]).list("size", &[1 << 20, 1 << 19]).op("y = ConstantOfShape(size)").model(17).read();
    assert_eq!(program.lower().unwrap().outputs()[0].1.to_string(), "f32[1048576, 524288]");
    assert!(program.call(&[], Default::default()).unwrap_err().to_string().contains("memory"));
}

#[test]
fn an_input_of_unknown_rank_asks_for_its_shape() {
    let model = graph(&["x: f32"], &["y"]).op("y = Neg(x)").model(17);
    snapshot("onnx", "unranked", &model.error());
    let options = ReadOptions { sizes: Sizes::default().shape("x", &[2, 5]), ..Default::default() };
    assert_eq!(model.read_with(&options).unwrap().outputs()[0].1.to_string(), "f32[2, 5]");
}

/// `F0` to `F{count}`, each of which calls the next this many times.
fn chain(count: usize, calls: usize) -> Model {
    let link = |model: Model, level: usize| {
        let call =
            |k| node(&format!("{} = local.F{}(x)", if k == 0 { "y".into() } else { format!("t{k}") }, level + 1), &[]);
        model.defining(function(&format!("F{level}"), &(0..calls).map(call).collect::<Vec<_>>()))
    };
    let last = function(&format!("F{count}"), &[node("y = Neg(x)", &[])]);
    (0..count).fold(from_x().op("y = local.F0(x)").model(17), link).defining(last)
}

#[test]
fn functions_cannot_recurse_explode_or_nest_without_end() {
    let calling = |name, callee: &str| function(name, &[node(&format!("y = local.{callee}(x)"), &[])]);
    let recursive = from_x().op("y = local.A(x)").model(17).defining(calling("A", "B")).defining(calling("B", "A"));
    snapshot("onnx", "recursive", &recursive.error());
    snapshot("onnx", "exploding", &chain(40, 2).error());
    assert!(chain(10_000, 1).error().ends_with("functions and branches nest deeper than the limit of 48"));
    assert_eq!(chain(40, 1).read().op_counts()["neg"], 1);
}

#[test]
fn branches_cannot_nest_without_end() {
    let nest = |inner: Graph, _| graph(&[], &["y"]).op_with("y = If(yes)", &[subgraph("then_branch", inner)]);
    let model = |depth| (0..depth).fold(graph(&[], &["yes"]), nest).constant("yes", Tensor::scalar(true)).model(17);
    assert_eq!(model(20).run(&[]), Tensor::scalar(true));
    snapshot("onnx", "nested", &model(500).error());
}

#[test]
fn an_index_out_of_range_fails_the_run() {
    // The second would land in the next row of a flat index.
    for (op, shape, indices) in
        [("Gather", &[2][..], [0i64, -4]), ("GatherND", &[1, 2], [0, 3]), ("GatherElements", &[1, 2], [3, 0])]
    {
        let input = format!("at: i64{shape:?}");
        let program = graph(&["x: f32[3, 3]", &input], &["y"]).op(&format!("y = {op}(x, at)")).model(17).read();
        let error =
            program.call(&[counting(&[3, 3]), Tensor::new(shape, indices.to_vec())], Default::default()).unwrap_err();
        assert!(
            error.to_string().contains(&format!("node \"y\" ({op})")) && error.to_string().contains("out of range"),
            "{error}"
        );
    }
}

#[cfg(unix)]
#[test]
fn external_data_stays_within_the_folder_of_the_model() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    let outside = root.path().join("outside.bin");
    std::fs::create_dir(&folder).unwrap();
    [&outside, &folder.join("inside.bin")].iter().for_each(|file| std::fs::write(file, [0; 12]).unwrap());
    std::os::unix::fs::symlink(&outside, folder.join("link.bin")).unwrap();
    std::os::unix::fs::symlink(root.path(), folder.join("up")).unwrap();
    std::os::unix::fs::symlink("inside.bin", folder.join("near.bin")).unwrap();
    let load = |location: &str, offset: &str| {
        let model = from_x().stored(external("w", 3, location, offset)).op("y = Add(x, w)").model(17);
        std::fs::write(folder.join("model.onnx"), &model.0).unwrap();
        unfuse::Program::load(folder.join("model.onnx")).map_err(|error| error.to_string())
    };
    for location in ["../outside.bin", outside.to_str().unwrap(), "link.bin", "up/outside.bin"] {
        assert!(load(location, "0").unwrap_err().contains("lies outside the model's folder"), "{location}");
    }
    assert!(load("near.bin", "0").is_ok());
    assert!(load("missing.bin", "0").unwrap_err().contains("initializer \"w\": cannot read \"missing.bin\""));
    assert!(load("inside.bin", "4").unwrap_err().contains("has 12 bytes, too few for 12 at offset 4"));
    assert!(load("inside.bin", &u64::MAX.to_string()).unwrap_err().contains("too few"));
    assert!(load("inside.bin", "-4").unwrap_err().contains("is not a size"));
}
