//! `dot` as `MatMul`, and the three roles of `conv` as `Conv` and `ConvTranspose`.

use itertools::{Itertools, izip};

use super::movement::place;
use super::net::{Attribute, Wire};
use crate::ir::{Conv, ConvRole, Dot};
use crate::shape::{Axes, Dim, Shape};

/// An operand and its shape.
pub type Shaped<'n> = (Wire<'n>, Shape);

/// Brings the axes into the order of the groups, and merges each group into one axis.
pub fn grouped<'n>(x: Wire<'n>, shape: Shape, groups: &[&[usize]]) -> Shaped<'n> {
    let order = groups.concat();
    let merged = groups.iter().map(|group| shape.pick(group).numel()).collect();
    (x.transpose(&order).reshape(shape.pick(&order), merged), merged)
}

pub fn dot<'n>(dot: &Dot, (a, a_shape): Shaped<'n>, (b, b_shape): Shaped<'n>, result: Shape) -> Wire<'n> {
    let (rows, columns) = (dot.free(0, a_shape.rank()), dot.free(1, b_shape.rank()));
    // `MatMul` broadcasts a plain matrix over leading axes, so without a batch the rows need no merging.
    let (leading, rows) = if dot.batch[0].is_empty() {
        rows.split_at(rows.len().saturating_sub(1))
    } else {
        (&dot.batch[0][..], &rows[..])
    };
    let left = leading.chunks(1).chain([rows, &dot.contract[0]]).collect_vec();
    let right = dot.batch[1].chunks(1).chain([&dot.contract[1][..], &columns]).collect_vec();
    let ((left, shape), (right, _)) = (grouped(a.promoted(), a_shape, &left), grouped(b.promoted(), b_shape, &right));
    let product = shape.with(shape.rank() - 1, b_shape.pick(&columns).numel());
    left.binary("MatMul", right).reshape(product, result).cast(a.dtype)
}

pub fn conv<'n>(conv: &Conv, a: Shaped<'n>, b: Shaped<'n>, result: Shape) -> Wire<'n> {
    let dtype = a.0.dtype;
    let [a, b] = [a, b].map(|(x, shape)| (x.promoted(), shape));
    let y = match conv.role {
        ConvRole::Output => forward(conv, a, b),
        ConvRole::Input => transposed(conv, a, b, result),
        ConvRole::Filter => filter(conv, a, b),
    };
    y.cast(dtype)
}

/// How far along each axis of x the windows reach, when there are `outputs` of them.
fn reach(conv: &Conv, outputs: &[Dim], kernel: &[Dim]) -> Shape {
    let axes = izip!(outputs, &conv.strides, kernel, &conv.dilations);
    axes.map(|(&outputs, &stride, &kernel, &dilation)| (outputs - 1) * stride + (kernel - 1) * dilation + 1).collect()
}

fn attributes(conv: &Conv, pads: Option<&[usize]>) -> Vec<(&'static str, Attribute)> {
    let always =
        [("dilations", conv.dilations[..].into()), ("group", conv.groups.into()), ("strides", conv.strides[..].into())];
    always.into_iter().chain(pads.map(|pads| ("pads", pads.into()))).collect()
}

fn forward<'n>(conv: &Conv, (x, shape): Shaped<'n>, (w, filter): Shaped<'n>) -> Wire<'n> {
    let reach = reach(conv, &conv.size, &filter[2..]);
    if let Some(pads) = constant_pads(conv, &shape[2..], reach) {
        return x.op("Conv", &[w], &attributes(conv, Some(&pads)));
    }
    let padded = place(x, shape, conv.pads.splice(0..0, &[Dim::ZERO; 2]), reach.splice(0..0, &shape[..2]));
    padded.op("Conv", &[w], &attributes(conv, None))
}

/// The `pads` attribute with which ONNX arrives at the result's size, whatever the dynamic sizes are.
fn constant_pads(conv: &Conv, input: &[Dim], reach: Shape) -> Option<Vec<usize>> {
    let mut pads = conv.pads.known()?;
    for (axis, (&input, &reach, &stride)) in izip!(input, &*reach, &conv.strides).enumerate() {
        // What is left over after the last window must be shorter than a stride.
        let spare = input + pads[axis] - reach;
        let needed = spare.known().map(|spare| (-spare).max(0) as usize);
        let mut candidates = [pads[axis]].into_iter().chain(needed).chain(0..16);
        pads.push(candidates.find(|&high| (spare + high) / stride == 0)?);
    }
    Some(pads)
}

fn transposed<'n>(conv: &Conv, (y, shape): Shaped<'n>, (w, filter): Shaped<'n>, result: Shape) -> Wire<'n> {
    let reach = reach(conv, &shape[2..], &filter[2..]);
    let high = izip!(&*reach, &*conv.pads, &*conv.size).map(|(&reach, &low, &size)| reach - low - size);
    if let Some(pads) = conv.pads.iter().copied().chain(high).collect::<Shape>().known() {
        return y.op("ConvTranspose", &[w], &attributes(conv, Some(&pads)));
    }
    let offsets = conv.pads.map(|pad| -pad).splice(0..0, &[Dim::ZERO; 2]);
    place(y.op("ConvTranspose", &[w], &attributes(conv, None)), reach.splice(0..0, &result[..2]), offsets, result)
}

/// The convolution of x by y, in which the batch plays the channels, and strides and dilations trade places.
fn filter<'n>(conv: &Conv, (x, shape): Shaped<'n>, (y, outputs): Shaped<'n>) -> Wire<'n> {
    let swap: Axes = [1, 0].into_iter().chain(2..shape.rank()).collect();
    let x = match conv.groups {
        1 => (x.transpose(&swap), shape.pick(&swap)),
        groups => {
            let split = shape.splice(1..2, &[groups.into(), shape[1] / groups]);
            let spatial: Axes = (3..split.rank()).collect();
            grouped(
                x.reshape(shape, split),
                split,
                &[&[2][..], &[1, 0]].into_iter().chain(spatial.chunks(1)).collect_vec(),
            )
        }
    };
    let swapped = Conv { strides: conv.dilations.clone(), dilations: conv.strides.clone(), ..conv.clone() };
    forward(&swapped, x, (y.transpose(&swap), outputs.pick(&swap))).transpose(&swap)
}
