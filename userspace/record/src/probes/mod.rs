//! Places and removes uprobes.
//!
//! A return probe replaces the return address on the stack, which ends in a crash if an exception or a fibre
//! leaves the call. Where that may happen, the function's own return instructions are probed instead.

mod cost;
mod handover;
mod instructions;
mod manager;
mod requests;
mod unrecorded;

use std::os::fd::AsRawFd;
use std::thread::JoinHandle;

use libbpf_rs::{Link, UprobeMultiOpts, UprobeOpts};
use rustc_hash::FxHashSet;
use weft_apis::Abi;

pub use self::manager::ProbeManager;
pub use self::requests::{Class, Group, Request, for_functions, for_runtime};
use crate::sources::kernel::{Kernel, Uprobes as Kind};
use weft_decode::ModuleIndex;

/// Removing a link waits for the kernel, so this many are removed at once.
const MAX_CLOSERS: usize = 64;

/// One request's probes, in one process or in all.
struct Placed {
    pid: Option<u32>,
    request: Request,
    entries: Vec<Link>,
    /// Return probes, or probes on return instructions.
    exits: Vec<Link>,
    avoids_return_probes: bool,
    /// Its entries are probed for all processes already.
    is_only_exits: bool,
}

impl Placed {
    fn take_links(&mut self) -> impl Iterator<Item = Link> + use<> {
        std::mem::take(&mut self.entries).into_iter().chain(std::mem::take(&mut self.exits))
    }
}

pub struct Uprobes {
    pub kind: Kind,
    placed: Vec<Placed>,
    /// The classes whose probes are away for now.
    suspended: Vec<Class>,
    planned: FxHashSet<(u16, Abi)>,
    closers: Vec<JoinHandle<()>>,
}

impl Uprobes {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            placed: Vec::new(),
            suspended: Vec::new(),
            planned: FxHashSet::default(),
            closers: Vec::new(),
        }
    }

    fn in_force(&self, pid: Option<u32>, module: ModuleIndex) -> impl Iterator<Item = &Placed> {
        self.placed.iter().filter(move |placed| {
            placed.request.module == module && (placed.pid.is_none() || placed.pid == pid)
        })
    }

    /// The modules that have probes.
    pub fn modules(&self) -> impl Iterator<Item = ModuleIndex> {
        self.placed.iter().map(|placed| placed.request.module)
    }

    /// Whether `module` has probes in `pid`.
    pub fn covers(&self, pid: u32, module: ModuleIndex) -> bool {
        self.in_force(Some(pid), module).next().is_some()
    }

    /// How many of its functions have.
    pub fn count(&self, pid: u32, module: ModuleIndex) -> usize {
        self.in_force(Some(pid), module).map(|placed| placed.request.functions.len()).sum()
    }

    /// Whether the function at `address` has.
    pub fn has_probe(&self, pid: u32, module: ModuleIndex, address: u64) -> bool {
        self.in_force(Some(pid), module)
            .any(|placed| placed.request.functions.iter().any(|it| it.address == address))
    }

    /// Places the probes of `request` that are not in force yet.
    pub fn place(
        &mut self,
        kernel: &Kernel,
        pid: Option<u32>,
        mut request: Request,
        is_fragile: bool,
    ) -> libbpf_rs::Result<()> {
        let probed: FxHashSet<_> = self
            .in_force(pid, request.module)
            .flat_map(|it| &it.request.functions)
            .map(|it| it.address)
            .collect();
        request.functions.retain(|function| !probed.contains(&function.address));
        if request.functions.is_empty() {
            return Ok(());
        }
        for function in &request.functions {
            if self.planned.insert((function.id, request.abi)) {
                kernel.set_plan(function.id, request.abi)?;
            }
        }
        // Exceptions pass through the user's own functions as a matter of course.
        let avoids_return_probes = is_fragile || request.class.group == Group::User;
        let mut placed = Placed {
            pid,
            request,
            entries: Vec::new(),
            exits: Vec::new(),
            avoids_return_probes,
            is_only_exits: false,
        };
        self.link_all(kernel, &mut placed)?;
        self.placed.push(placed);
        Ok(())
    }

    fn link_all(&mut self, kernel: &Kernel, placed: &mut Placed) -> libbpf_rs::Result<()> {
        if self.suspended.contains(&placed.request.class) {
            return Ok(());
        }
        let uses_session = self.kind == Kind::Session && !placed.avoids_return_probes;
        let program = if uses_session { "on_call_session" } else { "on_call_entry" };
        // Exits go first, so that no call is entered that cannot be seen to end.
        let linked = self.link_exits(kernel, placed).and_then(|()| {
            let sites = if placed.is_only_exits { Vec::new() } else { placed.request.entries(true) };
            self.link(kernel, program, &placed.request, placed.pid, sites, false, &mut placed.entries)
        });
        linked.inspect_err(|_| self.close(placed.take_links().collect()))
    }

    /// Takes a class of probes out of every process.
    pub fn suspend(&mut self, class: Class) {
        self.suspended.push(class);
        let placed = self.placed.iter_mut().filter(|placed| placed.request.class == class);
        let links = placed.flat_map(Placed::take_links).collect();
        self.close(links);
    }

    /// Puts it back.
    pub fn resume(&mut self, kernel: &Kernel, class: Class) {
        // An old link beside the new would count each call twice.
        self.wait();
        self.suspended.retain(|suspended| *suspended != class);
        let mut all = std::mem::take(&mut self.placed);
        // Only a process that has exited refuses probes that it had before.
        all.retain_mut(|placed| placed.request.class != class || self.link_all(kernel, placed).is_ok());
        self.placed = all;
    }

    fn link_exits(&self, kernel: &Kernel, placed: &mut Placed) -> libbpf_rs::Result<()> {
        let request = &placed.request;
        match (placed.avoids_return_probes, self.kind) {
            _ if self.suspended.contains(&request.class) => Ok(()),
            (true, _) => self.link(
                kernel,
                "on_call_exit",
                request,
                placed.pid,
                request.exits(),
                false,
                &mut placed.exits,
            ),
            (false, Kind::Session) => Ok(()),
            (false, _) => self.link(
                kernel,
                "on_call_exit",
                request,
                placed.pid,
                request.entries(false),
                true,
                &mut placed.exits,
            ),
        }
    }

    /// Attaches `program` at each (file offset, cookie) of `sites`.
    #[allow(clippy::too_many_arguments)]
    fn link(
        &self,
        kernel: &Kernel,
        program: &str,
        request: &Request,
        pid: Option<u32>,
        sites: Vec<(usize, u64)>,
        retprobe: bool,
        links: &mut Vec<Link>,
    ) -> libbpf_rs::Result<()> {
        let session = program == "on_call_session";
        let program = kernel.program(program)?;
        let (pid, path) =
            (pid.map_or(-1, |pid| pid as i32), format!("/proc/self/fd/{}", request.file.as_raw_fd()));
        if self.kind == Kind::Classic {
            for (offset, cookie) in sites {
                links.push(program.attach_uprobe_with_opts(
                    pid,
                    &path,
                    offset,
                    UprobeOpts { cookie, retprobe, ..Default::default() },
                )?);
            }
        } else if !sites.is_empty() {
            let (offsets, cookies) = sites.into_iter().unzip();
            let options = UprobeMultiOpts { offsets, cookies, retprobe, session, ..Default::default() };
            links.push(program.attach_uprobe_multi_with_opts(pid, &path, "", options)?);
        }
        Ok(())
    }

    /// Moves `pid` from return probes to probes on return instructions. It has been marked fragile, so
    /// session probes already leave its returns alone.
    pub fn avoid_return_probes(&mut self, kernel: &Kernel, pid: u32) {
        let mut all = std::mem::take(&mut self.placed);
        let shared = all
            .iter()
            .filter(|placed| placed.pid.is_none() && !placed.avoids_return_probes)
            .map(|placed| placed.request.clone());
        let own = |request| Placed {
            pid: Some(pid),
            request,
            entries: Vec::new(),
            exits: Vec::new(),
            avoids_return_probes: false,
            is_only_exits: true,
        };
        let shared: Vec<_> = shared.map(own).collect();
        all.extend(shared);
        for placed in all.iter_mut().filter(|placed| placed.pid == Some(pid) && !placed.avoids_return_probes)
        {
            // The return probes must be gone before the process goes on.
            self.close(std::mem::take(&mut placed.exits));
            placed.avoids_return_probes = true;
            // Without these, its calls are still counted, and marked as having no end.
            let _ = self.link_exits(kernel, placed);
        }
        self.placed = all;
        if self.kind != Kind::Session {
            self.wait();
        }
    }

    /// Removes those probes of `pid` that are `unwanted`.
    pub fn remove(&mut self, pid: u32, unwanted: impl Fn(&Request) -> bool) {
        let removed =
            self.placed.extract_if(.., |placed| placed.pid == Some(pid) && unwanted(&placed.request));
        let links = removed.flat_map(|mut placed| placed.take_links()).collect();
        self.close(links);
    }

    pub fn remove_all(&mut self) {
        let links: Vec<_> = self.placed.drain(..).flat_map(|mut placed| placed.take_links()).collect();
        if self.kind == Kind::Classic && !links.is_empty() {
            handover::drop_in_background(links);
        } else {
            self.close(links);
        }
    }

    fn close(&mut self, mut links: Vec<Link>) {
        self.closers.retain(|closer| !closer.is_finished());
        let each = links.len().div_ceil(MAX_CLOSERS);
        while !links.is_empty() {
            let share = links.split_off(links.len().saturating_sub(each));
            // If no thread can start, the links are dropped here with the closure.
            self.closers.extend(std::thread::Builder::new().stack_size(128 << 10).spawn(move || drop(share)));
        }
    }

    fn wait(&mut self) {
        self.closers.drain(..).for_each(|closer| drop(closer.join()));
    }
}

impl Drop for Uprobes {
    fn drop(&mut self) {
        self.remove_all();
        self.wait();
    }
}
