//! Reads `/proc`. A process can vanish at any moment, so everything here may come back empty.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use weft_proto::State;

fn text(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
}

fn numbered(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Every process.
pub fn pids() -> Vec<u32> {
    numbered("/proc")
}

/// A process's threads.
pub fn tids(pid: u32) -> Vec<u32> {
    numbered(&format!("/proc/{pid}/task"))
}

/// A thread's line of statistics.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct Stat {
    /// Its name, of at most 15 bytes.
    pub name: String,
    /// Its scheduler state.
    pub state: State,
    /// Its process's parent.
    pub parent: u32,
    /// Whether it is one of the kernel's own.
    pub kernel_thread: bool,
    /// Its minor and major page faults.
    pub faults: (u64, u64),
    /// How many threads its process has.
    pub threads: u32,
    /// When it was made, in clock ticks since boot.
    pub birth_ticks: u64,
    /// The CPU that it last ran on.
    pub cpu: u32,
}

impl Stat {
    /// That of the thread `tid` of the process `pid`.
    pub fn read(pid: u32, tid: u32) -> Option<Self> {
        Self::parse(&text(pid, &format!("task/{tid}/stat")))
    }

    fn parse(line: &str) -> Option<Self> {
        const PF_KTHREAD: u64 = 0x0020_0000;
        // The name may hold anything, brackets too.
        let (name, rest) = line.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        let field = |number: usize| fields.get(number - 3)?.trim().parse::<u64>().ok();
        let state = match *fields.first()? {
            "R" => State::Running,
            "D" => State::Uninterruptible,
            "Z" | "X" => State::Dead,
            _ => State::Sleeping,
        };
        Some(Self {
            name: name.into(),
            state,
            parent: field(4)? as u32,
            kernel_thread: field(9)? & PF_KTHREAD != 0,
            faults: (field(10)?, field(12)?),
            threads: field(20)? as u32,
            birth_ticks: field(22)?,
            cpu: field(39)? as u32,
        })
    }
}

/// Converts the clock ticks that `/proc` counts in.
pub fn ticks_to_ns(ticks: u64) -> u64 {
    ticks.saturating_mul(1_000_000_000 / rustix::param::clock_ticks_per_second())
}

/// The CPU time of all the threads that `pid` has had.
pub fn cpu_time(pid: u32) -> Option<u64> {
    let stat = text(pid, "stat");
    let times = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    times.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<_>>().map(ticks_to_ns)
}

/// The time for which the CPUs have not been idle, up to a constant. The kernel times idleness, and only samples the rest.
pub fn busy_time() -> Option<u64> {
    let stat = fs::read_to_string("/proc/stat").ok()?;
    let cpus = stat.lines().skip(1).filter(|line| line.starts_with("cpu")).count() as u64;
    let idle_and_iowait = stat.split_whitespace().skip(4).take(2);
    let idle: u64 = idle_and_iowait.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<_>>()?;
    let now =
        std::time::Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Monotonic)).ok()?;
    Some((now.as_nanos() as u64 * cpus).saturating_sub(ticks_to_ns(idle)))
}

/// Whether any thread of `pid` can still run.
pub fn is_alive(pid: u32) -> bool {
    Stat::read(pid, pid).is_some_and(|stat| stat.state != State::Dead || stat.threads > 1)
}

/// The user that owns `pid`. One that has changed its user, or hides its memory, counts as root's.
pub fn owner(pid: u32) -> Option<u32> {
    fs::metadata(format!("/proc/{pid}/environ")).ok().map(|file| file.uid())
}

/// `roots` and all their descendants, parents first.
pub fn with_descendants(roots: &[u32]) -> Vec<u32> {
    let parents: Vec<_> =
        pids().into_iter().filter_map(|pid| Some((pid, Stat::read(pid, pid)?.parent))).collect();
    let mut found = Vec::new();
    let mut pending = std::collections::VecDeque::from(roots.to_vec());
    while let Some(pid) = pending.pop_front() {
        if !found.contains(&pid) && pid != std::process::id() {
            found.push(pid);
            pending.extend(parents.iter().filter(|(_, parent)| *parent == pid).map(|(child, _)| child));
        }
    }
    found
}

/// The children of all a process's threads.
pub fn children(pid: u32) -> Vec<u32> {
    let lists: String = tids(pid).into_iter().map(|tid| text(pid, &format!("task/{tid}/children"))).collect();
    lists.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// The path of its executable.
pub fn program(pid: u32) -> std::path::PathBuf {
    fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default()
}

/// The value of `name` in a thread's status file.
pub fn status(pid: u32, tid: u32, name: &str) -> Option<String> {
    let status = text(pid, &format!("task/{tid}/status"));
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

/// A thread's id in its own PID namespace.
pub fn innermost_id(pid: u32, tid: u32) -> Option<u32> {
    status(pid, tid, "NSpid")?.split_whitespace().last()?.parse().ok()
}

/// The recorder's id for the thread of `pid` that calls itself `own_tid`.
pub fn translate_tid(pid: u32, own_tid: u32) -> Option<u32> {
    tids(pid).into_iter().find(|&tid| innermost_id(pid, tid) == Some(own_tid))
}

/// Whether `pid` lives in a PID namespace below the recorder's.
pub fn is_in_inner_namespace(pid: u32) -> bool {
    status(pid, pid, "NSpid").is_some_and(|ids| ids.split_whitespace().count() > 1)
}

/// A process's arguments.
pub fn command(pid: u32) -> Vec<String> {
    const MOST: usize = 256;
    text(pid, "cmdline")
        .split_terminator('\0')
        .take(MOST)
        .map(|arg| arg.chars().take(4096).collect())
        .collect()
}

/// The environment that it started with.
pub fn environment(pid: u32) -> BTreeMap<String, String> {
    let text = text(pid, "environ");
    text.split('\0')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Its control group: the one that limits its CPU, or else the unified one.
pub fn cgroup(pid: u32) -> String {
    let text = text(pid, "cgroup");
    let groups = || {
        text.lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'))
            .filter(|(_, path)| *path != "/")
    };
    let by_cpu = groups().find(|(controllers, _)| controllers.split(',').any(|name| name.starts_with("cpu")));
    by_cpu
        .or_else(|| groups().find(|(controllers, _)| controllers.is_empty()))
        .map_or("/", |(_, path)| path)
        .into()
}

/// The text of its `maps` file.
pub fn maps(pid: u32) -> String {
    text(pid, "maps")
}

/// The CPUs that a thread may run on.
pub fn binding(tid: u32) -> Vec<u32> {
    let set = rustix::thread::sched_getaffinity(rustix::process::Pid::from_raw(tid as i32));
    set.map(|set| {
        (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).map(|cpu| cpu as u32).collect()
    })
    .unwrap_or_default()
}

/// The numbers in a file that holds a list such as `0-3,8`.
fn listed(path: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    fs::read_to_string(path).unwrap_or_default().trim().split(',').filter_map(range).flatten().collect()
}

/// The CPUs that are online.
pub fn online_cpus() -> Vec<u32> {
    Some(listed("/sys/devices/system/cpu/online"))
        .filter(|cpus| !cpus.is_empty())
        .unwrap_or_else(|| binding(0))
}

/// Each NUMA node, with its CPUs.
pub fn cpus_by_node() -> Vec<(u32, Vec<u32>)> {
    let nodes = listed("/sys/devices/system/node/has_cpu").into_iter();
    nodes.map(|node| (node, listed(&format!("/sys/devices/system/node/node{node}/cpulist")))).collect()
}

/// How many bytes a process has in memory, and the most that its program has had.
pub fn resident(pid: u32) -> Option<[u64; 2]> {
    let status = text(pid, "status");
    let bytes = |name| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix(" kB"))?;
        value.trim().parse::<u64>().ok()?.checked_mul(1024)
    };
    Some([bytes("VmRSS:")?, bytes("VmHWM:")?])
}

/// Where a sleeping thread is: its stack pointer and its instruction.
pub fn sleep_point(pid: u32, tid: u32) -> Option<(u64, u64)> {
    let line = text(pid, &format!("task/{tid}/syscall"));
    let mut fields = line.split_whitespace();
    let mut address = || u64::from_str_radix(fields.next_back()?.strip_prefix("0x")?, 16).ok();
    let (ip, sp) = (address()?, address()?);
    Some((sp, ip))
}

/// Up to `length` bytes of a process's memory.
pub fn memory(pid: u32, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let read = fs::File::open(format!("/proc/{pid}/mem")).and_then(|file| file.read_at(&mut bytes, address));
    bytes.truncate(read.unwrap_or(0));
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let fields: String = (5..=52).map(|number| format!(" {number}")).collect();
        let stat = Stat::parse(&format!("7 (a) R 1 (b) D 99{fields}\n")).unwrap();
        assert_eq!((&*stat.name, stat.state, stat.parent), ("a) R 1 (b", State::Uninterruptible, 99));
        assert_eq!((stat.faults, stat.birth_ticks, stat.cpu), ((10, 12), 22, 39));
    }
}
