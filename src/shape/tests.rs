//! Compares what is simplified and proved about random sizes with plain arithmetic on their values.

use fastrand::Rng;

use super::{Bindings, Dim, Guard, MAX_SIZE, Symbol};

const SIZES: [i64; 8] = [0, 1, 1, 2, 3, 7, 1 << 20, MAX_SIZE];
const ELEMENTS: [i64; 12] = [i64::MIN, -1 << 41, -7, -2, -1, 0, 1, 1, 2, 5, 1 << 41, i64::MAX];
const LITERALS: [i64; 12] = [-3, -1, 0, 1, 1, 2, 2, 3, 4, 6, MAX_SIZE, i64::MAX];
const POINTS: usize = 24;

type OnValues<T> = fn(i64, i64) -> T;

/// A size, and its true value at each point. It has none where it overflows, divides by 0 or cannot broadcast.
#[derive(Clone, Copy)]
struct Sample {
    dim: Dim,
    values: [Option<i64>; POINTS],
}

fn floor_div(a: i64, b: i64) -> Option<i64> {
    Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

fn combine(rng: &mut Rng, a: Sample, b: Sample) -> Sample {
    let (dim, value): (Dim, OnValues<Option<i64>>) = match rng.u8(..9) {
        0 => (a.dim + b.dim, i64::checked_add),
        1 => (a.dim - b.dim, i64::checked_sub),
        2 => (a.dim * b.dim, i64::checked_mul),
        3 => (a.dim / b.dim, floor_div),
        4 => (a.dim % b.dim, |a, b| a.checked_sub(floor_div(a, b)?.checked_mul(b)?)),
        5 => (a.dim.minimum(b.dim), |a, b| Some(a.min(b))),
        6 => (a.dim.maximum(b.dim), |a, b| Some(a.max(b))),
        7 => (a.dim.less_than(b.dim), |a, b| Some((a < b).into())),
        _ => (a.dim.broadcast(b.dim), |a, b| if a == 1 { Some(b) } else { (b == 1 || a == b).then_some(a) }),
    };
    Sample { dim, values: std::array::from_fn(|point| value(a.values[point]?, b.values[point]?)) }
}

/// Random sizes, and the points at which they are known.
fn samples(rng: &mut Rng) -> (Vec<Sample>, [Bindings; POINTS]) {
    let mut points = std::array::from_fn(|_| Bindings::default());
    let mut samples = Vec::new();
    let sizes = ["m", "n"].map(|name| (Symbol::Size(name.into()), &SIZES[..]));
    let elements = [0, 1].map(|index| (Symbol::Element("k".into(), index), &ELEMENTS[..]));
    for (symbol, choices) in sizes.into_iter().chain(elements) {
        let dim = Dim::from(symbol);
        let values = points.each_mut().map(|point: &mut Bindings| {
            let value = *rng.choice(choices)?;
            point.bind(dim.symbols()[0], value);
            Some(value)
        });
        samples.push(Sample { dim, values });
    }
    for _ in 0..3 {
        let literal = *rng.choice(&LITERALS).unwrap();
        samples.push(Sample { dim: literal.into(), values: [Some(literal); POINTS] });
    }
    for _ in 0..10 {
        let [a, b] = [(); 2].map(|()| *rng.choice(&samples).unwrap());
        samples.push(combine(rng, a, b));
    }
    (samples, points)
}

fn seeds() -> std::ops::Range<u64> {
    0..60 * std::env::var("SEEDS").map_or(1, |factor| factor.parse().unwrap())
}

#[test]
fn simplifying_a_size_keeps_its_value() {
    for seed in seeds() {
        let (samples, points) = samples(&mut Rng::with_seed(seed));
        for Sample { dim, values } in samples {
            for (point, expected) in points.iter().zip(values) {
                if let (Some(found), Some(expected)) = (point.apply(dim).known(), expected) {
                    assert_eq!(found, expected, "seed {seed}: {dim} with {point}");
                }
            }
        }
    }
}

/// This holds at every point where the sizes have a value at all, since a model may write any size.
#[test]
fn what_is_proved_holds() {
    let mut proofs = 0;
    for seed in seeds() {
        let (samples, points) = samples(&mut Rng::with_seed(seed));
        let evaluate = |sample: &Sample| (sample.dim, points.each_ref().map(|point| point.apply(sample.dim).known()));
        let evaluated: Vec<_> = samples.iter().map(evaluate).collect();
        for ((a, a_values), (b, b_values)) in itertools::iproduct!(&evaluated, &evaluated) {
            let guards: [(Guard, OnValues<bool>); 3] = [
                (Guard::AtMost(*a, *b), |a, b| a <= b),
                (Guard::Equal(*a, *b), |a, b| a == b),
                (Guard::Stretches(*a, *b), |a, b| a == 1 || a == b),
            ];
            for (guard, holds) in guards {
                let Some(proved) = guard.holds() else { continue };
                for (point, a, b) in itertools::izip!(&points, a_values, b_values) {
                    if let (&Some(a), &Some(b)) = (a, b) {
                        assert_eq!(holds(a, b), proved, "seed {seed}: {guard} with {point}");
                        proofs += 1;
                    }
                }
            }
        }
    }
    assert!(proofs > 0);
}
