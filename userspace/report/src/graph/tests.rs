//! A long program with one loop that matters, and hostile names.

use weft_proto::{Api, Builder, Role};

use super::*;

/// 200 calls of set-up, and then 50 steps of two calls.
fn long_program(name: &str) -> Graph {
    let mut trace = Builder::default();
    let thread = trace.process(name, Some(0));
    let function = trace.function(Api::Mpi, name, Role::OneSided);
    let set_up = (1..=200).map(|line| (line, 10));
    let steps = (0..50).flat_map(|_| [(301, 1000), (302, 10)]);
    let mut now = 0;
    for (line, work) in set_up.chain(steps) {
        let site = trace.frame(if line > 300 { name } else { "set_up" }, name, line);
        now += work + 5;
        trace.call(thread, function, site, now..now + 5 + u64::from(line % 3), &[]);
    }
    Graph::of(&trace.build()).unwrap()
}

#[test]
fn one_screen_keeps_the_loop_and_folds_the_rest() {
    let graph = long_program("step");
    let rows = outline::outline(&graph, &graph.groups[0], Some(SCREEN_ROWS));
    assert!(rows.len() <= SCREEN_ROWS);
    let screen = text(&graph, Detail::Screen);
    assert!(screen.contains("loop × 50  in step") && screen.contains("200 call sites  set_up"), "{screen}");
    assert!(screen.contains("│ step  step step:301") && screen.contains("│ compute"), "{screen}");
    assert_eq!(text(&graph, Detail::All).matches("set_up step:").count(), 200);
}

#[test]
fn names_stay_text() {
    let graph = long_program("\"];<script>&lt;\x1b[2J\\");
    let (picture, dot, text) = (svg(&graph, Detail::Screen), dot(&graph), text(&graph, Detail::Screen));
    assert!(!picture.contains("<script") && picture.contains("&lt;script&gt;&amp;lt;"));
    assert!(dot.contains(r#"label="\"];<script>&amp;lt;\\u{1b}[2J\\\n"#), "{dot}");
    assert!([picture, dot, text].iter().all(|shown| !shown.contains('\x1b')));
}
