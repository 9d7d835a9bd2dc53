//! The report's rows on threads, files and the machine.

use serde::{Deserialize, Serialize};
use weft_proto::Nanos;

use super::Site;

rows! {
    /// One thread, over all the programs that it ran.
    pub struct ThreadRow {
        pub pid: u32,
        pub tid: u32,
        pub host: String,
        pub rank: Option<u32>,
        pub name: String,
        pub on_cpu_ns: Nanos,
        pub runnable_ns: Option<Nanos>,
        pub blocked_ns: Option<Nanos>,
        /// The part of `blocked_ns` that was for storage.
        pub storage_ns: Option<Nanos>,
        /// The time whose state the trace does not show.
        pub unseen_ns: Nanos,
    }

    /// One process's use of one file or folder.
    pub struct FileRow {
        pub path: String,
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        pub read_bytes: u64,
        pub written_bytes: u64,
        /// In system calls and page faults.
        pub total_ns: Nanos,
        /// The part of that in which it slept.
        pub blocked_ns: Nanos,
        /// The part of `total_ns` before `MPI_Init` returned, or after `MPI_Finalize` was called.
        pub outside_ns: Nanos,
        pub reads: u64,
        pub writes: u64,
        pub syncs: u64,
        /// Those that failed too.
        pub opens: u64,
        pub metadata_calls: u64,
        pub major_faults: u64,
        /// The MPI-IO functions that used it.
        pub mpi_io: Vec<String>,
        /// Where most of its time was spent.
        pub site: Option<Site>,
        /// Some calls went unseen, so the counts and sums are lower bounds.
        pub lower_bound: bool,
    }

    /// The uses of files by one system call on one call path, over all processes.
    pub struct FileCallRow {
        /// Or "page fault".
        pub call: String,
        /// The path of the file that took longest, and how many files there were.
        pub file: Option<String>,
        pub files: u64,
        pub site: Option<Site>,
        /// The user's call path to `site`, innermost first.
        pub path: Vec<Site>,
        pub count: u64,
        pub bytes: u64,
        pub total_ns: Nanos,
    }

    /// Where the time of all CPUs went. Busy, idle and unseen time add up to all of it.
    pub struct Machine {
        pub cpus: u64,
        pub busy_ns: Nanos,
        pub idle_ns: Nanos,
        pub unseen_ns: Nanos,
        /// What threads waited for a CPU, and for storage.
        pub starved_ns: Nanos,
        pub storage_ns: Nanos,
        /// The busy time by the kernel's own account.
        pub kernel_busy_ns: Option<Nanos>,
        /// Busiest first, within each way of grouping.
        pub groups: Vec<GroupRow>,
    }

    /// The processes with one command, control group or batch job.
    pub struct GroupRow {
        /// "command", "cgroup" or "batch_job".
        pub by: String,
        pub name: String,
        pub pids: Vec<u32>,
        pub on_cpu_ns: Nanos,
        pub runnable_ns: Nanos,
        pub storage_ns: Nanos,
        /// Indices into the report's findings.
        pub findings: Vec<u32>,
    }
}

impl FileRow {
    /// Its system calls of all kinds.
    pub fn calls(&self) -> u64 {
        [self.reads, self.writes, self.syncs, self.opens, self.metadata_calls]
            .into_iter()
            .fold(0, u64::saturating_add)
    }
}
