//! Raw records.

use weft_decode::{Context, ThreadCalls};
use weft_proto::{Kind, Lane, Outcome, ThreadId, Trace};
use weft_wire::raw::{Head, Record};

use crate::{Replay, function};

fn captured() -> impl Iterator<Item = &'static str> {
    include_str!("captures/regions.txt").lines().filter(|line| !line.starts_with('#'))
}

fn replay<'a>(lines: impl Iterator<Item = &'a str>) -> Trace {
    let (mut replay, mut threads) = (Replay::new(), <[ThreadCalls; 2]>::default());
    for line in lines {
        let words = Vec::from_iter(line.split(' '));
        let [thread, time, kind, extra] = [0, 1, 2, 3].map(|index| words[index].parse::<u64>().unwrap());
        let called = if words[4] == "body" { weft_apis::BODY } else { function(words[4]) };
        let body = Vec::from_iter(words[5..].iter().map(|word| u64::from_str_radix(word, 16).unwrap()));
        let record = Record { head: Head::new(kind as u8, extra as u8, called), time, body: &body };
        let (Replay { out, shared, process, streams, clock }, index) = (&mut replay, thread as usize - 1);
        let cx = &mut Context { out, streams: &mut streams[index], clock, lane: Lane::Uprobe };
        process.decode(shared, &mut threads[index], cx, time, &record);
    }
    replay.finish()
}

/// What a thread began, with a bracket around what happened inside.
fn outline(trace: &Trace, thread: u32) -> String {
    let words =
        trace.events().filter(|event| event.thread == ThreadId(thread)).map(|event| match event.kind {
            Kind::Enter { function, .. } => format!("{}(", trace.definitions().functions[function].name),
            Kind::Fork { team, requested, .. } => format!("team {} of {requested} ", team.0),
            Kind::WorkBegin { team, .. } => format!("work {}(", team.0),
            Kind::Lock { lock } => format!("{:x}", lock & 0xfff),
            Kind::Exit { outcome: Outcome::Unseen, .. } => "?)".into(),
            Kind::Exit { .. } | Kind::WorkEnd { .. } => ")".into(),
            other => panic!("{other:?}"),
        });
    words.collect()
}

fn share(team: u32) -> String {
    format!("work {team}(omp_set_lock(40)omp_unset_lock(40)GOMP_barrier())")
}

#[test]
fn captured_records_give_each_thread_its_team_and_its_calls() {
    let trace = replay(captured());
    let region = |team| format!("GOMP_parallel(team {team} of 2 {})", share(team));
    assert_eq!([outline(&trace, 1), outline(&trace, 2)], [region(1) + &region(2), share(1) + &share(2)]);
}

#[test]
fn a_call_whose_exit_is_missing_ends_with_its_caller_and_is_marked() {
    let is_dropped = |line: &&str| line.starts_with("2 ") && line.contains(" 2 0 GOMP_barrier");
    let trace = replay(captured().filter(|line| !is_dropped(line)));
    assert_eq!(outline(&trace, 2), (share(1) + &share(2)).replace("barrier()", "barrier(?)"));
}
