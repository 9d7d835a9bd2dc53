//! Actions and gains, on runs of a few hundred milliseconds.

use fastrand::Rng;
use weft_analysis::summary::Report;
use weft_analysis::{Rules, analyse};
use weft_proto::*;

use crate::sketch::Sketch;

const MS: Nanos = 1_000_000;
const STEPS: u64 = 20;

/// In each step, each rank works for its `loads` in milliseconds and then joins a collective, whose root is rank 0.
/// `jitter` gives the nanoseconds by which a rank is later still.
fn steps(pattern: Pattern, loads: &[u64], mut jitter: impl FnMut(usize) -> Nanos) -> Sketch {
    let (mut run, mut now) = (Sketch::new(loads.len() as u32), vec![1; loads.len()]);
    run.collective(Pattern::Barrier, &vec![0..1; loads.len()]);
    for _ in 0..STEPS {
        let arrivals =
            Vec::from_iter((0..loads.len()).map(|rank| now[rank] + loads[rank] * MS + jitter(rank)));
        let last = *arrivals.iter().max().unwrap();
        let leaves = |(rank, at): (usize, &Nanos)| {
            1 + if rank == 0 || pattern != Pattern::AllToOne { last } else { *at }
        };
        now = arrivals.iter().enumerate().map(leaves).collect();
        run.collective(pattern, &Vec::from_iter(arrivals.iter().zip(&now).map(|(&from, &to)| from..to)));
    }
    run
}

/// In milliseconds, those of the first finding and the first action.
fn gains(report: &Report) -> [u64; 2] {
    [report.findings[0].gain_ns.unwrap(), report.actions[0].gain_ns].map(|ns| (ns + MS / 2) / MS)
}

#[test]
fn sharing_work_is_not_deleting_it() {
    let report = steps(Pattern::AllToAll, &[30, 10], |_| 0).report();
    assert_eq!(gains(&report), [400, 200]);
    let action = &report.actions[0];
    assert_eq!((&*action.kind, &action.ranks[..], &action.findings[..]), ("balance", &[0][..], &[0][..]));
    assert!(
        action.text.contains("rank 0 has 50% more than the mean") && report.findings[0].advice == action.text
    );
    assert_eq!(steps(Pattern::AllToAll, &[20, 20], |_| 0).report().actions, []);
}

#[test]
fn ranks_that_are_equally_late_give_the_same_gain_whichever_is_last() {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let (ranks, light, heavy) = (random.usize(3..9), random.u64(5..15), random.u64(30..60));
        let loads = Vec::from_iter((0..ranks).map(|rank| if rank == 0 { light } else { heavy }));
        let pattern = [Pattern::AllToOne, Pattern::AllToAll, Pattern::Barrier][random.usize(..3)];
        let excess = (heavy - light) * STEPS;
        for last in 0..ranks {
            // With 0, chance decides in each step.
            let jitter = |rank| if last == 0 { random.u64(..1000) } else { 1000 * u64::from(rank == last) };
            let report = steps(pattern, &loads, jitter).report();
            let [vanished, shared] = gains(&report);
            assert!(
                vanished == excess && shared.abs_diff(excess / ranks as u64) <= 1,
                "seed {seed}: {report:#?}"
            );
        }
    }
}

#[test]
fn ranks_that_take_turns_to_be_late_are_balanced_in_each_step() {
    let mut calls = 0;
    let jitter = |rank| {
        calls += 1;
        20 * MS * u64::from((calls - 1) / 2 % 2 == rank)
    };
    let report = steps(Pattern::Barrier, &[10, 10], jitter).report();
    assert!(
        report.actions[0].text.contains("take turns") && gains(&report)[1] == 200,
        "{:#?}",
        report.actions
    );
}

#[test]
fn even_steps_at_the_same_call_site_do_not_hide_uneven_ones() {
    let mut calls = 0;
    let jitter = |rank| {
        calls += 1;
        MS * if (calls - 1) / 2 % 2 == 0 { 10 } else { 20 * rank as u64 }
    };
    assert_eq!(gains(&steps(Pattern::Barrier, &[10, 10], jitter).report())[1], 100);
}

#[test]
fn a_short_run_is_not_judged() {
    let report = steps(Pattern::AllToAll, &[3, 1], |_| 0).report();
    assert!(!report.findings.is_empty() && report.actions.is_empty());
    assert!(report.quality.notes.iter().any(|note| note.contains("too short to judge")));
}

#[test]
fn work_before_mpi_init_is_no_part_of_any_gain() {
    let mut run = Sketch::new(1);
    let (own, frame) = (run.ranks[0], run.trace.frame("set_up", "solver.c", 7));
    let stack = run.trace.stack(&[frame]);
    run.trace.host.sample_period_ns = 10 * MS;
    (1..90).for_each(|tick| {
        run.trace.event(tick * 10 * MS, own, Kind::Sample { stack, cpu: 0, in_kernel: true })
    });
    run.trace.event(900 * MS, own, Kind::Faults { minor: 1_000_000, major: 0 });
    run.mpi(0, "MPI_Init", Role::Init, 900 * MS..1000 * MS, &[]);
    run.mpi(0, "MPI_Finalize", Role::Finalize, 1300 * MS..1400 * MS, &[]);
    let report = run.report();
    assert_eq!((report.analysed_ns, report.findings.len(), report.actions.len()), (300 * MS, 0, 0));
    assert_eq!(report.critical_path.profile.iter().map(|cause| cause.cost_ns).sum::<Nanos>(), 300 * MS);
}

#[test]
fn slow_page_faults_are_not_the_programs_own_work() {
    let mut run = Sketch::new(1);
    let (own, frame) = (run.ranks[0], run.trace.frame("set_up", "solver.c", 7));
    let stack = run.trace.stack(&[frame]);
    (run.trace.host.sample_period_ns, run.trace.host.syscalls) = (10 * MS, true);
    run.collective(Pattern::Barrier, std::slice::from_ref(&(0..1)));
    (1..90).for_each(|tick| {
        run.trace.event(tick * 10 * MS, own, Kind::Sample { stack, cpu: 0, in_kernel: true })
    });
    run.trace.event(900 * MS, own, Kind::Faults { minor: 4000, major: 0 });
    run.collective(Pattern::Barrier, std::slice::from_ref(&(900 * MS..901 * MS)));
    let report = run.report();
    assert_eq!((&*report.findings[0].kind, report.actions.len()), ("page_faults", 0), "{report:#?}");
}

#[test]
fn huge_pages_that_are_allocated_again_and_again_are_churn() {
    let mut run = Sketch::new(1);
    let (own, frame) = (run.ranks[0], run.trace.frame("step", "solver.c", 7));
    let stack = run.trace.stack(&[frame]);
    (run.trace.host.sample_period_ns, run.trace.host.syscalls) = (10 * MS, true);
    run.collective(Pattern::Barrier, std::slice::from_ref(&(0..1)));
    for time in (1..90).map(|tick| tick * 10 * MS) {
        run.trace.event(time, own, Kind::Allocated { stack, bytes: 40 << 20 });
        run.trace.event(time, own, Kind::Sample { stack, cpu: 0, in_kernel: true });
    }
    run.trace.event(900 * MS, own, Kind::Resident { bytes: 0, peak: 50 << 20 });
    run.trace.event(900 * MS, own, Kind::Faults { minor: 4000, major: 0 });
    run.collective(Pattern::Barrier, std::slice::from_ref(&(900 * MS..901 * MS)));
    let first = &run.report().actions[0];
    assert_eq!((&*first.kind, first.site.as_ref().and_then(|site| site.line)), ("allocation", Some(7)));
}

#[test]
fn a_thread_on_another_node_than_its_pages_is_far_from_them() {
    let mut run = Sketch::new(2);
    (run.trace.host.cpus, run.trace.host.cpu_nodes) = (vec![4, 5], vec![0, 1]);
    for (rank, cpu) in run.ranks.clone().into_iter().zip([4, 5]) {
        let process = run.trace.definitions.threads[rank.index() - 1].process;
        run.trace.definitions.processes[process as usize - 1].pages_by_node = vec![90, 10];
        (1..90).for_each(|tick| {
            run.trace.event(tick * MS, rank, Kind::Sample { stack: StackId::NONE, cpu, in_kernel: false })
        });
    }
    run.collective(Pattern::Barrier, &[100 * MS..101 * MS, 100 * MS..101 * MS]);
    let report = run.report();
    let far = report.findings.iter().find(|it| it.kind == "remote_memory").unwrap();
    assert!(far.ranks == [1] && far.title.contains("90%"), "{far:?}");
}

#[test]
fn a_users_rule_adds_an_action_with_a_replayed_gain() {
    let mut run = Sketch::new(2);
    for at in (0..10).map(|step| step * 40 * MS) {
        run.collective(Pattern::AllToAll, &[at + 20 * MS..at + 40 * MS, at + 20 * MS..at + 40 * MS]);
    }
    let mut rules = Rules::default();
    let rule = "[[rule]]\nkind = 'slow'\nproperty = 'call'\naction = 'module'\ngain = 0.25\nadvice = 'Load hcoll for {name}.'";
    rules.extend(rule).unwrap();
    let report = analyse(&run.trace.build(), &rules).unwrap();
    let action = &report.actions[0];
    assert_eq!(
        (&*action.kind, &*action.text, action.gain_ns),
        ("module", "Load hcoll for MPI_all_to_all.", 50 * MS)
    );
    assert_eq!(report.findings[action.findings[0] as usize].kind, "slow");
}

#[test]
fn a_wait_that_is_given_up_on_is_counted() {
    let mut run = Sketch::new(2);
    run.recv(1, 0, 0, 0..MS);
    run.send(0, 1, 0, 3000 * MS..3001 * MS);
    run.mpi(1, "MPI_Barrier", Role::Collective, 2000 * MS..2001 * MS, &[run.joins(Pattern::Barrier, 0)]);
    assert!(run.report().quality.unexplained_waits > 0);
}

#[test]
fn commands_that_are_only_bounded_share_the_blame() {
    let mut run = Sketch::new(1);
    let (queue, name) = (run.queue(0), run.trace.name("stencil"));
    for (command, kind, name, call) in
        [(1, CommandKind::Kernel, name, 0..1), (2, CommandKind::Read, NameId::NONE, 2..MS)]
    {
        let (command, blocking, bytes, memory) =
            (CommandId(command), call.end == MS, Bytes(8), Memory::Unknown);
        let (start, end, timing, fit) = (DeviceTime(call.start), DeviceTime(MS), Timing::Bound, FitId::NONE);
        run.mpi(
            0,
            "clEnqueue",
            Role::Enqueue,
            call,
            &[Kind::Enqueue { queue, command, kind, name, bytes, memory, blocking }],
        );
        let executed =
            Kind::Executed { queue, command, timing, fit, queued: start, submit: start, start, end };
        run.trace.event(MS, ThreadId::NONE, executed);
    }
    assert!(
        run.causes("device_wait")[0].ends_with("in one of read, stencil"),
        "{:?}",
        run.causes("device_wait")
    );
}
