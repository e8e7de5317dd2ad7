//! Keeps `fork` from copying a lock that another thread holds: in the child, nobody would ever release it.
//!
//! Every lock that threads share, a `OnceLock` included, is taken through this module or after [`postpone`].
//! A fork then waits until the other threads have left such code. It may hold Python's GIL while it waits,
//! so that code must never call into Python.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

/// The number of threads that postpone forks, plus `FORKING` while one is about to fork.
static STATE: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = 1 << (usize::BITS - 1);
static LINEAGE: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// How many [`Postponement`]s this thread has. Only the outermost counts in `STATE`.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// While it lives, no other thread forks.
#[must_use]
pub struct Postponement(PhantomData<*const ()>);

#[inline]
pub fn postpone() -> Postponement {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        #[cfg(unix)]
        handlers::register();
        while STATE.fetch_add(1, Acquire) & FORKING != 0 {
            STATE.fetch_sub(1, Release);
            wait_until(|| STATE.load(Relaxed) & FORKING == 0);
        }
    }
    Postponement(PhantomData)
}

impl Drop for Postponement {
    #[inline]
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            STATE.fetch_sub(1, Release);
        }
    }
}

/// [`OnceLock::get_or_init`], which no fork finds half done.
#[inline]
pub fn get_or_init<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let _fork = postpone();
        cell.get_or_init(make)
    })
}

/// Runs `action` under a lock that no fork finds held. A panic under the lock must leave the value usable.
#[inline]
pub fn with_lock<T, R>(mutex: &Mutex<T>, action: impl FnOnce(&mut T) -> R) -> R {
    let _fork = postpone();
    action(&mut mutex.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A number that is new in each forked child, from the first [`postpone`] on.
#[inline]
pub fn lineage() -> u64 {
    LINEAGE.load(Relaxed)
}

#[cold]
fn wait_until(holds: impl Fn() -> bool) {
    const PAUSE: Duration = Duration::from_micros(50);
    while !holds() {
        std::thread::sleep(PAUSE);
    }
}

#[cfg(unix)]
mod handlers {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
    use std::time::Instant;

    use super::{DEPTH, FORKING, LINEAGE, STATE, lineage, wait_until};

    /// A `Once` would itself be a lock that a fork could copy.
    #[inline]
    pub fn register() {
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.load(Relaxed) && !REGISTERED.swap(true, Relaxed) {
            // SAFETY: the handlers neither allocate nor unwind, and take none of the C library's locks.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        }
    }

    fn own_share() -> usize {
        DEPTH.get().min(1)
    }

    extern "C" fn before() {
        wait_until(|| STATE.fetch_or(FORKING, Acquire) & FORKING == 0);
        wait_until(|| STATE.load(Acquire) == FORKING + own_share());
    }

    extern "C" fn in_parent() {
        STATE.fetch_and(!FORKING, Release);
    }

    extern "C" fn in_child() {
        let identity = (lineage(), std::process::id(), Instant::now());
        LINEAGE.store(BuildHasherDefault::<DefaultHasher>::new().hash_one(identity), Relaxed);
        STATE.store(own_share(), Release);
    }
}
