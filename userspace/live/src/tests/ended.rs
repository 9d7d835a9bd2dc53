//! What has ended is evicted, and what the files say stays right.

use std::collections::BTreeMap;

use weft_analysis::summary::Report;

use super::churn::{Churn, Recorder, STEP, collective, post, received};
use super::*;

/// Enough for every kind of row to be folded.
const STEPS: u32 = 2000;
const KINDS: [Churn; 5] =
    [Churn::Communicators, Churn::Threads, Churn::Processes, Churn::Jobs, Churn::Singletons];

fn analyse(trace: &Trace) -> Report {
    weft_analysis::analyse(trace, &Default::default()).unwrap()
}

/// The reports of the full trace, and of the model alone.
fn reports(chunks: Vec<Chunk>) -> [Report; 2] {
    let folder = Folder::new();
    let (full, _) = folder.record("full", Keep::All, chunks.clone());
    let (bare, _) = folder.record("bare", Keep::Summary, chunks);
    [analyse(&full), analyse(&bare)]
}

/// The sums of a report's rows over all processes.
fn totals(report: &Report) -> BTreeMap<String, Vec<u64>> {
    let mut totals = BTreeMap::<_, Vec<u64>>::new();
    let mut add = |name: String, figures: &[u64]| {
        let sums = totals.entry(name).or_insert_with(|| vec![0; figures.len()]);
        sums.iter_mut().zip(figures).for_each(|(sum, figure)| *sum += figure);
    };
    add("unmatched".into(), &[report.quality.unmatched_messages, report.quality.unmatched_collectives]);
    for row in &report.calls {
        add(format!("{} in {:?}", row.name, row.rank), &[row.count, row.total_ns, row.wait_ns, row.bytes]);
    }
    for row in &report.messages {
        add(format!("messages {} to {}", row.from, row.to), &[row.count, row.bytes]);
    }
    for row in &report.waits {
        add(format!("{} in {}", row.kind, row.call), &[row.count, row.total_ns]);
    }
    for row in &report.regions {
        add(format!("region {}", row.name), &[row.instances, row.total_ns, row.work_ns, row.wait_ns]);
    }
    for row in &report.processes {
        let time = row.time.clone().unwrap_or_default();
        add(format!("threads of {}", row.name), &[row.threads.into(), time.threads.into()]);
        add(format!("cpu of {}", row.name), &[row.on_cpu_ns.unwrap(), row.runnable_ns.unwrap()]);
        add(format!("time of {}", row.name), &[time.useful_ns, time.mpi_wait_ns, time.openmp_wait_ns]);
    }
    for row in &report.device_commands {
        add(format!("device {}", row.kind), &[row.count, row.bytes, row.device_ns.unwrap()]);
    }
    report.devices.iter().for_each(|row| add("devices".into(), &[row.busy_ns, row.transfer_ns]));
    report.functions.iter().for_each(|row| add(format!("samples in {}", row.name), &[row.self_ns]));
    totals
}

fn has_note(report: &Report, text: &str) -> bool {
    report.quality.notes.iter().any(|note| note.contains(text))
}

fn peak_heap(mut sink: impl Sink, chunks: &[Chunk]) -> usize {
    heap::peak_of(|| chunks.iter().for_each(|chunk| sink.accept(chunk.clone()).unwrap()))
}

fn flight_sink(window: Nanos) -> Flight {
    let limits = Limits { window, trigger: Some(1000 * MS), bytes: Limits::DEFAULT_BYTES };
    Flight::new(tempfile::tempfile().unwrap(), Path::new("run"), limits, Hooks::default())
}

#[test]
fn ten_times_as_much_made_and_ended_takes_no_more_memory() {
    for churn in KINDS {
        let runs = [STEPS, 10 * STEPS].map(|steps| churn.record(steps));
        let model = runs
            .each_ref()
            .map(|run| peak_heap(SummarySink::new(tempfile::tempfile().unwrap(), None, |_| {}), run));
        let flight = runs.each_ref().map(|run| peak_heap(flight_sink(1000 * MS), run));
        println!("{churn:?}: {model:?} bytes for the model, {flight:?} for a flight recording");
        for [short, long] in [model, flight] {
            assert!(long < short + short / 5, "{churn:?}: {model:?}, {flight:?}");
        }
    }
}

#[test]
fn a_flight_window_holds_what_has_ended_in_a_few_bytes() {
    for churn in [Churn::Communicators, Churn::Threads] {
        let [short, long] = [STEPS, 10 * STEPS].map(|steps| {
            let mut chunks = churn.record(steps);
            chunks.pop();
            peak_heap(flight_sink(Nanos::MAX), &chunks)
        });
        let each = (long - short) / (9 * STEPS as usize);
        assert!(each < 100, "{churn:?}: {each} bytes a step");
    }
}

#[test]
fn folded_rows_keep_the_totals_and_the_graph_of_the_full_trace() {
    for churn in KINDS.into_iter().chain([Churn::Queues]) {
        let (folder, chunks) = (Folder::new(), churn.record(STEPS));
        let (full, _) = folder.record("full", Keep::All, chunks.clone());
        let (bare, _) = folder.record("bare", Keep::Summary, chunks);
        assert!(Graph::of(&bare).unwrap() == Graph::of(&full).unwrap(), "{churn:?}");
        let [full, bare] = [&full, &bare].map(analyse);
        assert_eq!(totals(&bare), totals(&full), "{churn:?}");
        // The ranks of a job with no name are folded one by one, so one job can be half folded and count twice.
        let twice = if churn == Churn::Singletons { STEP } else { 0 };
        assert!((full.analysed_ns..=full.analysed_ns + twice).contains(&bare.analysed_ns), "{churn:?}");
        assert!(!bare.waits.is_empty() && bare.processes.len() < STEPS as usize, "{churn:?}");
        assert_eq!(has_note(&bare, "ended threads are merged"), churn == Churn::Threads, "{churn:?}");
        let folds_processes = !matches!(churn, Churn::Communicators | Churn::Threads);
        assert_eq!(has_note(&bare, "in rows with pid 0"), folds_processes, "{churn:?}");
        assert_eq!(bare.processes.iter().any(|row| row.pid == 0), folds_processes, "{churn:?}");
    }
}

#[test]
fn folded_threads_keep_their_part_in_findings_and_efficiency() {
    let [full, bare] = reports(Churn::Threads.record(2 * STEPS));
    assert!((bare.efficiency.parallel.unwrap() - full.efficiency.parallel.unwrap()).abs() < 1e-9);
    assert!((bare.efficiency.load_balance.unwrap() - full.efficiency.load_balance.unwrap()).abs() < 1e-9);
    let findings = |report: &Report| -> Vec<_> {
        let first_cause = |causes: &[weft_analysis::summary::Cause]| causes.first().map(|it| it.text.clone());
        report.findings.iter().map(|row| (row.title.clone(), row.count, first_cause(&row.causes))).collect()
    };
    assert_eq!(findings(&bare), findings(&full));
    assert!(bare.findings.iter().flat_map(|row| &row.causes).any(|it| it.process.as_deref() == Some("cron")));
}

#[test]
fn a_long_lived_process_keeps_its_row_when_it_ends_last() {
    let mut recorder = Recorder::new();
    let solver = recorder.process("solver");
    for _ in 0..STEPS {
        let child = recorder.process("child");
        recorder.exit(child, 10);
        recorder.step();
    }
    recorder.exit(solver, 0);
    recorder.idle();
    let [_, bare] = reports(recorder.finish());
    assert!(bare.processes.iter().any(|row| row.name == "solver" && row.pid != 0));
    // Of 2,001, 128 are kept, and one is still its CPU's last holder.
    assert_eq!(bare.processes.iter().filter(|row| row.pid != 0).count(), 129);
    assert!(has_note(&bare, "1,872 ended processes are merged"), "{:?}", bare.quality.notes);
}

#[test]
fn work_on_an_ended_communicator_is_still_matched() {
    let mut recorder = Recorder::new();
    let ([fast, slow], request) = (recorder.job("job"), RequestId(1));
    let [early, pending] = [1, 2].map(|key| recorder.communicator(key));
    let helper = recorder.thread(fast);
    recorder.call(slow, (1, 2), "MPI_Irecv", post(pending, request));
    recorder.send(helper, 10, early);
    recorder.send(helper, 20, pending);
    recorder.end_thread(helper, 25);
    recorder.call(fast, (30, 31), "MPI_Bcast", collective(early, Pattern::OneToAll));
    [early, pending].into_iter().for_each(|comm| recorder.free(comm));
    // Others take whatever ids are freed meanwhile, and outlive the helper.
    for key in 3..STEPS.into() {
        let (comm, thread) = (recorder.communicator(key), recorder.thread(slow));
        recorder.free(comm);
        recorder.end_thread(thread, 1000);
        recorder.step();
    }
    recorder.idle();
    let again = recorder.communicator(1);
    recorder.receive(slow, (10, 11), again);
    recorder.call(slow, (20, 21), "MPI_Bcast", collective(again, Pattern::OneToAll));
    recorder.call(slow, (30, 31), "MPI_Wait", received(request));
    recorder.call(fast, (40, 100), "MPI_Barrier", collective(again, Pattern::Barrier));
    recorder.call(slow, (90, 100), "MPI_Barrier", collective(again, Pattern::Barrier));
    recorder.step();
    let [full, bare] = reports(recorder.finish()).each_ref().map(totals);
    assert_eq!(bare, full);
    assert_eq!((&bare["messages 0 to 1"][..], &bare["unmatched"][..]), (&[2, 16][..], &[0, 0][..]));
    assert_eq!(bare["wait_at_barrier in MPI_Barrier"], [1, 50_000]);
}

#[test]
fn calls_that_a_peer_never_answers_are_given_up_and_counted() {
    const COMMUNICATORS: u64 = 20_000;
    let mut recorder = Recorder::new();
    let [root, _] = recorder.job("job");
    for key in 1..=COMMUNICATORS {
        let comm = recorder.communicator(key);
        recorder.send(root, 10, comm);
        recorder.call(root, (30, 31), "MPI_Bcast", collective(comm, Pattern::OneToAll));
        recorder.free(comm);
        recorder.step();
    }
    recorder.idle();
    let mut online = weft_analysis::graph::Online::default();
    recorder.finish().into_iter().for_each(|chunk| online.push(chunk));
    let kept = online.definitions().communicators.iter().filter(|(_, comm)| comm.key != 0).count() as u64;
    let quality = online.report().quality;
    assert_eq!(kept, 1 << 14);
    assert_eq!(
        (quality.unmatched_messages, quality.unmatched_collectives),
        (COMMUNICATORS, COMMUNICATORS - kept)
    );
}

/// Each event after `from`, with the definitions that it names in place of their ids.
fn described(trace: &Trace, from: Nanos) -> Vec<String> {
    let definitions = trace.definitions();
    let task =
        |id: ThreadId| (definitions.threads[id].tid, definitions.processes[definitions.process_of(id)].pid);
    let describe = |event: Event| {
        let named = match event.kind {
            Kind::Send { comm, .. } | Kind::Post { comm, .. } | Kind::Collective { comm, .. } => {
                format!("communicator {}", definitions.communicators[comm].key)
            }
            Kind::Switch { prev, next, .. } => format!("switch {:?} {:?}", task(prev), task(next)),
            Kind::Enqueue { queue, .. } | Kind::Executed { queue, .. } => {
                format!("queue of {}", definitions.processes[definitions.queues[queue].process_id()].pid)
            }
            other => format!("{other:?}"),
        };
        format!("{} {:?} {named}", event.time, task(event.thread))
    };
    trace.events().filter(|event| event.time > from).map(describe).collect()
}

#[test]
fn a_flight_recording_defines_all_that_it_names_and_little_else() {
    for churn in [Churn::Communicators, Churn::Threads, Churn::Queues, Churn::Jobs] {
        let (folder, chunks) = (Folder::new(), churn.record(3 * STEPS));
        let (full, _) = folder.record("full", Keep::All, chunks.clone());
        let (last, _) = folder.record("last", flight(1234, None), chunks);
        let (definitions, from) = (last.definitions(), last.span().0);
        let events = described(&last, from);
        assert!(events.len() > 1000 && events == described(&full, from), "{churn:?}");
        assert!(
            last.events().all(|event| event.thread.is_some() || matches!(event.kind, Kind::Switch { .. }))
        );
        assert!(definitions.thinnings.iter().all(|thinning| thinning.process != 0), "{churn:?}");
        let most = definitions.communicators.bound().max(definitions.threads.bound() / 3);
        assert!(most as u64 * STEP < 3000 * MS, "{churn:?}: {most}");
    }
}

#[test]
fn a_call_older_than_the_window_keeps_its_ended_communicator() {
    let mut recorder = Recorder::new();
    let ([_, waiter], comm) = (recorder.job("job"), recorder.communicator(77));
    recorder.enter(waiter, 10, "MPI_Recv", post(comm, RequestId::NONE));
    recorder.free(comm);
    recorder.idle();
    recorder.idle();
    let (last, _) = Folder::new().record("last", flight(1000, None), recorder.finish());
    assert!(last.definitions().communicators.iter().any(|(_, comm)| comm.key == 77));
}
