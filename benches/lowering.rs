//! Times the `lower` command: `cargo bench --bench lowering -- [MODEL]..`.
//!
//! For each model it reports the nodes and the `ms` of `--stats`, with and without egg. Without a model it shows how
//! the time from file to file grows with depth, on transformers of up to a million nodes.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

fn lower(model: &Path, flags: &[&str]) -> serde_json::Value {
    let output = Command::new(env!("CARGO_BIN_EXE_lower")).arg(model).args(flags).args(["--stats", "--json"]).output();
    let output = output.expect("the command starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).expect("it prints JSON")
}

fn median(runs: usize, measure: impl Fn() -> f64) -> f64 {
    let mut times: Vec<f64> = (0..runs).map(|_| measure()).collect();
    times.sort_by(f64::total_cmp);
    times[runs / 2]
}

fn passes(model: &Path) {
    println!("{}\n{:<24}{:>10}{:>10}", model.display(), "", "nodes", "ms");
    for flags in [&[][..], &["--no-simplify"], &["--grad"], &["--grad", "--no-simplify"]] {
        let ms = median(21, || lower(model, flags)["ms"].as_f64().expect("ms is a number"));
        println!("{:<24}{:>10}{ms:>10.2}", flags.join(" "), lower(model, flags)["nodes_out"].to_string());
    }
}

/// Layers of attention and a perceptron, with dynamic sizes. They share their weights, so that the file is all graph.
fn transformer(layers: usize) -> String {
    let mut text = String::from("fn main(x0: f32[batch, length, 32], w: f32[32, 32], b: f32[32]) {\n");
    for (i, next) in (0..layers).zip(1..) {
        let layer = format!(
            "n{i} = layer_norm(x{i}, b, b) q{i} = gemm(n{i}, w, b) k{i} = gemm(n{i}, w)
             a{i} = attention(q{i}, k{i}, n{i}, heads=4, kv_heads=4) r{i} = add(x{i}, a{i})
             h{i} = gemm(r{i}, w, b) g{i} = gelu(h{i}) x{next} = add(r{i}, g{i})"
        );
        writeln!(text, "{layer}").expect("a string takes any text");
    }
    text + &format!("return x{layers} }}")
}

fn depth() {
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let [text, model, lowered] = ["model.uf", "model.onnx", "lowered.onnx"].map(|name| folder.path().join(name));
    let [model_name, lowered_name] = [&model, &lowered].map(|path| path.to_str().expect("the path is UTF-8"));
    println!("from ONNX to ONNX, with --grad\n{:>8}{:>10}{:>10}{:>8}", "layers", "nodes", "ms", "growth");
    let mut previous = None;
    for layers in [12, 120, 1200, 12000] {
        std::fs::write(&text, transformer(layers)).expect("the folder is writable");
        lower(&text, &["--no-decompose", "-o", model_name]);
        let flags = ["--grad", "-o", lowered_name];
        let ms = median(5, || {
            let start = Instant::now();
            lower(&model, &flags);
            start.elapsed().as_secs_f64() * 1e3
        });
        let growth = previous.replace(ms).map_or(String::new(), |before| format!("{:.1}", ms / before));
        println!("{layers:>8}{:>10}{ms:>10.1}{growth:>8}", lower(&model, &flags)["nodes_out"].to_string());
    }
}

fn main() {
    let models: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    if models.is_empty() { depth() } else { models.iter().for_each(|model| passes(Path::new(model))) }
}
