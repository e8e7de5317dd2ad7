//! Shares numbered tasks between the calling thread and helpers that the whole process has in common.
//!
//! A step can take a few microseconds, and waking a thread takes longer. So the caller works too and never sleeps, it
//! does not wait for a helper that has not come, and helpers watch for the next job for a while before they park.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::process::{StandardFloatMode, fork};

const WATCH: Duration = Duration::from_micros(300);
const SPINS_PER_CLOCK_READING: usize = 64;

/// The worker that the calling thread is.
pub const CALLER: usize = 0;

/// Takes the number of a task and that of the worker, which no other running task has. It is below both `cores()`
/// and the number of tasks.
pub type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Runs a function on threads that the caller has, each with a number of its own, and returns once all have. The calling
/// thread is among them, as number 0.
pub type Crew = fn(&(dyn Fn(usize) + Sync));

thread_local! {
    static CREW: Cell<Option<Crew>> = const { Cell::new(None) };
}

/// Runs `body`, whose programs then work on this crew and leave our own helpers asleep.
///
/// Two pools that each spin while they wait take the cores from each other. So a host with a pool, such as OpenMP's, lends it.
pub fn with_crew<T>(crew: Crew, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<Crew>);

    impl Drop for Restore {
        fn drop(&mut self) {
            CREW.set(self.0);
        }
    }

    let _restore = Restore(CREW.replace(Some(crew)));
    body()
}

/// The most threads that ever work on a job. It never changes, since plans keep room for so many.
pub fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *fork::get_or_init(&CORES, || thread::available_parallelism().map_or(1, usize::from))
}

/// The threads that a caller gets who asks for so many, or for no number.
pub fn available(asked: Option<usize>) -> usize {
    asked.unwrap_or(usize::MAX).clamp(1, cores())
}

/// The helpers of one process.
#[derive(Default)]
struct Team {
    lineage: u64,
    /// Held by whoever is posting a job.
    helpers: Mutex<Vec<Thread>>,
    job: AtomicPtr<Job<'static>>,
    jobs_posted: AtomicUsize,
    /// The helpers that may have read `job`.
    visitors: AtomicUsize,
    /// A forked child has none of its parent's threads, so it starts a team of its own.
    successor: OnceLock<Box<Team>>,
}

struct Job<'a> {
    task: Task<'a>,
    /// Each worker starts on a share of its own, so that it meets the same data from step to step.
    shares: SmallVec<[Share; 4]>,
    panicked: AtomicBool,
}

#[repr(align(64))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl<'a> Job<'a> {
    fn new(task: Task<'a>, tasks: usize, workers: usize) -> Self {
        let share =
            |worker: usize| Share { next: (tasks * worker / workers).into(), end: tasks * (worker + 1) / workers };
        Self { task, shares: (0..workers).map(share).collect(), panicked: false.into() }
    }

    fn finish(self) {
        assert!(!self.panicked.load(Relaxed), "a task of the executor panicked");
    }

    fn work(&self, worker: usize) {
        let (before, from_own) = self.shares.split_at(worker);
        let drain = |share: &Share| {
            let claimed = std::iter::repeat_with(|| share.next.fetch_add(1, Relaxed));
            claimed.take_while(|&task| task < share.end).for_each(|task| (self.task)(task, worker));
        };
        if catch_unwind(AssertUnwindSafe(|| from_own.iter().chain(before).for_each(drain))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Runs each task once, on at most `threads` threads. While another caller has the helpers, this one works alone.
pub fn for_each(tasks: usize, threads: usize, task: Task) {
    let workers = threads.min(tasks).min(cores());
    if let Some(crew) = CREW.get().filter(|_| workers > 1) {
        let job = Job::new(task, tasks, workers);
        // A number is served once, so a faulty crew cannot make two threads share a worker's memory.
        let served: SmallVec<[AtomicBool; 16]> = (0..workers).map(|_| false.into()).collect();
        crew(&|worker| {
            if served.get(worker).is_some_and(|served| !served.swap(true, Relaxed)) {
                let _mode = StandardFloatMode::enter();
                job.work(worker);
            }
        });
        assert!(served[CALLER].load(Relaxed), "a crew must include the calling thread");
        job.finish();
    } else if workers > 1
        && let team = Team::current()
        && let Ok(mut helpers) = team.helpers.try_lock()
    {
        team.recruit(&mut helpers, workers);
        let job = Job::new(task, tasks, workers);
        team.work_on(&job, &helpers);
        drop(helpers);
        job.finish();
    } else {
        (0..tasks).for_each(|number| task(number, CALLER));
    }
}

impl Team {
    fn current() -> &'static Self {
        static FIRST: OnceLock<Box<Team>> = OnceLock::new();
        let mut slot = &FIRST;
        loop {
            let team = fork::get_or_init(slot, || Box::new(Self { lineage: fork::lineage(), ..Self::default() }));
            if team.lineage == fork::lineage() {
                return team;
            }
            slot = &team.successor;
        }
    }

    /// Starts helpers until there are so many workers, or the system refuses.
    fn recruit(&'static self, helpers: &mut Vec<Thread>, workers: usize) {
        for worker in helpers.len() + 1..workers {
            let builder = thread::Builder::new().name(format!("unfuse-{worker}"));
            let Ok(helper) = builder.spawn(move || self.help(worker)) else { break };
            helpers.push(helper.thread().clone());
        }
    }

    fn work_on(&self, job: &Job, helpers: &[Thread]) {
        self.job.store(std::ptr::from_ref(job).cast_mut().cast(), SeqCst);
        self.jobs_posted.fetch_add(1, SeqCst);
        helpers.iter().take(job.shares.len() - 1).for_each(Thread::unpark);
        job.work(CALLER);
        self.job.store(std::ptr::null_mut(), SeqCst);
        // If a task forked, this may be the child, where the visitors do not exist.
        wait_until(|| self.visitors.load(SeqCst) == 0 || self.lineage != fork::lineage(), thread::yield_now);
    }

    fn help(&self, worker: usize) {
        let _mode = StandardFloatMode::enter();
        let mut seen = 0;
        loop {
            wait_until(|| self.jobs_posted.load(SeqCst) != seen, thread::park);
            seen = self.jobs_posted.load(SeqCst);
            self.visitors.fetch_add(1, SeqCst);
            // SAFETY: the caller keeps its job alive until it has withdrawn it and has then seen no visitor. This
            // thread became a visitor before it read the pointer, so either it reads null or the caller waits for it.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() }.filter(|job| worker < job.shares.len()) {
                job.work(worker);
            }
            self.visitors.fetch_sub(1, SeqCst);
        }
    }
}

/// Spins for a while, and only then rests between looks: a thread that gives up its core may not get it back for
/// milliseconds.
fn wait_until(holds: impl Fn() -> bool, rest: fn()) {
    let mut since = None;
    loop {
        for _ in 0..SPINS_PER_CLOCK_READING {
            if holds() {
                return;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > WATCH {
            rest();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_on_a_worker_that_the_job_has() {
        for round in 0..3000 {
            let (tasks, threads) = (round % 7, 1 + round % 3);
            let runs: Vec<AtomicUsize> = (0..tasks).map(|_| 0.into()).collect();
            for_each(tasks, threads, &|task, worker| {
                assert!(worker < threads.min(tasks));
                runs[task].fetch_add(1, Relaxed);
            });
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_of_any_task_reaches_the_caller() {
        for failing in 0..4 {
            assert!(catch_unwind(|| for_each(4, 2, &|task, _| assert_ne!(task, failing))).is_err());
        }
    }
}
