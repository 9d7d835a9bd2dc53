//! Follows processes as they appear, load code, run other programs and exit.

use weft_apis::Api;
use weft_decode::Progress;
use weft_proto::{Kind, Nanos, ProcessId, State, schema};
use weft_symbols::maps::Mapping;
use weft_wire::buffer::ABANDONED;
use weft_wire::layout::STACKS;
use weft_wire::raw::{self, Record};

use super::buffers::Until;
use super::bystanders::Task;
use super::{Ended, Ending, Loaded, Process, ProcessTable};
use crate::modules::code_mappings;
use crate::recording::Recording;
use crate::{clock, procfs, setting};

/// The peak resident size in an `EXEC` or a `TASK_EXIT` record.
fn peak_bytes(record: &Record) -> u64 {
    record.word(5).saturating_mul(rustix::param::page_size() as u64)
}

impl ProcessTable {
    fn insert(&mut self, recording: &mut Recording, about: schema::Process) -> &mut Process {
        let id: ProcessId = recording.out.new_id();
        let command = if about.command.is_empty() { vec![about.name.clone()] } else { about.command.clone() };
        let about = schema::Process { id: id.0, host: 1, traced: true, command, ..about };
        let is_named_by_pid = self.details.names_process(about.pid);
        if is_named_by_pid {
            self.flags.iter().for_each(|flags| flags.mark_if_alive(about.pid, STACKS));
        }
        let is_named = self.details.meet_program(&about.name) || is_named_by_pid;
        let mut process = Box::new(Process::new(about, is_named || self.details.is_everyone()));
        process.publish(&mut recording.out, 0);
        self.processes.entry(process.about.pid).insert_entry(process).into_mut()
    }

    /// Takes in a command that is being held, and so is still a copy of weft.
    pub fn adopt_held(&mut self, recording: &mut Recording, pid: u32) {
        let Some(stat) = procfs::Stat::read(pid, pid).filter(|_| procfs::is_alive(pid)) else {
            return self.flags.iter().for_each(|flags| flags.unmark(pid));
        };
        let parent = self.processes.get(&stat.parent).map_or(0, |parent| parent.about.id);
        let birth_ns = procfs::ticks_to_ns(stat.birth_ticks);
        // The kernel itself compares the names of programs that start later: by now, one of those may run another.
        if self.details.meet_program(&stat.name) {
            self.flags.iter().for_each(|flags| flags.mark_if_alive(pid, STACKS));
        }
        let (name, kernel_thread, cgroup) = (stat.name, stat.kernel_thread, procfs::cgroup(pid));
        let about =
            schema::Process { pid, birth_ns, parent, name, kernel_thread, cgroup, ..Default::default() };
        self.count += 1;
        self.insert(recording, about);
    }

    /// Takes in a process whose start was not seen. Its threads follow in [`Self::adopt_threads`].
    pub fn adopt(&mut self, recording: &mut Recording, pid: u32, was_running: bool) {
        self.adopt_held(recording, pid);
        let parent = procfs::Stat::read(pid, pid).and_then(|stat| self.processes.get(&stat.parent));
        let has_rank_parent = parent.is_some_and(|parent| parent.about.joined_late);
        self.read_setting(pid);
        self.read_mappings(recording, pid);
        if let Some(process) = self.processes.get_mut(&pid) {
            let has_mpi = process
                .loaded
                .iter()
                .any(|it| recording.shared.code.module(it.module).apis.contains(&Api::Mpi));
            // A rank's forked child has its library and variables too.
            (process.about.joined_late, process.was_running) = (has_mpi && !has_rank_parent, was_running);
        }
    }

    /// Takes in a process that no event of the kernel's has announced. Returns whether it is new.
    pub fn adopt_unannounced(&mut self, recording: &mut Recording, pid: u32, time: Nanos) -> bool {
        if self.contains(pid) {
            return false;
        }
        self.adopt(recording, pid, false);
        self.adopt_threads(recording, pid, time);
        self.contains(pid)
    }

    /// Reads a process's name again, where its exec would go unseen.
    pub fn read_name(&mut self, pid: u32) {
        if let Some((process, stat)) = self.get_mut(pid).zip(procfs::Stat::read(pid, pid)) {
            process.about.name = stat.name;
        }
    }

    /// Reads a process's arguments, variables and binding, unless it has gone or moved on to another program.
    pub fn read_setting(&mut self, pid: u32) {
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
            process.calls.mpi.placement = setting::placement(pid, &environment);
            process.calls.mpi.job_of_siblings =
                procfs::Stat::read(pid, pid).map(|it| format!("pid-{}", it.parent));
        }
    }

    pub fn read_mappings(&mut self, recording: &mut Recording, pid: u32) {
        let mut mappings = code_mappings(pid);
        let program = procfs::program(pid);
        mappings.sort_by_key(|mapping| {
            !program.to_string_lossy().starts_with(&mapping.path) || mapping.path.is_empty()
        });
        let now = clock::now();
        mappings.into_iter().for_each(|mapping| self.add_mapping(recording, pid, now, mapping));
    }

    pub fn mapped(&mut self, recording: &mut Recording, pid: u32, time: Nanos, record: &Record) {
        let [start, end, offset, device, inode] = [0, 1, 2, 3, 4].map(|index| record.word(index));
        let path = raw::text(record.rest(5));
        let (path, deleted) = path.strip_suffix(" (deleted)").map_or((&*path, false), |path| (path, true));
        let mapping =
            Mapping { start, end, offset, executable: true, device, inode, path: path.into(), deleted };
        match self.processes.get_mut(&pid).map(|process| &mut process.next_image) {
            Some(Some(next_image)) => next_image.push(mapping),
            Some(None) => self.add_mapping(recording, pid, time, mapping),
            None => {}
        }
    }

    fn add_mapping(&mut self, recording: &mut Recording, pid: u32, since: Nanos, mapping: Mapping) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let Some(index) = self.modules.load_mapped(&mut recording.shared.code, pid, &mapping) else {
            return process.add_generated(&mut recording.shared.code, &mapping);
        };
        let space = &process.calls.sites.space;
        // The notes so far may name addresses in the code that this replaces.
        if [mapping.start, mapping.end - 1]
            .iter()
            .any(|at| space.locate(*at).is_some_and(|(known, _)| known != index))
        {
            process.drain(recording, Until::Each(Progress::Notes));
        }
        let (sites, code) = (&mut process.calls.sites, &mut recording.shared.code);
        let module = code.module(index).clone();
        if sites.space.locate(mapping.start).is_none_or(|(known, _)| known != index) {
            sites.forget_range(mapping.start..mapping.end);
            if !module.apis.is_empty() && !process.unscanned.contains(&index) {
                process.unscanned.push(index);
            }
        }
        sites.space.map(mapping.start, mapping.end, mapping.offset, index, module.elf.clone());
        if sites.modules.contains(&index) {
            return;
        }
        sites.modules.push(index);
        process.has_inline_library |= module.is_inline_library && self.has_rendezvous;
        let modules = sites.modules.iter().map(|&index| &**code.module(index));
        if modules.clone().any(|module| module.untraced_api.is_some()) {
            process.about.untraced_apis =
                weft_decode::device_apis(modules).into_iter().map(String::from).collect();
        }
        let loaded = Loaded { module: index, mapping, since };
        process.undecided.push(loaded.clone());
        process.loaded.push(loaded);
        let is_promoted = !module.apis.is_empty() && !std::mem::replace(&mut process.is_detailed, true);
        if process.is_detailed {
            let listed = process.about.modules.len();
            process.about.modules.extend(
                sites.modules[listed..].iter().map(|&index| code.module_id(&mut recording.out, index).0),
            );
        }
        if is_promoted {
            self.flags.iter().for_each(|flags| flags.mark_if_alive(pid, STACKS));
            self.read_setting(pid);
        }
        if is_promoted || module.interpreter.is_some() {
            self.find_interpreter(recording, pid);
        }
    }

    pub fn forked(&mut self, recording: &mut Recording, parent_pid: u32, time: Nanos, record: &Record) {
        let task = Task::parse(record.body);
        let is_new_process = task.pid == task.tid;
        // One that was adopted as it started is known already.
        if self
            .processes
            .get(&task.pid)
            .is_some_and(|it| it.threads.contains_key(&task.tid) && record.time <= recording.host.start_ns)
        {
            return;
        }
        let parent_name = self.processes.get(&parent_pid).map(|parent| parent.about.name.clone());
        let name = Some(task.name()).filter(|name| !name.is_empty()).or(parent_name).unwrap_or_default();
        if is_new_process {
            self.end(recording, task.pid, time, Ending::Exit);
            self.count += 1;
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
            let child =
                self.insert(recording, schema::Process { binding, variables, modules, cgroup, ..about });
            child.is_fork = true;
            if let Some(parent) = parent {
                (child.is_detailed, child.has_inline_library) =
                    (parent.is_detailed || child.is_detailed, parent.has_inline_library);
                (child.has_reported, child.cgroup_key) = (parent.has_reported, parent.cgroup_key);
                (child.calls.sites, child.calls.inline_apis) =
                    (parent.calls.sites.clone(), parent.calls.inline_apis.clone());
                child.calls.mpi.placement = parent.calls.mpi.placement.clone();
                child.loaded =
                    parent.loaded.iter().map(|loaded| Loaded { since: time, ..loaded.clone() }).collect();
                child.undecided = child.loaded.clone();
                parent.interpreter.into_iter().for_each(|it| self.inherit_interpreter(pid, it, time));
                self.processes.insert(parent_pid, parent);
            }
        }
        self.bystanders.forget(&task);
        if let Some(process) = self.processes.get_mut(&task.pid) {
            self.retired
                .threads
                .extend(process.remove_thread(recording, task.tid, time, true).map(|id| id.0));
            process.add_thread(&mut recording.out, task.tid, name, time, (State::Runnable, 0));
        }
    }

    pub fn exec_begins(&mut self, pid: u32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.next_image = Some(Vec::new());
        }
    }

    pub fn executed(&mut self, recording: &mut Recording, time: Nanos, record: &Record) {
        let (task, cpu) = (Task::parse(record.body), u32::from(record.head.cpu));
        let Some(old) = self.processes.get_mut(&task.pid) else { return };
        let mappings = old.next_image.take().unwrap_or_default();
        // Any thread may run a program, and takes over the main thread's id.
        let old_tid =
            Some(record.word(4) as u32).filter(|tid| old.threads.contains_key(tid)).unwrap_or(task.tid);
        let (mut prev, mut faults) = Default::default();
        if let Some(thread) = old.threads.get_mut(&old_tid) {
            (prev, faults) = (thread.id(), thread.faults);
            thread.end_syscall(&mut recording.out, time, 0);
        }
        let schema::Process { pid, birth_ns, exec_count, parent, .. } = old.about;
        let is_command = exec_count == 0 && self.command == Some(pid);
        let command = if is_command { recording.host.command.clone() } else { Vec::new() };
        let (cgroup, cgroup_key) = match record.word(6) {
            key if (key == 0 || key != old.cgroup_key) && procfs::is_alive(pid) => (procfs::cgroup(pid), key),
            _ => (old.about.cgroup.clone(), old.cgroup_key),
        };
        self.end(recording, pid, time, Ending::Exec);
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
        let new = self.insert(recording, about);
        (new.memory.inherited_peak, new.cgroup_key) = (peak_bytes(record), cgroup_key);
        if let Some(process) = self.processes.get_mut(&pid) {
            let thread =
                process.add_thread(&mut recording.out, pid, task.name(), time, (State::Running, cpu));
            thread.faults = faults;
            let next = thread.id();
            recording.out.on_cpu(cpu, time, Kind::Switch { cpu, prev, state: State::Dead, next });
        }
        let is_detailed = self.processes.get(&pid).is_some_and(|process| process.is_detailed);
        if is_detailed && procfs::Stat::read(pid, pid).is_some_and(|stat| stat.name == task.name()) {
            self.read_setting(pid);
        }
        mappings.into_iter().for_each(|mapping| self.add_mapping(recording, pid, time, mapping));
    }

    pub fn exited(&mut self, recording: &mut Recording, time: Nanos, record: &Record) {
        let task = Task::parse(record.body);
        let Some(process) = self.processes.get_mut(&task.pid) else { return };
        process.drain(recording, Until::ThreadEnd(task.tid, time));
        if record.head.extra != 0 {
            process.end_memory(&mut recording.out, time, peak_bytes(record));
        }
        let thread = process.remove_thread(recording, task.tid, time, true);
        let is_last = if self.flags.is_some() { record.head.extra != 0 } else { process.threads.is_empty() };
        let status = u16::try_from(record.word(4)).ok().filter(|_| is_last).map(i32::from);
        process.about.exit_status =
            status.map(|status| if status & 127 == 0 { status >> 8 } else { 128 + (status & 127) });
        process.about.exited = status.is_some_and(|status| status & 127 == 0);
        let is_watched = process.about.lane != 0 || process.about.signal_stack != 0;
        self.has_failures |= is_watched && process.about.exit_status.is_some_and(|status| status != 0);
        if self.command == Some(task.pid) {
            (recording.host.exit_status, recording.host.exited) =
                (process.about.exit_status, process.about.exited);
        }
        match (thread, u32::from(record.head.cpu)) {
            (Some(id), _) if self.flags.is_some() => self.bystanders.keep(task, id),
            // Its perf events are gone before it leaves its CPU.
            (Some(prev), cpu) => {
                recording.out.on_cpu(
                    cpu,
                    time,
                    Kind::Switch { cpu, prev, state: State::Dead, next: Default::default() },
                );
                self.retired.threads.push(prev.0);
            }
            _ => {}
        }
        if is_last {
            self.end(recording, task.pid, time, Ending::Exit);
        }
    }

    /// Writes the last of a program image's events, and moves it to [`Self::ended`].
    pub fn end(&mut self, recording: &mut Recording, pid: u32, time: Nanos, ending: Ending) {
        let Some(mut process) = self.processes.remove(&pid) else { return };
        // This ends the whole process's session, which is why the end of one thread does not say it.
        process.buffers.iter().for_each(|buffer| buffer.order(ABANDONED));
        process.drain(recording, Until::Each(Progress::End(time)));
        for tid in process.threads.keys().copied().collect::<Vec<_>>() {
            let thread = process.remove_thread(recording, tid, time, ending != Ending::Recording);
            self.retired.threads.extend(thread.map(|id| id.0));
        }
        process.calls.opencl.finish(&mut recording.out, time);
        process.calls.cuda.finish(&mut recording.out, time);
        self.retired.processes.push(process.about.id);
        self.ended.push(Ended { process, time, ending });
    }
}
