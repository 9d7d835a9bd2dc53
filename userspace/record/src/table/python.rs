//! Tells the BPF programs where a process's Python interpreter is, or the user why its frames are missing.

use weft_wire::layout::MAX_INTERPRETERS;

use super::ProcessTable;
use crate::recording::Recording;

/// No interpreter reads its script sooner than this after its process was made.
const LAUNCH_SLACK_NS: u64 = 20_000_000;

impl ProcessTable {
    /// Looks for an interpreter among the modules of `pid`, unless it has one or its stacks may not be read.
    pub(super) fn find_interpreter(
        &mut self,
        Recording { out, shared, host, python_since, .. }: &mut Recording,
        pid: u32,
    ) {
        let Some(process) = self.processes.get(&pid).filter(|it| it.is_detailed && it.interpreter.is_none())
        else {
            return;
        };
        let sites = &process.calls.sites;
        let found = sites.modules.iter().find_map(|&index| {
            let module = shared.code.module(index);
            Some((module, module.interpreter.as_ref()?, sites.space.bias(index)?))
        });
        let Some((module, interpreter, bias)) = found else { return };
        let birth = crate::clock::system_time_before(process.about.birth_ns + LAUNCH_SLACK_NS);
        *python_since = Some(python_since.map_or(birth, |since| since.min(birth)));
        let is_free = |number: &u32| self.processes.values().all(|it| it.interpreter != Some(*number));
        let numbers =
            (1..MAX_INTERPRETERS).map(|step| (self.last_interpreter + step - 1) % (MAX_INTERPRETERS - 1) + 1);
        let mut number = 0;
        let lack = match (&interpreter.layout, &self.flags) {
            (None, _) => Some(format!(
                "{} gets native frames only: weft reads the Python frames of CPython 3.9 to 3.14, in final releases that have the GIL.",
                module.elf.path()
            )),
            (Some(_), None) => (host.sample_period_ns > 0).then(|| {
                "Samples have no Python frames, which need BPF. The paths of MPI, OpenMP and OpenCL calls have them.".into()
            }),
            (Some(layout), Some(flags)) => {
                let (runtime, serial) = (interpreter.runtime.wrapping_add(bias), process.about.id);
                let set = |free: &u32| flags.set_interpreter(pid, *free, runtime, serial, layout);
                number = numbers.into_iter().find(is_free).filter(set).unwrap_or(0);
                (number == 0).then(|| format!("Past {MAX_INTERPRETERS} Python processes at once, samples have native frames only."))
            }
        };
        lack.into_iter().for_each(|text| out.notice(process.id(), text));
        self.last_interpreter = if number == 0 { self.last_interpreter } else { number };
        self.processes.entry(pid).and_modify(|process| process.interpreter = Some(number));
    }
}
