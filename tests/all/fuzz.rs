//! Damaged files give a result or an error, never a panic: in the readers, and in all that follows them.

use std::path::Path;

use fastrand::Rng;
use unfuse::{CheckOptions, GradOptions, Program, Result};

use crate::common::seeds;

const NUMBERS: [&str; 10] = ["0", "1", "-1", "2", "-7", "33", "65536", "2147483648", "9223372036854775807", "1e400"];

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
    for file in ["out.uf", "out.onnx", "out.mlir", "out.dot"] {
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
    let (original, mut refused) = (std::fs::read(files[0]).unwrap(), 0);
    for seed in seeds(count) {
        std::fs::write(copy(files[0]), damage(&original, &mut Rng::with_seed(seed))).unwrap();
        let outcome =
            std::panic::catch_unwind(|| exercise(&model)).unwrap_or_else(|_| panic!("{}, seed {seed}", files[0]));
        if let Err(error) = outcome {
            assert!(error.to_string().starts_with(folder.path().to_str().unwrap()), "it names no file: {error}");
            refused += 1;
        }
    }
    assert!(refused > 0, "no damage to {} was noticed", files[0]);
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

#[test]
fn text() {
    let [text, weights] = ["tests/data/v1/model.uf", "tests/data/v1/model.uf.safetensors"];
    fuzz(&["examples/classifier.uf"], 100);
    fuzz(&[text, weights], 100);
    fuzz(&[weights, text], 15);
}
