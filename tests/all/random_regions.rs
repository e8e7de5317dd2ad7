//! Branches, loops and computed sizes for the random programs.
//!
//! Conditions and counts follow from the signs of the input `c`, so that rounding never changes a program's path.

use fastrand::Rng;
use unfuse::build::{Dim, Expr, Repeat, Values};
use unfuse::{DType, Result, values};

use crate::random_graphs::grow;

/// A value of x's shape, by way of a region or a computed size. `known` starts with the program's inputs.
pub fn region_step<'g>(random: &mut Rng, x: Expr<'g>, known: &[Expr<'g>], depth: u8) -> Expr<'g> {
    let graph = x.builder();
    let signs = known[2].flatten().gt(0.0);
    let count = signs.narrow(0, random.i32(0..3), 3).cast(DType::I64).sum(&[0]);
    let axis = random.usize(..x.rank());
    let seed = random.u64(..);
    // Some random steps after these values. A body may be built more than once, so it draws from a seed of its own.
    let after = |salt: u64, given: &[Expr<'g>]| {
        let mut values = [known, given].concat();
        grow(graph, &mut Rng::with_seed(seed ^ salt), &mut values, 3, depth);
        values[values.len() - 1]
    };
    let total = |y: Expr<'g>| (y.sum(&y.axes()) * 0.1).sin();
    let first = |results: Result<Values<'g>>| results.unwrap()[0];
    match random.u8(..7) {
        0 => first(graph.branch(signs.at(0, random.i32(0..6)), |taken| {
            Ok(values![if taken { x * total(after(1, &[x])) } else { x.tanh() + total(after(2, &[x])) }])
        })),
        1 => {
            let differing = graph.branch(count.gt(1), |taken| Ok(values![after(taken.into(), &[x]).flatten()]));
            x + total(after(3, &[first(differing)]))
        }
        2 | 3 => {
            let rows = x.move_axis(axis, 0);
            let start = graph.scalar(x.dtype(), 0.5).broadcast_to(x.shape().without(&[axis]));
            // A captured matrix, of at most three columns.
            let column = rows.sum(&[0]).flatten();
            let matrix = (column.unsqueeze(&[1]) - column.narrow(0, 0, column.dim(0).minimum(3)) * 2.0).sin() * 0.1;
            let repeat =
                Repeat { reverse: random.bool(), carried: &[start, total(x)], sliced: &[rows], ..Repeat::default() };
            let results = graph.repeat(repeat, |step| {
                let mixed = matrix.dot(step.carried[0].flatten(), [&[], &[]], [&[0], &[0]]);
                let next = (total(mixed) + step.carried[0] * step.slices[0] + step.carried[1]).tanh();
                Ok(values![next, total(after(4, &[next])), next * step.index.cast_like(x)])
            });
            let results = results.unwrap();
            results[2].move_axis(0, axis) + total(results[random.usize(..2)])
        }
        4 => {
            let repeat = Repeat { steps: Some(x.dim(axis)), carried: &[x], ..Repeat::default() };
            first(graph.repeat(repeat, |step| {
                let row = x.gather(step.index, axis, 0);
                Ok(values![step.carried[0].sin() + total(after(5, &[step.carried[0], row]))])
            }))
        }
        5 => {
            let steps = random.bool().then_some(Dim::from(2));
            let repeat = Repeat { steps, conditional: true, carried: &[count.gt(0), x], ..Repeat::default() };
            let results = graph.repeat(repeat, |step| {
                let next = step.carried[1].tanh() + total(after(6, &[step.carried[1]]));
                Ok(values![(step.index + 1).lt(count), next, next.sin()])
            });
            let results = results.unwrap();
            if random.bool() { results[1] } else { results[1] + results[2].sum(&[0]) }
        }
        _ => {
            let kept = count.minimum(x.dim(axis)).to_size("kept");
            let head = x.narrow(axis, 0, kept);
            (head * total(after(7, &[head]))).pad_axis(axis, 0, x.dim(axis) - kept, 0.0)
        }
    }
}
