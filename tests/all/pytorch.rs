//! `.pt2` files. `python/tests/test_torch.py` has the tests that need PyTorch.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use unfuse::{GradOptions, Program, ReadOptions, Sizes, Tensors, load_tensors};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::common::{reloaded, snapshot};

/// `make.py` beside it says what it holds.
pub const MODEL: &str = "tests/data/fuzz/pytorch/model.pt2";

/// A sound archive, in which each entry has been through `edit`.
fn rewritten(folder: &Path, edit: impl Fn(&str, Vec<u8>) -> Vec<u8>) -> PathBuf {
    let path = folder.join("model.pt2");
    let mut original = ZipArchive::new(std::fs::File::open(MODEL).unwrap()).unwrap();
    let mut copy = ZipWriter::new(std::fs::File::create(&path).unwrap());
    for index in 0..original.len() {
        let mut entry = original.by_index(index).unwrap();
        let name = entry.name().unwrap().to_string();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        copy.start_file(&name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored)).unwrap();
        copy.write_all(&edit(&name, bytes)).unwrap();
    }
    copy.finish().unwrap();
    path
}

/// The model with another program.
pub fn edited(folder: &Path, edit: impl Fn(&[u8]) -> Vec<u8>) -> PathBuf {
    rewritten(folder, |name, bytes| if name.ends_with("models/model.json") { edit(&bytes) } else { bytes })
}

#[test]
fn a_training_step_is_pytorchs() {
    let expected = load_tensors("tests/data/fuzz/pytorch/expected.safetensors").unwrap();
    let inputs: Tensors =
        ["x", "grad_log_softmax"].into_iter().map(|name| (name.into(), expected[name].clone())).collect();
    let program = Program::load(MODEL).unwrap();
    for program in [reloaded(&program, "model.uf"), program] {
        let options = GradOptions { of: vec!["log_softmax".into()], ..GradOptions::default() };
        let outputs = program.grad(&options).unwrap().run(&inputs).unwrap();
        for (name, expected) in expected.iter().filter(|(name, _)| !inputs.contains_key(*name)) {
            let found = &outputs[name];
            let is_close = found.scalars().zip(expected.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5);
            assert!(found.shape() == expected.shape() && is_close, "{name} is {found:?}, and not {expected:?}");
        }
    }
}

#[test]
fn a_guard_against_1_is_kept_unless_it_is_on_a_size() {
    let folder = tempfile::tempdir().unwrap();
    let loads = |guard: &str, batch: usize| {
        let guarded = |json: &[u8]| {
            let guards = format!(r#""guards_code": ["{guard}"]"#);
            str::from_utf8(json).unwrap().replace(r#""guards_code": []"#, &guards).into()
        };
        let path = edited(folder.path(), guarded);
        let name = Program::load(&path).unwrap().inputs()[0].1.shape[0].to_string();
        Program::load_with(path, &ReadOptions { sizes: Sizes::default().dim(name, batch), keep: Vec::new() }).is_ok()
    };
    assert!(loads("L['x'].size()[0] != 1", 1));
    for guard in ["(L['x'].size()[0] % 2) != 1", "(L['x'].size()[0] // 4) != 1"] {
        assert!(loads(guard, 8) && !loads(guard, 5), "{guard}");
    }
}

#[test]
fn errors() {
    let folder = tempfile::tempdir().unwrap();
    let error_of = |path: PathBuf| {
        let error = Program::load(&path).unwrap_err().to_string();
        error.replace(path.to_str().unwrap(), "model.pt2") + "\n\n"
    };
    let replaced = |(old, new): (&str, &str)| {
        let edit = |_: &str, bytes: Vec<u8>| {
            str::from_utf8(&bytes).map_or(bytes.clone(), |text| text.replace(old, new).into())
        };
        error_of(rewritten(folder.path(), edit))
    };
    let edits = [
        ("aten.amax.", "aten.fancy."),
        (r#""name": "padding""#, r#""name": "margin""#),
        ("aten.abs.", "aten.isnan."),
        (r#""use_pickle": false"#, r#""use_pickle": true"#),
        (r#""storage_offset": {"as_int": 0}"#, r#""storage_offset": {"as_int": 1}"#),
        (r#""major": 8"#, r#""major": 9"#),
        (r#""guards_code": []"#, r#""guards_code": ["math.sqrt(L['x'].size()[0]) < 9"]"#),
    ];
    let written = |bytes: &[u8]| {
        std::fs::write(folder.path().join("damaged.pt2"), bytes).unwrap();
        error_of(folder.path().join("damaged.pt2"))
    };
    let mut bytes = std::fs::read(MODEL).unwrap();
    let cut_short = written(&bytes[..bytes.len() / 2]);
    let gain = bytes.windows(4).position(|window| window == 1.5f32.to_le_bytes()).unwrap();
    bytes[gain] ^= 1;
    snapshot("pytorch", "errors", &(edits.map(replaced).concat() + &cut_short + &written(&bytes)));
}
