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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs::read_to_string;
    use std::path::Path;

    /// The limits of the process's own control group and of those above it, in either version.
    fn group_limits() -> Vec<u64> {
        let mut limits = Vec::new();
        for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
            let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
                [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
                _ => continue,
            };
            let read = |group: &Path| read_to_string(format!("{root}{}/{file}", group.display())).ok();
            limits.extend(Path::new(group).ancestors().filter_map(|group| read(group)?.trim().parse::<u64>().ok()));
        }
        limits
    }

    #[test]
    fn the_limit_is_the_least_of_the_machine_and_the_control_groups() {
        let summary = read_to_string("/proc/meminfo").unwrap();
        let bytes = |name: &str| {
            let kibibytes = summary.split(name).nth(1).unwrap().split_whitespace().next().unwrap();
            kibibytes.parse::<u64>().unwrap() << 10
        };
        let of_groups = group_limits().into_iter().filter(|&limit| limit < bytes("MemTotal:")).min();
        assert_eq!(super::limit(), of_groups.or(Some(bytes("MemTotal:") + bytes("SwapTotal:"))));
    }
}
