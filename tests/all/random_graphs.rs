//! Properties of seeded random programs.

use fastrand::Rng;
use unfuse::build::{Builder, Dim, Expr, Shape, concat, select};
use unfuse::{CheckOptions, DType, GradOptions, Program, RunOptions, Sizes, Tensor, Tensors, Type};

use crate::common::{reloaded, seeds};
use crate::random_regions::region_step;

const SIZES: [[usize; 2]; 4] = [[3, 5], [1, 4], [2, 1], [0, 3]];

fn has_regions(seed: u64) -> bool {
    seed % 3 == 2
}

/// A smooth program of layout ops, arithmetic, reductions and dots, with dynamic sizes n and m.
fn program(seed: u64) -> Program {
    let built = Program::build(|graph| {
        let n = Dim::named("n");
        let m = Dim::named("m");
        let random = &mut Rng::with_seed(seed);
        let shapes = [Shape::from([n, m, 4.into()]), Shape::from([m, n]), Shape::from([2, 1, 3])];
        let mut values: Vec<_> = ["a", "b", "c"]
            .iter()
            .zip(shapes)
            .map(|(name, shape)| graph.input(*name, Type::new(DType::F64, shape)))
            .collect();
        let count = random.usize(4..30);
        grow(graph, random, &mut values, count, if has_regions(seed) { 3 } else { 0 });
        Ok(vec![("y", values[values.len() - 1]), ("z", values[random.usize(3..values.len())])])
    });
    built.unwrap_or_else(|error| panic!("seed {seed}: {error}"))
}

/// Adds up to `count` values. `depth` says how deep regions may nest.
pub fn grow<'g>(graph: &'g Builder, random: &mut Rng, values: &mut Vec<Expr<'g>>, count: usize, depth: u8) {
    for _ in 0..count {
        // Mostly the newest value, so that chains form.
        let x = values[if random.u8(..4) > 0 { values.len() - 1 } else { random.usize(..values.len()) }];
        let has_region = depth > 0 && x.rank() > 0 && random.u8(..5) == 0;
        let next = if has_region { region_step(random, x, values, depth - 1) } else { step(graph, random, x, values) };
        let small = |dim: &Dim| dim.known().unwrap_or(6);
        let limit = if depth > 0 { 500 } else { 2000 };
        values.extend(
            Some(next).filter(|next| next.rank() <= 5 && next.shape().iter().map(small).product::<i64>() < limit),
        );
    }
}

fn step<'g>(graph: &'g Builder, random: &mut Rng, x: Expr<'g>, values: &[Expr<'g>]) -> Expr<'g> {
    if x.rank() == 0 {
        return x.broadcast_to([2, 3]);
    }
    let axis = random.usize(..x.rank());
    let shape = x.shape();
    let alike = random
        .choice(values.iter().filter(|other| other.shape() == shape).collect::<Vec<_>>())
        .map_or(x, |other| *other);
    let size = shape[axis];
    let half = shape[axis] / 2;
    match random.u8(..24) {
        0..=3 => {
            let mut order = x.axes();
            random.shuffle(&mut order);
            x.transpose(&order)
        }
        4 => x.merge_axes(axis..(axis + 2).min(x.rank())),
        5 if size % 2 == 0 => x.split_axis(axis, &[2.into(), half]),
        5 | 6 => x.unsqueeze(&[random.usize(..=x.rank())]),
        7 => x.spread(shape.splice(axis..axis, &[values[0].dim(random.usize(..3))]), &[axis]),
        8 => x.narrow(axis, half, size - half),
        9 => x.strided(axis, 0, size.div_ceil(2), 2),
        10 => x.pad_axis(axis, random.i32(0..3), random.i32(0..2), 0.0),
        11 => concat(&[x, alike], axis),
        12 => concat(&[-x.narrow(axis, half, size - half), x.narrow(axis, 0, half)], axis),
        13 => x.reverse(&[axis]),
        14 => x.sum(&[axis]),
        15 => x - x.sum(&[axis]).spread(shape, &[axis]) / 8.0,
        16 => x.tanh(),
        17 => -x * random.choice([1.0, -1.0, 0.3]).unwrap(),
        18 => (x * alike).sin(),
        19 => x + -alike,
        20 => select(!graph.positions(shape, axis).lt(1), x, alike / (x.pow(2.0) + 1.0).sqrt()),
        21 => x.gather(graph.iota(half), axis, 0),
        22 => x.dot(alike, [&[], &[]], [&x.axes()[axis..], &x.axes()[axis..]]).tanh(),
        _ if x.rank() > 1 && axis > 0 => x.dot(alike, [&[axis], &[axis]], [&[0], &[0]]).tanh(),
        _ => x.flatten(),
    }
}

fn fixed([n, m]: [usize; 2]) -> Sizes {
    Sizes::default().dim("n", n).dim("m", m)
}

/// Inputs for a program at these sizes, with NaN and infinities among them if `special`.
fn inputs(program: &Program, sizes: [usize; 2], special: bool, random: &mut Rng) -> Tensors {
    let mut value = || match random.u8(..40) {
        0..3 if special => random.choice([f64::NAN, f64::INFINITY, -f64::INFINITY]).unwrap(),
        _ => random.f64() * 2.0 - 1.0,
    };
    let draw = |(name, ty): (&str, Type)| {
        let shape = ty.shape.known().unwrap();
        (name.to_owned(), Tensor::new(&shape, (0..shape.iter().product()).map(|_: usize| value()).collect()))
    };
    program.specialize(&fixed(sizes)).unwrap().inputs().into_iter().map(draw).collect()
}

/// Changes the program and its gradient at each size, and compares it with the original on the plain evaluator. The
/// changed one runs there too if `fused`, and else on the executor.
fn keeps_results_on(fused: bool, count: u64, change: impl Fn(&Program, [usize; 2]) -> Program) {
    for seed in seeds(count) {
        let forward = program(seed);
        let random = &mut Rng::with_seed(seed);
        for source in [forward.grad(&GradOptions::default()).unwrap(), forward] {
            for sizes in SIZES {
                let changed = change(&source, sizes);
                let inputs = inputs(&source, sizes, seed % 2 == 0, random);
                let run =
                    |program: &Program, fused| program.run_with(&inputs, RunOptions { fused, ..RunOptions::default() });
                let expected = run(&source, true).unwrap();
                let found = run(&changed, fused).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                for ((name, expected), found) in expected.iter().zip(found.values()) {
                    let close = |(a, b): (f64, f64)| {
                        a == b || a.is_nan() && b.is_nan() || (a - b).abs() < 1e-9 * a.abs().min(b.abs()).max(1.0)
                    };
                    let same = expected.shape() == found.shape()
                        && expected.to_vec().into_iter().zip(found.to_vec()).all(close);
                    assert!(
                        same,
                        "seed {seed}, sizes {sizes:?}: {name} is {found:?}, not {expected:?}\n{source}\n{changed}"
                    );
                }
            }
        }
    }
}

fn keeps_results(count: u64, change: impl Fn(&Program, [usize; 2]) -> Program) {
    keeps_results_on(true, count, change);
}

/// The executor also checks the guards that simplifying has left implied.
#[test]
fn the_executor_equals_the_evaluator() {
    keeps_results_on(false, 40, |program, _| program.lower().unwrap());
}

#[test]
fn simplified_equals_unsimplified() {
    keeps_results(120, |program, _| program.lower().unwrap());
}

#[test]
fn static_equals_dynamic() {
    keeps_results(60, |program, sizes| program.specialize(&fixed(sizes)).unwrap().lower().unwrap());
}

#[test]
fn text_round_trip_keeps_results() {
    keeps_results(40, |program, _| reloaded(&program.lower().unwrap(), "saved.uf"));
}

#[test]
fn paddle_round_trip_keeps_results() {
    keeps_results(30, |program, _| reloaded(&program.lower().unwrap(), "saved.json"));
}

#[test]
fn onnx_round_trip_keeps_results() {
    keeps_results(30, |program, _| reloaded(&program.lower().unwrap(), "saved.onnx"));
}

#[test]
fn gradients_match_central_differences() {
    for seed in seeds(60) {
        let options = CheckOptions { grad: Some(GradOptions::default()), ..CheckOptions::default() };
        program(seed).check(&options).unwrap_or_else(|error| panic!("seed {seed}: {error}\n{}", program(seed)));
    }
}

#[test]
fn simplifying_removes_a_tenth_of_the_nodes() {
    let count = |program: &Program| program.op_counts().values().sum::<usize>();
    let gradients =
        seeds(200).filter(|&seed| !has_regions(seed)).map(|seed| program(seed).grad(&GradOptions::default()).unwrap());
    let (before, after) = gradients
        .fold((0, 0), |(before, after), program| (before + count(&program), after + count(&program.lower().unwrap())));
    assert!(after * 10 < before * 9, "{before} nodes became {after}");
}

#[test]
fn one_input_gives_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    for (seed, file) in seeds(20).flat_map(|seed| [(seed, "saved.uf"), (seed, "saved.onnx"), (seed, "saved.json")]) {
        let bytes = || {
            program(seed)
                .grad(&GradOptions::default())
                .unwrap()
                .lower()
                .unwrap()
                .save(folder.path().join(file))
                .unwrap();
            std::fs::read(folder.path().join(file)).unwrap()
        };
        assert_eq!(bytes(), bytes(), "seed {seed}");
    }
}

#[test]
fn simplifying_twice_finds_nothing_more() {
    let count = |program: &Program| program.op_counts().values().sum::<usize>();
    let is_unfinished = |&seed: &u64| {
        let once = program(seed).grad(&GradOptions::default()).unwrap().lower().unwrap();
        count(&once.simplify().unwrap()) < count(&once)
    };
    assert_eq!(seeds(300).filter(is_unfinished).collect::<Vec<_>>(), [0; 0]);
}
