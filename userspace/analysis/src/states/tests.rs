//! The states of hand-made traces.

use weft_proto::*;

use super::*;

const US: Nanos = 1000;

/// In each step of 1 ms, rank 0 spends 700 µs in `solve` and then sends. Rank 1 waits for that from 100 µs on, and has
/// the message at 750 µs.
fn late_sender(steps: u64) -> Trace {
    let mut b = Builder::default();
    b.host.sample_period_ns = 1000 * US;
    let (ranks, comm) = b.world(2);
    let [send, receive] = ["MPI_Send", "MPI_Recv"].map(|name| b.function(Api::Mpi, name, Role::PointToPoint));
    let [main, solve] = [b.frame("main", "app.c", 9), b.frame("solve", "app.c", 3)];
    let (stack, tag, bytes, request) = (b.stack(&[main, solve]), 0, Bytes(8), RequestId::NONE);
    for start in (0..steps).map(|step| step * 1000 * US) {
        b.event(start, ranks[0], Kind::Sample { stack, cpu: 0, in_kernel: false });
        let sent = [Kind::Send { comm, peer: WorldRank(1), tag, bytes, request }];
        b.call(ranks[0], send, main, start + 700 * US..start + 1000 * US, &sent);
        let peer = WorldRank(0);
        let received =
            [Kind::Post { comm, peer, tag, request }, Kind::Received { request, peer, tag, bytes }];
        b.call(ranks[1], receive, main, start + 100 * US..start + 750 * US, &received);
    }
    b.build()
}

fn named(row: &SummaryRow) -> impl Iterator<Item = (&str, Nanos, Nanos)> {
    row.spans.iter().map(|span| (row.names[span.name].1.as_str(), span.from / US, span.to / US))
}

#[test]
fn a_summary_names_computation_and_tells_waiting_from_transfer() {
    let trace = late_sender(2);
    let rows = States::of(&trace, |_| {}).unwrap().summary(1000).unwrap();
    assert_eq!([&rows[0].label, &rows[1].label], ["rank 0", "rank 1"]);
    assert_eq!(
        Vec::from_iter(named(&rows[0]).take(3)),
        [("solve", 0, 700), ("transfer: MPI_Send", 700, 1000), ("solve", 1000, 1700)]
    );
    let expected = [("late_sender", 100, 700), ("transfer: MPI_Recv", 700, 750), ("computation", 750, 1100)];
    assert_eq!(Vec::from_iter(named(&rows[1]).skip(1).take(3)), expected);
}

#[test]
fn a_summary_with_too_many_spans_keeps_the_total_of_each_name() {
    let trace = late_sender(5000);
    let rows = States::of(&trace, |_| {}).unwrap().summary(200).unwrap();
    assert!(rows.iter().all(|row| row.window_ns.is_some() && row.spans.len() <= 100));
    assert!(rows.iter().all(|row| row.spans.is_sorted_by(|a, b| a.to <= b.from)));
    let total =
        |row, wanted| named(row).filter(|it| it.0 == wanted).map(|(_, from, to)| to - from).sum::<u64>();
    assert_eq!([total(&rows[0], "solve"), total(&rows[1], "late_sender")], [5000 * 700, 5000 * 600]);
}

#[test]
fn an_overview_has_each_call_paths_time_in_all_and_in_any_range_of_columns() {
    let trace = late_sender(40_000);
    let overview = States::of(&trace, |_| {}).unwrap().overview().unwrap();
    let name = |part: usize| {
        let (node, state) = overview.parts[part];
        let path = std::iter::successors(Some(node), |&node| overview.nodes[node].parent);
        let path = Vec::from_iter(path.map(|node| overview.nodes[node].function.as_str()));
        format!("{} in {}", overview.states[state].1, path.join(" < "))
    };
    let totals = |row: usize| {
        Vec::from_iter(overview.rows[row].totals.iter().map(|&(part, ns)| (name(part), ns / 40_000 / US)))
    };
    assert_eq!(
        totals(0),
        [("transfer in MPI_Send < main".into(), 300), ("computation in solve < main".into(), 700)]
    );
    assert_eq!(
        totals(1)[1..],
        [("late_sender in MPI_Recv < main".into(), 600), ("transfer in MPI_Recv < main".into(), 50)]
    );

    let (row, columns) = (&overview.rows[1], 1000..1100);
    let waits =
        row.course.iter().filter(|it| columns.contains(&it.0) && name(it.1 as usize).starts_with("late"));
    let waited_by = |column: u32| {
        let time = u64::from(column) * overview.column_ns;
        time / (1000 * US) * 600 * US + (time % (1000 * US)).clamp(100 * US, 700 * US)
    };
    let shown: Nanos = waits.map(|it| it.2 * row.step_ns).sum();
    assert!(shown.abs_diff(waited_by(columns.end) - waited_by(columns.start)) <= row.step_ns);
    let shares = &row.shares[Category::Waiting as usize];
    assert_eq!((shares.iter().map(|&it| f64::from(it)).sum::<f64>() / shares.len() as f64).round(), 60.0);
}

/// The time of each name in the summary row of the last rank, in microseconds.
fn last_ranks_totals(b: &Builder) -> Vec<(String, Nanos)> {
    let (trace, mut totals) = (b.build(), std::collections::BTreeMap::new());
    let row = States::of(&trace, |_| {}).unwrap().summary(1000).unwrap().pop().unwrap();
    named(&row).for_each(|(name, from, to)| *totals.entry(name.to_owned()).or_default() += to - from);
    totals.into_iter().filter(|(name, _)| name != "computation").collect()
}

#[test]
fn a_receive_that_never_returns_is_a_wait() {
    let mut b = Builder::default();
    let (ranks, _) = b.world(1);
    let (function, site, stack) =
        (b.function(Api::Mpi, "MPI_Recv", Role::PointToPoint), FrameId::NONE, StackId::NONE);
    b.event(0, ranks[0], Kind::Enter { function, site, stack, entry: Entry::PathUnwound });
    b.event(2_000_000 * US, ranks[0], Kind::Exit { function, result: 0, outcome: Outcome::StillOpen });
    assert_eq!(last_ranks_totals(&b), [("unfinished_wait".into(), 2_000_000)]);
}

#[test]
fn a_loop_of_polls_waits_for_as_long_as_the_report_says() {
    // The first has no room for work between its polls, and the second spends a quarter of its time in them.
    for busy_ns in [190 * US, 50 * US] {
        let mut b = Builder::default();
        let (ranks, comm) = b.world(2);
        let [send, post, test] =
            [("MPI_Send", Role::PointToPoint), ("MPI_Irecv", Role::Start), ("MPI_Test", Role::Poll)]
                .map(|(name, role)| b.function(Api::Mpi, name, role));
        let (site, tag, bytes, request, peer) = (FrameId::NONE, 0, Bytes(8), RequestId(1), WorldRank(0));
        b.call(ranks[1], post, site, 0..0, &[Kind::Post { comm, peer, tag, request }]);
        for end in (1..=5).map(|run| run * 200 * US) {
            b.event(
                end,
                ranks[1],
                Kind::Polls { function: test, site, count: 10, span_ns: 200 * US, busy_ns },
            );
        }
        b.call(
            ranks[0],
            send,
            site,
            1000 * US..1000 * US,
            &[Kind::Send { comm, peer: WorldRank(1), tag, bytes, request: RequestId::NONE }],
        );
        b.call(ranks[1], test, site, 1000 * US..1000 * US, &[Kind::Received { request, peer, tag, bytes }]);
        let waited = crate::analyse(&b.build(), &crate::Rules::default()).unwrap().waits[0].total_ns;
        assert_eq!(waited, 5 * busy_ns);
        assert!(
            last_ranks_totals(&b).contains(&("late_sender".into(), waited / US)),
            "{:?}",
            last_ranks_totals(&b)
        );
    }
}
