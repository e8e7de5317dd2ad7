//! The primitives that move elements. They copy bits, so even a NaN's payload survives.

use itertools::iproduct;

use super::element::binary;
use crate::error::{Result, bail};
use crate::ir::Reduce;
use crate::tensor::{Scalar, Tensor};

fn row_major(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

/// `start + position · strides` for each position of a shape, in row-major order.
fn offsets(shape: &[usize], start: isize, strides: Vec<isize>) -> impl Iterator<Item = usize> {
    let mut position = vec![0; shape.len()];
    let mut offset = start;
    (0..shape.iter().product()).map(move |_: usize| {
        let current = offset as usize;
        for axis in (0..shape.len()).rev() {
            position[axis] += 1;
            offset = offset.wrapping_add(strides[axis]);
            if position[axis] < shape[axis] {
                break;
            }
            position[axis] = 0;
            offset = offset.wrapping_sub(strides[axis].wrapping_mul(shape[axis] as isize));
        }
        current
    })
}

fn offset_of(position: &[usize], strides: &[isize]) -> isize {
    position.iter().zip(strides).map(|(&index, stride)| index as isize * stride).sum()
}

fn assemble(like: &Tensor, shape: &[usize], bytes: Vec<u8>) -> Tensor {
    Tensor::from_bytes(like.dtype(), shape, bytes).expect("a move fills its result")
}

fn take(x: &Tensor, shape: &[usize], indices: impl Iterator<Item = usize>) -> Tensor {
    let size = x.dtype().size();
    let source = &x.bytes()[..];
    let mut bytes = Vec::with_capacity(shape.iter().product::<usize>() * size);
    indices.for_each(|index| bytes.extend_from_slice(&source[index * size..][..size]));
    assemble(x, shape, bytes)
}

fn put(bytes: &mut [u8], x: &Tensor, indices: impl Iterator<Item = usize>) {
    let size = x.dtype().size();
    for (index, element) in indices.zip(x.bytes().chunks(size)) {
        bytes[index * size..][..size].copy_from_slice(element);
    }
}

pub fn transpose(x: &Tensor, permutation: &[usize]) -> Tensor {
    let strides = row_major(x.shape());
    let (shape, strides): (Vec<_>, _) = permutation.iter().map(|&axis| (x.shape()[axis], strides[axis])).unzip();
    if permutation.is_sorted() { x.clone() } else { take(x, &shape, offsets(&shape, 0, strides)) }
}

pub fn broadcast(x: &Tensor, shape: &[usize], axes: &[usize]) -> Tensor {
    let mut strides = vec![0; shape.len()];
    for ((&axis, stride), &size) in axes.iter().zip(row_major(x.shape())).zip(x.shape()) {
        strides[axis] = if size == 1 { 0 } else { stride };
    }
    take(x, shape, offsets(shape, 0, strides))
}

pub fn slice(x: &Tensor, starts: &[usize], shape: &[usize], steps: &[usize]) -> Tensor {
    let strides = row_major(x.shape());
    let stepped = strides.iter().zip(steps).map(|(stride, &step)| stride.wrapping_mul(step as isize)).collect();
    take(x, shape, offsets(shape, offset_of(starts, &strides), stepped))
}

pub fn reverse(x: &Tensor, axes: &[usize]) -> Tensor {
    let mut strides = row_major(x.shape());
    let mut start = 0;
    for &axis in axes {
        start += strides[axis] * (x.shape()[axis] as isize - 1);
        strides[axis] *= -1;
    }
    take(x, x.shape(), offsets(x.shape(), start, strides))
}

pub fn pad(x: &Tensor, value: &Tensor, low: &[usize], shape: &[usize]) -> Tensor {
    let mut bytes = value.bytes().repeat(shape.iter().product());
    let strides = row_major(shape);
    put(&mut bytes, x, offsets(x.shape(), offset_of(low, &strides), strides));
    assemble(x, shape, bytes)
}

pub fn concat(parts: &[Tensor], axis: usize, shape: &[usize]) -> Tensor {
    let blocks: usize = shape[..axis].iter().product();
    let pieces = iproduct!(0..blocks, parts).map(|(block, part)| {
        let len = part.bytes().len() / blocks;
        &part.bytes()[block * len..][..len]
    });
    assemble(&parts[0], shape, pieces.collect::<Vec<_>>().concat())
}

pub fn check_indices(indices: &Tensor, size: usize) -> Result<()> {
    match indices.as_slice::<i64>().iter().find(|&&index| !(0..size as i64).contains(&index)) {
        Some(index) => bail!("the index {index} is out of range for an axis of size {size}"),
        None => Ok(()),
    }
}

/// The element of x that each element of a gather's result comes from.
fn gathered<'a>(x: &[usize], indices: &'a Tensor, axis: usize, batch: usize) -> impl Iterator<Item = usize> + use<'a> {
    let count = |sizes: &[usize]| sizes.iter().product::<usize>();
    let batches = count(&x[..batch]);
    let between = count(&x[batch..axis]);
    let size = x[axis];
    let rest = count(&x[axis + 1..]);
    let picks = count(&indices.shape()[batch..]);
    let indices = indices.as_slice::<i64>();
    iproduct!(0..batches, 0..between, 0..picks, 0..rest)
        .map(move |(b, a, i, r)| ((b * between + a) * size + indices[b * picks + i] as usize) * rest + r)
}

pub fn gather(x: &Tensor, indices: &Tensor, axis: usize, batch: usize, shape: &[usize]) -> Tensor {
    take(x, shape, gathered(x.shape(), indices, axis, batch))
}

pub fn scatter(args: &[Tensor], axis: usize, batch: usize, combine: Option<Reduce>) -> Tensor {
    let x = &args[0];
    let updates = &args[2];
    let targets = gathered(x.shape(), &args[1], axis, batch);
    let Some(op) = combine else {
        let mut bytes = x.bytes().to_vec();
        put(&mut bytes, updates, targets);
        return assemble(x, x.shape(), bytes);
    };
    let mut elements: Vec<Scalar> = x.scalars().collect();
    targets.zip(updates.scalars()).for_each(|(at, update)| elements[at] = binary(op.binary(), elements[at], update));
    Tensor::from_scalars(x.dtype(), x.shape(), elements)
}
