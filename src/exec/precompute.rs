//! Takes out of a plan the steps that need not run each time: those that depend on constants, weights and sizes alone, and
//! in a loop's body those that are the same at every step.

use std::sync::Arc;

use super::buffer::{Buffer, Home};
use super::context::Settings;
use super::plan::Plan;
use super::row::Kernels;
use super::step::Step;
use super::translate::{Output, Translation};
use crate::error::Result;
use crate::ir::Graph;

/// The most that one plan precomputes, since every plan keeps its own.
const MAX_BYTES: usize = 64 << 20;

/// Runs the steps on constants now, and makes constants of the buffers that the others read from them.
pub fn precompute(graph: &Graph, translation: &mut Translation, kernels: &Kernels, threads: usize) -> Result<()> {
    let Some(fixed) = split_off(translation, usize::MAX, MAX_BYTES) else { return Ok(()) };
    let ids: Vec<_> = fixed.outputs.iter().map(|output| output.buffer).collect();
    let tensors = Plan::new(fixed, kernels)?.run(graph, &[], Settings::on_threads(threads), &Arc::default())?;
    ids.into_iter().zip(tensors).for_each(|(id, tensor)| translation.buffers[id].home = Home::Constant(tensor));
    Ok(())
}

/// The plan of the steps that read none of the first `changing` inputs. Its outputs become inputs after all `inputs`.
pub fn prelude(
    translation: &mut Translation,
    changing: usize,
    inputs: usize,
    kernels: &Kernels,
) -> Result<Option<Plan>> {
    let Some(fixed) = split_off(translation, changing, usize::MAX / 2) else { return Ok(None) };
    for (output, position) in fixed.outputs.iter().zip(inputs..) {
        translation.buffers[output.buffer].home = Home::Input(position);
    }
    Plan::new(fixed, kernels).map(Some)
}

/// Takes out the steps that depend on none of the first `changing` inputs. Their outputs are what the others read.
fn split_off(translation: &mut Translation, changing: usize, max_bytes: usize) -> Option<Translation> {
    let Translation { buffers, steps, .. } = translation;
    let changes = |buffer: &Buffer| match buffer.home {
        Home::Input(position) => position < changing,
        Home::Output => true,
        Home::Constant(_) | Home::Packed(_) | Home::Temporary => false,
    };
    let mut varies: Vec<bool> = buffers.iter().map(changes).collect();
    let reads_any = |step: &Step, varies: &[bool]| step.buffers().into_iter().any(|buffer| varies[buffer]);
    for step in &*steps {
        let repeats = matches!(step, Step::Routine(call) if call.routine.repeats());
        varies[step.result()] = repeats || reads_any(step, &varies);
    }
    // A buffer may have several writers, as one with padding has. It counts once, and only if none of them varies.
    let mut is_counted = vec![false; buffers.len()];
    let mut bytes = 0;
    for step in &*steps {
        let result = step.result();
        let size = if std::mem::replace(&mut is_counted[result], true) { 0 } else { buffers[result].bytes() };
        varies[result] = bytes + size > max_bytes || reads_any(step, &varies);
        bytes += if varies[result] { 0 } else { size };
    }
    let fixed: Vec<Step> = steps.extract_if(.., |step| !varies[step.result()]).collect();
    if fixed.is_empty() {
        return None;
    }
    let mut own_buffers: Vec<Buffer> = buffers
        .iter()
        .zip(&varies)
        .map(|(buffer, &varies)| match varies {
            true => Buffer { len: 0, home: Home::Temporary, ..*buffer },
            false => buffer.clone(),
        })
        .collect();
    let mut outputs = Vec::new();
    for id in steps.iter().flat_map(Step::buffers) {
        let Buffer { dtype, len, ref mut home } = own_buffers[id];
        if !varies[id] && matches!(home, Home::Temporary) {
            *home = Home::Output;
            outputs.push(Output { buffer: id, dtype, shape: [len][..].into() });
        }
    }
    Some(Translation { buffers: own_buffers, steps: fixed, outputs })
}
