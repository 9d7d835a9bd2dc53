//! Hot lines, and what bounds them.

use serde_json::json;
use weft_tests::*;

use crate::{MEMORY, function};

const SOURCE: &str = "computation/bounds.c";

fn kernel(name: &str) -> Cmd {
    Workload::new(SOURCE).cmd().arg(name)
}

macro_rules! kernels {
    ($($name:ident: $bound:expr, $limit:literal, $words:literal;)*) => {$(
        #[test]
        fn $name() {
            assert_bound(stringify!($name), $bound, $limit, $words);
        }
    )*};
}

kernels! {
    chase: Some("memory"), "memory", "waits for memory";
    stream: Some("memory"), "memory", "waits for memory";
    scalar: Some("arithmetic"), "scalar", "is scalar, on a machine with";
    vectorised: Some("arithmetic"), "vector", "vector arithmetic";
    divide: Some("arithmetic"), "division", "divisions";
    mispredict: Some("branch"), "branch", "mispredicted";
    atomic: Some("memory"), "atomic", "atomic operations";
    spin: None, "spin", "only spins";
}

fn assert_bound(name: &str, bound: Option<&str>, limit: &str, words: &str) {
    let lab = Lab::new();
    let run = lab.record_with(&["--rate", "997"], kernel(name));
    let (report, text) = (run.report(), run.text());
    let (row, marker) = (function(&report, name), format!("// the line of {name}"));
    assert!(row["bound"] == json!(bound) && row["instructions"]["limit"] == limit, "{row:#}");
    assert_at(&report["lines"][0], SOURCE, &marker);
    let action = report.rows("actions").iter().find(|it| it["kind"] == "optimise").expect(&text);
    assert_at(&action["site"], SOURCE, &marker);
    assert!(action.text("text").contains(words) && text.contains(&marker), "{text}");
}

#[test]
fn a_loop_has_its_line_and_the_width_of_its_arithmetic() {
    let lab = Lab::new();
    for (name, bits) in [("scalar", 64), ("vectorised", 128)] {
        let report = lab.record_with(&[], kernel(name)).report();
        assert_at(&report["loops"][0], SOURCE, &format!("// the loop of {name}"));
        assert_eq!(report["loops"][0]["instructions"]["vector_bits"], bits);
    }
}

#[test]
fn only_the_source_that_was_built_is_shown() {
    let lab = Lab::new();
    let build = Cmd::shell("cp \"$0\" own.c; gcc -O2 -g -pthread -I \"$1\" own.c -o own");
    lab.run(build.arg(workload_source(SOURCE)).arg(workload_source(""))).ok();
    let record = || lab.record_with(&[], Cmd::new("./own").arg("divide"));
    let (before, code) = (record(), "x = value / x;");
    assert!(before.text().contains(code), "{}", before.text());
    lab.run(Cmd::shell("sed -i 's|value / x|value * x|' own.c")).ok();
    for text in [before.text(), record().text()] {
        assert!(text.contains(" in divide") && !text.contains("x = value"), "{text}");
    }
}

#[test]
fn a_workers_stack_goes_on_into_the_caller_of_its_region() {
    let lab = Lab::new();
    for runtime in OpenMp::BOTH {
        let job =
            Workload::new(MEMORY).openmp(runtime).cmd().arg("regions").env("OMP_WAIT_POLICY", "passive");
        let report = lab.record_with(&["--rate", "997"], job).report();
        for (caller, ms) in [("predict", 200.0), ("correct", 600.0), ("main", 800.0)] {
            assert_close(caller, function(&report, caller).float("total_ns"), ms * 1e6, 0.2);
        }
        let hot = report.rows("actions").iter().find(|it| it["kind"] == "optimise").unwrap();
        let caller = hot.rows("path").iter().find(|place| place["function"] == "correct");
        assert_at(caller.unwrap_or(hot), MEMORY, "the longer region");
    }
}
