//! The text form: what it accepts, what it says of mistakes, and that stored files keep opening.

use unfuse::{DType, Program, Sizes, Tensor, Type, load_tensors};

use crate::common::{ODD_NAMES, assert_close, floats, oddly_named, parse, reloaded, snapshot, tensors};

#[test]
fn a_file_of_version_1_opens_and_gives_its_results() {
    let program = Program::load("tests/data/v1/model.uf").unwrap();
    let found = program.run(&load_tensors("tests/data/v1/inputs.safetensors").unwrap()).unwrap();
    for (name, expected) in load_tensors("tests/data/v1/outputs.safetensors").unwrap() {
        assert_eq!(Type::of(&found[&name]), Type::of(&expected));
        assert_close(&found[&name], &expected.to_vec(), 1e-5);
    }
}

/// A stored file spells out every attribute of a composite, so none may be renamed or dropped without a migration.
#[test]
fn every_op_of_version_1_is_still_read() {
    let stored = std::fs::read_to_string("tests/data/v1/ops.txt").unwrap();
    stored.split_inclusive("}\n").for_each(|text| drop(parse(text).lower().unwrap()));
}

#[test]
fn files_as_people_save_them_read_alike() {
    let clean = std::fs::read_to_string("examples/classifier.uf").unwrap();
    let variants = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        format!("\u{feff}\n\n{clean}\n\n"),
        clean.replace("  ", "\t").replace(", ", ",\u{a0}"),
        clean.replace('#', "//").replace("])\n", ",]) # weights\n").trim_end().to_owned(),
    ];
    variants.iter().for_each(|text| assert_eq!(parse(text).to_string(), parse(&clean).to_string()));
}

#[test]
fn any_name_survives() {
    let program = reloaded(&oddly_named(), "odd.uf");
    assert_eq!(program.to_string(), oddly_named().to_string());
    assert!(program.inputs().iter().map(|(name, _)| *name).eq(ODD_NAMES));
}

#[test]
fn every_number_survives() {
    let mut random = fastrand::Rng::with_seed(1);
    for dtype in DType::ALL {
        let noise: Vec<u8> = (0..30 * dtype.size()).map(|_| random.u8(..)).collect();
        let noise = Tensor::from_bytes(dtype, &[30], noise).unwrap();
        let values = noise.scalars().filter(|value| !value.to_f64().is_nan()).chain([dtype.lowest(), dtype.highest()]);
        let values: Vec<_> = values.collect();
        let tensor = Tensor::from_scalars(dtype, &[values.len()], values);
        let program = Program::build(|graph| Ok(vec![("y", graph.constant(tensor.clone()))])).unwrap();
        assert_eq!(parse(&program.to_string()).run(&tensors([])).unwrap()["y"], tensor);
    }
}

#[test]
fn large_weights_go_beside_the_file_and_not_to_the_screen() {
    let weight = Tensor::new(&[100], (0..100).map(|value| value as f32).collect());
    let program = Program::build(|graph| Ok(vec![("y", -graph.weight("w", weight.clone()))])).unwrap();
    assert!(program.to_string().contains("w: f32[100] = weight(...)"));
    assert_eq!(reloaded(&program, "large.uf").split_weights().unwrap().1["w"], weight);
}

#[test]
fn sizes_are_canonical_and_read_back() {
    let sizes = [
        "(n + 1) * (n - 1) - n * n + 2",
        "(6 * n + 4) / 2",
        "(n / 2 + 1) / 3",
        "(4 * n + m) % 4",
        "2 * (n / 3)",
        "m - n / 2",
        "(n * m + n) / (m + 1)",
        "min(n, n + 1)",
        "max(min(n, 5), 7)",
        "min(n / 2, n)",
        "broadcast(n, broadcast(m, n), 1)",
        "-(n % m)",
        "n / -2",
    ];
    let program = |size: &str| parse(&format!("fn main(x: f32[n, m]) {{ y = dim(value={size}) return y }}"));
    let mut shown = String::new();
    for size in sizes {
        let printed = program(size).to_string();
        assert_eq!(parse(&printed).to_string(), printed);
        shown += &format!("{size:<36}{}\n", printed.lines().nth(1).unwrap());
        // Fixing the symbols first, or in the canonical form, comes to the same.
        for (n, m) in [(0, 1), (1, 1), (7, 7), (13, 1)] {
            let numeric = size
                .replace("min", "MIN")
                .replace("max", "MAX")
                .replace('n', &n.to_string())
                .replace('m', &m.to_string());
            let fixed = Sizes::default().dim("n", n).dim("m", m);
            let [late, early] =
                [size, &numeric.to_lowercase()].map(|size| program(size).specialize(&fixed).unwrap().to_string());
            assert_eq!(late, early, "{size}");
        }
    }
    snapshot("text", "sizes", &shown);
}

#[test]
fn mistakes_are_pointed_at() {
    let bodies = [
        "y = exp(z)",
        "y = instance_nrom(x)",
        "y = celu(x, alhpa=2)",
        "y = celu(x, alpha=[1])",
        "y = celu(x, x)",
        "y = celu(k)",
        "y = add(x, k)",
        "y = add(k, 0.5)",
        "y: f32[n, 4] = exp(x)",
        "y = reshape(x, shape=[3 * n + 1])",
        "y = reshape(x, shape=[q, 3])",
        "y = reshape(x, shape=[n / 0])",
        "y = broadcast(x, shape=[99999999999, 99999999999, n, 3], axes=[2, 3])",
        "y = exp(x) y = exp(x)",
        "y, z = exp(x)",
        "y = exp(x",
        "y = exp(x) ?",
        "\"y = exp(x)",
        "y: f32[2] = const(values=[1])",
        "y: f32[99] = weight(...)",
        "require 2 <= 1",
        &format!("y = reshape(x, shape=[{}n])", "(".repeat(200)),
    ];
    let whole = bodies.map(|body| format!("fn main(x: f32[n, 3], k: i32[n, 3]) {{\n  {body}\n  return y\n}}"));
    let texts = whole.iter().map(String::as_str).chain([
        "unfuse 3 fn main() { return }",
        "fn main(x: float[3]) { return x }",
        "fn main(x: f32[-3]) { return x }",
        "fn main(x: f32[2 * n]) { return x }",
        "fn main(x: f32[3]) { return x, x }",
        "fn main(x: f32[3]) {",
    ]);
    snapshot(
        "text",
        "errors",
        &texts.map(|text| format!("{}\n\n", Program::parse(text).unwrap_err())).collect::<String>(),
    );
}

#[test]
fn bad_inputs_name_their_cause() {
    let program = parse(
        "fn main(x: f32[n], b: f32[n], i: i64[]) { require 2 <= n  s = add(x, b) y = gather(s, i, axis=0) return y }",
    );
    let two = floats(&[1.0, 2.0]);
    let index = Tensor::scalar(0i64);
    let attempts = [
        tensors([("x", two.clone()), ("bb", two.clone())]),
        tensors([("x", two.cast(DType::F64)), ("b", two.clone()), ("i", index.clone())]),
        tensors([("x", two.clone()), ("b", floats(&[1.0])), ("i", index.clone())]),
        tensors([("x", floats(&[1.0])), ("b", floats(&[1.0])), ("i", index)]),
        tensors([("x", two.clone()), ("b", two), ("i", Tensor::scalar(2i64))]),
    ];
    snapshot(
        "text",
        "input_errors",
        &attempts.map(|inputs| format!("{}\n\n", program.run(&inputs).unwrap_err())).concat(),
    );
}

#[test]
fn weights_outside_the_folder_are_not_read() {
    let folder = tempfile::tempdir().unwrap();
    let inside = folder.path().join("model");
    let secret = folder.path().join("secret.safetensors");
    std::fs::create_dir(&inside).unwrap();
    unfuse::save_tensors(&tensors([("w", floats(&[1.0]))]), &secret).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(&secret, inside.join("link")).unwrap();
    for name in ["../secret.safetensors", secret.to_str().unwrap()].into_iter().chain(cfg!(unix).then_some("link")) {
        let text = format!("weights {name:?} fn main() {{ w: f32[1] = weight(stored=w) return w }}");
        std::fs::write(inside.join("model.uf"), text).unwrap();
        assert!(Program::load(inside.join("model.uf")).unwrap_err().to_string().contains("outside the model's folder"));
    }
}

#[test]
fn a_very_deep_graph_needs_no_stack() {
    let steps = (0..20_000).map(|i| format!("t{i} = transpose(v{i}, axes=[1, 0]) v{} = sin(t{i})\n", i + 1));
    let program = parse(&format!("fn main(v0: f32[2, 3]) {{ {} return v20000 }}", steps.collect::<String>()));
    let lowered = program.grad(&Default::default()).unwrap().lower().unwrap();
    assert_eq!(reloaded(&lowered, "deep.uf").op_counts(), lowered.op_counts());
    assert_eq!(program.lower().unwrap().op_counts().get("transpose"), None);
}
