//! Opens the two BPF objects, which share their maps: one for the system's events, and one for the uprobes' calls.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

use libbpf_rs::libbpf_sys as sys;
use libbpf_rs::{AsRawLibbpf, MapHandle, Object, ObjectBuilder, OpenObject, Result};
use weft_ebpf_probes::{PROGRAMS, SYSTEM_PROGRAMS};

use super::btf::KernelTypes;
use super::programs::{self, Program};
use super::{Features, Uprobes, Wanted, classes, features, is_of_syscalls, rings};
use crate::privileges;

/// How often a CPU times a system call, once it counts the rest.
const TIMED_PERIOD_NS: u32 = 1_000_000;
/// The inode of the first PID namespace.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The maps that both objects use.
pub struct Maps {
    pub rings: MapHandle,
    pub cpus: MapHandle,
    pub processes: MapHandle,
    pub interpreters: MapHandle,
    pub kernel_name: MapHandle,
    announced: MapHandle,
    known_codes: MapHandle,
}

impl Maps {
    /// Every ring is like `ring`.
    pub fn create(cpus: u32, ring: &MapHandle) -> Result<Self> {
        let object = ObjectBuilder::default().open_memory(SYSTEM_PROGRAMS)?;
        let create = |name: &str| {
            let map = object.maps().find(|map| map.name() == name);
            let map = map.ok_or_else(|| std::io::Error::other(format!("no map {name}")))?;
            let options = sys::bpf_map_create_opts {
                sz: size_of::<sys::bpf_map_create_opts>() as _,
                map_flags: map.map_flags(),
                inner_map_fd: if name == "rings" { ring.as_fd().as_raw_fd() as u32 } else { 0 },
                ..Default::default()
            };
            let entries = if name == "cpus" { cpus } else { map.max_entries() };
            MapHandle::create(map.map_type(), Some(name), map.key_size(), map.value_size(), entries, &options)
        };
        Ok(Self {
            rings: create("rings")?,
            cpus: create("cpus")?,
            processes: create("processes")?,
            kernel_name: create("kernel_name")?,
            announced: create("announced")?,
            interpreters: create("interpreters")?,
            known_codes: create("known_codes")?,
        })
    }
}

/// What both objects are loaded with.
pub struct Loader {
    pub wanted: Wanted,
    pub maps: Maps,
    pub types: KernelTypes,
}

impl Loader {
    fn open(&self, object: &[u8], seccomp_stops_returns: bool) -> Result<OpenObject> {
        let (Self { wanted, maps, types }, mut builder) = (self, ObjectBuilder::default());
        let mut open = builder.btf_custom_path(types.path())?.open_memory(object)?;
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(FIRST_PID_NAMESPACE, |file| file.ino());
        let settings = [
            if namespace == FIRST_PID_NAMESPACE { 0 } else { namespace as u32 },
            std::process::id(),
            wanted.default_flags,
            privileges::only_user().unwrap_or(0),
            seccomp_stops_returns.into(),
            rings::cpus_per_ring(wanted.cpus),
            rings::ring_bytes(wanted.cpus),
            if wanted.counts_floods { TIMED_PERIOD_NS } else { 0 },
        ];
        let settings = settings.map(u32::to_ne_bytes);
        let settings =
            [settings.as_flattened(), &*classes::BY_NUMBER, wanted.detailed.as_flattened()].concat();
        for mut map in open.maps_mut() {
            match map.name().to_str().unwrap_or_default() {
                ".rodata.settings" => map.set_initial_value(&settings)?,
                "rings" => map.reuse_fd(maps.rings.as_fd())?,
                "cpus" => map.reuse_fd(maps.cpus.as_fd())?,
                "processes" => map.reuse_fd(maps.processes.as_fd())?,
                "kernel_name" => map.reuse_fd(maps.kernel_name.as_fd())?,
                "announced" => map.reuse_fd(maps.announced.as_fd())?,
                "interpreters" => map.reuse_fd(maps.interpreters.as_fd())?,
                "known_codes" => map.reuse_fd(maps.known_codes.as_fd())?,
                _ => {}
            }
        }
        Ok(open)
    }

    /// The filters of samples, and the programs that the kernel has tracepoints for.
    pub fn system(&self, features: &Features) -> Result<Vec<Program>> {
        let is_wanted = |tracepoint: &str| self.wanted.syscalls || !is_of_syscalls(tracepoint);
        Ok(programs::load(self.open(SYSTEM_PROGRAMS, false)?, features, is_wanted)?)
    }

    /// The programs for uprobes of `kind`.
    pub fn calls(&self, kind: Uprobes) -> Result<Object> {
        let mut open = self.open(PROGRAMS, features::seccomp_stops_returns())?;
        for mut program in open.progs_mut() {
            let is_plain = program.section() == "uprobe";
            program.set_autoload(
                is_plain || (program.section() == "uprobe.session" && kind == Uprobes::Session),
            );
            if is_plain && kind > Uprobes::Classic {
                let program = program.as_libbpf_object().as_ptr();
                // SAFETY: the program is open and not yet loaded.
                unsafe { sys::bpf_program__set_expected_attach_type(program, sys::BPF_TRACE_UPROBE_MULTI) };
            }
        }
        open.load()
    }
}
