//! Seeded random inputs, at sizes that satisfy a graph's guards.

use std::cell::Cell;
use std::ops::Range;

use fastrand::Rng;
use indexmap::IndexMap;
use itertools::Itertools;

use super::CheckOptions;
use crate::error::{Result, ensure, error};
use crate::ir::{Graph, Type};
use crate::shape::{Bindings, Dim, Guard, Symbol};
use crate::tensor::{DType, Scalar, Tensor};

/// How many changes are tried in all, for one set of sizes.
const MAX_ATTEMPTS: usize = 60_000;

/// The largest change that is tried for a symbol.
const MAX_TRIED: i64 = 4096;

/// The most elements of an input that is drawn.
const MAX_DRAWN: usize = 1 << 26;

/// The most steps that loops may take on inputs that are drawn, since those may never meet a loop's condition.
const MAX_STEPS: usize = 20_000;

/// Sizes to try where small ones leave a tensor empty.
const IMAGE_SIZES: [i64; 2] = [32, 224];

type Assignment = IndexMap<&'static Symbol, i64>;

/// A tensor of values drawn evenly from a range. Integers and bools round down.
pub fn draw(random: &mut Rng, dtype: DType, shape: &[usize], range: Range<f64>) -> Tensor {
    let value = |_| range.start + random.f64() * (range.end - range.start);
    let values = (0..shape.iter().product::<usize>()).map(value);
    Tensor::from_scalars(dtype, shape, values.map(|value| if dtype.is_float() { value } else { value.floor() }))
}

/// Counts the steps of a run's loops, and fails past the limit for drawn inputs.
pub fn step_limit() -> impl Fn() -> Result<()> {
    let taken = Cell::new(0);
    move || {
        taken.update(|taken| taken + 1);
        ensure!(taken.get() <= MAX_STEPS, "on random inputs it has not ended after {MAX_STEPS} steps");
        Ok(())
    }
}

/// Sets of inputs: one for a static graph; for a dynamic one, sizes of 1, unequal ones, equal ones, and a mix.
/// Those that `run` refuses are left out.
pub fn trials(
    graph: &Graph,
    options: &CheckOptions,
    run: impl Fn(&[Tensor]) -> Result<()>,
) -> Result<Vec<Vec<Tensor>>> {
    let axes = graph.signature().into_iter().flat_map(|(_, ty)| ty.shape.dims()).flat_map(|dim| dim.symbols());
    let symbols: Vec<_> = axes.chain(graph.size_elements().iter().copied()).unique().collect();
    let assign = |start: &dyn Fn(usize) -> i64| {
        let value = |(at, &symbol): (usize, &&'static Symbol)| match symbol {
            Symbol::Size(_) => (symbol, start(at)),
            Symbol::Signed(_) | Symbol::Element(..) => (symbol, start(at) / 2),
        };
        repair(graph, symbols.iter().enumerate().map(value).collect()).map(|assignment| bind(&assignment))
    };
    let starts: [fn(usize) -> i64; 4] = [|_| 1, |at| 2 + at as i64 % 5, |_| 7, |at| if at % 2 == 0 { 1 } else { 4 }];
    let mut assignments: Vec<_> = starts.iter().filter_map(|start| assign(start)).collect();
    // Strides shrink a small image to nothing, and empty tensors compare equal.
    let is_full = |bindings: &Bindings| {
        graph.nodes().iter().flat_map(|node| node.ty.shape.dims()).all(|&dim| dim == 0 || bindings.apply(dim) != 0)
    };
    if !assignments.iter().any(is_full) {
        assignments
            .extend(IMAGE_SIZES.iter().filter_map(|&size| assign(&|at| if at == 0 { 2 } else { size })).find(is_full));
    }
    let mut random = Rng::with_seed(options.seed);
    let mut trials = Vec::new();
    let mut refusal = error!("no small sizes satisfy the program's guards");
    for bindings in assignments.into_iter().unique() {
        // Indices and labels of 1 may be out of range where 0 is not.
        let runs = [2.0, 1.0].into_iter().find_map(|integers| {
            let inputs = graph.signature().into_iter().map(|(name, ty)| {
                let usual = if ty.dtype.is_float() { -2.0..2.0 } else { 0.0..integers };
                input(&mut random, name, ty, &bindings, options.ranges.get(name).cloned().unwrap_or(usual))
            });
            let tried = inputs.collect::<Result<Vec<_>>>().and_then(|inputs| run(&inputs).map(|()| inputs));
            tried.map_err(|cause| refusal = cause).ok()
        });
        trials.extend(runs);
    }
    match trials.is_empty() {
        true => Err(refusal
            .help("give inputs, or fix sizes")
            .command_help("give inputs with -i, or sizes with --shape and --dim")),
        false => Ok(trials),
    }
}

fn input(random: &mut Rng, name: &str, ty: Type, bindings: &Bindings, range: Range<f64>) -> Result<Tensor> {
    let shape = bindings.sizes(ty.shape)?;
    ensure!(
        shape.iter().product::<usize>() <= MAX_DRAWN,
        "{name:?} is over the limit of 2^26 elements for a random input"
    );
    let drawn = draw(random, ty.dtype, &shape, range);
    if bindings.get(&Symbol::Element(name.into(), 0)).is_none() {
        return Ok(drawn);
    }
    let element = |index| bindings.get(&Symbol::Element(name.into(), index)).map_or(drawn.get(index), Scalar::from);
    Ok(Tensor::from_scalars(ty.dtype, &shape, (0..drawn.numel()).map(element)))
}

fn bind(assignment: &Assignment) -> Bindings {
    let mut bindings = Bindings::default();
    assignment.iter().for_each(|(symbol, &value)| bindings.bind(symbol, value));
    bindings
}

fn holds(guard: Guard, assignment: &Assignment) -> bool {
    guard.map(|dim| dim.substitute(&|symbol| assignment.get(symbol).copied().map(Dim::Known))).holds() == Some(true)
}

/// Mends one broken guard after another, each by the smallest change of one symbol that keeps the earlier ones.
fn repair(graph: &Graph, mut assignment: Assignment) -> Option<Assignment> {
    let guards: Vec<_> = graph.entry_guards().map(|(guard, _)| guard).collect();
    let attempts = Cell::new(MAX_ATTEMPTS);
    loop {
        let Some(broken) = guards.iter().position(|&guard| !holds(guard, &assignment)) else { return Some(assignment) };
        let symbols: Vec<_> = guards[broken].sides().iter().flat_map(|side| side.symbols()).unique().collect();
        let mend = |kept: &[Guard]| {
            let distances = (1..MAX_TRIED).flat_map(|distance| [distance, -distance]);
            distances.cartesian_product(symbols.iter().rev()).find_map(|(change, symbol)| {
                attempts.set(attempts.get().checked_sub(1)?);
                let mut tried = assignment.clone();
                let value = tried.get_mut(symbol)?;
                *value += change;
                let usable = *value >= i64::from(matches!(symbol, Symbol::Size(_)));
                (usable && kept.iter().rev().all(|&guard| holds(guard, &tried))).then_some(tried)
            })
        };
        assignment = mend(&guards[..=broken]).or_else(|| mend(&guards[broken..=broken]))?;
    }
}
