//! Samples and call paths, in code without frame pointers.

use weft_proto::Kind;
use weft_tests::*;

fn spinning() -> Workload {
    Workload::new("recording/spinning.c").openmp(OpenMp::Gnu)
}

fn threads_spinning_in_libgomp_unwind_to_their_start(lane: Lane) {
    let lab = Lab::new();
    // On the uprobe lane, every one of these samples lies inside return-probed calls.
    let run = lab.record(lane, spinning().cmd().env("OMP_WAIT_POLICY", "active"));
    let trace = run.trace();
    let in_libgomp = |stack| {
        let definitions = trace.definitions();
        let leaf = definitions.frames_of(stack).next().unwrap_or_default();
        definitions.modules[definitions.frames[leaf].module_id()].path.contains("libgomp")
    };
    let spins: Vec<_> =
        samples_of(&trace, "spinning").into_iter().filter(|&stack| in_libgomp(stack)).collect();
    assert_unwound(&trace, &spins);
    let names: Vec<_> = spins.iter().map(|&stack| stack_names(&trace, stack)).collect();
    assert!(names.iter().any(|names| names.iter().any(|name| name == "main")), "{:?}", names[0]);

    let barriers = calls_in(&trace).into_iter().filter(|call| call.name == "GOMP_barrier");
    let paths: Vec<_> = barriers.map(|call| stack_names(&trace, call.stack)).collect();
    let from_main = paths.iter().filter(|path| path[0] == "main._omp_fn.0" && path.contains(&"main".into()));
    assert_eq!(from_main.count(), 2, "{paths:?}");
}

on_both_lanes! {
    threads_spinning_in_libgomp_unwind_to_their_start,
}

#[test]
fn the_file_has_inlined_frames_and_lines_from_a_separate_debug_file() {
    let lab = Lab::new();
    let split =
        "objcopy --only-keep-debug \"$0\" app.debug; objcopy -S --add-gnu-debuglink=app.debug \"$0\" app";
    lab.run(Cmd::shell(split).arg(spinning().build())).ok();
    let run = lab.record_with(&["--rate", "499"], Cmd::new("./app").env("OMP_WAIT_POLICY", "passive"));
    lab.run(Cmd::new("rm").args(["app", "app.debug"])).ok();

    let trace = run.trace();
    let definitions = trace.definitions();
    let in_churn = trace.events().filter(|event| {
        let Kind::Sample { stack, .. } = event.kind else { return false };
        let leaf = &definitions.frames[definitions.frames_of(stack).next().unwrap_or_default()];
        let places: Vec<_> = leaf.locations.iter().map(|at| (at.function.as_str(), at.line)).collect();
        let line = |text| lines_with("recording/spinning.c", text)[0];
        places == [("churn", line("// churn")), ("compute", line("churn();"))]
    });
    // The threads compute for half a second of CPU time. A timer's ticks are not exact.
    assert_close("samples in the inlined loop", in_churn.count() as f64, 0.5 * 499.0, 0.25);
}

#[test]
fn samples_inside_the_kernels_probes_have_the_path_of_their_call() {
    let lab = Lab::new();
    let halo = Workload::new("bench/halo.c").mpi(Mpi::OpenMpi).cmd().args(["20000", "0"]);
    let trace =
        lab.record_with(&["--probes", "uprobe", "--budget", "off"], Mpi::OpenMpi.run(2, halo)).trace();
    assert_unwound(&trace, &samples_of(&trace, "halo"));
}
