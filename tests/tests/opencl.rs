//! Device commands and their times, on PoCL and on a driver whose clock is offset and drifts.

use std::collections::BTreeMap;

use weft_proto::{CommandKind, Kind, Memory, Timing, Trace};
use weft_tests::*;

fn workload(name: &str) -> Cmd {
    Workload::new(format!("opencl/{name}.c")).opencl().cmd()
}

fn on_test_driver(job: Cmd) -> Cmd {
    let driver = Workload::new("opencl/icd.c").flags(["-DCL_TARGET_OPENCL_VERSION=300", "-Wl,-Bsymbolic"]);
    job.env("OCL_ICD_VENDORS", driver.library("libtesticd.so").build())
}

#[derive(Debug)]
struct Command {
    kind: CommandKind,
    name: String,
    bytes: Option<u64>,
    memory: Memory,
    size: Option<[u64; 6]>,
    /// The places in the list of those that it waits for.
    after: Vec<usize>,
    timing: Option<Timing>,
    /// Enqueued, then queued, submitted, started and ended, on the trace's clock.
    times: [u64; 5],
    error_ns: u64,
}

impl Command {
    fn ran_ns(&self) -> u64 {
        self.times[4] - self.times[3]
    }
}

/// The commands of a trace of one process, in the order of their enqueues.
fn commands(trace: &Trace) -> Vec<Command> {
    let all = trace.definitions();
    let (mut commands, mut places, mut open) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for event in trace.events() {
        let current = open.get(&event.thread).copied();
        match (event.kind, current) {
            (Kind::Enqueue { command, kind, name, bytes, memory, .. }, _) => {
                assert_eq!(places.insert(command, commands.len()), None, "{command:?} is enqueued twice");
                open.insert(event.thread, commands.len());
                let (name, bytes, times) = (all.names[name].text.clone(), bytes.known(), [event.time; 5]);
                commands.push(Command {
                    kind,
                    name,
                    bytes,
                    memory,
                    size: None,
                    after: vec![],
                    timing: None,
                    times,
                    error_ns: 0,
                });
            }
            (Kind::WorkSize { global_x, global_y, global_z, local_x, local_y, local_z }, Some(place)) => {
                commands[place].size =
                    Some([global_x, global_y, global_z, local_x.into(), local_y.into(), local_z.into()])
            }
            (Kind::Depends { command }, Some(place)) => commands[place].after.push(places[&command]),
            (Kind::Exit { .. }, _) => drop(open.remove(&event.thread)),
            (Kind::Executed { command, timing, fit, queued, submit, start, end, .. }, _) => {
                let command: &mut Command = &mut commands[places[&command]];
                assert_eq!(command.timing.replace(timing), None, "{command:?} runs twice");
                let times =
                    [queued, submit, start, end].map(|time| all.device_to_trace(event.host, fit, time));
                command.times[1..].copy_from_slice(&times);
                command.error_ns = all.fits[fit].error_ns;
            }
            _ => {}
        }
    }
    commands
}

/// Checks the kernels of `timed.c` against what it said of them, and gives them.
fn timed_kernels(trace: &Trace, output: &Output) -> Vec<Command> {
    let facts = output.facts("ran");
    let kernels: Vec<_> = commands(trace).into_iter().filter(|command| command.name == "first").collect();
    assert_eq!((kernels.len(), facts.len()), (40, 40));
    for (kernel, fact) in kernels.iter().zip(&facts) {
        let [enqueued, _, _, start, end] = kernel.times;
        let order = [fact.int("before"), enqueued, start, end, fact.int("after")];
        assert!(order.is_sorted() && kernel.times[1..].is_sorted(), "{kernel:?} against {fact}");
        assert_eq!(kernel.size, Some([4, 2, 0, 2, 1, 0]));
        if fact.int("ran") > 0 {
            assert_eq!(kernel.timing, Some(Timing::Device));
            assert!(
                kernel.ran_ns().abs_diff(fact.int("ran")) * 100 <= fact.int("ran"),
                "{kernel:?} against {fact}"
            );
        }
    }
    kernels
}

fn all_timed(commands: &[Command], timing: Timing) {
    commands.iter().for_each(|command| assert_eq!(command.timing, Some(timing), "{command:?}"));
}

/// Records `job` from its gate `start` to its gate `end`.
fn attached(lab: &Lab, flags: &[&str], job: Cmd) -> (Trace, Output) {
    let mut job = lab.start(job.env("GATES", "start end"));
    job.wait_at_gate("start", 1);
    let mut run = lab.attach(job.pid(), flags);
    lab.open_gate("start");
    job.wait_at_gate("end", 1);
    run.stop();
    lab.open_gate("end");
    (run.trace(), job.wait().ok())
}

const PAGEABLE: Memory = Memory::Pageable;
const PINNED: Memory = Memory::Pinned;
const NONE: Memory = Memory::Unknown;

#[rustfmt::skip]
const TRANSFERS: [(&str, u64, Memory); 29] = [
    ("write", 1000, PAGEABLE), ("fill", 2000, NONE), ("copy", 300, NONE),
    ("write", 128, PAGEABLE), ("copy", 128, NONE), ("read", 128, PAGEABLE), ("migrate", 4096, NONE),
    ("map", 4096, PINNED), ("read", 500, PINNED), ("unmap", 4096, PINNED),
    ("map", 64, PAGEABLE), ("unmap", 0, PAGEABLE), ("map", 0, PINNED), ("unmap", 96, PINNED), ("marker", 0, NONE),
    ("write", 192, PAGEABLE), ("fill", 192, NONE), ("copy", 192, NONE), ("read", 192, PAGEABLE),
    ("map", 192, PINNED), ("unmap", 0, PINNED), ("marker", 0, NONE),
    ("write", 700, PAGEABLE), ("copy", 600, NONE), ("read", 400, PAGEABLE), ("fill", 256, NONE),
    ("map", 800, PINNED), ("unmap", 800, PINNED), ("marker", 0, NONE),
];

on_both_lanes! {
    fn kernel_times_are_the_programs_own(lane) {
        let lab = Lab::new();
        let run = lab.record(lane, workload("timed").arg("profiled"));
        let kernels = timed_kernels(&run.trace(), run.output());
        let report = run.report();
        let row = report.rows("device_commands").iter().find(|row| row["name"] == "first").unwrap();
        assert_eq!((row.text("kind"), row.int("count"), row.text("timing")), ("kernel", 40, "device"));
        let own: u64 = run.output().facts("ran").iter().map(|fact| fact.int("ran")).sum();
        assert_close("device time", row.float("device_ns"), own as f64, 0.01);
        println!("clock error: {} ns", kernels[0].error_ns);
        // The layer asks for four times of every command, and none of that is the program's doing.
        let counts = ["clGetEventProfilingInfo", "clReleaseEvent", "clGetKernelInfo"].map(|name| report.count(name));
        assert_eq!(counts, [80, 40, 0]);
    }

    fn a_drifting_clock_is_fitted_with_no_profiling_and_no_events(lane) {
        let lab = Lab::new();
        let run = lab.record(lane, on_test_driver(workload("timed")));
        let trace = run.trace();
        all_timed(&timed_kernels(&trace, run.output()), Timing::Device);
        let (_, fit) = trace.definitions().fits.iter().last().unwrap();
        println!("{fit:?}");
        assert!(fit.device_ns > 4_000_000_000_000_000 && fit.error_ns > 0, "{fit:?}");
        // The host's own clock may be slewed by as much, so only the queued stamps can show the drift's fit.
        for command in commands(&trace) {
            assert!(command.times[0] <= command.times[1] + 1_000, "{command:?}");
        }
    }

    fn the_program_cannot_tell(lane) {
        let lab = Lab::new();
        let untraced = lab.run(workload("curious")).ok().stdout;
        assert!(untraced.contains("NULL) = -7") && untraced.contains("queue_references(queue) = 1"), "{untraced}");
        let run = lab.record(lane, workload("curious"));
        assert_eq!(run.output().stdout, untraced);
        let kernels = commands(&run.trace()).into_iter().filter(|command| command.kind == CommandKind::Kernel);
        assert_eq!(kernels.filter(|kernel| kernel.timing == Some(Timing::Device)).count(), 310);
    }

    fn each_kind_of_transfer_has_its_bytes_and_its_memory(lane) {
        let lab = Lab::new();
        let commands = commands(&lab.record(lane, workload("transfers")).trace());
        let seen: Vec<_> = commands.iter().map(|it| (it.kind.name(), it.bytes.unwrap(), it.memory)).collect();
        assert_eq!(seen, TRANSFERS);
        all_timed(&commands, Timing::Device);
    }

    fn threads_that_share_queues_lose_no_command(lane) {
        let lab = Lab::new();
        let commands = commands(&lab.record(lane, workload("tangled").arg("threads")).trace());
        assert_eq!(commands.len(), 2000);
        all_timed(&commands, Timing::Device);
    }
}

#[test]
fn a_drifting_clock_keeps_the_programs_own_durations() {
    let lab = Lab::new();
    let run = lab.record(Lane::Inline, on_test_driver(workload("timed").arg("profiled")));
    timed_kernels(&run.trace(), run.output());
}

#[test]
fn one_fit_explains_every_command_of_a_long_queue() {
    let lab = Lab::new();
    let job = Workload::new("bench/enqueues.c").opencl().cmd().arg("20000");
    let trace = lab.record(Lane::Inline, on_test_driver(job)).trace();
    let commands = commands(&trace);
    assert_eq!(commands.len(), 20_100);
    all_timed(&commands, Timing::Device);
    for pair in commands.windows(2) {
        let ([enqueued, queued, ..], next) = (pair[0].times, pair[1].times[0]);
        assert!(
            enqueued <= queued + 1_000 && queued <= next + 1_000 && pair[0].times[1..].is_sorted(),
            "{pair:?}"
        );
    }
}

#[test]
fn times_come_without_the_loaders_layer_support() {
    let lab = Lab::new();
    let run = lab.record(Lane::Inline, Cmd::new("env").args(["-u", "OPENCL_LAYERS"]).wrap(workload("timed")));
    all_timed(&timed_kernels(&run.trace(), run.output()), Timing::Device);
}

fn names_survive_reuse(trace: &Trace, output: &Output) {
    assert_eq!(output.fact("reused").int("reused"), 1, "PoCL reused no address, so this shows nothing");
    let names: Vec<_> = commands(trace).into_iter().map(|command| command.name).collect();
    assert_eq!(names, ["first", "second", "second"].repeat(10));
    assert_eq!(trace.definitions().queues.iter().count(), 30);
}

#[test]
fn names_stay_right_when_addresses_are_reused() {
    let lab = Lab::new();
    let run = lab.record(Lane::Inline, workload("tangled").arg("reuse"));
    names_survive_reuse(&run.trace(), run.output());
    let (trace, output) = attached(&lab, &["--budget", "off"], workload("tangled").arg("reuse"));
    names_survive_reuse(&trace, &output);
}

#[test]
fn a_sycl_kernels_name_is_demangled() {
    let (lab, program) = (Lab::new(), workload("tangled").arg("mangled"));
    for trace in [lab.record(Lane::Inline, &program).trace(), attached(&lab, &[], program).0] {
        let [kernel] = &commands(&trace)[..] else { panic!("not one command") };
        assert!(
            kernel.name.starts_with("main::") && kernel.name.ends_with("::vector_add"),
            "{}",
            kernel.name
        );
    }
}

#[test]
fn commands_that_overlap_on_one_queue_both_reach_perfetto() {
    let lab = Lab::new();
    let run = lab.record(Lane::Inline, workload("tangled").arg("overlap").env("POCL_MAX_PTHREAD_COUNT", "3"));
    let trace = run.trace();
    let [first, second, third] = &commands(&trace)[..] else { panic!("not three commands") };
    assert!(
        trace
            .definitions()
            .queues
            .iter()
            .all(|(_, queue)| queue.out_of_order && !queue.device_name.is_empty())
    );
    assert!(second.times[3] < first.times[4] && first.times[4] <= third.times[3]);
    assert_eq!((&second.after[..], &third.after[..]), (&[][..], &[0][..]));
    let spans = [first, second, third].map(|it| format!("(ts = {} and dur = {})", it.times[3], it.ran_ns()));
    let query = format!("select id from slice where {}", spans.join(" or "));
    let [slices] = perfetto_query(&run.export("perfetto"), [&query]);
    assert_eq!(slices.len(), 3);
}

#[test]
fn a_command_that_nobody_waits_for_is_timed_at_exit() {
    let lab = Lab::new();
    let commands = commands(&lab.record(Lane::Inline, workload("tangled").arg("abandon")).trace());
    assert_eq!(commands.len(), 1);
    all_timed(&commands, Timing::Device);
}

#[test]
fn attached_kernels_have_the_times_that_the_program_reads() {
    let lab = Lab::new();
    let (trace, output) =
        attached(&lab, &["--budget", "off"], on_test_driver(workload("timed").arg("profiled")));
    timed_kernels(&trace, &output);
}

#[test]
fn attached_kernels_are_otherwise_bound_by_their_calls() {
    let lab = Lab::new();
    let (trace, output) = attached(&lab, &["--budget", "off"], workload("timed"));
    timed_kernels(&trace, &output);
    let commands = commands(&trace);
    all_timed(&commands, Timing::Bound);
    assert_eq!(commands.last().unwrap().name, "[unnamed kernel 1]");
}

#[test]
fn attached_transfers_say_only_what_their_arguments_do() {
    let lab = Lab::new();
    let commands = commands(&attached(&lab, &["--budget", "off"], workload("transfers")).0);
    assert_eq!(commands.len(), TRANSFERS.len());
    for (command, (kind, bytes, _)) in commands.iter().zip(TRANSFERS) {
        let is_right =
            [kind, "other"].contains(&command.kind.name()) && command.bytes.is_none_or(|it| it == bytes);
        assert!(is_right && command.memory == Memory::Unknown, "{command:?} for {kind} of {bytes}");
    }
    assert_eq!(commands.iter().filter(|command| command.bytes.is_some()).count(), 23);
    all_timed(&commands, Timing::Bound);
}

#[test]
fn injected_kernels_are_timed_by_callbacks() {
    let lab = Lab::new();
    let (trace, output) = attached(&lab, &["--inject"], workload("timed"));
    let kernels = timed_kernels(&trace, &output);
    // One whose enqueue was held up until it ran is only bound.
    let timed: Vec<_> = kernels.iter().filter(|kernel| kernel.timing == Some(Timing::Callback)).collect();
    assert!(timed.len() > 20, "{kernels:?}");
    let behind_its_nap = |kernel: &&&Command| kernel.times[3] - kernel.times[0] > 1_000_000;
    assert!(timed.iter().filter(behind_its_nap).count() > 20, "{timed:?}");
    assert_eq!(commands(&trace).last().unwrap().name, "second");
}

#[test]
fn injected_kernels_on_a_profiled_queue_have_device_times() {
    let lab = Lab::new();
    let (trace, output) = attached(&lab, &["--inject"], workload("timed").arg("profiled"));
    timed_kernels(&trace, &output);
}

#[test]
fn a_second_loader_is_named() {
    let lab = Lab::new();
    lab.run(Cmd::shell("cp $(gcc -print-file-name=libOpenCL.so.1) libOpenCL-wheel.so")).ok();
    let load = "import ctypes; ctypes.CDLL('libOpenCL.so.1'); ctypes.CDLL('./libOpenCL-wheel.so')";
    let run = lab.record(Lane::Inline, Cmd::new("/usr/bin/python3").args(["-c", load]));
    let notes = run.report()["quality"]["notes"].to_string();
    assert!(notes.contains("second OpenCL loader") && notes.contains("libOpenCL-wheel.so"), "{notes}");
}
