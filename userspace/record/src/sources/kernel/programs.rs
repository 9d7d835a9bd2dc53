//! Has the kernel verify the system's programs, on several CPUs at once, and attaches them. libbpf would load them one
//! after another, and search the kernel's BTF again for each.

use std::cmp::Reverse;
use std::ffi::CStr;
use std::io;
use std::num::NonZero;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use libbpf_rs::{AsRawLibbpf, OpenObject, OpenProgram, ProgramType, libbpf_sys as sys};

use super::Features;

/// With more threads, the largest program alone decides how long they take.
const MAX_THREADS: usize = 6;
const LOG_BYTES: usize = 1 << 20;

/// A program that the kernel has accepted.
pub struct Program {
    /// `None` for a filter of samples, and for the program that names the kernel's functions.
    pub tracepoint: Option<String>,
    pub descriptor: OwnedFd,
}

fn descriptor(result: i32) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::from_raw_os_error(-result));
    }
    // SAFETY: a result that is no error is a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(result) })
}

impl Program {
    /// Runs it at its tracepoint, until the result is dropped.
    pub fn attach(&self) -> io::Result<OwnedFd> {
        // SAFETY: a program that names its own tracepoint takes no name here.
        descriptor(unsafe { sys::bpf_raw_tracepoint_open(std::ptr::null(), self.descriptor.as_raw_fd()) })
    }
}

fn tracepoint_of<'a>(program: &OpenProgram<'a>) -> Option<&'a str> {
    program.section().to_str()?.strip_prefix("tp_btf/")
}

/// Loads a program of `object`, which is prepared.
fn verify(object: &OpenObject, program: &OpenProgram, features: &Features) -> io::Result<Program> {
    let (object, raw) = (object.as_libbpf_object().as_ptr(), program.as_libbpf_object().as_ptr());
    let tracepoint = tracepoint_of(program);
    let mut log = vec![0u8; if std::env::var_os("WEFT_BPF_LOG").is_some() { LOG_BYTES } else { 0 }];
    // SAFETY: every pointer is the object's or the log's, with its own count, and the options state their size.
    let result = unsafe {
        // The functions and lines are described in the object's own BTF, which a kernel may have refused.
        let btf = u32::try_from(sys::bpf_object__btf_fd(object)).ok();
        let mut options = sys::bpf_prog_load_opts {
            sz: size_of::<sys::bpf_prog_load_opts>() as _,
            expected_attach_type: tracepoint.map_or(0, |_| sys::BPF_TRACE_RAW_TP),
            attach_btf_id: tracepoint.and_then(|name| features.tracepoint_id(name)).unwrap_or(0),
            prog_btf_fd: btf.unwrap_or(0),
            func_info: sys::bpf_program__func_info(raw).cast(),
            func_info_cnt: btf.map_or(0, |_| sys::bpf_program__func_info_cnt(raw)),
            func_info_rec_size: size_of::<sys::bpf_func_info>() as u32,
            line_info: sys::bpf_program__line_info(raw).cast(),
            line_info_cnt: btf.map_or(0, |_| sys::bpf_program__line_info_cnt(raw)),
            line_info_rec_size: size_of::<sys::bpf_line_info>() as u32,
            log_buf: if log.is_empty() { std::ptr::null_mut() } else { log.as_mut_ptr().cast() },
            log_size: log.len() as u32,
            ..Default::default()
        };
        let kind = tracepoint.map_or(sys::bpf_program__type(raw), |_| sys::BPF_PROG_TYPE_TRACING);
        let (name, code) = (sys::bpf_program__name(raw), program.insns());
        sys::bpf_prog_load(kind, name, c"Dual MIT/GPL".as_ptr(), code.as_ptr(), code.len() as _, &mut options)
    };
    let explain = |error: io::Error| {
        let log = CStr::from_bytes_until_nul(&log).map(|log| format!("\n{}", log.to_string_lossy()));
        io::Error::new(
            error.kind(),
            format!("{}: {error}{}", program.name().display(), log.unwrap_or_default()),
        )
    };
    Ok(Program { tracepoint: tracepoint.map(String::from), descriptor: descriptor(result).map_err(explain)? })
}

/// Loads the programs of `object` whose tracepoints are `wanted` and exist. They are in the order of their source.
pub fn load(
    mut object: OpenObject,
    features: &Features,
    wanted: impl Fn(&str) -> bool,
) -> io::Result<Vec<Program>> {
    for mut program in object.progs_mut() {
        if let Some(tracepoint) = tracepoint_of(&program) {
            program.set_autoload(wanted(tracepoint) && features.tracepoint_id(tracepoint).is_some());
            // For its true type, libbpf would read all the kernel's BTF.
            program.set_prog_type(ProgramType::RawTracepoint);
        }
    }
    // SAFETY: the object is open. This creates its maps and relocates its programs.
    if let error @ ..0 = unsafe { sys::bpf_object__prepare(object.as_libbpf_object().as_ptr()) } {
        return Err(io::Error::from_raw_os_error(-error));
    }
    let next = AtomicUsize::new(0);
    let work = || {
        let mut programs: Vec<_> = object.progs().filter(OpenProgram::autoload).enumerate().collect();
        programs.sort_by_key(|(_, program)| Reverse(program.insn_cnt()));
        let taken = std::iter::from_fn(|| programs.get(next.fetch_add(1, Ordering::Relaxed)));
        Vec::from_iter(taken.map(|(place, program)| (*place, verify(&object, program, features))))
    };
    let mut loaded = std::thread::scope(|scope| {
        let count = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        // If a thread cannot start, the others do its share.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let (others, mut loaded) = (Vec::from_iter((1..count).filter_map(start)), work());
        for other in others {
            loaded.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        loaded
    });
    loaded.sort_by_key(|(place, _)| *place);
    loaded.into_iter().map(|(_, program)| program).collect()
}
