//! Selecting elements by a mask, and finding the distinct ones.

use std::cmp::Ordering;

use itertools::Itertools;
use ndarray::{ArrayD, Axis, Dimension};

use super::order::order;
use crate::tensor::{Scalar, Tensor};

/// The elements, and the axis to select along. With no axis they are one list.
fn along(x: &Tensor, axis: Option<i64>) -> (ArrayD<Scalar>, Axis) {
    let shape = if axis.is_some() { x.shape().to_vec() } else { vec![x.numel()] };
    let axis = Axis(axis.unwrap_or(0).rem_euclid(shape.len() as i64) as usize);
    (ArrayD::from_shape_vec(shape, x.scalars().collect()).expect("the elements fill the shape"), axis)
}

fn list(numbers: impl IntoIterator<Item = usize>) -> Tensor {
    let numbers = numbers.into_iter().map(|number| number as i64).collect_vec();
    Tensor::new(&[numbers.len()], numbers)
}

fn picked(x: &Tensor, axis: Option<i64>, positions: &[usize]) -> Tensor {
    let (elements, axis) = along(x, axis);
    let parts = elements.select(axis, positions);
    Tensor::from_scalars(x.dtype(), parts.shape(), parts.iter().copied())
}

pub fn non_zero(x: &Tensor) -> Tensor {
    let elements = x.to_array::<f64>();
    let found = elements.indexed_iter().filter(|&(_, &value)| value != 0.0).map(|(at, _)| at).collect_vec();
    let rank = x.shape().len();
    list((0..rank).flat_map(|axis| found.iter().map(move |at| at.slice()[axis]))).reshape(&[rank, found.len()])
}

pub fn compress(x: &Tensor, mask: &Tensor, axis: Option<i64>) -> Tensor {
    let (elements, along) = along(x, axis);
    picked(x, axis, &mask.scalars().take(elements.len_of(along)).positions(|flag| flag.to_f64() != 0.0).collect_vec())
}

pub fn unique(x: &Tensor, axis: Option<i64>, sorted: bool) -> Vec<Tensor> {
    let (elements, along) = along(x, axis);
    let parts = elements.axis_iter(along).collect_vec();
    let compare = |&a: &usize, &b: &usize| {
        let pairs = parts[a].iter().zip(&parts[b]);
        pairs.map(|(&a, &b)| order(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let ranked = (0..parts.len()).sorted_by(compare).collect_vec();
    let mut groups = ranked.chunk_by(|a, b| compare(a, b).is_eq()).collect_vec();
    if !sorted {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; parts.len()];
    for (number, group) in groups.iter().enumerate() {
        group.iter().for_each(|&member| inverse[member] = number);
    }
    let firsts = groups.iter().map(|group| group[0]).collect_vec();
    vec![picked(x, axis, &firsts), list(firsts), list(inverse), list(groups.iter().map(|group| group.len()))]
}
