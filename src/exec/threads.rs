//! Shares numbered tasks between the calling thread and helpers that the whole process has in common.
//!
//! A step can take a few microseconds, and waking a thread takes longer. So the caller works too and never sleeps, it
//! does not wait for a helper that has not come, and helpers watch for the next job for a while before they park.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

const WATCH: Duration = Duration::from_micros(300);

/// The most threads that ever work on a job.
pub static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// Held by whoever is posting a job.
static HELPERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
static JOB: AtomicPtr<Job<'static>> = AtomicPtr::new(std::ptr::null_mut());
static JOBS_POSTED: AtomicUsize = AtomicUsize::new(0);
/// The helpers that may have read `JOB`.
static VISITORS: AtomicUsize = AtomicUsize::new(0);

/// Takes the number of a task and that of the worker, which no other running task has. It is below both `CORES`
/// and the number of tasks.
type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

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

impl Job<'_> {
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
    let workers = threads.min(tasks).min(*CORES);
    let Some(mut helpers) = (workers > 1).then(|| HELPERS.try_lock().ok()).flatten() else {
        return (0..tasks).for_each(|number| task(number, 0));
    };
    while helpers.len() + 1 < workers {
        let worker = helpers.len() + 1;
        let Ok(helper) = thread::Builder::new().name(format!("unfuse-{worker}")).spawn(move || help(worker)) else {
            break;
        };
        helpers.push(helper.thread().clone());
    }
    let share = |worker: usize| Share { next: (tasks * worker / workers).into(), end: tasks * (worker + 1) / workers };
    let job = Job { task, shares: (0..workers).map(share).collect(), panicked: false.into() };
    JOB.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
    JOBS_POSTED.fetch_add(1, SeqCst);
    helpers.iter().take(workers - 1).for_each(Thread::unpark);
    job.work(0);
    JOB.store(std::ptr::null_mut(), SeqCst);
    wait_until(|| VISITORS.load(SeqCst) == 0, thread::yield_now);
    drop(helpers);
    assert!(!job.panicked.load(Relaxed), "a task of the executor panicked");
}

fn help(worker: usize) {
    let mut seen = 0;
    loop {
        wait_until(|| JOBS_POSTED.load(SeqCst) != seen, thread::park);
        seen = JOBS_POSTED.load(SeqCst);
        VISITORS.fetch_add(1, SeqCst);
        // SAFETY: the caller keeps its job alive until it has withdrawn it and has then seen no visitor. This thread
        // became a visitor before it read the pointer, so either it reads null or the caller waits for it.
        if let Some(job) = unsafe { JOB.load(SeqCst).as_ref() }.filter(|job| worker < job.shares.len()) {
            job.work(worker);
        }
        VISITORS.fetch_sub(1, SeqCst);
    }
}

/// Spins for a while, and only then rests between looks: a thread that gives up its core may not get it back for
/// milliseconds.
fn wait_until(holds: impl Fn() -> bool, rest: fn()) {
    let mut since = None;
    loop {
        for _ in 0..64 {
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
