//! Chooses how each module's calls are recorded, and accounts for the spans in which they were not.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use weft_apis::{Api, BODY};
use weft_decode::{Code, Module, ModuleIndex};
use weft_proto::{Lane, Nanos, ProcessId, schema};
use weft_wire::layout::{FRAGILE, STACKS};

use super::{Class, Group, Request, Uprobes, unrecorded};
use crate::modules::{self, Modules};
use crate::recording::Recording;
use crate::sources::Sources;
use crate::sources::kernel::{Kernel, Uprobes as Kind, features};
use crate::table::{Ending, Loaded, Process, ProcessTable};
use crate::{Options, Probes, Selection, Target, clock, launch, probes, procfs};

/// How long a process with the inline library has to report a runtime, before uprobes take over.
const INLINE_PATIENCE: Nanos = 5_000_000_000;

/// The APIs whose calls go through `module`.
fn apis_of(module: &Module) -> Vec<Api> {
    if module.apis.is_empty() && module.is_binding { vec![Api::Mpi] } else { module.apis.clone() }
}

/// Decides which uprobes each process gets.
pub struct ProbeManager {
    uprobes: Option<Uprobes>,
    lane: Probes,
    calls: Selection,
    /// The user's own functions, and those of them that no module has had yet.
    functions: Vec<String>,
    missing_functions: Vec<String>,
    is_launch: bool,
    /// Whether launched programs wait for their probes whenever they load code.
    pauses: bool,
    /// False while the first probes are being placed.
    pub has_begun: bool,
}

/// What placing a probe takes.
struct Tools<'a> {
    recording: &'a mut Recording,
    modules: &'a mut Modules,
    kernel: Option<&'a Kernel>,
}

impl ProbeManager {
    pub fn new(uprobes: Option<Uprobes>, options: &Options, pauses: bool) -> Self {
        Self {
            uprobes,
            lane: options.probes,
            calls: options.calls.clone(),
            functions: options.functions.clone(),
            missing_functions: options.functions.clone(),
            is_launch: matches!(options.target, Target::Launch(_)),
            pauses,
            has_begun: false,
        }
    }

    /// The modules that have probes.
    pub fn modules(&self) -> impl Iterator<Item = ModuleIndex> {
        self.uprobes.iter().flat_map(Uprobes::modules)
    }

    /// Whether uprobes see all of a process's calls.
    pub fn covers(&self, process: &Process) -> bool {
        let covers =
            |uprobes: &Uprobes| process.loaded.iter().any(|it| uprobes.covers(process.about.pid, it.module));
        process.gaps.is_empty() && self.uprobes.as_ref().is_some_and(covers)
    }

    /// Takes a class of probes out of every process.
    pub fn suspend(&mut self, class: Class) {
        self.uprobes.iter_mut().for_each(|uprobes| uprobes.suspend(class));
    }

    /// Puts it back.
    pub fn resume(&mut self, sources: &Sources, class: Class) {
        if let (Some(kernel), Some(uprobes)) = (&sources.kernel, &mut self.uprobes) {
            uprobes.resume(kernel, class);
        }
    }

    /// The inline library has reported in, so it has wrapped the runtimes that the process has loaded.
    pub fn leave_to_inline_library(&mut self, recording: &Recording, process: &mut Process) {
        let pid = process.about.pid;
        process.has_inline_library = true;
        process.unscanned.clear();
        if self.lane == Probes::Uprobe {
            return;
        }
        let modules = process.loaded.iter().map(|loaded| recording.shared.code.module(loaded.module));
        for api in modules.filter(|module| module.part_of.is_some()).flat_map(|module| &module.apis) {
            process.calls.note_inline(*api);
        }
        if self.calls.traces_cuda_in(&recording.shared.code, process) {
            process.calls.note_inline(Api::Cuda);
        }
        if let Some(uprobes) = self.uprobes.as_mut().filter(|_| !process.calls.is_handing_over) {
            let (code, inline) = (&recording.shared.code, &process.calls.inline_apis);
            uprobes.remove(pid, |request| {
                request.class.group != Group::User
                    && code.module(request.module).part_of.is_some_and(|api| inline.contains(&api))
            });
        }
    }

    /// Places the uprobes that new modules, new outlined functions and new dangers call for.
    pub fn choose_lanes(&mut self, recording: &mut Recording, table: &mut ProcessTable, sources: &Sources) {
        let has_news = |process: &Process| {
            !process.undecided.is_empty()
                || !process.calls.openmp.new_bodies.is_empty()
                || (process.calls.mpi.has_error_handler && !process.is_fragile)
        };
        let tools = &mut Tools { recording, modules: &mut table.modules, kernel: sources.kernel.as_ref() };
        for process in table.processes.values_mut().filter(|process| has_news(process)) {
            self.choose_for(tools, process);
        }
    }

    fn choose_for(&mut self, tools: &mut Tools, process: &mut Process) {
        let (pid, now) = (process.about.pid, clock::now());
        let wraps = process.has_inline_library && self.lane != Probes::Uprobe;
        let probes_calls = self.uprobes.is_some() && self.lane != Probes::Inline;
        let (mut runtimes, mut programs) = (Vec::new(), Vec::new());
        for loaded in std::mem::take(&mut process.undecided) {
            let module = tools.recording.shared.code.module(loaded.module).clone();
            let apis = apis_of(&module);
            if apis.iter().all(|api| process.calls.inline_apis.contains(api)) {
                programs.push(loaded);
            } else if wraps
                && !module.has_static_runtime()
                && now.saturating_sub(loaded.since) < INLINE_PATIENCE
            {
                process.undecided.push(loaded);
            } else if probes_calls {
                runtimes.push(loaded.clone());
                programs.push(loaded);
            } else {
                process.gaps.extend(module.apis.iter().map(|&api| (api, loaded.since, 0)));
                programs.push(loaded);
            }
        }
        let new_bodies = std::mem::take(&mut process.calls.openmp.new_bodies);
        let first_load = programs.iter().map(|loaded| loaded.since).min();
        if !runtimes.is_empty() {
            process.about.set_lane(Lane::Uprobe);
            // Its outlined functions may be in modules that came before the runtime.
            programs.clone_from(&process.loaded);
        }
        let uses_uprobes = process.about.lane() == Lane::Uprobe || process.calls.used_uprobes;
        self.check_fragility(tools, process, uses_uprobes);
        let added = self.further_runtimes(&tools.recording.shared.code, process, &runtimes, first_load);
        for loaded in runtimes.iter().chain(&added) {
            let module = tools.recording.shared.code.module(loaded.module).clone();
            let count = |this: &Self| this.uprobes.as_ref().map_or(0, |it| it.count(pid, loaded.module));
            let before = count(self);
            let placed = self.probe_runtime(tools, Some(process), loaded.module);
            let was_covered = before == count(self);
            let was_held = !self.has_begun;
            if !placed || !(was_covered || was_held || (self.pauses && process.has_inline_library)) {
                let apis = module.apis.iter().copied().chain(module.forwarded_api());
                process
                    .gaps
                    .extend(apis.map(|api| (api, loaded.since, if placed { clock::now() } else { 0 })));
            }
        }
        let probes_bodies = uses_uprobes && probes_calls && !process.calls.inline_apis.contains(&Api::OpenMp);
        for loaded in
            programs.iter().filter(|_| process.is_detailed || !self.functions.is_empty()).collect::<Vec<_>>()
        {
            self.probe_program(tools, process, loaded, probes_bodies);
        }
        for (address, since) in new_bodies {
            self.probe_new_body(tools, process, address, since);
        }
    }

    /// The modules that need probes besides the `new` runtimes, now that code was loaded at `since`.
    fn further_runtimes(
        &self,
        code: &Code,
        process: &Process,
        new: &[Loaded],
        since: Option<Nanos>,
    ) -> Vec<Loaded> {
        let (Some(uprobes), Some(since)) = (&self.uprobes, since) else {
            return Vec::new();
        };
        let is_covered = |loaded: &Loaded| {
            let is_inline = |api| process.calls.inline_apis.contains(&api);
            uprobes.covers(process.about.pid, loaded.module)
                && !code.module(loaded.module).part_of.is_some_and(is_inline)
        };
        let is_probed = |api| {
            let mut probed = new.iter().chain(process.loaded.iter().filter(|it| is_covered(it)));
            probed.any(|it| code.module(it.module).apis.contains(&api))
        };
        let is_needed = |loaded: &&Loaded| {
            let module = code.module(loaded.module);
            match module.forwarded_api() {
                // New code may import functions that have no classic uprobe yet.
                _ if is_covered(loaded) => uprobes.kind == Kind::Classic && module.file().is_some(),
                // A loader jumps to its driver, so without return probes only the driver shows a call's end.
                Some(api) => (module.is_interposer || process.is_fragile) && is_probed(api),
                None => false,
            }
        };
        process.loaded.iter().filter(is_needed).map(|loaded| Loaded { since, ..loaded.clone() }).collect()
    }

    /// Takes return probes away from a process that they could crash.
    fn check_fragility(&mut self, tools: &mut Tools, process: &mut Process, uses_uprobes: bool) {
        let pid = process.about.pid;
        if process.is_fragile {
            return;
        }
        let (Some(kernel), Some(uprobes), true) = (tools.kernel, &mut self.uprobes, uses_uprobes) else {
            process.calls.mpi.has_error_handler = false;
            return;
        };
        process.is_fragile = process.calls.mpi.has_error_handler
            || process
                .loaded
                .iter()
                .any(|loaded| tools.recording.shared.code.module(loaded.module).may_leave_calls())
            || (features::seccomp_stops_returns()
                && procfs::status(pid, pid, "Seccomp").is_some_and(|mode| mode != "0"));
        if process.is_fragile {
            kernel.flags().mark_if_alive(pid, STACKS | FRAGILE);
            uprobes.avoid_return_probes(kernel, pid);
        }
    }

    /// Places `requests`, and says so if the kernel refuses.
    fn place(&mut self, tools: &mut Tools, process: Option<&Process>, mut requests: Vec<Request>) -> bool {
        requests
            .iter_mut()
            .for_each(|request| request.functions.retain(|function| !self.calls.skips(function.id)));
        requests.retain(|request| !request.functions.is_empty());
        let (Some(kernel), Some(uprobes)) = (tools.kernel, &mut self.uprobes) else { return false };
        if !requests.is_empty() && tools.recording.host.probe_cost_ns == 0 {
            let Recording { host, out, shared, .. } = tools.recording;
            match uprobes.measure_cost(kernel, tools.modules, &mut shared.code) {
                Some(cost) => host.probe_cost_ns = cost.max(1),
                None => out.notice(
                    ProcessId::NONE,
                    "A uprobe's cost could not be measured, so no budget applies to them.".into(),
                ),
            }
            tools.recording.publish_host();
        }
        let (pid, is_fragile) =
            (process.map(|process| process.about.pid), process.is_some_and(|process| process.is_fragile));
        for request in requests {
            let path = request.elf.path().to_owned();
            tracing::debug!(pid, path, probes = request.functions.len(), "placing uprobes");
            if let Err(error) = uprobes.place(kernel, pid, request, is_fragile) {
                let (out, reason) =
                    (&mut tools.recording.out, format!("the kernel refused uprobes on {path} ({error:#})"));
                match process {
                    Some(process) if procfs::is_alive(process.about.pid) => {
                        process.note_missing_calls(out, 0, reason)
                    }
                    Some(_) => {}
                    None => out
                        .notice(ProcessId::NONE, format!("New processes' first calls are missed: {reason}.")),
                }
                return false;
            }
        }
        true
    }

    /// Probes a runtime or its bindings, in one process or in all.
    fn probe_runtime(&mut self, tools: &mut Tools, process: Option<&Process>, index: ModuleIndex) -> bool {
        let code = &tools.recording.shared.code;
        // Classic uprobes are slow to remove, so they go only on what some module can call.
        let imports =
            process.filter(|_| self.uprobes.as_ref().is_some_and(|uprobes| uprobes.kind == Kind::Classic));
        let imports = imports.filter(|_| !code.module(index).has_static_runtime()).map(|process| {
            let modules = process
                .loaded
                .iter()
                .map(|loaded| code.module(loaded.module))
                .filter(|module| module.part_of.is_none());
            modules.flat_map(|module| module.elf.imports()).collect()
        });
        // An interposer takes the arguments of the process's MPI.
        let others =
            process.iter().flat_map(|process| &process.loaded).map(|loaded| code.module(loaded.module));
        let module = code.module(index);
        let mpi = others.filter(|_| module.is_interposer).find(|other| other.apis.contains(&Api::Mpi));
        let requests = probes::for_runtime(index, module, mpi.unwrap_or(module).abi, imports.as_ref());
        self.place(tools, process, requests)
    }

    /// Probes a module's outlined functions and the user's own.
    fn probe_program(&mut self, tools: &mut Tools, process: &Process, loaded: &Loaded, with_bodies: bool) {
        let module = tools.recording.shared.code.module(loaded.module).clone();
        let mut requests = Vec::new();
        let mut add = |function, symbols: Vec<weft_symbols::Symbol>| {
            let file = (!symbols.is_empty())
                .then(|| modules::open_mapped(process.about.pid, &loaded.mapping))
                .flatten();
            let functions = symbols.iter().map(|symbol| (function, symbol.address, symbol.size));
            requests.extend(
                file.map(|file| probes::for_functions(loaded.module, &module, Arc::new(file), functions)),
            );
        };
        if with_bodies {
            add(BODY, module.outlined_functions());
        }
        for (function, name) in
            (weft_apis::functions().len() as u16..).zip(&self.functions).filter(|_| !module.is_inline_library)
        {
            let symbols: Vec<_> = module
                .elf
                .symbols_named(name)
                .into_iter()
                .filter(|symbol| symbol.function && !symbol.name.contains(".cold"))
                .collect();
            if !symbols.is_empty() {
                self.missing_functions.retain(|missing| missing != name);
            }
            add(function, symbols);
        }
        self.place(tools, Some(process), requests);
    }

    /// Probes an outlined function that no symbol named, now that the runtime has been handed it.
    fn probe_new_body(
        &mut self,
        tools: &mut Tools,
        process: &Process,
        address: u64,
        since: Nanos,
    ) -> Option<()> {
        let (pid, (index, address)) = (process.about.pid, process.calls.sites.space.locate(address)?);
        let module = tools.recording.shared.code.module(index).clone();
        (!self.uprobes.as_ref()?.has_probe(pid, index, address) && module.part_of.is_none()).then_some(())?;
        let file =
            modules::open_mapped(pid, &process.loaded.iter().find(|loaded| loaded.module == index)?.mapping)?;
        let request = probes::for_functions(index, &module, Arc::new(file), [(BODY, address, 0)].into_iter());
        let to_ns = if self.place(tools, Some(process), vec![request]) { clock::now() } else { 0 };
        let functions = vec![tools.recording.out.function(BODY).0];
        tools.recording.out.writer.define(schema::Thinning {
            host: 1,
            process: process.about.id,
            functions,
            from_ns: since,
            to_ns,
            name: "OpenMP thread work".into(),
            reason: "a region's function could be probed only once it had first run".into(),
            ..Default::default()
        });
        None
    }

    fn probe_file_everywhere(&mut self, tools: &mut Tools, path: &Path) -> Option<()> {
        let (file, name) = (weft_symbols::open_regular(path).ok()?, path.canonicalize().ok()?);
        let index = tools.modules.load(&mut tools.recording.shared.code, file, &name.to_string_lossy())?;
        let module = tools.recording.shared.code.module(index).clone();
        self.probe_runtime(tools, None, index);
        let bodies = module.outlined_functions();
        let file: Arc<File> = Arc::new(module.file().filter(|_| !bodies.is_empty())?.try_clone().ok()?);
        let functions = bodies.iter().map(|symbol| (BODY, symbol.address, symbol.size));
        self.place(tools, None, vec![probes::for_functions(index, &module, file, functions)]).then_some(())
    }

    /// Probes the static programs on a command line before they start: no library can hold them up.
    pub fn probe_static_runtimes(
        &mut self,
        recording: &mut Recording,
        table: &mut ProcessTable,
        sources: &Sources,
        command: &[String],
    ) {
        if !self.pauses || self.lane == Probes::Inline {
            return;
        }
        let tools = &mut Tools { recording, modules: &mut table.modules, kernel: sources.kernel.as_ref() };
        for path in &launch::static_runtimes(command) {
            if modules::open(path, "")
                .is_some_and(|module| !module.elf.is_dynamic() && !module.may_leave_calls())
            {
                self.probe_file_everywhere(tools, path);
            }
        }
    }

    /// Probes the installed runtimes for every process, so that a new one's first call is seen. Only a
    /// session probe can spare the fragile processes among them.
    pub fn probe_installed_runtimes(
        &mut self,
        recording: &mut Recording,
        table: &mut ProcessTable,
        sources: &Sources,
    ) {
        let tools = &mut Tools { recording, modules: &mut table.modules, kernel: sources.kernel.as_ref() };
        // Processes that return probes could crash are marked first.
        table
            .processes
            .values_mut()
            .for_each(|process| self.check_fragility(tools, process, process.is_detailed));
        if self.uprobes.as_ref().is_some_and(|uprobes| uprobes.kind == Kind::Session)
            && self.lane != Probes::Inline
        {
            let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
            let paths = cache
                .split(|&byte| byte == 0)
                .filter_map(|path| str::from_utf8(path).ok())
                .filter(|path| path.starts_with('/'));
            let named =
                |path: &&str| path.rsplit('/').next().is_some_and(|name| Api::of_library(name).is_some());
            for path in paths.filter(named) {
                self.probe_file_everywhere(tools, path.as_ref());
            }
        }
    }

    /// Lets go of a program image that has ended.
    pub fn release(&mut self, recording: &mut Recording, process: &mut Process, end: Nanos, ending: Ending) {
        // Between a fork and its exec, a child has its parent's libraries and no use for them. Nor has `ldd`.
        let is_listing =
            process.about.name.starts_with("ld-linux") && !process.has_reported && process.has_inline_library;
        if !(process.is_fork && ending == Ending::Exec || is_listing) {
            self.note_gaps(recording, process, end);
            self.note_unrecorded(recording, process);
        }
        // A process's probes stay with it through an exec.
        if let (Some(uprobes), Ending::Exit) = (&mut self.uprobes, ending) {
            uprobes.remove(process.about.pid, |_| true);
        }
    }

    /// Lists what a process's modules show to be missing.
    fn note_unrecorded(&self, recording: &mut Recording, process: &Process) {
        let code = &recording.shared.code;
        let mut reasons = unrecorded::in_modules(code, process, |api| self.calls.has_api(api));
        let is_classic = self.uprobes.as_ref().is_some_and(|uprobes| uprobes.kind == Kind::Classic);
        let uses_dlsym =
            |module: &Module| module.is_program() && module.elf.imports().any(|name| name == "dlsym");
        if is_classic
            && process.about.lane() == Lane::Uprobe
            && process.loaded.iter().any(|loaded| uses_dlsym(code.module(loaded.module)))
        {
            let cause = "it uses `dlsym`, and before Linux 6.6 only imported functions get uprobes";
            reasons.push(format!("{cause}; launch it with `weft record --`"));
        }
        reasons.into_iter().for_each(|reason| process.note_missing_calls(&mut recording.out, 0, reason));
    }

    /// Writes the spans in which a process's calls went unseen.
    fn note_gaps(&self, recording: &mut Recording, process: &mut Process, end: Nanos) {
        let pid = process.about.pid;
        // Under `--probes uprobe`, the inline library holds a process until it has its probes.
        let was_held = self.lane == Probes::Uprobe && process.has_reported;
        for loaded in process.undecided.iter().filter(|_| !was_held) {
            let module = recording.shared.code.module(loaded.module);
            if !module.apis.is_empty()
                && !self.uprobes.as_ref().is_some_and(|it| it.covers(pid, loaded.module))
            {
                let missed = module.apis.iter().filter(|api| !process.calls.inline_apis.contains(api));
                process.gaps.extend(missed.map(|&api| (api, loaded.since, end)));
            }
        }
        let code = &recording.shared.code;
        let is_wrapped = self.is_launch && self.lane != Probes::Uprobe && process.has_reported;
        if !is_wrapped && self.calls.has_api(Api::Gloo) && unrecorded::is_pytorch_rank(code, process) {
            let reason = "gloo's collectives are traced only in a launched job, in the inline lane";
            process.note_missing_calls(&mut recording.out, 0, reason.into());
        }
        let unreported =
            unrecorded::unreported_api(code, process, |api| self.is_launch && self.calls.has_api(api));
        let mut reason = unreported.map(|api| unrecorded::why_not_wrapped(code, process, api));
        for &(api, from_ns, to_ns) in &process.gaps {
            // No MPI call comes before MPI_Init.
            let was_wrapped = process.calls.inline_apis.contains(&api) && !process.was_running;
            if (api == Api::Mpi && process.calls.mpi.saw_init) || was_wrapped || !self.calls.has_api(api) {
                continue;
            }
            let (name, label) = (&process.about.name, api.name());
            reason = reason.or_else(|| match self.is_launch {
                true => {
                    (!was_held).then(|| unrecorded::why_not_wrapped(&recording.shared.code, process, api))
                }
                false => (to_ns == 0)
                    .then(|| "it got neither weft's library nor uprobes; add --inject or --sudo".into()),
            });
            let cause = match to_ns {
                0 => "weft could not reach the process",
                _ => "the library was loaded before its probes were in place",
            };
            let rows = (0..).zip(weft_apis::functions()).filter(|(_, row)| row.api() == api);
            let functions = rows.map(|(index, _)| recording.out.function(index).0).collect();
            let (name, reason) = (format!("{label} calls of {name} (pid {pid})"), cause.into());
            let from_ns = from_ns.max(recording.host.start_ns);
            recording.out.writer.define(schema::Thinning {
                host: 1,
                process: process.about.id,
                functions,
                from_ns,
                to_ns,
                name,
                reason,
                ..Default::default()
            });
        }
        if let Some(reason) = reason {
            process.note_missing_calls(&mut recording.out, 0, reason);
        }
    }

    /// Removes every probe, and names the functions that were never found.
    pub fn finish(&mut self, recording: &mut Recording) {
        self.uprobes.iter_mut().for_each(Uprobes::remove_all);
        for name in std::mem::take(&mut self.missing_functions) {
            let text = format!(
                "No traced program has a function `{name}`. Check it with `nm -C`: it may be inlined, or the program stripped."
            );
            recording.out.notice(ProcessId::NONE, text);
        }
    }
}
