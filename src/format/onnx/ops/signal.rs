//! Fourier transforms, their windows and their filter banks.

use super::attributes::{Flag, Spelt};
use super::node::{Node, one};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::sequence::fourier::{Dft, Stft, cosine_window, mel_filters};
use crate::error::Result;
use crate::ir::Values;
use crate::shape::{Dim, Shape};
use crate::tensor::DType;

attributes! {
    Dft { inverse: "inverse" as Flag, onesided: "onesided" as Flag }
    Stft { onesided: "onesided" as Flag }
}

pub fn declare(ops: &mut Table) {
    ops.op("BlackmanWindow", |n| window(n, &[0.42, -0.5, 0.08]));
    ops.op("DFT", dft).writes(write_dft);
    ops.op("HammingWindow", hamming_window);
    ops.op("HannWindow", |n| window(n, &[0.5, -0.5]));
    ops.op("MelWeightMatrix", mel_weight_matrix);
    ops.op("STFT", stft).writes(write_stft);
}

fn dft<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let axis = match n.version {
        ..20 => n.or("axis", 1)?,
        _ if n.optional(2).is_some() => n.known(n.size(2)?, "an axis")?,
        _ => -2,
    };
    let length = n.optional(1).map(|_| n.size(1)).transpose()?;
    n.call_on(Dft { axis, length, ..Dft::read(n)? }, &[n.optional(0)])
}

fn write_dft<'g>(dft: &Dft, call: KeptCall<'_, 'g>) -> Written<'g> {
    let size = |size: Dim| call.builder().size(size);
    call.finish(call.standard_of(dft).on([Some(call.x()), dft.length.map(size), Some(size(dft.axis.into()))]))
}

fn stft<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let window = n.optional(2);
    // PyTorch leaves out the last axis of a real signal.
    let x = if x.rank() == 2 { x.unsqueeze(&[2]) } else { x };
    let whole = window.map_or(x.shape().get(1).copied().unwrap_or(Dim::ZERO), |window| window.shape().numel());
    let length = if n.optional(3).is_some() { n.size(3)? } else { whole };
    n.call_on(Stft { step: n.size(1)?, length, ..Stft::read(n)? }, &[Some(x), window])
}

fn write_stft<'g>(stft: &Stft, call: KeptCall<'_, 'g>) -> Written<'g> {
    let [step, length] = [stft.step, stft.length].map(|size| Some(call.builder().size(size)));
    call.finish(call.standard_of(stft).on([Some(call.x()), step, call.args.optional("window"), length]))
}

fn output_dtype(n: &Node) -> Result<DType> {
    Ok(n.dtype("output_datatype")?.unwrap_or(DType::F32))
}

fn window<'g>(n: &Node<'_, '_, 'g>, terms: &[f64]) -> Result<Values<'g>> {
    one(cosine_window(n.builder, n.size(0)?, n.flag("periodic", true)?, terms, output_dtype(n)?))
}

fn hamming_window<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [alpha, beta] =
        if n.version < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [n.or("alpha", 0.54)?, n.or("beta", 0.46)?] };
    window(n, &[alpha, -beta])
}

fn mel_weight_matrix<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let [rate, low, high] = [n.input(2)?, n.input(3)?, n.input(4)?].map(|number| number.reshape(Shape::scalar()));
    one(mel_filters(n.size(0)?, n.size(1)?, rate, [low, high]).cast(output_dtype(n)?))
}
