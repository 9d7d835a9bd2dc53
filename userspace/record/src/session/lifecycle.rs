//! Follows processes as they appear, load code, run other programs and exit.

use weft_apis::Api;
use weft_ebpf_probes::handshake::{self, SPARE_RINGS};
use weft_ebpf_probes::layout::STACKS;
use weft_ebpf_probes::raw::{self, Record};
use weft_proto::{Kind, Nanos, ProcessId, State, schema};
use weft_symbols::maps::Mapping;

use super::Session;
use super::rings::Until;
use crate::code::ModuleIndex;
use crate::rendezvous::Ring;
use crate::setting::{self, Placement};
use crate::tasks::{Loaded, Process, Task};
use crate::{Target, clock, procfs};

/// Why a program image ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exit,
    Exec,
    Recording,
}

impl Session {
    fn insert(&mut self, about: schema::Process) -> &mut Process {
        let id: ProcessId = self.out.new_id();
        let is_detailed = !matches!(self.options.target, Target::All) || self.options.all_stacks;
        let command = if about.command.is_empty() { vec![about.name.clone()] } else { about.command.clone() };
        let about = schema::Process { id: id.0, host: 1, traced: true, command, ..about };
        let mut process = Box::new(Process { about, is_detailed, ..Process::default() });
        process.publish(&mut self.out);
        self.processes.entry(process.about.pid).insert_entry(process).into_mut()
    }

    /// Takes in a process whose start was not seen. Its threads follow in [`Self::adopt_threads`].
    pub(super) fn adopt(&mut self, pid: u32, was_running: bool) {
        let Some(stat) = procfs::Stat::read(pid, pid).filter(|_| procfs::is_alive(pid)) else {
            return self.kernel.iter().for_each(|kernel| kernel.unmark(pid));
        };
        let parent =
            self.processes.get(&stat.parent).map(|parent| (parent.about.id, parent.about.joined_late));
        let birth_ns = stat.birth_ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second());
        let (name, kernel_thread, cgroup) = (stat.name, stat.kernel_thread, procfs::cgroup(pid));
        let about = schema::Process {
            pid,
            birth_ns,
            parent: parent.map_or(0, |it| it.0),
            name,
            kernel_thread,
            cgroup,
            ..Default::default()
        };
        self.outcome.processes += 1;
        self.insert(about).was_running = was_running;
        // A command that is being held is still a copy of weft.
        if self.is_held(pid) {
            return;
        }
        self.read_setting(pid);
        self.read_mappings(pid);
        if let Some(process) = self.processes.get_mut(&pid) {
            let has_mpi =
                process.loaded.iter().any(|it| self.shared.code.module(it.module).apis.contains(&Api::Mpi));
            // A rank's forked child has its library and variables too.
            process.about.joined_late = has_mpi && !parent.is_some_and(|(_, is_rank)| is_rank);
        }
    }

    /// Reads a process's arguments, variables and binding, unless it has gone or moved on to another program.
    fn read_setting(&mut self, pid: u32) {
        let Some(process) = self.processes.get_mut(&pid).filter(|process| process.is_detailed) else {
            return;
        };
        let (command, environment) = (procfs::command(pid), procfs::environment(pid));
        if command.is_empty() {
            return;
        }
        (process.about.command, process.about.variables) = (command, setting::allowed(&environment));
        process.about.binding = procfs::binding(pid);
        process.in_inner_namespace = Some(procfs::is_in_inner_namespace(pid));
        if !process.calls.mpi.is_used {
            process.calls.mpi.placement = Placement::read(pid, &environment);
        }
    }

    fn read_mappings(&mut self, pid: u32) {
        let mut mappings = procfs::code_mappings(pid);
        let program = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        mappings.sort_by_key(|mapping| {
            !program.to_string_lossy().starts_with(&mapping.path) || mapping.path.is_empty()
        });
        let now = clock::now();
        mappings.into_iter().for_each(|mapping| self.add_mapping(pid, now, mapping));
    }

    pub(super) fn mapped(&mut self, pid: u32, time: Nanos, record: &Record) {
        let [start, end, offset, device, inode] = [0, 1, 2, 3, 4].map(|index| record.word(index));
        let path = raw::text(record.rest(5));
        let (path, deleted) = path.strip_suffix(" (deleted)").map_or((&*path, false), |path| (path, true));
        let mapping =
            Mapping { start, end, offset, executable: true, device, inode, path: path.into(), deleted };
        match self.processes.get_mut(&pid).map(|process| &mut process.next_image) {
            Some(Some(next_image)) => next_image.push(mapping),
            Some(None) => self.add_mapping(pid, time, mapping),
            None => {}
        }
    }

    fn add_mapping(&mut self, pid: u32, since: Nanos, mapping: Mapping) {
        let (Some(process), code) = (self.processes.get_mut(&pid), &mut self.shared.code) else { return };
        let sites = &mut process.calls.sites;
        let Some(index) = code.load_mapped(pid, &mapping) else { return };
        let module = code.module(index).clone();
        if sites.space.locate(mapping.start).is_none_or(|(known, _)| known != index) {
            sites.forget_range(mapping.start..mapping.end);
        }
        sites.space.map(mapping.start, mapping.end, mapping.offset, index, module.elf.clone());
        if sites.modules.contains(&index) {
            return;
        }
        let is_loader = |index: &ModuleIndex| code.module(*index).part_of == Some(Api::OpenCl);
        if is_loader(&index) && sites.modules.iter().any(is_loader) && process.has_inline_library {
            let (name, path) = (&process.about.name, &mapping.path);
            let text = format!(
                "{name} loads a second OpenCL loader, {path}. The commands that go through it are not recorded; make the program use one loader."
            );
            self.out.notice(ProcessId(process.about.id), text);
        }
        sites.modules.push(index);
        process.has_inline_library |= module.is_inline_library && self.rendezvous.is_some();
        let untraced = &mut process.about.untraced_apis;
        untraced.extend(module.untraced_api.map(String::from).filter(|api| !untraced.contains(api)));
        let loaded = Loaded { module: index, mapping, since };
        process.undecided.push(loaded.clone());
        process.loaded.push(loaded);
        let is_promoted = !module.apis.is_empty() && !std::mem::replace(&mut process.is_detailed, true);
        if process.is_detailed {
            let listed = process.about.modules.len();
            process
                .about
                .modules
                .extend(sites.modules[listed..].iter().map(|&index| code.module_id(&mut self.out, index).0));
        }
        if is_promoted {
            self.kernel.iter().for_each(|kernel| kernel.mark_if_alive(pid, STACKS));
            self.read_setting(pid);
        }
    }

    pub(super) fn forked(&mut self, parent_pid: u32, time: Nanos, record: &Record) {
        let task = Task::parse(record.body);
        let is_new_process = task.pid == task.tid;
        // One that was adopted as it started is known already.
        if self
            .processes
            .get(&task.pid)
            .is_some_and(|it| it.threads.contains_key(&task.tid) && record.time <= self.host.start_ns)
        {
            return;
        }
        let parent_name = self.processes.get(&parent_pid).map(|parent| parent.about.name.clone());
        let name = Some(task.name()).filter(|name| !name.is_empty()).or(parent_name).unwrap_or_default();
        if is_new_process {
            self.end_process(task.pid, time, Ending::Exit);
            self.outcome.processes += 1;
            let parent = self.processes.remove(&parent_pid);
            let inherited = parent.as_ref().map(|parent| parent.about.clone()).unwrap_or_default();
            let schema::Process { id: parent_id, command, binding, variables, modules, cgroup, .. } =
                inherited;
            let (pid, birth_ns, kernel_thread) = (task.pid, task.birth, task.kernel_thread);
            let about = schema::Process {
                pid,
                birth_ns,
                parent: parent_id,
                name: name.clone(),
                command,
                kernel_thread,
                ..Default::default()
            };
            let child = self.insert(schema::Process { binding, variables, modules, cgroup, ..about });
            child.is_fork = true;
            if let Some(parent) = parent {
                (child.is_detailed, child.has_inline_library) =
                    (parent.is_detailed, parent.has_inline_library);
                (child.calls.sites, child.calls.inline_apis) =
                    (parent.calls.sites.clone(), parent.calls.inline_apis.clone());
                child.calls.mpi.placement = parent.calls.mpi.placement.clone();
                child.loaded =
                    parent.loaded.iter().map(|loaded| Loaded { since: time, ..loaded.clone() }).collect();
                child.undecided = child.loaded.clone();
                self.processes.insert(parent_pid, parent);
            }
        }
        self.bystanders.forget(&task);
        if let Some(process) = self.processes.get_mut(&task.pid) {
            process.remove_thread(&mut self.out, &self.clock, task.tid, time, true);
            process.add_thread(&mut self.out, task.tid, name, time, (State::Runnable, 0));
        }
    }

    pub(super) fn exec_begins(&mut self, pid: u32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.next_image = Some(Vec::new());
        }
    }

    pub(super) fn executed(&mut self, time: Nanos, record: &Record) {
        let (task, cpu) = (Task::parse(record.body), u32::from(record.head.cpu));
        let Some(old) = self.processes.get_mut(&task.pid) else { return };
        let mappings = old.next_image.take().unwrap_or_default();
        // Any thread may run a program, and takes over the main thread's id.
        let old_tid =
            Some(record.word(4) as u32).filter(|tid| old.threads.contains_key(tid)).unwrap_or(task.tid);
        let (mut prev, mut faults) = Default::default();
        if let Some(thread) = old.threads.get_mut(&old_tid) {
            (prev, faults) = (thread.id(), thread.faults);
            if let Some(function) = thread.syscall.take() {
                thread.emit(&mut self.out, time, Kind::SyscallExit { function, result: 0 });
            }
        }
        let schema::Process { pid, birth_ns, exec_count, parent, .. } = old.about;
        let is_command = exec_count == 0
            && matches!(&self.options.target, Target::Launch(launched) if launched.pid == pid);
        let command = if is_command { self.host.command.clone() } else { Vec::new() };
        let cgroup = if procfs::is_alive(pid) { procfs::cgroup(pid) } else { old.about.cgroup.clone() };
        self.end_process(pid, time, Ending::Exec);
        self.bystanders.forget(&task);
        let about = schema::Process {
            pid,
            birth_ns,
            exec_count: exec_count + 1,
            parent,
            name: task.name(),
            command,
            cgroup,
            ..Default::default()
        };
        self.insert(about);
        if let Some(process) = self.processes.get_mut(&pid) {
            let thread = process.add_thread(&mut self.out, pid, task.name(), time, (State::Running, cpu));
            thread.faults = faults;
            let next = thread.id();
            self.on_cpu(cpu, time, Kind::Switch { cpu, prev, state: State::Dead, next });
        }
        if procfs::Stat::read(pid, pid).is_some_and(|stat| stat.name == task.name()) {
            self.read_setting(pid);
        }
        mappings.into_iter().for_each(|mapping| self.add_mapping(pid, time, mapping));
    }

    pub(super) fn exited(&mut self, time: Nanos, record: &Record) {
        let task = Task::parse(record.body);
        self.drain_rings(task.pid, Until::ThreadEnd(task.tid, time));
        let Some(process) = self.processes.get_mut(&task.pid) else { return };
        let thread = process.remove_thread(&mut self.out, &self.clock, task.tid, time, true);
        let is_last = if self.kernel.is_some() { record.head.extra != 0 } else { process.threads.is_empty() };
        let status = u16::try_from(record.word(4)).ok().filter(|_| is_last).map(i32::from);
        process.about.exit_status =
            status.map(|status| if status & 127 == 0 { status >> 8 } else { 128 + (status & 127) });
        if matches!(&self.options.target, Target::Launch(launched) if launched.pid == task.pid) {
            self.host.exit_status = process.about.exit_status;
        }
        match (thread, u32::from(record.head.cpu)) {
            (Some(id), _) if self.kernel.is_some() => self.bystanders.keep(task, id),
            // Its perf events are gone before it leaves its CPU.
            (Some(prev), cpu) => self.on_cpu(
                cpu,
                time,
                Kind::Switch { cpu, prev, state: State::Dead, next: Default::default() },
            ),
            _ => {}
        }
        if is_last {
            self.end_process(task.pid, time, Ending::Exit);
        }
    }

    /// Writes the last of a program image, and forgets it.
    pub(super) fn end_process(&mut self, pid: u32, time: Nanos, ending: Ending) {
        self.drain_rings(pid, Until::ProcessEnd(time));
        let Some(mut process) = self.processes.remove(&pid) else { return };
        for tid in process.threads.keys().copied().collect::<Vec<_>>() {
            process.remove_thread(&mut self.out, &self.clock, tid, time, ending != Ending::Recording);
        }
        process.calls.opencl.finish(&mut self.out, time);
        self.note_gaps(&mut process, time, ending);
        process.publish(&mut self.out);
        self.arrivals.roll.note(&process.about, &process.calls.mpi.placement);
        self.outcome.ranks += u64::from(process.about.rank.is_some());
        // A process's probes stay with it through an exec.
        if let (Some(uprobes), Ending::Exit) = (&mut self.uprobes, ending) {
            uprobes.remove(pid, |_| true);
        }
    }

    pub(super) fn take_message(&mut self, number: u64) {
        let Some(message) = self.messages.remove(&number) else { return };
        let pid = message.pid;
        // With no kernel source, a message is the only sign of a process. Only the job's user can send one.
        if self.perf.is_none() && !self.processes.contains_key(&pid) {
            self.adopt(pid, false);
            self.adopt_threads(pid, message.time);
        }
        let Some(process) = self.processes.get_mut(&pid) else { return };
        match message.kind {
            handshake::RING => process.rings.extend(message.attached.as_ref().and_then(Ring::map)),
            handshake::SANDBOXED => {
                let name = &process.about.name;
                let text = format!(
                    "{name} uses seccomp. From then on, the calls of its forked children, of libraries that it loads and of more than {SPARE_RINGS} new threads are not recorded; --probes uprobe gets them."
                );
                self.out.notice(process.id(), text);
            }
            handshake::LOADED => {
                self.read_setting(pid);
                if self.perf.is_none() || self.out.lost > 0 {
                    self.read_mappings(pid);
                }
                self.leave_to_inline_library(pid);
                self.waiting.push(message);
            }
            _ => {}
        }
    }
}
