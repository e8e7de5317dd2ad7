//! Times warm calls of lowered kernels, forward and with gradients: `cargo bench --bench run [-- NAME..]`.

use std::time::{Duration, Instant};

use unfuse::{DType, GradOptions, Program, Result, RunOptions, Tensor, Type};

const IMAGE: &str = "x: f32[8, 64, 56, 56], scale: f32[64], bias: f32[64]";

/// A name, the inputs, and the call that gives `y`.
const KERNELS: [(&str, &str, &str); 17] = [
    ("instance_norm", IMAGE, "y, _m, _r = instance_norm(x, scale, bias)"),
    ("group_norm", IMAGE, "y, _m, _v = group_norm(x, scale, bias, groups=32)"),
    ("layer_norm", "x: f32[4096, 768], scale: f32[768], bias: f32[768]", "y, _m, _r = layer_norm(x, scale, bias)"),
    ("log_softmax", "x: f32[4096, 1024]", "y = log_softmax(x)"),
    ("cross_entropy", "x: f32[512, 32000], labels: i64[512]", "y, _p = cross_entropy(x, labels)"),
    ("gelu", "x: f32[4096, 3072]", "y = gelu(x)"),
    ("log_sigmoid", "x: f32[4096, 1024]", "y = log_sigmoid(x)"),
    ("celu", "x: f32[4096, 1024]", "y = celu(x, alpha=1.5)"),
    ("prelu", "x: f32[8, 64, 56, 56], slope: f32[64, 1, 1]", "y = prelu(x, slope)"),
    (
        "small_instance",
        "x: f32[2, 16, 8, 8], scale: f32[16], bias: f32[16]",
        "y, _m, _r = instance_norm(x, scale, bias)",
    ),
    ("small_layer", "x: f32[8, 768], scale: f32[768], bias: f32[768]", "y, _m, _r = layer_norm(x, scale, bias)"),
    ("dot_large", "x: f32[512, 768], w: f32[768, 3072]", "y = dot(x, w, contract=[[1], [0]])"),
    ("dot_medium", "x: f32[128, 384], w: f32[384, 384]", "y = dot(x, w, contract=[[1], [0]])"),
    // A thousand steps, so that milliseconds read as microseconds for each.
    ("loop_scalar", "x: f32[]", "y = loop(steps=1000) for (a = x) { b = mul(a, 0.999) return b }"),
    (
        "loop_stacking",
        "xs: f32[1000, 16], x: f32[16]",
        "_, y = loop() for (a = x, b in xs) { c = add(a, b) return c, c }",
    ),
    (
        "loop_branching",
        "xs: f32[1000], x: f32[]",
        "y = loop() for (a = x, b in xs) {
          c = compare(b, 0.0, op=lt)
          d = if(c) { e = add(a, b) return e } else { f = mul(a, b) return f }
          return d
        }",
    ),
    ("loop_lstm", "x: f32[1000, 1, 16], w: f32[1, 64, 16], r: f32[1, 64, 16]", "y = lstm(x, w, r)"),
];

fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    println!("{:<16}{:>12}{:>12}", "median ms", "forward", "gradient");
    for (name, inputs, call) in KERNELS {
        if names.is_empty() || names.iter().any(|wanted| name.contains(wanted)) {
            let forward = Program::parse(&format!("fn main({inputs}) {{ {call} return y }}"))?;
            let gradient = forward.grad(&GradOptions::default())?;
            println!("{name:<16}{:>12.5}{:>12.5}", median_ms(&forward)?, median_ms(&gradient)?);
        }
    }
    Ok(())
}

fn median_ms(program: &Program) -> Result<f64> {
    let inputs: Vec<Tensor> = program.inputs().into_iter().map(|(_, ty)| sample(ty)).collect::<Result<_>>()?;
    program.call(&inputs, RunOptions::default())?;
    let mut times = Vec::new();
    let start = Instant::now();
    while times.len() < 15 || start.elapsed() < Duration::from_millis(300) {
        let call = Instant::now();
        program.call(&inputs, RunOptions::default())?;
        times.push(call.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64() * 1e3)
}

/// Random elements that start at a cache line, as those of the frameworks do.
fn sample(ty: Type) -> Result<Tensor> {
    let shape = ty.shape.known().expect("the sizes are fixed");
    let mut rng = fastrand::Rng::with_seed(0);
    let len = shape.iter().product::<usize>() * ty.dtype.size();
    let mut pages = memmap2::MmapMut::map_anon(len)?;
    match ty.dtype {
        DType::F32 => bytemuck::cast_slice_mut(&mut pages).fill_with(|| rng.f32() * 8.0 - 4.0),
        _ => bytemuck::cast_slice_mut(&mut pages).fill_with(|| rng.i64(0..1000)),
    }
    Tensor::from_bytes(ty.dtype, &shape, bytes::Bytes::from_owner(pages))
}
