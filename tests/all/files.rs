//! Nothing that a user has stored is lost or mixed up.

use std::fs;

use unfuse::{Program, Tensor, load_npy, save_tensors};

use crate::command::Workspace;
use crate::common::{floats, parse, reloaded, tensors};

/// `x` times a weight of `size` equal elements.
fn scaled(factor: f32, size: usize) -> Program {
    let built = Program::build(|graph| {
        let x = graph.input("x", unfuse::Type::new(unfuse::DType::F32, [1]));
        Ok(vec![("y", x * graph.weight("w", Tensor::new(&[size], vec![factor; size])))])
    });
    built.unwrap()
}

fn factor_of(program: &Program) -> f32 {
    *program.run(&tensors([("x", floats(&[1.0]))])).unwrap()["y"].as_slice().last().unwrap()
}

/// `m.onnx`, `m.uf` with its weights, and `in.safetensors`.
fn workspace() -> Workspace {
    let workspace = Workspace::new();
    ["m.onnx", "m.uf"].iter().for_each(|name| scaled(2.0, 40).save(workspace.path(name)).unwrap());
    save_tensors(&tensors([("x", floats(&[3.0]))]), workspace.path("in.safetensors")).unwrap();
    workspace
}

fn contents(workspace: &Workspace) -> Vec<(String, Vec<u8>)> {
    let paths = fs::read_dir(workspace.path("")).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.filter_map(|path| Some((path.display().to_string(), fs::read(&path).ok()?))).collect();
    files.sort();
    files
}

#[test]
fn a_program_outlives_its_file() {
    let folder = tempfile::tempdir().unwrap();
    for (name, data) in [("m.onnx", "m.onnx"), ("m.uf", "m.uf.safetensors")] {
        scaled(2.0, 5 << 20).save(folder.path().join(name)).unwrap();
        let program = Program::load(folder.path().join(name)).unwrap();
        fs::write(folder.path().join(data), "shorter, and in place").unwrap();
        assert_eq!(factor_of(&program), 2.0);
    }
}

#[test]
fn a_program_travels_as_bytes() {
    let bytes = scaled(2.0, 40).to_bytes().unwrap();
    assert_eq!(factor_of(&Program::from_bytes(bytes.clone()).unwrap()), 2.0);
    assert!(Program::from_bytes(bytes[..bytes.len() - 1].to_vec()).is_err());
}

#[test]
fn a_copied_text_refuses_the_weights_of_a_later_save() {
    let workspace = workspace();
    fs::copy(workspace.path("m.uf"), workspace.path("copy.uf")).unwrap();
    scaled(2.0, 40).save(workspace.path("m.uf")).unwrap();
    assert_eq!(factor_of(&Program::load(workspace.path("copy.uf")).unwrap()), 2.0);

    scaled(5.0, 40).save(workspace.path("m.uf")).unwrap();
    let error = Program::load(workspace.path("copy.uf")).unwrap_err().to_string();
    assert!(error.contains("does not hold the weights that this text was saved with"), "{error}");

    let text = fs::read_to_string(workspace.path("copy.uf")).unwrap();
    let as_advised: Vec<_> = text.lines().filter(|line| !line.starts_with("digest")).collect();
    workspace.write("copy.uf", as_advised.join("\n"));
    assert_eq!(factor_of(&Program::load(workspace.path("copy.uf")).unwrap()), 5.0);
}

#[test]
fn a_text_of_version_1_refuses_the_weights_of_a_later_save() {
    let workspace = workspace();
    fs::copy("tests/data/v1/model.uf", workspace.path("old.uf")).unwrap();
    Program::load("tests/data/v1/model.uf").unwrap().save(workspace.path("model.uf")).unwrap();
    assert!(Program::load(workspace.path("old.uf")).unwrap_err().to_string().contains("does not hold the weights"));
}

#[test]
fn no_output_replaces_an_input_or_another_output() {
    let workspace = workspace();
    let before = contents(&workspace);
    for (arguments, cause) in [
        ("m.onnx -o m.onnx", "it is an input"),
        ("m.onnx -o examples/../m.onnx", "it is an input"),
        ("m.uf -o new.onnx --weights m.uf.safetensors", "it is an input"),
        ("run m.uf -i in.safetensors -o m.uf.safetensors", "it is an input"),
        ("run m.onnx -i in.safetensors -o in.safetensors", "it is an input"),
        ("run m.onnx -i in.safetensors --weights in.safetensors", "it is an input"),
        ("run m.onnx -i in.safetensors -o new.safetensors --weights new.safetensors", "two outputs"),
        ("run m.onnx -i in.safetensors -o m.onnx", "tensors go to a .safetensors file"),
    ] {
        let outcome = workspace.run(arguments);
        assert!(outcome.status != 0 && outcome.stderr.contains(cause), "{arguments}: {}", outcome.stderr);
        assert!(contents(&workspace) == before, "{arguments} changed a file");
    }
}

#[test]
fn weights_do_not_replace_the_constants_of_a_text() {
    let workspace = workspace();
    let values = vec!["1.5"; 40].join(",");
    workspace.write(
        "c.uf",
        format!("fn main(x: f32[40]) {{ c: f32[40] = const(values=[{values}]) y = add(x, c) return y }}"),
    );
    assert!(workspace.run("c.uf -o b.uf --weights b.uf.safetensors").stderr.contains("two outputs"));
    assert!(!workspace.path("b.uf").exists() && !workspace.path("b.uf.safetensors").exists());
}

#[test]
fn npy_headers_of_every_version_are_read() {
    let workspace = Workspace::new();
    let load = |version: u8, dict: &str| {
        let length = (dict.len() as u32).to_le_bytes();
        let length = &length[..if version == 1 { 2 } else { 4 }];
        workspace.write("x.npy", [b"\x93NUMPY", &[version, 0][..], length, dict.as_bytes(), &[7, 8]].concat());
        load_npy(workspace.path("x.npy")).map_err(|error| error.to_string())
    };
    for (version, dict) in [
        (1, "{'descr': '|u1', 'fortran_order': False, 'shape': (1, 2), }  \n"),
        (2, "{'shape': (1L, 2L,), 'fortran_order': True, 'descr': '<u1'}\n"),
        (3, r#"{"descr":"|u1","fortran_order":False,"shape":(1,2)}"#),
    ] {
        assert_eq!(load(version, dict), Ok(Tensor::new(&[1, 2], vec![7u8, 8])), "{dict}");
    }
    for (dict, cause) in [
        ("{'descr': '>i2', 'fortran_order': False, 'shape': ()}", "'>i2' is not a little-endian"),
        ("{'descr': [('shape', '<i2')], 'fortran_order': False, 'shape': ()}", "records"),
        ("{'descr': '|u1', 'fortran_order': False, 'shape': (-2,)}", "not a .npy file"),
        ("{'descr': '|u1', 'shape': (2,)}", "not a .npy file"),
    ] {
        assert!(load(1, dict).unwrap_err().contains(cause), "{dict}");
    }
}

#[test]
fn one_output_goes_to_npy() {
    let workspace = workspace();
    workspace.stdout("run m.onnx -i in.safetensors -o y.npy");
    assert_eq!(load_npy(workspace.path("y.npy")).unwrap(), floats(&[6.0; 40]));
    for tensor in [Tensor::scalar(true), Tensor::new(&[2, 1, 2], vec![1i16, -2, 3, 4])] {
        save_tensors(&tensors([("y", tensor.clone())]), workspace.path("y.npy")).unwrap();
        assert_eq!(load_npy(workspace.path("y.npy")).unwrap(), tensor);
    }
    let two = tensors([("a", floats(&[1.0])), ("b", floats(&[2.0]))]);
    assert!(save_tensors(&two, workspace.path("y.npy")).unwrap_err().to_string().contains("holds one tensor"));
}

#[test]
fn metadata_survives_lowering_and_both_formats() {
    let header =
        "metadata onnx.doc_string = \"Pets\"\nmetadata onnx.model_version = \"7\"\nmetadata labels = \"cat,\\n犬\"\n";
    let program = parse(&format!("{header} fn main(x: f32[2]) {{ y = relu(x) return y }}"));
    let lowered = program.grad(&Default::default()).unwrap().lower().unwrap();
    let travelled = reloaded(&reloaded(&lowered, "m.onnx"), "m.uf").to_string();
    assert!(travelled.starts_with(header), "{travelled}");
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::process::Command;

    use super::*;
    use crate::command::LOWER;

    #[test]
    fn a_private_file_stays_private_and_so_do_its_weights() {
        let workspace = workspace();
        workspace.write("out.uf", "");
        fs::set_permissions(workspace.path("out.uf"), fs::Permissions::from_mode(0o600)).unwrap();
        workspace.stdout("m.onnx -o out.uf");
        for name in ["out.uf", "out.uf.safetensors"] {
            assert_eq!(workspace.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
        }
        fs::set_permissions(workspace.path("out.uf"), fs::Permissions::from_mode(0o444)).unwrap();
        assert!(workspace.run("m.onnx -o out.uf").stderr.contains("read-only"));
    }

    #[test]
    fn a_link_to_an_input_is_that_input() {
        let workspace = workspace();
        symlink("m.onnx", workspace.path("link.onnx")).unwrap();
        assert!(workspace.run("m.onnx -o link.onnx").stderr.contains("it is an input"));
    }

    #[test]
    fn a_model_and_its_data_may_be_links_into_one_store() {
        let workspace = workspace();
        ["blobs", "snapshot"].iter().for_each(|folder| fs::create_dir(workspace.path(folder)).unwrap());
        for (name, blob) in [("m.uf", "blobs/1"), ("m.uf.safetensors", "blobs/2")] {
            fs::copy(workspace.path(name), workspace.path(blob)).unwrap();
            symlink(workspace.path(blob), workspace.path("snapshot").join(name)).unwrap();
        }
        assert_eq!(factor_of(&Program::load(workspace.path("snapshot/m.uf")).unwrap()), 2.0);

        fs::remove_file(workspace.path("blobs/2")).unwrap();
        symlink(workspace.path("m.uf.safetensors"), workspace.path("blobs/2")).unwrap();
        assert!(Program::load(workspace.path("snapshot/m.uf")).unwrap_err().to_string().contains("lies outside"));
    }

    #[test]
    fn an_interrupted_save_leaves_no_hidden_file() {
        let workspace = workspace();
        scaled(2.0, 1 << 22).save(workspace.path("m.onnx")).unwrap();
        let is_hidden = |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with(".unfuse");
        let has_hidden_file = || fs::read_dir(workspace.path("")).unwrap().flatten().any(is_hidden);
        // In the background, a shell has the command ignore Ctrl-C.
        for setup in ["true", "trap '' INT"] {
            let script = format!("{setup}; exec \"$0\" m.onnx -o out.mlir");
            let mut shell = Command::new("sh");
            shell.current_dir(workspace.path("")).args(["-c", &script, LOWER]);
            let mut writer = shell.spawn().unwrap();
            while writer.try_wait().unwrap().is_none() && !has_hidden_file() {
                std::thread::yield_now();
            }
            Command::new("sh").args(["-c", &format!("kill -TERM {}", writer.id())]).output().unwrap();
            writer.wait().unwrap();
            assert!(!has_hidden_file(), "{setup}");
        }
    }
}
