//! Finds out what this kernel can do, whatever its version says.

use std::sync::OnceLock;

use perf_event_open_sys::bindings::perf_event_attr;

use super::Lack;
use super::btf::Btf;
use crate::sources::perf::Refusal;

/// The kinds of uprobe, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Uprobes {
    /// One perf event for each probe.
    Classic,
    /// One link for many probes.
    Multi,
    /// The same, and each call's return probe can be declined.
    Session,
}

#[derive(Clone, Debug)]
pub struct Features {
    pub uprobes: Result<Uprobes, Lack>,
    /// Their names, and the ids of their types.
    tracepoints: Vec<(Vec<u8>, u32)>,
}

impl Features {
    /// What a program for `tracepoint` names it by, if the kernel has it.
    pub fn tracepoint_id(&self, tracepoint: &str) -> Option<u32> {
        self.tracepoints.iter().find(|(name, _)| name == tracepoint.as_bytes()).map(|(_, id)| *id)
    }

    /// `WEFT_UPROBES=multi` or `classic` holds it to an older kind.
    pub fn probe(btf: &Btf) -> Self {
        let best = if btf.has_value("bpf_attach_type", "BPF_TRACE_UPROBE_SESSION")
            && btf.has_function("bpf_session_is_return")
        {
            Uprobes::Session
        } else if btf.has_value("bpf_attach_type", "BPF_TRACE_UPROBE_MULTI") && multi_links_follow_threads() {
            Uprobes::Multi
        } else {
            Uprobes::Classic
        };
        let limit = match std::env::var("WEFT_UPROBES").as_deref() {
            Ok("classic") => Uprobes::Classic,
            Ok("multi") => Uprobes::Multi,
            _ => Uprobes::Session,
        };
        let source = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type");
        let uprobes = match source.ok().and_then(|number| number.trim().parse().ok()) {
            None => Err((
                "this kernel has no uprobe events".into(),
                "Boot one built with CONFIG_UPROBE_EVENTS=y.",
            )),
            _ if !btf.has_value("bpf_func_id", "BPF_FUNC_get_attach_cookie") => {
                Err(("this kernel's uprobes have no BPF cookies".into(), "Use Linux 5.15 or later."))
            }
            Some(source) if best.min(limit) == Uprobes::Classic => {
                try_classic(source).map(|()| Uprobes::Classic)
            }
            Some(_) => Ok(best.min(limit)),
        };
        Self { uprobes, tracepoints: btf.tracepoints().map(|(name, id)| (name.into(), id)).collect() }
    }
}

/// Classic uprobes are perf events of the type `source`. The kernel checks the caller's rights before it misses the path.
fn try_classic(source: u32) -> Result<(), Lack> {
    let open = |type_| {
        let mut attributes = perf_event_attr { type_, ..Default::default() };
        attributes.set_exclude_kernel(1);
        attributes.set_disabled(1);
        // SAFETY: a size of 0 stands for the first version's, and a descriptor that comes back is new.
        match unsafe { perf_event_open_sys::perf_event_open(&mut attributes, 0, -1, -1, 0) } {
            -1 => Some(std::io::Error::last_os_error()).filter(|it| it.raw_os_error() != Some(libc::EINVAL)),
            // SAFETY: the same.
            event => unsafe { (libc::close(event), None).1 },
        }
    };
    match open(source).map(|_| open(perf_event_open_sys::bindings::PERF_TYPE_SOFTWARE)) {
        None => Ok(()),
        Some(None) => Err(("this kernel wants CAP_SYS_ADMIN for classic uprobes".into(), "Add --sudo.")),
        Some(Some(error)) => Err(Refusal::Open(error).explain()),
    }
}

/// Before Linux 6.10 a multi-uprobe link for a process saw only its main thread. The fix also made a
/// negative pid invalid, which can be tested without touching any process.
fn multi_links_follow_threads() -> bool {
    use libbpf_rs::libbpf_sys as sys;
    // r0 = 0; exit
    let instructions = [0xb7u64, 0x95];
    let offset = 0;
    // SAFETY: every pointer is to a local or a C string, and both structures state their own size.
    unsafe {
        let mut load = sys::bpf_prog_load_opts {
            expected_attach_type: sys::BPF_TRACE_UPROBE_MULTI,
            ..Default::default()
        };
        load.sz = size_of_val(&load) as _;
        let program = sys::bpf_prog_load(
            sys::BPF_PROG_TYPE_KPROBE,
            std::ptr::null(),
            c"GPL".as_ptr(),
            instructions.as_ptr().cast(),
            2,
            &mut load,
        );
        let mut link = sys::bpf_link_create_opts {
            sz: size_of::<sys::bpf_link_create_opts>() as _,
            ..Default::default()
        };
        let multi = &mut link.__bindgen_anon_1.uprobe_multi;
        (multi.path, multi.offsets, multi.cnt, multi.pid) = (c"/".as_ptr(), &raw const offset, 1, u32::MAX);
        let refusal = sys::bpf_link_create(program, 0, sys::BPF_TRACE_UPROBE_MULTI, &link);
        libc::close(program);
        program >= 0 && refusal == -libc::EINVAL
    }
}

/// Whether a return probe makes a system call that a seccomp filter gets to refuse, as in Linux 6.11 to 6.13.
pub fn seccomp_stops_returns() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(try_return_under_seccomp)
}

fn try_return_under_seccomp() -> bool {
    const URETPROBE: u32 = 335;
    if !cfg!(target_arch = "x86_64") {
        return false;
    }
    let step = |code, jf, k| libc::sock_filter { code, jt: 0, jf, k };
    // Load the number; if it is that call, fail it with EXDEV; else allow.
    let mut filter = [
        step(0x20, 0, 0),
        step(0x15, 1, URETPROBE),
        step(0x06, 0, libc::SECCOMP_RET_ERRNO | libc::EXDEV as u32),
        step(0x06, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    extern "C" fn reached_the_kernel(_: i32) {
        // SAFETY: it only ends the child.
        unsafe { libc::_exit(0) }
    }
    // Made from the wrong place, the call raises SIGILL. So a child makes it, and tells whether it failed with `error`.
    let fails_with = |error, filtered| {
        // SAFETY: the child makes only system calls, on data from before the fork, and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::signal(libc::SIGILL, reached_the_kernel as *const () as usize);
                if filtered {
                    libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
                    libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program);
                }
                libc::_exit(
                    (libc::syscall(URETPROBE.into()) == -1 && *libc::__errno_location() == error).into(),
                );
            }
            let mut status = 0;
            child < 0 || (libc::waitpid(child, &mut status, 0) == child && status != 0)
        }
    };
    fails_with(libc::EXDEV, true) && !fails_with(libc::ENOSYS, false)
}
