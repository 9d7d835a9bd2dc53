//! Every function that moves data, from C and from each Fortran binding: exact calls, sites and bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use weft_proto::{Bytes, Kind, Trace};
use weft_tests::*;

use crate::generator::{self, Binding, EPILOGUE, PROLOGUE, Step};
use crate::installed;

const ALL: [Binding; 4] = [Binding::C, Binding::MpifH, Binding::UseMpi, Binding::UseMpiF08];

/// Each call of `rank`, as a step of its own.
fn recorded(trace: &Trace, rank: u32) -> Vec<Step> {
    let definitions = trace.definitions();
    let mut steps = Vec::<Step>::new();
    for event in trace.events() {
        let bytes = match event.kind {
            _ if definitions.processes[definitions.process_of(event.thread)].rank != Some(rank) => continue,
            Kind::Enter { function, .. } => {
                steps.push(Step {
                    calls: vec![definitions.functions[function].name.clone()],
                    bytes: [Some(0); 2],
                });
                continue;
            }
            Kind::Send { bytes, .. } | Kind::Moved { bytes } => [bytes, Bytes(0)],
            Kind::Received { bytes, .. } => [Bytes(0), bytes],
            Kind::Collective { sent, received, .. } => [sent, received],
            _ => continue,
        };
        let call = steps.last_mut().unwrap();
        call.bytes = add(call.bytes, bytes.map(Bytes::known));
    }
    steps
}

fn add(first: [Option<u64>; 2], second: [Option<u64>; 2]) -> [Option<u64>; 2] {
    [0, 1].map(|side| Some(first[side]? + second[side]?))
}

fn assert_steps(what: &str, recorded: Vec<Step>, expected: &[Step]) {
    let frame =
        |calls: &str| Step { calls: calls.split_whitespace().map(Into::into).collect(), bytes: [Some(0); 2] };
    let (prologue, epilogue, mut recorded) = (frame(PROLOGUE), frame(EPILOGUE), recorded.into_iter());
    let mut wrong = Vec::new();
    for step in [&prologue].into_iter().chain(expected).chain([&epilogue]) {
        let seen = recorded.by_ref().take(step.calls.len()).fold(frame(""), |sum, call| Step {
            calls: [sum.calls, call.calls].concat(),
            bytes: add(sum.bytes, call.bytes),
        });
        assert_eq!(seen.calls, step.calls, "{what}");
        wrong.extend((seen != *step).then(|| format!("{:?} for {step:?}", seen.bytes)));
    }
    assert!(wrong.is_empty() && recorded.next().is_none(), "{what}: {wrong:#?}");
}

fn check(lab: &Lab, mpi: Mpi, bindings: &[Binding]) {
    let header = installed::mpi_header(lab, mpi);
    let exported: BTreeSet<_> = installed::mpi_exports(lab, mpi).into_iter().flatten().collect();
    for &binding in bindings {
        let (source, steps) = generator::program(&header, &exported, binding);
        let called: BTreeSet<_> = steps[0].iter().flat_map(|step| &step.calls).collect();
        let mut rows = weft_apis::functions().iter().filter(|row| row.communicates());
        let forgotten = rows.find(|row| exported.contains(&row.name) && !called.contains(&row.name));
        assert!(steps[0].len() > 100 && (binding != Binding::C || forgotten.is_none()), "{forgotten:?}");

        // The name follows from the text, so that the compiled program is cached.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&source);
        let (extension, flags) = match binding {
            Binding::C => ("c", &["-O0"][..]),
            _ => ("f90", &["-O0", "-fallow-argument-mismatch", "-w", "-ffree-line-length-none"][..]),
        };
        let (folder, file) = (target_dir().join("workloads"), format!("every_call_{hash:x}.{extension}"));
        std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join(&file), source)).unwrap();
        let program = Workload::new(folder.join(&file)).mpi(mpi).flags(flags.iter().copied());
        for lane in Lane::BOTH {
            let what = format!("{mpi:?}, {binding:?}, {lane:?}, {} functions", steps[0].len());
            println!("{what}");
            let run = lab.record(lane, mpi.run(2, program.cmd()));
            let (trace, report) = (run.trace(), run.report());
            (0..).zip(&steps).for_each(|(rank, steps)| assert_steps(&what, recorded(&trace, rank), steps));
            let elsewhere =
                calls_in(&trace).into_iter().find(|call| call.site.as_ref().is_none_or(|at| at.0 != file));
            assert!(elsewhere.is_none(), "{what}: {elsewhere:?}");

            report.assert_complete();
            assert_eq!(report["quality"]["unmatched_collectives"], 0, "{what}");
            let sends = steps[0]
                .iter()
                .filter(|step| step.calls.iter().any(|name| name.to_lowercase().contains("send")));
            let sent = sends.fold((0, 0), |(count, bytes), step| (count + 1, bytes + step.bytes[0].unwrap()));
            assert_eq!(report.messages(), BTreeMap::from([((0, 1), sent), ((1, 0), sent)]), "{what}");
        }
    }
}

#[test]
fn open_mpi() {
    check(&Lab::new(), Mpi::OpenMpi, &ALL);
}

#[test]
fn mpich() {
    check(&Lab::new(), Mpi::Mpich, &ALL);
}

#[test]
#[ignore = "needs the optional tier: cargo xtask test --conda"]
fn the_newest_mpis() {
    let lab = Lab::new();
    // Fortran module files suit only the compiler that made them, which leaves mpif.h.
    crate::OPTIONAL.into_iter().for_each(|mpi| check(&lab, mpi, &[Binding::C, Binding::MpifH]));
}
