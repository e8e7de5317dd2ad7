//! Runs, while planning, the steps that depend on constants and weights alone.

use std::sync::Arc;

use super::buffer::{Buffer, Home};
use super::context::Settings;
use super::plan::Plan;
use super::row::Backend;
use super::step::Step;
use super::translate::{Output, Translation};
use crate::error::Result;
use crate::ir::Graph;

/// The most that one plan precomputes, since every plan keeps its own.
const MAX_BYTES: usize = 64 << 20;

/// Takes those steps out, and makes constants of the buffers that the others read from them.
pub fn precompute(graph: &Graph, translation: &mut Translation, backend: Backend, threads: usize) -> Result<()> {
    let Translation { buffers, steps, .. } = translation;
    let mut varies: Vec<bool> = buffers.iter().map(|b| matches!(b.home, Home::Input(_) | Home::Output)).collect();
    let mut bytes = 0;
    for step in &*steps {
        let result = step.result();
        let size = buffers[step.result()].bytes();
        let repeats = matches!(step, Step::Routine(call) if call.routine.repeats());
        varies[result] = repeats || bytes + size > MAX_BYTES || step.buffers().into_iter().any(|buffer| varies[buffer]);
        bytes += if varies[result] { 0 } else { size };
    }
    let fixed: Vec<Step> = steps.extract_if(.., |step| !varies[step.result()]).collect();
    if fixed.is_empty() {
        return Ok(());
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
    let ids: Vec<_> = outputs.iter().map(|output| output.buffer).collect();
    let plan = Plan::new(Translation { buffers: own_buffers, steps: fixed, outputs }, backend)?;
    for (id, tensor) in ids.into_iter().zip(plan.run(graph, &[], Settings::on_threads(threads), &Arc::default())?) {
        buffers[id].home = Home::Constant(tensor);
    }
    Ok(())
}
