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
    assert_eq!(Vec::from_iter(named(&rows[1]).take(3)), expected);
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
