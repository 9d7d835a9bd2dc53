//! Tries each thing that a recording needs, and gives the fix for each that fails.

use crate::sources::kernel::{Kernel, Uprobes, Wanted};
use crate::sources::perf::Perf;
use crate::{clock, preload, privileges, procfs};

/// One thing that was tried.
#[derive(Clone, Debug)]
pub struct Check {
    /// What.
    pub name: &'static str,
    /// How it went, or what is missing without it.
    pub finding: String,
    /// How to get it, if it is missing.
    pub fix: Option<String>,
}

fn check(name: &'static str, result: Result<String, (String, String)>) -> Check {
    match result {
        Ok(finding) => Check { name, finding, fix: None },
        Err((finding, fix)) => Check { name, finding, fix: Some(fix) },
    }
}

fn missing(finding: &str, fix: &str) -> Result<String, (String, String)> {
    Err((finding.into(), fix.into()))
}

/// Runs every check. It records nothing, and touches no other process.
pub fn checks() -> Vec<Check> {
    privileges::make_room();
    let cpus = procfs::online_cpus();
    let wanted = Wanted {
        detailed: Default::default(),
        syscalls: true,
        uprobes_now: true,
        default_flags: 0,
        counts_floods: false,
        cpus: cpus.iter().max().map_or(1, |last| last + 1),
    };
    let library = preload::library()
        .map(|path| format!("launched programs load {}", path.display()))
        .map_err(|error| {
            let text = error.to_string();
            text.split_once('\n')
                .map_or((text.clone(), String::new()), |(cause, fix)| (cause.into(), fix.into()))
        });
    let kernel = Kernel::load(&wanted).map_err(|(why, fix)| {
        let grant = "Add --sudo to `weft record`, or have root run: setcap cap_bpf,cap_perfmon=ep \"$(command -v weft)\"";
        (why, if fix == privileges::FIX { grant } else { fix })
    });
    let bpf = match &kernel {
        Ok(_) => Ok("scheduler, system calls and interrupts can be recorded".into()),
        Err((why, fix)) => missing(&format!("no system calls, wake-ups or interrupts: {why}"), fix),
    };
    let needs_bpf = |_| Err(("they need BPF".into(), "See BPF above."));
    let uprobes = match kernel.as_ref().map_or_else(needs_bpf, |kernel| kernel.uprobes.clone()) {
        Ok(Uprobes::Session) => Ok("session probes: --all sees a new process's first call".into()),
        Ok(Uprobes::Multi) => {
            Ok("multi-uprobe links: --all may miss a new process's first calls, and says so".into())
        }
        Ok(Uprobes::Classic) => {
            Ok("classic uprobes: only imported functions are probed, and leaving is slower".into())
        }
        Err((why, fix)) => missing(
            &format!("--pid, --all and static programs get no library calls: {why}"),
            &format!("{fix} With --pid, --inject needs no uprobes."),
        ),
    };
    let all = match (privileges::only_user(), &kernel) {
        (Some(_), _) => {
            missing("only root may record other users' processes", "Add --sudo to `weft record`.")
        }
        (None, Err(_)) => missing("it needs BPF", "See BPF above."),
        (None, Ok(_)) => Ok("the whole system can be recorded".into()),
    };
    let mut perf = Perf::for_own_threads(&cpus, 1);
    let samples = match perf.follow(rustix::thread::gettid().as_raw_pid() as u32).map(|()| perf.shortfall()) {
        Ok(None) => Ok("stacks can be sampled".into()),
        Ok(Some((what, fix))) => missing(&what, fix),
        Err(refusal) => {
            let (what, (cause, fix)) =
                (if kernel.is_ok() { "" } else { "scheduling or " }, refusal.explain());
            missing(&format!("no {what}stack samples: {cause}"), fix)
        }
    };
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .ok()
        .and_then(|scope| scope.trim().parse().ok())
        .unwrap_or(0);
    let ptrace = match scope {
        _ if !cfg!(target_arch = "x86_64") => {
            missing("--inject works only on x86-64", "Launch the job with `weft record --` instead.")
        }
        3.. => missing(
            "--inject is impossible: ptrace is off until the next boot",
            "Launch the job with `weft record --` instead.",
        ),
        1.. if !privileges::may_ptrace() => missing(
            "--inject cannot enter your running jobs",
            "Add --sudo, or have root add cap_sys_ptrace to weft, or run: sysctl kernel.yama.ptrace_scope=0",
        ),
        _ => Ok("--inject can enter running processes".into()),
    };
    let clock = match clock::ticks_are_usable() {
        true => Ok("calls are timed by the CPU's counter".into()),
        false => missing(
            "each traced call reads the slower system clock twice",
            "Boot with clocksource=tsc, if this CPU's counter is steady.",
        ),
    };
    vec![
        check("inline library", library),
        check("BPF", bpf),
        check("uprobes", uprobes),
        check("--all", all),
        check("perf events", samples),
        check("ptrace", ptrace),
        check("clock", clock),
        check(
            "CUDA",
            Ok("traced only with --calls default,cuda; live CUDA and NCCL have not been run on a GPU".into()),
        ),
    ]
}
