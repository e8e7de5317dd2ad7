//! Damaged files give a result or an error, never a panic or a wrong number: in the readers, and in all that follows them.

use std::path::Path;

use fastrand::Rng;
use unfuse::build::{Expr, concat, select};
use unfuse::{CheckOptions, DType, GradOptions, Program, Result, Tensor, Type};

use crate::common::seeds;
use crate::pytorch;

const NUMBERS: [&str; 10] = ["0", "1", "-1", "2", "-7", "33", "65536", "2147483648", "9223372036854775807", "1e400"];

/// What `check` says of a fault that is ours, whatever the file.
const MISMATCHES: [&str; 3] = ["lowered and fused differ", "the fused kernel gives", "is malformed"];

fn is_ours(error: &unfuse::Error) -> bool {
    let text = error.to_string();
    // A damaged constant can take a sound program beyond the range of f32.
    let is_rounding = text.contains("they agree in f64");
    !is_rounding && MISMATCHES.iter().any(|mismatch| text.contains(mismatch))
}

fn damage(original: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    let at = random.usize(..bytes.len());
    match random.u8(..8) {
        0 => bytes.truncate(at),
        1 => bytes[at] ^= 1 << random.u8(..8),
        2 => drop(bytes.drain(at..original.len().min(at + random.usize(1..40)))),
        // A number in text.
        _ if str::from_utf8(original).is_ok() => {
            let start = (at..bytes.len()).find(|&at| bytes[at].is_ascii_digit()).unwrap_or(at);
            let digits = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            drop(bytes.splice(start..start + digits, random.choice(NUMBERS).unwrap().bytes()));
        }
        // A small number in protobuf: a size, an axis, a dtype or an attribute.
        _ => {
            let field = (at..bytes.len() - 1)
                .find(|&at| matches!(bytes[at], 0x08 | 0x10 | 0x18 | 0x38 | 0x40) && bytes[at + 1] < 64);
            bytes[field.map_or(at, |field| field + 1)] = random.choice([0, 1, 2, 3, 7, 9, 127]).unwrap();
        }
    }
    bytes
}

fn exercise(model: &Path) -> Result<()> {
    let program = Program::load(model)?;
    let lowered = program.grad(&GradOptions::default()).unwrap_or_else(|_| program.clone()).lower()?;
    for file in ["out.uf", "out.onnx", "out.mlir", "out.json", "out.dot"] {
        lowered.save(model.with_file_name(file)).ok();
    }
    let small = |dim: &unfuse::build::Dim| dim.known().is_none_or(|size| size < 200);
    if program.inputs().iter().chain(&program.outputs()).all(|(_, ty)| ty.shape.iter().all(small)) {
        program.check(&CheckOptions::default())?;
    }
    Ok(())
}

/// Damages the first file, and keeps the others beside it.
fn fuzz(files: &[&str], count: u64) {
    let folder = tempfile::tempdir().unwrap();
    let copy = |file: &str| folder.path().join(Path::new(file).file_name().unwrap());
    for file in files {
        std::fs::copy(file, copy(file)).unwrap();
    }
    let model = copy(files.iter().find(|file| !file.ends_with("pdiparams") && !file.ends_with("safetensors")).unwrap());
    exercise(&model).unwrap();
    let original = std::fs::read(files[0]).unwrap();
    let mut refused = 0;
    for seed in seeds(count) {
        std::fs::write(copy(files[0]), damage(&original, &mut Rng::with_seed(seed))).unwrap();
        let outcome =
            std::panic::catch_unwind(|| exercise(&model)).unwrap_or_else(|_| panic!("{}, seed {seed}", files[0]));
        if let Err(error) = outcome {
            assert!(error.to_string().starts_with(folder.path().to_str().unwrap()), "it names no file: {error}");
            assert!(!is_ours(&error), "{}, seed {seed}: {error}", files[0]);
            refused += 1;
        }
    }
    assert!(refused > 0, "no damage to {} was noticed", files[0]);
}

#[test]
fn a_planted_mismatch_counts_as_ours() {
    for fault in ["value", "size of one"] {
        assert!(is_ours(&crate::checking::check(fault).unwrap_err()));
    }
}

#[test]
fn onnx() {
    let models =
        std::fs::read_dir("tests/data/fuzz").unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    models.for_each(|model| fuzz(&[model.to_str().unwrap()], 30));
}

#[test]
fn paddle() {
    let [program, weights] = ["tests/data/fuzz/paddle/model.json", "tests/data/fuzz/paddle/model.pdiparams"];
    fuzz(&[program, weights], 40);
    fuzz(&[weights, program], 15);
}

/// A checksum stops most damage to the archive, so its program is also damaged by itself.
#[test]
fn pytorch() {
    fuzz(&[pytorch::MODEL], 30);
    let folder = tempfile::tempdir().unwrap();
    for seed in seeds(150) {
        let model = pytorch::edited(folder.path(), |json| damage(json, &mut Rng::with_seed(seed)));
        let outcome = std::panic::catch_unwind(|| exercise(&model)).unwrap_or_else(|_| panic!("seed {seed}"));
        assert!(!outcome.as_ref().is_err_and(is_ours), "seed {seed}: {outcome:?}");
    }
}

#[test]
fn text() {
    let [text, weights] = ["tests/data/v1/model.uf", "tests/data/v1/model.uf.safetensors"];
    fuzz(&["examples/classifier.uf"], 100);
    fuzz(&["tests/data/fuzz/text/regions.uf"], 100);
    fuzz(&[text, weights], 100);
    fuzz(&[weights, text], 15);
}

/// One step that keeps small integers exact, and has rewrites that could change the sign of a zero.
fn signed_step<'g>(random: &mut Rng, a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let shape = a.shape();
    let axis = random.usize(..2);
    let front = a.narrow(axis, 0, 1);
    let back = b.narrow(axis, 1, 1);
    match random.u8(..14) {
        0 | 1 => -a,
        2 => a + b,
        3 => a - b,
        4 => a * b,
        5 => a * random.choice([-1.0, 1.0, 2.0, 0.0, -0.0]).unwrap(),
        6 => a + random.choice([0.0, -0.0]).unwrap(),
        7 => a.sum(&[axis]).spread(shape, &[axis]),
        8 => front.mean(&[axis]).spread(shape, &[axis]),
        9 => front.pad_axis(axis, 0, 1, 0.0) + back.pad_axis(axis, 1, 0, 0.0),
        10 => concat(&[back, front], axis).transpose(&[1, 0]),
        11 => front.dot(back, [&[], &[]], [&[axis], &[axis]]),
        12 => a.dot(b, [&[], &[]], [&[1], &[0]]).sign(),
        _ => select(a.lt(b), a.abs(), b),
    }
}

/// Each result is a reciprocal, so a zero of the wrong sign is an infinity of the wrong sign.
#[test]
fn signs_of_zeros() {
    for seed in seeds(300) {
        let mut random = Rng::with_seed(seed);
        let built = Program::build(|graph| {
            let mut values = Vec::from(["a", "b"].map(|name| graph.input(name, Type::new(DType::F32, [2, 2]))));
            for _ in 0..random.usize(1..6) {
                let other = *random.choice(&values).unwrap();
                values.push(signed_step(&mut random, values[values.len() - 1], other));
            }
            Ok(vec![("y", 1.0 / values[values.len() - 1])])
        });
        let mut draw =
            || Tensor::new(&[2, 2], (0..4).map(|_| random.choice([0f32, -0.0, -0.0, 1.0, -1.0]).unwrap()).collect());
        let inputs = Some(["a", "b"].into_iter().map(|name| (name.to_owned(), draw())).collect());
        let program = built.unwrap();
        let checked = program.check(&CheckOptions { inputs, ..CheckOptions::default() });
        checked.unwrap_or_else(|error| panic!("seed {seed}: {error}\n{program}"));
    }
}
