//! Hostile sizes, offsets, indices and callers. Each gets the right result or an error.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use unfuse::build::{Args, Composite, Dim, Values};
use unfuse::{DType, Program, RunOptions, Sizes, Tensor, Type};

use crate::common::{floats, parse, seeds};

/// No formula of these is a size that takes long to fill and still fits in memory.
const HOSTILE: [i64; 10] = [i64::MIN, i64::MIN + 1, -1 << 62, -9, -2, -1, 9, 1 << 61, i64::MAX - 1, i64::MAX];

/// Mostly small, so that many runs succeed.
fn integer(random: &mut Rng) -> i64 {
    if random.u8(..4) == 0 { random.choice(HOSTILE).unwrap() } else { random.i64(0..4) }
}

/// A size in the text form, of the dynamic size `n` and the elements of `k`.
fn size(random: &mut Rng, depth: usize) -> String {
    if depth == 0 || random.u8(..3) == 0 {
        return random.choice(["n", "k[0]", "k[1]", "k[2]", "1", "2"]).unwrap().into();
    }
    let [a, b] = [(); 2].map(|()| size(random, depth - 1));
    match random.u8(..8) {
        0..3 => format!("{}({a}, {b})", random.choice(["broadcast", "min", "max"]).unwrap()),
        _ => format!("({a} {} {b})", random.choice(['+', '-', '*', '/', '%']).unwrap()),
    }
}

const KINDS: usize = 9;

/// One op on `x: f32[n, 3]`, whose attributes are computed sizes.
fn program(kind: usize, random: &mut Rng) -> String {
    let [a, b] = [(); 2].map(|()| size(random, 2));
    let step = random.choice([1, 1, 2, 1i64 << 40]).unwrap();
    let body = match kind {
        0 => format!("y = slice(x, starts=[{a}, 0], shape=[{b}, 3], steps=[{step}, 1])"),
        1 => format!("y = slice(x, starts=[0, {a}], shape=[n, {b}])"),
        2 => format!("y = pad(x, 7.0, low=[{a}, 0], high=[0, {b}])"),
        3 => format!("y = reshape(x, shape=[{a}, {b}])"),
        4 => format!("y = broadcast(x, shape=[{a}, {b}, 3], axes=[1, 2])"),
        5 => format!("s = argsort(x, axis=0) y = slice(s, starts=[{a}, 0], shape=[{b}, 3])"),
        6 => format!("s = slice(x, starts=[{a}, 0], shape=[{b}, 3]) y = gather(s, k, axis={})", random.u8(..2)),
        7 => "u = dot(x, x, contract=[[0], [0]]) y = scatter(x, k, u, axis=0, op=sum)".into(),
        _ => {
            let role = random.choice(["output", "input", "filter"]).unwrap();
            format!("v = reshape(x, shape=[1, 1, 3 * n]) y = conv(v, v, role={role}, size=[{a}], pads=[{b}])")
        }
    };
    format!("fn main(x: f32[n, 3], k: i64[3]) {{ {body} return y }}")
}

#[test]
fn hostile_sizes_offsets_and_indices_give_the_evaluators_result_or_an_error() {
    let mut answered = [0; KINDS];
    let mut refused = [0; KINDS];
    for seed in seeds(900) {
        let random = &mut Rng::with_seed(seed);
        let kind = seed as usize % KINDS;
        let text = program(kind, random);
        let Ok(program) = Program::parse(&text) else { continue };
        for _ in 0..8 {
            let n = random.usize(..5);
            let x = Tensor::new(&[n, 3], (0..3 * n).map(|_| f32::from(random.i8(-9..9))).collect());
            let inputs = [x, Tensor::new(&[3], (0..3).map(|_| integer(random)).collect())];
            let run = |fused| program.call(&inputs, RunOptions { fused, ..RunOptions::default() });
            match (run(false), run(true)) {
                (Ok(found), Ok(expected)) => {
                    let values = |outputs: &[Tensor]| (outputs[0].shape().to_vec(), outputs[0].to_vec::<f64>());
                    assert_eq!(values(&found), values(&expected), "seed {seed}: {text} on {inputs:?}");
                    answered[kind] += 1;
                }
                (Err(_), Err(_)) => refused[kind] += 1,
                // The evaluator stores no padding.
                (Err(error), Ok(_)) if text.contains("conv") && is_about_room(&error) => {}
                outcomes => panic!("seed {seed}: {text} on {inputs:?} gives {outcomes:?}"),
            }
        }
    }
    assert!(!answered.contains(&0) && !refused.contains(&0), "of each kind, {answered:?} ran and {refused:?} did not");
}

fn is_about_room(error: &unfuse::Error) -> bool {
    ["over the limit", "not enough memory"].iter().any(|cause| error.to_string().contains(cause))
}

#[test]
fn a_negative_offset_is_an_error() {
    let offset = "broadcast(k[0], k[1])";
    for op in [format!("slice(x, starts=[{offset}], shape=[2])"), format!("pad(x, 0.0, low=[{offset}], high=[4])")] {
        let program = parse(&format!("fn main(x: f32[4], k: i64[2]) {{ y = {op} return y }}"));
        let error = program.call(&[floats(&[1.0; 4]), Tensor::new(&[2], vec![-2i64; 2])], RunOptions::default());
        let message = error.unwrap_err().to_string();
        assert!(message.contains(&format!("must satisfy 0 <= {offset}, but they give k[0] = -2")), "{message}");
    }
}

#[test]
fn the_first_bad_index_is_named_on_any_threads() {
    let program = parse("fn main(x: f32[4], i: i64[n]) { y = gather(x, i, axis=0) return y }");
    let indices = (0..200_000).map(|position| if position < 77_777 { 3 } else { position }).collect::<Vec<i64>>();
    let inputs = [floats(&[1.0; 4]), Tensor::new(&[indices.len()], indices)];
    for threads in [Some(1), None] {
        let error = program.call(&inputs, RunOptions { threads, ..RunOptions::default() }).unwrap_err();
        assert!(error.to_string().ends_with("the index 77777 is out of range for an axis of size 4"), "{error}");
    }
}

#[test]
fn an_empty_input_may_not_have_a_size_over_the_limit() {
    let program = parse("fn main(x: f32[m, n]) { y = neg(x) return y }");
    let error = program.call(&[Tensor::new(&[0, 1 << 50], Vec::<f32>::new())], RunOptions::default()).unwrap_err();
    assert!(error.to_string().contains("over the limit of 2^40"), "{error}");
}

#[test]
#[should_panic = "the elements must fill the shape"]
fn a_shape_whose_product_wraps_is_not_empty() {
    Tensor::new(&[1 << 32, 1 << 32], Vec::<f32>::new());
}

#[test]
fn tensors_need_no_alignment() {
    let shifted = |tensor: Tensor| {
        let bytes = bytes::Bytes::from([&[0], &tensor.bytes()[..]].concat()).slice(1..);
        Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes).unwrap()
    };
    let program = parse(
        "fn main(x: f64[40, 40], i: i64[40]) {
            a = gather(x, i, axis=1) b = dot(x, x, contract=[[1], [0]]) c = argsort(x, axis=1) d = argmax(x, axis=1)
            e = scatter(x, i, x, axis=0, op=sum) f = exp(x)
            return a, b, c, d, e, f
        }",
    );
    let x = Tensor::new(&[40, 40], (0..1600).map(|n| f64::from(n % 13)).collect());
    let inputs = [x, Tensor::new(&[40], (0..40i64).rev().collect())];
    let run = |inputs: &[Tensor]| program.call(inputs, RunOptions::default()).unwrap();
    assert_eq!(run(&inputs.clone().map(shifted)), run(&inputs));
}

unfuse::composite! {
    /// Declares a longer result than its rule gives.
    struct Boaster: "boaster"("x") {}
}

impl Composite for Boaster {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> unfuse::Result<Values<'g>> {
        Ok(unfuse::values![-args.get(0)])
    }

    fn infer(&self, _: Args) -> unfuse::Result<Vec<Type>> {
        Ok(vec![Type::new(DType::F32, [1 << 20])])
    }

    fn samples(&self) -> &[&str] {
        &[]
    }
}

#[test]
fn a_composite_whose_types_disagree_with_its_rule_does_not_run() {
    let program = Program::build(|graph| {
        let x = graph.input("x", Type::new(DType::F32, [2]));
        Ok(vec![("y", graph.call(Boaster {}, &[Some(x)])?[0].sum(&[0]))])
    });
    let error = program.unwrap().call(&[floats(&[1.0, 2.0])], RunOptions::default()).unwrap_err();
    assert_eq!(error.to_string(), "the rule for boaster must give f32[1048576], but it gives f32[2]");
}

#[test]
fn an_interrupted_run_stops_and_the_program_runs_again() {
    let program = parse("fn main(x: f32[n]) { a = exp(x) b = scan(a, op=sum, axis=0) y = log(b) return y }");
    let inputs = [floats(&vec![0.5; 1 << 17])];
    let options = RunOptions { threads: Some(1), ..RunOptions::default() };
    let expected = program.call(&inputs, options).unwrap();
    let asked = AtomicUsize::new(0);
    let error = program.call_interruptible(&inputs, options, &|| asked.fetch_add(1, Relaxed) == 2).unwrap_err();
    assert_eq!((error.to_string().as_str(), asked.into_inner()), ("the run was interrupted", 3));
    assert_eq!(program.call(&inputs, options).unwrap(), expected);
}

#[test]
fn thousands_of_dynamic_sizes_each_get_their_own_value() {
    let names: Vec<String> = (0..3000).map(|number| format!("x{number}")).collect();
    let program = Program::build(|graph| {
        let inputs = names.iter().map(|name| graph.input(name, Type::new(DType::F32, [Dim::named(name)])));
        let sizes: Vec<Dim> = inputs.map(|input| input.dim(0)).collect();
        Ok(vec![("sizes", graph.sizes(sizes))])
    })
    .unwrap();
    let expected: Vec<i64> = (0..3000).map(|number| number % 7).collect();
    let inputs: Vec<Tensor> = expected.iter().map(|&size| floats(&vec![0.0; size as usize])).collect();
    let fixed =
        names.iter().zip(&expected).fold(Sizes::default(), |sizes, (name, &size)| sizes.dim(name, size as usize));
    for program in [program.specialize(&fixed).unwrap(), program] {
        assert_eq!(program.call(&inputs, RunOptions::default()).unwrap()[0].as_slice::<i64>(), expected);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_caller_that_flushes_denormals_gets_the_same_results_and_keeps_its_mode() {
    /// Sets MXCSR, and gives its old value.
    fn swap_mode(mode: u32) -> u32 {
        let mut old = 0u32;
        // SAFETY: it writes only `old`, and the test computes nothing of its own in the new mode.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode) };
        old
    }
    const FLUSHING: u32 = 0x9FC0;
    let program = parse("fn main(x: f32[n]) { y = add(x, x) return y }");
    let inputs = [floats(&vec![f32::from_bits(3); 1 << 18])];
    let standard = swap_mode(FLUSHING);
    let outputs = program.call(&inputs, RunOptions::default());
    assert_eq!(swap_mode(standard), FLUSHING);
    assert!(outputs.unwrap()[0].as_slice::<f32>().iter().all(|y| y.to_bits() == 6));
}
