//! Loads the BPF object in two halves that share their maps: the system's events, and the uprobes' calls.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use libbpf_rs::libbpf_sys as sys;
use libbpf_rs::{AsRawLibbpf, MapCore, MapHandle, Object, ObjectBuilder, OpenObject, Result};

use super::{Uprobes, Wanted, features, rings};
use crate::privileges;

/// The inode of the first PID namespace.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

pub fn map(object: &Object, name: &str) -> Result<MapHandle> {
    let map = object
        .maps()
        .find(|map| map.name() == name)
        .ok_or_else(|| std::io::Error::other(format!("no map {name}")))?;
    MapHandle::try_from(&map)
}

fn open(wanted: &Wanted, seccomp_stops_returns: bool) -> Result<OpenObject> {
    let mut open = ObjectBuilder::default().open_memory(weft_ebpf_probes::PROGRAMS)?;
    let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(FIRST_PID_NAMESPACE, |file| file.ino());
    let settings = [
        if namespace == FIRST_PID_NAMESPACE { 0 } else { namespace as u32 },
        std::process::id(),
        wanted.default_flags,
        privileges::only_user().unwrap_or(0),
        seccomp_stops_returns.into(),
        rings::cpus_per_ring(wanted.cpus),
        rings::ring_bytes(wanted.cpus),
    ];
    for mut map in open.maps_mut().filter(|map| map.name() == ".rodata.settings") {
        map.set_initial_value(settings.map(u32::to_ne_bytes).as_flattened())?;
    }
    Ok(open)
}

/// The sample filter, and the programs of the tracepoints for which `exists` holds. Every ring is like `ring`.
pub fn system(wanted: &Wanted, ring: &MapHandle, exists: impl Fn(&str) -> bool) -> Result<Object> {
    let mut open = open(wanted, false)?;
    for mut map in open.maps_mut() {
        match map.name().to_str().unwrap_or_default() {
            "rings" => map.set_inner_map_fd(ring.as_fd())?,
            "cpus" => map.set_max_entries(wanted.cpus)?,
            "open_calls" | "known_paths" | "plans" => map.set_max_entries(1)?,
            _ => {}
        }
    }
    for mut program in open.progs_mut() {
        let section = program.section().to_string_lossy().into_owned();
        program.set_autoload(match section.strip_prefix("tp_btf/") {
            Some("sys_enter" | "sys_exit") if !wanted.syscalls => false,
            Some(tracepoint) => exists(tracepoint),
            None => !section.starts_with("uprobe"),
        });
    }
    open.load()
}

/// The programs for uprobes of `kind`, which write to `system`'s rings.
pub fn calls(wanted: &Wanted, kind: Uprobes, system: &Object) -> Result<Object> {
    let mut open = open(wanted, features::seccomp_stops_returns())?;
    for mut own in open.maps_mut() {
        match own.name().to_str().unwrap_or_default() {
            name @ ("rings" | "cpus" | "processes") => {
                let shared = map(system, name)?;
                own.reuse_fd(shared.as_fd())?;
            }
            "asleep_since" => own.set_max_entries(1)?,
            _ => {}
        }
    }
    for mut program in open.progs_mut() {
        let is_plain = program.section() == "uprobe";
        program.set_autoload(is_plain || (program.section() == "uprobe.session" && kind == Uprobes::Session));
        if is_plain && kind > Uprobes::Classic {
            let program = program.as_libbpf_object().as_ptr();
            // SAFETY: the program is open and not yet loaded.
            unsafe { sys::bpf_program__set_expected_attach_type(program, sys::BPF_TRACE_UPROBE_MULTI) };
        }
    }
    open.load()
}
