//! How one process ended, and what it was doing then.

use weft_proto::*;

use super::stops::{OpenCall, Stop};
use crate::diagnosis::callers::user_path;
use crate::diagnosis::sums::Sums;
use crate::summary::Site;

/// A wait of this length, which the end of the run cut short, is taken for one that would never have ended.
pub(super) const STUCK_NS: Nanos = 500_000_000;
/// A killed thread's last polls may be missing for this long.
const UNWRITTEN_POLLS_NS: Nanos = 250_000_000;
/// What may lie between the end of a thread's open call, its own end and that of its process.
const TOGETHER_NS: Nanos = 100_000_000;
/// The longest that a handler and a core dump are taken to last. An older signal was dealt with.
const DYING_NS: Nanos = 60_000_000_000;

const SIGABRT: i32 = 6;
const SIGPIPE: i32 = 13;
/// From 1 on, as on x86-64 and AArch64.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP \
                       TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// What an exit status other than 0 means.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Death {
    Failed(i32),
    Crashed(i32),
    Aborted,
    Killed(i32),
}

impl Death {
    /// That of a process that has ended with `status`, which is no signal if it `exited`.
    pub fn of(status: i32, exited: bool) -> Option<Self> {
        Some(match status.wrapping_sub(128) {
            _ if status == 0 => return None,
            _ if exited => Self::Failed(status),
            SIGABRT => Self::Aborted,
            signal @ (4 | 5 | 7 | 8 | 11 | 31) => Self::Crashed(signal),
            signal @ 1..=31 => Self::Killed(signal),
            _ => Self::Failed(status),
        })
    }

    /// The [weight](Self::weight) of a launched command's `status`, which may pass on the signal of one of its children.
    pub fn weight_passed_on(status: i32) -> Option<u8> {
        Self::of(status, false).map(Self::weight)
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Failed(_) => "failed",
            Self::Crashed(_) => "crashed",
            Self::Aborted => "aborted",
            Self::Killed(_) => "killed",
        }
    }

    /// How well it explains why a script failed. A script's commands fail, and lose their pipes, as a matter of course.
    pub fn weight(self) -> u8 {
        match self {
            Self::Crashed(_) | Self::Aborted => 2,
            Self::Failed(_) | Self::Killed(SIGPIPE) => 0,
            Self::Killed(_) => 1,
        }
    }

    /// Such as `crashed with signal 11 (SIGSEGV)`.
    pub fn text(self) -> String {
        let spell = |signal: i32| {
            format!(
                "signal {signal} (SIG{})",
                SIGNALS.split(' ').nth(signal as usize - 1).unwrap_or_default()
            )
        };
        match self {
            Self::Failed(status @ 129..=159) => {
                format!(
                    "exited with status {status} (launchers and shells use that for {})",
                    spell(status - 128)
                )
            }
            Self::Failed(status) => format!("exited with status {status}"),
            Self::Crashed(signal) => format!("crashed with {}", spell(signal)),
            Self::Aborted => format!("aborted with {}", spell(SIGABRT)),
            Self::Killed(signal) => format!("was killed by {}", spell(signal)),
        }
    }
}

pub(super) struct Member {
    pub process: ProcessId,
    pub status: Option<i32>,
    /// Its last moment in the trace.
    pub end: Nanos,
    /// The library call that a thread was in at that moment, an MPI call for choice.
    pub call: Option<(ThreadId, OpenCall)>,
    /// Since when it had been waiting for others.
    pub waiting_since: Option<Nanos>,
    /// When and where a fault or `abort` raised a signal.
    signal: Option<(Nanos, StackId)>,
    last_sample: Option<(Nanos, StackId)>,
}

impl Member {
    /// `threads` are those of `process` that matter.
    pub fn of(process: ProcessId, threads: &[ThreadId], sums: &Sums, definitions: &Definitions) -> Self {
        let (usage, none) = (&sums.usage.threads, Stop::default());
        let end_of = |id: &ThreadId| usage[id.index()].life.map_or(0, |life| life.1);
        let end = threads.iter().map(end_of).max().unwrap_or(0);
        let last = threads.iter().filter(|id| end - end_of(id) <= TOGETHER_NS);
        let last = Vec::from_iter(last.map(|&id| (id, sums.stops.0.get(&id).unwrap_or(&none))));
        let open = |id: ThreadId, call: Option<OpenCall>| call.filter(|call| call.to >= end_of(&id));
        let in_library = |id: ThreadId, stop: &Stop| {
            let polling = stop.polling.filter(|(polls, calls)| {
                *calls == usage[id.index()].library_calls && polls.to + UNWRITTEN_POLLS_NS >= end_of(&id)
            });
            // A thread is in the call that runs its region while it works.
            let call = polling.map(|(polls, _)| polls).or(open(id, stop.call));
            call.filter(|call| definitions.functions[call.function].role() != Role::Parallel)
        };
        let is_mpi = |call: &OpenCall| definitions.functions[call.function].api().passes_messages();
        let calls = last.iter().filter_map(|&(id, stop)| Some((id, in_library(id, stop)?)));
        let call = calls.min_by_key(|(_, call)| (!is_mpi(call), call.from));
        let waits = |call: &OpenCall| waits_for_others(&definitions.functions[call.function]);
        let since = |&(id, stop): &(ThreadId, &Stop)| {
            in_library(id, stop).filter(waits).or(open(id, stop.syscall).filter(waits)).map(|call| call.from)
        };
        // One thread in MPI holds up its rank. Otherwise all must wait.
        let waiting_since = match call.filter(|(_, call)| is_mpi(call) && waits(call)) {
            Some((_, call)) => Some(call.from),
            None => last.iter().map(since).try_fold(0, |latest, since| Some(since?.max(latest))),
        };
        let about = &definitions.processes[process];
        let signal = (definitions.shift(about.host_id()).apply(about.signal_ns), StackId(about.signal_stack));
        Self {
            process,
            status: about.exit_status,
            end,
            call,
            waiting_since: waiting_since.filter(|_| !last.is_empty()),
            signal: Some(signal)
                .filter(|(time, stack)| stack.is_some() && end.saturating_sub(*time) < DYING_NS),
            last_sample: last.iter().filter_map(|(_, stop)| stop.last_sample).max(),
        }
    }

    /// The `MPI_Abort` that it ended in.
    pub fn abort(&self, definitions: &Definitions) -> Option<OpenCall> {
        self.call
            .map(|(_, call)| call)
            .filter(|call| definitions.functions[call.function].name == "MPI_Abort")
    }

    /// How it went wrong, and when.
    pub fn death(&self, definitions: &Definitions) -> Option<(Death, Nanos)> {
        if let Some(abort) = self.abort(definitions) {
            return Some((Death::Aborted, abort.from));
        }
        let death = Death::of(self.status?, definitions.processes[self.process].exited)?;
        Some((death, self.signal.filter(|_| death.weight() == 2).map_or(self.end, |(time, _)| time)))
    }

    /// Whether it had waited for long at `time`.
    pub fn is_stuck(&self, time: Nanos) -> bool {
        self.waiting_since.is_some_and(|since| time.saturating_sub(since) >= STUCK_NS)
    }

    /// The user's place in its open call.
    pub fn call_site(&self, definitions: &Definitions) -> Option<Site> {
        let (_, call) = self.call?;
        user_path(call.site, call.stack, definitions).into_iter().next()
    }

    /// The user's place at which it raised its signal.
    pub fn signal_site(&self, definitions: &Definitions) -> Option<Site> {
        site_on(self.signal?.1, definitions)
    }

    /// The user's place in its last sample, if that is recent.
    pub fn sampled_site(&self, definitions: &Definitions) -> Option<Site> {
        site_on(self.last_sample.filter(|(time, _)| time + TOGETHER_NS >= self.end)?.1, definitions)
    }
}

fn site_on(stack: StackId, definitions: &Definitions) -> Option<Site> {
    user_path(definitions.stacks[stack].frame_id(), stack, definitions).into_iter().next()
}

/// Whether `function` returns only once another rank or thread has acted. Files and devices may only be slow.
fn waits_for_others(function: &schema::Function) -> bool {
    use Role::*;
    match function.api() {
        Api::Syscall => function.name == "futex",
        _ => matches!(
            function.role(),
            PointToPoint
                | Wait
                | Poll
                | Probe
                | Collective
                | OneSided
                | Finalize
                | TeamBarrier
                | LockAcquire
                | TaskWait
        ),
    }
}

/// Each thread that had long been waiting in a library call when it or the trace ended, with that call.
pub(crate) fn stuck_calls<'a>(
    sums: &'a Sums,
    definitions: &'a Definitions,
) -> impl Iterator<Item = (ThreadId, OpenCall)> {
    sums.usage.living().filter_map(|(thread, usage)| {
        let member = Member::of(usage.process, &[thread], sums, definitions);
        let call = member.call.filter(|(_, call)| waits_for_others(&definitions.functions[call.function]));
        call.filter(|_| member.is_stuck(member.end))
    })
}
