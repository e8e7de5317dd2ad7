//! What the tests share.

use unfuse::{Program, Tensor, Tensors};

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
