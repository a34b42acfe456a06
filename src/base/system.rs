//! The cores and the memory that the system lets this process use.

mod numa;
mod performance_cores;

use std::collections::HashSet;
use std::fs::read_to_string;

pub use numa::NumaNode;

/// Whether a thread can be started. In a browser, all the work is done on one.
pub const HAS_THREADS: bool = !cfg!(target_family = "wasm");

/// Returns one thread for each physical core that the process may run on, within its container's
/// quota. A core's second hardware thread shares its multipliers and its memory bandwidth, so it
/// adds little. Where the system tells performance cores from efficiency cores, only the former
/// count, as in llama.cpp: a step ends only when a slow core has finished its last piece.
pub fn default_threads() -> usize {
    let cores = allowed_cores().or_else(performance_cores::count);
    let cores = cores.unwrap_or_else(num_cpus::get_physical);
    cores.clamp(1, logical_cores())
}

/// Counts the hardware threads that the process's affinity and its container's quota allow.
pub fn logical_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn allowed_cores() -> Option<usize> {
    count_cores(&read_to_string("/proc/self/status").ok()?, |cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        read_to_string(path).ok()
    })
}

fn count_cores(status: &str, siblings: impl Fn(usize) -> Option<String>) -> Option<usize> {
    // A processor that is offline has no siblings.
    let cores = allowed_processors(status)?.into_iter().filter_map(siblings);
    Some(cores.collect::<HashSet<_>>().len()).filter(|&count| count > 0)
}

fn allowed_processors(status: &str) -> Option<Vec<usize>> {
    parse_list(word_after(status, "Cpus_allowed_list:")?)
}

/// Reads a list such as `0-3,8`.
fn parse_list(list: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}

/// The bytes that this process can still use without swapping, if the system reports them.
#[cfg(any(windows, target_os = "macos"))]
pub fn free_memory() -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    // On macOS, the crate's "available" memory includes pages that programs are using. What is
    // "used" is their memory, the wired and the compressed, as in Activity Monitor.
    let free = system.total_memory().saturating_sub(system.used_memory());
    Some(free as usize).filter(|_| system.total_memory() > 0)
}

/// The bytes that this process can still use without swapping, if the system reports them.
#[cfg(not(any(windows, target_os = "macos")))]
pub fn free_memory() -> Option<usize> {
    free_memory_from(|path| read_to_string(path).unwrap_or_default())
}

#[cfg(any(test, not(any(windows, target_os = "macos"))))]
fn free_memory_from(read: impl Fn(&std::path::Path) -> String) -> Option<usize> {
    use std::path::Path;

    let number = |text: &str, label: &str| word_after(text, label)?.parse::<usize>().ok();
    let [memory, status, limits, groups] = ["meminfo", "self/status", "self/limits", "self/cgroup"]
        .map(|name| read(&Path::new("/proc").join(name)));
    let mut free = 1024 * number(&memory, "MemAvailable:")?;
    let mut within = |limit: Option<usize>, used: &str| {
        let used = 1024 * number(&status, used).unwrap_or(0);
        free = free.min(limit.map_or(free, |limit| limit.saturating_sub(used)));
    };
    within(number(&limits, "Max data size"), "VmData:");
    within(number(&limits, "Max address space"), "VmSize:");
    for (root, label, file) in [
        ("/sys/fs/cgroup", "0::/", "memory.max"),
        (
            "/sys/fs/cgroup/memory",
            ":memory:/",
            "memory.limit_in_bytes",
        ),
    ] {
        let own = groups.lines().find_map(|line| line.split_once(label));
        for group in Path::new(own.map_or("", |(_, path)| path)).ancestors() {
            let limit = read(&Path::new(root).join(group).join(file));
            within(number(&limit, ""), "RssAnon:");
        }
    }
    Some(free)
}

/// Returns the bytes of data or of address space to which the process is limited, if it is.
pub fn data_limit() -> Option<usize> {
    let limits = read_to_string("/proc/self/limits").ok()?;
    let limit = |label| word_after(&limits, label)?.parse().ok();
    ["Max data size", "Max address space"]
        .into_iter()
        .filter_map(limit)
        .min()
}

/// Lets every ordinary thread go before the calling one, for the rest of its life. It does nothing
/// except on Linux, where a nice value belongs to one thread.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    // SAFETY: it takes no pointer. A failure leaves the priority as it was.
    unsafe {
        libc::nice(10);
    }
}

fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split_whitespace().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_threads_of_a_core_count_once() {
        let siblings = |cpu: usize| (cpu < 16).then(|| format!("{},{}", cpu % 8, cpu % 8 + 8));
        let count = |list: &str| count_cores(&format!("Cpus_allowed_list:\t{list}\n"), siblings);
        let lists = ["0-31", "0-3", "0-1,8-9", "5", "20"];
        assert_eq!(lists.map(count), [Some(8), Some(4), Some(2), Some(1), None]);
    }

    #[test]
    fn the_tightest_limit_on_memory_counts() {
        let free = |data: &str, parent: &str| {
            free_memory_from(
                |path| match path.to_str().unwrap().replace('\\', "/").as_str() {
                    "/proc/meminfo" => "MemAvailable: 90 kB\nSwapFree: 10 kB\n".into(),
                    "/proc/self/status" => "RssAnon: 1 kB\nVmData: 2 kB\n".into(),
                    "/proc/self/limits" => format!("Max data size  {data}  unlimited  bytes\n"),
                    "/proc/self/cgroup" => "0::/slice/own\n".into(),
                    "/sys/fs/cgroup/slice/own/memory.max" => "max\n".into(),
                    "/sys/fs/cgroup/slice/memory.max" => parent.into(),
                    _ => String::new(),
                },
            )
        };
        assert_eq!(free("unlimited", "max"), Some(92_160));
        assert_eq!(free("50000", "max"), Some(47_952));
        assert_eq!(free("50000", "9000"), Some(7_976));
    }
}
