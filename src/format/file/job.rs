//! The files of one run of the command, so that no output replaces an input or another output.
//!
//! Only readers and writers know all of them: a model names files beside itself, and so does an export.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

use crate::error::{Result, error};

/// Canonical paths.
#[derive(Default)]
struct Files {
    inputs: FxHashSet<PathBuf>,
    outputs: FxHashSet<PathBuf>,
}

thread_local! {
    static JOB: RefCell<Option<Files>> = const { RefCell::new(None) };
}

/// Does a job that reads all of its files before it writes any. Large files are mapped, so nothing that it reads may
/// outlive it.
pub fn as_one_job<T>(job: impl FnOnce() -> T) -> T {
    JOB.set(Some(Files::default()));
    let outcome = job();
    JOB.set(None);
    outcome
}

pub fn is_running() -> bool {
    JOB.with_borrow(Option::is_some)
}

pub fn note_input(path: &Path) {
    JOB.with_borrow_mut(|job| job.as_mut().map(|files| files.inputs.insert(path.to_owned())));
}

pub fn claim_output(path: &Path) -> Result<()> {
    JOB.with_borrow_mut(|job| {
        let Some(files) = job else { return Ok(()) };
        if files.inputs.contains(path) {
            return Err(error!("it is an input, which writing would replace").help("give the output another name"));
        }
        match files.outputs.insert(path.to_owned()) {
            true => Ok(()),
            false => Err(error!("two outputs would go to this file").help("give one of them another name")),
        }
    })
}
