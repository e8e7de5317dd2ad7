//! The `lower` command, as a script sees it.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use unfuse::{Program, Tensor, load_tensors, save_tensors};

use crate::common::{assert_close, floats, snapshot, tensors};
use crate::onnx_models::{counting, graph};

/// The command under test. An emulated build is started through a script.
pub const LOWER: &str = match option_env!("UNFUSE_TEST_LAUNCHER") {
    Some(launcher) => launcher,
    None => env!("CARGO_BIN_EXE_lower"),
};

/// A folder with a copy of `examples/`, to run the command in.
pub struct Workspace(TempDir);

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Workspace {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("examples")).unwrap();
        for path in
            std::fs::read_dir("examples").unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file())
        {
            std::fs::copy(&path, folder.path().join(&path)).unwrap();
        }
        Self(folder)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(LOWER);
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status.code().expect("it is not killed"), stdout, stderr }
    }

    /// The output of a run that must succeed.
    pub fn stdout(&self, arguments: &str) -> String {
        let Outcome { status, stdout, stderr } = self.run(arguments);
        assert_eq!(status, 0, "lower {arguments}: {stderr}");
        stdout
    }
}

#[test]
fn the_examples_in_the_help_work() {
    let workspace = Workspace::new();
    let help = workspace.stdout("");
    let examples: Vec<_> =
        help.split("Examples:").nth(1).unwrap().lines().filter_map(|line| line.strip_prefix("  lower ")).collect();
    assert!(examples.len() >= 3);
    examples.iter().for_each(|example| drop(workspace.stdout(example.split("  ").next().unwrap())));
}

#[test]
fn options_change_the_graph() {
    let workspace = Workspace::new();
    let lowered = |flags: &str| workspace.stdout(&format!("examples/instance_norm.uf {flags}"));
    assert_eq!(lowered("--shape x=2,3,4,5"), lowered("--dim n=2 --dim h=4 --dim w=5"));
    assert!(lowered("--shape x=2,3,4,5").contains("f32[6, 20]") && lowered("--dim n=2").contains("f32[2, 3, h, w]"));
    assert!(
        ["--no-decompose", "--keep instance_norm", "--keep InstanceNormalization"]
            .iter()
            .all(|flag| lowered(flag).contains("= instance_norm("))
    );
}

#[test]
fn run_takes_npy_files_in_either_order_and_prints_a_summary() {
    let workspace = Workspace::new();
    workspace.write("same.uf", "fn main(x: f32[n, 2]) { y = concat(x, x, axis=0) return x, y }");
    workspace.write("fortran.npy", std::fs::read("tests/data/fortran.npy").unwrap());
    insta::assert_snapshot!(workspace.stdout("run same.uf -i x=fortran.npy"), @"
    x: f32[3, 2] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]
    y: f32[6, 2] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, ...]
      min 0.0, mean 2.5, max 5.0
    ");
    assert!(workspace.stdout("run same.uf -i x=examples/features.npy").starts_with("x: f32[3, 2] = [0.5, -1.0, 2.0,"));
}

#[test]
fn weights_become_inputs_that_a_run_can_replace() {
    let workspace = Workspace::new();
    workspace.write("scale.uf", "fn main(x: f32[2]) { w: f32[2] = weight(values=[2, 3]) y = mul(x, w) return y }");
    workspace.stdout("scale.uf --weights w.safetensors -o open.uf");
    assert_close(&load_tensors(workspace.path("w.safetensors")).unwrap()["w"], &[2.0, 3.0], 0.0);
    save_tensors(&tensors([("x", floats(&[1.0, 10.0]))]), workspace.path("x.safetensors")).unwrap();
    assert_eq!(workspace.stdout("run open.uf -i x.safetensors -i w.safetensors"), "y: f32[2] = [2.0, 30.0]\n");
    assert!(
        workspace
            .run("run scale.uf -i x.safetensors -i w.safetensors")
            .stderr
            .contains("\"w\" is a weight, not an input")
    );
}

#[test]
fn stats_and_bench_print_one_line_of_json() {
    let workspace = Workspace::new();
    let json = |arguments: &str| serde_json::from_str::<serde_json::Value>(&workspace.stdout(arguments)).unwrap();
    let stats = json("examples/instance_norm.uf --stats --json");
    assert!(
        stats["nodes_in"] == 1 && stats["nodes_out"] == 13 && stats["ops_out"]["mean"] == 2 && stats["ms"].is_f64()
    );
    let timing = json("bench examples/classifier.uf -i x=examples/features.npy --seconds 0.01 --json");
    assert!(timing["compile_ms"].is_f64() && timing["median_ms"].is_f64());
}

#[test]
fn a_seed_repeats_on_any_number_of_threads() {
    let workspace = Workspace::new();
    workspace.write("noise.uf", "fn main() { y = normal(shape=[50000]) return y }");
    let draw = |flags: &str| workspace.stdout(&format!("run noise.uf {flags}"));
    assert_eq!(draw("--seed 4 --threads 1"), draw("--seed 4 --threads 3"));
    assert_ne!(draw(""), draw(""));
}

#[test]
fn an_op_that_must_be_unrolled_takes_its_size_from_the_inputs() {
    let workspace = Workspace::new();
    workspace.write("det.uf", "fn main(x: f32[order, order]) { y = det(x) return y }");
    let inputs = tensors([("x", floats(&[1.0, 2.0, 3.0, 4.0]).reshape(&[2, 2]))]);
    save_tensors(&inputs, workspace.path("in.safetensors")).unwrap();
    workspace.stdout("run det.uf -i in.safetensors -o out.safetensors");
    let by_library = Program::load(workspace.path("det.uf")).unwrap().run(&inputs).unwrap();
    for outputs in [load_tensors(workspace.path("out.safetensors")).unwrap(), by_library] {
        assert_close(&outputs["y"], &[-2.0], 1e-6);
    }
    assert!(workspace.run("det.uf -o det.onnx").stderr.contains("--dim order="));
}

#[test]
fn an_axis_that_is_an_input_is_fixed_or_taken_from_the_inputs() {
    let workspace = Workspace::new();
    // The second axis is asked for only once the first is known.
    let main = graph(&["x: f32[2, 2]", "axes: i64[1]", "along: i32[]"], &["y", "axes"]);
    workspace.write("m.onnx", main.op("sums = ReduceSum(x, axes)").op("y = CumSum(sums, along)").model(14).0);
    let given = [("x", counting(&[2, 2])), ("axes", Tensor::new(&[1], vec![1i64])), ("along", Tensor::scalar(0i32))];
    save_tensors(&tensors(given), workspace.path("in.safetensors")).unwrap();
    let run = |flags: &str| {
        workspace.stdout(&format!("run m.onnx -i in.safetensors -o out.safetensors {flags}"));
        load_tensors(workspace.path("out.safetensors")).unwrap()
    };
    assert_eq!(
        run(""),
        tensors([("y", floats(&[1.0, 6.0]).reshape(&[2, 1])), ("axes", Tensor::new(&[1], vec![1i64]))])
    );
    assert_eq!(run("--fix axes=0 --fix along=-1")["y"], floats(&[2.0, 6.0]).reshape(&[1, 2]));
    workspace.stdout("check m.onnx -i in.safetensors --grad");

    workspace.write("pass.uf", "fn main(axes: i64[1]) { return axes }");
    workspace.stdout("run pass.uf --fix axes=1 -o axes.npy");
    assert!(workspace.stdout("m.onnx --fix axes=axes.npy --fix along=0").starts_with("fn main(x: f32[2, 2]) {"));
    let flags = ["", "--fix axes=1", "--fix axes=0.5", "--fix axes=0,1", "--fix axis=0", "--fix axes=first"];
    snapshot("command", "fix", &flags.map(|flags| workspace.run(format!("m.onnx {flags}").trim()).stderr).join("\n"));
}

#[test]
fn bad_input_exits_with_1_and_leaves_the_output_alone() {
    let workspace = Workspace::new();
    workspace.write("cut.onnx", &std::fs::read("tests/data/fuzz/mlp.onnx").unwrap()[..9000]);
    workspace.write("pointer.onnx", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n");
    workspace.write("checkpoint.pth", b"PK\x03\x04....");
    workspace.write("old.pdmodel", b"\n\x04");
    workspace.write("empty.onnx", "");
    workspace.write("latin1.uf", b"# caf\xe9");
    workspace.write("model.txt", "fn");
    let failures = [
        "missing.onnx",
        "cut.onnx",
        "pointer.onnx",
        "checkpoint.pth",
        "old.pdmodel",
        "empty.onnx",
        "latin1.uf",
        "model.txt",
        "examples",
        "examples/classifier.uf --keep gem",
        "examples/classifier.uf --dim bacth=2",
        "examples/classifier.uf --shape x=2,3",
        "examples/classifier.uf --grad --wrt w3",
        "run examples/classifier.uf",
        "run examples/classifier.uf -i old.pdmodel",
        "run examples/classifier.uf -i examples/features.npy",
        "run examples/instance_norm.uf -i x=examples/features.npy",
    ];
    let unwritable = [
        "examples/classifier.uf -o out.png",
        "examples/classifier.uf -o nowhere/out.uf",
        "examples/classifier.uf -o out.mlir",
    ];
    let outputs = ["out.uf", "out.mlir", "out.safetensors"];
    let with_output =
        |arguments: &str| format!("{arguments} -o {}", outputs[if arguments.starts_with("run") { 2 } else { 0 }]);
    let mut shown = String::new();
    for arguments in failures.map(with_output).into_iter().chain(unwritable.map(String::from)) {
        outputs.iter().for_each(|name| workspace.write(name, "as it was"));
        let Outcome { status, stdout, stderr } = workspace.run(&arguments);
        assert_eq!((status, stdout.as_str()), (1, ""), "{arguments}");
        assert!(outputs.iter().all(|name| std::fs::read(workspace.path(name)).unwrap() == b"as it was"));
        shown += &format!("$ lower {arguments}\n{stderr}\n");
    }
    snapshot("command", "errors", &shown);
}

#[test]
fn bad_usage_exits_with_2() {
    let workspace = Workspace::new();
    for arguments in [
        "--grad",
        "run",
        "a.uf --wrt x",
        "a.uf --dim n",
        "a.uf --shape x=2,-1",
        "run a.uf --threads 0",
        "bench a.uf --seconds nan",
    ] {
        assert_eq!(workspace.run(arguments).status, 2, "{arguments}");
    }
}

/// A limit on the size of files stands in for a full disk.
#[cfg(unix)]
#[test]
fn a_write_that_fails_half_way_leaves_nothing() {
    let workspace = Workspace::new();
    workspace.write("model.onnx", std::fs::read("tests/data/fuzz/mlp.onnx").unwrap());
    let files = || std::fs::read_dir(workspace.path("")).unwrap().count();
    for name in ["out.uf", "out.onnx", "out.mlir", "out.html"] {
        workspace.write(name, "as it was");
        let before = files();
        let script = format!("trap '' XFSZ; ulimit -f 8; exec \"$0\" model.onnx --dim batch=2 -o {name}");
        let output = Command::new("sh").current_dir(workspace.path("")).args(["-c", &script, LOWER]).output().unwrap();
        assert_eq!((output.status.code(), files()), (Some(1), before), "{name}");
        assert_eq!(std::fs::read(workspace.path(name)).unwrap(), b"as it was");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_sort_without_memory_is_an_error() {
    let workspace = Workspace::new();
    let body = "a = iota(len=12000000) b = neg(a) y = argsort(b, axis=0)";
    workspace.write("sort.uf", format!("fn main() {{ {body} return y }}"));
    // The operand and the result fit in 340 MB, and the keys do not fit beside them.
    let output = Command::new("sh")
        .current_dir(workspace.path(""))
        .args(["-c", "ulimit -v 340000; exec \"$0\" run sort.uf --threads 1", LOWER])
        .output()
        .unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && error.contains("not enough memory"), "{error}");
}

#[test]
fn a_reader_that_stops_early_is_no_error() {
    let workspace = Workspace::new();
    let steps: String = (0..5000).map(|i| format!("v{} = sin(v{i})\n", i + 1)).collect();
    workspace.write("long.uf", format!("fn main(v0: f32[3]) {{ {steps} return v5000 }}"));
    let mut child = workspace.command("long.uf").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn ops_describes_a_composite_by_any_of_its_names() {
    let workspace = Workspace::new();
    assert_eq!(workspace.stdout("ops Celu"), workspace.stdout("ops celu"));
    assert!(workspace.stdout("ops onnx_op").starts_with("onnx_op(operands?..."));
}

#[test]
fn completions_name_the_options() {
    assert!(Workspace::new().stdout("completions bash").contains("--no-simplify"));
}
