//! The BPF programs. `weft-wire` defines the records that they write.

pub mod ring;

pub use weft_wire::{handshake, layout, raw};

/// The BPF object with the scheduler, process, system-call and interrupt programs, and the uprobes'.
#[cfg(feature = "programs")]
pub const PROGRAMS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.bpf.o"));

/// The same without the uprobes' programs, for whose kernel function libbpf has to read all the kernel's BTF.
#[cfg(feature = "programs")]
pub const SYSTEM_PROGRAMS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/system.bpf.o"));
