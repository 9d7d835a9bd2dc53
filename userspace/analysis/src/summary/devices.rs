//! The rows of devices.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weft_proto::Nanos;

rows! {
    /// One process's device commands of one kind, name and timing.
    pub struct CommandRow {
        pub kind: String,
        /// A kernel's name, or else the function that enqueued it.
        pub name: String,
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        pub count: u64,
        pub bytes: u64,
        /// `None` if they were never seen to end. With "bound" timing, an upper limit.
        pub device_ns: Option<Nanos>,
        /// "device", "callback" or "bound".
        pub timing: String,
    }

    /// One process's use of one device.
    pub struct DeviceRow {
        pub name: String,
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        /// The time in which at least one command ran.
        pub busy_ns: Nanos,
        /// The rest of the time from its first command to its last.
        pub idle_ns: Option<Nanos>,
        /// The analysed part of that by reason: "launch", "host", "synchronisation", "pageable" or "queued".
        pub idle_reasons: BTreeMap<String, Nanos>,
        /// Summed over commands.
        pub kernel_ns: Nanos,
        pub transfer_ns: Nanos,
        /// The time in which a kernel computed, in which one communicated, and in which both did.
        pub compute_ns: Option<Nanos>,
        pub communication_ns: Nanos,
        pub overlap_ns: Nanos,
        /// The busy share of each equal part of the trace's duration.
        pub activity: Vec<f32>,
    }

    /// One process's communicating kernels of one name and group.
    pub struct CollectiveRow {
        pub name: String,
        /// `None` if the trace does not name it. Kernels are then matched by their ends.
        pub group: Option<String>,
        pub pid: u32,
        pub host: String,
        pub rank: Option<u32>,
        pub count: u64,
        pub bytes: Option<u64>,
        pub total_ns: Nanos,
        /// How many were matched with another rank's. The figures below are of those.
        pub matched: u64,
        /// For the last rank that the trace has.
        pub wait_ns: Option<Nanos>,
        pub transfer_ns: Option<Nanos>,
        /// How often it was that rank.
        pub last: u64,
    }
}
