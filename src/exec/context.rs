//! What one run gives to its steps: the buffers' addresses, threads, and a way to be stopped.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::threads::{self, Task};
use crate::error::{Result, ensure};
use crate::process::fork;

/// Says whether a run should stop. Only the thread that started the run asks, and it then holds no lock.
pub type ShouldStop<'a> = &'a (dyn Fn() -> bool + Sync);

/// What the caller chooses for one run.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub seed: u64,
    /// What the loops around this step add to the seed of every draw.
    pub salt: u64,
    /// From 1 to the number of cores.
    pub threads: usize,
    pub should_stop: ShouldStop<'a>,
}

impl Settings<'_> {
    pub fn on_threads(threads: usize) -> Self {
        Self { seed: 0, salt: 0, threads, should_stop: &|| false }
    }
}

pub struct Context<'a> {
    /// The address of each buffer.
    pub starts: &'a [*mut u8],
    pub settings: Settings<'a>,
    is_stopped: AtomicBool,
    lineage: u64,
}

// SAFETY: `starts` are addresses only. Whoever writes through one argues that no other task touches that element.
unsafe impl Sync for Context<'_> {}

impl<'a> Context<'a> {
    pub fn new(starts: &'a [*mut u8], settings: Settings<'a>) -> Self {
        Self { starts, settings, is_stopped: false.into(), lineage: fork::lineage() }
    }

    pub fn threads(&self) -> usize {
        self.settings.threads
    }

    /// Shares out numbered tasks. Once the run is stopped, those that have not begun are left out.
    pub fn for_each_task(&self, tasks: usize, task: Task) {
        threads::for_each(tasks, self.settings.threads, &|number, worker| {
            if worker == threads::CALLER {
                self.poll();
            }
            if !self.is_stopped.load(Relaxed) {
                task(number, worker);
            }
        });
    }

    fn poll(&self) {
        // A signal handler that forks leaves the child without the threads that have begun tasks.
        if !self.is_stopped.load(Relaxed) && ((self.settings.should_stop)() || fork::lineage() != self.lineage) {
            self.is_stopped.store(true, Relaxed);
        }
    }

    /// Fails if tasks were left out.
    pub fn check_complete(&self) -> Result<()> {
        ensure!(!self.is_stopped.load(Relaxed), "the run was interrupted");
        Ok(())
    }
}
