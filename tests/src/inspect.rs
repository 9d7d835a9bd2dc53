//! Questions to a trace's raw events, for what the report does not show.

use std::collections::HashMap;

use weft_proto::{Entry, Kind, Nanos, Outcome, StackId, State, ThreadId, Trace};

/// A library call, from its `Enter` and `Exit`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Call {
    pub name: String,
    pub thread: ThreadId,
    pub enter: Nanos,
    pub exit: Nanos,
    /// How many calls of its thread enclose it.
    pub depth: usize,
    pub entry: Entry,
    pub outcome: Outcome,
    /// The call site's file name and line, where known.
    pub site: Option<(String, u32)>,
    pub stack: StackId,
}

/// Every call, in the order of their ends. Panics unless each thread's calls nest and all of them end.
#[track_caller]
pub fn calls_in(trace: &Trace) -> Vec<Call> {
    let definitions = trace.definitions();
    let (mut open, mut calls) = (Vec::<Call>::new(), Vec::new());
    for event in trace.events() {
        let (thread, time) = (event.thread, event.time);
        match event.kind {
            Kind::Enter { function, site, stack, entry } => {
                let at = definitions.frames[site].locations.first().filter(|at| at.line != 0);
                open.push(Call {
                    name: definitions.functions[function].name.clone(),
                    thread,
                    enter: time,
                    exit: time,
                    depth: open.iter().filter(|call| call.thread == thread).count(),
                    entry,
                    outcome: Outcome::StillOpen,
                    site: at.map(|at| (at.file.rsplit('/').next().unwrap_or_default().to_owned(), at.line)),
                    stack,
                });
            }
            Kind::Exit { function, outcome, .. } => {
                let name = &definitions.functions[function].name;
                let call = open.iter().rposition(|call| call.thread == thread).map(|at| open.remove(at));
                let nested = call.as_ref().is_some_and(|call| call.name == *name && call.enter <= time);
                assert!(nested, "{name} ends at {time}, but the innermost open call is {call:?}");
                calls.extend(call.map(|call| Call { exit: time, outcome, ..call }));
            }
            _ => {}
        }
    }
    assert!(open.is_empty(), "calls without an end: {open:?}");
    calls
}

/// A stack's function names, innermost first and inlined ones included. The last is "[unknown]" if the stack
/// was not unwound to its start.
pub fn stack_names(trace: &Trace, stack: StackId) -> Vec<String> {
    let definitions = trace.definitions();
    let names = definitions.frames_of(stack).flat_map(|frame| {
        let outer = definitions.frames[frame].locations.iter().skip(1).map(|at| at.function.clone());
        std::iter::once(definitions.frame_name(frame)).chain(outer)
    });
    names.collect()
}

/// The lines of a workload's source that contain `text`, counted from 1.
pub fn lines_with(source: &str, text: &str) -> Vec<u32> {
    let source = std::fs::read_to_string(crate::workload_source(source)).expect("the workload's source");
    source.lines().zip(1..).filter(|(line, _)| line.contains(text)).map(|(_, number)| number).collect()
}

/// Asserts that a report's `site` is the line of the workload `source` that contains `marker`.
#[track_caller]
pub fn assert_at(site: &serde_json::Value, source: &str, marker: &str) {
    let (line, file) = (lines_with(source, marker)[0], site["file"].as_str().unwrap_or_default());
    assert!(site["line"] == line && file.ends_with(source), "{site} is not {source}:{line}");
}

/// The stacks of the samples of all processes called `name`.
pub fn samples_of(trace: &Trace, name: &str) -> Vec<StackId> {
    let definitions = trace.definitions();
    let own = trace
        .events()
        .filter(|event| definitions.processes[definitions.process_of(event.thread)].name == name);
    own.filter_map(|event| if let Kind::Sample { stack, .. } = event.kind { Some(stack) } else { None })
        .collect()
}

/// Asserts that there are enough `stacks` to judge, and that 95% of them reach their thread's start.
#[track_caller]
pub fn assert_unwound(trace: &Trace, stacks: &[StackId]) {
    let whole =
        |stack: &&StackId| trace.definitions().frames_of(**stack).last().is_some_and(|root| root.is_some());
    let cut: Vec<_> = stacks.iter().filter(|stack| !whole(stack)).map(|&it| stack_names(trace, it)).collect();
    println!("{} of {} stacks reach their start", stacks.len() - cut.len(), stacks.len());
    assert!(
        stacks.len() >= 20 && cut.len() * 20 <= stacks.len(),
        "cut short: {:#?}",
        &cut[..cut.len().min(8)]
    );
}

/// For each thread id, the time in which it got a CPU unseen. Some hosted machines' kernels run no BPF program
/// while their own agent is on the CPU, and so never report the switch away from it.
pub fn unseen_time(trace: &Trace) -> HashMap<u64, u64> {
    let (mut off_since, mut unseen) = (HashMap::new(), HashMap::new());
    for event in trace.events() {
        let leaving = match event.kind {
            Kind::ThreadBegin { state: State::Running, .. } => continue,
            Kind::ThreadBegin { .. } | Kind::ThreadEnd {} => event.thread,
            Kind::Switch { prev, next, .. } => {
                off_since.remove(&next);
                prev
            }
            _ => continue,
        };
        let gap = off_since.insert(leaving, event.time).map_or(0, |since| event.time - since);
        *unseen.entry(trace.definitions().threads[leaving].tid.into()).or_default() += gap;
    }
    unseen
}
