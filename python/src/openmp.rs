//! PyTorch's OpenMP threads as the executor's crew. They spin for milliseconds after each of its ops, so ours could not run.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;

type Work<'a> = &'a (dyn Fn(usize) + Sync);
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type ThreadNumber = unsafe extern "C" fn() -> c_int;

static RUNTIME: OnceLock<(Parallel, ThreadNumber)> = OnceLock::new();

/// Finds the runtime that a loaded library is linked to, and says whether there is one.
#[cfg(unix)]
pub fn adopt(library: &Path) -> bool {
    use std::os::unix::ffi::OsStrExt;

    let Ok(path) = std::ffi::CString::new(library.as_os_str().as_bytes()) else { return false };
    // SAFETY: nothing is loaded anew, the handle is never closed, and every OpenMP runtime gives these names these types.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find = |name: &std::ffi::CStr| (!handle.is_null()).then(|| libc::dlsym(handle, name.as_ptr()));
        let found = [c"GOMP_parallel", c"omp_get_thread_num"].map(|name| find(name).filter(|found| !found.is_null()));
        let [Some(parallel), Some(number)] = found else { return false };
        let parallel = std::mem::transmute::<*mut c_void, Parallel>(parallel);
        RUNTIME.get_or_init(|| (parallel, std::mem::transmute::<*mut c_void, ThreadNumber>(number)));
    }
    true
}

#[cfg(not(unix))]
pub fn adopt(_library: &Path) -> bool {
    false
}

/// Runs `body` with the adopted runtime's threads, if there is one.
pub fn with_its_threads<T>(body: impl FnOnce() -> T) -> T {
    if RUNTIME.get().is_some() { unfuse::with_crew(in_parallel, body) } else { body() }
}

/// The team has PyTorch's own size, whatever the work needs: a smaller one would end threads that it must then start again.
fn in_parallel(mut work: Work) {
    const DEFAULT_TEAM: c_uint = 0;

    extern "C" fn member(work: *mut c_void) {
        let (_, number) = RUNTIME.get().expect("a runtime was adopted");
        // SAFETY: the pointer is to `work` below, which outlives the team.
        unsafe { (*work.cast::<Work>())(number() as usize) }
    }

    let (parallel, _) = RUNTIME.get().expect("a runtime was adopted");
    // SAFETY: it calls `member` on each thread of the team, and returns when all have returned.
    unsafe { parallel(member, (&raw mut work).cast(), DEFAULT_TEAM, 0) }
}
