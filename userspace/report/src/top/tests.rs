//! Snapshots of held-up jobs, and what is said of them.

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use serde_json::{Value, json};

use super::*;

/// A rank that has been in `call` for 5 s. With no `peers`, that is known only from its stack.
fn rank(rank: u32, call: &str, peers: Option<&[u32]>) -> Value {
    let call = (!call.is_empty()).then(|| {
        json!({
            "name": call,
            "for_ns": 5_000_000_000u64,
            "from_stack": peers.is_none(),
            "waits_for": peers.unwrap_or_default(),
        })
    });
    json!({
        "host": format!("node{}", rank / 2),
        "pid": rank,
        "rank": rank,
        "world_size": 4,
        "name": "app",
        "call": call,
        "stack": ["main", "solve"],
    })
}

fn job(processes: impl IntoIterator<Item = Value>) -> Snapshot {
    serde_json::from_value(json!({ "processes": Value::from_iter(processes) })).unwrap()
}

#[test]
fn a_cycle_is_a_deadlock_and_a_chain_is_not() {
    let receive = |own, peer| rank(own, "MPI_Recv", Some(&[peer]));
    assert_eq!(
        job([receive(0, 1), receive(1, 2), receive(2, 1)]).diagnosis(),
        [
            "Hung: no process has left its call for 5.00 s.",
            "Deadlock: rank 1 waits for rank 2, which waits for rank 1."
        ]
    );
    let chain = job([receive(0, 1), receive(1, 2), rank(2, "", None)]).diagnosis();
    assert_eq!(
        chain,
        ["Held up: rank 1, by rank 2, which is in solve.", "Odd: rank 2 on node1 is in solve."]
    );
}

#[test]
fn nodes_merge_and_name_the_odd_rank() {
    let nodes = [
        job([rank(2, "MPI_Recv", None), rank(3, "MPI_Barrier", None)]),
        job([rank(0, "MPI_Barrier", Some(&[2, 3])), rank(1, "MPI_Barrier", None)]),
    ];
    let merged =
        Snapshot::merge(nodes.iter().map(|node| serde_json::from_str(&node.to_json()).unwrap()).collect());
    let peers: Vec<_> = merged.processes.iter().map(|process| merged.awaited_text(process)).collect();
    assert_eq!(peers, ["rank 2", "probably rank 2", "unknown", "probably rank 2"]);
    let shown = text(&merged);
    assert!(
        shown.contains("Odd: rank 2 on node1 is in MPI_Recv.")
            && shown.contains("ranks 0-1,3: in MPI_Barrier"),
        "{shown}"
    );
    assert!(merged.to_json().contains(r#""odd_ranks":[2]"#));
}

#[test]
fn a_job_that_moves_gets_no_diagnosis() {
    let mut moving =
        job([rank(0, "MPI_Recv", Some(&[1])), rank(1, "MPI_Recv", Some(&[0])), rank(2, "", None)]);
    moving
        .processes
        .iter_mut()
        .filter_map(|process| process.call.as_mut())
        .for_each(|call| call.for_ns = 1000);
    assert!(moving.diagnosis().is_empty() && moving.odd().is_empty());
}

#[test]
fn any_terminal_will_do_and_names_stay_text() {
    let snapshot = job((0..100).map(|own| rank(own, "MPI_\x1b[2J", None)));
    assert!(!text(&snapshot).contains('\x1b') && !line(&snapshot).contains(['\x1b', '\n']));
    for (width, height, by_stack) in [(1, 1, false), (3, 2, true), (80, 24, true), (200, 30, false)] {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let mut view = View { scroll: usize::MAX, by_stack };
        terminal.draw(|frame| draw(frame, &snapshot, &mut view)).unwrap();
        let screen = terminal.backend().to_string();
        assert!(!screen.contains('\x1b') && (width < 200 || screen.contains("  99      99")), "{screen}");
    }
}
