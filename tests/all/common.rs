//! What the tests share.

use unfuse::build::Dim;
use unfuse::{DType, Program, Tensor, Tensors, Type};

/// Compares text with `snapshots/<folder>/<name>.snap`.
pub fn snapshot(folder: &str, name: &str, text: &str) {
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path(format!("../../snapshots/{folder}"));
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::assert_snapshot!(name, text));
}

pub fn parse(text: &str) -> Program {
    Program::parse(text).unwrap()
}

pub fn tensors<const N: usize>(named: [(&str, Tensor); N]) -> Tensors {
    named.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
}

/// A 1-D f32 tensor.
pub fn floats(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec())
}

/// Equal within a relative tolerance, with NaN and the infinities in the same places.
#[track_caller]
pub fn assert_close(found: &Tensor, expected: &[f64], tolerance: f64) {
    let found = found.to_vec::<f64>();
    let close = |(&a, &b): (&f64, &f64)| a == b || a.is_nan() && b.is_nan() || ((a - b) / b).abs() <= tolerance;
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(close), "{found:?} is not {expected:?}");
}

/// The seeds of a property test. `SEEDS=100` runs a hundred times as many.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    0..count * std::env::var("SEEDS").map_or(1, |factor| factor.parse().unwrap())
}

/// The program after it is saved under this name and read back.
pub fn reloaded(program: &Program, file: &str) -> Program {
    let folder = tempfile::tempdir().unwrap();
    program.save(folder.path().join(file)).unwrap();
    Program::load(folder.path().join(file)).unwrap_or_else(|error| panic!("{error}\n{program}"))
}

pub const ODD_NAMES: [&str; 11] = [
    "say \"hi\"",
    "two\nlines",
    "</script><script>alert(1)</script>",
    "back\\slash\\",
    "重み",
    "",
    "return",
    "v0",
    "0",
    "a&lt;b\u{1}",
    "# no comment",
];

/// A program whose inputs, sizes, source nodes and outputs have [`ODD_NAMES`].
pub fn oddly_named() -> Program {
    let built = Program::build(|graph| {
        let inputs = ODD_NAMES.map(|name| graph.input(name, Type::new(DType::F32, [Dim::named(name)])));
        let outputs = ODD_NAMES.into_iter().rev().zip(inputs).map(|(name, input)| {
            graph.begin(name, name);
            (name, input.exp())
        });
        Ok(outputs.collect())
    });
    built.unwrap()
}

/// A listing without the lines that name source nodes.
pub fn without_headings(text: &str) -> String {
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let is_heading =
        |at: usize| lines[at].starts_with("  # ") || lines[at] == "\n" && at > 0 && lines[at - 1].starts_with("  ");
    (0..lines.len()).filter(|&at| !is_heading(at)).map(|at| lines[at]).collect()
}

/// A 1-D i64 tensor.
pub fn integers(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec())
}
