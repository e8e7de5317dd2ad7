//! How much memory the process may use.

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

use super::fork;

/// Asking the system takes as long as touching a few MiB, so less than this is taken to fit.
const ALWAYS_FITS: usize = 128 << 20;

/// Whether so many bytes could be held at once. Linux would hand out more, and end the process once they are used.
pub fn fits_in_memory(bytes: usize) -> bool {
    bytes < ALWAYS_FITS || isize::try_from(bytes).is_ok() && limit().is_none_or(|limit| bytes as u64 <= limit)
}

/// Whether so many bytes fit, and would be granted now. It is for code whose allocations abort when they fail.
pub fn can_allocate(bytes: usize) -> bool {
    const NOT_WORTH_ASKING: usize = 1 << 20;
    bytes < NOT_WORTH_ASKING || fits_in_memory(bytes) && memmap2::MmapMut::map_anon(bytes).is_ok()
}

/// The bytes of memory and swap, or the limit of the process's control group if there is one.
fn limit() -> Option<u64> {
    let _fork = fork::postpone();
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let installed = Some(system.total_memory()).filter(|&bytes| bytes > 0)?;
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let group = system.process(pid).and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
    let allowed = group.map(|group| group.total_memory).filter(|&bytes| bytes < installed);
    Some(allowed.unwrap_or(installed + system.total_swap()))
}
