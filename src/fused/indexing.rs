//! Ops that place elements. Each works out, for every element of its result, where that comes from.

use ndarray::{Dimension, indices};

use crate::error::{Result, error};
use crate::tensor::{DType, Scalar, Tensor};

const ZERO: Scalar = Scalar::Int(0);

/// The tensor whose element at each position is `element` of that position.
fn tabulate(dtype: DType, shape: &[usize], element: impl Fn(&[usize]) -> Scalar) -> Tensor {
    Tensor::from_scalars(dtype, shape, indices(shape).into_iter().map(|at| element(at.slice())))
}

fn flat_index(shape: &[usize], at: &[usize]) -> usize {
    shape.iter().zip(at).fold(0, |flat, (size, index)| flat * size + index)
}

fn element(x: &Tensor, at: &[usize]) -> Scalar {
    x.get(flat_index(x.shape(), at))
}

fn checked(index: i128, size: usize) -> Result<usize> {
    let inside = usize::try_from(index).ok().filter(|&index| index < size);
    inside.ok_or_else(|| error!("index {index} is out of range for a size of {size}"))
}

pub fn range(start: &Tensor, step: &Tensor, count: usize) -> Tensor {
    tabulate(start.dtype(), &[count], |at| match (start.get(0), step.get(0)) {
        (Scalar::Int(start), Scalar::Int(step)) => Scalar::Int(start + at[0] as i128 * step),
        (start, step) => Scalar::Float(step.to_f64().mul_add(at[0] as f64, start.to_f64())),
    })
}

/// Each number is a weighted mean of the two ends.
pub fn linspace(start: &Tensor, end: &Tensor, count: usize) -> Tensor {
    let [first, last] = [start, end].map(|bound| bound.get(0).to_f64());
    let gaps = count.saturating_sub(1).max(1) as f64;
    tabulate(start.dtype(), &[count], |at| Scalar::Float((first * (gaps - at[0] as f64) + last * at[0] as f64) / gaps))
}

fn is_on_diagonal(at: &[usize], offset: i64) -> bool {
    at[1] as i64 - at[0] as i64 == offset
}

pub fn eye(shape: &[usize], offset: i64, dtype: DType) -> Tensor {
    tabulate(dtype, shape, |at| is_on_diagonal(at, offset).into())
}

pub fn diagonal_matrix(x: &Tensor, offset: i64, padding: f64) -> Tensor {
    let size = x.numel() + offset.unsigned_abs() as usize;
    let element = |at: &[usize]| if is_on_diagonal(at, offset) { x.get(at[0].min(at[1])) } else { padding.into() };
    tabulate(x.dtype(), &[size, size], element)
}

pub fn diagonal(x: &Tensor, axes: [usize; 2], offset: i64) -> Tensor {
    let [rows, columns] = axes.map(|axis| x.shape()[axis]);
    let cell = |row: usize| Some([row, checked(row as i128 + i128::from(offset), columns).ok()?]);
    let cells: Vec<_> = (0..rows).filter_map(cell).collect();
    let others: Vec<_> = (0..x.shape().len()).filter(|axis| !axes.contains(axis)).collect();
    let shape: Vec<_> = others.iter().map(|&axis| x.shape()[axis]).chain([cells.len()]).collect();
    tabulate(x.dtype(), &shape, |at| {
        let mut source = vec![0; x.shape().len()];
        others.iter().zip(at).for_each(|(&axis, &index)| source[axis] = index);
        axes.into_iter().zip(cells[at[others.len()]]).for_each(|(axis, index)| source[axis] = index);
        element(x, &source)
    })
}

/// An axis may count from the end, and may be listed twice.
pub fn roll(x: &Tensor, shifts: &[i64], axes: &[i64]) -> Tensor {
    if axes.is_empty() {
        return roll(&x.reshape(&[x.numel()]), shifts, &[0]).reshape(x.shape());
    }
    tabulate(x.dtype(), x.shape(), |at| {
        let mut source = at.to_vec();
        for (&axis, &shift) in axes.iter().zip(shifts) {
            let axis = axis.rem_euclid(at.len() as i64) as usize;
            source[axis] = (source[axis] as i128 - i128::from(shift)).rem_euclid(x.shape()[axis] as i128) as usize;
        }
        element(x, &source)
    })
}

pub fn nearest(position: i64, size: i64) -> i64 {
    position.clamp(0, size - 1)
}

pub fn wrapped(position: i64, size: i64) -> i64 {
    position.rem_euclid(size)
}

/// Bounces between the two ends until it is inside.
pub fn reflected(mut position: i64, size: i64) -> i64 {
    while size > 1 && !(0..size).contains(&position) {
        position = if position < 0 { -position } else { 2 * (size - 1) - position };
    }
    nearest(position, size)
}

/// `source` brings a position into an axis of a size. That axis is what the negative amounts leave.
pub fn extend(x: &Tensor, low: &[i64], high: &[i64], source: fn(i64, i64) -> i64) -> Tensor {
    let size = |axis: usize| x.shape()[axis] as i64;
    let shape: Vec<_> = (0..low.len()).map(|axis| (low[axis] + size(axis) + high[axis]) as usize).collect();
    tabulate(x.dtype(), &shape, |at| {
        let along = |(axis, &index): (usize, &usize)| {
            let first = (-low[axis]).max(0);
            let end = size(axis) + high[axis].min(0);
            (first + source(index as i64 - low[axis] - first, end - first)) as usize
        };
        element(x, &at.iter().enumerate().map(along).collect::<Vec<_>>())
    })
}

pub fn center_crop_pad(x: &Tensor, axes: &[usize], sizes: &[usize]) -> Tensor {
    let mut shape = x.shape().to_vec();
    axes.iter().zip(sizes).for_each(|(&axis, &size)| shape[axis] = size);
    tabulate(x.dtype(), &shape, |at| {
        let along = |(axis, &index): (usize, &usize)| {
            let shift = (x.shape()[axis] as i128 - shape[axis] as i128) / 2;
            checked(index as i128 + shift, x.shape()[axis]).ok()
        };
        at.iter().enumerate().map(along).collect::<Option<Vec<_>>>().map_or(ZERO, |source| element(x, &source))
    })
}

pub fn embedding(ids: &Tensor, table: &Tensor, padding: Option<i64>) -> Result<Tensor> {
    let width: usize = table.shape()[1..].iter().product();
    let mut rows = Vec::new();
    for id in ids.scalars().map(i128::from) {
        let row = checked(id, table.shape()[0])?;
        let is_padding = padding.map(i128::from) == Some(id);
        rows.extend((0..width).map(|column| if is_padding { ZERO } else { table.get(row * width + column) }));
    }
    Ok(Tensor::from_scalars(table.dtype(), &[ids.shape(), &table.shape()[1..]].concat(), rows))
}

pub fn update_cache(
    cache: &Tensor,
    update: &Tensor,
    starts: Option<&Tensor>,
    axis: usize,
    circular: bool,
) -> Result<Tensor> {
    let length = cache.shape()[axis];
    let mut elements: Vec<_> = cache.scalars().collect();
    for (mut at, value) in indices(update.shape()).into_iter().zip(update.scalars()) {
        let place = at[axis] as i128 + starts.map_or(0, |starts| starts.get(at[0] % starts.numel()).into());
        at[axis] = checked(if circular { place.rem_euclid(length.max(1) as i128) } else { place }, length)?;
        elements[flat_index(cache.shape(), at.slice())] = value;
    }
    Ok(Tensor::from_scalars(cache.dtype(), cache.shape(), elements))
}

/// The shape that ends where the last window of a pool does. An empty list stands for the default on every axis.
pub fn unpooled_shape(pooled: &[usize], kernel: &[i64], strides: &[i64], pads: &[i64]) -> Vec<usize> {
    let count = pooled.len() - 2;
    let size = |axis: usize| {
        let last_start = (pooled[2 + axis] as i64 - 1) * strides.get(axis).unwrap_or(&1) - pads.get(axis).unwrap_or(&0);
        (last_start + kernel.get(axis).unwrap_or(&1) - pads.get(count + axis).unwrap_or(&0)) as usize
    };
    pooled[..2].iter().copied().chain((0..count).map(size)).collect()
}

pub fn unpool(x: &Tensor, places: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().product();
    let mut elements = vec![ZERO; count];
    for (place, value) in places.scalars().zip(x.scalars()) {
        elements[checked(place.into(), count)?] = value;
    }
    Ok(Tensor::from_scalars(x.dtype(), shape, elements))
}
