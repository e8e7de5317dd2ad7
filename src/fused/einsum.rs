//! Einstein summation, as one loop over every value of every label.

use indexmap::IndexMap;
use itertools::Itertools;
use ndarray::{ArrayD, Dimension, indices};

use super::matmul::{plus, times};
use crate::tensor::{Scalar, Tensor};

/// Spells a term out, a label for each axis. A letter is its code, and the axes of `...` count up to -1.
fn labels(term: &str, unnamed: usize) -> Vec<i64> {
    let label = |c: char| if c == '.' { (-(unnamed as i64)..0).collect() } else { vec![c as i64] };
    term.replace("...", ".").chars().flat_map(label).collect()
}

pub fn einsum(equation: &str, operands: &[&Tensor]) -> Tensor {
    let equation: String = equation.split_whitespace().collect();
    let mut sides = equation.split("->");
    let spelt =
        |(term, x): (&str, &&Tensor)| labels(term, x.shape().len() - term.chars().filter(|&c| c != '.').count());
    let terms = sides.next().unwrap_or_default().split(',').zip(operands).map(spelt).collect_vec();

    let mut sizes: IndexMap<i64, usize> = IndexMap::new();
    for (&label, &size) in terms.iter().zip(operands).flat_map(|(term, x)| term.iter().zip(x.shape())) {
        let known = sizes.entry(label).or_insert(size);
        *known = if *known == 1 { size } else { *known };
    }
    let stands_once = |label: &i64| terms.iter().flatten().filter(|&other| other == label).count() == 1;
    let result = match sides.next() {
        Some(term) => labels(term, sizes.keys().filter(|&&label| label < 0).count()),
        None => sizes.keys().copied().filter(|label| *label < 0 || stands_once(label)).sorted().collect(),
    };

    let dtype = operands[0].dtype();
    let [zero, one] = [0, 1].map(|n| Scalar::Int(n).cast(dtype));
    let mut y = ArrayD::from_elem(result.iter().map(|label| sizes[label]).collect_vec(), zero);
    for at in indices(sizes.values().copied().collect_vec()) {
        let position = |label: &i64| at.slice()[sizes.get_index_of(label).expect("every label has a size")];
        let element = |(term, x): (&Vec<i64>, &&Tensor)| {
            // An axis of size 1 repeats.
            x.get(term.iter().zip(x.shape()).fold(0, |flat, (label, &size)| flat * size + position(label) % size))
        };
        let total = &mut y[&result.iter().map(position).collect_vec()[..]];
        *total = plus(*total, terms.iter().zip(operands).map(element).fold(one, times));
    }
    Tensor::from_scalars(dtype, y.shape(), y.iter().copied())
}
