//! One thing that a thread or a device does, and the category under which it is shown.

use serde::Serialize;
use weft_model::{Scope, SleepKind, WaitKind};
use weft_proto::*;

use crate::diagnosis::activity::Activity;
use crate::diagnosis::{findings, system};
use crate::timeline::Strand;

/// By how their names start: the system calls that move data or touch a file system.
const IO_CALLS: [&str; 20] = [
    "read",
    "pread",
    "write",
    "pwrite",
    "send",
    "recv",
    "splice",
    "copy_file",
    "open",
    "close",
    "fsync",
    "fdatasync",
    "msync",
    "sync",
    "stat",
    "newfstat",
    "getdents",
    "unlink",
    "rename",
    "io_",
];

/// What time is spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "u8")]
#[non_exhaustive]
pub enum Category {
    /// The program's own code, and system calls other than I/O.
    Computation,
    /// A wait for another rank or thread.
    Waiting,
    /// The rest of a communication call. On a device, a copy or a kernel that communicates.
    Transfer,
    /// MPI-IO, and the system calls on files, pipes and sockets.
    Io,
    /// Enqueueing a command, or waiting for a device. On a device, a kernel.
    Device,
    /// The OpenMP runtime, and any runtime's start-up, shut-down, bookkeeping and compiler.
    Runtime,
    /// Ready to run, while another thread or an interrupt has the CPU.
    Preempted,
    /// Any other sleep.
    Asleep,
    /// Its calls were lost or thinned.
    Unrecorded,
}

impl Category {
    /// Every category. Its place here is its number.
    pub const ALL: &[Self] = {
        use Category::*;
        &[Computation, Waiting, Transfer, Io, Device, Runtime, Preempted, Asleep, Unrecorded]
    };

    /// What it is called.
    pub fn name(self) -> &'static str {
        match self {
            Self::Computation => "computation",
            Self::Waiting => "waiting",
            Self::Transfer => "transfer",
            Self::Io => "I/O",
            Self::Device => "device",
            Self::Runtime => "runtime",
            Self::Preempted => "preempted",
            Self::Asleep => "asleep",
            Self::Unrecorded => "not recorded",
        }
    }
}

impl From<Category> for u8 {
    fn from(category: Category) -> Self {
        category as u8
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reason {
    Wait(WaitKind),
    Sleep(SleepKind),
    /// A blocking call had lasted for long when the trace ended, as in a hang.
    Unfinished,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum State {
    /// `stack` is the nearest sample of computation, or none.
    Active {
        activity: Activity,
        stack: StackId,
    },
    /// In the library call or system call `function`, on the call path `stack`. If it `is_broken`, the thread ran tasks
    /// or its own code in between.
    Waiting {
        reason: Reason,
        function: FunctionId,
        stack: StackId,
        is_broken: bool,
    },
    /// In the rest of a call that can wait.
    Calling {
        function: FunctionId,
        stack: StackId,
    },
    Command {
        kind: CommandKind,
        name: NameId,
        communicates: bool,
    },
}

impl State {
    pub fn category(self, definitions: &Definitions) -> Category {
        let is_io = |name: &str| IO_CALLS.iter().any(|it| name.starts_with(it));
        // While the budget leaves system calls out, only their samples show them.
        let is_in_wrapper = |stack: StackId| {
            let frame = &definitions.frames[definitions.stacks[stack].frame_id()];
            let name = frame
                .locations
                .last()
                .map_or("", |at| at.function.trim_start_matches("__GI_").trim_start_matches("__libc"));
            is_io(name.trim_start_matches('_'))
                && definitions.modules[frame.module_id()].file_name().starts_with("libc.")
        };
        match self {
            Self::Waiting { reason: Reason::Wait(WaitKind::DeviceWait), .. } => Category::Device,
            Self::Waiting { .. } => Category::Waiting,
            Self::Calling { function, .. } => of_call(&definitions.functions[function]),
            Self::Command { kind: CommandKind::Kernel, communicates: false, .. } => Category::Device,
            Self::Command { .. } => Category::Transfer,
            Self::Active { activity, stack } => match activity {
                Activity::Kernel(call) | Activity::Blocked(call)
                    if is_io(&definitions.functions[call].name) =>
                {
                    Category::Io
                }
                Activity::Compute { .. } if is_in_wrapper(stack) => Category::Io,
                Activity::Compute { .. } | Activity::Kernel(_) => Category::Computation,
                Activity::Blocked(_) => Category::Asleep,
                Activity::Library(function) => of_call(&definitions.functions[function]),
                Activity::Preempted(_) | Activity::Interrupt(_) => Category::Preempted,
                Activity::Device(..) | Activity::AnyCommand => Category::Device,
                Activity::Unknown => Category::Unrecorded,
            },
        }
    }

    /// Whether this state, from an interval of a thread's log, replaces the `strand` that its timeline has there.
    pub fn covers(self, &Strand { activity, scope, .. }: &Strand) -> bool {
        match self {
            Self::Waiting { is_broken: true, .. } => {
                matches!(scope, Scope::Call(_) | Scope::Pool) || matches!(activity, Activity::Blocked(_))
            }
            Self::Calling { .. } => matches!(activity, Activity::Library(_)),
            _ => true,
        }
    }

    /// The kind of a wait, as the report spells it, or else the name of the category.
    pub fn name(self, definitions: &Definitions) -> &'static str {
        match self {
            Self::Waiting { reason: Reason::Wait(kind), function, .. } => {
                findings::wait_name(kind, &definitions.functions[function])
            }
            Self::Waiting { reason: Reason::Sleep(kind), .. } => {
                system::sleeps::wait_name(kind).unwrap_or_default()
            }
            Self::Waiting { reason: Reason::Unfinished, .. } => "unfinished_wait",
            _ => self.category(definitions).name(),
        }
    }

    /// The call, command, process or interrupt that it is about, where it has one.
    pub fn subject(self, definitions: &Definitions) -> Option<&str> {
        let name = match self {
            Self::Waiting { function, .. } | Self::Calling { function, .. } => {
                &definitions.functions[function].name
            }
            Self::Command { kind, name, .. } if !name.is_some() => kind.name(),
            Self::Command { name, .. } => &definitions.names[name].text,
            Self::Active { activity, .. } => match activity {
                Activity::Library(FunctionId::NONE) => "[OpenMP runtime]",
                Activity::Compute { within: id, .. }
                | Activity::Library(id)
                | Activity::Kernel(id)
                | Activity::Blocked(id) => &definitions.functions[id].name,
                Activity::Preempted(process) => &definitions.processes[process].name,
                Activity::Interrupt(name) => &definitions.names[name].text,
                Activity::Device(..) | Activity::AnyCommand | Activity::Unknown => "",
            },
        };
        Some(name).filter(|name| !name.is_empty())
    }
}

fn of_call(function: &schema::Function) -> Category {
    match (function.api(), function.role()) {
        (_, Role::FileIo) => Category::Io,
        (_, Role::Init | Role::Finalize | Role::Build | Role::Other) => Category::Runtime,
        (api, _) if api.drives_devices() => Category::Device,
        (api, _) if api.passes_messages() => Category::Transfer,
        _ => Category::Runtime,
    }
}
