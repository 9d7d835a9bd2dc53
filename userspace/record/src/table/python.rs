//! Tells the BPF programs where a process's Python interpreter is, or the user why its frames are missing.

use weft_proto::Nanos;
use weft_wire::layout::{INTERPRETER_SHIFT, MAX_INTERPRETERS, STACKS};

use super::ProcessTable;
use crate::clock;
use crate::recording::Recording;

/// No interpreter reads its script sooner than this after its process was made.
const LAUNCH_SLACK_NS: u64 = 20_000_000;

const MAX_EARLY_CODE: usize = 256;

/// A process's interpreter.
#[derive(Clone, Copy)]
pub struct Interpreter {
    /// By which the BPF programs know it, or 0.
    number: u32,
    /// When they were told.
    since: Nanos,
}

impl ProcessTable {
    /// Takes the body of a `PYTHON_CODE` record. Those are dated early, so a child's can come before its fork.
    pub fn learn_python_code(&mut self, pid: u32, body: &[u64]) {
        match self.processes.get_mut(&pid) {
            Some(process) => process.calls.python.learn(body),
            None => {
                self.early_code.drain(..self.early_code.len().saturating_sub(MAX_EARLY_CODE));
                self.early_code.push((pid, body.into()));
            }
        }
    }

    /// Gives the process `pid`, which was forked at `time`, its parent's `interpreter`.
    pub(super) fn inherit_interpreter(&mut self, pid: u32, interpreter: Interpreter, time: Nanos) {
        let Some(child) = self.processes.get_mut(&pid) else { return };
        child.interpreter = Some(interpreter);
        self.early_code
            .extract_if(.., |(own, _)| *own == pid)
            .for_each(|(_, body)| child.calls.python.learn(&body));
        // The kernel has copied the flags that its parent had then.
        if let Some(flags) = self.flags.as_ref().filter(|_| time < interpreter.since) {
            flags.mark_if_alive(pid, STACKS | interpreter.number << INTERPRETER_SHIFT);
        }
    }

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
        let birth = clock::system_time_before(process.about.birth_ns + LAUNCH_SLACK_NS);
        *python_since = Some(python_since.map_or(birth, |since| since.min(birth)));
        let is_free = |number: &u32| {
            self.processes.values().all(|it| it.interpreter.is_none_or(|it| it.number != *number))
        };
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
        let known = Interpreter { number, since: clock::now() };
        self.processes.entry(pid).and_modify(|process| process.interpreter = Some(known));
    }
}
