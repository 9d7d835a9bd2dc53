//! Loads the BPF programs, tells them whom to record, and empties their rings.

mod btf;
pub mod classes;
pub mod features;
mod flags;
mod objects;
mod programs;
mod rings;
mod symbols;

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::sync::atomic::AtomicU32;
use std::thread::ScopedJoinHandle;

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object, ProgramMut};
use rustix::thread::futex;
use weft_apis::{Abi, Count, Item};
use weft_wire::layout::{self, MAX_READS};

use self::btf::{Btf, KernelTypes};
pub use self::features::{Features, Uprobes};
pub use self::flags::ProcessFlags;
use self::objects::{Loader, Maps};
use self::programs::Program;
use self::rings::Rings;
pub use self::symbols::KernelSymbols;
use super::queue::Queue;
use super::{Source, Status};
use crate::{clock, privileges};

/// Why something cannot be had, and the fix.
pub type Lack = (String, &'static str);

/// What to load.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub syscalls: bool,
    /// Whether uprobes are sure to be placed. If not, their programs wait until one is: they take longer to
    /// load than all the others, and most launched jobs never need them.
    pub uprobes_now: bool,
    /// The flags of a process that has none of its own.
    pub default_flags: u32,
    /// The names of the programs whose stacks may be read all the same, as the kernel keeps them.
    pub detailed: [[u8; 16]; layout::MAX_DETAILED_NAMES],
    /// Whether a flood of the other processes' system calls is only counted.
    pub counts_floods: bool,
    pub cpus: u32,
}

pub struct Kernel {
    /// The best kind of uprobe that can be used.
    pub uprobes: Result<Uprobes, Lack>,
    /// Whether interrupts are recorded.
    pub interrupts: bool,
    pub symbols: KernelSymbols,
    loader: Loader,
    _tracepoints: Vec<OwnedFd>,
    rings: Rings,
    has_grown: bool,
    syscall_links: Vec<OwnedFd>,
    syscall_costs: SyscallCosts,
    flags: ProcessFlags,
    /// That of the timer and of page faults, and that of other counters.
    filters: [OwnedFd; 2],
    calls: OnceCell<Object>,
    syscall_programs: Vec<Program>,
}

fn failure(error: libbpf_rs::Error) -> Lack {
    let why = format!("the kernel refused weft's programs ({error:#}; WEFT_BPF_LOG=1 shows why)");
    (why, "Use Linux 5.10 or later, without lockdown. In a container, run weft on the host.")
}

fn is_of_syscalls(tracepoint: &str) -> bool {
    tracepoint.starts_with("sys_")
}

/// What recording was measured to add to a system call.
#[derive(Clone, Copy, Default)]
pub struct SyscallCosts {
    pub logged_ns: u64,
    pub counted_ns: u64,
    /// What it adds besides to a call on a file.
    pub file_ns: u64,
}

/// The time of `call`, from the fastest of a few batches.
fn time_of<T>(call: impl Fn() -> T) -> u64 {
    const CALLS: u64 = 32;
    let batch = |_| {
        let start = clock::now();
        (0..CALLS).for_each(|_| _ = std::hint::black_box(call()));
        (clock::now() - start) / CALLS
    };
    (0..5).map(batch).min().unwrap_or(0)
}

/// The times of three cheap system calls: one that is logged, one that is counted, and one on `file`.
fn time_syscalls(file: &File) -> [u64; 3] {
    let unawaited = AtomicU32::new(0);
    [
        time_of(rustix::process::getppid),
        time_of(|| futex::wake(&unawaited, futex::Flags::PRIVATE, 1)),
        time_of(|| rustix::io::read(file, &mut [0; 0])),
    ]
}

/// What the kernel can do, and its types.
fn study_kernel() -> Result<(Features, KernelTypes), Lack> {
    let bytes = std::fs::read(btf::PATH).map_err(|_| {
        (
            format!("this kernel has no BTF ({})", btf::PATH),
            "Boot a kernel built with CONFIG_DEBUG_INFO_BTF=y.",
        )
    })?;
    let btf =
        Btf::parse(&bytes).ok_or_else(|| ("weft cannot read this kernel's BTF".into(), "Upgrade weft."))?;
    Ok((Features::probe(&btf), KernelTypes::of(&btf).map_err(failure)?))
}

fn create_maps(cpus: u32) -> libbpf_rs::Result<(Maps, Rings)> {
    let buffers = Rings::create(cpus)?;
    let maps = Maps::create(cpus, &buffers[0])?;
    Rings::open(buffers, &maps.rings, &maps.cpus, cpus).map(|rings| (maps, rings))
}

impl Kernel {
    /// Loads and attaches the programs, or says why not and how to mend that.
    pub fn load(wanted: &Wanted) -> Result<Self, Lack> {
        if !privileges::may_trace() {
            return Err(("this user lacks the privileges for it".into(), privileges::FIX));
        }
        if std::env::var_os("WEFT_BPF_LOG").is_none() {
            libbpf_rs::set_print(None);
        }
        if wanted.uprobes_now {
            // Before anything is recorded, since it starts processes.
            features::seccomp_stops_returns();
        }
        let (study, prepared) = std::thread::scope(|scope| {
            let studying = std::thread::Builder::new().spawn_scoped(scope, study_kernel);
            let prepared = create_maps(wanted.cpus);
            let join =
                |thread: ScopedJoinHandle<_>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            (studying.map_or_else(|_| study_kernel(), join), prepared)
        });
        let ((maps, rings), (features, types)) = (prepared.map_err(failure)?, study?);
        Self::attach(Loader { wanted: *wanted, maps, types }, rings, features).map_err(failure)
    }

    fn attach(loader: Loader, rings: Rings, features: Features) -> libbpf_rs::Result<Self> {
        let (wanted, system) = (loader.wanted, loader.system(&features)?);
        let (calls, mut uprobes) = (OnceCell::new(), features.uprobes.clone());
        if let (Ok(kind), true) = (&uprobes, wanted.uprobes_now) {
            match loader.calls(*kind) {
                Ok(loaded) => _ = calls.set(loaded),
                Err(error) => uprobes = Err(failure(error)),
            }
        }
        let (mut tracepoints, mut syscall_programs, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for program in system {
            match program.tracepoint.as_deref().map(is_of_syscalls) {
                Some(true) => syscall_programs.push(program),
                Some(false) => tracepoints.push(program.attach()?),
                None => others.push(program.descriptor),
            }
        }
        let [program, filters @ ..]: [_; 3] =
            others.try_into().map_err(|_| std::io::Error::other("a program is missing"))?;
        let mut kernel = Self {
            symbols: KernelSymbols { program, name: MapHandle::try_from(&loader.maps.kernel_name)? },
            interrupts: features.tracepoint_id("irq_handler_entry").is_some(),
            uprobes,
            _tracepoints: tracepoints,
            rings,
            has_grown: false,
            syscall_links: Vec::new(),
            syscall_costs: SyscallCosts::default(),
            flags: ProcessFlags {
                processes: MapHandle::try_from(&loader.maps.processes)?.into(),
                interpreters: MapHandle::try_from(&loader.maps.interpreters)?.into(),
            },
            filters,
            calls,
            syscall_programs,
            loader,
        };
        if wanted.syscalls {
            let file = File::open(btf::PATH)?;
            let (untraced, pid) = (time_syscalls(&file), std::process::id());
            kernel.attach_syscalls()?;
            let stacks = if wanted.default_flags == layout::TRACED { 0 } else { layout::STACKS };
            kernel.flags.mark(pid, layout::TRACED | layout::CALIBRATING | stacks);
            let traced = time_syscalls(&file);
            let [logged_ns, counted_ns, on_file_ns] =
                [0, 1, 2].map(|call| traced[call].saturating_sub(untraced[call]));
            kernel.syscall_costs =
                SyscallCosts { logged_ns, counted_ns, file_ns: on_file_ns.saturating_sub(logged_ns) };
            kernel.flags.unmark(pid);
        }
        Ok(kernel)
    }

    /// Gives the rings a reserve, and returns whether it has just done so. It tries only once.
    pub fn grow_rings(&mut self) -> bool {
        if std::mem::replace(&mut self.has_grown, true) {
            return false;
        }
        let grown = self.rings.grow(&self.loader.maps.rings);
        tracing::info!(?grown, "growing the kernel's rings");
        true
    }

    /// Starts recording system calls.
    pub fn attach_syscalls(&mut self) -> libbpf_rs::Result<()> {
        self.syscall_links = self.syscall_programs.iter().map(Program::attach).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Takes the tracepoints of system calls away: just by being attached, they slow every call on the machine.
    pub fn detach_syscalls(&mut self) {
        self.syscall_links.clear();
    }

    pub fn syscall_costs(&self) -> SyscallCosts {
        self.syscall_costs
    }

    /// The uprobes' programs, which are loaded if they are not yet.
    fn calls(&self) -> libbpf_rs::Result<&Object> {
        if let Some(calls) = self.calls.get() {
            return Ok(calls);
        }
        let kind = self.uprobes.clone().map_err(|(why, _)| std::io::Error::other(why))?;
        let loaded = self.loader.calls(kind)?;
        Ok(self.calls.get_or_init(|| loaded))
    }

    /// One of the uprobes' programs.
    pub fn program(&self, name: &str) -> libbpf_rs::Result<ProgramMut<'_>> {
        let program = self.calls()?.progs_mut().find(|program| program.name() == OsStr::new(name));
        Ok(program.ok_or_else(|| std::io::Error::other(format!("no program {name}")))?)
    }

    pub fn sample_filter(&self) -> BorrowedFd<'_> {
        self.filters[0].as_fd()
    }

    pub fn counter_filter(&self) -> BorrowedFd<'_> {
        self.filters[1].as_fd()
    }

    pub fn flags(&self) -> &ProcessFlags {
        &self.flags
    }

    /// Tells the uprobes what to capture of `function`.
    pub fn set_plan(&self, function: u16, abi: Abi) -> libbpf_rs::Result<()> {
        let Some(row) = weft_apis::functions().get(usize::from(function)) else { return Ok(()) };
        let mut plan = (row.args.len() as u64).to_le_bytes().to_vec();
        for at_exit in [false, true] {
            let end = plan.len() + MAX_READS * 8;
            let is_unreadable = abi == Abi::Unknown && row.api() == weft_apis::Api::Mpi;
            for read in row.reads.iter().filter(|read| read.at_exit == at_exit && !is_unreadable) {
                let (kind, count) = match read.count {
                    Count::Fixed(count) if read.item == Item::Char => (layout::COUNT_STRING, count),
                    Count::Fixed(count) => (layout::COUNT_FIXED, count),
                    Count::Arg(position) => (layout::COUNT_ARG, position.into()),
                    Count::Pointed(position) => (layout::COUNT_POINTED, position.into()),
                    Count::PerRank => (layout::COUNT_UNKNOWN, u16::MAX),
                };
                plan.extend([read.pointer, abi.size_of(read.item) as u8, kind, 0]);
                plan.extend(u32::from(count).to_le_bytes());
            }
            plan.resize(end, 0);
        }
        let key = u32::from(function) * Abi::ALL.len() as u32 + abi as u32;
        let plans = self.calls()?.maps().find(|map| map.name() == "plans");
        plans.ok_or_else(|| std::io::Error::other("no map of plans"))?.update(
            &key.to_ne_bytes(),
            &plan,
            MapFlags::ANY,
        )
    }
}

impl Source for Kernel {
    fn poll(&mut self, queue: &mut Queue) -> Status {
        self.rings.collect(queue)
    }

    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.rings.alarms()
    }
}

// SAFETY: libbpf's objects are tied to no thread, and this owns them all.
unsafe impl Send for Kernel {}
